"""How many users an item has had lately."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from mindrec.data.interactions import POPULAR_SHARE, Interactions
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.columns import Columns, log_of_one_plus
from mindrec.ranking.counts import DecayedCounts
from mindrec.ranking.features.base import POSITIVE, Basis, Feature
from mindrec.ranking.newcomers import NEWCOMER_FACTOR
from mindrec.ranking.news import LIFTED_SHARE
from mindrec.ranking.signals import Items, Listed, cached_on_argument
from mindrec.ranking.tables import RowTable

# An item is rising if it has this many users at the half-life of 3 hours, and they are this share
# of those at 4.5 days. For an item with steady demand the share is 1 in 36.
RISING_USERS = 3
RISING_SHARE = 0.25
_HOURS = 2
_DAYS = 4


@dataclass(frozen=True, eq=False)
class Trend(Feature):
    """An item's number of users at several half-lives.

    A user counts once, by their newest event, so one user can't make a trend alone.

    trend.N          log(1 + the item's users), at half-life N
    trend.faint_N    log(1 + 10 times that), which tells one old event from none
    trend.unclicked  1 for an item without any event
    trend.unlearned  1 for an item with events, none of which the network has learned

    An item with a head start has at least that share of its relatives' users, if that raises it.

    Without times, the first two give way to `trend.all`, which is log(1 + all the item's users).
    """

    term = "trend"
    prior: ClassVar = {"trend.unclicked": -2.0}
    # A rush of users must never lower an item.
    bounds: ClassVar = {f"trend.{kind}{n}": POSITIVE for kind in ("", "faint_") for n in range(3)}
    search_weights: ClassVar = {"trend.2": 0.4, "trend.3": 0.4, "trend.4": 0.4, "trend.all": 0.2}
    short_term = r"trend[._]([01]$|faint)"
    # The sum says how an item's odds grow when all its counts grow alike. It is near 1 on most
    # logs, and a small log says little about it.
    tied = r"trend\.(faint_)?\d"
    from_basis = ("is_learned",)

    users: DecayedCounts
    is_learned: RowTable
    with_newcomers: DecayedCounts | None = None

    @classmethod
    def empty(cls, basis: Basis) -> Self:
        users = DecayedCounts.empty(basis.half_lives, basis.now)
        departed = basis.departed
        if len(departed.items):
            stored = users.stored.with_rows(departed.items, departed.counts)
            users = replace(users, stored=stored, reference=min(departed.until.item(), users.now))
        return cls(users, basis.is_learned)

    def after(self, change: HistoryChange) -> Self:
        return replace(self, users=self.users.after(change.by_user, change.now))

    def bounded(self, everyone: Self) -> Self:
        return replace(self, with_newcomers=everyone.users)

    @cached_on_argument
    def counts(self, items: Items) -> np.ndarray:
        """Return each item's users, as `[half-lives, items]`."""
        return self._counts_of(items.codes).T.astype(np.float32, order="C")

    def _counts_of(self, items: np.ndarray) -> np.ndarray:
        counts = self.users.at(items)
        if self.with_newcomers is None:
            return counts
        return np.minimum(self.with_newcomers.at(items), NEWCOMER_FACTOR * counts)

    def all_users(self, items: Items) -> np.ndarray:
        """Return how many users each item has ever had."""
        return self.counts(items)[-1]

    def item_columns(self, items: Items) -> Columns:
        counts = self.counts(items)
        is_clicked = counts[-1] >= 0.5
        is_unlearned = is_clicked & ~self.is_learned[items.codes]
        columns = self._columns(items, counts, np.array([~is_clicked, is_unlearned]))
        return columns if items.head_starts is None else self._with_head_starts(items, columns)

    def _with_head_starts(self, items: Items, own: Columns) -> Columns:
        """Give new items their relatives' counts, where those score better than their own.

        The counts' weights can be negative, to make up for the popularity within the vectors.
        """
        assert items.head_starts is not None
        places, shares, relatives = items.head_starts
        logs = log_of_one_plus(self.counts(items.relatives)).reshape(-1, *relatives.shape)
        counts = np.maximum(self.counts(items)[:, places], shares * np.expm1(logs.mean(axis=2)))
        is_unclicked, is_unlearned = own.values[-2:, places]
        flags = np.array([is_unclicked * (1 - LIFTED_SHARE * shares), is_unlearned])
        borrowed = self._columns(items, counts, flags).values
        weights = items.signals.ranking.weights.get(items.signals.when.name)
        changes = Columns(own.names, borrowed - own.values[:, places])
        is_better = changes.weighted(weights.personal if weights else {}) >= 0
        own.values[:, places[is_better]] = borrowed[:, is_better]
        return own

    def _columns(self, items: Items, counts: np.ndarray, flags: np.ndarray) -> Columns:
        if items.signals.when.improves_vectors:
            # The fit never meets an item without users. Its weights may well favour rare items,
            # and would then put all those without any first.
            counts = np.concatenate([counts[:-1], np.maximum(counts[-1:], 1)])
        if items.signals.ranking.has_times:
            names = [f"trend.{kind}{n}" for kind in ("", "faint_") for n in range(len(counts))]
            parts = [log_of_one_plus(counts), log_of_one_plus(10 * counts)]
        else:
            names = ["trend.all"]
            parts = [log_of_one_plus(counts)]
        values = np.concatenate([*parts, flags], dtype=np.float32)
        return Columns([*names, "trend.unclicked", "trend.unlearned"], values)

    def reasons(self, listed: Listed) -> Iterator[tuple[int, str]]:
        items = listed.pairs.items
        if not (listed.signals.when.has_new_items and listed.signals.ranking.has_times):
            has_helped = (listed.terms[self.term] > 0) | listed.is_guest
            yield from popular_lately(listed.interactions, items, has_helped)
            return
        in_hours, in_days = self._counts_of(items).T[[_HOURS, _DAYS]]
        is_rising = in_hours >= np.maximum(RISING_USERS, RISING_SHARE * in_days)
        for place in np.flatnonzero(is_rising).tolist():
            yield place, "rising now"
        others = self._counts_of(listed.hot)[:, _DAYS]
        least = np.quantile(np.append(others[others >= 1], 2), 1 - POPULAR_SHARE)
        period = "lately" if listed.interactions.clock.day is None else "this week"
        for place in np.flatnonzero(in_days >= max(least, 2)).tolist():
            yield place, f"popular {period}"


def popular_lately(
    interactions: Interactions, items: np.ndarray, is_wanted: np.ndarray
) -> list[tuple[int, str]]:
    """Return the place and a phrase for each wanted item that was popular in the newest period."""
    is_popular, period = interactions.popular_lately
    places = np.flatnonzero(is_popular[items] & is_wanted).tolist()
    return [(place, f"popular {period}") for place in places]
