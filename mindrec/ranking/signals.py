"""What a feature is given: the model as it stands, and the items, users or pairs to describe."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.data.visits import visit_pause
from mindrec.ranking.catalogue import ItemVectors
from mindrec.ranking.columns import Columns
from mindrec.ranking.news import HeadStarts, News
from mindrec.ranking.pairs import DistinctItems, find
from mindrec.ranking.recent import RecentClicks, visit_lengths
from mindrec.ranking.rules import Rule, Rules
from mindrec.ranking.tables import RowTable
from mindrec.ranking.weights import TASTE_HALF_LIFE, Ranking
from mindrec.ranking.whens import When

if TYPE_CHECKING:  # features import this module
    from mindrec.ranking.activity import Activity
    from mindrec.ranking.features import Feature

TASTE_CLICKS = 20  # the half-life of a taste, where the log has no times

FeatureT = TypeVar("FeatureT", bound="Feature")
Subject = TypeVar("Subject", "Items", "Users", "Pairs")
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Signals:
    """All that the ranking knows at the time `now`, for one question.

    `signals[Trend]` is that feature, with its state.

    Attributes:
        published: When each item was published, or NaN. None if no item says.
        lengths: The factors by which the network has shortened the vectors, if it has any.
        news: The items that have been launched since training, if any.
        awake: Which items are not dormant, or None if none is.
    """

    when: When
    ranking: Ranking
    activity: "Activity"
    vectors: ItemVectors
    published: np.ndarray | None
    lengths: RowTable | None
    news: News | None
    awake: np.ndarray | None

    def __getitem__(self, kind: type[FeatureT]) -> FeatureT:
        return self.activity[kind]

    @property
    def now(self) -> float:
        return float(self.activity.now)

    @cached_property
    def features(self) -> list["Feature"]:
        """The features that this question uses."""
        features = [each for each in self.activity.features.values() if each.serves(self.when)]
        return [each for each in features if self.ranking.has_times or not each.needs_times]

    @cached_property
    def searched(self) -> np.ndarray:
        """The sorted items that lists are chosen from: all but the dormant."""
        count = self.vectors.count
        return np.arange(count) if self.awake is None else np.flatnonzero(self.awake[:count])

    def visit_lengths(self, histories: Sequences) -> np.ndarray:
        """Return how many events of each history belong to a visit that is still going on."""
        if not self.ranking.has_times:
            return histories.lengths
        now = None if self.when.has_just_clicked else self.now
        return visit_lengths(histories, visit_pause(self.ranking.day), now)

    def recent_clicks(
        self, histories: Sequences, in_visit: np.ndarray | None = None
    ) -> RecentClicks:
        """Return the clicks just made. `in_visit` is `visit_lengths`, if that is at hand."""
        in_visit = self.visit_lengths(histories) if in_visit is None else in_visit
        return RecentClicks.of(histories, in_visit, only_visit=not self.when.has_just_clicked)


@dataclass(frozen=True, eq=False)
class Items:
    """Some items, by their codes. One may come several times."""

    signals: Signals
    codes: np.ndarray
    cache: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def head_starts(self) -> HeadStarts | None:
        """The head starts of those that have one, or None if none has."""
        news = self.signals.news
        return None if news is None else news.head_starts(self.codes, self.signals.now)

    @cached_property
    def relatives(self) -> "Items":
        """The relatives of those with a head start, one item's after another's."""
        assert self.head_starts is not None
        return Items(self.signals, self.head_starts.relatives.ravel())

    def columns_by_feature(self) -> list[tuple["Feature", Columns]]:
        """Return the columns that are the same for every user."""
        return _described(self.signals, lambda feature: feature.item_columns(self))

    def columns(self) -> Columns:
        """Return `columns_by_feature` as one table."""
        return Columns.stack([part for _, part in self.columns_by_feature()], len(self.codes))


@dataclass(frozen=True, eq=False)
class Users:
    """The users of one request, with a row for each.

    Attributes:
        weights: The weights that they are ranked by.
        codes: Each row's user code, or -1.
        histories: Each row's events, with their times.
        passes: The items that each row has passed over, once for each time.
        interests: The network's vectors for them, `[users, K, dim]`.
    """

    signals: Signals
    weights: dict[str, float]
    codes: np.ndarray
    histories: Sequences
    passes: Sequences
    interests: Tensor
    cache: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.codes)

    def weight(self, name: str) -> float:
        return self.weights.get(name, 0.0)

    @cached_property
    def own(self) -> DistinctItems:
        """Each user's own items, which are those in their history."""
        return DistinctItems.of(self.histories)

    @cached_property
    def own_rows(self) -> np.ndarray:
        """Each own item's row."""
        return self.own.pairs.rows()

    @cached_property
    def last_events(self) -> np.ndarray:
        """For each own item, the place of its user's newest event in `histories`."""
        return self.histories.offsets[1:][self.own_rows] - 1

    @cached_property
    def own_weights(self) -> np.ndarray:
        """Each own item's weight, by its age at the user's newest event.

        So a user who has been away keeps their taste. Without times, age counts in clicks.
        """
        ranking = self.signals.ranking
        if ranking.has_times:
            times = np.asarray(self.histories.times).astype(np.float64)
            ages = times[self.last_events] - times[self.own.newest]
            halvings = ages / (ranking.span * TASTE_HALF_LIFE)
        else:
            halvings = (self.last_events - self.own.newest) / TASTE_CLICKS
        return np.maximum(np.exp2(-halvings.clip(-60, 60)), 1e-4).astype(np.float32)

    @cached_property
    def visit_lengths(self) -> np.ndarray:
        """How many of each user's events belong to a visit that is still going on."""
        return self.signals.visit_lengths(self.histories)

    @cached_property
    def recent(self) -> RecentClicks:
        """The clicks that each user has just made."""
        return self.signals.recent_clicks(self.histories, self.visit_lengths)

    def by_own_item(self, values: np.ndarray) -> np.ndarray:
        """Sum a row of values for each recent click into one for each own item."""
        sums = np.zeros((len(self.own.keys), values.shape[1]), np.float32)
        np.add.at(sums, self.own.of_event[self.recent.places], values)
        return sums


class Pairs:
    """Some (user, item) pairs to score. `table` has a row of items for each of `users`."""

    def __init__(self, users: Users, table: Sequences) -> None:
        self.users = users
        self.table = table
        self.signals = users.signals
        self.rows = table.rows()
        self.items = Items(users.signals, table.items)
        self.cache: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def columns_by_feature(self) -> list[tuple["Feature", Columns]]:
        """The columns that every pair has: its item's, and those that depend on its user."""
        personal = _described(self.signals, lambda feature: feature.pair_columns(self))
        return self.items.columns_by_feature() + personal

    @cached_property
    def columns(self) -> Columns:
        """`columns_by_feature` as one table."""
        return Columns.stack([part for _, part in self.columns_by_feature], len(self))

    @cached_property
    def own(self) -> tuple[np.ndarray, np.ndarray]:
        """Which pairs are of a user's own item, and the places of those in `users.own`."""
        return find(self.users.own.keys, self.table.keys())

    def own_columns_by_feature(self) -> list[tuple["Feature", Columns]]:
        """Return the columns that only the pairs of own items have, for those pairs."""
        _, places = self.own
        if not len(places):
            return []
        return _described(self.signals, lambda feature: feature.own_columns(self))


class Listed(NamedTuple):
    """Scored pairs that need a reason in words.

    Attributes:
        pairs: A row of items for each user, as `histories` has a row of events.
        terms: The terms of each pair's score.
        is_guest: For each pair, whether nothing is known of its user.
        hot: The items that lists are mostly chosen from, to compare an item with.
        rules: The catalogue's, which have the items' titles.
        embargo: As for `Rules.on_offer`, since a reason names only items that are on offer.
    """

    signals: Signals
    interactions: Interactions
    histories: Sequences
    pairs: Sequences
    terms: dict[str, np.ndarray]
    is_guest: np.ndarray
    hot: np.ndarray
    rules: Rules
    embargo: tuple[Rule, ...]


def cached_on_argument(
    method: Callable[[FeatureT, Subject], Result],
) -> Callable[[FeatureT, Subject], Result]:
    """Keep the result of a feature's method with the items, users or pairs that it is for."""
    key = method.__qualname__

    @wraps(method)
    def cached(feature: FeatureT, subject: Subject) -> Result:
        if key not in subject.cache:
            subject.cache[key] = method(feature, subject)
        return subject.cache[key]

    return cached


def _described(
    signals: Signals, columns_of: Callable[["Feature"], Columns | None]
) -> list[tuple["Feature", Columns]]:
    found = [(feature, columns_of(feature)) for feature in signals.features]
    return [(feature, columns) for feature, columns in found if columns is not None]
