"""What was shown to each user. A model keeps only the recent rows, so their memory is bounded."""

from dataclasses import replace

import numpy as np

from mindrec.data.batch import Events
from mindrec.data.clock import PAUSE_USERS, UserTimes
from mindrec.data.interactions import Interactions, Merged
from mindrec.data.linking import with_owners
from mindrec.data.overlay import Patch, with_rows
from mindrec.data.repeats import find_repeats, reconciled, with_origins
from mindrec.data.sequences import CLICKED, REPORTED, STAMPED, UNTIMED, Sequences, offsets_of
from mindrec.errors import DataError, warn

MAX_PER_USER = 2000
CLICK_DELAY = 1 / 48  # in days: an event so soon after an impression of its item is its click


def merge_impressions(log: Interactions, shown: Events, *, prune: bool = True) -> Merged:
    """Add impressions, except those that the log already holds and those of forgotten users.

    With `prune`, the users who were shown something lose their rows that are too old to keep.
    """
    if len(shown):
        log, shown, _ = with_owners(log, shown)
    # A store may hold the impressions of an earlier model, which had times where this has none.
    if not len(shown) or (shown.arrivals is not None and not log.has_times):
        return Merged(log, np.zeros(0, np.int64))
    if not log.has_times:
        raise DataError("impressions need a model that is fitted on events with times")
    times, is_timed = log.clock.read_times(shown.times)
    if times is None and shown.own_times is None:
        warn(
            f"the model's times are {log.clock.kind}, and these impressions have no such times: "
            "they count as shown just now, and will count again if they are sent again"
        )
    if is_timed is None:
        is_timed = np.full(len(shown), times is not None)
    marks = np.zeros(len(shown), np.uint8)
    if shown.clicks is not None:
        marks = shown.clicks * np.uint8(CLICKED) | np.uint8(REPORTED)
    return _merge(log, shown, is_timed, np.zeros(0) if times is None else times, marks, prune)


def with_clicks(log: Interactions, users: np.ndarray | None = None) -> Interactions:
    """Mark the impressions that an event has followed since, of these sorted users or of all."""
    if log.impressions is None:
        return log
    users = np.arange(len(log.users)) if users is None else users
    shown = _with_clicks(log.impressions.take(users), log.histories.take(users), log.day)
    return log.with_impressions(with_rows(log.impressions, len(log.users), Patch(users, shown)))


def pruned(log: Interactions) -> Interactions:
    """Return the log without the impressions that are too old to keep."""
    if log.impressions is None:
        return log
    return replace(log, impressions=_recent(log, log.impressions.folded()))


def impressions_until(log: Interactions, time: float) -> Interactions:
    """Return the log without its impressions after `time`, or the same object if it has none."""
    if log.impressions is None:
        return log
    table = log.impressions.folded()
    kept = table.keep(np.asarray(table.times) <= time)
    return log if kept is table else replace(log, impressions=kept)


def passes(shown: Sequences, histories: Sequences, since: float) -> Sequences:
    """Return each row's impressions after `since` that no click on their item has followed.

    An item comes once for each time that it was passed over.
    """
    shown = shown.keep((np.asarray(shown.times) > since) & ~shown.marked(CLICKED))
    if not len(shown.items) or not len(histories.items):
        return shown.items_only()
    keys = histories.keys()
    order = np.argsort(keys, kind="stable")
    wanted = shown.keys()
    # Histories are in time order, so this is the newest event of the pair, if it has any.
    newest = order[np.searchsorted(keys[order], wanted, side="right") - 1]
    was_clicked = (keys[newest] == wanted) & (np.asarray(histories.times)[newest] >= shown.times)
    return shown.items_only().keep(~was_clicked)


def passes_of_users(log: Interactions, users: np.ndarray, histories: Sequences) -> Sequences:
    """Return `passes` in the kept time for these user codes, of which any may be -1."""
    if log.impressions is None:
        return Sequences.empty(len(users))
    shown = log.impressions.take(users)
    shown = shown.keep(shown.items < log.catalogue_size)
    return passes(shown, histories, log.newest - log.retention.impressions * log.day)


def passed_over(log: Interactions, users: np.ndarray, at_least: int) -> Sequences:
    """Return the catalogue's items that each user has passed over `at_least` this many times."""
    keys = passes_of_users(log, users, log.histories.take(users)).keys()
    keys, counts = np.unique(keys, return_counts=True)
    keys = keys[counts >= at_least]
    return Sequences.from_lengths(keys, np.bincount(keys >> 32, minlength=len(users)))


def _merge(
    log: Interactions,
    shown: Events,
    is_timed: np.ndarray,
    known_times: np.ndarray,
    marks: np.ndarray,
    prune: bool,
) -> Merged:
    """Add rows, of which `known_times` has the times of those where `is_timed`."""
    if shown.id_hashes is not None and shown.id_hashes.any():
        log = log.with_room_for_ids()
    log, users, rows, items = log.coded(shown)
    # This gives the rows the columns of the log's other tables, and the time of its newest event.
    arrived = log.as_newest(Sequences.from_lengths(items, [len(items)]))
    times = np.asarray(arrived.times).copy()
    times[is_timed] = known_times
    is_misdated = np.zeros(len(times), bool)
    if shown.were_judged is None:
        is_misdated = _is_misdated(log, times, users[rows])
    times[is_misdated] = log.newest
    marks = marks | (~is_timed | is_misdated) * np.uint8(UNTIMED)
    arrived = with_origins(replace(arrived, times=times, marks=marks), shown)
    believed = UserTimes(users[rows], times).keep(is_timed & ~is_misdated)

    table = log.impressions
    if table is None:
        table = arrived.at(slice(0), np.zeros(len(log.users) + 1, np.int64))
    held = table.take(users)
    held_count = held.event_count
    order = np.argsort(rows, kind="stable")
    arrived = arrived.at(order, offsets_of(np.bincount(rows, minlength=len(users))))
    arrivals = None if shown.arrivals is None else shown.arrivals[order]
    held, arrived = _without_stamped_copies(log, held, arrived, arrivals)
    both = Sequences.stack([held, arrived])
    rows = np.concatenate([held.rows(), arrived.rows()])
    # Of two copies of a row, the one that knows more about its click comes first and stays.
    knowledge = np.asarray(both.marks) & (REPORTED | CLICKED)
    order = np.lexsort((~knowledge, both.items, np.asarray(both.times), rows))
    both = both.at(order, np.searchsorted(rows[order], np.arange(len(users) + 1)))
    is_copy = both.tied()
    is_copy[1:] &= both.items[1:] == both.items[:-1]
    both = both.keep(~is_copy)
    new = both.event_count - held_count
    both = _with_clicks(both, log.histories.take(users), log.day)
    patch = Patch(users, _recent(log, both) if prune else both)
    log = log.with_impressions(with_rows(table, len(log.users), patch), believed)
    return Merged(log, users, len(items), new, bool(is_timed.all()))


def _without_stamped_copies(
    log: Interactions, held: Sequences, arrived: Sequences, arrivals: np.ndarray | None
) -> tuple[Sequences, Sequences]:
    """Drop the rows that a server stamped, and that are also there as a retry or from a log."""
    is_stamped = arrived.marked(STAMPED)
    if not is_stamped.any() and not held.marked(STAMPED).any():
        return held, arrived
    partners = find_repeats(arrived, [held], np.zeros_like(is_stamped), log.clock, arrivals)
    held, arrived, _ = reconciled(held, arrived, partners)
    return held, arrived.keep(~is_stamped | (partners < 0))


def _with_clicks(shown: Sequences, histories: Sequences, day: float) -> Sequences:
    """Mark the last impression of an item shortly before each event on it as clicked."""
    is_open = ~shown.marked(REPORTED)
    if not is_open.any():
        return shown
    keys = np.concatenate([shown.keys(), histories.keys()])
    times = np.concatenate([np.asarray(shown.times), np.asarray(histories.times)])
    order = np.lexsort((times, keys))
    is_event = order >= len(is_open)
    is_followed = ~is_event[:-1] & is_event[1:] & (np.diff(keys[order]) == 0)
    is_followed &= np.diff(times[order].astype(np.float64)) < CLICK_DELAY * day
    places = order[:-1][is_followed]
    marks = np.asarray(shown.marks).copy()
    marks[places[is_open[places]]] |= CLICKED
    return replace(shown, marks=marks)


def _is_misdated(log: Interactions, times: np.ndarray, users: np.ndarray) -> np.ndarray:
    """Return which times lie implausibly far past the log's end, and warn of them."""
    is_later = times > log.newest + log.day
    if not is_later.any():
        return is_later
    start = log.newest - log.day
    limit = log.clock.last_plausible(
        start, log.newest, times[is_later], users[is_later], PAUSE_USERS
    )
    is_misdated = is_later & (times > limit)
    if is_misdated.any():
        warn(
            f"{is_misdated.sum():,} impressions are dated far past the log's end, such as "
            f"{log.clock.show(times[is_misdated][0].item())}: they count as shown at its end"
        )
    return is_misdated


def _recent(log: Interactions, table: Sequences) -> Sequences:
    is_recent = np.asarray(table.times) > log.newest - log.retention.impressions * log.day
    return table.keep(is_recent & (table.ages() < MAX_PER_USER))
