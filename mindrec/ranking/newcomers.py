"""Who counts only within bounds in users' lists, since anyone can make cookies and accounts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED, Sequences
from mindrec.data.visits import visit_pause
from mindrec.ranking.changes import HistoryChange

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

    def to_stored(self) -> np.ndarray:
        """Return what it takes a pass over the log to find."""
        return np.array([self._new_accounts, self._do_accounts_return])

    @classmethod
    def from_stored(cls, log: Interactions, day: float, stored: np.ndarray) -> "Newcomers":
        """Restore what `to_stored` returned."""
        newcomers = cls(log, day)
        vars(newcomers).update(_new_accounts=int(stored[0]), _do_accounts_return=bool(stored[1]))
        return newcomers

    def is_like(self, later: "Newcomers") -> bool:
        """Return whether a later log's rule would leave out the same people of this log."""
        return not self._new_accounts or self.has_accounts == later.has_accounts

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

    def left_out_of_change(self, change: HistoryChange) -> HistoryChange:
        """Empty their rows, both before and after a change."""
        before = self.left_out_of(change.before, change.users)
        after = self.left_out_of(change.after, change.users)
        return HistoryChange(change.users, before, after, change.now)

    @cached_property
    def _new_accounts(self) -> int:
        is_new = (self.log.learned == 0) & (self.log.histories.lengths > 0)
        return _count_new_accounts(self.log, np.flatnonzero(is_new))

    @cached_property
    def _do_accounts_return(self) -> bool:
        """Whether so many events come after an account's first day that the bound lets all count.

        Where they don't, as when an id lasts for one session or nothing is learned yet, new
        accounts are all the trend has.
        """
        if not self.day:
            return True
        learned = self.log.learned_histories()
        if not learned.event_count:
            return False
        times = np.asarray(learned.times)
        ends = times.take(learned.offsets[:-1], mode="clip") + float(self.day)
        is_visitor = self.log.users.are_visitors(np.arange(len(learned)))
        ends[is_visitor] = np.inf
        returns = np.count_nonzero(times >= np.repeat(ends, learned.lengths))
        return bool(NEWCOMER_FACTOR * returns >= learned.lengths[~is_visitor].sum())


def _has_learned_event(events: Sequences) -> np.ndarray:
    return np.bincount(events.rows()[events.marked(LEARNED)], minlength=len(events)) > 0


def _count_new_accounts(log: Interactions, users: np.ndarray) -> int:
    events = log.histories.take(users)
    new = users[(events.lengths > 0) & ~_has_learned_event(events)]
    return int(np.count_nonzero(~log.users.are_visitors(new)))
