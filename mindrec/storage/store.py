"""The database of what is true whichever version of a model serves."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from mindrec.data.batch import NO_EVENTS, Batch, Events
from mindrec.data.cells import Cells, conformed, new_types_of, require_exact
from mindrec.data.clock import DAY
from mindrec.data.erasures import Erasures
from mindrec.data.placements import Placement
from mindrec.data.times import Time
from mindrec.errors import DataError, PlacementConflictError
from mindrec.limits import EVENT_DAYS
from mindrec.notes import Cursor, Position
from mindrec.storage import tables
from mindrec.storage.database import Address, Database, StoreError, require_unchanged, rereading
from mindrec.storage.erasing import Traces, erase_rows
from mindrec.storage.folder import FORMAT_VERSION, STORE, STORE_RECORD
from mindrec.storage.records import Changes, HeldVersion, ServedList
from mindrec.storage.schedule import UpdateState, WatchedFile
from mindrec.storage.transaction import (
    ROWS_PER_STATEMENT,
    Transaction,
    append_events,
    append_impressions,
    as_erasures,
    attribute_types,
    event_rows,
    insert_live,
    last_received_before,
    newest_placements,
    note_types,
    parts,
    read_cells,
    read_erasures,
    read_events,
    read_impressions,
    read_placements,
    retype_cells,
)

# The time for which served lists are kept.
LIST_DAYS = 35
# A challenger counts as in use for so long after a server last said so.
CHALLENGER_DAYS = 1
# A larger change of attributes is committed in parts, so that other writers get their turns.
CELLS_PER_COMMIT = 20_000
MAX_KEY_BYTES = 1_000  # PostgreSQL can't index much longer ids and names
_MAX_REFUSALS = 100
_SQLITE_RETRY_SECONDS = 0.11  # a writer that waits for SQLite's lock tries ten times a second


_LIST_COLUMNS = [column.name for column in tables.lists.c]


class Store:
    """Holds item attributes, placements, erasures, live events, impressions and served lists.

    Any number of threads and processes may use one database. A method that writes returns once
    the change is on disk. A store that has not been created yet reads as empty.

    Args:
        place: A model folder, for the SQLite file in it, or the address of a PostgreSQL database.

    Attributes:
        write_failed: Whether the database failed this object's last attempt to write.
    """

    def __init__(self, place: Path | Address) -> None:
        self.place = place
        self._database = Database(place / STORE if isinstance(place, Path) else place)
        self.write_failed = False
        self._has_tables = False
        self._write_lock = RLock()
        self._writer = ""
        self._last_written = 0

    def __str__(self) -> str:
        return str(self._database.place)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections. Any later call opens them again."""
        self._database.close()

    @rereading
    def identity(self) -> str | None:
        """Returns the random id that the store got when it was created, or None before that."""
        with self._reading() as reading:
            return reading.state["id"] if reading else None

    def create(self) -> None:
        """Creates the tables, unless they are there."""
        with self._writing():
            pass

    def retry_writing(self) -> None:
        """Finds out whether writes work again, if the last one failed."""
        if self.write_failed:
            with suppress(StoreError), self._writing() as writing:
                writing.take_revisions()  # a transaction that changes nothing needs no disk

    # Following the store.

    @rereading
    def changes_since(
        self, position: Position, *, events: bool = True, until: int | None = None
    ) -> Changes:
        """Returns what a reader at this position lacks, as of one moment.

        Args:
            events: Whether to read events and impressions.
            until: Leave out the events and impressions after this revision.
        """
        with self._reading() as reading:
            if reading is None:
                return Changes(position)
            head = reading.state["revision"]
            known_snapshot = reading.known_revision(position.snapshot)
            known_events = reading.known_revision(position.events)
            last = head if until is None else max(until, known_events)
            last = last if events else known_events
            found: dict[str, Any] = {}
            if known_snapshot < head:
                found["cells"] = read_cells(reading, known_snapshot)
                found["erasures"] = read_erasures(reading, known_snapshot)
                found["placements"] = newest_placements(reading, known_snapshot)
            keys: Sequence[str | None] = ()
            if known_events < last:
                found["events"], keys = read_events(reading, known_events, last)
                found["impressions"] = read_impressions(reading, known_events, last)
            return Changes(
                Position(
                    reading.advanced(position.events, known_events, last),
                    reading.advanced(position.snapshot, known_snapshot, head),
                ),
                last,
                Batch(**found),
                keys,
                needs_reload=any(
                    first <= known_events < refused for first, refused in reading.state["refusals"]
                ),
                missed=known_events < reading.state["pruned"],
                set_aside=_count_set_aside(reading),
            )

    @rereading
    def head(self) -> Cursor:
        """Returns the cursor of a reader that has seen everything."""
        with self._reading() as reading:
            return reading.advanced({}, 0, reading.state["revision"]) if reading else {}

    # Item attributes.

    @rereading
    def attribute_types(self) -> dict[str, pa.DataType]:
        """Returns the type with which each attribute was last written."""
        with self._reading() as reading:
            return attribute_types(reading) if reading else {}

    def set_cells(self, changes: Sequence[Cells]) -> None:
        """Writes attributes, or refuses all if a cell doesn't suit the type that its attribute has.

        Up to `CELLS_PER_COMMIT` cells are written together or not at all. So is any number of
        cells along with a change of type.
        """
        _require_short_keys(changes)
        new_types = new_types_of(changes)
        with self._writing() as writing:
            # Another writer may have set a type since these cells were checked.
            types = attribute_types(writing)
            changes = conformed(changes, types)
            attribute = tables.cells.c.attribute
            require_exact(changes, types, lambda name: read_cells(writing, 0, attribute == name))
            note_types(writing, changes)
            commits = iter([list(changes)]) if new_types else _in_commits(changes)
            for cells in next(commits, []):
                self._write_cells(writing, cells)
            for name, wanted in new_types.items():
                retype_cells(writing, name, wanted)
        for commit in commits:
            self._let_others_write()
            with self._writing() as writing:
                for cells in conformed(commit, attribute_types(writing)):
                    self._write_cells(writing, cells)

    def fill_cells(self, changes: Sequence[Cells]) -> None:
        """Writes the cells of a folder's snapshot, whose types yield to any that the store has."""
        _require_short_keys(changes)
        for number, commit in enumerate(_in_commits(changes)):
            if number:
                self._let_others_write()
            with self._writing() as writing:
                known = attribute_types(writing)
                note_types(writing, (cells for cells in commit if cells.name not in known))
                for cells in commit:
                    self._write_cells(writing, cells)

    def _let_others_write(self) -> None:
        if isinstance(self.place, Path):
            time.sleep(_SQLITE_RETRY_SECONDS)

    def _write_cells(self, writing: Transaction, cells: Cells) -> None:
        kind = str(cells.values.type)
        shared = {"attribute": cells.name, "type": kind, "revision": writing.take_revisions()}
        shared["written"] = time.time() if cells.written is None else cells.written
        items = cells.items.cast(pa.string()).to_pylist()
        texts = cells.values.cast(pa.string()).to_pylist()
        times = [None] * len(items)
        if cells.arrived is not None:
            times = pa.array(cells.arrived, from_pandas=True).to_pylist()
        rows = [
            {"item_id": item, "value": text, "arrived": arrived, **shared}
            for item, text, arrived in zip(items, texts, times, strict=True)
        ]
        guard = None if cells.written is None else "written"
        if rows:
            writing.connection.execute(self._database.upsert(tables.cells, guard), rows)

    # Placements.

    @rereading
    def placements(self) -> dict[str, Placement]:
        """Returns the newest revision of each placement, be it deleted or not."""
        with self._reading() as reading:
            return {each.name: each for each in newest_placements(reading)} if reading else {}

    @rereading
    def placement_history(self, name: str) -> list[Placement]:
        """Returns all revisions of a placement, oldest first."""
        with self._reading() as reading:
            return read_placements(reading, tables.placements.c.name == name) if reading else []

    def add_placements(self, revisions: Sequence[Placement]) -> None:
        """Stores new revisions, or none if another writer has taken one of their numbers."""
        with self._writing() as writing:
            stored = {each.name: each.revision for each in newest_placements(writing)}
            for each in revisions:
                if each.revision <= stored.get(each.name, 0):
                    raise PlacementConflictError(each.name, stored[each.name], each.revision - 1)
                row = vars(each) | {"number": each.revision, "revision": writing.take_revisions()}
                writing.connection.execute(tables.placements.insert(), row)

    # Erasures.

    @rereading
    def erasures(self) -> Erasures:
        """Returns all erasures."""
        with self._reading() as reading:
            return read_erasures(reading, 0) if reading else Erasures()

    def erase(
        self, erasures: Erasures, severed: dict[str, Time] | None = None
    ) -> tuple[Erasures, set[str]]:
        """Stores salted erasures, and deletes those users' rows but any that surely came later.

        Args:
            severed: For some visitors, the last time at which a model linked them to those users.

        Returns:
            The erasures, extended to cover the deleted events, and the users who had rows.
        """
        traces = self.traces(erasures, severed or {})
        with self._writing() as writing:
            traces.search(writing)
            ends = erase_rows(writing, traces)
            # A server must drop what it took of these rows, even if they are past the clock.
            erasures = erasures.reaching_each(ends)
            earlier = writing.where_in(tables.erasures.c.digest, [row[1] for row in erasures])
            erasures |= as_erasures(earlier)
            revision = writing.take_revisions()
            rows = [
                {"digest": digest, "revision": revision, **key._asdict(), **erasure._asdict()}
                for key, digest, erasure in erasures
            ]
            writing.connection.execute(self._database.upsert(tables.erasures), rows)
            keys = [*map(tuple, writing.state["erasure_keys"]), *erasures.by_key]
            writing.state["erasure_keys"] = list(dict.fromkeys(keys))
        # Lists may have been recorded during the search. From now on, `add_lists` refuses them.
        self._search_lists(traces)
        if traces.rows[tables.lists]:
            with self._writing() as writing:
                ends |= erase_rows(writing, traces)
        return erasures, set(ends)

    @rereading
    def traces(self, erasures: Erasures, severed: dict[str, Time]) -> Traces:
        """Finds the rows that `erase` would go through, without holding off any writer."""
        traces = Traces(erasures, severed)
        with self._reading() as reading:
            if reading:
                traces.search(reading)
        return traces

    @rereading
    def _search_lists(self, traces: Traces) -> None:
        with self._reading() as reading:
            if reading:
                traces.search_lists(reading)

    @rereading
    def logins_since(self, cursor: Cursor, erasures: Erasures) -> Events:
        """Returns the events after a cursor that link a visitor to an erased user."""
        with self._reading() as reading:
            if reading is None or reading.lacks(tables.events.c.visitor):
                return NO_EVENTS
            has_both = tables.events.c.visitor.is_not(None)
            after = reading.known_revision(cursor)
            events, _ = read_events(reading, after, reading.state["revision"], has_both)
        return events.take(np.isin(events.users.places, list(erasures.find(events.users.values))))

    def wipe_deleted_rows(self) -> None:
        """Removes what is left of deleted rows in SQLite's files."""
        if self.identity():
            self._database.wipe_deleted_rows()

    # Live events and impressions.

    def append(self, batches: Sequence[Batch]) -> tuple[list[Events], int]:
        """Stores the live events and impressions of some batches, in one transaction.

        A row with an id is stored once. One with only its own time is left out if it is already
        stored as often as its batch has it. So is any whose user was erased at or after its time.

        Returns:
            The new events of each batch, and the revision from which a reader has them all.
        """
        with self._writing() as writing:
            stored = append_events(writing, [batch.events for batch in batches])
            append_impressions(writing, [batch.impressions for batch in batches])
            return stored, writing.state["revision"]

    def import_events(
        self, events: Events, keys: Sequence[str], received: Sequence[float] = ()
    ) -> None:
        """Stores live events under repeat keys of their own, unless it has those keys already.

        `received` has their Unix times of arrival, if those are not now.
        """
        rows = dict(zip(keys, event_rows(events), strict=True))
        for row, arrival in zip(rows.values(), received, strict=False):
            row["received"] = arrival
        with self._writing() as writing:
            for held in writing.where_in(tables.events.c.repeat_key, list(rows)):
                del rows[held.repeat_key]
            keyed = [row | {"repeat_key": key} for key, row in rows.items()]
            insert_live(writing, tables.events, keyed)

    def set_aside(self, learned: Cursor, tried: Cursor | None, imported: str | None = None) -> int:
        """Hides the events after one cursor and up to another, or the end, and counts them.

        Args:
            imported: Events whose repeat keys begin with this are hidden past `tried` too, since
                a model that was loaded before their import took them from their older file.
        """
        events = tables.events.c
        with self._writing() as writing:
            first = writing.known_revision(learned) + 1
            last = writing.state["revision"] if tried is None else writing.known_revision(tried)
            was_tried = events.revision <= last
            if imported is not None:
                was_tried |= events.repeat_key.startswith(imported)
            return _hide(writing, first, [was_tried])

    def set_users_aside(self, learned: Cursor, users: Sequence[str], unstored: Events) -> int:
        """Hides some users' events after a cursor, and counts them.

        Args:
            unstored: Further events of theirs, which are stored and hidden at once.
        """
        with self._writing() as writing:
            first = writing.known_revision(learned) + 1
            append_events(writing, [unstored])
            groups = parts(list(users), ROWS_PER_STATEMENT)
            return _hide(writing, first, [tables.events.c.user_id.in_(each) for each in groups])

    def release(
        self, without_users: Iterable[str] = (), without_items: Iterable[str] = ()
    ) -> tuple[int, int]:
        """Lets the events that were set aside count again, and deletes those of some ids.

        Returns:
            How many were released, and how many were deleted.
        """
        events = tables.events.c
        deleted = 0
        with self._writing() as writing:
            execute = writing.connection.execute
            for column, ids in ((events.user_id, without_users), (events.item_id, without_items)):
                for part in parts(list(ids), ROWS_PER_STATEMENT):
                    unwanted = tables.events.delete().where(events.set_aside, column.in_(part))
                    deleted += execute(unwanted).rowcount
            span = sa.select(sa.func.min(events.revision), sa.func.max(events.revision))
            first, last = execute(span.where(events.set_aside)).one()
            if first is None:
                return 0, deleted
            # With new revisions, they reach the readers that have passed the old ones.
            shift = writing.take_revisions(last - first + 1) - first
            update = tables.events.update().where(events.set_aside)
            update = update.values(revision=events.revision + shift, set_aside=False)
            return execute(update).rowcount, deleted

    @rereading
    def set_aside_events(self) -> pd.DataFrame:
        """Returns the `user_id`, `item_id`, `timestamp` and `event` of those that are set aside."""
        events = tables.events.c
        query = sa.select(events.user_id, events.item_id, events.time, events.kind)
        query = query.where(events.set_aside).order_by(events.revision)
        with self._reading() as reading:
            rows = reading.connection.execute(query).all() if reading else []
        return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "event"])

    def drop_set_aside(self) -> int:
        """Deletes the events that were set aside, and counts them."""
        with self._writing() as writing:
            unwanted = tables.events.delete().where(tables.events.c.set_aside)
            return writing.connection.execute(unwanted).rowcount

    @rereading
    def settled_revision(self, learned: Cursor) -> int:
        """Returns the revision up to which events are held by this cursor, or are simply old."""
        with self._reading() as reading:
            if reading is None:
                return 0
            old = last_received_before(reading, time.time() - EVENT_DAYS * DAY)
            return max(old, reading.known_revision(learned), reading.state["pruned"])

    def prune(self, kept: list[Cursor]) -> None:
        """Deletes the old events and impressions that all these cursors have passed."""
        self.prune_lists()
        kept = kept + [each.cursor for each in self.challengers() if each.in_use]
        with self._writing() as writing:
            execute = writing.connection.execute
            held = min(map(writing.known_revision, kept))
            limit = time.time() - EVENT_DAYS * DAY
            # The outcomes of a served list are the events that follow it.
            oldest_list = execute(sa.select(sa.func.min(tables.lists.c.served))).scalar()
            for table, before, only in (
                (tables.events, min(limit, oldest_list or limit), ~tables.events.c.set_aside),
                (tables.impressions, limit, sa.true()),
            ):
                old = (table.c.revision <= held, table.c.received < before, only)
                last = execute(sa.select(sa.func.max(table.c.revision)).where(*old)).scalar()
                writing.state["pruned"] = max(writing.state["pruned"], last or 0)
                execute(table.delete().where(*old))

    def clear(self, cursor: Cursor) -> None:
        """Deletes the attributes, events and impressions up to a cursor. Erasures stay."""
        with self._writing() as writing:
            last = writing.known_revision(cursor)
            for table in (tables.cells, tables.events, tables.impressions):
                writing.connection.execute(table.delete().where(table.c.revision <= last))
            writing.state["attribute_types"] = {}

    @rereading
    def counts(self, learned: Cursor) -> dict[str, int]:
        """Counts what is stored. The events that are `waiting` are those after the cursor."""
        events = tables.events.c
        with self._reading() as reading:
            known = reading.known_revision(learned) if reading else 0
            wanted: dict[str, tuple[Any, ...]] = {
                "events": (tables.events, ~events.set_aside),
                "waiting": (tables.events, ~events.set_aside, events.revision > known),
                "set_aside": (tables.events, events.set_aside),
                "impressions": (tables.impressions,),
                "lists": (tables.lists,),
                "erasures": (tables.erasures,),
            }
            return {name: reading.count(*each) if reading else 0 for name, each in wanted.items()}

    @rereading
    def arrivals(self, start: float, step: float, periods: int) -> tuple[list[int], float | None]:
        """Counts the live events that were received in each period of `step` seconds from `start`.

        Returns:
            The counts, and the Unix time of the last event that is kept, if any is.
        """
        received = tables.events.c.received
        bounds = [start + step * number for number in range(periods)]
        since_each = [sa.func.count().filter(received >= bound) for bound in bounds]
        with self._reading() as reading:
            if reading is None:
                return [0] * periods, None
            execute = reading.connection.execute
            totals = execute(sa.select(*since_each).where(received >= start)).one()
            last = execute(sa.select(sa.func.max(received))).scalar()
        return (-np.diff([*totals, 0])).tolist(), last

    # Served lists and challengers.

    def add_lists(self, lists: Sequence[ServedList]) -> None:
        """Stores served lists, except those of users who were erased since. It may be repeated."""
        with self._writing() as writing:
            ids = (who for each in lists for who in (each.user, each.visitor) if who is not None)
            erased = writing.erasures_of(ids)
            rows = [
                dict(zip(_LIST_COLUMNS, each, strict=True))
                for each in lists
                if not any(
                    who in erased and each.served <= erased[who].erased_at
                    for who in (each.user, each.visitor)
                )
            ]
            if rows:
                writing.connection.execute(self._database.upsert(tables.lists), rows)

    def prune_lists(self) -> None:
        """Deletes the served lists that are older than `LIST_DAYS`."""
        with self._writing() as writing:
            is_old = tables.lists.c.served < time.time() - LIST_DAYS * DAY
            writing.connection.execute(tables.lists.delete().where(is_old))

    @rereading
    def start_of_last_lists(self, count: int) -> float:
        """Returns the Unix time from which the last `count` lists were served, or 0 if fewer."""
        served = tables.lists.c.served
        query = sa.select(served).order_by(served.desc()).offset(count - 1).limit(1)
        with self._reading() as reading:
            return (reading and reading.connection.execute(query).scalar()) or 0.0

    @rereading
    def lists_and_events(self, since: float = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Returns the lists served and the events received from a Unix time on, in order.

        The lists have the columns of `tables.lists`. The events have `user_id`, `visitor`,
        `item_id`, `kind`, `list_id`, `value` and `received`; those that are set aside are left out.
        """
        lists = tables.lists.c
        events = tables.events.c
        names = ("user_id", "visitor", "item_id", "kind", "list_id", "value", "received")

        def frame(columns: list[sa.Column], time: sa.Column, *conditions: Any) -> pd.DataFrame:
            rows: Sequence[sa.Row] = []
            if reading:
                query = reading.select(columns).where(time >= since, *conditions).order_by(time)
                rows = reading.connection.execute(query).all()
            return pd.DataFrame(rows, columns=[column.name for column in columns])

        with self._reading() as reading:
            counted = frame([events[name] for name in names], events.received, ~events.set_aside)
            return frame(list(lists), lists.served), counted

    def note_challenger(self, folder: Path, training_id: str, cursor: Cursor) -> None:
        """Records that a server is using this version as its challenger."""
        row = {"folder": str(folder.resolve()), "training_id": training_id, "cursor": cursor}
        with self._writing() as writing:
            upsert = self._database.upsert(tables.challengers)
            writing.connection.execute(upsert, [row | {"used": time.time()}])

    @rereading
    def challengers(self) -> list[HeldVersion]:
        """Returns every version that has been a challenger."""
        with self._reading() as reading:
            rows = reading.connection.execute(tables.challengers.select()).all() if reading else []
        since = time.time() - CHALLENGER_DAYS * DAY
        return [
            HeldVersion(Path(row.folder), row.training_id, row.cursor, row.used > since)
            for row in rows
        ]

    # Scheduled updates.

    @rereading
    def update_state(self) -> UpdateState:
        """Returns whose turn it is to train, and how the last turns went."""
        with self._reading() as reading:
            return _update_state(reading) if reading else UpdateState()

    def change_update_state(self, change: Callable[[UpdateState], UpdateState]) -> UpdateState:
        """Replaces that state by a function of it, which no other writer can come between."""
        with self._writing() as writing:
            state = change(_update_state(writing))
            writing.connection.execute(tables.updates.delete())
            writing.connection.execute(tables.updates.insert(), {"state": state.to_json()})
        return state

    @rereading
    def watched_files(self, *, only_left_out: bool = False) -> list[WatchedFile]:
        """Returns the account of the watched folder's files."""
        query = tables.watched_files.select().order_by(tables.watched_files.c.name)
        if only_left_out:
            query = query.where(tables.watched_files.c.problem.is_not(None))
        with self._reading() as reading:
            if reading is None or reading.lacks(tables.watched_files):
                return []
            return list(map(WatchedFile._make, reading.connection.execute(query)))

    def note_watched_files(self, files: Sequence[WatchedFile]) -> None:
        """Replaces that account."""
        known = set(self.watched_files())
        table = tables.watched_files
        with self._writing() as writing:
            outdated = [each.name for each in known.difference(files)]
            for names in parts(outdated, ROWS_PER_STATEMENT):
                writing.connection.execute(table.delete().where(table.c.name.in_(names)))
            if rows := [each._asdict() for each in files if each not in known]:
                writing.connection.execute(table.insert(), rows)

    # The console's logins.

    def log_out(self, login: str, expires: float) -> None:
        """Records that a login has ended, until the Unix time at which it would have anyway."""
        table = tables.logouts
        with self._writing() as writing:
            writing.connection.execute(table.delete().where(table.c.expires < time.time()))
            row = {"login": login, "expires": expires}
            writing.connection.execute(self._database.upsert(table), [row])

    @rereading
    def is_logged_out(self, login: str) -> bool:
        """Says whether a login has been ended."""
        with self._reading() as reading:
            if reading is None or reading.lacks(tables.logouts):
                return False
            return reading.count(tables.logouts, tables.logouts.c.login == login) > 0

    # Copying.

    @rereading
    def copy_to(self, target: "Store") -> None:
        """Copies everything, as of one moment, to a store that holds nothing else."""
        with self._reading() as reading:
            if reading:
                Store._receive(target, reading, str(self))

    @contextmanager
    def moving_to(self, target: "Store") -> Iterator[None]:
        """Copies everything, and holds off all writers while the block records the move.

        After that, whoever still uses this store gets an error instead of going unheard.
        """
        with self._writing() as source:
            Store._receive(target, source, str(self))
            yield
            source.state["moved_to"] = str(target)

    def _receive(self, source: Transaction, source_name: str) -> None:
        """Becomes a copy of another store, with the same revisions, so that cursors stay valid."""

        def knows_all(reader: Transaction, other: Transaction) -> bool:
            cursor = {other.state["writer"]: other.state["revision"]}
            return reader.known_revision(cursor) == other.state["revision"]

        with self._writing(own_revisions=False) as writing:
            # It may have these facts from another copy of the folder, or from an earlier try.
            if writing.state["revision"] and knows_all(writing, source):
                return
            if not knows_all(source, writing):
                raise StoreError(f"{self} holds other facts than {source_name}: use an empty one")
            for table in tables.metadata.sorted_tables:
                if table is not tables.state and not source.lacks(table):
                    writing.connection.execute(table.delete())
                    query = source.select(table.c).execution_options(yield_per=ROWS_PER_STATEMENT)
                    for rows in source.connection.execute(query).mappings().partitions():
                        writing.connection.execute(table.insert(), list(map(dict, rows)))
            require_unchanged(source.connection)
            writing.state |= {
                name: value for name, value in source.state.items() if name not in ("id", "format")
            }

    # Transactions.

    @contextmanager
    def _reading(self) -> Iterator[Transaction | None]:
        """Opens a consistent view, or gives None if the store has not been created.

        A method that calls this needs `rereading`.
        """
        if self._is_absent():
            yield None
            return
        with self._database.transaction(write=False) as connection:
            if not self._has_tables:
                self._has_tables = sa.inspect(connection).has_table(tables.state.name)
            if self._has_tables:
                yield self._checked(connection, tables.state.select())
            else:
                yield None

    @contextmanager
    def _writing(self, *, own_revisions: bool = True) -> Iterator[Transaction]:
        """Opens a transaction that has the store to itself, and creates the store if need be."""
        with self._write_lock, self._noting_failure():
            if self._is_absent() or not self._has_tables:
                self._create_tables()
            with self._database.transaction(write=True) as connection:
                writing = self._checked(connection, tables.state.select().with_for_update())
                before = dict(writing.state)
                if writing.state["format"] < FORMAT_VERSION:
                    writing.upgrade(FORMAT_VERSION)
                yield writing
                if own_revisions and writing.state["revision"] > before["revision"]:
                    self._sign(writing)
                changed = {
                    name: value for name, value in writing.state.items() if value != before[name]
                }
                if changed:
                    connection.execute(tables.state.update(), changed)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            self.write_failed = True
            raise
        self.write_failed = False

    def _sign(self, writing: Transaction) -> None:
        """Records this object as the writer of the new revisions."""
        revision = writing.state["revision"]
        writers = tables.writers.c
        update = tables.writers.update().where(
            writers.name == self._writer, writers.revision == self._last_written
        )
        # If the store lacks the last write, as after a restore, readers may know revisions under
        # the old name that now mean something else. So the writer takes a new name.
        if not writing.connection.execute(update, {"revision": revision}).rowcount:
            self._writer = secrets.token_hex(8)
            row = {"name": self._writer, "revision": revision}
            writing.connection.execute(tables.writers.insert(), row)
        self._last_written = revision
        writing.state["writer"] = self._writer

    def _is_absent(self) -> bool:
        """Says whether the SQLite file is missing, which it may be only if it has not moved."""
        if isinstance(self.place, Address) or (self.place / STORE).exists():
            return False
        if (self.place / STORE_RECORD).exists():
            raise StoreError(f"the store of {self.place} has moved: restart this process")
        self._has_tables = False
        return True

    def _create_tables(self) -> None:
        if self.identity():
            return
        with self._database.transaction(write=True) as connection:
            self._database.create_tables(connection)
            if connection.execute(tables.state.select()).first() is None:
                row = {
                    "id": secrets.token_hex(8),
                    "format": FORMAT_VERSION,
                    "revision": 0,
                    "writer": "",
                    "pruned": 0,
                    "erasure_keys": [],
                    "attribute_types": {},
                    "refusals": [],
                }
                connection.execute(tables.state.insert(), row)
        self._has_tables = True

    def _checked(self, connection: sa.Connection, query: sa.Select) -> Transaction:
        state = dict(connection.execute(query).mappings().one())
        if state["format"] > FORMAT_VERSION:
            raise StoreError(f"{self} has the newer format {state['format']}: upgrade mindrec")
        if state["moved_to"]:
            raise StoreError(f"{self} has moved to {state['moved_to']}: restart with that store")
        return Transaction(connection, state)


def _update_state(reading: Transaction) -> UpdateState:
    if reading.lacks(tables.updates):
        return UpdateState()
    return UpdateState.from_json(reading.connection.execute(tables.updates.select()).scalar() or {})


def _count_set_aside(reading: Transaction) -> int:
    if not reading.state["refusals"]:
        return 0
    return reading.count(tables.events, tables.events.c.set_aside)


def _hide(writing: Transaction, first: int, choices: list[Any]) -> int:
    """Sets aside the events from a revision on that meet any of some conditions."""
    events = tables.events.c
    update = tables.events.update().where(events.revision >= first, ~events.set_aside)
    update = update.values(set_aside=True)
    count = sum(writing.connection.execute(update.where(each)).rowcount for each in choices)
    if count:
        refusals = [*writing.state["refusals"], [first, writing.take_revisions()]]
        writing.state["refusals"] = refusals[-_MAX_REFUSALS:]
    return count


def _require_short_keys(changes: Sequence[Cells]) -> None:
    for cells in changes:
        longest = pc.max(pc.binary_length(cells.items.cast(pa.string()))).as_py() or 0
        if max(longest, len(cells.name.encode())) > MAX_KEY_BYTES:
            raise DataError(
                f"an item's id and an attribute's name can have {MAX_KEY_BYTES:,} bytes at most"
            )


def _in_commits(changes: Sequence[Cells]) -> Iterator[list[Cells]]:
    """Cuts changes into groups of at most `CELLS_PER_COMMIT` cells."""
    commit: list[Cells] = []
    room = CELLS_PER_COMMIT
    for cells in changes:
        start = 0
        while start < len(cells.items):
            if not room:
                yield commit
                commit = []
                room = CELLS_PER_COMMIT
            commit.append(cells.take(np.arange(start, min(start + room, len(cells.items)))))
            start += room
            room -= len(commit[-1].items)
    if commit:
        yield commit
