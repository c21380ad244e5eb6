"""What the server has acknowledged counts at once, reaches the model once, and can be forgotten."""

import sqlite3
import time
from contextlib import closing

import pandas as pd
import pytest

from mindrec import Recommender
from mindrec.data.batch import Events
from mindrec.serving import intake
from mindrec.storage import database
from mindrec.storage.facts import describe_store
from mindrec.storage.folder import STORE

CLICKS = [{"user": 900, "item": 7}, {"user": 900, "item": 8}, {"user": 900, "item": 7}]


@pytest.fixture(scope="module")
def untimed(fit_small, small):
    """Its users' ids are text."""
    events = small.events.drop(columns="timestamp").astype({"user_id": str})
    return fit_small(events, options={"user_features": None})


@pytest.fixture
def served(request, open_server, tmp_path):
    """(folder, client) for the model that the test names, or else the shop's."""
    folder = tmp_path / "served"
    request.getfixturevalue(getattr(request, "param", "shop")).save(folder)
    return folder, open_server(folder, "--events")


def send(client, events):
    return client.ask("/events", events=events)


def history(model, user):
    """Returns a user's items in a model, or in the model of a folder."""
    if not isinstance(model, Recommender):
        model = Recommender.load(model, device="cpu")
    interactions = model.engine.interactions
    codes = interactions.histories.take(interactions.users.codes([user])).items
    return interactions.items.ids[codes].tolist()


def scores(client, **body):
    items = client.ask("/recommend", **body, when="vectors", on_unknown="raise")["items"]
    return pytest.approx({item["item_id"]: item["score"] for item in items}, abs=1e-4)


def waiting(folder):
    return describe_store(folder)["waiting"]


@pytest.mark.parametrize("served", ["shop", "untimed"], indirect=True)
def test_events_count_in_the_next_request_and_once_after_a_merge_or_a_reload(served):
    folder, client = served
    send(client, CLICKS)
    expected = scores(client, history=[7, 8, 7, 50]).expected
    assert scores(client, user=900, context=[50]) == expected
    client.catch_up()
    assert client.metric("mindrec_unlearned_events") == 3
    assert scores(client, user=900, context=[50]) == expected
    Recommender.load(folder).note(seconds=1.0).save(folder)
    client.catch_up()
    assert client.metric('mindrec_reloads_total{result="loaded"}') == 1
    assert scores(client, user=900, context=[50]) == expected


def test_a_late_event_takes_its_place_and_kind_at_once(served, shop):
    folder, client = served
    late = pd.DataFrame(
        {
            "user_id": [1],
            "item_id": 200,
            "timestamp": pd.Timestamp("2024-02-01"),
            "event": "purchase",
        }
    )
    expected = Recommender.load(folder).remember(late).recommend([1], when="vectors")
    send(
        client,
        [{"user": "1", "item": 200, "timestamp": "2024-02-01T01:00:00+01:00", "event": "Purchase"}],
    )
    assert scores(client, user=1) == dict(zip(expected["item_id"], expected["score"], strict=True))
    assert Recommender.load(folder).engine.interactions.merge(Events.of_frame(late)).new == 0


def test_a_repeated_request_with_times_adds_nothing_and_two_purchases_stay_two(served):
    folder, client = served
    for _ in range(2):
        send(client, [{"user": 900, "item": 7, "timestamp": "2024-03-01"}] * 2)
    assert history(folder, 900) == [7, 7]


@pytest.mark.parametrize("served", ["shop", "untimed"], indirect=True)
def test_a_retry_with_an_id_counts_once_and_so_does_the_files_copy(served, shop, cli, tmp_path):
    folder, client = served
    named = [CLICKS[0] | {"event_id": 1}, CLICKS[2] | {"event_id": "2"}]
    send(client, [*named, CLICKS[1], named[0]])
    send(client, named)
    assert scores(client, user=900) == scores(client, history=[7, 7, 8]).expected
    assert waiting(folder) == 3

    night = pd.DataFrame({"user": 900, "item": [7, 7, 8, 8], "EventID": [1, 2, 3, 4]})
    if Recommender.load(folder).engine.interactions.has_times:
        end = pd.Timestamp(shop.engine.interactions.newest)
        night["timestamp"] = pd.date_range(end, periods=4, freq="1h")
    night.to_csv(tmp_path / "night.csv", index=False)
    update = ("update", "--model", folder, "--data", tmp_path / "night.csv", "--epochs", 1)
    assert "1 new events, and 3 that the model already held" in cli(*update)[1]
    assert "nothing to learn" in cli(*update)[1]
    assert history(folder, 900) == [7, 7, 8, 8]


def test_retried_impressions_with_an_id_count_once(served):
    folder, client = served
    for event_id in ("a", "a", "b"):
        client.ask("/events", impressions=[{"user": 1, "items": [7, 8], "event_id": event_id}])
    assert describe_store(folder)["impressions"] == 2


def test_merged_events_leave_the_servers_own_memory_even_if_nobody_asks(served, monkeypatch):
    _, client = served
    monkeypatch.setattr(intake, "MAX_UNMERGED_EVENTS", 3)
    send(client, CLICKS)
    assert client.post("/events", json={"events": CLICKS}).status_code == 503
    client.catch_up()
    assert client.app.state.service.intake._unmerged == {}
    send(client, CLICKS)


def test_lists_are_live_by_default_where_events_arrive(served, open_server, shop):
    folder, client = served
    scores = {
        when: shop.recommend([1], when=when)["score"].tolist() for when in ("live", "later", "now")
    }
    assert scores["live"] != pytest.approx(scores["later"], abs=1e-3)

    def answered(server, route="/recommend", **body):
        listed = [item["score"] for item in server.ask(route, user=1, **body)["items"]]
        return [when for when in scores if listed == pytest.approx(scores[when], abs=1e-3)]

    assert answered(client) == answered(client, "/explain") == ["live"]
    assert answered(client, when="later") == answered(open_server(folder)) == ["later"]
    assert answered(client, context=[]) == ["now"]


def test_a_new_item_can_be_listed_with_no_update(open_server, saved):
    client = open_server(saved, "--events", "--set-items")
    client.ask("/items", items=[{"item_id": 7001, "title": "Jazz 99", "topic": "jazz"}])
    assert send(client, [{"user": 2, "item": 7002}])["unknown"] == [7002]
    client.catch_up()
    assert "unknown" not in send(client, [{"user": 3, "item": 7002}])

    new = {"candidates": [7001, 7002]}
    listed = client.ask("/recommend", user=1, attributes=["title"], **new)["items"]
    assert {item["item_id"]: item["title"] for item in listed} == {7001: "Jazz 99", 7002: None}
    assert client.listed(user=2, **new) == [7001]
    assert client.listed(user=3, **new) == [7001]  # whose click is not merged yet
    assert client.ask("/score", user=1, items=[7002])["items"][0]["score"] is not None
    assert len(client.ask("/audience", item=7001, k=3)["users"]) == 3
    assert len(client.ask("/similar", item=7001)["items"]) == 10
    assert client.listed(user=1, when="later", **new) == []


def test_only_reported_impressions_count_as_seen(open_server, saved):
    client = open_server(saved, "--events", "--record-lists")
    first, second = (client.ask("/recommend", user=1, k=2, max_shown=2) for _ in range(2))
    passed, other = (item["item_id"] for item in first["items"])
    client.app.state.service._recorder.flush()
    client.catch_up()
    assert client.listed(user=1, k=2, max_shown=1) == [passed, other]

    shown = [{"user": 1, "items": [passed], "list_id": each["list_id"]} for each in (first, second)]
    assert client.ask("/events", impressions=shown) == {"accepted": 0, "impressions": 2}
    client.catch_up()
    both = {"user": 1, "candidates": [passed, other]}
    assert client.listed(**both, max_shown=2) == [other]
    assert len(client.listed(**both, max_shown=3)) == 2


def test_a_dislike_keeps_its_item_out_of_the_next_request(fit_small, small, open_server, tmp_path):
    kinds = ["dislike" if row % 20 == 0 else "view" for row in range(len(small.events))]
    options = {"negative_events": "dislike"}
    fit_small(small.events.assign(event=kinds), epochs=1, options=options).save(tmp_path)
    client = open_server(tmp_path, "--events")
    disliked = client.listed(user=1, exclude_seen=False)[0]
    send(client, [{"user": 1, "item": disliked, "event": "dislike"}])
    assert disliked not in client.listed(user=1, exclude_seen=False)
    client.catch_up()
    assert disliked not in client.listed(user=1, exclude_seen=False)


@pytest.mark.parametrize("served", ["shop", "untimed"], indirect=True)
def test_an_update_learns_them_once(served, cli):
    folder, client = served
    assert send(client, [*CLICKS, {"user": 900, "item": 7777}]) == {
        "accepted": 4,
        "unknown": [7777],
    }
    assert "4 live" in cli("update", "--model", folder, "--epochs", 1)[1]
    assert "nothing to learn" in cli("update", "--model", folder)[1]
    assert history(folder, 900) == [7, 8, 7, 7777]
    assert waiting(folder) == 0


@pytest.mark.parametrize("served", ["untimed"], indirect=True)
def test_forgetting_beside_a_server_leaves_no_trace(served, cli):
    folder, client = served
    user = "o'brien; --"
    send(client, [{"user": user if row % 2 else f"other {row}", "item": 7} for row in range(1000)])
    assert cli("forget", "--model", folder, "--user", user)[0] == 0
    client.catch_up()
    assert [path.name for path in folder.iterdir() if b"brien" in path.read_bytes()] == []
    assert client.ask("/recommend", user=user)["unknown"] == [user]
    send(client, [{"user": user, "item": 8}])
    assert history(folder, user) == [8]


@pytest.mark.parametrize(
    "as_time", [lambda now: pd.Timestamp(now, unit="s"), lambda now: now * 1000], ids=["date", "ms"]
)
def test_a_current_model_gets_the_wall_clock_in_its_own_unit(
    fit_small, small, open_server, tmp_path, as_time
):
    def as_attribute(second):
        moment = as_time(second)
        return moment.isoformat() if isinstance(moment, pd.Timestamp) else moment

    start = int(time.time())
    seconds = small.events["timestamp"] - small.events["timestamp"].max() + start - 86_400
    fit_small(small.events.assign(timestamp=seconds.map(as_time)), epochs=1).save(tmp_path)
    client = open_server(tmp_path, "--events", "--set-items")
    published = {1: start - 3600, 2: start - 80_000}
    items = [
        {"item_id": item, "published": as_attribute(second)} for item, second in published.items()
    ]
    client.ask("/items", items=items)
    # By the model's own clock, which is a day behind, both would be new.
    assert client.listed(history=[], where="published>now-2h") == [1]
    send(client, CLICKS)
    interactions = Recommender.load(tmp_path).engine.interactions
    low, high = interactions.clock.read(
        pd.DataFrame({"timestamp": [as_time(start), as_time(int(time.time()) + 1)]})
    )
    assert low <= interactions.newest <= high


def test_an_old_models_clock_does_not_jump_to_today(served, shop):
    folder, client = served
    send(client, CLICKS)
    assert Recommender.load(folder).engine.interactions.newest == shop.engine.interactions.newest


@pytest.mark.parametrize(
    ("served", "fault", "cause"),
    [
        ("shop", {"item": ""}, "item id can't be empty"),
        ("shop", {"user": None}, "pass user, visitor or both"),
        ("shop", {"timestamp": 1_700_000_000}, "times are dates"),
        ("shop", {"timestamp": "1/2/2024"}, "ISO 8601"),
        ("shop", {"timestamp": "2199-01-01"}, "future"),
        ("model", {"timestamp": 1_700_000_000_000}, "future"),
        ("untimed", {"timestamp": 5}, "no times"),
        ("untimed", {"user": ""}, "empty"),
    ],
    indirect=["served"],
)
def test_one_faulty_event_refuses_the_request(served, fault, cause):
    folder, client = served
    response = client.post("/events", json={"events": [CLICKS[0], CLICKS[1] | fault]})
    assert response.status_code == 422
    assert cause in response.json()["detail"]
    assert waiting(folder) == 0


@pytest.mark.parametrize(
    ("served", "cause"),
    [("shop", "impressions.0: the item id"), ("untimed", "log has times")],
    indirect=["served"],
)
def test_one_faulty_impression_refuses_the_events_beside_it(served, cause):
    folder, client = served
    body = {"events": CLICKS, "impressions": [{"user": 1, "items": [7, ""]}]}
    response = client.post("/events", json=body)
    assert response.status_code == 422
    assert cause in response.json()["detail"]
    assert waiting(folder) == 0


def test_events_that_cannot_be_stored_are_not_acknowledged(open_server, saved, monkeypatch):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0)
    client = open_server(saved, "--events")
    with closing(sqlite3.connect(saved / STORE)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert client.post("/events", json={"events": CLICKS}).status_code == 503
    assert client.ask("/recommend", user=900)["unknown"] == [900]


def test_a_damaged_store_is_reported(open_server, saved):
    client = open_server(saved)
    (saved / STORE).write_text("not a database" * 100)
    client.catch_up()
    assert client.get("/health").json()["reload_failed"]
    assert len(client.listed(user=1)) == 10


def test_times_kinds_and_guests_are_read_as_in_the_log(shop, open_server, tmp_path):
    shop.save(tmp_path)
    reading = {"day_first": True, "zones": {"IST": "+05:30"}, "placeholders": {"0": True}}
    Recommender.load(tmp_path).note(reading=reading).save(tmp_path)
    events = [
        {"item": 7, "timestamp": "02/01/2024 18:00 GMT+8"},
        {"item": 8, "timestamp": "Tue Jan 02 2024 04:00:00 GMT-0700 (MST)"},
        {"item": 9, "timestamp": "2024-01-02 14:30 IST"},
        {"item": 10, "event": "view_item_list"},
        {"item": 11, "event": "remove_from_cart"},
    ]
    client = open_server(tmp_path, "--events")
    send(client, [event | {"user": 900} for event in events])
    guest = {"user": 0, "item": 7}
    assert "all guests" in client.post("/events", json={"events": [guest]}).json()["detail"]
    send(client, [guest | {"visitor": "c-1"}])
    model = Recommender.load(tmp_path)
    assert history(model, 900) == [9, 7, 8]
    assert 0 not in model.engine.interactions.users.ids
    assert model.engine.interactions.impressions.event_count == 1
    assert model.recommend([900], candidates=[11]).empty
