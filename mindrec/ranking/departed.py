"""What the visitors who have expired with a single event added to the items' counts."""

from typing import NamedTuple

import numpy as np

from mindrec.data.clock import LONG_AGO
from mindrec.data.sequences import Sequences
from mindrec.ranking.counts import decayed


class Departed(NamedTuple):
    """The counts of events that the log no longer holds.

    Attributes:
        items: The sorted codes of their items.
        counts: Each item's count at the time `until`, as `[items, half-lives]`.
        first: The time of each item's first event.
        until: The time of the newest event, as an array of one.
    """

    items: np.ndarray = np.zeros(0, np.int32)
    counts: np.ndarray = np.zeros((0, 1))
    first: np.ndarray = np.zeros(0)
    until: np.ndarray = np.array([float(LONG_AGO)])

    def including(self, events: Sequences, half_lives: np.ndarray) -> "Departed":
        """Return the counts with these events too."""
        if not events.event_count:
            return self
        times = np.full(events.event_count, LONG_AGO) if events.times is None else events.times
        until = max(self.until.item(), float(times.max()))
        items, places = np.unique(np.concatenate([self.items, events.items]), return_inverse=True)
        held = self.counts * decayed(self.until, until, half_lives)
        counts = np.zeros((len(items), len(half_lives)))
        np.add.at(counts, places, np.concatenate([held, decayed(times, until, half_lives)]))
        first = np.full(len(items), np.inf)
        np.minimum.at(first, places, np.concatenate([self.first, times]))
        return Departed(items, counts, first, np.array([until]))
