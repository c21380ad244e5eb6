"""Measures one worker's lists for people who click on each list before they ask for the next.

`rate` counts lists under full load, in turns with the source of another commit if `--against`
names one. `latency` then offers half of that load, at random moments. It needs an idle machine.
"""

import argparse
import asyncio
import json
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import hardware, load, print_table
from serving_speed import Server, copy_of, exchange, message, serving

import mindrec

PARTS = ("rate", "latency")
CONNECTIONS = 64
LISTS_PER_VISIT = 10
TURN_SECONDS = 2.0
MERGE_SECONDS = 0.7  # within which a server has merged a turn's last events

People = Iterator[dict[str, Any]]


class Visitor:
    """One connection, on which one person after another makes a visit."""

    def __init__(self, people: People, streams: tuple[Any, asyncio.StreamWriter]) -> None:
        self.people = people
        self.streams = streams
        self.lists = random.randrange(LISTS_PER_VISIT)
        self.person = next(people)

    async def ask_and_click(self) -> float:
        """Asks for a list, and reports a click on it. Returns when the list had arrived."""
        self.lists += 1
        if self.lists % LISTS_PER_VISIT == 0:
            self.person = next(self.people)
        listed = await self._post("/recommend", self.person)
        arrived = time.perf_counter()
        click = {"item": random.choice(listed["items"])["item_id"]}
        await self._post("/events", {"events": [self.person | click]})
        return arrived

    async def _post(self, route: str, body: dict[str, Any]) -> Any:
        is_ok, content = await exchange(*self.streams, message(route, body))
        if not is_ok:
            raise RuntimeError(f"{route} failed: {content.decode()}")
        return json.loads(content)


async def connect(server: Server, people: People) -> list[Visitor]:
    return [
        Visitor(people, await asyncio.open_connection("127.0.0.1", server.port))
        for _ in range(CONNECTIONS)
    ]


async def full_load(server: Server, people: People, seconds: float) -> dict[str, float]:
    """Has every connection ask again as soon as its click is stored."""
    visitors = await connect(server, people)
    cpu_before = server.cpu_seconds()
    started = time.perf_counter()

    async def keep_asking(visitor: Visitor) -> int:
        lists = 0
        while time.perf_counter() < started + seconds:
            await visitor.ask_and_click()
            lists += 1
        visitor.streams[1].close()
        return lists

    lists = sum(await asyncio.gather(*map(keep_asking, visitors)))
    rate = lists / (time.perf_counter() - started)
    await asyncio.sleep(MERGE_SECONDS)
    return {"lists/s": rate, "CPU ms a list": 1000 * (server.cpu_seconds() - cpu_before) / lists}


async def offered_load(server: Server, people: People, rate: float, seconds: float) -> list[float]:
    """Returns the milliseconds from when each list was due, whether or not others were answered."""
    # The person who clicked last asks first, so the click is seldom merged yet.
    idle: asyncio.LifoQueue[Visitor] = asyncio.LifoQueue()
    visitors = await connect(server, people)
    for visitor in visitors:
        idle.put_nowait(visitor)

    async def ask(due: float) -> float:
        visitor = await idle.get()
        arrived = await visitor.ask_and_click()
        idle.put_nowait(visitor)
        return 1000 * (arrived - due)

    tasks = []
    due = time.perf_counter()
    for _ in range(round(rate * seconds)):
        due += random.expovariate(rate)
        await asyncio.sleep(due - time.perf_counter())
        tasks.append(asyncio.create_task(ask(due)))
    latencies = await asyncio.gather(*tasks)
    for visitor in visitors:
        visitor.streams[1].close()
    return latencies


def kinds_of_people(users: list[Any]) -> dict[str, Callable[[], People]]:
    """Returns, for each kind of people, what gives the same endless series of them every time."""

    def stored() -> People:
        chooser = random.Random(0)
        return ({"user": chooser.choice(users)} for _ in count())

    def anonymous() -> People:
        return ({"visitor": f"cookie-{number}"} for number in count())

    def logged_in() -> People:
        return (user | {"visitor": f"device-{user['user']}"} for user in stored())

    return {"stored users": stored, "visitors": anonymous, "users with a visitor": logged_in}


def rates(servers: dict[str, Server], kind: str, people: Callable[[], People], turns: int) -> list:
    """Returns a row for each server, with the medians of its turns."""
    series = {name: people() for name in servers}
    for name, server in servers.items():
        asyncio.run(full_load(server, series[name], TURN_SECONDS / 2))  # warm-up
    measured = [
        {"code": name} | asyncio.run(full_load(server, series[name], TURN_SECONDS))
        for _ in range(turns)
        for name, server in servers.items()
    ]
    medians = pd.DataFrame(measured).groupby("code", sort=False, as_index=False).median()
    medians["ratio"] = medians["lists/s"] / medians["lists/s"][0]
    medians["ratio by CPU time"] = medians["CPU ms a list"][0] / medians["CPU ms a list"]
    return [{"people": kind} | row for row in medians.to_dict("records")]


def latency(server: Server, kind: str, people: People, seconds: float) -> dict[str, Any]:
    """Returns the latency of lists at half of the rate that the server reaches."""
    asyncio.run(full_load(server, people, TURN_SECONDS / 4))  # warm-up
    most = asyncio.run(full_load(server, people, TURN_SECONDS))["lists/s"]
    latencies = asyncio.run(offered_load(server, people, most / 2, seconds))
    median, p99 = np.quantile(latencies, [0.5, 0.99])
    return {
        "people": kind,
        "lists/s": most,
        "offered": most / 2,
        "median ms": median,
        "p99 ms": p99,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=PARTS)
    add("--data", choices=("shop", "deskdrop", "ml-100k", "demo"), default="shop")
    add("--model", type=Path, help="trained on the log for an epoch if absent (default: runs/DATA)")
    add("--against", type=Path, metavar="DIR", help="another commit's source, from `git archive`")
    add("--its-model", type=Path, metavar="DIR", help="the model for that source, if not the same")
    add("--turns", type=int, default=4, help=f"of {TURN_SECONDS:g} seconds at full load")
    add("--seconds", type=float, default=6, help="at half load")
    args = parser.parse_args()
    random.seed(0)
    folder = args.model or Path("runs") / args.data
    if not folder.exists():
        mindrec.Recommender(mindrec.Config(epochs=1)).fit(load(args.data).events).save(folder)
    users = mindrec.Recommender.load(folder).engine.interactions.users
    kinds = kinds_of_people(users.ids_of(users.accounts()).tolist())
    print(hardware())

    def started(stack: ExitStack, model: Path, source: Path | None = None) -> Server:
        return stack.enter_context(serving(stack.enter_context(copy_of(model)), source=source))

    if args.only != "latency":
        with ExitStack() as stack:
            servers = {}
            if args.against:
                servers[args.against.name] = started(stack, args.its_model or folder, args.against)
            servers["this"] = started(stack, folder)
            print_table(
                [row for kind in kinds.items() for row in rates(servers, *kind, args.turns)]
            )
    if args.only != "rate":
        with ExitStack() as stack:
            server = started(stack, folder)
            print_table([latency(server, kind, kinds[kind](), args.seconds) for kind in kinds])


if __name__ == "__main__":
    main()
