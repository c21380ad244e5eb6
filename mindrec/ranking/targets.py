"""Ways to draw the examples that a `when` is fitted on: users, moments, and what they then took."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import CLICKED, Sequences
from mindrec.data.visits import find_visits
from mindrec.ranking.pairs import union

# The walk stops at up to so many moments, and takes the next few examples at each.
MAX_MOMENTS = 400
MAX_SCORED_ITEMS = 1_600_000  # summed over those moments
EXAMPLES_PER_MOMENT = 5
MIN_EXAMPLES = 200  # a small log has fewer moments, and takes more examples at each
# The moments for the coming days, as the shares of the period's events that have happened.
LATER_MOMENTS = (0.0, 0.25, 0.5)
USERS_PER_MOMENT = 1000
MAX_EVENTS = 800_000  # in the histories of one question's examples


class Examples(NamedTuple):
    """Users to predict for, in the order of their moments.

    Attributes:
        times: The user's own events and impressions are known before this time.
        moments: Everyone else's are known before this one, which several examples share.
        targets: Each example's distinct items, in the order of their codes.
        population: How many examples there were to sample from.
        shown: The items to choose among, or None for the whole catalogue.
    """

    users: np.ndarray
    times: np.ndarray
    moments: np.ndarray
    targets: Sequences
    population: int
    shown: Sequences | None = None


@dataclass(frozen=True, eq=False)
class FittingPeriod:
    """The newest part of a log, which the network has not seen.

    Attributes:
        log: The whole log.
        start: The period begins after this time.
        is_target: Which of the log's events are to be predicted. They are all in the period.
        day: The ranking's length of a day.
        scored_items: How many items are scored at each moment, which is most of its cost.
        rng: For the samples of users and items.
        sample_share: The share of the usual number of examples to draw, if time is short.
    """

    log: Interactions
    start: float
    is_target: np.ndarray
    day: float
    scored_items: int
    rng: np.random.Generator
    sample_share: float = 1.0

    @cached_property
    def times(self) -> np.ndarray:
        """The sorted times of the period's events."""
        times = np.asarray(self.log.histories.times)
        return np.sort(times[times > self.start])

    def sample(self, users: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the places of some runs of neighbours in time, and when each one's run begins."""
        order = np.argsort(times, kind="stable")
        # A moment costs milliseconds, which must stay small beside the training on these events.
        moments = int(np.clip((len(self.times) / 100) ** 1.5, 3, MAX_MOMENTS))
        size = max(EXAMPLES_PER_MOMENT, MIN_EXAMPLES // moments)
        # Its cost also grows with the catalogue, so a large one gets fewer and longer runs.
        merged = max(1, round(moments * self.scored_items / MAX_SCORED_ITEMS))
        moments //= merged
        size = max(1, min(size * merged, math.ceil(len(order) / moments)))
        runs = np.arange(len(order)) // size
        sampled = self.rng.permutation(np.unique(runs))[:moments]
        costs = np.bincount(runs, self.log.histories.lengths[users[order]])[sampled]
        sampled = self.thinned(sampled[: 1 + np.searchsorted(costs.cumsum(), MAX_EVENTS)])
        is_chosen = np.isin(runs, sampled)
        return order[is_chosen], times[order[runs[is_chosen] * size]]

    def thinned(self, sample: np.ndarray) -> np.ndarray:
        """Return as much of a random sample as there is time for."""
        return sample[: math.ceil(self.sample_share * len(sample))]


def visits(period: FittingPeriod) -> Examples:
    """Return a sample of returning users' visits, whose items are the targets."""
    found = find_visits(period.log, period.start, period.day, period.is_target, exclude_seen=False)
    chosen, moments = period.sample(found.users, found.starts)
    targets = union([found.targets.take(chosen)])
    return Examples(found.users[chosen], found.starts[chosen], moments, targets, len(found.users))


def shown_lists(period: FittingPeriod) -> Examples | None:
    """Return a sample of the lists of which a returning user clicked some items, not all."""
    shown = period.log.impressions
    if shown is None:
        return None
    starts = np.flatnonzero(~shown.tied())
    lists = Sequences(shown.items, np.append(starts, shown.event_count))
    clicks = lists.keep(shown.marked(CLICKED))
    users = shown.rows()[starts]
    times = np.asarray(shown.times)[starts]
    histories = period.log.histories
    first_events = np.asarray(histories.times).take(histories.offsets[users], mode="clip")
    is_returning = (histories.lengths[users] > 0) & (first_events < times)
    is_choice = (clicks.lengths > 0) & (clicks.lengths < lists.lengths)
    usable = np.flatnonzero((times > period.start) & is_returning & is_choice)
    chosen, moments = period.sample(users[usable], times[usable])
    chosen = usable[chosen]
    targets = union([clicks.take(chosen)])
    offered = union([lists.take(chosen)])
    return Examples(users[chosen], times[chosen], moments, targets, len(usable), offered)


def coming_days(period: FittingPeriod) -> Examples:
    """Return samples of users at a few moments, whose targets are all their later items."""
    events = period.log.histories.items_only()
    event_times = np.asarray(period.log.histories.times)
    rows = events.rows()
    users = []
    times = []
    targets = []
    populations = []
    for share in LATER_MOMENTS:
        time = period.times[int(share * len(period.times))]
        known = np.bincount(rows[event_times < time], minlength=len(events))
        later = events.keep(period.is_target & (event_times >= time))
        returning = period.rng.permutation(np.flatnonzero((known > 0) & (later.lengths > 0)))
        affordable = np.searchsorted(known[returning].cumsum(), MAX_EVENTS / len(LATER_MOMENTS))
        sampled = period.thinned(returning[: min(USERS_PER_MOMENT, 1 + affordable)])
        users.append(sampled)
        times.append(np.full(len(sampled), time))
        targets.append(union([later.take(sampled)]))
        populations.append(len(returning))
    moments = np.concatenate(times)
    stacked = Sequences.stack(targets)
    return Examples(np.concatenate(users), moments, moments, stacked, populations[0])
