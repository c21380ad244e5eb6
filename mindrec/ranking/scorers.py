"""Retrieving and scoring some users' items: by the vectors alone, or by the whole ranking."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from mindrec.data.sequences import Sequences
from mindrec.ranking.catalogue import ItemVectors
from mindrec.ranking.features import term_names
from mindrec.ranking.features.interest import Interest
from mindrec.ranking.pairs import union
from mindrec.ranking.rules import Boost, Options, search_depth
from mindrec.ranking.shortlists import HotItems
from mindrec.ranking.signals import Pairs, Users
from mindrec.retrieval.index import Eligible, Index, Lists


class Scores(NamedTuple):
    """For each pair: the terms that apply, and the interest that scores the item best."""

    terms: dict[str, np.ndarray]
    interests: np.ndarray

    @property
    def total(self) -> np.ndarray:
        return np.sum(list(self.terms.values()), axis=0)


class VectorScorer:
    """Scores an item by its best product with any of a user's `interests` `[users, K, dim]`."""

    def __init__(self, vectors: ItemVectors, index: Index, interests: Tensor) -> None:
        self.vectors = vectors
        self.index = index
        self.interests = interests

    def search(self, k: int, excluded: Sequences, eligible: Eligible | None) -> Lists:
        """Return the index's own lists, which need no second scoring."""
        items, scores = self.index.search(self.interests, k, excluded, eligible)
        listed = Sequences(np.maximum(items, 0).ravel(), np.arange(len(items) + 1) * k)
        best = self.vectors.products(self.interests, listed).argmax(axis=1).reshape(items.shape)
        return Lists(items, scores, np.where(items >= 0, best, -1))

    def retrieve(
        self, k: int, excluded: Sequences, eligible: Eligible | None, only: slice = slice(None)
    ) -> Sequences:
        """Return pairs among which are each user's `k` best, by all interests or `only` some.

        Some of them may break the rules.
        """
        items, _ = self.index.search(self.interests[:, only], k, excluded, eligible)
        return Sequences.from_table(items)

    def candidates(
        self, k: int, excluded: Sequences, options: Options, only: slice
    ) -> list[Sequences]:
        """Do what `retrieve` does, for the eligible items with their bonuses."""
        return [self.retrieve(k, excluded, level, only) for level in options.levels()]

    def score(self, pairs: Sequences) -> Scores:
        products = self.vectors.products(self.interests, pairs)
        return Scores({"interest": products.max(axis=1)}, products.argmax(axis=1))


class RankingScorer(VectorScorer):
    """Scores an item by a weighted sum of the columns of the ranking's features."""

    def __init__(self, index: Index, users: Users, hot: HotItems) -> None:
        super().__init__(users.signals.vectors, index, users.interests)
        self.users = users
        self.hot = hot

    def retrieve(
        self, k: int, excluded: Sequences, eligible: Eligible | None, only: slice = slice(None)
    ) -> Sequences:
        return self._retrieve(k, excluded, eligible, only, None)

    def candidates(
        self, k: int, excluded: Sequences, options: Options, only: slice
    ) -> list[Sequences]:
        if options.searched and not options.diversity:
            k = options.searched
        return [self._retrieve(k, excluded, options.eligible, only, options.boost)]

    def _retrieve(
        self,
        k: int,
        excluded: Sequences,
        eligible: Eligible | None,
        only: slice,
        boost: Boost | None,
    ) -> Sequences:
        users = self.users
        features = users.signals.features
        depth = search_depth(k)
        hot_depth = depth + sum(feature.extra_depth(users) for feature in features)
        parts = [feature.search_vectors(users, only) for feature in features]
        first, *others = [part for part in parts if part is not None]
        vectors = sum(others, first)
        unsearchable = _present([feature.unsearchable(users) for feature in features])
        skipped = union([excluded, *unsearchable])

        found = _present([feature.candidates(users, depth, eligible) for feature in features])
        found.append(self.hot.search(vectors, users, hot_depth, skipped, eligible, boost))
        if not self.hot.suffice(depth, eligible):
            for level in [eligible] if boost is None else boost.levels(eligible):
                items, _ = self.index.search(vectors, depth, skipped, level)
                found.append(Sequences.from_table(items))
        return union([*unsearchable, *found])

    def score(self, pairs: Sequences) -> Scores:
        scored = Pairs(self.users, pairs)
        weights = self.users.weights
        terms = {name: np.zeros(len(scored), np.float32) for name in term_names()}
        for feature, columns in scored.columns_by_feature:
            terms[feature.term] += columns.weighted(weights)
        is_own, _ = scored.own
        for feature, columns in scored.own_columns_by_feature():
            terms[feature.term][is_own] += columns.weighted(weights)
        return Scores(terms, scored.signals[Interest].best_interests(scored))


def _present(parts: list[Sequences | None]) -> list[Sequences]:
    return [part for part in parts if part is not None]
