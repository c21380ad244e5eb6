"""The users that a request asks about, in integer codes."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mindrec.data.features import Features
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.data.visitors import are_tokens


@dataclass(frozen=True, eq=False)
class Query:
    """The users to make lists for, with a row for each.

    Attributes:
        ids: The ids to report in the result. A row with only a visitor has its token.
        users: The codes in the model's interactions, or -1 for an unknown user.
        histories: The events whose items are in the catalogue.
        as_stored: Whether nothing is added to what the model holds of a user, or replaced, so that
            precomputed interests can be used. It is one value for all rows, or one for each.
        profiles: User features that came with the request, for the rows where `has_profile`.
        candidates: The items to choose among, for each user.
        exclude: The items never to list, for each user.
        visitors: The visitors' ids as they were given, or None if the request named none.
    """

    ids: np.ndarray
    users: np.ndarray
    histories: Sequences
    as_stored: bool | np.ndarray = False
    profiles: Features | None = None
    has_profile: np.ndarray | None = None
    candidates: Sequences | None = None
    exclude: Sequences | None = None
    visitors: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.users)

    @classmethod
    def of_users(cls, interactions: Interactions, users: np.ndarray) -> "Query":
        """Asks about stored users. Code -1 gives a row without events, whose id is arbitrary."""
        histories = interactions.histories.take(users)
        if len(interactions.items) > interactions.catalogue_size:
            histories = histories.keep(histories.items < interactions.catalogue_size)
        ids = interactions.users.ids_of(users) if len(interactions.users) else users
        return cls(ids, users, histories, as_stored=True)

    @classmethod
    def stack(cls, queries: list["Query"]) -> "Query":
        """Concatenates queries that have no profiles, and all or none of which have candidates."""
        candidates = [query.candidates for query in queries if query.candidates is not None]
        exclude = None
        if any(query.exclude is not None for query in queries):
            exclude = [query.exclude or Sequences.empty(len(query)) for query in queries]
        return cls(
            np.concatenate([query.ids for query in queries]),
            np.concatenate([query.users for query in queries]),
            Sequences.stack([query.histories for query in queries]),
            as_stored=np.concatenate([np.full(len(query), query.as_stored) for query in queries]),
            candidates=Sequences.stack(candidates) if candidates else None,
            exclude=None if exclude is None else Sequences.stack(exclude),
        )

    def excluding(self, items: Sequences | None) -> "Query":
        """Adds items never to list, with a row for each user."""
        if items is None:
            return self
        return replace(self, exclude=items if self.exclude is None else self.exclude.join(items))

    def take(self, rows: np.ndarray) -> "Query":
        """Returns the query for some of its rows."""
        if len(rows) == len(self) == 1:
            return self
        return Query(
            self.ids[rows],
            self.users[rows],
            self.histories.take(rows),
            self.as_stored if isinstance(self.as_stored, bool) else self.as_stored[rows],
            None if self.profiles is None else self.profiles.take(rows),
            None if self.has_profile is None else self.has_profile[rows],
            None if self.candidates is None else self.candidates.take(rows),
            None if self.exclude is None else self.exclude.take(rows),
            None if self.visitors is None else self.visitors[rows],
        )

    def id_columns(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the columns by which a result says whom these rows are for."""
        ids = self.ids[rows]
        if self.visitors is None:
            return {"user_id": ids}
        is_anonymous = are_tokens(self.ids)[rows]
        if is_anonymous.any():
            ids = np.where(is_anonymous, np.array([pd.NA], object), ids)
        return {"user_id": ids, "visitor_id": self.visitors[rows]}
