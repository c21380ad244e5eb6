"""Which of a log's columns hold the user, the item and the time."""

import re
import warnings
from typing import NamedTuple

from mindrec.errors import DataError, MindrecWarning, listing
from mindrec.io.delimited import Table
from mindrec.io.names import Column, named_column, plain, usual_column
from mindrec.io.times import is_clock, looks_like_time


class Roles(NamedTuple):
    """Column positions. `clock` is a time of day that completes a `time` column of dates."""

    user: int
    item: int
    time: int | None
    clock: int | None = None


def option(role: str) -> str:
    return f"{role}= or --{role}-col"


def find_roles(table: Table, user: Column, item: Column, time: Column | bool, detected: dict[str, str]) -> Roles:
    """Columns that were not given are found by name or, without a header, by position. `time=False` means none."""
    names, columns = table.data.column_names, table.data.columns
    given = {"user": user, "item": item, "time": None if time is False else time}
    found = {role: None if name is None else named_column(names, name, table.name) for role, name in given.items()}
    chosen = [position for position in found.values() if position is not None]
    if len(set(chosen)) < len(chosen):
        raise DataError("the user, item and time must be three different columns")
    open_roles = [role for role, name in given.items() if name is None and not (role == "time" and time is False)]
    clock = None
    if table.has_header:
        dates = [at for at, name in enumerate(names) if "date" in plain(name)]
        clocks = [at for at, name in enumerate(names) if plain(name) == "time" and is_clock(columns[at])]
        if "time" in open_roles and len(dates) == len(clocks) == 1:
            open_roles.remove("time")
            found["time"], clock = dates[0], clocks[0]
        for role in open_roles:
            if detected.get(role) in names and names.index(detected[role]) not in found.values():
                found[role] = names.index(detected[role])
            else:
                found[role] = usual_column(names, role, option(role), list(found.values()))
    elif "user" in open_roles or "item" in open_roles:
        free = [at for at in range(len(names)) if at not in chosen]
        timed = [at for at in free if at and looks_like_time(columns[at])]
        if timed and "time" in open_roles and len(free) >= len(open_roles):
            found["time"] = free.pop(free.index(timed[-1]))
        found |= dict(zip([role for role in open_roles if role != "time"], free, strict=False))
        guess = ", ".join(f"{role} {position}" for role, position in found.items() if position is not None)
        _warn(
            f"no header: taking the columns {guess}, counted from 0; choose with --user-col, --item-col and --time-col"
        )
    user_at, item_at, time_at = found.values()
    if user_at is None or item_at is None:
        role = "user" if user_at is None else "item"
        raise DataError(f"{table.name} has no {role} column among {listing(names, 20)}: name it with {option(role)}")
    if time_at is None and time is not False:
        unused = [at for at in range(len(names)) if at not in (user_at, item_at)]
        if timely := [
            names[at] for at in unused if looks_like_time(columns[at]) or re.search("time|date", plain(names[at]))
        ]:
            _warn(f"column {listing(timely)} looks like a time, yet row order is used: name it with {option('time')}")
    return Roles(user_at, item_at, time_at, clock)


def _warn(message: str) -> None:
    warnings.warn(message, MindrecWarning, stacklevel=3)
