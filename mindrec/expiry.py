"""Applies a log's `Retention` at an update, so that neither cookies nor the years can fill a model.

A visitor with a single event has taught only the trend. Its row goes, and the trend keeps the
count. Any other loses its id and keeps its events, which go on teaching the network and the links.
Anyone's old events are *retired*. All events that leave are handed back, for the folder's archive.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from mindrec.data import retention
from mindrec.data.archived import archive_rows
from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import Interactions
from mindrec.data.linking import links_of
from mindrec.data.sequences import UNTIMED
from mindrec.data.visitors import unused_token
from mindrec.engine import Engine
from mindrec.ranking.weights import REBUILD_SHARE

# Of the visitors with at most one event, only so many of the newest are kept.
MAX_SINGLES = 50_000
# In a log without times, only so many of the visitors are kept, in the order of their first event.
MAX_VISITORS = 1_000_000

# Events that have left a model, in the form of `mindrec.data.archived`.
Retired = list[pd.DataFrame]


def without_singles(engine: Engine, *, by_age: bool) -> Engine:
    """Removes the visitors with at most one event who are too many, or with `by_age` too old."""
    return _without(engine, _due_singles(engine.interactions, by_age=by_age))


def without_singles_in_both(old: Engine, grown: Engine) -> tuple[Engine, Interactions, Retired]:
    """Does that for an update, before it trains. `grown` is `old` with the new events.

    Returns:
        The old engine with the counts of all who went, and the grown log, whose codes still agree;
        and the events that went.
    """
    log = grown.interactions
    singles = _due_singles(log, by_age=True)
    if not len(singles):
        return old, log, []
    own = log.only_users(singles)
    retired = archive_rows(own, own.histories)
    grown = _without(grown, singles)
    old = old.without_users(singles[singles < len(old.interactions.users)])
    old = replace(old, ranking=grown.ranking).with_interactions(old.interactions)
    return old, grown.interactions, [retired]


def without_old_events(engine: Engine) -> tuple[Engine, Retired]:
    """Retires the events that are due, and removes the users of whom nothing else is held.

    That means counting the log again. So it waits until the events are many enough to be worth it,
    unless any has to be deleted.
    """
    log = engine.interactions
    histories = log.histories.folded()
    is_due, is_gone = _due_events(log)
    tables = {"histories": (histories, is_due)}
    if log.negatives is not None:
        # A dislike keeps its item out of the user's lists, for as long as they may come back.
        negatives = log.negatives.folded()
        tables["negatives"] = (negatives, is_gone[negatives.rows()])
    deletion_time = log.retention.deletion_time(log.clock, log.newest)
    must_delete = False
    for table, is_leaving in tables.values():
        is_leaving &= ~retention.known_only_by_id(table)
        if deletion_time is not None:
            is_overdue = retention.known_times(table, log.newest) <= deletion_time
            is_leaving |= is_overdue
            must_delete |= bool(is_overdue.any())
    if not must_delete and is_due.sum() <= REBUILD_SHARE * len(is_due):
        return engine, []

    leaving = [table.keep(is_leaving) for table, is_leaving in tables.values()]
    retired = [archive_rows(log, each) for each in leaving if each.event_count]
    staying = {name: table.keep(~is_leaving) for name, (table, is_leaving) in tables.items()}
    times = [each.times for each in leaving if each.times is not None and each.event_count]
    last = max([log.expired.events, *(each.max().item() for each in times)])
    log = replace(log.with_tables(**staying), expired=log.expired._replace(events=last))
    ranking = engine.ranking
    if ranking is not None:
        ranking = replace(ranking, changed_events=ranking.changed_events + int(is_due.sum()))
    engine = replace(engine, ranking=ranking).with_interactions(log)
    has_lost = np.any([each.lengths > 0 for each in leaving], axis=0)
    emptied = np.flatnonzero(has_lost & ~_is_referred_to(engine))
    return engine.without_users(emptied) if len(emptied) else engine, retired


def _due_events(log: Interactions) -> tuple[np.ndarray, np.ndarray]:
    """Returns which events of the histories are due to retire, and which users count as gone."""
    histories = log.histories.folded()
    is_gone = np.zeros(len(log.users), bool)
    if log.retention.events == np.inf:
        return np.zeros(histories.event_count, bool), is_gone
    is_visitor = np.ones(len(log.users), bool)
    is_visitor[log.users.accounts()] = False
    if log.clock.day is not None:
        return retention.old_events(histories, is_visitor, log.retention, log.clock.day, log.newest)
    if not log.has_times:
        is_gone[np.flatnonzero(is_visitor & (histories.lengths > 0))[:-MAX_VISITORS]] = True
    is_beyond = retention.beyond_newest(histories, retention.MAX_EVENTS_PER_USER)
    return is_beyond | is_gone[histories.rows()], is_gone


def _is_referred_to(engine: Engine) -> np.ndarray:
    """Returns which users have an event, an impression, a link or a feature."""
    log = engine.interactions
    tables = (log.histories, log.negatives, log.impressions, log.links)
    is_used = np.any([table.lengths > 0 for table in tables if table is not None], axis=0)
    if log.links is not None:
        is_used[log.links.items[log.links.items >= 0]] = True
    for column in engine.trained.user_features.columns.values():
        is_used[: len(column)] |= column.is_valid().to_numpy(zero_copy_only=False)
    return is_used


def _due_singles(log: Interactions, *, by_age: bool) -> np.ndarray:
    """Returns the sorted codes of the visitors with at most one event who are due to go."""
    if not log.users.has_visitors:
        return np.zeros(0, np.int64)
    is_single = log.histories.lengths <= 1
    for table in (log.negatives, log.links):
        if table is not None:
            is_single &= table.lengths == 0
    singles = np.flatnonzero(is_single)
    singles = singles[log.users.are_visitors(singles)]
    last = _last_times(log, singles)
    horizon = _horizon(log)
    is_due = (last <= horizon) & (by_age and horizon > -np.inf)
    is_due[np.argsort(last, kind="stable")[:-MAX_SINGLES]] = True
    if is_due.any():
        # Equal events go together, or the archive would take the later ones for copies.
        events = log.histories.take(singles)
        rows = events.rows()
        is_tied = (last[rows] == last[is_due].max()) & ~events.marked(UNTIMED)
        is_equal = is_tied & np.isin(events.items, events.items[is_tied & is_due[rows]])
        is_due[rows[is_equal]] = True
    return singles[is_due]


def _without(engine: Engine, singles: np.ndarray) -> Engine:
    if not len(singles):
        return engine
    events = engine.interactions.histories.take(singles)
    ranking = engine.ranking
    engine = engine.without_users(singles)
    log = engine.interactions
    if events.times is not None and events.event_count:
        # An event from a fast clock must not keep out those that are yet to happen.
        events = replace(events, times=np.minimum(events.times, log.newest))
        single = max(log.expired.single, np.asarray(events.times).max().item())
        log = replace(log, expired=log.expired._replace(single=single))
    if ranking is not None:
        ranking = replace(ranking, departed=ranking.departed.including(events, ranking.half_lives))
    return replace(engine, ranking=ranking).with_interactions(log)


def without_absent_ids(engine: Engine) -> Engine:
    """Takes their ids from the visitors who have stayed away. Their links stay, being facts."""
    log = _without_absent_ids(engine.interactions)
    return engine if log is engine.interactions else engine.rewound(log)


def _without_absent_ids(log: Interactions) -> Interactions:
    horizon = _horizon(log)
    if not log.users.has_visitors or horizon <= log.expired.everyone:
        return log
    rows = np.flatnonzero(log.histories.lengths)
    last = _last_times(log, rows)
    rows = rows[(last > log.expired.everyone) & (last <= horizon)]
    rows = rows[log.users.are_visitors(rows)]
    ids = log.users.ids.to_numpy(copy=True)
    ids[rows] = [unused_token() for _ in rows]
    expired = log.expired._replace(everyone=horizon)
    renamed = replace(log, users=Vocabulary(ids), expired=expired)
    if log.links is None:
        return renamed
    is_renamed = np.isin(log.links.rows(), rows)
    links = links_of(replace(log, links=log.links.keep(is_renamed)))
    return replace(renamed, links=log.links.keep(~is_renamed)).merge_links(links).interactions


def _horizon(log: Interactions) -> float:
    """Returns the time of a visitor's last event up to which it has expired."""
    if log.clock.day is None:
        return -np.inf
    return log.newest - log.retention.visitors * log.clock.day


def _last_times(log: Interactions, rows: np.ndarray) -> np.ndarray:
    """Returns the time of each row's last event or impression, or minus infinity."""
    last = np.full(len(rows), -np.inf)
    for table in (log.histories, log.impressions):
        if table is not None and table.times is not None:
            newest = table.take(rows, last=1)
            np.maximum.at(last, newest.rows(), np.asarray(newest.times))
    return last
