"""The test that `train` and `evaluate` run: a model beside the tuned baselines, on one split."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import Interactions
from mindrec.data.splits import (
    Holdout,
    Moment,
    of_users,
    rolling_splits,
    share_in_last_basket,
    split,
    split_checked,
    without_kinds,
)
from mindrec.errors import ConfigError, DataError
from mindrec.evaluation.comparison import METRICS, Comparison
from mindrec.evaluation.past import events_until, just_before
from mindrec.evaluation.scoring import count_trained, encode_holdout
from mindrec.evaluation.separation import Separation, separation
from mindrec.limits import require_number
from mindrec.models.baselines import tuned_baselines
from mindrec.models.recommender import Recommender
from mindrec.notes import Sheet
from mindrec.ranking.whens import LATER

log = logging.getLogger(__name__)

# The models' keys in JSON, and their names in tables.
MODEL = "mind"
LIVE_BASELINE = "live_trending"
BASELINES = {
    "ease": "EASE",
    "item_knn": "ItemKNN",
    "buy_again": "BuyAgain",
    "trending": "Trending",
    "popular": "Popular",
    LIVE_BASELINE: "LiveTrending",
}
LABELS = {MODEL: "mindrec", **BASELINES}
# From these shares on, the results advise a different test.
MANY_REPEATS = 0.2
MANY_BASKETS = 0.3
MAX_TEST_CLICKS = 100
_HELD_OUT = {
    "last": "each user's last click",
    "time": "the newest events",
    "user": "the last clicks of users who were left out of training",
}
_NOTES = {
    "users_without_history": "users have no clicks before the cut, and are not scored",
    "users_with_only_repeats": "users only repeat earlier items, and are not scored",
    "new_item_targets": "targets are new to the catalogue, and count as misses",
}


class Cut(NamedTuple):
    """One division of a log into training events and a holdout.

    `fraction` is the share of `train` to hold out again, to tune the baselines on. Where several
    last clicks are held out, `test` has the very last, and `earlier` a holdout for each before it.
    """

    train: pd.DataFrame
    test: Holdout
    fraction: float
    earlier: tuple[Holdout, ...] = ()

    def learned_by(self, model: Recommender, exclude_seen: bool) -> int:
        """Count the targets that a model was trained on."""
        log = model.engine.interactions
        holdouts = (encode_holdout(log, test, exclude_seen) for test in (self.test, *self.earlier))
        return sum(count_trained(log, holdout) for holdout in holdouts)


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """How a model is tested: the checked options of `split` and `evaluate`."""

    by: str
    fraction: float
    at: Moment | None
    seed: int
    target_events: tuple[str, ...]
    negative_events: tuple[str, ...]
    depths: list[int]
    exclude_seen: bool
    test_users: int
    test_clicks: int = 1

    def __post_init__(self) -> None:
        require_number("test_clicks", self.test_clicks, 1, MAX_TEST_CLICKS, whole=True)
        if self.test_clicks > 1 and self.by != "last":
            raise ConfigError("test_clicks counts each user's last clicks: split by last")

    def split_json(self) -> dict[str, Any]:
        """Return the options that say what is held out, as JSON values."""
        at = None if self.at is None else str(self.at)
        fraction = float(self.fraction)
        return {"by": self.by, "fraction": fraction, "at": at, "test_clicks": int(self.test_clicks)}

    def cuts(self, events: pd.DataFrame, folds: int = 1) -> list[Cut]:
        """Split the log, and return the cuts, oldest first."""
        options: dict[str, Any] = {
            "fraction": self.fraction,
            "target_events": self.target_events,
            "negative_events": self.negative_events,
        }
        if self.by == "time":
            splits = rolling_splits(events, folds, at=self.at, **options)
        else:
            splits = [split(events, self.by, seed=self.seed, **options)]
        newest_train, newest_test = splits[-1]
        fraction = self.fraction
        if self.at is not None:
            held_out = 1 - len(newest_train) / len(events)
            fraction = min(max(held_out, 1e-6), 0.5)
        cuts = [
            Cut(train, test.sample(self.test_users, seed=self.seed), fraction)
            for train, test in splits
        ]
        if cuts[-1].test is not newest_test:
            log.info("scoring a sample of %d users; --test-users changes that", self.test_users)
        for _ in range(self.test_clicks - 1):
            cuts[-1] = self._with_earlier_click(cuts[-1])
        # Encoding refuses a holdout that can't be scored, before time is spent on training.
        for cut in cuts:
            for test in (cut.test, *cut.earlier):
                encode_holdout(Interactions(), test, self.exclude_seen)
        return cuts

    def _with_earlier_click(self, cut: Cut) -> Cut:
        """Hold out the last click that each user has left to train on, and score the same users."""
        kinds = self.target_events, self.negative_events
        users = cut.test.users()
        try:
            train, test = split_checked(cut.train, "last", self.fraction, self.seed, None, *kinds)
            test = Holdout(of_users(test.history, users), of_users(test.targets, users))
        except (ConfigError, DataError) as error:
            raise DataError(
                f"the histories are too short to hold out {self.test_clicks} clicks of each: "
                "lower test_clicks"
            ) from error
        return cut._replace(train=train, earlier=(*cut.earlier, test))

    def cut_before(self, events: pd.DataFrame, model: Recommender) -> Cut:
        """Hold out all of `events`, and take what the model held before them as the history."""
        interactions = model.engine.interactions
        times = np.asarray(interactions.clock.read(events))
        train = events_until(interactions, just_before(times))
        users = Vocabulary(events["user_id"].unique())
        history = of_users(train, users)
        if history.empty:
            raise DataError("none of the file's users has an earlier event in the model")
        targets = without_kinds(events, self.negative_events)
        test = Holdout(history, targets).sample(self.test_users, seed=self.seed)
        return Cut(train, test, self.fraction)


@dataclass(frozen=True)
class Results(ABC):
    """A model beside the tuned baselines, as the commands and the report present it."""

    comparison: Comparison
    protocol: Protocol

    @property
    def verdict(self) -> str:
        """The sentence on the model and the best baseline."""
        return verdict(self.comparison)

    @property
    def metrics(self) -> list[str]:
        """The rows of the table."""
        return self.comparison.metrics

    @property
    def counts(self) -> dict[str, int]:
        """How much was scored, and how much could not be."""
        return self.comparison.counts

    @abstractmethod
    def heading(self) -> str:
        """Say what the table scores."""

    @abstractmethod
    def notes(self) -> list[str]:
        """List what a reader of the table should know."""

    @abstractmethod
    def advice(self) -> list[str]:
        """List those of the notes that the reader should act on."""

    @abstractmethod
    def tested_on(self) -> str:
        """Say in plain words what was held out."""

    def headline(self) -> list[str]:
        """Say in a few plain lines what was tested, and how the model did."""
        counts = "{targets:,} targets of {users:,} users".format(**self.counts)
        return headline(self.comparison, f"{self.tested_on()}: {counts}")

    def table(self) -> pd.DataFrame:
        """Return a row for each metric and a column for each model, as text with intervals."""
        return text_table(self.comparison, self.metrics)

    def sheet(self) -> Sheet:
        """Return the results as `mindrec evaluate` prints them."""
        return {
            "above": [self.verdict, *self.against_lists(), "", self.heading()],
            "table": self.table().reset_index(names="").to_dict("list"),
            "below": [
                *self.measures(),
                *self.notes(),
                f"the lists that were scored: {self.call()}",
            ],
        }

    def against_lists(self) -> list[str]:
        """Return a sentence on the model and each set of finished lists."""
        names = [name for name in self.comparison.scores if name not in LABELS]
        return [
            self.comparison.sentence(LABELS[MODEL], name, f"the lists of {name}") for name in names
        ]

    def measures(self) -> list[str]:
        """List what was measured of the model alone."""
        return []

    def call(self) -> str:
        """Return the Python call that gives the kind of list that was scored."""
        k = self.comparison.depths[-1]
        repeats = "" if self.protocol.exclude_seen else ", exclude_seen=False"
        return f'model.recommend(users, k={k}, when="{self.comparison.when}"{repeats})'

    def to_json(self) -> dict[str, Any]:
        """Return the results as `--json` prints them."""
        return {
            **verdict_json(self.comparison),
            **metrics_json(self.comparison, self.metrics),
            "verdict": self.verdict,
            "evaluation": self.counts,
            "when": self.comparison.when,
            "call": self.call(),
            "notes": self.notes(),
        }


@dataclass(frozen=True)
class Assessment(Results):
    """The results of one cut. `remarks` are on its limits, and `fairer_tests` name others."""

    cut: Cut
    separation: Separation | None
    remarks: list[str]
    fairer_tests: list[str]

    @classmethod
    def of(
        cls,
        model: Recommender,
        cut: Cut,
        protocol: Protocol,
        lists: Mapping[str, pd.DataFrame],
        labels: pd.DataFrame | None = None,
    ) -> "Assessment":
        """Tune the baselines, and score them with the model and any finished `lists`.

        `labels` are the items' labels for `separation`.
        """
        require_comparable(lists, protocol)
        log.info("tuning and scoring the baselines")
        options: dict[str, Any] = {
            "exclude_seen": protocol.exclude_seen,
            "target_events": protocol.target_events,
        }
        clicks = without_kinds(cut.train, protocol.negative_events)
        baselines = tuned_baselines(
            clicks, protocol.by, fraction=cut.fraction, seed=protocol.seed, **options
        )
        models = {MODEL: model, **baselines, **lists}
        tests = cut.test, *cut.earlier
        comparison = Comparison.joined(
            [Comparison.run(models, test, k=protocol.depths, **options) for test in tests]
        )
        remarks = [baseline.limitation for baseline in baselines.values() if baseline.limitation]
        if comparison.when != LATER.name and model.engine.answers(LATER.name):
            remarks.append(
                'recommend(users) answers when="later" by default, which was not scored here: '
                "--split time scores it"
            )
        separated = None
        try:
            separated = separation(model, labels)
        except DataError as error:
            # Many logs have no labels at all, which is worth a remark only if some were given.
            if labels is not None:
                remarks.append(str(error))
        fairer_tests = _fairer_tests(cut, protocol, comparison.counts)
        return cls(comparison, protocol, cut, separated, remarks, fairer_tests)

    def measures(self) -> list[str]:
        means = self.diagnostics.items()
        line = ", ".join(f"{name} {value:.2f}" for name, value in means if name != "separation")
        return [line, self.separation.describe()] if self.separation else [line]

    @property
    def metrics(self) -> list[str]:
        return [f"{name}@{k}" for k in self.comparison.depths for name in (*METRICS, "coverage")]

    @property
    def diagnostics(self) -> dict[str, float]:
        """The means of the measures that only a `Recommender` has."""
        found = self.comparison.summaries[MODEL]["mean"].drop(self.metrics).to_dict()
        if self.separation is not None:
            found["separation"] = self.separation.value
        return found

    @property
    def new_items(self) -> dict[str, float]:
        """The recall on targets that had features but no clicks, if there are any."""
        return self.comparison.scores[MODEL].attrs["new_items"]

    def heading(self) -> str:
        targets = f"{'/'.join(self.protocol.target_events)} targets".strip()
        clicks = self.protocol.test_clicks
        split_by = self.protocol.by if clicks == 1 else f"last {clicks} clicks"
        return (
            f"split by {split_by}: {self.counts['targets']:,} {targets} of "
            f'{self.counts["users"]:,} users, asked "{self.comparison.when}", 95% intervals'
        )

    def tested_on(self) -> str:
        clicks = self.protocol.test_clicks
        if clicks > 1:
            return f"each user's last {clicks} clicks, one at a time"
        return _HELD_OUT[self.protocol.by]

    def advice(self) -> list[str]:
        return self.fairer_tests

    def notes(self) -> list[str]:
        texts = {**_NOTES, "repeat_targets": "targets repeat an earlier click"}
        if self.protocol.exclude_seen:
            texts["repeat_targets"] += ", and are not scored"
        notes = [f"{self.counts[key]:,} {text}" for key, text in texts.items() if self.counts[key]]
        if self.new_items:
            metric = self.comparison.headline_metric
            notes.append(
                f"{self.new_items['targets']:,} targets had features but no clicks: "
                f"on those, {metric} is {self.new_items[metric]:.4f}"
            )
        return notes + self.fairer_tests + self.remarks

    def means(self) -> pd.DataFrame:
        """Return a row for each metric, and a column for each model."""
        summaries = self.comparison.summaries
        return pd.DataFrame(
            {name: rows["mean"].reindex(self.metrics) for name, rows in summaries.items()}
        )

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "diagnostics": self.diagnostics,
            "new_items": self.new_items,
            "separation": self.separation and self.separation._asdict(),
        }


def scored_options(assessments: list[Assessment]) -> dict[str, Any]:
    """Return the options of `recommend` that were scored, so that examples show the same lists."""
    if not assessments:
        return {}
    newest = assessments[-1]
    return {"when": newest.comparison.when, "exclude_seen": newest.protocol.exclude_seen}


def text_table(comparison: Comparison, metrics: list[str]) -> pd.DataFrame:
    """Return a row for each metric and a column for each model, with cells like "0.12 ±0.01"."""

    def cell(row: pd.Series) -> str:
        if math.isnan(row["mean"]):  # finished lists have no coverage
            return ""
        if math.isnan(row["low"]):
            return f"{row['mean']:.4f}"
        return f"{row['mean']:.4f} ±{(row['high'] - row['low']) / 2:.4f}"

    columns = {
        name: rows.reindex(metrics).apply(cell, axis=1)
        for name, rows in comparison.summaries.items()
    }
    return pd.DataFrame(columns).rename(columns=LABELS)


def metrics_json(comparison: Comparison, metrics: list[str]) -> dict[str, Any]:
    """Return each model's means and intervals as JSON values."""
    means = {}
    intervals = {}
    for name, summary in comparison.summaries.items():
        rows = summary.reindex(metrics).dropna(how="all")
        means[name] = rows["mean"].to_dict()
        intervals[name] = rows[["low", "high"]].dropna().T.to_dict("list")
    return {"metrics": means, "intervals": intervals}


def best_baseline(comparison: Comparison) -> str:
    """Return the key of the baseline with the highest headline metric."""
    return comparison.best(name for name in comparison.scores if name in BASELINES)


def verdict(comparison: Comparison) -> str:
    """Say in one sentence how the model stands against the best baseline."""
    best = best_baseline(comparison)
    return comparison.sentence(LABELS[MODEL], best, f"the best baseline, {LABELS[best]}")


def headline(comparison: Comparison, tested_on: str) -> list[str]:
    """Say what `verdict` does in three lines, for a reader who doesn't know the metrics."""
    best = best_baseline(comparison)
    ours = LABELS[MODEL]
    rival = LABELS[best]
    gap, low, high = comparison.difference(best, comparison.headline_metric)
    subject = f"{ours} loses: it" if high < 0 else ours
    result = f"{subject} is {comparison.standing(best)} {rival}"
    if not math.isnan(low):
        is_clear = low > 0 or high < 0
        result += f": {100 * gap:+.1f} points, with a 95% interval of "
        result += f"{100 * low:+.1f} to {100 * high:+.1f}"
        result += "" if is_clear else ", which chance could explain"
    return [
        f"Tested on {tested_on}.",
        f"On average, {ours}'s top {comparison.headline_depth} held {comparison.mean(MODEL):.1%} "
        f"of them. The best tuned baseline, {rival}, held {comparison.mean(best):.1%}.",
        f"{result}.",
    ]


def verdict_json(comparison: Comparison) -> dict[str, Any]:
    """Return the verdict, and the paired difference from each rival, as JSON values."""

    def difference(rival: str, metric: str) -> dict[str, float | None]:
        values = zip(("mean", "low", "high"), comparison.difference(rival, metric), strict=True)
        return {name: None if math.isnan(value) else value for name, value in values}

    rivals = list(comparison.scores)[1:]
    return {
        "verdict": verdict(comparison),
        "best_baseline": best_baseline(comparison),
        "differences": {
            rival: {metric: difference(rival, metric) for metric in comparison.metrics}
            for rival in rivals
        },
    }


def require_comparable(lists: Mapping[str, pd.DataFrame], protocol: Protocol) -> None:
    """Refuse finished lists that don't suit the test, or that would be mistaken for a model."""
    if not isinstance(lists, Mapping) or not all(isinstance(name, str) for name in lists):
        raise ConfigError('lists must map names to frames, as in {"live": frame}')
    if lists and protocol.test_clicks > 1:
        raise ConfigError("finished lists can't follow a user's clicks: leave test_clicks at 1")
    for name in lists:
        if name in LABELS or name in LABELS.values():
            raise ConfigError(
                f"{name!r} is the name of a model in the comparison: give the lists another"
            )


def _fairer_tests(cut: Cut, protocol: Protocol, counts: dict[str, int]) -> list[str]:
    """Name a fairer test where the log has many baskets or many repeats."""
    advice = []
    baskets = 0.0 if protocol.by == "time" else share_in_last_basket(cut.test)
    if baskets >= MANY_BASKETS:
        advice.append(
            f"for {baskets:.0%} of the users this split cuts through a basket, so it tests "
            "completing one: --split time is the fairer test of what they take next"
        )
    repeats = counts["repeat_targets"] / (counts["repeat_targets"] + counts["targets"])
    if protocol.exclude_seen and repeats >= MANY_REPEATS:
        advice.append(
            f"{repeats:.0%} of the targets are repeats: "
            "if your lists may hold those, --repeats is fairer"
        )
    return advice
