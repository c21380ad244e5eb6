"""Cutting a log into visits: runs of one user's events with no long pause between them."""

from typing import NamedTuple

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import UNTIMED, Sequences

PAUSES_PER_DAY = 48  # a pause of half an hour ends a visit


class Visits(NamedTuple):
    """Some visits.

    Attributes:
        users: Each visit's user code.
        starts: The time of its first event.
        targets: A row for each visit, with the distinct items that were taken in it.
    """

    users: np.ndarray
    starts: np.ndarray
    targets: Sequences

    def sample(self, limit: int, seed: int) -> "Visits":
        """Return up to `limit` random ones, in the order in which they began."""
        chosen = np.random.default_rng(seed).permutation(len(self.users))[:limit]
        chosen = chosen[np.lexsort((chosen, self.starts[chosen]))]
        return Visits(self.users[chosen], self.starts[chosen], self.targets.take(chosen))


def visit_pause(day: float) -> float:
    """Return the shortest pause that ends a visit, given a model's length of a day."""
    return day / PAUSES_PER_DAY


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
    pauses = np.diff(times.astype(np.float64), prepend=0)
    begins_visit = is_first | (pauses >= visit_pause(day))
    visit_of_event = begins_visit.cumsum() - 1
    first_events = np.flatnonzero(begins_visit)

    is_eligible = (times[first_events] > after) & ~is_first[first_events]
    is_target = is_target & is_eligible[visit_of_event] & ~histories.marked(UNTIMED)
    if exclude_seen:
        _, first_of_pair, pair = np.unique(histories.keys(), return_index=True, return_inverse=True)
        is_target &= first_of_pair[pair] >= first_events[visit_of_event]
    visits, sizes = np.unique(visit_of_event[is_target], return_counts=True)
    targets = Sequences.from_lengths(histories.items[is_target], sizes).distinct()
    return Visits(users[first_events[visits]], times[first_events[visits]], targets)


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
