import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="module", params=["now", "later"])
def shelves(request, planted):
    data, _, model = planted
    topic = data.items.set_index("item_id")["topic"]
    shelves = model.shelves(range(1, 61), k=5, when=request.param)
    return shelves.assign(
        topic=shelves["item_id"].map(topic), label_topic=shelves["label_item_id"].map(topic)
    )


def test_no_item_comes_twice_or_was_seen(shelves, planted):
    assert not shelves.duplicated(["user_id", "item_id"]).any()
    assert shelves.merge(planted[1].history).empty


def test_shelves_are_full_ordered_and_numbered_from_one(shelves):
    for _, rows in shelves.groupby("user_id"):
        assert rows["shelf"].tolist() == np.repeat(np.arange(rows["shelf"].max()) + 1, 5).tolist()
        assert rows.groupby("shelf")["score"].is_monotonic_decreasing.all()


def test_a_shelf_holds_the_planted_topic_of_its_label(shelves):
    assert (shelves["topic"] == shelves["label_topic"]).mean() > 0.9


def test_a_user_gets_a_shelf_for_each_of_their_three_topics(shelves):
    by_user = shelves.groupby("user_id")
    assert by_user["label_topic"].nunique().mean() > 2.6
    assert by_user["shelf"].max().mean() < 3.3


@pytest.mark.parametrize("history", [[1], [1, 2, 3, 4, 5, 6, 7, 8]])
def test_one_topic_gives_one_shelf(planted, history):
    assert planted[2].shelves(history=history)["shelf"].tolist() == [1] * 6


def test_the_strongest_topic_comes_first(planted):
    shelves = planted[2].shelves(history=[41, 42, 1, 2, 3, 4, 5, 6], k=1)
    assert ((shelves["item_id"] - 1) // 40).tolist() == [0, 1]


def test_a_label_has_a_clicks_title_and_the_category(grocer_model):
    shelf = grocer_model.shelves(history=[61, 62, 63]).iloc[0]
    assert shelf["label_item_id"] in (61, 62, 63)
    assert shelf["category"] == "fish"
    assert f"Fish no. {shelf['label_item_id']}" in shelf["label"]


def test_an_unknown_user_gets_one_shelf_of_popular_items(grocer_model):
    shelves = grocer_model.shelves([1, "nobody", 2], on_unknown="ignore")
    unknown = shelves[shelves["user_id"] == "nobody"]
    assert shelves["user_id"].unique().tolist() == [1, "nobody", 2]
    assert (
        unknown["item_id"].tolist()
        == grocer_model.recommend(history=[], k=6, when="later")["item_id"].tolist()
    )
    assert set(unknown["label"]) == {"Popular"}


def test_a_user_gets_the_same_shelves_alone_and_among_others(planted):
    model = planted[2]
    columns = ["shelf", "item_id", "label"]
    together = model.shelves(range(1, 21))
    for user in range(1, 21):
        alone = model.shelves([user])[columns].to_numpy().tolist()
        assert together[together["user_id"] == user][columns].to_numpy().tolist() == alone


def test_the_best_item_of_a_live_list_is_on_a_shelf(grocer_model):
    users = range(1, 41)
    best = grocer_model.recommend(users, k=1, when="live")[["user_id", "item_id"]]
    assert len(best.merge(grocer_model.shelves(users, k=2, when="live"))) == len(best)


@pytest.mark.parametrize("when", ["now", "later", "live"])
@pytest.mark.parametrize("hiding", [{"available": False}, {"published": "2030-01-01"}])
def test_no_label_or_reason_names_an_item_that_is_not_on_offer(own_grocer, when, hiding):
    def words():
        options = {"history": [61, 62, 63], "when": when}
        reasons = own_grocer.explain(**options, k=30, reasons=True)["reason"]
        named = set(reasons.str.extract(r"goes with Fish no. (\d+)")[0].dropna().astype(int))
        return own_grocer.shelves(**options).iloc[0], named

    shelf, named = words()
    hidden = {shelf["label_item_id"], min(named)}
    own_grocer.set_items(pd.DataFrame({"item_id": list(hidden), **hiding}))
    shelf, named = words()
    assert shelf["label"] in {f"Fish no. {item} · fish" for item in {61, 62, 63} - hidden}
    assert named
    assert not named & hidden

    own_grocer.set_items(pd.DataFrame({"item_id": [61, 62, 63], **hiding}))
    shelf, named = words()
    assert (shelf["label"], pd.isna(shelf["label_item_id"]), named) == (
        "Picked for you",
        True,
        set(),
    )
