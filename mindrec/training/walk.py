"""The walk through time, by which the ranking is fitted, a baseline is tuned and `replay` scores.

It folds events in with `apply`, as a server does, so what is fitted is what is served.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mindrec.data.batch import NO_EVENTS, Batch, Events
from mindrec.data.interactions import Interactions
from mindrec.data.read_back import as_table
from mindrec.data.sequences import CLICKED, UNTIMED, Sequences
from mindrec.data.visits import Visits
from mindrec.state import StateT, apply


class Timeline(NamedTuple):
    """Events or impressions in the order in which they are heard, and the time at which each is."""

    rows: Events
    times: np.ndarray

    @classmethod
    def of(cls, rows: Events, times: np.ndarray) -> "Timeline":
        """Sort rows by the times at which they are heard."""
        order = np.argsort(times, kind="stable")
        return cls(rows.take(order), times[order])

    @classmethod
    def of_events(cls, log: Interactions, after: float) -> "Timeline":
        """Return a log's events after a time."""
        return _read_back(log, log.histories, after, has_clicks=False)

    @classmethod
    def of_impressions(cls, log: Interactions, after: float) -> "Timeline":
        """Return a log's impressions after a time."""
        if log.impressions is None:
            return NOTHING
        return _read_back(log, log.impressions, after, has_clicks=True)

    def keep(self, is_kept: np.ndarray) -> "Timeline":
        return Timeline(self.rows.take(is_kept), self.times[is_kept])

    def steps(self, moments: np.ndarray) -> Iterator[Events]:
        """For each of these rising times, yield the rows before it that were not yielded yet."""
        start = 0
        for end in np.searchsorted(self.times, moments):
            yield self.rows.take(slice(start, end)) if end > start else NO_EVENTS
            start = end


NOTHING = Timeline(NO_EVENTS, np.zeros(0))


class RowsAtCut(NamedTuple):
    """The rows of a timeline at which a visit is cut.

    Attributes:
        tied: Those before the cut that have its very time, as in a basket. `walk` has not heard
            them yet.
        page: The last before the cut, or else the visit's first. A list is asked for on its page.
    """

    tied: np.ndarray
    page: int

    def told(self, state: StateT, events: Timeline) -> StateT:
        """Return a state of the walk with the `tied` rows too."""
        return apply(state, Batch(events.rows.take(self.tied))) if len(self.tied) else state


def walk(
    state: StateT, moments: np.ndarray, events: Timeline, impressions: Timeline = NOTHING
) -> Iterator[StateT]:
    """Yield a model's state just before each of these rising times.

    An event at the very time of a moment may be what is to be predicted, so it is heard afterwards.
    """
    for heard, shown in zip(events.steps(moments), impressions.steps(moments), strict=True):
        state = apply(state, Batch(heard, shown))
        yield state


def rows_at_cuts(events: Timeline, owners: np.ndarray, visits: Visits) -> list[RowsAtCut]:
    """Find each visit's cut among a timeline's rows.

    Args:
        events: The timeline.
        owners: The code of each row's user, or -1 for a row that is part of no history.
        visits: Visits that began within the timeline.
    """
    rows = np.flatnonzero(owners >= 0)
    by_owner = Sequences.from_pairs(owners[rows], rows, visits.users.max(initial=0) + 1)
    clicks = visits.clicks
    is_tied = (clicks.times == visits.starts[clicks.rows()]) & ~clicks.marked(UNTIMED)
    ties = clicks.keep(is_tied).lengths
    found = []
    for row, user in enumerate(visits.users):
        own = by_owner[user]
        first = np.searchsorted(events.times[own], visits.starts[row])
        end = first + ties[row]
        page = end - 1 if clicks.lengths[row] else end
        found.append(RowsAtCut(own[first:end], int(own.take(page, mode="clip"))))
    return found


def _read_back(log: Interactions, table: Sequences, after: float, *, has_clicks: bool) -> Timeline:
    table = table.keep(np.asarray(table.times) > after)
    times = np.asarray(table.times)
    rows = replace(
        as_table(log, table),
        clicks=table.marked(CLICKED) if has_clicks else None,
        were_judged=np.ones(len(times), bool),
    )
    return Timeline.of(rows, times)
