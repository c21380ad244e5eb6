"""Loads a version with the store applied, and saves a model without losing the folder's facts."""

import time
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mindrec.data import cells
from mindrec.data.archived import left_behind, without_forgotten
from mindrec.data.attributes import Attributes
from mindrec.data.batch import NO_EVENTS, Batch, Events
from mindrec.data.erasures import Erasures
from mindrec.data.forgetting import covering, later_events
from mindrec.data.linking import links_of, severed_links
from mindrec.data.retention import Retention
from mindrec.data.times import Time, latest
from mindrec.engine import Engine
from mindrec.errors import ModelError, warn
from mindrec.limits import MIN_ITEM_OVERLAP, require_number
from mindrec.notes import Cursor, Position
from mindrec.state import apply
from mindrec.storage import facts, migrations, model_files
from mindrec.storage.archive import ArchiveChange
from mindrec.storage.database import Address, StoreError
from mindrec.storage.facts import ModelPath, Url
from mindrec.storage.folder import (
    MANIFEST,
    STORE,
    STORE_RECORD,
    FolderChange,
    Manifest,
    change_of,
    has_model,
    model_folder,
    prepare_folder,
    remove_training_files,
    require_intact_mappings,
)
from mindrec.storage.model_files import INDEX, Stored
from mindrec.storage.placements import save_placements
from mindrec.storage.store import Store
from mindrec.storage.unsaved import Origin, Unsaved, random_id
from mindrec.storage.versions import (
    TESTED,
    Contents,
    contents_of,
    events_cursor,
    fit_id_of,
    read_contents,
)

MAX_KEPT_VERSIONS = 1000


class Saved(NamedTuple):
    """What a save did.

    Attributes:
        version: The number of the version that now serves.
        kept_items: For how many items the folder already had attributes.
        kept_events: How many live events the store holds.
        erased_users: How many of the model's users had been erased from the folder meanwhile.
    """

    version: int
    kept_items: int = 0
    kept_events: int = 0
    erased_users: int = 0


# Loading.


def load_model(
    path: ModelPath,
    device: torch.device,
    index: str | None = None,
    store: Store | Url = None,
    version: int | str | None = None,
) -> tuple[Stored, Unsaved]:
    """Loads a kept version, by default the serving one, with the store's facts applied.

    `store` may be an open store of another folder, as for a challenger.
    """
    folder = model_folder(path)
    is_tested = version == TESTED

    def read(contents: Contents) -> tuple[Contents, Manifest, Stored]:
        fields = contents.tested() if is_tested else contents.version(version)
        files = contents.files_of(fields)
        snapshot = contents.attributes(), contents.erasures()
        stored = model_files.read_version(fields, files, *snapshot, device)
        engine = apply(stored.engine, Batch(placements=contents.placements()))
        log = engine.interactions.with_retention(contents.retention)
        engine = replace(engine, interactions=log)
        kind = index or stored.index_kind
        stored = Stored(engine.indexed(kind, files.get(INDEX)), stored.requested, kind)
        return contents, fields, stored

    contents, fields, stored = read_contents(folder, read)
    if not (folder / MANIFEST).exists():
        warn(
            f"{folder / MANIFEST} is lost, so its copy was used: save the model there to repair "
            "the folder"
        )
    position = Position(events_cursor(fields), contents.snapshot_cursor)
    number = fields["version"]
    saved_at = contents.version(number)["saved_at"]
    notes = replace(stored.engine.notes, position=position, version=number, saved_at=saved_at)
    engine = migrations.with_unmoved_events(replace(stored.engine, notes=notes), folder)

    def applied(engine: Engine, source: Store) -> Engine:
        changes = source.changes_since(engine.notes.position, events=not is_tested)
        # A save that was cut off may have left erasures that the snapshot's cursor has passed.
        erasures = source.erasures()
        return facts.apply_changes(engine, changes, erasures=erasures, reached=contents.newest())

    with (
        nullcontext(store) if isinstance(store, Store) else facts.open_store(folder, store) as main
    ):
        # A folder's own facts count until the first write moves them to the given store.
        if main.place != folder and not (folder / STORE_RECORD).exists():
            with Store(folder) as own:
                engine = applied(engine, own)
        engine = applied(engine, main)
    if engine.notes.missed and not is_tested:
        warn(
            f"version {fields['version']} of {folder} is too old for its store, which has pruned "
            "live events that the version lacks: use a newer copy of the folder"
        )
    if is_tested:
        # It is no version, so a save must not take it for one.
        return stored._replace(engine=engine), Unsaved(training_id=random_id())
    state = Unsaved(
        is_changed=stored.index_kind != fields["index"],
        training_id=fields["training_id"],
        origin=Origin(folder.resolve(), fields["version"], fields["state"]),
        folder=folder.resolve(),
        owns_archive=True,
        address=main.place if isinstance(main.place, Address) else None,
    )
    return stored._replace(engine=engine), state


# Saving.


def save_model(
    path: ModelPath,
    stored: Stored,
    state: Unsaved,
    *,
    overwrite: bool = False,
    store: Url = None,
    keep_facts: bool = True,
    keep_versions: int | None = None,
    tested: Engine | None = None,
) -> tuple[Unsaved, Saved]:
    """Saves a model as the serving version; `Recommender.save` explains the arguments."""
    folder = model_folder(path)
    if keep_versions is not None:
        require_number("keep_versions", keep_versions, 1, MAX_KEPT_VERSIONS, whole=True)
    if state.origin is not None:
        require_intact_mappings(state.origin.folder)
    origin = state.origin if state.is_from(folder) else None
    if store is None and (origin or facts.records(folder, state.address)):
        store = state.address
    with facts.open_store(folder, store) as opened:
        opened.identity()  # an unreachable store is refused before anything is written
        prepare_folder(folder, overwrite=overwrite or origin is not None)
        with change_of(folder) as change:
            contents = intact_contents(folder, may_replace=overwrite or not keep_facts)
            save = _Save(change, opened, contents)
            save.contents.keep_versions = keep_versions or save.contents.keep_versions
            writes_version = not keep_facts or _needs_version(save, state, origin, overwrite)
            saved = save.run(stored, state, origin, writes_version, keep_facts, tested)
        is_forgetting = any(batch.erasures for batch in state.facts)
        _erase_from_challengers(folder, opened, save.erasures, is_forgetting=is_forgetting)
    if origin is None:
        address = opened.place if isinstance(opened.place, Address) else None
        return state.after_save_to(folder, address), saved
    if writes_version:
        origin = Origin(origin.folder, saved.version, save.contents.version()["state"])
    return state.after_save(origin), saved


def intact_contents(folder: Path, *, may_replace: bool) -> Contents:
    """Returns what a folder holds, and refuses one whose manifest or snapshot is damaged.

    With `may_replace` such a folder counts as empty, so a save drops its versions and its snapshot.
    """

    def verified(contents: Contents) -> Contents:
        for entry in contents.snapshot.values():
            contents.read(entry)
        return contents

    if has_model(folder):
        try:
            return read_contents(folder, verified)
        except ModelError as error:
            if not may_replace:
                raise ModelError(
                    f"{error}. Saving there would drop its versions: to do that all the same, "
                    "save with overwrite=True, or train with --start-afresh"
                ) from error
            warn(f"the model in {folder} is damaged, so its versions are replaced")
    return Contents.empty(folder)


def _needs_version(save: "_Save", state: Unsaved, origin: Origin | None, overwrite: bool) -> bool:
    """Says whether a save must write more than facts, and refuses one that would undo a change.

    Writing only facts leaves the live events waiting, so that a refused night can set them aside.
    """
    contents = save.contents
    if origin is None or not contents.versions:
        return True
    if contents.version()["state"] == origin.state:
        return state.is_changed or not save.is_intact(contents.version())
    if overwrite:
        return True
    if (state.facts or state.retention) and not state.is_changed:
        return False
    raise ModelError(
        f"{contents.folder} has changed since this model was loaded from it, and saving would undo "
        "that: load it again and repeat your changes, or save with overwrite=True"
    )


class _Save:
    """The steps of one change to a locked folder and its store.

    A SQLite store is only created once there is a fact that the first snapshot doesn't hold.
    """

    def __init__(self, change: FolderChange, store: Store, contents: Contents) -> None:
        self.change = change
        self.store = store
        self.contents = contents
        self.folder = change.folder
        self.had_model = bool(contents.versions)
        self.is_external = isinstance(store.place, Address)
        if (
            self.is_external
            or (self.folder / STORE).exists()
            or migrations.has_unmoved_events(self.folder)
        ):
            facts.prepare_store(self.folder, store)
        self.erasures = contents.erasures() | store.erasures()

    def run(
        self,
        stored: Stored,
        state: Unsaved,
        origin: Origin | None,
        writes_version: bool,
        keep_facts: bool,
        tested: Engine | None,
    ) -> Saved:
        """Saves a model. Erasures come first, so that no server can bring the users back."""
        log = stored.engine.interactions
        own = log.erasures.salted_like(self.erasures)
        # Events that the model was given before a `forget` are older than it, whatever their times.
        meanwhile = covering((self.erasures - own).made_after(state.events_since), log)
        self.erase(own | meanwhile, links_of(log))
        missing = self.erasures - own
        erased_users = len(later_events(log, missing)[0])
        engine = apply(stored.engine, Batch(erasures=missing))
        head = self.store.head()
        if writes_version:
            links = self.contents.serving_links()
            links = links if keep_facts else severed_links(links, Erasures())
            engine = apply(engine, Batch(links=links))
            if not keep_facts:
                engine = _at(engine, head)
            elif state.origin is None:
                engine = self._with_settled_events(engine)
            self._archive(engine, state, missing, keep_facts)
            self._add_version(stored._replace(engine=engine), state, origin)
            if tested is not None:
                self._add_tested(stored._replace(engine=tested), Batch(links=links))
        self.contents.retention |= state.retention
        saved = Saved(self.contents.serving, erased_users=erased_users)

        if keep_facts:
            attributes, kept_items = self._merge_attributes(stored.engine, state, origin)
            self._save_placements(stored.engine, state)
            events = self.store.counts({})["events"]
            self.commit(attributes)
            if writes_version and self.had_model:
                self._prune()
            return saved._replace(kept_items=kept_items, kept_events=events)

        self.contents.snapshot_cursor = head
        attributes = engine.rules.attributes
        if state.origin is None:
            # A new model starts with the attributes of the one before it, which are dropped too.
            attributes = cells.with_cells(Attributes(), state.cells)
        self._save_placements(stored.engine, state)
        self.commit(attributes)
        if self.store.identity():
            self.store.clear(head)
        if self.is_external:
            self.store.fill_cells(cells.all_cells(attributes))
        return saved

    def erase(self, erasures: Erasures, links: Events = NO_EVENTS) -> set[str]:
        """Erases users from the store, the versions and the archive, and returns those found.

        `links` are those of another model, which may know further visitors of theirs.
        """
        contents = self.contents
        new = (erasures - self.erasures).reaching(contents.erasure_time())
        # These include any that a killed process, or another copy of the folder, left in the store.
        unapplied = (self.erasures | new) - contents.erasures()
        if not unapplied:
            return set()
        versions = contents.models()
        known = [links, *map(contents.links_of, versions)]
        severed = Events.stack([NO_EVENTS, *(severed_links(each, unapplied) for each in known)])
        # The store is about to lose these, by which a version finds the users' anonymous events.
        logins = [self.store.logins_since(events_cursor(each), unapplied) for each in versions]
        found = self._record(new, severed)
        unapplied = self.erasures - contents.erasures()
        for fields, events in zip(versions, logins, strict=True):
            found |= self._erase_from_version(fields, unapplied, Batch(events, links=severed))
        found |= ArchiveChange(self.change, contents).erase(unapplied)
        self.store.wipe_deleted_rows()
        if found:
            remove_training_files(self.folder)
        return found

    def commit(self, attributes: Attributes | None) -> None:
        """Writes the snapshot, with these attributes or those that it has, and the manifest."""
        if self.contents.serving not in self.contents.versions:
            raise ModelError(
                f"the serving version of {self.folder} is damaged: restore it or roll back, and "
                "try again"
            )
        placements = {each.name: each for each in self.contents.placements()}
        placements |= self.store.placements()
        snapshot = attributes or Attributes(), self.erasures, placements.values()
        writers = model_files.snapshot_writers(*snapshot)
        if attributes is None:
            del writers[model_files.ATTRIBUTES]
        for name, write in writers.items():
            self.contents.snapshot[name] = self.change.add(name, write)
        in_use = {each.training_id for each in self.store.challengers() if each.in_use}
        self.contents.drop_old_versions(in_use)
        self.contents.commit(self.change)

    def is_intact(self, fields: Manifest) -> bool:
        """Says whether all files of a version are as they were written."""
        try:
            self.contents.files_of(fields)
        except OSError:
            return False
        return True

    def _record(self, erasures: Erasures, severed: Events = NO_EVENTS) -> set[str]:
        """Writes those erasures that are new to the store, and returns the users who had rows."""
        new = erasures - self.erasures
        found: set[str] = set()
        if new and (self.had_model or self.store.identity()):
            facts.prepare_store(self.folder, self.store)
            until: dict[str, Time] = {}
            visitors = severed.visitors.tolist() if severed.visitors else []
            for visitor, moment in zip(visitors, severed.listed_times(), strict=True):
                until[visitor] = latest([until.get(visitor), moment])
            new, found = self.store.erase(new, until)
        self.erasures |= new
        return found

    def _erase_from_version(self, fields: Manifest, erasures: Erasures, links: Batch) -> set[str]:
        """Rewrites a version without some users. `links` finds their anonymous events."""
        contents = self.contents
        has_links = len(links.events) or len(links.links)
        try:
            ids = contents.ids_of(fields, "user").ids
            found = {str(ids[place]) for place in erasures.find(ids)}
            stored = contents.bare_model(fields) if found or has_links else None
        except OSError as error:
            name = f"version {fields['version']}"
            if fields is not contents.versions.get(fields["version"]):
                name = f"the tested model of {name}"
            warn(f"{name} is damaged ({error}), so it is deleted")
            contents.delete(fields)
            return set()
        if stored is not None:
            # The index holds only items, so it is neither built nor changed.
            engine = apply(stored.engine, links)
            erasures = covering(erasures, engine.interactions)
            self._record(erasures)
            engine = apply(engine, Batch(erasures=erasures))
            index = {name: entry for name, entry in fields["files"].items() if name == INDEX}
            fields |= self._written(stored._replace(engine=engine))
            fields["files"] |= index
        return found

    def _archive(self, engine: Engine, state: Unsaved, missing: Erasures, keep_facts: bool) -> None:
        """Archives the events that a new version lacks. `missing` erasures are new to it."""
        contents = self.contents
        archive = ArchiveChange(self.change, contents)
        log = engine.interactions
        source = state.folder if state.owns_archive else None
        if not keep_facts:
            contents.archive = []
        elif source and source != self.folder.resolve() and has_model(source):
            read_contents(source, lambda held: self._take_along(held, archive))
        if keep_facts and not state.is_from(self.folder):
            self._archive_left_behind(engine, archive)
        for rows in state.retired:
            archive.add(without_forgotten(rows, missing))
        retention = Retention().changed(contents.retention | state.retention)
        archive.delete_until(retention.deletion_time(log.clock, log.newest), log.clock)

    def _archive_left_behind(self, engine: Engine, archive: ArchiveChange) -> None:
        """Archives the serving version's events that a model of another `fit` lacks.

        If that version can't be read, the newest one that can stands in for it.
        """
        contents = self.contents
        for fields in contents.serving_first():
            if fit_id_of(fields) == engine.notes.fit_id:
                return
            try:
                old = contents.bare_model(fields).engine
            except (OSError, ModelError):
                continue
            archive.add(left_behind(old.interactions, engine.interactions))
            return

    def _take_along(self, source: Contents, archive: ArchiveChange) -> None:
        """Copies the archive of a model's own folder, and to a new folder its retention too."""
        archive.add_archive_of(source, self.erasures)
        if not self.had_model:
            self.contents.retention = source.retention

    def _with_settled_events(self, engine: Engine) -> Engine:
        """Gives a newly fitted model the live events that the folder has already accepted.

        The newer ones go on waiting, so that the check of the next update can still refuse them.
        """
        serving = self.contents.versions.get(self.contents.serving)
        until = self.store.settled_revision(events_cursor(serving) if serving else {})
        changes = self.store.changes_since(Position({}, self.store.head()), until=until)
        return facts.apply_changes(engine, changes, cells=(), erasures=Erasures())

    def _add_version(self, stored: Stored, state: Unsaved, origin: Origin | None) -> None:
        """Makes a model the serving version. It replaces any version of the same training."""
        contents = self.contents
        fields: Manifest = {
            "version": max(contents.versions, default=contents.serving) + 1,
            "parent": origin.version if origin else contents.serving or None,
            "training_id": state.training_id,
            "saved_at": time.time(),
        }
        for kept in contents.versions.values():
            if kept["training_id"] == state.training_id:
                fields = kept
        fields |= self._written(stored)
        fields["state"] = random_id()
        contents.versions[fields["version"]] = fields
        contents.serving = fields["version"]

    def _add_tested(self, stored: Stored, links: Batch) -> None:
        """Keeps a tested model with the serving version. `links` find erased users' visitors."""
        engine = apply(stored.engine, links)
        missing = self.erasures - engine.interactions.erasures.salted_like(self.erasures)
        engine = apply(engine, Batch(erasures=missing))
        fields = self._written(stored._replace(engine=engine))
        self.contents.version()[TESTED] = fields | {"version": self.contents.serving}

    def _written(self, stored: Stored) -> Manifest:
        writers = model_files.version_writers(stored.engine)
        files = {name: self.change.add(name, write) for name, write in writers.items()}
        return model_files.version_fields(stored) | {"files": files}

    def _merge_attributes(
        self, engine: Engine, state: Unsaved, origin: Origin | None
    ) -> tuple[Attributes, int]:
        """Writes a model's attributes to the store.

        Returns:
            All attributes that the folder then has, and for how many items it had some before.
        """
        own = engine.rules.attributes
        if not self.had_model and not self.store.identity():
            self.contents.snapshot_cursor = engine.notes.position.snapshot
            return own, 0
        before = self._caught_up(self.contents.attributes())
        if origin is None:
            self._warn_of_other_items(engine, before)
        changes = state.cells
        if origin is None or not self.had_model:
            # What the model was loaded with replaces the snapshot's values, and no stored row.
            changes = [*cells.all_cells(own, written=0), *changes]
        changes = cells.to_write(changes, before)
        if changes:
            facts.prepare_store(self.folder, self.store)
            self.store.set_cells(changes)
        return self._caught_up(before), len(before.items)

    def _save_placements(self, engine: Engine, state: Unsaved) -> None:
        in_folder = {each.name for each in self.contents.placements()}
        held = [each for each in engine.placements.values() if each.name not in in_folder]
        if held or state.placements:
            facts.prepare_store(self.folder, self.store)
            save_placements(self.store, held, state.placements)

    def _caught_up(self, attributes: Attributes) -> Attributes:
        position = Position({}, self.contents.snapshot_cursor)
        changes = self.store.changes_since(position, events=False)
        self.contents.snapshot_cursor = changes.position.snapshot
        return cells.with_cells(attributes, changes.batch.cells)

    def _warn_of_other_items(self, engine: Engine, kept: Attributes) -> None:
        items = engine.interactions.items
        shared = int((kept.items.codes(items.ids) >= 0).sum()) if len(kept.items) else 0
        if shared < MIN_ITEM_OVERLAP * min(len(items), len(kept.items)):
            warn(
                f"{self.folder} keeps attributes of {len(kept.items):,} items, and this model has "
                f"only {shared:,} of them: if they are another catalogue's, drop them with "
                "--start-afresh, or save with keep_facts=False"
            )

    def _prune(self) -> None:
        try:
            if self.store.identity():
                self.store.prune([events_cursor(each) for each in self.contents.versions.values()])
        except StoreError as error:
            warn(f"the model is saved, and the next save will delete old live events: {error}")


def _at(engine: Engine, cursor: Cursor) -> Engine:
    """Marks the store's events up to a cursor as not wanted by this engine."""
    position = engine.notes.position
    position = position._replace(events=position.events | cursor)
    return replace(engine, notes=replace(engine.notes, position=position))


# Changing a folder without a model in memory.


def forget_users(path: ModelPath, users: Iterable[Any], store: Url = None) -> int:
    """Erases users from a folder's versions, its store and its challengers.

    An id that none of them holds is erased too, because its events may be in the next file.

    Returns:
        How many of the users were found.
    """
    folder = model_folder(path)
    contents_of(folder)
    with facts.open_store(folder, store) as opened:
        found, erasures = erase_in(folder, opened, Erasures.of_users(users, None))
        return len(found | _erase_from_challengers(folder, opened, erasures, is_forgetting=True))


def erase_in(
    folder: Path, store: Store, erasures: Erasures, links: Events = NO_EVENTS
) -> tuple[set[str], Erasures]:
    """Erases users from one folder, and returns those found and all of the folder's erasures."""
    with change_of(folder) as change:
        save = _Save(change, store, contents_of(folder))
        found = save.erase(erasures.salted_like(save.erasures), links)
        save.commit(None)
    return found, save.erasures


def _erase_from_challengers(
    main: Path, store: Store, erasures: Erasures, *, is_forgetting: bool
) -> set[str]:
    """Applies erasures to the other folders on this machine that have been challengers.

    A folder that can't be changed fails the `forget` itself. Later saves only try again.
    """
    failures = []
    found: set[str] = set()
    folders = {each.folder for each in store.challengers()} if erasures else set()
    for folder in sorted(folders - {main.resolve()}):
        if not has_model(folder):
            continue
        try:
            if erasures - read_contents(folder, Contents.erasures):
                with facts.own_store(folder, store) as own:
                    found |= erase_in(folder, own, erasures)[0]
        except ModelError as error:
            failures.append(f"{folder}: {error}")
    if failures:
        message = f"forgotten users may remain in the files of a challenger, {'; '.join(failures)}"
        if is_forgetting:
            raise ModelError(f"{message}. Mend or delete that folder, and forget them again")
        warn(message)
    return found
