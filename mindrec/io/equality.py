"""Which cells equal the values of a condition, compared by their column's type."""

from decimal import Decimal
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.column_types import BOOLEAN, NUMBER, TEXT, TIME, is_blank, read_as, type_of
from mindrec.io.cells import NO_VALUE, blanked, plain_decimals, to_mask
from mindrec.io.times import looks_like_time, parse_times

_MAX_BOOLEAN_SPELLINGS = 32
_MAX_COMPARED_CELLS = 100
_MAX_COMPARED_LETTERS = 60
_MAX_PIECES = 6
_SAMPLE = 4096
_INSTANT = pa.timestamp("us")


class Keys(NamedTuple):
    """Some cells and a condition's values, in one type. An empty key equals nothing."""

    cells: pa.Array
    values: pa.Array


def distinct_cells(column: pa.ChunkedArray) -> tuple[pa.Array, pa.Array]:
    """Return the cells to compare, and each row's place among them."""
    head = column[:_SAMPLE]
    if len(column) > _SAMPLE and len(head.unique()) > _SAMPLE / 2:
        # Finding the few repeats in a column of ids would cost more than it saves.
        return column.combine_chunks(), pa.array(np.arange(len(column)))
    encoded = column.dictionary_encode().combine_chunks()
    return encoded.dictionary, encoded.indices


def equal_cells(readings: list[Keys]) -> np.ndarray:
    """Return which cells equal some value in any of the readings."""
    masks = [pc.is_in(cells, values, skip_nulls=True) for cells, values in readings]
    return np.logical_or.reduce(list(map(to_mask, masks)))


def equal_values(readings: list[Keys]) -> np.ndarray:
    """Return which values equal some cell in any of the readings."""
    # Only the matching cells are looked among, since a set of all would be slow to build.
    found = [each.cells.filter(equal_cells([each])) for each in readings]
    return equal_cells([Keys(each.values, own) for each, own in zip(readings, found, strict=True)])


def nearest_cell(cells: pa.Array, value: str) -> str | None:
    """Return the cell that is most like a value, as text, or None if none is like it."""
    cells = cells.drop_null()
    kind = type_of(cells.type)
    if not len(cells) or kind == BOOLEAN:
        return None
    if kind == TEXT:
        return _nearest_text(cells, value.lower())
    pair = [cells, read_as(pa.array([value]), kind or TEXT)]
    if is_blank(pair[1]):
        return None
    if kind == TIME:
        pair = [_as_instants(each).cast(pa.int64()) for each in pair]
    points, (wanted,) = (each.cast(pa.float64(), safe=False).to_numpy() for each in pair)
    return cells[int(np.abs(points - wanted).argmin())].cast(pa.string()).as_py()


def _nearest_text(cells: pa.Array, value: str) -> str | None:
    value = value[:_MAX_COMPARED_LETTERS]
    lower = pc.utf8_lower(cells)
    if len(cells) > _MAX_COMPARED_CELLS:
        # difflib is slow, so it gets only the cells that share the most pieces with the value.
        starts = range(0, len(value), max(2, len(value) // _MAX_PIECES))
        shared = sum(to_mask(pc.match_substring(lower, value[at : at + 3])) for at in starts)
        length_gaps = np.abs(pc.utf8_length(lower).to_numpy() - len(value))
        best = np.argpartition(length_gaps / 100 - shared, _MAX_COMPARED_CELLS)
        cells = cells.take(best[:_MAX_COMPARED_CELLS])
        lower = pc.utf8_lower(cells)
    beginnings = pc.utf8_slice_codeunits(lower, 0, _MAX_COMPARED_LETTERS).to_pylist()
    close = get_close_matches(value, beginnings, n=1)
    return cells[beginnings.index(close[0])].as_py() if close else None


def typed_keys(cells: pa.Array, values: pa.Array) -> list[Keys]:
    """Return the readings in which to compare a column's distinct cells with values of text."""
    kind = type_of(cells.type)
    if kind == NUMBER:
        readings = [Keys(cells, _as_numbers(values, cells.type))]
    elif kind == TIME:
        readings = [Keys(_as_instants(cells), _as_instants(values))]
    else:
        readings = [Keys(_folded(cells), _folded(values))]
    # A column of 0 and 1, or of yes and no, is one of truth values as well.
    if len(cells) <= _MAX_BOOLEAN_SPELLINGS:
        truths = read_as(cells, BOOLEAN)
        if truths.null_count == cells.null_count:
            readings.append(Keys(truths, read_as(_folded(values), BOOLEAN)))
    return readings


def inferred_keys(cells: pa.Array, values: pa.Array, day_first: bool | None) -> list[Keys]:
    """Return the further readings of a text file's column, whose numbers and dates are text."""
    text = blanked(pa.chunked_array([cells.cast(pa.string())]), NO_VALUE)
    filled = text.drop_null()
    if not len(filled):
        return []
    if not is_blank(read_as(values, NUMBER)):
        # As text, since floats would round long ids.
        decimals = plain_decimals(text).combine_chunks()
        scientific = pc.if_else(pc.match_substring_regex(decimals, "[eE]"), decimals, None)
        return [
            Keys(_without_last_zeros(decimals), _without_last_zeros(values)),
            Keys(*(_as_numbers(each, pa.float64()) for each in (scientific, values))),
        ]
    instants = _as_instants(values)
    if is_blank(instants) or not looks_like_time(filled):
        return []
    times = parse_times(filled, day_first)
    if times.dtype.kind != "M":
        return []
    every = np.full(len(text), "NaT", "datetime64[us]")
    every[to_mask(text.is_valid())] = times
    return [Keys(pa.array(every), instants)]


def _as_numbers(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Read text as numbers of an Arrow type: exactly, if they are whole."""
    numbers = read_as(values, NUMBER)
    if pa.types.is_floating(kind):
        return numbers.cast(kind, safe=False)
    limits = np.iinfo(kind.to_pandas_dtype())

    def whole(text: str, is_number: bool) -> int | None:
        if not is_number:
            return None
        number = Decimal(text)
        return int(number) if limits.min <= number <= limits.max and not number % 1 else None

    return pa.array(list(map(whole, values.to_pylist(), to_mask(numbers.is_valid()))), kind)


def _as_instants(values: pa.Array) -> pa.Array:
    return read_as(values, TIME).cast(_INSTANT, safe=False)


def _folded(cells: pa.Array) -> pa.Array:
    """Convert cells to text in which case doesn't matter, and 5 equals 5.0."""
    text = pc.utf8_lower(cells.cast(pa.string()))
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")


def _without_last_zeros(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(_folded(text), r"^(-?\d+\.\d*[1-9])0+$", r"\1")
