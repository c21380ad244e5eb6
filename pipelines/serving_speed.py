"""Latency of a saved model: in the library, and over HTTP on loopback. The load comes from `wrk`."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import hardware, load, print_table, timed

import mindrec


def library(folder: Path, events: pd.DataFrame) -> None:
    histories, rows = events.groupby("user_id")["item_id"].agg(list), []
    for index in ("exact", "faiss"):
        recommend = mindrec.Recommender.load(folder, index=index).recommend
        by_id = [partial(recommend, [user]) for user in histories.index[:1000]], partial(recommend, histories.index)
        by_history = (
            [partial(recommend, history=clicks) for clicks in histories[:1000]],
            partial(recommend, history=events),
        )
        for query, (single_calls, everyone) in {"known user": by_id, "history": by_history}.items():
            calls, seconds = [1000 * timed(call) for call in single_calls], timed(everyone)
            row = {"index": index, "query": query, "median ms": np.median(calls), "p99 ms": np.quantile(calls, 0.99)}
            rows.append(
                row | {"all users, s": seconds, "batch speed-up": np.mean(calls) * len(histories) / 1000 / seconds}
            )
    print_table(rows)


def server(folder: Path, bodies: list[dict[str, Any]], seconds: int) -> None:
    if not shutil.which("wrk"):
        sys.exit("the HTTP benchmark needs wrk")
    table = ",".join(f"'{json.dumps(body)}'" for body in bodies)
    script = f"""
        local bodies = {{{table}}}
        request = function()
          local body = bodies[math.random(#bodies)]
          return wrk.format("POST", "/recommend", {{["Content-Type"] = "application/json"}}, body)
        end
        done = function(run, latency)
          local e = run.errors
          print("result", run.requests / run.duration * 1e6, latency:percentile(50) / 1e3,
                latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status + e.timeout)
        end"""
    command = [sys.executable, "-m", "mindrec", "serve", "--model", str(folder), "--port", "0"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            url = next(
                match[0] for line in process.stderr or [] if (match := re.search(r"http://127\.0\.0\.1:\d+", line))
            )
            (path := Path(scratch) / "load.lua").write_text(script)
            rows = []
            for connections, duration in (4, 1), (4, seconds), (16, seconds):
                output = subprocess.check_output(
                    ["wrk", "-t1", f"-c{connections}", f"-d{duration}", "-s", path, url], text=True
                )
                values = map(float, output.split("result")[1].split())
                rows.append(
                    {
                        "connections": connections,
                        **dict(zip(("requests/s", "median ms", "p99 ms", "errors"), values, strict=True)),
                    }
                )
            print_table(rows[1:])  # the first was the warm-up
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", type=Path, default=Path("runs/ml-1m"), help="trained on ML-1M for one epoch if absent"
    )
    parser.add_argument("--seconds", type=int, default=10)
    args = parser.parse_args()
    events = load("ml-1m").events
    if not args.model.exists():
        mindrec.Recommender(mindrec.Config(epochs=1)).fit(events).save(args.model)
    print(hardware())
    library(args.model, events)
    histories = events.groupby("user_id")["item_id"].agg(list)
    for field, values in {"user": histories.index, "history": histories}.items():
        print(f"POST /recommend by {field}")
        server(args.model, [{field: value, "k": 10} for value in values], args.seconds)


if __name__ == "__main__":
    main()
