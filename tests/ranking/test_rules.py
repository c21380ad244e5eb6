"""Attributes, and the rules that read them, in every kind of list."""

import copy
import time

import numpy as np
import pandas as pd
import pytest

from mindrec import ConfigError, DataError, MindrecWarning, Recommender
from mindrec.data.cells import attributes_of
from mindrec.data.clock import Clock
from mindrec.data.ids import Vocabulary
from mindrec.ranking.rules import Rules

ITEMS = np.arange(1, 141)
STOCK = pd.DataFrame(
    {"item_id": ITEMS, "stock": ITEMS % 3, "available": ITEMS % 5 > 0, "sale": ITEMS % 7 == 0}
)
QUESTIONS = {
    "now": lambda model, **options: model.recommend([1, 2], when="now", **options),
    "later": lambda model, **options: model.recommend([1, 2], **options),
    "one user": lambda model, **options: model.recommend([1], **options),
    "cart": lambda model, **options: model.recommend([1], context=[3], **options),
    "unknown user": lambda model, **options: model.recommend(history=[], **options),
    "diverse": lambda model, **options: model.recommend([1, 2], diversity=0.5, **options),
    "by aisle": lambda model, **options: model.recommend(
        [1, 2], diversity=0.5, diversify_by="aisle", **options
    ),
    "explain": lambda model, **options: model.explain([1, 2], clicks=1, **options),
    "shelves": lambda model, **options: model.shelves([1, 2, 999], on_unknown="ignore", **options),
    "similar": lambda model, **options: model.similar_items([1, 30], **options),
}
every_question = pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)


@pytest.fixture(scope="module", params=["exact", "faiss", "ivf"])
def stocked(request, grocer_model, tmp_path_factory):
    """Saved and loaded, with each kind of index."""
    folder = tmp_path_factory.mktemp("stocked")
    copy.copy(grocer_model).set_items(STOCK).save(folder)
    return Recommender.load(folder, index=request.param)


def passing(model, where=None):
    """The items that the network knows, and that meet the conditions."""
    return sorted(model.recommend(history=[], k=999, where=where, when="vectors")["item_id"])


@every_question
@pytest.mark.filterwarnings("error")
def test_all_rules_hold_together_and_the_list_is_full(stocked, ask):
    listed = ask(
        stocked,
        k=4,
        where=["stock>0", "aisle!=fish"],
        candidates=range(1, 131),
        exclude=range(1, 131, 4),
    )
    allowed = STOCK.query(
        "available and stock > 0 and not 61 <= item_id <= 80 and item_id < 131 and item_id % 4 != 1"
    )
    assert set(listed["item_id"]) <= set(allowed["item_id"])
    assert listed["rank"].tolist() == [1, 2, 3, 4] * max(1, len(listed) // 4)


@every_question
def test_a_withdrawn_item_is_in_no_list(stocked, ask):
    assert set(ask(stocked, k=999)["item_id"] % 5) == {1, 2, 3, 4}


@every_question
def test_a_filter_that_nothing_passes_gives_the_usual_columns_and_no_row(stocked, ask):
    listed = ask(stocked, where="stock>9", attributes="title", boost={"sale=true": 2})
    assert listed.empty
    assert list(listed) == list(ask(stocked, k=1, attributes="title"))


@every_question
def test_a_strong_boost_brings_items_from_anywhere_and_a_weak_one_removes_them(stocked, ask):
    def best(factor):
        listed = ask(stocked, k=1, boost={"stock=1": factor})
        return set(listed["item_id"] % 3)

    assert best(1e9) == {1}
    assert 1 not in best(1e-9)


@every_question
def test_attributes_come_with_any_list(stocked, ask, grocer):
    listed = ask(stocked, k=2, attributes=["title", "Stock"])
    assert listed["Stock"].tolist() == (listed["item_id"] % 3).tolist()
    assert listed["title"].tolist() == grocer.items["title"][listed["item_id"] - 1].tolist()


@pytest.mark.parametrize("question", ["recommend", "explain", "shelves"])
def test_each_users_own_candidates_and_exclusions_meet_the_rules(stocked, question):
    candidates = pd.DataFrame(
        {"user_id": [1, 1, 1, 1, 999, 999, 999], "item_id": [1, 2, 3, 5, 4, 7, 10]}
    )
    exclude = pd.DataFrame({"user_id": [1, 999], "item_id": [2, 7]})
    options = {
        "candidates": candidates,
        "exclude": exclude,
        "exclude_seen": False,
        "on_unknown": "ignore",
    }
    listed = getattr(stocked, question)([1, 2, 999], where="stock>0", **options)
    assert set(zip(listed["user_id"], listed["item_id"], strict=True)) == {(1, 1), (999, 4)}


@pytest.mark.parametrize("when", ["now", "later"])
def test_a_filtered_list_is_the_unfiltered_one_without_those_items(own_grocer, when):
    whole = own_grocer.recommend([1], k=999, when=when)["item_id"]
    filtered = own_grocer.set_items(STOCK).recommend([1], k=20, when=when, where="stock>0")[
        "item_id"
    ]
    assert filtered.tolist() == whole[(whole % 3 > 0) & (whole % 5 > 0)][:20].tolist()


def test_a_boost_adds_its_logarithm_so_the_sign_of_a_score_cannot_matter(stocked):
    pairs = pd.DataFrame({"user_id": 1, "item_id": ITEMS})
    plain, boosted = (
        stocked.score(pairs, when="now", boost=each)
        for each in (None, {"sale=true": 2, "stock=0": 3})
    )
    expected = np.log(2) * STOCK["sale"] + np.log(3) * (STOCK["stock"] == 0)
    np.testing.assert_allclose(boosted["score"] - plain["score"], expected, atol=1e-5)
    np.testing.assert_allclose(boosted["boost"], expected, atol=1e-5)


def test_a_withdrawn_item_still_counts_in_a_history_and_can_return(own_grocer):
    before = own_grocer.recommend(history=[5])
    own_grocer.set_items(pd.DataFrame({"item_id": [5], "Available": ["no"]}))
    assert own_grocer.recommend(history=[5]).equals(before)
    assert 5 not in passing(own_grocer)
    assert 5 in passing(own_grocer.set_items(pd.DataFrame({"item_id": [5], "available": [1]})))


def test_set_items_changes_only_the_cells_that_it_is_given(own_grocer):
    own_grocer.set_items(pd.DataFrame({"item_id": [1, 2, 3], "stock": [4, 4, 4]}))
    assert passing(own_grocer, "stock>0") == [1, 2, 3]
    own_grocer.set_items(pd.DataFrame({"item_id": ["2", "3", "4"], "STOCK": [0.0, None, 0.5]}))
    assert passing(own_grocer, "stock>0") == [1, 4]
    assert passing(own_grocer, "aisle=bakery") == list(range(1, 21))


@pytest.mark.filterwarnings("error")
def test_a_text_id_among_the_attributes_leaves_the_models_ids_alone(own_grocer):
    own_grocer.set_items(pd.DataFrame({"item_id": ["2", "gift card"], "stock": 1}))
    assert passing(own_grocer, "stock>0") == [2]


def test_a_title_and_a_description_stay_apart(fit_small, small):
    model = fit_small(
        epochs=1, options={"item_features": small.items.rename(columns={"title": "description"})}
    )
    model.set_items(pd.DataFrame({"item_id": [1], "description": ["long"], "title": ["short"]}))
    listed = model.recommend(history=[], candidates=[1], attributes=["description", "title"])
    assert listed[["description", "title"]].to_numpy().tolist() == [["long", "short"]]


def test_attributes_outlive_an_update_and_wait_for_items_that_it_brings(own_grocer):
    own_grocer.set_items(
        pd.DataFrame({"item_id": [1, 900, 901], "available": [False, False, True], "stock": 1})
    )
    new = pd.DataFrame(
        {"user_id": 1, "item_id": [900, 901], "timestamp": pd.Timestamp("2024-04-11")}
    )
    assert passing(own_grocer, "stock>0") == []
    assert passing(own_grocer.update(new, epochs=1), "stock>0") == [901]


@pytest.mark.parametrize(
    ("values", "where", "expected"),
    [
        ([["a", "b"], ["b"], ["c"]], "x=b", [1, 2]),
        (["a|b", "b", "c"], "x!=a", [2, 3]),
        (["Acme", "acme ", "other"], "x=ACME", [1, 2]),
        (["a", "b", "c"], "x=a,c", [1, 3]),
        ([1.5, None, 3.0], "x<2", [1]),
        (["10", "9", ""], "x>=10", [1]),
        ([True, False, None], "x=true", [1]),
        (pd.Categorical(["a", "b", "a"]), "x=a", [1, 3]),
        (pd.to_datetime(["2024-01-01", "2024-06-01", None]), "x>2024-03-01", [2]),
        ([None, None, None], "x>0", []),
    ],
)
def test_where_speaks_the_readers_language_before_and_after_a_save(
    own_grocer, values, where, expected, tmp_path
):
    own_grocer.set_items(pd.DataFrame({"item_id": [1, 2, 3], "x": values})).save(tmp_path)
    for model in (own_grocer, Recommender.load(tmp_path)):
        assert passing(model, [where, "item_id<=3"]) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"where": "stok>0"},
        {"boost": {"stok=1": 2}},
        {"attributes": "stok"},
        {"diversify_by": "stok"},
    ],
)
def test_an_unknown_attribute_gets_the_nearest_name(stocked, options):
    with pytest.raises(ConfigError, match="did you mean 'stock'"):
        stocked.recommend([1], **options)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"item_id": [1, 1]}, "several rows"),
        ({"item_id": [1], "available": ["maybe"]}, "true or false.*'maybe' for item 1"),
    ],
)
def test_a_bad_frame_of_items_is_refused_and_changes_nothing(
    own_grocer, grocer_model, columns, cause
):
    with pytest.raises(DataError, match=cause):
        own_grocer.set_items(pd.DataFrame(columns))
    assert own_grocer.engine is grocer_model.engine


@pytest.mark.parametrize("question", ["later", "explain", "shelves", "similar"])
def test_a_rule_on_a_value_that_no_item_has_is_named_and_still_applies(grocer_model, question):
    ask = QUESTIONS[question]
    with pytest.warns(MindrecWarning, match="'diary' of the rule aisle=diary: .* is 'dairy'"):
        assert ask(grocer_model, where="aisle=diary").empty
    with pytest.warns(MindrecWarning, match="'fsh' of the rule aisle=fsh: .* is 'fish'"):
        assert len(ask(grocer_model, boost={"aisle=fsh": 2}))


@pytest.mark.filterwarnings("error")
def test_the_value_of_a_withdrawn_or_new_item_is_no_typo(own_grocer):
    rare = pd.DataFrame({"item_id": [1, "x9"], "brand": ["a", "b"], "available": [False, True]})
    assert passing(own_grocer.set_items(rare), ["brand=a,b", "item_id=1,x9"]) == []


@pytest.fixture(scope="module")
def announced(grocer_model):
    """Of every three items, one has just been published, one will be in an hour, and one is old."""
    now = pd.Timestamp(grocer_model.engine.interactions.newest)
    published = np.resize([now, now + pd.Timedelta(hours=1), pd.NaT], len(ITEMS))
    return copy.copy(grocer_model).set_items(
        pd.DataFrame({"item_id": ITEMS, "Published": list(published)})
    )


@every_question
def test_an_item_is_in_no_list_before_it_is_published(announced, ask):
    assert set(ask(announced, k=999)["item_id"] % 3) == {0, 1}


def test_an_announced_item_appears_once_the_clock_reaches_it(announced):
    soon = pd.Timestamp(announced.engine.interactions.newest) + pd.Timedelta(hours=1)
    model = copy.copy(announced).set_items(pd.DataFrame({"item_id": [900], "published": soon}))

    def live():
        options = {"when": "live", "candidates": [2, 900], "explore": 0.5}
        return set(model.recommend(history=[], **options)["item_id"])

    assert live() == set()
    with pytest.warns(MindrecWarning, match="unpublished or withdrawn: 2"):
        assert model.audience([2]).empty
    model.remember(pd.DataFrame({"user_id": [1, 2, 3], "item_id": 7, "timestamp": soon}))
    assert live() == {2, 900}


@pytest.mark.parametrize("clock", [Clock("numbers", time_unit="s", is_unix=True), Clock()])
def test_the_real_time_publishes_on_a_current_log_and_on_one_without_times(clock, monkeypatch):
    now = int(time.time())
    frame = pd.DataFrame({"item_id": [1, 2], "published": [now - 60, now + 60.25]})
    rules = Rules(attributes_of(frame), Vocabulary([1, 2]), 2)
    last_night = now - 40_000
    assert rules.eligible(rules.embargo(clock, last_night)).mask.tolist() == [True, False]
    monkeypatch.setattr(time, "time_ns", lambda: int((now + 60.5) * 10**9))
    assert rules.embargo(clock, last_night) == ()
