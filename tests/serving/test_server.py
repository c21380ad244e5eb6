"""Against a real server process on loopback."""

import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

IMPATIENT = """
from mindrec.serving import connection, gate
gate.BODY_SECONDS = 1
connection.HEADER_SECONDS = 1
"""
JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;

class Ask {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        var request = HttpRequest.newBuilder(URI.create(arguments[0]))
            .headers("Content-Type", "application/json", "X-API-Key", "sesame")
            .POST(HttpRequest.BodyPublishers.ofString(arguments[1]))
            .build();
        for (int turn = 0; turn < 2; turn++) {
            var response = client.send(request, HttpResponse.BodyHandlers.ofString());
            System.out.println(response.statusCode());
        }
    }
}
"""
START = (
    b"POST /recommend HTTP/1.1\r\nHost: test\r\n"
    b"Content-Type: application/json\r\nContent-Length: 11\r\n"
)
KEY = b"X-API-Key: sesame\r\n"


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("served"))
    return path


@pytest.fixture(scope="module")
def client(server_process, folder):
    with server_process(folder, setup=IMPATIENT) as (client, _):
        yield client


def ids(response):
    assert response.status_code == 200, response.text
    return [item["item_id"] for item in response.json()["items"]]


def connect(client):
    return socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)


def eventually(condition):
    assert any(condition() or time.sleep(0.05) for _ in range(600))


def test_concurrent_requests_each_get_the_librarys_list(client, model):
    bodies = [{"user": user, "k": 3 + user % 2} for user in range(1, 40)]
    bodies += [{"user": user, "on_unknown": "ignore"} for user in (1, "1", 999, 1, 2)]
    bodies += [{"user": user, "explore": 0.3} for user in range(1, 9)]
    bodies += [{"history": [item], "explore": 0.3} for item in range(1, 9)]
    bodies += [{"history": [item, 50]} for item in range(1, 30)]
    bodies += [{"user": user, "context": [7], "where": "topic!=jazz"} for user in range(1, 10)]
    bodies += [
        {"user": 1, "candidates": [60, 61, 62], "exclude": [61]},
        {"user": "2", "diversity": 1, "exclude_seen": False},
    ]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda body: ids(client.post("/recommend", json=body)), bodies))
    for body, answer in zip(bodies, answers, strict=True):
        users = [body.pop("user")] if "user" in body else None
        assert answer == model.recommend(users, **body)["item_id"].tolist()


@pytest.mark.parametrize("route", ["/recommend", "/explain", "/shelves"])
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
        (b'{"user": 1, "where": "topik=jazz"}', 422, "did you mean 'topic'"),
        (b'{"user": 1, "boost": {"topic=jazz": 0}}', 422, "boost"),
        (b'{"user": 1, "user_features": {"shoe": 1}}', 422, "shoe"),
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

    assert [
        status("/metrics"),
        status("/metrics", Authorization="Bearer wrong"),
        status("/recommend"),
    ] == [401] * 3
    assert [status("/metrics", Authorization="Bearer sesame"), status("/health")] == [200] * 2


def test_a_client_that_stalls_is_cut_off(client):
    stalled = {
        START + KEY + b"\r\n{": b"HTTP/1.1 408",
        START + b"\r\n{": b"HTTP/1.1 401",
        START: b"",
    }
    connections = [connect(client) for _ in stalled]
    for connection, sent in zip(connections, stalled, strict=True):
        connection.sendall(sent)
    for connection, answer in zip(connections, stalled.values(), strict=True):
        with connection, connection.makefile("rb") as until_closed:
            assert until_closed.read()[:12] == answer


def test_an_idle_connection_outlasts_the_limit_on_headers(client):
    request = b"HEAD /health HTTP/1.1\r\nHost: test\r\n\r\n"
    with connect(client) as connection:
        for part in (request[:10], request[10:]):
            connection.sendall(part)
            time.sleep(0.05)
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
        time.sleep(2.2)
        connection.sendall(request)
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
        connection.sendall(request[:10])
        assert connection.recv(1000) == b""


@pytest.mark.parametrize("cut", [0, 30, -11, -5], ids=["whole", "in headers", "at body", "in body"])
def test_an_offer_to_upgrade_is_ignored(client, cut):
    offer = START + KEY + b"Upgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\nConnection: Upgrade"
    chunked = offer.replace(b"Content-Length: 11", b"Transfer-Encoding: chunked")
    requests = chunked + b'\r\n\r\nb\r\n{"user": 1}\r\n0\r\n\r\n'
    requests += offer + b', close\r\n\r\n{"user": 2}'
    with connect(client) as connection, connection.makefile("rb") as until_closed:
        connection.sendall(requests[:cut])
        time.sleep(0.02)
        connection.sendall(requests[cut:])
        assert re.findall(rb"HTTP/1.1 (\d+)", until_closed.read()) == [b"200", b"200"]


@pytest.mark.parametrize("start", [b"CONNECT test:80 HTTP/1.1", b"not HTTP"])
def test_what_is_no_plain_request_is_refused(client, start):
    with connect(client) as connection:
        connection.sendall(start + b"\r\nHost: test\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_javas_http_client(client, tmp_path):
    (tmp_path / "Ask.java").write_text(JAVA_CLIENT)
    url = str(client.base_url.join("/recommend"))
    command = ["java", "-XX:TieredStopAtLevel=1", tmp_path / "Ask.java", url, '{"user": 1}']
    assert subprocess.check_output(command, text=True, timeout=120).split() == ["200", "200"]


def test_a_trailing_slash_is_never_redirected(client):
    assert len(ids(client.post("/recommend/", json={"user": 1}))) == 10
    paths = ("/health/", "/docs/", "/docs/assets", "/docs/oauth2-redirect/", "/nowhere/")
    assert [client.get(path).status_code for path in paths] == [200, 200, 404, 404, 404]


def test_the_api_page_needs_no_key_and_no_other_host(client):
    with httpx.Client(base_url=client.base_url, trust_env=False) as keyless:
        page = keyless.get("/docs").text
        assets = re.findall(r'(?:src|href)="(.*?)"', page)
        assert "//" not in page
        assert [keyless.get(path).status_code for path in assets] == [200] * 3
        assert keyless.get("/metrics/").status_code == 401


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_closes_the_port_and_finishes_the_request_in_flight(
    server_process, folder, workers
):
    def is_closed():
        try:
            connect(client).close()
        except ConnectionError:
            return True

    server = server_process(folder, "--workers", workers)
    with server as (client, process), connect(client) as connection:
        connection.sendall(START + KEY + b"Expect: 100-continue\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 100")
        process.terminate()
        eventually(is_closed)
        connection.sendall(b'{"user": 1}')
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
        assert process.wait(60) in (0, -signal.SIGTERM)


def test_a_new_model_is_picked_up_and_a_damaged_one_is_not(client, folder, model, fit_small):
    new = fit_small(seed=5)
    answers = []
    done = threading.Event()
    old_list, new_list = (each.recommend([1])["item_id"].tolist() for each in (model, new))

    def ask():
        return ids(client.post("/recommend", json={"user": 1}))

    def keep_asking():
        while not done.wait(0.005):
            answers.append(ask())

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            new.save(folder, on_worse="ignore")
            eventually(lambda: ask() == new_list)
            (folder / "model.json").write_text("{")
            eventually(lambda: client.get("/health").json()["reload_failed"])
            assert ask() == new_list
            model.save(folder, overwrite=True)
            eventually(lambda: ask() == old_list)
        finally:
            done.set()
        asking.result()
    assert {tuple(answer) for answer in answers} == {tuple(old_list), tuple(new_list)}


def test_a_taken_port_and_an_empty_key_are_refused(client, folder, cli, monkeypatch):
    assert "can't listen" in cli("serve", "--model", folder, "--port", client.base_url.port)[2]
    monkeypatch.setenv("MINDREC_API_KEY", "")
    assert "is empty" in cli("serve", "--model", folder)[2]


@pytest.mark.parametrize(
    ("flags", "key", "outcome"),
    [
        (["--host", "0.0.0.0"], None, "set MINDREC_API_KEY, or pass --no-key"),
        (["--host", "0"], None, "set MINDREC_API_KEY, or pass --no-key"),
        (["--host", "::"], None, "set MINDREC_API_KEY, or pass --no-key"),
        (["--host", "0.0.0.0", "--no-key"], "sesame", "leave out --no-key"),
        (["--host", "0.0.0.0", "--no-key"], None, "would bind 0.0.0.0"),
        (["--host", "0.0.0.0"], "sesame", "would bind 0.0.0.0"),
        (["--host", "localhost"], None, "would bind"),
        ([], None, "would bind 127.0.0.1"),
    ],
)
def test_only_loopback_is_served_without_a_key(cli, monkeypatch, tmp_path, flags, key, outcome):
    def refuse(_, address):
        raise OSError(f"would bind {address[0]}")

    monkeypatch.setattr("mindrec.serving.process._bound", refuse)
    monkeypatch.delenv("MINDREC_API_KEY", raising=False)
    if key:
        monkeypatch.setenv("MINDREC_API_KEY", key)
    status, _, error = cli("serve", "--model", tmp_path, *flags)
    assert status == 2
    assert outcome in error
