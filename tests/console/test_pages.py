"""The overview, the trying page and the outcomes, and the routes behind them."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import mindrec
from mindrec.cli import deploy
from mindrec.console import demo
from mindrec.serving import operations, placements
from mindrec.storage import facts
from mindrec.storage.database import StoreError
from mindrec.storage.folder import changing
from mindrec.storage.store import Store
from mindrec.updates.untrained import start_folder
from tests.console.conftest import ODD_ID, ODD_TITLE, Page, set_aside

EVERY_PAGE = ["", "/try", "/placements", "/new-placement", "/outcomes"]


def text_of(client, path="", status=200, **query):
    return Page(client.get(f"/console{path}", params=query), status).text


def test_the_overview_follows_events_and_failures(console, monkeypatch):
    assert "No event has arrived yet" in text_of(console)
    console.ask("/events", events=[{"user": 1, "item": 2}, {"user": 1, "item": 3}])
    text = text_of(console)
    assert "All is well" in text
    assert "24 hours 2 " in text

    def fail(*_, **__):
        raise StoreError("the database is away")

    monkeypatch.setattr(Store, "_reading", fail)
    text = text_of(console)
    assert "The store can't be read" in text
    assert "Version 1 serving" in text
    assert "The list for a new guest" in text_of(console, "/try")
    assert "database is away" in text_of(console, "/outcomes", 503)


def test_set_aside_events_are_released_or_dropped_as_they_were_seen(console, folder, console_shop):
    set_aside(folder, console_shop, "<crawler>", "real")
    assert "6 events looked suspicious" in text_of(console)
    assert console.get("/set-aside").json()["users"][0] == {"user_id": "<crawler>", "events": 3}
    stale = Page(console.post("/console", data={"do": "drop", "events": 3}), 409)
    assert "6 events are set aside by now" in stale.text
    assert console.post("/set-aside/drop", json={"events": 3}).status_code == 409
    choice = {"do": "release", "events": 6, "without_user": "<crawler>"}
    assert "Released 3 events, and deleted 3" in Page(console.post("/console", data=choice)).text
    assert "User real has 3 events" in text_of(console, "/try", who="real")

    set_aside(folder, console_shop, "another")
    assert mindrec.drop_events(folder) == 3
    with pytest.raises(mindrec.DataError, match="must be a list"):
        mindrec.release_events(folder, without_users="real")


def test_a_rollback_waits_for_no_update_and_is_not_done_twice(console, folder, monkeypatch):
    mindrec.Recommender.load(folder).learn_held_out().save(folder)
    monkeypatch.setattr(operations, "LOCK_SECONDS", 0.01)
    choice = {"do": "roll back", "to": 1, "based_on": 2}
    with changing(folder), ThreadPoolExecutor(1) as other:
        refused = other.submit(console.post, "/console", data=choice).result()
    assert "An update is under way" in Page(refused, 409).text
    assert console.ask("/rollback", based_on=2)["version"] == 1
    assert console.ask("/recommend", user=1)["version"] == 1
    assert "Version 1 serves by now" in Page(console.post("/console", data=choice), 409).text
    assert [each["serving"] for each in console.get("/versions").json()["versions"]] == [
        False,
        True,
    ]


def test_trying_shows_what_the_api_gives_and_records_nothing(console, folder, open_server):
    console.put("/placements/home", json={"settings": {"k": 5, "where": "stock>0"}})
    asked = {"user": 7, "context": [30], "placement": "home"}
    api = open_server(folder, "--events")
    items = api.ask("/explain", **asked, reasons=True, attributes=["title", "price"])["items"]
    text = text_of(console, "/try", who=7, click=30, placement="home", why=10)
    prices = ["" if each["price"] is None else f" {each['price']:.2f}" for each in items]
    shown = [
        f"{each['title']} #{each['rank']}{price} {each['reason']}".strip()
        for each, price in zip(items, prices, strict=True)
    ]
    assert [each for each in shown if each not in text] == []
    assert "It fails the condition stock>0: its stock is 0." in text
    assert "Shelves" in text
    assert "Similar to Dairy no. 30" in text
    assert console.ask("/why-not", **asked, items=[10])["items"][0]["setting"] == "where.0"
    found = console.ask("/find-items", text="61 fish", attributes=["stock"], string_ids=True)
    assert found["items"] == [{"item_id": "61", "title": "Fish no. 61", "stock": 1}]
    for path in [*EVERY_PAGE, "/placements/home"]:
        text_of(console, path)

    console.app.state.service._recorder.flush()
    counts = facts.describe_store(folder)
    assert (counts["lists"], counts["events"], counts["impressions"]) == (0, 0, 0)
    assert console.metric('mindrec_lists_total{arm="main"}') == 0
    metrics = console.get("/metrics").text
    assert "mindrec_placement_lists_total{" not in metrics
    assert console.metric('mindrec_item_ids_total{source="questions"}') == 0


def test_odd_input_gets_a_page_that_says_what_is_wrong(console):
    console.ask("/events", events=[{"visitor": "c-1", "item": 2}])
    console.catch_up()
    assert "The list for visitor c-1" in text_of(console, "/try", who="c-1")
    assert "No user or visitor has the id “<b>”" in text_of(console, "/try", 422, who="<b>")
    assert "Unknown placement" in text_of(console, "/try", 422, placement="gone")
    assert "Unknown placement" in text_of(console, "/placements/gone", 404)
    assert "no such page" in text_of(console, "/other", 404)
    assert "gone unknown" in text_of(console, "/try", click="gone")
    assert "None has all of these words" in text_of(console, "/try", **{"click.text": "\0%"})
    assert "1000" in text_of(console, "/try", 422, click="x" * 1001)
    page = Page(console.get("/console/try", params={"click": ODD_ID, "why": ODD_ID}))
    assert ODD_TITLE in page.text
    assert [each["src"] for tag, each in page.tags if tag in ("script", "img")] == [
        "/console/static/console.js",
        "/console/static/icon.svg",
    ]


def test_a_shop_without_a_trained_model_has_every_page(grocer, tmp_path, open_server):
    start_folder(tmp_path / "new", grocer.items[["item_id", "aisle"]])
    client = open_server(tmp_path / "new", "--console", "--update-every", "1h")
    overview, trying, listed, form, outcomes = (text_of(client, path) for path in EVERY_PAGE)
    assert "no trained model yet" in overview
    assert "takes no live events" in overview
    assert "The next one is due" in overview
    assert "no titles and no pictures" in trying
    assert "No placements yet" in listed
    assert "Without a placement" in form
    assert "--record-lists" in outcomes
    assert "Similar to 14" in text_of(client, "/try", click=14, why=3)
    assert client.ask("/find-items", text="14")["items"][0]["item_id"] == 14


def test_the_demo_has_something_on_each_page(tmp_path, open_server, monkeypatch):
    demo.build(tmp_path / "demo", users=40)
    client = open_server(tmp_path / "demo", "--console", "--events")
    overview = text_of(client)
    assert "Roll back to version 1" in overview
    assert demo.CRAWLER in overview
    assert "At most 4 with the same topic" in text_of(client, "/placements")
    text = text_of(client, "/outcomes", since="35d")
    with pytest.warns(mindrec.MindrecWarning, match="set aside"):
        expected = mindrec.outcomes(tmp_path / "demo", by="placement")
    assert expected.attrs["verdict"] in text
    for row in expected.query("metric == 'click_rate'").itertuples():
        assert f"{row.placement} {row.lists:,} {row.users:,} {row.mean:.2%}" in text
    monkeypatch.setattr(placements, "MAX_OUTCOME_LISTS", 50)
    assert len(client.portal.call(client.app.state.service.placements.outcomes).lists) == 50


def test_the_demo_leaves_a_real_shops_store_and_keys_alone(cli, monkeypatch):
    variables = {"MINDREC_STORE", "MINDREC_API_KEY", "MINDREC_ADMIN_KEY"}
    for name in variables:
        monkeypatch.setenv(name, "of a real shop")
    served = []
    monkeypatch.setattr(demo, "build", os.mkdir)
    monkeypatch.setattr(deploy, "run_serve", lambda args, _: served.append((args, set(os.environ))))
    assert cli("demo", "--no-browser")[0] == 0
    ((args, environment),) = served
    assert not variables & environment
    assert (args.console, args.host, args.notice) == (True, "127.0.0.1", demo.NOTICE)
    assert not args.model.exists()
