"""Finds a folder's store, applies its facts to an engine, and changes them without a model."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from mindrec.data.cells import (
    Cells,
    all_cells,
    checked_cells,
    feature_cells,
    require_exact,
    with_retyped_columns,
)
from mindrec.data.erasures import Erasures
from mindrec.data.events import Dataset, as_timed_pairs
from mindrec.data.features import check_features
from mindrec.data.ids import as_id_list, canonical_text
from mindrec.data.linking import without_erased
from mindrec.data.placements import newest_revision
from mindrec.data.read_back import unstored_events
from mindrec.engine import Engine
from mindrec.errors import ModelError, PlacementConflictError
from mindrec.state import apply
from mindrec.storage import migrations
from mindrec.storage.database import Address, StoreError
from mindrec.storage.folder import (
    STORE,
    STORE_RECORD,
    changing,
    has_model,
    model_folder,
    write_text,
)
from mindrec.storage.records import Changes
from mindrec.storage.store import Store
from mindrec.storage.versions import Contents, contents_of, events_cursor, read_contents

STORE_VARIABLE = "MINDREC_STORE"
ModelPath = str | PathLike[str]
Url = str | Address | None


# Finding the store.


def open_store(path: ModelPath, url: Url = None, *, write: bool = False) -> Store:
    """Returns a folder's store.

    That is the one at `url`, or else at `MINDREC_STORE`, or else the one that the folder records,
    or else the SQLite file in it. A folder that records a store accepts no other.

    Args:
        write: Also call `prepare_store`. Without this, nothing is created.
    """
    folder = model_folder(path)
    record = _read_record(folder)
    url = url or os.environ.get(STORE_VARIABLE) or record.get("url")
    store = Store(_with_password(url) if url else folder)
    try:
        if record and store.identity() != record["id"]:
            raise StoreError(
                f"{store} does not hold the facts of {folder}, which were put in {record['url']}: "
                "name that store, or see `mindrec store --help` to move it or replace a lost one"
            )
        if write:
            contents_of(folder)  # so that a folder without a model gets no store
            prepare_store(folder, store)
    except BaseException:
        store.close()
        raise
    return store


def prepare_store(folder: Path, store: Store) -> None:
    """Creates a folder's store, and gives it the facts that so far only the folder holds."""
    if isinstance(store.place, Address) and not _read_record(folder):
        with changing(folder):
            if not _read_record(folder):  # another server may have been first
                _move(folder, Store(folder), store)
    store.create()
    migrations.move_events(folder, store)
    # The store must know every erasure, to refuse those users' old events.
    missing = _snapshot_erasures(folder) - store.erasures()
    if missing:
        store.erase(missing)
    # And every placement, so that the next change follows the newest revision.
    stored = store.placements()
    held = read_contents(folder, Contents.placements) if has_model(folder) else []
    lacking = [each for each in held if each.revision > newest_revision(stored, each.name).revision]
    if lacking:
        with suppress(PlacementConflictError):  # another process was first
            store.add_placements(lacking)


def own_store(folder: Path, beside: Store) -> Store:
    """Returns another folder's store, whatever `MINDREC_STORE` says. It may be `beside`."""
    record = _read_record(folder)
    if not record:
        return Store(folder)
    return Store(beside.place if record["id"] == beside.identity() else Address(record["url"]))


def records(folder: Path, url: Url) -> bool:
    """Says whether a folder records the store at this URL."""
    return url is not None and _read_record(folder).get("url") == str(url)


def move_store(path: ModelPath, url: str, *, lost: bool = False) -> str:
    """Moves a folder's facts to a PostgreSQL database, and returns its URL without the password.

    Args:
        lost: The recorded store is gone for good. The new one gets the attributes and erasures
            of the folder's last save.
    """
    folder = model_folder(path)
    contents_of(folder)
    with changing(folder), Store(_with_password(url)) as target:
        record = _read_record(folder)
        if not record:
            _move(folder, Store(folder), target)
        elif lost or target.identity() == record["id"]:
            _move(folder, None, target)
        else:
            _move(folder, Store(_with_password(record["url"])), target)
        prepare_store(folder, target)
        return str(target)


def _move(folder: Path, source: Store | None, target: Store) -> None:
    """Copies a folder's store and its snapshot of the attributes, and records the new store."""

    def record_the_target() -> None:
        record = {"url": str(target), "id": target.identity()}
        write_text(folder / STORE_RECORD, json.dumps(record, indent=2))

    if not os.access(folder, os.W_OK):
        raise ModelError(
            f"{folder} is read-only, so it can't record {target} as its store: "
            "move the store with `mindrec store --move-to` where the folder can be written"
        )
    target.create()
    if source is None or source.identity() is None:
        record_the_target()
    else:
        with source, source.moving_to(target):
            record_the_target()
    for path in folder.glob(f"{STORE}*"):
        path.unlink(missing_ok=True)
    # This can take minutes, so it comes last: servers may already write to the new store.
    if has_model(folder):
        target.fill_cells(all_cells(read_contents(folder, Contents.attributes)))


def _with_password(url: str | Address) -> Address:
    """Parses a URL, and takes its password from `MINDREC_STORE` if that names the same store."""
    address = url if isinstance(url, Address) else Address(url)
    variable = os.environ.get(STORE_VARIABLE)
    if variable and address.url.password is None and str(Address(variable)) == str(address):
        return Address(variable)
    return address


def _read_record(folder: Path) -> dict[str, str]:
    """Returns the `url` and `id` of the store that a folder records, or nothing."""
    path = folder / STORE_RECORD
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        return {"url": str(record["url"]), "id": record["id"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"{path} is damaged: restore it, or delete it and name the store"
        ) from error


def _snapshot_erasures(folder: Path) -> Erasures:
    return read_contents(folder, Contents.erasures) if has_model(folder) else Erasures()


# Applying the store to an engine.


def catch_up(engine: Engine, store: Store) -> Engine:
    """Returns the engine with all of the store's facts, or the same object if it has them."""
    return apply_changes(engine, store.changes_since(engine.notes.position))


def apply_changes(engine: Engine, changes: Changes, **instead: Any) -> Engine:
    """Applies what a store gained after an engine's position, and notes the new position.

    Args:
        **instead: Fields of `Batch` that replace the store's own.
    """
    notes = engine.notes
    events = migrations.without_imported(changes.batch.events, changes.keys, notes.imported)
    engine = apply(engine, replace(changes.batch, events=events, **instead))
    missed = notes.missed or changes.missed
    notes = replace(notes, position=changes.position, revision=changes.revision, missed=missed)
    return engine if notes == engine.notes else replace(engine, notes=notes)


# Changing facts without loading a model.


def set_items(
    path: ModelPath,
    frames: Iterable[pd.DataFrame],
    store: Store | Url = None,
    types: Mapping[str, str] | None = None,
) -> None:
    """Writes attributes to a folder's store, as `Recommender.set_items` would set them.

    It neither loads the model nor waits for an update. If a frame is refused, none is written.
    """
    if not isinstance(store, Store):
        with open_store(path, store, write=True) as opened:
            return set_items(path, frames, opened, types)
    folder = model_folder(path)
    known = read_contents(folder, Contents.attribute_types) | store.attribute_types()
    changes = checked_cells(frames, known, types)

    def in_snapshot(name: str) -> list[Cells]:
        every = all_cells(read_contents(folder, Contents.attributes))
        return [cells for cells in every if cells.name == name]

    require_exact(changes, known, in_snapshot)  # the store checks its own cells
    if types:
        changes = with_retyped_columns(changes, read_contents(folder, Contents.attributes))
    return store.set_cells(changes)


def require_storable(path: ModelPath, item_features: pd.DataFrame, store: Url = None) -> None:
    """Refuses features that a folder's attributes can't take, before a model is fitted for it."""
    folder = model_folder(path)
    if not has_model(folder):
        return
    with open_store(folder, store) as opened:
        known = read_contents(folder, Contents.attribute_types) | opened.attribute_types()
    with warnings.catch_warnings(action="ignore"):  # `fit` gives the same warnings
        feature_cells(check_features(item_features, "item_id"), known)


def drop_erased(path: ModelPath, data: Dataset, store: Url = None) -> Dataset:
    """Removes the users who were erased from a folder, before a new model is fitted for it."""
    folder = model_folder(path)
    with open_store(folder, store) as opened:
        erasures = _snapshot_erasures(folder) | opened.erasures()
    if not erasures:
        return data
    events = as_timed_pairs(data.events, "events")
    if has_model(folder):
        events = without_erased(events, read_contents(folder, Contents.serving_links))
    events = erasures.filter_events(events)
    if data.users is None:
        return data._replace(events=events)
    profiles = check_features(data.users, "user_id")
    profiles = erasures.filter_profiles(profiles, events["user_id"].unique())
    return data._replace(events=events, users=profiles)


def set_aside(path: ModelPath, engine: Engine | None = None, store: Url = None) -> int:
    """Sets aside the waiting live events that an engine holds, or all, and counts them.

    They then count in no server and no update, until `release_events`.
    """
    folder = model_folder(path)
    with changing(folder), open_store(folder, store, write=True) as opened:
        learned = events_cursor(contents_of(folder).version())
        tried = None if engine is None else engine.notes.position.events
        return opened.set_aside(learned, tried, migrations.IMPORTED)


def set_users_aside(path: ModelPath, engine: Engine, users: list[Any], store: Url = None) -> int:
    """Sets aside some users' waiting events, and counts them.

    Those that the engine has from a file are stored too, so that they can be released alike.
    """
    folder = model_folder(path)
    log = engine.interactions
    unstored = unstored_events(log, log.users.codes(users))
    with changing(folder), open_store(folder, store, write=True) as opened:
        learned = events_cursor(contents_of(folder).version())
        return opened.set_users_aside(learned, list(map(canonical_text, users)), unstored)


def release_events(
    path: ModelPath,
    *,
    without_users: Iterable[Any] = (),
    without_items: Iterable[Any] = (),
    store: Url = None,
) -> tuple[int, int]:
    """Lets the events that an update's check has set aside count again.

    Args:
        path: The model folder.
        without_users: The ids of users whose events are deleted instead.
        without_items: The same for items.
        store: The URL of the store. By default the folder's own.

    Returns:
        How many were released, and how many were deleted.

    Raises:
        DataError: If the ids are not a list.
        ModelError: If the folder holds no model, or its store can't be reached.
    """
    users = as_id_list(without_users, "without_users")
    items = as_id_list(without_items, "without_items")
    with open_store(path, store, write=True) as opened:
        return opened.release(map(canonical_text, users), map(canonical_text, items))


def drop_events(path: ModelPath, *, store: Url = None) -> int:
    """Deletes the events that an update's check has set aside.

    Args:
        path: The model folder.
        store: The URL of the store. By default the folder's own.

    Returns:
        How many were deleted.

    Raises:
        ModelError: If the folder holds no model, or its store can't be reached.
    """
    with open_store(path, store, write=True) as opened:
        return opened.drop_set_aside()


def describe_store(path: ModelPath, store: Url = None) -> dict[str, Any]:
    """Returns the `store`'s name and the figures of `Store.counts`, for the serving version."""
    folder = model_folder(path)
    contents = contents_of(folder)
    with open_store(folder, store) as opened:
        counts = opened.counts(events_cursor(contents.version()))
        counts["erasures"] = len(_snapshot_erasures(folder) | opened.erasures())
        return {"store": str(opened), **counts}


def hold_challenger(store: Store, path: ModelPath, version: int | None = None) -> None:
    """Tells the main store that a version is in use as a challenger. Repeat it while that lasts.

    The version and the events that it lacks are then not pruned, and `forget` reaches its folder.
    """
    folder = model_folder(path)
    fields = contents_of(folder).version(version)
    store.note_challenger(folder, fields["training_id"], events_cursor(fields))
