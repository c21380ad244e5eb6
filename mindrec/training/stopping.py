"""What ends a training run: early stopping, its budget of epochs and seconds, or a signal."""

import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from torch import Tensor

from mindrec.config import Schedule
from mindrec.training.distributed import Workers

UNTRAINED = "untrained"  # the outcome of a model that was made from a catalogue alone

OnEpoch = Callable[[dict[str, float]], object]

WARMUP_STEPS = 30
FINAL_RATE = 0.1  # the learning rate at the end of a run, as a share of its peak


@dataclass
class Progress:
    """How far a run has come.

    `outcome` is empty until the run ends. It is then "finished" (the budget is used up),
    "converged" (early stopping), "stopped" (by `on_epoch`), "interrupted" or "diverged".
    """

    step: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0
    best_epoch: int = 0
    epochs: list[dict[str, float]] = field(default_factory=list)
    outcome: str = ""


class Stopping:
    """Stops a run early, and holds the best epoch's weights: without validation, the newest."""

    def __init__(self, patience: int, on_epoch: OnEpoch | None = None) -> None:
        self.patience = patience
        self.on_epoch = on_epoch
        self.best: list[Tensor] = []

    def keep(self, weights: list[Tensor]) -> None:
        self.best.clear()  # first, so that two copies of a large table never exist at once
        self.best = [weight.clone() for weight in weights]

    def judge(self, progress: Progress, weights: list[Tensor]) -> str:
        """Judge the epoch that has just ended. Return the run's outcome, or "" if it goes on."""
        scores = [epoch.get("valid_ndcg", 0.0) for epoch in progress.epochs]
        if scores[-1] >= max(scores):
            progress.best_epoch = len(scores)
            self.keep(weights)
        workers = Workers.current()
        answer = None
        if self.on_epoch is not None and workers.rank == 0:
            answer = self.on_epoch(dict(progress.epochs[-1]))
        # Only True stops the run: a callback that just logs may return the number from `write`.
        if workers.from_leader(answer is True or answer is np.True_):
            return "stopped"
        return "converged" if len(scores) - progress.best_epoch >= self.patience else ""


class Budget:
    """Ends a run when its epochs or its seconds are used up, and sets the learning rate to match.

    `started` is a `time.monotonic` reading. `reserve` is the seconds needed after the last step.
    """

    def __init__(self, schedule: Schedule, started: float, reserve: float = 0.0) -> None:
        self.schedule = schedule
        self.started = started
        self.reserve = reserve
        self.validation_seconds = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def share_done(self, epochs: float) -> float:
        """Return how much of the budget is used after `epochs` epochs; 1 is all of it."""
        limit = self.schedule.time_budget
        usable = max(limit / 2, 0.98 * limit - self.validation_seconds - self.reserve)
        share_of_epochs = epochs / self.schedule.epochs if self.schedule.epochs else 0.0
        return max(share_of_epochs, self.seconds / usable)

    def learning_rate(self, step: int, done: float) -> float:
        """Return the rate: it warms up, then falls linearly as the budget is used."""
        warmup = min(1, (step + 1) / WARMUP_STEPS)
        return self.schedule.learning_rate * warmup * (1 - (1 - FINAL_RATE) * min(1, done))


_DEFAULT_HANDLERS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Interrupts:
    """Records the first Ctrl-C or SIGTERM in `received`, so that the run can end cleanly.

    A second Ctrl-C stops the run at once. SIGTERM still ends the process, when the block is left.
    Handlers that the program has set itself are left alone.
    """

    def __init__(self) -> None:
        self.received = 0
        self._taken: list[signal.Signals] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._taken = [
                each
                for each, default in _DEFAULT_HANDLERS.items()
                if signal.getsignal(each) is default
            ]
        for each in self._taken:
            signal.signal(each, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for each in self._taken:
            signal.signal(each, _DEFAULT_HANDLERS[each])
        if self.received == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)

    def _note(self, number: int, _: Any) -> None:
        # Under torchrun one Ctrl-C arrives twice, from the terminal and from torchrun. A
        # scheduler's SIGTERM may arrive twice too. Neither counts as a second request.
        if self.received and number == signal.SIGINT and Workers.current().size == 1:
            raise KeyboardInterrupt
        if self.received != signal.SIGTERM:
            self.received = number
