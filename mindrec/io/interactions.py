"""Reading a log into events, with an account of every row."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.events import Dataset, as_pairs, with_linked_users
from mindrec.data.ids import as_data_errors, canonical_text
from mindrec.data.meanings import is_impression_kind
from mindrec.errors import DataError, quote_values, warn
from mindrec.io import cells, clicks, event_kinds, guests
from mindrec.io.columns import ITEM_LISTS, Column, Table, named_column, plain
from mindrec.io.delimited import ABOVE_TABLE, BELOW_TABLE, CUT_OFF
from mindrec.io.equality import distinct_cells
from mindrec.io.filters import MAX_UNMATCHED, Condition, k_core
from mindrec.io.nested import unnest
from mindrec.io.roles import find_roles, title_position
from mindrec.io.tables import Source, read_tables, source_name
from mindrec.io.times import (
    holds_zones,
    is_cut,
    require_day_first,
    require_zones,
    times_and_order,
    with_serial_dates,
    with_time_of_day,
    with_zones,
)
from mindrec.limits import require_number

log = logging.getLogger(__name__)

Part = dict[str, pa.ChunkedArray]  # one file's events, by role
_PEOPLE = {"user", "visitor"}
# What a reader has found, and keeps for later logs beside the options that it was given.
FINDINGS = ("detected", "placeholders")
GUEST = "guest id"
SHOWN = "shown, not clicked"
_MAX_COUNTED_KINDS = 64
# Item ids that look like several ids in one cell.
_LIST_LIKE = (
    r"^[\w-]*\d[\w-]*( [\w-]*\d[\w-]*)+$"  # N1 N2
    r"|^[^+]+[|;,][^ ][^+]*$"  # a|b
    r"|^\S+(, \S+){2,}$"  # a, b, c
)


def read_interactions(
    source: Source,
    *,
    user: Column = None,
    visitor: Column = None,
    item: Column = None,
    time: Column | bool = None,
    day_first: bool | None = None,
    where: str | Sequence[str] = (),
    event_types: str | Sequence[str] = (),
    min_user_events: int = 1,
    min_item_events: int = 1,
    encoding: str | None = None,
    click: Column | bool = None,
    event: Column | bool = None,
    impression_events: str | Sequence[str] = (),
    guests: str | int | Sequence[str | int] | None = None,
    zones: Mapping[str, str] | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a log of clicks, purchases or other events into a frame for `fit` or `update`.

    Args:
        source: A file, folder or glob, a DataFrame, or a table of Arrow, polars or DuckDB.
        user: The user column's name, or its position from 0. By default it is found by its name.
        visitor: The column of cookies or devices, beside the user column or in place of it. By
            default it is found by its name, and used if some rows have no user.
        item: The item column. By default it is found by its name.
        time: The time column, likewise, or two as in "Date+Time". False orders the events by row.
        day_first: Whether 1/2/2024 is 1 February. Needed only if the dates don't show it.
        where: Conditions that a row must all meet, such as "Quantity>0" or "Country=France,Spain".
        event_types: The values to keep of the event-type column.
        min_user_events: Drop users with fewer events.
        min_item_events: Drop items with fewer events. Both are applied until both hold.
        encoding: The encoding of text files. By default Unicode, or else Western with a warning.
        click: The 0/1 column of a log that has a row for everything shown. Only the clicked rows
            are events; `read_impressions` gives all of them. By default it is found by its name.
            False takes every row as an event.
        event: The column of kinds, such as view and purchase. By default it is found by its name
            and its values. False reads no kinds, so that every row is a click.
        impression_events: Kinds which say that an item was only shown, beside those that are known
            by their names, such as `view_item_list`.
        guests: The ids that stand for all guests, such as 0, whose rows count as having no user.
            By default the log decides. With an empty list, every id is a person's.
        zones: What the names of time zones stand for, such as {"CST": "-06:00"}. Needed only for
            those that have several meanings.
        sheet: The sheet of an xlsx file. By default it is the one with a log's header.

    Returns:
        A frame with `user_id`, `item_id` and, where the log has them, `timestamp` and `event`.
        With visitors it also has `visitor_id`, and a row may lack one of the two ids. An
        `event_id` column is kept as text, so that an event that comes again counts once. The
        frame's `attrs["reading"]` has the `columns` and `encoding` used, the number of `files`,
        the rows `left_out` by reason, the rows of each of the `kinds` and `impression_kinds`,
        which `placeholders` stand for all guests, and the `options` with which `mindrec update`
        reads later logs. A file with a header and no rows gives an empty frame, with a warning.

    Raises:
        DataError: The source can't be read, lacks a needed column, has rows but no usable one, or
            has a column that may or may not say which rows were clicked.
        ConfigError: An option is invalid.
    """
    reader = LogReader(
        user=user,
        visitor=visitor,
        item=item,
        time=time,
        day_first=day_first,
        where=where,
        event_types=event_types,
        min_user_events=min_user_events,
        min_item_events=min_item_events,
        encoding=encoding,
        click=click,
        event=event,
        impression_events=impression_events,
        guests=guests,
        zones=zones,
        sheet=sheet,
    )
    return reader.read(source, allow_empty=True).events


def read_impressions(
    source: Source,
    *,
    user: Column = None,
    visitor: Column = None,
    item: Column = None,
    time: Column | bool = None,
    click: Column = None,
    day_first: bool | None = None,
    where: str | Sequence[str] = (),
    event_types: str | Sequence[str] = (),
    encoding: str | None = None,
    event: Column | bool = None,
    impression_events: str | Sequence[str] = (),
    guests: str | int | Sequence[str | int] | None = None,
    zones: Mapping[str, str] | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a log of what users were shown, clicked or not, into a frame for `impressions=`.

    Args:
        source: A file, folder or glob, a DataFrame, or a table of Arrow, polars or DuckDB, with a
            row for each time that an item was shown. Of a log that has kinds such as
            `view_item_list` among others, only those rows are read.
        user: The user column's name, or its position from 0. By default it is found by its name.
        visitor: The column of cookies or devices, beside the user column or in place of it. By
            default it is found by its name, and used if some rows have no user.
        item: The item column. By default it is found by its name.
        time: The time column, likewise. False reads no times.
        click: The column that says whether the item was clicked, likewise. A positive count,
            true and yes are clicks; 0, false, no and an empty cell are not.
        day_first: Whether 1/2/2024 is 1 February. Needed only if the dates don't show it.
        where: Conditions that a row must all meet, such as "page=home".
        event_types: The values to keep of the event-type column.
        encoding: The encoding of text files, as for `read_interactions`.
        event: The column of kinds, likewise.
        impression_events: Further kinds which say that an item was only shown, likewise.
        guests: The ids that stand for all guests, likewise.
        zones: What the names of time zones stand for, likewise.
        sheet: The sheet of an xlsx file, likewise.

    Returns:
        A frame with `user_id`, `item_id` and, where the log has them, `timestamp` and a boolean
        `click`. Its `attrs["reading"]` is as for `read_interactions`.

    Raises:
        DataError: The source can't be read, lacks a needed column, has rows but no usable one, or
            has other values in its `click` column.
        ConfigError: An option is invalid.
    """
    reader = LogReader(
        user=user,
        visitor=visitor,
        item=item,
        time=time,
        click=click,
        day_first=day_first,
        where=where,
        event_types=event_types,
        encoding=encoding,
        event=event,
        impression_events=impression_events,
        guests=guests,
        zones=zones,
        sheet=sheet,
    )
    return reader.read_impressions(source)


@dataclass
class LogReader:
    """Reads one log, with the options of `read_interactions`, and counts the rows left out.

    `detected` has the column names of an earlier log, by role. They are used where a file has them.
    `placeholders` says of ids such as 0 whether they stood for all guests there, which still holds.
    """

    user: Column = None
    visitor: Column = None
    item: Column = None
    time: Column | bool = None
    day_first: bool | None = None
    where: str | Sequence[str] = ()
    event_types: str | Sequence[str] = ()
    min_user_events: int = 1
    min_item_events: int = 1
    encoding: str | None = None
    click: Column | bool = None
    event: Column | bool = None
    impression_events: str | Sequence[str] = ()
    guests: str | int | Sequence[str | int] | None = None
    zones: Mapping[str, str] | None = None
    sheet: str | None = None
    detected: dict[str, str] = field(default_factory=dict)
    placeholders: dict[str, bool] = field(default_factory=dict)
    # `read` leaves the rows here that say what was shown, if the log has any.
    impressions: pd.DataFrame | None = field(default=None, init=False)
    _reads_impressions: bool = False
    # Rows left out, by reason. Only the faulty ones cause a warning.
    _faulty: Counter[str] = field(default_factory=Counter)
    _filtered: Counter[str] = field(default_factory=Counter)
    # What the files turned out to have.
    _files: int = 0
    _columns: dict[str, str] = field(default_factory=dict)
    _other_columns: dict[str, str] = field(default_factory=dict)  # which each file finds anew
    _header: list[str] = field(default_factory=list)
    _encodings: set[str] = field(default_factory=set)
    _from_text: bool = False
    _order_column: str = ""
    _found_placeholders: dict[str, bool] = field(default_factory=dict)
    _kinds: dict[str, int] = field(default_factory=dict)
    _advice_for_guests: str = ""
    # For each condition, the values that no row has had so far, with the nearest that some has.
    _unmatched: dict[Condition, dict[str, str | None]] = field(default_factory=dict)

    @as_data_errors("the log")
    def read(self, source: Source, *, allow_empty: bool = False) -> Dataset:
        """Return the events, and the items' titles if the log has a column of them.

        With `allow_empty`, a log without rows, or without clicked rows, is no error.
        """
        require_number("min_user_events", self.min_user_events, 1, 10**9, whole=True)
        require_number("min_item_events", self.min_item_events, 1, 10**9, whole=True)
        name = source_name(source)
        events, items = self._read_rows(source)
        rows = len(events)
        events = self._without_impressions(events)
        if events.empty and allow_empty:
            warn(f"{name} has no {'clicked rows' if rows else 'rows'}, and so no events")
        else:
            minimums = {"user": self.min_user_events, "item": self.min_item_events}
            owned = _by_owner(events) if self.min_user_events > 1 else events
            kept = k_core(owned, minimums, self._filtered)
            self._require_events(kept.sum(), name)
            events = events if kept.all() else events[kept].reset_index(drop=True)
        if items is not None and len(events) < rows:
            items = items[items["item_id"].isin(events["item_id"])]
        events.attrs["reading"] = self._summary()
        return Dataset(events, items)

    @as_data_errors("the impressions")
    def read_impressions(self, source: Source) -> pd.DataFrame:
        """Return what was shown, clicked or not. The click column is found by name by default."""
        self._reads_impressions = True
        rows = self._read_rows(source)[0]
        if "click" not in rows and (kinds := self._impression_kinds()):
            rows = rows[rows["event"].isin(kinds)].reset_index(drop=True)
        impressions = rows.drop(columns="event", errors="ignore")
        impressions.attrs["reading"] = self._summary()
        return impressions

    def columns_used(self) -> tuple[dict[str, str], list[str]]:
        """Return, after `read`, the name of the column for each role, and the other names."""
        used = self._columns | self._other_columns
        records = {name.partition(".")[0] for name in used.values()}
        return used, [name for name in self._header if name not in {*used.values(), *records}]

    def _impression_kinds(self) -> list[str]:
        """Return the log's kinds which say that an item was only shown."""
        named = {str(kind).strip().lower() for kind in _as_list(self.impression_events)}
        return [kind for kind in self._kinds if kind in named or is_impression_kind(kind)]

    def _without_impressions(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows that are events, and keep what was shown in `impressions`."""
        kinds = self._impression_kinds()
        if "click" in rows:
            shown = rows
            is_event = rows["click"]
            rows = rows.drop(columns="click")
            if kinds:
                rows["event"] = rows["event"].mask(rows["event"].isin(kinds), "click")
        elif kinds:
            is_event = ~rows["event"].isin(kinds)
            shown = rows[~is_event].reset_index(drop=True)
        else:
            return rows
        if "timestamp" in rows or self.click is not None:  # a model needs their times
            self.impressions = shown.drop(columns="event", errors="ignore")
        self._filtered[SHOWN] = int((~is_event).sum())
        log.info("%s rows were shown and not clicked", f"{self._filtered[SHOWN]:,}")
        events = rows[is_event].reset_index(drop=True)
        if "click" in shown and "event" in events:
            self._kinds = events["event"].value_counts().to_dict()
        return events

    def _read_rows(self, source: Source) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """Return the rows that pass the filters, and the items' titles."""
        require_day_first(self.day_first)
        require_zones(self.zones or {})
        name = source_name(source)
        parts = self._without_guests(self._read_parts(source))
        sizes = [len(part["item"]) for part in parts]
        left_out = self._faulty + self._filtered
        # A header without rows is a quiet day. An empty file or all-faulty rows are not.
        if not parts or left_out.keys() - {ABOVE_TABLE, BELOW_TABLE}:
            self._require_events(sum(sizes), name)
        for slip in self._slips(only_likely=True):
            warn(slip)
        rows = self._as_frame(parts)
        items = None
        if all("title" in part for part in parts):
            items = _titles(rows["item_id"], _pop_column(parts, "title"))
        if all("order" in part for part in parts):
            self._warn_if_out_of_order(_by_owner(rows)["user_id"], _pop_column(parts, "order"))
        if "timestamp" in rows and isinstance(source, str | PathLike):
            rows = _oldest_first(rows, sizes)
        pa.default_memory_pool().release_unused()
        if self._faulty.total():
            warn(f"rows left out of {name}: {describe_counts(self._faulty)}{self._advice()}")
        return rows, items

    def _without_guests(self, parts: list[Part]) -> list[Part]:
        """Empty the ids that stand for all guests, and leave out the rows that then have none."""
        named = [] if self.guests is False else _as_list(self.guests)
        for role in ("user", "visitor"):
            own = [part for part in parts if role in part]
            if not own or (role == "visitor" and not self._has_anonymous_rows(parts)):
                continue
            if self.guests is None:
                ids = cells.joined([part[role] for part in own])
                found = guests.judge_placeholders(ids, self.placeholders)
            else:
                found = dict.fromkeys(map(guests.spelling, named), True)
            self._found_placeholders = found | self._found_placeholders
            names = [name for name, is_guest in found.items() if is_guest]
            for part in own if names else ():
                part[role] = pc.if_else(guests.are_among(part[role], names), None, part[role])
        names = [name for name, is_guest in self._found_placeholders.items() if is_guest]
        if not names:
            return parts
        kept = []
        for part in parts:
            ids_given = [cells.to_mask(part[role].is_valid()) for role in _PEOPLE & part.keys()]
            has_id = np.logical_or.reduce(ids_given)
            self._faulty[f"{GUEST} {quote_values(names, 4)}"] += int((~has_id).sum())
            kept.append({role: column.filter(has_id) for role, column in part.items()})
        return kept

    def _has_anonymous_rows(self, parts: list[Part]) -> bool:
        """Return whether the column of visitors is needed, or was asked for."""
        is_named = self.visitor is not None or "visitor" in self.detected
        has_gaps = any("user" not in part or part["user"].null_count for part in parts)
        return has_gaps or (is_named and any("visitor" in part for part in parts))

    def _advice(self) -> str:
        """Return the end of a message about rows left out, with the options that keep guests."""
        if not any(reason.startswith(GUEST) for reason in +self._faulty):
            return ""
        return (
            ". Such an id stands for all guests, and is not learned as one person: if it is one, "
            f"pass guests=[] (--guests none){self._advice_for_guests}"
        )

    def _slips(self, *, only_likely: bool) -> list[str]:
        """Describe the filters' values that no row has. A likely slip is a word close to a cell."""
        slips = []
        for condition, values in self._unmatched.items():
            for value, nearest in values.items():
                is_likely = nearest is not None and any(map(str.isalpha, value))
                if is_likely or not only_likely:
                    advice = "" if nearest is None else f": the nearest is {nearest!r:.60}"
                    slips.append(f"no row has the value {value!r:.60} of {condition!s:.80}{advice}")
        return slips[:MAX_UNMATCHED]

    def _warn_if_out_of_order(self, users: pd.Series, order: pa.ChunkedArray) -> None:
        if (order.to_pandas().groupby(users, sort=False).diff() < 0).any():
            name = self._order_column
            warn(
                f"column {name!r} looks like the order of baskets or events, yet row order is "
                f"used, which differs: pass time={name!r} (--time-col {name!r}), or time=False "
                "(--time-col none) if the rows' order is right"
            )

    def _read_parts(self, source: Source) -> list[Part]:
        """Find each file's columns, and select its rows."""
        conditions = [Condition.parse(text) for text in _as_list(self.where)]
        given = {"user": self.user, "visitor": self.visitor, "item": self.item}
        if self.time is not False:
            given["time"] = self.time
        # Files with the same header share their roles, so that a warning is given only once.
        roles_by_header: dict[tuple[str, ...], dict[str, int]] = {}
        parts: list[Part] = []
        has_rows = False
        named = [*given.values(), self.click, self.event]
        for raw in read_tables(source, "inter", named, self.encoding, self.sheet):
            columns = map(with_serial_dates, raw.data.column_names, raw.data.columns)
            raw.data = pa.table(list(columns), raw.data.column_names)
            table = unnest(raw, given)
            names = tuple(table.data.column_names)
            self._files += 1
            if has_rows and not len(table.data):
                self._faulty += table.left_out
                continue
            if not has_rows:
                # Only a file with rows shows what its columns hold.
                roles_by_header.clear()
                self._columns = {}
                self._header = raw.data.column_names
                parts.clear()
                has_rows = len(table.data) > 0
            if names not in roles_by_header:
                roles_by_header[names] = find_roles(table, given, self.detected)
            roles = roles_by_header[names]
            self._columns = self._columns or {role: names[at] for role, at in roles.items()}
            if ("time" in self._columns) != ("time" in roles):
                raise DataError(
                    f"some files have a time column and some don't, such as {table.name}: "
                    "read them apart"
                )
            self._from_text |= table.is_text
            self._encodings.add(table.encoding)
            parts.append(self._select(table, roles, conditions))
        return parts

    def _as_frame(self, parts: list[Part]) -> pd.DataFrame:
        """Join the files' columns, and parse the ids and times."""
        values = {}
        optional = [role for role in ("event", "event_id") if any(role in part for part in parts)]
        for role in optional:
            for part in parts:
                part.setdefault(role, pa.chunked_array([pa.repeat("", len(part["item"]))]))
        if self.click is None and not self._reads_impressions:
            clicks.settle_found_clicks(parts)
        for role in self._id_roles(parts):
            ids = _pop_column(parts, role)
            given = cells.as_ids(ids.drop_null(), role, from_text=self._from_text)
            values[f"{role}_id"] = _with_gaps(given, ids) if ids.null_count else given
        if "time" in self._columns:
            times = _pop_column(parts, "time")
            values["timestamp"], self.day_first = times_and_order(times, self.day_first)
        for role in optional:
            column = _pop_column(parts, role)
            values[role] = column.to_pandas()
            if role == "event":
                kinds, counts = pc.value_counts(column).flatten()
                self._kinds = dict(zip(kinds.to_pylist(), counts.to_pylist(), strict=True))
        if any("click" in part for part in parts):
            if not all("click" in part for part in parts):
                raise DataError("some files have a click column and some don't: read them apart")
            values["click"] = _pop_column(parts, "click").to_pandas()
        return pd.DataFrame(values, copy=False)

    def _id_roles(self, parts: list[Part]) -> list[str]:
        """Return the roles of the id columns to keep, and give every file a column for each."""
        if not self._has_anonymous_rows(parts):
            self._columns.pop("visitor", None)
            return ["user", "item"]
        for part in parts:
            for role in {"user", "visitor"} - part.keys():
                part[role] = pa.chunked_array([pa.nulls(len(part["item"]), pa.string())])
        if all(part["user"].null_count == len(part["user"]) for part in parts):
            self._columns.pop("user", None)
        return ["user", "visitor", "item"]

    def _summary(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "user": self.user,
            "item": self.item,
            "time": self.time,
            "encoding": self.encoding,
            "day_first": self.day_first,
            "where": _as_list(self.where),
            "detected": self._columns,
            "event_types": list(map(str, _as_list(self.event_types))),
        }
        placeholders = self.placeholders | self._found_placeholders
        seldom_set = {
            "click": self.click,
            "visitor": self.visitor,
            "event": self.event,
            "impression_events": list(map(str, _as_list(self.impression_events))) or None,
            "guests": None if self.guests is None else list(self._found_placeholders),
            "zones": dict(self.zones) if self.zones else None,
            "sheet": self.sheet,
            "placeholders": placeholders if self.guests is None and placeholders else None,
        }
        options |= {name: value for name, value in seldom_set.items() if value is not None}
        kinds = dict(Counter(self._kinds).most_common(_MAX_COUNTED_KINDS))
        shown = {kind: kinds.pop(kind) for kind in self._impression_kinds() if kind in kinds}
        found = {
            "kinds": kinds,
            "impression_kinds": shown,
            "placeholders": self._found_placeholders,
        }
        return {
            "files": self._files,
            "columns": self._columns,
            "encoding": ", ".join(sorted(self._encodings - {""})) or None,
            "left_out": dict(self._faulty + self._filtered),
            **{name: each for name, each in found.items() if each},
            "options": options,
        }

    def _require_events(self, count: int, name: str) -> None:
        if count:
            return
        if left_out := describe_counts(self._faulty + self._filtered):
            slips = "".join(f"; {slip}" for slip in self._slips(only_likely=False))
            raise DataError(
                f"{name} has no events left, after leaving out: {left_out}{slips}{self._advice()}"
            )
        raise DataError(f"{name} has no events")

    def _select(self, table: Table, roles: dict[str, int], conditions: list[Condition]) -> Part:
        """Return one file's columns, by role, for the rows that are whole and pass the filters."""
        names = table.data.column_names
        part = {role: table.cells(at) for role, at in roles.items()}
        if "time" in part:
            part["time"] = self._whole_times(part)
        kept = self._whole_rows(table, roles, part)
        for at in table.candidates("order", roles.values())[:1]:
            self._advice_for_guests = (
                f". To learn each of their orders by itself, pass visitor={names[at]!r} "
                f"(--visitor-col {names[at]!r})"
            )

        event_at = self._event_column(table, () if self.event_types else roles.values())
        if self.event_types:
            if event_at is None:
                raise DataError(
                    f"{table.name} has no event-type column among {quote_values(names, 20)}: "
                    "use --where"
                )
            wanted = ",".join(map(str, _as_list(self.event_types)))
            conditions = [*conditions, Condition(names[event_at], "=", wanted)]
        for condition in conditions:
            at = named_column(names, condition.column, table.name)
            column = cells.tidy(table.data.column(at))
            if at == roles.get("time"):
                column = with_zones(column, self.zones or {})
            holds = condition.holds(column.filter(kept), self.day_first)
            self._note_unmatched(condition, column)
            self._filtered[f"not {condition}"] += int((~holds).sum())
            kept[np.flatnonzero(kept)[~holds]] = False

        filtered = {named_column(names, each.column, table.name) for each in conditions}
        clicked = self._clicked(table, kept, {*roles.values()}, filtered)
        if self.time is None and "time" not in roles and not self._reads_impressions:
            part |= self._order(table, roles)
        title_at = title_position(table, roles["item"], roles.values())
        if title_at is not None and cells.is_text(titles := table.cells(title_at)):
            part["title"] = titles
            self._other_columns["title"] = names[title_at]
        if self.event is not False:
            statuses_at = event_kinds.status_columns(table, {*roles.values(), event_at})
            if statuses_at:
                self._other_columns["status"] = names[statuses_at[0]]
            if (kinds := event_kinds.row_kinds(table, event_at, statuses_at)) is not None:
                part["event"] = kinds
            event_kinds.warn_of_returns(table, kept, kinds)
        for at in table.candidates("event_id", roles.values())[:1]:
            if not pa.types.is_nested(table.data.column(at).type):
                part["event_id"] = _event_ids(table.cells(at))
                self._other_columns["event_id"] = names[at]
        if not kept.all():
            part = {role: column.filter(kept) for role, column in part.items()}
        if clicked is not None:
            part["click"] = pa.chunked_array([clicked], pa.bool_())
        part["item"] = _split_item_lists(part["item"], names[roles["item"]])
        return self._one_item_a_row(part, table.name) if cells.is_list(part["item"]) else part

    def _whole_times(self, part: Part) -> pa.ChunkedArray:
        """Return the times, joined with any time of day and zone, which leave the part."""
        times = cells.without_no_values(part["time"])
        if "clock" in part:
            times = with_time_of_day(times, part.pop("clock"))
        times = with_zones(times, self.zones or {})
        if "zone" not in part:
            return times
        zones = with_zones(part.pop("zone").cast(pa.string()), self.zones or {})
        if holds_zones(zones):
            return pc.binary_join_element_wise(times, zones.fill_null(""), " ")
        name = zones.drop_null()[0].as_py()
        warn(
            f"the time zone {name!r:.60} is unknown, so the times are read as UTC: name a place, "
            f"as in zones={{{name!r:.60}: 'America/Chicago'}} (--zones NAME=America/Chicago)"
        )
        return times

    def _event_column(self, table: Table, taken: Collection[int]) -> int | None:
        names = table.data.column_names
        if self.event is False:
            return None
        at: int | None
        if self.event is not None:
            at = named_column(names, self.event, table.name)
        else:
            earlier = self._columns.get("event", self.detected.get("event"))
            at = event_kinds.event_column(table, taken, earlier)
        if at is not None:
            self._columns["event"] = names[at]
        return at

    def _note_unmatched(self, condition: Condition, column: pa.ChunkedArray) -> None:
        """Keep those of a condition's values that neither this file nor an earlier one has."""
        earlier = self._unmatched.get(condition)
        if not condition.lists_values or earlier == {} or not len(column):
            return
        missing = {}
        for _, value, nearest in condition.unmatched(distinct_cells(column)[0]):
            # In a text file, a value may also match as a number or a date.
            alone = Condition(condition.column, "=", value)
            is_new = earlier is None or value in earlier
            if is_new and not alone.holds(column, self.day_first).any():
                missing[value] = (earlier or {}).get(value) or nearest
        self._unmatched[condition] = missing

    def _clicked(
        self, table: Table, kept: np.ndarray, taken: set[int], filtered: set[int]
    ) -> np.ndarray | None:
        """Return which of the `kept` rows were clicked, if a click column is to be used.

        One that is merely found is not used if its position is in `filtered`: a filter on it says
        which rows the caller takes for events.
        """
        names = table.data.column_names
        if self.click is False:
            return None
        if self.click is not None:
            found = [named_column(names, self.click, table.name)]
        else:
            found = clicks.click_columns(table, taken)
        is_guess = self.click is None and not self._reads_impressions
        if not found or (is_guess and filtered.intersection(found)):
            return None
        if is_guess:
            clicks.require_clear_clicks(table, found, kept)
        at = found[0]
        self._other_columns["click"] = names[at]
        column = table.cells(at).filter(kept)
        counts = cells.as_clicks(column)
        if odd := column.filter(np.isnan(counts)):
            raise DataError(
                f"the click column {names[at]!r} of {table.name} must hold 0 and 1, counts, or "
                f"true and false, not {quote_values(odd[:4].to_pylist(), 3)}"
            )
        return counts > 0

    def _order(self, table: Table, roles: dict[str, int]) -> Part:
        """Return a column of numbers that seems to give the order of events, if there is one."""
        for at in table.candidates("order", roles.values()):
            column = table.cells(at)
            numbers = None if cells.is_list(column) else cells.as_numbers(column)
            if numbers is not None:
                self._order_column = table.data.column_names[at]
                return {"order": numbers.cast(pa.float64(), safe=False)}
        return {}

    def _whole_rows(self, table: Table, roles: dict[str, int], part: Part) -> np.ndarray:
        """Return a mask of the rows that have a value for each role, and count the others."""
        names = table.data.column_names
        size = len(table.data)
        kept = np.ones(size, bool)
        self._faulty += table.left_out

        def leave_out(reason: str, rows: np.ndarray) -> None:
            self._faulty[reason] += int((kept & rows).sum())
            kept[rows] = False

        ends_with_time = roles.get("time") == len(names) - 1
        if table.open_ended and size and ends_with_time and is_cut(part["time"]):
            leave_out(CUT_OFF, np.arange(size) == size - 1)
        who = "user" if "user" in part else "visitor"
        if part[who].null_count and table.is_text:
            # Rows in which every cell is empty are skipped without being counted.
            is_blank = cells.to_mask(part[who].is_null()) & cells.to_mask(part["item"].is_null())
            for column in table.data.columns if is_blank.any() else ():
                is_blank &= cells.to_mask(cells.tidy(column).is_null())
            kept &= ~is_blank
        if table.has_header and cells.is_text(part[who]) and cells.is_text(part["item"]):
            is_name = [pc.equal(part[role], names[roles[role]]) for role in (who, "item")]
            leave_out("repeated header", cells.to_mask(pc.and_(*is_name)))
        for column in part.values():
            leave_out("error cell, such as #REF!", cells.error_cells(column))
        is_empty = {role: cells.to_mask(column.is_null()) for role, column in part.items()}
        if "user" in part and "visitor" in part:
            is_empty["user"] &= is_empty.pop("visitor")  # either of the two ids will do
        for role, rows in is_empty.items():
            leave_out("no time" if role == "time" else f"no {role} id", rows)
        return kept

    def _one_item_a_row(self, part: Part, name: str) -> Part:
        """Turn each list of items into rows. The times may be lists of the same lengths."""
        lengths = pc.list_value_length(part["item"]).to_numpy()
        rows = np.repeat(np.arange(len(lengths)), lengths)
        flat = {"item": cells.tidy(pc.list_flatten(part["item"]))}
        if "time" in part:
            times = part["time"]
            if cells.is_text(times) and cells.matching(times, r"^\[|\||^\d+[ ,]\d+"):
                times = cells.split_lists(times)
            if not cells.is_list(times):
                flat["time"] = times.take(rows)
            elif np.array_equal(pc.list_value_length(times).to_numpy(), lengths):
                flat["time"] = cells.tidy(pc.list_flatten(times))
            else:
                raise DataError(f"in {name}, a row's lists of items and of times differ in length")
        complete = np.all([cells.to_mask(column.is_valid()) for column in flat.values()], axis=0)
        self._faulty["empty list or list entry"] += int((lengths == 0).sum() + (~complete).sum())
        for role in part.keys() - {"item", "time", "title"}:
            flat[role] = part[role].take(rows)
        return {role: column.filter(complete) for role, column in flat.items()}


def _event_ids(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return ids as text, with "" for none."""
    if cells.is_text(column) or pa.types.is_integer(column.type):
        return column.cast(pa.string()).fill_null("")
    texts = ["" if each is None else canonical_text(each) for each in column.to_pylist()]
    return pa.chunked_array([texts], pa.string())


def _with_gaps(given: pd.Series, column: pa.ChunkedArray) -> pd.Series:
    """Return the ids of a column's filled cells in their rows, without rounding whole numbers."""
    given = given.astype("Int64") if given.dtype.kind == "i" else given
    rows = np.flatnonzero(cells.to_mask(column.is_valid()))
    return given.set_axis(rows).reindex(range(len(column)))


def _by_owner(events: pd.DataFrame) -> pd.DataFrame:
    """Return the events with each one's user, or else its visitor, as `user_id`."""
    if "visitor_id" not in events or events.empty:
        return events
    return with_linked_users(as_pairs(events, "the log"))


def _pop_column(parts: list[Part], role: str) -> pa.ChunkedArray:
    """Join one column of all files, and remove it from them so that its memory can be freed."""
    return cells.joined([part.pop(role) for part in parts])


def _split_item_lists(items: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Split text into lists of items, if brackets or the column's name say that it is lists."""
    if not cells.is_text(items):
        return items
    head = items[:1000]
    if cells.all_match(head, cells.BRACKETED) or plain(name) in ITEM_LISTS:
        return cells.split_lists(items)
    several = cells.matching(head, _LIST_LIKE)
    if len(several) > len(head) / 5:
        example = str(several[0])[:60]
        warn(f"ids such as {example!r} look like lists: a column named 'items' is split")
    return items


def describe_counts(counts: dict[str, int]) -> str:
    """Format counts of rows by reason, for a message."""
    return ", ".join(f"{count:,} ({reason})" for reason, count in counts.items() if count)


def _as_list(values: Any) -> list[Any]:
    if values is None:
        return []
    return list(values) if pd.api.types.is_list_like(values) else [values]


def _titles(items: pd.Series, titles: pa.ChunkedArray) -> pd.DataFrame:
    """Return each item's most frequent title."""
    counts = pd.DataFrame({"item_id": items, "title": titles.to_pandas()}).value_counts()
    return counts.reset_index().drop_duplicates("item_id")[["item_id", "title"]]


def _oldest_first(events: pd.DataFrame, sizes: list[int]) -> pd.DataFrame:
    """Reverse the files if they list each user's newest rows first.

    Sorting by time would not be enough, since row order decides among equal times.
    """
    files = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)

    def is_descending(rows: slice) -> bool:
        times = events["timestamp"][rows]
        earlier = times.groupby([files[rows], events["user_id"][rows]], sort=False).shift()
        return not (times > earlier).any() and (rows.stop is not None or (times < earlier).any())

    # The first rows are enough to rule out most logs.
    if not (is_descending(slice(10_000)) and is_descending(slice(None))):
        return events
    log.info("the newest rows come first: reversing them")
    return events.iloc[np.lexsort((-np.arange(len(events)), files))].reset_index(drop=True)
