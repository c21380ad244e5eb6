"""The state of all the ranking's features, which every new event updates."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

import numpy as np

from mindrec.data.flattening import Arrays, flattened, restored
from mindrec.data.interactions import Interactions
from mindrec.data.overlay import differing_rows
from mindrec.data.sequences import LEARNED, Sequences
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.features import FEATURES, Basis, Feature
from mindrec.ranking.newcomers import Newcomers
from mindrec.ranking.signals import FeatureT
from mindrec.ranking.tables import RowTable
from mindrec.ranking.weights import Ranking
from mindrec.ranking.whens import When

# When this many items have had events, the shortlists of a large catalogue are made again.
MAX_TOUCHED = 10_000


@dataclass(frozen=True, eq=False)
class Activity:
    """What the log says up to the time `now`. `activity[Trend]` is that feature, with its state.

    It is derived from the histories. Adding events in any order or grouping gives the same result
    as counting the whole log again.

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

    def to_stored(self, name: str) -> Arrays:
        """Return the features' states, as arrays whose names begin with `name`."""
        arrays: Arrays = {}
        for kind, feature in self.features.items():
            for part, value in feature.counted().items():
                arrays |= flattened(value, f"{name}.{kind.__name__}.{part}")
        return arrays

    @classmethod
    def from_stored(cls, basis: Basis, name: str, arrays: Arrays) -> "Activity":
        """Restore what `to_stored` returned. Raise `KeyError` if a feature's state is not there."""
        features = {}
        for kind, empty in cls.empty(basis).features.items():
            parts = {
                part: restored(example, f"{name}.{kind.__name__}.{part}", arrays)
                for part, example in empty.counted().items()
            }
            features[kind] = replace(empty, **parts)
        return cls(basis.now, features)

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


def _change(old: Sequences, new: Sequences, now: float) -> HistoryChange:
    return HistoryChange.between(old, new, differing_rows(old, new), now)


class LazyActivity:
    """Counts a log's `Activity` when it is first needed, since not every use of a model does.

    A log with `Newcomers` is counted twice: in full, and without them.

    Args:
        origin: The counted activity of an earlier state of the log. Only the rows that have changed
            since are then counted.
    """

    def __init__(
        self,
        interactions: Interactions,
        vectors: np.ndarray,
        ranking: Ranking,
        origin: "LazyActivity | None" = None,
    ) -> None:
        self.interactions = interactions
        self._vectors = vectors
        self._ranking = ranking
        self._origin = origin
        self.newcomers = Newcomers(interactions, ranking.day)

    @property
    def has_newcomers(self) -> bool:
        has_visitors = self.interactions.users.has_visitors or len(self._ranking.departed.items) > 0
        return has_visitors or self.newcomers.has_accounts

    @cached_property
    def value(self) -> Activity:
        if self._origin is not None:
            return self._since(self._origin, self._origin.value, with_newcomers=True)
        return Activity.of(self.interactions, self._vectors, self._ranking)

    @cached_property
    def for_accounts(self) -> Activity:
        """The activity by which users' lists are ranked, which newcomers alone can't sway."""
        return self.returning.bounded(self.value) if self.has_newcomers else self.value

    @cached_property
    def returning(self) -> Activity:
        """The activity of everyone but the newcomers."""
        log = self.interactions
        origin = self._origin
        is_comparable = origin is not None and origin.newcomers.is_like(self.newcomers)
        if origin is not None and is_comparable and (earlier := origin.counted_returning()):
            return self._since(origin, earlier, with_newcomers=False)
        histories = self.newcomers.left_out_of(log.histories, np.arange(len(log.users)))
        return Activity.of(log, self._vectors, self._ranking, histories)

    def after(self, interactions: Interactions, users: np.ndarray) -> "LazyActivity":
        """Return the activity of a log in which only these users' histories have changed."""
        later = self.uncounted_after(interactions, users)
        if "value" not in vars(self):
            return later
        tables = self.interactions.histories, interactions.histories
        change = HistoryChange.between(*tables, users, interactions.newest)
        later.value = self.value.after(change)
        if later.newcomers.has_accounts != self.newcomers.has_accounts:
            return later  # the earlier new accounts can't be taken out of the counts
        if later.has_newcomers and (returning := self.counted_returning()):
            later.returning = returning.after(later.newcomers.left_out_of_change(change))
        return later

    def after_impressions(self, interactions: Interactions, users: np.ndarray) -> "LazyActivity":
        """Return the activity of a log in which only these users' impressions have changed."""
        later = self.uncounted_after(interactions, users[:0])
        held = self.interactions.impressions
        if "value" in vars(self) and held is not None and interactions.impressions is not None:
            tables = held, interactions.impressions
            change = HistoryChange.between(*tables, users, interactions.newest_shown)
            later.value = self.value.after_impressions(change)
            if later.has_newcomers and (returning := self.counted_returning()):
                later.returning = returning.after_impressions(change)
        return later

    def serving(self, when: When) -> "LazyActivity":
        """Return the activity of everyone with only the features that one question uses."""
        features = {kind: each for kind, each in self.value.features.items() if each.serves(when)}
        lazy = LazyActivity(self.interactions, self._vectors, self._ranking)
        lazy.newcomers = self.newcomers
        lazy.value = replace(self.value, features=features)
        return lazy

    def rewound(self, log: Interactions, ranking: Ranking) -> "LazyActivity":
        """Return the activity of this log with any other unlearned events, and the same codes."""
        origin = self._origin or self
        old = origin.interactions
        is_same = all(
            getattr(ranking, name) is getattr(self._ranking, name)
            for name in ("half_lives", "links", "departed")
        )
        # Counts can neither go back in time, nor lose an event exactly.
        is_later = log.newest >= old.newest and log.newest_shown >= old.newest_shown
        is_counted = "value" in vars(origin)
        lazy = LazyActivity(log, self._vectors, ranking)
        if not (is_same and is_later and is_counted and old.histories.marked(LEARNED).all()):
            return lazy
        has_same_tables = log.histories is old.histories and log.impressions is old.impressions
        if not has_same_tables or log.newest != old.newest:
            return origin.uncounted_after(log, differing_rows(old.histories, log.histories))
        # These still are the counts of the whole log, which a save need not repeat.
        lazy.value = origin.value
        if origin.has_newcomers and (returning := origin.counted_returning()):
            lazy.returning = returning
        return lazy

    def to_stored(self) -> Arrays:
        """Return the counts of the whole log, which `with_stored` takes."""
        if self._origin is not None:
            # Rounding and logins make the result of many changes differ a little from a recount.
            return LazyActivity(self.interactions, self._vectors, self._ranking).to_stored()
        arrays = {"newcomers": self.newcomers.to_stored(), **self.value.to_stored("everyone")}
        return arrays | (self.returning.to_stored("returning") if self.has_newcomers else {})

    def with_stored(self, arrays: Arrays) -> "LazyActivity":
        """Return this activity with its stored counts, unless they lack a feature's."""
        log = self.interactions
        ranking = self._ranking
        stored = LazyActivity(log, self._vectors, ranking)
        with suppress(KeyError):
            stored.newcomers = Newcomers.from_stored(log, ranking.day, arrays["newcomers"])
            basis = _basis(log, self._vectors, ranking, log.newest)
            stored.value = Activity.from_stored(basis, "everyone", arrays)
            if stored.has_newcomers:
                stored.returning = Activity.from_stored(basis, "returning", arrays)
        return stored

    def earlier(self, moments: np.ndarray) -> Iterator["LazyActivity"]:
        """Yield the activity of the events up to each of these rising times."""
        log = self.interactions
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

    def uncounted_after(self, log: Interactions, users: np.ndarray) -> "LazyActivity":
        """Return the uncounted activity of a log in which only these users' histories differ."""
        origin = self._origin or (self if "value" in vars(self) else None)
        later = LazyActivity(log, self._vectors, self._ranking, origin)
        later.newcomers = self.newcomers.after(log, users)
        return later

    def _since(
        self, origin: "LazyActivity", earlier: Activity, *, with_newcomers: bool
    ) -> Activity:
        """Bring one of the origin's activities up to date."""
        old = origin.interactions
        log = self.interactions
        change = _change(old.histories, log.histories, log.newest)
        activity = earlier.after(
            change if with_newcomers else self.newcomers.left_out_of_change(change)
        )
        if log.impressions is None:
            return activity
        held = (
            log.impressions.take(change.users[:0]) if old.impressions is None else old.impressions
        )
        return activity.after_impressions(_change(held, log.impressions, log.newest_shown))

    def counted_returning(self) -> Activity | None:
        """Return `returning` if that takes no counting. Without newcomers it equals `value`."""
        if self.has_newcomers:
            return vars(self).get("returning")
        return replace(self.value, shortlists={})
