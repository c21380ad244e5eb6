"""Tables that never change in place, and that are cheap to change a few rows of."""

from dataclasses import dataclass

import numpy as np

from mindrec.ranking.pairs import find

# A table of up to this size is simply copied when it changes.
SMALL_BYTES = 2**21


@dataclass(frozen=True, eq=False)
class RowTable:
    """An array with a row for every code, in which rows that were never set hold a fill value.

    Changed rows are kept in a small patch over a shared base. The patch is folded into a copy of
    the base once it has a few times the square root of the base's rows, so a change costs about
    that many rows, however many changes came before.
    """

    base: np.ndarray  # ends with a row of the fill value
    codes: np.ndarray  # sorted
    patch: np.ndarray  # the rows of `codes`

    @classmethod
    def of(cls, rows: np.ndarray, fill: float = 0) -> "RowTable":
        """Return a table that starts with these rows."""
        last = np.full((1, *rows.shape[1:]), fill, rows.dtype)
        return cls(np.concatenate([rows, last]), np.zeros(0, np.int64), last[:0])

    def __getitem__(self, codes: np.ndarray) -> np.ndarray:
        rows = self.base.take(codes, axis=0, mode="clip")
        if len(self.codes):
            is_patched, places = find(self.codes, codes)
            rows[is_patched] = self.patch[places]
        return rows

    def head(self, count: int) -> np.ndarray:
        """Return the first `count` rows, which the caller must not change."""
        if count < len(self.base) and not len(self.codes):
            return self.base[:count]
        return self[np.arange(count)]

    def with_rows(self, codes: np.ndarray, rows: np.ndarray) -> "RowTable":
        """Return a table in which the sorted, distinct `codes` have these rows."""
        if not len(codes):
            return self
        patched = np.union1d(self.codes, codes)
        if self.base.nbytes > SMALL_BYTES and len(patched) ** 2 <= 16 * len(self.base):
            patch = np.empty((len(patched), *self.base.shape[1:]), self.base.dtype)
            patch[np.searchsorted(patched, self.codes)] = self.patch
            patch[np.searchsorted(patched, codes)] = rows
            return RowTable(self.base, patched, patch)
        added = max(0, patched[-1] + 2 - len(self.base))
        base = np.concatenate([self.base, self.base[-1:].repeat(added, axis=0)])
        base[self.codes] = self.patch
        base[codes] = rows
        return RowTable(base, patched[:0], self.patch[:0])
