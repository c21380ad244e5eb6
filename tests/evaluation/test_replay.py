"""Replaying a period visit by visit, and the baseline for live lists."""

import copy
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics.pairwise import cosine_similarity

import mindrec
from mindrec import ConfigError, DataError, LiveTrending, replay
from mindrec.engine import Engine
from mindrec.evaluation.intervals import Estimate
from mindrec.evaluation.replay import Period, _live_question

START = pd.Timestamp("2024-01-10")


def log(*rows):
    """From (user, item, minutes after START)."""
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])
    return events.assign(timestamp=START + pd.to_timedelta(events["timestamp"], "min"))


PAST = log(("ann", "old", -9000), ("bob", "old", -8000), ("bob", "other", -7000))


@pytest.fixture
def rival():
    return LiveTrending().fit(PAST)


@pytest.fixture(scope="module")
def halves(grocer):
    train, _ = mindrec.split(grocer.events, "time", fraction=0.05)
    return train, grocer.events.drop(train.index).sort_values("timestamp", kind="stable")


@pytest.fixture(scope="module")
def models(halves, fit_small):
    train = halves[0]
    ours = fit_small(train, options={"item_features": None, "user_features": None}, epochs=1)
    return {"ours": ours, "rival": LiveTrending().fit(train)}


def lists_by_visit(model, events, users):
    period = Period.of({"model": model}, events, False, None, 1000, 0)
    lists = period.log.items.ids_of(period.lists_of(model, 10, _live_question(model)))
    is_wanted = np.isin(period.log.users.ids_of(period.visits.users), users)
    return pd.DataFrame(lists, index=pd.to_datetime(period.visits.starts))[is_wanted]


@pytest.mark.parametrize("name", ["ours", "rival"])
def test_a_future_event_cannot_change_a_list(models, halves, name):
    later = halves[1][:80]
    users = later["user_id"].unique()
    honest = lists_by_visit(models[name], later, users)
    moment = honest.index[len(honest) // 2]
    # At the very start of a visit, a crowd takes one old item and one new one.
    others = sorted(set(halves[0]["user_id"]) - set(users))
    crowd = [*others, *range(1000, 1500 - len(others))]
    rush = pd.DataFrame({"user_id": crowd * 2, "item_id": [7] * 500 + [999] * 500})
    changed = pd.concat([later, rush.assign(timestamp=moment, event="purchase")])
    model = models[name]
    if name == "ours":
        # It even remembers the future, as a model that `train` saved does.
        model = copy.copy(model).remember(changed)
    rushed = lists_by_visit(model, changed, users)
    assert rushed[:moment].equals(honest[:moment])
    assert not rushed.equals(honest)


@pytest.mark.parametrize("name", ["ours", "rival", "trending"])
def test_the_lists_are_those_of_remember_and_recommend(models, halves, name):
    train, later = halves
    model = models.get(name) or mindrec.Trending().fit(train)
    lists = lists_by_visit(model, later[:40], later["user_id"])
    start = lists.index[-1]
    user = later.loc[later["timestamp"] == start, "user_id"].iloc[0]
    told = copy.copy(model).remember(later[later["timestamp"] < start])
    expected = told.recommend([user], when=_live_question(model), exclude_seen=False)
    assert lists.iloc[-1].tolist() == expected["item_id"].tolist()


def test_impressions_are_heard_but_not_those_that_lead_into_the_visit(models, halves):
    model = models["ours"]
    period = Period.of({"ours": model}, halves[1][:40], False, None, 1000, 0)
    user = period.log.users.ids_of(period.visits.users)[-1]
    start = pd.Timestamp(period.visits.starts[-1])
    shown = pd.DataFrame({"user_id": user, "item_id": [1, 2, 3], "click": [0, 1, 0]})
    shown["timestamp"] = start + pd.to_timedelta([-31, -1, 1], "min")
    with mock.patch.object(Engine, "lists", autospec=True, side_effect=Engine.lists) as lists:
        period.with_impressions(shown).lists_of(model, 10, "live")
    heard = lists.call_args.args[0].interactions
    assert heard.items.ids_of(heard.impressions.items).tolist() == [1]


def test_a_replay_leaves_its_models_unchanged_and_says_what_it_scored(models, halves, grocer):
    engines = [model.engine for model in models.values()]
    result = replay(models, halves[1], visits=12)
    assert [model.engine for model in models.values()] == engines
    assert result.attrs["counts"]["visits"] == 12
    assert f'for when="{result.attrs["when"]}"' in result.attrs["verdict"]
    assert result.equals(replay(models, grocer.events, visits=12))


@pytest.mark.parametrize(
    ("exclude_seen", "visits", "targets", "fresh"), [(True, 3, 4, 3 / 4), (False, 4, 6, 3 / 6)]
)
def test_visits_and_their_targets(rival, exclude_seen, visits, targets, fresh):
    later = log(
        ("cy", "news", 0),  # cy has no earlier event, so this visit is not scored
        ("ann", "news", 5),
        ("ann", "old", 34),
        ("ann", "other", 63),
        ("ann", "news", 64),
        ("bob", "old", 70),
        ("bob", "scoop", 100),
        ("dee", "scoop", 100),  # a second user confirms the time, which bob alone could not
        ("cy", "scoop", 101),
    )
    result = replay({"a": rival, "b": rival}, later, k=1, exclude_seen=exclude_seen)
    assert result.attrs["counts"] == {"visits": visits, "users": 3, "targets": targets}
    assert result.attrs["under_a_day_old"] == fresh
    if exclude_seen:
        # ann is offered the news, bob can't be offered his own scoop, and cy is.
        assert result.set_index("metric")["mean"]["recall@1"].iloc[0] == (0.5 + 0 + 1) / 3


def test_a_user_with_many_visits_does_not_narrow_the_interval():
    values = pd.Series(np.random.default_rng(0).random(20))
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert Estimate.of_mean(values.repeat(50)).interval() == pytest.approx(tuple(expected))


def test_co_visitation_is_the_sum_of_cosines_and_follows_remember(grocer):
    events = grocer.events.query("user_id <= 20").sort_values("timestamp")
    model = LiveTrending().fit(events[:300]).remember(events[250:500]).remember(events[450:])
    interactions = model.engine.interactions
    taken = pd.crosstab(events["item_id"], events["user_id"]).loc[interactions.items.ids] > 0
    expected = (cosine_similarity(taken) - np.eye(len(taken))) @ taken[3]
    history = interactions.histories.take(interactions.users.codes([3]))
    counts = model.engine.counts
    assert counts.co_visitation(history, 1000) == pytest.approx(expected / expected.max(), abs=1e-4)
    now = pd.Timestamp(interactions.newest)
    ages = (now - events["timestamp"]) / pd.Timedelta(counts.span / 30)
    trend = (0.5 ** ages.clip(lower=0)).groupby(events["item_id"]).sum()[interactions.items.ids]
    assert counts.trend(1 / 30) == pytest.approx(trend / trend.max(), abs=1e-6)


def test_tuning_finds_what_the_log_rewards(models):
    settings = models["rival"].settings
    assert settings["new items"]["co_visitation_weight"] > 0
    assert settings["with repeats"]["own_weight"] > 0


@pytest.mark.parametrize(
    ("events", "options", "error", "cause"),
    [
        (PAST, {}, DataError, "trained on events up to 2024-01-05"),
        (log(("cy", "news", 0)), {}, DataError, "no user who had been there before"),
        (log(("ann", "news", 0)).drop(columns="timestamp"), {}, DataError, "needs timestamps"),
        (log(("ann", "news", 0)), {"visits": 0}, ConfigError, "visits must"),
        (log(("ann", "news", 0)), {"when": "soon"}, ConfigError, "when"),
    ],
)
def test_what_cannot_be_replayed(rival, events, options, error, cause):
    with pytest.raises(error, match=cause):
        replay({"a": rival, "b": rival}, events, **options)


def test_finished_lists_cannot_be_replayed(rival):
    with pytest.raises(ConfigError, match="Finished lists"):
        replay({"a": rival, "b": PAST}, PAST)
