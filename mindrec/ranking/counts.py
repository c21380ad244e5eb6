"""Counting events with a decay by their age, for the ranking and the baselines alike."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mindrec.data.sequences import Sequences
from mindrec.ranking.changes import HistoryChange, Increments
from mindrec.ranking.pairs import distinct_codes
from mindrec.ranking.tables import Rows, RowTable

# Weights are rescaled before they reach 2 to this power, far below a float64's limit.
MAX_DOUBLINGS = 500
# No weight is halved more often, which avoids denormal numbers. They are very slow.
MAX_HALVINGS = 60

_NOTHING = Increments.of(Sequences.empty(0))


def decayed(times: np.ndarray, now: float, half_lives: np.ndarray) -> np.ndarray:
    """Return the weights `[events, half-lives]`, which are 1 for an event at `now` or later."""
    ages = np.maximum(float(now) - times.astype(np.float64), 0)
    return np.exp2(-np.minimum(ages[:, None] / half_lives, MAX_HALVINGS))


@dataclass(frozen=True, eq=False)
class DecayedCounts:
    """Each item's count of events at the time `now`, at several half-lives.

    The result does not depend on the order or the grouping in which the events were added.

    Attributes:
        stored: The counts at the time `reference`, at which a later event counts for more than 1.
            So time can pass without any row being changed.
        ahead: The few events that are later than `now`, as from a device with a fast clock. Each
            counts for 1 until `now` reaches it, and then joins `stored`.
    """

    half_lives: np.ndarray
    now: float
    stored: RowTable
    reference: float
    ahead: Increments = _NOTHING

    @classmethod
    def empty(cls, half_lives: np.ndarray, now: float) -> "DecayedCounts":
        stored = RowTable.of(np.zeros((0, len(half_lives))))
        return cls(half_lives, float(now), stored, float(now))

    @classmethod
    def of_users(cls, histories: Sequences, half_lives: np.ndarray, now: float) -> "DecayedCounts":
        """Count each item's users. A user counts once, by their newest event on the item."""
        counts = cls.empty(half_lives, now)
        for change in HistoryChange.from_nothing(histories, now):
            counts = counts.after(change.by_user, now)
        return counts

    def at(self, items: np.ndarray) -> np.ndarray:
        """Return these items' counts, as `[items, half-lives]`."""
        counts = self.stored[items] * self._decay_until(self.now)
        if len(self.ahead.items):
            counts += self._counts_ahead[items][:, None]
        # Taking an event back may leave a rounding error below zero.
        return np.maximum(counts, 0, out=counts)

    def after(self, events: Increments, now: float) -> "DecayedCounts":
        """Return the counts with these events too, once the clock has moved on to `now`."""
        now = float(now)
        stored = self.stored
        reference = self.reference
        if now - reference > MAX_DOUBLINGS * self.half_lives.min():
            stored = RowTable(stored.folded().base * self._decay_until(now))
            reference = now

        if len(self.ahead.items):
            events = self.ahead.joined(events)
        is_ahead = events.times > now
        ahead = _NOTHING
        if is_ahead.any():
            ahead = events.keep(is_ahead)
            events = events.keep(~is_ahead)

        codes, places = distinct_codes(events.items)
        rows = stored[codes]
        since = events.times - reference
        for column, half_life in enumerate(self.half_lives):
            weights = np.exp2(np.maximum(since / half_life, -MAX_DOUBLINGS))
            rows[:, column] += np.bincount(places, events.signs * weights, len(codes))
        return DecayedCounts(self.half_lives, now, stored.with_rows(codes, rows), reference, ahead)

    def until(self, now: float) -> "DecayedCounts":
        """Return the counts once the clock has moved on to `now`."""
        return self if float(now) == self.now else self.after(_NOTHING, now)

    @cached_property
    def _counts_ahead(self) -> RowTable:
        codes, places = np.unique(self.ahead.items, return_inverse=True)
        return RowTable(np.zeros(1), (Rows(codes, np.bincount(places, self.ahead.signs)),))

    def _decay_until(self, now: float) -> np.ndarray:
        return np.exp2((self.reference - now) / self.half_lives)
