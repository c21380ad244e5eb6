"""Parsing the times in logs. Numbers stay numbers; dates become datetimes in UTC."""

import re
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.errors import ConfigError, DataError, quote_values, warn
from mindrec.io.cells import all_match, as_numbers, blanked, is_text, matching, tidy, to_mask

_NUMERIC_DATE = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?:,?( )|(T)|\b)"
_MONTH = (
    "(?i:jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
# 31 Jan 2024, January 31, 2024 or 31-Jan-24, followed by nothing or by a time of day.
_NAMED_DATE = (
    rf"^(\d\d?[ -]{_MONTH}[ -]\d{{4}}|{_MONTH} \d\d?,? \d{{4}}|\d\d?-{_MONTH}-\d\d)($|,? \d\d?:)"
)
# Only text that matches this is parsed. Given anything else, pandas would swap an impossible month
# with the day, or add today's date to a time of day.
_DATE = r"\d{4}[-/.](0?[1-9]|1[0-2])[-/.]\d|\d{8}T|[A-Za-z]{3}.*\d{4}|\d-[A-Za-z]{3}-\d\d"
_TWELVE_HOURS = r"(?i)([^\d:](?:{}):\d\d(?::[\d.]+)?)\pZ*{}\.?m\b\.?"
_FIRST_EPOCH_SECOND = 3e8  # 1979


def require_day_first(day_first: object) -> None:
    """Refuse a `day_first` option that is not a bool or None."""
    if not isinstance(day_first, bool | None):
        raise ConfigError(f"day_first must be True, False or None, not {day_first!r}")


def looks_like_time(column: pa.ChunkedArray) -> bool:
    """Return whether the first cells are dates, or Unix times between 1990 and 2040."""
    head = tidy(column[:200])
    head = head.cast(pa.string()) if pa.types.is_integer(head.type) else head
    unix = r"^([6-9]\d{8}|1\d{9}|2[01]\d{8})(\d{3}){0,3}(\.\d+)?$"
    return pa.types.is_temporal(head.type) or all_match(
        head, rf"{unix}|{_NUMERIC_DATE}|{_NAMED_DATE}|^\d{{4}}[-/]\d\d[-/]\d\d"
    )


def proven_day_first(column: pa.ChunkedArray) -> bool | None:
    """Return whether dates such as 1/2/2024 start with the day, or None if it doesn't matter.

    Raises:
        DataError: The order matters, and the dates don't show it.
    """
    if not is_text(column) or not (dates := matching(column, _NUMERIC_DATE)):
        return None
    distinct = pc.list_element(pc.split_pattern(dates, " ", max_splits=1), 0).unique().to_pandas()
    first, second, third = distinct.str.extract(_NUMERIC_DATE)[[0, 1, 2]].astype(int).to_numpy().T
    problem = "day from month" if (first > 12).any() == (second > 12).any() else ""
    # With a two-digit year, either end may be the year. It is taken to be the end that varies
    # less. On a tie, only dashes suggest that it comes first.
    could_start_with_year = second.max() <= 12 and third.max() <= 31
    first_varies_less = np.ptp(first) < np.ptp(third) + ("-" in distinct[0])
    if not problem and could_start_with_year and first_varies_less:
        problem = "day from year (the order is ambiguous; year-month-day counts as month first)"
    if problem and (first != second).any():
        advice = "pass day_first=True or False (--day-first or --month-first)"
        raise DataError(
            f"can't tell {problem} in {quote_values(distinct[first != second], 2)}: {advice}"
        )
    return None if problem else bool((first > 12).any())


def parse_times(column: pa.ChunkedArray, day_first: bool | None) -> pd.Series:
    """Convert a column without nulls to numbers, or to datetimes in UTC."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column.cast(pa.timestamp(getattr(column.type, "unit", "ms"))).to_pandas()
    numbers = column if pa.types.is_floating(column.type) else as_numbers(column)
    if numbers is not None:
        return pd.Series(_in_one_unit(numbers.to_numpy()))
    encoded = column.cast(pa.string()).dictionary_encode().combine_chunks()
    written = encoded.dictionary
    text = _year_first(written, proven_day_first(written) if day_first is None else day_first)
    # pandas' fast parsers don't take AM and PM, so they are removed here and added back as hours.
    afternoon = to_mask(pc.match_substring_regex(text, _TWELVE_HOURS.format(r"0?\d|1[01]", "p")))
    midnight = to_mask(pc.match_substring_regex(text, _TWELVE_HOURS.format("12", "a")))
    text = pc.replace_substring_regex(text, _TWELVE_HOURS.format(r"\d\d?", "[ap]"), r"\1")
    is_short = to_mask(pc.less(pc.utf8_length(text), 64))
    is_date = to_mask(pc.match_substring_regex(text, _DATE)) & is_short
    unparsed = text.to_pandas()[is_date]
    times = np.full(len(text), "NaT", "datetime64[us]")
    # From fast to slow: ISO, twice the format of the first unparsed value, then value by value.
    for form in ("ISO8601", None, None, "mixed"):
        # pandas warns of each format that it has to guess.
        with warnings.catch_warnings(action="ignore"):
            parsed = pd.to_datetime(unparsed, format=form, utc=True, errors="coerce")
        times[unparsed.index] = parsed.dt.tz_localize(None)
        unparsed = unparsed[parsed.isna()]
    if faulty := written.filter(np.isnat(times)):
        # In a column of numbers with a few words, the words are the fault.
        examples = blanked(faulty, r"^[\d.]+$").drop_null() or faulty
        raise DataError(
            f"can't read {quote_values(examples[:4].to_pylist(), 3)} as a time: "
            "fix those cells, or name another column with time= or --time-col"
        )
    times += (afternoon.astype(int) - midnight) * np.timedelta64(12, "h")
    return pd.Series(times[encoded.indices.to_numpy()])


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


def _year_first(text: pa.Array, day_first: bool | None) -> pa.Array:
    """Rewrite dates such as 1/2/2024 and 1/2/24 as 2024-1-2."""
    if not (dates := matching(text, _NUMERIC_DATE)):
        return text
    order = r"\3-\2-\1" if day_first else r"\3-\1-\2"
    if (
        not day_first
        and all_match(dates, r"^\d\d.(0\d|1[0-2]).\d\d(\D|$)")
        and matching(dates, r"^(1[3-9]|[2-9])")
    ):
        warn(f"reading dates such as {dates[0].as_py()!r} as year, month and day")
        order = r"\1-\2-\3"
    text = pc.replace_substring_regex(text, _NUMERIC_DATE, order + r"\4\5")
    for decades, century in ("0-6", "20"), ("7-9", "19"):
        text = pc.replace_substring_regex(text, rf"^[{decades}]\d-\d\d?-\d", century + r"\0")
    return text
