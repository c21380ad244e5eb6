"""The clicks that users have just made, and how much each counts."""

from typing import NamedTuple

import numpy as np

from mindrec.data.sequences import Sequences, pair_keys

RECENT_CLICKS = 16
# The names of the ways to weigh clicks, and what each leaves of a weight with every later click.
FADES = {"last": 0.0, "recent": 0.75, "whole": 0.95}


class RecentClicks(NamedTuple):
    """Some users' newest clicks.

    Attributes:
        clicks: A row of items for each user, oldest first.
        rows: Each click's row.
        ages: How many clicks follow each one's basket, so that a basket's order doesn't matter.
        places: Each click's place in the users' histories.
        weights: `[FADES, clicks]`. The newest click has 1.
        shares: The same as shares of each user's total.
    """

    clicks: Sequences
    rows: np.ndarray
    ages: np.ndarray
    places: np.ndarray
    weights: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, histories: Sequences, in_visit: np.ndarray, *, only_visit: bool) -> "RecentClicks":
        """Take the newest clicks, given how many of each user's belong to their current visit.

        The slowest fade counts only those. With `only_visit`, so do the others.
        """
        lengths = np.minimum(in_visit if only_visit else histories.lengths, RECENT_CLICKS)
        newest = histories.items_only().take(np.arange(len(histories)), last=lengths)
        rows = newest.rows()
        ages = newest.ages()
        last_places = histories.offsets[1:][rows] - 1
        places = last_places - ages
        tied = histories.tied()
        if tied[places].any():
            baskets = (~tied).cumsum()
            ages = last_places + 1 - baskets.searchsorted(baskets[places], "right")
            # Which of a basket's items are among the newest must not depend on its order either.
            places = np.argsort(pair_keys(baskets, histories.items), kind="stable")[places]
        clicks = Sequences(histories.items[places], newest.offsets)
        weights = np.array(list(FADES.values()))[:, None] ** ages
        weights[-1] *= ages < in_visit[rows]
        totals = np.array([np.bincount(rows, each)[rows] for each in weights])
        shares = weights / np.maximum(totals, 1)
        return cls(
            clicks, rows, ages, places, weights.astype(np.float32), shares.astype(np.float32)
        )


def visit_lengths(histories: Sequences, pause: float, now: float | None) -> np.ndarray:
    """Return how many events each user's last visit has, or 0 if it had ended by the time `now`."""
    times = np.asarray(histories.times).astype(np.float64)
    ends = histories.offsets[1:]
    last_events = ends[histories.lengths > 0] - 1
    gaps = np.empty(len(times))
    gaps[:-1] = times[1:] - times[:-1]
    gaps[last_events] = 0 if now is None else now - times[last_events]
    # A visit starts after each pause. The last start up to a row's end may lie before the row.
    starts = np.concatenate([[0], (gaps >= pause).nonzero()[0] + 1])
    return np.minimum(ends - starts[starts.searchsorted(ends, "right") - 1], histories.lengths)
