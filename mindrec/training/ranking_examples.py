"""The choices that the ranking is fitted on, from a walk through the log's newest period.

An example is a user at some moment of the period, with every feature as it stood then.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from mindrec.data.impressions import passes
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.ranking.activity import Activity
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.columns import Columns
from mindrec.ranking.features import FEATURES
from mindrec.ranking.features.age import Age
from mindrec.ranking.features.links import Links
from mindrec.ranking.pairs import find, union
from mindrec.ranking.regression import Choices
from mindrec.ranking.scorers import RankingScorer, VectorScorer
from mindrec.ranking.shortlists import HotItems
from mindrec.ranking.signals import Pairs, Signals, Users
from mindrec.ranking.targets import Examples, FittingPeriod, entries_before
from mindrec.ranking.weights import fallback_weights
from mindrec.ranking.whens import LIVE, When
from mindrec.retrieval.index import Eligible
from mindrec.training.walk import NOTHING, Timeline, walk

SAMPLED = 100
EVENTS_PER_STEP = 400_000
_RISING = {"trend.1": 1.0, "trend.2": 1.0, "trend.3": 0.5, "trend.new": 0.5}


class FittingData(NamedTuple):
    """One question's examples, with their features.

    Attributes:
        unseen: Each example's choice among the items that its user had not had.
        own: That among their own items, which also have the columns for own items alone.
        item_columns: The names of the columns that are the same for every user.
    """

    unseen: Choices
    own: Choices
    item_columns: list[str]


@torch.inference_mode()
def fitting_data(
    engine: Engine, period: FittingPeriod, when: When, examples: Examples
) -> FittingData:
    """Walk through the period, and return the examples' choices.

    `engine` knows all the log's ids, but only its events before the period.
    """
    log = period.log
    histories = examples.histories
    # When it serves, the network doesn't read the items that it has not learned.
    live = _view_with_new_items(engine)
    is_learned = live.interactions.counts[histories.items] > 0
    query = Query(examples.users, examples.users, histories.keep(is_learned))
    interests = live.ranking_interests(query)
    # Under these weights, retrieval finds the items that any feature favours.
    weights = {name: value for kind in FEATURES for name, value in kind.search_weights.items()}
    moments, firsts = np.unique(examples.moments, return_index=True)
    groups = np.split(np.arange(len(query)), firsts[1:])
    unseen = []
    own = []
    if period.day:
        activities = _activities_at(engine, period, when, moments)
    else:
        activities = _activities_without(engine, [examples.users[rows] for rows in groups])
    base = _with_learned_vectors(replace(live.signals, when=when), engine)
    for rows, activity in zip(groups, activities, strict=True):
        signals = replace(base, activity=activity)
        codes = examples.users[rows]
        known = histories.take(rows)
        passed = Sequences.empty(len(rows))
        if log.impressions is not None and period.day:
            shown = entries_before(log.impressions, codes, examples.times[rows])
            kept_days = engine.interactions.retention.impressions
            passed = passes(shown, known, signals.now - kept_days * period.day)
        users = Users(signals, weights, codes, known, passed, interests[rows])
        targets = examples.targets.take(rows)
        if examples.shown is None:
            scorer = RankingScorer(live.index, users, HotItems(signals, weights))
            offered, offsets = _offered(scorer, targets, period.rng)
        else:
            offered = examples.shown.take(rows)
            offsets = np.zeros(len(offered.items))
        pairs = Pairs(users, offered)
        shares = find(targets.keys(), offered.keys())[0] / targets.lengths[pairs.rows]
        choices = Choices(offered, pairs.columns, shares, offsets)
        is_own, places = pairs.own
        unseen.append(choices.keep(~is_own))
        choices = choices.keep(is_own)
        parts = [choices.columns, *(part for _, part in pairs.own_columns_by_feature())]
        own.append(choices._replace(columns=Columns.stack(parts, len(places))))
    return FittingData(Choices.stack(unseen), Choices.stack(own), pairs.items.columns().names)


def _view_with_new_items(engine: Engine) -> Engine:
    """Return the view of "live", which a ranking without times is lent for the fit."""
    assert engine.ranking is not None
    weights = fallback_weights() | engine.ranking.weights
    return replace(engine, ranking=replace(engine.ranking, weights=weights)).view(LIVE.name)


def _offered(
    scorer: RankingScorer, targets: Sequences, rng: np.random.Generator
) -> tuple[Sequences, np.ndarray]:
    """Return the items that any feature favours, and a sample that stands for all the others.

    Each pair comes with the logarithm of how many items it stands for. Without that correction,
    the favoured items would seem to be most of the catalogue, and the weights would be too small.
    """
    signals = scorer.users.signals
    when = signals.when
    nothing = Sequences.empty(len(targets))
    # An item that is only clicked later on was not known yet, unless it has a publication date.
    exists = signals[Age].first.head(signals.vectors.count) < np.inf
    if signals.published is not None:
        exists |= ~np.isnan(signals.published)
    existing = Eligible(exists)
    favoured = [scorer.retrieve(when.retrieved, nothing, existing), targets]
    if when.nearest:
        favoured.append(VectorScorer.retrieve(scorer, when.nearest, nothing, existing))
    if when.rising and signals.ranking.has_times:
        trend = scorer.hot.columns.weighted(_RISING)
        rising = scorer.hot.codes[np.argsort(-trend, kind="stable")[: when.rising]]
        favoured.append(Sequences.from_table(np.tile(rising, (len(targets), 1))))
    certain = union(favoured)
    certain = certain.keep(exists[certain.items])
    sample = rng.choice(existing.codes, (len(targets), SAMPLED))
    pairs = union([certain, Sequences.from_table(sample)])
    is_sampled = ~find(certain.keys(), pairs.keys())[0]
    sampled = np.maximum(pairs.lengths - certain.lengths, 1)
    stands_for = np.maximum((existing.count - certain.lengths) / sampled, 1)
    return pairs, np.log(stands_for)[pairs.rows()] * is_sampled


def _with_learned_vectors(signals: Signals, engine: Engine) -> Signals:
    """Return the signals without the vectors of items that have neither clicks nor features.

    The catalogue of a `fit` already has the period's new items. They must have no vector, as they
    won't when they arrive between updates.
    """
    table = engine.table
    is_described = engine.trained.network.items.features.describes(slice(None))
    is_learned = torch.from_numpy(engine.interactions.counts[: len(table)] > 0).to(table.device)
    vectors = signals.vectors._replace(learned=table * (is_learned | is_described)[:, None])
    return replace(signals, vectors=vectors)


def _activities_without(engine: Engine, groups: list[np.ndarray]) -> Iterator[Activity]:
    """Yield the activity without each group of users, so that nobody meets their own links."""
    assert engine.activity is not None
    activity = engine.activity.value
    for group in groups:
        users = np.unique(group[group >= 0])
        held = engine.interactions.histories.take(users)
        nothing = held.take(np.arange(len(users)), last=0)
        without = activity.after(HistoryChange(users, held, nothing, activity.now))
        links = activity[Links].without(held)
        yield replace(without, features=without.features | {Links: links})


def _activities_at(
    engine: Engine, period: FittingPeriod, when: When, moments: np.ndarray
) -> Iterator[Activity]:
    """Yield what the ranking had counted just before each of these rising times."""
    events = Timeline.of_events(period.log, period.start)
    shown = NOTHING
    if when.reads_impressions:
        shown = Timeline.of_impressions(period.log, period.start)
    else:
        # Every event would be matched with them, for counts that nothing reads.
        engine = replace(engine, interactions=replace(engine.interactions, impressions=None))
    assert engine.activity is not None
    engine = replace(engine, activity=engine.activity.serving(when))
    # A step copies the histories of all its users, so further stops bound its memory.
    between = events.times[EVENTS_PER_STEP::EVENTS_PER_STEP]
    stops = np.union1d(moments, between[between < moments[-1]])
    for state in compress(walk(engine, stops, events, shown), np.isin(stops, moments)):
        yield state.signals.activity
