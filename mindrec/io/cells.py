"""Turning columns of cells into ids, numbers and lists."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.ids import clean_ids, parse_ids
from mindrec.errors import DataError, MindrecWarning, listing

NO_VALUE = pa.array(["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "-"])


def is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type)


def is_list(column: pa.ChunkedArray) -> bool:
    return hasattr(column.type, "value_field")


def tidy(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text without stray spaces, and null for empty cells and NaN."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        column = pc.utf8_trim_whitespace(column.cast(pa.string()))
        return blanked(column, pc.equal(column, ""))
    return blanked(column, pc.is_nan(column)) if pa.types.is_floating(column.type) else column


def blanked(column: pa.ChunkedArray, where: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(where, None, column) if pc.any(where).as_py() else column


def without_placeholders(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Null for NA and its kin. Never for ids, where such text may be meant."""
    return blanked(column, pc.is_in(pc.utf8_lower(column), NO_VALUE)) if is_text(column) else column


def as_numbers(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Text as integers or floats, if all of it is."""
    for kind in (pa.int64(), pa.float64()):
        try:
            column.slice(0, 100).cast(kind)  # a failing cast is slow on a long column
            return column.cast(kind)
        except pa.ArrowInvalid:
            continue
    return None


def plain_decimals(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Rewrite 1,234.5 and 1.234,5 as 1234.5, where some cell shows which mark is the decimal one."""
    for group, decimal in (", \u00a0", r"\."), (". \u00a0", ","):
        form = rf"^-?(\d+|\d{{1,3}}([{group}]\d{{3}})+)({decimal}\d+)?$"
        proof = rf"{decimal}(\d{{1,2}}|\d{{4,}})$|[{group}].*[{group}{decimal}]|\d \d"
        if (
            pc.all(pc.match_substring_regex(column, form)).as_py()
            and pc.any(pc.match_substring_regex(column, proof)).as_py()
        ):
            return pc.replace_substring(pc.replace_substring_regex(column, f"[{group}]", ""), ",", ".")
    return column


def non_numbers(column: pa.ChunkedArray) -> list[str]:
    """The cells of a text column that are not plain numbers."""
    return column.filter(pc.invert(pc.match_substring_regex(column, r"^-?\d+(\.\d+)?$"))).to_pylist()


def split_lists(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Read text such as `[1, 2]`, `a|b`, `a,b` or `1 2` as lists."""
    text = pc.replace_substring_regex(column, r"^\[\s*|\s*\]$", "")
    separator = next((mark for mark in "|;," if pc.any(pc.match_substring(text, mark)).as_py()), r"\s")
    text = pc.replace_substring_regex(text, r"""^['"]|['"]$""", "")
    return pc.split_pattern_regex(text, rf"""['"]?\s*[{separator}]\s*['"]?""")


def is_bracketed(column: pa.ChunkedArray) -> bool:
    return is_text(column) and bool(pc.all(pc.match_substring_regex(column.slice(0, 1000), r"^\[.*\]$")).as_py())


def joined(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Several files' columns as one: text, if their types differ."""
    columns = [column for column in columns if len(column)] or columns[:1]
    if len({column.type for column in columns}) > 1:
        columns = [column.cast(pa.string()) for column in columns]
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks], columns[0].type)


def as_ids(column: pa.ChunkedArray, name: str, *, from_text: bool) -> pd.Series:
    """A column without nulls as cleaned ids."""
    if pa.types.is_nested(column.type):
        raise DataError(f"the {name} column holds lists or records, not ids")
    if not (from_text and is_text(column)):
        return clean_ids(column.to_pandas().rename(name))
    encoded = column.dictionary_encode().combine_chunks()
    distinct = parse_ids(encoded.dictionary)
    if is_text(distinct):
        placeholder = pc.is_in(pc.utf8_lower(distinct), NO_VALUE)
        if pc.any(placeholder).as_py() and not is_text(parse_ids(distinct.filter(pc.invert(placeholder)))):
            found = distinct.filter(placeholder).to_pylist()
            message = f"{listing(found)} counts as a {name} id; if it means none, filter it out with where= or --where"
            warnings.warn(message, MindrecWarning, stacklevel=2)
    return distinct.take(encoded.indices).to_pandas()


def to_mask(values: pa.ChunkedArray) -> np.ndarray:
    return values.fill_null(False).to_numpy(zero_copy_only=False)
