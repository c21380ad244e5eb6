"""A trained network, ready to answer in integer codes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mindrec.data.clicklog import ClickLog
from mindrec.data.features import Features
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.nn.extractors import Interests
from mindrec.nn.inference import infer_interests
from mindrec.nn.network import Network
from mindrec.retrieval.choice import build_index
from mindrec.retrieval.diversity import diversify
from mindrec.retrieval.index import ExactIndex, Index, Lists, searchable

CALIBRATION_USERS = 300
CATEGORY_POOL = 200
MAX_STORED_BYTES = 2**26


class Fitted:
    """The network, its item vectors and their index, and the features that it was built on."""

    def __init__(
        self, network: Network, item_features: Features, user_features: Features, training: dict[str, Any]
    ) -> None:
        self.network, self.training = network.eval().requires_grad_(False), training
        self.item_features, self.user_features = item_features, user_features
        self.table = network.items.table()
        self.index: Index = ExactIndex(self.table)
        self.stored_interests: Tensor | None = None

    def store_interests(self, log: ClickLog, changed: np.ndarray | None = None) -> None:
        """Keep the log's users' interests at hand, where an encoder makes them slow to compute and they are few."""
        config, old = self.network.config, self.stored_interests
        self.stored_interests, shape = None, (len(log.users), config.interests, self.table.shape[1])
        if config.encoder_layers and 4 * math.prod(shape) <= MAX_STORED_BYTES:
            stored = self.table.new_zeros(shape)
            if old is None or changed is None:
                changed = np.arange(len(log.users))
            else:
                stored[: len(old)] = old
            if len(changed):
                stored[changed] = self.searchable_interests(Query.of_users(log, changed))
            self.stored_interests = stored

    def keep_users(self, rows: np.ndarray) -> None:
        """Drop all that is held about any other user."""
        with_profiles = rows[rows < self.user_features.rows]
        self.user_features = self.user_features.take(with_profiles)
        self.network.profiles.keep_rows(with_profiles)
        if self.stored_interests is not None:
            self.stored_interests = self.stored_interests[rows]

    def build_index(self, kind: str, log: ClickLog, saved: bytes | None = None) -> None:
        def sample_interests() -> Tensor:
            users = np.random.default_rng(0).permutation(np.flatnonzero(log.learned))[:CALIBRATION_USERS]
            if not len(users):  # everyone has been forgotten
                return self.table[:CALIBRATION_USERS, None]
            return self.searchable_interests(Query.of_users(log, users))

        self.index = build_index(kind, self.table, sample_interests, saved)

    def profiles(self, query: Query) -> Tensor:
        profiles = self.network.profiles.of_users(query.users)
        if query.features is not None and len(given := np.flatnonzero(query.feature_rows >= 0)):
            rows = query.features.take(query.feature_rows[given])
            profiles[given] = self.network.profiles.embed(rows.encode())
        return profiles

    def interests(self, query: Query) -> Interests:
        return infer_interests(self.network.users, self.table, query.histories, self.profiles(query))

    def searchable_interests(self, query: Query) -> Tensor:
        if query.as_stored and self.stored_interests is not None:
            return self.stored_interests[query.users]
        return searchable(*self.interests(query)[:2])

    @torch.inference_mode()
    def rank(
        self, query: Query, k: int, excluded: Sequences, candidates: np.ndarray | None, diversity: float, by: str
    ) -> Lists:
        interests = self.searchable_interests(query)
        index = self.index if candidates is None else ExactIndex(self.table, candidates)
        if not diversity:
            items, scores = index.search(interests, k, excluded)
            return self._attributed(interests, items)._replace(scores=scores)
        if by == "interest":
            found = [index.search(interest, k, excluded)[0] for interest in interests.split(1, dim=1)]
        else:
            found = [index.search(interests, min(len(self.table), 2 * k + CATEGORY_POOL), excluded)[0]]
        lists = Lists.empty(len(interests), k)
        for row, items in enumerate(np.concatenate(found, axis=1)):
            pool = self._attributed(interests[row : row + 1], np.unique(items[items >= 0])[None])
            order = np.argsort(-pool.scores[0], kind="stable")
            pool = Lists(*(part[0, order] for part in pool))
            if by == "interest":
                groups = Sequences(pool.interests, np.arange(len(order) + 1))
            else:
                groups = self.item_features.categories[by].take(pool.items)
            lists.put(row, diversify(pool, groups, k, diversity))
        return lists

    def _attributed(self, interests: Tensor, items: np.ndarray) -> Lists:
        """Each item's score, and the interest that gave it."""
        scores, owners = (interests @ self.table[torch.from_numpy(items)].mT).max(dim=1)
        return Lists(items, scores.cpu().numpy(), owners.cpu().numpy())
