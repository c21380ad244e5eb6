"""Reading tables with a row for each item or user: features for the model, attributes for rules."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.attributes import AVAILABLE, PUBLISHED
from mindrec.data.column_types import may_be_dates, too_large_for_floats
from mindrec.data.dates import DateOrderError, read_dates
from mindrec.data.features import check_features, is_title_column
from mindrec.data.ids import as_data_errors, parse_ids
from mindrec.errors import DataError, quote_values, warn
from mindrec.io import cells
from mindrec.io.catalogues import HANDLES, join_variants, split_categories, without_repeats
from mindrec.io.columns import Column, Table, best_column, named_column, plain
from mindrec.io.interactions import describe_counts
from mindrec.io.tables import Source, read_tables, source_name
from mindrec.io.times import ORDER_ADVICE, looks_like_time, require_day_first, with_serial_dates
from mindrec.limits import require_choice

# Text that a person would read as an amount.
_AMOUNT = (
    r"^-?\p{Nd}+([.,'\x{ff0e}\pZ]\p{Nd}+)+$"  # 1.5 or 1,250
    r"|^-?(\D{0,3}\p{Sc}|[A-Z]{3} )\pZ?-?\d[\d.,]*$"  # $9 or USD 9
    r"|^-?\d[\d.,]*\pZ?(\p{Sc}|%|\pZ\pL{2,3})$"  # 9% or 9 kr
)
_PRICE_NAME = "price|cost|amount|msrp"
_CURRENCY_SIGN = r"\p{Sc}"
_CURRENCY_CODE = r"\b[A-Z]{3}\b"
_RECBOLE_TYPES = ("token", "token_seq", "float", "float_seq")
_TOTAL = "(?i)^(grand )?total$"


class FeatureOptions(NamedTuple):
    """The options of `read_features`, and whether a rule may depend on any column of dates."""

    id: Column = None
    numeric: Sequence[str] = ()
    day_first: bool | None = None
    encoding: str | None = None
    sheet: str | None = None
    needs_dates: bool = False

    def tables(self, source: Source, of: str) -> list[Table]:
        """Read a source of item or user features."""
        require_day_first(self.day_first)
        return list(read_tables(source, of, [self.id], self.encoding, self.sheet))


@as_data_errors("the features")
def read_features(
    source: Source,
    of: str = "item",
    *,
    id: Column = None,
    numeric: Sequence[str] = (),
    day_first: bool | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read item or user features into a frame for `fit` or `update`.

    Args:
        source: A file, folder, glob, DataFrame or Arrow table with a row for each id. Shopify's
            and WooCommerce's product exports and Google Merchant feeds are read as they are.
        of: "item" or "user".
        id: The id column's name, or its position from 0. By default it is found by its name, or
            is the first column of a file without a header.
        numeric: Columns whose whole numbers are amounts. Otherwise whole numbers are categories.
        day_first: Whether 1/2/2024 is 1 February. Needed only if the dates don't show it.
        encoding: The encoding of text files, as for `read_interactions`.
        sheet: The sheet of an xlsx file. By default it is the one with such a table's header.

    Returns:
        A frame with `item_id` or `user_id`, and each other column of the source that has values.
        Amounts are floats, dates are dates, and a cell with several categories is a list or reads
        `a|b`.

    Raises:
        DataError: The source can't be read, has no rows or no id column, or gives one id to
            different things, or a `numeric` column holds text, or `published` is ambiguous.
        ConfigError: `of` or `encoding` is unknown.
    """
    require_choice("kind of features", of, ("item", "user"))
    options = FeatureOptions(id, numeric, day_first, encoding, sheet)
    return features_of(options.tables(source, of), source_name(source), of, options)


@as_data_errors("the attributes")
def read_attributes(
    source: Source,
    *,
    id: Column = None,
    day_first: bool | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read items' attributes, such as stock and prices, into a frame for `set_items`.

    This is how `mindrec set-items` reads its file. It differs from `read_features` in that whole
    numbers, and true and false, get their own types instead of staying text.

    Args:
        source: A file, folder, glob, DataFrame or Arrow table with a row for each item.
        id: The id column's name, or its position from 0. By default it is found by its name.
        day_first: Whether 1/2/2024 is 1 February. Needed only if the dates don't show it.
        encoding: The encoding of text files, as for `read_interactions`.
        sheet: The sheet of an xlsx file, as for `read_features`.

    Returns:
        A frame with `item_id`, and each other column of the source that has values.

    Raises:
        DataError: The source can't be read, has no id column or nothing beside it, repeats an id,
            or has dates whose order is ambiguous.
        ConfigError: `day_first` or `encoding` is invalid.
    """
    options = FeatureOptions(id, (), day_first, encoding, sheet, needs_dates=True)
    frame = features_of(options.tables(source, "item"), source_name(source), "item", options)
    names = frame.columns.drop("item_id")
    if names.empty:
        raise DataError(f"{source_name(source)} has no values beside its ids")
    for name in names:
        if not is_title_column(name):
            frame[name] = _typed_attribute(frame[name])
    return frame


def features_of(tables: list[Table], source: str, of: str, options: FeatureOptions) -> pd.DataFrame:
    """Convert a source's tables to the frame that `read_features` returns."""
    if not sum(len(table.data) for table in tables):
        raise DataError(f"no {of} features in {source}")
    first = tables[0]
    names = first.data.column_names
    id_at = _id_column(first, of, options.id)
    numeric = [options.numeric] if isinstance(options.numeric, str) else options.numeric
    amounts = {named_column(names, name, source) for name in numeric}
    columns = join_variants(_flat_columns(tables, source, id_at), names, id_at)
    if len(columns[id_at]) > 1 and cells.all_match(columns[id_at][-1:], _TOTAL):
        columns[id_at] = cells.blanked(columns[id_at], _TOTAL)  # a spreadsheet's row of sums
    columns = _without_errors(columns, names, id_at)
    columns = without_repeats(columns, names, id_at)

    _warn_of_thousands_points({names[at]: columns[at] for at in columns if at != id_at})

    key = f"{of}_id"
    has_id = cells.to_mask(columns[id_at].is_valid())
    features = {key: cells.as_ids(columns[id_at].filter(has_id), of, from_text=first.is_text)}
    for at, column in columns.items():
        if at == id_at or column.null_count == len(column):
            continue
        name = f"{key}_2" if names[at] == key else names[at]
        column = column.filter(has_id)
        if at not in amounts:
            column = _with_dates(name, with_serial_dates(name, column), options)
        name, values = _feature(name, column, first, amount=at in amounts)
        if name in features:
            raise DataError(f"{source} has two columns that would be named {name!r}: rename one")
        features[name] = values

    has_values = np.any([cells.to_mask(column.is_valid()) for column in columns.values()], axis=0)
    without_id = Counter({f"no {of} id": int((has_values & ~has_id).sum())})
    if left_out := sum((table.left_out for table in tables), without_id):
        warn(f"rows left out of {source}: {describe_counts(left_out)}")
    frame = check_features(
        pd.DataFrame(features), key, f"{source}, by its column {names[id_at]!r},"
    )
    frame.attrs["reading"] = {"columns": {of: names[id_at]}, "left_out": dict(left_out)}
    return frame


def _id_column(table: Table, of: str, wanted: Column) -> int:
    names = table.data.column_names
    if wanted is not None or not table.has_header:
        return named_column(names, wanted or 0, table.name)
    option = f"id= or --{of}s-id-col"
    ranked = table.candidates_among(of, table.well_filled(of))
    if (at := best_column(names, ranked, of, option)) is not None:
        return at
    plain_names = [plain(name) for name in names]
    for name in ("id", *HANDLES):
        if name in plain_names and table.share_filled(plain_names.index(name)):
            return plain_names.index(name)
    raise DataError(
        f"{table.name} has no {of} id column among {quote_values(names, 20)}: name it with {option}"
    )


def _flat_columns(tables: list[Table], source: str, id_at: int) -> dict[int, pa.ChunkedArray]:
    """Concatenate the tables' columns, by position. Nested ones are skipped, with a warning."""
    names = tables[0].data.column_names
    for table in tables:
        if table.data.column_names != names:
            raise DataError(f"{table.name} has other columns than {tables[0].name}")
    parts = {at: [table.cells(at) for table in tables] for at in range(len(names))}
    nested = [at for at in parts if at != id_at and any(map(_is_nested, parts[at]))]
    if nested:
        skipped = quote_values(names[at] for at in nested)
        warn(f"nested columns of {source} are skipped: {skipped}")
    return {at: cells.joined(parts[at]) for at in parts if at not in nested}


def _without_errors(
    columns: dict[int, pa.ChunkedArray], names: list[str], id_at: int
) -> dict[int, pa.ChunkedArray]:
    """Empty the cells in which a spreadsheet reports an error, and name them in a warning."""
    mended = dict(columns)
    for at, column in columns.items():
        is_error = cells.error_cells(column)
        if not is_error.any():
            continue
        found = quote_values(column.filter(is_error).unique().to_pylist(), 3)
        ids = quote_values(columns[id_at].filter(is_error)[:4].to_pylist(), 3)
        place = f"the column {names[at]!r} has {found}" + ("" if at == id_at else f" for {ids}")
        if names[at].lower() == AVAILABLE:
            raise DataError(f"{place}, and an empty cell would offer the item: correct it")
        warn(f"{place}: such cells count as empty")
        mended[at] = pc.if_else(is_error, None, column)
    return mended


def _with_dates(name: str, column: pa.ChunkedArray, options: FeatureOptions) -> pa.ChunkedArray:
    """Convert text to dates, if all its cells are. They are read as a log's times are."""
    if not cells.is_text(column) or is_title_column(name) or not looks_like_time(column):
        return column
    text = cells.blanked(column, cells.NO_VALUE)
    if not may_be_dates(name, text):
        return column
    is_filled = cells.to_mask(text.is_valid())
    dates = read_dates(text, options.day_first)
    if options.day_first is not None and np.isnat(dates.times[is_filled]).any():
        dates = read_dates(text)  # a catalogue may come from another system than the log
    if not np.isnat(dates.times[is_filled]).any():
        return pa.chunked_array([dates.to_arrow()])
    if dates.doubt is not None:
        is_order = isinstance(dates.doubt, DateOrderError)
        problem = f"{dates.doubt}: {ORDER_ADVICE if is_order else 'write its offset instead'}"
        if options.needs_dates or name.lower() == PUBLISHED:
            raise DataError(f"in the column {name!r}, {problem}")
        warn(f"the column {name!r} is taken as text, because {problem}")
    return column


def _warn_of_thousands_points(columns: dict[str, pa.ChunkedArray]) -> None:
    """Warn that 1.200 is read as 1.2, in a file whose other numbers have a decimal comma."""
    for name, column in columns.items():
        dotted = cells.matching(column, r"\.") if cells.is_text(column) else column[:0]
        if not cells.all_match(dotted, r"^-?[1-9]\d{0,2}\.\d{3}$"):
            continue
        texts = filter(cells.is_text, columns.values())
        if any(cells.matching(other, r"^-?[\d.]+,\d\d?$") for other in texts):
            warn(
                f"{dotted[0].as_py()!r} in the column {name!r} is read with a decimal point, "
                "though the file has decimal commas: if the point separates thousands, remove it"
            )


def _is_nested(column: pa.ChunkedArray) -> bool:
    """Return whether a column holds records or lists of lists, even written out as text."""
    if cells.all_match(column, r"""^(\[?\{["'}]|\[[\[\]])"""):
        return bool(cells.matching(column, r"^(\{|\[[\[{])"))
    return pa.types.is_nested(column.type.value_type if cells.is_list(column) else column.type)


def _feature(
    name: str, column: pa.ChunkedArray, table: Table, *, amount: bool
) -> tuple[str, pd.Series]:
    """Return a feature's name and typed values. `amount` says that the caller wants numbers."""
    # RecBole states a column's type in a suffix, such as `:token_seq`.
    stem, _, stated = name.rpartition(":")
    if stated in _RECBOLE_TYPES:
        name = stem
    else:
        stated = ""
    if table.is_text and cells.is_text(column) and stated != "token" and not is_title_column(name):
        if stated.endswith("_seq") or cells.all_match(column[:1000], cells.BRACKETED):
            column = _parse_lists(column, is_vector=stated == "float_seq")
        else:
            may_be_titles = not table.has_header and _looks_like_titles(column)
            whole_too = amount or stated == "float"
            column = _parse_amounts(name, column, whole_too, quiet=amount or may_be_titles)
            if may_be_titles and cells.is_text(column):
                name = "title"
    if amount and cells.is_text(column):
        raise DataError(
            f"the column {name!r} of {table.name} is not all numbers: {cells.non_numbers(column)}"
        )
    if cells.is_text(column) and not stated and not is_title_column(name):
        column = split_categories(name, column)
    if amount and not cells.is_list(column):
        column = column.cast(pa.float64(), safe=False)
    # pandas would turn integers with gaps into floats, and so categories into numbers.
    return name, column.to_pandas(
        types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_integer(kind) else None
    )


def _parse_lists(column: pa.ChunkedArray, *, is_vector: bool) -> pa.ChunkedArray:
    """Split text into lists of categories, or into vectors if the entries are decimals."""
    lists = cells.split_lists(column)
    entries = cells.as_numbers(pc.list_flatten(lists))
    if is_vector or (entries is not None and pa.types.is_floating(entries.type)):
        return lists.cast(pa.list_(pa.float32()))
    return lists


def _parse_amounts(
    name: str, column: pa.ChunkedArray, whole_too: bool, *, quiet: bool
) -> pa.ChunkedArray:
    """Convert text to floats if it is all decimals or prices, or whole numbers with `whole_too`.

    Other text is returned as it is, with a warning if some of it looks like amounts.
    """
    bare = cells.blanked(column, cells.NO_VALUE)
    currency = _CURRENCY_SIGN
    # Three capitals beside a number may as well be a model's name, so the column must be a price.
    if whole_too or re.search(_PRICE_NAME, plain(name)):
        currency += f"|{_CURRENCY_CODE}"
    currencies = pc.extract_regex(bare, f"(?P<currency>{currency})").drop_null().flatten()[0]
    is_money = len(currencies.unique()) == 1  # amounts in several currencies can't be compared
    if is_money:
        bare = pc.replace_substring_regex(bare, rf"\pZ*({currency})\pZ*", "", max_replacements=1)
    numbers = cells.as_numbers(cells.plain_decimals(bare))
    if numbers is None:
        if not quiet and cells.matching(column, _AMOUNT):
            warn(
                f"the column {name!r} is taken as categories, because of "
                f"{cells.non_numbers(bare)}: amounts must read 1250.5"
            )
        return column
    if whole_too or is_money or numbers.type == pa.float64():
        is_rounded = too_large_for_floats(bare.combine_chunks())
        if is_rounded.any() and not whole_too:
            warn(
                f"the column {name!r} is taken as text, because a decimal number can't hold "
                f"{bare.filter(is_rounded)[0].as_py()} exactly"
            )
            return column
        return numbers.cast(pa.float64(), safe=False)
    return column  # whole numbers stay as written: they are categories, and 007 is not 7


def _looks_like_titles(column: pa.ChunkedArray) -> bool:
    """Return whether the cells are nearly all different, and most have several words."""
    is_varied = len(column.unique()) > 0.9 * len(column)
    has_spaces = len(cells.matching(column, " ")) > len(column) / 2
    return is_varied and has_spaces


def _typed_attribute(column: pd.Series) -> pd.Series:
    """Convert text that is all booleans or whole numbers to that type."""
    if pd.api.types.infer_dtype(column) != "string":
        return column
    text = pa.chunked_array([pa.array(column, pa.string(), from_pandas=True)])
    text = cells.blanked(text, cells.NO_VALUE)
    filled = text.drop_null()
    if not len(filled):
        return column
    if cells.all_match(filled, "(?i)^(true|false)$"):
        values = pc.equal(pc.utf8_lower(text), "true")
    else:
        values = parse_ids(text)
    if cells.is_text(values):
        return column
    return pd.Series(pd.arrays.ArrowExtensionArray(values), column.index)
