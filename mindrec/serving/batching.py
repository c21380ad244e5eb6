"""Answering the requests that wait at the same moment in one pass through the network."""

import asyncio
from typing import NamedTuple

from mindrec.data.queries import Query
from mindrec.models.recommender import Recommender
from mindrec.ranker import Options
from mindrec.retrieval.index import Lists

MAX_BATCH = 64


class _Job(NamedTuple):
    query: Query
    answer: asyncio.Future[Lists]


class Batcher:
    """Nothing waits for a batch to fill: a batch is whatever arrived while the last one was computed.

    Batches run on the event loop itself. In a thread, each of their many small tensor operations would have to
    win the interpreter lock back from the loop, which costs more than they do.
    """

    def __init__(self) -> None:
        self._waiting: dict[tuple[Recommender, Options], list[_Job]] = {}

    async def lists(self, model: Recommender, query: Query, options: Options) -> Lists:
        """One user's list."""
        if options.candidates is not None or options.exclude is not None or options.diversity:
            # These share no batch, and may be slow enough to hold the others up.
            return _row(await asyncio.to_thread(model._lists, query, options), 0)
        loop, key = asyncio.get_running_loop(), (model, options)
        job, jobs = _Job(query, loop.create_future()), self._waiting.setdefault(key, [])
        jobs.append(job)
        if len(jobs) == 1:
            loop.call_later(0, self._answer, key)
        elif len(jobs) == MAX_BATCH:
            self._answer(key)
        return await job.answer

    def _answer(self, key: tuple[Recommender, Options]) -> None:
        model, options = key
        if jobs := [job for job in self._waiting.pop(key, []) if not job.answer.cancelled()]:
            try:
                lists = model._lists(Query.stack([job.query for job in jobs]), options)
            except Exception as error:  # raised again in each request that waits for it
                for job in jobs:
                    job.answer.set_exception(error)
            else:
                for row, job in enumerate(jobs):
                    job.answer.set_result(_row(lists, row))


def _row(lists: Lists, row: int) -> Lists:
    return Lists(*(part[row] for part in lists))
