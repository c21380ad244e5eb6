import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score
from sklearn.metrics.pairwise import cosine_similarity

import mindrec
from mindrec import Holdout, MindrecWarning, evaluate
from mindrec.evaluation import baselines
from mindrec.metrics import confidence_interval, ranking_metrics


def frame(**histories):
    return pd.DataFrame(
        [(user, item) for user, items in histories.items() for item in items], columns=["user_id", "item_id"]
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
        name: value[0] for name, value in ranking_metrics(np.array([relevant]), np.array([sum(relevant)]), k).items()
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


def test_repeats_new_items_and_strangers_are_counted(popular):
    test = Holdout(frame(u="h", repeater="a"), frame(u="haQQ", repeater="a", stranger="a"))
    discovery, repeats = (evaluate(popular, test, k=2, exclude_seen=exclude) for exclude in (True, False))
    assert discovery["recall@2"].to_dict() == {"u": 0.5}
    assert repeats["recall@2"].to_dict() == {
        "u": 2 / 3,
        "repeater": 1,
    }
    counts = {"users": 1, "targets": 2, "users_without_history": 1, "users_with_only_repeats": 1, "repeat_targets": 2}
    assert discovery.attrs["counts"] == {**counts, "new_item_targets": 1, "trained_targets": 0}


def test_scoring_trained_events_is_announced(model, small):
    with pytest.warns(MindrecWarning, match="trained on 120 of these 120"):
        evaluate(model, mindrec.split(small.events)[1])


@pytest.mark.filterwarnings("error")
def test_remembered_events_are_not_trained_events(fit_small, small):
    train, test = mindrec.split(small.events)
    model = fit_small(train)
    assert evaluate(model, test).equals(evaluate(model.remember(test.targets), test))


def test_intervals_cover_the_mean_95_times_in_100():
    rng = np.random.default_rng(0)
    for draws in (rng.random((300, 80)), (rng.random((300, 80)) < 0.5) * 1.0):
        assert 0.91 < np.mean([low < 0.5 < high for low, high in map(confidence_interval, draws)]) < 0.985


@pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")
def test_diagnostics_match_the_lists(model, small):
    test, topic = mindrec.split(small.events)[1], small.items.set_index("item_id")["topic"]
    scores, history = evaluate(model, test, k=5).loc[3], test.history[test.history["user_id"] == 3]
    listed, own = model.recommend(history=history, k=5), set(topic[history["item_id"]])
    assert scores["interests_in_use@5"] == listed["interest"].nunique()
    assert scores["category_coverage@5"] == len(own & set(topic[listed["item_id"]])) / len(own)
    vectors = model._fitted.interests(model._query(None, history, None, "raise")).vectors[0]
    assert scores["interest_similarity"] == pytest.approx(
        cosine_similarity(vectors)[np.triu_indices(4, 1)].mean(), abs=1e-5
    )


def test_item_knn_sums_the_cosines_of_recent_clicks(small, monkeypatch):
    monkeypatch.setattr(baselines, "PAIRS_PER_BLOCK", 1000)
    clicks = pd.crosstab(small.events["item_id"], small.events["user_id"])
    cosines = pd.DataFrame(cosine_similarity(clicks), clicks.index, clicks.index)
    listed = mindrec.ItemKNN(recent=2, neighbours=1000).fit(small.events).recommend(history=[1, 21, 41])
    np.testing.assert_allclose(listed["score"], (cosines[21] + cosines[41]).drop([1, 21, 41]).nlargest(10), atol=1e-5)


def test_buy_again_ranks_by_count_then_recency():
    model = mindrec.BuyAgain().fit(frame(u="abbc", other="zzzz"))
    assert "".join(model.recommend(["u"], exclude_seen=False)["item_id"]) == "bcaz"
