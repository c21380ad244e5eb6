"""Which of the catalogue's items are news, and which only came with an upload of old ones."""

from typing import NamedTuple

import numpy as np

HOUR = 3600
# More unclicked items than this at once are no launch: a share of those with clicks, within bounds.
MAX_LAUNCH_SHARE = 0.25
LAUNCH_BOUNDS = (100, 5000)


class Arrivals(NamedTuple):
    """How the items without a learned click came into the catalogue.

    Attributes:
        times: The Unix time at which each item was launched, or NaN if it was not.
        is_upload: Whether it came with too many others for that, and the log does not know it.
        is_dormant: Whether it came with an upload of more items than lists can afford to score.
            Such an item is left out of searches and updates until it has an event.
    """

    times: np.ndarray
    is_upload: np.ndarray
    is_dormant: np.ndarray

    @classmethod
    def of(cls, arrived: np.ndarray, clicks: np.ndarray, logged: int) -> "Arrivals":
        """Judges the items of a live catalogue.

        Args:
            arrived: The Unix time at which each item was first described. NaN if that was before
                training, or never.
            clicks: The learned clicks of the first items, which are the network's.
            logged: How many of the items the log knows. They come before the others.
        """
        codes = np.arange(len(arrived))
        is_unclicked = np.pad(clicks == 0, (0, len(arrived) - len(clicks)), constant_values=True)
        is_judged = is_unclicked & (~np.isnan(arrived) | (codes >= logged))
        established = np.count_nonzero(clicks) or len(clicks)
        limit = np.clip(MAX_LAUNCH_SHARE * established, *LAUNCH_BOUNDS)
        is_upload = np.zeros(len(arrived), bool)
        is_upload[is_judged] = _company(np.nan_to_num(arrived[is_judged])) > limit
        times = np.where(is_judged & ~is_upload, arrived, np.nan)
        is_upload &= codes >= logged
        return cls(times, is_upload, is_upload & (np.count_nonzero(is_upload) > LAUNCH_BOUNDS[1]))


def _company(times: np.ndarray) -> np.ndarray:
    """Counts for each item those that came within an hour of it, as an upload may come in parts.

    Much larger writes don't count, so that a product is news even on the heels of an upload.
    """
    writes, write_of_item, sizes = np.unique(times, return_inverse=True, return_counts=True)
    first = writes.searchsorted(writes - HOUR)
    last = writes.searchsorted(writes + HOUR, side="right")
    magnitudes = np.log10(sizes).astype(int)
    company = np.zeros(len(writes), np.int64)
    for magnitude in np.unique(magnitudes):
        totals = np.append(0, np.cumsum(sizes * (magnitudes <= magnitude)))
        company = np.where(magnitudes == magnitude, totals[last] - totals[first], company)
    return company[write_of_item]
