"""The steps within one transaction of the store: numbering, writing and reading rows.

Every write takes the next *revisions* from one counter, which stays locked until the write commits.
So revisions appear in order, and a reader that has seen one has seen all before it.

A copy of a store, or one restored from a backup, gives the same revisions to other facts. So a
reader keeps a *cursor* instead of one number: the last revision that it has seen of each writer.
Writers have random names, which shows how much of any store's past the reader already knows.
"""

import hashlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from mindrec.data.batch import NO_EVENTS, Events
from mindrec.data.cells import Cells, parse_type, retyped
from mindrec.data.column_types import is_blank, read_as
from mindrec.data.erasures import Erasure, Erasures, Key
from mindrec.data.placements import Placement
from mindrec.notes import Cursor
from mindrec.storage import tables

_MAX_CURSOR_WRITERS = 200
ROWS_PER_STATEMENT = 10_000


@dataclass
class Transaction:
    """A connection, with the row of `tables.state` as this transaction has left it so far."""

    connection: sa.Connection
    state: dict[str, Any]

    def take_revisions(self, count: int = 1) -> int:
        """Reserves so many revisions, and returns the first."""
        self.state["revision"] += count
        return self.state["revision"] - count + 1

    def known_revision(self, cursor: Cursor) -> int:
        """Returns the revision up to which a reader with this cursor knows the store."""
        if cursor.get(self.state["writer"], 0) >= self.state["revision"]:
            return self.state["revision"]
        known = self.where_in(tables.writers.c.name, list(cursor))
        return max((min(row.revision, cursor[row.name]) for row in known), default=0)

    def advanced(self, cursor: Cursor, known: int, until: int) -> Cursor:
        """Returns the cursor of a reader that has gone on from revision `known` to `until`."""
        if until <= known:
            return cursor
        writers = tables.writers.c
        query = sa.select(writers.name, writers.revision).where(writers.revision > known)
        query = query.order_by(writers.revision.desc()).limit(_MAX_CURSOR_WRITERS)
        newer = {
            name: max(min(revision, until), cursor.get(name, 0))
            for name, revision in reversed(self.connection.execute(query).all())
        }
        older = [(name, revision) for name, revision in cursor.items() if name not in newer]
        return dict([*older, *newer.items()][-_MAX_CURSOR_WRITERS:])

    def lacks(self, part: sa.Column | sa.Table) -> bool:
        """Says whether the store is of a format from before this column or table."""
        return part.info.get(tables.SINCE, 0) > self.state["format"]

    def select(self, columns: Iterable[sa.Column]) -> sa.Select:
        """Starts a query, in which a column that the store lacks is empty."""
        return sa.select(
            *(sa.null().label(each.name) if self.lacks(each) else each for each in columns)
        )

    def upgrade(self, format: int) -> None:
        """Adds the tables, columns and indexes that the store lacks, and notes its new format."""
        for table in tables.metadata.sorted_tables:
            if self.lacks(table):
                table.create(self.connection, checkfirst=True)
            for column in filter(self.lacks, table.c):
                definition = sa.schema.CreateColumn(column).compile(self.connection)
                self.connection.execute(
                    sa.text(f"ALTER TABLE {table.name} ADD COLUMN {definition}")
                )
            for index in table.indexes:
                index.create(self.connection, checkfirst=True)
        self.state["format"] = format

    def where_in(self, column: sa.Column, values: list[Any], *conditions: Any) -> list[sa.Row]:
        """Returns the rows that have one of these values in a column, and meet the conditions."""
        rows: list[sa.Row] = []
        for part in parts(values, ROWS_PER_STATEMENT):
            query = self.select(column.table.c).where(column.in_(part), *conditions)
            rows += self.connection.execute(query).all()
        return rows

    def erasures_of(self, users: Iterable[str]) -> dict[str, Erasure]:
        """Returns the erasure of each of these users who has one."""
        found: dict[str, Erasure] = {}
        distinct = list(set(users))
        for key in self.state["erasure_keys"]:
            user_of = dict(zip(Key(*key).digests(distinct), distinct, strict=True))
            for row in self.where_in(tables.erasures.c.digest, list(user_of)):
                erasure = Erasure(row.time, row.erased_at)
                found[user_of[row.digest]] = erasure.joined(found.get(user_of[row.digest], erasure))
        return found

    def count(self, table: sa.Table, *conditions: Any) -> int:
        """Counts the rows that meet the conditions."""
        query = sa.select(sa.func.count()).select_from(table).where(*conditions)
        return self.connection.execute(query).scalar_one()


def read_cells(reading: Transaction, after: int, *conditions: Any) -> list[Cells]:
    """Returns the cells written after a revision, grouped by attribute and type."""
    cells = tables.cells.c
    query = reading.select([cells.attribute, cells.type, cells.item_id, cells.value, cells.arrived])
    query = query.where(cells.revision > after, *conditions).order_by(cells.revision)
    groups: dict[tuple[str, str], list[sa.Row]] = defaultdict(list)
    for row in reading.connection.execute(query):
        groups[row[0], row[1]].append(row)
    changes = []
    for (name, kind), rows in groups.items():
        _, _, items, values, arrived = zip(*rows, strict=True)
        typed = pa.array(values) if kind == "null" else pa.array(values, pa.string())
        found = Cells(name, pa.array(items, pa.string()), typed.cast(parse_type(kind)))
        changes.append(found._replace(arrived=np.array(arrived, np.float64)))
    return changes


def attribute_types(reading: Transaction) -> dict[str, pa.DataType]:
    """Returns the Arrow type with which each attribute was last written."""
    return {name: parse_type(kind) for name, kind in reading.state["attribute_types"].items()}


def note_types(writing: Transaction, changes: Iterable[Cells]) -> None:
    """Records the Arrow types of cells that are being written."""
    kinds = {each.name: str(each.values.type) for each in changes if not is_blank(each.values)}
    writing.state["attribute_types"] = writing.state["attribute_types"] | kinds


def retype_cells(writing: Transaction, name: str, wanted: str) -> None:
    """Converts every cell of an attribute, or refuses. Each keeps the time at which it was set."""
    cells = tables.cells.c
    update = tables.cells.update().where(
        cells.attribute == name, cells.item_id == sa.bindparam("item")
    )
    kind = read_as(pa.nulls(0), wanted).type
    for stored in read_cells(writing, 0, cells.attribute == name):
        values = retyped(stored, wanted).values
        kind = values.type
        shared = {"type": str(kind), "revision": writing.take_revisions()}
        pairs = zip(stored.items.to_pylist(), values.cast(pa.string()).to_pylist(), strict=True)
        rows = [{"item": item, "value": text, **shared} for item, text in pairs]
        writing.connection.execute(update, rows)
    writing.state["attribute_types"] = writing.state["attribute_types"] | {name: str(kind)}


def read_placements(reading: Transaction, *conditions: Any) -> list[Placement]:
    """Returns the revisions of placements that meet the conditions, oldest first."""
    if reading.lacks(tables.placements):
        return []
    rows = tables.placements.c
    query = sa.select(rows.name, rows.settings, rows.written, rows.number, rows.undo_to)
    query = query.where(*conditions).order_by(rows.revision)
    return [Placement(*row) for row in reading.connection.execute(query)]


def newest_placements(reading: Transaction, after: int = 0) -> list[Placement]:
    """Returns the newest revision of each placement that was changed after a store's revision."""
    rows = tables.placements.alias().c
    newest = sa.select(sa.func.max(rows.revision)).where(rows.revision > after).group_by(rows.name)
    return read_placements(reading, tables.placements.c.revision.in_(newest))


def read_erasures(reading: Transaction, after: int) -> Erasures:
    """Returns the erasures written after a revision."""
    revision = tables.erasures.c.revision
    query = tables.erasures.select().where(revision > after).order_by(revision)
    return as_erasures(reading.connection.execute(query))


def as_erasures(rows: Iterable[sa.Row]) -> Erasures:
    """Converts rows of `tables.erasures`."""
    return Erasures.of_rows(
        (Key(row.salt, row.fingerprint), row.digest, Erasure(row.time, row.erased_at))
        for row in rows
    )


def read_events(
    reading: Transaction, after: int, last: int, *conditions: Any
) -> tuple[Events, Sequence[str | None]]:
    """Returns the events between two revisions that are not set aside, and their repeat keys."""
    names = ("user_id", "item_id", "time", "own_time", "list_id", "kind", "value", "visitor")
    rows = _rows_between(
        reading,
        tables.events,
        (*names, "id_hash", "received", "repeat_key"),
        after,
        last,
        *conditions,
    ).all()
    if not rows:
        return NO_EVENTS, ()
    *columns, hashes, received, keys = zip(*rows, strict=True)
    return Events.of_live(*columns, arrivals=received, id_hashes=hashes), keys


def read_impressions(reading: Transaction, after: int, last: int) -> Events:
    """Returns the impressions between two revisions, with a row for each item."""
    names = ("user_id", "item_ids", "time", "own_time", "list_id", "received")
    rows = [
        (user, item, *rest)
        for user, items, *rest in _rows_between(reading, tables.impressions, names, after, last)
        for item in items
    ]
    if not rows:
        return NO_EVENTS
    *columns, received = zip(*rows, strict=True)
    return Events.of_live(*columns, arrivals=received)


def _rows_between(
    reading: Transaction,
    table: sa.Table,
    names: Iterable[str],
    after: int,
    last: int,
    *conditions: Any,
) -> sa.CursorResult:
    query = reading.select(table.c[name] for name in names)
    query = query.where(table.c.revision.between(after + 1, last), *conditions)
    if "set_aside" in table.c:
        query = query.where(~table.c.set_aside)
    return reading.connection.execute(query.order_by(table.c.revision))


def event_rows(events: Events) -> list[dict[str, Any]]:
    """Returns the rows of `tables.events` for live events."""
    columns = {
        "user_id": events.users.tolist(),
        "item_id": events.items.tolist(),
        "time": events.listed_times(),
        "kind": events.kinds.tolist(),
        "own_time": np.asarray(events.own_times).tolist(),
        "list_id": np.asarray(events.list_ids).tolist(),
        "value": np.asarray(events.values).tolist(),
        "visitor": [None] * len(events),
        "id_hash": [each or None for each in np.asarray(events.id_hashes).tolist()],
    }
    if events.visitors is not None:
        columns["visitor"] = [token or None for token in events.visitors.tolist()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def append_events(writing: Transaction, batches: Sequence[Events]) -> list[Events]:
    """Inserts the new events, and returns those of each batch as the store has them."""
    rows = [event_rows(events) for events in batches]
    identity = ("user_id", "item_id", "time", "kind")
    zones = [np.asarray(events.has_zone) for events in batches]
    are_new, received = _append(writing, tables.events, rows, zones, identity)
    stored = []
    for events, is_new in zip(batches, are_new, strict=True):
        events = replace(events, arrivals=np.full(len(events), received))
        stored.append(events if all(is_new) else events.take(np.array(is_new)))
    return stored


def append_impressions(writing: Transaction, batches: Sequence[Events]) -> None:
    """Inserts the new impressions, with a row for each list of items that were seen together."""
    batches = [shown for shown in batches if len(shown)]
    shared = ("user_id", "time", "own_time", "list_id", "id_hash")
    rows: list[list[dict[str, Any]]] = [[] for _ in batches]
    zones: list[list[bool]] = [[] for _ in batches]
    for shown, own_rows, own_zones in zip(batches, rows, zones, strict=True):
        each_item = zip(event_rows(shown), np.asarray(shown.has_zone), strict=True)
        for values, group in groupby(each_item, lambda pair: [pair[0][name] for name in shared]):
            items, has_zone = zip(*group, strict=True)
            item_ids = [row["item_id"] for row in items]
            own_rows.append(dict(zip(shared, values, strict=True), item_ids=item_ids))
            own_zones.append(all(has_zone))
    _append(writing, tables.impressions, rows, zones, ("user_id", "item_ids", "time", "own_time"))


def _append(
    writing: Transaction,
    table: sa.Table,
    batches: list[list[dict[str, Any]]],
    zones: Sequence[Any],
    identity: tuple[str, ...],
) -> tuple[list[list[bool]], float]:
    """Inserts the rows that are neither repeats nor older than their user's erasure.

    Args:
        zones: For each batch, which rows' dates named their time zone.
        identity: The columns by which a row with its own time is known when it is sent again.
            A row's id replaces its time there.

    Returns:
        Which rows of each batch were inserted, and the time at which they were received.
    """
    for rows in batches:
        _set_repeat_keys(rows, identity)
    timed = [row for rows in batches for row in rows if row["own_time"]]
    keys = [row["repeat_key"] for rows in batches for row in rows if row["repeat_key"]]
    held = {row.repeat_key for row in writing.where_in(table.c.repeat_key, keys)}
    erased = writing.erasures_of(row["user_id"] for row in timed)

    def is_new(row: dict[str, Any], has_zone: bool) -> bool:
        if not row["repeat_key"]:
            return True
        erasure = erased.get(row["user_id"]) if row["own_time"] else None
        if row["repeat_key"] in held or (erasure and not erasure.admits(row["time"], has_zone)):
            return False
        held.add(row["repeat_key"])
        return True

    are_new = [list(map(is_new, *pair)) for pair in zip(batches, zones, strict=True)]
    new = [row for pair in zip(batches, are_new, strict=True) for row in compress(*pair)]
    return are_new, insert_live(writing, table, new)


def insert_live(writing: Transaction, table: sa.Table, rows: list[dict[str, Any]]) -> float:
    """Inserts events or impressions, each with a revision of its own, and returns the time."""
    now = time.time()
    for revision, row in enumerate(rows, writing.take_revisions(len(rows))):
        row.update(revision=revision, received=row.get("received", now))
    if rows:
        writing.connection.execute(table.insert(), rows)
    return now


def _set_repeat_keys(rows: list[dict[str, Any]], identity: tuple[str, ...]) -> None:
    """Hashes each row that has an id or its own time.

    Equal rows of one batch get different keys, unless they have an id.
    """
    copies: Counter[str] = Counter()
    for row in rows:
        # A copy that names the visitor brings a link, which one without it lacks.
        visitor = row.get("visitor") or ""
        if row["id_hash"]:
            timeless = [row[name] for name in identity if name not in ("time", "own_time")]
            row["repeat_key"] = _digest(json.dumps({row["id_hash"]: timeless}) + visitor)
        elif row["own_time"]:
            text = json.dumps([row[name] for name in identity]) + visitor
            copies[text] += 1
            row["repeat_key"] = _digest(f"{text}{copies[text]}")
        else:
            row["repeat_key"] = None


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def last_received_before(reading: Transaction, limit: float) -> int:
    """Returns the last revision of an event or impression that came before a Unix time."""
    last = 0
    for table in (tables.events, tables.impressions):
        query = sa.select(sa.func.max(table.c.revision)).where(table.c.received < limit)
        last = max(last, reading.connection.execute(query).scalar() or 0)
    return last


def parts(values: list[Any], size: int) -> Iterator[list[Any]]:
    """Cuts a list into parts of at most this size."""
    for start in range(0, len(values), size):
        yield values[start : start + size]
