"""The interface of a ranking feature."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from mindrec.data.sequences import Sequences
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.columns import Columns
from mindrec.ranking.departed import Departed
from mindrec.ranking.link_table import LinkTable
from mindrec.ranking.signals import Items, Listed, Pairs, Users
from mindrec.ranking.tables import RowTable
from mindrec.ranking.whens import When
from mindrec.retrieval.index import Eligible

POSITIVE = (0.0, np.inf)
# A mean over an item's users is shrunk as if the item had this many more, with a value of 0.
SHRINKAGE = 3


class Basis(NamedTuple):
    """What a feature's state starts from, before any event is counted.

    Attributes:
        vectors: The network's item vectors, `[items, dim]`.
        centre: Their mean over the learned events.
        is_learned: For each item, whether the network was trained on any event of it.
        half_lives: Those to count at, in the unit of the log's times. The last is infinite.
        now: The clock's time.
        links: The links between the learned events.
        departed: The counts of visitors who have expired, whose events the log lacks.
    """

    vectors: np.ndarray
    centre: np.ndarray
    is_learned: RowTable
    half_lives: np.ndarray
    now: float
    links: LinkTable
    departed: Departed = Departed()


@dataclass(frozen=True, eq=False)
class Feature:
    """One source of evidence for the ranking: its state, candidates, columns and reason in words.

    A score is a weighted sum of all features' columns, and `fit` finds the weights. They are saved
    by the columns' names, and a column that a saved model has no weight for counts for nothing.

    A subclass is a frozen dataclass whose fields are its state. That is derived from the log, so
    any order or grouping of the same events must give the same state. A version keeps it, so it
    consists of arrays and numbers, and of dataclasses and named tuples of those. Every method is
    optional.

    Attributes:
        term: The term of the score that its columns add to.
        needs_times: Whether a model that was fitted without times goes without its columns.
        prior: Where the fit starts its weights, and what it pulls them towards. 0 by default.
        bounds: The lowest and highest value of some weights.
        search_weights: Weights under which retrieval finds what it favours, before any is fitted.
        short_term: A regular expression for its columns that say nothing of the coming days.
        tied: A regular expression for its columns whose weights' sum should stay near the prior's.
        from_basis: The fields that `empty` takes from the basis and no event changes.
    """

    term: ClassVar[str]
    needs_times: ClassVar[bool] = False
    prior: ClassVar[dict[str, float]] = {}
    bounds: ClassVar[dict[str, tuple[float, float]]] = {}
    search_weights: ClassVar[dict[str, float]] = {}
    short_term: ClassVar[str] = ""
    tied: ClassVar[str] = ""
    from_basis: ClassVar[tuple[str, ...]] = ()

    def serves(self, when: When) -> bool:
        """Return whether this question uses the feature."""
        return True

    # State.

    @classmethod
    def empty(cls, basis: Basis) -> Self:
        """Return the feature of a log without events."""
        return cls()

    def after(self, change: HistoryChange) -> Self:
        """Return the feature once some users' histories have changed, at a cost for those alone.

        Histories mostly grow. But a login moves a visitor's events to a user, learned or not.
        """
        return self

    def counted(self) -> dict[str, Any]:
        """Return the fields that events change."""
        names = (each.name for each in fields(self) if each.name not in self.from_basis)
        return {name: getattr(self, name) for name in names}

    def bounded(self, everyone: Self) -> Self:
        """Return the feature for users' lists, where this one has left out the `Newcomers`.

        Anyone can make cookies and accounts, so `everyone`, which has them, may add only so much.
        """
        return self

    def after_impressions(self, change: HistoryChange) -> Self:
        """Return the feature once some users' impressions have changed."""
        return self

    # Columns.

    def item_columns(self, items: Items) -> Columns | None:
        """Return the columns that are the same for every user. Guests are ranked by these alone.

        Retrieval takes them into account by itself, provided that an item only rises by an event.
        """
        return None

    def pair_columns(self, pairs: Pairs) -> Columns | None:
        """Return the columns that depend on the user."""
        return None

    def own_columns(self, pairs: Pairs) -> Columns | None:
        """Return columns for only the pairs of a user's own item, which `pairs.own` marks.

        Their weights are fitted last, so they can't change a list that leaves seen items out.
        """
        return None

    # Candidates. A feature that depends on the user helps to find its items in one of these ways.

    def candidates(self, users: Users, depth: int, eligible: Eligible | None) -> Sequences | None:
        """Return about `depth` items that it favours for each user. Some may break the rules."""
        return None

    def unsearchable(self, users: Users) -> Sequences | None:
        """Return items that it may raise or lower by much. They are scored, and never searched."""
        return None

    def search_vectors(self, users: Users, interests: slice) -> Tensor | None:
        """Return weighted vectors, whose best product with an item's vector is its part of a score.

        They are `[users, 1, dim]`, or have a row for each of the `interests`.
        """
        return None

    def add_to_search(self, scores: Tensor, users: Users, rows: slice, items: Items) -> None:
        """Add its weighted columns to `scores`, which is `[rows of users, items]`, in place."""

    def extra_depth(self, users: Users) -> int:
        """Return how many more items the search should keep, if nothing else finds its own."""
        return 0

    # Explanations.

    def effects(self, pairs: Pairs) -> np.ndarray | None:
        """For a single user, return what each own item adds to each score, as `[pairs, own]`."""
        return None

    def reasons(self, listed: Listed) -> Iterable[tuple[int, str]]:
        """Yield a place among the listed pairs and a phrase, for each reason that it can give."""
        return ()


def shared_out(totals: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Divide each pair's total among the own items, in proportion to `parts` `[pairs, own]`."""
    return totals[:, None] * parts / np.maximum(parts.sum(axis=1, keepdims=True), 1e-30)
