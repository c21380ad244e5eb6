"""Ways to look at a model folder, for the tests of storage."""

import multiprocessing
import os
import signal
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from mindrec import Recommender
from mindrec.data.batch import NO_EVENTS, Batch, Events
from mindrec.storage import tables
from mindrec.storage.database import StoreError
from mindrec.storage.facts import open_store
from mindrec.storage.model_files import read_table

FIXTURES = Path(__file__).parents[1] / "fixtures"


def lists(model):
    return model.recommend([1, 2, 3]).to_json()


def load(folder, store=None, **options):
    return Recommender.load(folder, device="cpu", store=store, **options)


def history(model, user):
    """Returns the ids of the items in a user's history, which is empty for an unknown user."""
    interactions = getattr(model, "engine", model).interactions
    own = interactions.histories.take(interactions.users.codes([user]))
    return interactions.items.ids_of(own.items).tolist()


def attribute(model, name, item):
    attributes = getattr(model, "engine", model).rules.attributes
    return attributes.values(name, attributes.items.codes([item]))[0].as_py()


class LiveEvent(NamedTuple):
    """A row of a live table, with the arguments of `Events.of_live` in their order."""

    user: str
    item: str
    time: str | float | None = None
    own_time: bool = False
    list_id: str | None = None
    kind: str = ""
    value: float | None = None
    visitor: str | None = None


def table(rows):
    return Events.of_live(*zip(*rows, strict=True)) if rows else NO_EVENTS


def live_table(records):
    """Builds a table from tuples of a user, an item, a time and a kind."""
    return table(
        [LiveEvent(str(user), str(item), at, kind=kind) for user, item, at, kind in records]
    )


def rows_of(events):
    columns = (
        events.users.tolist(),
        events.items.tolist(),
        events.times,
        events.own_times,
        events.list_ids,
        events.kinds.tolist(),
        events.values,
    )
    return [LiveEvent(*row) for row in zip(*columns, strict=True)]


def append(store, *requests, shown=()):
    """Stores each request's events and any impressions. Returns each request's new events."""
    batches = [*(Batch(table(rows)) for rows in requests), Batch(impressions=table(shown))]
    return [rows_of(events) for events in store.append(batches)[0][:-1]]


def send(folder, url, *events):
    with open_store(folder, url, write=True) as store:
        return append(store, events)[0]


def places_that_hold(text, folder, url=None):
    """Searches each file of a folder, raw and decoded, and each row of its store."""
    places = []
    for path in sorted(folder.iterdir()):
        content = path.read_bytes()
        if path.suffix == ".parquet":
            content += repr(read_table(content).to_pydict()).encode()
        if text.encode() in content:
            places.append(path.name)
    with open_store(folder, url) as store, store._reading() as reading:
        for each in tables.metadata.sorted_tables if reading else []:
            if text in repr(reading.connection.execute(sa.select(each)).all()):
                places.append(each.name)
    return places


def killed_while(action, step, instead=None):
    """Runs an action in a new process, which is killed at this step that touches disk or store.

    `instead` is called at that step in place of the kill. Returns whether the action was cut off.
    """

    def counting(function):
        def counted(*arguments, **options):
            nonlocal step
            step -= 1
            if step == 0 and instead:
                instead()
            elif step == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return counted

    def run():
        os.fsync = counting(os.fsync)
        Path.replace = counting(Path.replace)
        Path.unlink = counting(Path.unlink)
        sa.Connection.commit = counting(sa.Connection.commit)
        try:
            action()
        except StoreError:
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0
