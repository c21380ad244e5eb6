"""How well the network's vector of an item fits a user."""

from functools import reduce
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mindrec.ranking.columns import Columns
from mindrec.ranking.features.age import Age
from mindrec.ranking.features.base import Feature
from mindrec.ranking.signals import Items, Pairs, Users, cached_on_argument
from mindrec.ranking.tastes import taste_changes, tastes_of

RECENT_SHARE = 0.1  # of the log's span


class Interest(Feature):
    """The products of an item's vector with a user's vectors.

    interest.best   the best product with any of the user's interests
    interest.taste  the product with the user's taste

    The weight `interest.profile` is the least weight of the interests of a user who has only a
    profile. It can't be fitted, as every example has a history, whose other features may leave the
    interests almost no weight.
    """

    term = "interest"
    prior: ClassVar = {"interest.profile": 0.5}
    # Retrieval relies on the interests favouring the items that it finds for them.
    bounds: ClassVar = {"interest.best": (0.02, np.inf)}
    search_weights: ClassVar = {"interest.best": 0.3, "interest.taste": 0.2}

    def pair_columns(self, pairs: Pairs) -> Columns:
        products = self._products(pairs)
        best = reduce(np.maximum, products.T[:-1])  # `max` is slow along so short an axis
        return Columns.of({"interest.best": best, "interest.taste": products[:, -1]})

    def best_interests(self, pairs: Pairs) -> np.ndarray:
        """Return the number of the interest that scores each pair's item best."""
        return self._products(pairs)[:, :-1].argmax(axis=1)

    def search_vectors(self, users: Users, interests: slice) -> Tensor:
        vectors = users.weight("interest.best") * self._interests(users)[:, interests]
        return vectors + users.weight("interest.taste") * self._tastes(users)[:, None]

    def effects(self, pairs: Pairs) -> np.ndarray:
        """Return the effects through the taste. Those on the interests take the network to find."""
        user = pairs.users
        vectors = pairs.signals.vectors.take(pairs.items.codes).cpu().numpy()
        changes = taste_changes(user, self.own_vectors(user))
        return user.weight("interest.taste") * (vectors @ changes.T)

    def scales(self, items: Items) -> np.ndarray | None:
        """Return the factors for the items' vectors, or None if all are 1.

        The network shortens the vectors of the items that it has not learned, lest they flood the
        lists. One that has an event, or is new, competes at its full length.
        """
        signals = items.signals
        if signals.lengths is None:
            return None
        age = signals[Age]
        is_recent = np.abs(age.ages(items)) < RECENT_SHARE * signals.ranking.span
        competes = is_recent | (age.first[items.codes] < np.inf)
        if items.head_starts is not None:
            competes[items.head_starts.places] = True
        return np.where(competes, 1 / signals.lengths[items.codes], np.float32(1))

    @cached_on_argument
    def own_vectors(self, users: Users) -> Tensor:
        """Return the vectors of the users' own items."""
        return users.signals.vectors.take(users.own.pairs.items)

    @cached_on_argument
    def _tastes(self, users: Users) -> Tensor:
        return tastes_of(users, self.own_vectors(users))

    @cached_on_argument
    def _interests(self, users: Users) -> Tensor:
        """Return the users' interests, lengthened for those who have only a profile."""
        has_no_events = users.histories.lengths == 0
        best = users.weight("interest.best")
        least = users.weight("interest.profile")
        if not (0 < best < least and has_no_events.any()):
            return users.interests
        factors = np.where(has_no_events, least / best, 1)
        return users.interests * users.interests.new_tensor(factors)[:, None, None]

    @cached_on_argument
    def _products(self, pairs: Pairs) -> np.ndarray:
        """Return each pair's products with its user's interests and then with their taste."""
        users = pairs.users
        vectors = torch.cat([self._interests(users), self._tastes(users)[:, None]], dim=1)
        products = pairs.signals.vectors.products(vectors, pairs.table)
        scales = self.scales(pairs.items)
        if scales is not None:
            products *= scales[:, None]
        return products
