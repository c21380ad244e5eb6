"""Changes to item attributes, as cells: how they are checked, applied and compared."""

import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.attributes import AVAILABLE, PUBLISHED, Attributes
from mindrec.data.column_types import (
    BOOLEAN,
    CONTENTS,
    NUMBER,
    TEXT,
    TIME,
    is_blank,
    joined,
    may_be_dates,
    prevailing_type,
    read_as,
    too_large_for_floats,
    type_of,
    unread,
)
from mindrec.data.dates import read_dates
from mindrec.data.features import as_arrow, cell_text, check_features, is_title_column
from mindrec.data.ids import Vocabulary, parse_ids
from mindrec.errors import ConfigError, DataError, warn
from mindrec.limits import require_choice

_NAMED_CELLS = 3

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
        sets_type: Whether the attribute's other cells are converted to the type of `values`.
        arrived: For each item, the Unix time at which it arrives if the catalogue lacks it. None,
            or NaN, for an item that is no news, as those of `fit` are not.
    """

    name: str
    items: pa.Array
    values: pa.Array
    written: float | None = None
    if_different: bool = False
    sets_type: bool = False
    arrived: np.ndarray | None = None

    def keep(self, is_kept: np.ndarray) -> "Cells":
        return self.take(np.flatnonzero(is_kept))

    def take(self, rows: np.ndarray) -> "Cells":
        arrived = None if self.arrived is None else self.arrived[rows]
        items, values = self.items.take(rows), self.values.take(rows)
        return self._replace(items=items, values=values, arrived=arrived)


def arriving(changes: Iterable[Cells]) -> list[Cells]:
    """Notes the present as the time at which any new items of these cells arrive."""
    now = time.time()
    return [cells._replace(arrived=np.full(len(cells.items), now)) for cells in changes]


def all_cells(attributes: Attributes, written: float | None = None) -> list[Cells]:
    """Returns every value as a cell, by default one that only fills a gap in a store."""
    if written is None:
        written = -time.time()  # older than any real write, and than the cells of any earlier call
    ids = attributes.items.to_arrow()
    every = (
        Cells(name, ids, column, written, if_different=True, arrived=attributes.arrived)
        for name, column in attributes.columns.items()
    )
    return [cells.keep(np.asarray(cells.values.is_valid())) for cells in every]


def checked_cells(
    frames: Iterable[pd.DataFrame], types: Types, new_types: Mapping[str, str] | None = None
) -> list[Cells]:
    """Checks frames as `set_items` takes them against the types of the existing attributes.

    Args:
        new_types: The `types` of `set_items`.
    """
    checked = [check_features(frame, "item_id", "the items") for frame in frames]
    changes = _type_changes({} if new_types is None else new_types, types, checked)
    declared = {cells.name for cells in changes}
    types = dict(types)
    for frame in checked:
        types |= {each.name: each.values.type for each in changes if each.values.type != pa.null()}
        changes += _cells_of(frame, types, declared)
    return arriving(changes)


def feature_cells(frame: pd.DataFrame, types: Types) -> list[Cells]:
    """Returns the columns of checked item features, except vectors, which no rule can use."""
    unused = []
    for name in frame.columns.drop("item_id"):
        if _is_vector(as_arrow(frame[name])):
            unused.append(name)
        elif name.lower() == AVAILABLE and AVAILABLE not in types:
            cells = Cells(AVAILABLE, _ids_of(frame), _plain(frame[name]))
            strays = unread(cells.values, read_as(cells.values, BOOLEAN))
            if strays.any() and prevailing_type(cells.values, [BOOLEAN]) != BOOLEAN:
                # Among features the column may mean something else, such as a count.
                warn(
                    f"{name} holds {_named(cells.keep(strays))}, and not true or false, so this "
                    "column of item_features withdraws no item"
                )
                unused.append(name)
    changes = _cells_of(frame.drop(columns=unused), types, warns=False)
    return [cells._replace(if_different=True) for cells in changes]


def conformed(changes: Sequence[Cells], types: Types) -> list[Cells]:
    """Converts checked cells to the types that their attributes have by now, or refuses them.

    The cells of an attribute whose type the changes set are left for `retyped`.
    """
    types = dict(types)
    declared = new_types_of(changes)
    result = []
    for cells in changes:
        if cells.name not in declared:
            cells = _in_column(cells, types.get(cells.name, pa.null()))
        if not is_blank(cells.values):
            types[cells.name] = cells.values.type
        result.append(cells)
    return result


def new_types_of(changes: Iterable[Cells]) -> dict[str, str]:
    """Returns the type that some changes set last, for each attribute whose type they set."""
    return {each.name: type_of(each.values.type) or TEXT for each in changes if each.sets_type}


def retyped(cells: Cells, wanted: str) -> Cells:
    """Converts cells to the type that their attribute is being given, or refuses them."""
    values = read_as(cells.values, wanted)
    strays = unread(cells.values, values)
    if strays.any():
        raise DataError(
            f"{cells.name} can't hold {CONTENTS[wanted]} while it has "
            f"{_named(cells.keep(strays))}: set such cells to another value, or to none, along "
            "with the type. No item was changed"
        )
    if pa.types.is_floating(values.type):
        _require_floats_hold(cells)
    return cells._replace(values=values)


def require_retypable(attributes: Attributes, changes: Sequence[Cells]) -> None:
    """Refuses a change of type that a cell which stays would not survive."""
    new_types = new_types_of(changes)
    for cells in last_set(with_retyped_columns(changes, attributes)):
        if cells.name in new_types:
            retyped(cells, new_types[cells.name])


def require_exact(
    changes: Sequence[Cells], types: Types, stored: Callable[[str], list[Cells]]
) -> None:
    """Refuses a first fraction in a column of whole numbers, if floats would round any of those.

    Args:
        stored: Returns an attribute's present cells.
    """
    fractional = {
        cells.name
        for cells in changes
        if pa.types.is_floating(cells.values.type) and not is_blank(cells.values)
    }
    for name in sorted(fractional):
        is_whole = pa.types.is_integer(types.get(name, pa.null()))
        own = [cells for cells in changes if cells.name == name]
        for cells in last_set([*(stored(name) if is_whole else []), *own]):
            _require_floats_hold(cells)


def require_exact_with(attributes: Attributes, changes: Sequence[Cells]) -> None:
    """Does what `require_exact` does, for attributes that are in memory."""

    def stored(name: str) -> list[Cells]:
        return all_cells(Attributes(attributes.items, {name: attributes.columns[name]}))

    require_exact(changes, attributes.types, stored)


def _require_floats_hold(cells: Cells) -> None:
    is_rounded = too_large_for_floats(cells.values)
    if is_rounded.any():
        raise DataError(
            f"{cells.name} can't hold both fractions and {_named(cells.keep(is_rounded))}, which "
            "would be rounded: keep to whole numbers, or give it the type text. No item was changed"
        )


def with_retyped_columns(changes: Sequence[Cells], attributes: Attributes) -> list[Cells]:
    """Puts the present cells of each attribute whose type is set before the changes."""
    names = [name for name in new_types_of(changes) if name in attributes.columns]
    columns = {name: attributes.columns[name] for name in names}
    present = all_cells(Attributes(attributes.items, columns)) if columns else []
    return [*present, *changes]


def attributes_of(item_features: pd.DataFrame | None) -> Attributes:
    """Returns the attributes that a frame of item features gives a new model."""
    if item_features is None:
        return Attributes()
    return with_cells(Attributes(), feature_cells(check_features(item_features, "item_id"), {}))


def with_cells(attributes: Attributes, changes: Iterable[Cells]) -> Attributes:
    """Applies cells in order. It never refuses one, because each was checked when it arrived."""
    items = attributes.items
    placed: dict[str, list[tuple[np.ndarray, Cells]]] = {}
    ids = None
    for cells in changes:
        if cells.items is not ids:  # the columns of one frame share their ids
            ids = cells.items
            items, rows = _with_items(items, ids)
        placed.setdefault(cells.name, []).append((rows, cells))
    columns = {name: _padded(each, len(items)) for name, each in attributes.columns.items()}
    for name, own in placed.items():
        columns[name] = _changed(columns.get(name, pa.nulls(len(items))), own)
    return Attributes(items, columns, _arrivals(attributes, len(items), placed.values()))


def _arrivals(
    before: Attributes, size: int, placed: Iterable[list[tuple[np.ndarray, Cells]]]
) -> np.ndarray | None:
    """Returns when each of `size` items arrived. That never changes for an item that is there."""
    known = len(before.items)
    if size == known:
        return before.arrived
    arrived = np.full(size, np.inf)
    for rows, cells in chain.from_iterable(placed):
        arrived[rows] = np.minimum(
            arrived[rows], np.nan if cells.arrived is None else cells.arrived
        )
    arrived[:known] = np.nan if before.arrived is None else before.arrived
    return None if np.isnan(arrived).all() else arrived


def last_set(changes: Sequence[Cells]) -> list[Cells]:
    """Drops the cells that a later one of the list replaces."""
    later: dict[str, pa.Array] = {}
    kept = []
    for cells in reversed(_with_first_arrivals(changes)):
        ids = cells.items.cast(pa.string())
        replacing = later.get(cells.name, ids[:0])
        is_last = ~np.asarray(pc.is_in(ids, replacing))
        later[cells.name] = pa.concat_arrays([replacing, ids.filter(is_last)])
        if is_last.any() or cells.sets_type:
            kept.append(cells if is_last.all() else cells.keep(is_last))
    return kept[::-1]


def _with_first_arrivals(changes: Sequence[Cells]) -> Sequence[Cells]:
    """Gives each cell its item's earliest arrival, which then survives the cell's replacement."""
    timed = [cells for cells in changes if cells.arrived is not None]
    if len({cells.name for cells in timed}) == len(timed):
        return changes
    ids = pa.concat_arrays([cells.items.cast(pa.string()) for cells in timed]).dictionary_encode()
    times = pd.Series(np.concatenate([cells.arrived for cells in timed]))
    first = times.groupby(ids.indices.to_numpy()).transform("min").to_numpy()
    parts = iter(np.split(first, np.cumsum([len(cells.items) for cells in timed])))
    return [
        each if each.arrived is None else each._replace(arrived=next(parts)) for each in changes
    ]


def to_write(changes: Sequence[Cells], stored: Attributes) -> list[Cells]:
    """Returns those of the cells that a store must get, in its spelling and in its types."""
    names = {cells.name for cells in changes}
    wanted = []
    for cells in last_set(changes):
        name = stored.stored_name(cells.name)
        if name is not None and (name == cells.name or name not in names):
            cells = cells._replace(name=name)
            if cells.if_different:
                rows = stored.items.codes(cells.items.to_numpy(zero_copy_only=False))
                cells = cells.keep(~are_equal(cells.values, stored.values(name, rows)))
        if len(cells.items) or cells.sets_type:
            wanted.append(cells)
    wanted = conformed(wanted, stored.types)
    require_exact_with(stored, wanted)
    return with_retyped_columns(wanted, stored)


def parse_type(name: str) -> pa.DataType:
    """Reverses `str` of an attribute's Arrow type."""
    unit, _, zone = name.removeprefix("timestamp[").removesuffix("]").partition(", tz=")
    return pa.timestamp(unit, zone) if zone else pa.type_for_alias(name)


def _type_changes(
    new_types: Mapping[str, str], types: Types, frames: list[pd.DataFrame]
) -> list[Cells]:
    """Checks the `types` of `set_items`, and returns a change without cells for each."""
    if not isinstance(new_types, Mapping):
        raise ConfigError(f'types must be such as {{"price": "number"}}, not {new_types!r:.60}')
    given = {name: pa.null() for frame in frames for name in frame.columns.drop("item_id")}
    stored = _empty_columns(types)
    changes = []
    for column, wanted in new_types.items():
        name = stored.stored_name(column) or _empty_columns({**types, **given}).name(column)
        name = AVAILABLE if name.lower() == AVAILABLE else name
        require_choice(f"type of {name}", wanted, [BOOLEAN] if name == AVAILABLE else CONTENTS)
        values = read_as(pa.nulls(0), wanted)
        changes.append(Cells(name, pa.array([], pa.int64()), values, sets_type=True))
    return changes


def _empty_columns(types: Types) -> Attributes:
    return Attributes(columns={name: pa.nulls(0, kind) for name, kind in types.items()})


def _ids_of(frame: pd.DataFrame) -> pa.Array:
    is_integer = frame["item_id"].dtype.kind == "i"
    return pa.array(frame["item_id"].to_numpy(), pa.int64() if is_integer else pa.string())


def _cells_of(
    frame: pd.DataFrame, types: Types, declared: Container[str] = (), *, warns: bool = True
) -> list[Cells]:
    """Converts a checked frame.

    Args:
        declared: The attributes that are being given their types.
        warns: Whether to warn of a new column that has words among its numbers or times.
    """
    if frame.empty:
        return []
    known = _empty_columns(types)
    ids = _ids_of(frame)
    changes = []
    for given in frame.columns.drop("item_id"):
        stored = known.stored_name(given)
        name = given if stored is None or stored in frame else stored
        name = AVAILABLE if name.lower() == AVAILABLE else name
        cells = Cells(name, ids, _plain(frame[given]))
        kind = pa.bool_() if name == AVAILABLE else types.get(name, pa.null())
        if name in declared:
            changes.append(retyped(cells, type_of(kind) or TEXT))
        elif type_of(kind):
            changes.append(_in_column(cells, kind))
        else:
            changes.append(_in_new_column(cells, warns))
    return changes


def _in_column(cells: Cells, kind: pa.DataType) -> Cells:
    """Converts cells to the type of a column of this Arrow type, or refuses them."""
    wanted = type_of(kind)
    if wanted is None:
        return cells
    values = read_as(cells.values, wanted)
    strays = unread(cells.values, values)
    if wanted == BOOLEAN and cells.name != AVAILABLE and type_of(cells.values.type) == TEXT:
        # Elsewhere a word such as "no" may be a value of its own, as a country's code is.
        is_word = pc.match_substring_regex(cells.values, r"(?i)^\s*[yn]").fill_null(False)
        strays |= np.asarray(is_word)
    if strays.any():
        if wanted == TIME:
            _require_no_doubt(cells)
        remedy = "" if cells.name == AVAILABLE else ", or set items with types to change the column"
        raise DataError(
            f"{cells.name} holds {CONTENTS[wanted]}, and can't take {_named(cells.keep(strays))}: "
            f"correct the cell, or leave it empty{remedy}. No item was changed"
        )
    if pa.types.is_integer(kind) and pa.types.is_floating(values.type):
        with suppress(pa.ArrowInvalid):  # pandas makes floats of whole numbers with a gap
            values = values.cast(pa.int64())
    if pa.types.is_floating(kind) or pa.types.is_floating(values.type):
        _require_floats_hold(cells)
        values = values.cast(pa.float64())
    return cells._replace(values=values)


def _require_no_doubt(cells: Cells) -> None:
    """Refuses dates whose order or zone is unclear."""
    doubt = read_dates(cells.values).doubt if type_of(cells.values.type) == TEXT else None
    if doubt is not None:
        raise DataError(
            f"in {cells.name}, {doubt}: write such a time as 2024-03-01 12:00+01:00. "
            "No item was changed"
        )


def _in_new_column(cells: Cells, warns: bool) -> Cells:
    """Gives the first cells of an attribute their type. JSON has none for times but text."""
    if is_blank(cells.values):
        return cells._replace(values=pa.nulls(len(cells.values)))
    if type_of(cells.values.type) != TEXT or is_title_column(cells.name):
        return cells
    is_published = cells.name.lower() == PUBLISHED
    # 20240301 is a date where one is expected.
    among = (TIME, NUMBER) if is_published else (NUMBER, TIME)
    if is_published:
        _require_no_doubt(cells)
    prevailing = prevailing_type(cells.values, among) or TEXT
    if prevailing == TIME and not may_be_dates(cells.name, cells.values):
        return cells
    values = read_as(cells.values, prevailing)
    if is_published:
        return _in_column(cells, values.type)
    strays = unread(cells.values, values)
    # A new column may rightly mix them, as sizes such as 38, 40 and XL do.
    if strays.any() and warns:
        warn(
            f"{cells.name} holds {'numbers' if prevailing == NUMBER else 'times'} except "
            f"{_named(cells.keep(strays))}, which no comparison with < or > will match"
        )
    return cells._replace(values=values) if prevailing == TIME and not strays.any() else cells


def _named(cells: Cells) -> str:
    """Names the first few cells for a message."""
    values = cells.values[:_NAMED_CELLS]
    shown = values.cast(pa.string()).to_pylist()
    if type_of(values.type) == TEXT:
        shown = [f"{text!r:.60}" for text in shown]
    pairs = zip(shown, cells.items[:_NAMED_CELLS].to_pylist(), strict=True)
    named = ", ".join(f"{value} for item {item!r:.60}" for value, item in pairs)
    others = len(cells.items) - len(values)
    return f"{named} and {others:,} more" if others else named


def _changed(column: pa.Array, placed: list[tuple[np.ndarray, Cells]]) -> pa.Array:
    """Returns a column with cells put into their rows, in order."""
    parts = [column]
    source = np.arange(len(column))
    end = len(column)
    for rows, cells in placed:
        source[rows] = end + np.arange(len(rows))
        end += len(rows)
        parts.append(cells.values)
    for wanted in new_types_of(cells for _, cells in placed).values():
        parts = [read_as(part, wanted) for part in parts]
    if len({type_of(part.type) for part in parts} - {None}) > 1:
        # A store passes a new type on by replacing every cell, so only those that stay count.
        stays = np.zeros(end, bool)
        stays[source] = True
        masks = np.split(stays, np.cumsum([len(part) for part in parts[:-1]]))
        parts = [pc.if_else(mask, part, None) for mask, part in zip(masks, parts, strict=True)]
    return joined(parts).take(source)


def _with_items(items: Vocabulary, ids: pa.Array) -> tuple[Vocabulary, np.ndarray]:
    """Adds the ids that are new, and returns the row of each."""
    if not len(ids):
        return items, np.zeros(0, np.int64)
    if ids.type == pa.string() and (items.is_integer or not len(items)):
        ids = parse_ids(ids)
        # `Vocabulary.extended` would do this with a warning, which only a model's own ids deserve.
        if ids.type == pa.string():
            items = Vocabulary(items.to_arrow().cast(pa.string()).to_pylist())
    column = ids.to_pandas()
    items = items.extended(column)
    return items, items.codes(column)


def _padded(column: pa.Array, length: int) -> pa.Array:
    if len(column) == length:
        return column
    return pa.concat_arrays([column, pa.nulls(length - len(column), column.type)])


def are_equal(first: pa.Array, second: pa.Array) -> np.ndarray:
    """Compares two columns of attributes cell by cell."""
    both_empty = np.asarray(first.is_null()) & np.asarray(second.is_null())
    try:
        return both_empty | np.asarray(pc.equal(first, second).fill_null(False))
    except pa.ArrowException:  # types that don't compare
        return both_empty


def _is_vector(values: pa.Array) -> bool:
    return hasattr(values.type, "value_field") and pa.types.is_floating(values.type.value_type)


def _plain(column: pd.Series) -> pa.Array:
    """Converts a column to an Arrow type that both filters and Parquet can use."""
    # Arrow would take a false among decimals for 0, and a number among dates for a date.
    if column.dtype == object and pd.api.types.infer_dtype(column) in ("mixed", "mixed-integer"):
        return pa.array([cell_text(cell) for cell in column], pa.string())
    values = as_arrow(column)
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
