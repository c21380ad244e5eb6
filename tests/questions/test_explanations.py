import numpy as np
import pandas as pd
import pytest


def score_of(model, history, item, **options):
    return model.recommend(history=history, candidates=[item], exclude_seen=False, **options)[
        "score"
    ].item()


def test_removing_the_named_clicks_costs_more_than_removing_the_newest_or_any(planted):
    """Histories are shuffled, since a planted user's newest clicks would often be the cause."""
    _, test, model = planted
    rng = np.random.default_rng(0)
    drops = []
    for _, events in list(test.history.groupby("user_id"))[:160]:
        history = rng.permutation(events["item_id"].to_numpy())
        named = model.explain(history=history, k=10).query("rank == 10")
        removals = (
            named["age"].to_numpy(int),
            rng.choice(len(history), 3, replace=False),
            np.arange(3),
        )
        item = named["item_id"].iloc[0]
        score = named["score"].iloc[0]
        drops.append(
            [score - score_of(model, np.delete(history, -1 - ages), item) for ages in removals]
        )
    of_named, of_random, of_newest = np.mean(drops, axis=0)
    assert of_named > 1.2 * max(of_newest, 0.05)
    assert of_named > 2 * of_random


def test_the_first_named_click_is_the_one_that_an_item_would_miss_most(model):
    history = [3, 50, 51, 120, 4, 200]
    for row in model.explain(history=history, k=4, clicks=1, when="vectors").itertuples():
        without = [
            score_of(
                model, [click for click in history if click != gone], row.item_id, when="vectors"
            )
            for gone in history
        ]
        assert row.clicked_item_id == history[np.argmin(without)]


def test_for_later_too_the_named_click_raised_the_score(grocer_model, grocer):
    lowered = []
    for user in range(1, 11):
        history = grocer.events[grocer.events["user_id"] == user]
        for row in grocer_model.explain([user], k=8, clicks=1).itertuples():
            without = history[history["item_id"] != row.clicked_item_id]
            lowered.append(score_of(grocer_model, without, row.item_id, when="later") < row.score)
    assert np.mean(lowered) > 0.85


@pytest.mark.parametrize("when", ["now", "later"])
def test_explain_is_recommend_with_clicks_by_falling_weight(model, when):
    explained = model.explain([1, 2], clicks=2, when=when)
    assert explained.iloc[::2, :5].reset_index(drop=True).equals(model.recommend([1, 2], when=when))
    assert (explained["weight"].to_numpy()[::2] >= explained["weight"].to_numpy()[1::2]).all()


@pytest.mark.parametrize("when", ["now", "later"])
def test_an_items_weights_sum_to_one_and_ages_point_at_the_clicks(model, small, when):
    explained = model.explain([1], clicks=None, when=when)
    history = small.events.query("user_id == 1")["item_id"].to_numpy()
    np.testing.assert_allclose(explained.groupby("rank")["weight"].sum(), 1, atol=1e-4)
    assert (
        explained["clicked_item_id"].tolist()
        == history[-1 - explained["age"].to_numpy(int)].tolist()
    )


def test_an_interests_weights_sum_to_one(model):
    np.testing.assert_allclose(
        model.interests([1, 2]).groupby(["user_id", "interest"])["weight"].sum(), 1, atol=1e-5
    )


def test_a_popular_item_has_no_click_and_says_why(grocer_model):
    explained = grocer_model.explain(history=[], k=1, reasons=True)
    assert explained[["clicked_item_id", "weight"]].isna().all(axis=None)
    assert explained["reason"].item() == "popular this week"


def test_a_reason_counts_purchases_and_mentions_a_boost(grocer_model, grocer):
    staple = grocer.events.query("user_id == 1")["item_id"].mode()[0]
    options = {"candidates": [staple], "exclude_seen": False, "boost": {f"item_id={staple}": 2}}
    explained = grocer_model.explain([1], clicks=1, reasons=True, **options)
    assert "bought 8 times" in explained["reason"].item()
    assert "boosted" in explained["reason"].item()
    assert explained["clicked_item_id"].item() == staple


@pytest.mark.parametrize("when", ["now", "later"])
def test_nothing_left_to_list_leaves_nothing_to_explain(grocer_model, when):
    history = pd.DataFrame({"user_id": 1, "item_id": [1, 2]})
    assert grocer_model.explain(history=history, candidates=[1, 2], when=when, reasons=True).empty
    assert grocer_model.explain([], when=when, reasons=True).empty
