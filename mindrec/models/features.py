"""Adding the features and titles of items and users to a model."""

from typing import NamedTuple

import pandas as pd

from mindrec.data.attributes import AVAILABLE, PUBLISHED, Attributes
from mindrec.data.cells import Cells, checked_cells, feature_cells, with_cells
from mindrec.data.features import Features, check_features, is_title_column
from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import Interactions
from mindrec.engine import Engine
from mindrec.errors import DataError, warn


class SideInformation(NamedTuple):
    """A log, with all that is known about its items and users.

    `cells` are the changes that frames of features have made to `attributes`.
    """

    interactions: Interactions
    items: Features
    users: Features
    attributes: Attributes
    cells: tuple[Cells, ...] = ()

    def with_frames(
        self, items: pd.DataFrame | None, users: pd.DataFrame | None, *, is_new: bool
    ) -> "SideInformation":
        """Add the ids and rows of feature frames. Only a new model takes new columns."""
        interactions = self.interactions
        cells = []
        if items is not None:
            items = check_features(items, "item_id")
            cells = feature_cells(items, self.attributes.types)
            items = items.drop(columns=self._only_attributes(items))
            if not is_new:
                self.items.require_known_columns(items, "item_id")
            elif (interactions.items.codes(items["item_id"]) < 0).all():
                warn("no item of item_features occurs in the events: check its ids")
            interactions = interactions.with_ids(items=items["item_id"])
        if users is not None:
            users = check_features(users, "user_id")
            users = interactions.erasures.filter_profiles(users, interactions.users.ids)
            if not is_new:
                self.users.require_known_columns(users, "user_id")
            interactions = interactions.with_ids(users=users["user_id"])
        item_features = self.items.merged(items, "item_id", interactions.items).fitted()
        user_features = self.users.merged(users, "user_id", interactions.users).fitted()
        side = self._replace(interactions=interactions, items=item_features, users=user_features)
        return side.with_cells(cells)

    def with_cells(self, cells: list[Cells]) -> "SideInformation":
        """Change attributes."""
        if not cells:
            return self
        attributes = with_cells(self.attributes, cells)
        return self._replace(attributes=attributes, cells=(*self.cells, *cells))

    def _only_attributes(self, items: pd.DataFrame) -> list[str]:
        """Return the columns that say when an item can be listed, and nothing of what it is like.

        A network that was fitted with one of them as a feature goes on reading it.
        """
        named = [name for name in items if name.lower() in (AVAILABLE, PUBLISHED)]
        return [name for name in named if name not in self.items.columns]

    def with_titles(self, titles: pd.DataFrame) -> "SideInformation":
        """Add a frame of `item_id` and `title`: as a feature too, if the network reads titles."""
        column = next(filter(is_title_column, self.items.columns), None)
        if column is None:
            return self.with_cells(checked_cells([titles], self.attributes.types))
        return self.with_frames(titles.rename(columns={"title": column}), None, is_new=False)


def missing_titles(
    engine: Engine, titles: pd.DataFrame, item_features: pd.DataFrame | None
) -> pd.DataFrame:
    """Return the rows of `titles` for the items that are new to the network or have no title.

    A log's titles are less reliable than a catalogue's, so a title that is stored already, or is
    in `item_features`, wins.
    """
    titles = check_features(titles, "item_id", "titles")
    if "title" not in titles:
        raise DataError("titles needs the columns item_id and title")
    titles = titles[["item_id", "title"]]
    attributes = engine.rules.attributes
    stored = pd.Series(None, titles.index, object)
    if attributes.title is not None:
        rows = attributes.items.codes(titles["item_id"])
        stored[:] = attributes.values(attributes.title, rows).to_pylist()
    is_wanted = (engine.interactions.item_codes(titles["item_id"]) < 0) | stored.isna()
    if item_features is not None:
        features = check_features(item_features, "item_id")
        column = next(filter(is_title_column, features), None)
        if column is not None:
            titled = Vocabulary(features["item_id"][features[column].notna()])
            is_wanted &= titled.codes(titles["item_id"]) < 0
    return titles.assign(title=stored.where(stored.notna(), titles["title"]))[is_wanted]
