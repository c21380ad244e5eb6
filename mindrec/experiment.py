"""Split, fit, compare, learn the held-out events and save: what `mindrec train` does."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from mindrec.config import Config
from mindrec.data.clock import LONG_AGO, Clock
from mindrec.data.events import (
    Dataset,
    as_events,
    as_impressions,
    chosen_kinds,
    kinds_of,
    negative_kinds,
    summarize_events,
    with_linked_users,
)
from mindrec.data.holdouts import follows_history
from mindrec.data.interactions import Interactions
from mindrec.data.next_clicks import ReplayKind
from mindrec.data.splits import MAX_FOLDS, Kinds, Moment, kind_of_split
from mindrec.errors import ConfigError, ModelError, TrainingError
from mindrec.evaluation.assessment import (
    Assessment,
    Cut,
    Protocol,
    headline,
    require_comparable,
    verdict,
    verdict_json,
)
from mindrec.evaluation.comparison import Comparison
from mindrec.evaluation.lists import encode_lists
from mindrec.evaluation.live_assessment import LiveAssessment, goes_stale_fast
from mindrec.evaluation.scoring import checked_depths, encode_holdout
from mindrec.limits import require_choice, require_number
from mindrec.models.recommender import Recommender
from mindrec.notes import Trial
from mindrec.storage.facts import drop_erased, require_storable
from mindrec.storage.folder import (
    CHECKPOINTS,
    MANIFEST,
    REPORT,
    changing,
    model_folder,
    prepare_folder,
)
from mindrec.storage.saving import MAX_KEPT_VERSIONS, intact_contents
from mindrec.system import choose_device, replacing
from mindrec.training.check import ON_WORSE
from mindrec.training.checkpoints import OtherRunError
from mindrec.training.distributed import launched
from mindrec.training.job import assist, leading

log = logging.getLogger(__name__)

# An update is a short run at a low rate, so more of the log than this is learned by a refit.
MAX_UPDATE_SHARE = 0.25


@dataclass(frozen=True)
class Experiment:
    """The result of `run_experiment`.

    Attributes:
        model: The model that was saved. It has learned all events, the held-out ones too.
        comparison: `compare`'s frame for the newest cut, or None if nothing was held out.
        verdict: One sentence on the model and the best baseline, over all cuts.
        summary: The figures as JSON values, as `mindrec train --json` prints them. `when` is the
            question that was scored, and `call` is the call that returns those lists.
        assessments: For mindrec's own modules: each cut's results, oldest first.
        live: For mindrec's own modules: the replay's results, which `summary["replay"]` has too.
        headline: The verdict in a few plain lines, as `mindrec train` prints them.
    """

    model: Recommender
    comparison: pd.DataFrame | None = field(default=None, repr=False)
    verdict: str = ""
    summary: dict[str, Any] = field(default_factory=dict, repr=False)
    assessments: list[Assessment] = field(default_factory=list, repr=False)
    live: LiveAssessment | None = field(default=None, repr=False)
    headline: list[str] = field(default_factory=list, repr=False)


def run_experiment(
    data: Dataset | pd.DataFrame,
    config: Config | None = None,
    *,
    out: str | PathLike[str] | None = None,
    by: str | None = "last",
    fraction: float = 0.1,
    at: Moment | None = None,
    folds: int = 1,
    impressions: pd.DataFrame | None = None,
    target_events: Kinds = None,
    negative_events: Kinds = None,
    time_unit: str | None = None,
    k: int | Iterable[int] = (10, 50),
    exclude_seen: bool = True,
    test_users: int = 50_000,
    test_clicks: int = 1,
    lists: Mapping[str, pd.DataFrame] | None = None,
    replay: bool | None = None,
    replay_by: str = "visit",
    as_guest: bool = False,
    refit: bool = False,
    resume: bool = False,
    store: str | None = None,
    keep_facts: bool = True,
    keep_versions: int | None = None,
    on_worse: str = "raise",
    device: str = "auto",
    index: str = "auto",
    name: str | None = None,
) -> Experiment:
    """Train a model, score it beside the tuned baselines, and save it with a report.

    The saved model has then learned the held-out events too, as in an update. The folder also keeps
    the model that was scored, for `mindrec evaluate`.

    A run that is interrupted or diverges leaves an earlier model in `out` as it is. Under torchrun
    every process calls this. Ranks other than 0 only help to train: they ignore `data`, and get an
    unfitted model.

    Args:
        data: An events frame, or a `Dataset` with features.
        config: The model's settings. `Config()` by default.
        out: The model folder. Without one, nothing is written.
        by: The kind of split, as for `split`, or None to train on all events and score nothing.
        fraction: The share of events or users to hold out, as for `split`.
        at: Split by time, and hold out the events from this moment on.
        folds: How many rolling time cuts to score, each with a model of its own. The model of the
            newest cut is kept.
        impressions: What was shown, as for `Recommender.fit`. A scored model is fitted on those
            up to its newest event, and the saved one holds all that are recent.
        target_events: The kinds of event to predict and score. By default all.
        negative_events: The kinds that show no interest, as for `Recommender.fit`.
        time_unit: What numeric timestamps count, as for `Recommender.fit`.
        k: The list length to score, or several.
        exclude_seen: Take the items of a user's history out of both the list and the targets.
        test_users: Score a sample of at most this many users.
        test_clicks: Where `by` is "last", hold out this many last clicks of each user, and predict
            each from all before it. That narrows the intervals where users are few.
        lists: Frames of finished lists, by name, to score on the newest cut too.
        replay: Also score live lists, by replaying the newest period. Unless the split is by
            time, that takes one more training. By default it is done where items go stale fast:
            where a fifth of the newest targets or more are under a day old.
        replay_by: The `by` of `replay`. "click" implies `replay=True`.
        as_guest: As for `replay`.
        refit: Learn the held-out events by training again on all events, with the scored model's
            settings. That is done anyway if over a quarter of the log is held out.
        resume: Refuse checkpoints in `out` that are from a run with other data or settings, where
            the default is to start over. Those of the same run are continued either way.
        store: The URL of the store of `out`, as for `Recommender.save`.
        keep_facts: False drops the attributes and live events that `out` has from earlier models,
            as for a new catalogue, and so skips the check. Either way, users who were forgotten
            there are left out of `data`.
        keep_versions: How many versions `out` keeps from now on.
        on_worse: What to do if the model fails its check against the version that serves in `out`.
            "raise" saves nothing, "warn" saves it, and "ignore" skips the check.
        device: As for `Recommender`.
        index: As for `Recommender`.
        name: The report's title. By default the folder's name.

    Returns:
        An `Experiment`, with the saved model and the scores.

    Raises:
        ConfigError: If an option is invalid, or options contradict each other.
        DataError: If the events can't be split or scored, or `lists` don't match their ids.
        ModelError: If `out` can't be written, or holds something other than a model.
        TrainingError: If training diverges.
        UpdateRefusedError: If the check objected, and `on_worse` is "raise".
    """
    model = Recommender(config, device=device, index=index)
    if launched().rank:
        assist(choose_device(device))
        return Experiment(model)
    if lists is None:
        lists = {}
    if not isinstance(data, Dataset):
        data = Dataset(data)
    folder = None if out is None else model_folder(out)
    if impressions is not None:
        impressions = as_impressions(impressions)
    if folder is not None:
        if data.items is not None and keep_facts:
            require_storable(folder, data.items, store)
        data = drop_erased(folder, data, store)
        if impressions is not None and len(impressions):
            impressions = drop_erased(folder, Dataset(impressions), store).events
    # A replay needs the events as they arrived, when nobody knew who would log in.
    arrived = as_events(data.events)
    data = data._replace(events=with_linked_users(arrived).reset_index(drop=True))
    kinds = kinds_of(data.events)[1]
    require_number("folds", folds, 1, MAX_FOLDS, whole=True)
    require_choice("on_worse", on_worse, ON_WORSE)
    replay_kind = ReplayKind(replay_by, as_guest)
    if replay_kind.is_by_click:
        if replay is False:
            raise ConfigError("replay_by asks for a replay, which replay=False turns off")
        replay = True
    if resume and out is None:
        raise ConfigError("resume needs out, the folder that has the checkpoint")
    if out is None and (store is not None or not keep_facts or keep_versions is not None):
        raise ConfigError("store, keep_facts and keep_versions need out, the folder to save in")
    if keep_versions is not None:
        require_number("keep_versions", keep_versions, 1, MAX_KEPT_VERSIONS, whole=True)
    if by is None and (at is not None or folds > 1 or test_clicks != 1 or lists or replay):
        raise ConfigError("at, folds, test_clicks, lists and replay need a split to score on")
    protocol = Protocol(
        by=kind_of_split("last" if by is None else by, at, folds),
        fraction=fraction,
        at=at,
        seed=model.config.seed,
        target_events=chosen_kinds(target_events, kinds),
        negative_events=negative_kinds(negative_events, kinds),
        depths=checked_depths(k),
        exclude_seen=exclude_seen,
        test_users=test_users,
        test_clicks=test_clicks,
    )
    require_comparable(lists, protocol)
    cuts = [] if by is None else protocol.cuts(data.events, folds)
    # Encoding refuses lists with the wrong ids, before time is spent on training.
    for frame in lists.values():
        encode_lists(frame, encode_holdout(Interactions(), cuts[-1].test, exclude_seen))

    fit_options = {
        "item_features": data.items,
        "user_features": data.users,
        "target_events": protocol.target_events,
        # A kind that is negative by its name need not occur in every cut.
        "negative_events": None if negative_events is None else protocol.negative_events,
        "time_unit": time_unit,
    }
    save_options = {"store": store, "keep_facts": keep_facts, "keep_versions": keep_versions}
    if replay is None:
        replay = bool(cuts) and goes_stale_fast(data.events, protocol, time_unit)
    replay_cut = None
    if replay:
        replay_cut = cuts[-1]
        if protocol.by != "time":
            (replay_cut,) = replace(protocol, by="time", test_clicks=1).cuts(data.events)

    run = _Run(
        data,
        impressions,
        cuts,
        replay_cut,
        fit_options,
        save_options,
        folder,
        resume,
        device,
        index,
        on_worse,
    )
    with run.keeping_work(model):
        earlier_models, replayed, tested, final = run.train(model, refit)
        assessments = [
            Assessment.of(earlier, cut, protocol, {})
            for earlier, cut in zip(earlier_models, cuts[:-1], strict=True)
        ]
        if cuts:
            assessments.append(Assessment.of(model, cuts[-1], protocol, lists))
        live = None
        if replayed is not None:
            live = LiveAssessment.of(replayed, arrived, impressions, protocol, replay_kind)
        experiment = _summarized(final, model, data, assessments, live)
    if assessments:
        final.note(trial=_trial(experiment))
    return run.saved(experiment, tested, name)


class _Models(NamedTuple):
    """What an experiment trains, beside the model of the newest cut.

    Attributes:
        earlier: The models of the other cuts.
        replayed: The one to replay.
        tested: That of the newest cut, with the held-out events remembered but not learned.
        final: The one that has learned all events.
    """

    earlier: list[Recommender]
    replayed: Recommender | None
    tested: Recommender | None
    final: Recommender


@dataclass
class _Run:
    """The trainings of one experiment, and the folder that they write to."""

    data: Dataset
    impressions: pd.DataFrame | None
    cuts: list[Cut]
    replay_cut: Cut | None
    fit_options: dict[str, Any]
    save_options: dict[str, Any]
    folder: Path | None
    resume: bool
    device: str
    index: str
    on_worse: str

    def train(self, model: Recommender, refit: bool) -> _Models:
        """Fit `model` on the newest cut, and the other models."""
        # torchrun restarts a failed job with the same command line, which lacks --resume.
        self.resume = self.folder is not None and (self.resume or launched().size > 1)
        self._prepare_folder()
        with leading(choose_device(self.device)):
            events = self.cuts[-1].train if self.cuts else self.data.events
            self._fit(model, events, CHECKPOINTS[0])
            earlier = []
            for number, cut in enumerate(self.cuts[:-1], 1):
                log.info("training for cut %d of %d", number, len(self.cuts))
                earlier.append(self._fit(self._like(model), cut.train, None))
            replayed = None
            if self.replay_cut is not None:
                replayed = model
                if self.replay_cut is not self.cuts[-1]:
                    log.info("training on a split by time, for the replay; --no-replay skips it")
                    replayed = self._fit(self._like(model), self.replay_cut.train, None)
            if not self.cuts:
                return _Models(earlier, replayed, None, model)
            tested = self._with_held_out(model)
            if refit or not self._can_update(model):
                log.info("training again, on all events")
                final = self._fit(self._like(model), self.data.events, CHECKPOINTS[1])
            else:
                log.info("learning the held-out events")
                final = copy(tested).learn_held_out()
            return _Models(earlier, replayed, tested, final)

    def _can_update(self, model: Recommender) -> bool:
        """Tell whether an update of the scored model can make up for the held-out events."""
        cut = self.cuts[-1]
        # A model refuses the events of visitors that it has dropped, unless they are later.
        has_dropped_visitors = max(model.engine.interactions.expired) > LONG_AGO
        if has_dropped_visitors and not follows_history(cut.test):
            return False
        return len(cut.train) >= (1 - MAX_UPDATE_SHARE) * len(self.data.events)

    def _with_held_out(self, model: Recommender) -> Recommender:
        """Return a copy of the scored model that has the held-out events in its histories."""
        if not self.cuts:
            return model
        events = self.data.events
        # `remember` skips the events that the model holds, but only times let it recognise them.
        if "timestamp" not in events:
            events = events.drop(self.cuts[-1].train.index)
        _, impressions = self._impressions_around(self.cuts[-1].train)
        return copy(model).remember(events, impressions=impressions)

    def saved(
        self, experiment: Experiment, tested: Recommender | None, name: str | None
    ) -> Experiment:
        """Write the model and its report, and return the experiment with the model as it serves."""
        folder = self.folder
        if folder is None:
            return experiment
        from mindrec.evaluation.report import render_report  # keeps matplotlib out of --help

        model = experiment.model
        # The lock keeps a `forget` from coming between the save and the report, whose example
        # users would then outlive their erasure.
        with changing(folder):
            model.save(folder, tested=tested, on_worse=self.on_worse, **self.save_options)
            for outdated in (REPORT, *CHECKPOINTS):
                (folder / outdated).unlink(missing_ok=True)
            saved = model.last_save
            assert saved is not None
            if saved.kept_items or saved.kept_events or saved.erased_users:
                # Only the loaded model obeys the folder's facts, such as withdrawn items.
                model = Recommender.load(
                    folder, device=self.device, store=self.save_options["store"]
                )
            page = render_report(
                model,
                name or folder.resolve().name,
                experiment.summary["data"],
                experiment.headline,
                experiment.verdict,
                experiment.assessments,
                experiment.live,
            )
            with replacing(folder / REPORT) as scratch:
                scratch.write_text(page, "utf-8")
        summary = experiment.summary | {"saved": saved._asdict()}
        return replace(experiment, model=model, summary=summary)

    @contextmanager
    def keeping_work(self, model: Recommender) -> Iterator[None]:
        """If the run ends early, save its best model so far, unless that would replace one."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit, TrainingError, MemoryError) as error:
            if self.folder is None:
                raise
            if (self.folder / MANIFEST).exists():
                message = f"the model in {self.folder} is left as it is"
            elif _is_fitted(model):
                self._with_held_out(model).save(self.folder, **self.save_options)
                message = f"the best model so far is saved in {self.folder}"
            else:
                message = "no model is saved"
            # A run that diverged would only diverge again.
            if (self.folder / CHECKPOINTS[0]).exists() and not isinstance(error, TrainingError):
                message += "; the same command continues the run"
            log.warning("%s", message)
            raise

    def _prepare_folder(self) -> None:
        if self.folder is None:
            return
        prepare_folder(self.folder)
        if self.save_options["keep_facts"]:
            intact_contents(self.folder, may_replace=False)

    def _like(self, model: Recommender) -> Recommender:
        """Make an unfitted model with the settings that `model` chose from its training events."""
        return Recommender(model.config, device=self.device, index=self.index)

    def _impressions_around(
        self, train: pd.DataFrame
    ) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
        """Return the impressions that go with these training events, and those held out."""
        impressions = self.impressions
        clock = Clock.of(train)
        train_times = clock.read(train)
        if (
            impressions is None
            or impressions.empty
            or train_times is None
            or train is self.data.events
        ):
            return impressions, None
        times = clock.read(impressions)
        if times is None:
            return None, impressions
        is_earlier = times <= train_times.max()
        return impressions[is_earlier], impressions[~is_earlier]

    def _fit(self, model: Recommender, events: pd.DataFrame, checkpoint: str | None) -> Recommender:
        path = self.folder / checkpoint if self.folder and checkpoint else None
        fit = partial(
            model.fit,
            events,
            impressions=self._impressions_around(events)[0],
            checkpoint=path,
            **self.fit_options,
        )
        try:
            fit(resume=path is not None and (self.resume or path.exists()))
        except OtherRunError as error:
            if self.resume:
                raise
            log.warning("starting over, since %s", error.cause)
            fit()
        # `fit` returns normally after Ctrl-C, but the rest of the experiment must not run.
        if model.engine.trained.record["outcome"] == "interrupted":
            raise KeyboardInterrupt
        return model


def _summarized(
    final: Recommender,
    scored: Recommender,
    data: Dataset,
    assessments: list[Assessment],
    live: LiveAssessment | None,
) -> Experiment:
    """Gather the results. `final` is the model that is kept."""
    curve = scored.learning_curve
    summary: dict[str, Any] = {
        "data": summarize_events(data.events),
        "metrics": {},
        "config": asdict(scored.config),
        "training": {
            "epochs": len(curve),
            "seconds": float(curve["seconds"].max()) if len(curve) else 0.0,
        },
    }
    if not assessments:
        return Experiment(final, summary=summary)
    newest = assessments[-1]
    summary |= newest.to_json()
    lines = newest.headline()
    if live is not None:
        summary["replay"] = live.to_json()
    if len(assessments) > 1:
        pooled = Comparison.pooled([each.comparison for each in assessments])
        summary["folds"] = [each.to_json() for each in assessments]
        summary["pooled"] = verdict_json(pooled)
        summary["verdict"] = f"Over {len(assessments)} cuts, {verdict(pooled)}"
        lines = headline(pooled, f"the events of the newest {len(assessments)} periods")
    frame = newest.comparison.frame()
    return Experiment(final, frame, summary["verdict"], summary, assessments, live, lines)


def _trial(experiment: Experiment) -> Trial:
    """Return what the model keeps of its test, so that `evaluate` needs no file."""
    newest = experiment.assessments[-1]
    figures = {"data": experiment.summary["data"], **newest.to_json()}
    sheets = [newest.sheet()]
    if experiment.live is not None:
        figures["replay"] = experiment.live.to_json()
        sheets.append(experiment.live.sheet())
    return {"split": newest.protocol.split_json(), "figures": figures, "sheets": sheets}


def _is_fitted(model: Recommender) -> bool:
    try:
        return model.engine is not None
    except ModelError:
        return False
