import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score
from sklearn.metrics.pairwise import cosine_similarity

import mindrec
from mindrec import DataError, Holdout, MindrecWarning, evaluate
from mindrec.metrics import confidence_interval, ranking_metrics


def frame(**histories):
    return pd.DataFrame(
        [(user, item) for user, items in histories.items() for item in items],
        columns=["user_id", "item_id"],
    )


@pytest.fixture
def popular():
    """Ranks h, a, x, y, b."""
    return mindrec.Popular().fit(frame(crowd="hhhhhaaaaxxxyyb"))


def test_the_worked_example(popular):
    scores = evaluate(popular, Holdout(frame(u="h"), frame(u="ab")), k=3)
    assert scores.loc["u"].to_dict() == pytest.approx(
        {"recall@3": 0.5, "hit_rate@3": 1, "ndcg@3": 0.6131, "mrr@3": 1}, abs=1e-4
    )
    assert scores.attrs["coverage"] == {"coverage@3": 0.6}


@given(st.lists(st.booleans(), min_size=2, max_size=30).filter(any), st.integers(1, 40))
def test_metrics_agree_with_independent_ones(relevant, k):
    metrics = {
        name: value[0]
        for name, value in ranking_metrics(
            np.array([relevant]), np.array([sum(relevant)]), k
        ).items()
    }
    first = relevant.index(True) + 1
    ndcg = ndcg_score([relevant], [-np.arange(len(relevant))], k=k)
    assert metrics == pytest.approx(
        {
            "ndcg": ndcg,
            "recall": sum(relevant[:k]) / sum(relevant),
            "hit_rate": int(first <= k),
            "mrr": (first <= k) / first,
        }
    )


def test_repeats_new_items_and_unknown_users_are_counted(popular):
    test = Holdout(frame(u="h", repeater="a"), frame(u="haQQ", repeater="a", unknown="a"))
    discovery, repeats = (
        evaluate(popular, test, k=2, exclude_seen=exclude) for exclude in (True, False)
    )
    assert discovery["recall@2"].to_dict() == {"u": 0.5}
    assert repeats["recall@2"].to_dict() == {
        "u": 2 / 3,
        "repeater": 1,
    }
    counts = {
        "users": 1,
        "targets": 2,
        "users_without_history": 1,
        "users_with_only_repeats": 1,
        "repeat_targets": 2,
    }
    assert discovery.attrs["counts"] == {**counts, "new_item_targets": 1, "trained_targets": 0}


def test_scoring_trained_events_is_refused(model, small):
    with pytest.raises(mindrec.DataError, match="trained on 120 of these 120"):
        evaluate(model, mindrec.split(small.events)[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("by", ["last", "time"])
def test_remembered_targets_change_no_score(fit_small, small, by):
    train, test = mindrec.split(small.events, by)
    model = fit_small(train)
    assert evaluate(model, test).equals(evaluate(model.remember(test.targets), test))


def test_intervals_cover_the_mean_95_times_in_100():
    rng = np.random.default_rng(0)
    for draws in (rng.random((300, 80)), (rng.random((300, 80)) < 0.5) * 1.0):
        assert (
            0.91
            < np.mean([low < 0.5 < high for low, high in map(confidence_interval, draws)])
            < 0.985
        )


@pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")
def test_diagnostics_match_the_lists(fit_small, small):
    train, test = mindrec.split(small.events)
    model = fit_small(train)
    topic = small.items.set_index("item_id")["topic"]
    scores = evaluate(model, test, k=5).loc[3]
    history = test.history[test.history["user_id"] == 3]
    listed = model.recommend(history=history, k=5)
    own = set(topic[history["item_id"]])
    assert scores["interests_in_use@5"] == listed["interest"].nunique()
    assert scores["category_coverage@5"] == len(own & set(topic[listed["item_id"]])) / len(own)
    vectors = np.stack(model.user_vectors(history=history)["vector"])
    assert scores["interest_similarity"] == pytest.approx(
        cosine_similarity(vectors)[np.triu_indices(len(vectors), 1)].mean(), abs=1e-5
    )


@pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")
@pytest.mark.parametrize(
    ("by", "given", "when"),
    [("time", None, "later"), ("time", "now", "now"), ("last", None, "now"), ("user", None, "now")],
)
def test_the_lists_answer_the_question_of_the_split(fit_small, small, by, given, when):
    train, test = mindrec.split(small.events, by)
    model = fit_small(train, epochs=1)
    if by != "time":  # with times, each user would get the trend of their own last click
        test = mindrec.split(small.events.drop(columns="timestamp"), by)[1]
    lists = model.recommend(history=test.history, k=20, when=when)
    assert evaluate(model, test, k=20, when=given)["ndcg@20"].equals(
        evaluate(lists, test, k=20)["ndcg@20"]
    )


@pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")
def test_live_lists_can_hit_an_item_that_is_new_since_training(own_grocer, grocer):
    newest = grocer.events["timestamp"].max()
    rush = pd.DataFrame({"user_id": range(2, 200), "item_id": 999, "timestamp": newest})
    own_grocer.remember(rush)
    history = pd.concat([grocer.events.query("user_id == 1"), rush[:1]])
    test = Holdout(history, rush[:1].assign(user_id=1, timestamp=newest + pd.Timedelta("1h")))
    recalls = [evaluate(own_grocer, test, when=when)["recall@10"][1] for when in ("live", "later")]
    assert recalls == [1, 0]


def test_a_model_without_times_is_asked_now(fit_small, small):
    train, test = mindrec.split(small.events, "time")
    assert (
        evaluate(fit_small(train.drop(columns="timestamp"), epochs=1), test).attrs["when"] == "now"
    )


def test_the_models_own_target_events_are_scored(fit_small, small):
    train, test = mindrec.split(
        small.events.assign(event=np.where(small.events.index % 3, "view", "buy")), "time"
    )
    model = fit_small(train, epochs=1, options={"target_events": "buy"})
    assert (
        evaluate(model, test).attrs["counts"]["targets"] == (test.targets["event"] == "buy").sum()
    )
    assert evaluate(model, test, target_events=()).attrs["counts"]["targets"] == len(test.targets)


def test_recall_on_items_that_had_features_but_no_clicks(fit_small, small):
    train, test = mindrec.split(small.events)
    train = train[train["item_id"] % 20 != 1]
    model = fit_small(train)
    new = test.targets[~test.targets["item_id"].isin(train["item_id"])]
    found = model.recommend(history=test.history, k=150).merge(new)
    expected = {"users": len(new), "targets": len(new), "recall@150": len(found) / len(new)}
    assert evaluate(model, test, k=150).attrs["new_items"] == pytest.approx(expected)


@pytest.mark.parametrize("order", [{}, {"rank": [4, 3, 2, 1]}, {"score": [1, 2, 3, 4]}])
def test_finished_lists_lose_seen_items_and_keep_unknown_ones(order):
    lists = frame(u="aQhh" if order else "hhQa").assign(**order)
    assert evaluate(lists, Holdout(frame(u="h"), frame(u="a")), k=2)["mrr@2"].tolist() == [0.5]


def test_a_user_without_a_list_is_a_miss():
    with pytest.warns(MindrecWarning, match="1 of the 2 users have no list"):
        scores = evaluate(frame(u="a"), Holdout(frame(u="h", v="h"), frame(u="a", v="a")), k=1)
    assert scores["recall@1"].tolist() == [1, 0]


def test_short_lists_are_announced():
    with pytest.warns(MindrecWarning, match="fewer than 2 unseen items"):
        evaluate(frame(u="ha"), Holdout(frame(u="h"), frame(u="a")), k=2)


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        (frame(x="a"), "user ids"),
        (frame(u="Q"), "item ids"),
        (frame(u="a").assign(rank="first"), "must hold a number"),
    ],
)
def test_unusable_lists(lists, cause):
    with pytest.raises(DataError, match=cause):
        evaluate(lists, Holdout(frame(u="h"), frame(u="a")))
