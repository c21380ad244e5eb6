"""Ragged lists of events, in memory proportional to their number."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

# Bits of `Sequences.marks`.
LEARNED = 1  # the network was trained on this event
UNTIMED = 2  # the event had no usable time; its stored time only keeps the history in order
LIFTED = 4  # a negative event that no longer holds, because its user took the item again
CLICKED = 8  # an impression that was clicked
REPORTED = 16  # an impression that came with a click column, so no event is taken for its click
RECEIVED = 32  # a server took this event
STAMPED = 64  # it came to the server without a time, and a log has not given it one since

FEW_KEYS = 256  # so few are sorted faster in one step than in several


@dataclass(frozen=True, eq=False)
class Sequences:
    """A list of item codes for each row, stored as in a CSR matrix.

    Row `r` is `items[offsets[r]:offsets[r + 1]]`, oldest first. Users' histories also have the
    optional columns, each with one value for each entry of `items`.

    Attributes:
        times: Exact times. A `Clock` says what they mean.
        kinds: Codes of event kinds, 0 for none.
        marks: Bits such as `LEARNED` and `UNTIMED`.
        id_hashes: Hashes of the events' own ids, 0 for none.
    """

    items: np.ndarray
    offsets: np.ndarray
    times: np.ndarray | None = None
    kinds: np.ndarray | None = None
    marks: np.ndarray | None = None
    id_hashes: np.ndarray | None = None

    @classmethod
    def from_lengths(
        cls, items: np.ndarray, lengths: np.ndarray | list[int], **columns: Any
    ) -> "Sequences":
        """Cuts `items` into consecutive rows of these lengths."""
        return cls(items.astype(np.int32, copy=False), offsets_of(lengths), **columns)

    @classmethod
    def from_pairs(cls, rows: np.ndarray, items: np.ndarray, count: int) -> "Sequences":
        """Groups `items` into `count` rows, keeping their order within each."""
        return cls.from_lengths(items[stable_order(rows)], np.bincount(rows, minlength=count))

    @classmethod
    def from_table(cls, table: np.ndarray) -> "Sequences":
        """Keeps the entries of a `[rows, width]` table that are not -1."""
        is_item = table >= 0
        return cls.from_lengths(table[is_item], is_item.sum(axis=1))

    @classmethod
    def empty(cls, rows: int) -> "Sequences":
        return cls(np.zeros(0, np.int32), np.zeros(rows + 1, np.int64))

    @classmethod
    def stack(cls, parts: list["Sequences"]) -> "Sequences":
        """Concatenates the parts' rows. A column that any part lacks is dropped."""
        items, *others = (
            None if any(each is None for each in column) else np.concatenate(column)
            for column in zip(*(part.columns for part in parts), strict=True)
        )
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.asarray(items), offsets_of(lengths), *others)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.items[self.offsets[row] : self.offsets[row + 1]]

    @property
    def columns(self) -> tuple[Any, ...]:
        return self.items, self.times, self.kinds, self.marks, self.id_hashes

    @property
    def event_count(self) -> int:
        """The number of entries in all rows."""
        return len(self.items)

    def folded(self) -> "Sequences":
        """Returns the table in one piece. Only `overlay.Patched` is stored in several."""
        return self

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def rows(self) -> np.ndarray:
        """Returns the row of each entry."""
        return np.arange(len(self), dtype=np.int32).repeat(self.lengths)

    def ages(self) -> np.ndarray:
        """Returns how many entries follow each one in its row."""
        return (self.offsets[1:] - 1).repeat(self.lengths) - np.arange(len(self.items))

    def keys(self) -> np.ndarray:
        """Returns each (row, item) pair as one integer, for set operations."""
        return np.arange(0, len(self) << 32, 1 << 32).repeat(self.lengths) + self.items

    def marked(self, mark: int) -> np.ndarray:
        """Returns which entries have this bit in their `marks`."""
        return np.zeros(len(self.items), bool) if self.marks is None else (self.marks & mark) > 0

    def tied(self) -> np.ndarray:
        """Returns which entries share their time, and so their basket, with the one before."""
        tied = np.zeros(len(self.items) + 1, bool)
        if self.times is not None:
            timed = ~self.marked(UNTIMED)
            tied[1:-1] = (self.times[1:] == self.times[:-1]) & timed[1:] & timed[:-1]
            tied[self.offsets] = False
        return tied[:-1]

    def at(self, places: np.ndarray | slice, offsets: np.ndarray) -> "Sequences":
        """Gathers the entries at `places` into new rows, which `offsets` delimits."""
        items, *others = [None if column is None else column[places] for column in self.columns]
        return Sequences(np.asarray(items), offsets, *others)

    def items_only(self) -> "Sequences":
        """Drops the other columns, which makes later gathers cheaper."""
        return Sequences(self.items, self.offsets)

    def take(self, rows: np.ndarray, last: int | np.ndarray | None = None) -> "Sequences":
        """Returns some rows, optionally cut to their `last` entries. Row -1 is empty."""
        ends = self.offsets[rows + 1]
        lengths = np.maximum(ends - self.offsets[rows], 0)
        lengths = lengths if last is None else np.minimum(lengths, last)
        if len(rows) == 1:  # the usual case in a server, where a slice is much cheaper
            return self.at(slice(ends[0] - lengths[0], ends[0]), np.array([0, lengths[0]]))
        offsets = offsets_of(lengths)
        return self.at((ends - offsets[1:]).repeat(lengths) + np.arange(offsets[-1]), offsets)

    def keep(self, entries: np.ndarray) -> "Sequences":
        """Keeps the entries where a mask is true. Every row stays, though it may be empty."""
        return self if entries.all() else self.at(entries, offsets_of(entries)[self.offsets])

    def join(self, other: "Sequences") -> "Sequences":
        """Appends each row of `other` to the same row of this."""
        order = np.argsort(np.concatenate([self.rows(), other.rows()]), kind="stable")
        return Sequences.stack([self, other]).at(order, self.offsets + other.offsets)

    def distinct(self) -> "Sequences":
        """Keeps only the first entry of each item in each row."""
        first = np.zeros(len(self.items), bool)
        first[np.unique(self.keys(), return_index=True)[1]] = True
        return self.keep(first)

    def padded(self, width: int, fill: int = 0, values: np.ndarray | None = None) -> np.ndarray:
        """Returns each row's newest items as a `[rows, width]` table, padded on the left.

        With `values`, which has one value for each entry, the table holds those instead.
        """
        ages = np.arange(width - 1, -1, -1)
        present = ages < self.lengths[:, None]
        table = np.full(present.shape, fill, np.int64)
        places = (self.offsets[1:, None] - 1 - ages)[present]
        table[present] = (self.items if values is None else values)[places]
        return table


def offsets_of(lengths: np.ndarray | list[int]) -> np.ndarray:
    """Returns where each row starts, and then where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    return offsets.cumsum()


def pair_keys(rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Packs (row, item) pairs into integers that sort as the pairs do. An item may be -1."""
    return (rows.astype(np.int64) << 32) + items


def stable_order(keys: np.ndarray) -> np.ndarray:
    """Returns a stable `argsort` of integers.

    Where a key and its position fit in one integer, sorting those is several times faster.
    """
    bits = len(keys).bit_length()
    if len(keys) < FEW_KEYS or max(-int(keys.min()), int(keys.max())) >> (63 - bits):
        return keys.argsort(kind="stable")
    packed = np.left_shift(keys, bits, dtype=np.int64)
    packed += np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def ends_of_runs(values: np.ndarray) -> np.ndarray:
    """Returns which values differ from the next one. The last does."""
    is_last = np.empty(len(values), bool)
    is_last[-1:] = True
    np.not_equal(values[:-1], values[1:], out=is_last[:-1])
    return is_last
