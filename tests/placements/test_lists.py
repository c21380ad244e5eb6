"""What a placement does to lists."""

import copy
import time
from collections import Counter

import pandas as pd
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from mindrec import ConfigError, DataError, MindrecWarning, PlacementError

NEW_YEAR = pd.Timestamp("2040-01-01", tz="UTC").timestamp()


def ids(frame):
    return frame["item_id"].tolist()


def pinning(*pairs, **options):
    return options | {"rules": [{"pin": item, "rank": rank} for item, rank in pairs]}


def test_a_placement_gives_the_list_of_its_options_and_a_callers_own_replace_them(shop):
    options = {"k": 12, "where": ["stock>0"], "max_per": {"brand": 2}, "when": "live"}
    rules = [{"hide": "aisle=fish"}, {"boost": "aisle=fruit", "by": 3}, {"hide": [139]}]
    shop.set_placement("home", options | {"rules": rules})
    by_hand = options | {"where": ["stock>0", "aisle!=fish", "item_id!=139"]}
    expected = shop.recommend([1, 2], **by_hand, boost={"aisle=fruit": 3})
    listed = shop.recommend([1, 2], placement="home")
    pd.testing.assert_frame_equal(listed.drop(columns="pinned"), expected)
    # 10 is also the method's default, and must still count as the caller's own.
    assert len(shop.recommend([1], placement="home", k=10)) == 10
    lifted = shop.recommend(
        [1], placement="home", where="stock<3", max_per={"brand": 9}, attributes=["stock", "brand"]
    )
    assert set(lifted["stock"]) == {1, 2}
    assert lifted["brand"].value_counts().max() == 2


def test_a_pin_has_its_rank_and_reason_in_every_kind_of_list(shop):
    shop.set_placement("home", pinning((51, 2), ("52", 2), (51, 4), k=5))
    for who in ({"users": [1]}, {"history": []}, {"visitors": ["new"]}, {"history": [3, 4]}):
        listed = shop.recommend(**who, placement="home")
        others = ids(shop.recommend(**who, k=3, exclude=[51, 52]))
        assert ids(listed) == [others[0], 51, 52, *others[1:]]
        assert listed["pinned"].tolist() == [False, True, True, False, False]
        assert listed["score"].is_monotonic_decreasing
        shelves = shop.shelves(**who, placement="home")
        assert ids(shelves)[1:3] == ids(shelves[shelves["pinned"]]) == [51, 52]
        assert shelves["item_id"].is_unique
        assert shelves.groupby("shelf").size().max() == 5
    why = shop.explain([1], placement="home", reasons=True).drop_duplicates("rank")
    assert why["reason"].eq("pinned").tolist() == why["pinned"].tolist()
    similar = shop.similar_items([3, 51], placement="home")
    assert ids(similar[similar["pinned"]]) == [51, 52, 52]
    assert len(similar) == 10


def test_a_pin_never_brings_back_what_is_ruled_out(shop):
    shop.set_placement("home", pinning((51, 1), where="stock>0"))
    assert ids(shop.recommend([1], placement="home"))[0] == 51
    for options in (
        {"exclude": [51]},
        {"exclude": [51, *range(1000, 1300)]},
        {"exclude": pd.DataFrame({"user_id": [1], "item_id": [51]})},
        {"candidates": range(52, 141)},
        {"where": "aisle!=drinks"},
        {"context": [51], "exclude_seen": False},
    ):
        listed = shop.recommend([1], placement="home", **options)
        assert len(listed) == 10
        assert not listed["pinned"].any()
    later = pd.Timestamp("2100-01-01")
    for cell in ({"available": False}, {"stock": 0}, {"published": later}):
        changed = copy.copy(shop).set_items(pd.DataFrame([{"item_id": 51} | cell]))
        assert 51 not in ids(changed.recommend([1], placement="home", k=140))
        assert 51 not in ids(changed.shelves([1], placement="home"))
        assert 51 not in ids(changed.similar_items([50], placement="home", k=140))


def test_a_pin_is_shown_to_those_who_have_seen_it_unless_it_says_otherwise(shop, grocer):
    seen = int(grocer.events.query("user_id == 1")["item_id"].iloc[0])
    stranger = next(iter({*range(2, 200)} - {*grocer.events.query("item_id == @seen")["user_id"]}))
    for unless_seen, expected in ((False, [1, stranger]), (True, [stranger])):
        draft = {"rules": [{"pin": seen, "unless_seen": unless_seen}]}
        listed = shop.recommend([1, stranger], placement=draft)
        assert listed[listed["item_id"] == seen]["user_id"].tolist() == expected


@settings(max_examples=10, phases=[Phase.explicit, Phase.generate])
@example(pins=[(1, 9)], k=8, cap=1, explore=0.0)
@example(pins=[(3, 9)], k=6, cap=None, explore=0.0)
@given(
    pins=st.lists(st.tuples(st.integers(1, 24), st.integers(1, 30)), max_size=5),
    k=st.integers(4, 9),
    cap=st.sampled_from([None, 1, 2]),
    explore=st.sampled_from([0.0, 0.3]),
)
def test_pages_hold_every_item_once_and_pins_at_their_ranks(stocked_grocer, pins, k, cap, explore):
    draft = pinning(*pins, k=k, where="item_id<=20", explore=explore, exclude_seen=False)
    draft["max_per"] = cap and {"brand": cap}
    pages = []
    while not pages or len(pages[-1]):
        asked = {"placement": draft, "offset": k * len(pages), "attributes": "brand"}
        pages.append(stocked_grocer.recommend([1], **asked))
    listed = pd.concat(pages[:-1])
    assert sorted(ids(listed)) == list(range(1, 21))
    assert set(ids(listed[listed["pinned"]])) == {item for item, _ in pins if item <= 20}
    for page in pages[:-1] if cap else ():
        counts, of_pins = Counter(page["brand"]), Counter(page["brand"][page["pinned"]])
        assert all(count <= max(cap, of_pins[brand]) for brand, count in counts.items())
    if not cap:
        assert listed["rank"].tolist() == list(range(1, 21))
    if not cap and len(pins) == 1 and pins[0][0] <= 20:
        assert ids(listed).index(pins[0][0]) + 1 == min(pins[0][1], 20)


def test_a_rule_applies_between_its_times(shop, monkeypatch):
    week = {"from": "2040-01-01", "until": "2040-01-08T01:00+01:00"}
    shop.set_placement("home", {"rules": [{"pin": 51} | week]})
    for seconds, is_on in ((-1, False), (0, True), (7 * 86_400 - 1, True), (7 * 86_400, False)):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: NEW_YEAR + seconds)
        assert shop.recommend([1], placement="home")["pinned"].any() == is_on


def test_a_rule_may_depend_on_each_users_context_or_on_the_item_asked_about(shop):
    rules = [{"pin": 101, "if": "aisle=fish"}, {"hide": "aisle=seasonal", "if": [1]}]
    shop.set_placement("cart", {"k": 4, "rules": rules})
    carts = pd.DataFrame({"user_id": [1, 2, 3], "item_id": [61, 1, 62]})
    for ask in (shop.recommend, shop.explain, shop.shelves):
        together = ask([1, 2, 3, 4], context=carts, placement="cart")
        assert together[together["pinned"]]["user_id"].tolist() == [1, 3]
        assert together["user_id"].is_monotonic_increasing
        assert together.query("user_id == 2")["item_id"].max() <= 120
    assert ids(shop.recommend(history=[1, 61], placement="cart"))[0] == 101
    assert not shop.recommend(history=[61, 2], placement="cart")["pinned"].any()
    similar = shop.similar_items([2, 61], placement="cart")
    assert similar[similar["pinned"]]["query_item_id"].tolist() == [61]


def test_caps_hold_on_shelves_and_similar_items(shop):
    draft = pinning((7, 1), k=4, max_per={"brand": 1}, attributes="brand")
    shelves = shop.shelves([1, 2], placement=draft)
    assert not shelves.duplicated(["user_id", "shelf", "brand"]).any()
    assert shop.similar_items([3], placement=draft)["brand"].nunique() == 4


def test_an_attribute_that_is_named_like_a_shelfs_column_does_not_fail_it(shop):
    shop.set_items(pd.DataFrame({"item_id": [1], "category": ["bread"]}))
    with pytest.warns(MindrecWarning, match="has its own 'category'"):
        shelves = shop.shelves([1], placement={"attributes": ["category", "title"]})
    assert shelves["title"].notna().all()


def test_a_page_repeats_no_item_and_keeps_a_pin_for_its_placement(shop):
    best = ids(shop.recommend([1], k=9))
    shop.set_placement("top", {"k": 4}).set_placement("more", pinning((best[0], 2), k=5))
    shop.set_placement("new", pinning((best[0], 1), k=3, when="live", explore=0.5))
    page = shop.page(["top", "more", "new"], iter([1, 2]))
    own = page[page["user_id"] == 1]
    assert ids(own)[:9] == [*best[1:6], best[0], *best[6:]]
    assert not page.duplicated(["user_id", "item_id"]).any()
    assert page.groupby("placement", sort=False).size().tolist() == [8, 10, 6]
    assert page["explored"].dtype == bool
    with pytest.raises(ConfigError, match="'top' repeats"):
        shop.page(["top", "top"], [1])


@pytest.mark.parametrize(
    ("wrong", "field", "message"),
    [
        ({"wher": "stock>0"}, "wher", "did you mean 'where'"),
        ({"k": 5000}, "k", "from 1 to 1,000"),
        ({"where": ["stock>0", "stok>0"]}, "where.1", "did you mean 'stock'"),
        ({"max_per": {"maker": 2}}, "max_per", "no attribute 'maker'"),
        ({"exclude_seen": {"bought": True}}, "exclude_seen", "unknown kind 'bought'"),
        ({"when": "shown"}, "when", "impressions"),
        ({"rules": [{"pin": 1}, {"pin": 999}]}, "rules.1.pin", "no item '999'"),
        ({"rules": [{"pin": 1, "rank": 0}]}, "rules.0.rank", "whole number"),
        ({"rules": [{"pin": 1, "hide": [2]}]}, "rules.0", "exactly one"),
        ({"rules": [{"boost": "stock>1"}]}, "rules.0.by", "needs a factor"),
        ({"rules": [{"hide": "A-17"}]}, "rules.0.hide", "ids in a list"),
        ({"rules": [{"hide": [1], "if": "isle=fish"}]}, "rules.0.if", "did you mean 'aisle'"),
        ({"rules": [{"pin": 1, "from": "1/2/2040"}]}, "rules.0.from", "such as 2027-01-08"),
        (
            {"rules": [{"pin": 1, "from": "2040-01-01", "until": "2040-01-01"}]},
            "rules.0.until",
            "after from",
        ),
        ({"challenger": {"settings": {"value": "brand"}}}, "challenger.settings.value", "numbers"),
        ({"challenger": {"share": 2, "settings": {}}}, "challenger.share", "from 0.0 to 1"),
        ("k=3", "settings", "write an object"),
    ],
)
def test_a_faulty_placement_is_refused_with_its_field(shop, wrong, field, message):
    shop.set_placement("home", {"k": 3})
    with pytest.raises(PlacementError, match=message) as refusal:
        shop.set_placement("home", wrong)
    assert [fault.field for fault in refusal.value.faults] == [field]
    assert shop.placements == {"home": {"k": 3}}


def test_an_unknown_placement_is_an_error_that_lists_the_known_ones(shop):
    shop.set_placement("home", {}).set_placement("cart", {}).set_placement("old", {})
    shop.set_placement("old", None)
    with pytest.raises(ConfigError, match=r"unknown placement 'old'.*'cart', 'home'$"):
        shop.recommend([1], placement="old")
    with pytest.raises(PlacementError, match="name: use up to 64"):
        shop.set_placement("a/b", {})


def test_a_likely_slip_is_stored_with_a_warning(shop):
    with pytest.warns(MindrecWarning, match=r"rules\.0: no item has the value 'fsh'.*'fish'"):
        shop.set_placement("home", {"rules": [{"hide": "aisle=fsh"}]})
    with pytest.warns(MindrecWarning, match=r"rules\.0: the item is not listed while"):
        shop.set_placement("home", pinning((50, 1), where="stock>0"))


def test_exclude_seen_goes_by_the_kind_of_event(shop, grocer):
    newest = grocer.events["timestamp"].max()
    rows = [(1, "purchase", 9), (2, "view", 3), (3, "view", 0.5)]
    events = pd.DataFrame(rows, columns=["item_id", "event", "days"]).assign(user_id=900)
    shop.remember(events.assign(timestamp=newest - pd.to_timedelta(events.pop("days"), "D")))

    def left_out(exclude_seen, **options):
        listed = shop.recommend([900], k=140, exclude_seen=exclude_seen, **options)
        return set(range(1, 141)) - set(ids(listed))

    assert left_out({"purchase": True, "view": "1d"}) == {1, 3}
    assert left_out({"Purchase": "1d"}) == set()
    assert left_out({"purchase": False, "*": True}) == {2, 3}
    assert left_out({"purchase": True}, context=[9]) == {1, 9}


def test_a_condition_can_ask_for_text_within_a_cell(shop):
    def matching(where):
        return set(ids(shop.recommend(history=[], k=140, where=where)))

    assert matching("title~FISH NO. 7") == set(range(70, 80))
    assert matching("title~no. 14,no. 99") == {14, 99, 140}
    assert matching("title!~no. 1") == set(range(2, 10)) | set(range(20, 100))
    with pytest.warns(MindrecWarning, match=r"no item has the value 'n\.\*'"):
        assert matching("title~n.*") == set()


def test_similar_items_leaves_out_what_a_person_has_seen(shop, grocer):
    own = set(grocer.events.query("user_id == 1")["item_id"])
    item = min(own)
    everything = ids(shop.similar_items([item], k=140))
    assert own & set(everything[:10])
    unseen = [each for each in everything if each not in own]
    assert ids(shop.similar_items([item], users=[1])) == unseen[:10]
    assert ids(shop.similar_items([item], users=[1], exclude_seen=False)) == everything[:10]
    click = {"visitor_id": "c", "item_id": unseen[0], "timestamp": grocer.events["timestamp"].max()}
    shop.remember(pd.DataFrame([click]))
    assert ids(shop.similar_items([item], users=[1], visitors=["c"])) == unseen[1:11]
    with pytest.raises(DataError, match="one person"):
        shop.similar_items([item], users=[1, 2])
