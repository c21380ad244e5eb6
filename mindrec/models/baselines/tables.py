"""A baseline's hyperparameters, and the trends and item similarities that they select."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from cachetools import LRUCache
from scipy import sparse

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.ranking.changes import Increments
from mindrec.ranking.cooccurrence import as_matrix, in_runs, nearest_items, regress_items
from mindrec.ranking.counts import DecayedCounts, decayed
from mindrec.ranking.pairs import DistinctItems

# EASE inverts a matrix with a row for each item, in cubic time. Tuning does so about ten times, and
# therefore keeps to this many items.
EASE_TUNING_ITEMS = 5000
# Tuning returns to its best value after trying one on each side.
CACHED_SIMILARITIES = 3


@dataclass(frozen=True)
class Hyperparameters:
    """The settings of a baseline. Their names are public, as the keys of `Baseline.settings`.

    An item's score is `similar + max(similar) * (trend_share * trend + own_share * own)`. Here
    `similar` sums its similarities to the user's recent clicks, `trend` is its decayed number of
    users over the largest such number, and `own` is the user's own decayed count of it.

    A name in `_life` is a half-life, as a share of the log's span. A name in `_fade` is the
    exponent of a decay by position: a click weighs `(1 + clicks since) ** -exponent`.

    Attributes:
        similarity: "cosine", "ease" or "none"; or "clicks", which ranks by click counts alone.
        neighbours: How many cosine similarities each item keeps.
        penalty: The ridge penalty of EASE.
        ease_items: How many of the most popular items EASE relates.
        run: Histories are cut into runs of this many clicks, and items co-occur within a run.
        pair_life: Decays the clicks from which similarities are computed.
        power: The power of an item's summed weight in a history. Below 1, it keeps one item that
            is clicked very often from outweighing all others.
        recent: How many of the user's newest clicks make up the query for similar items.
    """

    similarity: str = "none"
    neighbours: int = 100
    penalty: float = 100.0
    ease_items: int = EASE_TUNING_ITEMS
    run: int = 50
    pair_life: float = math.inf
    power: float = 0.5
    recent: int = 10
    query_fade: float = 0.0
    query_life: float = math.inf
    trend_share: float = 0.0
    trend_life: float = math.inf
    own_share: float = 0.0
    own_fade: float = 0.0
    own_life: float = math.inf

    @property
    def counts_clicks(self) -> bool:
        """Whether an item's popularity is its number of clicks, and not of users."""
        return self.similarity == "clicks"


class Ease(NamedTuple):
    """EASE's solution: a click on `items[i]` adds `weights[i, j]` to the score of `items[j]`."""

    items: np.ndarray
    weights: np.ndarray


Similarities: TypeAlias = sparse.csr_array | Ease | None


class Tables:
    """Builds trends and similarities from a log, and caches those that tuning may want again."""

    def __init__(self, interactions: Interactions) -> None:
        self.interactions = interactions
        self._trends: dict[float, DecayedCounts] = {}
        self._similarities: LRUCache[object, Similarities] = LRUCache(CACHED_SIMILARITIES)

    @cached_property
    def is_timed(self) -> bool:
        return self.interactions.span > 0

    def popularity(self, settings: Hyperparameters) -> DecayedCounts:
        """Return the counts behind the trend term, which have one half-life."""
        histories = self.interactions.histories
        now = self.interactions.newest
        if settings.counts_clicks:
            nothing = DecayedCounts.empty(np.array([math.inf]), now)
            return nothing.after(Increments.of(histories), now)
        half_life = settings.trend_life * self.interactions.span if self.is_timed else math.inf
        if half_life not in self._trends:
            self._trends[half_life] = DecayedCounts.of_users(histories, np.array([half_life]), now)
        return self._trends[half_life]

    def similarities(self, settings: Hyperparameters) -> Similarities:
        """Return the item-to-item weights, or None if these settings use none."""
        if settings.similarity not in ("cosine", "ease"):
            return None
        key = (
            settings.similarity,
            settings.neighbours,
            settings.penalty,
            min(settings.ease_items, self.interactions.catalogue_size),
            settings.run,
            settings.pair_life,
        )
        found = self._similarities.get(key)
        if found is None:
            clicks = self._clicks_by_run(settings.run, settings.pair_life)
            if settings.similarity == "cosine":
                found = nearest_items(clicks, settings.neighbours)
            else:
                found = _ease_of_popular_items(clicks, settings.penalty, settings.ease_items)
            self._similarities[key] = found
        return found

    def _clicks_by_run(self, run: int, half_life: float) -> sparse.csr_array:
        """Return `[runs, items]`: 1 where a run has an item, decayed by its last click's age."""
        interactions = self.interactions
        runs = in_runs(interactions.histories, run)
        distinct = DistinctItems.of(runs)
        weights = time_weights(runs, interactions.newest, interactions.span, half_life)
        weights = weights[distinct.newest]
        # Smaller weights add nothing, and their products would be denormal numbers, which are slow.
        kept = weights > 1e-4
        return as_matrix(distinct.pairs.keep(kept), interactions.catalogue_size, weights[kept])


def time_weights(events: Sequences, now: float, span: float, half_life: float) -> np.ndarray:
    """Return each event's decay by age. `half_life` is a share of `span`, which is 0 if untimed."""
    if math.isinf(half_life) or events.times is None or not span:
        return np.ones(len(events.items))
    return decayed(events.times, now, np.array([half_life * span]))[:, 0]


def _ease_of_popular_items(clicks: sparse.csr_array, penalty: float, most: int) -> Ease:
    counts = clicks.sum(axis=0)
    kept = min(most, np.count_nonzero(counts))
    items = np.sort(np.argsort(-counts, kind="stable")[:kept])
    weights = regress_items(clicks[:, items], penalty)
    # A sparse matrix times a column-major one would copy the latter for every query.
    return Ease(items.astype(np.int32), np.ascontiguousarray(weights))
