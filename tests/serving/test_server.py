"""Against a real server process on loopback."""

import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("served"))
    return path


@pytest.fixture(scope="module")
def client(folder):
    command = [sys.executable, "-m", "mindrec", "serve", "--model", folder, "--port", "0"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"MINDREC_API_KEY": "sesame"}
    ) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
            with httpx.Client(base_url=url, headers={"X-API-Key": "sesame"}, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.kill()


def ids(response):
    assert response.status_code == 200, response.text
    return [item["item_id"] for item in response.json()["items"]]


def test_concurrent_requests_each_get_the_librarys_list(client, model):
    bodies = [{"user": user, "k": 3 + user % 2} for user in range(1, 40)] + [
        {"history": [item, 50]} for item in range(1, 30)
    ]
    bodies += [
        {"user": 1, "candidates": [60, 61, 62], "exclude": [61]},
        {"user": "2", "diversity": 1, "exclude_seen": False},
    ]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda body: ids(client.post("/recommend", json=body)), bodies))
    for body, answer in zip(bodies, answers, strict=True):
        users = [body.pop("user")] if "user" in body else None
        assert answer == model.recommend(users, **body)["item_id"].tolist()


def test_the_shapes_of_answers(client, model):
    stranger = client.post("/recommend", json={"history": ["nothing"], "k": 1}).json()
    assert list(stranger["items"][0]) == ["item_id", "score", "rank", "interest"]
    assert (stranger["items"][0]["interest"], stranger["unknown"]) == (None, ["nothing"])
    explained = client.post("/explain", json={"user": 1, "k": 2}).json()["items"]
    assert [click["item_id"] for item in explained for click in item["clicks"]] == model.explain([1], k=2)[
        "clicked_item_id"
    ].tolist()
    assert client.post("/explain", json={"user": "nobody"}).json()["items"][0]["clicks"] == []
    assert ids(client.post("/similar", json={"item": 1})) == model.similar_items([1])["item_id"].tolist()
    assert 'mindrec_requests_total{route="/similar",status="200"} 1' in client.get("/metrics").text
    assert "/recommend" in client.get("/openapi.json").json()["paths"]
    assert client.get("/docs").status_code == 200


@pytest.mark.parametrize("route", ["/recommend", "/explain"])
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{}", 422, "either user or history"),
        (b'{"user": 1, "k": 1001}', 422, "k:"),
        (b'{"user": true}', 422, "user"),
        (b'{"user": 1, "diversity": NaN}', 422, "diversity"),
        (b'{"user": "\\ud800"}', 422, "user"),
        (b'{"user": 1, "top": 5}', 422, "top"),
        (b'{"user": 1, "diversify_by": "colour"}', 422, "colour"),
        (b'{"user": 99999999999999999999999, "on_unknown": "raise"}', 422, "unknown users"),
        (b"{", 422, "JSON"),
        (b"\xff", 400, "parsing"),
        pytest.param(b'{"history": [%b1]}' % (b"1," * 10_000), 422, "10000", id="long"),
        pytest.param(b"[" * 100_000, 400, "parsing", id="deep"),
        pytest.param(b" " * (2**20 + 1), 413, "larger", id="large"),
    ],
)
def test_bad_requests_get_a_4xx_with_the_cause(client, route, body, status, cause):
    response = client.post(route, content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_the_api_key(client):
    def status(path, **headers):
        return httpx.get(client.base_url.join(path), headers=headers, trust_env=False).status_code

    assert [status("/metrics"), status("/metrics", Authorization="Bearer wrong"), status("/recommend")] == [401] * 3
    assert [status("/metrics", Authorization="Bearer sesame"), status("/health")] == [200] * 2


def test_a_new_model_is_picked_up_and_a_damaged_one_is_not(client, folder, model, fit_small):
    new, answers, done = fit_small(seed=5), [], threading.Event()
    old_list, new_list = (each.recommend([1])["item_id"].tolist() for each in (model, new))

    def ask():
        return ids(client.post("/recommend", json={"user": 1}))

    def keep_asking():
        while not done.wait(0.005):
            answers.append(ask())

    def eventually(condition):
        assert any(condition() or time.sleep(0.05) for _ in range(600))

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            new.save(folder)
            eventually(lambda: ask() == new_list)
            (folder / "model.json").write_text("{")
            eventually(lambda: client.get("/health").json()["reload_failed"])
            assert ask() == new_list
            model.save(folder)
            eventually(lambda: ask() == old_list)
        finally:
            done.set()
        asking.result()
    assert {tuple(answer) for answer in answers} == {tuple(old_list), tuple(new_list)}


def test_a_taken_port_and_an_empty_key_are_refused(client, folder, cli, monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    assert "can't listen" in cli("serve", "--model", folder, "--port", client.base_url.port)[2]
    monkeypatch.setenv("MINDREC_API_KEY", "")
    assert "is empty" in cli("serve", "--model", folder)[2]
