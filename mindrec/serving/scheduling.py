"""Runs requests' work: in batches on the event loop, or in a thread with a bounded queue."""

import asyncio
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

MAX_BATCH = 64
# A request takes two turns of the event loop to get from its socket into a batch.
QUIET_TURNS = 2
T = TypeVar("T")
_Job = tuple[Any, asyncio.Future[Any]]  # an input, and the promise of its result


class Unavailable(Exception):
    """The request is valid, but can't be served right now. The client gets a 503."""


class WorkQueue:
    """A bounded queue of work for one thread.

    With a single thread to a queue, a long queue takes no more of the GIL than a short one, so
    heavy requests can't crowd out ordinary ones.
    """

    def __init__(self, name: str, capacity: int) -> None:
        self._name = name
        self._capacity = capacity
        self._length = 0
        self._thread = ThreadPoolExecutor(1, name)
        self._busy_since: float | None = None

    @property
    def busy_seconds(self) -> float:
        """How long its thread has been at the current piece of work, or 0."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def require_room(self) -> None:
        """Raises `Unavailable` if the queue is full."""
        if self._length >= self._capacity:
            raise Unavailable(
                f"the server has its limit of {self._capacity} {self._name} requests: "
                "try again shortly"
            )

    async def run(self, work: Callable[[], T]) -> T:
        """Calls `work` in the queue's thread when its turn comes, and returns its result."""
        self.require_room()
        self._length += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._do, work)
        finally:
            self._length -= 1

    def _do(self, work: Callable[[], T]) -> T:
        self._busy_since = time.monotonic()
        try:
            return work()
        finally:
            self._busy_since = None


class Batcher:
    """Gathers concurrent requests, so that one call can answer them all.

    A batch's fixed cost is that of about ten lists, so it stays open for as long as requests keep
    arriving. No timer is involved: on an idle server it closes within microseconds.

    Batches run on the event loop itself. In a thread, each of their many small tensor operations
    would have to win the GIL back from the loop, which costs more than the operation.

    Args:
        work: Takes a key and the inputs that came with it, and returns a result for each input.
    """

    def __init__(self, work: Callable[[Any, list[Any]], list[Any]]) -> None:
        self._work = work
        self._waiting: dict[Hashable, list[_Job]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, key: Hashable, value: Any) -> asyncio.Future[Any]:
        """Adds an input to the next batch of those with an equal key, and promises its result."""
        result = asyncio.get_running_loop().create_future()
        jobs = self._waiting.setdefault(key, [])
        jobs.append((value, result))
        if len(jobs) == 1:
            task = asyncio.create_task(self._run_when_quiet(key, jobs))
            # The event loop keeps only a weak reference to a task.
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        if len(jobs) >= MAX_BATCH:
            del self._waiting[key]
        return result

    async def _run_when_quiet(self, key: Hashable, jobs: list[_Job]) -> None:
        size = 0
        while size < len(jobs):
            size = len(jobs)
            for _ in range(QUIET_TURNS):
                await asyncio.sleep(0)
        if self._waiting.get(key) is jobs:
            del self._waiting[key]
        self._run(key, [(value, result) for value, result in jobs if not result.cancelled()])

    def _run(self, key: Hashable, jobs: list[_Job]) -> None:
        if not jobs:
            return
        try:
            results = self._work(key, [value for value, _ in jobs])
        except Exception as error:  # raised again in each request of the batch
            for _, future in jobs:
                future.set_exception(error)
            return
        for (_, future), result in zip(jobs, results, strict=True):
            future.set_result(result)
