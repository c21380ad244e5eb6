"""The softmax regression that fits the ranking's weights."""

import re
from typing import NamedTuple

import numpy as np

from mindrec.data.sequences import Sequences
from mindrec.ranking.columns import Columns

# How many examples' worth of evidence holds a weight at its starting value.
PRIOR_STRENGTH = 5.0
# The same for the sum of tied weights.
SUM_STRENGTH = 50.0
MAX_STEPS = 30
TOLERANCE = 1e-4  # of the loss for each example


class Choices(NamedTuple):
    """Examples of a choice among items, with a row for each example and a value for each pair.

    Attributes:
        pairs: The items that each example offered.
        columns: Their features' values.
        shares: The share of the example's choices that went to the item.
        offsets: What is added to the item's score besides its weighted features, such as the
            logarithm of how many items a sampled one stands for.
    """

    pairs: Sequences
    columns: Columns
    shares: np.ndarray
    offsets: np.ndarray

    @classmethod
    def stack(cls, parts: list["Choices"]) -> "Choices":
        """Return the examples of all parts. A column that a part lacks is 0 there."""
        if len(parts) == 1:
            return parts[0]
        names = list(dict.fromkeys(name for part in parts for name in part.columns.names))
        pairs = Sequences.stack([part.pairs for part in parts])
        values = np.zeros((len(names), len(pairs.items)), np.float32)
        start = 0
        for part in parts:
            rows = [names.index(name) for name in part.columns.names]
            values[rows, start : start + len(part.shares)] = part.columns.values
            start += len(part.shares)
        shares = np.concatenate([part.shares for part in parts])
        offsets = np.concatenate([part.offsets for part in parts])
        return cls(pairs, Columns(names, values), shares, offsets)

    def keep(self, is_kept: np.ndarray) -> "Choices":
        """Return only some pairs. Every example stays, though it may be empty."""
        columns = self.columns.keep(is_kept)
        return Choices(
            self.pairs.keep(is_kept), columns, self.shares[is_kept], self.offsets[is_kept]
        )

    def beside(self, other: "Choices") -> "Choices":
        """Return the same examples, each with its items in `other` too."""
        both = Choices.stack([self, other])
        order = np.argsort(np.concatenate([self.pairs.rows(), other.pairs.rows()]), kind="stable")
        pairs = both.pairs.at(order, self.pairs.offsets + other.pairs.offsets)
        columns = Columns(both.columns.names, both.columns.values.take(order, axis=1))
        return Choices(pairs, columns, both.shares[order], both.offsets[order])

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Return each example's sum of a value for each pair."""
        return np.bincount(self.pairs.rows(), values, len(self.pairs))


def fit_weights(
    choices: Choices,
    start: dict[str, float],
    bounds: dict[str, tuple[float, float]],
    tied: list[str],
) -> dict[str, float]:
    """Minimise each example's cross-entropy plus a pull towards `start`, by Newton's method.

    `bounds` has the lowest and highest value of some weights. Two equal ones fix the weight.
    Each of `tied` is a regular expression for some weights whose sum is pulled much harder.
    """
    from scipy.optimize import lsq_linear  # slow to import, and not needed for serving

    names = choices.columns.names
    choices = choices.keep(choices.totals(choices.shares)[choices.pairs.rows()] > 0)
    if not len(choices.shares):
        return {}
    table = choices.columns.values
    lengths = choices.pairs.lengths[choices.pairs.lengths > 0]
    firsts = lengths.cumsum() - lengths
    totals = np.add.reduceat(choices.shares, firsts).astype(np.float32)
    observed = table @ choices.shares.astype(np.float32)
    low, high = np.array([bounds.get(name, (-np.inf, np.inf)) for name in names]).T
    prior = np.clip([start.get(name, 0.0) for name in names], low, high)
    is_free = low < high
    pull = PRIOR_STRENGTH * np.eye(len(names))
    for pattern in tied:
        is_tied = np.array([bool(re.fullmatch(pattern, name)) for name in names])
        pull += SUM_STRENGTH * np.outer(is_tied, is_tied)

    def evaluate(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = weights.astype(np.float32) @ table + choices.offsets.astype(np.float32)
        scores -= np.repeat(np.maximum.reduceat(scores, firsts), lengths)
        odds = np.exp(np.maximum(scores, -30))
        sums = np.add.reduceat(odds, firsts)
        loss = totals.astype(np.float64) @ np.log(sums) - choices.shares @ scores
        loss += (weights - prior) @ pull @ (weights - prior) / 2
        return loss, odds / np.repeat(sums, lengths)

    weights = prior
    loss, chances = evaluate(weights)
    for _ in range(MAX_STEPS if is_free.any() else 0):
        means = np.add.reduceat(table * chances, firsts, axis=1)
        gradient = means @ totals - observed + pull @ (weights - prior)
        spread = table - np.repeat(means, lengths, axis=1)
        spread *= np.sqrt(chances * np.repeat(totals, lengths))
        hessian = (spread @ spread.T + pull)[is_free][:, is_free]
        # This keeps it positive definite in spite of float32's rounding.
        hessian += np.diag(1e-5 * hessian.diagonal())
        # The Newton step within the bounds is a least-squares problem in the Cholesky factor.
        factor = np.linalg.cholesky(hessian)
        wanted = -np.linalg.solve(factor, gradient[is_free])
        room = (low - weights)[is_free], (high - weights)[is_free]
        step = np.zeros(len(names))
        step[is_free] = lsq_linear(factor.T, wanted, room, method="bvls").x
        for size in 0.5 ** np.arange(12):
            new_loss, new_chances = evaluate(weights + size * step)
            if new_loss < loss:
                break
        else:
            break
        weights = np.clip(weights + size * step, low, high)
        chances = new_chances
        gain = loss - new_loss
        loss = new_loss
        if gain < TOLERANCE * totals.sum():
            break
    return dict(zip(names, weights.tolist(), strict=True))
