"""Time and memory as generated logs grow. Each size runs in a process of its own."""

import argparse
import io
import logging
import shutil
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from common import cpu_seconds, fitted, hardware, isolated, peak_gib, print_table, timed

import mindrec
from mindrec import cli, engine
from mindrec.data.interactions import Interactions
from mindrec.ranking import weights
from mindrec.training.batches import PackedBatches

CLICKS_PER_USER = 20
CLICKS_PER_ITEM = 5
ITEMS_PER_TOPIC = 500
CLICKS_PER_VISIT = 7
SHOP_ITEMS = 10_000
START = 1_600_000_000
DAY = 86_400
SHOP_DAYS = 400
STEPS_PER_EPOCH = 3
# Both sizes get the same network, and a short training: neither figure depends on its length.
SHOP_CONFIG = mindrec.Config(
    dim=112, encoder_layers=0, window=30, batch_size=2048, learning_rate=0.005, time_budget=8
)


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


def shop_days(days: int, per_day: int, *, has_visitors: bool) -> pd.DataFrame:
    """Return a shop's log, in which every day is as busy and a third of the visits are first ones.

    With `has_visitors`, the ids are text, and half of the people have only a cookie.
    """
    rng = np.random.default_rng(0)
    visits = days * per_day // CLICKS_PER_VISIT
    is_first = rng.random(visits) < 1 / 3
    is_first[0] = True
    newest = is_first.cumsum() - 1
    # People who came lately are the likeliest to come back.
    people = np.where(is_first, newest, newest * (1 - rng.random(visits) ** 4)).astype(int)
    liked = rng.integers(SHOP_ITEMS // ITEMS_PER_TOPIC, size=(people.max() + 1, 2))
    topics = liked[people, rng.integers(2, size=visits)]
    visit = np.sort(rng.integers(visits, size=days * per_day))
    ranks = (rng.random(len(visit)) ** 3 * ITEMS_PER_TOPIC).astype(int)
    steps = np.arange(len(visit)) - np.searchsorted(visit, visit)
    log = pd.DataFrame(
        {
            "user_id": rng.permutation(people.max() + 1)[people[visit]],
            "item_id": topics[visit] * ITEMS_PER_TOPIC + ranks,
            "timestamp": START + visit * days * DAY // visits + 20 * steps,
        }
    )
    if has_visitors:
        names = "person-" + log["user_id"].astype(str)
        is_visitor = log["user_id"] % 2 == 0
        log = log.assign(user_id=names.mask(is_visitor), visitor_id=names.where(is_visitor))
    return log


def shop_log(events: int, *, has_visitors: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return about so many events of `SHOP_DAYS` days, and those of the next day."""
    log = shop_days(SHOP_DAYS + 1, events // SHOP_DAYS, has_visitors=has_visitors)
    days = (log["timestamp"] - START) // DAY
    return log[days < SHOP_DAYS], log[days == SHOP_DAYS]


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


def write_parquet(events: int, items: int, path: Path) -> None:
    generate(events, items).to_parquet(path)


def fit_file(path: Path, folder: Path) -> dict[str, Any]:
    """Read, fit with three epochs, and save. An epoch is cut to a few steps.

    A step's memory does not depend on how many there are, and all else runs on the whole log.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    prepare_batches = PackedBatches.__init__

    def with_few_steps(batches: PackedBatches, *arguments: Any, **options: Any) -> None:
        prepare_batches(batches, *arguments, **options)
        batches.steps = min(batches.steps, STEPS_PER_EPOCH)

    log = mindrec.read_interactions(path)
    row: dict[str, Any] = {"events": f"{len(log):,}", "peak GiB: read": peak_gib()}
    with mock.patch.object(PackedBatches, "__init__", with_few_steps):
        model = mindrec.Recommender(mindrec.Config(epochs=3)).fit(log)
    row["fit"] = peak_gib()
    model.save(folder)
    row["save"] = peak_gib()
    return row | {
        "items": f"{model.engine.interactions.catalogue_size:,}",
        "CPU s": time.process_time(),
        "load and first list, s": cpu_seconds(partial(first_list, folder)),
    }


# Only the smaller log's users would have their interests stored, which would flatter the ratios.
@mock.patch.object(engine, "MAX_STORED_BYTES", 0)
def grow(events: int, *, has_visitors: bool) -> list[dict[str, Any]]:
    """Time a load and a day's update, for a shop's log and for its newest tenth alone."""
    log, next_day = shop_log(events, has_visitors=has_visitors)
    tenth = log[log["timestamp"] >= START + 0.9 * SHOP_DAYS * DAY]
    with tempfile.TemporaryDirectory() as scratch:
        today = Path(scratch, "today.parquet")
        next_day.to_parquet(today)
        folders = [Path(scratch, name) for name in ("tenth", "whole")]
        rows: list[dict[str, Any]] = []
        for folder, part in zip(folders, (tenth, log), strict=True):
            fitted(SHOP_CONFIG, part).save(folder)
            rows.append({"events": f"{len(part):,}"})

        # The first of each kind of call imports modules, which would flatter the ratios.
        first_list(folders[0])
        times = [[cpu_seconds(partial(first_list, each)) for each in folders] for _ in range(9)]
        for row, seconds in zip(rows, np.median(times, axis=0), strict=True):
            row["load and first list, s"] = seconds
        next_day.head(200).to_parquet(Path(scratch, "few.parquet"))
        update_seconds(folders[0], Path(scratch, "few.parquet"), np.inf)
        for label, share in (("update, s", np.inf), ("update that rebuilds the tables, s", 0)):
            for row, folder in zip(rows, folders, strict=True):
                row[label] = update_seconds(folder, today, share)
    return with_ratios(rows)


def first_list(folder: Path) -> None:
    model = mindrec.Recommender.load(folder)
    users = model.engine.interactions.users
    codes = np.arange(20)
    model.recommend(users.ids_of(codes[~users.are_visitors(codes)][:1]), when="live")


def update_seconds(folder: Path, events: Path, rebuild_share: float) -> float:
    """Return the CPU time of the whole of `mindrec update`, on a copy of a folder.

    A larger log rebuilds the ranking's tables less often, so here both sizes do, or neither.
    """

    def update() -> None:
        if cli.main(["update", "--model", str(copy), "--data", str(events)]):
            sys.exit("the update failed")

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(weights, "REBUILD_SHARE", rebuild_share),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        copy = shutil.copytree(folder, Path(scratch, "model"))
        return cpu_seconds(update)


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
    parser.add_argument(
        "parts", nargs="*", default=["train", "prepare", "grow", "grow-visitors", "large"]
    )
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
    if "large" in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log.parquet")
            isolated(write_parquet, 50_000_000 // args.shrink, 1_000_000 // args.shrink, log)
            print_table([isolated(fit_file, log, Path(folder, "model"))])
    for part, has_visitors in (("grow", False), ("grow-visitors", True)):
        if part in args.parts:
            print_table(grow(5_000_000 // args.shrink, has_visitors=has_visitors))


def with_ratios(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    small, large = rows
    return [
        *rows,
        {"events": "ratio"}
        | {key: large[key] / small[key] for key in small if key.endswith((" s", "GiB"))},
    ]


if __name__ == "__main__":
    main()
