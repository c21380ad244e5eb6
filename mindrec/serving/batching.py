"""Answering the requests that wait at the same moment in one pass through the network."""

import asyncio
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from mindrec.data.queries import Query
from mindrec.ranker import Options
from mindrec.recommender import Recommender
from mindrec.retrieval.index import Lists

MAX_BATCH = 64


class _Job(NamedTuple):
    model: Recommender
    query: Query
    options: Options
    answer: asyncio.Future[Lists]


class Batcher:
    """Nothing waits for a batch to fill: a batch is whatever arrived while the last one was computed."""

    def __init__(self) -> None:
        self._jobs: asyncio.Queue[_Job] = asyncio.Queue()

    async def lists(self, model: Recommender, query: Query, options: Options) -> Lists:
        """One user's list."""
        job = _Job(model, query, options, asyncio.get_running_loop().create_future())
        self._jobs.put_nowait(job)
        return await job.answer

    async def run(self) -> None:
        with ThreadPoolExecutor(1) as worker:
            while True:
                waiting = [await self._jobs.get()]
                waiting += [self._jobs.get_nowait() for _ in range(min(MAX_BATCH - 1, self._jobs.qsize()))]
                groups = defaultdict(list)
                for job in waiting:
                    own_items = job.options.candidates is not None or job.options.exclude is not None
                    groups[id(job) if own_items else (id(job.model), job.options)].append(job)
                for jobs in groups.values():
                    await self._answer(jobs, worker)

    @staticmethod
    async def _answer(jobs: list[_Job], worker: ThreadPoolExecutor) -> None:
        query = Query.stack([job.query for job in jobs])
        result = asyncio.wrap_future(worker.submit(jobs[0].model._lists, query, jobs[0].options))
        await asyncio.wait([result])
        for row, job in enumerate(jobs):
            if job.answer.cancelled():
                continue
            if error := result.exception():
                job.answer.set_exception(error)
            else:
                job.answer.set_result(Lists(*(part[row] for part in result.result())))
