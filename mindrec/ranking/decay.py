"""Events' weights by their age."""

from typing import NamedTuple

import numpy as np

from mindrec.data.sequences import Sequences
from mindrec.ranking.pairs import from_keys


def decayed(times: np.ndarray, now: float, half_lives: np.ndarray) -> np.ndarray:
    """`[events, half-lives]`: 1 for an event of now. An infinite half-life gives 1 at any age."""
    ages = np.maximum(float(now) - times.astype(np.float64), 0)
    # Capped, because numbers too small for a normal float are very slow.
    return np.exp2(-np.minimum(ages[:, None] / half_lives, 60))


class Distinct(NamedTuple):
    """The distinct items of histories."""

    pairs: Sequences  # in the order of their codes
    keys: np.ndarray
    newest: np.ndarray  # for each pair, the place of its newest event in the histories
    of_event: np.ndarray  # for each event, its pair

    @classmethod
    def of(cls, histories: Sequences) -> "Distinct":
        keys = histories.keys()
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        is_last = np.diff(keys, append=-1) != 0
        of_event = np.empty(len(keys), np.int64)
        of_event[order] = is_last.cumsum() - is_last
        return cls(from_keys(keys[is_last], len(histories)), keys[is_last], order[is_last], of_event)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """A value for each event, summed for each pair."""
        return np.bincount(self.of_event, values, len(self.keys))
