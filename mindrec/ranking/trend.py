"""How many users each item has had lately."""

from dataclasses import dataclass

import numpy as np

from mindrec.data.ledger import Ledger
from mindrec.data.sequences import Sequences
from mindrec.ranking.decay import Distinct, decayed

EVENTS_PER_BLOCK = 2_000_000


@dataclass(frozen=True, eq=False)
class Trend:
    """`users[item, n]` counts the item's users at the time `now`, each by their newest event, at half-life `n`."""

    half_lives: np.ndarray
    users: np.ndarray
    now: float

    @classmethod
    def of(cls, ledger: Ledger, half_lives: np.ndarray) -> "Trend":
        trend = cls(half_lives, np.zeros((len(ledger.items), len(half_lives))), ledger.newest)
        blocks = 1 + len(ledger.histories.items) // EVENTS_PER_BLOCK
        for rows in np.array_split(np.arange(len(ledger.users)), blocks):
            trend._count(ledger.histories.take(rows), 1)
        return trend

    def following(self, ledger: Ledger, before: Sequences, after: Sequences) -> "Trend":
        """For a ledger in which some users' histories have changed, at a cost that ignores the other users."""
        users = np.zeros((len(ledger.items), len(self.half_lives)))
        users[: len(self.users)] = self.users * decayed(np.array([self.now]), ledger.newest, self.half_lives)
        trend = Trend(self.half_lives, users, ledger.newest)
        trend._count(before, -1)
        trend._count(after, 1)
        np.maximum(users, 0, out=users)  # rounding may leave a trace below zero
        return trend

    def _count(self, histories: Sequences, sign: int) -> None:
        distinct = Distinct.of(histories)
        weights = decayed(np.asarray(histories.times)[distinct.newest], self.now, self.half_lives)
        for column in range(len(self.half_lives)):
            self.users[:, column] += sign * np.bincount(distinct.pairs.items, weights[:, column], len(self.users))
