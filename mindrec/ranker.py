"""What every model shares: raw ids in, one tidy frame of recommendations out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from mindrec.data.clicklog import ClickLog
from mindrec.data.events import as_events
from mindrec.data.queries import Query, look_up
from mindrec.data.sequences import Sequences
from mindrec.data.splits import Holdout
from mindrec.errors import ConfigError, ModelError
from mindrec.limits import MAX_K, require_memory, require_number
from mindrec.retrieval.index import Lists

COLUMNS = pd.Index(["user_id", "item_id", "score", "rank", "interest"])
USERS_PER_BLOCK = 2048
RESULTS_PER_BLOCK = 2**18


@dataclass(frozen=True)
class Options:
    """`recommend`'s options, checked and in item codes."""

    k: int
    exclude_seen: bool = True
    candidates: np.ndarray | None = None
    exclude: np.ndarray | None = None
    diversity: float = 0.0
    diversify_by: str = "interest"
    unknown: tuple[Any, ...] = ()  # raw ids among the candidates


class Ranker(ABC):
    """A model with `fit` and `recommend`. Members with an underscore are for this package alone."""

    _clicks: ClickLog | None = None

    @abstractmethod
    def fit(
        self,
        train: pd.DataFrame,
        valid: Holdout | None = None,
        item_features: pd.DataFrame | None = None,
        user_features: pd.DataFrame | None = None,
    ) -> Self: ...

    @abstractmethod
    def _rank(self, query: Query, excluded: Sequences, options: Options) -> Lists:
        """Up to `options.k` items for users who have a history. Popular items fill what is left."""

    def recommend(
        self,
        users: Iterable[Any] | None = None,
        *,
        history: Iterable[Any] | pd.DataFrame | None = None,
        k: int = 10,
        exclude_seen: bool = True,
        candidates: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
        diversity: float = 0.0,
        diversify_by: str = "interest",
        user_features: pd.DataFrame | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """Each user's `k` best items, or all that are eligible if those are fewer.

        Args:
            users: Ids of users whose history the model holds.
            history: Instead of `users`: one user's item ids, oldest first, or an events frame of any users.
            candidates: Choose only among these items.
            exclude: Never list these items.
            diversity: From 0, by score alone, to 1, where groups take turns.
            diversify_by: The groups: "interest", or the name of a category column of the item features.
            user_features: Profiles that replace the stored ones for this call.
            on_unknown: "warn", "raise" or "ignore" for ids that the model does not know.

        Returns:
            Columns `user_id`, `item_id`, `score`, `rank` (from 1) and `interest` (from 0). A user with no known
            click gets popular items, whose `interest` is missing.
        """
        options = self._options(k, exclude_seen, candidates, exclude, diversity, diversify_by, on_unknown)
        query = self._query(users, history, user_features, on_unknown)
        return self._frame(query, self._lists(query, options))

    @property
    def _log(self) -> ClickLog:
        if self._clicks is None:
            raise ModelError(f"this {type(self).__name__} is not fitted yet: call fit first")
        return self._clicks

    @staticmethod
    def _new_log(train: pd.DataFrame) -> ClickLog:
        return ClickLog().with_events(as_events(train, "train")).all_learned()

    def _query(self, users: Any, history: Any, user_features: pd.DataFrame | None, on_unknown: str) -> Query:
        return Query.parse(self._log, users, history, on_unknown)

    def _check_grouping(self, name: str) -> None:
        raise ConfigError(f"{type(self).__name__} has no interests or categories to diversify by")

    def _options(
        self, k: int, exclude_seen: bool, candidates: Any, exclude: Any, diversity: float, by: str, on_unknown: str
    ) -> Options:
        require_number("k", k, 1, MAX_K, whole=True)
        require_number("diversity", diversity, 0, 1)
        if not isinstance(exclude_seen, bool | np.bool_):
            raise ConfigError(f"exclude_seen must be True or False, not {exclude_seen!r}")
        if diversity or by != "interest":
            self._check_grouping(by)
        log = self._log
        unknown: tuple[Any, ...] = ()
        if candidates is not None:
            codes, unknown = look_up(log.item_codes, candidates, "candidates", on_unknown)
            candidates = np.unique(codes[codes >= 0])
        if exclude is not None:
            codes, _ = look_up(log.item_codes, exclude, "exclude", "ignore")
            exclude = np.unique(codes[codes >= 0])
        eligible = log.catalogue if candidates is None else len(candidates)
        return Options(min(int(k), eligible), exclude_seen, candidates, exclude, diversity, by, unknown)

    def _lists(self, query: Query, options: Options) -> Lists:
        require_memory(len(query) * options.k * 100, "this many recommendations", "ask for fewer users at a time")
        lists = Lists.empty(len(query), options.k)
        if not options.k:
            return lists
        banned = np.zeros(0) if options.exclude is None else options.exclude
        step = max(1, min(USERS_PER_BLOCK, RESULTS_PER_BLOCK // (options.k + len(banned))))
        for start in range(0, len(query), step):
            rows = np.arange(start, min(start + step, len(query)))
            block = query.take(rows)
            excluded = block.histories.take(rows - start, last=None if options.exclude_seen else 0)
            if len(banned):
                excluded = excluded.join(Sequences.from_lengths(np.tile(banned, len(rows)), [len(banned)] * len(rows)))
            if len(warm := np.flatnonzero(block.histories.lengths)):
                lists.put(rows[warm], self._rank(block.take(warm), excluded.take(warm), options))
            self._fill_with_popular(lists, rows, excluded, options.candidates)
        return lists

    def _fill_with_popular(
        self, lists: Lists, rows: np.ndarray, excluded: Sequences, candidates: np.ndarray | None
    ) -> None:
        short = np.flatnonzero(lists.items[rows, -1] < 0)
        if not len(short):
            return
        log, k = self._log, lists.items.shape[1]
        popular = (
            log.by_popularity if candidates is None else candidates[np.argsort(-log.counts[candidates], kind="stable")]
        )
        for position in short.tolist():
            items, scores = lists.items[rows[position]], lists.scores[rows[position]]
            filled = np.count_nonzero(items >= 0)
            taken = np.concatenate([excluded[position], items[:filled]])
            extra = popular[: k + len(taken)]
            extra = extra[~np.isin(extra, taken)][: k - filled]
            items[filled : filled + len(extra)] = extra
            # Behind items that the model scored, a click count would break the order of scores.
            scores[filled : filled + len(extra)] = 0 if filled else log.counts[extra]

    def _frame(self, query: Query, lists: Lists) -> pd.DataFrame:
        rows, ranks = np.nonzero(lists.items >= 0)
        interests = lists.interests[rows, ranks]
        items = self._log.items.ids.to_numpy()[lists.items[rows, ranks]]
        columns = (
            query.ids[rows],
            items,
            lists.scores[rows, ranks],
            ranks + 1,
            pd.arrays.IntegerArray(interests, interests < 0),
        )
        # Building a text index for the names would be half of the cost of a short frame.
        frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
        frame.columns = COLUMNS.view()
        return frame
