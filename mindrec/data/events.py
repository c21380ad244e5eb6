"""The events frame: `user_id`, `item_id` and an optional `timestamp`."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mindrec.data.ids import clean_ids
from mindrec.errors import DataError, listing


class Dataset(NamedTuple):
    """Events, with item and user features where a source has them."""

    events: pd.DataFrame
    items: pd.DataFrame | None = None
    users: pd.DataFrame | None = None


def as_events(frame: object, name: str = "events", *, allow_empty: bool = False) -> pd.DataFrame:
    """Check a frame and clean its ids. Other columns and the row order are kept."""
    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"{name} must be a DataFrame, not {type(frame).__name__}: read files with read_interactions")
    if frame.columns.has_duplicates:
        raise DataError(f"{name} has repeated columns: {listing(frame.columns[frame.columns.duplicated()])}")
    for column in ("user_id", "item_id"):
        if column not in frame:
            raise DataError(
                f"{name} has no {column} column, only {listing(frame.columns)}: read_interactions finds and renames it"
            )
    if frame.empty and not allow_empty:
        raise DataError(f"{name} is empty")
    if "timestamp" in frame and len(frame):
        if frame["timestamp"].dtype.kind not in "iufMm":
            raise DataError(f"timestamp in {name} must hold numbers or datetimes: read_interactions parses text")
        if missing := frame["timestamp"].isna().sum():
            raise DataError(f"timestamp is missing in {missing:,} rows of {name}: drop or fill them")
    return frame.assign(user_id=clean_ids(frame["user_id"]), item_id=clean_ids(frame["item_id"]))


def times_of(events: pd.DataFrame) -> np.ndarray | None:
    """The timestamps as exact numbers."""
    if "timestamp" not in events:
        return None
    times = events["timestamp"]
    return (times.astype(np.int64) if times.dtype.kind in "Mm" else times).to_numpy()


def history_order(events: pd.DataFrame, users: np.ndarray) -> np.ndarray:
    """Row numbers by user code, then by time. Row order decides among equal times."""
    times = times_of(events)
    return np.argsort(users, kind="stable") if times is None else np.lexsort((times, users))
