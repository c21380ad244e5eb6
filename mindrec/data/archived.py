"""Events in the form in which they wait for a folder's archive, and are kept there.

That is a frame of `user_id`, `item_id` and `event` as text, and `timestamp` as the log has it. The
events of a log without times have `retired_at` in its place, which is a Unix time.
"""

import time

import numpy as np
import pandas as pd

from mindrec.data.erasures import Erasures
from mindrec.data.events import moments_of
from mindrec.data.interactions import Interactions
from mindrec.data.read_back import as_table
from mindrec.data.retention import known_times
from mindrec.data.sequences import UNTIMED, Sequences
from mindrec.data.times import listed
from mindrec.data.visitors import PREFIX, are_tokens

RETIRED_AT = "retired_at"
TEXT_COLUMNS = ["user_id", "item_id", "event"]


def all_events(log: Interactions) -> Sequences:
    """Returns each user's history, followed by their negative events."""
    histories = log.histories.folded()
    return histories if log.negatives is None else histories.join(log.negatives.folded())


def plain_rows(log: Interactions, events: Sequences) -> pd.DataFrame:
    """Returns events, which have a row for each of a log's users, under their owners' ids."""
    if events.times is not None:
        times = known_times(events, log.newest)
        events = Sequences(events.items, events.offsets, times, events.kinds)
    table = as_table(log, events).take(slice(None))
    columns = {}
    for name, labels in zip(TEXT_COLUMNS, (table.users, table.items, table.kinds), strict=True):
        texts = pd.Index(list(map(str, labels.values.tolist())), dtype=object)
        columns[name] = pd.Categorical.from_codes(labels.places, texts)
    rows = pd.DataFrame(columns)
    return rows if table.times is None else rows.assign(timestamp=table.times)


def archive_rows(log: Interactions, events: Sequences) -> pd.DataFrame:
    """Does what `plain_rows` does, but nothing leads from a visitor's id to its rows.

    Its token is made from the rows themselves, so they are recognised if they are retired again.
    """
    rows = plain_rows(log, events)
    if events.times is None:
        rows[RETIRED_AT] = time.time()
    owners = rows["user_id"].cat
    ids = owners.categories.to_numpy(object, copy=True)
    is_visitor = are_tokens(ids)
    if is_visitor.any():
        sums = np.zeros(len(ids), np.uint64)
        hashes = _hashes(rows.drop(columns="user_id"))
        # Without a time, nothing shows that two equal rows are one event.
        hashes = hashes + events.marked(UNTIMED) * np.uint64(time.time_ns())
        np.add.at(sums, owners.codes.to_numpy(), hashes)
        sums = sums[is_visitor]
        sums += _copy_numbers(sums).astype(np.uint64)
        ids[is_visitor] = [f"{PREFIX}{number:016x}" for number in sums.tolist()]
        rows["user_id"] = owners.rename_categories(ids)
    return rows


def unmatched(rows: pd.DataFrame, others: pd.DataFrame) -> np.ndarray:
    """Returns which rows `others` lacks. Of three equal rows it lacks one if it has two."""
    if set(rows) != set(others):
        return np.ones(len(rows), bool)
    hashes = _hashes(rows)
    held = np.sort(_hashes(others[rows.columns]))
    copies = held.searchsorted(hashes, "right") - held.searchsorted(hashes)
    return _copy_numbers(hashes) >= copies


def left_behind(old: Interactions, new: Interactions) -> pd.DataFrame:
    """Returns a log's events that the log of a new `fit` lacks, as `archive_rows`."""
    events = all_events(old)
    newer = all_events(new)
    if old.has_times and old.clock[:3] == new.clock[:3]:
        # A later event on the same item must not pass for a copy of an old one.
        newer = newer.keep(np.asarray(newer.times) <= old.newest + (old.clock.day or 0))
    before = _without_tokens(plain_rows(old, events))
    after = _without_tokens(plain_rows(new, newer))
    is_lacking = unmatched(before, after)
    if is_lacking.any():
        # A file's copy of a live event may have a slightly different time.
        spare = after.loc[unmatched(after, before), TEXT_COLUMNS]
        is_lacking[is_lacking] = unmatched(before.loc[is_lacking, TEXT_COLUMNS], spare)
    return archive_rows(old, events.keep(is_lacking))


def are_erased(rows: pd.DataFrame, erasures: Erasures) -> np.ndarray:
    """Returns which rows are forgotten users', except any that surely came after the `forget`."""
    is_erased = np.zeros(len(rows), bool)
    if not erasures:
        return is_erased
    places, ids = pd.factorize(rows["user_id"])
    found = erasures.find(ids)
    own = np.flatnonzero(np.isin(places, list(found)))
    times = moments_of(rows.iloc[own])
    moments = [None] * len(own) if times is None else listed(times)
    for row, moment in zip(own, moments, strict=True):
        is_erased[row] = not found[places[row]].precedes(moment)
    return is_erased


def without_forgotten(rows: pd.DataFrame, erasures: Erasures) -> pd.DataFrame:
    """Drops the rows that `are_erased`, so that their ids are nowhere in the frame."""
    is_erased = are_erased(rows, erasures)
    return as_plain_text(rows[~is_erased]) if is_erased.any() else rows


def as_plain_text(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns rows without categories, among which the ids of dropped rows would remain."""
    return rows.astype(dict.fromkeys(TEXT_COLUMNS, "string[pyarrow]"))


def _without_tokens(rows: pd.DataFrame) -> pd.DataFrame:
    """Blanks the visitors' tokens, which change when a visitor expires."""
    owners = rows["user_id"].cat
    tokens = owners.categories[are_tokens(owners.categories)]
    return rows.assign(user_id=owners.remove_categories(tokens))


def _hashes(rows: pd.DataFrame) -> np.ndarray:
    return pd.util.hash_pandas_object(rows, index=False).to_numpy()


def _copy_numbers(values: np.ndarray) -> np.ndarray:
    """Returns how many equal values come before each one."""
    return pd.Series(values).groupby(values, sort=False).cumcount().to_numpy()
