"""Helpers for devices, files, downloads and command lines, shared with `capsnet_core`."""

from collections.abc import Iterator
from contextlib import contextmanager

from capsnet_core.runtime import SetupError
from capsnet_core.runtime.commands import Parser, between, printable, run_command
from capsnet_core.runtime.devices import choose_device, keeping_freed_memory, mixed_precision
from capsnet_core.runtime.downloads import DownloadError, cache_folder, download, open_wheel, sha256
from capsnet_core.runtime.files import (
    PARTIAL,
    load_checkpoint,
    publish,
    replacing,
    require_writable,
    save_checkpoint,
    scratch_file,
    sync,
)
from mindrec.errors import MindrecError

__all__ = [
    "PARTIAL",
    "DownloadError",
    "Parser",
    "SetupError",
    "between",
    "cache_folder",
    "choose_device",
    "download",
    "keeping_freed_memory",
    "load_checkpoint",
    "mixed_precision",
    "open_wheel",
    "printable",
    "publish",
    "replacing",
    "require_writable",
    "run_command",
    "save_checkpoint",
    "scratch_file",
    "setup_errors_as",
    "sha256",
    "sync",
]


@contextmanager
def setup_errors_as(kind: type[MindrecError]) -> Iterator[None]:
    """Raises any `SetupError` of capsnet_core again as `kind`, one of mindrec's own errors."""
    try:
        yield
    except SetupError as error:
        raise kind(str(error)) from error
