"""The known faults of new events: swapped id columns, a flood, and a burst of fake users.

Their damage can be too small for a sample of users to show, yet stays in the model.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED, Sequences, pair_keys
from mindrec.data.visits import first_event_times
from mindrec.training.placement import learned_counts

NAMED = 5  # how many users and items an objection names

MIN_SWAPPED_EVENTS = 20
MIN_FLOOD_EVENTS = 500
FLOOD_FACTOR = 2  # times the most events that any user has had in as long a period

RECENT_DAYS = 7  # for which an item is new, and over which its usual share is taken
MIN_CROWD = 20  # the new users on one item
CROWD_FACTOR = 10  # how many times more of their clicks they give such an item than others do
MIN_RETURN_SHARE = 0.1  # if fewer of a log's events are return visits, new users are the norm
MIN_BURST_DEPTH = 5  # how many of a crowd's items a fake user takes
NEW_ITEM_DEPTH = 0.5  # what a new item counts for there, since people do look through a launch
BURST_SHARE = 0.75  # of an item's new users, who must go that deep


class Fault(NamedTuple):
    """What is wrong with the new events, and the codes of the users who did it, if any did."""

    description: str
    suspects: np.ndarray = np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class NewEvents:
    """The events that an update learns. Each fault has a method that looks for it."""

    interactions: Interactions

    @cached_property
    def histories(self) -> Sequences:
        """The new events, with a row for every user."""
        histories = self.interactions.histories
        return histories.keep(~histories.marked(LEARNED))

    @property
    def count(self) -> int:
        return len(self.histories.items)

    @property
    def period(self) -> list[float] | None:
        """The oldest and the newest of their times, on the model's clock."""
        times = self.histories.times
        if times is None or not self.count:
            return None
        return [times.min().item(), times.max().item()]

    def most_active(self) -> dict[str, list[dict[str, Any]]]:
        """Return the users and the items with the most new events."""
        users = _largest(self.histories.lengths, self.interactions.users, "user_id")
        items = _largest(np.bincount(self.histories.items), self.interactions.items, "item_id")
        return {"top_users": users, "top_items": items}

    def faults(self) -> list[Fault]:
        """Return the faults that are found."""
        return [fault for fault in (self.swapped_columns(), self.flood(), self.burst()) if fault]

    def swapped_columns(self) -> Fault | None:
        """Find new events whose item ids are those of known users, and the reverse."""
        if self.count < MIN_SWAPPED_EVENTS:
            return None
        users = self.interactions.users
        items = self.interactions.items
        is_known_user = self.interactions.learned > 0
        is_known_item = learned_counts(self.interactions) > 0
        by_user = self.histories.lengths
        by_item = np.bincount(self.histories.items, minlength=len(items))
        # Users and items may both be numbered from 1, so each column is compared with both.
        items_as_users = _count_known(by_item, items, users, is_known_user)
        users_as_items = _count_known(by_user, users, items, is_known_item)
        gains = (
            items_as_users - by_item[is_known_item].sum(),
            users_as_items - by_user[is_known_user].sum(),
        )
        # Swapping back must make one column fit far better, and the other no worse.
        if max(gains) <= self.count / 2 or min(gains) < 0:
            return None
        if not items_as_users or not users_as_items:
            return None
        return Fault(
            f"user_id and item_id look swapped: the item_id of {items_as_users:,} of the "
            f"{self.count:,} new events is the id of a known user"
        )

    def flood(self) -> Fault | None:
        """Find users who have far more new events than anyone had before."""
        lengths = self.histories.lengths
        if lengths.max(initial=0) < MIN_FLOOD_EVENTS:
            return None
        learned = self.interactions.learned_histories()
        record = learned.lengths.max(initial=0)
        if learned.times is not None and len(learned.items):
            periods = self._periods_since_first_event(learned)
            record = np.unique(pair_keys(learned.rows(), periods), return_counts=True)[1].max()
        users = np.flatnonzero((lengths >= MIN_FLOOD_EVENTS) & (lengths > FLOOD_FACTOR * record))
        if not len(users):
            return None
        subject = "one user has" if len(users) == 1 else f"{len(users):,} users have"
        return Fault(
            f"{subject} {lengths[users].sum():,} of the {self.count:,} new events, and nobody had "
            f"more than {record:,} in as long a period before",
            users,
        )

    def burst(self) -> Fault | None:
        """Find new users who each take many of the same items, which others ignore.

        A campaign also brings a crowd to such items, but many of its people leave after a few.
        """
        pushes = self._pushes
        rows = pushes.rows()
        depths = np.bincount(rows, np.where(self._is_new[pushes.items], NEW_ITEM_DEPTH, 1))
        is_deep = depths[rows] >= MIN_BURST_DEPTH
        # Each user has one vote among their items, or a campaign's keenest would outvote the rest.
        votes = 1 / pushes.lengths[rows]
        deep_votes = np.bincount(pushes.items, votes * is_deep)
        is_scripted = deep_votes > BURST_SHARE * np.bincount(pushes.items, votes)
        scripted = pushes.keep(is_deep & is_scripted[pushes.items])
        users = np.flatnonzero(scripted.lengths > pushes.lengths / 2)
        if len(users) < MIN_CROWD:
            return None
        return Fault(
            f"{len(users):,} new users each take many of the same {is_scripted.sum():,} items, "
            f"which returning users ignore, and have {self.histories.lengths[users].sum():,} of "
            f"the {self.count:,} new events",
            users,
        )

    def crowd(self) -> np.ndarray:
        """Return the new users who crowd onto older items that others ignore."""
        pushes = self._pushes
        return np.unique(pushes.rows()[~self._is_new[pushes.items]])

    def launched_items(self) -> np.ndarray:
        """Return the new items that a crowd of new users has come for."""
        items = np.unique(self._pushes.items)
        return items[self._is_new[items]]

    @cached_property
    def _pushes(self) -> Sequences:
        """Each new user's distinct items, of those that a crowd takes and that others ignore."""
        clicks = self._recent_clicks()
        pairs = self.histories.items_only().distinct()
        is_returning = self.interactions.learned[pairs.rows()] > 0
        newcomers = np.bincount(pairs.items[~is_returning], minlength=len(clicks))
        returning = np.bincount(pairs.items[is_returning], minlength=len(clicks))
        usual_share = np.maximum(_shares(returning), _shares(clicks))
        is_pushed = _are_pushed(newcomers, usual_share)
        if not is_pushed.any() or not self._do_users_return():
            return Sequences.empty(len(pairs))
        return pairs.keep(is_pushed[pairs.items] & ~is_returning)

    @cached_property
    def _is_new(self) -> np.ndarray:
        """Which items have no learned event, or had their first event lately."""
        log = self.interactions
        is_new = learned_counts(log) == 0
        if log.has_times:
            is_new |= first_event_times(log) > log.newest - RECENT_DAYS * log.day
        return is_new

    def _recent_clicks(self) -> np.ndarray:
        """Count each item's events in the last days that were learned."""
        log = self.interactions
        learned = log.learned_histories()
        if learned.times is not None and learned.event_count:
            # As a float, since the time that stands for "long ago" is the least of all integers.
            last = float(min(learned.times.max(), log.newest))
            learned = learned.keep(learned.times > last - RECENT_DAYS * log.day)
        return np.bincount(learned.items, minlength=len(log.items))

    def _do_users_return(self) -> bool:
        learned = self.interactions.learned_histories()
        if learned.times is None or not len(learned.items):
            return True
        is_return_visit = self._periods_since_first_event(learned) > 0
        return bool(is_return_visit.mean() >= MIN_RETURN_SHARE)

    def _periods_since_first_event(self, learned: Sequences) -> np.ndarray:
        """Number each user's learned events by period, where a period is as long as the update's.

        That is how far the update moves the clock, or how long its events last if that is more.
        """
        times = np.asarray(learned.times).astype(np.float64)
        new_times = np.asarray(self.histories.times).astype(np.float64)
        # Quantiles, so that a few stray dates among the new events can't stretch the period.
        oldest, newest = np.quantile(new_times, [0.01, 0.99])
        length = max(newest - min(oldest, times.max()), self.interactions.span / 10_000, 1e-9)
        since_first = times - times[learned.offsets[learned.rows()]]
        return np.minimum(since_first / length, 2**31 - 1).astype(np.int64)


def _are_pushed(newcomers: np.ndarray, usual_share: np.ndarray) -> np.ndarray:
    """Return which items have far more new users than their usual share would give them."""
    is_pushed = np.zeros(len(newcomers), bool)
    while True:
        # The share is of the ordinary clicks, or a large crowd would hide a smaller one.
        expected = usual_share * newcomers[~is_pushed].sum()
        is_found = newcomers >= np.maximum(MIN_CROWD, CROWD_FACTOR * expected)
        if (is_found == is_pushed).all():
            return is_pushed
        is_pushed = is_found


def _shares(counts: np.ndarray) -> np.ndarray:
    return counts / max(counts.sum(), 1)


def _count_known(
    events: np.ndarray, own: Vocabulary, other: Vocabulary, is_known: np.ndarray
) -> int:
    """Sum `events`, which has a count for each id of `own`, over the ids known in `other`."""
    active = np.flatnonzero(events)
    codes = other.codes(own.ids[active].tolist())
    return int(events[active][(codes >= 0) & is_known[codes]].sum())


def _largest(counts: np.ndarray, vocabulary: Vocabulary, name: str) -> list[dict[str, Any]]:
    """Return the ids with the largest counts, as JSON rows."""
    codes = np.argsort(-counts, kind="stable")[: min(NAMED, np.count_nonzero(counts))]
    ids = vocabulary.ids[codes].tolist()
    return [{name: id_, "events": int(counts[code])} for id_, code in zip(ids, codes, strict=True)]
