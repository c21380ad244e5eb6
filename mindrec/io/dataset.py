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
from mindrec.data.features import is_title_column
from mindrec.data.ids import Vocabulary, as_data_errors
from mindrec.errors import ConfigError, warn
from mindrec.io import cells
from mindrec.io.catalogues import HANDLES
from mindrec.io.columns import USUAL_NAMES, Column, Table, plain
from mindrec.io.feature_files import features_of
from mindrec.io.interactions import LogReader, read_interactions
from mindrec.io.tables import Source, read_tables, source_name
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
        **options: Any option of `read_interactions`.

    Returns:
        A `Dataset`. Its `events` have the columns of `read_interactions`, and `event` if the log
        has event types. Its `items` and `users` are as from `read_features`, or None. Titles in
        the log fill the gaps in `items`.

    Raises:
        DataError: A source can't be read, or lacks a needed column.
        ConfigError: An option is unknown or invalid, or describes a source that was not given.
    """
    for option in options:
        require_choice("option", option, list(signature(read_interactions).parameters)[1:])
    data = LogReader(**options).read(source, allow_empty=True)
    for of, path, id, numeric in (
        ("item", items, items_id, items_numeric),
        ("user", users, users_id, users_numeric),
    ):
        path = recbole_features(source, of) if path is None else path
        if path is not None:
            features = features_for(data.events, path, of, id, numeric, options.get("encoding"))
            data = with_features(data, of, features)
        elif id is not None or numeric:
            raise ConfigError(f"{of}s_id and {of}s_numeric describe the file given as {of}s")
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
    events: pd.DataFrame | None,
    source: Source,
    of: str,
    id: Column,
    numeric: Sequence[str],
    encoding: str | None,
) -> pd.DataFrame:
    """Read features like `read_features`, but let the ids in `events` choose the id column."""
    name = source_name(source)
    with as_data_errors(name):
        tables = list(read_tables(source, of, [id], encoding))
        if events is None or events.empty or not tables:
            return features_of(tables, name, of, id, numeric)
        used = Vocabulary(events[f"{of}_id"].dropna().unique())
        if id is None and tables[0].has_header:
            log_columns = events.attrs.get("reading", {}).get("columns", {})
            id = _joining_column(tables, of, used, log_columns.get(of, ""))
        features = features_of(tables, name, of, id, numeric)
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
        is_usual = plain(name) in usual
        if not is_usual and not plain(name).endswith(("id", "code", "key", "sku")):
            continue
        parts = [table.cells(at) for table in tables if table.data.column_names == names]
        if any(pa.types.is_nested(part.type) for part in parts):
            continue
        ids = cells.joined(parts).drop_null().to_pandas()
        if ids.is_unique or is_usual:
            shared[name] = (used.codes(ids) >= 0).sum()
    # Small integers, such as row numbers, match some ids by chance. So the name decides among all
    # columns that match more than half as many as the best.
    fitting = [name for name, count in shared.items() if count > max(shared.values()) / 2]
    fitting.sort(key=lambda name: [*usual, plain(name)].index(plain(name)))
    if len(fitting) > 1 or any(plain(name) not in usual for name in fitting):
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
    name = next(filter(is_title_column, catalogue.columns), "title")
    known = Vocabulary(catalogue["item_id"]).extended(titles["item_id"])
    found = titles["title"].groupby(known.codes(titles["item_id"])).first()
    whole = catalogue.reindex(range(len(known))).assign(item_id=known.to_arrow().to_pandas())
    return whole.assign(**{name: whole[name].combine_first(found) if name in whole else found})
