"""Training a network from scratch, and fitting the ranking's weights for it.

The ranking's weights must be fitted on events that the network has not seen, or they would trust
it too much. So they are fitted on the newest tenth, with a network that knows only older events.
That is a second network, trained after the model's own and then dropped. A short run on a large log
can't afford two, so its one network then learns the newest tenth as in an update. That is less
accurate for the newest items and users.

A log without times has no newest tenth. Its weights are fitted on the clicks that early stopping
watches, which the network never learns.
"""

import logging
import math
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from mindrec.config import Schedule, Settings
from mindrec.config.defaults import takes_shortcuts
from mindrec.data.attributes import Attributes
from mindrec.data.features import Features
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED, Sequences
from mindrec.data.splits import Holdout
from mindrec.engine import Engine, TrainedNetwork
from mindrec.errors import DataError, warn
from mindrec.limits import require_memory
from mindrec.nn.network import Network
from mindrec.ranking.shortlists import HOT_ITEMS
from mindrec.ranking.weights import Ranking, Weights
from mindrec.ranking.whens import NOW, WHENS
from mindrec.training.checkpoints import Checkpoints
from mindrec.training.job import TrainingJob
from mindrec.training.loop import Trainer, diverged, training_state
from mindrec.training.placement import finish_network
from mindrec.training.ranking_fit import MIN_USERS, RankingSplit, fitted_on_clicks
from mindrec.training.stopping import Budget, OnEpoch, Stopping
from mindrec.training.updating import train_on_new_events, with_new_items
from mindrec.training.validation import Validation, prepare_validation
from mindrec.training.warm_start import start_from_co_occurrence

log = logging.getLogger(__name__)

NEWEST_EPOCHS_SHARE = 0.25  # the epochs on the newest events, as a share of those on the older ones
SECOND_NETWORK_SHARE = 0.5  # a second network's epochs, as a share of the first one's
WARM_SECOND_NETWORK_SHARE = 0.25  # the same, with a warm start
MAX_ONE_NETWORK_EPOCHS = 2  # a second network would add half to the time of so short a run
SECOND_NETWORK_EVENTS = 2_000_000  # the most in all its epochs, unless one epoch has more
REPLAY_BUDGET_SHARE = 0.1  # of a time budget, for fitting the ranking's weights
UNTIMED_BUDGET_SHARE = 0.2  # the most that is set aside for the ranking of a log without times
MIN_REPLAY_SHARE = 0.15  # of the ranking's usual examples, however short the budget
CUT_SHORT = ("interrupted", "diverged")  # the outcomes after which no more is trained
LOGGED_SETTINGS = ("interests", "dim", "window", "encoder_layers", "horizon", "negatives", "epochs")


@dataclass(frozen=True)
class Fit:
    """One call of `fit`. The time budget runs from `started`, a `time.monotonic` reading."""

    settings: Settings
    interactions: Interactions
    item_features: Features
    user_features: Features
    target_events: tuple[str, ...]
    device: torch.device
    started: float
    attributes: Attributes = field(default_factory=Attributes)

    def run(
        self, valid: Holdout | None, checkpoint: Path | None, resume: bool, on_epoch: OnEpoch | None
    ) -> tuple[TrainedNetwork, Ranking | None]:
        """Return the trained network, and the ranking if it has weights for any question."""
        if self.interactions.histories.lengths.max() < 2:
            raise DataError("every user has a single click: training needs users with at least two")
        self._require_memory()
        config = self.settings.as_config()
        described = ", ".join(f"{name} {getattr(config, name)}" for name in LOGGED_SETTINGS)
        log.info("training on %s: %s", self.device, described)

        is_timed = self.interactions.clock.kind != "none"
        split = RankingSplit.of(self.interactions, self._target_kinds) if is_timed else None
        older = split.past if split is not None and self._trains_one_network else None
        learned = older or self.interactions
        histories, validation = prepare_validation(learned, valid, self.settings.schedule.seed)
        with training_state(self.device):
            budget = self._budget(split, validation)
            trained = self._train(
                learned, histories, validation, budget, checkpoint, resume, on_epoch
            )
            if is_timed:
                del histories  # a copy of nearly the whole log
                ranking: Ranking | None = self._ranking(trained, split)
            else:
                ranking = self._untimed_ranking(trained, histories, validation)
            if split is not None and older is not None:
                trained = self._with_newest_events(trained, split.start)
        if trained.record["outcome"] == "interrupted":
            warn("training was interrupted: keeping the best weights so far")
        return trained, ranking

    def _train(
        self,
        interactions: Interactions,
        histories: Sequences,
        validation: Validation | None,
        budget: Budget,
        checkpoint: Path | None,
        resume: bool,
        on_epoch: OnEpoch | None,
    ) -> TrainedNetwork:
        """Train a new network on `histories`, of the whole log or of its older events."""
        schedule = self.settings.schedule
        if validation is None:
            log.info("too few users to validate on: training without early stopping")
        else:
            per_user = 5e-4 + interactions.catalogue_size * 1e-8
            budget.validation_seconds = len(validation.users) * per_user
        checkpoints = None
        if checkpoint is not None:
            data = self._identifying_data(validation)
            checkpoints = Checkpoints(checkpoint, self.settings.as_config(), data, resume=resume)
        job = self._job(replace(interactions, histories=histories), schedule, checkpoints)
        network = self._new_network(job)
        step = job.shared_out().start(network)
        stopping = Stopping(schedule.patience, on_epoch)
        progress = Trainer(step, budget, stopping, validation, checkpoints).run()
        if progress.outcome == "diverged" and not progress.best_epoch:
            raise diverged(schedule, "no epoch had finished")
        finish_network(network, interactions)
        targets_per_epoch = np.maximum(histories.lengths - 1, 0).sum()
        targets = round(progress.step * targets_per_epoch / step.batches.steps)
        return self._trained(network, {**asdict(progress), "targets": targets})

    def _new_network(self, job: TrainingJob) -> Network:
        network = job.new_network().to(self.device)
        if self._takes_shortcuts:
            start_from_co_occurrence(network, job.histories, job.settings.schedule)
        return network

    def _identifying_data(self, validation: Validation | None) -> list[np.ndarray]:
        """Return the arrays that must be unchanged for a checkpoint to be resumed."""
        histories = self.interactions.histories
        data = [
            histories.offsets,
            *(column for column in histories.columns if column is not None),
            self._target_kinds,
            *self.item_features.encoded,
            *self.user_features.encoded,
        ]
        if validation is not None:
            data += [validation.histories.items, validation.targets.items]
        return data

    def _budget(self, split: RankingSplit | None, validation: Validation | None) -> Budget:
        """Return the budget of the main run, less a rough guess at the seconds that follow it."""
        schedule = self.settings.schedule
        reserve = self._closing_seconds
        if split is not None and math.isfinite(schedule.time_budget):
            share = NEWEST_EPOCHS_SHARE if self._trains_one_network else SECOND_NETWORK_SHARE
            reserve += schedule.time_budget * share / (1 + share) + self._ranking_seconds
        elif validation is not None and not self.interactions.has_times:
            reserve += min(self._ranking_seconds, UNTIMED_BUDGET_SHARE * schedule.time_budget)
        return Budget(schedule, self.started, reserve)

    def _ranking(self, trained: TrainedNetwork, split: RankingSplit | None) -> Ranking:
        """Return the ranking, with fitted weights if they can be had."""
        # The weights are fitted with other tables, which are freed before these are built.
        weights = self._fitted_weights(trained, split)
        ranking = Ranking.of(self.interactions, self.interactions.span or 1.0)
        return ranking if weights is None else replace(ranking, weights=weights)

    def _fitted_weights(
        self, trained: TrainedNetwork, split: RankingSplit | None
    ) -> dict[str, Weights] | None:
        if trained.record["outcome"] in CUT_SHORT:
            return None
        has_returning = split is not None and len(split.returning) >= MIN_USERS
        if not has_returning:
            warn(
                "the ranking could not be fitted, because too few users return in the newest "
                'tenth of the events: it uses fallback weights, so "later" ranks by the vectors'
            )
        if split is None:
            return None
        if self._trains_one_network:
            engine = self._engine(trained, split.past)
        else:
            engine, outcome = self._second_engine(split, trained.record["best_epoch"])
            if outcome in CUT_SHORT:
                trained.record["outcome"] = outcome
                return None
        questions = list(WHENS) if has_returning else [NOW.name]
        seed = self.settings.schedule.seed
        fitted = split.fitted_ranking(engine, seed, self._replay_share, questions=questions)
        log.info(
            "ranking: fitted on the newest tenth of the events, with %d returning users",
            len(split.returning),
        )
        return fitted.weights

    def _untimed_ranking(
        self, trained: TrainedNetwork, histories: Sequences, validation: Validation | None
    ) -> Ranking | None:
        """Return the ranking of a log without times, if any clicks were held out to fit it on."""
        if validation is None or trained.record["outcome"] in CUT_SHORT:
            return None
        past = replace(self.interactions, histories=histories)
        engine = Engine.of(trained, past, self.attributes, Ranking.of(past, 0.0))
        seed = self.settings.schedule.seed
        ranking = fitted_on_clicks(engine, validation.next_clicks, seed, self._replay_share)
        if not ranking.weights:
            return None
        log.info("ranking: fitted on the %d held-out clicks", len(validation.next_clicks.items))
        if histories is self.interactions.histories:
            return ranking
        return ranking.with_tables_of(self.interactions)

    def _second_engine(self, split: RankingSplit, main_epochs: int) -> tuple[Engine, str]:
        """Train a second network on the split's older events. Return its engine, and the outcome.

        A shorter run than the main one is enough to learn how much weight its scores deserve.
        """
        schedule = self.settings.schedule
        affordable = SECOND_NETWORK_EVENTS / len(split.past.histories.items)
        if self._takes_shortcuts:
            wanted = math.ceil(WARM_SECOND_NETWORK_SHARE * main_epochs)
        else:
            wanted = math.floor(SECOND_NETWORK_SHARE * main_epochs)
        epochs = max(1, min(wanted, int(affordable)))
        left = self._seconds_left - self._ranking_seconds
        schedule = replace(schedule, epochs=epochs, time_budget=max(left * 0.8, 0.01))
        job = self._job(split.past, schedule)
        network = self._new_network(job)
        progress = Trainer(
            job.shared_out().start(network),
            Budget(schedule, time.monotonic()),
            Stopping(schedule.patience),
            name="second network, for the ranking's weights",
        ).run()
        if progress.outcome not in CUT_SHORT:
            finish_network(network, split.past)
        return self._engine(self._trained(network, {}), split.past), progress.outcome

    def _with_newest_events(self, older: TrainedNetwork, since: float) -> TrainedNetwork:
        """Return a copy of `older` that has also learned the events after the time `since`."""
        histories = self.interactions.histories
        marks = np.array(histories.marks)
        marks[np.asarray(histories.times) > since] &= ~np.uint8(LEARNED)
        interactions = replace(self.interactions, histories=replace(histories, marks=marks))
        trained = with_new_items(older, interactions, self.item_features, self.user_features)
        if older.record["outcome"] not in CUT_SHORT:
            progress = train_on_new_events(
                trained,
                interactions,
                math.ceil(NEWEST_EPOCHS_SHARE * older.record["best_epoch"]),
                seconds=max(self._seconds_left - self._closing_seconds, 0.01),
                name="newest events",
            )
            if progress.outcome == "diverged":
                trained = with_new_items(
                    older, interactions, older.item_features, older.user_features
                )
            if progress.outcome in CUT_SHORT:
                trained = trained._replace(record=older.record | {"outcome": progress.outcome})
        finish_network(trained.network, self.interactions)
        return trained

    def _job(
        self, interactions: Interactions, schedule: Schedule, checkpoints: Checkpoints | None = None
    ) -> TrainingJob:
        return TrainingJob(
            self.settings._replace(schedule=schedule),
            self.item_features,
            self.user_features,
            len(interactions.kinds),
            self._target_kinds,
            interactions.histories,
            interactions.counts,
            checkpoints,
        )

    def _trained(self, network: Network, record: dict[str, object]) -> TrainedNetwork:
        schedule = self.settings.schedule
        return TrainedNetwork(
            network, schedule, self.item_features, self.user_features, self.target_events, record
        )

    def _engine(self, trained: TrainedNetwork, past: Interactions) -> Engine:
        """Return an engine that knows only `past`, with the half-lives of the whole log."""
        ranking = Ranking.of(past, self.interactions.span or 1.0)
        return Engine.of(trained, past, self.attributes, ranking)

    @property
    def _takes_shortcuts(self) -> bool:
        events = len(self.interactions.histories.items)
        return takes_shortcuts(self.settings.as_config(), events)

    @property
    def _trains_one_network(self) -> bool:
        schedule = self.settings.schedule
        is_short = math.isfinite(schedule.time_budget) or schedule.epochs <= MAX_ONE_NETWORK_EPOCHS
        return self._takes_shortcuts and is_short

    @property
    def _seconds_left(self) -> float:
        return self.settings.schedule.time_budget - (time.monotonic() - self.started)

    @property
    def _target_kinds(self) -> np.ndarray:
        return self.interactions.kind_codes(self.target_events)

    @property
    def _ranking_seconds(self) -> float:
        """A rough guess at the time that the ranking's tables, replay and regression take."""
        tables = len(self.interactions.histories.items) * 1e-5
        return tables + self._replay_share * self._whole_replay_seconds

    @property
    def _whole_replay_seconds(self) -> float:
        slowdown = 1 + min(self.interactions.catalogue_size, HOT_ITEMS) / HOT_ITEMS
        return min(len(self.interactions.histories.items) * 1e-4, 8.0) * slowdown

    @property
    def _replay_share(self) -> float:
        """The share of the ranking's usual examples that the time budget can afford."""
        affordable = REPLAY_BUDGET_SHARE * self.settings.schedule.time_budget
        return float(np.clip(affordable / self._whole_replay_seconds, MIN_REPLAY_SHARE, 1))

    @property
    def _closing_seconds(self) -> float:
        """A rough guess at the time that the index and the users' stored interests take."""
        per_user = 1e-4 + 3e-4 * self.settings.architecture.encoder_layers
        users = min(len(self.interactions.users), 65_536)
        return self.interactions.catalogue_size * 4e-5 + users * per_user

    def _require_memory(self) -> None:
        """Refuse a run that clearly can't fit in memory. The estimate is low on purpose."""
        architecture, schedule = self.settings
        dim = architecture.dim
        interests = architecture.interests
        window = architecture.window
        layers = architecture.encoder_layers
        # ComiRec-DR has a matrix for each position and interest.
        votes = window * interests * dim if architecture.extractor == "comirec-dr" else 0
        rows = self.interactions.catalogue_size + 8 * dim * layers + interests * dim + votes
        routing = interests * (8 * dim + 4 * window) + votes
        encoder = layers * (12 * dim + window * dim // 16)
        activations = max(schedule.batch_size, window) * (routing + encoder)
        # Each weight also has a gradient, Adam's two moments, an average and a best copy.
        needed = 4 * (6 * rows * dim + activations)
        total = None
        if self.device.type == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
        require_memory(
            needed, "training", "lower dim, interests, window or batch_size", total=total
        )
