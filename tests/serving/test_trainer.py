"""One of the servers of a store trains, another takes over, and all report how it went."""

import re
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from mindrec.serving import trainer, update_status
from mindrec.serving.trainer import LEASE_SECONDS, ServerTrainer, Timetable, Turns
from mindrec.storage.database import Address
from mindrec.storage.store import Store
from mindrec.updates.tasks import Done

HOUR = 3600
QUICK = """
import pytest
from mindrec.serving import service, trainer
from mindrec.updates import retraining
from tests.release.pages import shorten_training
shorten_training(pytest.MonkeyPatch())
retraining.MIN_FIRST_TARGETS = 100
trainer.STEP_SECONDS = service.UPDATE_STATUS_SECONDS = service.FOLLOW_SECONDS = 0.05
"""


class World:
    """Stands in for the clocks and the tasks' processes."""

    def __init__(self, monkeypatch):
        self.now = time.time()
        self.jobs = []
        clock = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now)
        monkeypatch.setattr(trainer, "time", clock)
        monkeypatch.setattr(update_status, "time", clock)
        monkeypatch.setattr(trainer, "Job", self._job)

    def _job(self, task, server):
        job = SimpleNamespace(task=task, server=server, done=None, result=lambda: job.done)
        job.kill = lambda: self.jobs.remove(job)
        self.jobs.append(job)
        return job

    def turns(self, name, place):
        tasks = {"update": name, "retraining": name}
        return Turns(ServerTrainer(Timetable(HOUR), None, tasks, name), Store(place))

    def run(self, seconds, *turns):
        """Lets time pass, steps each trainer, and returns who is then at work on what."""
        self.now += seconds
        for each in turns:
            each.step()
        return [(job.server, job.task) for job in self.jobs]


@pytest.fixture
def world(monkeypatch):
    return World(monkeypatch)


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def place(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path
    url = request.getfixturevalue("postgres_url")
    return Address(request.getfixturevalue("pooled")(url) if request.param == "pgbouncer" else url)


def test_one_trains_and_another_takes_over_only_if_it_stops(world, place):
    a, b = (world.turns(name, place) for name in "ab")
    assert world.run(0, a, b) == [("a", "update")]
    for _ in range(3):
        assert world.run(LEASE_SECONDS, a, b) == [("a", "update")]
    world.jobs[0].done = Done("learned")
    assert world.run(1, a, b) == []
    assert world.run(HOUR - 100, b, a) == []
    assert world.run(100, b, a) == [("b", "update")]

    # While b is frozen, its lease runs out. It ends its task as soon as it wakes.
    assert world.run(LEASE_SECONDS + 1, a) == [("b", "update"), ("a", "update")]
    assert Store(place).update_state().update.outcome == "failed"
    assert world.run(0, b) == [("a", "update")]

    a.resign()
    assert world.run(trainer.RETRY_SECONDS, b) == [("b", "update")]
    world.jobs.clear()
    assert world.run(0, world.turns("b", place)) == [("b", "update")]  # its replacement


def test_an_outage_of_the_database_costs_no_turn_and_no_result(world, postgres, postgres_url):
    a, b = (world.turns(name, Address(postgres_url)) for name in "ab")
    world.run(0, a, b)
    postgres.stop()
    try:
        world.jobs[0].done = Done("learned")
        assert world.run(10 * LEASE_SECONDS, a, b) == [("a", "update")]
    finally:
        postgres.start()
    assert world.run(1, b, a) == []
    assert Store(Address(postgres_url)).update_state().update.outcome == "learned"


def test_setbacks_show_in_health_and_are_tried_again(world, open_server, saved):
    def report():
        client.app.state.service.updates.follow()
        health = client.get("/health").json()
        assert health["update_failed"] == (health["status"] == "degraded")
        raised = re.findall(r"^mindrec_update_(\w+.*) 1.0$", client.get("/metrics").text, re.M)
        return health["status"], [name for name in raised if not name.startswith("seconds")]

    def finish(*done):
        world.jobs[0].done = Done(*done)
        return world.run(0, turns)

    client = open_server(saved, "--update-every", "1h")
    turns = world.turns("a", saved)
    world.run(0, turns)
    finish("failed", "the disk is full")
    assert report() == ("degraded", ['failed{task="update"}'])
    assert client.get("/health").json()["details"]["updates"]["last_update"] == "the disk is full"
    assert world.run(trainer.RETRY_SECONDS, turns) == [("a", "update")]

    assert finish("learned", "", True) == [("a", "retraining")]
    finish("refused")
    assert report() == ("degraded", ['refused{task="retraining"}'])
    world.run(HOUR, turns)
    assert finish("learned", "", True) == []  # updates go on while the retraining waits
    assert report()[0] == "degraded"
    world.run(HOUR, turns)
    assert finish("learned", "", True) == [("a", "retraining")]
    finish("learned")
    assert report() == ("ok", [])

    world.run(HOUR + update_status.OVERDUE_SECONDS + 1)
    assert report() == ("degraded", ["overdue"])


def test_one_command_takes_a_shop_from_its_catalogue_to_a_trained_model(
    server_process, small, tmp_path
):
    def wait_for(condition):
        for _ in range(1200):
            if condition(health := client.get("/health").json()):
                return health
            time.sleep(0.05)
        pytest.fail(str(health))

    def kill_the_retraining(health):
        """Returns whether that is done. Only tasks run at a low priority."""
        if health["updates"]["running"] == "retraining":
            with suppress(psutil.NoSuchProcess):
                for each in server.children(recursive=True):
                    if each.nice() > server.nice():
                        each.kill()
        return health["update_failed"]

    (tmp_path / "inbox").mkdir()
    small.items.to_csv(tmp_path / "items.csv", index=False)
    events = small.events[:800]
    flags = ["--items", tmp_path / "items.csv", "--watch", tmp_path / "inbox", "--events"]
    start = server_process(tmp_path / "shop", *flags, "--update-every", "1s", setup=QUICK)
    with start as (client, process):
        server = psutil.Process(process.pid)
        assert client.post("/recommend", json={"visitor": "a"}).json()["version"] == 1
        events.to_csv(tmp_path / "inbox/first.csv", index=False)
        health = wait_for(kill_the_retraining)
        assert health["version"] == 1
        assert "SIGKILL" in health["details"]["updates"]["last_retraining"]

        client.post("/events", json={"events": [{"user": 1, "item": 5}]})
        health = wait_for(
            lambda health: health["status"] == "ok" and not health["details"]["unlearned_events"]
        )
        assert health["version"] > 1
        assert health["details"]["events"] == 801
        process.terminate()
        assert process.wait() == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--update-every soon", "a duration"),
        ("--update-every 0s", "at least 1s"),
        ("--watch .", "need --update-every"),
        ("--update-every 1h --watch nowhere", "needs a folder"),
        ("--update-every 1h --watch .", "own files would be watched"),
    ],
)
def test_bad_flags_are_refused(cli, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    status, _, error = cli("serve", "--model", "shop", "--port", 0, *flags.split())
    assert (status, cause in error) == (2, True)
