"""Reading a log into events, with an account of every row."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.events import Dataset, as_pairs, with_linked_users
from mindrec.data.features import is_title_column
from mindrec.data.ids import as_data_errors, canonical_text
from mindrec.errors import DataError, quote_values, warn
from mindrec.io import cells
from mindrec.io.columns import (
    ITEM_LISTS,
    Column,
    Table,
    candidates,
    find_roles,
    last_part,
    named_column,
    plain,
)
from mindrec.io.delimited import ABOVE_TABLE, CUT_OFF
from mindrec.io.filters import Condition, k_core
from mindrec.io.nested import unnest
from mindrec.io.tables import Source, read_tables, source_name
from mindrec.io.times import is_cut, parse_times, proven_day_first, require_day_first
from mindrec.limits import require_number

log = logging.getLogger(__name__)

Part = dict[str, pa.ChunkedArray]  # one file's events, by role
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
) -> pd.DataFrame:
    """Read a log of clicks, purchases or other events into a frame for `fit` or `update`.

    Args:
        source: A file, folder or glob, a DataFrame, or a table of Arrow, polars or DuckDB.
        user: The user column's name, or its position from 0. By default it is found by its name.
        visitor: The column of cookies or devices, beside the user column or in place of it. By
            default it is found by its name, and used if some rows have no user.
        item: The item column. By default it is found by its name.
        time: The time column, likewise. False orders the events by row.
        day_first: Whether 1/2/2024 is 1 February. Needed only if the dates don't show it.
        where: Conditions that a row must all meet, such as "Quantity>0" or "Country=France,Spain".
        event_types: The values to keep of the event-type column.
        min_user_events: Drop users with fewer events.
        min_item_events: Drop items with fewer events. Both are applied until both hold.
        encoding: The encoding of text files. By default Unicode, or else Western with a warning.
        click: The 0/1 column of a log that has a row for everything shown. Only the clicked rows
            are events; `read_impressions` gives all of them. By default it is found by its name.
            False takes every row as an event.

    Returns:
        A frame with `user_id`, `item_id` and, if the log has times, `timestamp`. With
        visitors it also has `visitor_id`, and a row may lack one of the two ids. An `event_id`
        column is kept as text, so that an event that comes again counts once. The frame's
        `attrs["reading"]` has the `columns` and `encoding` used, the number of `files`, the rows
        `left_out` by reason, and the `options` with which `mindrec update` reads later logs. A file
        with a header and no rows gives an empty frame, with a warning.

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
    )
    return reader.read(source, allow_empty=True).events.drop(columns="event", errors="ignore")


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
) -> pd.DataFrame:
    """Read a log of what users were shown, clicked or not, into a frame for `impressions=`.

    Args:
        source: A file, folder or glob, a DataFrame, or a table of Arrow, polars or DuckDB, with a
            row for each time that an item was shown.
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
    )
    return reader.read_impressions(source)


@dataclass
class LogReader:
    """Reads one log, with the options of `read_interactions`, and counts the rows left out.

    `detected` has the column names of an earlier log, by role. They are used where a file has them.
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
    detected: dict[str, str] = field(default_factory=dict)
    # With a click column, `read` leaves all rows here, clicked or not.
    impressions: pd.DataFrame | None = field(default=None, init=False)
    _reads_impressions: bool = False
    # Rows left out, by reason. Only the faulty ones cause a warning.
    _faulty: Counter[str] = field(default_factory=Counter)
    _filtered: Counter[str] = field(default_factory=Counter)
    # What the files turned out to have.
    _files: int = 0
    _columns: dict[str, str] = field(default_factory=dict)
    _encodings: set[str] = field(default_factory=set)
    _from_text: bool = False
    _order_column: str = ""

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
        if "click" in events:
            if "timestamp" in events or self.click is not None:  # a model needs their times
                self.impressions = events.drop(columns="event", errors="ignore")
            self._filtered["shown, not clicked"] = int((~events["click"]).sum())
            log.info("%s rows were shown and not clicked", f"{(~events['click']).sum():,}")
            events = events[events["click"]].drop(columns="click").reset_index(drop=True)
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
        """Return all rows, clicked or not. The click column is found by name, if not given."""
        self._reads_impressions = True
        impressions = self._read_rows(source)[0].drop(columns="event", errors="ignore")
        impressions.attrs["reading"] = self._summary()
        return impressions

    def _read_rows(self, source: Source) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """Return the rows that pass the filters, and the items' titles."""
        require_day_first(self.day_first)
        name = source_name(source)
        parts = self._read_parts(source)
        self._files = len(parts)
        sizes = [len(part["item"]) for part in parts]
        left_out = self._faulty + self._filtered
        # A header without rows is a quiet day. An empty file or all-faulty rows are not.
        if not parts or left_out.keys() - {ABOVE_TABLE}:
            self._require_events(sum(sizes), name)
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
            warn(f"rows left out of {name}: {describe_counts(self._faulty)}")
        return rows, items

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
        parts = []
        click = None if self.click is False else self.click
        for raw in read_tables(source, "inter", [*given.values(), click], self.encoding):
            table = unnest(raw, given)
            names = tuple(table.data.column_names)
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
            _settle_found_clicks(parts)
        for role in self._id_roles(parts):
            ids = _pop_column(parts, role)
            given = cells.as_ids(ids.drop_null(), role, from_text=self._from_text)
            values[f"{role}_id"] = _with_gaps(given, ids) if ids.null_count else given
        if "time" in self._columns:
            times = _pop_column(parts, "time")
            if self.day_first is None:
                self.day_first = proven_day_first(times)
            values["timestamp"] = parse_times(times, self.day_first)
        for role in optional:
            values[role] = _pop_column(parts, role).to_pandas()
        if any("click" in part for part in parts):
            if not all("click" in part for part in parts):
                raise DataError("some files have a click column and some don't: read them apart")
            values["click"] = _pop_column(parts, "click").to_pandas()
        return pd.DataFrame(values, copy=False)

    def _id_roles(self, parts: list[Part]) -> list[str]:
        """Return the roles of the id columns to keep, and give every file a column for each."""
        is_named = self.visitor is not None or "visitor" in self.detected
        has_gaps = any("user" not in part or part["user"].null_count for part in parts)
        if not has_gaps and not (is_named and any("visitor" in part for part in parts)):
            self._columns.pop("visitor", None)
            return ["user", "item"]
        for part in parts:
            for role in {"user", "visitor"} - part.keys():
                part[role] = pa.chunked_array([pa.nulls(len(part["item"]), pa.string())])
        return ["user", "visitor", "item"]

    def _summary(self) -> dict[str, Any]:
        options = {
            "user": self.user,
            "item": self.item,
            "time": self.time,
            "encoding": self.encoding,
            "day_first": self.day_first,
            "where": _as_list(self.where),
            "detected": self._columns,
            "event_types": list(map(str, _as_list(self.event_types))),
        }
        if self.click is not None:
            options["click"] = self.click
        if self.visitor is not None:
            options["visitor"] = self.visitor
        return {
            "files": self._files,
            "columns": self._columns,
            "encoding": ", ".join(sorted(self._encodings - {""})) or None,
            "left_out": dict(self._faulty + self._filtered),
            "options": options,
        }

    def _require_events(self, count: int, name: str) -> None:
        if count:
            return
        if left_out := describe_counts(self._faulty + self._filtered):
            raise DataError(f"{name} has no events left, after leaving out: {left_out}")
        raise DataError(f"{name} has no events")

    def _select(self, table: Table, roles: dict[str, int], conditions: list[Condition]) -> Part:
        """Return one file's columns, by role, for the rows that are whole and pass the filters."""
        names = table.data.column_names
        part = {role: table.cells(at) for role, at in roles.items()}
        if "clock" in part:
            dates = part["time"].cast(pa.string())
            part["time"] = pc.binary_join_element_wise(dates, part.pop("clock"), " ")
        if "time" in part:
            part["time"] = cells.blanked(part["time"], cells.NO_VALUE)
        kept = self._whole_rows(table, roles, part)

        taken = () if self.event_types else roles.values()
        event_at = table.usual_column("event", "where= or --where", taken)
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
            holds = condition.holds(cells.tidy(table.data.column(at)).filter(kept), self.day_first)
            self._filtered[f"not {condition}"] += int((~holds).sum())
            kept[np.flatnonzero(kept)[~holds]] = False

        filtered = {named_column(names, each.column, table.name) for each in conditions}
        clicked = self._clicked(table, kept, {*roles.values()}, filtered)
        if self.time is None and "time" not in roles and not self._reads_impressions:
            part |= self._order(table, roles)
        if (titles := _title_column(table, roles)) is not None:
            part["title"] = titles
        if event_at is not None and not pa.types.is_nested(table.data.column(event_at).type):
            part["event"] = pc.utf8_lower(table.cells(event_at).cast(pa.string())).fill_null("")
        for at in table.candidates("event_id", roles.values())[:1]:
            if not pa.types.is_nested(table.data.column(at).type):
                part["event_id"] = _event_ids(table.cells(at))
        if not kept.all():
            part = {role: column.filter(kept) for role, column in part.items()}
        if clicked is not None:
            part["click"] = pa.chunked_array([clicked], pa.bool_())
        part["item"] = _split_item_lists(part["item"], names[roles["item"]])
        return self._one_item_a_row(part, table.name) if cells.is_list(part["item"]) else part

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
            found = _click_columns(table, taken)
        is_guess = self.click is None and not self._reads_impressions
        if not found or (is_guess and filtered.intersection(found)):
            return None
        if is_guess:
            _require_clear_clicks(table, found, kept)
        at = found[0]
        column = table.cells(at).filter(kept)
        clicks = cells.as_clicks(column)
        if odd := column.filter(np.isnan(clicks)):
            raise DataError(
                f"the click column {names[at]!r} of {table.name} must hold 0 and 1, counts, or "
                f"true and false, not {quote_values(odd[:4].to_pylist(), 3)}"
            )
        return clicks > 0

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
            empty = [cells.to_mask(cells.tidy(column).is_null()) for column in table.data.columns]
            kept &= ~np.logical_and.reduce(empty)
        if table.has_header and cells.is_text(part[who]) and cells.is_text(part["item"]):
            is_name = [pc.equal(part[role], names[roles[role]]) for role in (who, "item")]
            leave_out("repeated header", cells.to_mask(pc.and_(*is_name)))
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


def _click_columns(table: Table, taken: set[int]) -> list[int]:
    """Return the positions of the columns whose names, and most of whose cells, tell of clicks."""
    names = table.data.column_names
    found = []
    for at in candidates(names, "click", taken, by_field=True):
        clicks = cells.as_clicks(table.cells(at).drop_null())
        are_classes = last_part(names[at]) == "label" and (clicks > 1).any()
        if np.isnan(clicks).sum() < len(clicks) / 2 and not are_classes:
            found.append(at)
    return found


def _require_clear_clicks(table: Table, found: list[int], kept: np.ndarray) -> None:
    """Refuse to guess that rows were not clicked, unless the columns that were found say so."""
    names = table.data.column_names
    columns = [table.cells(at).filter(kept) for at in found]
    unclicked = [cells.as_clicks(column) <= 0 for column in columns]
    name = names[found[0]]
    if any((other != unclicked[0]).any() for other in unclicked[1:]):
        doubt = f"the columns {quote_values(names[at] for at in found)} disagree"
    elif empty := cells.blanked(columns[0], cells.NO_VALUE).null_count:
        doubt = f"{name!r} is empty in {empty:,} rows"
    elif last_part(name) == "label" and unclicked[0].any():
        doubt = f"{name!r} may mean that {unclicked[0].sum():,} rows were only shown"
    else:
        return
    raise DataError(
        f"can't tell which rows of {table.name} are clicks, as {doubt}. Pass click={name!r} "
        f"(--click-col {name!r}) if only the rows that it marks are, or click=False "
        "(--click-col none) if every row is"
    )


def _settle_found_clicks(parts: list[Part]) -> None:
    """Keep a click column that was found by name only if some row is not a click.

    The rows of a file without one are all clicks.
    """
    marked = [part["click"] for part in parts if "click" in part]
    has_unclicked = not all(cells.to_mask(clicks).all() for clicks in marked)
    for part in parts:
        if has_unclicked:
            part.setdefault("click", pa.chunked_array([pa.repeat(True, len(part["item"]))]))
        else:
            part.pop("click", None)


def _title_column(table: Table, roles: dict[str, int]) -> pa.ChunkedArray | None:
    """Return a log's column of item titles. One called just "name" may be the user's or order's."""
    names = table.data.column_names
    record, dot, _ = names[roles["item"]].rpartition(".")
    for at, full_name in enumerate(names):
        name = full_name.removeprefix(record + dot)  # a field beside the item's id counts too
        if is_title_column(name) and at not in roles.values():
            titles = table.cells(at)
            return titles if plain(name) != "name" and cells.is_text(titles) else None
    return None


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
