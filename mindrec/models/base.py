"""The interface that `Recommender` and the baselines share."""

from abc import ABC, abstractmethod
from typing import Generic, Self, TypeVar

import pandas as pd

from mindrec.data.splits import Holdout
from mindrec.errors import ModelError
from mindrec.models.request import Ids
from mindrec.ranking.listing import Ranker

RankerT = TypeVar("RankerT", bound=Ranker)


class Model(ABC, Generic[RankerT]):
    """A model with `fit` and `recommend`: raw ids go in, and one tidy frame comes out."""

    _engine: RankerT | None = None

    @property
    def engine(self) -> RankerT:
        """The model in integer codes, for mindrec's own modules. It may change in any release."""
        if self._engine is None:
            raise ModelError(f"this {type(self).__name__} is not fitted yet: call fit first")
        return self._engine

    @abstractmethod
    def fit(
        self,
        train: pd.DataFrame,
        valid: Holdout | None = None,
        item_features: pd.DataFrame | None = None,
    ) -> Self:
        """Learn from a frame of events."""

    @abstractmethod
    def recommend(
        self,
        users: Ids | None = None,
        *,
        history: Ids | pd.DataFrame | None = None,
        k: int = 10,
        when: str | None = None,
        exclude_seen: bool = True,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """List each user's `k` best items."""

    def __repr__(self) -> str:
        if self._engine is None:
            return f"<{type(self).__name__}, not fitted>"
        return f"<{type(self).__name__}: {', '.join(self._summary())}>"

    def _summary(self) -> list[str]:
        """Return the phrases by which `repr` describes a fitted model."""
        interactions = self.engine.interactions
        phrases = [
            f"{len(interactions.users):,} users",
            f"{interactions.catalogue_size:,} items",
            f"{interactions.histories.event_count:,} events",
        ]
        if interactions.clock.kind != "none":
            phrases.append(f"the newest at {interactions.clock.show(interactions.newest)}")
        return phrases
