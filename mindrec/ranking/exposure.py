"""How many chances an item has had, by which exploration chooses its items."""

import numpy as np

from mindrec.ranking.features.age import Age
from mindrec.ranking.features.impressions import ClickRate
from mindrec.ranking.features.similar_users import SimilarUsers
from mindrec.ranking.features.trend import Trend
from mindrec.ranking.signals import Items


def exposure_of(catalogue: Items) -> np.ndarray:
    """Return each item's users, plus its fair share of everyone's since it appeared.

    So an item that nobody takes does not stay new for ever. Users who were shown it count instead,
    if they are more.
    """
    signals = catalogue.signals
    ages = signals[Age].ages(catalogue)
    ages = np.where(np.isfinite(ages), np.maximum(ages, 0), 0)
    shares = np.minimum(ages / signals.ranking.span, 1)
    fair_shares = shares * signals[SimilarUsers].pairs / len(catalogue.codes)
    exposure = signals[Trend].all_users(catalogue) + fair_shares
    return np.maximum(exposure, signals[ClickRate].shown.at(catalogue.codes)[:, -1])
