"""The baselines' public classes, and `tuned_baselines`."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from mindrec.data.batch import Batch
from mindrec.data.cells import attributes_of
from mindrec.data.events import as_events, chosen_kinds, with_linked_users
from mindrec.data.interactions import Interactions
from mindrec.data.splits import SPLITS, Holdout, Kinds
from mindrec.errors import DataError, MindrecWarning
from mindrec.limits import MACHINE_MEMORY, MAX_HISTORY, MAX_K, require_choice, require_number
from mindrec.models import answers
from mindrec.models.base import Model
from mindrec.models.baselines.mixture import Mixture, MixtureRanker
from mindrec.models.baselines.tables import Hyperparameters, Tables
from mindrec.models.baselines.tuning import STEPS, Tuner, longest_run
from mindrec.models.request import Ids, Request, Texts, question
from mindrec.ranking.rules import Rules
from mindrec.ranking.whens import LATER, NOW, WHENS
from mindrec.state import apply

# Unless it is asked for the whole catalogue, `tuned_baselines` lets EASE's last solution take this
# many operations for each event. Its time then grows with the log, as that of training does.
EASE_OPERATIONS_PER_EVENT = 10**7

# These are tuned for one question only: the next click depends on the order of a history, and the
# coming days on its times.
_ONLY_FOR = dict.fromkeys(("recent", "query_fade", "own_fade"), NOW.name)
_ONLY_FOR |= dict.fromkeys(("pair_life", "query_life", "own_life"), LATER.name)
_OWN = ("own_share", "own_life", "own_fade")
_MIXED = ("recent", "query_fade", "query_life", "trend_share", "trend_life", *_OWN)
# Where tuning starts, and what a log too small to tune on gets.
_STARTS = {
    NOW.name: Hyperparameters(query_fade=1.0, trend_share=0.03, own_share=1.0),
    LATER.name: Hyperparameters(
        pair_life=1 / 3,
        recent=1000,
        query_life=1 / 3,
        trend_share=0.3,
        trend_life=1 / 30,
        own_share=3.0,
        own_life=1 / 3,
    ),
}


class Baseline(Model[MixtureRanker]):
    """A simple model that counts events, and tunes a few settings of its own.

    A subclass says where tuning starts, in `_start`, and which settings it moves, in `_tunes`.
    """

    _tunes: tuple[str, ...] = ()
    _lists_repeats: ClassVar[bool] = False  # whether it is tuned only for `exclude_seen=False`

    def fit(
        self,
        train: pd.DataFrame,
        valid: Holdout | None = None,
        item_features: pd.DataFrame | None = None,
    ) -> Self:
        """Tune the settings on a holdout, and then count all the events.

        Args:
            train: Events: `user_id`, `item_id` and optionally `timestamp`.
            valid: The holdout to tune on, as `split` returns. By default "later" is tuned on the
                newest tenth of `train`, and "now" on each user's last click in it.
            item_features: `item_id` and attributes, for `where`, `boost` and `attributes`. Nothing
                is learned from them.

        Returns:
            This model.

        Raises:
            DataError: A frame is malformed, `valid` has no user with both a history and a target,
                or the model needs times and `train` has none.
        """
        train = with_linked_users(as_events(train, "train"))
        tables = Tables(Interactions.of(train))
        rules = _rules(tables.interactions, item_features)
        tuners: dict[str, Tuner | None] = {}
        if valid is None:
            for when in self._questions(tables.is_timed):
                by = "time" if WHENS[when].is_long_term else "last"
                tuners[when] = Tuner.on_earlier_cut(train, by) if self._tunes else None
        else:
            if not isinstance(valid, Holdout):
                raise DataError(
                    f"valid must be a Holdout, as split returns, not {type(valid).__name__}"
                )
            tuner = Tuner(tables, valid)
            if not len(tuner.holdout(exclude_seen=False)):
                raise DataError("no user in valid has both a history and a target")
            tuners[tuner.when] = tuner
        self.fit_coded(tables, rules, tuners, None)
        if self.limitation:
            warnings.warn(self.limitation, MindrecWarning, stacklevel=2)
        return self

    @question()
    def recommend(
        self,
        users: Ids | None = None,
        *,
        visitors: Ids | None = None,
        history: Ids | pd.DataFrame | None = None,
        context: Ids | pd.DataFrame | None = None,
        k: int = 10,
        when: str | None = None,
        exclude_seen: bool = True,
        candidates: Ids | pd.DataFrame | None = None,
        exclude: Ids | pd.DataFrame | None = None,
        where: Texts | None = None,
        boost: Mapping[str, float] | None = None,
        attributes: Texts | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """List each user's `k` best items, or all that are eligible if those are fewer.

        A boost multiplies a baseline's scores.

        Args:
            {options}

        Returns:
            A frame of `user_id`, `item_id`, `score`, `rank` (from 1) and `interest`, which is
            always missing.

        Raises:
            ConfigError: An option has a value that it can't take.
            DataError: An id or a frame is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.
        """
        request = Request(
            users=users,
            visitors=visitors,
            history=history,
            context=context,
            k=k,
            when=when,
            exclude_seen=exclude_seen,
            candidates=candidates,
            exclude=exclude,
            where=where,
            boost=boost,
            attributes=attributes,
            on_unknown=on_unknown,
        )
        engine = self.engine
        return answers.recommend(engine, request.encode(engine))

    def fit_coded(
        self,
        tables: Tables,
        rules: Rules,
        tuners: dict[str, Tuner | None],
        exclude_seen: bool | None,
    ) -> Self:
        """Fit on tables that several baselines share. This is for mindrec's own modules.

        Args:
            tables: The log's trends and similarities.
            rules: The items' attributes.
            tuners: A tuner, or None for no tuning, for each question. If there is only one
                question, its settings answer the other too.
            exclude_seen: The kind of list to tune for, or None for both.
        """
        mixtures = {
            when: Mixture.of(tables, self._tuned(tables, when, tuner, exclude_seen))
            for when, tuner in tuners.items()
        }
        first = next(iter(mixtures.values()))
        mixtures = dict.fromkeys(_STARTS, first) | mixtures
        self._engine = MixtureRanker(tables.interactions, rules, mixtures)
        return self

    def remember(self, events: pd.DataFrame) -> Self:
        """Add events to the histories, the trend and the counts. New items can be listed at once.

        The settings and the items' similarities stay as `fit` left them.

        Args:
            events: New events, with the columns that `fit` takes. Those that the model already
                holds are not added again.

        Returns:
            This model.

        Raises:
            DataError: The frame is malformed.
            ModelError: The model is not fitted.
        """
        self._engine = apply(self.engine, Batch.of_frames(events))
        return self

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """The settings that tuning chose, for "now" and for "later".

        A name in `_life` is a half-life, as a share of the log's span. A name in `_fade` is the
        exponent by which a click decays with the number of clicks since. A name in `_share` is a
        term's weight. They apply to the recent clicks that are the `query`, to the `trend`, to
        the user's `own` items, or to each `pair` of co-occurring clicks.
        """
        return {
            when: {
                name: value
                for name, value in asdict(mixture.settings).items()
                if name in self._tunes
            }
            for when, mixture in self.engine.mixtures.items()
        }

    @property
    def limitation(self) -> str:
        """A sentence on any limit that held this model back on its log, or else ""."""
        return ""

    def _questions(self, is_timed: bool) -> list[str]:
        """Return the values of `when` that get settings of their own."""
        return list(_STARTS) if is_timed else [NOW.name]

    def _start(self, when: str) -> Hyperparameters:
        """Return the settings from which tuning starts."""
        return _STARTS[when]

    def _tuned(
        self, tables: Tables, when: str, tuner: Tuner | None, exclude_seen: bool | None
    ) -> Hyperparameters:
        """Return the settings for one question."""
        settings = self._start(when)
        longest = longest_run(tables.interactions)
        if settings.run > longest:
            affordable = max(run for run in STEPS["run"] if run <= longest)
            settings = replace(settings, run=int(affordable))
        if tuner is None:
            return settings
        names = {name for name in self._tunes if _ONLY_FOR.get(name, when) == when}
        if not tables.is_timed:
            names.discard("trend_life")
        if exclude_seen is False or self._lists_repeats:
            return tuner.tuned(settings, names, False, longest)
        settings = tuner.tuned(settings, names.difference(_OWN), True, longest)
        if exclude_seen:
            return settings
        # The settings for a user's own items can't change a list that leaves those out. So they
        # are tuned afterwards, and the result serves both kinds of list.
        return tuner.tuned(settings, names.intersection(_OWN), False, longest)


class Popular(Baseline):
    """Recommends the most clicked items. An item's score is its number of clicks."""

    def _start(self, when: str) -> Hyperparameters:
        return Hyperparameters(similarity="clicks")


class Trending(Baseline):
    """Recommends the items with the most users lately, at a tuned half-life.

    It needs events with times.
    """

    _tunes = ("trend_life",)

    def _questions(self, is_timed: bool) -> list[str]:
        return [LATER.name]

    def _start(self, when: str) -> Hyperparameters:
        return Hyperparameters(trend_share=1.0, trend_life=_STARTS[when].trend_life)

    def _tuned(
        self, tables: Tables, when: str, tuner: Tuner | None, exclude_seen: bool | None
    ) -> Hyperparameters:
        if tables.interactions.clock.kind == "none":
            raise DataError(
                "Trending needs events with a timestamp column: without times, use Popular"
            )
        return super()._tuned(tables, when, tuner, exclude_seen)


class BuyAgain(Baseline):
    """Recommends the user's own items by their decayed counts, with a share of trend.

    It is meant for `exclude_seen=False`.
    """

    _tunes = ("own_life", "own_fade", "trend_share", "trend_life")
    _lists_repeats = True


class ItemKNN(Baseline):
    """Recommends the items nearest to a user's recent clicks, by summed cosine similarity.

    Older clicks decay, and a share of trend is added. Where seen items may be listed, so are the
    user's own counts. Two items co-occur when they fall in the same run of consecutive clicks,
    which keeps the cost linear in the length of a history.

    Args:
        recent: Use just this many of the newest clicks, with no tuning, decay or trend.
        neighbours: How many similar items are kept for each item.

    Raises:
        ConfigError: An argument is not a whole number within its range.
    """

    _tunes: tuple[str, ...] = (*_MIXED, "pair_life", "run")

    def __init__(self, *, recent: int | None = None, neighbours: int = 100) -> None:
        if recent is not None:
            require_number("recent", recent, 1, MAX_HISTORY, whole=True)
            self._tunes = ()
        require_number("neighbours", neighbours, 1, MAX_K, whole=True)
        self._recent = recent
        self._neighbours = neighbours

    def _start(self, when: str) -> Hyperparameters:
        settings = _STARTS[when]
        if self._recent is not None:
            settings = Hyperparameters(recent=self._recent, power=1.0)
        return replace(settings, similarity="cosine", neighbours=self._neighbours)


class EASE(Baseline):
    """Recommends by Steck's linear autoencoder, with the decay, trend and own counts of `ItemKNN`.

    It is tuned on the 5,000 most popular items, and then solved for the whole catalogue, in a time
    that grows with the cube of its size. Its tables may take half of the memory: 32,768 items in
    16 GiB. In a larger catalogue it relates only the most popular items, and `fit` warns. The
    others can still be listed for their trend.
    """

    _tunes = (*_MIXED, "pair_life", "run", "penalty")
    _operations = math.inf  # the most arithmetic that the last solution may take

    @property
    def limitation(self) -> str:
        items = np.count_nonzero(self.engine.interactions.counts)
        kept = self.engine.mixtures[NOW.name].settings.ease_items
        if items <= kept:
            return ""
        if kept == _ease_items_in_memory():
            reason = "as more would not fit in memory"
        else:
            reason = "to save time: mindrec.EASE().fit takes as many as fit in memory"
        return f"EASE keeps to the {kept:,} most popular of the {items:,} items, {reason}"

    def _tuned(
        self, tables: Tables, when: str, tuner: Tuner | None, exclude_seen: bool | None
    ) -> Hyperparameters:
        settings = super()._tuned(tables, when, tuner, exclude_seen)
        # Inverting a symmetric matrix of n rows takes n^3 operations.
        in_time = max(settings.ease_items, self._operations ** (1 / 3))
        return replace(settings, ease_items=round(min(in_time, _ease_items_in_memory())))

    def _start(self, when: str) -> Hyperparameters:
        run = 200 if WHENS[when].is_long_term else 50
        return replace(_STARTS[when], similarity="ease", penalty=300.0, run=run)


def tuned_baselines(
    train: pd.DataFrame,
    by: str = "last",
    *,
    exclude_seen: bool = True,
    fraction: float = 0.1,
    seed: int = 0,
    target_events: Kinds = None,
    whole_catalogue: bool = False,
) -> dict[str, Baseline]:
    """Fit every baseline that applies: each is tuned on a split of `train`, then counts all of it.

    Pass the arguments that `split` and `evaluate` get for the test, so that the baselines are
    tuned for what they will be scored on.

    Args:
        train: Events: `user_id`, `item_id`, and optionally `timestamp` and `event`.
        by: How to hold events out for tuning, as in `split`.
        exclude_seen: Tune for lists that leave out what a user has already had.
        fraction: The share to hold out, as in `split`.
        seed: Seeds the split, and the sample of users that is scored.
        target_events: The kinds of event that count as targets; by default all.
        whole_catalogue: Give EASE as many items as fit in memory, however long that takes. By
            default it gets a time in proportion to the log: 10,000 items for 100,000 events, and
            21,544 for a million. Its `limitation` says if that left any out.

    Returns:
        The fitted models under the keys "ease", "item_knn", "buy_again" (unless seen items are
        excluded), "trending" (if the events have times) and "popular".

    Raises:
        ConfigError: An argument has a value that it can't take.
        DataError: `train` is malformed.
    """
    require_choice("split", by, SPLITS)
    require_number("fraction", fraction, 1e-6, 0.99)
    require_number("seed", seed, 0, 2**32 - 1, whole=True)
    train = with_linked_users(as_events(train, "train"))
    tables = Tables(Interactions.of(train))
    rules = _rules(tables.interactions, None)
    kinds = chosen_kinds(target_events, tables.interactions.kinds)
    when = LATER.name if by == "time" and tables.is_timed else NOW.name
    tuner = Tuner.on_earlier_cut(train, by, fraction, seed, kinds)
    ease = EASE()
    if not whole_catalogue:
        ease._operations = EASE_OPERATIONS_PER_EVENT * len(train)  # noqa: SLF001
    baselines: dict[str, Baseline] = {"ease": ease, "item_knn": ItemKNN()}
    if not exclude_seen:
        baselines["buy_again"] = BuyAgain()
    if tables.is_timed:
        baselines["trending"] = Trending()
    baselines["popular"] = Popular()
    return {
        name: each.fit_coded(tables, rules, {when: tuner}, bool(exclude_seen))
        for name, each in baselines.items()
    }


def _ease_items_in_memory() -> int:
    """Return for how many items two float32 tables, one for each question, fill half the memory."""
    return math.isqrt(MACHINE_MEMORY // 16)


def _rules(interactions: Interactions, item_features: pd.DataFrame | None) -> Rules:
    attributes = attributes_of(item_features)
    return Rules(attributes, interactions.items, interactions.catalogue_size)
