"""Adding the features and titles of items and users to a model."""

from typing import NamedTuple

import pandas as pd

from mindrec.data.attributes import Attributes
from mindrec.data.catalogue_features import following
from mindrec.data.cells import (
    Cells,
    arriving,
    feature_cells,
    require_exact_with,
    with_cells,
)
from mindrec.data.features import Features, check_features, is_for_rules_only, title_column
from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import Interactions
from mindrec.engine import Engine
from mindrec.errors import DataError, quote_values
from mindrec.ranking.catalogue import joining_items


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
        """Add the ids and rows of feature frames.

        A trained model also takes what else the catalogue has gained, with its new columns.
        """
        side = self._with_users(users, is_new=is_new)
        if items is not None:
            items = check_features(items, "item_id")
            cells = feature_cells(items, self.attributes.types)
            items = items.drop(columns=self._only_attributes(items))
            if is_new:
                _require_shared_ids(items, "item", side.interactions.items)
            side = side.with_cells(cells if is_new else arriving(cells))
            side = side._replace(interactions=side.interactions.with_ids(items=items["item_id"]))
        if is_new:
            features = self.items.merged(items, "item_id", side.interactions.items)
            if features.text_model and title_column(features.columns) is None:
                raise DataError("text_model needs item_features with a title or a description")
        else:
            side = side._with_joining_items()  # noqa: SLF001
            features = side._following(items)  # noqa: SLF001
        return side._replace(items=features.embedded().fitted())

    def has_unlearned_items(self) -> bool:
        """Tell whether the catalogue has items, columns or cells that an update would learn."""
        if self._with_joining_items().interactions.items is not self.interactions.items:
            return True
        known = self.items.merged(None, "item_id", self.interactions.items)
        return self._following(None).columns != known.columns

    def _with_users(self, users: pd.DataFrame | None, *, is_new: bool) -> "SideInformation":
        interactions = self.interactions
        if users is not None:
            users = check_features(users, "user_id")
            if is_new:
                _require_shared_ids(users, "user", interactions.users)
            users = interactions.erasures.filter_profiles(users, interactions.users.ids)
            if not is_new:
                self.users.require_known_columns(users, "user_id")
            interactions = interactions.with_ids(users=users["user_id"])
        features = self.users.merged(users, "user_id", interactions.users).fitted()
        return self._replace(interactions=interactions, users=features)

    def _with_joining_items(self) -> "SideInformation":
        joining = joining_items(self.interactions, self.attributes)
        if joining.empty:
            return self
        return self._replace(interactions=self.interactions.with_ids(items=joining))

    def _following(self, frame: pd.DataFrame | None) -> Features:
        """Return the items' features as a frame and the catalogue now have them."""
        items = self.interactions.items
        known = self.items.merged(None, "item_id", items)
        if frame is not None:
            spellings = {name.casefold(): name for name in known.columns if name not in frame}
            frame = frame.rename(columns=lambda name: spellings.get(name.casefold(), name))
        given = known if frame is None else known.merged(frame, "item_id", items)
        return following(known, given, self.attributes, self.attributes.rows_of(items))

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
        named = [name for name in items if is_for_rules_only(name)]
        return [name for name in named if name not in self.items.columns]

    def with_titles(self, titles: pd.DataFrame) -> "SideInformation":
        """Add a frame of `item_id` and `title`."""
        column = title_column(self.items.columns) or self.attributes.title or "title"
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
