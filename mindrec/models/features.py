"""Adding the features and titles of items and users to a model."""

from typing import NamedTuple

import pandas as pd

from mindrec.data.attributes import AVAILABLE, PUBLISHED, Attributes
from mindrec.data.cells import Cells, checked_cells, feature_cells, require_exact_with, with_cells
from mindrec.data.features import Features, check_features, title_column
from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import Interactions
from mindrec.engine import Engine
from mindrec.errors import DataError, quote_values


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
            else:
                _require_shared_ids(items, "item", interactions.items)
            interactions = interactions.with_ids(items=items["item_id"])
        if users is not None:
            users = check_features(users, "user_id")
            if is_new:
                _require_shared_ids(users, "user", interactions.users)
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
        require_exact_with(self.attributes, cells)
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
        column = title_column(self.items.columns)
        if column is None:
            return self.with_cells(checked_cells([titles], self.attributes.types))
        return self.with_frames(titles.rename(columns={"title": column}), None, is_new=False)


def _require_shared_ids(frame: pd.DataFrame, of: str, known: Vocabulary) -> None:
    """Refuse features that describe none of a log's items, or of its users, and say why."""
    ids = frame[f"{of}_id"]
    if ids.empty or (known.codes(ids) >= 0).any():
        return
    used = known.ids[known.accounts()] if of == "user" else known.ids
    if used.empty:
        raise DataError("user_features describes users, and the events have only visitors")
    texts = [column for column in frame if pd.api.types.infer_dtype(frame[column]) == "string"]
    matching = [column for column in texts if (known.codes(frame[column].dropna()) >= 0).any()]
    bare, bare_used = (
        pd.Series(each).astype(str).str.lower().str.replace(r"^[\W0]+|\W", "", regex=True)
        for each in (ids, used)
    )
    if matching:
        cause = f"its column {matching[0]!r} has the events' ids, so make that the id"
    elif bare.isin(bare_used).any():
        cause = "they differ in letter case, punctuation or leading zeros, so write them alike"
    else:
        cause = f"give it the events' ids, or name its id column ({of}s_id= or --{of}s-id-col)"
    raise DataError(
        f"no {of} of {of}_features occurs in the events. It has ids such as "
        f"{quote_values(ids[:3].tolist())}, and the events have {quote_values(used[:3].tolist())}: "
        f"{cause}"
    )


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
        column = title_column(features)
        if column is not None:
            titled = Vocabulary(features["item_id"][features[column].notna()])
            is_wanted &= titled.codes(titles["item_id"]) < 0
    return titles.assign(title=stored.where(stored.notna(), titles["title"]))[is_wanted]
