"""Searching for the settings of `LiveTrending` that would have found the most targets."""

import math
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.models.baselines.live_terms import TREND_HALF_LIVES, LiveCounts, NearbyClicks

DEPTH = 10
# Only the items that are among this many best by some variant of a term are scored.
CANDIDATES_PER_VARIANT = 30

# The values that are tried. Half-lives are shares of the log's span.
QUERY_LENGTHS = (10, 30, 1000)
CO_VISITATION_WEIGHTS = (0.0, 0.1, 0.5, 1.5, 3.0, 30.0)
OWN_HALF_LIVES = (1 / 300, 1 / 30, 1 / 3)
OWN_WEIGHTS = (0.0, 0.03, 0.3, 3.0, 30.0)
# By click, the last few clicks say more. Going back to one may be less likely than it seems.
CLICK_QUERY_LENGTHS = (3, *QUERY_LENGTHS)
CLICK_CO_VISITATION_WEIGHTS = (*CO_VISITATION_WEIGHTS, 10.0, 100.0)
CLICK_OWN_WEIGHTS = (*OWN_WEIGHTS, -0.3, -3.0, -30.0, -1000.0)
LINK_HALF_LIVES = (1 / 1000, 1 / 100, 1 / 10, math.inf)
LINK_BACKWARD_WEIGHTS = (0.0, 1.0)
LINK_FADES = (0.1, 0.5, 0.75, 1.0)
LINK_WEIGHTS = (0.0, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)


class LiveSettings(NamedTuple):
    """The settings of `LiveTrending`. The defaults serve a log that is too small to tune on."""

    trend_half_life: float = 1 / 100
    query_length: int = 1000
    co_visitation_weight: float = 0.5
    own_half_life: float = 1 / 3
    own_weight: float = 0.3
    link_half_life: float = 1 / 10
    link_backward_weight: float = 1.0
    link_fade: float = 0.75
    link_weight: float = 0.0


class TermGrid(NamedTuple):
    """The values to try for one term: for each setting that changes it, and for its weight."""

    variants: dict[str, tuple[float, ...]]
    weight: str | None = None
    weights: tuple[float, ...] = (1.0,)

    def settings(self, choice: int) -> dict[str, Any]:
        """Return one of all the combinations, among which the weight changes fastest."""
        *variant, weight = list(product(*self.variants.values(), self.weights))[choice]
        chosen = dict(zip(self.variants, variant, strict=True))
        return chosen if self.weight is None else chosen | {self.weight: weight}


def grid_of(*, is_by_click: bool, exclude_seen: bool) -> dict[str, TermGrid]:
    """Return the terms to tune for one kind of replay and of list."""
    lengths = CLICK_QUERY_LENGTHS if is_by_click else QUERY_LENGTHS
    weights = CLICK_CO_VISITATION_WEIGHTS if is_by_click else CO_VISITATION_WEIGHTS
    grid = {
        "trend": TermGrid({"trend_half_life": TREND_HALF_LIVES}),
        "co_visitation": TermGrid({"query_length": lengths}, "co_visitation_weight", weights),
    }
    if not exclude_seen:
        own_weights = CLICK_OWN_WEIGHTS if is_by_click else OWN_WEIGHTS
        grid["own"] = TermGrid({"own_half_life": OWN_HALF_LIVES}, "own_weight", own_weights)
    if is_by_click:
        variants = {
            "link_half_life": LINK_HALF_LIVES,
            "link_backward_weight": LINK_BACKWARD_WEIGHTS,
            "link_fade": LINK_FADES,
        }
        grid["links"] = TermGrid(variants, "link_weight", LINK_WEIGHTS)
    return grid


def variants_of(
    log: Interactions, counts: LiveCounts, history: Sequences, *, is_by_click: bool
) -> dict[str, np.ndarray]:
    """Return each term as `[variants, items]`, in the order of its `TermGrid`."""
    longest = CLICK_QUERY_LENGTHS if is_by_click else QUERY_LENGTHS
    lengths = np.minimum(longest, history.event_count).tolist()
    by_length = {length: counts.co_visitation(history, length) for length in set(lengths)}
    terms = {
        "trend": np.stack([counts.trend(half_life) for half_life in TREND_HALF_LIVES]),
        "co_visitation": np.stack([by_length[length] for length in lengths]),
        "own": np.stack([counts.own(history, half_life) for half_life in OWN_HALF_LIVES]),
    }
    if is_by_click:
        nearby = NearbyClicks.of(log, history, counts.span)
        pairs = product(LINK_HALF_LIVES, LINK_BACKWARD_WEIGHTS)
        terms["links"] = np.concatenate([nearby.links(*pair, LINK_FADES) for pair in pairs])
    return terms


class TuningExample(NamedTuple):
    """One question's candidates.

    Attributes:
        terms: Each term as `[variants, candidates]`.
        hits: The places of the targets among the candidates.
        targets: The number of targets, including those that are no candidate.
    """

    terms: dict[str, np.ndarray]
    hits: np.ndarray
    targets: int

    @classmethod
    def of(
        cls, terms: dict[str, np.ndarray], listable: np.ndarray, targets: np.ndarray
    ) -> "TuningExample":
        """Keep the best of the items that `listable` marks."""
        items = np.flatnonzero(listable)
        variants = np.concatenate(list(terms.values()))[:, items]
        items = items[np.unique(_best_columns(variants, CANDIDATES_PER_VARIANT))]
        kept = {name: term[:, items] for name, term in terms.items()}
        return cls(kept, np.flatnonzero(np.isin(items, targets)), len(targets))

    def recalls(self, grid: dict[str, TermGrid], choices: dict[str, np.ndarray]) -> np.ndarray:
        """Return the recall for every combination of the terms' choices, with an axis for each."""
        scores = np.zeros(1)
        for name, term in grid.items():
            variants, weights = np.divmod(choices[name], len(term.weights))
            weighted = self.terms[name][variants] * np.array(term.weights)[weights, None]
            scores = scores[..., None, :] + weighted
        scores = np.maximum(scores, 0)
        found = np.zeros(scores.shape[:-1])
        for place in self.hits:
            # As in a list, the lower code wins a tie.
            score = scores[..., [place]]
            ahead = np.count_nonzero(scores[..., :place] >= score, axis=-1)
            ahead += np.count_nonzero(scores[..., place:] > score, axis=-1)
            found += ahead < DEPTH
        return found / self.targets


def best_settings(examples: list[TuningExample], grid: dict[str, TermGrid]) -> LiveSettings:
    """Return the settings with the best mean recall.

    Without links, every combination is tried. With them those would be too many, so all
    combinations of two terms are tried at a time, until no two can do better.
    """
    examples = [example for example in examples if len(example.hits)]
    blocks = list(combinations(grid, 2)) if "links" in grid else [tuple(grid)]
    sizes = {
        name: math.prod(map(len, term.variants.values())) * len(term.weights)
        for name, term in grid.items()
    }
    chosen = dict.fromkeys(grid, 0)
    best = 0.0
    waiting = list(blocks)
    while waiting and examples:
        block = waiting.pop(0)
        choices = {name: np.array([choice]) for name, choice in chosen.items()}
        choices |= {name: np.arange(sizes[name]) for name in block}
        recalls = np.asarray(sum(example.recalls(grid, choices) for example in examples))
        if recalls.max() > best:
            best = recalls.max()
            places = np.unravel_index(recalls.argmax(), recalls.shape)
            chosen = {name: choices[name][place] for name, place in zip(grid, places, strict=True)}
            waiting = [other for other in blocks if other != block]
    settings: dict[str, Any] = {"own_weight": 0.0}
    for name, term in grid.items():
        settings |= term.settings(chosen[name])
    return LiveSettings(**settings)


def _best_columns(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the places of the `count` largest values along the last axis, in any order."""
    if scores.shape[-1] <= count:
        return np.broadcast_to(np.arange(scores.shape[-1]), scores.shape)
    return np.argpartition(-scores, count, axis=-1)[..., :count]
