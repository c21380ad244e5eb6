"""The examples that the ranking is fitted on, from a replay of the log's newest period.

An example is a user at some moment of the period, with every feature as it stood then.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from mindrec.data.impressions import KEPT_DAYS, passes
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from mindrec.data.sequences import CLICKED, UNTIMED, Sequences, offsets_of
from mindrec.data.visits import PAUSES_PER_DAY
from mindrec.engine import Engine
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.features import ItemSignals, RankingFeatures
from mindrec.ranking.pairs import find, union
from mindrec.ranking.regression import Choices
from mindrec.ranking.scorers import HOT_ITEMS, HotItems, NowScorer, RankingScorer
from mindrec.retrieval.index import Eligible

# For "live" the replay stops at up to so many moments, and takes the next few visits at each.
MAX_MOMENTS = 400
MAX_SCORED_ITEMS = 1_600_000  # summed over those moments
VISITS_PER_MOMENT = 5
MIN_VISITS = 200  # a small log has fewer moments, and takes more visits at each
# The moments for "later", as the shares of the period's events that have happened.
LATER_MOMENTS = (0.0, 0.25, 0.5)
USERS_PER_MOMENT = 1000
MAX_EVENTS = 800_000  # in the histories of one kind of examples
RETRIEVED = {"live": 10, "later": 30}
SAMPLED = 100
RISING_ITEMS = 50

# Weights under which retrieval finds the items that any term favours.
_BROAD = {
    "interest.best": 0.3,
    "interest.taste": 0.2,
    "interest.users": 0.2,
    "together.all": 1.0,
    "trend.2": 0.4,
    "trend.3": 0.4,
    "trend.4": 0.4,
    "trend.new": 0.2,
}
_RISING = {"trend.1": 1.0, "trend.2": 1.0, "trend.3": 0.5, "trend.new": 0.5}


class Examples(NamedTuple):
    """Users to predict for, in the order of their moments.

    Attributes:
        times: The user's own events and impressions are known before this time.
        moments: Everyone else's are known before this one, which several examples share.
        population: How many examples there were to sample from.
        shown: The items to choose among, or None for the whole catalogue.
    """

    users: np.ndarray
    times: np.ndarray
    moments: np.ndarray
    targets: Sequences
    population: int
    shown: Sequences | None = None


class Timeline:
    """A table with a row for each user, whose entries can be cut off at any time."""

    def __init__(self, table: Sequences, start: float) -> None:
        self.table = table
        self.times = np.asarray(table.times)
        self.rows = table.rows()
        self._lengths_at_start = table.items_only().keep(self.times <= start).lengths
        later = np.flatnonzero(self.times > start)
        self._order = later[np.argsort(self.times[later], kind="stable")]
        self.later_times = self.times[self._order]

    def before(self, users: np.ndarray, times: np.ndarray) -> Sequences:
        """Return each user's entries before a time of their own."""
        whole = self.table.take(users)
        return whole.keep(np.asarray(whole.times) < times[whole.rows()])

    def changes(self, moments: np.ndarray) -> Iterator[tuple[np.ndarray, Sequences, Sequences]]:
        """For each rising moment, yield the users with new entries, and their old and new rows."""
        lengths = self._lengths_at_start.copy()
        done = 0
        for end in np.searchsorted(self.later_times, moments):
            users, counts = np.unique(self.rows[self._order[done:end]], return_counts=True)
            before = self._beginnings(users, lengths[users])
            lengths[users] += counts
            yield users, before, self._beginnings(users, lengths[users])
            done = end

    def _beginnings(self, users: np.ndarray, lengths: np.ndarray) -> Sequences:
        offsets = offsets_of(lengths)
        starts = np.repeat(self.table.offsets[users] - offsets[:-1], lengths)
        return self.table.at(starts + np.arange(offsets[-1]), offsets)


class Replay:
    """Draws examples from a period, and computes their features by walking through it.

    Args:
        log: The whole log.
        is_target: Which of its events are to be predicted. They are all in the period.
        engine: Knows all the log's ids, but only its events before the period.
        seed: For the samples of users and items.
        sample_share: The share of the usual number of examples to draw, if time is short.
    """

    def __init__(
        self,
        log: Interactions,
        is_target: np.ndarray,
        engine: Engine,
        seed: int,
        sample_share: float = 1.0,
    ) -> None:
        self._sample_share = sample_share
        self._engine = engine.view("live")
        self._is_target = is_target
        self._start = engine.interactions.newest
        self._day = self._engine.signals.ranking.day
        self._rng = np.random.default_rng(seed)
        # To the engine's network, the period's events are not learned.
        histories = log.histories.folded()
        is_past = np.asarray(histories.times) <= self._start
        marks = np.where(is_past, np.asarray(histories.marks), histories.marked(UNTIMED) * UNTIMED)
        self._events = Timeline(replace(histories, marks=marks.astype(np.uint8)), self._start)
        self._impressions = None
        if log.impressions is not None:
            self._impressions = Timeline(log.impressions.folded(), self._start)

    def visits(self) -> Examples:
        """Return a sample of returning users' visits, whose items are the targets."""
        events = self._events
        is_first = np.diff(events.rows, prepend=-1) > 0
        gaps = np.diff(events.times.astype(np.float64), prepend=0)
        starts = np.flatnonzero(is_first | (gaps >= self._day / PAUSES_PER_DAY))
        visits = Sequences(events.table.items, np.append(starts, len(gaps))).keep(self._is_target)
        is_usable = (events.times[starts] > self._start) & ~is_first[starts] & (visits.lengths > 0)
        usable = np.flatnonzero(is_usable)
        users = events.rows[starts[usable]]
        times = events.times[starts[usable]]
        chosen, moments = self._sample(users, times)
        targets = union([visits.take(usable[chosen])])
        return Examples(users[chosen], times[chosen], moments, targets, len(usable))

    def shown_lists(self) -> Examples | None:
        """Return a sample of the lists of which a returning user clicked some items, not all."""
        shown = self._impressions
        if shown is None:
            return None
        starts = np.flatnonzero(~shown.table.tied())
        lists = Sequences(shown.table.items, np.append(starts, len(shown.times)))
        clicks = lists.keep(shown.table.marked(CLICKED))
        users = shown.rows[starts]
        times = shown.times[starts]
        events = self._events
        first_events = events.times.take(events.table.offsets[users], mode="clip")
        is_returning = (events.table.lengths[users] > 0) & (first_events < times)
        is_choice = (clicks.lengths > 0) & (clicks.lengths < lists.lengths)
        usable = np.flatnonzero((times > self._start) & is_returning & is_choice)
        chosen, moments = self._sample(users[usable], times[usable])
        chosen = usable[chosen]
        targets = union([clicks.take(chosen)])
        offered = union([lists.take(chosen)])
        return Examples(users[chosen], times[chosen], moments, targets, len(usable), offered)

    def _sample(self, users: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the places of some runs of neighbours in time, and when each one's run begins."""
        order = np.argsort(times, kind="stable")
        # A moment costs milliseconds, which must stay small beside the training on these events.
        moments = int(np.clip((len(self._events.later_times) / 100) ** 1.5, 3, MAX_MOMENTS))
        size = max(VISITS_PER_MOMENT, MIN_VISITS // moments)
        # Its cost also grows with the catalogue, so a large one gets fewer and longer runs.
        scored_items = min(len(self._engine.table), HOT_ITEMS)
        merged = max(1, round(moments * scored_items / MAX_SCORED_ITEMS))
        moments //= merged
        size = max(1, min(size * merged, math.ceil(len(order) / moments)))
        runs = np.arange(len(order)) // size
        sampled = self._rng.permutation(np.unique(runs))[:moments]
        costs = np.bincount(runs, self._events.table.lengths[users[order]])[sampled]
        sampled = self._thinned(sampled[: 1 + np.searchsorted(costs.cumsum(), MAX_EVENTS)])
        is_chosen = np.isin(runs, sampled)
        return order[is_chosen], times[order[runs[is_chosen] * size]]

    def _thinned(self, sample: np.ndarray) -> np.ndarray:
        return sample[: math.ceil(self._sample_share * len(sample))]

    def coming_days(self) -> Examples:
        """Return samples of users at a few moments, whose targets are all their later items."""
        events = self._events
        users = []
        times = []
        targets = []
        populations = []
        for share in LATER_MOMENTS:
            time = events.later_times[int(share * len(events.later_times))]
            known = np.bincount(events.rows[events.times < time], minlength=len(events.table))
            later = events.table.items_only().keep(self._is_target & (events.times >= time))
            returning = self._rng.permutation(np.flatnonzero((known > 0) & (later.lengths > 0)))
            affordable = np.searchsorted(known[returning].cumsum(), MAX_EVENTS / len(LATER_MOMENTS))
            sampled = self._thinned(returning[: min(USERS_PER_MOMENT, 1 + affordable)])
            users.append(sampled)
            times.append(np.full(len(sampled), time))
            targets.append(union([later.take(sampled)]))
            populations.append(len(returning))
        moments = np.concatenate(times)
        stacked = Sequences.stack(targets)
        return Examples(np.concatenate(users), moments, moments, stacked, populations[0])

    @torch.inference_mode()
    def choices(self, when: str, examples: Examples) -> tuple[Choices, Choices]:
        """Return some examples' choices among unseen items, and those among their own items.

        Own items have both their `repeat.*` features and those that all pairs have.
        """
        histories = self._events.before(examples.users, examples.times)
        # When it serves, the network doesn't read the items that it has not learned.
        is_learned = self._engine.signals.activity.is_learned[histories.items]
        query = Query(examples.users, examples.users, histories.keep(is_learned))
        interests = self._engine.ranking_interests(query)
        moments, firsts = np.unique(examples.moments, return_index=True)
        groups = np.split(np.arange(len(query)), firsts[1:])
        unseen = []
        own = []
        for rows, signals in zip(groups, self._signals_at(moments, when == "shown"), strict=True):
            users = examples.users[rows]
            known = histories.take(rows)
            passed = Sequences.empty(len(rows))
            if self._impressions is not None:
                shown = self._impressions.before(users, examples.times[rows])
                passed = passes(shown, known, signals.activity.now - KEPT_DAYS * self._day)
            features = RankingFeatures(signals, users, known, passed)
            hot = HotItems(signals, "replay", _BROAD)
            scorer = RankingScorer(self._engine.index, interests[rows], features, hot, _BROAD)
            targets = examples.targets.take(rows)
            if examples.shown is None:
                offered = self._offered(scorer, targets, when)
            else:
                pairs = examples.shown.take(rows)
                shares = find(targets.keys(), pairs.keys())[0] / targets.lengths[pairs.rows()]
                offered = Choices(pairs, scorer.pair_features(pairs)[0], shares, 0 * shares)
            is_own, repeats = features.of_own_pairs(offered.pairs, offered.features)
            unseen.append(offered.keep(~is_own))
            offered = offered.keep(is_own)
            if is_own.any():
                offered = offered._replace(features=offered.features.joined(repeats))
            own.append(offered)
        return Choices.stack(unseen), Choices.stack(own)

    def _offered(self, scorer: RankingScorer, targets: Sequences, when: str) -> Choices:
        """Return the items that any term favours, and a sample that stands for all the others."""
        signals = scorer.features.signals
        nothing = Sequences.empty(len(targets))
        # An item that is only clicked later on was not known yet, unless it has a publication date.
        exists = signals.activity.first.head(signals.vectors.count) < np.inf
        if signals.published is not None:
            exists |= ~np.isnan(signals.published)
        existing = Eligible(exists)
        sizes = targets.lengths
        targets = targets.keep(exists[targets.items])
        depth = RETRIEVED[when]
        favoured = [scorer.retrieve(depth, nothing, existing), targets]
        if when == "later":
            favoured.append(NowScorer.retrieve(scorer, depth, nothing, existing))
        else:
            # Today's items may have no vectors, so that search can miss a feed's real rivals.
            codes = scorer.hot.codes
            trend = signals.features(codes).weighted(_RISING)
            rising = codes[np.argsort(-trend, kind="stable")[:RISING_ITEMS]]
            favoured.append(Sequences.from_table(np.tile(rising, (len(targets), 1))))
        certain = union(favoured)
        certain = certain.keep(exists[certain.items])
        sample = self._rng.choice(existing.codes, (len(targets), SAMPLED))
        pairs = union([certain, Sequences.from_table(sample)])
        rows = pairs.rows()
        is_sampled = ~find(certain.keys(), pairs.keys())[0]
        sampled = np.maximum(pairs.lengths - certain.lengths, 1)
        stands_for = np.maximum((existing.count - certain.lengths) / sampled, 1)
        shares = find(targets.keys(), pairs.keys())[0] / sizes[rows]
        features, _ = scorer.pair_features(pairs)
        return Choices(pairs, features, shares, np.log(stands_for)[rows] * is_sampled)

    def _signals_at(self, moments: np.ndarray, reads_impressions: bool) -> Iterator[ItemSignals]:
        """Yield the items' signals just before each of these rising times."""
        signals = replace(self._engine.signals, reads_impressions=reads_impressions)
        activity = replace(signals.activity, shortlists={})
        # The catalogue of a `fit` already has the period's new items. Those without features
        # must have no vector, as they won't when they arrive between updates.
        table = self._engine.table
        is_described = self._engine.trained.network.items.features.describes(slice(None))
        is_learned = torch.from_numpy(activity.is_learned.head(len(table))).to(table.device)
        vectors = signals.vectors._replace(learned=table * (is_learned | is_described)[:, None])
        shown = (
            self._impressions.changes(moments) if self._impressions and reads_impressions else None
        )
        until = self._engine.interactions.newest_shown
        for users, before, after in self._events.changes(moments):
            if len(users):
                now = max(activity.now, np.asarray(after.times).max().item())
                activity = activity.after(HistoryChange(users, before, after, now))
            if shown is not None:
                users, before, after = next(shown)
                until = np.asarray(after.times).max(initial=max(until, activity.now)).item()
                activity = activity.after_impressions(HistoryChange(users, before, after, until))
            yield replace(signals, activity=activity, vectors=vectors)
