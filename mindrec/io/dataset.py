"""Reading a log together with its item and user features."""

import logging
from collections.abc import Sequence
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from mindrec.data.events import Dataset
from mindrec.data.features import is_title_column, title_column
from mindrec.data.ids import Vocabulary, as_data_errors
from mindrec.errors import ConfigError, warn
from mindrec.io import cells
from mindrec.io.catalogues import HANDLES
from mindrec.io.columns import USUAL_NAMES, Column, Table, candidates, plain
from mindrec.io.feature_files import FeatureOptions, features_of
from mindrec.io.interactions import LogReader, read_interactions
from mindrec.io.tables import Source, source_name
from mindrec.limits import require_choice

log = logging.getLogger(__name__)


def read_dataset(
    source: Source,
    *,
    items: Source | None = None,
    users: Source | None = None,
    items_id: Column = None,
    users_id: Column = None,
    items_numeric: Sequence[str] = (),
    users_numeric: Sequence[str] = (),
    items_sheet: str | None = None,
    users_sheet: str | None = None,
    **options: Any,
) -> Dataset:
    """Read a log together with its item and user features, as `mindrec train` does.

    Args:
        source: The log, in any form that `read_interactions` takes. A RecBole folder brings its
            own item and user features.
        items: The item features, in any form that `read_features` takes.
        users: The user features, likewise.
        items_id: The id column of `items`. By default it is the one whose values the log uses.
        users_id: The id column of `users`, likewise.
        items_numeric: Columns of `items` whose whole numbers are amounts, not categories.
        users_numeric: The same for `users`.
        items_sheet: The sheet of `items`, if that is an xlsx file.
        users_sheet: The same for `users`.
        **options: Any option of `read_interactions`. The log's encoding and order of dates apply
            to the features too.

    Returns:
        A `Dataset`. Its `events` are as from `read_interactions`. Its `items` and `users` are as
        from `read_features`, or None. Titles in the log fill the gaps in `items`.

    Raises:
        DataError: A source can't be read, or lacks a needed column.
        ConfigError: An option is unknown or invalid, or describes a source that was not given.
    """
    for option in options:
        require_choice("option", option, list(signature(read_interactions).parameters)[1:])
    data = LogReader(**options).read(source, allow_empty=True)
    for of, path, given in (
        ("item", items, FeatureOptions(items_id, items_numeric, sheet=items_sheet)),
        ("user", users, FeatureOptions(users_id, users_numeric, sheet=users_sheet)),
    ):
        path = recbole_features(source, of) if path is None else path
        if path is not None:
            data = with_features(data, of, features_for(data.events, path, of, given))
        elif given.id is not None or given.numeric or given.sheet:
            raise ConfigError(
                f"{of}s_id, {of}s_numeric and {of}s_sheet describe the file given as {of}s"
            )
    return data


def recbole_features(source: Source, of: str) -> Path | None:
    """Return the `.item` or `.user` file beside the log, if `source` is a RecBole folder."""
    if not isinstance(source, str | PathLike):
        return None
    folder = Path(source).expanduser()
    if not folder.is_dir() or not any(folder.rglob("*.inter")):
        return None
    return next(folder.rglob(f"[!._]*.{of}"), None)


def features_for(
    events: pd.DataFrame | None, source: Source, of: str, options: FeatureOptions
) -> pd.DataFrame:
    """Read features like `read_features`, but let the ids in `events` choose the id column.

    Their encoding and order of dates hold too, unless `options` has its own.
    """
    name = source_name(source)
    reading = {} if events is None else events.attrs.get("reading", {})
    for option in ("day_first", "encoding"):
        if getattr(options, option) is None:
            options = options._replace(**{option: reading.get("options", {}).get(option)})
    with as_data_errors(name):
        tables = options.tables(source, of)
        if events is None or events[f"{of}_id"].isna().all() or not tables:
            return features_of(tables, name, of, options)
        used = Vocabulary(events[f"{of}_id"].dropna().unique())
        if options.id is None and tables[0].has_header:
            name_in_log = reading.get("columns", {}).get(of, "")
            options = options._replace(id=_joining_column(tables, of, used, name_in_log))
        features = features_of(tables, name, of, options)
        if (used.codes(features[f"{of}_id"]) < 0).all():
            warn(
                f"{name} has none of the log's {of} ids: "
                f"name its id column with {of}s_id= or --{of}s-id-col"
            )
        return features


def _joining_column(tables: list[Table], of: str, used: Vocabulary, name_in_log: str) -> str | None:
    """Return the best-named id column among those that hold many of the log's ids."""
    names = tables[0].data.column_names
    usual = [plain(name_in_log), *USUAL_NAMES[of], "id", *HANDLES]
    shared = {}
    for at, name in enumerate(names):
        is_usual = plain(name) in usual or bool(candidates([name], of))
        is_usual |= of == "item" and name == title_column(names) and is_title_column(name_in_log)
        if not is_usual and not plain(name).endswith(("id", "code", "key", "sku")):
            continue
        parts = [table.cells(at) for table in tables if table.data.column_names == names]
        if any(pa.types.is_nested(part.type) for part in parts):
            continue
        ids = cells.joined(parts).drop_null().to_pandas()
        if ids.is_unique or is_usual:
            shared[name] = (used.codes(ids.drop_duplicates()) >= 0).sum()
    # Small integers, such as row numbers, match some ids by chance. So the name decides among all
    # columns that match more than half as many as the best.
    fitting = [name for name, count in shared.items() if count > max(shared.values()) / 2]
    fitting.sort(key=lambda name: [*usual, plain(name)].index(plain(name)))
    is_usual = all(plain(name) in usual or candidates([name], of) for name in fitting)
    if len(fitting) > 1 or not is_usual:
        option = f"{of}s_id= or --{of}s-id-col"
        log.warning("joining %ss on %r; choose another column with %s", of, fitting[0], option)
    return fitting[0] if fitting else None


def with_features(data: Dataset, of: str, features: pd.DataFrame) -> Dataset:
    """Return the data set with these item or user features, keeping the titles that it had."""
    if of == "user":
        return Dataset(data.events, data.items, features)
    if data.items is not None and "title" in data.items:
        features = _with_titles(features, data.items)
    return Dataset(data.events, features, data.users)


@as_data_errors("the titles")
def _with_titles(catalogue: pd.DataFrame, titles: pd.DataFrame) -> pd.DataFrame:
    """Give the log's title to each item that has none in the catalogue, or is not in it."""
    name = title_column(catalogue.columns) or "title"
    known = Vocabulary(catalogue["item_id"]).extended(titles["item_id"])
    found = titles["title"].groupby(known.codes(titles["item_id"])).first()
    whole = catalogue.reindex(range(len(known))).assign(item_id=known.to_arrow().to_pandas())
    return whole.assign(**{name: whole[name].combine_first(found) if name in whole else found})
