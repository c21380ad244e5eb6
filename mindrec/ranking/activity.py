"""The state of all the ranking's features, which every new event updates."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.features import FEATURES, Basis, Feature
from mindrec.ranking.signals import FeatureT
from mindrec.ranking.tables import RowTable

# When this many items have had events, the shortlists of a large catalogue are made again.
MAX_TOUCHED = 10_000


@dataclass(frozen=True, eq=False)
class Activity:
    """What the log says up to the time `now`. `activity[Trend]` is that feature, with its state.

    It is derived from the histories and never saved. Adding events in any order or grouping gives
    the same result as counting the whole log again.

    Attributes:
        touched: The sorted items that have had an event since `shortlists` was empty.
        shortlists: A cache of the most popular items by the weights that rank them, which later
            activities share. Only an item in `touched` can have risen since.
    """

    now: float
    features: dict[type[Feature], Feature]
    touched: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    shortlists: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, interactions: Interactions, vectors: np.ndarray, half_lives: np.ndarray
    ) -> "Activity":
        """Count a whole log. `vectors` are the network's, `[items, dim]`."""
        counts = interactions.counts
        now = interactions.newest
        centre = (counts / max(counts.sum(), 1)).astype(np.float32) @ vectors
        basis = Basis(vectors, centre, RowTable.of(counts > 0), half_lives, now)
        activity = cls(now, {kind: kind.empty(basis) for kind in FEATURES})
        for change in HistoryChange.from_nothing(interactions.histories, now):
            activity = activity.after(change)
        shown = interactions.impressions
        if shown is not None:
            for change in HistoryChange.from_nothing(shown, interactions.newest_shown):
                activity = activity.after_impressions(change)
        return cls(now, activity.features)

    def __getitem__(self, kind: type[FeatureT]) -> FeatureT:
        return cast(FeatureT, self.features[kind])

    def after(self, change: HistoryChange) -> "Activity":
        """Return the activity once some users' histories have grown."""
        features = {kind: feature.after(change) for kind, feature in self.features.items()}
        touched = np.union1d(self.touched, change.by_user.items)
        if len(touched) > MAX_TOUCHED:
            return Activity(change.now, features)
        return Activity(change.now, features, touched, self.shortlists)

    def after_impressions(self, change: HistoryChange) -> "Activity":
        """Return the activity once some users' impressions have changed."""
        features = {kind: each.after_impressions(change) for kind, each in self.features.items()}
        return replace(self, features=features)


class LazyActivity:
    """Counts a log's `Activity` when it is first needed, since not every use of a model does."""

    def __init__(
        self, interactions: Interactions, vectors: np.ndarray, half_lives: np.ndarray
    ) -> None:
        self._interactions = interactions
        self._vectors = vectors
        self._half_lives = half_lives

    @cached_property
    def value(self) -> Activity:
        return Activity.of(self._interactions, self._vectors, self._half_lives)

    def after(self, interactions: Interactions, users: np.ndarray) -> "LazyActivity":
        """Return the activity of a log in which only these users' histories have grown."""
        later = LazyActivity(interactions, self._vectors, self._half_lives)
        if "value" in vars(self):
            tables = self._interactions.histories, interactions.histories
            change = HistoryChange.between(*tables, users, interactions.newest)
            later.value = self.value.after(change)
        return later

    def after_impressions(self, interactions: Interactions, users: np.ndarray) -> "LazyActivity":
        """Return the activity of a log in which only these users' impressions have changed."""
        later = LazyActivity(interactions, self._vectors, self._half_lives)
        held = self._interactions.impressions
        if "value" in vars(self) and held is not None and interactions.impressions is not None:
            tables = held, interactions.impressions
            change = HistoryChange.between(*tables, users, interactions.newest_shown)
            later.value = self.value.after_impressions(change)
        return later
