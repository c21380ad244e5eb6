"""Lets visitors expire, so that cookies can't fill a model.

A visitor with a single event has taught only the trend. Its row goes, and the trend keeps the
count. Any other loses its id and keeps its events, which go on teaching the network and the links.
"""

from dataclasses import replace

import numpy as np

from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import Interactions
from mindrec.data.linking import links_of
from mindrec.data.visitors import unused_token
from mindrec.engine import Engine

# A visitor expires at the first update after so many days without an event.
EXPIRY_DAYS = 30
# Of the visitors with at most one event, only so many of the newest are kept.
MAX_SINGLES = 50_000


def without_singles(engine: Engine, *, by_age: bool) -> Engine:
    """Removes the visitors with at most one event who are too many, or with `by_age` too old."""
    return _without(engine, _due_singles(engine.interactions, by_age=by_age))


def without_singles_in_both(old: Engine, grown: Engine) -> tuple[Engine, Interactions]:
    """Does that for an update, before it trains. `grown` is `old` with the new events.

    Returns:
        The old engine with the counts of all who went, and the grown log. Their codes still agree.
    """
    singles = _due_singles(grown.interactions, by_age=True)
    if not len(singles):
        return old, grown.interactions
    grown = _without(grown, singles)
    old = old.without_users(singles[singles < len(old.interactions.users)])
    old = replace(old, ranking=grown.ranking).with_interactions(old.interactions)
    return old, grown.interactions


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
    is_due = last <= _horizon(log) if by_age else np.zeros(len(singles), bool)
    is_due[np.argsort(last, kind="stable")[:-MAX_SINGLES]] = True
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
    return engine if log is engine.interactions else engine.with_interactions(log)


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
    return log.newest - EXPIRY_DAYS * log.clock.day


def _last_times(log: Interactions, rows: np.ndarray) -> np.ndarray:
    """Returns the time of each row's last event or impression, or minus infinity."""
    last = np.full(len(rows), -np.inf)
    for table in (log.histories, log.impressions):
        if table is not None and table.times is not None:
            newest = table.take(rows, last=1)
            np.maximum.at(last, newest.rows(), np.asarray(newest.times))
    return last
