"""Changes to item attributes, as cells: how they are checked, applied and compared."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.attributes import AVAILABLE, Attributes
from mindrec.data.features import as_arrow, cell_text, check_features
from mindrec.data.ids import Vocabulary, parse_ids
from mindrec.errors import DataError, quote_values, warn

_TRUE = ("true", "yes", "y", "1")
_FALSE = ("false", "no", "n", "0")
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$"

Types = Mapping[str, pa.DataType]


class Cells(NamedTuple):
    """The values of one attribute for some distinct items.

    Attributes:
        name: The attribute.
        items: The items' ids, as whole numbers or text.
        values: A value for each.
        written: The Unix time at which they were set. They don't replace a cell that was set
            later. None stands for now.
        if_different: Whether only a value that differs from the stored one is worth writing, as
            for the whole catalogue that each training is given.
    """

    name: str
    items: pa.Array
    values: pa.Array
    written: float | None = None
    if_different: bool = False

    def keep(self, is_kept: np.ndarray) -> "Cells":
        return self._replace(items=self.items.filter(is_kept), values=self.values.filter(is_kept))


def all_cells(attributes: Attributes, written: float | None = None) -> list[Cells]:
    """Returns every value as a cell, by default one that only fills a gap in a store."""
    if written is None:
        written = -time.time()  # older than any real write, and than the cells of any earlier call
    ids = _as_array(attributes.items)
    return [
        Cells(name, ids, column, written, if_different=True).keep(np.asarray(column.is_valid()))
        for name, column in attributes.columns.items()
    ]


def checked_cells(frames: Iterable[pd.DataFrame], types: Types) -> list[Cells]:
    """Checks frames as `set_items` takes them against the types of the existing attributes."""
    types = dict(types)
    changes: list[Cells] = []
    for frame in frames:
        new = _cells_of(check_features(frame, "item_id", "the items"), types, strict=True)
        types |= {each.name: each.values.type for each in new if not _is_blank(each.values)}
        changes += new
    return changes


def feature_cells(frame: pd.DataFrame, types: Types) -> list[Cells]:
    """Returns the columns of checked item features, except vectors, which no rule can use."""
    unused = []
    for name in frame.columns.drop("item_id"):
        values = as_arrow(frame[name])
        if _is_vector(values):
            unused.append(name)
        elif name.lower() == AVAILABLE:
            try:
                _as_truth(_plain(values, frame[name]))
            except DataError as error:
                # Among features the column may mean something else, such as a count.
                warn(f"{error}, so this column of item_features withdraws no item")
                unused.append(name)
    changes = _cells_of(frame.drop(columns=unused), types, strict=False)
    return [cells._replace(if_different=True) for cells in changes]


def attributes_of(item_features: pd.DataFrame | None) -> Attributes:
    """Returns the attributes that a frame of item features gives a new model."""
    if item_features is None:
        return Attributes()
    return with_cells(Attributes(), feature_cells(check_features(item_features, "item_id"), {}))


def with_cells(attributes: Attributes, changes: Iterable[Cells]) -> Attributes:
    """Applies cells in order. It never refuses one, because each was checked when it arrived."""
    items = attributes.items
    columns = dict(attributes.columns)
    ids = None
    for cells in changes:
        if cells.items is not ids:  # the columns of one frame share their ids
            ids = cells.items
            items, rows = _with_items(items, ids)
        old = _padded(columns.get(cells.name, pa.nulls(0)), len(items))
        source = np.arange(len(items))
        source[rows] = len(items) + np.arange(len(rows))
        replaced = old.take(rows)
        replaces_all = len(replaced) - replaced.null_count == len(old) - old.null_count
        if replaces_all and not _is_blank(cells.values):
            old = pa.nulls(len(items))  # so that the column can change its type
        columns[cells.name] = _joined(old, cells.values).take(source)
    return Attributes(items, {name: _padded(each, len(items)) for name, each in columns.items()})


def last_set(changes: Sequence[Cells]) -> list[Cells]:
    """Drops the cells that a later one of the list replaces."""
    later: dict[str, pa.Array] = {}
    kept = []
    for cells in reversed(changes):
        ids = cells.items.cast(pa.string())
        replacing = later.get(cells.name, ids[:0])
        is_last = ~np.asarray(pc.is_in(ids, replacing))
        later[cells.name] = pa.concat_arrays([replacing, ids.filter(is_last)])
        if is_last.any():
            kept.append(cells if is_last.all() else cells.keep(is_last))
    return kept[::-1]


def to_write(changes: Sequence[Cells], stored: Attributes) -> list[Cells]:
    """Returns those of the cells that a store must get, under its spelling of their names."""
    names = {cells.name for cells in changes}
    wanted = []
    for cells in last_set(changes):
        name = stored.stored_name(cells.name)
        if name is not None and (name == cells.name or name not in names):
            cells = cells._replace(name=name)
            if cells.if_different:
                rows = stored.items.codes(cells.items.to_numpy(zero_copy_only=False))
                cells = cells.keep(~_equal(cells.values, stored.values(name, rows)))
        if len(cells.items):
            wanted.append(cells)
    return wanted


def parse_type(name: str) -> pa.DataType:
    """Reverses `str` of an attribute's Arrow type."""
    unit, _, zone = name.removeprefix("timestamp[").removesuffix("]").partition(", tz=")
    return pa.timestamp(unit, zone) if zone else pa.type_for_alias(name)


def _cells_of(frame: pd.DataFrame, types: Types, *, strict: bool) -> list[Cells]:
    """Converts a checked frame. With `strict`, a column of numbers refuses text."""
    if frame.empty:
        return []
    known = Attributes(columns={name: pa.nulls(0, kind) for name, kind in types.items()})
    is_integer = frame["item_id"].dtype.kind == "i"
    ids = pa.array(frame["item_id"].to_numpy(), pa.int64() if is_integer else pa.string())
    changes = []
    for given in frame.columns.drop("item_id"):
        stored = known.stored_name(given)
        name = given if stored is None or stored in frame else stored
        values = _plain(as_arrow(frame[given]), frame[given])
        if name.lower() == AVAILABLE:
            name = AVAILABLE
            values = _as_truth(values)
        if strict and pa.types.is_string(values.type):
            values = _checked_text(values, types.get(name, pa.null()), name, frame["item_id"])
        changes.append(Cells(name, ids, values))
    return changes


def _is_blank(values: pa.Array) -> bool:
    return values.null_count == len(values)


def _as_array(items: Vocabulary) -> pa.Array:
    return pa.array(items.ids, pa.int64() if items.is_integer else pa.string())


def _with_items(items: Vocabulary, ids: pa.Array) -> tuple[Vocabulary, np.ndarray]:
    """Adds the ids that are new, and returns the row of each."""
    if ids.type == pa.string() and (items.is_integer or not len(items)):
        ids = parse_ids(ids)
        # `Vocabulary.extended` would do this with a warning, which only a model's own ids deserve.
        if ids.type == pa.string():
            items = Vocabulary(_as_array(items).cast(pa.string()).to_pylist())
    column = ids.to_pandas()
    items = items.extended(column)
    return items, items.codes(column)


def _padded(column: pa.Array, length: int) -> pa.Array:
    if len(column) == length:
        return column
    return pa.concat_arrays([column, pa.nulls(length - len(column), column.type)])


def _joined(old: pa.Array, new: pa.Array) -> pa.Array:
    """Joins two arrays in a type that holds both, which is text if no other does."""
    if _is_blank(new) and not pa.types.is_null(old.type):
        new = pa.nulls(len(new), old.type)
    try:
        tables = [pa.table({"value": part}) for part in (old, new)]
        return pa.concat_tables(tables, promote_options="permissive")["value"].combine_chunks()
    except pa.ArrowException:
        return pa.concat_arrays([old.cast(pa.string()), new.cast(pa.string())])


def _equal(first: pa.Array, second: pa.Array) -> np.ndarray:
    both_empty = np.asarray(first.is_null()) & np.asarray(second.is_null())
    try:
        return both_empty | np.asarray(pc.equal(first, second).fill_null(False))
    except pa.ArrowException:  # types that don't compare
        return both_empty


def _is_vector(values: pa.Array) -> bool:
    return hasattr(values.type, "value_field") and pa.types.is_floating(values.type.value_type)


def _plain(values: pa.Array, column: pd.Series) -> pa.Array:
    """Converts values to a type that both filters and Parquet can use."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    kind = values.type
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return values.cast(pa.float64())
    if pa.types.is_large_string(kind):
        return values.cast(pa.string())
    simple = (
        pa.types.is_integer,
        pa.types.is_boolean,
        pa.types.is_string,
        pa.types.is_timestamp,
        pa.types.is_date,
    )
    if any(test(kind) for test in simple) or pa.types.is_null(kind):
        return values
    return pa.array([cell_text(cell) for cell in column], pa.string())


def _checked_text(new: pa.Array, stored: pa.DataType, name: str, ids: pd.Series) -> pa.Array:
    """Checks text cells against the type of their column, and converts them if that is numeric."""
    is_numeric = pa.types.is_integer(stored) or pa.types.is_floating(stored)
    if not is_numeric and not pa.types.is_null(stored):
        return new
    text = pc.utf8_trim_whitespace(new)
    text = pc.if_else(pc.equal(text, ""), None, text)
    is_word = pc.invert(pc.match_substring_regex(text, _NUMBER)).fill_null(False)
    words = np.flatnonzero(is_word.to_numpy(zero_copy_only=False))
    if not len(words):
        if not is_numeric:
            return new
        whole = parse_ids(text)
        return whole if pa.types.is_integer(whole.type) else text.cast(pa.float64())
    first = int(words[0])
    cell = f"{new[first].as_py()!r:.60} for item {ids.iloc[first : first + 1].item()!r:.60}"
    if len(words) > 1:
        cell += f" and {len(words) - 1:,} more"
    if is_numeric:
        raise DataError(
            f"{name} holds numbers, and can't take {cell}: write a number, or leave the cell "
            "empty. No item was changed"
        )
    # A new column may rightly mix them, as sizes such as 38, 40 and XL do.
    if 2 * len(words) < len(text) - text.null_count:
        warn(f"{name} holds numbers except {cell}, which no comparison such as {name}>0 will match")
    return new


def _as_truth(values: pa.Array) -> pa.Array:
    """Reads the column `available` as booleans. An empty cell stays empty."""
    if pa.types.is_boolean(values.type):
        return values
    text = pc.utf8_lower(pc.utf8_trim_whitespace(values.cast(pa.string())))
    odd = set(text.drop_null().unique().to_pylist()) - {"", *_TRUE, *_FALSE}
    if odd:
        raise DataError(f"{AVAILABLE} must be true or false, not {quote_values(sorted(odd), 3)}")
    return pc.if_else(pc.equal(text, ""), None, pc.is_in(text, pa.array(_TRUE)))
