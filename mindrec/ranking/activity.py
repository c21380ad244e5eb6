"""Running summaries of each item's events, which the ranking reads and every new event updates."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import CLICKED, LEARNED, Sequences, pair_keys
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.counts import DecayedCounts
from mindrec.ranking.pairs import top_places
from mindrec.ranking.tables import RowTable

SAMPLED_USERS = 32
# When this many items have had events, the shortlists of a large catalogue are made again.
MAX_TOUCHED = 10_000


@dataclass(frozen=True, eq=False)
class Activity:
    """What the log says about each item up to the time `now`.

    It is derived from the histories and never saved. Adding events in any order or grouping gives
    the same result as counting the whole log again.

    Attributes:
        vectors: The learned items' vectors, `[items, dim]`.
        centre: Their mean over the learned events.
        is_learned: For each item, whether the network was trained on any event of it.
        users: Each item's number of users, where a user counts once, by their newest event. So
            one user can't make a trend alone. The last half-life is infinite.
        first: The time of each item's first event, or infinity.
        tastes: For each item, the sum of its users' `tastes_of`.
        samples: Up to `SAMPLED_USERS` of each item's users, then -1.
        sizes: Each user's number of distinct items.
        pairs: The sum of `sizes`.
        shown: Like `users`, for the users who were shown the item. None without impressions.
        clicked: The same for those who clicked it when it was shown.
        touched: The sorted items that have had an event since `shortlists` was empty.
        shortlists: A cache of the most popular items by name of a question, which later
            activities share. Only an item in `touched` can have risen since.
    """

    vectors: np.ndarray
    centre: np.ndarray
    is_learned: RowTable
    now: float
    users: DecayedCounts
    first: RowTable
    tastes: RowTable
    samples: RowTable
    sizes: RowTable
    pairs: int = 0
    shown: DecayedCounts | None = None
    clicked: DecayedCounts | None = None
    touched: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    shortlists: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, interactions: Interactions, vectors: np.ndarray, half_lives: np.ndarray
    ) -> "Activity":
        """Count a whole log."""
        counts = interactions.counts
        activity = cls(
            vectors=vectors,
            centre=(counts / max(counts.sum(), 1)).astype(np.float32) @ vectors,
            is_learned=RowTable.of(counts > 0),
            now=interactions.newest,
            users=DecayedCounts.empty(half_lives, interactions.newest),
            first=RowTable.of(np.zeros(0), np.inf),
            tastes=RowTable.of(vectors[:0]),
            samples=RowTable.of(np.zeros((0, SAMPLED_USERS), np.int32), -1),
            sizes=RowTable.of(np.zeros(0, np.int32)),
        )
        for change in HistoryChange.from_nothing(interactions.histories, interactions.newest):
            activity = activity.after(change)
        if interactions.impressions is not None:
            now = interactions.newest_shown
            for change in HistoryChange.from_nothing(interactions.impressions, now):
                activity = activity.after_impressions(change)
        return replace(activity, touched=activity.touched[:0])

    def after(self, change: HistoryChange) -> "Activity":
        """Return the activity once some users' histories have grown.

        The cost depends on those histories, and not on the rest of the log.
        """
        new = change.new
        activity = replace(
            self,
            now=change.now,
            users=self.users.after(change.by_user, change.now),
            first=self._first_with(change.after),
            sizes=self.sizes.with_rows(change.users, new.pairs.lengths),
            pairs=self.pairs + len(change.gained.items),
        ).with_touched(change.by_user.items)
        if not len(change.gained.items):
            return activity
        was_learned = new.sums(change.after.marked(LEARNED)) > 0
        tastes = self.tastes_of(new.pairs, was_learned.astype(np.float32))
        return activity.with_new_users(change.users, change.gained, tastes)

    def after_impressions(self, change: HistoryChange) -> "Activity":
        """Return the activity once some users' impressions have changed."""
        nothing = DecayedCounts.empty(self.users.half_lives, change.now)
        shown = (self.shown or nothing).after(change.by_user, change.now)
        clicked = (self.clicked or nothing).after(change.only(CLICKED).by_user, change.now)
        return replace(self, shown=shown, clicked=clicked)

    def impressions_of(self, items: np.ndarray) -> list[np.ndarray]:
        """Return `shown` and `clicked` for these items, each as `[items, half-lives]`."""
        nothing = DecayedCounts.empty(self.users.half_lives, self.now)
        both = self.shown or nothing, self.clicked or nothing
        return [counts.until(max(counts.now, self.now)).at(items) for counts in both]

    def with_touched(self, items: np.ndarray) -> "Activity":
        """Note that these items have had events."""
        touched = np.union1d(self.touched, items)
        if len(touched) > MAX_TOUCHED:
            return replace(self, touched=touched[:0], shortlists={})
        return replace(self, touched=touched)

    def tastes_of(self, pairs: Sequences, weights: np.ndarray) -> np.ndarray:
        """Return the unit vector from `centre` towards each row's weighted items, or zeros.

        Items that the network has not learned are left out.
        """
        weights = weights * self.is_learned[pairs.items]
        items = np.minimum(pairs.items, len(self.vectors) - 1)
        matrix = sparse.csr_array((weights, items, pairs.offsets), (len(pairs), len(self.vectors)))
        totals = np.bincount(pairs.rows(), weights, len(pairs)).astype(np.float32)
        sums = matrix @ self.vectors - totals[:, None] * self.centre
        return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-6)

    def user_counts(self, items: np.ndarray) -> np.ndarray:
        """Return how many users each item has ever had."""
        return self.users.at(items)[:, -1]

    def _first_with(self, histories: Sequences) -> RowTable:
        times = np.asarray(histories.times).astype(np.float64)
        is_earlier = times < self.first[histories.items]
        items, places = np.unique(histories.items[is_earlier], return_inverse=True)
        first = np.full(len(items), np.inf)
        np.minimum.at(first, places, times[is_earlier])
        return self.first.with_rows(items, first)

    def with_new_users(self, users: np.ndarray, pairs: Sequences, tastes: np.ndarray) -> "Activity":
        """Add users to items that they had not had. `pairs` and `tastes` have a row for each."""
        rows = pairs.rows()
        items, places = np.unique(pairs.items, return_inverse=True)
        ones = np.ones(len(rows), np.float32)
        has_user = sparse.csc_array((ones, places, pairs.offsets), (len(items), len(users)))
        sums = self.tastes[items] + has_user @ tastes

        # Every item keeps the users with the largest hash. That doesn't depend on the order of
        # arrival, and two items' samples overlap as much as their users do.
        held = Sequences.from_table(self.samples[items])
        keys = np.sort(np.concatenate([held.keys(), pair_keys(places, users[rows])]))
        offered = Sequences.from_lengths(keys, held.lengths + np.bincount(places))
        hashes = offered.items.astype(np.uint32) * np.uint32(2_654_435_761) >> np.uint32(8)
        kept, ranks = top_places(offered, hashes, SAMPLED_USERS)
        samples = np.full((len(items), SAMPLED_USERS), -1, np.int32)
        samples[offered.rows()[kept], ranks] = offered.items[kept]
        return replace(
            self,
            tastes=self.tastes.with_rows(items, sums),
            samples=self.samples.with_rows(items, samples),
        )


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

    def following(self, interactions: Interactions, users: np.ndarray) -> "LazyActivity":
        """Return the activity of a log in which only these users' histories have grown."""
        later = LazyActivity(interactions, self._vectors, self._half_lives)
        if "value" in vars(self):
            tables = self._interactions.histories, interactions.histories
            change = HistoryChange.between(*tables, users, interactions.newest)
            later.value = self.value.after(change)
        return later

    def following_impressions(
        self, interactions: Interactions, users: np.ndarray
    ) -> "LazyActivity":
        """Return the activity of a log in which only these users' impressions have changed."""
        later = LazyActivity(interactions, self._vectors, self._half_lives)
        held = self._interactions.impressions
        if "value" in vars(self) and held is not None and interactions.impressions is not None:
            tables = held, interactions.impressions
            change = HistoryChange.between(*tables, users, interactions.newest_shown)
            later.value = self.value.after_impressions(change)
        return later
