"""The terms that `LiveTrending` sums, and the running counts from which they are computed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.data.visits import visit_pause
from mindrec.ranking.changes import HistoryChange, Increments
from mindrec.ranking.counts import MAX_HALVINGS, DecayedCounts, decayed

# The half-lives at which events are counted, as shares of the log's span.
TREND_HALF_LIVES = (1 / 10_000, 1 / 3000, 1 / 1000, 1 / 300, 1 / 100, 1 / 30, 1 / 3)
LINK_DISTANCE = 6  # clicks
LINKED_CLICKS = 20  # of a history, the newest


@dataclass(frozen=True, eq=False)
class LiveCounts:
    """Running counts of the events so far, from which the terms are computed.

    Attributes:
        span: The span of the log that was fitted, which turns half-lives into times.
        events: Each item's events, at each of `TREND_HALF_LIVES`.
        taken: `[users, items]`: 1 where the user has had the item, once its entries are summed.
        users_of_item: The sums of the columns of `taken`.
    """

    span: float
    events: DecayedCounts
    taken: sparse.coo_array
    users_of_item: np.ndarray

    @classmethod
    def of(cls, log: Interactions, span: float) -> "LiveCounts":
        """Count a whole log. `span` is that of the log that is fitted."""
        nothing = sparse.coo_array((1, 1), dtype=np.float32)
        events = DecayedCounts.empty(span * np.array(TREND_HALF_LIVES), log.newest)
        everyone = np.arange(len(log.users))
        change = HistoryChange.between(Sequences.empty(0), log.histories, everyone, log.newest)
        return cls(span, events, nothing, np.zeros(0)).after(log, change, log.histories)

    def after(self, log: Interactions, change: HistoryChange, added: Sequences) -> "LiveCounts":
        """Return the counts of a log after a change, of whose events only `added` are new."""
        taken = self.taken
        rows = [taken.row]
        columns = [taken.col]
        signs = [taken.data]
        # A login moves a visitor's items to the user.
        for pairs, sign in ((change.gained, 1), (change.lost, -1)):
            rows.append(change.users[pairs.rows()].astype(np.int32))
            columns.append(pairs.items)
            signs.append(np.full(pairs.event_count, sign, np.float32))
        places = np.concatenate(rows), np.concatenate(columns)
        shape = len(log.users), len(log.items)
        taken = sparse.coo_array((np.concatenate(signs), places), shape)
        users_of_item = np.bincount(change.gained.items, minlength=shape[1]).astype(np.float64)
        users_of_item -= np.bincount(change.lost.items, minlength=shape[1])
        users_of_item[: len(self.users_of_item)] += self.users_of_item
        events = self.events.after(Increments.of(added), log.newest)
        return LiveCounts(self.span, events, taken, users_of_item)

    @cached_property
    def trends(self) -> np.ndarray:
        """Each item's decayed number of events, `[half-lives, items]`."""
        return self.events.at(np.arange(len(self.users_of_item))).T

    def trend(self, half_life: float) -> np.ndarray:
        """Return each item's decayed number of events, scaled to a maximum of 1."""
        return _scaled(self.trends[TREND_HALF_LIVES.index(half_life)])

    def co_visitation(self, history: Sequences, length: int) -> np.ndarray:
        """Return each item's summed cosine to a user's last items, scaled to a maximum of 1."""
        query = np.unique(history.items[-length:])
        inverse_norms = (1 / np.sqrt(np.maximum(self.users_of_item, 1))).astype(np.float32)
        weights = np.zeros_like(inverse_norms)
        weights[query] = inverse_norms[query]
        # Going through the users gives the sum exactly, with no item-to-item table to keep fresh.
        cosines = (np.atleast_1d(self.taken @ weights) @ self.taken) * inverse_norms
        cosines[query] -= 1  # an item's cosine with itself
        return _scaled(np.where(cosines > 1e-4, cosines, 0))

    def own(self, history: Sequences, half_life: float) -> np.ndarray:
        """Return the user's own decayed count of each item."""
        weights = decayed(
            np.asarray(history.times), self.events.now, np.array([self.span * half_life])
        )
        return np.bincount(history.items, weights[:, 0], len(self.users_of_item))


@dataclass(frozen=True, eq=False)
class NearbyClicks:
    """Everyone's clicks that came shortly before or after one on a history's last items.

    Attributes:
        ages: For each of those items, the numbers of clicks that followed it in the history.
        sources: For each nearby click, the place among `ages` of the item that it was near.
        items: Its own item.
        distances: How many clicks later it came, or earlier if negative.
        elapsed: Its age, as a share of the fitted log's span.
        catalogue_size: The number of items.
    """

    ages: np.ndarray
    sources: np.ndarray
    items: np.ndarray
    distances: np.ndarray
    elapsed: np.ndarray
    catalogue_size: int

    @classmethod
    def of(cls, log: Interactions, history: Sequences, span: float) -> "NearbyClicks":
        """Search the log itself, so that no table of pairs has to follow events and logins."""
        last_items, ages = np.unique(history.items[::-1][:LINKED_CLICKS], return_index=True)
        source_of_item = np.full(len(log.items), -1, np.int8)
        source_of_item[last_items] = np.arange(len(last_items))
        events = log.histories.folded()
        times = np.asarray(events.times)
        places = np.flatnonzero(source_of_item[events.items] >= 0)[:, None]
        users = np.searchsorted(events.offsets, places, "right") - 1

        distances = np.arange(-LINK_DISTANCE, LINK_DISTANCE + 1)
        nearby = np.clip(places + distances, events.offsets[users], events.offsets[users + 1] - 1)
        is_linked = nearby == places + distances
        is_linked &= events.items[nearby] != events.items[places]
        is_linked &= np.abs(times[nearby] - times[places]) < visit_pause(log.day)
        rows, columns = np.nonzero(is_linked)
        nearby = nearby[is_linked]
        sources = source_of_item[events.items[places[rows, 0]]]
        elapsed = np.maximum(float(log.newest) - times[nearby], 0) / span
        return cls(ages, sources, events.items[nearby], distances[columns], elapsed, len(log.items))

    def links(
        self, half_life: float, backward_weight: float, fades: tuple[float, ...]
    ) -> np.ndarray:
        """Return `[fades, items]`: each item's links from the last items, with a maximum of 1.

        A nearby click counts one over its distance. Each last item's links are shares that sum to
        1, and weigh `fade` to the power of the number of clicks since.
        """
        weights = np.exp2(-np.minimum(self.elapsed / half_life, MAX_HALVINGS))
        weights *= np.where(self.distances > 0, 1, backward_weight) / np.abs(self.distances)
        # One more click in the total keeps a few faded links from taking a whole share.
        totals = np.bincount(self.sources, weights, len(self.ages)) + 1
        by_fade = []
        for fade in fades:
            shares = weights * (fade**self.ages / totals)[self.sources]
            by_fade.append(_scaled(np.bincount(self.items, shares, self.catalogue_size)))
        return np.stack(by_fade)


def _scaled(values: np.ndarray) -> np.ndarray:
    return values / (values.max(initial=0) or 1)
