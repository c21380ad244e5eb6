"""The walk through time, and the ranking's fit on it."""

import copy

import numpy as np
import pandas as pd
import pytest

from mindrec import Config, LiveTrending, Recommender
from mindrec.data.batch import Batch
from mindrec.data.interactions import Interactions
from mindrec.evaluation.replay import Period
from mindrec.models.baselines import live
from mindrec.ranking import targets
from mindrec.ranking.features.trend import Trend
from mindrec.ranking.signals import Items
from mindrec.ranking.whens import LATER, LIVE, NOW
from mindrec.state import apply
from mindrec.training import ranking_examples
from mindrec.training.ranking_fit import RankingSplit
from mindrec.training.walk import Timeline, walk

START = pd.Timestamp("2024-01-01")
ALL_KINDS = np.zeros(0)


def trend_of(engine):
    return engine.signals[Trend].counts(Items(engine.signals, np.arange(len(engine.table))))


def test_the_fit_walks_through_the_states_that_remember_would_give(grocer_model, grocer):
    log = grocer_model.engine.interactions
    split = RankingSplit.of(log, ALL_KINDS)
    past = grocer_model.engine.with_interactions(split.past)
    timeline = Timeline.of_events(log, split.start)
    moments = timeline.times[[0, 100, 100, 400]]
    times = log.clock.read(grocer.events)
    for moment, state in zip(moments, walk(past, moments, timeline), strict=True):
        heard = grocer.events[(times > split.start) & (times < moment)]
        told = apply(past, Batch.of_frames(heard))
        assert state.interactions.newest == told.interactions.newest < moment
        assert state.interactions.histories.event_count == (times < moment).sum()
        np.testing.assert_allclose(trend_of(state), trend_of(told), rtol=1e-5)


def test_a_long_period_is_walked_in_bounded_steps_to_the_same_examples(grocer_model, monkeypatch):
    split = RankingSplit.of(grocer_model.engine.interactions, ALL_KINDS)
    past = grocer_model.engine.with_interactions(split.past)

    def columns():
        period = split.period(past, seed=0)
        data = ranking_examples.fitting_data(past, period, LATER, LATER.targets(period))
        return data.own.columns.values

    at_once = columns()
    monkeypatch.setattr(ranking_examples, "EVENTS_PER_STEP", 50)
    np.testing.assert_allclose(columns(), at_once, atol=1e-3)

    monkeypatch.setattr(targets, "MAX_WALKED_EVENTS", 200)
    period = split.period(past, seed=0)
    for when in (NOW, LIVE):
        assert when.targets(period.beginning()).moments.max() <= period.times[200]
        assert when.targets(period).moments.max() > period.times[200]


def test_a_lone_event_ahead_of_the_others_does_not_move_the_clock_of_a_walk(grocer_model):
    engine = grocer_model.engine
    newest = engine.interactions.newest
    ahead = pd.Timestamp(newest) + pd.Timedelta(hours=20)
    event = pd.DataFrame({"user_id": [1], "item_id": 7, "timestamp": ahead})
    log = apply(engine, Batch.of_frames(event)).interactions
    (state,) = walk(engine, np.array([ahead.value + 1]), Timeline.of_events(log, ahead.value - 1))
    assert state.interactions.histories.event_count == log.histories.event_count
    assert state.interactions.newest == newest


@pytest.mark.filterwarnings("error")
def test_a_walk_through_a_log_believes_the_first_events_after_a_long_pause(grocer):
    hours = pd.to_timedelta(np.arange(30), "h")
    back = pd.DataFrame({"user_id": range(1, 31), "item_id": 1, "event": "purchase"})
    back["timestamp"] = START + pd.Timedelta(days=200) + hours
    model = LiveTrending().fit(grocer.events)
    log = Interactions.of(pd.concat([grocer.events, back]))
    timeline = Timeline.of_events(log, log.clock.read(grocer.events).max())
    *_, state = walk(model.engine, timeline.times + 1, timeline)
    assert sorted(state.interactions.histories.times) == sorted(log.histories.times)


@pytest.mark.parametrize("time_unit", [None, "m"])
def test_fitting_tuning_and_replay_cut_the_same_visits(time_unit, monkeypatch):
    """In 100 days of minutes, each user comes twice at the end: after pauses of 20 and 40."""
    rows = [(user, day % 30, 1440 * day + user) for user in range(40) for day in range(0, 100, 3)]
    rows += [(user, 30 + n, 143_900 + at) for user in range(40) for n, at in enumerate((0, 20, 60))]
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])
    past = events[events["timestamp"] <= 143_000]
    expected = [143_900] * 40 + [143_960] * 40

    model = Recommender(Config(dim=8, epochs=1), device="cpu").fit(past, time_unit=time_unit)
    assert Period.of({"a": model}, events, False, None, 1000, 0).visits.starts.tolist() == expected

    log = copy.copy(model).remember(events).engine.interactions
    split = RankingSplit.after(log, log.histories.times <= 143_000, ALL_KINDS)
    cuts = [143_920] * 40  # in the middle of each first visit
    examples = targets.visits(split.period(model.engine, seed=0))
    assert sorted(examples.times.tolist()) == sorted(expected + cuts)

    moments = []
    monkeypatch.setattr(live, "walk", lambda *given: moments.extend(given[1]) or walk(*given))
    LiveTrending(time_unit=time_unit).fit(events)
    assert [moment for moment in moments if moment > 143_000] == expected


def test_the_fitted_odds_are_those_of_the_whole_catalogue():
    """Everyone takes one of 20 hits half of the time, and otherwise any of 1,500 other items.

    The fit scores only a hundred of those, so each must count for the many that it stands for.
    """
    rng = np.random.default_rng(0)
    count = 10_000
    is_hit = rng.random(count) < 0.5
    hits = rng.integers(20, size=count)
    others = rng.integers(20, 1520, count)
    events = pd.DataFrame(
        {
            "user_id": rng.integers(1500, size=count),
            "item_id": np.where(is_hit, hits, others),
            "timestamp": START + pd.to_timedelta(rng.uniform(0, 100, count), "D"),
        }
    )
    model = Recommender(Config(dim=8, epochs=1), device="cpu").fit(events)
    listed = model.recommend(history=[], k=1520, when="live")
    odds = np.exp(listed["score"])
    assert odds[listed["item_id"] < 20].sum() / odds.sum() == pytest.approx(0.5, abs=0.1)
