"""Finding the columns of a log that hold the user, the item and the time."""

import re
from collections.abc import Collection
from typing import NoReturn

import numpy as np
import pyarrow as pa

from mindrec.data.column_types import TIME_NAMES
from mindrec.data.features import title_column
from mindrec.errors import DataError, quote_values, warn
from mindrec.io.cells import as_numbers, holds_records, is_list
from mindrec.io.columns import Column, Table, best_column, last_part, named_column, plain
from mindrec.io.times import holds_days, holds_times_of_day, looks_like_time

_ROLES = ("user", "visitor", "item", "time", "clock", "zone")
# Among dates without one of the usual names, these are the event's, and those are not.
_OF_THE_EVENT = "event|order|sale|sold|purchase|transaction|created|server|bestell|取引|注文|売上"
_OF_SOMETHING_ELSE = (
    "birth|ship|deliver|dispatch|fulfil|due|expir|upd|modif|regist|signup|join|release|publish"
    "|launch|cancel|refund|first|last|since|^(user|customer|account|member|product|item)"
    "|geburt|liefer|versand|生年|誕生|更新|登録|発送|配送"
)
_DAY_OR_HOUR = r"timeofday|date|day|ymd|datum|日付|日|time|hour|hms|(uhr)?zeit|時刻|時間|^\d+$"
_ROW_NUMBER_NAMES = r"(?i)#|(no|nr|num|number|idx|nummer)\W*$"
_MAX_JUDGED_ROWS = 100_000


class MissingColumnError(DataError):
    """A log has no column for a `role`, which is "user" or "item"."""

    def __init__(self, message: str, role: str = "") -> None:
        super().__init__(message)
        self.role = role


def find_roles(table: Table, given: dict[str, Column], detected: dict[str, str]) -> dict[str, int]:
    """Return the positions of a log's "user", "visitor", "item" and "time" columns.

    Args:
        table: The log.
        given: The column that the caller chose for each role, or None to find it. The time may
            be two columns, as in "Date+Time".
        detected: The names of an earlier log's columns, which are preferred to the usual names.

    Returns:
        Positions by role. "time" is absent if the log has none, and so is one of "user" and
        "visitor". "clock" is added if the time of day has a column of its own, beside the dates,
        and "zone" if its time zone has one too.
    """
    names = table.data.column_names
    given = {role: name for role, name in given.items() if role != "visitor" or name is not None}
    time = given.get("time")
    if isinstance(time, str) and "+" in time and time not in names:
        given["time"], given["clock"] = time.split("+", 1)
    found = {
        role: named_column(names, name, table.name)
        for role, name in given.items()
        if name is not None
    }
    if len(set(found.values())) < len(found):
        raise DataError(f"the {', '.join(found)} must be different columns")
    missing = [role for role in given if role not in found]
    if table.has_header:
        found = _roles_by_name(table, _with_visitor(table, found, detected), given, detected)
    else:
        missing = [role for role in missing if role != "user" or "visitor" not in found]
        if "user" in missing or "item" in missing:
            found = _roles_by_position(table, found, missing)
    for role in ("item",) if "visitor" in found else ("user", "item"):
        if role not in found:
            _refuse_without(table, role)
    if "time" in found:
        found = _with_clock(table, found, detected)
    elif "time" in given:
        _warn_of_unused_times(table, found.values())
    return {role: found[role] for role in _ROLES if role in found}


def title_position(table: Table, item_at: int | None, taken: Collection[int]) -> int | None:
    """Return the position of a log's column of item titles, if it has one."""
    names = table.data.column_names
    record, dot, _ = ("" if item_at is None else names[item_at]).rpartition(".")
    # A field beside the item's id counts too. A plain "name" may be the user's or the order's.
    free = {
        name.removeprefix(record + dot): at
        for at, name in enumerate(names)
        if at not in taken and plain(name) != "name"
    }
    while (name := title_column(free)) is not None:
        at = free.pop(name)
        if table.share_filled(at):
            return at
    return None


def _with_visitor(table: Table, found: dict[str, int], detected: dict[str, str]) -> dict[str, int]:
    """Add the column of visitors. Unless it was named, it must stand beside one of users."""
    names = table.data.column_names
    taken = set(found.values())
    if "visitor" in found:
        return found
    if detected.get("visitor") in names and names.index(detected["visitor"]) not in taken:
        return found | {"visitor": names.index(detected["visitor"])}
    users = [found["user"]] if "user" in found else table.candidates("user", taken)
    if detected.get("user") in names:
        taken.add(names.index(detected["user"]))
    visitors = table.filled_candidates("visitor", taken.union(users[:1]))
    return found | {"visitor": visitors[0]} if users and visitors else found


def _refuse_without(table: Table, role: str) -> NoReturn:
    schema = table.data.schema
    records = [column.name for column in schema if holds_records(column.type)]
    names = [name for name in schema.names if name not in records]
    message = f"{table.name} has no {role} column among {quote_values(names, 30)}"
    if records:
        message += f", or in the lists or records {quote_values(records)}"
    for at in table.candidates(role)[:1] if table.has_header else ():
        fault = "holds row numbers" if table.share_filled(at) else "is empty"
        message += f" ({schema.names[at]!r} {fault})"
    example = ", with a dotted name for a record's field" if records else ""
    raise MissingColumnError(f"{message}: use {role}= or --{role}-col{example}", role)


def _roles_by_name(
    table: Table, found: dict[str, int], given: dict[str, Column], detected: dict[str, str]
) -> dict[str, int]:
    names = table.data.column_names
    found = dict(found)
    for role in [role for role in given if role not in found]:
        taken = [*found.values()]
        if role == "user" and "visitor" in found:
            # A column of sessions is no account, unless it is all that stands for the user.
            accounts = set(table.candidates("user", taken)) - set(table.candidates("visitor"))
            is_named = "visitor" in given or "visitor" in detected
            taken += table.candidates("visitor") if accounts or is_named else []
        if detected.get(role) in names and names.index(detected[role]) not in taken:
            found[role] = names.index(detected[role])
            continue
        if role == "item":
            ranked = _item_candidates(table, taken)
        elif role == "time":
            ranked = _time_candidates(table, taken)
        elif "visitor" in found:
            ranked = table.candidates(role, taken)  # empty if nobody has logged in yet
        else:
            ranked = table.filled_candidates(role, taken)
        if (at := best_column(names, ranked, role, f"{role}= or --{role}-col")) is not None:
            found[role] = at
        elif role == "user" and "visitor" not in found:
            break  # it is no log, so doubts about its other columns would only distract
    return found


def _item_candidates(table: Table, taken: Collection[int]) -> list[int]:
    """Return the columns that may hold the item, best first. A title is the last resort."""
    names = table.data.column_names
    filled = table.well_filled("item", taken)
    ids = [at for at in filled if not _numbers_rows(table, at, set(filled) - {at})]
    best = table.candidates_among("item", ids)
    chosen = best[0] if best else title_position(table, None, taken)
    if chosen is None:
        return []
    by_name = table.filled_candidates("item", taken)[:1]
    if by_name and by_name[0] not in ids:
        fault = "holds row numbers" if by_name[0] in filled else "is mostly empty"
        warn(
            f"using {names[chosen]!r} as the item column, since {names[by_name[0]]!r} {fault}: "
            "choose with item= or --item-col"
        )
    elif not best:
        warn(f"no item ids, so {names[chosen]!r} stands for them: choose with item= or --item-col")
    return best or [chosen]


def _numbers_rows(table: Table, at: int, rivals: set[int]) -> bool:
    """Return whether a column numbers the rows, of the whole log or within each order."""
    may_count_lines = re.search(_ROW_NUMBER_NAMES, table.data.column_names[at])
    if not rivals and not may_count_lines:
        return False
    column = table.cells(at)[:_MAX_JUDGED_ROWS].drop_null()
    numbers = None if pa.types.is_nested(column.type) else as_numbers(column)
    if numbers is None or numbers.type != pa.int64() or len(numbers) < 2:
        return False
    values, counts = np.unique(numbers.to_numpy(), return_counts=True)
    # Every order has a line 1, fewer have a line 2, and so on.
    counts_from_1 = values[0] == 1 and values[-1] == len(values) and (np.diff(counts) <= 0).all()
    if may_count_lines and counts_from_1 and (rivals or counts[0] > 1):
        return True
    # A table's own key never repeats, while its items do.
    others = [table.cells(each)[:_MAX_JUDGED_ROWS].drop_null() for each in rivals]
    has_repeats = (not is_list(each) and len(each.unique()) < len(each) for each in others)
    steps = np.diff(numbers.to_numpy())
    return bool((steps > 0).all() or (steps < 0).all()) and any(has_repeats)


def _time_candidates(table: Table, taken: Collection[int]) -> list[int]:
    """Return the columns that may hold the time, best first, but for those of times of day."""
    usual = table.filled_candidates("time", taken)
    if len(usual) == 1 and looks_like_time(table.data.column(usual[0])):
        return usual
    names = [last_part(name) for name in table.data.column_names]
    end = table.data.num_columns if table.is_nested else table.first_field
    others = [
        at
        for at, name in enumerate(table.data.column_names[:end])
        if at not in {*taken, *usual}
        and TIME_NAMES.search(name)
        and not re.search(_OF_SOMETHING_ELSE, names[at])
        and looks_like_time(table.data.column(at))
    ]
    others.sort(key=lambda at: not re.search(_OF_THE_EVENT, names[at]))
    clocks = {_clock_of(table, at, taken) for at in usual + others}
    return [at for at in usual if at not in clocks] or others or usual


def _clock_of(table: Table, day_at: int, taken: Collection[int]) -> int | None:
    """Return the column that holds the times of day for a column of days, if their names pair."""
    names = table.data.column_names
    if not holds_days(table.data.column(day_at)):
        return None
    stems = [re.sub(_DAY_OR_HOUR, "", plain(name)) for name in names]
    own = stems[day_at]
    alike = [at for at, stem in enumerate(stems) if stem == own]
    plainer = [at for at, stem in enumerate(stems) if not stem]
    fuller = [at for at, stem in enumerate(stems) if not own and re.fullmatch(_OF_THE_EVENT, stem)]
    for at in alike + plainer + fuller:
        says_time = re.search("time|hour|hms|zeit|時", plain(names[at])) is not None
        is_free = at != day_at and at not in taken
        if is_free and holds_times_of_day(table.data.column(at), as_digits=says_time):
            return at
    return None


def _with_clock(table: Table, found: dict[str, int], detected: dict[str, str]) -> dict[str, int]:
    """Add the columns of the time of day and of its zone, where the time is split up so."""
    names = table.data.column_names
    time_at = found["time"]
    free = [at for at in range(len(names)) if at not in found.values()]
    if "clock" not in found and holds_times_of_day(table.data.column(time_at)):
        # The caller has named the time of day, so its day is what is missing.
        for at in [at for at in free if _clock_of(table, at, ()) == time_at][:1]:
            found = found | {"time": at, "clock": time_at}
    elif "clock" not in found and detected.get("clock") in [names[at] for at in free]:
        found = found | {"clock": names.index(detected["clock"])}
    elif "clock" not in found and holds_days(table.data.column(time_at)):
        if (clock_at := _clock_of(table, time_at, found.values())) is not None:
            found = found | {"clock": clock_at}
        elif unused := [names[at] for at in free if holds_times_of_day(table.data.column(at))]:
            both = f"{names[time_at]}+{unused[0]}"
            warn(
                f"{names[time_at]!r} has only days. If {unused[0]!r} is their time of day, "
                f"pass time={both!r} (--time-col {both!r})"
            )
    zones = [at for at in free if plain(names[at]) in ("timezone", "tz", "zeitzone")]
    has_zone = "clock" in found and zones and table.share_filled(zones[0])
    return found | {"zone": zones[0]} if has_zone else found


def _roles_by_position(table: Table, found: dict[str, int], missing: list[str]) -> dict[str, int]:
    """Take the last column of times as the time, and the first others as the user and item."""
    names = table.data.column_names
    id_roles = [role for role in missing if role != "time"]
    free = [at for at, name in enumerate(names) if name.isdigit() and at not in found.values()]
    free = [at for at in free if table.share_filled(at)]
    timed = [at for at in free if at > 0 and looks_like_time(table.data.column(at))]
    if timed and "time" in missing and len(free) > len(id_roles):
        found = found | {"time": timed[-1]}
        clock_at = _clock_of(table, timed[-1], ())
        free = [at for at in free if at not in (timed[-1], clock_at)]
    found = found | dict(zip(id_roles, free, strict=False))
    guess = ", ".join(f"{role} {found[role]}" for role in ("user", "item", "time") if role in found)
    warn(
        f"no header: taking the columns {guess} (from 0); "
        "choose with --user-col, --item-col and --time-col"
    )
    return found


def _warn_of_unused_times(table: Table, used: Collection[int]) -> None:
    unused = [
        name
        for at, name in enumerate(table.data.column_names)
        if at not in used
        and not holds_records(table.data.column(at).type)
        and table.share_filled(at)
        and (looks_like_time(table.data.column(at)) or re.search("time|date|^day$", plain(name)))
    ]
    if unused:
        warn(
            f"column {quote_values(unused)} looks like a time, yet row order is used: "
            "name it with time= or --time-col"
        )
