"""A folder of files that changes from one whole state to the next.

Each file is named by its hash, so writing new files disturbs none of the old ones, and versions
share those that are equal. The manifest, `model.json`, names the files. Replacing it is the one
step that switches, and only then are unused files removed. A copy of the manifest is stored like
any other file, so that losing it loses nothing.
"""

import hashlib
import json
import logging
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import xxhash
from filelock import FileLock

from mindrec.errors import ConfigError, ModelError, quote_values
from mindrec.storage.mapping import Content, content_of
from mindrec.system import (
    PARTIAL,
    publish,
    replacing,
    require_writable,
    scratch_file,
    setup_errors_as,
)
from mindrec.version import __version__

log = logging.getLogger(__name__)

FORMAT_VERSION = 4
MANIFEST = "model.json"
CHECKPOINTS = ("checkpoint.pt", "checkpoint-refit.pt")
REPORT = "report.html"
STORE = "store.sqlite"  # SQLite adds files whose names start with this
STORE_RECORD = "store.json"  # names the folder's store, if that is not the SQLite file
LOCK = ".lock"
_STORED_NAME = re.compile(r"[a-z_]+-[0-9a-f]{16}\.(parquet|safetensors|json|faiss)")
_SCRATCH_NAME = re.compile(r"[0-9a-f]{16}" + re.escape(PARTIAL))
# `Path` turns "//" into "/". A scheme of one letter would be a drive on Windows.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):[/\\]")

Manifest = dict[str, Any]
Entry = dict[str, str]  # a stored file's "name", and its hash by the name of one of `_HASHES`
Writer = Callable[[Path], object]  # writes a file's content to the given path
T = TypeVar("T")

# Every load checks every file, so new ones get a hash that is as fast as memory.
_HASH = "xxh128"
_HASHES: dict[str, Callable[..., Any]] = {_HASH: xxhash.xxh128, "sha256": hashlib.sha256}
# The files that this process has mapped and still uses.
_MAPPED: WeakKeyDictionary[mmap.mmap, tuple[Path, Entry]] = WeakKeyDictionary()


def model_folder(path: str | PathLike[str]) -> Path:
    """Returns the path of a model folder, and refuses a URL."""
    if not isinstance(path, str | PathLike):
        raise ConfigError(f"a model folder must be a path, not {type(path).__name__}")
    url = _URL.match(os.fspath(path))
    if url:
        # The rest of the URL is not shown, because it may hold a password.
        raise ConfigError(
            f"a model folder is local, and {url[1]}://... is a URL: use a path on this machine, "
            "and copy the folder from or to there"
        )
    return Path(path)


def prepare_folder(folder: Path, *, overwrite: bool = False) -> None:
    """Makes sure that saving to `folder` is possible, and would overwrite only a model."""
    with setup_errors_as(ModelError):
        require_writable(model_folder(folder))
    names = [entry.name for entry in folder.iterdir()]
    if MANIFEST in names:
        manifest = _parse(read_manifest_bytes(folder) or b"")
        if manifest is not None:
            _require_supported(manifest, folder)
            return
        if any(map(_STORED_NAME.fullmatch, names)):  # a model whose manifest is damaged
            return
    elif any(name.startswith("weights-") and _is_ours(name) for name in names):
        if overwrite:
            return
        # A first save that was killed leaves a scratch file. Without one, this was a whole model.
        if not any(map(_SCRATCH_NAME.fullmatch, names)):
            raise ModelError(
                f"{folder} holds a model whose {MANIFEST} is lost: load it and save it there to "
                "repair it, choose another folder, or save with overwrite=True"
            )
    expected = (LOCK, STORE_RECORD, *CHECKPOINTS)
    foreign = sorted(
        name for name in names if not (name in expected or name.startswith(STORE) or _is_ours(name))
    )
    if foreign:
        raise ModelError(
            f"{folder} is not a model folder and holds {quote_values(foreign, 3)}: "
            "choose an empty or new one"
        )


def changing(folder: Path, seconds: float = -1) -> AbstractContextManager[object]:
    """Locks a folder. Hold it from loading a model until saving it, so that changes take turns.

    It waits for ever, or for so many `seconds` and then raises `TimeoutError`.
    """
    return _lock(folder).acquire(seconds) if (folder / MANIFEST).exists() else nullcontext()


def has_model(folder: Path) -> bool:
    """Says whether a folder holds a manifest or a copy of one, intact or not."""
    return (folder / MANIFEST).exists() or _newest_copy(folder) is not None


def remove_training_files(folder: Path) -> None:
    """Deletes the report and the checkpoints, from which a forgotten user can't be taken out."""
    for name in (REPORT, *CHECKPOINTS):
        if (folder / name).exists():
            (folder / name).unlink(missing_ok=True)
            log.info("deleted %s, which may show a forgotten user's clicks", folder / name)


# Writing.


class FolderChange:
    """Adds files to a locked folder, and then switches to them."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder = folder
        self._scratch = scratch

    def add(self, name: str, write: Writer) -> Entry:
        """Writes a file such as "items.parquet" under a name that includes its hash."""
        with scratch_file(self.folder) as scratch:
            write(scratch)
            entry = entry_for(name, content_of(scratch))
            publish(scratch, self.folder / entry["name"])
        return entry

    def add_as(self, entry: Entry, content: Content) -> None:
        """Writes a file whose entry is already known."""
        with replacing(path_of(self.folder, entry)) as scratch:
            scratch.write_bytes(content)

    def commit(self, fields: Manifest, used: Iterable[Entry]) -> None:
        """Replaces the manifest, and removes the files that are not `used`."""
        manifest = {
            "format": "mindrec",
            "format_version": FORMAT_VERSION,
            "library_version": __version__,
            **fields,
        }
        raw = json.dumps(manifest | {"sha256": digest_of(manifest)}, indent=2).encode()
        copy = entry_for("manifest.json", raw)
        self.add_as(copy, raw)
        self._scratch.write_bytes(raw)
        publish(self._scratch, self.folder / MANIFEST)
        _remove_except(self.folder, {entry["name"] for entry in (*used, copy)})


@contextmanager
def change_of(folder: Path) -> Iterator[FolderChange]:
    """Locks a folder for one change. If that fails before it commits, its files are removed."""
    try:
        with _lock(folder):
            names_before = {entry.name for entry in folder.iterdir()}
            manifest_before = read_manifest_bytes(folder)
            try:
                with scratch_file(folder) as scratch:
                    scratch.touch()  # marks the folder as unfinished; see `prepare_folder`
                    yield FolderChange(folder, scratch)
            except BaseException:
                if read_manifest_bytes(folder) == manifest_before:
                    _remove_except(folder, names_before)
                raise
    except OSError as error:
        raise ModelError(
            f"could not save to {folder}: {error.strerror or error}; any earlier model is intact"
        ) from error


def write_text(path: Path, text: str) -> None:
    """Writes a small file that keeps its name, whole or not at all."""
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8")


# Reading.


def read_folder(folder: Path, read: Callable[[Manifest], T]) -> T:
    """Calls `read` with the verified manifest, and again if a save removes files under it."""
    while True:
        found = read_manifest_bytes(folder)
        try:
            return read(_verified_manifest(folder, found))
        except OSError as error:
            if read_manifest_bytes(folder) == found:
                raise ModelError(
                    f"the model at {folder} is damaged: {error}; restore it from a backup"
                ) from error


def read_file(folder: Path, entry: Entry) -> Content:
    """Returns a stored file's content, and raises `OSError` if that is not what was written."""
    content = content_of(path_of(folder, entry))
    if not _matches(content, entry):
        raise OSError(f"{entry['name']} does not match its hash")
    if isinstance(content, mmap.mmap):
        _MAPPED[content] = folder.resolve(), entry
    return content


def require_intact_mappings(folder: Path) -> None:
    """Refuses to go on with a model from this folder if a file has been damaged under it.

    A save would otherwise give the damage a valid hash.
    """
    for content, (source, entry) in list(_MAPPED.items()):
        # Reading past the end of a file that has been cut short would end the process.
        if source == folder and (content.size() < len(content) or not _matches(content, entry)):
            raise ModelError(
                f"{folder / entry['name']} has been damaged since the model was loaded, and the "
                "model reads from it: restore the file or roll back, and load the model again"
            )


def path_of(folder: Path, entry: Entry) -> Path:
    """Returns a stored file's path, which a manifest can't point outside the folder."""
    if not _STORED_NAME.fullmatch(entry["name"]):
        raise OSError(f"{entry['name']} is not the name of a stored file")
    return folder / entry["name"]


def entry_for(name: str, content: Content) -> Entry:
    """Returns the entry that a file would get."""
    digest = _HASHES[_HASH](content).hexdigest()
    return {"name": name.replace(".", f"-{digest[:16]}."), _HASH: digest}


def read_manifest_bytes(folder: Path) -> bytes | None:
    """Returns `model.json` as it is, or None if it can't be read."""
    try:
        return (folder / MANIFEST).read_bytes()
    except OSError:
        return None


def digest_of(manifest: Manifest) -> str:
    """Hashes a manifest's content."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _verified_manifest(folder: Path, found: bytes | None) -> Manifest:
    raw = _newest_copy(folder) if found is None else found
    if raw is None:
        raise ModelError(f"no model at {folder}: it has no readable {MANIFEST}")
    manifest = _parse(raw)
    if manifest is not None:
        _require_supported(manifest, folder)
        if manifest.pop("sha256", None) == digest_of(manifest):
            return manifest
    advice = "restore it from a backup"
    if found is not None and _newest_copy(folder):
        advice = "delete it, and the folder's copy of it is used"
    raise ModelError(f"{folder / MANIFEST} is damaged or not mindrec's: {advice}")


def _newest_copy(folder: Path) -> bytes | None:
    copies = [path for path in folder.glob("manifest-*.json") if _is_ours(path.name)]
    if not copies:
        return None
    try:
        return max(copies, key=lambda path: path.stat().st_mtime_ns).read_bytes()
    except OSError:
        return None


def _parse(raw: bytes) -> Manifest | None:
    try:
        manifest = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    is_ours = isinstance(manifest, dict) and manifest.get("format") == "mindrec"
    return manifest if is_ours and isinstance(manifest.get("format_version"), int) else None


def _require_supported(manifest: Manifest, folder: Path) -> None:
    version = manifest["format_version"]
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{folder} has format version {version}, newer than {FORMAT_VERSION}: upgrade mindrec"
        )


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.resolve() / LOCK, is_singleton=True)


def _matches(content: Content, entry: Entry) -> bool:
    name = next(name for name in _HASHES if name in entry)
    hashed = _HASHES[name]()
    hashed.update(content)  # which lets other threads run
    return bool(hashed.hexdigest() == entry[name])


def _is_ours(name: str) -> bool:
    return bool(_STORED_NAME.fullmatch(name) or _SCRATCH_NAME.fullmatch(name))


def _remove_except(folder: Path, kept: set[str]) -> None:
    for entry in folder.iterdir():
        if _is_ours(entry.name) and entry.name not in kept:
            entry.unlink(missing_ok=True)
