"""Choosing what a replay predicts: whole visits at their start, or the next click within one."""

from dataclasses import dataclass

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import UNTIMED, Sequences, offsets_of, pair_keys
from mindrec.data.visits import Visits, begins_visit, find_visits
from mindrec.errors import ConfigError
from mindrec.kinds import Switch
from mindrec.limits import require_choice

REPLAYS = ("visit", "click")


@dataclass(frozen=True)
class ReplayKind:
    """The checked options `by` and `as_guest` of `replay`."""

    by: str = "visit"
    as_guest: bool = False

    def __post_init__(self) -> None:
        require_choice("by", self.by, REPLAYS)
        Switch().check("as_guest", self.as_guest)
        if self.as_guest and not self.is_by_click:
            raise ConfigError(
                "a guest has no clicks at the start of a visit: replay by click to ask as one"
            )

    @property
    def is_by_click(self) -> bool:
        return self.by == "click"

    def sample(
        self,
        log: Interactions,
        after: float,
        day: float,
        is_target: np.ndarray,
        *,
        exclude_seen: bool,
        limit: int,
        seed: int,
    ) -> Visits:
        """Return up to `limit` random visits or clicks to predict, in the order of their times.

        The other arguments are those of `find_visits`. By click, a row is a visit that is cut
        before one of its clicks, which is the only target.
        """
        if not self.is_by_click:
            visits = find_visits(log, after, day, is_target, exclude_seen=exclude_seen)
            return visits.sample(limit, seed)
        histories = log.histories
        times = np.asarray(histories.times)
        is_start = begins_visit(log, day)
        visit_starts = np.maximum.accumulate(np.arange(len(times)) * is_start)
        is_scored = is_target & ~is_start & (times[visit_starts] > after)
        is_scored &= ~histories.marked(UNTIMED)
        # A reload, or a like of the open page, is nothing that a list on that page could lead to.
        is_scored &= histories.items != np.roll(histories.items, 1)
        if exclude_seen:
            groups = visit_starts if self.as_guest else histories.rows()
            is_scored &= _is_first(pair_keys(groups, histories.items))
        places = np.random.default_rng(seed).permutation(np.flatnonzero(is_scored))[:limit]
        places = places[np.lexsort((places, times[places]))]
        targets = _between(histories.items_only(), places, places + 1)
        clicks = _between(histories, visit_starts[places], places)
        return Visits(histories.rows()[places], times[places], targets, clicks)


def _is_first(keys: np.ndarray) -> np.ndarray:
    """Mark the first entry with each key."""
    is_first = np.zeros(len(keys), bool)
    is_first[np.unique(keys, return_index=True)[1]] = True
    return is_first


def _between(table: Sequences, starts: np.ndarray, ends: np.ndarray) -> Sequences:
    """Return a row for each range of a table's entries."""
    lengths = ends - starts
    offsets = offsets_of(lengths)
    places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return table.at(places, offsets)
