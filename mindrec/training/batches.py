"""Training batches and sampled negatives."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindrec.data.sequences import Sequences

MAX_TARGET_SLOTS = 4  # the most targets for one position
DISTANCE_POWER = 1.0  # a target that lies d clicks ahead has the weight d ** -DISTANCE_POWER
CART_SHARE = 0.2  # the share of positions in a basket that see only the last few clicks
MAX_CART = 5  # the most clicks that such a position sees
OTHER_KINDS_WEIGHT = 0.3  # the weight of a target whose kind is not among `target_events`
POPULARITY_POWER = 0.75  # negatives are drawn in proportion to their clicks to this power


class Minibatch(NamedTuple):
    """Rows of clicks, in which every position is a training example."""

    clicks: Tensor  # [rows, length]
    users: Tensor  # [rows, length]
    counts: Tensor  # [rows, length]: how many clicks the position sees, its own included
    targets: Tensor  # [rows, length, slots]: later clicks of the same user
    # [rows, length, slots]: the targets' weights. A position's weights sum to 1 on average, and
    # are 0 for slots past the end of the history.
    shares: Tensor
    kinds: Tensor | None = None  # [rows, length]


class PackedBatches:
    """Packs histories end to end into full rows, so that no position is padding.

    Each epoch shuffles the users, joins their histories and cuts the result into rows. Every click
    but a user's last is one position. A history that is cut starts afresh in the next row, and the
    cuts move from epoch to epoch. The last step is filled up by wrapping around.

    With `shuffle_baskets`, events that share a time take a new order in each epoch. Some of their
    positions see only the last few clicks, like a request that has nothing but a cart.
    """

    def __init__(
        self,
        histories: Sequences,
        *,
        length: int,
        batch_size: float,
        horizon: int,
        device: torch.device,
        shuffle_baskets: bool = False,
        target_kinds: np.ndarray | None = None,
    ) -> None:
        users = np.flatnonzero(histories.lengths > 1)
        self.items = torch.tensor(histories.items, device=device)
        self.kinds = None
        self.kind_weights = None
        if histories.kinds is not None:
            self.kinds = torch.tensor(histories.kinds, device=device)
            if target_kinds is not None and len(target_kinds):
                weights = _kind_weights(histories.kinds, target_kinds)
                self.kind_weights = torch.tensor(weights, device=device)

        tied = histories.tied() & shuffle_baskets
        in_basket = np.flatnonzero(tied | np.append(tied[1:], False))
        self.tied = torch.tensor(tied, device=device)
        self.in_basket = torch.tensor(in_basket, device=device)
        self.baskets = torch.tensor((~tied[in_basket]).cumsum(), device=device)

        self.users = torch.tensor(users, device=device)
        self.starts = torch.tensor(histories.offsets[users], device=device)
        self.sizes = torch.tensor(histories.lengths[users] - 1, device=device)
        self.targets = int((histories.lengths[users] - 1).sum())
        self.length = length
        self.nearest, self.farthest, self.weights = (
            torch.tensor(part, device=device) for part in _slots(horizon)
        )
        self.rows = max(1, round(batch_size / length))
        self.steps = math.ceil(self.targets / (length * self.rows))

    def epoch(self, seed: int, first_step: int = 0) -> Iterator[Minibatch]:
        """Yield an epoch's batches. They are built on the device, so the host never waits."""
        device = self.items.device
        generator = torch.Generator(device).manual_seed(seed)
        order = torch.randperm(len(self.users), generator=generator, device=device)
        ends = self.sizes[order].cumsum(0)
        rows = torch.randperm(self.steps * self.rows, generator=generator, device=device)
        columns = torch.arange(self.length, device=device)
        shift = torch.randint(self.length, (), generator=generator, device=device)
        items, kinds = self._with_baskets_shuffled(generator)
        for step in range(first_step, self.steps):
            # `places` index the joined histories, which are never built; `positions` index `items`.
            step_rows = rows.view(-1, self.rows)[step]
            places = (step_rows[:, None] * self.length + columns + shift) % self.targets
            ranks = torch.searchsorted(ends, places, right=True)
            owners = order[ranks]
            clicks_after = ends[ranks] - places
            clicks_before = self.sizes[owners] - clicks_after
            positions = self.starts[owners] + clicks_before

            # Seeded for each step, so that a run can resume in the middle of an epoch.
            generator.manual_seed(seed + 1 + step)
            distances, shares = self._draw_targets(clicks_after, generator)
            targets = positions[..., None] + distances
            if kinds is not None and self.kind_weights is not None:
                shares = shares * self.kind_weights[kinds[targets].long()]

            counts = torch.minimum(clicks_before, columns) + 1
            if len(self.in_basket):
                # A draw below 1 makes the position a cart, and also gives the cart's size.
                draws = torch.rand(places.shape, generator=generator, device=device) / CART_SHARE
                cart_sizes = torch.minimum(counts, 1 + (draws * MAX_CART).long())
                counts = torch.where(self.tied[positions + 1] & (draws < 1), cart_sizes, counts)
            yield Minibatch(
                items[positions].long(),
                self.users[owners],
                counts,
                items[targets].long(),
                shares,
                None if kinds is None else kinds[positions].long(),
            )

    def _draw_targets(
        self, clicks_after: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return how far ahead each slot's target lies, and its weight: `[rows, length, slots]`."""
        shape = (*clicks_after.shape, len(self.nearest))
        draws = torch.rand(shape, generator=generator, device=clicks_after.device)
        choices = torch.minimum(self.farthest, clicks_after[..., None]) - self.nearest + 1
        distances = torch.where(choices > 0, self.nearest + (draws * choices).long(), 1)
        weights = self.weights * (choices > 0)
        return distances, weights / weights.sum(dim=-1, keepdim=True)

    def _with_baskets_shuffled(self, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
        """Return the items and their kinds, with each basket in a random order."""
        if not len(self.in_basket):
            return self.items, self.kinds
        noise = torch.randint(
            2**24, self.baskets.shape, generator=generator, device=self.items.device
        )
        sources = self.in_basket[((self.baskets << 24) + noise).argsort(stable=True)]

        def shuffled(values: Tensor) -> Tensor:
            return values.index_put((self.in_basket,), values[sources])

        return shuffled(self.items), None if self.kinds is None else shuffled(self.kinds)


def _kind_weights(kinds: np.ndarray, target_kinds: np.ndarray) -> np.ndarray:
    """Return a weight for each kind's code, such that the mean over the events is 1."""
    is_target = np.isin(np.arange(256), target_kinds)
    weights = np.where(is_target, 1, OTHER_KINDS_WEIGHT).astype(np.float32)
    return weights / weights[kinds].mean()


def _slots(horizon: int) -> tuple[list[int], list[int], list[float]]:
    """Cut the distances from 1 to `horizon` into ranges of growing width, one for each target.

    Returns each range's nearest and farthest distance, and its weight. Nearer clicks weigh more.
    """
    count = min(horizon, MAX_TARGET_SLOTS)
    farthest = [
        max(slot + 1, round(horizon ** (slot / max(1, count - 1)))) for slot in range(count)
    ]
    nearest = [1, *(distance + 1 for distance in farthest[:-1])]
    ranges = (range(low, high + 1) for low, high in zip(nearest, farthest, strict=True))
    weights = [sum(distance**-DISTANCE_POWER for distance in each) for each in ranges]
    return nearest, farthest, weights


class NegativeSampler:
    """Draws `count` distinct items, popular ones more often, at a cost that `count` alone decides.

    With systematic sampling, each item's chance of being drawn is known exactly. Subtracting its
    logarithm (the logQ correction) gives an unbiased estimate of the softmax's denominator. If
    `count` is 0 or covers the catalogue, every chance is 1 and the softmax is the full one. Items
    without clicks are never drawn.
    """

    def __init__(self, clicks: np.ndarray, count: int, device: torch.device) -> None:
        items = np.flatnonzero(clicks)
        self.count = min(count or len(items), len(items))
        chances = _inclusion_chances(clicks[items] ** POPULARITY_POWER, self.count)
        self.items = torch.tensor(items, device=device)
        self.cumulative = torch.tensor(chances.cumsum(), device=device)
        self.corrections = torch.tensor(-np.log(chances), dtype=torch.float32, device=device)

    def draw(self) -> tuple[Tensor, Tensor]:
        """Return the items in ascending order, and what to add to their scores."""
        start = torch.rand((), dtype=torch.float64, device=self.items.device)
        points = start + torch.arange(self.count, device=start.device)
        drawn = torch.searchsorted(self.cumulative, points, right=True)
        drawn = drawn.clamp_max(len(self.items) - 1)
        return self.items[drawn], self.corrections[drawn]


def _inclusion_chances(weights: np.ndarray, count: int) -> np.ndarray:
    """Return `min(1, c * weights)`, with `c` such that the chances sum to `count`."""
    if count == len(weights):
        return np.ones(count)
    descending = np.sort(weights)[::-1]
    # Entry n is what `c` would be if the n heaviest items had chance 1. The largest is right.
    factors = (count - np.arange(count)) / descending[::-1].cumsum()[::-1][:count]
    return np.minimum(1, factors.max() * weights)
