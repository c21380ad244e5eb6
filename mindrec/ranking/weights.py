"""The ranking for the coming days: its weights, and the tables that its terms read."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from mindrec.data.ledger import Ledger
from mindrec.ranking.together import together_table
from mindrec.ranking.trend import Trend

# Half-lives, as shares of the log's span.
TREND_LIVES = np.array([1 / 300, 1 / 30, np.inf])
REPEAT_LIVES = np.array([1 / 100, 1 / 10, np.inf])
TASTE_LIFE = 1 / 3
TRENDS = [f"trend.{number}" for number in range(len(TREND_LIVES))]
NOW_WEIGHTS = {"interest.best": 1.0}
POPULAR_WEIGHTS = {TRENDS[1]: 0.5, TRENDS[2]: 0.5}


@dataclass(frozen=True, eq=False)
class Ranking:
    """A score is the sum of `weights[name] * feature`, and a name is `term.part`; see `Evidence.features`.

    `cold_weights` rank for users without a history, by trend alone. `span` is the length of the fitted log, which
    sets the half-lives. It stays as the log grows, because the weights belong to it.
    """

    span: float
    trend: Trend
    neighbours: sparse.csr_array
    weights: dict[str, float] = field(default_factory=NOW_WEIGHTS.copy)
    cold_weights: dict[str, float] = field(default_factory=POPULAR_WEIGHTS.copy)

    @classmethod
    def of(cls, ledger: Ledger, span: float) -> "Ranking":
        """The tables of a timed ledger, with the weights of the next click."""
        return cls(span, Trend.of(ledger, span * TREND_LIVES), together_table(ledger, span * TASTE_LIFE))

    def weighted_like(self, other: "Ranking") -> "Ranking":
        return replace(self, weights=other.weights, cold_weights=other.cold_weights)

    def moved_towards(self, other: "Ranking", share: float) -> "Ranking":
        """With weights a `share` of the way to those of `other`. One that `other` lacks stays."""

        def moved(old: dict[str, float], new: dict[str, float]) -> dict[str, float]:
            return old | {name: (1 - share) * old.get(name, 0.0) + share * value for name, value in new.items()}

        weights, cold_weights = moved(self.weights, other.weights), moved(self.cold_weights, other.cold_weights)
        return replace(self, weights=weights, cold_weights=cold_weights)

    @cached_property
    def trends(self) -> np.ndarray:
        """`[items, half-lives]`: the features of the trend term."""
        return np.log1p(self.trend.users).astype(np.float32)

    def trend_term(self, weights: dict[str, float]) -> np.ndarray:
        return self.trends @ np.array([weights.get(name, 0.0) for name in TRENDS], np.float32)
