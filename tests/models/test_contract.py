"""What every model promises."""

import pandas as pd
import pytest

import mindrec
from mindrec import Config, ConfigError, DataError, MindrecWarning, ModelError

MODELS = {
    "default": lambda: mindrec.Recommender(Config(dim=16, epochs=1, encoder_layers=1)),
    "paper-faiss": lambda: mindrec.Recommender(Config.preset("paper", dim=16, epochs=1), index="faiss"),
    "ivf": lambda: mindrec.Recommender(Config(dim=16, epochs=1), index="ivf"),
    "popular": mindrec.Popular,
    "item-knn": mindrec.ItemKNN,
    "buy-again": mindrec.BuyAgain,
}


@pytest.fixture(scope="module", params=MODELS)
def make(request):
    return MODELS[request.param]


@pytest.fixture(scope="module")
def fitted(make, small):
    return make().fit(small.events)


def clicks_of(small, user):
    return small.events["item_id"][small.events["user_id"] == user].tolist()


def test_lists_are_full_ordered_distinct_and_unseen(fitted, small):
    listed = fitted.recommend([3, 1, 2], k=100)
    assert list(listed) == ["user_id", "item_id", "score", "rank", "interest"]
    assert listed["user_id"].unique().tolist() == [3, 1, 2]
    for user, rows in listed.groupby("user_id"):
        assert rows["rank"].tolist() == list(range(1, 101))
        assert rows["score"].is_monotonic_decreasing
        assert rows["item_id"].is_unique
        assert not rows["item_id"].isin(clicks_of(small, user)).any()


def test_a_huge_k_gives_all_that_are_eligible(fitted, small):
    catalogue = set(small.events["item_id"])
    assert sorted(fitted.recommend([1], k=100_000)["item_id"]) == sorted(catalogue - set(clicks_of(small, 1)))
    assert sorted(fitted.recommend([1], k=100_000, exclude_seen=False)["item_id"]) == sorted(catalogue)


def test_a_user_a_history_a_frame_and_a_batch_agree(fitted, small):
    expected = fitted.recommend([7])["item_id"].tolist()
    anonymous, everyone = fitted.recommend(history=clicks_of(small, 7)), fitted.recommend(history=small.events)
    assert anonymous["item_id"].tolist() == expected
    assert anonymous["user_id"].isna().all()
    assert everyone["item_id"][everyone["user_id"] == 7].tolist() == expected
    assert fitted.recommend(["7"]).equals(fitted.recommend([7]))


def test_candidates_and_exclusions(fitted, small):
    seen, unseen = clicks_of(small, 1), fitted.recommend([1], k=60)["item_id"].tolist()
    listed = fitted.recommend([1], candidates=unseen[50:] + seen, exclude=[unseen[55], "unheard of"])
    assert sorted(listed["item_id"]) == sorted(set(unseen[50:]) - {unseen[55]})
    assert fitted.recommend([1], candidates=[]).empty
    assert fitted.recommend([]).empty


def test_an_unknown_item_is_named_and_the_rest_is_used(fitted):
    with pytest.warns(MindrecWarning, match="424242"):
        assert fitted.recommend(history=[1, 424242, 2]).equals(fitted.recommend(history=[1, 2]))
    with pytest.raises(DataError, match="424242"):
        fitted.recommend(history=[424242], on_unknown="raise")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("who", [{"history": []}, {"history": ["nothing"]}, {"users": ["nobody"]}])
def test_strangers_get_popular_items_marked_as_such(fitted, small, who):
    listed, counts = fitted.recommend(**who, on_unknown="ignore"), small.events["item_id"].value_counts()
    assert listed["interest"].isna().all()
    assert counts[listed["item_id"]].tolist() == counts[:10].tolist()


def test_ids_come_back_as_written(make):
    ids = ["007", "7", "NA", "9007199254740993"]
    model = make().fit(pd.DataFrame({"user_id": ["a", "a", "b", "b"], "item_id": ids}))
    assert sorted(model.recommend(["a"], exclude_seen=False)["item_id"]) == sorted(ids)
    assert sorted(model.recommend(history=[7])["item_id"]) == ["007", "9007199254740993", "NA"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either users or history"),
        ({"users": [1], "history": [1]}, "either users or history"),
        ({"users": "196"}, "list of ids"),
        ({"history": [[1, 2]]}, "flat list"),
        ({"users": [1], "k": 0}, "k must"),
        ({"users": [1], "k": 100_001}, "100,000"),
        ({"users": [1], "diversity": 2}, "diversity"),
        ({"users": [1], "diversify_by": "colour"}, "diversify"),
        ({"users": [1], "on_unknown": "skip"}, "on_unknown"),
    ],
)
def test_bad_arguments_name_the_cause(fitted, arguments, cause):
    with pytest.raises((ConfigError, DataError), match=cause):
        fitted.recommend(**arguments)


def test_an_unfitted_model_says_so(make):
    with pytest.raises(ModelError, match="not fitted"):
        make().recommend([1])
