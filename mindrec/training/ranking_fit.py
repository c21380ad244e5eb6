"""Fitting the ranking's weights on the newest period, with a network that has not seen it."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mindrec.data.impressions import impressions_until
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED, Sequences
from mindrec.engine import Engine
from mindrec.ranking.features import ITEM_FEATURES, Features
from mindrec.ranking.regression import Choices, fit_weights
from mindrec.ranking.weights import (
    FALLBACK,
    HALF_LIVES,
    LATELY,
    PASSED,
    PROFILE,
    UNCLICKED,
    Ranking,
    Weights,
)
from mindrec.training.ranking_examples import Replay

NEWEST_SHARE = 0.1
MIN_USERS = 20

# The last hour, the time of day and single events say little about the coming days, and a few
# moments are too few to learn even that from.
_ONLY_LIVE = r"trend[._]([01]$|faint)|repeat\.(hour|events_0)"
_POSITIVE = (0.0, np.inf)
_BOUNDS = {
    # Retrieval relies on these favouring the items that it finds for them.
    "interest.best": (0.02, np.inf),
    "together.all": _POSITIVE,
    "together.users": _POSITIVE,
    # A rush of users must never lower an item, nor passing it over raise it.
    **{f"trend.{kind}{rung}": _POSITIVE for kind in ("", "faint_") for rung in range(3)},
    "shown.passes": (-np.inf, 0.0),
}


class RankingSplit(NamedTuple):
    """A log, the same log before its newest period, and which of its events that period predicts.

    Attributes:
        is_target: For each event of `log`, whether it is a target.
    """

    log: Interactions
    past: Interactions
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
        histories = interactions.histories
        times = np.asarray(histories.times)
        newest = times[before].max().item()
        is_past = times <= newest
        past = replace(interactions, histories=histories.keep(is_past), newest=newest)
        is_target = ~is_past
        if len(target_kinds):
            is_target &= np.isin(np.asarray(histories.kinds), target_kinds)
        return cls(interactions, impressions_until(past, newest), is_target)

    @property
    def returning(self) -> np.ndarray:
        """The users who have both a history and a target."""
        has_target = self.log.histories.items_only().keep(self.is_target).lengths > 0
        return np.flatnonzero((self.past.histories.lengths > 0) & has_target)

    def fitted_ranking(
        self,
        engine: Engine,
        seed: int,
        sample_share: float = 1.0,
        *,
        fixed: dict[str, dict[str, float]] | None = None,
        fits_later: bool = True,
    ) -> Ranking:
        """Return the engine's ranking with weights fitted on the period, starting from its own.

        Args:
            engine: Knows only the past.
            seed: For the samples of users and items.
            sample_share: The share of the usual number of examples to fit on.
            fixed: By question, weights that are given and not fitted.
            fits_later: If false, the weights for "later" stay as they are.
        """
        assert engine.ranking is not None
        replay = Replay(self.log, self.is_target, engine, seed, sample_share)
        drawn = {
            "later": replay.coming_days() if fits_later else None,
            "live": replay.visits(),
            "shown": replay.shown_lists(),
        }
        weights = dict(engine.ranking.weights)
        for when, examples in drawn.items():
            if examples is None or len(examples.users) < (1 if when in weights else MIN_USERS):
                continue
            choices = replay.choices(when, examples)
            start = weights.get(when, Weights({}, {}))
            fitted = fit_question(when, *choices, start, (fixed or {}).get(when, {}))
            weights[when] = fitted._replace(examples=examples.population)
        return replace(engine.ranking, weights=weights)


def fit_question(
    when: str,
    unseen: Choices,
    own: Choices,
    start: Weights,
    fixed: dict[str, float],
    without: str = "",
) -> Weights:
    """Fit one question's weights: on unseen items first, then `repeat.*`, then a guest's.

    `without` is a regular expression for the features to leave out, for ablations.
    """
    unused = "|".join(filter(None, [without, _ONLY_LIVE if when == "later" else ""]))
    names = [*unseen.features.names, *own.features.names]
    off = {name: (0.0, 0.0) for name in names if unused and re.search(unused, name)}
    given = {name: (value, value) for name, value in fixed.items()}
    # Among items that were all chosen to be shown, more users need not mean more clicks.
    bounds = {} if when == "shown" else _BOUNDS
    prior = UNCLICKED | PASSED | PROFILE | ({} if start.examples or when == "shown" else LATELY)

    # Every example counts the same, however few of its targets are unseen.
    unseen_shares = unseen.totals(unseen.shares)
    all_shares = unseen_shares + own.totals(own.shares)
    scale = all_shares / np.maximum(unseen_shares, 1e-9)
    alone = unseen._replace(shares=unseen.shares * scale[unseen.pairs.rows()])
    personal = prior | start.personal
    personal |= fit_weights(alone, personal, bounds | given | off)

    # With those weights settled, all of an example's unseen items can be taken as one.
    scores = unseen.features.weighted(personal) + unseen.offsets
    odds = unseen.totals(np.exp(np.clip(scores.astype(np.float64), -600, 600)))
    examples = len(unseen.pairs)
    one_each = Sequences(np.zeros(examples, np.int32), np.arange(examples + 1))
    no_features = Features([], np.zeros((0, examples), np.float32))
    rest = Choices(one_each, no_features, unseen_shares, np.log(np.maximum(odds, 1e-300)))
    is_repeat = np.array([name.startswith("repeat.") for name in own.features.names])
    if is_repeat.any():
        offsets = own.features.only(~is_repeat).weighted(personal)
        repeats = own._replace(features=own.features.only(is_repeat), offsets=offsets)
        personal |= fit_weights(repeats.beside(rest), personal, given | off)

    def of_items(choices: Choices) -> Choices:
        is_general = np.array(
            [bool(re.match(ITEM_FEATURES, name)) for name in choices.features.names]
        )
        return choices._replace(features=choices.features.only(is_general))

    guest = fit_weights(of_items(unseen).beside(of_items(own)), start.guest, bounds | off)
    return Weights(personal, start.guest | guest)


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
        # Until then, a ranking of format 2 answers both questions with the same weights.
        ranking = replace(ranking, weights={"live": ranking.weights["later"]} | ranking.weights)
    if is_learned.all() or len(ranking.half_lives) != len(HALF_LIVES):
        return ranking
    split = RankingSplit.after(interactions, is_learned, kinds)
    if not len(split.returning):
        return ranking
    past = engine.with_interactions(split.past)
    # A few hours would teach "later" the next minutes instead of the coming days.
    fits_later = float(interactions.newest) - float(split.past.newest) >= ranking.day / 2
    weights = {}
    for when, newer in split.fitted_ranking(past, seed, fits_later=fits_later).weights.items():
        older = ranking.weights.get(when, newer)
        weights[when] = older if newer is older else older.averaged_with(newer)
    return replace(ranking, weights=weights)


def _needs_new_weights(ranking: Ranking, interactions: Interactions) -> bool:
    """Tell whether the half-lives are format 2's, or were guessed from a much shorter log."""
    is_format_2 = len(ranking.half_lives) != len(HALF_LIVES)
    return is_format_2 or interactions.day > 3 * ranking.day


def _refitted(engine: Engine, split: RankingSplit, seed: int) -> Ranking:
    """Fit all weights anew on the newest tenth of the log, with today's half-lives.

    The network has learned most of that period, so its scores would look better than they are.
    Their weights are therefore kept as they were.
    """
    old = engine.ranking
    assert old is not None
    fixed = {}
    for when in FALLBACK:
        weights = old.weights.get(when, old.weights["later"]).personal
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
