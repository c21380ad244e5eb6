"""The ranking for the coming days."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mindrec
from mindrec import Recommender
from mindrec.data.sequences import Sequences
from mindrec.ranking import pairs, shortlists

USERS = range(1, 41)
IN_FASHION, OUT_OF_FASHION = [138, 139, 140], [125, 126, 127]


def all_pairs(users, items):
    return pd.MultiIndex.from_product([users, items], names=["user_id", "item_id"]).to_frame(
        index=False
    )


def terms_of(scored):
    return scored.drop(columns=["user_id", "item_id", "score"])


@pytest.mark.parametrize(
    ("when", "hot_items", "index"),
    [("later", 10**6, "exact"), ("later", 40, "faiss"), ("live", 40, "exact")],
)
@pytest.mark.parametrize("options", [{}, {"exclude_seen": False}, {"where": "item_id>50"}])
def test_retrieval_finds_what_exhaustive_scoring_does(
    grocer_model, when, hot_items, index, options, monkeypatch, tmp_path
):
    monkeypatch.setattr(shortlists, "HOT_ITEMS", hot_items)
    grocer_model.save(tmp_path)
    model = Recommender.load(tmp_path, index=index)
    options = options | {"when": when}
    found = model.recommend(USERS, k=5, **options)
    exhaustive = model.recommend(USERS, k=5, candidates=all_pairs(USERS, range(1, 141)), **options)
    assert len(found.merge(exhaustive, on=["user_id", "item_id"])) >= 0.97 * 5 * len(USERS)


@pytest.mark.parametrize("when", ["now", "live", "later"])
@pytest.mark.parametrize("options", [{}, {"boost": {"aisle=fish": 3}}, {"context": [5, 6]}])
def test_the_terms_sum_to_the_score_of_the_list(grocer_model, when, options):
    options = options | {"when": when, "on_unknown": "ignore"}
    listed = grocer_model.recommend([3, 999, 1], k=30, exclude_seen=False, **options).sample(
        frac=1, random_state=0
    )
    scored = grocer_model.score(listed[["user_id", "item_id"]], **options)
    np.testing.assert_allclose(scored["score"], listed["score"], atol=1e-4)
    np.testing.assert_allclose(terms_of(scored).sum(axis=1), listed["score"], atol=1e-4)


def test_score_keeps_the_rows_and_leaves_an_unknown_item_empty(grocer_model):
    asked = pd.DataFrame(
        {"user_id": [2, 1, 2], "item_id": [5, 999, 5], "note": list("abc")}, index=[7, 7, 3]
    )
    scored = grocer_model.score(asked, on_unknown="ignore")
    pd.testing.assert_frame_equal(scored[list(asked)], asked)
    assert scored["score"].isna().tolist() == [False, True, False]
    assert grocer_model.score(asked[:0]).empty


def test_vectors_are_the_interest_alone(grocer_model):
    scored = grocer_model.score(all_pairs([1, 2], range(1, 141)), when="vectors")
    assert scored["score"].equals(scored["interest"])


def test_only_a_users_own_items_have_a_repeat_term(grocer_model, grocer):
    scored = grocer_model.score(all_pairs([1], range(1, 141)))
    assert set(scored["item_id"][scored["repeat"] != 0]) == set(
        grocer.events.query("user_id == 1")["item_id"]
    )


def test_a_planted_staple_is_learned(grocer_model, grocer):
    staples = grocer.events.groupby("user_id")["item_id"].agg(lambda items: items.mode()[0])
    listed = grocer_model.recommend(staples.index, k=2, exclude_seen=False)
    assert len(listed.merge(staples.reset_index())) > 0.9 * len(staples)


def test_a_planted_fashion_is_learned(grocer_model):
    scored = grocer_model.score(all_pairs(USERS, IN_FASHION + OUT_OF_FASHION))
    trend = scored.groupby("item_id")["trend"].mean()
    assert trend[IN_FASHION].min() > trend[OUT_OF_FASHION].max()


def test_later_beats_the_vectors_on_the_coming_days(grocer, grocer_model):
    train, test = mindrec.split(grocer.events, "time")
    model = Recommender(grocer_model.config).fit(train)
    vectors, later = (
        len(
            model.recommend(test.targets["user_id"], k=5, when=when, exclude_seen=False).merge(
                test.targets
            )
        )
        for when in ("vectors", "later")
    )
    assert later > 1.2 * vectors


def test_a_stranger_gets_what_is_in_fashion_and_follows_what_is_remembered(own_grocer):
    assert set(own_grocer.recommend(history=[], k=2)["item_id"]) <= set(IN_FASHION)
    rush = pd.DataFrame(
        {"user_id": range(1000, 1200), "item_id": 7, "timestamp": pd.Timestamp("2024-04-11")}
    )
    assert own_grocer.remember(rush).recommend(history=[], k=1)["item_id"].item() == 7


def test_a_remembered_rush_reaches_other_users_lists(own_grocer):
    before = own_grocer.recommend(USERS, k=3)
    crowd = [*range(101, 201), *range(1000, 1300)]
    rush = pd.DataFrame({"user_id": crowd, "item_id": 125, "timestamp": pd.Timestamp("2024-04-11")})
    after = own_grocer.remember(rush).recommend(USERS, k=3)
    assert (after["item_id"] == 125).sum() > (before["item_id"] == 125).sum() + 10


def test_the_ranking_survives_a_save(own_grocer, tmp_path):
    new = pd.DataFrame(
        {"user_id": [1, 900], "item_id": [7, 900], "timestamp": pd.Timestamp("2024-04-15")}
    )
    own_grocer.remember(new).save(tmp_path)
    asked = all_pairs([1, 2, 900], range(1, 141))
    pd.testing.assert_frame_equal(
        Recommender.load(tmp_path, device="cpu").score(asked), own_grocer.score(asked)
    )


@pytest.mark.parametrize(
    "thin", [lambda events: events.query("user_id < 9"), lambda events: events.assign(timestamp=1)]
)
def test_a_thin_newest_period_falls_back_to_the_vectors_and_says_so(fit_small, small, thin):
    with pytest.warns(mindrec.MindrecWarning, match='"later" ranks by the vectors'):
        model = fit_small(thin(small.events))
    pd.testing.assert_frame_equal(
        model.recommend([1, 2]), model.recommend([1, 2], when="vectors"), atol=1e-4
    )


@given(
    st.lists(st.lists(st.floats(width=32, allow_nan=False), max_size=8), min_size=1, max_size=4),
    st.integers(1, 9),
)
def test_the_integer_sort_orders_any_scores_as_floats(rows, k):
    scores = np.array([score for row in rows for score in row], np.float32)
    lists = pairs.top_lists(
        Sequences.from_lengths(np.arange(len(scores)), [len(row) for row in rows]), scores, k
    )
    for row, items in zip(rows, lists.items, strict=True):
        assert scores[items[items >= 0]].tolist() == sorted(row, reverse=True)[:k]
