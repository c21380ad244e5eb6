"""The training loop."""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

import psutil
import torch
from joblib import cpu_count
from tqdm import tqdm

from mindrec.config import Schedule
from mindrec.errors import TrainingError
from mindrec.system import keeping_freed_memory
from mindrec.training.checkpoints import Checkpoints
from mindrec.training.optimizer import copy_weights
from mindrec.training.step import TrainingStep
from mindrec.training.stopping import Budget, Interrupts, Progress, Stopping
from mindrec.training.validation import DEPTH, Validation

log = logging.getLogger(__name__)

# Reading the loss makes the host wait for a GPU, so there it is read only now and then.
GPU_STEPS_BETWEEN_CHECKS = 50
LOAD_SECONDS = 0.1  # for how long the load of the other processes is measured
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


@contextmanager
def training_state(device: torch.device) -> Iterator[None]:
    """Use no more threads than there are free cores. Restore them and the random state afterwards.

    torch counts the machine's cores, whatever a container's quota allows or other processes use.
    A thread without a core holds up the others at every operation, which makes training many
    times slower.
    """
    threads = torch.get_num_threads()
    usable = min(threads, cpu_count())
    # The number of threads changes the rounding, so one that the user has set is kept.
    if usable > 1 and device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        usable = min(usable, _idle_cores())
    if usable < threads:
        log.info("using %d of torch's %d threads: no more cores are free", usable, threads)
    torch.set_num_threads(usable)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(threads)


def _idle_cores() -> int:
    """Return how many of this process's cores are idle just now, and at least one."""
    loads = psutil.cpu_percent(LOAD_SECONDS, percpu=True)
    process = psutil.Process()
    # macOS has no affinity.
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(loads))
    # A container may list fewer cores than the numbers in its affinity suggest.
    busy = sum(loads[core] for core in allowed if core < len(loads)) / 100
    return max(1, round(len(allowed) - busy))


def diverged(schedule: Schedule, kept: str) -> TrainingError:
    """Return the error for a loss that is not finite. `kept` says what became of the weights."""
    return TrainingError(
        "the loss is no longer finite: "
        f"try a learning rate below {schedule.learning_rate:g}; {kept}"
    )


@dataclass
class Trainer:
    """Trains a network in place, and leaves it with the averaged weights of its best epoch."""

    step: TrainingStep
    budget: Budget
    stopping: Stopping
    validation: Validation | None = None
    checkpoints: Checkpoints | None = None
    name: str = "training"
    progress: Progress = field(default_factory=Progress)

    def run(self) -> Progress:
        """Train until the budget, early stopping, the callback or a signal ends the run."""
        self._resume()
        progress = self.progress
        # None lets tqdm hide the bar where there is no terminal.
        hidden = True if self.step.workers.rank else None
        bar = tqdm(desc=self.name, total=1, bar_format=BAR_FORMAT, disable=hidden, leave=False)
        with Interrupts() as interrupts, bar, keeping_freed_memory():
            while not progress.outcome:
                outcome = self._run_epoch(interrupts, bar)
                if outcome != "diverged":
                    # A run that the user ended is saved as unfinished, so that it can be resumed.
                    progress.outcome = "" if outcome in ("interrupted", "stopped") else outcome
                    self._save()
                progress.outcome = outcome
            # A signal during the last step or validation must still stop what follows this run.
            (signalled,) = self._largest([interrupts.received])
            if signalled and progress.outcome != "diverged":
                progress.outcome = "interrupted"
        optimizer = self.step.optimizer
        if self.stopping.best or progress.outcome == "interrupted":
            copy_weights(optimizer.parameters, self.stopping.best or optimizer.average)
        self.step.network.eval()
        return progress

    def _run_epoch(self, interrupts: Interrupts, bar: tqdm) -> str:
        """Train and validate one epoch. Return the run's outcome, or "" if it goes on."""
        progress = self.progress
        steps = self.step.batches.steps
        first_step = progress.step - progress.step % steps
        outcome = self._train_steps(interrupts, bar)
        stopped_midway = outcome == "interrupted" and progress.step % steps != 0
        if outcome == "diverged" or stopped_midway:
            return outcome
        verdict = self._end_epoch(progress.step - first_step)
        if outcome == "finished" and verdict != "diverged":
            return outcome
        return verdict or outcome

    def _train_steps(self, interrupts: Interrupts, bar: tqdm) -> str:
        """Step to the end of the epoch and return "", or to the end of the run and return why."""
        progress = self.progress
        steps = self.step.batches.steps
        device = self.step.network.device
        check_every = GPU_STEPS_BETWEEN_CHECKS if device.type == "cuda" else 1
        losses = torch.tensor(progress.loss_sum, dtype=torch.float64, device=device)
        (done,) = self._largest([self.budget.share_done(progress.step / steps)])
        for batch in self.step.rest_of_epoch(progress.step):
            rate = self.budget.learning_rate(progress.step, done)
            losses += self.step.step(batch, progress.step, rate)
            progress.step += 1
            if progress.step % check_every and progress.step % steps:
                continue
            progress.loss_sum = losses.item()
            done, diverged, interrupted = self._largest(
                [
                    self.budget.share_done(progress.step / steps),
                    not math.isfinite(progress.loss_sum),
                    interrupts.received,
                ]
            )
            bar.update(min(1, done) - bar.n)
            if diverged:
                return "diverged"
            if done >= 1:
                return "finished"
            if interrupted:
                return "interrupted"
            if progress.step % steps and self.checkpoints and self.checkpoints.due:
                self._save()
        return ""

    def _end_epoch(self, steps: int) -> str:
        """Validate and record an epoch of `steps` steps. Return an outcome if the run must end."""
        progress = self.progress
        optimizer = self.step.optimizer
        if not all(weight.sum().isfinite() for weight in optimizer.parameters):
            return "diverged"
        row = {"epoch": len(progress.epochs) + 1, "loss": progress.loss_sum / steps}
        message = f"epoch {row['epoch']}: loss {row['loss']:.4f}"
        score = self._validate()
        if score is not None:
            row["valid_ndcg"] = score
            message += f", validation NDCG@{DEPTH} {score:.4f}"
        progress.epochs.append({**row, "seconds": self.budget.seconds})
        progress.loss_sum = 0.0
        log.info("%s", message if self.name == "training" else f"{self.name}, {message}")
        return self.stopping.judge(progress, optimizer.average)

    def _validate(self) -> float | None:
        """Score the averaged weights on rank 0, and return that score on every rank."""
        score = None
        self.step.optimizer.swap_average()
        if self.validation is not None and self.step.workers.rank == 0:
            began = time.monotonic()
            score = self.validation.score(self.step.network.eval())
            self.budget.validation_seconds = time.monotonic() - began
        self.step.optimizer.swap_average()
        return self.step.workers.from_leader(score)

    def _largest(self, readings: list[float]) -> list[float]:
        """Return each reading's maximum over the workers, so that they all decide alike."""
        return self.step.workers.largest(list(map(float, readings)), self.step.network.device)

    def _resume(self) -> None:
        if self.checkpoints and (state := self.checkpoints.load()):
            self.step.optimizer.load_state_dict(state["optimizer"])
            self.progress = Progress(**state["progress"])
            self.stopping.best = state["best"]
            self.budget.started -= self.progress.seconds
            log.info(
                "resuming at step %d, after %d epochs",
                self.progress.step,
                len(self.progress.epochs),
            )

    def _save(self) -> None:
        self.progress.seconds = self.budget.seconds
        if self.checkpoints:
            optimizer = self.step.optimizer.state_dict()
            self.checkpoints.save(
                {
                    "optimizer": optimizer,
                    "progress": asdict(self.progress),
                    "best": self.stopping.best,
                }
            )
