"""Negatives that a whole batch shares."""

import numpy as np
import torch
from torch import Tensor

POPULARITY_POWER = 0.75


class NegativeSampler:
    """Draws `count` distinct items, popular ones more often, at a cost that does not grow with the catalogue.

    Systematic sampling makes each item's chance of inclusion known exactly, so subtracting its logarithm (logQ)
    leaves an unbiased estimate of the softmax's denominator. With `count` 0, or at least as large as the
    catalogue, every chance is 1 and the softmax is the full one. Items without clicks are never drawn.
    """

    def __init__(self, clicks: np.ndarray, count: int, device: torch.device) -> None:
        items = np.flatnonzero(clicks)
        self.count = min(count or len(items), len(items))
        chances = _inclusion_chances(clicks[items] ** POPULARITY_POWER, self.count)
        self.items = torch.tensor(items, device=device)
        self.cumulative = torch.tensor(chances.cumsum(), device=device)
        self.corrections = torch.tensor(-np.log(chances), dtype=torch.float32, device=device)

    def draw(self) -> tuple[Tensor, Tensor]:
        """The items in ascending order, and what to add to their scores."""
        start = torch.rand((), dtype=torch.float64, device=self.items.device)
        points = start + torch.arange(self.count, device=start.device)
        drawn = torch.searchsorted(self.cumulative, points, right=True).clamp_max(len(self.items) - 1)
        return self.items[drawn], self.corrections[drawn]


def _inclusion_chances(weights: np.ndarray, count: int) -> np.ndarray:
    """`min(1, c * weights)`, with `c` such that the chances sum to `count`."""
    if count == len(weights):
        return np.ones(count)
    descending = np.sort(weights)[::-1]
    # The factor that would be right if the first n items were certain; the true one is the largest.
    factors = (count - np.arange(count)) / descending[::-1].cumsum()[::-1][:count]
    return np.minimum(1, factors.max() * weights)
