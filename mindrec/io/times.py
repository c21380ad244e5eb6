"""Times in the forms that logs use. Numbers stay numbers; dates become datetimes in UTC."""

import re
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.errors import DataError, listing
from mindrec.io.cells import as_numbers, is_text, tidy

_NUMERIC_DATE = r"^(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d{2})(?!\d),?"
_DATE = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{8}T|[A-Za-z]{3}.*\d{4}|\d-[A-Za-z]{3}-\d\d"
_FIRST_EPOCH_SECOND = 3e8  # 1979


def looks_like_time(column: pa.ChunkedArray) -> bool:
    """Whether the first cells are dates, or Unix times between 1990 and 2040."""
    if pa.types.is_temporal(column.type):
        return True
    if not (is_text(column) or pa.types.is_integer(column.type)):
        return False
    cells = tidy(column.slice(0, 200)).drop_null().cast(pa.string()).to_pylist()
    unix = r"([6-9]\d{8}|1\d{9}|2[01]\d{8})(\d{3}){0,3}(\.\d+)?$"
    return bool(cells) and all(re.match(rf"{unix}|{_NUMERIC_DATE}|\d{{4}}[-/]\d\d[-/]\d\d", cell) for cell in cells)


def proven_day_first(column: pa.ChunkedArray) -> bool | None:
    """Whether dates such as 1/2/2024 start with the day, if the column shows it."""
    if not is_text(column):
        return None
    high = r"(1[3-9]|[23]\d)"
    forms = rf"^{high}[-/.]\d\d?[-/.]\d\d", rf"^\d\d?[-/.]{high}[-/.]\d\d"
    first, second = (pc.any(pc.match_substring_regex(column, form)).as_py() for form in forms)
    return None if first == second else first


def is_clock(column: pa.ChunkedArray) -> bool:
    """Whether the cells are times of day without a date."""
    pattern = r"^\s*\d{1,2}:\d\d(:[\d.]+)?\s*([AaPp][Mm])?\s*$"
    return is_text(column) and bool(pc.all(pc.match_substring_regex(column.slice(0, 200), pattern)).as_py())


def parse_times(column: pa.ChunkedArray, day_first: bool | None) -> pd.Series:
    """`column` has no nulls."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column.cast(pa.timestamp(getattr(column.type, "unit", "ms"))).to_pandas()
    numbers = as_numbers(column) if not pa.types.is_floating(column.type) else column
    if numbers is not None:
        return pd.Series(_in_one_unit(numbers.to_numpy()))
    encoded = column.cast(pa.string()).dictionary_encode().combine_chunks()
    written = encoded.dictionary.to_pandas()
    text = _year_first(written, day_first)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas remarks on each format that it has to guess
        times = _to_datetime(text.where(text.str.contains(_DATE)), "ISO8601")
        # From fast to slow: ISO, the format of the first remaining value, then each value on its own.
        for form in (None, "mixed"):
            if len(rest := text[times.isna() & text.str.contains(_DATE) & (text.str.len() < 64)]):
                times[rest.index] = _to_datetime(rest, form)
    if times.isna().any():
        faulty = written[times.isna()]
        odd = faulty[~faulty.str.fullmatch(r"[\d.]+")]
        raise DataError(
            f"can't read {listing((odd if len(odd) else faulty).tolist(), 3)} as a time: fix those cells, or name "
            "another column with time= or --time-col"
        )
    return pd.Series(times.to_numpy()[encoded.indices.to_numpy()])


def _to_datetime(text: pd.Series, form: str | None) -> pd.Series:
    try:
        return pd.to_datetime(text, format=form, utc=True, errors="coerce").dt.tz_localize(None).dt.as_unit("us")
    except (ValueError, OverflowError, re.error):
        return pd.Series(pd.NaT, text.index, "datetime64[us]")


def _in_one_unit(numbers: np.ndarray) -> np.ndarray:
    """Bring a mix of Unix seconds, milliseconds and finer units to the finest of them."""
    if not np.isfinite(numbers).all():
        raise DataError("the time column holds an infinite value: fix that cell")
    if numbers.min() < _FIRST_EPOCH_SECOND or numbers.max() / numbers.min() < 100:
        return numbers
    units = (np.log10(numbers / _FIRST_EPOCH_SECOND) // 3).astype(np.int64).clip(0, 3)
    return numbers * 1000 ** (units.max() - units)


def _year_first(text: pd.Series, day_first: bool | None) -> pd.Series:
    """Rewrite dates such as 1/2/2024, whose order of day and month the whole column has to settle."""
    parts = text.str.extract(_NUMERIC_DATE + "(.*)", flags=re.ASCII).dropna()
    if parts.empty:
        return text
    first, second = parts[0].astype(int), parts[1].astype(int)
    if day_first is None:
        day_first = bool((first > 12).any())
        if day_first == (second > 12).any() and (first != second).any():
            raise DataError(
                f"can't tell day from month in {listing(text[parts.index[first != second]].tolist(), 2)}: "
                "pass day_first=True or False (--day-first or --month-first)"
            )
    day, month = (first, second) if day_first else (second, first)
    year = parts[2].astype(int)
    year = year.where(year >= 100, year + np.where(year < 70, 2000, 1900))
    dates = year.astype(str) + "-" + month.astype(str).str.zfill(2) + "-" + day.astype(str).str.zfill(2) + parts[3]
    # Left to itself, the fallback parser would swap an impossible month with the day.
    return dates.where(month <= 12, "").reindex(text.index).fillna(text)
