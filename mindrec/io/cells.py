"""Conversions of Arrow columns into ids, numbers and lists."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.ids import clean_ids, parse_ids
from mindrec.errors import DataError, quote_values, warn

BRACKETED = r"^\[.*\]$"
NO_VALUE = r"(?i)^(na|#?n/a|<na>|nan|nat|null|none|undefined|\(not set\)|\\n|-|0000-00-00[ 0:]*)$"
# What a spreadsheet shows for a formula that failed, in any language, or for too narrow a column.
ERROR_CELL = r"^(#[A-ZÀ-Ü¡¿/]{3,}0?[!?]|#N/?[AVD]|#{3,})$"
_SAMPLED_PLACES = 20
_ROUNDED = r"^\d([.,]\d+)?[Ee]\+\d+$"


def is_text(column: pa.ChunkedArray) -> bool:
    """Return whether a tidy column holds text."""
    return pa.types.is_string(column.type)


def is_list(column: pa.ChunkedArray) -> bool:
    """Return whether a column holds lists, in any of Arrow's layouts."""
    return hasattr(column.type, "value_field")


def holds_records(kind: pa.DataType) -> bool:
    """Return whether a type is a record, or a list of records."""
    return pa.types.is_struct(kind.value_type if hasattr(kind, "value_field") else kind)


def to_mask(values: pa.ChunkedArray) -> np.ndarray:
    """Convert a boolean column to NumPy, with False for null."""
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def matching(column: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    """Return the cells of a text column that match a regular expression."""
    return column.filter(pc.match_substring_regex(column, pattern))


def all_match(column: pa.ChunkedArray, pattern: str) -> bool:
    """Return whether the column is text, and every cell that is not null matches."""
    return is_text(column) and bool(pc.all(pc.match_substring_regex(column, pattern)).as_py())


def sample_of(column: pa.ChunkedArray, size: int) -> pa.ChunkedArray:
    """Return the whole column, or about `size` cells from evenly spaced places in a long one."""
    if len(column) <= size:
        return column
    # Slices, since taking single cells from many chunks would copy all of them first.
    starts = np.linspace(0, len(column), _SAMPLED_PLACES, endpoint=False).astype(int)
    slices = [column.slice(start, size // _SAMPLED_PLACES) for start in starts]
    return pa.chunked_array([chunk for each in slices for chunk in each.chunks], column.type)


def error_cells(column: pa.ChunkedArray) -> np.ndarray:
    """Return a mask of the cells in which a spreadsheet reports an error, such as #DIV/0!."""
    if not is_text(column):
        return np.zeros(len(column), bool)
    is_error = to_mask(pc.starts_with(column, "#")).copy()
    if is_error.any():
        is_error[is_error] = to_mask(pc.match_substring_regex(column.filter(is_error), ERROR_CELL))
    return is_error


def without_no_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replace words such as N/A with null. It is quick on a long column of numbers."""
    if not is_text(column):
        return column
    first, last = (each.as_py() or "" for each in pc.min_max(column).values())
    all_start_with_digits = "1" <= first[:1] <= last[:1] <= "9"
    return column if all_start_with_digits else blanked(column, NO_VALUE)


def blanked(column: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    """Replace the text cells that match a regular expression with null."""
    if not is_text(column):
        return column
    return pc.if_else(pc.match_substring_regex(column, pattern), None, column)


def tidy(column: pa.ChunkedArray, empty: tuple[str, ...] = ("",)) -> pa.ChunkedArray:
    """Cast a column to Arrow's basic layout, trim its text, and turn `empty` and NaN into null."""
    if pa.types.is_dictionary(column.type):
        value_type = _basic_type(column.type.value_type)
        column = column.cast(pa.dictionary(column.type.index_type, value_type))
    column = column.cast(_basic_type(column.type))
    if is_text(column):
        column = pc.utf8_trim_whitespace(column)
        is_empty = pc.is_in(column, pa.array(empty))
        return pc.if_else(is_empty, None, column) if pc.any(is_empty).as_py() else column
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), None, column)
    return column


def _basic_type(kind: pa.DataType) -> pa.DataType:
    """Replace the layouts that polars and DuckDB use, which some Arrow functions don't accept."""
    if pa.types.is_dictionary(kind):
        return _basic_type(kind.value_type)
    if hasattr(kind, "value_field"):
        return pa.list_(_basic_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_basic_type(field.type)) for field in kind])
    if kind == pa.binary_view():
        return pa.binary()
    return pa.string() if kind in (pa.large_string(), pa.string_view(), pa.null()) else kind


def as_numbers(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Convert a column to integers or floats, or return None if some cell is neither."""
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            column.slice(0, 100).cast(kind)  # a failing cast is slow on a long column
            return column.cast(kind)
    return None


def as_clicks(column: pa.ChunkedArray) -> np.ndarray:
    """Convert a tidy column of counts, true and false, or yes and no to numbers of clicks.

    An empty cell is 0, and any other cell is NaN.
    """
    if pa.types.is_nested(column.type):
        return np.full(len(column), np.nan)
    encoded = blanked(column, NO_VALUE).cast(pa.string()).dictionary_encode().combine_chunks()
    text = pc.replace_substring_regex(encoded.dictionary, "(?i)^(t|true|y|yes)$", "1")
    text = pc.replace_substring_regex(text, "(?i)^(f|false|n|no)$", "0")
    text = pc.if_else(pc.match_substring_regex(text, r"^-?\d+([.,]0+)?$"), text, "nan")
    numbers = pc.replace_substring(text, ",", ".").cast(pa.float64())
    return numbers.take(encoded.indices).fill_null(0).to_numpy()


def plain_decimals(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Rewrite 1,234.5 and 1.234,5 as 1234.5, if some cell shows which is the decimal mark."""
    for group, decimal in (", \u00a0", r"\."), (". \u00a0", ","):
        form = rf"^-?(\d+|\d{{1,3}}([{group}]\d{{3}})+)({decimal}\d+)?$"
        # 1,234 could be either. Other than three decimals, two marks or a space settle it.
        proof = rf"{decimal}(\d{{1,2}}|\d{{4,}})$|[{group}].*[{group}{decimal}]|\d \d"
        if all_match(column, form) and matching(column, proof):
            ungrouped = pc.replace_substring_regex(column, f"[{group}]", "")
            return pc.replace_substring(ungrouped, ",", ".")
    return column


def non_numbers(column: pa.ChunkedArray) -> str:
    """Quote a few of a text column's cells that are not plain numbers, for a message."""
    return quote_values(blanked(column, r"^-?\d+(\.\d+)?$").drop_null()[:4].to_pylist(), 3)


def split_lists(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Read text such as `[1, 2]`, `a|b`, `a,b` or `1 2` as lists."""
    text = pc.replace_substring_regex(column, r"""^\[?\s*['"]?|['"]?\s*\]?$""", "")
    separator = next((mark for mark in "|;," if matching(text, f"[{mark}]")), r"\s")
    return pc.split_pattern_regex(text, rf"""['"]?\s*[{separator}]\s*['"]?""")


def joined(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Concatenate several files' columns, as text if their types differ."""
    columns = [column for column in columns if len(column)] or columns[:1]
    if len({column.type for column in columns}) > 1:
        columns = [column.cast(pa.string()) for column in columns]
    return pa.chunked_array(
        [chunk for column in columns for chunk in column.chunks], columns[0].type
    )


def as_ids(column: pa.ChunkedArray, name: str, *, from_text: bool) -> pd.Series:
    """Convert a column without nulls to cleaned ids.

    Args:
        column: The cells.
        name: "user" or "item", for messages.
        from_text: Whether the source has no types, so that whole numbers become integers.
    """
    if pa.types.is_nested(column.type):
        raise DataError(
            f"the {name} column holds lists or records, not ids: name a record's field, as in a.b"
        )
    if not is_text(column):
        return clean_ids(column.to_pandas().rename(name))
    # Plain integers skip the hash table below, which slows down once it outgrows the CPU's cache.
    numbers = as_numbers(column) if from_text else None
    is_whole = numbers is not None and numbers.type == pa.int64()
    if numbers is not None and is_whole and numbers.cast(pa.string()).equals(column):
        return numbers.to_pandas()
    encoded = column.dictionary_encode().combine_chunks()
    _warn_of_doubtful_ids(encoded.dictionary, name)
    if from_text:
        column = parse_ids(encoded.dictionary).take(encoded.indices)
    return column.to_pandas()


def _warn_of_doubtful_ids(ids: pa.Array, name: str) -> None:
    an_id = "an item id" if name == "item" else f"a {name} id"
    doubts = {
        NO_VALUE: f"counts as {an_id}; if it means none, filter it out with where= or --where",
        _ROUNDED: (
            f"looks rounded by a spreadsheet, so {an_id} may stand for several: export ids as text"
        ),
    }
    for pattern, doubt in doubts.items():
        if found := matching(ids, pattern):
            warn(f"{quote_values(found[:4].to_pylist(), 3)} {doubt}")
