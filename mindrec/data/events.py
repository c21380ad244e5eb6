"""The events frame: `user_id` or `visitor_id`, `item_id`, and maybe `timestamp` and `event`."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from mindrec.data.ids import as_data_errors, canonical_text, clean_ids, narrowed, visitor_token
from mindrec.data.links import NOBODY, UNLINKED, Entries
from mindrec.data.meanings import is_impression_kind, negative_among
from mindrec.data.sequences import stable_order
from mindrec.data.visitors import are_tokens
from mindrec.errors import ConfigError, DataError, quote_values, suggestion, warn

# A column whose values each stand for more events than this holds codes, and not their ids.
MAX_EVENTS_PER_ID = 10
# The names, in letters alone, of a column that says whether an item that was shown was clicked.
CLICK_FLAGS = [
    "click", "isclick", "clicked", "isclicked", "hasclicked", "wasclicked", "clk", "isclk",
    "clicks",
]  # fmt: skip
_NO_CLICK = r"(?i)(?:0|-1)(?:\.0)?|false|no"


class Dataset(NamedTuple):
    """A log of events, with item and user features where its source has them.

    Attributes:
        events: Columns `user_id`, `item_id`, and optionally `timestamp`, `event` and `event_id`.
        items: `item_id` and the items' features, or None.
        users: `user_id` and the users' features, or None.
    """

    events: pd.DataFrame
    items: pd.DataFrame | None = None
    users: pd.DataFrame | None = None


def is_frame(value: object) -> bool:
    """Tells whether a value is a table of pandas, polars, DuckDB or Arrow."""
    if not hasattr(value, "__arrow_c_stream__"):
        return isinstance(value, pd.DataFrame)
    # A single column of these libraries is an Arrow stream too.
    return hasattr(type(value), "columns") or isinstance(value, pa.RecordBatchReader)


def as_frame(frame: Any, name: str, *columns: str) -> pd.DataFrame:
    """Converts any table to a pandas frame, and checks and cleans these id columns."""
    if not isinstance(frame, pd.DataFrame):
        if not hasattr(frame, "__arrow_c_stream__"):
            raise DataError(
                f"{name} must be a DataFrame, not {type(frame).__name__}: "
                "read files with read_dataset"
            )
        # A lazy table, such as a DuckDB relation, runs its query now and raises its own errors.
        with as_data_errors(f"{name} as a table"):
            frame = _from_arrow(pa.RecordBatchReader.from_stream(frame).read_all())
    frame = frame.set_axis(frame.columns.to_flat_index().map(str), axis=1)
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()]
        raise DataError(f"{name} has repeated columns: {quote_values(repeated)}")
    # pandas' date functions mostly fail on Arrow-backed dates, above all past the year 9999.
    for column, dtype in frame.dtypes.items():
        if isinstance(dtype, pd.ArrowDtype) and dtype.kind in "Mm":
            frame[column] = pa.array(frame[column]).to_pandas(date_as_object=False).array
    return _with_clean_ids(frame, name, columns)


def _with_clean_ids(frame: pd.DataFrame, name: str, columns: Iterable[str]) -> pd.DataFrame:
    cleaned = {}
    for column in columns:
        if column not in frame:
            raise DataError(
                f"{name} has no {column} column, only {quote_values(frame.columns)}: "
                "read_dataset finds and renames it"
            )
        given = frame[column]
        ids = clean_ids(given)
        if ids is not given:
            cleaned[column] = ids
        if ids.dtype == object or getattr(ids.dtype, "storage", None) == "python":
            require_unicode(map(str, ids.to_numpy()), f"{column} in {name}")
    return frame.assign(**cleaned) if cleaned else frame


def as_pairs(frame: Any, name: str) -> pd.DataFrame:
    """Checks a table of users and items. A row without a user gets its visitor's token."""
    frame = as_frame(frame, name)
    if "visitor_id" in frame:
        frame = frame.assign(user_id=_users_or_tokens(frame, name))
    return _with_clean_ids(frame, name, ("user_id", "item_id"))


def _users_or_tokens(frame: pd.DataFrame, name: str) -> np.ndarray:
    ids = np.empty(len(frame), object)
    is_anonymous = np.ones(len(frame), bool)
    if "user_id" in frame:
        is_anonymous = _is_blank(frame["user_id"])
        ids[~is_anonymous] = clean_ids(frame["user_id"][~is_anonymous]).tolist()
    places, tokens = tokens_of(frame["visitor_id"][is_anonymous])
    if (places < 0).any():
        raise DataError(
            f"{(places < 0).sum():,} rows of {name} have neither a user_id nor a visitor_id: "
            "drop them, or let read_interactions do it"
        )
    ids[is_anonymous] = tokens[places]
    return narrowed(ids)


def tokens_of(visitors: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's place among the tokens of a column of visitors, or -1; and those."""
    is_given = ~_is_blank(visitors)
    places = np.full(len(visitors), -1, np.int32)
    places[is_given], ids = pd.factorize(clean_ids(visitors[is_given]))
    merged, tokens = pd.factorize(np.array(list(map(visitor_token, ids.tolist())), object))
    return np.append(merged, -1).astype(np.int32)[places], tokens


def hash_ids(ids: Iterable[object]) -> np.ndarray:
    """Hashes the ids of events to integers, which models and stores keep. None gives 0."""
    texts = np.array(["" if each is None else canonical_text(each) for each in ids], object)
    return np.where(texts == "", 0, pd.util.hash_array(texts, categorize=False).view(np.int64))


@as_data_errors("event_id")
def id_hashes_of(events: pd.DataFrame) -> np.ndarray | None:
    """Returns the hash of each row's `event_id`, or None if the frame has no such ids."""
    if "event_id" not in events:
        return None
    is_given = ~_is_blank(events["event_id"])
    hashes = np.zeros(len(events), np.int64)
    hashes[is_given] = hash_ids(clean_ids(events["event_id"][is_given]).tolist())
    distinct = len(pd.unique(hashes[is_given]))
    # One event may have a row for each of its items.
    occasions = events.loc[is_given, events.columns.intersection(["user_id", "timestamp"])]
    most = MAX_EVENTS_PER_ID * distinct
    if len(occasions) > most and len(occasions.drop_duplicates()) > most:
        warn(
            f"event_id has only {distinct:,} values in {len(occasions):,} rows, so it is not taken "
            "for the events' own ids: rename the column"
        )
        return None
    return hashes


@as_data_errors("the ids")
def _is_blank(ids: pd.Series) -> np.ndarray:
    is_blank = ids.isna().to_numpy(copy=True)
    if ids.dtype.kind not in "iuf":
        is_blank[~is_blank] = ids[~is_blank].to_numpy(object) == ""
    return is_blank


def with_linked_users(events: pd.DataFrame) -> pd.DataFrame:
    """Gives a checked frame's anonymous events to the users whom its own rows link them to."""
    if "visitor_id" not in events:
        return events
    links = claiming_rows(events, times_of(events))
    rows = np.where(links == UNLINKED, np.arange(len(events)), links)
    return events.assign(user_id=narrowed(events["user_id"].to_numpy()[rows]))


def claiming_rows(
    events: pd.DataFrame, times: np.ndarray | None, severed: pd.Series | None = None
) -> np.ndarray:
    """Returns, for each anonymous row of a checked frame, the row that links it to a user.

    Args:
        events: Has a column `visitor_id`.
        times: The rows' times, if they have any.
        severed: The times of further links, by their visitors' tokens, which lead to `NOBODY`.

    Returns:
        A row's number, `NOBODY`, or `UNLINKED` for a row that no link claims.
    """
    visitors, tokens = tokens_of(events["visitor_id"])
    users, ids = pd.factorize(events["user_id"])
    is_link = ~are_tokens(ids)[users]
    rows = np.arange(len(events))
    own_times = rows if times is None else times
    order = np.where(is_link, rows, -1)
    entries = Entries(visitors, own_times, order, np.where(is_link, rows, UNLINKED))
    others = entries.keep(rows[:0])
    if severed is not None:
        count = len(severed)
        # Without times, only a link of the frame's own shows that a row is somebody else's.
        link_times = np.full(count, np.inf) if times is None else severed.to_numpy()
        linked = pd.Index(tokens).get_indexer(severed.index)
        others = Entries(linked, link_times, np.full(count, len(rows)), np.full(count, NOBODY))
    return np.where(is_link | (visitors < 0), UNLINKED, entries.owners(others))


def _from_arrow(table: pa.Table) -> pd.DataFrame:
    """Converts an Arrow table to pandas without rounding its integers."""
    fields = [field.with_type(_without_views(field.type)) for field in table.schema]
    frame = table.cast(pa.schema(fields, table.schema.metadata)).to_pandas(date_as_object=False)
    for name, column in zip(table.column_names, table.columns, strict=True):
        # pandas turns integers with nulls into floats. That would round large ids, and turn a
        # categorical feature into a numeric one.
        if pa.types.is_integer(column.type) and column.null_count and name in frame:
            frame[name] = pd.arrays.ArrowExtensionArray(column)
    return frame


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Replaces polars' string views, which pandas can't read inside lists and categories."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _without_views(kind.value_type))
    if hasattr(kind, "value_field"):
        inner = _without_views(kind.value_type)
        if inner != kind.value_type:
            return pa.large_list(inner)
    return pa.large_string() if kind == pa.string_view() else kind


def require_unicode(ids: Iterable[str], name: str) -> None:
    """Refuses text with half of a surrogate pair, which Python allows and no file can hold."""
    try:
        "".join(ids).encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"{name} holds text that is not valid Unicode: {error.object[error.start]!a}"
        ) from error


def as_events(frame: object, name: str = "events", *, allow_empty: bool = False) -> pd.DataFrame:
    """Checks an events frame and cleans its ids. Other columns and the row order are kept."""
    events = as_timed_pairs(frame, name, allow_empty=allow_empty)
    for column in events:
        if re.sub("[^a-z]", "", column.lower()) in CLICK_FLAGS:
            _require_clicks(events[column], name)
    if "event" in events:
        _require_no_impressions(events["event"], name)
    return events


def _require_no_impressions(kinds: pd.Series, name: str) -> None:
    """Refuses rows of kinds such as `view_item_list`, which would be learned as clicks."""
    try:
        distinct = pd.factorize(kinds)[1]
    except (TypeError, pa.ArrowException):  # lists or records, of which `kinds_of` warns
        return
    if shown := [kind for kind in distinct if isinstance(kind, str) and is_impression_kind(kind)]:
        raise DataError(
            f"the rows of {name} of the kind {quote_values(shown)} say that an item was only "
            "shown: split the frame with read_interactions and read_impressions, or rename that "
            "kind if it is a click"
        )


def _require_clicks(flags: pd.Series, name: str) -> None:
    """Refuses the rows of a feed that were only shown, which would be learned as clicks."""
    counts = (flags if flags.dtype.kind in "biuf" else flags.astype(str)).value_counts()
    unclicked = sum(count for flag, count in counts.items() if re.fullmatch(_NO_CLICK, str(flag)))
    if unclicked:
        raise DataError(
            f"{flags.name!r} says that {unclicked:,} rows of {name} were not clicked: split the "
            "frame with read_interactions and read_impressions, or drop that column if every row "
            "is an event"
        )


def as_timed_pairs(frame: object, name: str, *, allow_empty: bool = False) -> pd.DataFrame:
    """Checks what events and impressions share: their ids, and any times."""
    events = as_pairs(frame, name)
    if events.empty and not allow_empty:
        raise DataError(f"{name} is empty")
    if "timestamp" in events and len(events):
        times = events["timestamp"]
        if times.dtype.kind not in "iufMm":
            raise DataError(
                f"timestamp in {name} must hold numbers or datetimes: read_interactions parses text"
            )
        missing = times.isna().sum()
        if missing:
            raise DataError(
                f"timestamp is missing in {missing:,} rows of {name}: drop or fill them"
            )
        if times.dtype.kind == "f" and not (np.abs(times.to_numpy(np.float64)) < 1e300).all():
            raise DataError(f"timestamp is infinite in some rows of {name}: drop or correct them")
        if times.dtype.kind in "Mm":
            events["timestamp"] = _plain_times(times, name)
    return events


def as_impressions(frame: object) -> pd.DataFrame:
    """Checks a frame of `user_id`, `item_id`, and optionally `timestamp` and a 0/1 `click`."""
    impressions = as_timed_pairs(frame, "impressions", allow_empty=True)
    if "click" in impressions:
        odd = impressions["click"][~impressions["click"].isin([0, 1, False, True])]
        if len(odd):
            raise DataError(f"click in impressions must be 0 or 1, not {quote_values(odd, 3)}")
    return impressions


def _plain_times(times: pd.Series, name: str) -> pd.Series:
    """Checks that dates fit a `Clock`, and gives durations one unit, so that batches compare."""
    try:
        if times.dtype.kind == "m":
            return times.dt.as_unit("ns")
        times.dt.as_unit("us")
    except (pd.errors.OutOfBoundsDatetime, pd.errors.OutOfBoundsTimedelta, OverflowError) as error:
        raise DataError(
            f"timestamp is too far from zero in some rows of {name}: check its unit"
        ) from error
    return times


def times_of(events: pd.DataFrame) -> np.ndarray | None:
    """Returns the timestamps as int64 or float64, without rounding, or None if there are none."""
    if "timestamp" not in events:
        return None
    times = events["timestamp"]
    if times.dtype.kind in "Mm":
        return times.astype(np.int64).to_numpy()
    is_whole = times.dtype.kind == "i" or (
        times.dtype.kind == "u" and (times.to_numpy(np.uint64) < 2**63).all()
    )
    return times.to_numpy(np.int64 if is_whole else np.float64)


def moments_of(events: pd.DataFrame) -> np.ndarray | None:
    """Returns what `times_of` does, but dates in UTC and durations keep their type and unit."""
    times = times_of(events)
    if times is None or (kind := events["timestamp"].dtype.kind) not in "Mm":
        return times
    return times.view(f"{kind}8[{events['timestamp'].dt.unit}]")


def has_zone(events: pd.DataFrame) -> bool:
    """Tells whether the timestamps are dates that name their time zone."""
    return "timestamp" in events and isinstance(events["timestamp"].dtype, pd.DatetimeTZDtype)


def time_order(events: pd.DataFrame) -> np.ndarray:
    """Returns the row numbers sorted by time. Row order decides among equal or absent times."""
    times = times_of(events)
    return np.arange(len(events)) if times is None else np.argsort(times, kind="stable")


def history_order(events: pd.DataFrame, users: np.ndarray) -> np.ndarray:
    """Returns the row numbers sorted by user code, then by time."""
    by_time = time_order(events)
    return by_time[stable_order(users[by_time])]


def kinds_of(events: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    """Factorises the `event` column, ignoring letter case and surrounding spaces.

    Returns:
        Each event's position among the names, or -1 if it has no kind; and the distinct names.
    """
    if "event" not in events:
        return np.full(len(events), -1), []
    try:
        places, values = pd.factorize(events["event"])
    except (TypeError, pa.ArrowException):
        warn(
            "the event column holds lists or records, not names such as view or purchase, "
            "so it gives no kinds"
        )
        return np.full(len(events), -1), []
    merged, names = pd.factorize(np.array([_kind_name(value) for value in values], dtype=object))
    return np.append(merged, -1)[places], names.tolist()


def chosen_kinds(
    wanted: str | Iterable[str] | None, known: Iterable[str], option: str = "target_events"
) -> tuple[str, ...]:
    """Checks the kinds that an option names. None gives an empty tuple."""
    if wanted is None:
        return ()
    is_list = isinstance(wanted, Iterable) and not isinstance(wanted, str)
    names = tuple(map(_kind_name, wanted if is_list else [wanted]))
    known = list(known)
    if names and not known:
        raise DataError(f"{option} needs events with an event column")
    for name in names:
        if name not in known:
            raise ConfigError(f"no event is of the kind {name!r}: {suggestion(name, known)}")
    return names


def negative_kinds(wanted: str | Iterable[str] | None, known: Iterable[str]) -> tuple[str, ...]:
    """Checks the option `negative_events`. None gives the kinds that are so by their names."""
    if wanted is None:
        return negative_among(known)
    return chosen_kinds(wanted, known, "negative_events")


def summarize_events(events: pd.DataFrame) -> dict[str, Any]:
    """Counts a log's users, items and events, and adds what its reader noted about the files."""
    people = events["user_id"].dropna().unique() if "user_id" in events else np.zeros(0, int)
    summary = {
        "users": int((~are_tokens(people)).sum()),
        "items": events["item_id"].nunique(),
        "events": len(events),
    }
    if "visitor_id" in events:
        summary["visitors"] = events["visitor_id"].nunique()
    reading = events.attrs.get("reading", {})
    return summary | {name: value for name, value in reading.items() if name != "options"}


def _kind_name(value: object) -> str:
    return canonical_text(value).strip().lower()
