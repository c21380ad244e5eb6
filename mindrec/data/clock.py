"""`Clock`: what a log's times mean, what time it is, and which times are believed.

Nothing else in mindrec compares an event's time with the real time.
"""

import re
import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from mindrec.data.column_types import TIME, read_as, unread
from mindrec.data.events import moments_of
from mindrec.data.times import Time, latest, unix_nanoseconds, unix_unit
from mindrec.errors import ConfigError, DataError, quote_values
from mindrec.limits import require_choice

# The time of events that a model held before it was given any times.
LONG_AGO = -(2**63)
DAY = 86_400  # seconds
# The units that numeric times may have, and how many of each make a day.
TIME_UNITS = {
    "ns": DAY * 10**9,
    "us": DAY * 10**6,
    "ms": DAY * 10**3,
    "s": DAY,
    "m": 24 * 60,
    "h": 24,
    "d": 1,
}
_DURATION_UNITS = {"s": 1, "m": 60, "h": 3600, "d": DAY, "w": 7 * DAY}
_LATEST = 2**63 - 1

# A log whose newest event is older than this is history, and the real time says nothing about it.
CURRENT_DAYS = 30
# An event may be dated so many seconds after its arrival, as no two machines' clocks agree.
TOLERANCE_SECONDS = 5
# No time zone is further ahead of UTC.
ZONE_SECONDS = 14 * 3600
# A frame is in local time if this share of its last day's users are ahead of the real time.
LOCAL_TIME_SHARE = 0.05

# A time is confirmed once so many users have events after it, or at most so many seconds before.
WITNESSES = 3
WITNESS_SECONDS = 600
# In a quiet log they may be so many of its usual gaps before, as a pause of that length is normal.
WITNESS_GAPS = 5

# A gap between consecutive events is long if it exceeds both this share of the log before it, and
# this many days. Where the unit is unknown, it must exceed the whole log before it.
LONG_GAP_SHARE = 0.25
LONG_GAP_DAYS = 7
# So many users must have events after a long gap before it counts as a real pause in the log.
PAUSE_USERS = 10
# Fewer timed events than this say too little about how long a gap may be.
MIN_EVENTS_TO_JUDGE = 100
# A time in the next finer unit is 1,000 times too large. No real pause is half as long as that.
WRONG_UNIT_RATIO = 500


def parse_duration(text: object, name: str) -> float:
    """Returns the seconds in a duration such as "30m" or "14d". `name` is the option it is for."""
    pattern = r"(\d{1,9}(?:\.\d{1,9})?) ?([smhdw])"
    match = re.fullmatch(pattern, text.strip()) if isinstance(text, str) else None
    if not match:
        raise ConfigError(
            f"{name} needs a duration such as 30m, 12h or 14d (a number, then s, m for minutes, "
            f"h, d or w), not {text!r:.60}"
        )
    return float(match[1]) * _DURATION_UNITS[match[2]]


class UserTimes(NamedTuple):
    """The user code and the time, in ticks, of each of some events."""

    users: np.ndarray
    times: np.ndarray

    def keep(self, rows: np.ndarray) -> "UserTimes":
        return UserTimes(self.users[rows], self.times[rows])

    def joined(self, other: "UserTimes") -> "UserTimes":
        return UserTimes(*map(np.concatenate, zip(self, other, strict=True)))


class Past(NamedTuple):
    """What a log knows that bears on the times of new events.

    Attributes:
        newest: The time that the clock has reached.
        start: When the log begins, or None if it has too few timed events.
        users: How many users it has.
        window: Its `Clock.witness_window`.
        witnesses: Its latest events, as `Clock.confirmed` returned them.
        doubted: Its events that were dated after `newest` and not believed.
    """

    newest: float
    start: float | None
    users: int
    window: float
    witnesses: UserTimes
    doubted: UserTimes


class Judgement(NamedTuple):
    """What `Clock.judge` makes of new events.

    Attributes:
        clock: The clock from now on.
        newest: The time that it has reached.
        witnesses: The latest events, for the next `Past`.
        is_believed: Which of the events keep their own times.
        times: The time at which each event counts.
    """

    clock: "Clock"
    newest: float
    witnesses: UserTimes
    is_believed: np.ndarray
    times: np.ndarray


class Clock(NamedTuple):
    """How a model's times are stored. One unit of a stored time is called a tick.

    Attributes:
        kind: "none", "numbers" or "dates".
        unit: For dates, which are counted from 1970 in UTC: "ns" or "us".
        time_unit: For numbers: one of `TIME_UNITS`, or None if it is unknown.
        is_unix: For numbers: whether they count from 1970.
        is_local: Whether the log has run ahead of the real time, as one in local time does.
    """

    kind: str = "none"
    unit: str = "ns"
    time_unit: str | None = None
    is_unix: bool = False
    is_local: bool = False

    # Units.

    @classmethod
    def of(cls, events: pd.DataFrame, time_unit: str | None = None) -> "Clock":
        """Chooses a clock that can hold the times of a checked frame of events."""
        return cls.for_times(None if events.empty else moments_of(events), time_unit)

    @classmethod
    def for_times(cls, times: np.ndarray | None, time_unit: str | None = None) -> "Clock":
        """Chooses a clock that can hold these dates, durations or numbers."""
        # Live events come as objects, and never choose a model's clock.
        dtype_kind = None if times is None or times.dtype == object else times.dtype.kind
        if time_unit is not None:
            require_choice("time_unit", time_unit, TIME_UNITS)
            if dtype_kind in (None, "M", "m"):
                raise ConfigError(
                    "time_unit says what numeric timestamps count, and these events have no "
                    "numeric timestamps: leave it out"
                )
        if dtype_kind is None:
            return cls()
        if dtype_kind != "M":
            return cls("numbers", time_unit="ns" if dtype_kind == "m" else time_unit)
        try:
            pd.DatetimeIndex(times).as_unit("ns")
        except pd.errors.OutOfBoundsDatetime:  # nanoseconds only reach from 1677 to 2262
            return cls("dates", "us")
        return cls("dates")

    def recognising(self, example: float) -> "Clock":
        """Returns this clock as a Unix clock if `example`, one of its times, looks like one."""
        if self.kind != "numbers" or self.is_unix:
            return self
        unit = unix_unit(example)
        if unit is None or self.time_unit not in (None, unit):
            return self
        return self._replace(time_unit=unit, is_unix=True)

    @property
    def day(self) -> int | None:
        """The ticks in a day, or None if the unit is unknown."""
        unit = self.unit if self.kind == "dates" else self.time_unit
        return None if unit is None else TIME_UNITS[unit]

    @property
    def counts_from_1970(self) -> bool:
        return self.kind == "dates" or self.is_unix

    def ticks(self, seconds: int) -> float:
        """Converts seconds to ticks, exactly if they are a whole number of ticks."""
        assert self.day is not None
        whole, rest = divmod(seconds * self.day, DAY)
        return seconds * self.day / DAY if rest else whole

    def duration(self, text: object, name: str) -> float:
        """Returns the ticks in a duration such as "2d". `name` is the option it is for."""
        seconds = parse_duration(text, name)
        if self.kind == "none":
            raise ConfigError(f"{name} can't use the duration {text}: the model's log has no times")
        if self.day is None:
            raise ConfigError(
                f"{name} can't use the duration {text}: the model's times are numbers of an "
                "unknown unit. Fit it with time_unit= (--time-unit), such as s for seconds"
            )
        return seconds * self.day / DAY

    # Reading and writing times.

    def written(self, ticks: float | None) -> Time:
        """Converts ticks to the form that the store keeps."""
        if self.kind == "none" or ticks is None or ticks == LONG_AGO:
            return None
        return pd.Timestamp(ticks, unit=self.unit).isoformat() if self.kind == "dates" else ticks

    def show(self, ticks: float) -> str:
        """Writes a stored time as a user would."""
        if self.kind != "dates":
            return str(ticks)
        if ticks >= _LATEST - 1000:
            return "a date after 2262"
        return str(pd.Timestamp(ticks, unit=self.unit))

    def read(self, events: pd.DataFrame) -> np.ndarray | None:
        """Returns a frame's times in ticks, or None if it has no times of this kind."""
        return self.read_times(moments_of(events))[0]

    def read_times(self, times: np.ndarray | None) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Reads the `times` of an `Events` table.

        Returns:
            The times of this clock's kind in ticks, or None if there are none; and which rows
            those are, or None unless only some are.
        """
        if self.kind == "none" or times is None:
            return None, None
        is_timed = None
        if times.dtype == object:
            types = str if self.kind == "dates" else int | float
            is_timed = np.array([isinstance(value, types) for value in times], bool)
            if not is_timed.any():
                return None, None
            times = np.array(times[is_timed].tolist(), "M8[us]" if self.kind == "dates" else None)
            is_timed = None if is_timed.all() else is_timed
        if (times.dtype.kind == "M") != (self.kind == "dates"):
            return None, None
        if self.kind == "numbers":
            if self.is_unix and self.time_unit == "ns" and times.dtype.kind == "f":
                # One float would turn the log's times into floats, which can't hold nanoseconds.
                times = times.clip(-9e18, 9e18).astype(np.int64)
            return times.view(np.int64) if times.dtype.kind == "m" else times, is_timed
        unit = self.unit if times.dtype == "M8[ns]" else "us"
        dates = times.astype(f"M8[{unit}]", copy=False).view(np.int64)
        return self._in_own_unit(dates, unit), is_timed

    def read_attribute(self, values: pa.Array, name: str) -> np.ndarray:
        """Returns an attribute's dates, text or numbers as float64 ticks, NaN where empty.

        Raises:
            DataError: If a cell is not a time, or the times can't be placed on this clock.
        """
        if values.null_count == len(values):
            return np.full(len(values), np.nan)
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
            # A file of features gives whole numbers as text, since they are usually categories.
            with suppress(pa.ArrowInvalid):
                numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
                if unix_unit(np.nanmedian(numbers)) or not self.counts_from_1970:
                    values = pa.array(numbers)
        if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
            numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            unit = unix_unit(np.nanmedian(numbers))
            if self.kind == "numbers" and not (self.is_unix and unit):
                return numbers
            if unit is None:
                raise DataError(f"{name} holds numbers that are not Unix times: write it as dates")
            days = numbers / TIME_UNITS[unit]
        else:
            days = _days_since_1970(values, name)
        if self.day is None or not self.counts_from_1970:
            raise DataError(
                f"{name} holds dates, and the model's times are neither dates nor Unix times: "
                "write it as the log writes its times"
            )
        return days * self.day

    # What time it is.

    def wall(self) -> int | None:
        """Returns the real time in ticks, or None if the times are not tied to the calendar."""
        if self.day is None or not self.counts_from_1970:
            return None
        return time.time_ns() * self.day // TIME_UNITS["ns"]

    def is_current(self, newest: float) -> bool:
        """Tells whether a log that ends at `newest` goes on in real time."""
        wall = self.wall()
        return wall is not None and wall - newest < self.ticks(CURRENT_DAYS * DAY)

    def present(self, newest: float) -> int | None:
        """Returns the real time, if that is the present of a log that ends at `newest`.

        It is not for an old log, whose every trend would decay to nothing, nor for one that is
        ahead of it. There the present is `newest` itself.
        """
        wall = self.wall()
        if wall is None or not self.is_current(newest):
            return None
        return wall if newest <= wall + self.ticks(WITNESS_SECONDS) else None

    def erasure_time(self, newest: float | None) -> Time:
        """Returns the time up to which `forget` erases, for a log that ends at `newest`.

        For a current log that is the present, since the user's events after the last update will
        still arrive in the next file. For a log in local time it is the present of any zone.
        """
        if newest is None or not self.is_current(newest):
            return self.written(newest)
        is_ahead = self.is_local or self.present(newest) is None
        now = pd.Timestamp(time.time_ns()) + pd.Timedelta(seconds=ZONE_SECONDS * is_ahead)
        return latest([now.isoformat(), self.written(newest)])

    # Which times are believed.

    def is_possible(self, moment: Time, newest: float = LONG_AGO) -> bool:
        """Tells whether a time is at most a day past both the real time and `newest`.

        A later one is no clock that runs fast and no time zone, but a wrong year or unit.
        """
        if moment is None or not self.counts_from_1970 or self.day is None:
            return True
        is_ticks = self.kind == "numbers" and not isinstance(moment, str)
        unix = moment * (TIME_UNITS["ns"] // self.day) if is_ticks else unix_nanoseconds(moment)
        if unix is None:
            return True
        end = unix_nanoseconds(self.written(newest)) or 0
        return float(unix) <= max(time.time_ns(), end) + TIME_UNITS["ns"]

    def until_now(self, events: UserTimes) -> UserTimes:
        """Returns the events that are not dated after the real time, unless the log is too."""
        wall = self.wall()
        if wall is None or self.is_local:
            return events
        return events.keep(events.times <= wall + self.ticks(TOLERANCE_SECONDS))

    def may_follow_gap(self, events: UserTimes, newest: float) -> bool:
        """Tells whether any of the events may be a long gap after `newest`."""
        least = 0 if self.day is None else self.ticks(LONG_GAP_DAYS * DAY)
        return events.times.max().item() - newest > least

    def judge(self, past: Past, events: UserTimes, arrivals: np.ndarray | None) -> Judgement:
        """Decides which of some new events keep their times, and how far they move the clock.

        An event is not believed if it is dated after its arrival, or after a long gap that too
        few users confirm. A believed one moves the clock only once it is confirmed, by its arrival
        or by other users, so that one device with a fast clock ages nobody's trends.

        Args:
            past: What the log knows.
            events: The new events that have times.
            arrivals: When the store took each, in Unix seconds. None if they came in a frame.
        """
        start = past.start
        end = past.newest
        if end == LONG_AGO:
            # These are the log's first times. The older half is trusted, and judges the rest.
            start = start_of(events.times, MIN_EVENTS_TO_JUDGE)
            end = np.quantile(events.times, 0.5, method="lower").item()
        clock: Clock = self.recognising(end)
        window = clock.witness_window(events.times) if past.newest == LONG_AGO else past.window
        arrived = clock.arrival_ticks(arrivals)
        is_believed = events.times <= clock._end_of_pause(past, start, end, events)
        if arrived is not None:
            is_early = events.times > arrived + clock.ticks(TOLERANCE_SECONDS)
            if arrivals is None and clock._is_in_local_time(events, is_believed, past.users):
                clock = clock._replace(is_local=True)
            if not clock.is_local:
                is_believed &= ~is_early

        believed = events if is_believed.all() else events.keep(is_believed)
        witnesses = past.witnesses.joined(believed)
        # The events that were doubted until these confirmed a pause are witnesses too.
        last = believed.times.max(initial=LONG_AGO)
        witnesses = witnesses.joined(past.doubted.keep(past.doubted.times <= last))
        newest, witnesses = clock.confirmed(witnesses, past.users, window, past.newest)
        if arrived is not None:
            # The real time is a witness of what has only just happened.
            is_fresh = np.abs(events.times - arrived) <= clock.ticks(WITNESS_SECONDS)
            newest = max([newest, *events.times[is_fresh & is_believed].tolist()])
        if newest == LONG_AGO:
            newest = end

        times = events.times
        if not is_believed.all():
            instead: np.ndarray | float = newest
            if arrived is not None and clock.present(newest) is not None:
                instead = np.minimum(arrived, times)
            times = np.where(is_believed, times, instead).astype(times.dtype)
        return Judgement(clock, newest, witnesses, is_believed, times)

    def witness_window(self, times: np.ndarray) -> float:
        """Returns how far past its witnesses a time is still confirmed.

        Args:
            times: The times of the log's events, user by user.
        """
        if self.day is None:
            return 0
        is_known = times > LONG_AGO
        is_known[1:] &= times[1:] != times[:-1]  # a basket counts once
        known = times[is_known]
        if len(known) < MIN_EVENTS_TO_JUDGE:
            return self.ticks(WITNESS_SECONDS)
        # The usual gap is that of the newer half, without the very newest, which may be wrong.
        first, last = np.quantile(_sample(known), [0.5, 0.95], method="lower").tolist()
        usual_gap = (last - first) / (0.45 * len(known))
        return max(self.ticks(WITNESS_SECONDS), int(WITNESS_GAPS * usual_gap))

    def confirmed(
        self, events: UserTimes, users: int, window: float, newest: float = LONG_AGO
    ) -> tuple[float, UserTimes]:
        """Returns the latest time of these events that enough users confirm, or `newest` if later.

        More events can only confirm more, so the result does not depend on their order or on how
        they were batched. Where the unit is unknown, every time counts as confirmed.

        Args:
            events: Believed events.
            users: How many users the log has.
            window: Its `witness_window`.
            newest: The time that is confirmed already.

        Returns:
            That time, and those of the events that can still help to confirm a later one.
        """
        is_other = np.ones(len(events.times), bool)
        leaders: list[int] = []  # the last event of each of the latest users
        while len(leaders) < WITNESSES and is_other.any():
            last = events.times.max(where=is_other, initial=events.times.min())
            leaders.append(int((is_other & (events.times == last)).argmax()))
            is_other &= events.users != events.users[leaders[-1]]
        needed = 1 if self.day is None else _at_most_half(WITNESSES, users)
        if leaders and (len(leaders) >= needed or newest == LONG_AGO):
            limit = events.times[leaders[:needed][-1]].item() + window
            newest = max(newest, events.times[events.times <= limit].max().item())
        is_kept = events.times > newest
        is_kept[leaders] = True
        return newest, events.keep(is_kept)

    def arrival_ticks(self, arrivals: np.ndarray | None) -> np.ndarray | int | None:
        """Returns when events arrived, by default now. None if the times are not real ones."""
        wall = self.wall()
        if wall is None or arrivals is None:
            return wall
        return (arrivals * self.ticks(1)).astype(np.int64)

    def _is_in_local_time(self, events: UserTimes, is_believed: np.ndarray, users: int) -> bool:
        """Tells whether more of a frame's users are ahead of the real time than fast clocks are."""
        wall = self.wall() or 0
        is_ahead = is_believed & (events.times > wall + self.ticks(WITNESS_SECONDS))
        if not is_ahead.any():
            return False
        recent_users = len(np.unique(events.users[events.times > wall - self.ticks(DAY)]))
        needed = max(_at_most_half(PAUSE_USERS, users), LOCAL_TIME_SHARE * recent_users)
        return len(np.unique(events.users[is_ahead])) >= needed

    def _end_of_pause(
        self, past: Past, start: float | None, end: float, events: UserTimes
    ) -> float:
        """Returns the last time before any long gap after `end` that too few users confirm."""
        later = events.keep(events.times > end)
        if not len(later.times):
            return end
        if start is None:
            if self.day is None:
                return later.times.max().item()
            start = end
        needed = _at_most_half(PAUSE_USERS, past.users)
        limit = self.last_plausible(start, end, later.times, later.users, needed)
        # After a real pause, live events come one by one. Those that were doubted so far count
        # towards confirming it, unless no number of users could.
        if limit < later.times.max() and len(past.doubted.times):
            possible = self.last_plausible(start, end, later.times, later.users, 1)
            if possible > limit:
                both = later.joined(past.doubted)
                limit = self.last_plausible(start, end, both.times, both.users, needed)
        return limit

    def last_plausible(
        self, start: float, end: float, times: np.ndarray, users: np.ndarray, needed_users: int
    ) -> float:
        """Returns the newest of `times` to which the clock may move, or `end` if there is none.

        The events after a long gap are believed only if enough users have them, which tells a
        real pause from a few wrong rows. Two kinds of gap are never believed: one that jumps to
        more than a day past the wall clock, and one as large as a wrong unit would cause.

        Args:
            start: The time at which the log begins.
            end: The newest time that is already trusted.
            times: Later times, in any order.
            users: The user of each of those.
            needed_users: How many distinct users confirm a pause.
        """
        order = np.argsort(times)
        after = times[order].astype(np.float64)
        before = np.concatenate([[float(end)], after[:-1]])
        gaps = after - before
        spans = before - float(start)
        if self.day is None:
            is_long = (gaps > spans) & (spans > 0)
        else:
            is_long = gaps > np.maximum(LONG_GAP_SHARE * spans, float(LONG_GAP_DAYS * self.day))
        scales = np.maximum(spans, np.abs(before))
        is_impossible = is_long & (spans > 0) & (gaps > WRONG_UNIT_RATIO * scales)
        now = self.wall()
        if now is not None and self.day is not None:
            tomorrow = float(now + self.day)
            is_impossible |= (before <= tomorrow) & (after > tomorrow) & (gaps > self.day)

        # Drop the stretches between long gaps from the newest back, until one is confirmed.
        count = int(is_impossible.argmax()) if is_impossible.any() else len(times)
        for first in np.flatnonzero(is_long[:count])[::-1]:
            if len(np.unique(users[order[first:count]])) >= needed_users:
                break
            count = first
        return times[order[count - 1]].item() if count else end

    def _in_own_unit(self, dates: np.ndarray, unit: str) -> np.ndarray:
        """Converts dates to ticks. Those that nanoseconds can't reach get the nearest they can."""
        if unit == self.unit:
            return dates
        return dates.clip(-(_LATEST // 1000), _LATEST // 1000) * 1000


def start_of(times: np.ndarray | None, least_events: int = 1) -> float | None:
    """Returns the oldest time but for a thousandth, so that a wrong date can't stretch the log."""
    known = None if times is None else times[times > LONG_AGO]
    if known is None or len(known) < least_events:
        return None
    return float(np.quantile(_sample(known), 0.001, method="lower"))


def _sample(times: np.ndarray) -> np.ndarray:
    """Returns at most a million of the times, which is plenty for a quantile."""
    return times[:: 1 + len(times) // 10**6]


def _at_most_half(wanted: int, users: int) -> int:
    """Returns how many users must agree: fewer than `wanted`, in a log that has hardly more."""
    return max(1, min(wanted, (users + 1) // 2))


def _days_since_1970(values: pa.Array, name: str) -> np.ndarray:
    """Reads Arrow dates or text, with NaN for empty cells. Dates without a zone are UTC."""
    dates = read_as(values, TIME)
    if unreadable := values.filter(unread(values, dates))[:4].to_pylist():
        raise DataError(
            f"{name} must hold times such as 2024-03-01 12:00, not {quote_values(unreadable, 3)}"
        )
    moments = dates.to_numpy(zero_copy_only=False)
    return (moments - np.datetime64(0, "s")) / np.timedelta64(1, "D")
