"""A table of values for some users and items, which is dense while that is affordable."""

import math
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from mindrec.data.sequences import Sequences, pair_keys
from mindrec.ranking.cooccurrence import as_pairs
from mindrec.ranking.pairs import find, largest_columns, top_pairs

# A table of a value for each user and item is kept dense up to this size, which is much faster.
MAX_DENSE_CELLS = 2**21
# With so many values to find in each row of a sparse table, a loop over the rows pays.
LOOKUPS_PER_ROW = 256
MAX_COPIED_ROWS = 30_000  # of a sparse table, to sum them


class SparseRows:
    """A value for some (row, column) pairs, and 0 for all others. Repeated entries add up."""

    def __init__(self, table: np.ndarray | sparse.csr_array) -> None:
        if isinstance(table, sparse.csr_array) and math.prod(table.shape) <= MAX_DENSE_CELLS:
            table = table.toarray()
        if isinstance(table, sparse.csr_array):
            table.sum_duplicates()
        self._table = table

    @classmethod
    def of_entries(
        cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
    ) -> "SparseRows":
        if math.prod(shape) > MAX_DENSE_CELLS:
            return cls(sparse.csr_array((values, (rows, columns)), shape))
        sums = np.bincount(rows * shape[1] + columns, values, math.prod(shape))
        return cls(sums.reshape(shape))

    @classmethod
    def of_weighted_sums(
        cls, table: sparse.csr_array, rows: Sequences, weights: np.ndarray
    ) -> "SparseRows":
        """Sum the table's rows that each row of `rows` names, with a weight for each entry."""
        shape = len(rows), table.shape[1]
        offsets = rows.offsets.astype(np.int32)
        if math.prod(shape) > MAX_DENSE_CELLS or len(weights) > MAX_COPIED_ROWS:
            chosen = sparse.csr_array((weights, rows.items, offsets), (len(rows), table.shape[0]))
            return cls(chosen @ table)
        # Adding into a dense table is several times faster than a product of sparse ones.
        taken = table[rows.items]
        values = taken.data * weights.repeat(taken.indptr[1:] - taken.indptr[:-1])
        return cls(sparse.csr_array((values, taken.indices, taken.indptr[offsets]), shape))

    def at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the values at these places. `columns` has one or a row for each of `rows`.

        The rows must be sorted.
        """
        if isinstance(self._table, np.ndarray):
            return self._table.take(rows * self._table.shape[1] + columns)
        if LOOKUPS_PER_ROW * self._table.shape[0] <= columns.size > self._table.shape[1] // 8:
            return self._row_by_row(self._table, rows.ravel(), columns)
        wanted = pair_keys(rows, columns)
        is_held, places = find(self._keys, wanted.ravel())
        values = np.zeros(wanted.size, np.float32)
        values[is_held] = self._table.data[places]
        return values.reshape(wanted.shape)

    @cached_property
    def _keys(self) -> np.ndarray:
        return as_pairs(self._table).keys()

    @staticmethod
    def _row_by_row(table: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Make one row dense at a time, which is much faster than searching for many values."""
        values = np.zeros(columns.shape, np.float32)
        dense = np.zeros(table.shape[1], np.float32)
        starts = rows.searchsorted(np.arange(table.shape[0] + 1))
        for (first, last), (start, end) in zip(
            pairwise(table.indptr), pairwise(starts), strict=True
        ):
            dense[table.indices[first:last]] = table.data[first:last]
            values[start:end] = dense.take(columns[start:end])
            dense[table.indices[first:last]] = 0
        return values

    def largest(self, count: int, allowed: np.ndarray | None) -> Sequences:
        """Return the columns of each row's largest values, among the `allowed` columns."""
        table = self._table
        if not isinstance(table, np.ndarray):
            pairs = as_pairs(table)
            return top_pairs(pairs, table.data * (allowed is None or allowed[pairs.items]), count)
        values = table if allowed is None else table * allowed[: table.shape[1]]
        return largest_columns(values, count, above=0)
