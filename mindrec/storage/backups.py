"""Copying a model folder to a backup, and restoring it without bringing forgotten users back."""

import os
import tempfile
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mindrec.data.batch import NO_EVENTS, Events
from mindrec.data.erasures import Erasures
from mindrec.errors import ModelError
from mindrec.storage import facts, migrations
from mindrec.storage.database import Address
from mindrec.storage.facts import ModelPath, Url
from mindrec.storage.folder import (
    REPORT,
    STORE,
    STORE_RECORD,
    FolderChange,
    change_of,
    changing,
    model_folder,
    prepare_folder,
)
from mindrec.storage.saving import erase_in
from mindrec.storage.store import Store
from mindrec.storage.versions import Contents, contents_of, read_contents


class Restored(NamedTuple):
    """What a restore did.

    Attributes:
        version: The version that serves now.
        erasures: How many erasures the backup lacked.
        kept_store: Whether the folder had a store, which it has kept.
    """

    version: int
    erasures: int
    kept_store: bool


class _Remains(NamedTuple):
    """What a restore takes from the folder that it replaces."""

    erasures: Erasures
    links: Events = NO_EVENTS
    retention: dict[str, str] | None = None


def back_up(path: ModelPath, destination: ModelPath, store: Url = None) -> None:
    """Copies a folder's versions, its archive and its store, as of one moment, to a new folder.

    The copy keeps its facts in SQLite, wherever the original has them. Servers may go on running.
    """
    folder = model_folder(path)
    target = model_folder(destination)
    contents_of(folder)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ModelError(f"{target} is not empty: back up to a new folder")
    with _locked_if_writable(folder), facts.open_store(folder, store) as given:
        _copy_folder(folder, given if (folder / STORE_RECORD).exists() else Store(folder), target)


def restore(
    path: ModelPath, backup: ModelPath, store: Url = None, *, lost: bool = False
) -> Restored:
    """Gives a folder the versions and the archive of a backup, less the users forgotten since.

    The folder keeps its store. If it has none, it gets the backup's. The backup does not change.

    Args:
        lost: Go on even if nothing is left that says who was forgotten.
    """
    folder = model_folder(path)
    source = model_folder(backup)
    held = contents_of(source).erasures()
    if source.resolve() == folder.resolve() or (source / STORE_RECORD).exists():
        raise ModelError(f"{source} is no backup of {folder}: `mindrec store --back-up` makes one")
    prepare_folder(folder, overwrite=True)
    with (
        change_of(folder) as change,
        facts.open_store(folder, store) as own,
        tempfile.TemporaryDirectory() as scratch,
        Store(Path(scratch)) as staged,
    ):
        has_store = own.identity() is not None
        remains = _remains_of(folder, own)
        if remains is None and not lost:
            raise ModelError(
                f"nothing in {folder} says who was forgotten since the backup, so they would come "
                "back: name its store if that is elsewhere, or add --lost and forget them again"
            )
        remains = remains or _Remains(Erasures())
        # The users are erased from a copy, so that the folder never holds them, even for a moment.
        with _locked_if_writable(source):
            _copy_folder(source, Store(source), Path(scratch))
        erase_in(Path(scratch), staged, remains.erasures, remains.links)
        contents = contents_of(Path(scratch))
        if remains.retention is not None:
            contents = replace(contents, retention=remains.retention)
        if not has_store:
            for left in folder.glob(f"{STORE}*"):
                left.unlink()  # the log of a deleted file would be applied to the new one
            staged.copy_to(own)
        _switch_to(contents, change)
        (folder / REPORT).unlink(missing_ok=True)
        if isinstance(own.place, Address) and not (folder / STORE_RECORD).exists():
            facts.prepare_store(folder, own)
    return Restored(contents.serving, len(remains.erasures - held), has_store)


def _remains_of(folder: Path, store: Store) -> _Remains | None:
    """Returns None if neither the folder's files nor its store can say who was forgotten."""

    def read(contents: Contents) -> _Remains:
        return _Remains(contents.erasures(), contents.serving_links(), contents.retention)

    stored = store.erasures()
    with suppress(ModelError):
        remains = read_contents(folder, read)
        return remains._replace(erasures=remains.erasures | stored)
    return _Remains(stored) if store.identity() else None


def _locked_if_writable(folder: Path) -> AbstractContextManager[object]:
    return changing(folder) if os.access(folder, os.W_OK) else nullcontext()


def _copy_folder(folder: Path, store: Store, target: Path) -> None:
    prepare_folder(target)
    with change_of(target) as change:
        with store, Store(target) as copy:
            store.copy_to(copy)
            migrations.copy_events(folder, copy)
        _switch_to(contents_of(folder), change)


def _switch_to(contents: Contents, change: FolderChange) -> None:
    """Copies another folder's files to a locked one, and commits them."""
    for entry in contents.entries():
        change.add_as(entry, contents.read(entry))
    contents.commit(change)
