"""Several models' scores on the same targets, with paired intervals for their differences."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from mindrec.data.splits import Holdout, Kinds, without_kinds
from mindrec.errors import ConfigError
from mindrec.evaluation.intervals import Estimate
from mindrec.evaluation.scoring import (
    checked_depths,
    evaluate,
    joined_scores,
    own_target_events,
    summarize,
    with_targets,
)
from mindrec.models.base import Model

Models = Mapping[str, Model | pd.DataFrame]

METRICS = ("hit_rate", "recall", "ndcg", "mrr")
COLUMNS = [
    "model",
    "metric",
    "mean",
    "low",
    "high",
    "difference",
    "difference_low",
    "difference_high",
]


def compare(
    models: Models,
    test: Holdout,
    *,
    k: int | Iterable[int] = (10, 50),
    exclude_seen: bool = True,
    when: str | None = None,
    target_events: Kinds = None,
) -> pd.DataFrame:
    """Score several models on the same users, and set the first against each of the others.

    Args:
        models: Two or more fitted models, or frames of finished lists, by name.
        test: The holdout that `split` returned.
        k: The list length, or several.
        exclude_seen: Take the items of a user's history out of both the list and the targets.
        when: The question to ask, as for `evaluate`.
        target_events: Only events of these kinds are targets. By default those that the first
            model was fitted for. All models get the same targets.

    Returns:
        A row for each `model` and `metric`, with its `mean` and a 95% interval from `low` to
        `high`. `difference` is the first model's mean less this one's, with a paired interval
        from `difference_low` to `difference_high`. `attrs["verdict"]` is one sentence on the
        first model and its best rival, and `attrs["when"]` is the question that the first was
        asked.

    Raises:
        ConfigError: If `models` does not map two or more names to models, or an option is invalid.
        DataError: If a model was trained on any of the targets, the holdout has no user to score,
            or finished lists don't match its ids.
    """
    comparison = Comparison.run(
        models, test, k=k, exclude_seen=exclude_seen, when=when, target_events=target_events
    )
    return comparison.frame()


@dataclass(frozen=True)
class Comparison:
    """Several models' scores on a split or in a replay. The first model is the one being judged.

    Attributes:
        scores: A frame for each model, with a row for each list, indexed by its user.
        depths: The list lengths that were scored, in ascending order.
        headline_depth: The one that the verdict is about.
        when: The question that the first model was asked, or None for finished lists.
    """

    scores: dict[str, pd.DataFrame]
    depths: list[int]
    headline_depth: int
    when: str | None

    @classmethod
    def run(
        cls,
        models: Models,
        test: Holdout,
        *,
        k: int | Iterable[int],
        target_events: Kinds,
        **options: Any,
    ) -> "Comparison":
        """Evaluate each model on a holdout. `options` are passed on to `evaluate`."""
        has_names = isinstance(models, Mapping) and all(isinstance(name, str) for name in models)
        if not has_names or len(models) < 2:
            raise ConfigError(
                'models must map two or more names to models or lists, as in {"ours": a, "live": b}'
            )
        depths = checked_depths(k)
        first = next(iter(models))
        if target_events is None:
            target_events = own_target_events(models[first])
        elif isinstance(target_events, Iterable) and not isinstance(target_events, str):
            target_events = tuple(target_events)  # a generator could serve only one model
        # `evaluate` drops a model's own negative events, but all models need the same targets.
        test = with_targets(test, ())
        for model in models.values():
            if isinstance(model, Model) and model.engine.interactions.negative_kinds:
                targets = without_kinds(test.targets, model.engine.interactions.negative_kinds)
                test = Holdout(test.history, targets)
        scores = {
            name: evaluate(model, test, k=depths, target_events=target_events, **options)
            for name, model in models.items()
        }
        return cls(scores, depths, depths[-1], scores[first].attrs.get("when"))

    @classmethod
    def pooled(cls, comparisons: list["Comparison"]) -> "Comparison":
        """Join several cuts. A user counts once, as their periods are not independent."""
        first = comparisons[0]
        scores = {}
        for name in first.scores:
            if all(name in each.scores for each in comparisons):
                rows = pd.concat([each.scores[name][first.metrics] for each in comparisons])
                scores[name] = rows.groupby("user_id").mean()
        return cls(scores, first.depths, first.headline_depth, first.when)

    @classmethod
    def joined(cls, comparisons: list["Comparison"]) -> "Comparison":
        """Join the scores of several clicks of the same users, with a row for each click."""
        first = comparisons[0]
        if len(comparisons) == 1:
            return first
        scores = {
            name: joined_scores([each.scores[name] for each in comparisons])
            for name in first.scores
        }
        return cls(scores, first.depths, first.headline_depth, first.when)

    @property
    def first(self) -> str:
        """The name of the model being judged."""
        return next(iter(self.scores))

    @property
    def counts(self) -> dict[str, int]:
        """How much was scored for the first model, and how much could not be."""
        return self.scores[self.first].attrs["counts"]

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that have a value for each list."""
        return [f"{name}@{k}" for k in self.depths for name in METRICS]

    @property
    def headline_metric(self) -> str:
        """The metric that the verdict is about."""
        return f"recall@{self.headline_depth}"

    @cached_property
    def summaries(self) -> dict[str, pd.DataFrame]:
        """`summarize`'s frame for each model."""
        return {name: summarize(scores) for name, scores in self.scores.items()}

    def mean(self, name: str) -> float:
        """Return a model's mean of the headline metric."""
        return float(self.scores[name][self.headline_metric].mean())

    def best(self, names: Iterable[str]) -> str:
        """Return which of these models has the highest headline metric."""
        return max(names, key=self.mean)

    def difference(self, rival: str, metric: str) -> tuple[float, float, float]:
        """Return the first model's mean less the rival's, and its 95% interval over users."""
        gaps = self.scores[self.first][metric] - self.scores[rival][metric].to_numpy()
        estimate = Estimate.of_mean(gaps)
        return estimate.value, *estimate.interval()

    def standing(self, rival: str) -> str:
        """Return the words between the first model's name and a rival's, as "5.0% ahead of"."""
        ours = self.mean(self.first)
        theirs = self.mean(rival)
        if math.isclose(ours, theirs):
            return "level with"
        side = "ahead of" if ours > theirs else "behind"
        return f"{abs(ours - theirs) / theirs:.1%} {side}" if theirs else side

    def sentence(self, subject: str, rival: str, rival_label: str) -> str:
        """Say how the first model, which is called `subject`, stands against one rival."""
        ours = self.mean(self.first)
        theirs = self.mean(rival)
        gap, low, high = self.difference(rival, self.headline_metric)
        standing = self.standing(rival)
        figures = f"{self.headline_metric} {ours:.4f} against {theirs:.4f}"
        if self.when:
            figures += f' for when="{self.when}"'
        if not math.isnan(low):
            figures += f", a difference of {gap:+.4f}"
            figures += f" (95% paired interval {low:+.4f} to {high:+.4f})"
        if high < 0:
            return f"{subject} loses: it is {standing} {rival_label}, with {figures}."
        doubt = "" if low > 0 else ", which chance could explain"
        return f"{subject} is {standing} {rival_label}: {figures}{doubt}."

    def frame(self) -> pd.DataFrame:
        """Return the result that `compare` documents."""
        rows = []
        for name, summary in self.summaries.items():
            for metric in self.metrics:
                difference = (math.nan, math.nan, math.nan)
                if name != self.first:
                    difference = self.difference(name, metric)
                rows.append((name, metric, *summary.loc[metric], *difference))
        frame = pd.DataFrame(rows, columns=COLUMNS)
        rivals = list(self.scores)[1:]
        best = self.best(rivals)
        label = f"the best rival, {best}" if len(rivals) > 1 else best
        frame.attrs = {"verdict": self.sentence(self.first, best, label), "when": self.when}
        return frame
