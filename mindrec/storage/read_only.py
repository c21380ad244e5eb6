"""Reading a SQLite file in a folder that this process can't write, though another may."""

import sqlite3
import time
from pathlib import Path
from typing import NamedTuple

# Two writes within one tick of the kernel's clock leave a file with the same time of change.
TICK_SECONDS = 0.02


class _FileState(NamedTuple):
    inode: int
    size: int
    changed_ns: int


class ReadOnlyConnection(sqlite3.Connection):
    """A connection that creates neither the write-ahead log nor its index.

    While a writer has the file open, both exist, and SQLite's locks protect the reader. Otherwise
    it reads without locks, and its rows are right only if `is_overtaken` is still false afterwards.
    """

    def __init__(self, path: Path, timeout: float) -> None:
        self._paths = [path, Path(f"{path}-wal"), Path(f"{path}-shm")]
        self._states = self._look()
        _, log, index = self._states
        self._has_locks = bool(log and index)
        options = "mode=ro"
        if not self._has_locks:
            options += "&vfs=unix-none" if log else "&immutable=1"
            newest = max((state.changed_ns for state in self._states if state), default=0)
            if abs(time.time_ns() - newest) < TICK_SECONDS * 1e9:
                time.sleep(TICK_SECONDS)
        uri = f"{path.as_uri()}?{options}"
        super().__init__(uri, timeout, isolation_level=None, check_same_thread=False, uri=True)
        if log and not index:
            self.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the index in memory

    def is_overtaken(self, *, has_failed: bool = False) -> bool:
        """Says whether a writer may have spoiled what was read, or have caused its failure.

        A reader with locks fails if the last writer removes the log just before it begins.
        """
        return (has_failed or not self._has_locks) and self._look() != self._states

    def _look(self) -> list[_FileState | None]:
        """Looks at the file before its log, so that no write can be under way unseen."""
        return [_state_of(path) for path in self._paths]


def _state_of(path: Path) -> _FileState | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return _FileState(status.st_ino, status.st_size, status.st_mtime_ns)
