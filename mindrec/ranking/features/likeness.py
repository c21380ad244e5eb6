"""How like the clicks that a user has just made an item is."""

import numpy as np
import torch
from torch import Tensor

from mindrec.ranking.columns import Columns
from mindrec.ranking.features.base import Feature
from mindrec.ranking.features.interest import Interest
from mindrec.ranking.recent import FADES
from mindrec.ranking.signals import Pairs, Users, cached_on_argument
from mindrec.ranking.tastes import at_taste_length
from mindrec.ranking.whens import When

_NAMES = [f"interest.visit_{fade}" for fade in FADES]


class Likeness(Feature):
    """The products of an item's vector with those of a user's recent clicks, at unit length.

    interest.visit_FADE  their mean, with each of the `FADES`
    """

    term = "interest"

    def serves(self, when: When) -> bool:
        return when.follows_visit

    def pair_columns(self, pairs: Pairs) -> Columns:
        products = pairs.signals.vectors.products(self._means(pairs.users), pairs.table).T
        scales = pairs.signals[Interest].scales(pairs.items)
        return Columns(_NAMES, products if scales is None else products * scales)

    def search_vectors(self, users: Users, interests: slice) -> Tensor:
        means = self._means(users)
        return means.new_tensor([[users.weight(name) for name in _NAMES]]) @ means

    def effects(self, pairs: Pairs) -> np.ndarray:
        user = pairs.users
        items = pairs.signals.vectors.take(pairs.items.codes)
        products = (self._clicked(user) @ items.T).cpu().numpy()
        factors = np.array([user.weight(name) for name in _NAMES]) @ user.recent.shares
        return user.by_own_item(factors[:, None] * products).T

    def _clicked(self, users: Users) -> Tensor:
        """Return the recent clicks' vectors, at the length of a taste."""
        vectors = users.signals.vectors.take(users.recent.clicks.items)
        return at_taste_length(vectors)

    @cached_on_argument
    def _means(self, users: Users) -> Tensor:
        """Return each user's mean vectors, as `[users, FADES, dim]`."""
        clicked = self._clicked(users)
        parts = clicked.new_tensor(users.recent.shares.T)[:, :, None] * clicked[:, None]
        rows = torch.from_numpy(users.recent.rows).to(clicked.device)
        return parts.new_zeros(len(users), *parts.shape[1:]).index_add_(0, rows, parts)
