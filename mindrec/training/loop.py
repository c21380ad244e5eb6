"""The training loop."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

import numpy as np
import torch
from tqdm import tqdm

from mindrec.data.sequences import Sequences
from mindrec.nn.network import Network
from mindrec.system import mixed_precision
from mindrec.training.batches import PackedBatches
from mindrec.training.checkpoints import Checkpoints
from mindrec.training.loss import Objective
from mindrec.training.negatives import NegativeSampler
from mindrec.training.optimizer import Optimizer, copy_weights
from mindrec.training.validation import DEPTH, Validation
from mindrec.training.workers import Workers

log = logging.getLogger(__name__)

WARMUP_STEPS = 30
FINAL_RATE = 0.1
CHECKPOINT_SECONDS = 300
# Reading the loss makes the host wait for a GPU, so there it is read only now and then.
GPU_STEPS_BETWEEN_CHECKS = 50


@dataclass
class Progress:
    """Where a run stands. `outcome` is empty until it ends: finished, converged, interrupted or diverged."""

    step: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0
    best_epoch: int = 0
    epochs: list[dict[str, float]] = field(default_factory=list)
    outcome: str = ""


class Trainer:
    """Trains `network` in place, and leaves it with the best averaged weights that validation saw."""

    def __init__(
        self,
        network: Network,
        histories: Sequences,
        clicks: np.ndarray,
        *,
        validation: Validation | None,
        checkpoints: Checkpoints | None,
        started: float,
    ) -> None:
        """`clicks` counts each item's clicks. The time budget runs from `started`, a `time.monotonic` reading."""
        self.network, self.validation, self.checkpoints, self.started = network, validation, checkpoints, started
        self.config = config = network.config
        assert config.batch_size and config.horizon and config.learning_rate and config.negatives is not None, (
            "fit_to_data sets these"
        )
        self.peak_rate = config.learning_rate
        self.workers = Workers.current()
        self.batches = PackedBatches(
            histories,
            length=row_length(network),
            batch_size=config.batch_size,
            horizon=config.horizon,
            device=network.device,
            workers=self.workers.size,
        )
        self.sampler = NegativeSampler(clicks, config.negatives, network.device)
        self.optimizer = Optimizer(network, allow_sparse=self.workers.allows_sparse)
        self.objective = self.workers.wrap(Objective(network))
        self.progress, self.best = Progress(), list[torch.Tensor]()
        # What the budget must still cover after the last step: a validation, the index and users' interests.
        self.validation_seconds = 0.0 if validation is None else len(validation.users) * (5e-4 + len(clicks) * 1e-8)
        self.index_seconds = len(clicks) * 4e-5 + min(len(histories), 65_536) * 3e-4 * (config.encoder_layers or 0)

    def run(self) -> Progress:
        if self.checkpoints and (state := self.checkpoints.load()):
            self.optimizer.load_state_dict(state["optimizer"])
            self.progress, self.best = Progress(**state["progress"]), state["best"]
            self.started -= self.progress.seconds
            log.info("resuming at step %d, after %d epochs", self.progress.step, len(self.progress.epochs))
        self.saved_at = time.monotonic()
        bar_format = "training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        hidden = True if self.workers.rank else None
        with (
            _deferred_interrupt() as interrupt,
            tqdm(total=1, bar_format=bar_format, disable=hidden, leave=False) as bar,
        ):
            while not self.progress.outcome:
                self._train_epoch(interrupt, bar)
        if self.best:
            copy_weights(self.optimizer.parameters, self.best)
        self.network.eval()
        return self.progress

    def _share_done(self) -> float:
        """How far the schedule has come, by steps or by time, whichever ends first."""
        epochs, budget = self.config.epochs, self.config.time_budget
        by_steps = self.progress.step / (epochs * self.batches.steps) if epochs else 0.0
        if not budget:
            return by_steps
        usable = max(budget / 2, 0.98 * budget - self.validation_seconds - self.index_seconds)
        return max(by_steps, (time.monotonic() - self.started) / usable)

    def _train_epoch(self, interrupt: threading.Event, bar: tqdm) -> None:
        progress, device, steps = self.progress, self.network.device, self.batches.steps
        epoch, first_step = divmod(progress.step, steps)
        check_every = GPU_STEPS_BETWEEN_CHECKS if device.type == "cuda" else 1
        losses = torch.tensor(progress.loss_sum, dtype=torch.float64, device=device)
        (done,) = self.workers.largest([self._share_done()], device)
        self.network.train()
        for batch in self.batches.epoch(_seed(self.config.seed, epoch), self.workers.rank, first_step):
            # A seed for each step lets a resumed run repeat an unbroken one without saving random states.
            seed_generator(device, _seed(self.config.seed, progress.step, self.workers.rank + 1))
            with mixed_precision(device):
                loss = self.objective(batch, *self.sampler.draw())
            loss.backward()
            warmup = min(1, (progress.step + 1) / WARMUP_STEPS)
            self.optimizer.step(self.peak_rate * warmup * (1 - (1 - FINAL_RATE) * min(1, done)))
            losses += loss.detach()
            progress.step += 1
            if progress.step % check_every and progress.step % steps:
                continue
            progress.loss_sum = losses.item()
            due = time.monotonic() - self.saved_at > CHECKPOINT_SECONDS
            signals = [self._share_done(), float(not math.isfinite(progress.loss_sum)), float(interrupt.is_set())]
            done, diverged, interrupted = self.workers.largest(signals, device)
            bar.update(min(1, done) - bar.n)
            if diverged:
                progress.outcome = "diverged"
                return
            if done >= 1 or progress.step % steps == 0:
                break
            if interrupted or due:
                self._save()
            if interrupted:
                if not self.best:
                    self._keep_average()
                progress.outcome = "interrupted"
                return
        self._end_epoch(progress.step - epoch * steps, finished=done >= 1)
        bar.set_postfix_str(f"epoch {len(progress.epochs)}")

    def _end_epoch(self, steps: int, *, finished: bool) -> None:
        progress = self.progress
        if not all(weight.sum().isfinite() for weight in self.optimizer.parameters):
            progress.outcome = "diverged"
            return
        record = {"epoch": len(progress.epochs) + 1, "loss": progress.loss_sum / steps}
        self.optimizer.swap_average()
        if self.validation is not None:
            began = time.monotonic()
            score = self.validation.score(self.network.eval()) if self.workers.rank == 0 else None
            record["valid_ndcg"] = self.workers.from_leader(score)
            self.validation_seconds = time.monotonic() - began
        self.optimizer.swap_average()
        progress.epochs.append({**record, "seconds": time.monotonic() - self.started})
        progress.loss_sum = 0.0
        score = record.get("valid_ndcg", 0.0)
        if score >= max(epoch.get("valid_ndcg", 0.0) for epoch in progress.epochs):
            progress.best_epoch = len(progress.epochs)
            self._keep_average()
        validated = f", validation NDCG@{DEPTH} {score:.4f}" if self.validation else ""
        log.info("epoch %d: loss %.4f%s", record["epoch"], record["loss"], validated)
        if finished:
            progress.outcome = "finished"
        elif len(progress.epochs) - progress.best_epoch >= self.config.patience:
            progress.outcome = "converged"
        self._save()

    def _keep_average(self) -> None:
        self.best.clear()  # first, so that two copies of a large table never exist at once
        self.best = [weight.clone() for weight in self.optimizer.average]

    def _save(self) -> None:
        self.progress.seconds = time.monotonic() - self.started
        if self.checkpoints:
            state = {"optimizer": self.optimizer.state_dict(), "progress": asdict(self.progress), "best": self.best}
            self.checkpoints.save(state)
        self.saved_at = time.monotonic()


def row_length(network: Network) -> int:
    """Longer rows cut fewer histories short, but an encoder's cost grows with their square."""
    tower = network.users
    wanted = max(64, tower.window) if tower.encoder is not None else max(128, 4 * tower.window)
    return math.ceil(wanted / tower.extractor.block_size) * tower.extractor.block_size


def seed_generator(device: torch.device, seed: int) -> None:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into a flag, so that the run stops between steps. A second one stops it at once."""
    pressed = threading.Event()
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or previous is not signal.default_int_handler:
        yield pressed
        return

    def note(*_: object) -> None:
        # torchrun forwards the terminal's signal, so there one press arrives twice.
        if pressed.is_set() and Workers.current().size == 1:
            raise KeyboardInterrupt
        pressed.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)
