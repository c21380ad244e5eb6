"""From a click log to a trained network: from scratch, or by continuing an earlier one."""

import logging
import warnings
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from mindrec.config import Config
from mindrec.data.clicklog import ClickLog
from mindrec.data.features import Features
from mindrec.data.splits import Holdout
from mindrec.errors import DataError, MindrecWarning, TrainingError
from mindrec.fitted import Fitted
from mindrec.limits import require_memory
from mindrec.nn.network import Network
from mindrec.training.checkpoints import Checkpoints
from mindrec.training.loop import Trainer
from mindrec.training.validation import prepare_validation

log = logging.getLogger(__name__)

UPDATE_EPOCHS = 3
UPDATE_RATE = 0.5  # of the first training's
MIN_REPLAYED_CLICKS = 20_000
LOGGED_SETTINGS = ("interests", "dim", "window", "encoder_layers", "horizon", "negatives", "epochs")


def fit_network(
    config: Config,
    clicks: ClickLog,
    features: tuple[Features, Features],
    valid: Holdout | None,
    *,
    device: torch.device,
    checkpoint: Path | None,
    resume: bool,
    started: float,
) -> Fitted:
    """`config` has been fitted to the data."""
    if clicks.histories.lengths.max() < 2:
        raise DataError("every user has a single click: training needs users with at least two")
    _require_memory(config, clicks, device)
    log.info("training on %s: %s", device, ", ".join(f"{name} {getattr(config, name)}" for name in LOGGED_SETTINGS))
    histories, validation = prepare_validation(clicks, valid, config.seed)
    if validation is None:
        log.info("too few users to validate on: training without early stopping")
    with _own_random_state(device):
        torch.default_generator.manual_seed(config.seed)
        network = Network(config, *features).to(device)
        data = [histories.items, histories.offsets, *(buffer.cpu().numpy() for buffer in network.buffers())]
        data += [] if validation is None else [validation.histories.items, validation.targets.items]
        checkpoints = Checkpoints(checkpoint, config, data, resume=resume) if checkpoint else None
        counts = np.bincount(histories.items, minlength=clicks.catalogue)
        trainer = Trainer(network, histories, counts, validation=validation, checkpoints=checkpoints, started=started)
        progress = trainer.run()
    targets_per_step = trainer.batches.targets / trainer.batches.steps
    del trainer
    _place_unclicked_items(network, counts)
    if progress.outcome == "interrupted":
        warnings.warn("training was interrupted: keeping the best weights so far", MindrecWarning, stacklevel=3)
    return Fitted(network, *features, {**asdict(progress), "targets": round(progress.step * targets_per_step)})


def update_network(
    old: Fitted, before: ClickLog, features: tuple[Features, Features], epochs: int | None, started: float
) -> Fitted:
    """Train a copy of `old` on the clicks that `before` has not learned yet.

    Each user with new clicks contributes those and a window of earlier ones. As many clicks again are replayed
    from random users, which keeps the model from forgetting them.
    """
    config, device = old.network.config, old.network.device
    histories, waiting = before.histories, before.histories.lengths - before.learned
    with _own_random_state(device):
        torch.default_generator.manual_seed(config.seed)
        network = Network(config, *features).to(device)
        for name, weight in network.state_dict().items():
            known = old.network.state_dict().get(name, weight[:0])
            weight[: len(known)] = known
            if not name.startswith("items.ids"):
                weight[len(known) :] = 0
        _place_unclicked_items(network, np.pad(before.counts, (0, len(before.items) - before.catalogue)))
        changed = np.flatnonzero(waiting)
        kept = np.zeros(len(waiting), np.int64)
        kept[changed] = np.minimum(waiting + network.users.reach, histories.lengths)[changed]
        shuffled = np.random.default_rng([config.seed, len(histories.items)]).permutation(len(kept))
        replayed = shuffled[
            : 1 + np.searchsorted(histories.lengths[shuffled].cumsum(), max(kept.sum(), MIN_REPLAYED_CLICKS))
        ]
        kept[replayed] = histories.lengths[replayed]
        if len(changed) and kept.max() > 1:
            rate = (config.learning_rate or 0) * UPDATE_RATE
            network.config = replace(config, epochs=epochs or UPDATE_EPOCHS, time_budget=None, learning_rate=rate)
            mixed, counts = histories.take(np.arange(len(kept)), last=kept), before.all_learned().counts
            outcome = Trainer(network, mixed, counts, validation=None, checkpoints=None, started=started).run().outcome
            if outcome == "interrupted":
                raise KeyboardInterrupt
            if outcome == "diverged":
                raise diverged(config, "the model is unchanged")
            network.config = config
            _place_unclicked_items(network, counts)
    return Fitted(network, *features, old.training)


def diverged(config: Config, kept: str) -> TrainingError:
    return TrainingError(f"the loss is no longer finite: try a learning rate below {config.learning_rate:g}; {kept}")


@torch.no_grad()
def _place_unclicked_items(network: Network, counts: np.ndarray) -> None:
    """Items without clicks get the mean id embedding of the rarest items, so that their features decide."""
    if (clicked := counts > 0).any() and not clicked.all():
        rare = clicked & (counts <= np.quantile(counts[clicked], 0.2))
        table = network.items.ids.weight
        table[torch.from_numpy(~clicked)] = table[torch.from_numpy(rare)].mean(dim=0)


def _own_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Seeding for training must not disturb the caller's random numbers."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _require_memory(config: Config, clicks: ClickLog, device: torch.device) -> None:
    """A low estimate, so that only a run that clearly can't fit is refused."""
    assert config.dim and config.window and config.batch_size, "fit_to_data sets these"
    dim, interests, layers = config.dim, config.interests, config.encoder_layers or 0
    votes = config.window * interests * dim * (config.extractor == "comirec-dr")
    weights = (clicks.catalogue + 8 * dim * layers + interests * dim + votes) * dim
    per_target = interests * (8 * dim + 4 * config.window) + votes + layers * (12 * dim + config.window * dim // 16)
    needed = 4 * (6 * weights + max(config.batch_size, config.window) * per_target)
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    require_memory(needed, "training", "lower dim, interests, window or batch_size", total=total)
