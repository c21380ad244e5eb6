"""Combining users' new events with the events that they already have.

The tables that one function takes have a row for each of the same few users.
"""

from dataclasses import replace

import numpy as np

from mindrec.data.clock import Judgement, UserTimes
from mindrec.data.sequences import LIFTED, UNTIMED, Sequences


def in_time_order(held: Sequences, arrived: Sequences) -> Sequences:
    """Merges two tables whose rows are sorted by time. Among equal times, held events go first."""
    if not held.event_count:
        return arrived
    if held.times is None:
        return held.join(arrived)
    both = Sequences.stack([held, arrived])
    rows = np.concatenate([held.rows(), arrived.rows()])
    return both.at(np.lexsort((np.asarray(both.times), rows)), held.offsets + arrived.offsets)


def sorted_by_time(events: Sequences) -> Sequences:
    """Sorts each row by time. Events with equal times keep their order."""
    return events.at(np.lexsort((np.asarray(events.times), events.rows())), events.offsets)


def updated_negatives(
    histories: Sequences, negatives: Sequences, arrived: Sequences, negative_codes: np.ndarray
) -> Sequences:
    """Adds the arrived negative events to `negatives`, and marks those that no longer hold.

    A negative event is `LIFTED` once its user has a later positive event with the same item. At
    equal times the negative one wins. Events without a time count in the order of their arrival.
    """
    events = histories.join(negatives).join(arrived)
    is_negative = np.isin(np.asarray(events.kinds), negative_codes)
    if events.times is not None:
        among_equals = np.where(events.marked(UNTIMED), 2, is_negative)
        order = np.lexsort((among_equals, events.times, events.rows()))
        events = events.at(order, events.offsets)
        is_negative = is_negative[order]
    positions = np.arange(events.event_count)
    pairs = np.unique(events.keys(), return_inverse=True)[1]
    last_positive = np.full(events.event_count, -1)
    np.maximum.at(last_positive, pairs[~is_negative], positions[~is_negative])
    lifted = (last_positive[pairs] > positions) * np.uint8(LIFTED)
    return replace(events, marks=np.asarray(events.marks) | lifted).keep(is_negative)


def timed_after(table: Sequences | None, since: float) -> UserTimes:
    """Returns a table's events that have a time of their own after `since`."""
    if table is None or table.times is None:
        return UserTimes(np.zeros(0, np.int32), np.zeros(0, np.int64))
    places = np.flatnonzero(table.times > since)
    places = places[(np.asarray(table.marks)[places] & UNTIMED) == 0]
    users = np.searchsorted(table.offsets, places, side="right") - 1
    return UserTimes(users.astype(np.int32), table.times[places])


def at_counted_times(
    arrived: Sequences, is_timed: np.ndarray, judgement: Judgement, held: Sequences
) -> Sequences:
    """Gives new events the times at which they count. One that is not believed counts as untimed.

    An event without a time happens now, but not before the events that its user has had so far.
    """
    if arrived.times is None or (is_timed.all() and judgement.is_believed.all()):
        return arrived
    times = np.minimum(arrived.times, judgement.newest)
    times[is_timed] = judgement.times
    marks = np.asarray(arrived.marks).copy()
    marks[np.flatnonzero(is_timed)[~judgement.is_believed]] |= UNTIMED
    rows = arrived.rows()
    previous = np.maximum.accumulate(np.where(is_timed, np.arange(len(times)), -1))
    follows_new = ~is_timed & (previous >= arrived.offsets[rows])
    times[follows_new] = np.maximum(times[follows_new], times[previous[follows_new]])
    follows_held = ~is_timed & (held.lengths[rows] > 0)
    last_held = np.asarray(held.times)[held.offsets[rows[follows_held] + 1] - 1]
    times[follows_held] = np.maximum(times[follows_held], last_held)
    return replace(arrived, times=times, marks=marks)
