"""The state of all the ranking's features, which every new event updates."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.features import FEATURES, Basis, Feature
from mindrec.ranking.newcomers import Newcomers
from mindrec.ranking.signals import FeatureT
from mindrec.ranking.tables import RowTable
from mindrec.ranking.weights import Ranking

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
    def empty(cls, basis: Basis) -> "Activity":
        return cls(basis.now, {kind: kind.empty(basis) for kind in FEATURES})

    @classmethod
    def of(
        cls,
        interactions: Interactions,
        vectors: np.ndarray,
        ranking: Ranking,
        histories: Sequences | None = None,
    ) -> "Activity":
        """Count a whole log, or only these of its histories. `vectors` are the network's."""
        now = interactions.newest
        basis = _basis(interactions, vectors, ranking, now)
        if histories is None:
            histories = interactions.histories
            basis = basis._replace(departed=ranking.departed)
        activity = cls.empty(basis)
        for change in HistoryChange.from_nothing(histories, now):
            activity = activity.after(change)
        shown = interactions.impressions
        if shown is not None:
            for change in HistoryChange.from_nothing(shown, interactions.newest_shown):
                activity = activity.after_impressions(change)
        return cls(now, activity.features)

    def __getitem__(self, kind: type[FeatureT]) -> FeatureT:
        return cast(FeatureT, self.features[kind])

    def after(self, change: HistoryChange) -> "Activity":
        """Return the activity once some users' histories have changed."""
        features = {kind: feature.after(change) for kind, feature in self.features.items()}
        touched = np.union1d(self.touched, change.by_user.items)
        if len(touched) > MAX_TOUCHED:
            return Activity(change.now, features)
        return Activity(change.now, features, touched, self.shortlists)

    def after_impressions(self, change: HistoryChange) -> "Activity":
        """Return the activity once some users' impressions have changed."""
        features = {kind: each.after_impressions(change) for kind, each in self.features.items()}
        return replace(self, features=features)

    def bounded(self, everyone: "Activity") -> "Activity":
        """Return this activity, which lacks the newcomers, with as much of them as is safe."""
        features = {kind: each.bounded(everyone[kind]) for kind, each in self.features.items()}
        return replace(self, features=features, touched=np.union1d(self.touched, everyone.touched))


def _basis(log: Interactions, vectors: np.ndarray, ranking: Ranking, now: float) -> Basis:
    counts = log.counts
    centre = (counts / max(counts.sum(), 1)).astype(np.float32) @ vectors
    return Basis(vectors, centre, RowTable.of(counts > 0), ranking.half_lives, now, ranking.links)


class LazyActivity:
    """Counts a log's `Activity` when it is first needed, since not every use of a model does.

    A log with `Newcomers` is counted twice: in full, and without them.
    """

    def __init__(self, interactions: Interactions, vectors: np.ndarray, ranking: Ranking) -> None:
        self._interactions = interactions
        self._vectors = vectors
        self._ranking = ranking
        self.newcomers = Newcomers(interactions, ranking.day)

    @property
    def has_newcomers(self) -> bool:
        has_visitors = (
            self._interactions.users.has_visitors or len(self._ranking.departed.items) > 0
        )
        return has_visitors or self.newcomers.has_accounts

    @cached_property
    def value(self) -> Activity:
        return Activity.of(self._interactions, self._vectors, self._ranking)

    @cached_property
    def for_accounts(self) -> Activity:
        """The activity by which users' lists are ranked, which newcomers alone can't sway."""
        return self.returning.bounded(self.value) if self.has_newcomers else self.value

    @cached_property
    def returning(self) -> Activity:
        """The activity of everyone but the newcomers."""
        log = self._interactions
        histories = self.newcomers.left_out_of(log.histories, np.arange(len(log.users)))
        return Activity.of(log, self._vectors, self._ranking, histories)

    def after(self, interactions: Interactions, users: np.ndarray) -> "LazyActivity":
        """Return the activity of a log in which only these users' histories have changed."""
        later = LazyActivity(interactions, self._vectors, self._ranking)
        later.newcomers = self.newcomers.after(interactions, users)
        if "value" not in vars(self):
            return later
        tables = self._interactions.histories, interactions.histories
        change = HistoryChange.between(*tables, users, interactions.newest)
        later.value = self.value.after(change)
        if later.newcomers.has_accounts != self.newcomers.has_accounts:
            return later  # the earlier new accounts can't be taken out of the counts
        if later.has_newcomers and (returning := self._counted_returning()):
            before = later.newcomers.left_out_of(change.before, users)
            after = later.newcomers.left_out_of(change.after, users)
            later.returning = returning.after(HistoryChange(users, before, after, change.now))
        return later

    def after_impressions(self, interactions: Interactions, users: np.ndarray) -> "LazyActivity":
        """Return the activity of a log in which only these users' impressions have changed."""
        later = LazyActivity(interactions, self._vectors, self._ranking)
        later.newcomers = self.newcomers.after(interactions, users[:0])
        held = self._interactions.impressions
        if "value" in vars(self) and held is not None and interactions.impressions is not None:
            tables = held, interactions.impressions
            change = HistoryChange.between(*tables, users, interactions.newest_shown)
            later.value = self.value.after_impressions(change)
            if later.has_newcomers and (returning := self._counted_returning()):
                later.returning = returning.after_impressions(change)
        return later

    def earlier(self, moments: np.ndarray) -> Iterator["LazyActivity"]:
        """Yield the activity of the events up to each of these rising times."""
        log = self._interactions
        times = np.asarray(log.histories.times)
        rows = log.histories.rows()
        activity = Activity.empty(_basis(log, self._vectors, self._ranking, moments[0]))
        for start, end in pairwise([-np.inf, *moments]):
            users = np.unique(rows[(times > start) & (times <= end)])
            whole = log.histories.take(users)
            own_times = np.asarray(whole.times)
            before = whole.keep(own_times <= start)
            activity = activity.after(
                HistoryChange(users, before, whole.keep(own_times <= end), end)
            )
            lazy = LazyActivity(log, self._vectors, self._ranking)
            lazy.value = activity
            yield lazy

    def _counted_returning(self) -> Activity | None:
        """Return `returning` if that takes no counting. Without newcomers it equals `value`."""
        if self.has_newcomers:
            return vars(self).get("returning")
        return replace(self.value, shortlists={})
