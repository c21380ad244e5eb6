"""A log together with its item and user features."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from mindrec.data.events import Dataset
from mindrec.data.features import is_title_column
from mindrec.data.ids import Vocabulary
from mindrec.errors import ConfigError
from mindrec.io.feature_files import read_features
from mindrec.io.interactions import LogReader
from mindrec.io.names import Column
from mindrec.io.tables import Source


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
    """Read events, titles and features as `mindrec train` does.

    `options` are those of `read_interactions`; the `_id` and `_numeric` ones are `read_features`' for each side.
    Where the log has event types, the events keep them in an `event` column. Its titles fill the gaps in `items`.
    """
    data = LogReader(**options).read(source)
    data = with_features(data, "item", items, items_id, items_numeric)
    return with_features(data, "user", users, users_id, users_numeric)


def with_features(data: Dataset, of: str, source: Source | None, id: Column, numeric: Sequence[str]) -> Dataset:
    if source is None:
        if id is not None or numeric:
            raise ConfigError(f"{of}s_id and {of}s_numeric describe the file given as {of}s")
        return data
    features = read_features(source, of, id=id, numeric=numeric)
    if of == "user":
        return Dataset(data.events, data.items, features)
    return Dataset(data.events, features if data.items is None else _titled(features, data.items), data.users)


def _titled(catalogue: pd.DataFrame, titles: pd.DataFrame) -> pd.DataFrame:
    """The catalogue, with the log's title for each item that has none."""
    name = next(filter(is_title_column, catalogue.columns), "title")
    known = Vocabulary(catalogue["item_id"]).extended(titles["item_id"])
    found = titles["title"].set_axis(known.codes(titles["item_id"]))
    whole = catalogue.reindex(range(len(known))).assign(item_id=known.ids)
    return whole.assign(**{name: whole[name].combine_first(found) if name in whole else found})
