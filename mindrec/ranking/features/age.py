"""How new an item is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from mindrec.data.visits import visit_pause
from mindrec.ranking.changes import HistoryChange, times_of
from mindrec.ranking.columns import Columns
from mindrec.ranking.features.base import Basis, Feature
from mindrec.ranking.news import LIFTED_SHARE
from mindrec.ranking.pairs import distinct_codes
from mindrec.ranking.recent import visit_lengths
from mindrec.ranking.signals import Items, Listed, Pairs, Users, cached_on_argument
from mindrec.ranking.tables import RowTable


@dataclass(frozen=True, eq=False)
class Age(Feature):
    """The time since an item was published, launched or first clicked.

    trend.new          how much less log(1 + the item's age) is than that of the log's span
    trend.upcoming     1 for an item that is not published yet
    trend.since_visit  1 for an item that has appeared since the user's last visit

    Attributes:
        first: The time of each item's first event, or infinity.
    """

    term = "trend"
    needs_times = True
    search_weights: ClassVar = {"trend.new": 0.2}

    first: RowTable

    @classmethod
    def empty(cls, basis: Basis) -> Self:
        first = RowTable.of(np.zeros(0), np.inf)
        return cls(first.with_rows(basis.departed.items, basis.departed.first))

    def after(self, change: HistoryChange) -> Self:
        events = change.after
        times = times_of(events)
        is_earlier = times < self.first[events.items]
        if not is_earlier.any():
            return self
        items, places = distinct_codes(events.items[is_earlier])
        first = np.full(len(items), np.inf)
        np.minimum.at(first, places, times[is_earlier])
        return replace(self, first=self.first.with_rows(items, first))

    @cached_on_argument
    def ages(self, items: Items) -> np.ndarray:
        """Return each item's age, or infinity if nothing tells it."""
        signals = items.signals
        start = self.first[items.codes]
        # A first event that is later than the clock has just happened.
        start[(start > signals.now) & (start < np.inf)] = signals.now
        if signals.published is not None:
            start = np.fmin(start, signals.published[items.codes])
        if signals.news is not None:
            days = signals.news.days(items.codes, signals.now)
            launch = np.where(start < np.inf, np.nan, signals.now - days * signals.ranking.day)
            start = np.fmin(start, launch)
        return np.where(start < np.inf, signals.now - start, np.inf)

    def item_columns(self, items: Items) -> Columns:
        ranking = items.signals.ranking
        ages = self.ages(items)
        half_hour = ranking.day / 48
        newness = np.log1p(ranking.span / half_hour) - np.log1p(np.abs(ages) / half_hour)
        weights = ranking.weights.get(items.signals.when.name)
        if items.head_starts is not None and weights and weights.personal.get("trend.new", 0) > 0:
            # Both reward the same thing, so newness counts only for what exceeds the head start.
            places, shares, _ = items.head_starts
            lifted = LIFTED_SHARE * shares * max(0, -weights.personal.get("trend.unclicked", 0))
            is_unclicked = self.first[items.codes[places]] == np.inf
            newness[places] -= is_unclicked * lifted / weights.personal["trend.new"]
        return Columns.of({"trend.new": np.maximum(newness, 0), "trend.upcoming": ages < 0})

    def pair_columns(self, pairs: Pairs) -> Columns:
        time_away = self._time_away(pairs.users)[pairs.rows]
        return Columns.of({"trend.since_visit": self.ages(pairs.items) < time_away})

    def add_to_search(self, scores: Tensor, users: Users, rows: slice, items: Items) -> None:
        weight = users.weight("trend.since_visit")
        if weight and (self._time_away(users) > -np.inf).any():
            ages = self._ages_on_device(items)
            scores.add_(ages < ages.new_tensor(self._time_away(users)[rows, None]), alpha=weight)

    def reasons(self, listed: Listed) -> Iterator[tuple[int, str]]:
        signals = listed.signals
        if not signals.when.has_new_items:
            return
        phrase = "new" if listed.interactions.clock.day is None else "new today"
        ages = self.ages(Items(signals, listed.pairs.items))
        for place in np.flatnonzero(np.abs(ages) < signals.ranking.day).tolist():
            yield place, phrase

    @cached_on_argument
    def _ages_on_device(self, items: Items) -> Tensor:
        return torch.from_numpy(self.ages(items)).to(items.signals.vectors.learned.device)

    @cached_on_argument
    def _time_away(self, users: Users) -> np.ndarray:
        """Return the time since each user's last finished visit, or minus infinity if none is."""
        histories = users.histories
        now = users.signals.now
        in_visit = users.visit_lengths
        if users.signals.when.has_just_clicked:  # it takes the last visit to go on, however old
            in_visit = visit_lengths(histories, visit_pause(users.signals.ranking.day), now)
        has_finished = in_visit < histories.lengths
        last_events = (histories.offsets[1:] - 1 - in_visit)[has_finished]
        away = np.full(len(users), -np.inf)
        away[has_finished] = now - np.asarray(histories.times)[last_events].astype(np.float64)
        return away
