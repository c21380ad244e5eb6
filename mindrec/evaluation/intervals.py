"""Confidence intervals for averages in which one user may count many times.

A user's visits, or the lists that a user was served, are not independent. Treating them as if they
were would give intervals that are too narrow. So the user is the unit: an average is a ratio of
two sums over users, and its variance comes from the delta method.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd


class Estimate(NamedTuple):
    """A value with its sampling variance, and the degrees of freedom of that variance."""

    value: float
    variance: float
    freedom: float

    @classmethod
    def of_ratio(cls, totals: np.ndarray, counts: np.ndarray) -> "Estimate":
        """Estimate `totals.sum() / counts.sum()`, from arrays with an entry for each user."""
        users = len(totals)
        ratio = float(totals.sum() / counts.sum())
        if users < 2:
            return cls(ratio, math.nan, 0)
        residuals = (totals - ratio * counts) / counts.sum()
        return cls(ratio, float((residuals**2).sum() * users / (users - 1)), users - 1)

    @classmethod
    def of_mean(cls, values: pd.Series) -> "Estimate":
        """Estimate the mean of values that are indexed by their user."""
        by_user = values.groupby(level=0, sort=False)
        return cls.of_ratio(by_user.sum().to_numpy(), by_user.size().to_numpy())

    def interval(self) -> tuple[float, float]:
        """Return the 95% interval, or NaNs if there is only one user."""
        from scipy import stats  # slow to import

        margin = float(stats.t.ppf(0.975, self.freedom)) * math.sqrt(self.variance)
        return self.value - margin, self.value + margin


def rate_interval(successes: np.ndarray, trials: np.ndarray) -> tuple[float, float]:
    """Return a 95% interval for a rate, from each user's successes and trials.

    It is Wilson's interval, for the number of independent trials that would give the same
    variance. Unlike `Estimate.interval`, it stays between 0 and 1, and is not empty at either.
    """
    from scipy import stats

    rate, variance, _ = Estimate.of_ratio(successes, trials)
    size = float(len(trials))
    if variance > 0:
        size = min(rate * (1 - rate) / variance, float(trials.sum()))
    # scipy has this interval only for whole numbers of trials and successes.
    z = float(stats.norm.ppf(0.975))
    centre = rate + z**2 / (2 * size)
    margin = z * math.sqrt(rate * (1 - rate) / size + (z / (2 * size)) ** 2)
    scale = 1 + z**2 / size
    return max(0.0, (centre - margin) / scale), min(1.0, (centre + margin) / scale)


def difference_of_ratios(totals: np.ndarray, counts: np.ndarray, is_first: np.ndarray) -> Estimate:
    """Estimate the ratio of one random group of users, less that of the others.

    Welch's variance is too small where a small group happens to lack the few users with large
    totals. So the variance is at least that which two samples of all the users would have.
    """
    first = Estimate.of_ratio(totals[is_first], counts[is_first])
    second = Estimate.of_ratio(totals[~is_first], counts[~is_first])
    share = float(is_first.mean())
    pooled = Estimate.of_ratio(totals, counts).variance / (share * (1 - share))
    variance = max(first.variance + second.variance, pooled)
    return Estimate(first.value - second.value, variance, min(first.freedom, second.freedom))
