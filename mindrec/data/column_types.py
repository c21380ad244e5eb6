"""The types that an attribute can have, and how cells are read as each."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.dates import read_dates
from mindrec.data.ids import parse_ids

NUMBER = "number"
BOOLEAN = "boolean"
TIME = "time"
TEXT = "text"
# What a column of each type holds, in the words of a message.
CONTENTS = {
    NUMBER: "numbers",
    BOOLEAN: "true or false",
    TIME: "times such as 2024-03-01 12:00",
    TEXT: "text",
}

_TRUE = ("true", "yes", "y", "1")
_FALSE = ("false", "no", "n", "0")
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$"
_SAMPLE = 1000
# Floats hold every whole number up to this one, and not all above it.
MAX_EXACT_FLOAT = 2**53
TIME_NAMES = re.compile(
    r"(?i)(?<!up)(?<!vali)date|time|tstamp|ymd|day|created|published|(ed|paid|[ _-])(at|on)$|dt$"
    "|datum|zeit|fecha|日|時"
)


def type_of(kind: pa.DataType) -> str | None:
    """Returns the name of the type that holds an Arrow type, or None for Arrow's null."""
    if pa.types.is_null(kind):
        return None
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return NUMBER
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return TIME
    return BOOLEAN if pa.types.is_boolean(kind) else TEXT


def read_as(values: pa.Array, wanted: str) -> pa.Array:
    """Converts cells to a type. One that can't be read as it becomes empty."""
    if type_of(values.type) == wanted:
        return values
    if wanted == TEXT:
        return values.cast(pa.string())
    readers = {NUMBER: _numbers, BOOLEAN: _booleans, TIME: _times}
    return readers[wanted](_trimmed(values))


def unread(values: pa.Array, read: pa.Array) -> np.ndarray:
    """Returns which cells had a value that `read_as` lost."""
    if read.null_count == values.null_count:
        return np.zeros(len(values), bool)
    return np.asarray(read.is_null()) & np.asarray(_trimmed(values).is_valid())


def prevailing_type(values: pa.Array, among: Sequence[str] = (NUMBER, TIME)) -> str | None:
    """Returns the type of an array, or for text the first type that most of its cells can take."""
    if type_of(values.type) != TEXT:
        return type_of(values.type)
    text = _trimmed(values).drop_null()
    text = text.take(np.arange(0, len(text), 1 + len(text) // _SAMPLE))
    return next((each for each in among if 2 * read_as(text, each).null_count < len(text)), TEXT)


def may_be_dates(name: str, text: pa.Array) -> bool:
    """Tells whether to try a column as dates. 1.10.24 and 20240301 need a name that says so."""
    are_codes = pc.match_substring_regex(text, r"^(\d+|\d\d?[.-]\d\d?[.-]\d\d|\d\d?\pL+\d+)$")
    return bool(TIME_NAMES.search(name)) or not pc.all(are_codes).as_py()


def too_large_for_floats(values: pa.Array) -> np.ndarray:
    """Returns which cells are whole numbers, or spell them, that a float would round."""
    is_rounded = np.zeros(len(values), bool)
    if pa.types.is_integer(values.type) or pa.types.is_string(values.type):
        text = _matching(_trimmed(values), r"^[+-]?\d{16,40}(\.0*)?$")
        wholes = [int(cell.partition(".")[0]) for cell in text.drop_null().to_pylist()]
        is_rounded[np.asarray(text.is_valid())] = [abs(each) > MAX_EXACT_FLOAT for each in wholes]
    return is_rounded


def without_strays(values: pa.Array) -> pa.Array:
    """Empties the words in text that is mostly numbers or times."""
    prevailing = prevailing_type(values)
    if prevailing is None or prevailing == type_of(values.type):
        return values
    return pc.if_else(read_as(values, prevailing).is_valid(), values, None)


def joined(parts: Sequence[pa.Array]) -> pa.Array:
    """Joins arrays in an Arrow type that holds them all. Blank ones have no say in it."""
    kinds = [part.type for part in parts if not is_blank(part)]
    kinds = kinds or [part.type for part in parts if type_of(part.type)][-1:]
    kind = _common(kinds) if kinds else pa.null()
    return pa.concat_arrays(
        [pa.nulls(len(part), kind) if is_blank(part) else part.cast(kind, False) for part in parts]
    )


def is_blank(values: pa.Array) -> bool:
    """Tells whether no cell has a value."""
    return values.null_count == len(values)


def _common(kinds: list[pa.DataType]) -> pa.DataType:
    if len(set(kinds)) == 1:
        return kinds[0]
    types = set(map(type_of, kinds))
    if types == {NUMBER}:
        are_whole = all(pa.types.is_integer(kind) and kind != pa.uint64() for kind in kinds)
        return pa.int64() if are_whole else pa.float64()
    if types == {TIME}:
        zones = [kind.tz for kind in kinds if pa.types.is_timestamp(kind)]
        return pa.timestamp("us", zones[0]) if zones else pa.date32()
    return pa.string()  # a store can hold such a mix from before its writes were checked


def _trimmed(values: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    return pc.if_else(pc.equal(text, ""), None, text)


def _matching(text: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(text, pattern), text, None)


def _numbers(text: pa.Array) -> pa.Array:
    text = _matching(text, _NUMBER)
    whole = parse_ids(text)
    if pa.types.is_integer(whole.type):
        return whole
    numbers = text.cast(pa.float64())
    return pc.if_else(pc.is_finite(numbers), numbers, None)


def _booleans(text: pa.Array) -> pa.Array:
    text = pc.utf8_lower(text)
    is_known = pc.is_in(text, pa.array([*_TRUE, *_FALSE]))
    return pc.if_else(is_known, pc.is_in(text, pa.array(_TRUE)), None)


def _times(text: pa.Array) -> pa.Array:
    return read_dates(text).to_arrow()
