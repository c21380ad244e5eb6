"""Latency of a saved model: in the library, and over HTTP on loopback. The load comes from `wrk`."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import hardware, load, print_table, timed

import mindrec


def library(folder: Path, users: list[int]) -> None:
    rows = []
    for index in ("exact", "faiss"):
        model = mindrec.Recommender.load(folder, index=index)
        calls = [1000 * timed(lambda: model.recommend([user])) for user in users[:1000]]  # noqa: B023
        everyone = timed(lambda: model.recommend(users))  # noqa: B023
        row = {
            "index": index,
            "median ms": np.median(calls),
            "p99 ms": np.quantile(calls, 0.99),
            f"all {len(users):,} users, s": everyone,
        }
        rows.append({**row, "batch speed-up": np.mean(calls) * len(users) / 1000 / everyone})
    print_table(rows)


def server(folder: Path, users: list[int], seconds: int) -> None:
    if not shutil.which("wrk"):
        sys.exit("the HTTP benchmark needs wrk")
    script = f"""
        local users = {{{",".join(map(str, users))}}}
        request = function()
          local body = '{{"user": ' .. users[math.random(#users)] .. ', "k": 10}}'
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
            for connections, duration in (4, 2), (1, seconds), (8, seconds), (16, seconds):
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
    users = events["user_id"].unique().tolist()
    print(hardware())
    library(args.model, users)
    server(args.model, users, args.seconds)


if __name__ == "__main__":
    main()
