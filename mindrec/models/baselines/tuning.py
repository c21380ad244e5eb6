"""Tunes a baseline's hyperparameters on held-out events, one at a time."""

import logging
import math
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mindrec.data.holdouts import EncodedHoldout
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.data.splits import Holdout, split_checked
from mindrec.errors import DataError
from mindrec.metrics import find_hits, ranking_metrics
from mindrec.models.baselines.mixture import Mixture, user_blocks
from mindrec.models.baselines.tables import Hyperparameters, Tables
from mindrec.ranking.rules import Options
from mindrec.ranking.whens import NOW, question_of

log = logging.getLogger(__name__)

DEPTH = 50  # the length of the lists that are scored
MIN_USERS = 30  # with fewer held-out users, nothing is tuned
# Tuning scores a sample of users whose histories hold about HISTORY_EVENTS events, within the
# bounds of USERS. Short histories give noisy scores and cost little, so more of them are taken.
USERS = (1000, 6000)
HISTORY_EVENTS = 200_000
MAX_EVENTS = 1_000_000  # a larger log is tuned on a sample of its users
MAX_PAIRS = 2 * 10**9  # of co-occurring clicks, which limits the setting `run`
# A step must improve the quality by this factor. A smaller gain is noise.
MIN_GAIN = 1.002

HALF_LIVES = (1 / 1000, 1 / 300, 1 / 100, 1 / 30, 1 / 10, 1 / 3, math.inf)
DECAYS = (0.0, 0.5, 1.0, 2.0, 4.0)
# The values that each setting may take.
STEPS: dict[str, tuple[float, ...]] = {
    "trend_share": (0.0, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0),
    "trend_life": HALF_LIVES,
    "own_share": (0.0, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0),
    "own_life": HALF_LIVES,
    "own_fade": DECAYS,
    "recent": (1, 3, 5, 10, 20, 50, 200),
    "query_fade": DECAYS,
    "query_life": HALF_LIVES,
    "pair_life": HALF_LIVES[2:],
    "run": (5, 15, 50, 200, 1000),
    "penalty": (10.0, 30.0, 100.0, 300.0, 1000.0, 3000.0),
}
# The similarities are tuned before the shares: once the trend outweighs poor similarities, better
# ones show no gain. Each step rebuilds them, so only the cheap settings get a second round.
_CHEAP = (
    "query_life",
    "recent",
    "query_fade",
    "own_share",
    "own_life",
    "own_fade",
    "trend_share",
    "trend_life",
)
ORDER = ("trend_life", "pair_life", "run", "penalty", *_CHEAP, *_CHEAP)


class Tuner:
    """Tunes by coordinate search, on the tables of a log and a holdout that follows it.

    Attributes:
        when: The question that the holdout tests, "now" or "later".
    """

    def __init__(self, tables: Tables, valid: Holdout, seed: int = 0) -> None:
        self.tables = tables
        self.when = question_of(valid) if tables.is_timed else NOW.name
        affordable = HISTORY_EVENTS * valid.history["user_id"].nunique() // len(valid.history)
        self._valid = valid.sample(int(np.clip(affordable, *USERS)), seed=seed)
        self._holdouts: dict[bool, EncodedHoldout] = {}
        self._similar: dict[Hyperparameters, list[sparse.csr_array]] = {}

    @classmethod
    def on_earlier_cut(
        cls,
        train: pd.DataFrame,
        by: str,
        fraction: float = 0.1,
        seed: int = 0,
        target_events: tuple[str, ...] = (),
    ) -> "Tuner | None":
        """Hold out part of `train` to tune on, as `split` would. Return None if it is too small."""
        if len(train) > MAX_EVENTS:
            users = pd.factorize(train["user_id"])[0]
            draws = np.random.default_rng(seed).random(users.max() + 1)
            train = train[draws[users] < MAX_EVENTS / len(train)]
        past = train
        valid = None
        try:
            if len(train):
                past, valid = split_checked(train, by, fraction, seed, None, target_events)
        except DataError as error:
            log.info("baselines: not tuned, because the events can't be split by %s: %s", by, error)
            return None
        if valid is None or len(valid.users()) < MIN_USERS:
            log.info(
                "baselines: not tuned, because a split by %s leaves too few users to tune on", by
            )
            return None
        return cls(Tables(Interactions.of(past)), valid, seed)

    def holdout(self, exclude_seen: bool) -> EncodedHoldout:
        """Return the held-out users in the tables' codes."""
        if exclude_seen not in self._holdouts:
            self._holdouts[exclude_seen] = EncodedHoldout.of(
                self.tables.interactions, self._valid, exclude_seen
            )
        return self._holdouts[exclude_seen]

    def tuned(
        self,
        settings: Hyperparameters,
        names: Collection[str],
        exclude_seen: bool,
        longest_run: float,
    ) -> Hyperparameters:
        """Step each named setting upwards for as long as that helps, or else downwards."""
        holdout = self.holdout(exclude_seen)
        if not len(holdout):
            return settings

        @cache
        def quality(candidate: Hyperparameters) -> float:
            return self._quality(candidate, holdout)

        for name in [name for name in ORDER if name in names]:
            steps = [step for step in STEPS[name] if name != "run" or step <= longest_run]
            start = steps.index(getattr(settings, name))
            for direction in (steps[start + 1 :], steps[:start][::-1]):
                before = settings
                for step in direction:
                    change: dict[str, Any] = {name: step}
                    candidate = replace(settings, **change)
                    if quality(candidate) <= quality(settings) * MIN_GAIN:
                        break
                    settings = candidate
                if settings is not before:
                    break
        self._similar.clear()
        return settings

    def _quality(self, settings: Hyperparameters, holdout: EncodedHoldout) -> float:
        """Return NDCG plus recall, since a baseline is compared on both."""
        mixture = Mixture.of(self.tables, settings)
        options = Options(DEPTH, holdout.exclude_seen)
        blocks = [holdout.query.take(rows) for rows in user_blocks(len(holdout))]
        # The `similar` term is the slow one, so its last three values are cached. The settings
        # of the other terms don't change it, and are blanked in the key.
        key = replace(settings, trend_share=0, trend_life=0, own_share=0, own_fade=0, own_life=0)
        similar = self._similar.pop(key, None)
        if similar is None:
            similar = [mixture.similar(block.histories) for block in blocks]
        self._similar = dict(list(self._similar.items())[-2:]) | {key: similar}
        listed = []
        for scores, block in zip(similar, blocks, strict=True):
            excluded = block.histories if holdout.exclude_seen else Sequences.empty(len(block))
            listed.append(mixture.best(scores, block, excluded, options).items)
        hits = find_hits(np.concatenate(listed), holdout.targets)
        metrics = ranking_metrics(hits, holdout.targets.lengths, DEPTH)
        return float(metrics["ndcg"].mean() + metrics["recall"].mean())


def longest_run(interactions: Interactions) -> float:
    """Return the longest `run` whose pairs can be counted in reasonable time."""
    return max(50, MAX_PAIRS / len(interactions.histories.items))
