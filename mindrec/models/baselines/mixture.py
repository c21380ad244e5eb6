"""How a baseline scores and lists items."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from mindrec.data.interactions import Interactions, Merged
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.errors import ConfigError
from mindrec.models.baselines.tables import (
    Ease,
    Hyperparameters,
    Similarities,
    Tables,
    time_weights,
)
from mindrec.ranking.changes import HistoryChange, Increments
from mindrec.ranking.cooccurrence import as_matrix, as_pairs
from mindrec.ranking.counts import MAX_HALVINGS, DecayedCounts
from mindrec.ranking.listing import make_lists
from mindrec.ranking.pairs import top_lists
from mindrec.ranking.rules import Options, Rules
from mindrec.ranking.whens import LATER, WHENS
from mindrec.retrieval.index import Lists

USERS_PER_BLOCK = 128
# The least share of trend, which orders the items that no other term scores.
TIE_BREAK = 1e-6
# Too small to change a score, but it makes a sparse matrix keep the entry.
PRESENT = np.float32(1e-30)


@dataclass(frozen=True, eq=False)
class Mixture:
    """Scores items by the sum of terms that `Hyperparameters` describes.

    Only the items that could reach a list are scored, so a large catalogue costs little.

    Attributes:
        span: The span of the fitted log, of which half-lives are shares. Later events leave it.
    """

    interactions: Interactions
    settings: Hyperparameters
    similarities: Similarities
    popularity: DecayedCounts
    span: float

    @classmethod
    def of(cls, tables: Tables, settings: Hyperparameters) -> "Mixture":
        return cls(
            tables.interactions,
            settings,
            tables.similarities(settings),
            tables.popularity(settings),
            tables.interactions.span,
        )

    @cached_property
    def trend(self) -> np.ndarray:
        """Each item's popularity."""
        counts = self.popularity.at(np.arange(len(self.interactions.items)))[:, 0]
        return np.maximum(counts, 2.0**-MAX_HALVINGS).astype(np.float32)

    @cached_property
    def by_trend(self) -> np.ndarray:
        return np.argsort(-self.trend, kind="stable")

    @cached_property
    def relative_trend(self) -> np.ndarray:
        return self.trend / self.trend.max()

    def similar(self, histories: Sequences) -> sparse.csr_array:
        """Return `[users, items]`: the summed similarities to recent clicks, where positive."""
        settings = self.settings
        shape = (len(histories), self.interactions.catalogue_size)
        if self.similarities is None:
            return sparse.csr_array(shape, dtype=np.float32)
        clicks = histories.take(np.arange(len(histories)), last=settings.recent)
        weights = self._weights(clicks, settings.query_fade, settings.query_life)
        # Weights are relative to the newest click, so that a long absence doesn't zero them all.
        weights /= weights[clicks.offsets[1:][clicks.rows()] - 1]
        query = as_matrix(clicks, shape[1], np.maximum(weights, 1e-12)).power(settings.power)
        if not isinstance(self.similarities, Ease):
            # Items that were remembered after `fit` have no row or column in the table.
            query.resize((shape[0], self.similarities.shape[0]))
            cosines = query @ self.similarities
            cosines.resize(shape)
            return cosines
        items, table = self.similarities
        scores = query[:, items] @ table
        positive = scores > 0
        found = Sequences.from_lengths(
            np.broadcast_to(items, scores.shape)[positive], positive.sum(axis=1)
        )
        return as_matrix(found, shape[1], scores[positive])

    def best(
        self, similar: sparse.csr_array, query: Query, excluded: Sequences, options: Options
    ) -> Lists:
        """Add the other terms to the result of `similar`, and list each user's best items."""
        settings = self.settings
        items = self.interactions.catalogue_size
        largest = _padded(as_pairs(similar), similar.data, 0).max(axis=1, initial=0)
        scale = np.where(largest > 0, largest, np.float32(1))
        if settings.own_share and not options.exclude_seen:
            own = self._own_counts(query.histories)
            own.data *= np.repeat(settings.own_share * scale, np.diff(own.indptr))
            similar = similar + own

        # A sum of sparse matrices is the union of their entries, and needs no sort.
        if query.candidates is None:
            trending = self._most_trending(excluded.lengths + options.k, options)
            pool = similar + _filled(trending, items, PRESENT)
        else:
            offered = _filled(query.candidates, items, 1)
            pool = similar.multiply(offered) + offered * PRESENT
        pool = pool + _filled(excluded, items, -np.inf)

        pairs = as_pairs(pool)
        trend_share = np.float32(max(settings.trend_share, TIE_BREAK))
        trend_weights = np.repeat(scale * trend_share, pairs.lengths)
        scores = pool.data + trend_weights * self.relative_trend[pairs.items]
        if settings.counts_clicks:
            scores = np.where(scores < 0, scores, self.trend[pairs.items])
        if options.boost is not None:
            scores *= np.exp(options.boost.bonuses[pairs.items])
        if options.eligible is not None:
            scores[~options.eligible.mask[pairs.items]] = -np.inf
        return top_lists(*_shortlist(pairs, scores, options.k), options.k)

    def _own_counts(self, histories: Sequences) -> sparse.csr_array:
        """Return `[users, items]`: each user's decayed count of their own items."""
        weights = self._weights(histories, self.settings.own_fade, self.settings.own_life)
        weights *= 1 + 1e-3 / (1 + histories.ages())  # breaks ties in favour of recent clicks
        counts = as_matrix(histories, self.interactions.catalogue_size, weights)
        return counts.power(self.settings.power)

    def _weights(self, clicks: Sequences, decay: float, half_life: float) -> np.ndarray:
        """Return each click's decay by time, times its decay by the number of clicks since."""
        by_time = time_weights(clicks, self.interactions.newest, self.span, half_life)
        return by_time * (1.0 + clicks.ages()) ** -decay

    def _most_trending(self, counts: np.ndarray, options: Options) -> Sequences:
        """Return for each user the top `counts[user]` items by trend, at each level of boost."""
        found = Sequences.empty(len(counts))
        for level in options.levels():
            order = self.by_trend if level is None else self.by_trend[level.mask[self.by_trend]]
            # `take` keeps the end of a row, so the best item goes last.
            best_last = order[: counts.max()][::-1]
            one_row = Sequences.from_lengths(best_last, [len(best_last)])
            rows = one_row.take(np.zeros(len(counts), np.int64), last=counts)
            found = found.join(rows) if len(found.items) else rows
        return found


@dataclass(frozen=True, eq=False)
class MixtureRanker:
    """The `Ranker` of a baseline. `mixtures` has an entry for "now" and one for "later"."""

    interactions: Interactions
    rules: Rules
    mixtures: dict[str, Mixture]

    @property
    def day(self) -> float:
        return self.interactions.day

    def answers(self, when: str) -> bool:
        return True

    def view(self, when: str | None, for_accounts: bool = False) -> "MixtureRanker":
        return self

    @cached_property
    def by_popularity(self) -> np.ndarray:
        return np.argsort(-self.popularity(Options(1)), kind="stable")

    def require_grouping(self, name: str) -> None:
        raise ConfigError("a baseline has no interests or categories to diversify by")

    def is_personalised(self, query: Query) -> np.ndarray:
        return query.histories.lengths > 0

    def lists(self, query: Query, options: Options) -> Lists:
        return make_lists(self, query, options)

    def popularity(self, options: Options) -> np.ndarray:
        trend = self.mixtures[LATER.name].trend
        return trend if options.boost is None else np.log(trend + np.float32(1e-30))

    def rank(self, query: Query, excluded: Sequences, options: Options) -> Lists:
        mixture = self.mixtures[WHENS[options.when].baseline]
        lists = Lists.empty(len(query), options.k)
        for rows in user_blocks(len(query)):
            block = query.take(rows)
            similar = mixture.similar(block.histories)
            lists.put(rows, mixture.best(similar, block, excluded.take(rows), options))
        return lists

    def after(self, merged: Merged) -> "MixtureRanker":
        """Return a ranker whose histories and trends have the new events. Similarities stay."""
        interactions = merged.interactions.with_whole_catalogue()
        tables = self.interactions.histories, interactions.histories
        change = HistoryChange.between(*tables, merged.users, interactions.newest)
        mixtures = {}
        for when, mixture in self.mixtures.items():
            counts_clicks = mixture.settings.counts_clicks
            events = Increments.of(merged.added) if counts_clicks else change.by_user
            popularity = mixture.popularity.after(events, change.now)
            mixtures[when] = replace(mixture, interactions=interactions, popularity=popularity)
        rules = Rules(self.rules.attributes, interactions.items, interactions.catalogue_size)
        return MixtureRanker(interactions, rules, mixtures)


def user_blocks(users: int) -> list[np.ndarray]:
    """Split the rows of so many users into blocks of at most `USERS_PER_BLOCK`."""
    return np.array_split(np.arange(users), math.ceil(users / USERS_PER_BLOCK))


def _filled(pairs: Sequences, items: int, value: float | np.float32) -> sparse.csr_array:
    """Return a sparse matrix with `value` at each pair."""
    return as_matrix(pairs, items, np.full(len(pairs.items), value, np.float32))


def _padded(pairs: Sequences, values: np.ndarray, fill: float) -> np.ndarray:
    """Return the pairs' values as `[rows, longest row]`, padded on the right."""
    present = np.arange(pairs.lengths.max(initial=0)) < pairs.lengths[:, None]
    table = np.full(present.shape, fill, np.float32)
    table[present] = values
    return table


def _shortlist(pairs: Sequences, scores: np.ndarray, k: int) -> tuple[Sequences, np.ndarray]:
    """Return the pairs, and their scores, that are finite and no worse than their row's k-th.

    EASE scores thousands of items for each user, which would be slow to sort. What remains is in
    the order of the item codes, so that a tie is broken the same way in any batch.
    """
    table = _padded(pairs, scores, -np.inf)
    least = np.finfo(np.float32).min
    if table.shape[1] > k:
        least = np.maximum(np.partition(table, -k, axis=1)[:, [-k]], least)
    rows, columns = np.nonzero(table >= least)
    places = pairs.offsets[rows] + columns
    places = places[np.lexsort((pairs.items[places], rows))]
    lengths = np.bincount(rows, minlength=len(pairs))
    return Sequences.from_lengths(pairs.items[places], lengths), scores[places]
