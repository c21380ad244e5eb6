"""Placements over HTTP."""

import asyncio
import json

import pytest

import mindrec
from mindrec.engine import Engine
from mindrec.serving import app, schemas
from tests.storage.helpers import load

HOME = {
    "k": 6,
    "where": ["stock>0"],
    "max_per": {"brand": 2},
    "rules": [{"pin": 51, "rank": 2}, {"boost": "aisle=fruit", "by": 2}],
}


def put(client, name, settings, based_on=0):
    return client.put(f"/placements/{name}", json={"settings": settings, "based_on": based_on})


def test_a_change_is_checked_reaches_other_servers_and_can_be_undone(folder, open_server):
    first = open_server(folder, "--set-placements")
    second = open_server(folder)
    assert put(second, "home", HOME).status_code == 404
    refused = put(first, "home", {"k": 0, "rules": [{"pin": 51, "rank": "top"}]})
    assert refused.status_code == 422
    assert [each["field"] for each in refused.json()["faults"]] == ["k", "rules.0.rank"]
    assert first.get("/placements/home").status_code == 404

    assert put(first, "home", HOME).json()["revision"] == 1
    expected = load(folder).recommend([1], placement="home")["item_id"].tolist()
    assert first.listed(user=1, placement="home") == expected
    second.catch_up()
    assert second.listed(user=1, placement="home") == expected

    assert put(first, "home", {"k": 2}, based_on=1).status_code == 200
    for late in (
        put(first, "home", {"k": 3}, based_on=1),
        put(first, "home", {"k": 3}),
        first.delete("/placements/home?based_on=1"),
        first.post("/placements/home/undo", json={"based_on": 1}),
    ):
        assert (late.status_code, late.json()["revision"]) == (409, 2)
    assert first.delete("/placements/home?based_on=2").json()["settings"] is None
    gone = first.post("/recommend", json={"user": 1, "placement": "home"})
    assert (gone.status_code, "unknown placement" in gone.text) == (422, True)
    assert [each["name"] for each in second.get("/placements").json()["deleted"]] == ["home"]
    first.ask("/placements/home/undo", based_on=3)
    assert first.ask("/placements/home/undo", based_on=4)["settings"] == HOME
    history = second.get("/placements/home/history").json()["revisions"]
    assert [each["revision"] for each in history] == [5, 4, 3, 2, 1]


def test_every_route_takes_a_placement_and_the_defaults_hold_over_it(shop, folder, open_server):
    rules = [{"pin": 51}, {"pin": 52}, {"pin": 61}]
    shop.set_placement("home", {"k": 7, "max_per": {"brand": 5}, "rules": rules})
    shop.set_placement("more", {"k": 3}).save(folder)
    defaults = {"exclude": [52], "where": "aisle!=fish", "max_per": {"brand": 1}, "k": 2}
    client = open_server(folder, "--defaults", json.dumps(defaults))
    asked = {"placement": "home", "attributes": ["brand"]}
    listed = client.ask("/recommend", user=1, **asked)
    assert len({item["brand"] for item in listed["items"]}) == 7
    page = client.ask("/page", user=1, placements=["home", "more"])["placements"]
    assert len({item["item_id"] for each in page for item in each["items"]}) == 10
    for answer in (
        listed,
        page[0],
        client.ask("/explain", history=[3], **asked),
        client.ask("/similar", item=3, visitor="c", **asked),
        client.ask("/recommend/batch", users=[1, 2], **asked)["lists"][1],
        (shelves := client.ask("/shelves", user=1, **asked)) | shelves["shelves"][0],
    ):
        assert (answer["placement"], answer["placement_revision"]) == ("home", 1)
        assert [item["item_id"] for item in answer["items"] if item["pinned"]] == [51]


def test_similar_leaves_out_a_click_that_was_just_reported(folder, open_server):
    client = open_server(folder, "--events")
    nearest = [item["item_id"] for item in client.ask("/similar", item=3, k=3)["items"]]
    client.ask("/events", events=[{"visitor": "c", "item": nearest[0]}])
    found = client.ask("/similar", item=3, k=2, visitor="c", user="nobody")
    assert [item["item_id"] for item in found["items"]] == nearest[1:]
    assert found["unknown"] == ["nobody"]


@pytest.mark.parametrize(
    "options",
    [
        lambda _: {"placement": "home"},
        lambda _: {"placement": "home", "offset": 6, "context": [3], "explore": 0.2},
        lambda _: {"value": "stock", "k": 5},
        lambda _: {"diversity": 0.5},
        lambda user: {"exclude": [130 + user]},
        lambda user: {"candidates": list(range(user, 60)), "placement": "home"},
    ],
)
def test_lists_with_options_are_made_together_and_are_those_made_alone(
    shop, folder, open_server, options, monkeypatch
):
    shop.set_placement("home", HOME).save(folder)
    client = open_server(folder)
    bodies = [{"user": user} | options(user) for user in range(1, 9)]
    alone = [client.listed(**body) for body in bodies]
    sizes = []
    lists = Engine.lists
    monkeypatch.setattr(
        Engine, "lists", lambda *given: sizes.append(len(given[1])) or lists(*given)
    )

    async def at_once():
        answer = client.app.state.service.answer
        route = app.QUESTIONS["/recommend"]
        return await asyncio.gather(*(answer(route, schemas.RecommendRequest(**b)) for b in bodies))

    together = map(json.loads, client.portal.call(at_once))
    assert [[item["item_id"] for item in each["items"]] for each in together] == alone
    assert sizes == [8]


def test_a_preview_shows_a_draft_and_records_nothing(folder, open_server):
    client = open_server(folder, "--record-lists")
    before = client.get("/metrics").text.count("placement=")
    shown = client.ask("/preview", settings=HOME, request={"user": 1, "reasons": True})
    assert shown["items"][1]["reason"] == "pinned"
    assert "list_id" not in shown
    refused = client.post("/preview", json={"settings": {"k": 0}, "request": {"user": 1}})
    assert refused.json()["faults"][0]["field"] == "k"
    assert client.metric('mindrec_lists_total{arm="main"}') == before == 0
    service = client.app.state.service
    service._recorder.flush()
    assert client.portal.call(service.placements.outcomes) is None
    assert client.get("/placements").json()["placements"] == []


def test_a_placement_outlives_its_item_and_attribute_and_says_so(
    shop, grocer, folder, open_server, caplog
):
    shop.set_placement("home", HOME | {"attributes": ["title", "brand"]}).save(folder)
    client = open_server(folder)
    events = grocer.events.query("item_id != 51 and user_id <= 40")
    config = mindrec.Config(dim=4, epochs=1, window=4, encoder_layers=0)
    fresh = mindrec.Recommender(config, device="cpu")
    fresh.fit(events, item_features=grocer.items.query("item_id != 51"))
    fresh.save(folder, keep_facts=False)
    client.catch_up()

    listed = client.ask("/recommend", user=1, placement="home")
    broken = ["where.0", "max_per", "rules.0.pin", "attributes"]
    assert [each["field"] for each in listed["faults"]] == broken
    assert [bool(item["title"]) for item in listed["items"]] == [True] * 6
    assert client.get("/placements/home").json()["faults"] == listed["faults"]
    assert client.metric('mindrec_placement_faults{placement="home"}') == 4
    assert "'home' is applied without rules.0.pin" in caplog.text
    with pytest.warns(mindrec.MindrecWarning, match="is applied without"):
        assert len(load(folder).recommend([1], placement="home")) == 6


def test_outcomes_and_metrics_go_by_placement_and_judge_its_test(shop, folder, open_server):
    challenger = {"share": 0.5, "settings": {"rules": [{"pin": 51}], "k": 2}}
    shop.set_placement("home", {"k": 3, "challenger": challenger})
    shop.set_placement("cart", {"k": 1}).save(folder)
    client = open_server(folder, "--events", "--record-lists")
    users = list(range(1, 161))
    lists = client.ask("/recommend/batch", users=users, placement="home")["lists"]
    assert [each["user_id"] for each in lists] == users
    assert all(len(each["items"]) == 2 + (each["placement_arm"] == "main") for each in lists)
    again = client.ask("/recommend", user=7, placement="home")
    assert again["placement_arm"] == lists[6]["placement_arm"]
    client.ask("/recommend", user=1, placement="cart")
    client.ask("/recommend", user=1)
    clicks = [
        {"user": each["user_id"], "item": 51, "list_id": each["list_id"], "value": 2.0}
        for each in lists
        if each["placement_arm"] == "challenger"
    ]
    client.ask("/events", events=[*clicks, {"user": 1, "item": 1, "list_id": "made.up"}])
    client.app.state.service._recorder.flush()

    labels = '{arm="challenger",placement="home"}'
    assert 60 < client.metric(f"mindrec_placement_list_clicks_total{labels}") == len(clicks) < 100
    assert client.metric('mindrec_placement_lists_total{arm="main",placement="cart"}') == 1
    assert 'placement="up"' not in client.get("/metrics").text
    result = mindrec.outcomes(folder, by=["placement", "day"])
    totals = result.pivot_table("total", "placement", "metric")
    assert totals["click_rate"].to_dict() == {"(none)": 0, "cart": 0, "home": len(clicks)}
    assert totals["value"]["home"] == 2 * len(clicks)
    (test,) = result.attrs["tests"]
    assert test["test"].startswith("placement home")
    assert test["verdict"].startswith("The challenger is ahead")
    assert test["comparison"][0]["main"] == 0
