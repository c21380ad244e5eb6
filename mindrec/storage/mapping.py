"""Large files are mapped into memory, so opening one copies nothing and processes share its pages.

A mapped file that is deleted or renamed stays readable. One that is overwritten in place changes
under its readers, so a server maps copies.
"""

import json
import mmap
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import psutil
import safetensors.numpy
from filelock import FileLock

from mindrec.data.flattening import Arrays

# A smaller file is read, since every mapping keeps a file descriptor open.
MIN_MAPPED_BYTES = 2**20

Content = bytes | bytearray | memoryview | mmap.mmap

_DTYPES = {"BOOL": "?", "U8": "u1", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
_DTYPES |= {"U16": "<u2", "U32": "<u4", "U64": "<u8", "F16": "<f2", "F32": "<f4", "F64": "<f8"}


def content_of(path: Path) -> Content:
    """Returns a file's content. It is writable, for torch, but no write reaches the file."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < MIN_MAPPED_BYTES:
            return _read(file)
        return _open_large(file)


def use_copies(lock: Path | None) -> None:
    """Has this process copy large files into memory from now on, so that nothing can harm it.

    A file of a running server may be overwritten by `cp`, or deleted on a network disk by another
    machine. Either would kill a process that has mapped it.

    Args:
        lock: On Linux, the children of one process that give the same file here share one copy.
    """
    global _open_large
    _open_large = partial(_shared_copy, lock) if lock and sys.platform == "linux" else _read


def _read(file: BinaryIO) -> Content:
    # Unlike a bytearray's, this memory is not filled first, which would hold up other threads.
    return np.fromfile(file, np.uint8).data


def _mapped(file: BinaryIO) -> Content:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


_open_large: Callable[[BinaryIO], Content] = _mapped


def _shared_copy(lock: Path, file: BinaryIO) -> Content:
    """Maps a copy that is on no disk, and is gone once no process maps it."""
    status = os.fstat(file.fileno())
    name = f"{Path(file.name).name}-{status.st_ino}-{status.st_ctime_ns}-{status.st_size}"
    with FileLock(lock):
        for sibling in psutil.Process(os.getppid()).children():
            with suppress(OSError):  # it has just ended, or has let go of its copy
                if (content := _copy_held_by(sibling.pid, name)) is not None:
                    return content
        # Others find it by the descriptor that the mapping keeps.
        with os.fdopen(os.memfd_create(name), "w+b") as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            return _mapped(copy) if copy.tell() else b""


def _copy_held_by(process: int, name: str) -> Content | None:
    def is_the_copy(descriptor: Path) -> bool:
        # Unlike `readlink`, this passes over a descriptor that was closed a moment ago.
        return os.path.realpath(descriptor) == f"/memfd:{name} (deleted)"

    for descriptor in filter(is_the_copy, Path(f"/proc/{process}/fd").iterdir()):
        # The number may be reused at any moment. Closing another file, such as the store, would
        # drop this process's locks on it, unless it was opened only as a path.
        held = os.open(descriptor, os.O_PATH)
        try:
            own = Path(f"/proc/self/fd/{held}")
            if is_the_copy(own):
                with own.open("rb") as copy:
                    return _mapped(copy)
        finally:
            os.close(held)
    return None


def as_safetensors(arrays: Arrays) -> bytes:
    """Returns the content of a safetensors file with these arrays."""
    return safetensors.numpy.save(
        {name: np.asarray(each, order="C") for name, each in arrays.items()}
    )


def arrays_in(content: Content) -> Arrays:
    """Returns the arrays of a safetensors file as views of it. The library's reader copies them."""
    if isinstance(content, bytes):
        content = bytearray(content)
    data = memoryview(content)
    start = 8 + int.from_bytes(content[:8], "little")
    arrays = {}
    for name, layout in json.loads(bytes(content[8:start])).items():
        first, end = layout["data_offsets"]
        # Not a slice of one array for the whole file, which scipy would copy to save memory.
        values = np.frombuffer(data[start + first : start + end], _DTYPES[layout["dtype"]])
        arrays[name] = values.reshape(layout["shape"])
    return arrays
