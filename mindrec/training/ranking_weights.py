"""Fitting one question's weights to its examples."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from mindrec.data.sequences import Sequences
from mindrec.ranking.columns import Columns
from mindrec.ranking.features import FEATURES
from mindrec.ranking.pairs import top_places
from mindrec.ranking.regression import Choices, fit_weights
from mindrec.ranking.weights import Weights
from mindrec.ranking.whens import BY_VECTORS, When
from mindrec.training.ranking_examples import FittingData

Solver = Callable[[Choices, dict[str, float]], dict[str, float]]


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
    solve = partial(fit_weights, bounds=bounds | given | off, tied=tied)

    # Every example counts the same, however few of its targets are unseen.
    unseen_shares = unseen.totals(unseen.shares)
    all_shares = unseen_shares + own.totals(own.shares)
    scale = all_shares / np.maximum(unseen_shares, 1e-9)
    alone = unseen._replace(shares=unseen.shares * scale[unseen.pairs.rows()])
    fit_unseen = partial(_fit_unseen, solve, when, prior | start.personal)
    is_optional = when.improves_vectors and not (start.examples or fixed or without)
    if is_optional and not _beats_vectors(fit_unseen, alone):
        personal = dict(BY_VECTORS)
    else:
        personal = fit_unseen(alone)

    is_shared = np.isin(own.columns.names, unseen.columns.names)
    if not is_shared.all():
        offsets = own.columns.only(is_shared).weighted(personal)
        repeats = own._replace(columns=own.columns.only(~is_shared), offsets=offsets)
        rivals = _as_one_item(_contenders(unseen, personal, when), personal)
        personal |= solve(repeats.beside(rivals), personal)

    def for_guests(choices: Choices) -> Choices:
        is_kept = np.isin(choices.columns.names, item_columns)
        return choices._replace(columns=choices.columns.only(is_kept))

    choices = for_guests(unseen).beside(for_guests(own))
    guest = fit_weights(choices, start.guest, bounds | off, tied)
    return Weights(personal, start.guest | guest)


def _fit_unseen(
    solve: Solver, when: When, start: dict[str, float], choices: Choices
) -> dict[str, float]:
    """Fit the weights on the whole catalogue, and then again on any `contenders` by those."""
    weights = start | solve(choices, start)
    if not when.contenders:
        return weights
    return weights | solve(_contenders(choices, weights, when), weights)


def _contenders(choices: Choices, weights: dict[str, float], when: When) -> Choices:
    """Return each example's best few items, or all of them for a question without `contenders`."""
    if not when.contenders:
        return choices
    is_best = np.zeros(len(choices.shares), bool)
    is_best[top_places(choices.pairs, choices.columns.weighted(weights), when.contenders)[0]] = True
    best = choices.keep(is_best)
    return best._replace(offsets=np.zeros(len(best.shares)))


def _beats_vectors(fit: Callable[[Choices], dict[str, float]], choices: Choices) -> bool:
    """Tell whether weights from each half of the examples rank the other half's targets higher."""
    targets_so_far = choices.totals(choices.shares).cumsum()
    is_first_half = (targets_so_far <= targets_so_far[-1] / 2)[choices.pairs.rows()]
    gain = 0.0
    for is_scored in (is_first_half, ~is_first_half):
        scored = choices.keep(is_scored)
        gain += _dcg(scored, fit(choices.keep(~is_scored))) - _dcg(scored, BY_VECTORS)
    return gain > 0


def _dcg(choices: Choices, weights: dict[str, float]) -> float:
    """Return the targets' discounted cumulative gain, summed over the examples."""
    scores = choices.columns.weighted(weights)
    places, ranks = top_places(choices.pairs, scores, len(scores))
    return float(choices.shares[places] @ (1 / np.log2(ranks + 2)))


def _as_one_item(choices: Choices, weights: dict[str, float]) -> Choices:
    """Return each example's items as a single one, whose odds are their sum under these weights."""
    scores = choices.columns.weighted(weights) + choices.offsets
    odds = choices.totals(np.exp(np.clip(scores.astype(np.float64), -600, 600)))
    examples = len(choices.pairs)
    one_each = Sequences(np.zeros(examples, np.int32), np.arange(examples + 1))
    shares = choices.totals(choices.shares)
    return Choices(one_each, Columns.stack([], examples), shares, np.log(np.maximum(odds, 1e-300)))
