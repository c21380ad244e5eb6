"""Ragged lists of item codes, in memory proportional to the events."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Sequences:
    """Row `r` is `items[offsets[r]:offsets[r + 1]]`, oldest click first."""

    items: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lengths(cls, items: np.ndarray, lengths: np.ndarray | list[int]) -> "Sequences":
        offsets = np.zeros(len(lengths) + 1, np.int64)
        offsets[1:] = lengths
        return cls(items.astype(np.int32, copy=False), offsets.cumsum())

    @classmethod
    def from_pairs(cls, rows: np.ndarray, items: np.ndarray, count: int) -> "Sequences":
        """Group `items` into `count` rows, keeping their order within each."""
        return cls.from_lengths(items[np.argsort(rows, kind="stable")], np.bincount(rows, minlength=count))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.items[self.offsets[row] : self.offsets[row + 1]]

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.lengths)

    def ages(self) -> np.ndarray:
        """How many entries follow each one in its row."""
        return np.repeat(self.offsets[1:] - 1, self.lengths) - np.arange(len(self.items))

    def keys(self) -> np.ndarray:
        """Each (row, item) pair as one integer, for set operations."""
        return pair_keys(self.rows(), self.items)

    def take(self, rows: np.ndarray, last: int | np.ndarray | None = None) -> "Sequences":
        """Some rows, optionally cut to their `last` entries."""
        lengths = self.lengths[rows] if last is None else np.minimum(self.lengths[rows], last)
        if len(rows) == 1:  # a live request takes its one row many times over
            end = self.offsets[rows[0] + 1]
            return Sequences(self.items[end - lengths[0] : end], np.array([0, lengths[0]]))
        ends = np.cumsum(lengths)
        positions = np.repeat(self.offsets[rows + 1] - ends, lengths) + np.arange(lengths.sum())
        return Sequences.from_lengths(self.items[positions], lengths)

    def keep(self, entries: np.ndarray) -> "Sequences":
        """The entries where a mask is true. Every row stays, though it may be empty."""
        if entries.all():
            return self
        return Sequences(self.items[entries], np.concatenate([[0], np.cumsum(entries)])[self.offsets])

    def join(self, other: "Sequences") -> "Sequences":
        """Each row followed by the same row of `other`."""
        rows, items = np.concatenate([self.rows(), other.rows()]), np.concatenate([self.items, other.items])
        return Sequences.from_pairs(rows, items, max(len(self), len(other)))

    def distinct(self) -> "Sequences":
        """Each row with only the first click on each item."""
        first = np.zeros(len(self.items), bool)
        first[np.unique(self.keys(), return_index=True)[1]] = True
        return self.keep(first)

    def padded(self, width: int, fill: int = 0) -> np.ndarray:
        """`[rows, width]` with the newest entries, padded on the left."""
        ages = np.arange(width - 1, -1, -1)
        present = ages < self.lengths[:, None]
        table = np.full(present.shape, fill, np.int64)
        table[present] = self.items[(self.offsets[1:, None] - 1 - ages)[present]]
        return table


def pair_keys(rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Items from -1 (none) up give distinct keys."""
    return (rows.astype(np.int64) << 32) + items
