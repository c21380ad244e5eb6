"""A log's times. Numbers stay numbers; dates become datetimes in UTC."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.clock import DAY
from mindrec.data.column_types import MAX_EXACT_FLOAT
from mindrec.data.dates import DateOrderError, Dates, read_dates
from mindrec.errors import ConfigError, DataError, quote_values, warn
from mindrec.io.cells import (
    NO_VALUE,
    all_match,
    as_numbers,
    blanked,
    is_text,
    matching,
    sample_of,
    tidy,
)

ORDER_ADVICE = "pass day_first=True or False (--day-first or --month-first)"
_ZONE_ADVICE = "say what it stands for, as in zones={'CST': '-06:00'} or --zones CST=-06:00"
_FIRST_EPOCH_SECOND = 3e8  # 1979
_UNIX_TIME = r"^([6-9]\d{8}|1\d{9}|2[01]\d{8})(\d{3}){0,3}(\.\d+)?$"  # from 1990 to 2040
_MIDNIGHT = r"(?i)[ T](0?0:00(:00(\.0+)?)?Z?|12:00(:00)? AM)$"
_SAMPLE = 200
_DATE_NAMES = r"(?i)(?<!up)(?<!vali)(?<!candi)date|datum|published|created|日付|日時"
_SERIAL_DAY = r"^[34]\d{4}([.,]\d+)?$"  # from 1982 to 2036
_SERIAL_OF_1970 = 25_569


def require_day_first(day_first: object) -> None:
    """Refuse a `day_first` option that is not a bool or None."""
    if not isinstance(day_first, bool | None):
        raise ConfigError(f"day_first must be True, False or None, not {day_first!r}")


def require_zones(zones: object) -> None:
    """Refuse a `zones` option that does not map names to zones."""
    if not isinstance(zones, Mapping) or not all(isinstance(name, str) and name for name in zones):
        raise ConfigError(f"zones must be such as {{'CST': '-06:00'}}, not {zones!r:.60}")
    for name, zone in zones.items():
        dates = _at_noon_in(pa.array([str(zone)]))
        if np.isnat(dates.times[0]) or not dates.has_zone[0]:
            raise ConfigError(
                f"the zone for {name!r} must be an offset such as -06:00, or a place such as "
                f"America/Chicago, not {zone!r:.60}"
            )


def looks_like_time(column: pa.ChunkedArray) -> bool:
    """Return whether most cells are dates or Unix times."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return True
    text = _some_text(column)
    half = len(text) / 2
    return len(matching(text, _UNIX_TIME)) > half or _read_quietly(text).is_date.sum() > half


def holds_days(column: pa.ChunkedArray) -> bool:
    """Return whether most cells are dates, and none has a time of day."""
    text = pc.replace_substring_regex(_some_text(column), _MIDNIGHT, "")
    if matching(text, ":"):
        return False
    dates = _read_quietly(text)
    return dates.is_date.sum() > len(text) / 2 and dates.are_days


def holds_times_of_day(column: pa.ChunkedArray, *, as_digits: bool = False) -> bool:
    """Return whether most cells are such as 9:30. With `as_digits`, 930 and 093000 count too."""
    text = _some_text(column)
    form = r"^(1[89]\d\d-\d\d-\d\d[ T])?\D*\d\d?[:時]" + (r"|^\d{1,6}$" if as_digits else "")
    if len(matching(text, form)) <= len(text) / 2:
        return False
    times = _read_quietly(with_time_of_day(pa.scalar("2000-01-01"), text)).times
    return (~np.isnat(times)).sum() > len(text) * (0.9 if as_digits else 0.5)


def holds_zones(column: pa.ChunkedArray) -> bool:
    """Return whether every cell is written like a time zone."""
    dates = _at_noon_in(column.drop_null().cast(pa.string()).unique())
    return bool(dates.has_zone.all())


def with_time_of_day(days: pa.ChunkedArray | pa.Scalar, clocks: pa.ChunkedArray) -> pa.ChunkedArray:
    """Join days and their times of day into text. A row that lacks either has no time."""
    days = pc.replace_substring_regex(days.cast(pa.string()), _MIDNIGHT, "")
    text = blanked(clocks.cast(pa.string()), NO_VALUE)
    # Spreadsheets and databases put a time of day on their calendar's first day.
    text = pc.replace_substring_regex(text, r"^(1899-12-3[01]|1900-01-01|1970-01-01)[ T]", "")
    if len(matching(text, r"^\d{1,6}$")) > len(text.drop_null()) / 2:
        longest = pc.max(pc.utf8_length(matching(text, r"^\d{1,6}$"))).as_py()
        # As a number, a time loses the zeros at its start. Two digits at most are hours.
        text = pc.utf8_rpad(pc.utf8_lpad(text, longest + longest % 2, "0"), 6, "0")
        text = pc.replace_substring_regex(text, r"^(\d\d)(\d\d)(\d\d)$", r"\1:\2:\3")
    return pc.binary_join_element_wise(days, text, " ")


def with_zones(column: pa.ChunkedArray, zones: Mapping[str, str]) -> pa.ChunkedArray:
    """Replace the names of zones in a column of text with what the caller says they stand for."""
    for name, zone in zones.items() if is_text(column) else ():
        pattern = rf"(?i)(^|\PL)\Q{name}\E($|\PL)"
        column = pc.replace_substring_regex(column, pattern, rf"\1{zone}\2")
    return column


def with_serial_dates(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert a spreadsheet's day numbers, such as 45352.5, in a column named for dates."""
    if not re.search(_DATE_NAMES, name) or pa.types.is_temporal(column.type):
        return column
    if not any(re.match(_SERIAL_DAY, str(cell)) for cell in column[:_SAMPLE].to_pylist()):
        return column
    text = pc.replace_substring(blanked(tidy(column), NO_VALUE).cast(pa.string()), ",", ".")
    if not all_match(text, _SERIAL_DAY):
        return column
    warn(f"the numbers in the column {name!r} are read as a spreadsheet's dates")
    seconds = pc.round(pc.multiply(pc.subtract(text.cast(pa.float64()), _SERIAL_OF_1970), DAY))
    return seconds.cast(pa.int64()).cast(pa.timestamp("s")).cast(pa.string())


def parse_times(column: pa.ChunkedArray, day_first: bool | None) -> pd.Series:
    """Convert a column without nulls to numbers, or to datetimes in UTC."""
    return times_and_order(column, day_first)[0]


def times_and_order(
    column: pa.ChunkedArray, day_first: bool | None
) -> tuple[pd.Series, bool | None]:
    """Return what `parse_times` does, and whether the dates start with the day, if known."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column.cast(pa.timestamp(getattr(column.type, "unit", "ms"))).to_pandas(), day_first
    numbers = _as_exact_numbers(column)
    if numbers is not None and not _are_compact_dates(numbers):
        return pd.Series(_in_one_unit(numbers.to_numpy())), day_first
    if numbers is not None:
        column = numbers.cast(pa.int64())
    text = column.cast(pa.string())
    dates = read_dates(text, day_first)
    if dates.doubt is not None:
        advice = ORDER_ADVICE if isinstance(dates.doubt, DateOrderError) else _ZONE_ADVICE
        raise type(dates.doubt)(f"{dates.doubt}: {advice}")
    if faulty := text.filter(np.isnat(dates.times)).unique():
        # In a column of numbers with a few words, the words are the fault.
        examples = blanked(faulty, r"^[\d.]+$").drop_null() or faulty
        raise DataError(
            f"can't read {quote_values(examples[:4].to_pylist(), 3)} as a time: "
            "fix those cells, or name another column with time= or --time-col"
        )
    return pd.Series(dates.times), dates.day_first


def _some_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return some of a column's filled cells as text, or none if its type has no plain text."""
    cells = tidy(sample_of(column, _SAMPLE))
    is_plain = is_text(cells) or pa.types.is_primitive(cells.type)
    if not is_plain or pa.types.is_duration(cells.type):
        return pa.chunked_array([], pa.string())
    return blanked(cells.cast(pa.string()), NO_VALUE).drop_null()


def _read_quietly(text: pa.ChunkedArray) -> Dates:
    return read_dates(text, day_first=True)  # any fixed order tells a date from other text


def _at_noon_in(zones: pa.Array) -> Dates:
    return read_dates(pc.binary_join_element_wise("2000-01-01 12:00", zones, " "))


def _as_exact_numbers(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Like `as_numbers`. Where floats would round whole numbers, fractions are dropped instead."""
    if pa.types.is_floating(column.type):
        return column
    numbers = as_numbers(column)
    are_floats = numbers is not None and is_text(column) and numbers.type == pa.float64()
    if are_floats and (pc.max(pc.abs(numbers)).as_py() or 0) >= MAX_EXACT_FLOAT:
        whole = as_numbers(pc.replace_substring_regex(column, r"\.\d*$", ""))
        return whole if whole is not None and whole.type == pa.int64() else numbers
    return numbers


def _are_compact_dates(numbers: pa.ChunkedArray) -> bool:
    """Return whether most of the distinct numbers spell dates, as 20240131 does."""
    some = sample_of(numbers, _SAMPLE).unique().to_numpy()
    if not len(some) or some.max() < 19e6 or not np.isfinite(some).all() or (some % 1).any():
        return False
    times = read_dates(pa.array([f"{number:.0f}" for number in some])).times
    return (~np.isnat(times)).sum() > len(some) / 2


def is_cut(times: pa.ChunkedArray) -> bool:
    """Return whether the last time has lost its end.

    It has if its pattern of digits and marks is new, and is the start of an earlier time's pattern.
    """
    *earlier, last = (_pattern(str(time or "")) for time in times[-200:].to_pylist())
    longer = [pattern for pattern in earlier if pattern.startswith(last) and len(pattern) >= 8]
    return last not in earlier and bool(longer or re.search(r":0?$|:00\.$", last))


def _pattern(time: str) -> str:
    """Replace a time's digits with 0, and drop a fraction of a second, whose length may vary."""
    return re.sub(r"(:00:00|^0{8,})[.,]0+", r"\1", re.sub(r"\d", "0", time))


def _in_one_unit(numbers: np.ndarray) -> np.ndarray:
    """Convert a mix of Unix seconds, milliseconds and finer units to the commonest of them.

    Numbers that are no Unix time, such as 0, stay as they are.
    """
    if not np.isfinite(numbers).all():
        raise DataError("the time column holds an infinite value: fix that cell")
    if not len(numbers) or numbers.max() < 100 * max(float(numbers.min()), _FIRST_EPOCH_SECOND):
        return numbers
    # `units` is 0 for seconds, 1 for milliseconds, and so on.
    units, rest = np.divmod(np.log10(numbers.clip(min=1) / _FIRST_EPOCH_SECOND), 3)
    dated = (units >= 0) & (units <= 3) & (rest < 1.4)  # up to the year 2200
    # A counter, unlike a mix of units, has many values between the units' ranges.
    if len(np.unique(numbers[~dated & (units >= 0)])) > 1 + dated.sum() / 100:
        return numbers
    if len(np.unique(units[dated])) < 2:
        return numbers
    # The commonest unit is kept, so that one odd row doesn't change every other row's time.
    counts = np.bincount(units[dated].astype(np.int64))
    commonest = np.flatnonzero(counts == counts.max())[-1]
    steps = np.where(dated, commonest - units, 0).astype(np.int64)
    unit = ("seconds", "milliseconds", "microseconds", "nanoseconds")[commonest]
    odd = quote_values(numbers[steps != 0][:4].tolist(), 3)
    warn(f"times such as {odd} are in another unit than the rest, and were converted to {unit}")
    converted = numbers * 1000 ** steps.clip(min=0)
    converted[steps < 0] //= 1000 ** -steps[steps < 0]
    return converted
