"""The baseline for live lists: what is being taken right now, co-visitation, links and repeats."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from mindrec.data.batch import Batch
from mindrec.data.cells import attributes_of
from mindrec.data.events import as_events, chosen_kinds
from mindrec.data.interactions import Interactions, Merged
from mindrec.data.next_clicks import ReplayKind
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.data.splits import Holdout, Kinds
from mindrec.data.visits import has_kind
from mindrec.errors import ConfigError, DataError
from mindrec.models.base import Model
from mindrec.models.baselines.live_terms import LiveCounts, NearbyClicks
from mindrec.models.baselines.live_tuning import (
    LiveSettings,
    TuningExample,
    best_settings,
    grid_of,
    variants_of,
)
from mindrec.models.baselines.models import Baseline
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.listing import allowed_pairs, make_lists
from mindrec.ranking.pairs import top_lists
from mindrec.ranking.rules import Options, Rules
from mindrec.retrieval.index import Lists
from mindrec.state import apply
from mindrec.training.walk import Timeline, rows_at_cuts, walk

log = logging.getLogger(__name__)

TUNING_SHARE = 0.1  # of the events, the newest
TUNING_VISITS = 1000
TUNING_CLICKS = 2000  # a click has only one target, where a visit has several
MIN_TUNING_VISITS = 30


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
        size = len(self.interactions.items)
        catalogue = Sequences.from_lengths(np.arange(size), [size])
        lists = Lists.empty(len(query), options.k)
        for row in np.arange(len(query))[:, None]:
            user = query.take(row)
            scores = self._scores(user.histories, settings, options.exclude_seen)
            if options.boost is not None:
                scores *= np.exp(options.boost.bonuses)
            pairs = allowed_pairs(catalogue, user, excluded.take(row), options)
            lists.put(row, top_lists(pairs, scores[pairs.items], options.k))
        return lists

    def _scores(self, history: Sequences, settings: LiveSettings, exclude_seen: bool) -> np.ndarray:
        """Return each item's score for one history. None is negative, so that a boost lifts it."""
        counts = self.counts
        scores = counts.trend(settings.trend_half_life)
        if settings.co_visitation_weight:
            similar = counts.co_visitation(history, settings.query_length)
            scores += settings.co_visitation_weight * similar
        if settings.own_weight and not exclude_seen:
            scores += settings.own_weight * counts.own(history, settings.own_half_life)
        if settings.link_weight:
            (links,) = NearbyClicks.of(self.interactions, history, counts.span).links(
                settings.link_half_life, settings.link_backward_weight, (settings.link_fade,)
            )
            scores += settings.link_weight * links
        return np.maximum(scores, 0)

    def after(self, merged: Merged) -> "LiveRanker":
        """Return a ranker that has counted the new events, and can list their items."""
        interactions = merged.interactions.with_whole_catalogue()
        tables = self.interactions.histories, interactions.histories
        change = HistoryChange.between(*tables, merged.users, interactions.newest)
        counts = self.counts.after(interactions, change, merged.added)
        rules = Rules(self.rules.attributes, interactions.items, interactions.catalogue_size)
        return LiveRanker(interactions, rules, counts, self.settings)


class LiveTrending(Model[LiveRanker]):
    """The simple rival for live lists, which follows every event that it is told of.

    An item's score is a weighted sum of its decayed number of events, its cosine co-visitation with
    the user's items, and, where seen items may be listed, the user's own decayed count of it. Tuned
    by click, it adds links: how often the item was clicked soon before or after the user's last
    ones. An item can be listed from its first event on. It gives the same list for every value of
    `when`.

    Args:
        by: The kind of `replay` to tune for, "visit" or "click".
        as_guest: Tune for histories that hold only the visit's clicks, as in `replay`.
        target_events: The kinds of event to tune for. By default all.
        time_unit: What numeric timestamps count, as for `Recommender.fit`. It tells how long the
            pause between two visits is.

    Raises:
        ConfigError: If `by` or `as_guest` is invalid.
    """

    def __init__(
        self,
        *,
        by: str = "visit",
        as_guest: bool = False,
        target_events: Kinds = None,
        time_unit: str | None = None,
    ) -> None:
        self._kind = ReplayKind(by, as_guest)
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
        settings = _tuned(interactions, rules, kinds, self._kind)
        self._engine = LiveRanker(interactions, rules, counts, settings)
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
    interactions: Interactions, rules: Rules, target_kinds: np.ndarray, kind: ReplayKind
) -> dict[bool, LiveSettings]:
    """Return the settings with the best recall on the newest visits, for each kind of list."""
    chosen = {}
    for exclude_seen, examples in _examples(interactions, rules, target_kinds, kind).items():
        if len(examples) < MIN_TUNING_VISITS:
            log.info("LiveTrending: not tuned, because the newest tenth has too few %ss", kind.by)
            chosen[exclude_seen] = LiveSettings(link_weight=float(kind.is_by_click))
            continue
        grid = grid_of(is_by_click=kind.is_by_click, exclude_seen=exclude_seen)
        chosen[exclude_seen] = best_settings(examples, grid)
    return chosen


def _examples(
    interactions: Interactions, rules: Rules, target_kinds: np.ndarray, kind: ReplayKind
) -> dict[bool, list[TuningExample]]:
    """Replay the newest events, and return the examples for each value of `exclude_seen`."""
    times = np.asarray(interactions.histories.times)
    cut = np.quantile(times, 1 - TUNING_SHARE, method="lower").item()
    is_target = has_kind(interactions, target_kinds)
    limit = TUNING_CLICKS if kind.is_by_click else TUNING_VISITS
    visits = kind.sample(
        interactions, cut, interactions.day, is_target, exclude_seen=False, limit=limit, seed=0
    )
    past = interactions.keeping(times <= cut)
    untuned = LiveRanker(past, rules, LiveCounts.of(past, interactions.span), {})
    events = Timeline.of_events(interactions, cut)
    owners = interactions.users.codes(events.rows.users.values)[events.rows.users.places]
    cuts = rows_at_cuts(events, owners, visits)
    examples: dict[bool, list[TuningExample]] = {True: [], False: []}
    for row, walked in enumerate(walk(untuned, visits.starts, events)):
        state = cuts[row].told(walked, events)
        known = state.interactions
        if kind.as_guest:
            history = known.as_newest(visits.clicks.take(np.array([row])))
        else:
            history = known.histories.take(visits.users[[row]])
        terms = variants_of(known, state.counts, history, is_by_click=kind.is_by_click)
        targets = visits.targets[row]
        listable = state.counts.users_of_item > 0
        examples[False].append(TuningExample.of(terms, listable, targets))
        new_targets = np.setdiff1d(targets, history.items)
        if len(new_targets):
            listable[history.items] = False
            del terms["own"]
            examples[True].append(TuningExample.of(terms, listable, new_targets))
    return examples
