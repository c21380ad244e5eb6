"""Splits users and visitors between the main model and a challenger, for an A/B test."""

import hashlib
from typing import NamedTuple

from mindrec.data.ids import visitor_token
from mindrec.data.placements import CHALLENGER, MAIN
from mindrec.serving.live_model import LiveModel
from mindrec.storage.facts import hold_challenger


class Challenger(NamedTuple):
    """A second model, the share of users that it answers, and the seed that chooses them.

    `source` is its version or its folder, in words that are the same on every server.
    """

    live: LiveModel
    source: str
    share: float
    seed: int = 0

    @property
    def name(self) -> str:
        """What stands for it in the recorded lists. A new `fit` in its folder is another test."""
        fit_id = self.live.engine.notes.fit_id
        return f"{self.source} (fit {fit_id[:8]})" if fit_id else self.source

    def hold(self) -> None:
        """Tells the store that this version is in use, so that it is kept and `forget` finds it."""
        hold_challenger(self.live.store, self.live.folder, self.live.engine.notes.version)


class Arm(NamedTuple):
    """One side of an A/B test. `share` is the share of all users that it is meant to get."""

    name: str
    live: LiveModel
    share: float


class Arms:
    """The main arm, and the challenger's if there is one."""

    def __init__(self, live: LiveModel, challenger: Challenger | None) -> None:
        self._challenger = challenger
        self.main = Arm(MAIN, live, 1.0 if challenger is None else 1 - challenger.share)
        self.all = [self.main]
        if challenger is not None:
            self.all.append(Arm(CHALLENGER, challenger.live, challenger.share))

    def of(self, user: object, visitor: object = None) -> Arm:
        """Returns the arm of a user or a visitor. A request with neither gets the main one.

        A visitor decides where there is one, so that a login doesn't change the arm.
        """
        if self._challenger is None or (user is None and visitor is None):
            return self.main
        position = position_of(self.unit(user, visitor), self._challenger.seed)
        return self.all[1] if position < self.all[1].share else self.main

    def unit(self, user: object, visitor: object) -> str:
        """Returns the text by which a test assigns someone: the visitor's, or else the user's."""
        return self.spelling(user) if visitor is None else visitor_token(visitor)

    def spelling(self, user: object) -> str:
        """Returns the one text that stands for a user, whether sent as a number or as text."""
        return self.main.live.engine.interactions.users.spelling(user)


def position_of(user: str, seed: int) -> float:
    """Hashes a user to a number from 0 to 1, which is the same on every machine.

    The challenger gets the users below its share, so raising the share moves none of them back.
    """
    digest = hashlib.sha256(f"{seed}:{user}".encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48
