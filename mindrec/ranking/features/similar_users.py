"""Whether an item's users have the same items as a user. It follows every event at once."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy import sparse

from mindrec.data.sequences import Sequences, pair_keys
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.columns import Columns, log_of_one_plus
from mindrec.ranking.features.base import POSITIVE, SHRINKAGE, Basis, Feature, shared_out
from mindrec.ranking.features.trend import Trend
from mindrec.ranking.pairs import distinct_codes, top_places
from mindrec.ranking.signals import Pairs, Users, cached_on_argument
from mindrec.ranking.sparse_rows import SparseRows
from mindrec.ranking.tables import RowTable
from mindrec.ranking.whens import When

SAMPLED_USERS = 32
SIMILARITY_ITEMS = 128  # a user's newest items, by which similar users are found
EXTRA_DEPTH = 20


@dataclass(frozen=True, eq=False)
class SimilarUsers(Feature):
    """User-based collaborative filtering, on a sample of each item's users.

    together.users  log(1 + how much more like the user the item's users are than anyone's)

    Attributes:
        samples: Up to `SAMPLED_USERS` of each item's users, then -1.
        sizes: Each user's number of distinct items.
        pairs: The sum of `sizes`.
    """

    term = "together"
    bounds: ClassVar = {"together.users": POSITIVE}

    samples: RowTable
    sizes: RowTable
    pairs: int = 0

    def serves(self, when: When) -> bool:
        # Beside the links, it adds nothing to the next click.
        return not when.has_just_clicked

    @classmethod
    def empty(cls, basis: Basis) -> Self:
        samples = RowTable.of(np.zeros((0, SAMPLED_USERS), np.int32), -1)
        return cls(samples, RowTable.of(np.zeros(0, np.int32)))

    def after(self, change: HistoryChange) -> Self:
        return self._without_lost(change)._with_gained(change)  # noqa: SLF001

    def _without_lost(self, change: HistoryChange) -> Self:
        """Take rows out of the samples of items that they have lost. Later users fill the gaps."""
        lost = change.lost
        if not len(lost.items):
            return self
        items, places = np.unique(lost.items, return_inverse=True)
        held = Sequences.from_table(self.samples[items])
        kept = held.keep(~np.isin(held.keys(), pair_keys(places, change.users[lost.rows()])))
        samples = np.full((len(items), SAMPLED_USERS), -1, np.int32)
        samples[kept.rows(), kept.ages()] = kept.items
        return replace(
            self,
            samples=self.samples.with_rows(items, samples),
            sizes=self.sizes.with_rows(change.users, change.new.pairs.lengths),
            pairs=self.pairs - len(lost.items),
        )

    def _with_gained(self, change: HistoryChange) -> Self:
        gained = change.gained
        if not len(gained.items):
            return self
        items, places = change.gained_items
        users = change.users[gained.rows()]
        # Every item keeps the users with the largest hash. That doesn't depend on the order of
        # arrival, and two items' samples overlap as much as their users do.
        table = self.samples[items]
        least = (_hashes(table) * (table >= 0)).min(axis=1)
        may_enter = _hashes(users) >= least[places]
        items, places = distinct_codes(gained.items[may_enter])
        held = Sequences.from_table(self.samples[items])
        keys = np.sort(np.concatenate([held.keys(), pair_keys(places, users[may_enter])]))
        offered = Sequences.from_lengths(keys, held.lengths + np.bincount(places))
        kept, ranks = top_places(offered, _hashes(offered.items), SAMPLED_USERS)
        samples = np.full((len(items), SAMPLED_USERS), -1, np.int32)
        samples[offered.rows()[kept], ranks] = offered.items[kept]
        return replace(
            self,
            samples=self.samples.with_rows(items, samples),
            sizes=self.sizes.with_rows(change.users, change.new.pairs.lengths),
            pairs=self.pairs + len(gained.items),
        )

    def pair_columns(self, pairs: Pairs) -> Columns:
        similarities, last = self._similarities(pairs.users)
        columns = np.minimum(self.samples[pairs.items.codes] + 1, last)
        sums = similarities.at(pairs.rows[:, None], columns).sum(axis=1)
        sizes = np.minimum(pairs.signals[Trend].all_users(pairs.items), SAMPLED_USERS)
        return Columns.of({"together.users": log_of_one_plus(sums / (sizes + SHRINKAGE))})

    def extra_depth(self, users: Users) -> int:
        return EXTRA_DEPTH if users.weight("together.users") else 0

    def effects(self, pairs: Pairs) -> np.ndarray:
        user = pairs.users
        places, others, weights = self._shared_items(user)
        similarities, last = self._similarities(user)
        shares = weights / np.bincount(others, weights)[others]
        parts = shares * similarities.at(np.zeros_like(others), others + 1)
        by_user = sparse.csr_array((parts, (others + 1, places)), (last + 1, len(user.own.keys)))
        samples = np.minimum(self.samples[pairs.items.codes] + 1, last)
        offsets = np.arange(len(pairs) + 1) * SAMPLED_USERS
        arrays = np.ones(samples.size), samples.ravel(), offsets
        has_user = sparse.csr_array(arrays, (len(pairs), last + 1))
        totals = self.pair_columns(pairs).weighted(user.weights)
        return shared_out(totals, (has_user @ by_user).toarray())

    @cached_on_argument
    def _shared_items(self, users: Users) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return an entry for each of the users' newest items and each other sampled user of it.

        An entry is the item's place in `users.own`, that user, and a weight that is lower for a
        popular item.
        """
        is_recent = users.last_events - users.own.newest < SIMILARITY_ITEMS
        places = np.flatnonzero(is_recent)
        samples = self.samples[users.own.pairs.items[places]]
        is_user = samples >= 0
        sizes = is_user.sum(axis=1, dtype=np.float32)
        is_other = is_user & (samples != users.codes[users.own_rows[places], None])
        others = is_other.sum(axis=1)
        weights = np.maximum(sizes, 1) ** -0.5
        return places.repeat(others), samples[is_other].astype(np.intp), weights.repeat(others)

    @cached_on_argument
    def _similarities(self, users: Users) -> tuple[SparseRows, int]:
        """Return each row's squared cosine with other users, over that with a random event's user.

        User `u` is in column `u + 1`, and the last column, whose number is returned too, is zeros.
        """
        places, others, weights = self._shared_items(users)
        rows = users.own_rows.astype(np.intp).take(places)
        columns = others + 1
        last = int(columns.max(initial=0)) + 1
        shape = len(users), last + 1
        overlaps = SparseRows.of_entries(rows, columns, weights, shape).at(rows, columns)
        # Each entry's part of its user's squared overlap, so that the parts sum to the square.
        parts = weights * overlaps
        means = np.bincount(rows, parts, len(users)) / max(self.pairs, 1)
        parts /= self.sizes[others] * means.take(rows)
        return SparseRows.of_entries(rows, columns, parts, shape), last


def _hashes(users: np.ndarray) -> np.ndarray:
    """Return 24 bits for each user, which a float32 holds exactly."""
    return users.astype(np.uint32) * np.uint32(2_654_435_761) >> np.uint32(8)
