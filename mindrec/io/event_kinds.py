"""The kind of each of a log's rows, from its event column and from any column of statuses."""

import re
from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.meanings import is_impression_kind, is_negative_kind
from mindrec.errors import warn
from mindrec.io import cells
from mindrec.io.columns import Table, best_column, last_part

# Names that may as well be a product's or a payment's, so the values have to show a kind.
_KIND_NAMES = r"(?!product|item).*(type|action|kind|typ|art|区分|種別)|event.*|.*event|vorgang"
_STATUS_NAMES = r"(?!product|stock|inventory).*(status|state|ステータス)"
_QUANTITY_NAMES = r"(lineitem|item|product)?(quantity|qty)(ordered|purchased)?|menge|anzahl|数量"
_MAX_DISTINCT = 1000


def event_column(table: Table, taken: Collection[int], detected: str | None) -> int | None:
    """Return the position of the column of kinds, if there is one.

    One with kinds that are no clicks beats one without, as tools often have several such columns.
    """
    names = table.data.column_names
    usual = [at for at in table.filled_candidates("event", taken) if _is_flat(table, at)]
    others = [at for at in _named(table, _KIND_NAMES, taken) if at not in usual]
    if len(usual) == 1 and not others:
        return usual[0]
    for at in usual + others:
        if _kinds_in(table, at, lambda kind: is_impression_kind(kind) or is_negative_kind(kind)):
            return at
    if detected in names and _is_flat(table, names.index(detected)):
        return names.index(detected)
    return best_column(names, usual, "event", "event= or --event-col")


def status_columns(table: Table, taken: Collection[int | None]) -> list[int]:
    """Return the columns of statuses in which some order is undone, as by "refunded"."""
    named = _named(table, _STATUS_NAMES, taken)
    return [at for at in named if _kinds_in(table, at, is_negative_kind)]


def row_kinds(table: Table, event_at: int | None, statuses_at: list[int]) -> pa.ChunkedArray | None:
    """Return each row's kind in lower case, or None if no row has one.

    A status such as "cancelled" or "refunded" is the kind of its rows. Other statuses are none,
    since an order that is exported again as "shipped" must not count twice.
    """
    kinds = None if event_at is None else _lower(table, event_at)
    for at in statuses_at:
        statuses = _of_whole_orders(table, _lower(table, at))
        is_negative = pc.is_in(statuses, pa.array(_kinds_in(table, at, is_negative_kind)))
        kinds = pc.if_else(is_negative, statuses, "" if kinds is None else kinds)
    return kinds if kinds is None else kinds.fill_null("")


def warn_of_returns(table: Table, kept: np.ndarray, kinds: pa.ChunkedArray | None) -> None:
    """Warn if `kept` rows have a quantity below 0, as a till's returns have, and no such kind."""
    for at in _named(table, _QUANTITY_NAMES, ())[:1]:
        is_return = cells.to_mask(pc.starts_with(table.data.column(at).cast(pa.string()), "-"))
        is_return = is_return & kept
        names = [""] if kinds is None else kinds.filter(is_return).unique().to_pylist()
        if is_return.any() and not all(map(is_negative_kind, names)):
            rule = f"{table.data.column_names[at]}>0"
            warn(
                "rows with a quantity below 0 count as purchases: if they are returns, "
                f"pass where={rule!r} (--where {rule!r})"
            )


def _of_whole_orders(table: Table, statuses: pa.ChunkedArray) -> pa.ChunkedArray:
    """Give an order's status to all its rows, in an export that writes it only in the first."""
    # Shopify calls the order's number its name.
    for at in [*table.candidates("order"), *_named(table, "name", ())][:1]:
        if statuses.null_count and _is_flat(table, at):
            filled = statuses.to_pandas().groupby(table.cells(at).to_pandas()).transform("first")
            return pc.coalesce(statuses, pa.array(filled, pa.string(), from_pandas=True))
    return statuses


def _named(table: Table, pattern: str, taken: Collection[int | None]) -> list[int]:
    names = table.data.column_names[: None if table.is_nested else table.first_field]
    return [
        at
        for at, name in enumerate(names)
        if at not in taken and re.fullmatch(pattern, last_part(name)) and _is_flat(table, at)
    ]


def _is_flat(table: Table, at: int) -> bool:
    return not pa.types.is_nested(table.data.column(at).type)


def _lower(table: Table, at: int) -> pa.ChunkedArray:
    return pc.utf8_lower(table.cells(at).cast(pa.string()))


def _kinds_in(table: Table, at: int, is_wanted: Callable[[str], bool]) -> list[str]:
    """Return a column's distinct values that pass a test, unless it has too many to be kinds."""
    column = table.cells(at)
    distinct = column.drop_null().unique() if cells.is_text(column) else []
    if not 0 < len(distinct) <= _MAX_DISTINCT:
        return []
    return list(filter(is_wanted, pc.utf8_lower(distinct).to_pylist()))
