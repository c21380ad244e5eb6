"""Taking feature frames into a model."""

from typing import NamedTuple

import pandas as pd

from mindrec.data.attributes import Attributes
from mindrec.data.features import Features, check_features
from mindrec.data.ledger import Ledger
from mindrec.warning import warn


class Described(NamedTuple):
    """A ledger, with all that is known about its items and users."""

    ledger: Ledger
    items: Features
    users: Features
    attributes: Attributes

    def with_frames(self, items: pd.DataFrame | None, users: pd.DataFrame | None, *, is_new: bool) -> "Described":
        """Add the frames' ids and rows. Only a new model takes new columns."""
        ledger, attributes = self.ledger, self.attributes
        if items is not None:
            items = check_features(items, "item_id")
            if not is_new:
                self.items.require_known_columns(items, "item_id")
            elif (ledger.items.codes(items["item_id"]) < 0).all():
                warn("no item of item_features occurs in the events: check its ids")
            ledger = ledger.with_ids(items=items["item_id"])
        if users is not None:
            users = check_features(users, "user_id")
            if not is_new:
                self.users.require_known_columns(users, "user_id")
            ledger = ledger.with_ids(users=users["user_id"])
        item_features = self.items.merged(items, "item_id", ledger.items).fitted()
        user_features = self.users.merged(users, "user_id", ledger.users).fitted()
        return Described(
            ledger, item_features, user_features, attributes if items is None else attributes.with_features(items)
        )
