"""Where a run stands, which weights it keeps, and when it has had enough."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from mindrec.training.workers import Workers

OnEpoch = Callable[[dict[str, float]], object]


@dataclass
class Progress:
    """`outcome` is empty until the run ends: finished, converged, stopped, interrupted or diverged."""

    step: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0
    best_epoch: int = 0
    epochs: list[dict[str, float]] = field(default_factory=list)
    outcome: str = ""


class Stopping:
    """Holds the weights of the best epoch. Without validation, the newest epoch is the best."""

    def __init__(self, patience: int, on_epoch: OnEpoch | None = None) -> None:
        self.patience, self.on_epoch = patience, on_epoch
        self.best: list[Tensor] = []

    def keep(self, weights: list[Tensor]) -> None:
        self.best.clear()  # first, so that two copies of a large table never exist at once
        self.best = [weight.clone() for weight in weights]

    def judge(self, progress: Progress, weights: list[Tensor]) -> str:
        """Take note of the epoch that has just ended, and return the outcome if the run should end."""
        scores = [epoch.get("valid_ndcg", 0.0) for epoch in progress.epochs]
        if scores[-1] >= max(scores):
            progress.best_epoch = len(scores)
            self.keep(weights)
        workers = Workers.current()
        answer = self.on_epoch(dict(progress.epochs[-1])) if self.on_epoch is not None and workers.rank == 0 else None
        # Not any true value: a callback that only logs may pass on what `write` returned.
        if workers.from_leader(answer is True or answer is np.True_):
            return "stopped"
        return "converged" if len(scores) - progress.best_epoch >= self.patience else ""
