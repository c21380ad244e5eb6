"""Keeps the server's processes running: replaces any that dies or hangs, and stops them all.

On Linux they are forks, so they start at once and share the memory of the imported libraries. That
is safe only because the supervisor has no thread, no connection, no model and no CUDA context.
"""

import faulthandler
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from tqdm import tqdm

from mindrec.errors import ConfigError, MindrecError

log = logging.getLogger(__name__)

CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
LOOK_SECONDS = 0.1
START_SECONDS = 1800  # for loading a model, before the first beat
RESTART_SECONDS = 1.0  # the least time from one start of a process to the next
STOP_SECONDS = 21.0  # from SIGTERM to SIGKILL
MAX_FAULT_BYTES = 4000


class Pulse:
    """Memory through which a process tells its supervisor how it is.

    Attributes:
        timeout: The seconds without a beat after which the process is replaced.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._beats = CONTEXT.RawValue("Q")
        self._fault = CONTEXT.RawArray("c", MAX_FAULT_BYTES + 1)

    @property
    def beats(self) -> int:
        return self._beats.value

    @property
    def fault(self) -> str:
        """Why the process gave up, if it said so."""
        return self._fault.value.decode(errors="replace")

    def beat(self) -> None:
        """Shows that the process still works."""
        self._beats.value += 1
        # If this beat is the last, the log will show where each thread was stuck.
        faulthandler.dump_traceback_later(0.9 * self.timeout, file=2)

    def give_up(self, error: Exception) -> None:
        """Leaves a message for the supervisor."""
        self._fault.value = str(error).encode(errors="replace")[:MAX_FAULT_BYTES]


class Supervised:
    """A place for one process, which is filled again whenever that dies or its pulse stops.

    Args:
        name: What the log calls the process.
        run: Its work. It must let the pulse beat, and is pickled where processes are not forked.
        timeout: That of its pulse.
    """

    def __init__(self, name: str, run: Callable[[Pulse], None], timeout: float) -> None:
        self.name = name
        self.process: BaseProcess | None = None
        self.is_ready = False
        self.fault = ""
        self._run = run
        self._pulse = Pulse(timeout)
        self._started_at = -RESTART_SECONDS
        self._beats_seen = 0
        self._silent_looks = 0

    def look(self) -> str | None:
        """Starts or kills the process as needed. Returns "ready" or "lost" when it becomes so."""
        if self.process is None:
            if time.monotonic() - self._started_at >= RESTART_SECONDS:
                self._start()
            return None
        if self.process.exitcode is not None:
            self.fault = self._pulse.fault or f"the {self.name} {ending_of(self.process)}"
            self.process.close()
            self.process = None
            return "lost"
        if self._pulse.beats > self._beats_seen:
            self._beats_seen = self._pulse.beats
            self._silent_looks = 0
            was_ready, self.is_ready = self.is_ready, True
            return None if was_ready else "ready"
        # Looks are counted in place of time, which also passes while the whole machine is paused.
        self._silent_looks += 1
        limit = self._pulse.timeout if self.is_ready else START_SECONDS
        if self._silent_looks * LOOK_SECONDS > limit:
            log.warning("%s %d has hung for %g seconds", self.name, self.process.pid, limit)
            self._silent_looks = 0
            self.process.kill()
        return None

    def _start(self) -> None:
        self._pulse = Pulse(self._pulse.timeout)
        self._started_at = time.monotonic()
        self._beats_seen = 0
        self._silent_looks = 0
        self.is_ready = False
        try:
            self.process = start_process(self.name, _reporting_faults, self._run, self._pulse)
        except OSError as error:  # memory or processes have run out, perhaps only for now
            log.warning("can't start a %s: %s", self.name, error)


def supervise(
    children: Sequence[Supervised],
    on_ready: Callable[[], None],
    on_loss: Callable[[], None],
    on_stop: Callable[[], None],
) -> None:
    """Keeps processes running until SIGTERM or Ctrl-C, and then stops them.

    Args:
        children: The first runs alone until it is ready, so that a bad flag is reported once.
        on_ready: Called when the first is ready.
        on_loss: Called for each that was ready, and has died or hung.
        on_stop: Called before they are told to stop.

    Raises:
        ConfigError: If the first never became ready.
    """
    has_started = False
    last_fault = ""
    with stop_signals() as received:
        try:
            while not received:
                for child in children if has_started else children[:1]:
                    change = child.look()
                    if change == "ready":
                        if not has_started:
                            on_ready()
                        has_started = True
                        last_fault = ""
                        log.info("%s %s: ready", child.name, child.process and child.process.pid)
                    elif change == "lost" and not received:
                        if not has_started:
                            raise ConfigError(child.fault)
                        if child.is_ready:
                            on_loss()
                        if child.fault != last_fault:
                            log.warning("starting another %s: %s", child.name, child.fault)
                        last_fault = child.fault
                time.sleep(LOOK_SECONDS)
        finally:
            on_stop()
            _stop([child.process for child in children if child.process is not None])


def start_process(name: str, run: Callable[..., None], *arguments: Any) -> BaseProcess:
    """Calls a function in a new process, which logs under a name and ends with this one."""
    process = CONTEXT.Process(target=_as_child, args=(name, os.getpid(), run, *arguments))
    process.start()
    return process


def ending_of(process: BaseProcess) -> str:
    """Says in words how a process has ended."""
    status = process.exitcode or 0
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Gathers SIGTERM and Ctrl-C in a list, so that a loop can end at a moment that suits it."""
    received: list[int] = []
    handlers = {
        each: signal.signal(each, lambda number, _: received.append(number))
        for each in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield received
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)


def _stop(processes: list[BaseProcess]) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()


def _as_child(name: str, parent: int, run: Callable[..., None], *arguments: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and sends SIGTERM
    logging.basicConfig(format=f"{name} %(process)d: %(message)s", force=True)
    logging.getLogger("mindrec").setLevel(logging.INFO)
    # tqdm's own lock is shared between forks, so one that is killed could leave it locked for all.
    tqdm.set_lock(threading.RLock())
    threading.Thread(target=_stop_with, args=(parent,), daemon=True).start()
    run(*arguments)


def _reporting_faults(run: Callable[[Pulse], None], pulse: Pulse) -> None:
    try:
        run(pulse)
    except (MindrecError, OSError) as error:
        pulse.give_up(error)
        sys.exit(1)


def _stop_with(parent: int) -> None:
    """Keeps a process from holding on to the port, or training, after its parent was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_SECONDS)
    os._exit(1)
