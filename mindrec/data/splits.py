"""Holding events out for evaluation."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow as pa

from mindrec.data.dates import read_dates
from mindrec.data.events import (
    as_events,
    chosen_kinds,
    history_order,
    kinds_of,
    negative_kinds,
    time_order,
    times_of,
    with_linked_users,
)
from mindrec.data.ids import Vocabulary
from mindrec.errors import ConfigError, DataError, warn
from mindrec.limits import require_choice, require_number

SPLITS = ("last", "time", "user")
HISTORY_SHARE = 0.8
MAX_FOLDS = 100
BASKET_SAMPLE = 20_000  # users; enough to estimate a share to within one percentage point

Kinds = str | Iterable[str] | None
Moment = str | float | date | np.datetime64


@dataclass(frozen=True, eq=False)
class Holdout:
    """Held-out events to score a model on, as `split` returns them.

    Args:
        history: The events that a model is queried with: `user_id`, `item_id`, and optionally
            `timestamp` and `event`.
        targets: The events whose items it should retrieve, with the same columns.

    Raises:
        DataError: If a frame is empty, or lacks usable ids or times.
    """

    history: pd.DataFrame
    targets: pd.DataFrame

    def __post_init__(self) -> None:
        for name in ("history", "targets"):
            object.__setattr__(self, name, as_events(getattr(self, name), f"the holdout's {name}"))

    def users(self) -> Vocabulary:
        """Finds the users who can be scored: those with both a history and targets.

        Returns:
            Those users. `len()` counts them, and `.ids` is a pandas index of their ids.
        """
        ids = pd.Series(self.history["user_id"].unique())
        with_targets = Vocabulary(self.targets["user_id"].unique())
        return Vocabulary(ids[with_targets.codes(ids) >= 0])

    def sample(self, users: int, *, seed: int = 0) -> "Holdout":
        """Restricts the holdout to randomly chosen users, which makes scoring quicker.

        Args:
            users: The most users to keep.
            seed: Chooses the users.

        Returns:
            A holdout of those users, or this one if it has no more than `users`.

        Raises:
            ConfigError: If `users` is not a positive whole number.
        """
        require_number("users", users, 1, 10**12, whole=True)
        everyone = self.users()
        if len(everyone) <= users:
            return self
        codes = np.random.default_rng(seed).choice(len(everyone), users, replace=False)
        chosen = Vocabulary(everyone.ids[codes])
        return Holdout(of_users(self.history, chosen), of_users(self.targets, chosen))


def split(
    events: pd.DataFrame,
    by: str = "last",
    *,
    fraction: float = 0.1,
    seed: int = 0,
    at: Moment | None = None,
    target_events: Kinds = None,
    negative_events: Kinds = None,
) -> tuple[pd.DataFrame, Holdout]:
    """Divides events into a training frame and a `Holdout`.

    Args:
        events: Columns `user_id`, `item_id`, and optionally `timestamp` and `event`.
        by: "last" holds out the last click of each user who has at least two. "time" holds out the
            newest `fraction` of all events; equal timestamps stay on one side. "user" holds out
            `fraction` of the users, whose first 80% of clicks are the history and the rest the
            targets. That is ComiRec's split, but our NDCG is the standard one and can't be
            compared with figures from ComiRec's code, which builds its ideal list from the hits
            alone and so reports higher values.
        fraction: The share to hold out, for "time" and "user". Where no user has more than two
            clicks, "last" holds out the second click of only this share of the users, so that
            the other pairs can be trained on.
        seed: Chooses the users, where only some are held out.
        at: Split by time, and hold out the events from this moment on: a date such as
            "2011-12-01", or a number where the timestamps are numbers.
        target_events: Only events of these kinds are targets. "last" then holds out each user's
            last such event, and what the user did after it is on neither side.
        negative_events: Events of these kinds, such as "dislike", are never targets. By default
            they are those that `Recommender.fit` knows by their names.

    Returns:
        The events to train on, and the holdout. All frames keep the columns of `events`. Where
        those include `visitor_id`, `user_id` names each event's owner: the user that it is linked
        to, or else a token for its visitor.

    Raises:
        ConfigError: If an option is invalid, or names a kind that no event has.
        DataError: If the events are unusable, lack the times that the split needs, or leave no
            user with both a history and a target.
    """
    by = kind_of_split(by, at)
    require_number("fraction", fraction, 1e-6, 0.99)
    require_number("seed", seed, 0, 2**32 - 1, whole=True)
    events = with_linked_users(as_events(events))
    train, test = split_checked(events, by, fraction, seed, at, target_events, negative_events)
    share = share_in_last_basket(test) if by == "last" else 0
    if share > 0.5:
        warn(
            f"{share:.0%} of the last clicks share their timestamp with the click before, so row "
            "order decides what is held out: a time split is the fairer test"
        )
    return train, test


def rolling_splits(
    events: pd.DataFrame,
    folds: int,
    *,
    fraction: float = 0.1,
    at: Moment | None = None,
    target_events: Kinds = None,
    negative_events: Kinds = None,
) -> list[tuple[pd.DataFrame, Holdout]]:
    """Makes several splits by time, each tested on the period up to the next one's cut.

    The newest is `split(events, "time", ...)`. Each earlier period has about as many events.

    Args:
        events: Columns `user_id`, `item_id`, `timestamp`, and optionally `event`.
        folds: The number of splits, at most 100.
        fraction: The share of all events in the newest period.
        at: The moment at which the newest period starts, instead of `fraction`.
        target_events: Only events of these kinds are targets.
        negative_events: Events of these kinds are never targets, as for `split`.

    Returns:
        A training frame and a `Holdout` for each fold, oldest first.

    Raises:
        ConfigError: If an option is invalid, or names a kind that no event has.
        DataError: If the events are unusable, have no times, or are too few for so many periods.
    """
    require_number("folds", folds, 1, MAX_FOLDS, whole=True)
    events = as_events(events)
    kinds = chosen_kinds(target_events, kinds_of(events)[1])
    negative = negative_kinds(negative_events, kinds_of(events)[1])
    splits = [
        split(
            events, "time", fraction=fraction, at=at, target_events=kinds, negative_events=negative
        )
    ]
    period = len(events) - len(splits[0][0])
    while len(splits) < folds:
        earlier = splits[0][0]
        if period >= len(earlier):
            raise DataError(
                f"the log is too short for {folds} periods of {period:,} events and "
                "something to train on: use fewer folds, or hold out less"
            )
        share = period / len(earlier)
        splits.insert(0, split_checked(earlier, "time", share, 0, None, kinds, negative))
    return splits


def kind_of_split(by: str, at: object = None, folds: int = 1) -> str:
    """Returns the split to make. A moment to cut at, or several folds, imply one by time."""
    require_choice("split", by, SPLITS)
    if at is None and folds == 1:
        return by
    if by == "user":
        raise ConfigError("at and folds cut by time, so they can't be used with a split by user")
    return "time"


def split_checked(
    events: pd.DataFrame,
    by: str,
    fraction: float,
    seed: int,
    at: Moment | None,
    target_events: Kinds,
    negative_events: Kinds = None,
) -> tuple[pd.DataFrame, Holdout]:
    """Does the work of `split`, for arguments that are already checked, and warns of nothing."""
    users = pd.factorize(events["user_id"])[0]
    lengths = np.bincount(users)
    if lengths.max() < 2:
        raise DataError(
            "every user has a single click: at least one needs two, a history and a target"
        )
    names = kinds_of(events)[1]
    wanted = of_kinds(events, chosen_kinds(target_events, names))
    negative = negative_kinds(negative_events, names)
    if negative:
        wanted &= ~of_kinds(events, negative)
    if by == "time":
        trained = _before_share(events, fraction) if at is None else _before_moment(events, at)
        is_later = ~trained
    elif by == "last":
        is_later = _from_last_wanted(events, users, wanted)
        is_scored = np.bincount(users[is_later], minlength=len(lengths)) > 0
        if lengths.max() == 2 and is_scored.sum() > 1:
            # Holding out every second click would leave no pair to train on.
            is_later &= _held_users(is_scored, fraction, seed)[users]
        trained = ~is_later
    else:
        # Each event's position in its user's history.
        starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
        place = np.empty(len(users), np.int32)
        place[history_order(events, users)] = np.arange(len(users)) - starts
        trained = ~_held_users(lengths > 1, fraction, seed)[users]
        is_later = ~trained & (place >= (lengths * HISTORY_SHARE).astype(int)[users])
    is_target = is_later & wanted
    if not is_target.any():
        raise DataError(
            "no held-out event is of the kinds in target_events, and outside of negative_events: "
            "hold out more, or name other kinds"
        )
    has_target = np.bincount(users[is_target], minlength=len(lengths)) > 0
    is_history = ~is_later & has_target[users]
    if not is_history.any():
        raise DataError(
            "no user has clicks on both sides of the time cut: split by last click instead"
        )
    train = events[trained]
    history = train if np.array_equal(trained, is_history) else events[is_history]
    return train, Holdout(history, events[is_target])


def of_kinds(events: pd.DataFrame, kinds: tuple[str, ...]) -> np.ndarray:
    """Marks the events of these kinds, or all events if `kinds` is empty."""
    if not kinds:
        return np.ones(len(events), bool)
    places, names = kinds_of(events)
    return np.isin(places, [place for place, name in enumerate(names) if name in kinds])


def of_users(events: pd.DataFrame, users: Vocabulary) -> pd.DataFrame:
    """Keeps only the events of these users."""
    return events[users.codes(events["user_id"]) >= 0]


def without_kinds(events: pd.DataFrame, kinds: tuple[str, ...]) -> pd.DataFrame:
    """Drops the events of these kinds, such as a model's negative ones."""
    return events[~of_kinds(events, kinds)] if kinds else events


def share_in_last_basket(test: Holdout) -> float:
    """Returns the share of users whose first target is at the same time as their last click."""
    if "timestamp" not in test.history or "timestamp" not in test.targets:
        return 0.0
    firsts = test.targets.groupby("user_id")["timestamp"].min()
    firsts = firsts.sample(min(len(firsts), BASKET_SAMPLE), random_state=0)
    history = test.history[test.history["user_id"].isin(firsts.index)]
    lasts = history.groupby("user_id")["timestamp"].max().reindex(firsts.index)
    return float((lasts == firsts).mean())


def _from_last_wanted(events: pd.DataFrame, users: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Marks each user's last `wanted` event and all after it, unless it is their first event."""
    count = len(events)
    ranks = np.empty(count, np.int32)  # of all events, by time
    ranks[time_order(events)] = np.arange(count, dtype=np.int32)
    first = np.full(users.max() + 1, count, np.int32)
    last_wanted = np.zeros_like(first)
    np.minimum.at(first, users, ranks)
    np.maximum.at(last_wanted, users, ranks * wanted)
    return ranks >= np.where(last_wanted > first, last_wanted, count)[users]


def _require_times(events: pd.DataFrame) -> np.ndarray:
    times = times_of(events)
    if times is None:
        raise DataError(
            "a time split needs timestamps: name their column (time= or --time-col), "
            "or split by last"
        )
    return times


def _before_share(events: pd.DataFrame, fraction: float) -> np.ndarray:
    """Marks the events that come before the newest `fraction` of all events."""
    times = _require_times(events)
    place = min(len(times) - 1, round(len(times) * (1 - fraction)))
    cut = np.partition(times, place)[place]
    before = times < cut if cut > times.min() else times <= cut
    if before.all():
        raise DataError(
            "all events have the same timestamp, so there is no time to cut at: "
            "split by last instead"
        )
    return before


def _before_moment(events: pd.DataFrame, at: Moment) -> np.ndarray:
    """Marks the events that come before the moment `at`."""
    numbers = _require_times(events)
    times = events["timestamp"]
    are_dates = times.dtype.kind == "M"
    extent = f"the log runs from {times.min()} to {times.max()}"
    try:
        if are_dates:
            before = (times < _as_date(at, times)).to_numpy(bool)
        else:
            before = numbers < _as_number(at)
    except (ValueError, TypeError, OverflowError) as error:
        form = "a date such as 2011-12-01" if are_dates else "a number, as the timestamps are"
        raise ConfigError(f"at must be {form}, not {at!r}: {extent}") from error
    if before.all() or not before.any():
        raise DataError(f"a cut at {at} leaves no events on one side: {extent}")
    return before


def _as_date(at: object, times: pd.Series) -> pd.Timestamp:
    """Reads `at` in the time zone of `times`. Times without a zone count as UTC."""
    given = read_dates(pa.array([at])).to_arrow()[0].as_py() if isinstance(at, str) else at
    if not isinstance(given, date | np.datetime64):
        raise TypeError(at)
    moment = pd.Timestamp(given)
    return moment.tz_localize(times.dt.tz) if moment.tz is None else moment.tz_convert(times.dt.tz)


def _as_number(at: object) -> Real:
    number = pd.to_numeric(at) if isinstance(at, str) else at
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(at)
    return number


def _held_users(is_eligible: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Marks a random `fraction` of the users who have a click to hold out."""
    eligible = np.flatnonzero(is_eligible)
    if len(eligible) < 2:
        raise DataError("a split by user needs at least two users with two clicks each")
    count = min(len(eligible) - 1, max(1, round(len(eligible) * fraction)))
    held = np.zeros(len(is_eligible), bool)
    held[np.random.default_rng(seed).choice(eligible, count, replace=False)] = True
    return held
