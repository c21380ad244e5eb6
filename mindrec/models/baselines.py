"""Simple models that a recommender has to beat."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from mindrec.data.attributes import Attributes
from mindrec.data.events import as_events
from mindrec.data.ledger import Ledger
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.data.splits import Holdout
from mindrec.limits import MAX_HISTORY, MAX_K, require_number
from mindrec.models.ranker import Ranker
from mindrec.ranking.lister import Lister
from mindrec.ranking.neighbours import as_matrix, as_pairs, in_runs, nearest_items
from mindrec.ranking.options import Options
from mindrec.ranking.pairs import top_lists
from mindrec.ranking.rules import Rules
from mindrec.retrieval.index import Lists


@dataclass(frozen=True, eq=False)
class Linear(Lister):
    similar: sparse.csr_array
    recent: int | None

    def rank(self, query: Query, excluded: Sequences, options: Options) -> Lists:
        clicks = query.histories.take(np.arange(len(query)), last=self.recent)
        scores = as_matrix(clicks, self.ledger.catalogue, np.ones(len(clicks.items))) @ self.similar
        pairs = as_pairs(scores)
        pairs = self.allowed(Sequences(pairs.items, pairs.offsets, scores.data), query, excluded, options)
        return top_lists(pairs, np.asarray(pairs.times), options.k)


class Popular(Ranker[Linear]):
    """The most clicked items."""

    recent: int | None = None

    def fit(
        self,
        train: pd.DataFrame,
        valid: Holdout | None = None,
        item_features: pd.DataFrame | None = None,
        user_features: pd.DataFrame | None = None,
    ) -> Self:
        ledger = Ledger.of(as_events(train, "train"))
        rules = Rules(Attributes(), ledger.items, ledger.catalogue)
        self._engine = Linear(ledger, rules, self._similar(ledger), self.recent)
        return self

    def _similar(self, ledger: Ledger) -> sparse.csr_array:
        return sparse.csr_array((ledger.catalogue, ledger.catalogue))


class BuyAgain(Popular):
    """The user's own items, most often clicked first, then popular ones."""

    def _similar(self, ledger: Ledger) -> sparse.csr_array:
        return sparse.eye_array(ledger.catalogue, format="csr")


class ItemKNN(Popular):
    """Sums the cosine similarities of a user's recent clicks to their nearest items."""

    def __init__(self, *, recent: int | None = None, neighbours: int = 100) -> None:
        if recent is not None:
            require_number("recent", recent, 1, MAX_HISTORY, whole=True)
        require_number("neighbours", neighbours, 1, MAX_K, whole=True)
        self.recent, self._neighbours = recent or 10, neighbours

    def _similar(self, ledger: Ledger) -> sparse.csr_array:
        runs = in_runs(ledger.histories, 50).distinct()
        return nearest_items(as_matrix(runs, ledger.catalogue, np.ones(len(runs.items))), self._neighbours)
