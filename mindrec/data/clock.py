"""What a model's times mean."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mindrec.data.events import times_of

# The time of events that a model held before it was given any times.
LONG_AGO = -(2**63)
_TICKS_PER_DAY = {"ns": 86_400 * 10**9, "us": 86_400 * 10**6}


class Clock(NamedTuple):
    """`kind` is "none", "numbers" or "dates". Dates are UTC, counted in `unit` from 1970."""

    kind: str = "none"
    unit: str = "ns"

    @classmethod
    def of(cls, events: pd.DataFrame) -> "Clock":
        if "timestamp" not in events or events.empty:
            return cls()
        if events["timestamp"].dtype.kind != "M":
            return cls("numbers")
        # Nanoseconds only reach from 1677 to 2262.
        return cls("dates") if cls("dates").read(events) is not None else cls("dates", "us")

    def read(self, events: pd.DataFrame) -> np.ndarray | None:
        """The events' times on this clock, or None if they have none that fit it."""
        if self.kind == "none" or "timestamp" not in events:
            return None
        times = events["timestamp"]
        if (times.dtype.kind == "M") != (self.kind == "dates"):
            return None
        if self.kind == "numbers":
            return times_of(events)
        try:
            return times.dt.as_unit(self.unit).astype(np.int64).to_numpy()
        except pd.errors.OutOfBoundsDatetime:
            return None

    def show(self, time: float) -> str:
        """A stored time as a user would write it."""
        return str(pd.Timestamp(time, unit=self.unit) if self.kind == "dates" else time)

    @property
    def day(self) -> int | None:
        """The length of a day, which bare numbers can't tell."""
        return _TICKS_PER_DAY[self.unit] if self.kind == "dates" else None
