"""Servers that share a store agree, outlast its outages, and lose nothing when they are killed."""

import itertools
import random
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pandas as pd
import psutil
import pytest

from mindrec import Recommender
from mindrec.serving import intake, live_model
from mindrec.storage import facts, store
from mindrec.storage.versions import rollback

CLICK = {"user": 900, "item": 7}


@pytest.fixture
def flags(store_url):
    return ["--events", "--set-items", *(["--store", store_url] if store_url else [])]


def is_known(client, user):
    return "unknown" not in client.post("/recommend", json={"user": user}).json()


def health(client, *names):
    content = client.get("/health").json()
    return [content[name] for name in names]


def test_each_fact_and_version_reaches_the_other_server(open_server, saved, flags, store_url):
    first, second = (open_server(saved, *flags) for _ in range(2))
    withdrawn = second.listed(user=1)[0]
    first.ask("/events", events=[CLICK])
    first.ask("/items", items=[{"item_id": withdrawn, "available": False}])
    second.catch_up()
    assert is_known(second, 900)
    assert withdrawn not in second.listed(user=1)

    model = Recommender.load(saved, store=store_url)
    model.update(epochs=1, on_worse="ignore").forget([2]).save(saved)
    second.catch_up()
    assert second.ask("/recommend", user=1)["version"] == 2

    rollback(saved)
    second.catch_up()
    assert second.ask("/recommend", user=1)["version"] == 1
    assert [is_known(second, user) for user in (900, 2)] == [True, False]
    assert withdrawn not in second.listed(user=1)


def test_an_erasure_reaches_a_server_of_another_copy_and_its_memory(
    open_server, saved, postgres_url, tmp_path
):
    facts.move_store(saved, postgres_url)
    copy = shutil.copytree(saved, tmp_path / "copy")
    client = open_server(copy, "--events", "--store", postgres_url)
    client.ask("/events", events=[CLICK])
    Recommender.load(saved, store=postgres_url).forget([1, 900]).save(saved)
    client.catch_up()
    assert [is_known(client, user) for user in (1, 900, 2)] == [False, False, True]
    assert client.app.state.service.intake._unmerged == {}


def test_the_events_of_a_refused_night_stop_counting(open_server, saved):
    client = open_server(saved, "--events")
    client.ask("/events", events=[CLICK])
    client.catch_up()
    facts.set_aside(saved)
    client.catch_up()
    assert not is_known(client, 900)
    assert health(client, "status", "set_aside") == ["degraded", 1]
    assert "mindrec_set_aside_events 1.0" in client.get("/metrics").text
    facts.release_events(saved)
    client.catch_up()
    assert health(client, "status", "set_aside") == ["ok", 0]
    assert is_known(client, 900)


def test_lists_go_on_while_the_database_is_away(open_server, saved, postgres, postgres_url):
    client = open_server(saved, "--events", "--set-items", "--store", postgres_url)
    client.ask("/events", events=[CLICK])
    before = client.listed(user=900, when="now")
    Recommender.load(saved, store=postgres_url).update(epochs=1, on_worse="ignore").save(saved)
    postgres.kill()
    try:
        client.catch_up()
        assert client.listed(user=900, when="now") == before
        assert health(client, "status", "store_failed") == ["degraded", True]
        refused = [
            client.post("/events", json={"events": [{"user": 901, "item": 7}]}),
            client.post("/items", json={"items": [{"item_id": 1, "stock": 0}]}),
        ]
        assert [response.status_code for response in refused] == [503, 503]
    finally:
        postgres.start()
    client.ask("/events", events=[{"user": 902, "item": 7}])
    client.catch_up()
    assert health(client, "status", "reload_failed", "version") == ["ok", False, 2]
    assert [is_known(client, user) for user in (900, 901, 902)] == [True, False, True]


def test_a_store_that_hangs_holds_up_no_list(open_server, saved, monkeypatch):
    client = open_server(saved, "--events")
    started = threading.Event()
    release = threading.Event()
    append = store.Store.append

    def hang(*arguments):
        started.set()
        release.wait(60)
        return append(*arguments)

    monkeypatch.setattr(store.Store, "append", hang)
    monkeypatch.setattr(intake, "MAX_WAITING_REQUESTS", 1)
    monkeypatch.setattr(live_model, "BEHIND_SECONDS", 0)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.ask, "/events", events=[CLICK])
        try:
            assert started.wait(60)
            assert client.post("/events", json={"events": [CLICK]}).status_code == 503
            assert len(client.listed(user=1)) == 10
            assert health(client, "status", "behind") == ["degraded", True]
        finally:
            release.set()
    assert waiting.result() == {"accepted": 1}


def test_a_copy_that_has_missed_pruned_events_says_so(
    open_server, saved, postgres_url, tmp_path, monkeypatch
):
    monkeypatch.setattr(store, "EVENT_DAYS", 0)
    writer = open_server(saved, "--events", "--store", postgres_url)
    sleeper = open_server(shutil.copytree(saved, tmp_path / "copy"), "--store", postgres_url)
    writer.ask("/events", events=[CLICK])
    for _ in range(2):
        model = Recommender.load(saved, store=postgres_url).update(epochs=1, on_worse="ignore")
        model.save(saved, keep_versions=1)
    sleeper.catch_up()
    assert health(sleeper, "status", "behind") == ["degraded", True]
    shutil.copytree(saved, tmp_path / "copy", dirs_exist_ok=True)
    sleeper.catch_up()
    assert health(sleeper, "status", "behind") == ["ok", False]


def test_killed_workers_lose_and_repeat_nothing_and_their_metrics_add_up(server_process, saved):
    numbers = itertools.count(1000)
    acknowledged = []

    def send_until_refused():
        # Each new connection may go to another worker.
        while True:
            user = next(numbers)
            events = [{"user": user, "item": 7}, {"user": user, "item": 8}]
            try:
                response = client.post("/events", json={"events": events}, headers=close)
            except httpx.ConnectError:
                return
            except httpx.TransportError:
                continue
            assert response.status_code == 200, response.text
            acknowledged.append(user)

    def has_a_new_worker():
        return set(parent.children()) - first_children

    close = {"Connection": "close"}
    with server_process(saved, "--workers", "2", "--events") as (client, process):
        ready = (re.fullmatch(r"worker (\d+): ready\n", line) for line in process.stderr)
        workers = [
            psutil.Process(int(match[1])) for match in itertools.islice(filter(None, ready), 2)
        ]
        parent = psutil.Process(process.pid)
        first_children = set(parent.children())

        # A stopped worker takes no connection, so each in turn must answer.
        for stopped in workers:
            stopped.suspend()
            assert client.post("/events", json={"events": [CLICK]}, headers=close).is_success
            metrics = client.get("/metrics", headers=close).text
            stopped.resume()
        assert "\nmindrec_events_total 2.0" in metrics

        with ThreadPoolExecutor(4) as pool:
            senders = [pool.submit(send_until_refused) for _ in range(4)]
            time.sleep(0.3 + random.random() / 2)
            workers[0].kill()
            try:
                assert any(has_a_new_worker() or time.sleep(0.05) for _ in range(600))
                time.sleep(random.random() / 4)
            finally:
                children = parent.children()
                for each in (parent, *children):
                    each.kill()
            for sender in senders:
                sender.result()

    interactions = Recommender.load(saved).engine.interactions
    lengths = pd.Series(interactions.histories.lengths, interactions.users.ids)
    assert len(acknowledged) > 0
    assert set(acknowledged) <= set(lengths.index)
    # A request that was cut off may have been stored, but only whole.
    assert set(lengths[lengths.index >= 1000]) == {2}
