"""The baseline for live lists: what is being taken right now, plus co-visitation and repeats."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from mindrec.data.batch import Batch
from mindrec.data.cells import attributes_of
from mindrec.data.events import as_events, chosen_kinds
from mindrec.data.interactions import Interactions, Merged
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.data.splits import Holdout, Kinds
from mindrec.data.visits import find_visits, has_kind
from mindrec.errors import ConfigError, DataError
from mindrec.models.base import Model
from mindrec.models.baselines.models import Baseline
from mindrec.ranking.changes import Increments
from mindrec.ranking.counts import DecayedCounts, decayed
from mindrec.ranking.listing import allowed_pairs, make_lists
from mindrec.ranking.pairs import top_lists, without
from mindrec.ranking.rules import Options, Rules
from mindrec.retrieval.index import Lists
from mindrec.state import apply
from mindrec.training.walk import Timeline, walk

log = logging.getLogger(__name__)

# The values that tuning tries, in every combination. Half-lives are shares of the log's span.
TREND_HALF_LIVES = (1 / 10_000, 1 / 3000, 1 / 1000, 1 / 300, 1 / 100, 1 / 30, 1 / 3)
QUERY_LENGTHS = (10, 30, 1000)
CO_VISITATION_WEIGHTS = (0.0, 0.1, 0.5, 1.5, 3.0, 30.0)
OWN_HALF_LIVES = (1 / 300, 1 / 30, 1 / 3)
OWN_WEIGHTS = (0.0, 0.03, 0.3, 3.0, 30.0)
GRID = (TREND_HALF_LIVES, QUERY_LENGTHS, CO_VISITATION_WEIGHTS, OWN_HALF_LIVES, OWN_WEIGHTS)

TUNING_SHARE = 0.1  # of the events, the newest
TUNING_VISITS = 1000
MIN_TUNING_VISITS = 30
TUNING_DEPTH = 10
# Tuning scores only the items that are among this many best by some term.
CANDIDATES_PER_TERM = 30


class LiveSettings(NamedTuple):
    """One value from each row of `GRID`. The defaults serve a log that is too small to tune on."""

    trend_half_life: float = 1 / 100
    query_length: int = 1000
    co_visitation_weight: float = 0.5
    own_half_life: float = 1 / 3
    own_weight: float = 0.3


@dataclass(frozen=True, eq=False)
class LiveCounts:
    """Running counts of the events so far, from which the terms are computed.

    Attributes:
        span: The span of the log that was fitted, which turns half-lives into times.
        events: Each item's events, at each of `TREND_HALF_LIVES`.
        taken: `[users, items]`: 1 where the user has had the item.
        users_of_item: The sums of the columns of `taken`.
    """

    span: float
    events: DecayedCounts
    taken: sparse.coo_array
    users_of_item: np.ndarray

    @classmethod
    def of(cls, log: Interactions, span: float) -> "LiveCounts":
        """Count a whole log. `span` is that of the log that is fitted."""
        nothing = sparse.coo_array((1, 1), dtype=np.float32)
        events = DecayedCounts.empty(span * np.array(TREND_HALF_LIVES), log.newest)
        everyone = np.arange(len(log.users))
        held = Sequences.empty(len(everyone))
        return cls(span, events, nothing, np.zeros(0)).after(log, everyone, held, log.histories)

    def after(
        self, log: Interactions, users: np.ndarray, held: Sequences, added: Sequences
    ) -> "LiveCounts":
        """Return the counts of a log in which these users, who had `held`, have `added` too."""
        firsts = without(added.items_only().distinct(), held)
        rows = np.concatenate([self.taken.row, users[firsts.rows()].astype(np.int32)])
        columns = np.concatenate([self.taken.col, firsts.items])
        shape = len(log.users), len(log.items)
        taken = sparse.coo_array((np.ones(len(rows), np.float32), (rows, columns)), shape)
        users_of_item = np.bincount(firsts.items, minlength=len(log.items)).astype(np.float64)
        users_of_item[: len(self.users_of_item)] += self.users_of_item
        events = self.events.after(Increments.of(added), log.newest)
        return LiveCounts(self.span, events, taken, users_of_item)

    @cached_property
    def trends(self) -> np.ndarray:
        """Each item's decayed number of events, `[half-lives, items]`."""
        return self.events.at(np.arange(len(self.users_of_item))).T

    def trend(self, half_life: float) -> np.ndarray:
        """Return each item's decayed number of events, scaled to a maximum of 1."""
        return _scaled(self.trends[TREND_HALF_LIVES.index(half_life)])

    def co_visitation(self, history: Sequences, length: int) -> np.ndarray:
        """Return each item's summed cosine to a user's last items, scaled to a maximum of 1."""
        query = np.unique(history.items[-length:])
        inverse_norms = (1 / np.sqrt(np.maximum(self.users_of_item, 1))).astype(np.float32)
        weights = np.zeros_like(inverse_norms)
        weights[query] = inverse_norms[query]
        # Going through the users gives the sum exactly, with no item-to-item table to keep fresh.
        cosines = (np.atleast_1d(self.taken @ weights) @ self.taken) * inverse_norms
        cosines[query] -= 1  # an item's cosine with itself
        return _scaled(np.where(cosines > 1e-4, cosines, 0))

    def own(self, history: Sequences, half_life: float) -> np.ndarray:
        """Return the user's own decayed count of each item."""
        weights = decayed(
            np.asarray(history.times), self.events.now, np.array([self.span * half_life])
        )
        return np.bincount(history.items, weights[:, 0], len(self.users_of_item))


@dataclass(frozen=True, eq=False)
class LiveRanker:
    """The `Ranker` of `LiveTrending`. `settings` has an entry for each value of `exclude_seen`."""

    interactions: Interactions
    rules: Rules
    counts: LiveCounts
    settings: dict[bool, LiveSettings]

    @property
    def day(self) -> float:
        return self.interactions.day

    def answers(self, when: str) -> bool:
        return True

    def view(self, when: str | None, for_accounts: bool = False) -> "LiveRanker":
        return self

    @cached_property
    def by_popularity(self) -> np.ndarray:
        return np.argsort(-self.popularity(Options(1)), kind="stable")

    def require_grouping(self, name: str) -> None:
        raise ConfigError("a baseline has no interests or categories to diversify by")

    def is_personalised(self, query: Query) -> np.ndarray:
        return query.histories.lengths > 0

    def lists(self, query: Query, options: Options) -> Lists:
        return make_lists(self, query, options)

    def popularity(self, options: Options) -> np.ndarray:
        trend = self.counts.trend(self.settings[True].trend_half_life)
        return trend if options.boost is None else np.log(trend + 1e-30)

    def rank(self, query: Query, excluded: Sequences, options: Options) -> Lists:
        settings = self.settings[options.exclude_seen]
        trend = self.counts.trend(settings.trend_half_life)
        catalogue = Sequences.from_lengths(np.arange(len(trend)), [len(trend)])
        lists = Lists.empty(len(query), options.k)
        for row in np.arange(len(query))[:, None]:
            user = query.take(row)
            scores = trend.copy()
            if settings.co_visitation_weight:
                similar = self.counts.co_visitation(user.histories, settings.query_length)
                scores += settings.co_visitation_weight * similar
            if settings.own_weight and not options.exclude_seen:
                own = self.counts.own(user.histories, settings.own_half_life)
                scores += settings.own_weight * own
            if options.boost is not None:
                scores *= np.exp(options.boost.bonuses)
            pairs = allowed_pairs(catalogue, user, excluded.take(row), options)
            lists.put(row, top_lists(pairs, scores[pairs.items], options.k))
        return lists

    def after(self, merged: Merged) -> "LiveRanker":
        """Return a ranker that has counted the new events, and can list their items."""
        interactions = merged.interactions.with_whole_catalogue()
        known = np.where(merged.users < len(self.interactions.users), merged.users, -1)
        held = self.interactions.histories.take(known)
        counts = self.counts.after(interactions, merged.users, held, merged.added)
        rules = Rules(self.rules.attributes, interactions.items, interactions.catalogue_size)
        return LiveRanker(interactions, rules, counts, self.settings)


class LiveTrending(Model[LiveRanker]):
    """The simple rival for live lists, which follows every event that it is told of.

    An item's score is the sum of three terms: its decayed number of events, its cosine
    co-visitation with the user's items, and, where seen items may be listed, the user's own decayed
    count of it. An item can be listed from its first event on. It gives the same list for every
    value of `when`.

    Args:
        target_events: The kinds of event to tune for. By default all.
        time_unit: What numeric timestamps count, as for `Recommender.fit`. It tells how long the
            pause between two visits is.
    """

    def __init__(self, *, target_events: Kinds = None, time_unit: str | None = None) -> None:
        self._target_events = target_events
        self._time_unit = time_unit

    def fit(
        self,
        train: pd.DataFrame,
        valid: Holdout | None = None,
        item_features: pd.DataFrame | None = None,
    ) -> Self:
        """Count the events, and tune the weights and half-lives by replaying the newest tenth.

        Args:
            train: The events, with times.
            valid: Must be None, as a holdout can't be replayed.
            item_features: Attributes for `where`, `boost` and `attributes`.

        Returns:
            This model.

        Raises:
            ConfigError: If `valid` is given, or `target_events` names an unknown kind.
            DataError: If the events have no times, or all have the same time.
        """
        if valid is not None:
            raise ConfigError("LiveTrending tunes on the newest tenth of train: leave valid out")
        interactions = Interactions.of(as_events(train, "train"), time_unit=self._time_unit)
        if not interactions.span:
            raise DataError("LiveTrending needs events at different times: otherwise use Popular")
        kinds = interactions.kind_codes(chosen_kinds(self._target_events, interactions.kinds))
        rules = Rules(attributes_of(item_features), interactions.items, interactions.catalogue_size)
        counts = LiveCounts.of(interactions, interactions.span)
        self._engine = LiveRanker(interactions, rules, counts, _tuned(interactions, rules, kinds))
        return self

    recommend = Baseline.recommend

    def remember(self, events: pd.DataFrame) -> Self:
        """Count more events. Those that the model already holds are not counted again.

        Args:
            events: A frame of `user_id`, `item_id` and `timestamp`.

        Returns:
            This model.

        Raises:
            DataError: If the frame is not a valid events frame.
            ModelError: If the model is not fitted.
        """
        self._engine = apply(self.engine, Batch.of_frames(events))
        return self

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """What tuning chose, for lists of "new items" and "with repeats"."""
        chosen = self.engine.settings
        return {"new items": chosen[True]._asdict(), "with repeats": chosen[False]._asdict()}


def _tuned(
    interactions: Interactions, rules: Rules, target_kinds: np.ndarray
) -> dict[bool, LiveSettings]:
    """Return the settings with the best recall on the newest visits, for each kind of list."""
    times = np.asarray(interactions.histories.times)
    cut = np.quantile(times, 1 - TUNING_SHARE, method="lower").item()
    is_target = has_kind(interactions, target_kinds)
    visits = find_visits(interactions, cut, interactions.day, is_target, exclude_seen=False)
    visits = visits.sample(TUNING_VISITS, seed=0)
    past = interactions.keeping(times <= cut)
    untuned = LiveRanker(past, rules, LiveCounts.of(past, interactions.span), {})
    states = walk(untuned, visits.starts, Timeline.of_events(interactions, cut))
    recalls: dict[bool, list[np.ndarray]] = {True: [], False: []}
    for row, state in enumerate(states):
        counts = state.counts
        history = state.interactions.histories.take(visits.users[[row]])
        trends = np.stack([counts.trend(half_life) for half_life in TREND_HALF_LIVES])
        lengths = np.minimum(QUERY_LENGTHS, history.event_count).tolist()
        by_length = {length: counts.co_visitation(history, length) for length in set(lengths)}
        similar = np.stack([by_length[length] for length in lengths])
        own = np.stack([counts.own(history, half_life) for half_life in OWN_HALF_LIVES])
        targets = visits.targets[row]
        listable = counts.users_of_item > 0
        recalls[False].append(_grid_recalls(trends, similar, own, listable, targets))
        new_targets = np.setdiff1d(targets, history.items)
        if len(new_targets):
            listable[history.items] = False
            recalls[True].append(_grid_recalls(trends, similar, None, listable, new_targets))

    chosen = {}
    for exclude_seen, found in recalls.items():
        if len(found) < MIN_TUNING_VISITS:
            log.info("LiveTrending: not tuned, because the newest tenth has too few visits")
            chosen[exclude_seen] = LiveSettings()
            continue
        means = np.mean(found, axis=0)
        best = np.unravel_index(means.argmax(), means.shape)
        values: list[Any] = [row[place] for row, place in zip(GRID, best, strict=True)]
        chosen[exclude_seen] = LiveSettings(*values)
    return chosen


def _grid_recalls(
    trends: np.ndarray,
    similar: np.ndarray,
    own: np.ndarray | None,
    listable: np.ndarray,
    targets: np.ndarray,
) -> np.ndarray:
    """Return one visit's recall for every combination of settings, with an axis for each.

    The terms are `[variants, items]`. Without `own`, its two axes have length 1.
    """
    terms = np.concatenate([trends, similar] if own is None else [trends, similar, own])
    items = np.flatnonzero(listable)
    items = items[np.unique(_best_columns(terms[:, items], CANDIDATES_PER_TERM))]

    def weighted(term: np.ndarray, weights: tuple[float, ...]) -> np.ndarray:
        """Return `[variants, weights, items]`."""
        return term[:, None, items] * np.array(weights)[:, None]

    scores = trends[:, None, None, items] + weighted(similar, CO_VISITATION_WEIGHTS)
    scores = scores[:, :, :, None, None]
    if own is not None:
        scores = scores + weighted(own, OWN_WEIGHTS)
    hits = np.zeros(scores.shape[:-1])
    for place in np.flatnonzero(np.isin(items, targets)):
        # As in a list, the lower code wins a tie.
        score = scores[..., [place]]
        ahead = np.count_nonzero(scores[..., :place] >= score, axis=-1)
        ahead += np.count_nonzero(scores[..., place:] > score, axis=-1)
        hits += ahead < TUNING_DEPTH
    return hits / len(targets)


def _best_columns(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the places of the `count` largest values along the last axis, in any order."""
    if scores.shape[-1] <= count:
        return np.broadcast_to(np.arange(scores.shape[-1]), scores.shape)
    return np.argpartition(-scores, count, axis=-1)[..., :count]


def _scaled(values: np.ndarray) -> np.ndarray:
    return values / (values.max(initial=0) or 1)
