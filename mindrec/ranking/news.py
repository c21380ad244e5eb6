"""The head start of an item that has just been launched."""

from typing import NamedTuple

import numpy as np

from mindrec.data.clock import DAY, Clock

NEWS_DAYS = 14  # a head start fades over this time
# If more items are new than this share of those with clicks, they share their head starts.
MAX_NEWS_SHARE = 0.125
RELATIVES = 3  # with more, their mean is too ordinary to reach the top of a list
# A full head start lifts this share of the ranking's penalty on items without any event.
LIFTED_SHARE = 0.8


class HeadStarts(NamedTuple):
    """Some items' places in a row of items, and the share that each borrows from its relatives."""

    places: np.ndarray
    shares: np.ndarray
    relatives: np.ndarray  # [places, RELATIVES]


class News:
    """The items that were launched since training, and have no learned click yet.

    A score is mostly made of counts, and such an item has had no chance to gain any. So for a
    while it borrows those of its relatives: the items with clicks whose vectors are nearest.

    Args:
        launched: The Unix time at which each item of the live catalogue was launched, or NaN.
        relatives: A row of `RELATIVES` codes for each launched item, in the order of their codes.
            It is -1 for an item that has no vector.
        established: How many items have clicks.
        clock: The log's clock.
    """

    def __init__(
        self, launched: np.ndarray, relatives: np.ndarray, established: int, clock: Clock
    ) -> None:
        self._launched = launched
        self._codes = np.flatnonzero(~np.isnan(launched))
        self._relatives = relatives
        self._clock = clock
        self._newest = float(np.nanmax(launched))
        rivals = np.count_nonzero(launched > self._newest - NEWS_DAYS * DAY)
        self._share = min(1.0, MAX_NEWS_SHARE * established / rivals)

    def days(self, items: np.ndarray, now: float) -> np.ndarray:
        """Return the days since each item's launch, or NaN. `now` is the time on the log's clock.

        On a log that is old or has no dates, the present is the time of the newest launch.
        """
        present = self._newest
        if self._clock.counts_from_1970:
            present = max(present, now / self._clock.ticks(1))
        return (present - self._launched[items]) / DAY

    def head_starts(self, items: np.ndarray, now: float) -> HeadStarts | None:
        """Return the head starts of those of these items that have one, or None if none has."""
        shares = self._share * (1 - self.days(items, now) / NEWS_DAYS)
        places = np.flatnonzero(shares > 0)
        relatives = self._relatives[self._codes.searchsorted(items[places])]
        has_relatives = relatives[:, 0] >= 0
        if not has_relatives.any():
            return None
        places = places[has_relatives]
        return HeadStarts(places, shares[places].astype(np.float32), relatives[has_relatives])
