"""Measures how fast a saved model answers.

`library` times calls in Python. `server` puts each route under load over loopback, alone and beside
heavy requests. `workers` counts lists a second beside live events, for one and two workers on each
store. `recording` times lists with `--record-lists`.
"""

import argparse
import asyncio
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
from common import hardware, load, print_table, timed

import mindrec

PARTS = ("library", "server", "workers", "recording")
EVENTS_PER_SECOND = 200


class Load(NamedTuple):
    """Requests to one route, each with a random one of `bodies`.

    A connection sends its next request when the last is answered, but all of them together send no
    more than `rate` a second.
    """

    route: str
    bodies: list[dict[str, Any]]
    connections: int
    rate: float = math.inf


class Server(NamedTuple):
    """A running server."""

    port: int
    process: psutil.Process

    def cpu_seconds(self) -> float:
        """Returns the processor time so far, of all workers."""
        processes = [self.process, *self.process.children(recursive=True)]
        return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))


def library(folder: Path, events: pd.DataFrame, histories: pd.Series) -> None:
    """Prints the time of single calls, and of one call for all users."""
    rows = []
    for index in ("exact", "faiss"):
        recommend = mindrec.Recommender.load(folder, index=index).recommend
        single_calls = {
            "known user": [partial(recommend, [user]) for user in histories.index[:1000]],
            "history": [partial(recommend, history=clicks) for clicks in histories[:1000]],
        }
        call_for_all = {
            "known user": partial(recommend, histories.index),
            "history": partial(recommend, history=events),
        }
        for query, calls in single_calls.items():
            seconds = np.array([timed(call) for call in calls])
            seconds_for_all = timed(call_for_all[query])
            rows.append(
                {
                    "index": index,
                    "query": query,
                    "median ms": 1000 * np.median(seconds),
                    "p99 ms": 1000 * np.quantile(seconds, 0.99),
                    "all users, s": seconds_for_all,
                    "batch speed-up": seconds.mean() * len(histories) / seconds_for_all,
                }
            )
    print_table(rows)


def routes(folder: Path, histories: pd.Series, seconds: float, when: str) -> None:
    """Prints each route's throughput and latency, alone and beside the heaviest requests."""
    by_user = lists_by_user(histories)
    by_history = Load("/recommend", [{"history": clicks} for clicks in histories], 16)
    few = by_user._replace(connections=4)
    runs = {
        "by user, 4 connections": [few],
        "by user, 16 connections": [by_user],
        "by history, 4 connections": [by_history._replace(connections=4)],
        "by history, 16 connections": [by_history],
        "/shelves, 4 connections": [few._replace(route="/shelves")],
    }
    heaviest = heaviest_requests(histories, when)
    for route, heavy in heaviest.items():
        runs[f"by user, beside 4 of the heaviest {route}"] = [few, heavy]
    explain = few._replace(route="/explain", connections=1)
    runs["/explain, beside 4 of the heaviest /explain"] = [explain, heaviest["/explain"]]
    runs["/events alone, 64 connections"] = [Load("/events", live_events(histories), 64)]
    rows = []
    with copy_of(folder) as copy, serving(copy) as server:
        measure([few], server, seconds=1)  # warm-up
        for name, loads in runs.items():
            measured, *beside = measure(loads, server, seconds)
            row = {"requests": name} | measured
            for other in beside:
                row |= {f"beside: {key}": other[key] for key in other if key != "p99 ms"}
            rows.append(row)
    print_table(rows)


def workers(args: argparse.Namespace, folder: Path, histories: pd.Series, whens: list[str]) -> None:
    """Prints lists a second beside live events, and the server's processor time for each list."""
    events = Load("/events", live_events(histories), 16, rate=EVENTS_PER_SECOND)
    rows = []

    def add_row(name: str, server: Server, when: str) -> None:
        loads = [lists_by_user(histories, when=when), events]
        measure(loads, server, seconds=2)  # warm-up
        cpu_before = server.cpu_seconds()
        lists, beside = measure(loads, server, args.seconds)
        cpu_seconds = server.cpu_seconds() - cpu_before
        rows.append(
            {
                "server": name,
                "when": when,
                "lists/s": lists["requests/s"],
                "events/s": beside["requests/s"],
                "p99 ms": lists["p99 ms"],
                "CPU ms a list": 1000 * cpu_seconds / (lists["requests/s"] * args.seconds),
                "errors": lists["errors"] + beside["errors"],
            }
        )

    stores = {"SQLite": None} | ({"PostgreSQL": args.postgres} if args.postgres else {})
    for store, url in stores.items():
        with copy_of(folder) as copy:
            for count in (1, 2):
                with serving(copy, workers=count, store=url) as server:
                    for when in whens:
                        add_row(f"{store}, workers: {count}", server, when)
    for row in rows:
        row["lists/s over the first"] = row["lists/s"] / rows[0]["lists/s"]
    print_table(rows)


def recording(folder: Path, histories: pd.Series, seconds: float) -> None:
    """Prints what `--record-lists` costs. Two servers take short turns, so that noise cancels."""
    requests = [lists_by_user(histories)]
    with (
        copy_of(folder) as first,
        copy_of(folder) as second,
        serving(first) as plain,
        serving(second, "--record-lists") as recorded,
    ):
        servers = {"plain": plain, "--record-lists": recorded}
        for server in servers.values():
            measure(requests, server, seconds=2)  # warm-up
        turns = [
            {"server": name} | measure(requests, server, seconds=1)[0]
            for _ in range(math.ceil(3 * seconds))
            for name, server in servers.items()
        ]
    medians = pd.DataFrame(turns).groupby("server", sort=False, as_index=False).median()
    medians["median over the first"] = medians["median ms"] / medians["median ms"][0]
    print_table([row.to_dict() for _, row in medians.iterrows()])


def lists_by_user(histories: pd.Series, **options: Any) -> Load:
    """Returns requests for known users' lists, from 16 connections."""
    return Load("/recommend", [{"user": user} | options for user in histories.index.tolist()], 16)


def live_events(histories: pd.Series) -> list[dict[str, Any]]:
    """Returns bodies of one random click each."""
    users = random.choices(histories.index.tolist(), k=10_000)
    items = random.choices(distinct_items(histories), k=10_000)
    pairs = zip(users, items, strict=True)
    return [{"events": [{"user": user, "item": item}]} for user, item in pairs]


def heaviest_requests(histories: pd.Series, when: str) -> dict[str, Load]:
    """Returns, for each route, four connections that send the most that the server allows."""
    items = distinct_items(histories)
    clicks = random.choices(items[:200], k=10_000)
    longest = {"history": clicks, "context": clicks, "k": 1000, "diversity": 1, "when": when}
    bytes_per_id = len(json.dumps(items)) / len(items)
    candidates = random.choices(items, k=min(100_000, int(750_000 / bytes_per_id)))
    bodies = {
        "/explain": longest | {"clicks": 50, "reasons": True},
        "/shelves": longest,
        "/recommend": longest | {"candidates": candidates},
        "/recommend/batch": {"users": histories.index[:1000].tolist(), "k": 200},
        "/audience": {"item": items[0], "k": 10_000},
    }
    return {route: Load(route, [body], 4) for route, body in bodies.items()}


def distinct_items(histories: pd.Series) -> list[Any]:
    """Returns each item that some user has clicked."""
    return list({item for clicks in histories for item in clicks})


@contextmanager
def copy_of(folder: Path) -> Iterator[Path]:
    """Gives a copy of the model's folder, which live events may change."""
    with tempfile.TemporaryDirectory() as scratch:
        yield shutil.copytree(folder, Path(scratch) / "model")


@contextmanager
def serving(
    folder: Path,
    *flags: str,
    workers: int = 1,
    store: str | None = None,
    source: Path | None = None,
) -> Iterator[Server]:
    """Runs `mindrec serve --events` on a free port, from the code in `source` if it is given."""
    command = [sys.executable, "-m", "mindrec", "serve", "--model", str(folder.resolve())]
    command += ["--port", "0", "--events", *flags]
    if workers > 1:
        command += ["--workers", str(workers)]
    environment = {name: value for name, value in os.environ.items() if "MINDREC_" not in name}
    if store:
        environment["MINDREC_STORE"] = store
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=environment, cwd=source
    ) as process:
        try:
            port = int(wait_for(process, r"//127\.0\.0\.1:(\d+)")[1])
            if workers > 1:
                for _ in range(workers):
                    wait_for(process, "ready")
            yield Server(port, psutil.Process(process.pid))
        finally:
            process.terminate()


def wait_for(process: subprocess.Popen[str], pattern: str) -> re.Match[str]:
    """Reads the server's log up to a line that matches."""
    line = ""
    for line in process.stderr or ():
        if match := re.search(pattern, line):
            return match
    sys.exit(f"the server did not start: {line}")


def measure(loads: list[Load], server: Server, seconds: float) -> list[dict[str, float]]:
    """Runs the loads side by side, and returns each one's figures."""

    async def together() -> list[dict[str, float]]:
        return await asyncio.gather(*(_measure_one(each, server.port, seconds) for each in loads))

    return asyncio.run(together())


def message(route: str, body: dict[str, Any]) -> bytes:
    """Returns a request for a bare stream. An HTTP library would be slower than the server."""
    content = json.dumps(body)
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode()


async def exchange(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes
) -> tuple[bool, bytes]:
    """Sends a request, and returns whether it succeeded and the response's body."""
    writer.write(request)
    headers = await reader.readuntil(b"\r\n\r\n")
    length = int(headers.partition(b"content-length: ")[2].split()[0])
    return headers.startswith(b"HTTP/1.1 200"), await reader.readexactly(length)


async def _measure_one(load: Load, port: int, seconds: float) -> dict[str, float]:
    messages = [message(load.route, body) for body in load.bodies]
    interval = load.connections / load.rate
    latencies: list[float] = []
    errors = 0
    started = time.perf_counter()

    async def connection() -> None:
        nonlocal errors
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        due = time.perf_counter() + random.random() * interval
        while time.perf_counter() < started + seconds:
            await asyncio.sleep(due - time.perf_counter())
            due += interval
            sent = time.perf_counter()
            is_ok, _ = await exchange(reader, writer, random.choice(messages))
            latencies.append(1000 * (time.perf_counter() - sent))
            errors += not is_ok
        writer.close()

    await asyncio.gather(*(connection() for _ in range(load.connections)))
    rate = len(latencies) / (time.perf_counter() - started)
    median, p99 = np.quantile(latencies, [0.5, 0.99])
    return {"requests/s": rate, "median ms": median, "p99 ms": p99, "errors": errors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", choices=("ml-1m", "ml-100k", "shop", "demo"), default="ml-1m")
    add("--model", type=Path, help="trained on the log for an epoch if absent (default: runs/DATA)")
    add("--seconds", type=float, default=10, help="of each load")
    add("--only", choices=PARTS)
    add("--postgres", metavar="URL", help="an empty database, which the benchmark writes to")
    args = parser.parse_args()
    random.seed(0)
    events = load(args.data).events
    folder = args.model or Path("runs") / args.data
    if not folder.exists():
        mindrec.Recommender(mindrec.Config(epochs=1)).fit(events).save(folder)
    model = mindrec.Recommender.load(folder)
    events = events[events["item_id"].isin(model.item_vectors()["item_id"])]
    histories = events.groupby("user_id")["item_id"].agg(pd.Series.tolist)
    whens = ["later" if model.engine.answers("later") else "now"]
    if model.engine.answers("live"):
        whens.append("live")
    parts = [args.only] if args.only else PARTS
    print(hardware())
    if "library" in parts:
        library(folder, events, histories)
    if "server" in parts:
        routes(folder, histories, args.seconds, whens[0])
    if "workers" in parts:
        workers(args, folder, histories, whens)
    if "recording" in parts:
        recording(folder, histories, args.seconds)


if __name__ == "__main__":
    main()
