"""Finds the new files of a watched folder. It only reads the folder, and the store keeps account.

That account saves reading a file again, and nothing depends on it: a model recognises the events
that it holds by their times or ids, and a file with neither gets ids here.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mindrec.data.clock import Clock
from mindrec.data.events import as_events
from mindrec.data.ids import as_data_errors
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.data.times import unix_unit
from mindrec.engine import Engine
from mindrec.errors import MindrecError, quote_values, warn
from mindrec.io.sources import DATA_SUFFIXES
from mindrec.storage.schedule import WatchedFile
from mindrec.system import printable
from mindrec.updates.learning import Files

log = logging.getLogger(__name__)

MAX_QUIET_SECONDS = 60.0
# Text that ends within a line has probably been cut off, so it must be quiet so much longer.
UNFINISHED_LINE_FACTOR = 30
# A reader can tell by itself whether one of these is whole.
_SELF_CHECKING = (".parquet", ".pq", ".json", ".xlsx", ".gz", ".bz2", ".xz", ".zip")
# So many rows without times, none of which is new to its user, were in the training log.
MIN_RECOGNISED_ROWS = 50


class Delivery(NamedTuple):
    """A file as it was when it was read, and its content."""

    file: WatchedFile
    content: Files


class Findings(NamedTuple):
    """What a look at the folder found.

    Attributes:
        deliveries: The files to learn, oldest first.
        others: The account of all other files: those that were dealt with, or can't be read.
    """

    deliveries: list[Delivery]
    others: list[WatchedFile]


@dataclass(frozen=True)
class Watch:
    """A folder into which files of events are put.

    Attributes:
        read: Reads a file, given the reader's options from training.
        quiet_seconds: For how long a file must not have changed, to count as whole.
    """

    folder: Path
    read: Callable[[Path, dict[str, Any] | None], Files]
    quiet_seconds: float = MAX_QUIET_SECONDS

    def wait_for_quiet(self) -> None:
        """Give the files that have only just come the time to count as whole."""
        ages = (time.time() - changed for _, _, changed in self._files())
        time.sleep(max(0, self.quiet_seconds - max(0, min(ages, default=self.quiet_seconds))))

    def look(self, known: list[WatchedFile], engine: Engine) -> Findings:
        """Read the files that are whole, and that are new or have changed since `known`."""
        if not self.folder.is_dir():
            missing = WatchedFile(".", 0, 0, problem=f"the folder {self.folder} is missing")
            return Findings([], [*(each for each in known if each.name != "."), missing])
        # A file that could not be read has no version, and is tried again: flags may have changed.
        done = {each[:3]: each for each in known if each.version is not None}
        findings = Findings([], [])
        for path, file, changed in sorted(self._files(), key=lambda each: each[1].modified):
            if file[:3] in done:
                findings.others.append(done[file[:3]])
                continue
            try:
                content = self._whole_content(path, file, changed, engine)
            except (MindrecError, OSError) as error:
                log.warning("%s", printable(f"{file.name} is left out: {error}"))
                findings.others.append(file._replace(problem=str(error)))
                continue
            if content is None:
                log.info("%s may still be being written, so it waits", file.name)
            else:
                findings.deliveries.append(Delivery(file, content))
        return findings

    def _whole_content(
        self, path: Path, file: WatchedFile, changed: float, engine: Engine
    ) -> Files | None:
        """Return a file's content, or None if more may be on its way."""
        quiet = self.quiet_seconds * (UNFINISHED_LINE_FACTOR if _ends_within_a_line(path) else 1)
        if time.time() - changed < quiet:
            return None
        content = self.read(path, engine.notes.reading)
        if self._described(path) != (file, changed):
            return None
        clock = engine.interactions.clock
        events = [_on_clock(frame, clock) for frame in content.events if len(frame)]
        events = [frame for frame in events if not _was_trained_on(frame, engine.interactions)]
        return content._replace(
            events=[_recognisable(frame, clock) for frame in events],
            impressions=[_on_clock(frame, clock) for frame in content.impressions],
        )

    def _files(self) -> Iterator[tuple[Path, WatchedFile, float]]:
        """Yield each file of data that is not empty, and the Unix time of its last change."""
        skipped = []
        for path in sorted(self.folder.rglob("*")):
            steps = path.relative_to(self.folder).parts
            if any(step.startswith((".", "_", "~$")) for step in steps) or not path.is_file():
                continue
            name = path.name.lower()
            if not name.endswith(DATA_SUFFIXES) or "readme" in name:
                skipped.append(path.name)
                continue
            with suppress(FileNotFoundError):
                file, changed = self._described(path)
                if file.size:
                    yield path, file, changed
        if skipped:
            warn(f"not read, since they don't look like data: {quote_values(skipped)}")

    def _described(self, path: Path) -> tuple[WatchedFile, float]:
        status = path.stat()
        name = printable(path.relative_to(self.folder))
        # A copy may be given an old time of modification while it grows, but not one of change.
        return WatchedFile(name, status.st_size, status.st_mtime_ns), status.st_ctime


def _ends_within_a_line(path: Path) -> bool:
    if path.name.lower().endswith(_SELF_CHECKING):
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4))
        return not file.read().rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 adds zeros


def _on_clock(frame: pd.DataFrame, clock: Clock) -> pd.DataFrame:
    """Turn Unix times into dates for a model that keeps dates, as an untrained one does."""
    if clock.kind != "dates" or "timestamp" not in frame or frame.empty:
        return frame
    times = frame["timestamp"]
    unit = unix_unit(times.median()) if times.dtype.kind in "iuf" else None
    if unit is None:
        return frame
    with as_data_errors("the times"):
        return frame.assign(timestamp=pd.to_datetime(times, unit=unit, utc=True))


def _has_no_identity(events: pd.DataFrame, clock: Clock) -> bool:
    """Say whether a model could not tell these events, if they came again, from new ones."""
    is_timed = "timestamp" in events and (clock.kind == "none" or clock.read(events) is not None)
    return not is_timed and "event_id" not in events


def _recognisable(events: pd.DataFrame, clock: Clock) -> pd.DataFrame:
    """Give each event without a time or an id a hash of the file's rows up to its own, as its id.

    So a copy of the file adds nothing, and a file that has grown adds only its new rows.
    """
    if not _has_no_identity(events, clock):
        return events
    rows = pd.util.hash_pandas_object(events.astype(str).reset_index(drop=True)).to_numpy()
    return events.assign(event_id=rows.cumsum().view(np.int64))


def _was_trained_on(events: pd.DataFrame, held: Interactions) -> bool:
    """Recognise a file without times or ids that came by way of `train`, and so got no ids."""
    if not _has_no_identity(events, held.clock) or len(events) < MIN_RECOGNISED_ROWS:
        return False
    events = as_events(events)
    users = held.users.codes(events["user_id"])
    items = held.items.codes(events["item_id"])
    if min(users.min(), items.min()) < 0:
        return False
    distinct, rows = np.unique(users, return_inverse=True)
    pairs = Sequences.from_pairs(rows, items, len(distinct))
    if not np.isin(pairs.keys(), held.histories.take(distinct).keys()).all():
        return False
    log.info("the model has every user and item of a file without times, so it is not added again")
    return True
