"""Reads folders of older formats, by bringing each format to the next one in memory.

No other module knows what an older format held.
"""

import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mindrec.data.batch import NO_EVENTS, Batch, Events
from mindrec.data.clock import LONG_AGO, Clock
from mindrec.data.features import CATEGORIES, NUMBER, TITLE
from mindrec.data.interactions import ASSUMED_DAYS, TABLES, Expired
from mindrec.data.sequences import LEARNED, UNTIMED, Sequences
from mindrec.engine import Engine
from mindrec.errors import ModelError
from mindrec.state import apply
from mindrec.storage.folder import Manifest, digest_of, entry_for, path_of, read_file
from mindrec.storage.mapping import Content, arrays_in, as_safetensors
from mindrec.storage.model_files import (
    ATTRIBUTES,
    INTERESTS,
    events_arrays,
    read_events,
    read_ids,
    read_table,
)
from mindrec.storage.store import Store
from mindrec.stored_interests import StoredInterests

# Format 2 kept live events in this file, each with its writer's name and a number.
EVENTS = "events.sqlite"
# In the store, such an event's repeat key is this, then the writer, a colon and the number.
IMPORTED = "format-2:"
# Format 2's half-lives for a user's own events, as shares of the log's span.
_REPEAT_HALF_LIVES = np.array([1 / 100, 1 / 10, np.inf])
# Format 2 did not record how many users its weights stand for, which an update needs to know.
_EXAMPLES = 200

# Changes a version's fields, given a reader of its files, and returns the files that change.
Step = Callable[[Manifest, Callable[[str], Content]], dict[str, bytes]]


def migrate(folder: Path, manifest: Manifest) -> dict[str, bytes]:
    """Brings a manifest to the current format, in place, and writes nothing.

    Returns:
        The content of the files that it now names and the folder lacks, by stored name.
    """
    converted: dict[str, bytes] = {}

    def convert(fields: Manifest, step: Step) -> None:
        def read(name: str) -> Content:
            entry = fields["files"][name]
            return converted.get(entry["name"]) or read_file(folder, entry)

        for name, content in step(fields, read).items():
            fields["files"][name] = entry_for(name, content)
            converted[fields["files"][name]["name"]] = content

    if manifest["format_version"] < 2:
        convert(manifest, _from_format_1)
    if manifest["format_version"] < 3:
        _from_format_2(manifest, path_of(folder, manifest["files"]["users.parquet"]))
    # The release that began format 3 kept an older version's own files as they were.
    for fields in (manifest, *manifest["other_versions"]):
        if manifest["format_version"] < 4:
            _from_format_3(fields)
        if fields["events"] is None or (fields["ranking"] and "questions" not in fields["ranking"]):
            # A damaged version is reported when it is loaded, and must not block the others.
            with suppress(OSError):
                convert(fields, _version_from_format_2)
    return converted


def upgraded(files: dict[str, Content]) -> dict[str, Content]:
    """Converts those of a version's files that can't be mapped, as up to format 3.

    That takes a pass over the log, so it waits until the version is used.
    """
    if "histories.parquet" not in files:
        return files
    files = dict(files)
    for name in TABLES:
        if f"{name}.parquet" in files:
            events = read_events(files.pop(f"{name}.parquet"))
            files[f"{name}.safetensors"] = as_safetensors(events_arrays(events))
    if INTERESTS in files:
        users = read_ids(files["users.parquet"], "user_id")
        interests = StoredInterests.of(users, arrays_in(files[INTERESTS])["interests"])
        files[INTERESTS] = as_safetensors(interests.to_stored())
    return files


def _from_format_1(manifest: Manifest, read: Callable[[str], Content]) -> dict[str, bytes]:
    """Adds times, kinds, the ranking and attributes, and returns the files that change."""
    for name in ("config", "requested"):
        manifest[name] |= {"title_words": False, "unordered_baskets": False}
    manifest |= {
        "clock": ["none", "ns"],
        "newest": None,
        "kinds": [],
        "learned_kinds": 0,
        "target_events": [],
        "ranking": None,
        "notes": {},
    }

    # Format 1 counts each user's learned clicks, where later formats mark each event.
    old = read_table(read("histories.parquet"))
    clicks = old["clicks"].combine_chunks()
    lengths = clicks.value_lengths().to_numpy()
    histories = Sequences.from_lengths(clicks.flatten().to_numpy(), lengths)
    waiting = lengths - old["learned"].to_numpy()
    is_learned = histories.ages() >= waiting[histories.rows()]
    marks = (UNTIMED | LEARNED * is_learned).astype(np.uint8)
    columns = {"items": clicks, "marks": pa.LargeListArray.from_arrays(histories.offsets, marks)}

    items = read_table(read("items.parquet"))
    attributes = {"item_id": items["item_id"]}
    for name, column in zip(items.column_names[1:], items.columns[1:], strict=True):
        # A feature called `available` withdrew nothing in format 1.
        if column.type in (CATEGORIES, NUMBER, TITLE) and name.lower() != "available":
            attributes[name] = pc.binary_join(column, "|") if column.type == CATEGORIES else column

    weights = arrays_in(read("weights.safetensors"))
    weights["items.lengths"] = np.ones(manifest["catalogue"], np.float32)
    return {
        "histories.parquet": _as_parquet(pa.table(columns)),
        ATTRIBUTES: _as_parquet(pa.table(attributes)),
        "weights.safetensors": as_safetensors(weights),
    }


def _from_format_2(manifest: Manifest, any_file: Path) -> None:
    """Makes the folder's one model its version 1, which was trained without a warm start."""
    identity = digest_of(manifest)[:16]
    manifest["config"]["warm_start"] = False
    manifest |= {
        "version": 1,
        "parent": None,
        "training_id": identity,
        "state": identity,
        "saved_at": any_file.stat().st_mtime,
        "events": None,
        "negative_events": [],
        "keep_versions": None,
        "snapshot_cursor": {},
        "other_versions": [],
    }


def _from_format_3(fields: Manifest) -> None:
    """Adds what a version says about local time and about visitors, of whom it has none."""
    fields |= {"local_time": False, "expired": list(Expired())} | fields


def _version_from_format_2(fields: Manifest, read: Callable[[str], Content]) -> dict[str, bytes]:
    """Counts the events, and converts a ranking that has weights for "later" alone."""
    if fields["events"] is None:
        clicks = read_table(read("histories.parquet"), ["items"])[0]
        fields["events"] = len(clicks.combine_chunks().flatten())
    old = fields["ranking"]
    if not old or "questions" in old:
        return {}
    arrays = arrays_in(read("ranking.safetensors"))
    arrays["repeat_half_lives"] = old["span"] * _REPEAT_HALF_LIVES
    clock = Clock(*fields["clock"]).recognising(fields["newest"] or LONG_AGO)
    later = {"personal": old["weights"], "guest": old["cold_weights"], "examples": _EXAMPLES}
    fields["ranking"] = {
        "span": old["span"],
        "day": clock.day or old["span"] / ASSUMED_DAYS,
        "questions": {"later": later},
        "changed_events": 0,
    }
    return {"ranking.safetensors": as_safetensors(arrays)}


# Live events that are not in the store yet.


def has_unmoved_events(folder: Path) -> bool:
    """Says whether a folder has live events that belong in its store."""
    return (folder / EVENTS).exists()


def copy_events(folder: Path, store: Store) -> None:
    """Gives a store those events. It may be repeated."""
    store.import_events(*_waiting_events(folder))


def move_events(folder: Path, store: Store) -> None:
    """Does what `copy_events` does, and then deletes their file."""
    if has_unmoved_events(folder):
        copy_events(folder, store)
        for path in sorted(folder.glob(f"{EVENTS}*")):
            path.unlink(missing_ok=True)


def with_unmoved_events(engine: Engine, folder: Path) -> Engine:
    """Gives an engine those events, without writing anything."""
    events, keys = _waiting_events(folder)
    if not len(events):
        return engine
    imported = dict(engine.notes.imported)
    engine = apply(engine, Batch(without_imported(events, keys, imported)))
    for writer, number in map(_origin, keys):
        imported[writer] = max(number, imported.get(writer, 0))
    return replace(engine, notes=replace(engine.notes, imported=imported))


def without_imported(
    events: Events, keys: Sequence[str | None], imported: dict[str, int]
) -> Events:
    """Drops the events that a model with these `Notes.imported` took from their older file."""

    def is_held(key: str | None) -> bool:
        if not key or not key.startswith(IMPORTED):
            return False
        writer, number = _origin(key)
        return number <= imported.get(writer, 0)

    if not imported or not len(events):
        return events
    return events.take(~np.array(list(map(is_held, keys))))


def _origin(key: str) -> tuple[str, int]:
    writer, number = key.removeprefix(IMPORTED).split(":")
    return writer, int(number)


def _waiting_events(folder: Path) -> tuple[Events, list[str]]:
    """Returns the events in a folder's `events.sqlite` in order, and their repeat keys."""
    path = folder / EVENTS
    if not path.exists():
        return NO_EVENTS, []
    try:
        try:
            return _read_events(path)
        except sqlite3.OperationalError:
            if not path.exists():  # another process has just moved them to the store
                return NO_EVENTS, []
            # A write that was cut off must be rolled back, which a read-only folder doesn't allow.
            with tempfile.TemporaryDirectory() as scratch:
                for part in folder.glob(f"{EVENTS}*"):
                    shutil.copyfile(part, Path(scratch, part.name))
                return _read_events(Path(scratch, EVENTS))
    except (sqlite3.DatabaseError, OSError) as error:
        advice = "restore it, or delete it to go on without the events that wait in it"
        raise ModelError(f"{path} is damaged ({error}): {advice}") from error


def _read_events(path: Path) -> tuple[Events, list[str]]:
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as database:
        # A server that was killed as it first started leaves a file without tables.
        if database.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
            return NO_EVENTS, []
        columns = "user, item, time, copy IS NOT NULL, kind, writer || ':' || number"
        rows = database.execute(f"SELECT {columns} FROM events ORDER BY arrival").fetchall()
    if not rows:
        return NO_EVENTS, []
    users, items, times, own_times, kinds, origins = zip(*rows, strict=True)
    # Format 2 did not record when they arrived, and its server had refused the erased users.
    arrivals = [time.time()] * len(rows)
    events = Events.of_live(users, items, times, own_times, kinds=kinds, arrivals=arrivals)
    return events, [IMPORTED + origin for origin in origins]


def _as_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="none")
    return sink.getvalue().to_pybytes()
