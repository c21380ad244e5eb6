"""Which items are taken by the same users as a user's own."""

from typing import ClassVar

import numpy as np

from mindrec.data.sequences import Sequences
from mindrec.ranking.columns import Columns, log_of_one_plus
from mindrec.ranking.features.base import POSITIVE, Feature, shared_out
from mindrec.ranking.signals import Pairs, Users, cached_on_argument
from mindrec.ranking.sparse_rows import SparseRows
from mindrec.retrieval.index import Eligible


class Together(Feature):
    """A user's summed weights in the item-to-item table that training builds, `Ranking.neighbours`.

    together.all  log(1 + the sum for the item, over the user's mean across the catalogue)

    An item with a head start has that share of its relatives' mean.
    """

    term = "together"
    # Retrieval relies on it favouring the items that it finds.
    bounds: ClassVar = {"together.all": POSITIVE}
    search_weights: ClassVar = {"together.all": 1.0}

    def pair_columns(self, pairs: Pairs) -> Columns:
        users = pairs.users
        items = pairs.items.codes
        row_sums = pairs.signals.ranking.neighbour_sums
        size = len(row_sums) - 1
        parts = users.own_weights * row_sums.take(users.own.pairs.items, mode="clip")
        means = np.bincount(users.own_rows, parts, len(users)) / size
        sums = self._sums(users).at(pairs.rows, np.minimum(items, size - 1)) * (items < size)
        means = np.maximum(means, 1e-30)
        column = log_of_one_plus(sums / means[pairs.rows])
        if pairs.items.head_starts is not None:
            places, shares, relatives = pairs.items.head_starts
            rows = pairs.rows[places].repeat(relatives.shape[1])
            borrowed = log_of_one_plus(self._sums(users).at(rows, relatives.ravel()) / means[rows])
            column[places] = shares * borrowed.reshape(relatives.shape).mean(axis=1)
        return Columns.of({"together.all": column})

    def candidates(self, users: Users, depth: int, eligible: Eligible | None) -> Sequences | None:
        if not users.weight("together.all"):
            return None
        allowed = None if eligible is None else eligible.mask
        return self._sums(users).largest(2 * depth, allowed)

    def effects(self, pairs: Pairs) -> np.ndarray:
        user = pairs.users
        table = pairs.signals.ranking.neighbours
        items = pairs.items.codes
        own = user.own.pairs.items
        has_row = own < table.shape[0]
        has_column = items < table.shape[0]
        links = np.zeros((len(items), len(own)), np.float32)
        links[np.ix_(has_column, has_row)] = table[own[has_row]][:, items[has_column]].toarray().T
        totals = self.pair_columns(pairs).weighted(user.weights)
        return shared_out(totals, links * user.own_weights)

    @cached_on_argument
    def _sums(self, users: Users) -> SparseRows:
        """Return each user's sum for each of the network's items."""
        table = users.signals.ranking.neighbours
        size = table.shape[0]
        own = users.own.pairs
        weights = users.own_weights * (own.items < size)
        rows = Sequences(np.minimum(own.items, size - 1), own.offsets)
        return SparseRows.of_weighted_sums(table, rows, weights)
