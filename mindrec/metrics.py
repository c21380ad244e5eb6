"""Ranking metrics on arrays."""

import numpy as np

from mindrec.data.sequences import Sequences, pair_keys


def find_hits(lists: np.ndarray, targets: Sequences) -> np.ndarray:
    """Where each row of `lists` holds one of that row's targets. -1 is never a hit."""
    return np.isin(pair_keys(np.arange(len(lists))[:, None], lists), targets.keys()) & (lists >= 0)


def ranking_metrics(hits: np.ndarray, targets: np.ndarray, k: int) -> dict[str, np.ndarray]:
    """Each user's metrics at `k`, from `hits` `[users, ranks]` and their number of distinct targets."""
    hits = hits[:, :k]
    discounts = 1 / np.log2(np.arange(k) + 2)
    found = hits.any(axis=1)
    return {
        "recall": hits.sum(axis=1) / targets,
        "hit_rate": found.astype(float),
        "ndcg": hits @ discounts[: hits.shape[1]] / discounts.cumsum()[np.minimum(targets, k) - 1],
        "mrr": found / (hits.argmax(axis=1) + 1),
    }


def confidence_interval(values: np.ndarray) -> tuple[float, float]:
    """95% interval for the mean over users: Wilson's for 0/1 values, otherwise Student's."""
    from scipy import stats  # slow to import, and not needed for serving

    if np.isin(values, (0, 1)).all():
        interval = stats.binomtest(int(values.sum()), len(values)).proportion_ci(method="wilson")
        return float(interval.low), float(interval.high)
    return student_interval(values)


def student_interval(values: np.ndarray) -> tuple[float, float]:
    from scipy import stats

    if len(values) < 2:
        return np.nan, np.nan
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return float(values.mean() - margin), float(values.mean() + margin)
