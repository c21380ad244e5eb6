"""A user's taste: the direction of a weighted sum of vectors over their whole history."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mindrec.ranking.signals import Users

TASTE_LENGTH = 10.0  # about that of an interest, so that their weights can be compared


def tastes_of(users: Users, vectors: Tensor) -> Tensor:
    """Return each user's taste `[users, dim]`, from a vector for each of their own items."""
    return _as_taste(_sums(users, vectors))


def taste_changes(user: Users, vectors: Tensor) -> np.ndarray:
    """For a single user, return what each own item adds to `tastes_of`, as `[own, dim]`."""
    total = _sums(user, vectors)
    rest = total - vectors * vectors.new_tensor(user.own_weights)[:, None]
    return (_as_taste(total) - _as_taste(rest)).cpu().numpy()


def at_taste_length(vectors: Tensor, least: float = 1e-12) -> Tensor:
    """Scale vectors to `TASTE_LENGTH`, as if none were shorter than `least`."""
    lengths = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return (vectors / lengths.clamp_min_(least)).mul_(TASTE_LENGTH)


def _sums(users: Users, vectors: Tensor) -> Tensor:
    places = torch.arange(len(vectors), device=vectors.device)
    offsets = torch.from_numpy(users.own.pairs.offsets[:-1]).to(vectors.device)
    weights = torch.from_numpy(users.own_weights).to(vectors.device)
    return functional.embedding_bag(
        places, vectors, offsets, mode="sum", per_sample_weights=weights
    )


def _as_taste(sums: Tensor) -> Tensor:
    # The floor keeps the rounding error of a sum that should be zero from becoming a direction.
    return at_taste_length(sums, least=1e-4)
