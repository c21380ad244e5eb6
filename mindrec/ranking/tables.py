"""Tables that never change in place, and that are cheap to change a few rows of."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindrec.ranking.pairs import find

# A table of up to this size is simply copied when it changes.
SMALL_BYTES = 2**21
# A larger one is copied once this share of its rows has changed.
MAX_PATCHED_SHARE = 0.5


class Rows(NamedTuple):
    """New values for the rows of some sorted, distinct codes."""

    codes: np.ndarray
    values: np.ndarray

    def over(self, older: "Rows") -> "Rows":
        """Return these rows, and the older ones that they don't replace."""
        is_kept = ~find(self.codes, older.codes)[0]
        codes = np.sort(np.concatenate([older.codes[is_kept], self.codes]), kind="stable")
        values = np.empty((len(codes), *older.values.shape[1:]), older.values.dtype)
        values[codes.searchsorted(older.codes)] = older.values
        values[codes.searchsorted(self.codes)] = self.values
        return Rows(codes, values)


@dataclass(frozen=True, eq=False)
class RowTable:
    """An array with a row for every code, in which rows that were never set hold a fill value.

    Changed rows are kept in up to two patches over a base, which may lie in a file that processes
    share. The newer patch joins the older once it has a few times the square root of the base's
    rows, so a change costs about that many rows, however many changes came before.
    """

    base: np.ndarray  # ends with a row of the fill value
    patches: tuple[Rows, ...] = ()  # the oldest first

    @classmethod
    def of(cls, rows: np.ndarray, fill: float = 0) -> "RowTable":
        """Return a table that starts with these rows."""
        last = np.full((1, *rows.shape[1:]), fill, rows.dtype)
        return cls(np.concatenate([rows, last]))

    def __getitem__(self, codes: np.ndarray) -> np.ndarray:
        rows = self.base.take(codes, axis=0, mode="clip")
        for patch in self.patches:
            is_patched, places = find(patch.codes, codes)
            rows[is_patched] = patch.values[places]
        return rows

    def head(self, count: int) -> np.ndarray:
        """Return the first `count` rows, which the caller must not change."""
        if count < len(self.base) and not self.patches:
            return self.base[:count]
        return self[np.arange(count)]

    def with_rows(self, codes: np.ndarray, rows: np.ndarray) -> "RowTable":
        """Return a table in which the sorted, distinct `codes` have these rows."""
        if not len(codes):
            return self
        patch = Rows(codes, rows.astype(self.base.dtype, copy=False))
        patches = list(self.patches)
        changed = len(codes) + sum(len(each.codes) for each in patches)
        if self.base.nbytes <= SMALL_BYTES or changed > MAX_PATCHED_SHARE * len(self.base):
            return RowTable(_folded(self.base, (*patches, patch)))
        while patches and (len(patches) > 1 or not self._suits_two(patches[0], patch)):
            patch = patch.over(patches.pop())
        return RowTable(self.base, (*patches, patch))

    def folded(self) -> "RowTable":
        """Return an equal table without patches."""
        return RowTable(_folded(self.base, self.patches)) if self.patches else self

    def _suits_two(self, older: Rows, newer: Rows) -> bool:
        return len(newer.codes) ** 2 <= 16 * len(self.base) < len(older.codes) ** 2


def _folded(base: np.ndarray, patches: tuple[Rows, ...]) -> np.ndarray:
    size = max(len(base), *(patch.codes[-1] + 2 for patch in patches))
    folded = np.concatenate([base, base[-1:].repeat(size - len(base), axis=0)])
    for patch in patches:
        folded[patch.codes] = patch.values
    return folded
