"""Reads folders of older formats, by bringing each format to the next one in memory."""

import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors.numpy

from mindrec.data.features import CATEGORIES, NUMBER, TITLE
from mindrec.data.sequences import LEARNED, UNTIMED, Sequences
from mindrec.errors import ModelError
from mindrec.storage.folder import EVENTS, Manifest, digest_of, entry_for, path_of, read_file
from mindrec.storage.model_files import ATTRIBUTES, read_table
from mindrec.storage.records import LiveEvent

# The note in which a model has the number of the last event that it holds of each format 2 writer.
FORMAT_2_CURSOR = "live_events"


def migrate(folder: Path, manifest: Manifest) -> dict[str, bytes]:
    """Brings a manifest to the current format, in place, and writes nothing.

    Returns:
        The content of the files that it now names and the folder lacks, by stored name.
    """
    converted: dict[str, bytes] = {}
    if manifest["format_version"] < 2:
        files = _from_format_1(manifest, lambda name: read_file(folder, manifest["files"][name]))
        for name, content in files.items():
            manifest["files"][name] = entry_for(name, content)
            converted[manifest["files"][name]["name"]] = content
    if manifest["format_version"] < 3:
        _from_format_2(manifest, path_of(folder, manifest["files"]["users.parquet"]))
    return converted


def _from_format_1(manifest: Manifest, read: Callable[[str], bytes]) -> dict[str, bytes]:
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

    weights = safetensors.numpy.load(read("weights.safetensors"))
    weights["items.lengths"] = np.ones(manifest["catalogue"], np.float32)
    return {
        "histories.parquet": _as_parquet(pa.table(columns)),
        ATTRIBUTES: _as_parquet(pa.table(attributes)),
        "weights.safetensors": safetensors.numpy.save(weights),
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


def read_format_2_events(folder: Path) -> dict[tuple[str, int], LiveEvent]:
    """Returns the live events in a folder's `events.sqlite`, by writer and number, in order."""
    path = folder / EVENTS
    if not path.exists():
        return {}
    try:
        try:
            return _read_events(path)
        except sqlite3.OperationalError:
            if not path.exists():  # another process has just moved them to the store
                return {}
            # A write that was cut off must be rolled back, which a read-only folder doesn't allow.
            with tempfile.TemporaryDirectory() as scratch:
                for part in folder.glob(f"{EVENTS}*"):
                    shutil.copyfile(part, Path(scratch, part.name))
                return _read_events(Path(scratch, EVENTS))
    except (sqlite3.DatabaseError, OSError) as error:
        advice = "restore it, or delete it to go on without the events that wait in it"
        raise ModelError(f"{path} is damaged ({error}): {advice}") from error


def _read_events(path: Path) -> dict[tuple[str, int], LiveEvent]:
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as database:
        # A server that was killed as it first started leaves a file without tables.
        if database.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
            return {}
        rows = database.execute(
            "SELECT writer, number, user, item, time, kind, copy FROM events ORDER BY arrival"
        )
        return {
            (writer, number): LiveEvent(user, item, time, kind, own_time=copy is not None)
            for writer, number, user, item, time, kind, copy in rows
        }


def _as_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="none")
    return sink.getvalue().to_pybytes()
