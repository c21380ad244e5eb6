"""What a batch has done to some users' histories, in the form that running counts need."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mindrec.data.clock import LONG_AGO
from mindrec.data.sequences import Sequences
from mindrec.ranking.pairs import DistinctItems, distinct_codes, find

# A small block stays in the CPU's cache, but each block also copies tables of all items.
EVENTS_PER_BLOCK = (200_000, 2_000_000)
EVENTS_PER_ITEM = 20


class Increments(NamedTuple):
    """Events to count. One whose sign is -1 takes back an event that was counted before."""

    items: np.ndarray
    times: np.ndarray
    signs: np.ndarray

    @classmethod
    def of(cls, events: Sequences) -> "Increments":
        """Count each of these events once."""
        return cls(events.items, times_of(events), np.ones(len(events.items), np.int8))

    def keep(self, is_kept: np.ndarray) -> "Increments":
        return Increments(*(column[is_kept] for column in self))

    def joined(self, other: "Increments") -> "Increments":
        return Increments(*map(np.concatenate, zip(self, other, strict=True)))


@dataclass(frozen=True, eq=False)
class HistoryChange:
    """Some users' events, or their impressions, before and after a batch.

    Attributes:
        users: Their sorted codes. `before` and `after` have a row for each.
        now: The clock's time after the batch. A few of the events may be later.
    """

    users: np.ndarray
    before: Sequences
    after: Sequences
    now: float

    @classmethod
    def between(
        cls, old: Sequences, new: Sequences, users: np.ndarray, now: float
    ) -> "HistoryChange":
        """Return the change between two tables that differ only in the rows `users`."""
        before = old.take(np.where(users < len(old), users, -1))
        return cls(users, before, new.take(users), now)

    @classmethod
    def from_nothing(cls, table: Sequences, now: float) -> Iterator["HistoryChange"]:
        """Yield changes that build a whole table, in blocks of users whose memory is bounded."""
        table = table.folded()
        size = np.clip(EVENTS_PER_ITEM * int(table.items.max(initial=0)), *EVENTS_PER_BLOCK)
        cuts = table.offsets.searchsorted(np.arange(size, table.event_count, size))
        for first, last in pairwise([0, *np.unique(cuts), len(table)]):
            offsets = table.offsets[first : last + 1]
            events = table.at(slice(offsets[0], offsets[-1]), offsets - offsets[0])
            users = np.arange(first, last)
            yield cls(users, table.take(users, last=0), events, now)

    def only(self, mark: int) -> "HistoryChange":
        """Return the change to the entries that have this mark."""
        before = self.before.keep(self.before.marked(mark))
        after = self.after.keep(self.after.marked(mark))
        return HistoryChange(self.users, before, after, self.now)

    @cached_property
    def old(self) -> DistinctItems:
        return DistinctItems.of(self.before)

    @cached_property
    def new(self) -> DistinctItems:
        return DistinctItems.of(self.after)

    @cached_property
    def gained(self) -> Sequences:
        """The items that each user had not had before."""
        was_known, _ = self._matches
        return self.new.pairs.keep(~was_known)

    @cached_property
    def lost(self) -> Sequences:
        """The items that each row has no more, as a visitor's after a login."""
        is_gone = np.ones(self.old.pairs.event_count, bool)
        is_gone[self._matches[1]] = False
        return self.old.pairs.keep(is_gone)

    @cached_property
    def gained_items(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted, distinct items of `gained`, and each of its entries' place among them."""
        return distinct_codes(self.gained.items)

    @cached_property
    def by_user(self) -> Increments:
        """The change to counts in which a user counts once for an item, by their newest event."""
        old_times = times_of(self.before)[self.old.newest]
        new_times = times_of(self.after)[self.new.newest]
        was_known, places = self._matches
        has_same_time = new_times[was_known] == old_times[places]
        is_added = ~was_known
        is_added[was_known] = ~has_same_time
        is_gone = np.ones(len(old_times), bool)
        is_gone[places[has_same_time]] = False
        items = np.concatenate([self.new.pairs.items[is_added], self.old.pairs.items[is_gone]])
        times = np.concatenate([new_times[is_added], old_times[is_gone]])
        sizes = [np.count_nonzero(is_added), np.count_nonzero(is_gone)]
        return Increments(items, times, np.repeat([1, -1], sizes))

    @cached_property
    def _matches(self) -> tuple[np.ndarray, np.ndarray]:
        return find(self.old.keys, self.new.keys)


def times_of(events: Sequences) -> np.ndarray:
    """Return the events' times as floats. Without times, they all happened long ago."""
    if events.times is None:
        return np.full(len(events.items), float(LONG_AGO))
    return events.times.astype(np.float64)
