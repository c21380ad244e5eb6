"""Measures the store: changes among many items, loading live events, and its size.

    python pipelines/store_speed.py [--store URL] [--only items events size erasure]

`--store` names a PostgreSQL database, in which each part makes a schema and drops it afterwards.
The `cpu` column counts this process only, and `wall` includes the disk and the database.
"""

import argparse
import multiprocessing
import secrets
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa
from common import print_table, timed

import mindrec
from mindrec.data.batch import Batch, Events
from mindrec.storage import facts, tables
from mindrec.storage.database import Address, Database
from mindrec.storage.folder import STORE
from mindrec.storage.saving import forget_users

ITEMS = 1_000_000
CHANGES = 1000
EVENTS = 20_000
# The sizes grow in proportion, so they are measured on this many rows and given for one.
SHOWN_LISTS = 50_000
ITEMS_PER_LIST = 11
STORED_EVENTS = 1_000_000

Row = dict[str, Any]


def measured(name: str, action: Callable[[], object]) -> Row:
    """Times one call."""
    wall = time.perf_counter()
    cpu = time.process_time()
    action()
    return {
        "step": name,
        "cpu": f"{time.process_time() - cpu:.3f} s",
        "wall": f"{time.perf_counter() - wall:.3f} s",
    }


def small_model(items: pd.DataFrame | None = None) -> mindrec.Recommender:
    """Fits a model whose training takes no part in what is measured."""
    config = mindrec.Config(dim=8, epochs=1)
    model = mindrec.Recommender(config, device="cpu", index="exact")
    return model.fit(mindrec.demo_data().events, item_features=items)


def live_table(rows: list[tuple]) -> Events:
    """Builds a table from rows in the order of the arguments of `Events.of_live`."""
    return Events.of_live(*zip(*rows, strict=True))


def many_items(folder: Path, url: str | None) -> Iterator[Row]:
    """Changes the stock of a few items in a large catalogue."""
    rng = np.random.default_rng(0)
    model = small_model(pd.DataFrame({"item_id": np.arange(ITEMS), "stock": 5.0}))
    yield measured(f"first save of {ITEMS:,} items", lambda: model.save(folder, store=url))
    loaded = mindrec.Recommender.load(folder, store=url)
    changes = pd.DataFrame({"item_id": rng.choice(ITEMS, CHANGES, replace=False), "stock": 0})
    yield measured(f"{CHANGES:,} changes as rows", lambda: facts.set_items(folder, [changes], url))
    with facts.open_store(folder, url) as store:
        yield measured("a server takes them", lambda: facts.catch_up(loaded.engine, store))
    changes["stock"] = 1
    yield measured("set_items and save in Python", lambda: loaded.set_items(changes).save(folder))


def write_steadily(folder: Path, url: str | None, started: Any) -> None:
    """Commits without a pause. The event is a repeat, so the readers' work stays the same."""
    with facts.open_store(folder, url, write=True) as store:
        while True:
            store.append([Batch(Events.of_live(["1"], ["1"], [1], [True]))])
            store.note_challenger(folder, "steady", {})
            started.set()


def live_events(folder: Path, url: str | None) -> Iterator[Row]:
    """Loads a folder in which events wait, and forgets a user."""

    def load() -> mindrec.Recommender:
        return mindrec.Recommender.load(folder, store=url)

    model = small_model()
    newest = int(model.engine.interactions.newest)
    for name, untimed_every in (("with times", EVENTS + 1), ("every second one without", 2)):
        model.save(folder, store=url, keep_facts=False)
        rows = [
            (str(n % 900), str(n % 97 + 1), newest + n if n % untimed_every else None, False)
            for n in range(1, EVENTS + 1)
        ]
        with facts.open_store(folder, url, write=True) as store:
            store.append([Batch(live_table(rows))])
        load()
        yield measured(f"load with {EVENTS:,} events, {name}", load)

    context = multiprocessing.get_context("spawn")
    started = context.Event()
    writer = context.Process(target=write_steadily, args=(folder, url, started), daemon=True)
    writer.start()
    started.wait()
    yield measured("the same load, under steady writes", load)
    writer.kill()
    writer.join()
    for _ in range(4):
        load().update(epochs=1, on_worse="ignore").save(folder)
    yield measured("forget in 5 versions", lambda: forget_users(folder, [7], url))


def size(folder: Path, url: str | None) -> Iterator[Row]:
    """Weighs an event and an impression, with ids of seven digits and their own times."""
    rng = np.random.default_rng(0)
    ids = rng.integers(10**6, 10**7, (SHOWN_LISTS, 1 + ITEMS_PER_LIST)).astype(str).tolist()
    at = "2024-01-01T12:00:00"
    events = live_table([(user, item, at, True, None, "view") for user, item, *_ in ids])
    shown = live_table([(user, item, at, True) for user, *items in ids for item in items])
    small_model().save(folder, store=url)

    def bytes_used() -> int:
        if url is None:
            return (folder / STORE).stat().st_size
        with Database(Address(url)).transaction(write=False) as connection:
            sizes = (sa.func.pg_total_relation_size(name) for name in tables.metadata.tables)
            return sum(connection.execute(sa.select(*sizes)).one())

    facts.open_store(folder, url, write=True).close()
    for name, count, batch in (
        ("event", SHOWN_LISTS, Batch(events)),
        (
            f"impression, {ITEMS_PER_LIST} to a list",
            SHOWN_LISTS * ITEMS_PER_LIST,
            Batch(impressions=shown),
        ),
    ):
        before = bytes_used()
        with facts.open_store(folder, url) as store:
            store.append([batch])
        yield {"row": name, "bytes": round((bytes_used() - before) / count)}


def time_writes(folder: Path, url: str | None, pipe: Any) -> None:
    """Stores an event every 10 ms, and sends the longest wait since it was last asked."""
    longest = 0.0
    with facts.open_store(folder, url, write=True) as store:
        while True:
            if pipe.poll(0.01):
                pipe.recv()
                pipe.send(longest)
                longest = 0.0
            event = Events.of_live(["1"], ["1"], [time.time()], [True])
            longest = max(longest, timed(partial(store.append, [Batch(event)])))


def erasure(folder: Path, url: str | None) -> Iterator[Row]:
    """Forgets a user in a large store, and measures how long that holds up a server's writes."""
    small_model().save(folder, store=url)
    with facts.open_store(folder, url, write=True) as store:
        for first in range(0, STORED_EVENTS, SHOWN_LISTS):
            numbers = range(first, first + SHOWN_LISTS)
            rows = [(f"user-{n % 100_003}-", str(n % 97), n, True) for n in numbers]
            store.append([Batch(live_table(rows))])
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    writer = context.Process(target=time_writes, args=(folder, url, other_end), daemon=True)
    writer.start()

    def longest_wait() -> float:
        pipe.send(None)
        return pipe.recv()

    def vacuum() -> None:
        with closing(sqlite3.connect(folder / STORE, 60)) as connection:
            connection.execute("VACUUM")

    steps: dict[str, Callable[[], object]] = {
        "nothing": lambda: time.sleep(3),
        f"forget among {STORED_EVENTS:,} events": lambda: forget_users(folder, ["user-7-"], url),
    }
    if url is None:
        steps["SQLite's VACUUM, for comparison"] = vacuum
    for name, step in steps.items():
        longest_wait()
        yield measured(name, step) | {"longest write": f"{longest_wait():.3f} s"}
    writer.kill()
    writer.join()


@contextmanager
def own_schema(url: str | None) -> Iterator[str | None]:
    """Gives the URL of a new schema in the database, or None for SQLite."""
    if url is None:
        yield None
        return
    address = Address(url)
    name = f"benchmark_{secrets.token_hex(4)}"
    with Database(address).transaction(write=True) as connection:
        connection.execute(sa.schema.CreateSchema(name))
    try:
        own = address.url.update_query_dict({"options": f"-csearch_path={name}"})
        yield own.render_as_string(hide_password=False)
    finally:
        with Database(address).transaction(write=True) as connection:
            connection.execute(sa.schema.DropSchema(name, cascade=True))


PARTS = {"items": many_items, "events": live_events, "size": size, "erasure": erasure}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", metavar="URL")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch, own_schema(args.store) as url:
            print_table(list(PARTS[name](Path(scratch, "model"), url)))


if __name__ == "__main__":
    main()
