"""Who is being asked about: raw users or histories, as integer codes."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mindrec.data.clicklog import ClickLog
from mindrec.data.events import as_events
from mindrec.data.features import Features, check_features
from mindrec.data.ids import Vocabulary, as_id_list, spelling
from mindrec.data.sequences import Sequences
from mindrec.errors import ConfigError, DataError, MindrecWarning, listing
from mindrec.limits import MAX_HISTORY, require_choice

ON_UNKNOWN = ("warn", "raise", "ignore")
ANONYMOUS = np.array([pd.NA], dtype=object)


@dataclass(frozen=True, eq=False)
class Query:
    """A row for each user: the id to report, the code in the log or -1, and the clicks within the catalogue.

    `feature_rows` points into `features`, the profiles that came with the query; -1 leaves the stored one.
    `as_stored` says that every row is just a user of the log, with nothing replaced.
    `unknown` has the raw ids that `parse` could not find.
    """

    ids: np.ndarray
    users: np.ndarray
    histories: Sequences
    feature_rows: np.ndarray
    features: Features | None = None
    as_stored: bool = False
    unknown: tuple[Any, ...] = ()

    def __len__(self) -> int:
        return len(self.users)

    @classmethod
    def of_users(cls, log: ClickLog, users: np.ndarray) -> "Query":
        known = users >= 0
        histories = log.histories.take(users[known])
        lengths = np.zeros(len(users), np.int64)
        lengths[known] = histories.lengths
        histories = Sequences.from_lengths(histories.items, lengths).keep(histories.items < log.catalogue)
        ids = log.users.ids.to_numpy()[users[known]]
        return cls(ids, users, histories, np.full(len(users), -1), as_stored=True)

    @classmethod
    def parse(cls, log: ClickLog, users: Any, history: Any, on_unknown: str) -> "Query":
        require_choice("on_unknown", on_unknown, ON_UNKNOWN)
        if (users is None) == (history is None):
            raise ConfigError("pass either users or history")
        if users is not None:
            asked = list({spelling(user): user for user in as_id_list(users, "users")}.values())
            codes, unknown = look_up(log.users.codes, asked, "users", on_unknown)
            query = cls.of_users(log, codes)
            if not unknown:
                return query
            ids = np.array(asked, dtype=object)
            ids[codes >= 0] = query.ids
            return replace(query, ids=pd.Series(ids).infer_objects().to_numpy(), unknown=unknown)
        if isinstance(history, pd.DataFrame):
            events = as_events(history, "history", allow_empty=True)
            owners = Vocabulary(events["user_id"].unique())
            ids, codes, clicks = owners.ids.to_numpy(), log.users.codes(owners.ids), log.encode(events, owners)
            raw = events["item_id"].unique().tolist() if (clicks.items < 0).any() else []
        else:
            raw = as_id_list(history, "history")
            ids, codes, clicks = ANONYMOUS, np.array([-1]), Sequences.from_lengths(log.item_codes(raw), [len(raw)])
        if clicks.lengths.max(initial=0) > MAX_HISTORY:
            raise DataError(f"a history may have {MAX_HISTORY:,} clicks, not {clicks.lengths.max():,}: pass the newest")
        unknown = (
            look_up(log.item_codes, raw, "items in the history", on_unknown)[1] if (clicks.items < 0).any() else ()
        )
        return cls(ids, codes, clicks.keep(clicks.items >= 0), np.full(len(ids), -1), unknown=unknown)

    @classmethod
    def stack(cls, queries: list["Query"]) -> "Query":
        """Several queries without profiles of their own, as one."""
        parts = [(query.ids, query.users, query.histories.items, query.histories.lengths) for query in queries]
        ids, users, items, lengths = map(np.concatenate, zip(*parts, strict=True))
        return cls(
            ids,
            users,
            Sequences.from_lengths(items, lengths),
            np.full(len(users), -1),
            as_stored=all(query.as_stored for query in queries),
        )

    def with_profiles(self, frame: Any, fitted: Features) -> "Query":
        """Attach a `user_features` frame. An anonymous history takes its only row, which needs no id."""
        ids = self.ids
        if ids is ANONYMOUS and isinstance(frame, pd.DataFrame):
            if len(frame) != 1:
                raise DataError(f"user_features for one anonymous history must have one row, not {len(frame)}")
            ids, frame = np.array([0]), frame.assign(user_id=0)
        frame = check_features(frame, "user_id")
        fitted.require_known_columns(frame, "user_id")
        owners = Vocabulary(frame["user_id"])
        features = fitted.take(np.zeros(0, np.int64)).merged(frame, "user_id", owners)
        return replace(self, features=features, feature_rows=owners.codes(ids), as_stored=False)

    def take(self, rows: np.ndarray) -> "Query":
        return Query(
            self.ids[rows],
            self.users[rows],
            self.histories.take(rows),
            self.feature_rows[rows],
            self.features,
            self.as_stored,
        )


def look_up(
    codes_of: Callable[[list[Any]], np.ndarray], ids: Any, name: str, on_unknown: str
) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Each id's code or -1, and the distinct ids that have none, which are reported as `on_unknown` says."""
    require_choice("on_unknown", on_unknown, ON_UNKNOWN)
    ids = as_id_list(ids, name)
    codes = codes_of(ids)
    unknown = tuple(dict.fromkeys(ids[row] for row in np.flatnonzero(codes < 0)))
    if unknown and on_unknown != "ignore":
        message = f"unknown {name}: {listing(unknown)}"
        if on_unknown == "raise":
            raise DataError(message)
        warnings.warn(message, MindrecWarning, stacklevel=3)
    return codes, unknown
