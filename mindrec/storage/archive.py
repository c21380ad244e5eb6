"""A folder's archive: Parquet files of the events that have left its model. No server reads it.

New events join the last file until that is full. The manifest notes each file's period, so that an
update reads only the files that may hold its events already, as they do after a rollback.
"""

from collections.abc import Callable, Iterator
from io import BytesIO

import numpy as np
import pandas as pd

from mindrec.data import archived
from mindrec.data.clock import Clock
from mindrec.data.erasures import Erasures
from mindrec.data.events import moments_of
from mindrec.data.times import Time, is_later, listed
from mindrec.errors import warn
from mindrec.storage.folder import FolderChange, Manifest
from mindrec.storage.versions import Contents

ARCHIVE = "archive.parquet"
ROWS_PER_FILE = 500_000


def read_archive(contents: Contents) -> Iterator[pd.DataFrame]:
    """Yields the rows of each file, and raises `OSError` for a damaged one."""
    return (_read(contents, part) for part in contents.archive)


class ArchiveChange:
    """Changes the archive of a locked folder, whose contents are committed afterwards."""

    def __init__(self, change: FolderChange, contents: Contents) -> None:
        self._change = change
        self._contents = contents

    def add(self, rows: pd.DataFrame) -> None:
        """Adds the rows that it does not have yet."""
        parts = self._contents.archive
        if rows.empty:
            return
        first, last = _period(rows)
        may_overlap = [
            part
            for part in parts
            if not (is_later(first, part["last"]) or is_later(part["first"], last))
        ]
        column = _time_column(rows)
        held = [
            each[each[column].isin(rows[column].unique())]
            for each in map(self._read_if_intact, may_overlap)
            if each is not None and _are_alike(each, rows)
        ]
        if held:
            rows = rows[archived.unmatched(rows, pd.concat(held))]
        if rows.empty:
            return
        if parts and parts[-1]["rows"] < ROWS_PER_FILE:
            newest = self._read_if_intact(parts[-1])
            if newest is not None and _are_alike(newest, rows):
                rows = pd.concat([newest, archived.as_plain_text(rows)])
                parts.pop()
        starts = range(0, len(rows), ROWS_PER_FILE)
        parts += [self._written(rows.iloc[start : start + ROWS_PER_FILE]) for start in starts]

    def add_archive_of(self, source: Contents, erasures: Erasures) -> None:
        """Adds another folder's rows, except those of users whom only this one has forgotten."""
        held = {part["name"] for part in self._contents.archive}
        missing = erasures - source.erasures()
        for part in source.archive:
            if part["name"] not in held:
                self.add(archived.without_forgotten(_read(source, part), missing))

    def erase(self, erasures: Erasures) -> set[str]:
        """Deletes the rows of forgotten users, and returns those who had any."""
        found: set[str] = set()

        def are_others(rows: pd.DataFrame) -> np.ndarray:
            is_erased = archived.are_erased(rows, erasures)
            found.update(rows["user_id"][is_erased].unique())
            return ~is_erased

        self._keep(are_others, list(self._contents.archive))
        return found

    def delete_until(self, horizon: float | None, clock: Clock) -> None:
        """Deletes the rows up to a time on a clock, if one is given."""
        if horizon is None:
            return

        def are_later(rows: pd.DataFrame) -> np.ndarray:
            times = clock.read(rows)
            return np.ones(len(rows), bool) if times is None else times > horizon

        limit = clock.written(horizon)
        due = [part for part in self._contents.archive if not is_later(part["first"], limit)]
        self._keep(are_later, due)

    def _keep(self, choose: Callable[[pd.DataFrame], np.ndarray], parts: list[Manifest]) -> None:
        """Rewrites some files with the chosen rows. A damaged one may have others, so it goes."""
        archive = self._contents.archive
        for part in parts:
            place = archive.index(part)
            try:
                rows = _read(self._contents, part)
            except OSError as error:
                warn(f"a file of the archive is damaged ({error}), so it is deleted")
                del archive[place]
                continue
            is_kept = choose(rows)
            if not is_kept.any():
                del archive[place]
            elif not is_kept.all():
                archive[place] = self._written(rows[is_kept])

    def _read_if_intact(self, part: Manifest) -> pd.DataFrame | None:
        """Only warns of a damaged file, which must not stop the updates."""
        try:
            return _read(self._contents, part)
        except OSError as error:
            warn(f"a file of the archive is damaged ({error}): copy it from a backup")
            return None

    def _written(self, rows: pd.DataFrame) -> Manifest:
        plain = archived.as_plain_text(rows)
        entry = self._change.add(
            ARCHIVE, lambda path: plain.to_parquet(path, index=False, compression="zstd")
        )
        first, last = _period(rows)
        return {**entry, "rows": len(rows), "first": first, "last": last}


def _read(contents: Contents, part: Manifest) -> pd.DataFrame:
    return archived.as_plain_text(pd.read_parquet(BytesIO(contents.read(part))))


def _time_column(rows: pd.DataFrame) -> str:
    return "timestamp" if "timestamp" in rows else archived.RETIRED_AT


def _period(rows: pd.DataFrame) -> list[Time]:
    times = np.asarray(moments_of(pd.DataFrame({"timestamp": rows[_time_column(rows)]})))
    return listed(times[[times.argmin(), times.argmax()]])


def _are_alike(rows: pd.DataFrame, others: pd.DataFrame) -> bool:
    """Says whether two tables have the same type of times, which a new `fit` may have changed."""
    column = _time_column(rows)
    return column in others and rows[column].dtype == others[column].dtype
