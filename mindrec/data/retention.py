"""How long a model keeps what it was told, and which of a log's events are due to leave it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mindrec.data.clock import DAY, LONG_AGO, LONG_GAP_DAYS, Clock, parse_duration
from mindrec.data.sequences import UNTIMED, Sequences
from mindrec.errors import ConfigError

FOREVER = "forever"
# So many of a user's newest events stay however old they are, until the user counts as gone.
NEWEST_EVENTS = 100
# An account counts as gone after so many times the retention of events.
ABSENCE_FACTOR = 3
# Where a log's events have no ages, a history is cut to so many events.
MAX_EVENTS_PER_USER = 2000


class Retention(NamedTuple):
    """How many days each kind of data is kept, on the model's clock. Infinity is for ever.

    Attributes:
        events: In the model's memory. Older events move to the folder's archive.
        impressions: In the model's memory. Older ones are deleted.
        visitors: After its last event, a visitor loses its id.
        archive: Anywhere. Older events are deleted.
    """

    events: float = 400
    impressions: float = 14
    visitors: float = 730
    archive: float = math.inf

    def changed(self, durations: Mapping[str, str]) -> "Retention":
        """Returns the retention with some values replaced by texts such as "90d" or "forever"."""
        return self._replace(**{name: _days(text, name) for name, text in durations.items()})

    def deletion_time(self, clock: Clock, now: float) -> float | None:
        """Returns the time up to which events are deleted, if any are."""
        if clock.day is None or self.archive == math.inf:
            return None
        return max(now - self.archive * clock.day, LONG_AGO / 2)

    def written(self) -> dict[str, str]:
        """Returns each value as the text that `changed` takes."""
        values = self._asdict().items()
        return {name: FOREVER if days == math.inf else f"{days:.9g}d" for name, days in values}


def checked_durations(given: Mapping[str, str | None], clock: Clock | None) -> dict[str, str]:
    """Returns the durations that are given, and refuses any that a log's clock can't measure."""
    durations = {name: text for name, text in given.items() if text is not None}
    for name, text in durations.items():
        if _days(text, name) < math.inf and clock is not None:
            clock.duration(text, f"the retention of {name}")
    return durations


def _days(text: str, name: str) -> float:
    if isinstance(text, str) and text.strip().lower() == FOREVER:
        return math.inf
    option = f'the retention of {name}, unless it is "{FOREVER}",'
    days = parse_duration(text, option) / DAY
    # This also catches 6m that is meant for months.
    if days < 1:
        raise ConfigError(f"the retention of {name} must be at least 1d, not {text}")
    return days


def old_events(
    histories: Sequences, are_visitors: np.ndarray, retention: Retention, day: float, now: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns which events a retention lets go, and which users count as gone.

    Args:
        histories: A row for each user.
        are_visitors: Which of those are visitors.
        day: The ticks in a day.
        now: The time that the log's clock has reached.
    """
    times = known_times(histories, now)
    days = retention.events
    ages = np.array([days, max(days, retention.visitors), ABSENCE_FACTOR * days])
    horizon, visitors_horizon, accounts_horizon = _times_ago(times, ages, day, now)
    is_old = times <= horizon
    is_gone = np.zeros(len(histories), bool)
    if not is_old.any():
        return is_old, is_gone
    users = np.flatnonzero(histories.lengths)
    last = times[histories.offsets[users + 1] - 1]
    is_gone[users] = last <= np.where(are_visitors[users], visitors_horizon, accounts_horizon)
    return is_old & (beyond_newest(histories, NEWEST_EVENTS) | is_gone[histories.rows()]), is_gone


def were_retired(held: Sequences, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Returns which events are older than a history that is cut to `MAX_EVENTS_PER_USER`.

    Args:
        held: The histories of the events' users.
        rows: Each event's row in `held`.
    """
    is_full = (held.lengths >= MAX_EVENTS_PER_USER)[rows]
    is_older = np.zeros(len(rows), bool)
    is_older[is_full] = times[is_full] < np.asarray(held.times)[held.offsets[rows[is_full]]]
    return is_older


def beyond_newest(histories: Sequences, count: int) -> np.ndarray:
    """Returns which events are not among their user's newest so many. A basket is never cut."""
    if histories.lengths.max(initial=0) <= count:
        return np.zeros(histories.event_count, bool)
    ends_basket = np.append(~histories.tied()[1:], True)
    basket_ages = histories.ages()[ends_basket]
    return basket_ages[ends_basket.cumsum() - ends_basket] >= count


def known_only_by_id(events: Sequences) -> np.ndarray:
    """Returns which events have an id and no time. Once gone, they could be counted again."""
    if events.id_hashes is None:
        return np.zeros(events.event_count, bool)
    return events.marked(UNTIMED) & (events.id_hashes != 0)


def known_times(events: Sequences, now: float) -> np.ndarray:
    """Returns the events' times. Those from before the log had any get its first time."""
    times = np.asarray(events.times)
    is_known = times > LONG_AGO
    if is_known.all():
        return times
    return np.where(is_known, times, times.min(where=is_known, initial=now))


def _times_ago(times: np.ndarray, days: np.ndarray, day: float, now: float) -> np.ndarray:
    """Returns the times so many days before `now`, or minus infinity if the log began later.

    A pause counts for `LONG_GAP_DAYS` at most, so a log that goes on after years is not emptied.
    """
    if not len(times) or float(now) - float(times.min()) < days.min() * day:
        return np.full(len(days), -np.inf)
    moments = np.append(np.unique(times[times < now] // day) * float(day), now)[::-1]
    ages = np.append(0, np.minimum(-np.diff(moments) / day, LONG_GAP_DAYS).cumsum())
    return np.interp(days, ages, moments, right=-np.inf)
