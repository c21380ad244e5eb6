"""The versions that a folder keeps: listing them, and choosing the one that serves.

A *version* is what one `fit` or `update` produced. The manifest describes the serving version at
its top level, and the others in `other_versions`. All of them share one *snapshot* of the item
attributes, the placements and the erasures, which stands in for the store in a folder that was
copied without it.

A version from `train` also keeps the *tested* model, which has not learned the held-out events.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from mindrec.data.attributes import Attributes
from mindrec.data.batch import NO_EVENTS, Events
from mindrec.data.erasures import Erasures
from mindrec.data.ids import Vocabulary
from mindrec.data.linking import as_links
from mindrec.data.placements import Placement
from mindrec.data.times import Time, latest
from mindrec.errors import ConfigError, ModelError
from mindrec.notes import Cursor, Notes
from mindrec.storage import model_files
from mindrec.storage.folder import (
    Entry,
    FolderChange,
    Manifest,
    change_of,
    model_folder,
    path_of,
    read_file,
    read_folder,
)
from mindrec.storage.mapping import Content
from mindrec.storage.migrations import migrate, upgraded
from mindrec.storage.model_files import ATTRIBUTES, ERASURES, LINKS, PLACEMENTS, Stored, clock_of

KEPT_VERSIONS = 5
TESTED = "tested"
_FOLDER_FIELDS = (
    "format",
    "format_version",
    "library_version",
    "keep_versions",
    "snapshot_cursor",
    "other_versions",
    "retention",
    "archive",
)
T = TypeVar("T")


@dataclass
class Contents:
    """What a folder's manifest says, in the current format. A writer changes it, then commits it.

    Attributes:
        versions: Each version's fields, by its number.
        snapshot: The snapshot's files.
        snapshot_cursor: How far the snapshot has followed the store.
        keep_versions: How many versions to keep, or None for the default.
        converted: The files that only exist in memory, because the folder has an older format.
        retention: Those durations of its `Retention` that have been set, as text.
        archive: The files of its archive; see `mindrec.storage.archive`.
    """

    folder: Path
    versions: dict[int, Manifest]
    serving: int
    snapshot: dict[str, Entry]
    snapshot_cursor: Cursor
    keep_versions: int | None
    converted: dict[str, bytes]
    retention: dict[str, str] = field(default_factory=dict)
    archive: list[Manifest] = field(default_factory=list)

    @classmethod
    def empty(cls, folder: Path) -> "Contents":
        """Returns the contents of a folder without a model."""
        return cls(folder, {}, 0, {}, {}, None, {})

    @classmethod
    def of(cls, folder: Path, manifest: Manifest) -> "Contents":
        """Reads a verified manifest of any format."""
        converted = migrate(folder, manifest)
        serving = {name: value for name, value in manifest.items() if name not in _FOLDER_FIELDS}
        files = serving["files"]
        names = ATTRIBUTES, ERASURES, PLACEMENTS
        snapshot = {name: files.pop(name) for name in names if name in files}
        every = sorted([serving, *manifest["other_versions"]], key=lambda each: each["version"])
        return cls(
            folder,
            {each["version"]: each for each in every},
            serving["version"],
            snapshot,
            manifest["snapshot_cursor"],
            manifest["keep_versions"],
            converted,
            manifest.get("retention", {}),
            manifest.get("archive", []),
        )

    def commit(self, change: FolderChange) -> None:
        """Writes the manifest, which switches the folder to these contents."""
        used = self.entries()
        for entry in used:
            if entry["name"] in self.converted:
                change.add_as(entry, self.converted[entry["name"]])
        serving = self.versions[self.serving]
        fields = serving | {
            "files": serving["files"] | self.snapshot,
            "keep_versions": self.keep_versions,
            "snapshot_cursor": self.snapshot_cursor,
            "other_versions": [each for each in self.versions.values() if each is not serving],
            "retention": self.retention,
            "archive": self.archive,
        }
        change.commit(fields, used)

    def entries(self) -> list[Entry]:
        """Returns the files of the snapshot, of all versions and of the archive, each once."""
        groups = [self.snapshot, *(each["files"] for each in self.models())]
        entries = [*(each for files in groups for each in files.values()), *self.archive]
        return list({each["name"]: each for each in entries}.values())

    def serving_first(self) -> list[Manifest]:
        """Returns the serving version, and then its stand-ins in case of damage, newest first."""
        numbers = sorted(self.versions, key=lambda number: (number != self.serving, -number))
        return [self.versions[number] for number in numbers]

    def models(self) -> list[Manifest]:
        """Returns the fields of every version, and of every tested model."""
        versions = list(self.versions.values())
        return [*versions, *(each[TESTED] for each in versions if TESTED in each)]

    def tested(self) -> Manifest:
        """Returns the fields of the serving version's tested model."""
        serving = self.version()
        if TESTED not in serving:
            raise ConfigError(f"version {self.serving} of {self.folder} has no tested model")
        return serving[TESTED]

    def delete(self, fields: Manifest) -> None:
        """Removes a version, or only a tested model."""
        version = self.versions.get(fields["version"], {})
        if fields is version:
            del self.versions[fields["version"]]
        else:
            version.pop(TESTED, None)

    def version(self, number: Any = None) -> Manifest:
        """Returns the fields of a kept version, or of the serving one."""
        if number is None:
            return self.versions[self.serving]
        for kept, fields in self.versions.items():
            if str(kept) == str(number):
                return fields
        raise ConfigError(
            f"{self.folder} keeps no version {number!r:.40}, only "
            f"{', '.join(map(str, self.versions))}"
        )

    def read(self, entry: Entry) -> Content:
        """Returns a file's verified content."""
        return self.converted.get(entry["name"]) or read_file(self.folder, entry)

    def files_of(self, fields: Manifest) -> dict[str, Content]:
        """Returns the verified content of all files of a version."""
        return upgraded({name: self.read(entry) for name, entry in fields["files"].items()})

    def bare_model(self, fields: Manifest) -> Stored:
        """Reads a version as it was saved, on the CPU, without its index and without any facts."""
        files = self.files_of(fields)
        return model_files.read_version(
            fields, files, Attributes(), Erasures(), torch.device("cpu")
        )

    def ids_of(self, fields: Manifest, side: str) -> Vocabulary:
        """Returns a version's "user" or "item" ids."""
        return model_files.read_ids(self.read(fields["files"][f"{side}s.parquet"]), f"{side}_id")

    def links_of(self, fields: Manifest) -> Events:
        """Reads a version's links. A damaged version has none."""
        if LINKS not in fields["files"]:
            return NO_EVENTS
        with suppress(OSError):
            table = model_files.read_events(self.read(fields["files"][LINKS]))
            return as_links(table, self.ids_of(fields, "user"), clock_of(fields))
        return NO_EVENTS

    def serving_links(self) -> Events:
        """Reads the links of the version that serves, if there is one."""
        fields = self.versions.get(self.serving)
        return NO_EVENTS if fields is None else self.links_of(fields)

    def attributes(self) -> Attributes:
        """Returns the snapshot's attributes."""
        if ATTRIBUTES not in self.snapshot:
            return Attributes()
        return model_files.read_attributes(self.read(self.snapshot[ATTRIBUTES]))

    def attribute_types(self) -> dict[str, pa.DataType]:
        """Returns the types of the snapshot's attributes, without reading their values."""
        entry = self.snapshot[ATTRIBUTES]
        content = self.converted.get(entry["name"])
        source = pa.BufferReader(content) if content else path_of(self.folder, entry)
        try:
            schema = pq.read_schema(source)
        except pa.ArrowInvalid as error:
            raise OSError(f"{entry['name']} can't be read") from error
        columns = zip(schema.names[1:], schema.types[1:], strict=True)
        return {name: kind for name, kind in columns if name != model_files.ARRIVED}

    def erasures(self) -> Erasures:
        """Returns the snapshot's erasures, which every kept version obeys."""
        if ERASURES not in self.snapshot:
            return Erasures()
        return model_files.read_erasures(self.read(self.snapshot[ERASURES]))

    def placements(self) -> list[Placement]:
        """Returns the newest revision of each placement that the snapshot has."""
        if PLACEMENTS not in self.snapshot:
            return []
        content = self.read(self.snapshot[PLACEMENTS])
        return [Placement(**each) for each in json.loads(bytes(content))]

    def newest(self) -> Time:
        """Returns the latest time that the clock of any kept version has reached."""
        return latest(clock_of(each).written(each["newest"]) for each in self.versions.values())

    def erasure_time(self) -> Time:
        """Returns a time that covers the events of every kept version."""
        return latest(
            clock_of(each).erasure_time(each["newest"]) for each in self.versions.values()
        )

    def drop_old_versions(self, in_use: set[str]) -> None:
        """Keeps the newest versions, and those whose `training_id` is in use as a challenger.

        After a rollback, the serving version's parent counts as newer than the versions that
        were rolled back.
        """
        first = (self.serving, self.version()["parent"])
        by_worth = sorted(self.versions, key=lambda n: (n == self.serving, n in first, n))
        for number in by_worth[: -(self.keep_versions or KEPT_VERSIONS)]:
            if self.versions[number]["training_id"] not in in_use:
                del self.versions[number]


def read_contents(folder: Path, read: Callable[[Contents], T]) -> T:
    """Calls `read` with a folder's contents, and again if a save removes files under it."""
    return read_folder(folder, lambda manifest: read(Contents.of(folder, manifest)))


def contents_of(folder: Path) -> Contents:
    """Returns a folder's contents. Their files stay only while the folder is locked."""
    return read_contents(folder, lambda contents: contents)


def events_cursor(fields: Manifest) -> Cursor:
    """Returns how far a version has followed the store's events."""
    return Notes.from_json(fields["notes"]).position.events


def fit_id_of(fields: Manifest) -> str:
    """Returns the id of the `fit` that a version stems from."""
    return Notes.from_json(fields["notes"]).fit_id


def user_ids(path: str | PathLike[str]) -> Vocabulary:
    """Returns the users of the serving version, without loading it."""
    return read_contents(model_folder(path), lambda each: each.ids_of(each.version(), "user"))


def unknown_items(path: str | PathLike[str], ids: Any) -> int:
    """Counts the ids that are not in the serving version's catalogue, without loading it."""

    def count(contents: Contents) -> int:
        fields = contents.version()
        codes = contents.ids_of(fields, "item").codes(ids)
        return int(((codes < 0) | (codes >= fields["catalogue"])).sum())

    return read_contents(model_folder(path), count)


def versions(path: str | PathLike[str]) -> pd.DataFrame:
    """Lists the versions that a model folder keeps, oldest first.

    A version is what one `fit` or `update` produced. A folder keeps the last five, unless `save`
    was told another number.

    Args:
        path: The model folder.

    Returns:
        A row for each version, with these columns:

        - `version`: its number, which `rollback` takes.
        - `time`: when it was first saved, in UTC.
        - `events`: how many events it holds.
        - `newest_event`: the time of the newest one, as text; empty for a log without times.
        - `check`: what its check found.
        - `serving`: whether it is the one that `load` and the servers use.

    Raises:
        ModelError: If the folder holds no model, or a damaged one.
        ConfigError: If `path` is a URL.
    """

    def row(contents: Contents, fields: Manifest) -> dict[str, Any]:
        check = Notes.from_json(fields["notes"]).check
        return {
            "version": fields["version"],
            "time": _saved_at(fields),
            "events": fields["events"],
            "newest_event": _newest_event(fields) or "",
            "check": check["summary"] if check else "not checked",
            "serving": fields["version"] == contents.serving,
        }

    return read_contents(
        model_folder(path),
        lambda contents: pd.DataFrame([row(contents, each) for each in contents.versions.values()]),
    )


class Rollback(NamedTuple):
    """The result of `rollback`. As text, it says which files must be delivered again.

    Attributes:
        version: The version that serves now.
        previous: The version that served before.
        saved_at: When `version` was saved. It lacks the files that were delivered since.
        since: The time of its newest event, as text, or None for a log without times.
        until: The same for `previous`.
    """

    version: int
    previous: int
    saved_at: pd.Timestamp
    since: str | None
    until: str | None

    def __str__(self) -> str:
        if self.version == self.previous:
            return f"version {self.version} serves already"
        switched = f"version {self.version} serves now, instead of {self.previous}"
        if self.version > self.previous:
            return switched
        period = ""
        if self.since and self.until and self.since != self.until:
            period = f", with the events after {self.since} and up to {self.until}"
        return (
            f"{switched}. The next update needs the files that were delivered since "
            f"{self.saved_at:%Y-%m-%d %H:%M:%S} UTC again{period}. Live events, attributes and "
            "erasures are kept"
        )


def rollback(path: str | PathLike[str], to: int | str | None = None) -> Rollback:
    """Makes another kept version the one that serves.

    Running servers follow within seconds, and the next update builds on that version. No fact is
    undone: attributes, erasures and live events apply to it too. The other versions stay, so a
    second call with `to` undoes the first.

    Args:
        path: The model folder.
        to: A number from `versions`. By default, the version that served when the serving one
            was made.

    Returns:
        The two versions, and the period whose files the next update needs again. Print it.

    Raises:
        ConfigError: If the folder keeps no version `to`, or `path` is a URL.
        ModelError: If there is no earlier version, its files are damaged, or the folder can't be
            written.
    """
    folder = model_folder(path)
    contents_of(folder)  # so that a folder without a model gets no lock file
    with change_of(folder) as change:
        contents = contents_of(folder)
        previous = contents.version()
        target = contents.version(_version_before(contents) if to is None else to)
        if target is not previous:
            read_contents(folder, lambda each: each.files_of(target))
            contents.serving = target["version"]
            contents.commit(change)
    return Rollback(
        target["version"],
        previous["version"],
        _saved_at(target),
        _newest_event(target),
        _newest_event(previous),
    )


def _version_before(contents: Contents) -> int:
    parent = contents.version()["parent"]
    earlier = [number for number in contents.versions if number < contents.serving]
    if not earlier:
        raise ModelError(f"{contents.folder} keeps no version before {contents.serving}")
    return parent if parent in earlier else max(earlier)


def _saved_at(fields: Manifest) -> pd.Timestamp:
    return pd.Timestamp(int(fields["saved_at"]), unit="s", tz="UTC")


def _newest_event(fields: Manifest) -> str | None:
    return None if fields["newest"] is None else clock_of(fields).show(fields["newest"])
