"""The check that keeps a bad update from serving.

It has two parts. The first compares how well the models before and after the update serve returning
users, on events that they were trained on. That catches large damage, whatever its cause. The
second looks in the new events for three known faults, whose damage can be too small for a sample of
users to show, yet stays in the model: swapped id columns, a user's flood and a burst of fake users.
"""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from mindrec.data.sequences import LEARNED, Sequences, pair_keys
from mindrec.engine import Engine
from mindrec.errors import UpdateRefusedError, warn
from mindrec.metrics import find_hits, ranking_metrics
from mindrec.notes import Check
from mindrec.ranking.rules import Options
from mindrec.ranking.whens import LATER, VECTORS
from mindrec.training.placement import learned_counts

log = logging.getLogger(__name__)

ON_WORSE = ("warn", "raise", "ignore")
NAMED = 5  # how many users and items an objection names

# The comparison of the two models.
NETWORK_USERS = 200
NETWORK_DROP = 0.3
RANKING_USERS = 60
RANKING_DROP = 0.8  # on a feed, this score swings by a third from one ordinary day to the next
MIN_USERS = 30
HISTORY = 50  # the events of a user that are read, which bounds the cost
HIDDEN = 3  # the events of a user that are hidden, to be found again
DEPTH = 10
STANDARD_ERRORS = 3.0  # wider than the usual 2, since the check runs every night

# The known faults. Each must account for more than half of the new events.
MIN_SWAPPED_EVENTS = 20
MIN_FLOOD_EVENTS = 500
FLOOD_FACTOR = 2  # times the most events that any user has had in as long a period
MIN_BURST_ITEMS = 5  # a campaign may well send many new users to one or two items
MIN_BURST_USERS = 20  # for each of those items
BURST_FACTOR = 10  # how many times more of their clicks they give such an item than others do
MIN_RETURN_SHARE = 0.1  # if fewer of a log's events are return visits, new users are the norm


def checked_update(old: Engine, new: Engine, merged: Interactions, on_worse: str) -> Check:
    """Check an update, and warn or raise if there is an objection to it.

    Args:
        old: The engine before the update.
        new: The engine after it.
        merged: The interactions of `new`, with the new events still marked as not learned.
        on_worse: "warn", "raise", or "ignore", which skips the check.

    Returns:
        What the check found, which is saved with the model.

    Raises:
        UpdateRefusedError: There is an objection, and `on_worse` is "raise".
    """
    events = NewEvents(merged)
    result: Check = {
        "verdict": "unchecked",
        "summary": "not checked",
        "before": None,
        "after": None,
        "users": 0,
        "new_events": events.count,
        "period": events.period,
    }
    if on_worse == "ignore":
        return result

    faults = (events.swapped_columns(), events.flood(), events.burst())
    objections = [fault for fault in faults if fault]
    # Fake users may have come as live events, so the old engine is taken as training left it.
    old = old.as_of(-np.inf)
    old_users, new_users = _returning_users(old.interactions, new.interactions)
    if len(old_users) < MIN_USERS:
        result["summary"] = f"not checked: fewer than {MIN_USERS} returning users to score"
    else:
        before = _scores(old, old, old_users[:NETWORK_USERS], VECTORS.name)
        after = _scores(new, old, old_users[:NETWORK_USERS], VECTORS.name)
        result["verdict"] = "passed"
        result["summary"] = f"passed: {_change(before, after, VECTORS.name)}"
        result["before"] = float(before.mean())
        result["after"] = float(after.mean())
        result["users"] = len(after)
        if _is_clear_drop(before, after, NETWORK_DROP):
            # A network that has only moved on from the old events does well on its own newest.
            on_newest = _scores(new, new, new_users[:NETWORK_USERS], VECTORS.name)
            if _is_clear_drop(before, on_newest, NETWORK_DROP):
                objections.append(_change(before, after, VECTORS.name))
        if old.answers(LATER.name):
            # The ranking follows the trend, so each engine is scored on its own newest events.
            before = _scores(old, old, old_users[:RANKING_USERS], LATER.name)
            after = _scores(new, new, new_users[:RANKING_USERS], LATER.name)
            if _is_clear_drop(before, after, RANKING_DROP):
                objections.append(_change(before, after, LATER.name))
    if objections:
        result["verdict"] = "worse"
        result["summary"] = "worse: " + "; ".join(objections)
        _object(objections, {**result, **events.most_active()}, on_worse)
    else:
        log.info("check: %s", result["summary"])
    return result


def _object(objections: list[str], check: dict[str, Any], on_worse: str) -> None:
    """Warn or raise, naming the users and the items with the most new events."""
    reasons = "; ".join(objections)
    for name in ("user", "item"):
        rows = check[f"top_{name}s"]
        if rows:
            listed = ", ".join(f"{row[f'{name}_id']!r:.60} ({row['events']:,})" for row in rows)
            reasons += f". The {name}s with the most new events are {listed}"
    if on_worse == "raise":
        raise UpdateRefusedError(f"the update was refused: {reasons}", check)
    warn(f"the update failed its check, but was applied: {reasons}")


def _returning_users(before: Interactions, after: Interactions) -> tuple[np.ndarray, np.ndarray]:
    """Return the returning users before and after the update, the most recently active first.

    Users who first appear in the update are left out: fake users can change the lists, but not
    the test.
    """
    known = np.flatnonzero(before.histories.lengths > 1)
    if before.histories.times is None:
        # Without times nobody is known to be recent, so both are scored on one random sample.
        sample = np.random.default_rng(0).permutation(known)
        return sample, sample
    # The old engine's users must have been known for as long as the new engine's. Otherwise, where
    # few users return, its events would be the more recent and so the easier to find.
    period = float(after.newest) - float(before.newest)
    first_times = before.histories.times[before.histories.offsets[known]]
    known_longer = known[first_times <= float(before.newest) - period]
    return _most_recent(before, known_longer), _most_recent(after, known)


def _most_recent(interactions: Interactions, users: np.ndarray) -> np.ndarray:
    """Sort users by the time of their last event, the newest first."""
    histories = interactions.histories
    last_times = np.asarray(histories.times)[histories.offsets[users + 1] - 1]
    return users[np.argsort(last_times, kind="stable")[::-1]]


def _scores(engine: Engine, source: Engine, users: np.ndarray, when: str) -> np.ndarray:
    """Hide the users' last items in `source`. Return the NDCG with which `engine` finds them."""
    histories = source.interactions.histories.take(users, last=HISTORY)
    hidden = np.minimum(HIDDEN, histories.lengths // 2)
    targets = histories.take(np.arange(len(users)), last=hidden).items_only().distinct()
    # Earlier events on those items are hidden too, so that a repeat counts as any other target.
    histories = histories.keep(~np.isin(histories.keys(), targets.keys()))
    lists = engine.lists(Query(users, users, histories), Options(DEPTH, when=when))
    return ranking_metrics(find_hits(lists.items, targets), targets.lengths, DEPTH)["ndcg"]


def _change(before: np.ndarray, after: np.ndarray, when: str) -> str:
    return (
        f'returning users\' NDCG@{DEPTH} for "{when}" went from {before.mean():.3f} '
        f"to {after.mean():.3f}"
    )


def _is_clear_drop(before: np.ndarray, after: np.ndarray, large_drop: float) -> bool:
    """Return whether the mean fell by much, and by more than the samples of users can explain."""
    drop = before.mean() - after.mean()
    error = np.sqrt(before.var(ddof=1) / len(before) + after.var(ddof=1) / len(after))
    return bool(drop > large_drop * before.mean() and drop > STANDARD_ERRORS * error)


@dataclass(frozen=True, eq=False)
class NewEvents:
    """The events that an update learns. Each fault's method returns a description, or None."""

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

    def swapped_columns(self) -> str | None:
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
        return (
            f"user_id and item_id look swapped: the item_id of {items_as_users:,} of the "
            f"{self.count:,} new events is the id of a known user"
        )

    def flood(self) -> str | None:
        """Find one user who has most of the new events, and far more than anyone had before."""
        most = self.histories.lengths.max(initial=0)
        if most < MIN_FLOOD_EVENTS or most <= self.count / 2:
            return None
        learned = self.interactions.learned_histories()
        record = learned.lengths.max(initial=0)
        if learned.times is not None and len(learned.items):
            periods = self._periods_since_first_event(learned)
            record = np.unique(pair_keys(learned.rows(), periods), return_counts=True)[1].max()
        if most <= FLOOD_FACTOR * record:
            return None
        return (
            f"one user has {most:,} of the {self.count:,} new events, and nobody had more than "
            f"{record:,} in as long a period before"
        )

    def burst(self) -> str | None:
        """Find a crowd of new users on items that were not popular, and that others ignore."""
        clicks = learned_counts(self.interactions)
        pairs = self.histories.items_only().distinct()
        is_returning = self.interactions.learned[pairs.rows()] > 0
        newcomers = np.bincount(pairs.items[~is_returning], minlength=len(clicks))
        returning = np.bincount(pairs.items[is_returning], minlength=len(clicks))
        usual_share = np.maximum(_shares(returning), _shares(clicks))
        is_pushed = (newcomers >= MIN_BURST_USERS) & (
            _shares(newcomers) >= BURST_FACTOR * usual_share
        )
        pushed_events = np.count_nonzero(is_pushed[self.histories.items])
        if is_pushed.sum() < MIN_BURST_ITEMS or pushed_events <= self.count / 2:
            return None
        learned = self.interactions.learned_histories()
        if learned.times is not None and len(learned.items):
            is_return_visit = self._periods_since_first_event(learned) > 0
            if is_return_visit.mean() < MIN_RETURN_SHARE:
                return None
        crowd = np.unique(pairs.rows()[is_pushed[pairs.items] & ~is_returning])
        return (
            f"{len(crowd):,} new users crowd onto {is_pushed.sum():,} items that returning users "
            f"ignore, which have {pushed_events:,} of the {self.count:,} new events"
        )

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
