"""`why_not` names the true causes: taking them away lets the item in."""

import copy
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mindrec
from mindrec.ranking.scorers import RankingScorer

NOW = {"history": [3, 4, 25], "k": 8}


def causes(model, item, **options):
    return model.why_not([item], **options)["cause"].tolist()


def listed(model, **options):
    return model.recommend(**options)["item_id"].tolist()


def test_each_rule_that_keeps_an_item_out_is_named(shop):
    top = listed(shop, **NOW)[0]
    brand = f"brand=brand {top % 7}"
    cases = {
        "condition": {"where": "stock>100"},
        "excluded": {"exclude": iter([top])},
        "not_a_candidate": {"candidates": [n for n in range(1, 141) if n != top]},
        "hidden": {"placement": {"rules": [{"boost": [1], "by": 2}, {"hide": brand}]}},
        "pinned_later": {"placement": {"rules": [{"pin": top, "rank": 9}]}},
    }
    for cause, options in cases.items():
        assert causes(shop, top, **NOW, **options) == [cause]
    (row,) = shop.why_not([top], **NOW, **cases["hidden"]).itertuples()
    assert (row.reason, row.setting) == (f"rule 2 hides all with {brand}", "rules.1")
    assert causes(shop, top, **NOW, placement={"exclude": [top]}) == ["excluded"]
    assert causes(shop, top, **NOW, placement={"candidates": [140]}) == ["not_a_candidate"]
    assert causes(shop, 3, **NOW) == ["seen"]
    assert causes(shop, "no such", **NOW) == ["unknown"]

    shop.set_items(pd.DataFrame({"item_id": [3], "available": False, "published": "2099-01-01"}))
    rows = shop.why_not([3], **NOW, where=["stock>5", "stock>1"])
    assert rows["cause"].tolist() == ["withdrawn", "unpublished", "condition", "seen"]
    assert rows["reason"][2] == "it fails the condition stock>5: its stock is 3"
    shop.set_items(pd.DataFrame({"item_id": [999], "title": "New"}))
    assert causes(shop, 999, users=[1], when="later") == ["new"]


def test_a_rule_that_does_not_apply_is_not_blamed(shop):
    last = listed(shop, history=[3], k=139)[-1]
    rules = [{"hide": [last], "from": "2099-01-01"}, {"hide": [last], "if": [4]}]
    assert causes(shop, last, history=[3], placement={"rules": rules}) == ["score"]
    rows = shop.why_not([last], history=[3, 4], placement={"rules": rules})
    assert rows["setting"].tolist() == ["rules.1"]
    rules = [{"pin": last, "from": "2099-01-01"}, {"pin": last, "if": [4]}]
    rows = shop.why_not([last], history=[3], placement={"rules": rules})
    assert rows["cause"].tolist() == ["idle_pin", "idle_pin", "score"]
    assert rows["reason"][0] == "rule 1 pins it, but only from 2099-01-01 00:00 UTC"
    # A pin overrides exclude_seen.
    assert causes(shop, 3, **NOW, placement={"rules": [{"pin": 3, "rank": 50}]}) == ["pinned_later"]


def test_a_persons_own_events_are_named(shop, grocer):
    first, second = listed(shop, users=[1], k=2)
    when = grocer.events["timestamp"].max()
    returned = pd.DataFrame(
        {"user_id": 1, "item_id": [first], "timestamp": when, "event": "return"}
    )
    shop.remember(returned, impressions=returned.drop(columns="event").assign(item_id=second))
    assert causes(shop, first, users=[1]) == ["rejected"]
    assert causes(shop, second, users=[1], max_shown=1) == ["passed_over"]


def test_an_item_that_breaks_no_rule_gets_its_rank_and_terms(shop):
    long = shop.recommend([1], k=100, boost={"aisle=fish": 2})
    rows = shop.why_not(long["item_id"], [1], k=5, boost={"aisle=fish": 2})
    assert rows["cause"].tolist() == ["listed"] * 5 + ["score"] * 95
    assert rows["rank"].tolist() == list(range(1, 101))
    assert rows["score"].tolist() == pytest.approx(long["score"].tolist(), abs=1e-4)
    terms = rows[["interest", "trend", "repeat", "together", "boost"]]
    assert terms.sum(axis=1).tolist() == pytest.approx(rows["score"].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("cap", {"max_per": {"aisle": 1}}),
        ("diversity", {"diversity": 1.0, "diversify_by": "aisle"}),
        ("displaced", {"placement": {"rules": [{"pin": 3}, {"pin": 4}]}}),
        ("displaced", {"explore": 0.5}),
    ],
)
def test_what_an_option_pushes_out_is_blamed_on_it(shop, cause, options):
    lost = set(listed(shop, **NOW)) - set(listed(shop, **NOW, **options))
    assert set(shop.why_not(lost, **NOW, **options)["cause"]) == {cause}


def test_an_item_that_the_search_misses_is_not_said_to_score_low(shop, monkeypatch):
    top = listed(shop, **NOW)[0]
    (code,) = shop.engine.interactions.item_codes([top])
    retrieve = RankingScorer._retrieve

    def missing_it(*arguments):
        found = retrieve(*arguments)
        return found.keep(found.items != code)

    monkeypatch.setattr(RankingScorer, "_retrieve", missing_it)
    (row,) = shop.why_not([top], **NOW).itertuples()
    assert (row.cause, row.rank) == ("not_retrieved", 1)


@settings(max_examples=25)
@given(
    st.fixed_dictionaries(
        {"k": st.integers(1, 30), "when": st.sampled_from(["now", "live", "later", "vectors"])},
        optional={
            "where": st.just("stock>2"),
            "max_per": st.sampled_from([{"aisle": 1}, {"brand": 2, "aisle": 3}]),
            "value": st.just("stock"),
            "explore": st.just(0.3),
            "exclude_seen": st.sampled_from([False, "14d"]),
            "placement": st.just({"rules": [{"pin": 51, "rank": 5}, {"hide": "aisle=fish"}]}),
        },
    ),
    st.sampled_from([{"users": [7]}, {"history": []}, {"visitors": ["new"], "context": [30]}]),
)
def test_every_item_has_a_cause_that_agrees_with_the_list(stocked_grocer, options, whom):
    items = range(40, 70)
    rows = stocked_grocer.why_not(items, **whom, **options)
    ranks = stocked_grocer.recommend(**whom, **options).set_index("item_id")["rank"]
    assert set(rows["item_id"]) == set(items)
    said = rows.query("cause == 'listed'").set_index("item_id")["rank"]
    assert said.to_dict() == ranks[ranks.index.isin(items)].to_dict()
    # This catalogue is searched whole, so that cause would hide another.
    assert "not_retrieved" not in set(rows["cause"])


def test_it_is_about_one_list_and_few_items(stocked_grocer):
    with pytest.raises(mindrec.DataError, match="one person's list"):
        stocked_grocer.why_not([1], [1, 2])
    with pytest.raises(mindrec.DataError, match="up to 100 items"):
        stocked_grocer.why_not(range(101), [1])
    assert stocked_grocer.why_not([], [1]).empty


def test_the_command(stocked_grocer, cli, tmp_path):
    copy.copy(stocked_grocer).save(tmp_path)
    command = "why-not", "--model", tmp_path, "--history", 3, "--item", "3,10", "--where", "stock>0"
    assert "its stock is 0" in cli(*command)[1]
    rows = json.loads(cli(*command, "--json")[1])["items"]
    assert [row["cause"] for row in rows] == ["seen", "condition"]
