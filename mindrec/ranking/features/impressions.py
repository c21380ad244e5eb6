"""What became of an item when it was shown: to everyone, and to one user."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from mindrec.data.sequences import CLICKED, Sequences
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.columns import Columns
from mindrec.ranking.counts import DecayedCounts
from mindrec.ranking.features.base import Basis, Feature
from mindrec.ranking.pairs import DistinctItems, find
from mindrec.ranking.signals import Items, Pairs, Users, cached_on_argument
from mindrec.ranking.whens import When

SHOWN_HALF_LIVES = 5  # the shortest ones; impressions are not kept for longer


@dataclass(frozen=True, eq=False)
class ClickRate(Feature):
    """How many users were shown an item, and how many of them clicked it.

    These counts are as of the newest impression, which may be later than the newest event.

    shown.users_N         log(1 + the users who were shown the item), at half-life N
    shown.clicks_N        the same for those who clicked it then
    shown.faint_clicks_N  log(1 + 10 times those)
    """

    term = "repeat"

    shown: DecayedCounts
    clicked: DecayedCounts

    def serves(self, when: When) -> bool:
        return when.reads_impressions

    @classmethod
    def empty(cls, basis: Basis) -> Self:
        nothing = DecayedCounts.empty(basis.half_lives, basis.now)
        return cls(nothing, nothing)

    def after_impressions(self, change: HistoryChange) -> Self:
        shown = self.shown.after(change.by_user, change.now)
        clicked = self.clicked.after(change.only(CLICKED).by_user, change.now)
        return replace(self, shown=shown, clicked=clicked)

    def item_columns(self, items: Items) -> Columns:
        shown = self.shown.at(items.codes).T[:SHOWN_HALF_LIVES]
        clicked = self.clicked.at(items.codes).T[:SHOWN_HALF_LIVES]
        parts = {"users": shown, "clicks": clicked, "faint_clicks": 10 * clicked}
        names = [f"shown.{part}_{n}" for part in parts for n in range(SHOWN_HALF_LIVES)]
        return Columns(names, np.log1p(np.concatenate(list(parts.values()))).astype(np.float32))


class Passes(Feature):
    """How often a user was shown an item lately without clicking it.

    shown.passes  log(1 + those times)
    """

    term = "repeat"
    needs_times = True
    prior: ClassVar = {"shown.passes": -1.0}
    bounds: ClassVar = {"shown.passes": (-np.inf, 0.0)}

    def pair_columns(self, pairs: Pairs) -> Columns | None:
        passed = self._passed(pairs.users)
        if passed is None:
            return None
        is_passed, places = find(passed.keys, pairs.table.keys())
        counts = np.zeros(len(pairs))
        counts[is_passed] = np.bincount(passed.of_event)[places]
        return Columns.of({"shown.passes": np.log1p(counts)})

    def unsearchable(self, users: Users) -> Sequences | None:
        passed = self._passed(users)
        return None if passed is None else passed.pairs

    @cached_on_argument
    def _passed(self, users: Users) -> DistinctItems | None:
        return DistinctItems.of(users.passes) if len(users.passes.items) else None
