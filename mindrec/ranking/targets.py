"""Ways to draw the examples that a `when` is fitted on: users, moments, and what they then took."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import CLICKED, UNTIMED, Sequences, offsets_of
from mindrec.data.visits import begins_visit, find_visits, visit_pause
from mindrec.ranking.pairs import union
from mindrec.ranking.recent import visit_lengths

# The walk stops at up to so many moments, and takes the next few examples at each.
MAX_MOMENTS = 400
MAX_SCORED_ITEMS = 1_600_000  # summed over those moments
# A question about the next minutes takes its examples from so many events, which bounds the walk.
MAX_WALKED_EVENTS = 500_000
EXAMPLES_PER_MOMENT = 5
MIN_EXAMPLES = 200  # a small log has fewer moments, and takes more examples at each
# The moments for the coming days, as the shares of the period's events that have happened.
LATER_MOMENTS = (0.0, 0.25, 0.5)
USERS_PER_MOMENT = 1000
MAX_EVENTS = 800_000  # in the histories of one question's examples
MAX_CLICKS = 4000  # to predict
# If fewer of the clicks follow another within a visit, those that begin one are predicted too.
MIN_SHARE_WITHIN_VISITS = 0.2
CLICKS_PER_GROUP = 128
MIN_GROUPS = 8


class Examples(NamedTuple):
    """Users to predict for, in the order of their moments.

    Attributes:
        histories: Their events so far.
        times: Their own impressions are known before this time.
        moments: Everyone else's events and impressions are known before this one, which several
            examples share.
        targets: Each example's distinct items, in the order of their codes.
        population: How many examples there were to sample from.
        shown: The items to choose among, or None for the whole catalogue.
    """

    users: np.ndarray
    histories: Sequences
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
        day: The ranking's length of a day, or 0 if it has no times.
        scored_items: How many items are scored at each moment, which is most of its cost.
        rng: For the samples of users and items.
        sample_share: The share of the usual number of examples to draw, if time is short.
        end: No later list is an example.
    """

    log: Interactions
    start: float
    is_target: np.ndarray
    day: float
    scored_items: int
    rng: np.random.Generator
    sample_share: float = 1.0
    end: float = math.inf

    @cached_property
    def times(self) -> np.ndarray:
        """The sorted times of the period's events."""
        times = np.asarray(self.log.histories.times)
        return np.sort(times[times > self.start])

    def beginning(self) -> "FittingPeriod":
        """Return the period with only the targets among its first `MAX_WALKED_EVENTS` events."""
        if not self.day or len(self.times) <= MAX_WALKED_EVENTS:
            return self
        end = self.times[MAX_WALKED_EVENTS]
        is_target = self.is_target & (np.asarray(self.log.histories.times) <= end)
        return replace(self, is_target=is_target, end=end)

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

    def before(self, users: np.ndarray, times: np.ndarray) -> Sequences:
        """Return each user's events before a time of their own."""
        return entries_before(self.log.histories, users, times)

    def prefixes(self, users: np.ndarray, events: np.ndarray) -> Sequences:
        """Return each user's events before one of their own, given by its place in the log."""
        histories = self.log.histories
        whole = histories.take(users)
        later = histories.offsets[users + 1] - events
        return whole.keep(whole.ages() >= later[whole.rows()])

    def affordable(self, history_lengths: np.ndarray) -> np.ndarray:
        """Return the places of a random sample of clicks, given their histories' lengths."""
        order = self.rng.permutation(len(history_lengths))[:MAX_CLICKS]
        count = 1 + np.searchsorted(history_lengths[order].cumsum(), MAX_EVENTS)
        return self.thinned(order[:count])

    def thinned(self, sample: np.ndarray) -> np.ndarray:
        """Return as much of a random sample as there is time for."""
        return sample[: math.ceil(self.sample_share * len(sample))]


def entries_before(table: Sequences, users: np.ndarray, times: np.ndarray) -> Sequences:
    """Return each user's entries before a time of their own."""
    whole = table.take(users)
    return whole.keep(np.asarray(whole.times) < times[whole.rows()])


def next_clicks(period: FittingPeriod) -> Examples:
    """Return a sample of the clicks that follow another, each of which is a target.

    Where visits have several clicks, only those within a visit are taken. Some of the examples
    lose what a `history` of bare items lacks: its user, its times and maybe its earlier visits.
    """
    log = period.log.histories
    users = log.rows()
    is_usable = period.is_target & (np.diff(users, prepend=-1) == 0)
    if not period.day:
        events = np.flatnonzero(is_usable)
        sampled = events[period.affordable(events - log.offsets[users[events]])]
        histories = period.prefixes(users[sampled], sampled)
        return untimed_examples(users[sampled], histories, log.items[sampled], len(events))

    is_within_visit = is_usable & ~begins_visit(period.log, period.day)
    if is_within_visit.sum() >= MIN_SHARE_WITHIN_VISITS * is_usable.sum():
        is_usable = is_within_visit
    events = np.flatnonzero(is_usable)
    population = len(events)
    times = np.asarray(log.times)
    # Neighbours in time are often one user's, so a large period is thinned out first.
    events = period.rng.permutation(events)[:MAX_CLICKS]
    chosen, moments = period.sample(users[events], times[events])
    events = events[chosen]
    histories = period.prefixes(users[events], events)
    forms = period.rng.integers(4, size=len(events))
    is_bare = forms < 2
    in_visit = visit_lengths(histories, visit_pause(period.day), None)
    kept = np.where(forms == 0, in_visit, histories.lengths)
    histories = histories.take(np.arange(len(events)), last=kept)
    histories = _as_just_made(histories, is_bare, times[events])
    targets = Sequences.from_table(log.items[events, None])
    codes = np.where(is_bare, -1, users[events])
    return Examples(codes, histories, times[events], moments, targets, population)


def untimed_examples(
    users: np.ndarray, histories: Sequences, clicks: np.ndarray, population: int
) -> Examples:
    """Return examples of the click after each history, for a log without times.

    Their moments only number the groups in which they are described.
    """
    moments = np.arange(len(users)) // max(1, min(CLICKS_PER_GROUP, len(users) // MIN_GROUPS))
    targets = Sequences.from_table(clicks[:, None])
    return Examples(users, histories, moments, moments, targets, population)


def _as_just_made(histories: Sequences, is_bare: np.ndarray, times: np.ndarray) -> Sequences:
    """Turn some rows into bare items, which count as taken at that row's time."""
    rows = histories.rows()
    new_times = np.where(is_bare[rows], times[rows], np.asarray(histories.times))
    kinds = None if histories.kinds is None else histories.kinds * ~is_bare[rows]
    marks = np.where(is_bare[rows], np.uint8(UNTIMED), np.asarray(histories.marks))
    return replace(histories, times=new_times, kinds=kinds, marks=marks)


def visits(period: FittingPeriod) -> Examples:
    """Return a sample of returning users' visits, whose targets are the items yet to come.

    Each visit is an example at its start. One of several events is another at a random later one.
    """
    log = period.log.histories
    found = find_visits(period.log, period.start, period.day, period.is_target, exclude_seen=False)
    chosen, moments = period.sample(found.users, found.starts)
    users = found.users[chosen]
    firsts = log.offsets[users] + period.before(users, found.starts[chosen]).lengths
    bounds = np.append(np.flatnonzero(begins_visit(period.log, period.day)), log.event_count)
    ends = bounds[np.searchsorted(bounds, firsts, "right")]
    cuts = firsts + 1 + period.rng.integers(np.maximum(ends - firsts - 1, 1))

    visit = np.repeat(np.arange(len(users)), 2)
    events = np.stack([firsts, cuts], axis=1).ravel()
    lengths = ends[visit] - events
    offsets = offsets_of(lengths)
    places = np.repeat(events - offsets[:-1], lengths) + np.arange(offsets[-1])
    rest = log.items_only().at(places, offsets).keep(period.is_target[places])
    rows = np.flatnonzero(rest.lengths)
    users = users[visit[rows]]
    histories = period.prefixes(users, events[rows])
    times = np.asarray(log.times)[events[rows]]
    targets = union([rest.take(rows)])
    return Examples(users, histories, times, moments[visit[rows]], targets, len(found.users))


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
    usable = np.flatnonzero(
        (times > period.start) & (times <= period.end) & is_returning & is_choice
    )
    chosen, moments = period.sample(users[usable], times[usable])
    chosen = usable[chosen]
    targets = union([clicks.take(chosen)])
    offered = union([lists.take(chosen)])
    known = period.before(users[chosen], times[chosen])
    return Examples(users[chosen], known, times[chosen], moments, targets, len(usable), offered)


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
    codes = np.concatenate(users)
    return Examples(codes, period.before(codes, moments), moments, moments, stacked, populations[0])
