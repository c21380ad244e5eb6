"""Visitors and logins over HTTP, and in the store."""

import shutil
import sqlite3
import time
from contextlib import closing

import pytest

import mindrec
from mindrec.data.ids import visitor_token
from mindrec.storage import saving
from mindrec.storage.facts import describe_store
from mindrec.storage.folder import FORMAT_VERSION, STORE
from tests.storage.helpers import FIXTURES, history, load, places_that_hold

TOKEN = visitor_token("c-1")


@pytest.fixture(scope="module")
def current(fit_small, small):
    """Its log ends now, so the server stamps live events with whole seconds."""
    shift = int(time.time()) - small.events["timestamp"].max()
    return fit_small(small.events.assign(timestamp=small.events["timestamp"] + shift), epochs=1)


@pytest.fixture(params=["shop", "current"])
def folder(request, tmp_path):
    request.getfixturevalue(request.param).save(tmp_path / "model")
    return tmp_path / "model"


def click(client, item, **who):
    return client.ask("/events", events=[who | {"item": item}])


def clicked(client, **who):
    """Returns the items that the server leaves out of someone's list as seen."""
    everything = set(client.listed(k=999, exclude_seen=False, **who))
    return everything - set(client.listed(k=999, **who))


@pytest.mark.parametrize("merges", [False, True])
def test_a_guest_from_the_first_page_to_the_logout(folder, open_server, merges):
    client = open_server(folder, "--events")
    step = client.catch_up if merges else lambda: None
    own = clicked(client, user=1)
    first, second, third, fourth = sorted(set(range(1, 99)) - own)[:4]
    assert "unknown" not in client.ask("/recommend", visitor="c-1")
    for item in (first, second):
        click(client, item, visitor="c-1")
        step()
    assert clicked(client, visitor="c-1") == {first, second}
    assert client.listed(visitor="c-1") == client.listed(visitor="c-1", when="now")
    assert client.listed(visitor="c-1") != client.listed(visitor="c-1", when="live")
    assert clicked(client, visitor="c-1", user=1) == own | {first, second}
    assert clicked(client, user=1) == own
    click(client, third, visitor="c-1", user=1)
    step()
    assert clicked(client, user=1) == own | {first, second, third}
    assert clicked(client, visitor="c-1") == set()
    click(client, fourth, visitor="c-1")
    step()
    assert clicked(client, visitor="c-1") == {fourth}
    for model in (load(folder), load(folder).update(epochs=1, on_worse="ignore")):
        model.save(folder, overwrite=True)
        assert history(load(folder), 1)[-3:] == [first, second, third]
        assert history(load(folder), TOKEN) == [fourth]


def test_forgetting_a_user_reaches_their_anonymous_rows_and_no_one_elses(folder, open_server):
    client = open_server(folder, "--events", "--record-lists")
    click(client, 7, visitor="c-1")
    load(folder).update(epochs=1, on_worse="ignore").save(folder)  # it holds that click
    click(client, 8, visitor="c-1")
    client.ask("/events", impressions=[{"visitor": "c-1", "items": [9]}])
    client.ask("/recommend", visitor="c-1")
    client.app.state.service._recorder.flush()
    click(client, 9, visitor="c-1", user="ann")
    click(client, 10, visitor="c-1")
    saving.forget_users(folder, ["ann"])
    counts = describe_store(folder)
    assert (counts["events"], counts["impressions"], counts["lists"]) == (1, 0, 0)
    client.catch_up()
    assert clicked(client, visitor="c-1") == {10}
    assert [history(load(folder, version=n), TOKEN) for n in (1, 2)] == [[10], [10]]


def test_forgetting_a_visitor_leaves_the_users_events(shop, tmp_path, store_url, open_server, cli):
    shop.save(tmp_path, store=store_url)
    store = ["--store", store_url] if store_url else []
    client = open_server(tmp_path, "--events", *store)
    for item, who in ((7, {}), (8, {"user": "ann"}), (9, {})):
        click(client, item, visitor="c-1", **who)
    assert cli("forget", "--model", tmp_path, "--visitor", "c-1", *store)[0] == 0
    assert history(load(tmp_path, store_url), "ann") == [7, 8]
    assert places_that_hold(TOKEN, tmp_path, store_url) == []


def test_the_arm_comes_from_the_visitor_so_a_login_does_not_change_it(shop, tmp_path, open_server):
    shop.save(tmp_path)
    flags = ("--events", "--record-lists", "--challenger", 1, "--share", 0.5)
    client = open_server(tmp_path, *flags)
    visitors = [f"c-{n}" for n in range(40)]
    arms = [client.ask("/recommend", visitor=each)["arm"] for each in visitors]
    assert set(arms) == {"main", "challenger"}
    lists = client.ask("/recommend/batch", visitors=visitors, users=[1] * 40)["lists"]
    assert [(each["visitor_id"], each["arm"]) for each in lists] == [
        *zip(visitors, arms, strict=True)
    ]
    client.app.state.service._recorder.flush()
    click(client, lists[0]["items"][0]["item_id"], visitor="c-0", user=1)
    rates = mindrec.outcomes(tmp_path, by="arm")
    assert (rates["users"].sum(), rates["total"].sum()) == (40, 1)


@pytest.mark.parametrize("route", ["/explain", "/shelves", "/score", "/vectors/user"])
def test_every_route_about_a_user_takes_a_visitor(shop, tmp_path, open_server, route):
    shop.save(tmp_path)
    client = open_server(tmp_path, "--events")
    click(client, 7, visitor="c-1")
    extra = {"items": [8]} if route == "/score" else {}
    answer = client.ask(route, visitor="c-1", on_unknown="raise", **extra)
    assert answer.get("items") or answer.get("shelves") or answer["interests"]
    assert "visitor_id" not in str(answer)


def test_any_id_and_any_kind_is_taken_and_a_new_kind_is_named(shop, tmp_path, open_server):
    shop.save(tmp_path)
    client = open_server(tmp_path, "--events")
    event = {"user": "ann", "item": "sku-1", "event": "Wishlist"}
    answer = client.ask("/events", events=[event, event | {"item": 7, "event": "view"}])
    assert (answer["unknown"], answer["new_kinds"]) == (["sku-1"], ["wishlist"])
    assert client.metric("mindrec_new_kind_events_total") == 1
    client.catch_up()
    assert set(client.listed(user=2, candidates=["sku-1", 7], exclude_seen=False)) == {"sku-1", 7}
    load(tmp_path).update(epochs=1, on_worse="ignore").save(tmp_path)
    client.catch_up()
    assert "new_kinds" not in client.ask("/events", events=[event])


@pytest.mark.parametrize("name", ["shop", "current"])  # the second's log has no kinds
def test_a_new_kind_counts_as_a_plain_click_until_it_is_learned(
    request, name, tmp_path, open_server
):
    request.getfixturevalue(name).save(tmp_path)
    client = open_server(tmp_path, "--events")
    click(client, 7, visitor="a", event="wishlist")
    click(client, 7, visitor="b")
    for _ in range(2):
        first, second = (client.ask("/vectors/user", visitor=each) for each in "ab")
        assert first == second
        client.catch_up()


def test_a_store_of_format_3_takes_visitors_with_its_first_write(tmp_path, open_server):
    folder = shutil.copytree(FIXTURES / "format-3-shop" / "model", tmp_path / "model")
    before = describe_store(folder)
    client = open_server(folder, "--events")
    click(client, 7, visitor="c-1")
    click(client, 8, visitor="c-1", user=77)
    assert history(load(folder), 77) == [17, 9001, 7, 8]
    assert describe_store(folder) == before | {
        name: before[name] + 2 for name in ("events", "waiting")
    }
    with closing(sqlite3.connect(folder / STORE)) as database:
        assert database.execute("SELECT format FROM mindrec_state").fetchall() == [
            (FORMAT_VERSION,)
        ]


def test_a_persons_data_is_given_out_only_for_the_key(open_server, saved):
    client = open_server(saved, "--events", api_key="sesame")
    assert client.post("/export-user", json={"user": 1}).status_code == 401
    assert open_server(saved).post("/export-user", json={"user": 1}).status_code == 403
    client.headers["X-API-Key"] = "sesame"
    client.ask("/events", events=[{"visitor": "c-1", "item": 7}])
    assert client.ask("/export-user", user=1) == mindrec.Recommender.load(saved).export_user(1)
    assert client.ask("/export-user", visitor="c-1")["stored_events"][0]["item_id"] == "7"
    assert client.post("/export-user", json={}).status_code == 422
