"""Fitting the ranking's weights on the newest period, with a network that has not seen it."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mindrec.data.impressions import impressions_until
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED, Sequences
from mindrec.data.visits import has_kind
from mindrec.engine import Engine
from mindrec.ranking.columns import Columns
from mindrec.ranking.features import FEATURES
from mindrec.ranking.regression import Choices, fit_weights
from mindrec.ranking.shortlists import HOT_ITEMS
from mindrec.ranking.targets import FittingPeriod
from mindrec.ranking.weights import HALF_LIVES, Ranking, Weights, fallback_weights
from mindrec.ranking.whens import LATER, WHENS, When
from mindrec.training.ranking_examples import FittingData, fitting_data

NEWEST_SHARE = 0.1
MIN_USERS = 20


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
        """Split off the newest tenth of the events. Return None if too few users return in it."""
        times = np.asarray(interactions.histories.times)
        is_past = times < np.quantile(times, 1 - NEWEST_SHARE, method="higher")
        if not is_past.any():
            return None
        split = cls.after(interactions, is_past, target_kinds)
        if len(split.returning) < MIN_USERS or split.past.histories.lengths.max() < 2:
            return None
        return split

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
    def returning(self) -> np.ndarray:
        """The users who have both a history and a target."""
        has_target = self.log.histories.items_only().keep(self.is_target).lengths > 0
        return np.flatnonzero((self.past.histories.lengths > 0) & has_target)

    def period(self, engine: Engine, seed: int, sample_share: float = 1.0) -> FittingPeriod:
        """Return the period to draw examples from, for an engine that knows only the past."""
        scored_items = min(len(engine.table), HOT_ITEMS)
        rng = np.random.default_rng(seed)
        return FittingPeriod(
            self.log, self.start, self.is_target, engine.day, scored_items, rng, sample_share
        )

    def fitted_ranking(
        self,
        engine: Engine,
        seed: int,
        sample_share: float = 1.0,
        *,
        fixed: dict[str, dict[str, float]] | None = None,
        days: float = math.inf,
    ) -> Ranking:
        """Return the engine's ranking with weights fitted on the period, starting from its own.

        Args:
            engine: Knows only the past.
            seed: For the samples of users and items.
            sample_share: The share of the usual number of examples to fit on.
            fixed: By question, weights that are given and not fitted.
            days: The period's length. A question whose `min_days` is more keeps its weights.
        """
        assert engine.ranking is not None
        period = self.period(engine, seed, sample_share)
        drawn = {
            name: when.targets(period)
            for name, when in WHENS.items()
            if when.targets is not None and days >= when.min_days
        }
        weights = dict(engine.ranking.weights)
        for name, examples in drawn.items():
            if examples is None or len(examples.users) < (1 if name in weights else MIN_USERS):
                continue
            data = fitting_data(engine, period, WHENS[name], examples)
            start = weights.get(name, Weights({}, {}))
            fitted = fit_question(WHENS[name], data, start, (fixed or {}).get(name, {}))
            weights[name] = fitted._replace(examples=examples.population)
        return replace(engine.ranking, weights=weights)


def fit_question(
    when: When, data: FittingData, start: Weights, fixed: dict[str, float], without: str = ""
) -> Weights:
    """Fit one question's weights: on unseen items first, then those of own items, then a guest's.

    `without` is a regular expression for the columns to leave out, for ablations.
    """
    unseen, own, item_columns = data
    prior: dict[str, float] = {}
    bounds: dict[str, tuple[float, float]] = {}
    unused = [without]
    for kind in FEATURES:
        prior |= kind.prior
        if when.is_bounded:
            bounds |= kind.bounds
        if when.is_long_term:
            unused.append(kind.short_term)
    if not start.examples:
        prior |= when.first_prior
    tied = [kind.tied for kind in FEATURES if kind.tied]
    pattern = "|".join(filter(None, unused))
    off = {name: (0.0, 0.0) for name in own.columns.names if pattern and re.search(pattern, name)}
    given = {name: (value, value) for name, value in fixed.items()}

    # Every example counts the same, however few of its targets are unseen.
    unseen_shares = unseen.totals(unseen.shares)
    all_shares = unseen_shares + own.totals(own.shares)
    scale = all_shares / np.maximum(unseen_shares, 1e-9)
    alone = unseen._replace(shares=unseen.shares * scale[unseen.pairs.rows()])
    personal = prior | start.personal
    personal |= fit_weights(alone, personal, bounds | given | off, tied)

    is_shared = np.isin(own.columns.names, unseen.columns.names)
    if not is_shared.all():
        offsets = own.columns.only(is_shared).weighted(personal)
        repeats = own._replace(columns=own.columns.only(~is_shared), offsets=offsets)
        choices = repeats.beside(_as_one_item(unseen, personal))
        personal |= fit_weights(choices, personal, bounds | given | off, tied)

    def for_guests(choices: Choices) -> Choices:
        is_kept = np.isin(choices.columns.names, item_columns)
        return choices._replace(columns=choices.columns.only(is_kept))

    choices = for_guests(unseen).beside(for_guests(own))
    guest = fit_weights(choices, start.guest, bounds | off, tied)
    return Weights(personal, start.guest | guest)


def _as_one_item(choices: Choices, weights: dict[str, float]) -> Choices:
    """Return each example's items as a single one, whose odds are their sum under these weights."""
    scores = choices.columns.weighted(weights) + choices.offsets
    odds = choices.totals(np.exp(np.clip(scores.astype(np.float64), -600, 600)))
    examples = len(choices.pairs)
    one_each = Sequences(np.zeros(examples, np.int32), np.arange(examples + 1))
    shares = choices.totals(choices.shares)
    return Choices(one_each, Columns.stack([], examples), shares, np.log(np.maximum(odds, 1e-300)))


def reweighted(engine: Engine, interactions: Interactions) -> Ranking | None:
    """Return the engine's ranking with weights that have also learned from the unlearned events.

    `interactions` is the engine's log with any new events. The network has not seen those, so
    they can be replayed without training a second one.
    """
    ranking = engine.ranking
    if ranking is None:
        return None
    is_learned = interactions.histories.marked(LEARNED)
    if not is_learned.any():
        return ranking
    kinds = interactions.kind_codes(engine.trained.target_events)
    seed = engine.trained.schedule.seed
    if _needs_new_weights(ranking, interactions):
        split = RankingSplit.of(interactions, kinds)
        if split is not None:
            return _refitted(engine, split, seed)
        # Until then, a question that lacks weights borrows those for the coming days.
        borrowed = dict.fromkeys(fallback_weights(), ranking.weights[LATER.name])
        ranking = replace(ranking, weights=borrowed | ranking.weights)
    if is_learned.all() or len(ranking.half_lives) != len(HALF_LIVES):
        return ranking
    split = RankingSplit.after(interactions, is_learned, kinds)
    if not len(split.returning):
        return ranking
    past = engine.with_interactions(split.past)
    days = (float(interactions.newest) - float(split.start)) / ranking.day
    weights = {}
    for when, newer in split.fitted_ranking(past, seed, days=days).weights.items():
        older = ranking.weights.get(when, newer)
        weights[when] = older if newer is older else older.averaged_with(newer)
    return replace(ranking, weights=weights)


def _needs_new_weights(ranking: Ranking, interactions: Interactions) -> bool:
    """Tell whether the half-lives are not today's, or were guessed from a much shorter log."""
    is_outdated = len(ranking.half_lives) != len(HALF_LIVES)
    return is_outdated or interactions.day > 3 * ranking.day


def _refitted(engine: Engine, split: RankingSplit, seed: int) -> Ranking:
    """Fit all weights anew on the newest tenth of the log, with today's half-lives.

    The network has learned most of that period, so its scores would look better than they are.
    Their weights are therefore kept as they were.
    """
    old = engine.ranking
    assert old is not None
    fixed = {}
    for when in fallback_weights():
        weights = old.weights.get(when, old.weights[LATER.name]).personal
        names = [
            f"{term}{part}"
            for term in ("interest.", "repeat.interest_")
            for part in ("best", "taste")
        ]
        fixed[when] = {name: weights.get(name, 0.0) for name in names}
    ranking = Ranking.of(split.past, split.log.span or 1.0)
    past = replace(engine, ranking=ranking).with_interactions(split.past)
    fitted = split.fitted_ranking(past, seed, fixed=fixed)
    return replace(fitted, changed_events=len(split.is_target))
