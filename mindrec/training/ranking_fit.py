"""Fitting the ranking's weights on the newest period, with a network that has not seen it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from mindrec.data.clock import LONG_AGO
from mindrec.data.impressions import impressions_until
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED
from mindrec.data.visits import has_kind
from mindrec.engine import Engine
from mindrec.ranking.link_table import LinkTable
from mindrec.ranking.recent import FADES
from mindrec.ranking.shortlists import HOT_ITEMS
from mindrec.ranking.targets import MAX_CLICKS, Examples, FittingPeriod, untimed_examples
from mindrec.ranking.weights import HALF_LIVES, MIN_MEMORY, Ranking, Weights, fallback_weights
from mindrec.ranking.whens import LATER, LIVE, NOW, WHENS
from mindrec.training.ranking_examples import fitting_data
from mindrec.training.ranking_weights import fit_question
from mindrec.training.validation import NextClicks

NEWEST_SHARE = 0.1
MIN_USERS = 20
# With so many clicks after another, a period teaches the next click even if nobody returns in it.
MIN_CLICKS = 500


class RankingSplit(NamedTuple):
    """A log, the same log before its newest period, and which of its events that period predicts.

    Attributes:
        start: The period begins after this time.
        is_target: For each event of `log`, whether it is a target.
    """

    log: Interactions
    past: Interactions
    start: float
    is_target: np.ndarray

    @classmethod
    def of(cls, interactions: Interactions, target_kinds: np.ndarray) -> "RankingSplit | None":
        """Split off the newest tenth of the events. Return None if it has too little to predict."""
        times = np.asarray(interactions.histories.times)
        is_past = times < np.quantile(times, 1 - NEWEST_SHARE, method="higher")
        if not is_past.any():
            return None
        split = cls.after(interactions, is_past, target_kinds)
        next_clicks = np.maximum(split.targets_by_user - 1, 0).sum()
        is_enough = len(split.returning) >= MIN_USERS or next_clicks >= MIN_CLICKS
        return split if is_enough and split.past.histories.lengths.max() >= 2 else None

    @classmethod
    def of_last_clicks(
        cls, interactions: Interactions, target_kinds: np.ndarray, seed: int
    ) -> "RankingSplit | None":
        """Split off the last clicks of a sample of users. Return None if they are too few."""
        histories = interactions.histories
        users = np.random.default_rng(seed).permutation(np.flatnonzero(histories.lengths > 2))
        if len(users) < MIN_USERS:
            return None
        is_last = np.zeros(histories.event_count, bool)
        is_last[histories.offsets[users[:MAX_CLICKS] + 1] - 1] = True
        return cls.without(interactions, is_last, target_kinds)

    @classmethod
    def without(
        cls, interactions: Interactions, is_held_out: np.ndarray, target_kinds: np.ndarray
    ) -> "RankingSplit":
        """Split off the events where a mask is true, for a ranking without times."""
        is_target = is_held_out & has_kind(interactions, target_kinds)
        return cls(interactions, interactions.keeping(~is_held_out), LONG_AGO, is_target)

    @classmethod
    def after(
        cls, interactions: Interactions, before: np.ndarray, target_kinds: np.ndarray
    ) -> "RankingSplit":
        """Split after the newest of the events where `before` is true, of which there are some."""
        times = np.asarray(interactions.histories.times)
        start = times[before].max().item()
        is_past = times <= start
        past = impressions_until(interactions.keeping(is_past), start)
        return cls(interactions, past, start, ~is_past & has_kind(interactions, target_kinds))

    @property
    def targets_by_user(self) -> np.ndarray:
        return self.log.histories.items_only().keep(self.is_target).lengths

    @property
    def returning(self) -> np.ndarray:
        """The users who have both a history and a target."""
        return np.flatnonzero((self.past.histories.lengths > 0) & (self.targets_by_user > 0))

    def period(self, engine: Engine, seed: int, sample_share: float = 1.0) -> FittingPeriod:
        """Return the period to draw examples from, for an engine that knows only the past."""
        assert engine.ranking is not None
        day = engine.ranking.day
        scored_items = min(len(engine.table), HOT_ITEMS)
        rng = np.random.default_rng(seed)
        return FittingPeriod(
            self.log, self.start, self.is_target, day, scored_items, rng, sample_share
        )

    def fitted_ranking(
        self,
        engine: Engine,
        seed: int,
        sample_share: float = 1.0,
        *,
        fixed: dict[str, dict[str, float]] | None = None,
        days: float = math.inf,
        questions: Collection[str] = WHENS,
    ) -> Ranking:
        """Return the engine's ranking with weights fitted on the period, starting from its own.

        Args:
            engine: Knows only the past.
            seed: For the samples of users and items.
            sample_share: The share of the usual number of examples to fit on.
            fixed: By question, weights that are given and not fitted.
            days: The period's length. A question whose `min_days` is more keeps its weights.
            questions: The names of those to fit, as far as the log allows.
        """
        assert engine.ranking is not None
        period = self.period(engine, seed, sample_share)
        asked = [WHENS[name] for name in questions]
        drawn = {
            when.name: when.targets(period if when.is_long_term else period.beginning())
            for when in asked
            if when.targets is not None and days >= when.min_days
            if engine.ranking.has_times or not when.needs_times
        }
        return _fitted(engine, period, drawn, fixed or {})


def fitted_on_clicks(engine: Engine, clicks: NextClicks, seed: int, sample_share: float) -> Ranking:
    """Return a ranking without times with weights for "now", from clicks that the engine lacks."""
    log = engine.interactions
    nothing = np.zeros(log.histories.event_count, bool)
    period = RankingSplit(log, log, LONG_AGO, nothing).period(engine, seed, sample_share)
    rows = period.affordable(clicks.histories.lengths)
    known = clicks.users[rows], clicks.histories.take(rows), clicks.items[rows]
    return _fitted(engine, period, {NOW.name: untimed_examples(*known, len(rows))}, {})


def _fitted(
    engine: Engine,
    period: FittingPeriod,
    drawn: Mapping[str, Examples | None],
    fixed: dict[str, dict[str, float]],
) -> Ranking:
    """Return the engine's ranking with weights for each question that has enough examples."""
    assert engine.ranking is not None
    weights = dict(engine.ranking.weights)
    for name, examples in drawn.items():
        least = 1 if name in weights else MIN_USERS
        if examples is None or min(len(examples.users), examples.population) < least:
            continue
        start = weights.get(name, Weights({}, WHENS[name].guest_fallback))
        data = fitting_data(engine, period, WHENS[name], examples)
        # The products are too small to gain from threads, which stall on a busy machine.
        with threadpool_limits(1, "blas"):
            fitted = fit_question(WHENS[name], data, start, fixed.get(name, {}))
        weights[name] = fitted._replace(examples=examples.population)
    return replace(engine.ranking, weights=weights)


def reweighted(engine: Engine, interactions: Interactions) -> Ranking | None:
    """Return the engine's ranking with weights that have also learned from the unlearned events.

    `interactions` is the engine's log with any new events. The network has not seen those, so
    they can be replayed without training a second one.
    """
    is_learned = interactions.histories.marked(LEARNED)
    if not is_learned.any():
        return engine.ranking
    kinds = interactions.kind_codes(engine.trained.target_events)
    seed = engine.trained.schedule.seed
    ranking = engine.ranking
    if ranking is not None and _needs_new_weights(ranking, interactions):
        split = RankingSplit.of(interactions, kinds)
        if split is not None:
            return _refitted(engine, split, list(WHENS), split.log.span or 1.0)
        # Until then, a question that lacks weights borrows those for the coming days.
        borrowed = dict.fromkeys(fallback_weights(), ranking.weights[LATER.name])
        ranking = replace(ranking, weights=borrowed | ranking.weights)
        if len(ranking.half_lives) != len(HALF_LIVES):
            return ranking
    elif not engine.is_ranked(NOW.name):
        ranking = _with_first_weights(engine, interactions, kinds)
    if ranking is None or is_learned.all():
        return ranking

    days = 0.0
    if ranking.has_times:
        split = RankingSplit.after(interactions, is_learned, kinds)
        days = (float(interactions.newest) - float(split.start)) / ranking.day
    else:
        split = RankingSplit.without(interactions, ~is_learned, kinds)
    if not split.is_target.any():
        return ranking
    past = replace(engine, ranking=ranking).rewound(split.past)
    weights = {}
    for when, newer in split.fitted_ranking(past, seed, days=days).weights.items():
        older = ranking.weights.get(when, newer)
        weights[when] = older if newer is older else older.averaged_with(newer)
    return replace(ranking, weights=weights)


def _needs_new_weights(ranking: Ranking, interactions: Interactions) -> bool:
    """Tell whether the half-lives are not today's, or were guessed from a much shorter log."""
    is_outdated = len(ranking.half_lives) != len(HALF_LIVES)
    return ranking.has_times and (is_outdated or interactions.day > 3 * ranking.day)


def _with_first_weights(
    engine: Engine, interactions: Interactions, kinds: np.ndarray
) -> Ranking | None:
    """Return the ranking with weights for the questions that follow the visit, if they can be had.

    They count as few examples, so those from events that the network has not seen soon take over.
    """
    old = engine.ranking
    if old is not None and old.has_times:
        split = RankingSplit.of(interactions, kinds)
    else:
        split = RankingSplit.of_last_clicks(interactions, kinds, engine.trained.schedule.seed)
    if split is None:
        return old
    fitted = _refitted(engine, split, [NOW.name, LIVE.name], old.span if old else 0.0)
    if NOW.name not in fitted.weights:
        return old
    first = fitted.weights[NOW.name]
    weights = fitted.weights | {NOW.name: first._replace(examples=min(first.examples, MIN_MEMORY))}
    if old is not None:
        fitted = replace(old, changed_events=fitted.changed_events)
        weights = old.weights | {name: each for name, each in weights.items() if each.examples}
    return replace(fitted, weights=weights, links=LinkTable.of_learned(interactions))


def _refitted(engine: Engine, split: RankingSplit, questions: list[str], span: float) -> Ranking:
    """Fit some questions' weights anew on a split, with the half-lives for this span.

    The network has learned most of the split's targets, so its scores would look better than they
    are. Their weights are therefore kept as they were, or taken from the nearest question.
    """
    old = engine.ranking.weights if engine.ranking else {}
    fixed = {}
    for when in (NOW, LIVE, LATER):
        nearest = old.get(when.name) or old.get(LIVE.name) or old.get(LATER.name)
        weights = nearest.personal if nearest else fallback_weights()[LIVE.name].personal
        names = [
            f"{term}{part}"
            for term in ("interest.", "repeat.interest_")
            for part in ("best", "taste", *(f"visit_{fade}" for fade in FADES))
        ]
        fixed[when.name] = {name: weights.get(name, 0.0) for name in names}
    past = replace(engine, ranking=Ranking.of(split.past, span)).with_interactions(split.past)
    seed = engine.trained.schedule.seed
    fitted = split.fitted_ranking(past, seed, fixed=fixed, questions=questions)
    return replace(fitted, changed_events=len(split.is_target))
