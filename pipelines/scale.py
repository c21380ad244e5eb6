"""Time and memory as generated logs grow. Each size runs in a process of its own."""

import argparse
import logging
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from common import hardware, isolated, peak_gib, print_table, timed

import mindrec
from mindrec.data.interactions import Interactions

CLICKS_PER_USER = 20
CLICKS_PER_ITEM = 5
ITEMS_PER_TOPIC = 500


def generate(events: int, items: int) -> pd.DataFrame:
    """Return a log of 90 days, where each user clicks in two topics that have long tails."""
    rng = np.random.default_rng(0)
    users = np.arange(events) // CLICKS_PER_USER
    topics = rng.integers(items // ITEMS_PER_TOPIC, size=(users[-1] + 1, 2))[
        users, rng.integers(2, size=events)
    ]
    clicks = topics * ITEMS_PER_TOPIC + (rng.random(events) ** 3 * ITEMS_PER_TOPIC).astype(int)
    # The tail is completed within each topic, so that the topics stay pure.
    order = np.argsort(topics, kind="stable")
    turn = np.arange(events) - np.searchsorted(topics[order], topics[order])
    sizes = np.bincount(topics)[topics[order]]
    spread = turn % np.maximum(1, sizes // ITEMS_PER_TOPIC) == 0
    slot = turn // np.maximum(1, sizes // ITEMS_PER_TOPIC)
    chosen = spread & (slot < ITEMS_PER_TOPIC)
    clicks[order[chosen]] = topics[order[chosen]] * ITEMS_PER_TOPIC + slot[chosen]
    times = (
        1_700_000_000
        + np.sort(rng.integers(90 * 86_400, size=(users[-1] + 1, CLICKS_PER_USER))).ravel()[:events]
    )
    return pd.DataFrame({"user_id": users, "item_id": clicks, "timestamp": times})


def train(events: int, epochs: int) -> dict[str, Any]:
    """Fit with default settings but for the epochs, and time lists for single users."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    log = generate(events, events // CLICKS_PER_ITEM)
    model = mindrec.Recommender(mindrec.Config(epochs=epochs))
    items = log["item_id"].unique()
    users = log["user_id"].unique()[-200:]
    row: dict[str, Any] = {
        "events": f"{events:,}",
        "items": f"{len(items):,}",
        "fit s": timed(lambda: model.fit(log)),
    }
    row["peak GiB"] = peak_gib()
    model.set_items(
        pd.DataFrame(
            {"item_id": items, "percent": np.random.default_rng(0).random(len(items)) * 100}
        )
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        exact = mindrec.Recommender.load(folder, index="exact")
    for when, where in product(("later", "vectors"), (None, "percent<50", "percent<1")):
        ask = partial(model.recommend, when=when, where=where)
        label = f"{when}, {where or 'all'}"
        row[f"{label}, ms"] = 1000 * np.median([timed(partial(ask, [user])) for user in users])
        lists = ask(users), exact.recommend(users, when=when, where=where)
        row[f"{label}, recall@10"] = len(pd.merge(*lists, on=["user_id", "item_id"])) / len(
            lists[1]
        )
    row["exact search, ms"] = 1000 * np.median(
        [timed(partial(exact.recommend, [user])) for user in users[:30]]
    )
    return row


def write_log(events: int, path: Path) -> None:
    rng = np.random.default_rng(0)
    columns = {
        "user_id": rng.integers(events // CLICKS_PER_USER, size=events),
        "item_id": rng.integers(events // 50, size=events),
    }
    pyarrow.csv.write_csv(
        pa.table({**columns, "timestamp": 1_700_000_000 + np.arange(events)}), path
    )


def prepare(path: Path) -> dict[str, Any]:
    """Read a CSV file, split it, and build the integer histories that every model starts from."""
    read: list[pd.DataFrame] = []
    seconds = timed(lambda: read.append(mindrec.read_interactions(path)))
    preparing = timed(lambda: Interactions.of(mindrec.split(read[0])[0]))
    return {
        "events": f"{len(read[0]):,}",
        "read s": seconds,
        "split and prepare s": preparing,
        "peak GiB": peak_gib(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["train", "prepare"])
    # After a single epoch most vectors are still noise, which no index can search quickly.
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument(
        "--items", type=int, nargs="+", default=[100_000, 1_000_000], help="for the part train"
    )
    parser.add_argument("--shrink", type=int, default=1, help="divide all sizes by this")
    args = parser.parse_args()
    print(hardware())
    if "train" in args.parts:
        for items in args.items:
            row = isolated(train, items // args.shrink * CLICKS_PER_ITEM, args.epochs)
            print_table([{"measure": key, "value": value} for key, value in row.items()])
    if "prepare" in args.parts:
        rows = []
        with tempfile.TemporaryDirectory() as folder:
            for events in (5_000_000, 50_000_000):
                isolated(write_log, events // args.shrink, Path(folder) / "log.csv")
                rows.append(isolated(prepare, Path(folder) / "log.csv"))
        print_table(with_ratios(rows))


def with_ratios(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    small, large = rows
    return [
        *rows,
        {"events": "ratio"}
        | {key: large[key] / small[key] for key in small if key.endswith((" s", "GiB"))},
    ]


if __name__ == "__main__":
    main()
