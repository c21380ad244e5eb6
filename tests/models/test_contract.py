"""What every model promises."""

import copy
import pickle

import pandas as pd
import pytest

import mindrec
from mindrec import Config, ConfigError, DataError, MindrecWarning, ModelError

MODELS = {
    "default": lambda: mindrec.Recommender(Config(dim=16, epochs=1, encoder_layers=1)),
    "paper-faiss": lambda: mindrec.Recommender(
        Config.preset("paper", dim=16, epochs=1), index="faiss"
    ),
    "ivf": lambda: mindrec.Recommender(Config(dim=16, epochs=1), index="ivf"),
    "exact": lambda: mindrec.Recommender(Config(dim=16, epochs=1), index="exact"),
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


@pytest.fixture(scope="module")
def untimed(make, small):
    return make().fit(small.events.drop(columns="timestamp"))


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
    assert sorted(fitted.recommend([1], k=100_000)["item_id"]) == sorted(
        catalogue - set(clicks_of(small, 1))
    )
    assert sorted(fitted.recommend([1], k=100_000, exclude_seen=False)["item_id"]) == sorted(
        catalogue
    )


@pytest.mark.parametrize("when", ["now", "later"])
def test_a_stored_user_equals_their_events_in_a_batch(fitted, small, when):
    everyone = fitted.recommend(history=small.events, when=when)
    assert (
        everyone["item_id"][everyone["user_id"] == 7].tolist()
        == fitted.recommend([7], when=when)["item_id"].tolist()
    )


def test_a_user_a_history_a_frame_and_a_batch_agree(untimed, small):
    expected = untimed.recommend([7])["item_id"].tolist()
    anonymous = untimed.recommend(history=clicks_of(small, 7))
    everyone = untimed.recommend(history=small.events)
    assert anonymous["item_id"].tolist() == expected
    assert anonymous["user_id"].isna().all()
    assert everyone["item_id"][everyone["user_id"] == 7].tolist() == expected
    assert untimed.recommend(["7"]).equals(untimed.recommend([7]))


def test_candidates_and_exclusions(fitted, small):
    seen = clicks_of(small, 1)
    unseen = fitted.recommend([1], k=60)["item_id"].tolist()
    listed = fitted.recommend(
        [1], candidates=unseen[50:] + seen, exclude=[unseen[55], "unheard of"]
    )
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
def test_unknown_users_get_popular_items_marked_as_such(fitted, small, who):
    listed = fitted.recommend(**who, on_unknown="ignore")
    counts = small.events["item_id"].value_counts()
    assert listed["interest"].isna().tolist() == [True] * 10
    assert counts[listed["item_id"]].mean() > counts.quantile(0.8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("who", [{"history": []}, {"history": ["nothing"]}, {"users": ["nobody"]}])
def test_without_times_unknown_users_get_the_most_clicked_items(untimed, small, who):
    listed = untimed.recommend(**who, on_unknown="ignore")
    counts = small.events["item_id"].value_counts()
    assert counts[listed["item_id"]].tolist() == counts[:10].tolist()


def test_each_user_may_have_their_own_candidates_and_exclusions(fitted):
    best = fitted.recommend([1, 2, 3], k=4).groupby("user_id")["item_id"].agg(list)
    candidates = pd.DataFrame(
        {"user_id": [1, 1, 1, 2, 77], "item_id": [*best[1][:0:-1], best[2][3], 5]}
    )
    exclude = pd.DataFrame({"user_id": [1, 3], "item_id": [best[1][2], best[3][0]]})
    listed = fitted.recommend([1, 2, 3], candidates=candidates, exclude=exclude)
    assert listed.groupby("user_id")["item_id"].agg(list).to_dict() == {
        1: best[1][1::2],
        2: best[2][3:],
    }
    assert best[3][0] not in fitted.recommend([3], exclude=exclude)["item_id"].tolist()


def test_a_user_who_is_named_twice_gets_one_list(fitted):
    mailed = pd.DataFrame({"user_id": [7], "item_id": [1]})
    assert fitted.recommend([7, "7", "7.0"], exclude=mailed).equals(
        fitted.recommend([7], exclude=mailed)
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_in_use_can_be_pickled_and_copied(fitted, clone):
    expected = fitted.recommend([1, 2], where="item_id>9")
    assert clone(fitted).recommend([1, 2], where="item_id>9").equals(expected)


def test_a_repr_says_what_the_model_holds(make, fitted, small):
    assert "not fitted" in repr(make())
    assert (
        f"120 users, {small.events['item_id'].nunique()} items, {len(small.events):,} events"
        in repr(fitted)
    )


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
        ({"users": [1], "on_unknown": "skip"}, "on_unknown"),
        ({"users": [1], "when": "soon"}, "when"),
        ({"users": [1], "where": "stock>0"}, "no attribute 'stock'"),
        ({"users": [1], "where": "item_id"}, "can't read the filter"),
        ({"users": [1], "where": 5}, "where takes text"),
        ({"users": [1], "boost": ["item_id=1"]}, "boost must map"),
        ({"users": [1], "boost": {"item_id=1": 0}}, "the boost of"),
        (
            {"history": [1], "exclude": pd.DataFrame({"user_id": [1], "item_id": [2]})},
            "as a list of items",
        ),
    ],
)
def test_bad_arguments_name_the_cause(fitted, arguments, cause):
    with pytest.raises((ConfigError, DataError), match=cause):
        fitted.recommend(**arguments)


@pytest.mark.parametrize("arguments", [{"diversity": 2}, {"diversify_by": "colour"}])
def test_a_bad_diversity_names_the_cause(model, arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        model.recommend([1], **arguments)


def test_an_unfitted_model_says_so(make):
    with pytest.raises(ModelError, match="not fitted"):
        make().recommend([1])
