"""Reading item and user features, with the same reader as for logs."""

import warnings
from collections import Counter
from collections.abc import Sequence

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.features import check_features, is_title_column
from mindrec.errors import DataError, MindrecWarning, listing
from mindrec.io import cells
from mindrec.io.delimited import Table
from mindrec.io.interactions import describe_counts
from mindrec.io.names import Column, named_column, plain, usual_column
from mindrec.io.tables import Source, read_tables
from mindrec.limits import require_choice


def read_features(source: Source, of: str = "item", *, id: Column = None, numeric: Sequence[str] = ()) -> pd.DataFrame:
    """Read the features `of` "item" or "user" into a frame for `fit`.

    Args:
        id: The id column's name or position. By default it is found by its usual name, or is the first of a file
            without a header.
        numeric: Columns of whole numbers that are amounts. Otherwise whole numbers are categories.
    """
    require_choice("kind of features", of, ("item", "user"))
    key, tables = f"{of}_id", list(read_tables(source, [id]))
    if not sum(len(table.data) for table in tables):
        raise DataError(f"no {of} features in {tables[0].name if tables else source}")
    first = tables[0]
    names, at = first.data.column_names, _id_column(first, of, id)
    if other := next((table for table in tables if table.data.column_names != names), None):
        raise DataError(f"{other.name} has other columns than {first.name}")
    amounts = {named_column(names, name, first.name) for name in ([numeric] if isinstance(numeric, str) else numeric)}
    try:
        columns = [
            cells.joined([cells.tidy(table.data.column(each)) for table in tables]) for each in range(len(names))
        ]
        if cells.is_text(ids := columns[at]) and len(ids) > 1 and str(ids[-1]).lower() in ("total", "grand total"):
            columns[at] = cells.blanked(ids, pc.equal(ids, ids[-1]))  # a spreadsheet's sum, not an id
        has_id = columns[at].is_valid()
        features = {key: cells.as_ids(columns[at].filter(has_id), of, from_text=first.is_text)}
        for position, (name, column) in enumerate(zip(names, columns, strict=True)):
            if position != at and column.null_count < len(column):
                label, values = _feature(name, column.filter(has_id), first, amount=position in amounts)
                if label in features:
                    raise DataError(f"{first.name} has two columns that would be named {label!r}: rename one")
                features[label] = values
    except pa.ArrowException as error:
        raise DataError(f"a column of {first.name} has a type that can't serve: {str(error)[:200]}") from error
    without_id = pd.concat([column.filter(pc.invert(has_id)).is_valid().to_pandas() for column in columns], axis=1)
    left_out = sum((table.left_out for table in tables), Counter({f"no {of} id": int(without_id.any(axis=1).sum())}))
    if left_out:
        warnings.warn(f"rows left out of {first.name}: {describe_counts(left_out)}", MindrecWarning, stacklevel=2)
    return check_features(pd.DataFrame(features), key)


def _id_column(table: Table, of: str, wanted: Column) -> int:
    names, option = table.data.column_names, f"id= or --{of}s-id-col"
    if wanted is not None or not table.has_header:
        return named_column(names, wanted or 0, table.name)
    at = usual_column(names, of, option)
    at = next((position for position, name in enumerate(names) if plain(name) == "id"), None) if at is None else at
    if at is None:
        raise DataError(f"{table.name} has no {of} id column among {listing(names, 20)}: name it with {option}")
    return at


def _feature(name: str, column: pa.ChunkedArray, table: Table, *, amount: bool) -> tuple[str, pd.Series]:
    """A column's name and values. RecBole's suffixes, such as `:token_seq`, state the type."""
    stem, _, stated = name.rpartition(":")
    name, stated = (stem, stated) if stated in ("token", "token_seq", "float", "float_seq") else (name, "")
    if table.is_text and cells.is_text(column) and stated != "token" and not is_title_column(name):
        if stated.endswith("_seq") or cells.is_bracketed(column):
            column = cells.split_lists(column)
            entries = cells.as_numbers(pc.list_flatten(column))
            if stated == "float_seq" or (entries is not None and pa.types.is_floating(entries.type)):
                column = column.cast(pa.list_(pa.float32()))
        else:
            bare = cells.plain_decimals(cells.without_placeholders(column))
            numbers = cells.as_numbers(bare)
            # Whole numbers stay as written: they are categories, and 007 is not 7.
            if numbers is not None and (amount or stated == "float" or pa.types.is_floating(numbers.type)):
                column = numbers.cast(pa.float64(), safe=False)
            elif numbers is None and not table.has_header and _is_title(column):
                name = "title"
            elif numbers is None and not amount and pc.any(pc.match_substring_regex(bare, r"^-?\d+\.\d+$")).as_py():
                message = (
                    f"the column {name!r} is taken as categories, because of {listing(cells.non_numbers(bare), 3)}"
                )
                warnings.warn(message, MindrecWarning, stacklevel=3)
    if amount:
        if cells.is_text(column):
            raise DataError(
                f"the column {name!r} of {table.name} is not all numbers: {listing(cells.non_numbers(column), 3)}"
            )
        column = column if cells.is_list(column) else column.cast(pa.float64(), safe=False)
    # pandas would turn integers with gaps into floats, and so categories into numbers.
    return name, column.to_pandas(types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_integer(kind) else None)


def _is_title(column: pa.ChunkedArray) -> bool:
    spaced = pc.sum(pc.match_substring(column, " ")).as_py() or 0
    return len(column.unique()) > 0.9 * len(column) and spaced > len(column) / 2
