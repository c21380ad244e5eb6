"""What a model remembers: its users, its items and every history."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from mindrec.config import LogShape
from mindrec.data.events import history_order
from mindrec.data.ids import Vocabulary
from mindrec.data.sequences import Sequences

SHAPE_SAMPLE_USERS = 5000


@dataclass(frozen=True, eq=False)
class ClickLog:
    """Histories by user code. A model may remember more than it has learned.

    The first `learned[user]` clicks of a history were trained on, and the first `catalogue` items can be
    recommended. The rest wait for the next update.
    """

    users: Vocabulary = field(default_factory=Vocabulary)
    items: Vocabulary = field(default_factory=Vocabulary)
    histories: Sequences = field(default_factory=lambda: Sequences.from_lengths(np.zeros(0), []))
    learned: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    catalogue: int = 0

    def with_events(self, events: pd.DataFrame) -> "ClickLog":
        """Add checked events after each user's existing clicks."""
        log = self.with_ids(users=events["user_id"], items=events["item_id"])
        users = log.users.codes(events["user_id"])
        items = log.items.codes(events["item_id"]).astype(np.int32)[history_order(events, users)]
        added = Sequences.from_lengths(items, np.bincount(users, minlength=len(log.users)))
        return replace(log, histories=log.histories.join(added) if len(log.histories.items) else added)

    def with_ids(self, *, users: pd.Series | None = None, items: pd.Series | None = None) -> "ClickLog":
        """Add users or items that may have no clicks."""
        all_users = self.users if users is None else self.users.extended(users)
        all_items = self.items if items is None else self.items.extended(items)
        extra = (0, len(all_users) - len(self.users))
        histories = Sequences(self.histories.items, np.pad(self.histories.offsets, extra, "edge"))
        return ClickLog(all_users, all_items, histories, np.pad(self.learned, extra), self.catalogue)

    def all_learned(self) -> "ClickLog":
        return replace(self, learned=self.histories.lengths, catalogue=len(self.items))

    def only_users(self, rows: np.ndarray) -> "ClickLog":
        users = Vocabulary(self.users.ids[rows])
        return replace(self, users=users, histories=self.histories.take(rows), learned=self.learned[rows])

    def learned_histories(self) -> Sequences:
        waiting = self.histories.lengths - self.learned
        return self.histories.keep(self.histories.ages() >= np.repeat(waiting, self.histories.lengths))

    def item_codes(self, ids: object) -> np.ndarray:
        """Codes within the catalogue, or -1."""
        codes = self.items.codes(ids)
        return np.where(codes < self.catalogue, codes, -1)

    def encode(self, events: pd.DataFrame, users: Vocabulary) -> Sequences:
        """A row of item codes for each of `users`, with -1 for items outside the catalogue."""
        rows = users.codes(events["user_id"])
        order = history_order(events, rows)
        order = order[rows[order] >= 0]
        lengths = np.bincount(rows[order], minlength=len(users))
        return Sequences.from_lengths(self.item_codes(events["item_id"])[order], lengths)

    @cached_property
    def counts(self) -> np.ndarray:
        """Learned clicks for each item of the catalogue."""
        return np.bincount(self.learned_histories().items, minlength=self.catalogue)

    @cached_property
    def by_popularity(self) -> np.ndarray:
        return np.argsort(-self.counts, kind="stable")


def shape_of(log: ClickLog, events: pd.DataFrame) -> LogShape:
    """Describe the log that was built from `events`. The shares come from a sample of its users."""
    sampled = np.arange(0, len(log.users), 1 + len(log.users) // SHAPE_SAMPLE_USERS)
    histories = log.histories.take(sampled)
    repeat_share, basket_share = 1 - len(histories.distinct().items) / len(histories.items), 0.0
    if "timestamp" in events:
        rows = events[Vocabulary(log.users.ids[sampled]).codes(events["user_id"]) >= 0]
        basket_share = rows.duplicated(["user_id", "timestamp"]).mean()
    return LogShape(len(log.users), len(log.items), len(events), repeat_share, basket_share)
