"""The check that keeps a bad update, or a bad new model, from serving.

It has two parts. The first compares how well the models before and after the update serve returning
users, on events that they were trained on. That catches large damage, whatever its cause. The
second looks in the new events for the known `faults`.
"""

import logging
import warnings
from typing import Any

import numpy as np
import pandas as pd

from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from mindrec.data.read_back import as_table
from mindrec.data.sequences import LEARNED, RECEIVED, Sequences
from mindrec.engine import Engine
from mindrec.errors import UpdateRefusedError, warn
from mindrec.limits import EVENT_DAYS, MIN_ITEM_OVERLAP
from mindrec.metrics import find_hits, ranking_metrics
from mindrec.notes import Check
from mindrec.ranking.rules import Options
from mindrec.ranking.whens import LATER, VECTORS
from mindrec.training.faults import Fault, NewEvents

log = logging.getLogger(__name__)

ON_WORSE = ("warn", "raise", "ignore")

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

# A new model's log, as a share of the serving one's. A moving window of time may well halve it.
MIN_LOG_SHARE = 0.25
# So many learned events after the end of a new model's log show that the log is out of date.
MIN_MISSED_EVENTS = 30

_NO_CODES = np.zeros(0, np.int64)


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

    faults = events.faults()
    objections = [fault.description for fault in faults]
    launched = events.launched_items()
    # Fake users may have come as live events, so the old engine is taken as training left it.
    old = old.as_of(-np.inf)
    old_users, new_users = _returning_users(old.interactions, new.interactions)
    if len(old_users) < MIN_USERS:
        result["summary"] = f"not checked: fewer than {MIN_USERS} returning users to score"
    else:
        before = _scores(old, old, old_users[:NETWORK_USERS], VECTORS.name)
        after = _scores(new, old, old_users[:NETWORK_USERS], VECTORS.name, launched)
        _record_pass(result, before, after)
        if _is_clear_drop(before, after, NETWORK_DROP):
            # A network that has only moved on from the old events does well on its own newest.
            on_newest = _scores(new, new, new_users[:NETWORK_USERS], VECTORS.name, launched)
            if _is_clear_drop(before, on_newest, NETWORK_DROP):
                objections.append(_change(before, after, VECTORS.name))
        if old.answers(LATER.name):
            # The ranking follows the trend, so each engine is scored on its own newest events.
            before = _scores(old, old, old_users[:RANKING_USERS], LATER.name)
            after = _scores(new, new, new_users[:RANKING_USERS], LATER.name, launched)
            if _is_clear_drop(before, after, RANKING_DROP):
                objections.append(_change(before, after, LATER.name))
    if objections:
        result["verdict"] = "worse"
        result["summary"] = "worse: " + "; ".join(objections)
        suspects = merged.users.ids_of(_suspects(faults, events)).tolist()
        _object(objections, {**result, **events.most_active(), "suspects": suspects}, on_worse)
    else:
        log.info("check: %s", result["summary"])
    return result


def checked_retraining(old: Engine, new: Engine, on_worse: str) -> Check:
    """Check a newly fitted engine against the one that serves, and warn or raise as for an update.

    Args:
        old: The engine that serves.
        new: The engine that is to replace it, which has codes of its own.
        on_worse: "warn" or "raise".

    Returns:
        What the check found, which is saved with the model.

    Raises:
        UpdateRefusedError: There is an objection, and `on_worse` is "raise".
    """
    old = old.as_of(-np.inf)
    events = as_table(new.interactions, new.interactions.histories.folded())
    events = events.take(np.arange(len(events)))  # without the ids that have no event
    with warnings.catch_warnings(action="ignore"):  # they are about a log that is not kept
        added = NewEvents(old.interactions.merge(events).interactions)
    faults = added.faults()
    objections = [fault.description for fault in faults]
    if other_log := _other_log(old, new):
        objections.append(other_log)
    result: Check = {
        "verdict": "unchecked",
        "summary": f"not checked: fewer than {MIN_USERS} returning users to score",
        "before": None,
        "after": None,
        "users": 0,
        "new_events": added.count,
        "period": None,
    }
    # A model does far better on events that it has learned, so both must have learned them.
    clicks = _shared_clicks(old.interactions, new.interactions)
    if clicks["row"].nunique() >= MIN_USERS:
        before = _scores_on(old, clicks["old_user"], clicks["old_age"])
        after = _scores_on(new, clicks["new_user"], clicks["new_age"])
        _record_pass(result, before, after)
        if _is_clear_drop(before, after, NETWORK_DROP):
            objections.append(_change(before, after, VECTORS.name))
    if old.answers(LATER.name) and new.answers(LATER.name):
        before, after = map(_ranking_scores, (old, new))
        has_users = min(len(before), len(after)) >= MIN_USERS
        if has_users and _is_clear_drop(before, after, RANKING_DROP):
            objections.append(_change(before, after, LATER.name))
    if objections:
        result["verdict"] = "worse"
        result["summary"] = "worse: " + "; ".join(objections)
        suspects = added.interactions.users.ids_of(_suspects(faults, added)).tolist()
        details = {**result, **added.most_active(), "suspects": suspects}
        _object(objections, details, on_worse, "the new model")
    else:
        log.info("check: %s", result["summary"])
    return result


def _other_log(old: Engine, new: Engine) -> str | None:
    """Find a log that can't stand in for the serving version's, however well it was learned."""
    before = old.interactions
    after = new.interactions
    shared = np.count_nonzero(after.items.codes(before.items.ids) >= 0)
    if shared < MIN_ITEM_OVERLAP * min(len(before.items), len(after.items)):
        return (
            f"it has only {shared:,} of the serving version's {len(before.items):,} items: for "
            "another catalogue, pass --start-afresh (keep_facts=False)"
        )
    if after.histories.event_count < MIN_LOG_SHARE * before.histories.event_count:
        return (
            f"its log has {after.histories.event_count:,} events, and the serving version has "
            f"learned {before.histories.event_count:,}"
        )
    if old.answers(LATER.name) and not new.answers(LATER.name):
        return f'its log has no times, so it can\'t answer "{LATER.name}" as the serving one does'
    return _stale_log(before, after)


def _stale_log(before: Interactions, after: Interactions) -> str | None:
    """Find a log that ends over a day before events that only the serving version has."""
    ends, _ = before.clock.read_times(np.array([after.clock.written(after.newest)], object))
    day = before.clock.day
    if ends is None or day is None:
        return None
    histories = before.histories.folded()
    times = np.asarray(histories.times)
    # The store still has the newest live events, and gives them to the new version.
    is_stored = histories.marked(RECEIVED) & (times > before.newest - EVENT_DAYS * day)
    missed = np.count_nonzero((times > ends[0] + day) & histories.marked(LEARNED) & ~is_stored)
    if missed < MIN_MISSED_EVENTS:
        return None
    return (
        f"its log ends at {after.clock.show(after.newest)}, and lacks {missed:,} later events that "
        f"the serving version has learned, up to {before.clock.show(before.newest)}"
    )


def _shared_clicks(before: Interactions, after: Interactions) -> pd.DataFrame:
    """Sample clicks that both logs have, with each log's code of the user and age of the click.

    They come from anywhere in a history, since updates have dwelt on the newest.
    """
    rng = np.random.default_rng(0)
    new_users = after.users.codes(before.users.ids)
    old_users = np.flatnonzero((new_users >= 0) & (before.histories.lengths > 1))
    old_users = rng.permutation(old_users)[: 10 * NETWORK_USERS]
    old_clicks = _first_clicks(before, old_users, "old")
    old_clicks["item"] = after.items.codes(before.items.ids)[old_clicks["item"]]
    new_clicks = _first_clicks(after, new_users[old_users], "new")
    clicks = old_clicks.merge(new_clicks, on=["row", "item"])
    clicks = clicks[clicks["row"].isin(clicks["row"].unique()[:NETWORK_USERS])]
    return clicks.sample(frac=1, random_state=rng).groupby("row").head(HIDDEN)


def _first_clicks(interactions: Interactions, users: np.ndarray, name: str) -> pd.DataFrame:
    """List these users' first clicks on each item, but for those that begin a history."""
    histories = interactions.histories.take(users)
    rows = histories.rows()
    ages = histories.ages()
    clicks = pd.DataFrame(
        {"row": rows, "item": histories.items, f"{name}_user": users[rows], f"{name}_age": ages}
    )
    has_earlier = ages + 1 < histories.lengths[rows]
    return clicks[has_earlier & ~clicks.duplicated(["row", "item"])].copy()


def _scores_on(engine: Engine, users: pd.Series, ages: pd.Series) -> np.ndarray:
    """Return each user's NDCG for their clicks of these ages, each found from those before it."""
    codes = users.to_numpy()
    histories = engine.interactions.histories.take(codes, last=ages.to_numpy() + 1 + HISTORY)
    steps_back = histories.ages() - ages.to_numpy()[histories.rows()]
    targets = histories.keep(steps_back == 0).items_only()
    query = Query(codes, codes, histories.keep(steps_back > 0))
    lists = engine.lists(query, Options(DEPTH, when=VECTORS.name))
    scores = ranking_metrics(find_hits(lists.items, targets), targets.lengths, DEPTH)["ndcg"]
    return pd.Series(scores).groupby(codes).mean().to_numpy()


def _ranking_scores(engine: Engine) -> np.ndarray:
    """Score an engine's ranking on its own most recent returning users."""
    returning = np.flatnonzero(engine.interactions.histories.lengths > 1)
    users = _most_recent(engine.interactions, returning)[:RANKING_USERS]
    return _scores(engine, engine, users, LATER.name) if len(users) else np.zeros(0)


def _suspects(faults: list[Fault], events: NewEvents) -> np.ndarray:
    """Return the users without whose new events a failed update may pass."""
    if not faults:
        return events.crowd()
    if any(not len(fault.suspects) for fault in faults):
        return _NO_CODES
    return np.unique(np.concatenate([fault.suspects for fault in faults]))


def _object(
    objections: list[str], check: dict[str, Any], on_worse: str, subject: str = "the update"
) -> None:
    """Warn or raise, naming the users and the items with the most new events."""
    reasons = "; ".join(objections)
    for name in ("user", "item"):
        rows = check[f"top_{name}s"]
        if rows:
            listed = ", ".join(f"{row[f'{name}_id']!r:.60} ({row['events']:,})" for row in rows)
            reasons += f". The {name}s with the most new events are {listed}"
    if on_worse == "raise":
        raise UpdateRefusedError(f"{subject} was refused: {reasons}", check)
    warn(f"{subject} failed its check, but was applied: {reasons}")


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


def _scores(
    engine: Engine, source: Engine, users: np.ndarray, when: str, launched: np.ndarray = _NO_CODES
) -> np.ndarray:
    """Hide the users' last items in `source`. Return the NDCG with which `engine` finds them.

    The `launched` items are left out of the lists, as the room that a campaign takes is no damage.
    """
    histories = source.interactions.histories.take(users, last=HISTORY)
    hidden = np.minimum(HIDDEN, histories.lengths // 2)
    targets = histories.take(np.arange(len(users)), last=hidden).items_only().distinct()
    # Earlier events on those items are hidden too, so that a repeat counts as any other target.
    histories = histories.keep(~np.isin(histories.keys(), targets.keys()))
    left_out = Sequences.from_table(np.tile(launched, (len(users), 1)))
    query = Query(users, users, histories, exclude=left_out)
    lists = engine.lists(query, Options(DEPTH, when=when, for_accounts=True))
    return ranking_metrics(find_hits(lists.items, targets), targets.lengths, DEPTH)["ndcg"]


def _change(before: np.ndarray, after: np.ndarray, when: str) -> str:
    return (
        f'returning users\' NDCG@{DEPTH} for "{when}" went from {before.mean():.3f} '
        f"to {after.mean():.3f}"
    )


def _record_pass(result: Check, before: np.ndarray, after: np.ndarray) -> None:
    """Note two networks' scores as a pass, which any later objection overrules."""
    result["verdict"] = "passed"
    result["summary"] = f"passed: {_change(before, after, VECTORS.name)}"
    result["before"] = float(before.mean())
    result["after"] = float(after.mean())
    result["users"] = len(after)


def _is_clear_drop(before: np.ndarray, after: np.ndarray, large_drop: float) -> bool:
    """Return whether the mean fell by much, and by more than the samples of users can explain."""
    drop = before.mean() - after.mean()
    error = np.sqrt(before.var(ddof=1) / len(before) + after.var(ddof=1) / len(after))
    return bool(drop > large_drop * before.mean() and drop > STANDARD_ERRORS * error)
