"""Who counts only within bounds in users' lists, since anyone can make cookies and accounts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED, Sequences
from mindrec.data.visits import visit_pause

# In users' lists, newcomers can at most multiply an item's count by this.
NEWCOMER_FACTOR = 4
# Fewer new accounts are no crowd, and are not worth a second set of counts.
MIN_NEW_ACCOUNTS = 10


@dataclass(frozen=True, eq=False)
class Newcomers:
    """A log's people who have no learned event, and its visitors who have come only once.

    Times can be made up, so only an update, with its check, ends being new.

    Attributes:
        day: The ranking's length of a day, or 0 without times.
    """

    log: Interactions
    day: float

    @property
    def has_accounts(self) -> bool:
        """Whether new accounts are among them. Otherwise those count like any others."""
        return self._new_accounts >= MIN_NEW_ACCOUNTS and self._do_accounts_return

    def after(self, log: Interactions, users: np.ndarray) -> "Newcomers":
        """Return those of a log in which only these users' histories have changed."""
        later = Newcomers(log, self.day)
        if "_new_accounts" in vars(self):
            known = users[users < len(self.log.users)]
            gain = _count_new_accounts(log, users) - _count_new_accounts(self.log, known)
            vars(later)["_new_accounts"] = self._new_accounts + gain
        if "_do_accounts_return" in vars(self):
            vars(later)["_do_accounts_return"] = self._do_accounts_return
        return later

    def left_out_of(self, events: Sequences, users: np.ndarray) -> Sequences:
        """Empty their rows of a table, which has a row for each of `users`."""
        rows = events.rows()
        has_come_back = np.zeros(len(users), bool)
        if self.day:
            is_pause = np.diff(np.asarray(events.times, np.float64)) >= visit_pause(self.day)
            has_come_back[rows[1:][is_pause & (rows[1:] == rows[:-1])]] = True
        is_learned = _has_learned_event(events)
        is_kept = np.where(
            self.log.users.are_visitors(users),
            is_learned & has_come_back,
            is_learned | (not self.has_accounts),
        )
        return events.keep(is_kept[rows])

    @cached_property
    def _new_accounts(self) -> int:
        return _count_new_accounts(self.log, np.flatnonzero(self.log.learned == 0))

    @cached_property
    def _do_accounts_return(self) -> bool:
        """Whether so many events come after an account's first day that the bound lets all count.

        Where they don't, as when an id lasts for one session, new accounts are all the trend has.
        """
        if not self.day:
            return True
        learned = self.log.learned_histories().take(self.log.users.accounts())
        times = np.asarray(learned.times, np.float64)
        is_return = times - times[learned.offsets[learned.rows()]] >= self.day
        return bool(NEWCOMER_FACTOR * is_return.sum() >= len(times))


def _has_learned_event(events: Sequences) -> np.ndarray:
    return np.bincount(events.rows()[events.marked(LEARNED)], minlength=len(events)) > 0


def _count_new_accounts(log: Interactions, users: np.ndarray) -> int:
    events = log.histories.take(users)
    new = users[(events.lengths > 0) & ~_has_learned_event(events)]
    return int(np.count_nonzero(~log.users.are_visitors(new)))
