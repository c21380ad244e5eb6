"""A worker that dies or hangs is replaced, and /ready says whether one can answer."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil

from mindrec.serving import answering, service
from tests.forked import Forked

# /similar is scored in a thread, and a stored user's list on the event loop.
HANGING = """
import time
from mindrec.serving import answering, service, supervisor
from mindrec.models import answers
service.STUCK_ORDINARY_SECONDS = 0.1
supervisor.RESTART_SECONDS = 0
answers.similar_items = answering.recommend_people = lambda *_: time.sleep(600)
"""


def next_worker(process):
    """Reads the log until a worker is ready, and returns that and the lines before."""
    lines = []
    for line in process.stderr:
        if match := re.fullmatch(r"worker (\d+): ready\n", line):
            return psutil.Process(int(match[1])), "".join(lines)
        lines.append(line)
    raise AssertionError(lines)


def test_the_only_worker_is_replaced_however_it_hangs(server_process, saved):
    def send(route, **body):
        with suppress(httpx.TransportError):
            client.post(route, json=body, timeout=0.2)

    with server_process(saved, "--worker-timeout", "1s", setup=HANGING) as (client, process):
        worker, _ = next_worker(process)
        causes = [
            (lambda: send("/similar", item=1), "in similar"),
            (lambda: send("/recommend", user=1), "in _answer_people"),
            (lambda: worker.suspend(), "has hung for 1 seconds"),
            (lambda: worker.kill(), "was killed by SIGKILL"),
        ]
        for hang, in_the_log in causes:
            hang()
            replacement, log = next_worker(process)
            assert in_the_log in log
            assert not worker.is_running()
            worker = replacement
        assert client.get("/ready").json() == {"ready": True}
        assert "\nmindrec_replaced_total 4.0" in client.get("/metrics").text

        psutil.Process(process.pid).kill()
        assert any(not is_alive(worker) or time.sleep(0.05) for _ in range(600))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_a_server_that_cannot_start_says_why_once(tmp_path):
    with Forked("mindrec", "serve", "--model", tmp_path, "--port", 0, "--workers", 3) as process:
        assert process.wait() == 2
        (line,) = process.stderr
    assert line.startswith("error: no model at")


def test_ready_fails_while_no_list_can_be_made_and_health_does_not(open_server, saved, monkeypatch):
    def statuses():
        return [client.get(path).status_code for path in ("/ready", "/health")]

    client = open_server(saved, api_key="sesame")
    monkeypatch.setattr(service, "READY_AGAIN_SECONDS", 0)
    assert statuses() == [200, 200]

    release = threading.Event()
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(service, "READY_SECONDS", 0.05)
        worker = client.app.state.service
        pool.submit(client.portal.call, worker._ordinary.run, release.wait)
        try:
            assert any(worker._ordinary.busy_seconds or time.sleep(0.01) for _ in range(3000))
            assert statuses() == [503, 200]
        finally:
            release.set()
    assert statuses() == [200, 200]

    with monkeypatch.context() as patch:
        patch.setattr(answering, "recommend", lambda *_: 1 / 0)
        assert statuses() == [503, 200]
    with monkeypatch.context() as patch:
        patch.setattr("mindrec.serving.gate.MAX_IN_FLIGHT", 0)
        assert statuses() == [503, 200]
    assert statuses() == [200, 200]


def test_the_details_of_health_need_the_key(open_server, saved, small):
    client = open_server(saved, api_key="sesame")
    assert "details" not in client.get("/health").json()
    details = client.get("/health", headers={"X-API-Key": "sesame"}).json()["details"]
    assert (details["events"], details["unlearned_events"]) == (len(small.events), 0)
