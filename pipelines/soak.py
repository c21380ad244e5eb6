"""Two servers that update themselves, under traffic and changes, while things break at random.

    python pipelines/soak.py [--minutes 30] [--toy] [--sabotage]

They start from a catalogue, and share a model folder and a PostgreSQL database on a small disk in
memory. It needs Linux, `unshare` and PostgreSQL's programs, and breaks only what it has started.
The exit status is 1 if a check fails. With --sabotage, it plants a fault for each check, and the
status is 1 unless all of them fail.
"""

import argparse
import itertools
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import psutil
from common import hardware, print_table
from soak_rig import Postgres, Server, enter_own_namespace, filled, small_disk, wait_until
from soak_site import EXPECTED_STATUSES, GRACE_SECONDS, Record, Site

import mindrec
from mindrec.data.events import hash_ids
from mindrec.data.interactions import Interactions
from mindrec.storage import facts
from mindrec.storage.saving import forget_users

SHOPPERS = 3
PAGE_SECONDS = 0.6
CHANGE_SECONDS = 2.0
WORKER_TIMEOUT_SECONDS = 10
PATIENCE_SECONDS = 400  # for the start, and for the recovery at the end
MAX_GROWTH = 0.1  # of a process's memory, from the second quarter of the run to its last
# For --sabotage. It leaks memory, fails some lists, drops attributes, and loses or doubles events.
FAULTY_SERVER = """
import random
from mindrec.serving.service import Service
from mindrec.serving.intake import Intake
answer, store, leaked = Service.answer, Intake.store, []
async def answer_badly(*arguments):
    leaked.append(b"x" * 2**22)
    assert len(leaked) % 10
    return await answer(*arguments)
async def store_badly(*arguments):
    for _ in range(random.randrange(3)):
        await store(*arguments)
async def drop(*arguments):
    pass
Service.answer, Intake.store, Service.take_items = answer_badly, store_badly, drop
"""


class Finding(NamedTuple):
    """The result of a check."""

    check: str
    has_passed: bool
    figures: str


class Soak:
    """One run. The first worker of the first server is never harmed, so that any leak adds up."""

    def __init__(self, args: argparse.Namespace, scratch: Path, cleanup: ExitStack) -> None:
        self.args = args
        self.random = random.Random(args.seed)
        self.disk = cleanup.enter_context(small_disk(scratch / "disk"))
        self.model = self.disk / "model"
        self.site = Site(scratch, args.seed)
        self.database = Postgres(self.disk, args.logs / "postgres.log")
        flags = [
            *(f"--model={self.model}", f"--store={self.database.url}", "--device=cpu"),
            *(f"--items={self.site.catalogue}", f"--watch={self.site.inbox}"),
            *("--events", "--set-items", "--set-placements", "--record-lists"),
            f"--update-every={args.update_every}s",
            f"--worker-timeout={WORKER_TIMEOUT_SECONDS}s",
        ]
        # A server that is killed leaves its temporary files behind.
        setup = f"import tempfile; tempfile.tempdir = {str(scratch)!r}"
        if args.busy_machine:
            setup += "; import mindrec.serving.trainer; mindrec.serving.trainer.NICENESS = 0"
        faulty = setup + FAULTY_SERVER if args.sabotage else setup
        self.servers = [
            Server([*flags, "--workers=2"], args.logs / "first.log", faulty),
            Server(flags, args.logs / "second.log", setup),
        ]
        for program in (self.database, *self.servers):
            cleanup.callback(program.kill)
        self.site.urls = [server.url for server in self.servers]
        self.stop = Event()
        self.faults: Counter[str] = Counter()
        self.memory: dict[str, list[int]] = {"worker": [], "supervisor": []}
        self.versions: set[int] = set()

    def run(self) -> list[Finding]:
        self.database.start()
        self._require(self.database.is_up, "the database did not start")
        for server in self.servers:
            server.start()
        self._require(lambda: len(self.servers[0].named("worker")) == 2, "no server started")
        self._require(lambda: self._health().get("version", 0) > 1, "the first training failed")
        self._require(self.site.change_placement, "the placement could not be set")
        time.sleep(GRACE_SECONDS)  # until all workers know it
        self.survivor = self.servers[0].named("worker")[0]

        work = [self._change_things, self._watch, self._break_things]
        work += [partial(self.site.browse, self.stop, PAGE_SECONDS)] * SHOPPERS
        with ThreadPoolExecutor(len(work)) as pool:
            threads = [pool.submit(each) for each in work]
            try:
                wait_until(lambda: any(each.done() for each in threads), 60 * self.args.minutes)
            finally:
                self.stop.set()
        for thread in threads:
            thread.result()

        if self.args.sabotage:
            (self.site.inbox / "broken.csv.gz").write_bytes(b"\x1f\x8b")
        recovery = self._recover(60 if self.args.sabotage else PATIENCE_SECONDS)
        log = mindrec.Recommender.load(self.model, store=self.database.url).engine.interactions
        record = self.site.record
        return [
            *event_findings(record, log),
            withdrawal_finding(record),
            erasure_finding(record, log),
            memory_finding(self.memory),
            answer_finding(record),
            recovery,
        ]

    def _require(self, condition: Callable[[], object], otherwise: str) -> None:
        if not wait_until(condition, PATIENCE_SECONDS):
            sys.exit(f"{otherwise}: see {self.args.logs}")

    def _health(self, server: int = 0) -> dict[str, Any]:
        return self.site.call("GET", "/health", url=self.servers[server].url) or {}

    # What goes on during the run, each in a thread.

    def _change_things(self) -> None:
        site = self.site
        changes = [site.change_attributes, site.change_placement] * 3
        changes += [site.deliver_file, site.close_account]
        for change in itertools.cycle(changes):
            if self.stop.wait(CHANGE_SECONDS):
                return
            site.repeat_unanswered()
            site.erase_closed(self._erase)
            change()

    def _erase(self, users: list[int]) -> None:
        if not self.args.sabotage:
            forget_users(self.model, users, self.database.url)

    def _watch(self) -> None:
        processes = {"worker": self.survivor, "supervisor": self.servers[0].processes()[0]}
        while not self.stop.wait(1):
            self.site.record.store_seconds += self.database.is_up()
            self.versions.add(self._health().get("version", 0))
            for name, process in processes.items():
                used = process.memory_info()
                self.memory[name].append(used.rss - used.shared)  # without mapped files

    def _break_things(self) -> None:
        faults = [
            self._kill_a_worker,
            self._freeze_a_worker,
            self._kill_the_training,
            self._kill_the_trainers,
            self._kill_the_second_server,
            self._kill_the_database,
        ]
        halfway = time.monotonic() + 60 * self.args.minutes * self.random.uniform(0.3, 0.5)
        coming: list[Callable[[], None]] = []
        while not self.stop.wait(self.args.fault_every * self.random.uniform(0.5, 1.5)):
            if not coming:
                self._let_an_update_through()
                coming = self.random.sample(faults, len(faults))
            if self.stop.is_set():
                return
            is_time_to_fill = time.monotonic() > halfway and not self.faults["fill the disk"]
            fault = self._fill_the_disk if is_time_to_fill else coming.pop()
            name = fault.__name__.replace("_", " ").strip()
            print(time.strftime("%H:%M:%S"), name, file=sys.stderr, flush=True)
            self.faults[name] += 1
            with suppress(psutil.NoSuchProcess):
                fault()
            self._restart_what_is_down()

    def _let_an_update_through(self) -> None:
        """Waits for a new version, since the faults come too fast for an update to end."""
        serving = max(self.versions, default=0)
        while max(self.versions, default=0) <= serving and not self.stop.wait(1):
            self._restart_what_is_down()

    def _restart_what_is_down(self) -> None:
        """Does what a container engine would. The first server must last by itself."""
        for program in (self.database, self.servers[1]):
            program.start()

    def _other_workers(self) -> list[psutil.Process]:
        workers = [worker for server in self.servers for worker in server.named("worker")]
        others = [worker for worker in workers if worker != self.survivor]
        return self.random.sample(others, min(1, len(others)))

    def _tasks(self) -> list[psutil.Process]:
        return [task for server in self.servers for task in server.tasks()]

    def _wait_for_training(self, has_started: Callable[[], object]) -> None:
        """Waits until some moment within an update."""
        wait_until(lambda: has_started() or self.stop.is_set(), self.args.update_every)
        self.stop.wait(self.random.uniform(0, 6))

    def _kill_a_worker(self) -> None:
        for worker in self._other_workers():
            worker.kill()

    def _freeze_a_worker(self) -> None:
        for worker in self._other_workers():
            worker.suspend()

    def _kill_the_training(self) -> None:
        self._wait_for_training(self._tasks)
        for task in self._tasks():
            task.kill()

    def _kill_the_trainers(self) -> None:
        for server in self.servers:
            for trainer in server.named("trainer"):
                trainer.kill()

    def _kill_the_second_server(self) -> None:
        self._wait_for_training(self._tasks)
        self.servers[1].kill()

    def _kill_the_database(self) -> None:
        self.database.kill()
        self.stop.wait(self.random.uniform(1, 6))

    def _fill_the_disk(self) -> None:
        """Keeps it full until an update has had to face that."""
        until = time.monotonic() + self.args.update_every + 10
        with filled(self.disk) as top_up:
            while time.monotonic() < until and not self.stop.wait(0.5):
                top_up()
        self.stop.wait(1)  # a database that is shutting down can't be started yet

    # The end.

    def _recover(self, seconds: float) -> Finding:
        """Waits until the servers have healed by themselves, and have learned everything."""
        started = time.time()
        released = 0

        def has_healed() -> bool:
            nonlocal released
            self._restart_what_is_down()
            if not (self.site.repeat_unanswered() and self.site.erase_closed(self._erase)):
                return False
            reports = [self._health(server) for server in (0, 0, 0, 1)]
            if not all(reports) or not reports[0]["updates"]["last_update"]:
                return False
            if reports[0]["set_aside"]:
                released += facts.release_events(self.model, store=self.database.url)[0]
            return (
                reports[0]["updates"]["last_update"]["started"] > started
                and all(each["status"] == "ok" for each in reports)
                and len({(each["version"], each["details"]["events"]) for each in reports}) == 1
                and not reports[0]["details"]["unlearned_events"]
                and not any(server.tasks() for server in self.servers)
                and len(self.servers[0].named("worker")) == 2
            )

        has_passed = wait_until(has_healed, seconds) and len(self.versions - {0}) > 1
        figures = (
            f"{time.time() - started:.0f} s after the traffic ended; {len(self.versions - {0})} "
            f"versions served; {released} events that the check set aside were released"
        )
        return Finding("updated under traffic, and healed at the end", has_passed, figures)


def event_findings(record: Record, log: Interactions) -> list[Finding]:
    """Compares the model's events with those that were acknowledged, less erased users'."""
    histories = log.histories.folded()
    hashes = np.asarray(histories.id_hashes)
    held_ids = Counter(hashes.tolist())
    wanted = [name for name, user in record.ids.items() if user not in record.erased]
    copies = [held_ids[each] for each in hash_ids(wanted).tolist()]
    lost = copies.count(0)
    doubled = sum(count - 1 for count in copies if count > 1)

    users = log.users.ids_of(histories.rows()[hashes == 0]).tolist()
    items = log.items.ids_of(histories.items[hashes == 0]).tolist()
    held = Counter((int(user), int(item)) for user, item in zip(users, items, strict=True))
    sure = Counter({pair: n for pair, n in record.sure.items() if pair[0] not in record.erased})
    lost += (sure - held).total()
    doubled += (held - record.sure - record.unsure).total()
    total = len(wanted) + sure.total()
    return [
        Finding("no acknowledged event lost", not lost, f"{lost} of {total:,}"),
        Finding("no event counted twice", not doubled, f"{doubled} of {total:,}"),
    ]


def withdrawal_finding(record: Record) -> Finding:
    figures = f"{len(record.wrongly_listed)} in {record.lists_at_risk:,} lists"
    has_passed = record.lists_at_risk > 0 and not record.wrongly_listed
    return Finding("no withdrawn item listed", has_passed, figures)


def erasure_finding(record: Record, log: Interactions) -> Finding:
    held = int((log.users.codes(sorted(record.erased)) >= 0).sum())
    has_passed = bool(record.erased) and not held
    return Finding("no erased user held", has_passed, f"{held} of {len(record.erased)}")


def memory_finding(memory: dict[str, list[int]]) -> Finding:
    """Compares medians, since a worker holds two versions for a moment at each switch."""
    has_passed = True
    figures = []
    for name, samples in memory.items():
        quarter = len(samples) // 4
        early = statistics.median(samples[quarter : 2 * quarter]) / 2**20
        late = statistics.median(samples[-quarter:]) / 2**20
        has_passed &= late <= (1 + MAX_GROWTH) * early
        figures.append(f"{name} {early:.0f} to {late:.0f} MiB")
    return Finding("memory level", has_passed, ", ".join(figures))


def answer_finding(record: Record) -> Finding:
    """A request may fail for want of a worker or the store, and for no other reason."""
    unexpected = set(record.answers) - EXPECTED_STATUSES
    counts = (f"{status or 'none'}: {count:,}" for status, count in sorted(record.answers.items()))
    return Finding("no internal error", not unexpected, ", ".join(counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, help="of traffic (default: 30, or 1 with --toy)")
    add("--toy", action="store_true", help="a short run, with updates and faults closer together")
    add("--sabotage", action="store_true", help="plant faults, to show that each check can fail")
    add(
        "--busy-machine",
        action="store_true",
        help="train at normal priority, as other programs would leave the updates no time",
    )
    add("--seed", type=int, default=0)
    add("--logs", type=Path, default=Path("runs/soak"), help="for the programs' logs")
    args = parser.parse_args()
    args.minutes = args.minutes or (1 if args.toy else 30)
    args.update_every, args.fault_every = (10, 3) if args.toy else (30, 8)
    enter_own_namespace()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    args.logs = args.logs.resolve()
    args.logs.mkdir(parents=True, exist_ok=True)
    for old in args.logs.glob("*.log"):
        old.unlink()

    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mindrec-soak-")))
        scratch.chmod(0o755)  # for the database's user
        soak = Soak(args, scratch, cleanup)
        findings = soak.run()
    print(f"{args.minutes:g} minutes ({hardware()})")
    for counts in (soak.faults, soak.site.record.changes):
        print(", ".join(f"{name}: {count}" for name, count in counts.items()))
    print()
    print_table(
        [
            {"check": check, "result": "passed" if has_passed else "FAILED", "figures": figures}
            for check, has_passed, figures in findings
        ]
    )
    sys.exit(any(each.has_passed == args.sabotage for each in findings))


if __name__ == "__main__":
    main()
