"""Measures what several workers cost, on Linux.

`train` has the memory and traffic of `mindrec train` with 1, 2 and 4 CPU workers. `serve` has the
memory of `mindrec serve` with 1 and 4, for a large model and a small one.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import httpx
import numpy as np
import pandas as pd
import psutil
from common import fitted, hardware, isolated, peak_gib, print_table
from scale import SHOP_CONFIG, shop_log, write_parquet
from serving_speed import Load, Server, copy_of, measure, serving

import mindrec
from mindrec import cli
from mindrec.training.step import TrainingStep

SETTINGS = ["--split", "none", "--device", "cpu", "--dim", "64", "--batch-size", "4096", "--json"]
STEPS = 20
REQUESTS = 600  # of each kind, at each stage


def measured(workers: int, log: Path) -> dict[str, Any]:
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        str(workers),
    ]
    command = [sys.executable, "-m", *launcher, __file__, "--as-worker", str(log)]
    printed = subprocess.check_output(
        command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, text=True
    )
    leader, *others = sorted(
        map(json.loads, re.findall(r"\{.*?\}", printed)), key=lambda each: each["rank"]
    )
    return {
        "workers": workers,
        "rank 0, peak GiB": leader["peak"],
        "each other, peak GiB": max((each["peak"] for each in others), default=None),
        "a worker's histories, MiB": leader["histories"] / 2**20,
        "MiB that a worker sends a step": leader["bytes"] / workers / 2**20,
    }


def work(log: str) -> None:
    """Run one rank for some steps, and report its memory and the loopback device's traffic."""
    sent: list[int] = []
    step = TrainingStep.step

    def watched(self: TrainingStep, *arguments: Any) -> Any:
        sent.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
        if len(sent) <= STEPS:
            return step(self, *arguments)
        histories = sum(getattr(value, "nbytes", 0) for value in vars(self.batches).values())
        report = {"rank": self.workers.rank, "peak": peak_gib(), "histories": histories}
        print(json.dumps(report | {"bytes": (sent[-1] - sent[0]) / STEPS}), flush=True)
        raise SystemExit

    with mock.patch.object(TrainingStep, "step", watched), tempfile.TemporaryDirectory() as out:
        sys.exit(cli.main(["train", "--data", log, "--out", out, *SETTINGS]))


def serving_memory(log: pd.DataFrame, config: mindrec.Config) -> list[dict[str, Any]]:
    """Return the proportional set size of all of a server's processes, for 1 and 4 workers."""
    model = fitted(config, log)
    known = model.engine.interactions
    users = known.users.ids_of(known.users.accounts()[-REQUESTS:]).tolist()
    items = log["item_id"].sample(REQUESTS, random_state=0).tolist()
    people = [{"user": user} for user in users]
    people += [{"visitor": f"cookie-{number}"} for number in range(REQUESTS // 2)]
    people += [{"user": 10**9 + number} for number in range(REQUESTS // 10)]
    now = {"timestamp": int(known.newest) + 60}
    events = [
        {"events": [person | now | {"item": items[number % REQUESTS]}]}
        for number, person in enumerate(people)
    ]
    lists = [*people, *({"history": items[start : start + 5]} for start in range(REQUESTS // 2))]
    at_first: list[np.ndarray] = []
    later: list[np.ndarray] = []
    with tempfile.TemporaryDirectory() as scratch:
        model.save(scratch)
        model.update(log.tail(100).assign(**now), on_worse="ignore").save(scratch)
        mindrec.rollback(scratch)
        for workers in (1, 4):
            with copy_of(Path(scratch)) as folder, serving(folder, workers=workers) as server:
                send(server, "/recommend", lists)
                at_first.append(proportional_mib(server))
                mindrec.rollback(folder, to=2)
                wait_for_version(server, 2)
                for part in range(5):
                    send(server, "/events", events[part::5], REQUESTS // 5)
                    send(server, "/recommend", lists, REQUESTS // 5)
                later.append(proportional_mib(server))
    stages = {"after lists": at_first, "after a new version and live events": later}
    return [
        {"events": f"{len(log):,}", "stage": stage, "libraries": libraries}
        | {"1 worker, MiB": one, "4 workers, MiB": four, "ratio": four / one}
        for stage, sizes in stages.items()
        for libraries, one, four in zip(("as shared", "in full"), *sizes, strict=True)
    ]


def send(server: Server, route: str, bodies: list[dict[str, Any]], count: int = REQUESTS) -> None:
    """Send at least so many requests, over enough connections to reach every worker."""
    sent = 0.0
    while sent < count:
        (result,) = measure([Load(route, bodies, 16)], server, seconds=1)
        if result["errors"]:
            sys.exit(f"{route} failed {result['errors']} times")
        sent += result["requests/s"]


def wait_for_version(server: Server, version: int) -> None:
    """Wait until so many answers in a row name the version that every worker must have it."""
    in_a_row = 0
    with httpx.Client(trust_env=False, headers={"Connection": "close"}, timeout=60) as client:
        while in_a_row < 50:
            health = client.get(f"http://127.0.0.1:{server.port}/health").json()
            in_a_row = in_a_row + 1 if health["version"] == version else 0
            time.sleep(0.05)


def proportional_mib(server: Server) -> np.ndarray:
    """Return the server's proportional set size: as it is, and as if nothing else ran.

    This script and any other program that uses torch take a share of the libraries' pages. So the
    second figure counts each mapped file once, by the process that has the most of it.
    """
    total = others = 0
    files: dict[str, int] = {}
    for process in [server.process, *server.process.children(recursive=True)]:
        for mapping in process.memory_maps():
            total += mapping.pss
            if mapping.path.startswith("/") and not mapping.path.startswith("/memfd:"):
                files[mapping.path] = max(
                    files.get(mapping.path, 0), mapping.rss - mapping.anonymous
                )
                others += min(mapping.private_dirty, mapping.anonymous)
            else:
                others += mapping.pss
    return np.array([total, others + sum(files.values())]) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["train", "serve"])
    parser.add_argument("--events", type=int, default=20_000_000, help="for the part train")
    parser.add_argument("--items", type=int, default=200_000, help="for the part train")
    parser.add_argument("--as-worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_worker:
        return work(args.as_worker)
    print(hardware())
    if "train" in args.parts:
        print(f"{args.events:,} events, {args.items:,} items\n")
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder) / "log.parquet"
            isolated(write_parquet, args.events, args.items, log)
            print_table([measured(workers, log) for workers in (1, 2, 4)])
    if "serve" in args.parts:
        logs = (shop_log(events, has_visitors=True)[0] for events in (5_000_000, 100_000))
        print_table([row for log in logs for row in serving_memory(log, SHOP_CONFIG)])


if __name__ == "__main__":
    main()
