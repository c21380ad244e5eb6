"""A model beside the baselines, on one holdout."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mindrec.data.splits import Holdout, split
from mindrec.errors import DataError
from mindrec.evaluation.scoring import evaluate, summarize
from mindrec.models.baselines import BuyAgain, ItemKNN, Popular
from mindrec.models.ranker import Ranker
from mindrec.models.recommender import Recommender

log = logging.getLogger(__name__)

LABELS = {"mind": "mindrec", "item_knn": "ItemKNN", "popular": "Popular", "buy_again": "BuyAgain"}
_NOTES = {
    "users_without_history": "users have no clicks before the cut, and are not scored",
    "users_with_only_repeats": "users only repeat earlier items, and are not scored",
    "new_item_targets": "targets are new to the catalogue, and count as misses",
    "trained_targets": "targets were trained on, so mindrec's scores are too high",
}


@dataclass(frozen=True)
class Comparison:
    scores: dict[str, pd.DataFrame]
    depths: list[int]
    exclude_seen: bool

    @classmethod
    def run(
        cls, model: Recommender, train: pd.DataFrame, test: Holdout, by: str, k: Iterable[int], exclude_seen: bool
    ) -> "Comparison":
        scores = {"mind": evaluate(model, test, k=k, exclude_seen=exclude_seen)}
        baselines: dict[str, Ranker] = {"item_knn": _fair_item_knn(train, by), "popular": Popular()}
        for name, baseline in (baselines if exclude_seen else {**baselines, "buy_again": BuyAgain()}).items():
            scores[name] = evaluate(baseline.fit(train), test, k=k, exclude_seen=exclude_seen)
        return cls(scores, sorted(set(k)), exclude_seen)

    @cached_property
    def summaries(self) -> dict[str, pd.DataFrame]:
        return {name: summarize(scores) for name, scores in self.scores.items()}

    @property
    def metrics(self) -> list[str]:
        return [f"{name}@{k}" for k in self.depths for name in ("hit_rate", "recall", "ndcg", "mrr", "coverage")]

    @property
    def diagnostics(self) -> dict[str, float]:
        return self.summaries["mind"]["mean"].drop(self.metrics).to_dict()

    @property
    def counts(self) -> dict[str, int]:
        return self.scores["mind"].attrs["counts"]

    def notes(self) -> list[str]:
        repeats = "targets repeat an earlier click" + (", and are not scored" if self.exclude_seen else "")
        return [
            f"{self.counts[key]:,} {text}"
            for key, text in {**_NOTES, "repeat_targets": repeats}.items()
            if self.counts[key]
        ]

    def table(self) -> pd.DataFrame:
        """Text cells, a row for each metric: the mean and half the width of its 95% interval."""

        def cell(row: pd.Series) -> str:
            return f"{row['mean']:.4f}" + ("" if np.isnan(row["low"]) else f" ±{(row['high'] - row['low']) / 2:.4f}")

        return pd.DataFrame(
            {LABELS[name]: rows.loc[self.metrics].apply(cell, axis=1) for name, rows in self.summaries.items()}
        )

    def to_json(self) -> dict[str, Any]:
        kept = {name: summary.loc[self.metrics] for name, summary in self.summaries.items()}
        return {
            "metrics": {name: rows["mean"].to_dict() for name, rows in kept.items()},
            "intervals": {name: rows[["low", "high"]].dropna().T.to_dict("list") for name, rows in kept.items()},
            "diagnostics": self.diagnostics,
            "evaluation": self.counts,
        }


def _fair_item_knn(train: pd.DataFrame, by: str) -> ItemKNN:
    """Targets far ahead call for more recent clicks than the next click does, so tune on the same kind of split."""
    if by != "last":
        try:
            return ItemKNN(recent=ItemKNN().fit(*split(train, by)).recent)
        except DataError as error:
            log.info("tuning ItemKNN on last clicks, because the training events can't be split again: %s", error)
    return ItemKNN()
