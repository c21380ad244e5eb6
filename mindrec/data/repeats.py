"""Recognising events that arrive again, and keeping the best of their two copies.

The tables that one function takes have a row for each of the same few users.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from mindrec.data.batch import Events
from mindrec.data.clock import WITNESS_SECONDS, ZONE_SECONDS, Clock
from mindrec.data.sequences import LEARNED, RECEIVED, STAMPED, UNTIMED, Sequences

Pairs = tuple[np.ndarray, np.ndarray]


def with_origins(columns: Sequences, events: Events) -> Sequences:
    """Gives encoded events what tells their repeats: their ids, and how they came."""
    marks = np.array(columns.marks)
    if events.arrivals is not None:
        marks |= RECEIVED
    if events.own_times is not None:
        marks[~events.own_times] |= RECEIVED | STAMPED
    has_ids = columns.id_hashes is not None and events.id_hashes is not None
    return replace(
        columns, marks=marks, id_hashes=events.id_hashes if has_ids else columns.id_hashes
    )


def find_repeats(
    arrived: Sequences,
    held: list[Sequences],
    negative: np.ndarray,
    clock: Clock,
    arrivals: np.ndarray | None = None,
) -> np.ndarray:
    """Pairs each arrived event with a held one of the same user, item and kind that it repeats.

    Two events with ids are one if the ids are equal. Any others are one if their times are equal,
    or if a server stamped one at about the time that a log gives the other.

    A held event is paired once at most, so the second of two equal events without an id is new
    unless two are held. An event without a kind stands for any kind, since the same event may come
    once with its kind and once without.

    Args:
        arrived: The new events.
        held: Tables of events that the model has.
        negative: Which arrived events are of a negative kind. Those only pair with their own
            kind, or a dislike could be lost by being taken for a click.
        clock: The clock of their times.
        arrivals: When the store took each new event, in Unix seconds.

    Returns:
        For each arrived event, its partner's position among all entries of `held` and then of
        `arrived`, or -1.
    """
    if arrived.id_hashes is None and not any(table.event_count for table in held):
        return np.full(arrived.event_count, -1)
    pairing = _Pairing(arrived, held, negative)
    pairing.by_id()
    pairing.by_time()
    pairing.by_stamp(clock, arrivals)
    return pairing.partners[pairing.held_count :]


def reconciled(
    held: Sequences, arrived: Sequences, partners: np.ndarray
) -> tuple[Sequences, Sequences, np.ndarray]:
    """Gives both copies of each repeated event what either knows, and says which copy stays.

    The held copy stays, unless a server stamped it and the arrived one has the event's own time.

    Args:
        partners: Each arrived event's position in `held`. Any other number stands for none.

    Returns:
        The held events that stay, all arrived events, and which of those replace a held one.
    """
    new = np.flatnonzero((partners >= 0) & (partners < held.event_count))
    old = partners[new]
    replaces = np.zeros(arrived.event_count, bool)
    if not len(new):
        return held, arrived, replaces
    has_own_time = ~arrived.marked(UNTIMED | STAMPED)
    replaces[new] = held.marked(STAMPED)[old] & has_own_time[new]
    is_replaced = np.zeros(held.event_count, bool)
    is_replaced[old] = replaces[new]
    completed = _completed(held, old, arrived, new)
    if held.times is None:
        # There is no time to take over, but the log has now brought its one copy.
        np.asarray(completed.marks)[old[~arrived.marked(RECEIVED)[new]]] &= ~np.uint8(STAMPED)
    return completed.keep(~is_replaced), _completed(arrived, new, held, old), replaces


def changed_rows(before: Sequences, after: Sequences) -> np.ndarray:
    """Returns which rows of a table `reconciled` has changed."""
    is_changed = before.lengths != after.lengths
    if after is not before:
        old, new = (table.take(np.flatnonzero(~is_changed)) for table in (before, after))
        rows = np.flatnonzero(~is_changed)[old.rows()]
        for old_column, new_column in zip(old.columns, new.columns, strict=True):
            if old_column is not None:
                is_changed[rows[old_column != new_column]] = True
    return is_changed


def _completed(
    table: Sequences, places: np.ndarray, other: Sequences, other_places: np.ndarray
) -> Sequences:
    """Gives some events the kinds, ids and marks that only their copies in another table have."""
    marks = np.array(table.marks)
    marks[places] |= np.asarray(other.marks)[other_places] & (LEARNED | RECEIVED)
    columns = {"marks": marks}
    for name in ("kinds", "id_hashes"):
        if getattr(table, name) is not None:
            column = columns[name] = getattr(table, name).copy()
            is_missing = column[places] == 0
            column[places[is_missing]] = getattr(other, name)[other_places[is_missing]]
    return replace(table, **columns)


class _Pairing:
    """The held events followed by the arrived ones, and the pairs that are found so far."""

    def __init__(self, arrived: Sequences, held: list[Sequences], negative: np.ndarray) -> None:
        self.tables = [*held, arrived]
        self.events = Sequences.stack(self.tables)
        count = self.events.event_count
        self.held_count = count - arrived.event_count
        self.is_held = np.arange(count) < self.held_count
        self.is_negative = np.concatenate([np.zeros(self.held_count, bool), negative])
        self.kinds = np.zeros(count, np.uint8) if self.events.kinds is None else self.events.kinds
        ids = self.events.id_hashes
        self.has_id = np.zeros(count, bool) if ids is None else ids != 0
        self.partners = np.full(count, -1)

    @cached_property
    def keys(self) -> np.ndarray:
        """Each event's user and item, as one number."""
        return np.concatenate([table.keys() for table in self.tables])

    def by_id(self) -> None:
        """Pairs the events with equal ids, also where both have just arrived."""
        if not self.has_id[self.held_count :].any():
            return
        places = np.flatnonzero(self.has_id)
        groups = group_numbers(self.keys[places], np.asarray(self.events.id_hashes)[places])
        is_new = ~self.is_held[places]
        new = places[is_new]
        labels = groups[is_new] * 256 + self.kinds[new]
        _, firsts, numbers = np.unique(labels, return_index=True, return_inverse=True)
        originals = new[firsts[numbers]]
        self.partners[new] = np.where(originals == new, -1, originals)
        self._pair(places, groups, _equal_pairs, [(True, True)])

    def by_time(self) -> None:
        """Pairs the events with equal times."""
        is_timed = ~self.events.marked(UNTIMED) & (self.partners < 0)
        is_new = is_timed & ~self.is_held
        if not is_new.any():
            return
        times = np.asarray(self.events.times)
        places = np.flatnonzero(is_timed & (times >= times[is_new].min()))
        if self.is_held[places].any():
            self._pair(places, group_numbers(self.keys[places], times[places]), _equal_pairs)

    def by_stamp(self, clock: Clock, arrivals: np.ndarray | None) -> None:
        """Pairs the events that a server stamped with a log's copies, whichever came first."""
        is_stamped = self.events.marked(STAMPED)
        if not is_stamped.any():
            return
        starts, ends = self._spans(clock, arrivals)
        is_open = (starts <= ends) & (self.partners < 0)
        is_logged = ~self.events.marked(RECEIVED)
        for is_stamp_side in (self.is_held, ~self.is_held):
            is_stamp = is_open & is_stamped & is_stamp_side
            is_copy = is_open & is_logged & ~is_stamp_side
            if is_stamp.any():  # most of a history is too old to be a copy
                is_copy &= ends >= starts[is_stamp].min()
            if is_stamp.any() and is_copy.any():
                is_copy[is_copy] = np.isin(self.keys[is_copy], self.keys[is_stamp])
                places = np.flatnonzero(is_stamp | is_copy)
                places = places[np.argsort(starts[places], kind="stable")]
                groups = np.unique(self.keys[places], return_inverse=True)[1]
                self._pair(places, groups, _overlapping_pairs, spans=(starts, ends))

    def _spans(self, clock: Clock, arrivals: np.ndarray | None) -> Pairs:
        """Returns the first and the last time that a log may give each event. NaN is unknown."""
        events = self.events
        is_stamped = events.marked(STAMPED)
        if events.times is None:
            # Only their order shows anything: a log's copy comes after the server's.
            starts = np.where(is_stamped == self.is_held, 0.0, np.nan)
            return starts, starts
        is_untimed = events.marked(UNTIMED)
        starts = np.where(is_untimed & ~(is_stamped & self.is_held), np.nan, events.times)
        arrived = None if arrivals is None else clock.arrival_ticks(arrivals)
        if arrived is not None:
            new = starts[self.held_count :]
            np.copyto(new, arrived, where=(is_stamped & is_untimed)[self.held_count :])
        # A held event without a time happened at any time after the clock's at its arrival.
        ends = np.where(is_untimed & self.is_held, np.inf, starts)
        if clock.day is not None:
            leeway = clock.ticks(WITNESS_SECONDS)
            starts[is_stamped] -= leeway
            ends[is_stamped] += leeway + clock.is_local * clock.ticks(ZONE_SECONDS)
            is_bare_date = ~is_stamped & (events.times % clock.day == 0)
            ends[is_bare_date] += clock.day
        return starts, ends

    def _pair(
        self,
        places: np.ndarray,
        groups: np.ndarray,
        match: Callable[..., Pairs],
        with_ids: list[tuple[bool, bool]] | None = None,
        spans: tuple[np.ndarray, ...] = (),
    ) -> None:
        """Pairs the free events at `places` that are in one group, and whose kinds agree.

        Args:
            match: Takes the labels of arrived and of held events, then their `spans`.
            with_ids: Whether the arrived and the held event have an id, in each round. By default
                at most one has, since different ids mean different events.
        """
        kinds = self.kinds[places]
        is_old = self.is_held[places]
        has_id = self.has_id[places]
        rounds = [(groups * 256 + kinds, ~is_old, is_old)]
        if kinds.any() and not kinds.all():
            rounds.append((groups, ~is_old & ~self.is_negative[places], is_old & (kinds == 0)))
            rounds.append((groups, ~is_old & (kinds == 0), is_old))
        for labels, may_be_new, may_be_old in rounds:
            for new_has_id, old_has_id in with_ids or [
                (True, False),
                (False, True),
                (False, False),
            ]:
                is_free = self.partners[places] < 0
                is_left = is_free & may_be_new & (has_id == new_has_id)
                is_right = is_free & may_be_old & (has_id == old_has_id)
                if is_left.any() and is_right.any():
                    new, old = places[is_left], places[is_right]
                    times = [column[side] for side in (new, old) for column in spans]
                    left, right = match(labels[is_left], labels[is_right], *times)
                    self.partners[new[left]] = old[right]
                    self.partners[old[right]] = new[left]


def group_numbers(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Numbers the distinct (key, value) pairs, and returns each entry's number."""
    order = np.lexsort((values, keys))
    keys = keys[order]
    values = values[order]
    groups = np.zeros(len(order), np.int64)
    groups[order[1:]] = np.cumsum((keys[1:] != keys[:-1]) | (values[1:] != values[:-1]))
    return groups


def _equal_pairs(left: np.ndarray, right: np.ndarray) -> Pairs:
    """Pairs the n-th copy of each value in `left` with its n-th in `right`, as two positions."""
    left_order = np.argsort(left, kind="stable")
    right_order = np.argsort(right, kind="stable")
    left = left[left_order]
    right = right[right_order]
    copy_numbers = np.arange(len(left)) - left.searchsorted(left)
    places = right.searchsorted(left) + copy_numbers
    found = places < right.searchsorted(left, "right")
    return left_order[found], right_order[places[found]]


def _overlapping_pairs(left: np.ndarray, right: np.ndarray, *spans: np.ndarray) -> Pairs:
    """Pairs entries of equal value whose spans overlap, the earliest first, as two positions.

    `spans` are the sorted starts and the ends of `left`, and then those of `right`.
    """

    def latest_first(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> list[tuple]:
        order = np.argsort(values, kind="stable")[::-1]
        columns = (values[order], starts[order], ends[order], order)
        return list(zip(*(column.tolist() for column in columns), strict=True))

    lefts = latest_first(left, *spans[:2])
    rights = latest_first(right, *spans[2:])
    pairs = []
    while lefts and rights:
        left_value, left_start, left_end, left_place = lefts[-1]
        right_value, right_start, right_end, right_place = rights[-1]
        if (left_value, left_end) < (right_value, right_start):
            lefts.pop()
        elif (right_value, right_end) < (left_value, left_start):
            rights.pop()
        else:
            pairs.append((left_place, right_place))
            lefts.pop()
            rights.pop()
    left_places, right_places = np.array(pairs, np.int64).reshape(-1, 2).T
    return left_places, right_places
