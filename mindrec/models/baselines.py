"""Simple models that a recommender has to beat."""

from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.data.splits import Holdout
from mindrec.limits import MAX_HISTORY, MAX_K, require_number
from mindrec.ranker import Options, Ranker
from mindrec.retrieval.index import Lists
from mindrec.training.validation import DEPTH, prepare_validation

RECENT_CHOICES = (1, 3, 5, 10, 20, 50)
RECENT_WITHOUT_VALIDATION = 10
RUN_LENGTH = 50
PAIRS_PER_BLOCK = 2_000_000


class Popular(Ranker):
    """The most clicked items. Features and `valid` are not used."""

    def fit(
        self,
        train: pd.DataFrame,
        valid: Holdout | None = None,
        item_features: pd.DataFrame | None = None,
        user_features: pd.DataFrame | None = None,
    ) -> Self:
        self._clicks = self._new_log(train)
        return self

    def _rank(self, query: Query, excluded: Sequences, options: Options) -> Lists:
        return Lists.empty(len(query), options.k)


class BuyAgain(Popular):
    """The user's own items, most often clicked first, then popular ones. For use with `exclude_seen=False`."""

    def _rank(self, query: Query, excluded: Sequences, options: Options) -> Lists:
        # The small term breaks ties in favour of recent clicks.
        weights = 1 + 1e-3 / (1 + query.histories.ages())
        return _best_per_row(_matrix(query.histories, self._log.catalogue, weights), excluded, options)


class ItemKNN(Ranker):
    """Sums the cosine similarities of a user's recent clicks to their nearest items. Features are not used.

    Two items co-occur when they fall in the same run of 50 clicks of a history, which keeps the cost linear.

    Args:
        recent: How many clicks to query with. By default it is chosen on validation, as a fair baseline needs;
            after `fit`, the attribute of that name tells.
    """

    def __init__(self, *, recent: int | None = None, neighbours: int = 100) -> None:
        if recent is not None:
            require_number("recent", recent, 1, MAX_HISTORY, whole=True)
        require_number("neighbours", neighbours, 1, MAX_K, whole=True)
        self._wanted_recent, self._neighbours = recent, neighbours

    def fit(
        self,
        train: pd.DataFrame,
        valid: Holdout | None = None,
        item_features: pd.DataFrame | None = None,
        user_features: pd.DataFrame | None = None,
    ) -> Self:
        log = self._new_log(train)
        histories, validation = (log.histories, None) if self._wanted_recent else prepare_validation(log, valid, 0)
        self._similarities = _nearest_items(histories, log.catalogue, self._neighbours)
        self.recent = self._wanted_recent or RECENT_WITHOUT_VALIDATION
        if validation is not None:
            excluded, options = validation.excluded, Options(DEPTH)

            def quality(recent: int) -> float:
                return validation.ndcg(
                    _best_per_row(self._scores(validation.histories, recent), excluded, options).items
                )

            self.recent = max(RECENT_CHOICES, key=quality)
        self._clicks = log
        return self

    def _scores(self, histories: Sequences, recent: int) -> sparse.csr_array:
        newest = histories.take(np.arange(len(histories)), last=recent)
        return _matrix(newest, self._similarities.shape[0], np.ones(len(newest.items))) @ self._similarities

    def _rank(self, query: Query, excluded: Sequences, options: Options) -> Lists:
        return _best_per_row(self._scores(query.histories, self.recent), excluded, options)


def _matrix(sequences: Sequences, items: int, weights: np.ndarray) -> sparse.csr_array:
    """A repeated item's weights add up."""
    entries = weights.astype(np.float32), (sequences.rows(), sequences.items)
    return sparse.coo_array(entries, (len(sequences), items)).tocsr()


def _nearest_items(histories: Sequences, items: int, neighbours: int) -> sparse.csr_array:
    starts = np.flatnonzero((histories.ages() + 1) % RUN_LENGTH == 0)
    runs = Sequences(histories.items, np.union1d(histories.offsets, starts))
    clicks = _matrix(runs, items, np.ones(len(runs.items))).sign()
    clicks = clicks @ sparse.diags_array(np.maximum(clicks.sum(axis=0), 1) ** -0.5)
    by_item = clicks.T.tocsr()
    pairs = np.minimum(by_item.sign() @ runs.lengths, items).cumsum()
    edges = np.unique([0, *np.searchsorted(pairs, np.arange(0, pairs[-1], PAIRS_PER_BLOCK)), items])
    blocks = []
    for first, last in pairwise(edges):
        block = (by_item[first:last] @ clicks).tocoo()
        others = block.col != block.row + first
        rows, columns, values, _ = _top_entries(block.row[others], block.col[others], block.data[others], neighbours)
        blocks.append(sparse.csr_array((values, (rows, columns)), block.shape))
    return sparse.vstack(blocks, format="csr")


def _top_entries(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, k: int) -> tuple[np.ndarray, ...]:
    """The `k` largest positive entries of each row, with their ranks."""
    # A positive float32 sorts like its bits, so one integer sort orders by row and then by value.
    order = np.argsort((rows.astype(np.int64) << 32) - values.astype(np.float32).view(np.int32), kind="stable")
    sizes = np.bincount(rows)
    ranks = np.arange(len(rows)) - np.repeat(sizes.cumsum() - sizes, sizes)
    kept = order[ranks < k]
    return rows[kept], columns[kept], values[kept], ranks[ranks < k]


def _best_per_row(scores: sparse.csr_array, excluded: Sequences, options: Options) -> Lists:
    found = Sequences(scores.indices, scores.indptr)
    allowed = ~np.isin(found.keys(), excluded.keys())
    if options.candidates is not None:
        allowed &= np.isin(found.items, options.candidates)
    rows, items, values, ranks = _top_entries(
        found.rows()[allowed], found.items[allowed], scores.data[allowed], options.k
    )
    lists = Lists.empty(len(found), options.k)
    lists.items[rows, ranks], lists.scores[rows, ranks] = items, values
    return lists
