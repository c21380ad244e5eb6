"""The ranking of the next click, and live lists in the middle of a visit."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import mindrec
from mindrec import Recommender
from mindrec.data.sequences import Sequences
from mindrec.ranking.columns import Columns
from mindrec.ranking.regression import Choices
from mindrec.ranking.weights import Weights
from mindrec.ranking.whens import BY_VECTORS, NOW
from mindrec.training.ranking_examples import FittingData
from mindrec.training.ranking_weights import fit_question

AISLE = 20
START = pd.Timestamp("2024-01-01")
END = START + pd.Timedelta(days=61)


def accessory(item):
    """Each of the 120 items has one, in its own aisle."""
    return item // AISLE * AISLE + (7 * item + 3) % AISLE


@pytest.fixture(scope="module")
def visits():
    """A visit stays in one aisle, mostly the user's own. Half of its clicks are on an accessory."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(250):
        for day in np.sort(rng.uniform(0, 60, 4)):
            aisle = user % 6 if rng.random() < 0.7 else rng.integers(6)
            item = AISLE * aisle + rng.integers(AISLE)
            for minute in range(5):
                rows.append((user, item, START + pd.Timedelta(minutes=int(1440 * day) + minute)))
                other = AISLE * aisle + rng.integers(AISLE)
                item = accessory(item) if rng.random() < 0.5 else other
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])


def fit(events):
    items = pd.DataFrame({"item_id": range(120), "title": [f"No. {n}" for n in range(120)]})
    config = mindrec.Config(dim=8, epochs=3, window=12, batch_size=256)
    return Recommender(config, device="cpu").fit(events).set_items(items)


@pytest.fixture(scope="module")
def timed(visits):
    return fit(visits)


@pytest.fixture(scope="module")
def untimed(visits):
    return fit(visits.drop(columns="timestamp"))


@pytest.fixture(params=["timed", "untimed"])
def shop(request):
    """A copy that a test may change."""
    return copy.copy(request.getfixturevalue(request.param))


def clicks(model, users, items):
    """Each user's clicks on the items, a minute apart, just after the log's end."""
    rows = [(user, item, minute) for user in users for minute, item in enumerate(items)]
    frame = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])
    if not model.engine.interactions.has_times:
        return frame.drop(columns="timestamp")
    return frame.assign(timestamp=END + pd.to_timedelta(frame["timestamp"], "min"))


def share_of_accessories(model, **options):
    """How often the best item after a single click is its accessory."""
    histories = pd.DataFrame({"user_id": 1000 + np.arange(120), "item_id": range(120)})
    best = model.recommend(history=histories, k=1, **options)
    return (best["item_id"] == accessory(best["user_id"] - 1000)).mean()


def without_now(model):
    """Make the model as a release before links saved it."""
    ranking = model.engine.ranking
    weights = {name: each for name, each in ranking.weights.items() if name != "now"}
    older = replace(ranking, weights=weights, links=type(ranking.links)()) if weights else None
    model._engine = replace(model.engine, ranking=older).with_interactions(
        model.engine.interactions
    )
    return model


def test_it_finds_what_follows_a_click_where_the_vectors_often_miss_it(shop, tmp_path):
    assert share_of_accessories(shop, when="vectors") < 0.6
    assert share_of_accessories(shop) > 0.9
    shop.save(tmp_path)
    loaded = Recommender.load(tmp_path, device="cpu")
    assert loaded.recommend(history=[3, 50]).equals(shop.recommend(history=[3, 50]))


def test_live_events_make_links_at_once_and_to_new_items_too(shop):
    shop.remember(clicks(shop, range(100, 160), [5, 900]))
    assert 900 in set(shop.recommend(history=[5], k=2)["item_id"])
    assert 900 not in set(shop.recommend(history=[65], k=1)["item_id"])
    assert 900 not in set(shop.recommend(history=[5], k=200, when="vectors")["item_id"])
    shop.update(epochs=1, on_worse="ignore")
    assert 900 in set(shop.recommend(history=[5], k=2)["item_id"])


def test_one_user_can_not_make_a_link_alone(shop):
    shop.remember(clicks(shop, [1], [5, 110] * 100))
    assert 110 not in set(shop.recommend(history=[5], k=5)["item_id"])


def test_first_visits_make_links_for_visitors_but_not_for_users(shop):
    cookies = clicks(shop, range(60), [5, 110]).rename(columns={"user_id": "visitor_id"})
    pair = pd.DataFrame({"user_id": [1], "item_id": 110})
    before = shop.score(pair, context=[5])["together"]
    shop.remember(cookies)
    assert 110 in set(shop.recommend(history=[5], k=3)["item_id"])
    assert shop.score(pair, context=[5])["together"].equals(before)


def test_the_terms_sum_to_the_score_and_the_reason_names_the_click(shop):
    asked = {"context": [30, 5], "k": 1, "exclude_seen": False}
    explained = shop.explain([2], clicks=1, reasons=True, **asked)
    assert explained[["item_id", "clicked_item_id"]].to_numpy().tolist() == [[accessory(5), 5]]
    (reason,) = explained["reason"]
    assert "often follows No. 5" in reason
    assert reason.count("No. 5") == 1
    withdrawn = copy.copy(shop).set_items(pd.DataFrame({"item_id": [5], "available": False}))
    assert "No. 5" not in withdrawn.explain([2], clicks=1, reasons=True, **asked)["reason"][0]
    scored = shop.score(explained[["user_id", "item_id"]], context=[30, 5])
    assert scored["together"][0] > 0
    total = scored[["interest", "trend", "repeat", "together"]].sum(axis=1)
    np.testing.assert_allclose(total, explained["score"], rtol=1e-4)


def test_a_model_without_its_weights_lists_by_the_vectors_until_an_update(shop):
    without_now(shop)
    assert shop.recommend(history=[5]).equals(shop.recommend(history=[5], when="vectors"))
    assert share_of_accessories(shop.update(epochs=1)) > 0.9


def test_an_update_moves_the_weights_towards_what_the_new_clicks_show(shop):
    def repeat_term():
        return shop.score(pd.DataFrame({"user_id": [1], "item_id": 5}), context=[5])["repeat"][0]

    before = repeat_term()
    doubled = [clicks(shop, [300 + item], [item] * 4) for item in range(120)]
    shop.update(pd.concat(doubled), epochs=1, on_worse="ignore")
    assert repeat_term() > before + 1


def test_a_log_without_times_still_refuses_the_questions_about_time(untimed):
    assert untimed.recommend([1]).equals(untimed.recommend([1], when="now"))
    with pytest.raises(mindrec.ConfigError, match="with times"):
        untimed.recommend([1], when="live")


def test_remembered_targets_do_not_help_an_evaluation_without_times(untimed, visits):
    targets = clicks(untimed, range(250), [900])
    test = mindrec.Holdout(visits.drop(columns="timestamp"), targets)
    scores = mindrec.evaluate(copy.copy(untimed).remember(targets), test, k=200)
    assert scores["hit_rate@200"].mean() == 0


def test_a_live_list_follows_the_visit_until_it_has_ended(timed):
    users = range(0, 24, 6)
    model = copy.copy(timed).remember(clicks(timed, users, [60, 65, 70, 75, 79]))
    listed = model.recommend(users, when="live")
    assert (listed["item_id"] // AISLE == 3).mean() > 0.8
    pairs = pd.DataFrame({"user_id": users, "item_id": accessory(79)})
    during = model.score(pairs, when="live")["together"]
    next_day = clicks(timed, range(100, 110), [100]).assign(timestamp=END + pd.Timedelta(days=1))
    after = model.remember(next_day).score(pairs, when="live")["together"]
    assert (after < during - 0.5).all()


def test_a_last_click_is_scored_with_the_trend_of_its_own_time():
    """Everyone reads three of the day's five articles, which the network can hardly tell apart."""
    rng = np.random.default_rng(0)
    rows = [
        (user, 5 * (user // 30) + item, START + pd.Timedelta(minutes=48 * user + minute))
        for user in range(900)
        for minute, item in enumerate(rng.permutation(5)[:4])
    ]
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])
    train, test = mindrec.split(events)
    with pytest.warns(mindrec.MindrecWarning, match="too few users return"):
        model = fit(train)
    by_trend = {"interest.best": 0.02, "trend.2": 5.0}
    model.engine.ranking.weights["now"] = Weights(by_trend, by_trend, 100)
    assert mindrec.evaluate(model, test, k=2)["hit_rate@2"].mean() > 0.5


@pytest.mark.parametrize(("signal", "keeps_vectors"), [(0.0, True), (2.0, False)])
def test_weights_that_do_not_beat_the_vectors_are_dropped(signal, keeps_vectors):
    """With few examples, thirty columns of noise are fitted to chance."""
    rng = np.random.default_rng(0)
    examples, items = 60, 40
    values = rng.normal(size=(31, examples * items)).astype(np.float32)
    values[0] *= 3
    utility = (values[0] + signal * 3 * values[1] + rng.gumbel(size=examples * items)).reshape(
        -1, items
    )
    shares = (utility == utility.max(axis=1, keepdims=True)).ravel().astype(float)
    pairs = Sequences.from_table(np.tile(np.arange(items), (examples, 1)))
    columns = Columns(["interest.best", *(f"other.{n}" for n in range(30))], values)
    unseen = Choices(pairs, columns, shares, np.zeros(len(shares)))
    # Examples without an unseen target must not make up one of the halves.
    unseen = Choices.stack([unseen, unseen._replace(shares=0 * shares)])
    data = FittingData(unseen, unseen.keep(unseen.shares < 0), ["other.0"])
    weights = fit_question(NOW, data, Weights({}, {}), {}).personal
    assert (weights == BY_VECTORS) == keeps_vectors
