"""The features of the ranking. A score is their weighted sum, and a name is `term.part`."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from mindrec.data.sequences import Sequences, pair_keys
from mindrec.data.visits import PAUSES_PER_DAY
from mindrec.ranking.activity import SAMPLED_USERS, Activity
from mindrec.ranking.catalogue import ItemVectors
from mindrec.ranking.cooccurrence import as_pairs
from mindrec.ranking.counts import decayed
from mindrec.ranking.pairs import DistinctItems, find, top_pairs
from mindrec.ranking.tables import RowTable
from mindrec.ranking.weights import TASTE_HALF_LIFE, Ranking

COUNT_FEATURES = r"trend\.(faint_)?\d"  # the names of the logarithms of an item's users
# How the names of `ItemSignals.features` begin.
ITEM_FEATURES = r"trend\.(?!since_visit)|shown\.(?!passes)"
TASTE_LENGTH = 10.0  # about that of an interest, so that their weights can be compared
# A mean over an item's users is shrunk as if the item had this many more, with a value of 0.
SHRINKAGE = 3
SHOWN_HALF_LIVES = 5  # the shortest ones; impressions are not kept for longer
RECENT_SHARE = 0.1  # of the log's span
SIMILARITY_ITEMS = 128  # a user's newest items, by which similar users are found
# A table of a value for each user and item is kept dense up to this size, which is much faster.
MAX_DENSE_CELLS = 2**21


class Features(NamedTuple):
    """Named features of some items or pairs. `values` is `[names, items or pairs]`."""

    names: list[str]
    values: np.ndarray

    @classmethod
    def of(cls, named: dict[str, np.ndarray]) -> "Features":
        return cls(list(named), np.array(list(named.values()), np.float32))

    def joined(self, other: "Features") -> "Features":
        return Features(self.names + other.names, np.concatenate([self.values, other.values]))

    def only(self, is_kept: np.ndarray) -> "Features":
        return Features(list(compress(self.names, is_kept)), self.values[is_kept])

    def weighted(self, weights: dict[str, float]) -> np.ndarray:
        """Return the weighted sum. A feature without a weight counts for nothing."""
        vector = np.array([weights.get(name, 0.0) for name in self.names], np.float32)
        return weighted_sums(vector, self.values)


def weighted_sums(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `weights @ values`, such that equal columns give equal sums.

    BLAS rounds the last few columns differently, which would break ties between identical items
    in a way that depends on what else is scored with them.
    """
    return np.einsum("...f,fp->...p", weights, values)


@dataclass(frozen=True, eq=False)
class ItemSignals:
    """All that the ranking knows about the items of a catalogue, at the time `activity.now`."""

    ranking: Ranking
    activity: Activity
    vectors: ItemVectors
    published: np.ndarray | None
    lengths: RowTable | None  # of the vectors, if the network has shortened any
    reads_impressions: bool = False

    def features(self, items: np.ndarray) -> Features:
        """Return the features that are the same for every user.

        trend.N          log(1 + the item's users), at half-life N
        trend.faint_N    log(1 + 10 times that), which tells one old event from none
        trend.new        how much less log(1 + the item's age) is than that of the log's span
        trend.unclicked  1 for an item without any event
        trend.upcoming   1 for an item that is not published yet
        trend.unlearned  1 for an item with events, none of which the network has learned

        With `reads_impressions`, `shown.users_N`, `shown.clicks_N` and `shown.faint_clicks_N` count
        likewise the users who were shown the item, and those who clicked it then.
        """
        ranking = self.ranking
        activity = self.activity
        counts = activity.users.at(items).T.astype(np.float32, order="C")
        age = self.ages(items)
        half_hour = ranking.day / 48
        newness = np.log1p(ranking.span / half_hour) - np.log1p(np.abs(age) / half_hour)
        others = {
            "trend.new": np.maximum(newness, 0),
            "trend.unclicked": counts[-1] < 0.5,
            "trend.upcoming": age < 0,
            "trend.unlearned": (counts[-1] >= 0.5) & ~activity.is_learned[items],
        }
        rungs = range(len(counts))
        names = [*(f"trend.{n}" for n in rungs), *(f"trend.faint_{n}" for n in rungs), *others]
        rows = [np.log1p(counts), np.log1p(10 * counts), np.array(list(others.values()))]
        if self.reads_impressions:
            shown, clicked = (each.T[:SHOWN_HALF_LIVES] for each in activity.impressions_of(items))
            parts = {"users": shown, "clicks": clicked, "faint_clicks": 10 * clicked}
            for part, values in parts.items():
                names += [f"shown.{part}_{rung}" for rung in range(SHOWN_HALF_LIVES)]
                rows.append(np.log1p(values))
        return Features(names, np.concatenate(rows, dtype=np.float32))

    def scales(self, items: np.ndarray) -> np.ndarray | None:
        """Return the factors for the items' vectors, or None if all are 1.

        The network shortens the vectors of the items that it has not learned, lest they flood the
        lists. One that has an event, or was published lately, competes at its full length.
        """
        if self.lengths is None:
            return None
        is_recent = np.abs(self.ages(items)) < RECENT_SHARE * self.ranking.span
        competes = is_recent | (self.activity.first[items] < np.inf)
        return np.where(competes, 1 / self.lengths[items], np.float32(1))

    def ages(self, items: np.ndarray) -> np.ndarray:
        """Return the time since each item was published or first clicked; infinity if neither."""
        now = float(self.activity.now)
        start = self.activity.first[items]
        # A first event that is later than the clock has just happened.
        start[(start > now) & (start < np.inf)] = now
        if self.published is not None:
            start = np.fmin(start, self.published[items])
        return np.where(start < np.inf, now - start, np.inf)

    def user_tastes(self, items: np.ndarray) -> np.ndarray:
        """Return the mean taste of each item's users, which places an item from its first click."""
        sizes = self.activity.user_counts(items).astype(np.float32) + SHRINKAGE
        return self.activity.tastes[items] / sizes[:, None]


class SparseRows:
    """A value for some (row, column) pairs, and 0 for all others. Repeated entries add up."""

    def __init__(self, table: np.ndarray | sparse.csr_array) -> None:
        if isinstance(table, sparse.csr_array) and math.prod(table.shape) <= MAX_DENSE_CELLS:
            table = table.toarray()
        if isinstance(table, sparse.csr_array):
            table.sum_duplicates()
            self._keys = as_pairs(table).keys()
        self._table = table

    @classmethod
    def of_entries(
        cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
    ) -> "SparseRows":
        if math.prod(shape) > MAX_DENSE_CELLS:
            return cls(sparse.csr_array((values, (rows, columns)), shape))
        sums = np.bincount(rows * shape[1] + columns, values, math.prod(shape))
        return cls(sums.reshape(shape))

    def at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the values at these places, which are broadcast against each other."""
        if isinstance(self._table, np.ndarray):
            return self._table.take(rows * self._table.shape[1] + columns)
        wanted = pair_keys(rows, columns)
        is_held, places = find(self._keys, wanted.ravel())
        values = np.zeros(wanted.size, np.float32)
        values[is_held] = self._table.data[places]
        return values.reshape(wanted.shape)

    def largest(self, count: int, allowed: np.ndarray | None) -> Sequences:
        """Return the columns of each row's largest values, among the `allowed` columns."""
        table = self._table
        if not isinstance(table, np.ndarray):
            pairs = as_pairs(table)
            return top_pairs(pairs, table.data * (allowed is None or allowed[pairs.items]), count)
        values = table if allowed is None else table * allowed[: table.shape[1]]
        top = torch.from_numpy(values).topk(min(count, values.shape[1]), sorted=False)
        return Sequences.from_table(np.where(top.values.numpy() > 0, top.indices.numpy(), -1))


class RankingFeatures:
    """Computes the features of some users' pairs from their whole histories, with their times.

    Args:
        signals: What is known about the items.
        users: Each row's user code, or -1.
        histories: Each row's events.
        passes: The items that each row has passed over, once for each time.
    """

    def __init__(
        self, signals: ItemSignals, users: np.ndarray, histories: Sequences, passes: Sequences
    ) -> None:
        self.signals = signals
        self.users = users
        self.histories = histories
        self.passed = DistinctItems.of(passes) if len(passes.items) else None
        self.own = DistinctItems.of(histories)
        self._own_rows = self.own.pairs.rows()
        self._last_events = histories.offsets[1:][self._own_rows] - 1

    @cached_property
    def own_weights(self) -> np.ndarray:
        """Each own item's weight, by its age at the user's newest event.

        So a user who has been away keeps their taste.
        """
        times = np.asarray(self.histories.times).astype(np.float64)
        ages = times[self._last_events] - times[self.own.newest]
        halvings = np.clip(ages / (self.signals.ranking.span * TASTE_HALF_LIFE), -60, 60)
        return np.maximum(np.exp2(-halvings), 1e-4).astype(np.float32)

    @cached_property
    def time_away(self) -> np.ndarray:
        """The time since each user's last finished visit, or minus infinity if there is none."""
        now = float(self.signals.activity.now)
        rows = self.histories.rows()
        times = np.asarray(self.histories.times).astype(np.float64)
        next_times = np.where(self.histories.ages() == 0, now, np.roll(times, -1))
        ends_visit = next_times - times >= self.signals.ranking.day / PAUSES_PER_DAY
        away = np.full(len(self.histories), -np.inf)
        # A user's visits are in order, so the last of these assignments is the newest.
        away[rows[ends_visit]] = now - times[ends_visit]
        return away

    @cached_property
    def _own_vectors(self) -> Tensor:
        return self.signals.vectors.take(self.own.pairs.items)

    @cached_property
    def _centred_own_vectors(self) -> Tensor:
        """The own items' vectors without what all items share.

        For an item that the network has not learned, the mean taste of its users stands in.
        """
        activity = self.signals.activity
        items = self.own.pairs.items
        centred = self._own_vectors - self._own_vectors.new_tensor(activity.centre)
        unlearned = np.flatnonzero(~activity.is_learned[items])
        if len(unlearned):
            centred[unlearned] = centred.new_tensor(self.signals.user_tastes(items[unlearned]))
        return centred

    def _sums(self, vectors: Tensor) -> Tensor:
        """Return each user's weighted sum of a vector for each own item."""
        places = torch.arange(len(vectors), device=vectors.device)
        offsets = torch.from_numpy(self.own.pairs.offsets[:-1]).to(vectors.device)
        weights = torch.from_numpy(self.own_weights).to(vectors.device)
        return functional.embedding_bag(
            places, vectors, offsets, mode="sum", per_sample_weights=weights
        )

    @cached_property
    def tastes(self) -> Tensor:
        """The direction of each user's items over their whole history, `[users, dim]`."""
        return _as_taste(self._sums(self._own_vectors))

    @cached_property
    def centred_tastes(self) -> Tensor:
        """The same without what all items share, to compare with `ItemSignals.user_tastes`."""
        return _as_taste(self._sums(self._centred_own_vectors))

    def taste_changes(self) -> list[Tensor]:
        """For a single user, return what each own item adds to `tastes` and `centred_tastes`."""
        changes = []
        for vectors in (self._own_vectors, self._centred_own_vectors):
            total = self._sums(vectors)
            rest = total - vectors * vectors.new_tensor(self.own_weights)[:, None]
            changes.append(_as_taste(total) - _as_taste(rest))
        return changes

    @cached_property
    def together(self) -> SparseRows:
        """Each history's summed weights in the `together` table, for the network's items."""
        table = self.signals.ranking.neighbours
        size = table.shape[0]
        items = self.own.pairs.items
        weights = self.own_weights * (items < size)
        arrays = weights, np.minimum(items, size - 1), self.own.pairs.offsets.astype(np.int32)
        return SparseRows(sparse.csr_array(arrays, (len(self.histories), size)) @ table)

    def together_lift(self, pairs: Sequences) -> np.ndarray:
        """Return each pair's `together`, over its user's mean across the catalogue."""
        row_sums = self.signals.ranking.neighbour_sums
        size = len(row_sums) - 1
        parts = self.own_weights * row_sums.take(self.own.pairs.items, mode="clip")
        means = np.bincount(self._own_rows, parts, len(self.histories)) / size
        rows = pairs.rows()
        values = self.together.at(rows, np.minimum(pairs.items, size - 1)) * (pairs.items < size)
        return values / np.maximum(means, 1e-30)[rows]

    def together_links(self, items: np.ndarray) -> np.ndarray:
        """For a single user, return each own item's part in `together`, as `[items, own]`."""
        table = self.signals.ranking.neighbours
        own = self.own.pairs.items
        has_row = own < table.shape[0]
        has_column = items < table.shape[0]
        links = np.zeros((len(items), len(own)), np.float32)
        links[np.ix_(has_column, has_row)] = table[own[has_row]][:, items[has_column]].toarray().T
        return links * self.own_weights

    @cached_property
    def _shared_items(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each of the users' newest items and each other sampled user of that item: its place
        in `own`, that user, and a weight that is lower for a popular item."""
        is_recent = self._last_events - self.own.newest < SIMILARITY_ITEMS
        places = np.flatnonzero(is_recent)
        samples = self.signals.activity.samples[self.own.pairs.items[places]]
        sizes = np.count_nonzero(samples >= 0, axis=1).astype(np.float32)
        is_other = (samples >= 0) & (samples != self.users[self._own_rows[places], None])
        others = np.count_nonzero(is_other, axis=1)
        weights = np.maximum(sizes, 1) ** -0.5
        return np.repeat(places, others), samples[is_other], np.repeat(weights, others)

    @cached_property
    def _similarities(self) -> tuple[SparseRows, int]:
        """Each other user's squared cosine with each row, over its mean for a random event's user.

        User `u` is in column `u + 1`, and the last column, whose number is returned too, is zeros.
        """
        activity = self.signals.activity
        places, others, weights = self._shared_items
        rows = self._own_rows[places]
        columns = others + 1
        last = int(columns.max(initial=0)) + 1
        shape = len(self.histories), last + 1
        overlaps = SparseRows.of_entries(rows, columns, weights, shape).at(rows, columns)
        # Each entry's part of its user's squared overlap, so that the parts sum to the square.
        parts = weights * overlaps
        means = np.bincount(rows, parts, len(self.histories)) / max(activity.pairs, 1)
        parts /= activity.sizes[others] * means[rows]
        return SparseRows.of_entries(rows, columns, parts, shape), last

    def similar_users(self, pairs: Sequences) -> np.ndarray:
        """Return how much more like the user each item's users are than anyone's."""
        similarities, last = self._similarities
        samples = self.signals.activity.samples[pairs.items]
        sums = similarities.at(pairs.rows()[:, None], np.minimum(samples + 1, last)).sum(axis=1)
        sizes = np.minimum(self.signals.activity.user_counts(pairs.items), SAMPLED_USERS)
        return sums / (sizes + SHRINKAGE)

    def similar_user_links(self, items: np.ndarray) -> np.ndarray:
        """For a single user, return each own item's part in `similar_users`, `[items, own]`."""
        places, others, weights = self._shared_items
        similarities, last = self._similarities
        shares = weights / np.bincount(others, weights)[others]
        parts = shares * similarities.at(np.zeros_like(others), others + 1)
        by_user = sparse.csr_array((parts, (others + 1, places)), (last + 1, len(self.own.keys)))
        samples = np.minimum(self.signals.activity.samples[items] + 1, last)
        offsets = np.arange(len(items) + 1) * SAMPLED_USERS
        has_user = sparse.csr_array(
            (np.ones(samples.size), samples.ravel(), offsets), (len(items), last + 1)
        )
        return (has_user @ by_user).toarray()

    def of_pairs(self, pairs: Sequences, products: dict[str, np.ndarray]) -> Features:
        """Return the features that every pair has: its item's, the `products`, and these.

        trend.since_visit  1 for an item that has appeared since the user's last visit
        together.all       log(1 + `together_lift`)
        together.users     log(1 + `similar_users`)
        shown.passes       log(1 + the times that the user passed the item over), with impressions
        """
        named = {
            "trend.since_visit": self.signals.ages(pairs.items) < self.time_away[pairs.rows()],
            "together.all": np.log1p(self.together_lift(pairs)),
            "together.users": np.log1p(self.similar_users(pairs)),
        }
        if self.passed is not None:
            is_passed, places = find(self.passed.keys, pairs.keys())
            named["shown.passes"] = np.zeros(len(is_passed))
            named["shown.passes"][is_passed] = np.log1p(np.bincount(self.passed.of_event)[places])
        return self.signals.features(pairs.items).joined(Features.of(products | named))

    def of_own_pairs(self, pairs: Sequences, shared: Features) -> tuple[np.ndarray, Features]:
        """Return which pairs are of a user's own item, and the features that only those have.

        repeat.own       1
        repeat.habit     log(the user's events per distinct item)
        repeat.history   log(the user's events)
        repeat.events_N  log(1 + the user's events on the item), at half-life N
        repeat.kind_N    the same for events of kind N, without decay
        repeat.lately    the same with a half-life of 20 of the user's events
        repeat.hour      the same for events at about this time of day
        repeat.since     log(1 + the half hours since the newest of them)
        repeat.others    log(1 + the user's events since then)
        repeat.TERM_PART each of the `shared` features again, to count differently for own items
        """
        is_own, places = find(self.own.keys, pairs.keys())
        if not len(places):
            return is_own, Features([], np.zeros((0, 0), np.float32))
        repeats = self._repeats
        again = [f"repeat.{name.replace('.', '_')}" for name in shared.names]
        values = np.concatenate([repeats.values[:, places], shared.values[:, is_own]])
        return is_own, Features(repeats.names + again, values)

    @cached_property
    def _repeats(self) -> Features:
        """The `repeat.*` features of all own items that are not copies of other features."""
        ranking = self.signals.ranking
        histories = self.histories
        own = self.own
        now = self.signals.activity.now
        times = np.asarray(histories.times)
        days = np.maximum(float(now) - times.astype(np.float64), 0) / ranking.day
        later_events = histories.ages()
        decays = decayed(times, now, ranking.repeat_half_lives).T
        counts = {f"events_{number}": own.sums(decay) for number, decay in enumerate(decays)}
        if histories.kinds is not None:
            for kind in np.unique(histories.kinds[histories.kinds > 0]):
                counts[f"kind_{kind}"] = own.sums(histories.kinds == kind)
        counts["lately"] = own.sums(np.exp2(-np.minimum(later_events / 20, 60)))
        # A bell curve around the time of day, about two hours wide, that halves every eight weeks.
        closeness = 4 * (np.cos(2 * np.pi * (days % 1)) - 1) - np.minimum(days / 80, 40)
        counts["hour"] = own.sums(np.exp(closeness))
        counts["since"] = np.minimum(days[own.newest], ranking.span / ranking.day) * 48
        counts["others"] = later_events[own.newest]
        events = np.maximum(histories.lengths, 1)
        named = {
            "own": np.ones(len(own.keys)),
            "habit": np.log(events / np.maximum(own.pairs.lengths, 1))[self._own_rows],
            "history": np.log(events)[self._own_rows],
        }
        named |= {name: np.log1p(values) for name, values in counts.items()}
        return Features.of({f"repeat.{name}": values for name, values in named.items()})


def _as_taste(sums: Tensor) -> Tensor:
    # The floor keeps the rounding error of a sum that should be zero from becoming a direction.
    return functional.normalize(sums, dim=-1, eps=1e-4) * TASTE_LENGTH
