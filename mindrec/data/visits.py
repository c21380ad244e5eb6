"""Cutting a log into visits: runs of one user's events with no long pause between them."""

from typing import NamedTuple

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import UNTIMED, Sequences

PAUSES_PER_DAY = 48  # a pause of half an hour ends a visit


class Visits(NamedTuple):
    """Some visits, each cut at its start or before one of its clicks.

    Attributes:
        users: Each visit's user code.
        starts: The time of its first event after the cut.
        targets: A row for each visit, with the distinct items to predict.
        clicks: A row for each visit, with its events before the cut.
    """

    users: np.ndarray
    starts: np.ndarray
    targets: Sequences
    clicks: Sequences

    def sample(self, limit: int, seed: int) -> "Visits":
        """Return up to `limit` random ones, in the order in which they began."""
        chosen = np.random.default_rng(seed).permutation(len(self.users))[:limit]
        chosen = chosen[np.lexsort((chosen, self.starts[chosen]))]
        targets = self.targets.take(chosen)
        return Visits(self.users[chosen], self.starts[chosen], targets, self.clicks.take(chosen))

    def distinct_count(self) -> int:
        """Return the number of visits, of which each may be cut at several clicks."""
        began = self.starts.copy()
        has_clicks = self.clicks.lengths > 0
        began[has_clicks] = np.asarray(self.clicks.times)[self.clicks.offsets[:-1][has_clicks]]
        return len(set(zip(self.users.tolist(), began.tolist(), strict=True)))


def visit_pause(day: float) -> float:
    """Return the shortest pause that ends a visit, given a model's length of a day."""
    return day / PAUSES_PER_DAY


def begins_visit(log: Interactions, day: float) -> np.ndarray:
    """Return which of the log's events are the first of a visit."""
    pauses = np.diff(np.asarray(log.histories.times, np.float64), prepend=0)
    return (np.diff(log.histories.rows(), prepend=-1) > 0) | (pauses >= visit_pause(day))


def find_visits(
    log: Interactions, after: float, day: float, is_target: np.ndarray, *, exclude_seen: bool
) -> Visits:
    """Return the visits that begin after a time, by users who had been there before.

    A visit without a target is left out.

    Args:
        log: The events.
        after: The time after which a visit must begin.
        day: The model's length of a day, in the unit of the log's times.
        is_target: Which of the log's events may be targets.
        exclude_seen: Whether an item that the user had before the visit is no target.
    """
    histories = log.histories
    times = np.asarray(histories.times)
    users = histories.rows()
    is_first = np.diff(users, prepend=-1) > 0
    begins = begins_visit(log, day)
    visit_of_event = begins.cumsum() - 1
    first_events = np.flatnonzero(begins)

    is_eligible = (times[first_events] > after) & ~is_first[first_events]
    is_target = is_target & is_eligible[visit_of_event] & ~histories.marked(UNTIMED)
    if exclude_seen:
        _, first_of_pair, pair = np.unique(histories.keys(), return_index=True, return_inverse=True)
        is_target &= first_of_pair[pair] >= first_events[visit_of_event]
    visits, sizes = np.unique(visit_of_event[is_target], return_counts=True)
    targets = Sequences.from_lengths(histories.items[is_target], sizes).distinct()
    places = first_events[visits]
    no_clicks = histories.take(users[places], last=0)
    return Visits(users[places], times[places], targets, no_clicks)


def has_kind(log: Interactions, kinds: np.ndarray) -> np.ndarray:
    """Return which of the log's events have one of these kind codes. Without any, all do."""
    if not len(kinds):
        return np.ones(log.histories.event_count, bool)
    return np.isin(np.asarray(log.histories.kinds), kinds)


def first_event_times(log: Interactions) -> np.ndarray:
    """Return the time of each item's first event, or infinity for an item without one."""
    firsts = np.full(len(log.items), np.inf)
    np.minimum.at(firsts, log.histories.items, np.asarray(log.histories.times, np.float64))
    return firsts
