"""Zeroing the unused middle of SQLite's pages, where copies of deleted rows can remain.

`secure_delete` overwrites a deleted row, but not a copy that SQLite left behind when it once moved
the row to another page. `VACUUM` removes those, but holds off all writers while it rewrites the
whole file. SQLite never reads the space between a page's cell pointers and its cells, so that can
be zeroed in place. The layouts are those of https://www.sqlite.org/fileformat.html.
"""

import os
import struct
from collections.abc import Iterable
from pathlib import Path
from threading import Lock

# The size of a b-tree page's header, by the page's first byte.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
# Any other page begins with a page number, whose first byte is under 2 in a file of fewer pages.
MAX_PAGES = 2**25
_LOG_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24

# Closing any descriptor of a file drops all of this process's locks on it, SQLite's too. So each
# stays open until its file is deleted.
_descriptors: list[int] = []
_opening = Lock()


def zero_free_space(path: Path, pages: Iterable[int], page_bytes: int) -> None:
    """Zeroes these pages' unused space. The caller must keep SQLite from writing to the file."""
    file = _descriptor_of(path)
    for number in pages:
        start = (number - 1) * page_bytes
        page = os.pread(file, page_bytes, start)
        # The first page begins with the file's header, so it is passed over. It has no user's rows.
        if not page or page[0] not in _HEADER_BYTES:
            continue
        cells, first_cell = struct.unpack_from(">HH", page, 3)
        first_unused = _HEADER_BYTES[page[0]] + 2 * cells
        unused = page[first_unused : first_cell or page_bytes]
        if unused != bytes(len(unused)):
            os.pwrite(file, bytes(len(unused)), start + first_unused)
    os.fsync(file)


def logged_pages(path: Path, page_bytes: int) -> set[int]:
    """Returns the numbers of the pages that a database's write-ahead log has or has had."""
    with Path(f"{path}-wal").open("rb") as log:
        size = os.fstat(log.fileno()).st_size
        frames = range(_LOG_HEADER_BYTES, size, _FRAME_HEADER_BYTES + page_bytes)
        return {int.from_bytes(os.pread(log.fileno(), 4, start)) for start in frames} - {0}


def _descriptor_of(path: Path) -> int:
    with _opening:
        for file in [each for each in _descriptors if not os.fstat(each).st_nlink]:
            _descriptors.remove(file)
            os.close(file)
        for file in _descriptors:
            if os.path.samestat(os.fstat(file), path.stat()):
                return file
        _descriptors.append(os.open(path, os.O_RDWR))
        return _descriptors[-1]
