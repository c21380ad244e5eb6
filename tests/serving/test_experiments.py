"""Lists can be told apart, counted and recorded, and two models can share the users."""

import numpy as np
import pandas as pd
import pytest

from mindrec import ConfigError, MindrecWarning, Recommender, outcomes
from mindrec.serving import served
from mindrec.serving.arms import position_of
from mindrec.storage.database import StoreError
from mindrec.storage.facts import open_store
from mindrec.storage.store import Store

USERS = list(range(1, 31))


@pytest.fixture
def folder(shop, tmp_path):
    shop.save(tmp_path / "shop")
    return tmp_path / "shop"


@pytest.fixture
def two_arms(open_server, folder, saved):
    """Serves the shop, with a model of another folder for half of the users."""
    return open_server(folder, "--events", "--set-items", "--challenger", saved, "--share", 0.5)


def recorded(client, folder):
    client.app.state.service._recorder.flush()
    with open_store(folder) as store:
        return store.lists_and_events()


def a_user_of_each_arm(client):
    lists = client.ask("/recommend/batch", users=USERS, k=1)["lists"]
    by_arm = {each["arm"]: each["user_id"] for each in lists}
    return by_arm["main"], by_arm["challenger"]


def test_every_list_is_named_and_recorded_as_it_was_served(open_server, folder):
    client = open_server(folder, "--events", "--record-lists")
    lists = [client.ask(route, user="1") for route in ("/recommend", "/explain", "/shelves")]
    lists += client.ask("/recommend/batch", users=[2, 3], explore=0.2)["lists"]
    lists += [client.ask("/similar", item=1), client.ask("/recommend", history=[1])]
    lists[2]["items"] = [item for shelf in lists[2]["shelves"] for item in shelf["items"]]
    assert client.post("/recommend", json={"user": 0, "on_unknown": "raise"}).status_code == 422
    click = {"user": 1, "item": 7, "list_id": lists[0]["list_id"], "value": 9.5}
    client.ask("/events", events=[click])

    rows, events = recorded(client, folder)
    assert {(each["version"], each["arm"]) for each in lists} == {(1, "main")}
    assert rows["list_id"].tolist() == [each["list_id"] for each in lists]
    assert rows["user_id"].fillna("").tolist() == ["1", "1", "1", "2", "3", "", ""]
    assert rows["item_ids"].tolist() == [
        [str(item["item_id"]) for item in each["items"]] for each in lists
    ]
    explored = [item["rank"] - 1 for item in lists[3]["items"] if item["explored"]]
    assert len(explored) == 2
    assert rows["explored"].tolist()[2:4] == [[], explored]
    assert events[["list_id", "value"]].to_numpy().tolist() == [[click["list_id"], 9.5]]


def test_lists_wait_for_the_store_in_bounded_memory(open_server, folder, monkeypatch):
    def fail(*_):
        raise StoreError("away")

    client = open_server(folder, "--record-lists")
    monkeypatch.setattr(served, "MAX_WAITING_ITEMS", 30)
    with monkeypatch.context() as outage:
        outage.setattr(Store, "add_lists", fail)
        for user in (1, 2, 3):
            client.ask("/recommend", user=user)
        assert recorded(client, folder)[0].empty
    assert client.metric("mindrec_unrecorded_lists_total") == 1
    assert len(recorded(client, folder)[0]) == 2
    client.ask("/recommend", user=4)
    assert recorded(client, folder)[0]["user_id"].tolist() == ["1", "2", "4"]


def test_the_metrics_that_an_operator_alerts_on(open_server, folder, shop):
    client = open_server(folder, "--events")
    listed = client.listed(user=1) + client.listed(user="nobody")
    listed += client.listed(history=[1, 2, 9999], candidates=[3, 4])
    events = [{"user": 1, "item": 7, "list_id": "a"}, {"user": 1, "item": 9999}]
    client.ask("/events", events=events, impressions=[{"user": 1, "items": [7, 8, 9]}])
    expected = {
        'lists_total{arm="main"}': 3,
        'fallback_lists_total{arm="main"}': 1,
        'short_lists_total{arm="main"}': 1,
        'list_clicks_total{arm="main"}': 1,
        'item_ids_total{source="questions"}': 3,
        'unknown_item_ids_total{source="questions"}': 1,
        'item_ids_total{source="events"}': 2,
        'unknown_item_ids_total{source="events"}': 1,
        "impressions_total": 3,
        'catalogue_coverage{arm="main"}': len(set(listed)) / len(shop.item_vectors()),
    }
    assert {name: client.metric(f"mindrec_{name}") for name in expected} == pytest.approx(expected)


def test_the_hash_spreads_users_evenly_and_anew_for_each_seed():
    first, second = (
        np.array([position_of(str(user), seed) for user in range(20_000)]) < 0.1 for seed in (0, 1)
    )
    assert first.mean() == pytest.approx(0.1, abs=0.007)
    assert second[first].mean() == pytest.approx(0.1, abs=0.02)


def test_each_user_gets_their_arms_list_on_every_route(two_arms, shop, model):
    models = {"main": shop, "challenger": model}
    lists = two_arms.ask("/recommend/batch", users=[*USERS, "1", 999], when="now")
    assert [each["user_id"] for each in lists["lists"]] == [*USERS, 999]
    assert lists["unknown"] == [999]
    assert {each["arm"] for each in lists["lists"][:8]} == set(models)
    for each in lists["lists"][:8]:
        expected = models[each["arm"]].recommend([each["user_id"]], when="now")["item_id"].tolist()
        single = two_arms.ask("/recommend", user=str(each["user_id"]), when="now")
        assert single["arm"] == each["arm"]
        for listed in (each, single):
            assert [item["item_id"] for item in listed["items"]] == expected
    assert two_arms.ask("/recommend", history=[1])["arm"] == "main"


def test_both_arms_hear_all_events_and_obey_the_same_facts(two_arms, folder):
    users = a_user_of_each_arm(two_arms)
    for user in users:
        clicked, withdrawn = two_arms.listed(user=user, k=2)
        two_arms.ask("/events", events=[{"user": user, "item": clicked}])
        assert clicked not in two_arms.listed(user=user)
        two_arms.ask("/items", items=[{"item_id": withdrawn, "available": False}])
        two_arms.catch_up()
        assert not {clicked, withdrawn} & set(two_arms.listed(user=user))
        # Only the main folder was ever told the stock.
        assert all(item % 3 == 2 for item in two_arms.listed(user=user, where="stock=2"))

    Recommender.load(folder).forget(users).save(folder)
    two_arms.catch_up()
    assert [two_arms.ask("/recommend", user=user)["unknown"] for user in users] == [
        [user] for user in users
    ]


def test_each_servers_test_is_recorded_and_reported(open_server, folder, saved, cli, tmp_path):
    def serve(client):
        client.ask("/recommend/batch", users=USERS, k=1)
        recorded(client, folder)

    testing = (folder, "--record-lists", "--share", 0.5, "--challenger")
    first, second = open_server(*testing, 1), open_server(*testing, saved, "--arm-seed", 7)
    for client in (first, second, open_server(folder, "--record-lists"), second):
        serve(client)
    fits = [Recommender.load(each).engine.notes.fit_id[:8] for each in (saved, folder)]
    names = [
        f"folder ../{saved.name} (fit {fits[0]}), share 0.5, seed 7",
        f"version 1 (fit {fits[1]}), share 0.5, seed 0",
    ]
    with pytest.warns(MindrecWarning, match="seed 7, 33.3% of the period's lists came from"):
        rows = outcomes(folder, by="arm")
    assert [test["test"] for test in rows.attrs["tests"]] == names
    assert rows.groupby("test")["lists"].sum().to_dict() == {names[0]: 60, names[1]: 30, "none": 30}
    printed = cli("outcomes", "--model", folder, "--out", tmp_path / "page.html")[1]
    for name in names:
        assert f"the test of {name} ran" in printed
        assert f"The test of {name}" in (tmp_path / "page.html").read_text()


def test_a_new_fit_in_the_challengers_folder_is_another_test_and_an_update_is_not(
    open_server, folder, saved, fit_small
):
    client = open_server(folder, "--record-lists", "--share", 0.5, "--challenger", saved)
    click = pd.DataFrame({"user_id": [1], "item_id": 7, "timestamp": 1_700_000_000})
    updated = Recommender.load(saved).update(click, epochs=1, on_worse="ignore")
    tests = []
    for model in (None, updated, fit_small(epochs=1)):
        if model is not None:
            model.save(saved, on_worse="ignore")
        client.catch_up()
        client.ask("/recommend/batch", users=USERS, k=1)
        recorded(client, folder)
        tests.append(len(outcomes(folder).attrs["tests"]))
    assert tests == [1, 1, 2]


def test_an_earlier_version_can_be_the_challenger(open_server, folder):
    today = pd.DataFrame({"user_id": [1], "item_id": 7, "timestamp": pd.Timestamp("2024-02-01")})

    def nightly_update():
        updated = Recommender.load(folder).update(today, epochs=1, on_worse="ignore")
        updated.save(folder, keep_versions=2)

    nightly_update()
    client = open_server(folder, "--challenger", 1, "--share", 0.5)
    nightly_update()
    client.catch_up()
    versions = [
        client.ask("/recommend", user=user)["version"] for user in a_user_of_each_arm(client)
    ]
    assert versions == [3, 1]
    assert not client.get("/health").json()["reload_failed"]
    with pytest.raises(ConfigError, match="version"):
        open_server(folder, "--challenger", 99)
