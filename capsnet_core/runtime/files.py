"""Writes that a kill or a full disk can't leave half done."""

import os
import pickle
import secrets
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from capsnet_core.runtime import SetupError

PARTIAL = ".partial"


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """Yield a fresh path in `folder`, whose file is removed on exit unless it was renamed."""
    path = folder / f"{secrets.token_hex(8)}{PARTIAL}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def publish(scratch: Path, path: Path) -> None:
    """Rename a finished file into place, durably."""
    sync(scratch)
    scratch.replace(path)
    sync(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds."""
    with scratch_file(path.parent) as scratch:
        yield scratch
        publish(scratch, path)


def require_writable(folder: Path) -> None:
    """Create `folder` and prove that it takes data, before any long work depends on it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        raise SetupError(
            f"can't write to {folder}: {error.strerror}; choose another folder"
        ) from error


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    """Write a checkpoint, so that `path` always holds either the old one or the new one."""
    import torch  # slow to import, and not needed by every command

    # Given a path, torch would report a full disk as a bare RuntimeError, and not as an OSError.
    with replacing(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            raise OSError(f"can't write the checkpoint {path}: is the disk full?") from error


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Read tensors and plain values only, after checking the checksums that torch.load ignores."""
    import torch

    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile("wrong checksum")
        return torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError) as error:
        raise SetupError(f"the checkpoint {path} is damaged: delete it to start over") from error
