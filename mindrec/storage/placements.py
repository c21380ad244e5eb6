"""Changing placements in a store, reading their history, and undoing changes.

A change never alters a revision, but adds the next. Of two writers who start from the same one,
the store takes only the first.
"""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd

from mindrec.data.placements import Placement, in_use, newest_revision
from mindrec.errors import (
    ConfigError,
    PlacementConflictError,
    UnknownPlacementError,
    warn,
)
from mindrec.storage.facts import ModelPath, open_store
from mindrec.storage.folder import model_folder
from mindrec.storage.store import Store
from mindrec.storage.versions import Contents, read_contents


def set_placements(
    store: Store, changes: Mapping[str, dict[str, Any] | None], based_on: Mapping[str, int]
) -> list[Placement]:
    """Stores checked settings, or None to delete, for all of some placements or for none.

    Args:
        based_on: For any of them, the revision that the change started from; 0 for a new one.

    Returns:
        The newest revision of each. Settings that are the same as before add none.
    """
    stored = store.placements()
    results = []
    for name, settings in changes.items():
        newest = newest_revision(stored, name)
        _require_unchanged(newest, based_on.get(name))
        if settings is None and newest.settings is None:
            raise UnknownPlacementError(name, [each.name for each in in_use(stored)])
        is_same = settings == newest.settings
        results.append(newest if is_same else newest.changed(settings, time.time()))
    store.add_placements([each for each in results if each is not stored.get(each.name)])
    return results


def undo(store: Store, name: str, based_on: int | None = None, to: int | None = None) -> Placement:
    """Adds a revision with the settings from before the last change, or with those of `to`."""
    history = history_of(store, name)
    newest = history[-1]
    _require_unchanged(newest, based_on)
    wanted = newest.undo_to if to is None else to
    if wanted is None:
        raise ConfigError(f"the placement {name!r} has no change left to undo")
    revisions = {0: Placement(name, None)} | {each.revision: each for each in history}
    if wanted not in revisions:
        raise ConfigError(
            f"the store has no revision {wanted!r:.20} of the placement {name!r}: "
            f"its history goes from {history[0].revision} to {newest.revision}"
        )
    restored = newest.changed(revisions[wanted].settings, time.time())
    if to is None:  # a further undo goes further back, and does not undo this one
        restored = replace(restored, undo_to=revisions[wanted].undo_to)
    store.add_placements([restored])
    return restored


def history_of(store: Store, name: str, known: Iterable[Placement] = ()) -> list[Placement]:
    """Returns a placement's revisions, oldest first.

    `known` are those of the folder's snapshot, for a store that has not been given them yet.
    """
    known = list(known)
    history = store.placement_history(name) or [each for each in known if each.name == name]
    if not history:
        every = {each.name: each for each in known} | store.placements()
        raise UnknownPlacementError(name, [each.name for each in in_use(every)])
    return history


def _require_unchanged(newest: Placement, based_on: int | None) -> None:
    is_new = based_on == 0 and newest.settings is None
    if based_on is not None and based_on != newest.revision and not is_new:
        raise PlacementConflictError(newest.name, newest.revision, based_on)


def save_placements(store: Store, held: Iterable[Placement], unsaved: list[Placement]) -> None:
    """Writes the changes that were made in Python, unless the store has later ones.

    The placements that a model merely `held` are written only where the store has never had them.
    """
    changed = {each.name for each in unsaved}
    stored = store.placements()
    lacking = [each for each in held if each.name not in changed and each.name not in stored]
    for placement in [*(each for each in lacking if each.settings is not None), *unsaved]:
        while not _is_saved(store, placement):
            pass


def _is_saved(store: Store, placement: Placement) -> bool:
    """Tries to put a revision after the store's newest, which another writer may get in before."""
    history = store.placement_history(placement.name)
    newest = history[-1] if history else Placement(placement.name, None)
    if placement.written <= newest.written:
        if all(each.written != placement.written for each in history):
            warn(
                f"the placement {placement.name!r} has been changed in the store since this model "
                f"set it, so it stays at revision {newest.revision}"
            )
        return True
    with suppress(PlacementConflictError):
        following = newest.changed(placement.settings, placement.written)
        store.add_placements([replace(following, written=placement.written)])
        return True
    return False


def placement_history(path: ModelPath, name: str, *, store: str | None = None) -> pd.DataFrame:
    """Lists every change of a placement in a model folder, oldest first.

    Args:
        path: The model folder.
        name: The placement's name. It may have been deleted.
        store: The URL of the store. By default the folder's own.

    Returns:
        A frame of `revision` (from 1), `time` (in UTC) and `settings`, which is None for a change
        that deleted the placement.

    Raises:
        ConfigError: If no placement has had this name.
        ModelError: If the folder holds no model, or its store can't be reached.
    """
    known = read_contents(model_folder(path), Contents.placements)
    with open_store(path, store) as opened:
        history = history_of(opened, name, known)
    rows = [(each.revision, each.time, each.settings) for each in history]
    return pd.DataFrame(rows, columns=["revision", "time", "settings"])


def undo_placement(
    path: ModelPath,
    name: str,
    *,
    to: int | None = None,
    based_on: int | None = None,
    store: str | None = None,
) -> int:
    """Undoes the last change of a placement in a model folder. Each further call goes further back.

    The undo is a revision of its own, so nothing is lost. Servers follow within about a second.

    Args:
        path: The model folder.
        name: The placement's name. It may have been deleted.
        to: Bring back the settings of this revision instead.
        based_on: Refuse if the newest revision is not this one.
        store: The URL of the store. By default the folder's own.

    Returns:
        The number of the new revision.

    Raises:
        ConfigError: If no placement has had this name, or there is no such revision.
        PlacementConflictError: If the placement has been changed since `based_on`.
        ModelError: If the folder holds no model, or its store can't be reached.
    """
    with open_store(path, store, write=True) as opened:
        return undo(opened, name, based_on, to).revision
