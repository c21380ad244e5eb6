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


def find_repeats(arrived: Sequences, held: list[Sequences], negative: np.ndarray) -> np.ndarray:
    """Pairs each arrived event with a held one of the same user, item, time and kind.

    A held event is paired once at most, so the second of two equal events is new unless two are
    held. An event without a kind stands for any kind, since the same event may come once with its
    kind and once without. Events without a time are never paired.

    Args:
        arrived: The new events.
        held: Tables of events that the model has.
        negative: Which arrived events are of a negative kind. Those only pair with their own
            kind, or a dislike could be lost by being taken for a click.

    Returns:
        For each arrived event, its partner's position among all entries of `held`, or -1.
    """
    partners = np.full(arrived.event_count, -1)
    is_timed = ~arrived.marked(UNTIMED)
    if not is_timed.any() or not any(table.event_count for table in held):
        return partners
    events = Sequences.stack([*held, arrived])
    times = np.asarray(events.times)
    held_count = events.event_count - arrived.event_count
    earliest = times[held_count:][is_timed].min()
    places = np.flatnonzero(~events.marked(UNTIMED) & (times >= earliest))
    is_held = places < held_count
    if not is_held.any():
        return partners

    keys = np.concatenate([table.keys() for table in (*held, arrived)])[places]
    groups = _group_numbers(keys, times[places])
    kinds = np.zeros(len(places), np.uint8) if events.kinds is None else events.kinds[places]
    is_negative = np.concatenate([np.zeros(held_count, bool), negative])[places]
    is_free = np.ones(len(places), bool)

    def pair(labels: np.ndarray, new: np.ndarray, old: np.ndarray) -> None:
        new = np.flatnonzero(new & is_free)
        old = np.flatnonzero(old & is_free)
        matched_new, matched_old = _equal_pairs(labels[new], labels[old])
        partners[places[new[matched_new]] - held_count] = places[old[matched_old]]
        is_free[new[matched_new]] = False
        is_free[old[matched_old]] = False

    pair(groups * 256 + kinds, ~is_held, is_held)
    if kinds.any() and not kinds.all():
        pair(groups, ~is_held & ~is_negative, is_held & (kinds == 0))
        pair(groups, ~is_held & (kinds == 0), is_held)
    return partners


def with_kinds_filled(held: Sequences, arrived: Sequences, partners: np.ndarray) -> Sequences:
    """Gives held events without a kind the kind of the arrived event that repeats them."""
    if held.kinds is None or arrived.kinds is None:
        return held
    repeats = np.flatnonzero((partners >= 0) & (partners < held.event_count))
    kinds = held.kinds.copy()
    kinds[partners[repeats]] = np.maximum(kinds[partners[repeats]], arrived.kinds[repeats])
    return replace(held, kinds=kinds)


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


def _group_numbers(keys: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Numbers the distinct (key, time) pairs, and returns each entry's number."""
    order = np.lexsort((times, keys))
    keys = keys[order]
    times = times[order]
    groups = np.zeros(len(order), np.int64)
    groups[order[1:]] = np.cumsum((keys[1:] != keys[:-1]) | (times[1:] != times[:-1]))
    return groups


def _equal_pairs(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs the n-th copy of each value in `left` with its n-th in `right`, as two positions."""
    left_order = np.argsort(left, kind="stable")
    right_order = np.argsort(right, kind="stable")
    left = left[left_order]
    right = right[right_order]
    copy_numbers = np.arange(len(left)) - left.searchsorted(left)
    places = right.searchsorted(left) + copy_numbers
    found = places < right.searchsorted(left, "right")
    return left_order[found], right_order[places[found]]
