"""Holding events out for evaluation."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mindrec.data.events import as_events, history_order, times_of
from mindrec.data.ids import Vocabulary
from mindrec.errors import DataError, MindrecWarning
from mindrec.limits import require_choice, require_number

SPLITS = ("last", "time", "user")
HISTORY_SHARE = 0.8


@dataclass(frozen=True, eq=False)
class Holdout:
    """Two events frames: the `history` to query a model with, and the `targets` that it should retrieve."""

    history: pd.DataFrame
    targets: pd.DataFrame

    def __post_init__(self) -> None:
        for name in ("history", "targets"):
            object.__setattr__(self, name, as_events(getattr(self, name), f"the holdout's {name}"))

    def users(self) -> Vocabulary:
        """The users who can be scored: those with both a history and targets."""
        ids = pd.Series(self.history["user_id"].unique())
        return Vocabulary(ids[Vocabulary(self.targets["user_id"].unique()).codes(ids) >= 0])

    def sample(self, users: int, *, seed: int = 0) -> "Holdout":
        """The same holdout for at most so many randomly chosen users."""
        require_number("users", users, 1, 10**12, whole=True)
        everyone = self.users()
        if len(everyone) <= users:
            return self
        chosen = Vocabulary(everyone.ids[np.random.default_rng(seed).choice(len(everyone), users, replace=False)])
        history, targets = (frame[chosen.codes(frame["user_id"]) >= 0] for frame in (self.history, self.targets))
        return Holdout(history, targets)


def split(
    events: pd.DataFrame, by: str = "last", *, fraction: float = 0.1, seed: int = 0
) -> tuple[pd.DataFrame, Holdout]:
    """Divide events into a training frame and a `Holdout`.

    Args:
        by: "last" holds out the last click of each user who has at least two. "time" holds out the newest
            `fraction` of all events; equal timestamps stay on one side. "user" holds out `fraction` of the
            users, whose first 80% of clicks are the history and the rest the targets.
        seed: Chooses the users for "user".
    """
    require_choice("split", by, SPLITS)
    require_number("fraction", fraction, 1e-6, 0.99)
    require_number("seed", seed, 0, 2**32 - 1, whole=True)
    events = as_events(events)
    users = pd.factorize(events["user_id"])[0]
    lengths = np.bincount(users)
    if lengths.max() < 2:
        raise DataError("every user has a single click: at least one needs two, a history and a target")
    if by == "time":
        trained = _before_cut(events, fraction)
        is_target = ~trained
    else:
        order = history_order(events, users)
        age = np.empty(len(users), np.int32)
        age[order] = np.repeat(np.cumsum(lengths) - 1, lengths) - np.arange(len(users))
        if by == "last":
            is_target = (age == 0) & (lengths > 1)[users]
            trained = ~is_target
            _warn_of_ties(events, order, np.cumsum(lengths)[lengths > 1] - 1)
        else:
            held = _held_users(lengths, fraction, seed)
            is_target = age < (held * (lengths - (lengths * HISTORY_SHARE).astype(int)))[users]
            trained = ~held[users]
    is_history = ~is_target & (np.bincount(users[is_target], minlength=len(lengths)) > 0)[users]
    if not is_history.any():
        raise DataError("no user has clicks on both sides of the time cut: split by last click instead")
    train = events[trained]
    history = train if np.array_equal(trained, is_history) else events[is_history]
    return train, Holdout(history, events[is_target])


def _before_cut(events: pd.DataFrame, fraction: float) -> np.ndarray:
    times = times_of(events)
    if times is None:
        raise DataError("a time split needs timestamps: name their column (time= or --time-col), or split by last")
    place = min(len(times) - 1, round(len(times) * (1 - fraction)))
    cut = np.partition(times, place)[place]
    before = times < cut if cut > times.min() else times <= cut
    if before.all():
        raise DataError("all events have the same timestamp, so there is no time to cut at: split by last instead")
    return before


def _held_users(lengths: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    eligible = np.flatnonzero(lengths > 1)
    if len(eligible) < 2:
        raise DataError("a split by user needs at least two users with two clicks each")
    count = min(len(eligible) - 1, max(1, round(len(eligible) * fraction)))
    held = np.zeros(len(lengths), bool)
    held[np.random.default_rng(seed).choice(eligible, count, replace=False)] = True
    return held


def _warn_of_ties(events: pd.DataFrame, order: np.ndarray, last: np.ndarray) -> None:
    times = times_of(events)
    if times is not None and (share := np.mean(times[order[last]] == times[order[last - 1]])) > 0.5:
        warnings.warn(
            f"{share:.0%} of the last clicks share their timestamp with the click before, so row order decides "
            "what is held out: a time split is the fairer test",
            MindrecWarning,
            stacklevel=3,
        )
