"""Logins. An event with a visitor and a user *links* them, and gives the user the visitor's events.

An anonymous event belongs to the user of its visitor's next link. If there is none, it is the
visitor's own. So after a login, the next person at a shared computer starts with nothing.
"""

from typing import NamedTuple

import numpy as np

# The user of a link who has been forgotten. The events that such a link claims are erased.
NOBODY = -1
# In place of a user, for an entry that is no link, or that no link claims.
UNLINKED = -2


class Entries(NamedTuple):
    """Some visitors' events or links.

    Attributes:
        visitors: Each entry's visitor.
        times: Its time.
        order: Its place among the entries with the same time.
        users: For a link, its user or `NOBODY`. For an event, `UNLINKED`.
    """

    visitors: np.ndarray
    times: np.ndarray
    order: np.ndarray
    users: np.ndarray

    def keep(self, is_kept: np.ndarray) -> "Entries":
        return Entries(*(column[is_kept] for column in self))

    def joined(self, other: "Entries") -> "Entries":
        return Entries(*map(np.concatenate, zip(self, other, strict=True)))

    def owners(self, links: "Entries") -> np.ndarray:
        """Returns for each entry the user of its visitor's next link, among these and others."""
        visitors, times, order, users = self.joined(links)
        places = np.lexsort((order, times, visitors))
        end = len(places)
        own_place = np.where(users[places] != UNLINKED, np.arange(end), end)
        next_link = np.minimum.accumulate(own_place[::-1])[::-1]
        link = places[np.minimum(next_link, end - 1)]
        is_claimed = (next_link < end) & (visitors[link] == visitors[places])
        owners = np.empty(end, np.int64)
        owners[places] = np.where(is_claimed, users[link], UNLINKED)
        return owners[: len(self.times)]
