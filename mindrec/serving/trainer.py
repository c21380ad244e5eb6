"""The server's trainer, which runs the updates on time, in turns with other servers' trainers.

A turn is a lease in the store. It is taken and renewed in short transactions, so it needs no
session of its own in the database. Another trainer takes over once it has seen no renewal for a
while, by its own clock, so the machines' clocks need not agree.

Each task runs in a process of its own. That gives its memory back, and can have a low priority
while the renewals have not.
"""

import logging
import os
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from mindrec.data.clock import DAY
from mindrec.errors import MindrecError
from mindrec.serving.supervisor import CONTEXT, Pulse, ending_of, start_process, stop_signals
from mindrec.storage.database import StoreError
from mindrec.storage.schedule import Run, Task, Turn, UpdateState
from mindrec.storage.store import Store
from mindrec.system import printable
from mindrec.updates.tasks import Done

log = logging.getLogger(__name__)

STEP_SECONDS = 0.5
RENEW_SECONDS = 3.0
LEASE_SECONDS = 20.0  # longer than a renewal may have to wait for the store
RETRY_SECONDS = 60.0  # after a failed update. It doubles with each further one
# A task has hung if it has used under a second of processor time in so many seconds.
STALL_SECONDS = 600.0
# At the lowest priority, a task that holds the store's lock would keep the workers waiting for it.
NICENESS = 10
MAX_MESSAGE_LENGTH = 1000


@dataclass(frozen=True)
class Timetable:
    """When updates and trainings from scratch are due, given the seconds between two updates."""

    interval: float

    def next_update(self, state: UpdateState) -> float:
        """Returns the Unix time of the next update. One that has failed is repeated sooner."""
        last = state.update
        if last is None:
            return 0.0
        on_time = last.started + self.interval
        if last.outcome != "failed":
            return on_time
        return min(on_time, last.finished + RETRY_SECONDS * 2 ** min(last.setbacks - 1, 30))

    def may_retrain(self, state: UpdateState, now: float) -> bool:
        """Says whether a training from scratch may start. After a setback, it waits."""
        last = state.retraining
        if last is None or not last.setbacks:
            return True
        return now >= last.finished + min(DAY, self.interval * 2 ** min(last.setbacks, 30))


@dataclass(frozen=True)
class ServerTrainer:
    """The settings of a server's trainer.

    Attributes:
        open_store: Opens the store that the servers share.
        tasks: The work of each task.
        name: Tells this server from others. It stays the same when the trainer is replaced.
    """

    timetable: Timetable
    open_store: Callable[[], Store]
    tasks: Mapping[Task, Callable[[], Done]]
    name: str = field(default_factory=lambda: secrets.token_hex(8))

    def run(self, pulse: Pulse) -> None:
        """Runs the tasks as they fall due, until SIGTERM."""
        with stop_signals() as received, self.open_store() as store:
            turns = Turns(self, store)
            try:
                while not received:
                    pulse.beat()
                    turns.step()
                    time.sleep(STEP_SECONDS)
            finally:
                turns.resign()


class Turns:
    """A trainer at work. Each call of `step` does what is due, without waiting for a task."""

    def __init__(self, trainer: ServerTrainer, store: Store) -> None:
        self._trainer = trainer
        self._store = store
        self._job: Job | None = None
        self._turn: Turn | None = None  # its own, as it last wrote it
        self._seen: tuple[Turn | None, float] = (None, 0.0)  # another's turn, and since when
        self._has_warned = False

    def step(self) -> None:
        """Starts a task that is due, or looks after the one that runs."""
        try:
            if self._job is None:
                self._start_if_due()
            elif (done := self._job.result()) is not None:
                self._finish(done)
            else:
                self._renew()
        except StoreError as error:
            if not self._has_warned:
                log.warning("waiting for the store: %s", error)
            self._has_warned = True
            self._seen = (None, 0.0)  # the other trainer can't renew its lease either
        else:
            self._has_warned = False

    def resign(self) -> None:
        """Ends any task, and gives up the turn, so that another trainer can start at once."""
        if self._job is not None:
            self._end_job()
            with suppress(StoreError):
                self._change_own(lambda state: replace(state, turn=None))

    def _start_if_due(self) -> None:
        state = self._store.update_state()
        now = time.time()
        taken = state
        if state.turn is None:
            if now < self._trainer.timetable.next_update(state):
                return
        elif self._is_abandoned(state.turn):
            taken = _after(state, Done("failed", "its trainer stopped before the end"), now)
        else:
            return
        taken = replace(taken, turn=Turn(self._trainer.name, "update", now, now))
        if self._store.change_update_state(lambda held: taken if held == state else held) == taken:
            if state.turn is not None:
                log.warning("taking over from a trainer that stopped")
            self._start(taken.turn)

    def _is_abandoned(self, turn: Turn) -> bool:
        if turn.trainer == self._trainer.name:  # this server's earlier trainer, which has died
            return True
        if turn != self._seen[0]:
            self._seen = (turn, time.monotonic())
        return time.monotonic() - self._seen[1] > LEASE_SECONDS

    def _start(self, turn: Turn | None) -> None:
        self._turn = turn
        if turn is not None:
            self._store.close()  # a fork must not inherit a connection
            self._job = Job(turn.task, self._trainer.tasks[turn.task])

    def _renew(self) -> None:
        assert self._turn is not None
        now = time.time()
        if abs(now - self._turn.renewed) < RENEW_SECONDS:
            return
        turn = replace(self._turn, renewed=now)
        if self._change_own(lambda state: replace(state, turn=turn)) is None:
            log.warning("another trainer has taken over")
            self._end_job()
        self._turn = turn

    def _finish(self, done: Done) -> None:
        """Records a task's result, and goes on to a training from scratch if that is due."""
        assert self._turn is not None
        task = self._turn.task
        now = time.time()

        def recorded(state: UpdateState) -> UpdateState:
            if state.turn is None or state.turn.task != task:  # an earlier try did get through
                return state
            state = _after(state, done, now)
            if done.is_retraining_due and self._trainer.timetable.may_retrain(state, now):
                return replace(state, turn=Turn(self._trainer.name, "retraining", now, now))
            is_settled = task == "update" and done.outcome != "failed"
            if is_settled and not done.is_retraining_due and _is_setback(state.retraining):
                return replace(state, retraining=None)  # someone has trained by hand
            return state

        state = self._change_own(recorded)
        level = logging.WARNING if done.outcome in ("refused", "failed") else logging.INFO
        log.log(level, "%s %s: %s", task, done.outcome, printable(done.message))
        self._end_job()
        self._start(state.turn if state else None)

    def _change_own(self, change: Callable[[UpdateState], UpdateState]) -> UpdateState | None:
        """Changes the state and returns it, or None if the turn is not this trainer's any more."""
        is_own = False

        def if_own(state: UpdateState) -> UpdateState:
            nonlocal is_own
            is_own = state.turn is not None and state.turn.trainer == self._trainer.name
            return change(state) if is_own else state

        state = self._store.change_update_state(if_own)
        return state if is_own else None

    def _end_job(self) -> None:
        assert self._job is not None
        self._job.kill()
        self._job = None


def _is_setback(run: Run | None) -> bool:
    return run is not None and run.setbacks > 0


def _after(state: UpdateState, done: Done, now: float) -> UpdateState:
    """Returns the state in which the current turn has ended with this result."""
    assert state.turn is not None
    last: Run | None = getattr(state, state.turn.task)
    setbacks = 0
    if done.outcome in ("refused", "failed"):
        setbacks = 1 + (last.setbacks if last else 0)
    run = Run(done.outcome, done.message, state.turn.started, now, setbacks)
    if state.turn.task == "update":
        return replace(state, turn=None, update=run)
    return replace(state, turn=None, retraining=run)


class Job:
    """A task in a process of its own."""

    def __init__(self, name: str, work: Callable[[], Done]) -> None:
        self._done: Done | None = None
        self._results, sender = CONTEXT.Pipe(duplex=False)
        with sender:
            self._process = start_process(name, _run_task, work, sender)
        self._progress = (0.0, time.monotonic())  # processor seconds, and when it had used them

    def result(self) -> Done | None:
        """Returns how the task has ended, or None while it runs."""
        if self._done is None:
            self._done = self._look()
        return self._done

    def kill(self) -> None:
        """Ends the process. A save is atomic, so there is nothing to wait for."""
        self._process.kill()
        self._process.join()
        self._process.close()
        self._results.close()

    def _look(self) -> Done | None:
        if self._results.poll():
            try:
                return self._results.recv()
            except EOFError:
                self._process.join()
                return Done("failed", f"its process {ending_of(self._process)}")
        used = sum(psutil.Process(self._process.pid).cpu_times()[:2])
        if used > self._progress[0] + 1:
            self._progress = (used, time.monotonic())
        if time.monotonic() - self._progress[1] > STALL_SECONDS:
            self._process.kill()
            return Done("failed", f"it hung for {STALL_SECONDS:g} seconds")
        return None


def _run_task(work: Callable[[], Done], results: Connection) -> None:
    os.nice(NICENESS)
    # If memory runs out, Linux then kills this process and not a worker.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        done = work()
    except (MindrecError, OSError) as error:
        done = Done("failed", str(error))
    except Exception as error:  # its message could quote an id
        log.exception("an unexpected error")
        done = Done("failed", f"{type(error).__name__}: the server's log has the details")
    results.send(done._replace(message=done.message[:MAX_MESSAGE_LENGTH]))
