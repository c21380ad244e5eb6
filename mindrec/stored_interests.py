"""Users' interests, computed ahead so that a request is spared the network."""

from typing import NamedTuple

import numpy as np

from mindrec.data.ids import Vocabulary
from mindrec.ranking.tables import RowTable

MAX_STORED_BYTES = 2**26


class StoredInterests(NamedTuple):
    """Each user's interests, `[K, dim]`. Visitors have none, as most of them never ask twice.

    Attributes:
        rows: Each user's row of `table`, or -1.
        size: How many rows are in use.
    """

    rows: RowTable
    table: RowTable
    size: int

    @classmethod
    def of(cls, users: Vocabulary, interests: np.ndarray) -> "StoredInterests":
        """Takes the interests of the first users, in the order of their codes."""
        rows = np.full(len(users), -1, np.int32)
        rows[users.accounts()[: len(interests)]] = np.arange(len(interests))
        return cls(RowTable.of(rows, -1), RowTable.of(interests), len(interests))

    def to_stored(self) -> dict[str, np.ndarray]:
        """Returns the arrays that a model folder keeps."""
        return {"rows": self.rows.folded().base, "interests": self.table.head(self.size + 1)}

    @classmethod
    def from_stored(cls, arrays: dict[str, np.ndarray]) -> "StoredInterests":
        """Restores what `to_stored` returned, without a copy."""
        interests = arrays["interests"]
        return cls(RowTable(arrays["rows"]), RowTable(interests), len(interests) - 1)

    def holds(self, users: np.ndarray) -> np.ndarray:
        """Returns which of these users have interests. Code -1 has none."""
        return (users >= 0) & (self.rows[users] >= 0)

    def of_accounts(self, users: np.ndarray) -> np.ndarray:
        """Returns `[users, K, dim]`, with zeros for a user who has never had an event."""
        rows = self.rows[users]
        return self.table[np.where(rows >= 0, rows, self.size)]

    def with_users(self, users: np.ndarray, interests: np.ndarray) -> "StoredInterests":
        """Returns the table in which these sorted users have these interests."""
        rows = self.rows[users]
        is_new = rows < 0
        rows[is_new] = self.size + np.arange(is_new.sum())
        order = np.argsort(rows)
        return StoredInterests(
            self.rows.with_rows(users[is_new], rows[is_new]),
            self.table.with_rows(rows[order].astype(np.int64), interests[order]),
            self.size + int(is_new.sum()),
        )
