"""Times as they are outside a model, before a `Clock` has turned them into ticks."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

# One time: ISO text in UTC for a date, a number, or None if it is unknown.
Time = str | int | float | None

# Numbers count as Unix times if they fall between the years 1979 and 2286 in one of these units.
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNIX_SECONDS = (3e8, 1e10)


def unix_unit(number: float) -> str | None:
    """Returns the unit in which a number is a likely Unix time, if there is one."""
    low, high = _UNIX_SECONDS
    return next((unit for unit, ticks in _PER_SECOND.items() if low < number / ticks < high), None)


def unix_nanoseconds(moment: Time) -> float | None:
    """Reads a date, or a number that is a likely Unix time in any unit."""
    if moment is None:
        return None
    if isinstance(moment, str):
        stamp = pd.Timestamp(moment)
        microseconds = stamp.to_datetime64().astype("datetime64[us]").astype(np.int64)
        return int(microseconds) * 1000 + stamp.nanosecond
    unit = unix_unit(moment)
    return None if unit is None else moment * (10**9 // _PER_SECOND[unit])


def is_later(moment: Time, other: Time) -> bool:
    """Says whether a time is known to be after another.

    Dates and Unix times in any unit compare with each other.
    """
    unix = unix_nanoseconds(moment)
    other_unix = unix_nanoseconds(other)
    if unix is not None and other_unix is not None:
        return unix > other_unix
    if isinstance(moment, int | float) and isinstance(other, int | float):
        return moment > other
    return False


def latest(times: Iterable[Time]) -> Time:
    """Returns the latest of the times, or None if none is known."""
    result = None
    for moment in times:
        if result is None or is_later(moment, result):
            result = moment
    return result


def listed(times: np.ndarray) -> list[Time]:
    """Returns each entry of an array of dates, durations or numbers as a `Time`."""
    if times.dtype.kind == "M":
        return np.datetime_as_string(times).tolist()
    return (times.view(np.int64) if times.dtype.kind == "m" else times).tolist()
