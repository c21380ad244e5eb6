"""Large files are mapped into memory, so opening one copies nothing and processes share its pages.

A mapped file that is deleted or renamed stays readable. One that is overwritten in place changes
under its readers.
"""

import json
import mmap
import os
from pathlib import Path

import numpy as np
import safetensors.numpy

from mindrec.data.flattening import Arrays

# A smaller file is read, since every mapping keeps a file descriptor open.
MIN_MAPPED_BYTES = 2**20

Content = bytes | bytearray | mmap.mmap

_DTYPES = {"BOOL": "?", "U8": "u1", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
_DTYPES |= {"U16": "<u2", "U32": "<u4", "U64": "<u8", "F16": "<f2", "F32": "<f4", "F64": "<f8"}


def content_of(path: Path) -> Content:
    """Returns a file's content. It is writable, for torch, but no write reaches the file."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < MIN_MAPPED_BYTES:
            return bytearray(file.read())
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def as_safetensors(arrays: Arrays) -> bytes:
    """Returns the content of a safetensors file with these arrays."""
    return safetensors.numpy.save(
        {name: np.asarray(each, order="C") for name, each in arrays.items()}
    )


def arrays_in(content: Content) -> Arrays:
    """Returns the arrays of a safetensors file as views of it. The library's reader copies them."""
    if isinstance(content, bytes):
        content = bytearray(content)
    data = np.frombuffer(content, np.uint8)
    start = 8 + int.from_bytes(content[:8], "little")
    arrays = {}
    for name, layout in json.loads(content[8:start]).items():
        first, end = layout["data_offsets"]
        values = data[start + first : start + end].view(_DTYPES[layout["dtype"]])
        arrays[name] = values.reshape(layout["shape"])
    return arrays
