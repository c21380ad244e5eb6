"""A training run, and how rank 0 hands it to the other workers."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from mindrec.config import Settings
from mindrec.data.features import Features
from mindrec.data.sequences import Sequences
from mindrec.nn.network import Network
from mindrec.training.checkpoints import Checkpoints
from mindrec.training.distributed import Workers, joined_group
from mindrec.training.loop import Trainer
from mindrec.training.step import TrainingStep
from mindrec.training.stopping import Budget, Stopping


@dataclass(frozen=True)
class TrainingJob:
    """Everything that a worker needs to train a network.

    `clicks` counts each item's clicks in the whole log, and `kinds` is the number of event kinds.
    """

    settings: Settings
    item_features: Features
    user_features: Features
    kinds: int
    target_kinds: np.ndarray
    histories: Sequences
    clicks: np.ndarray
    checkpoints: Checkpoints | None = None

    def shared_out(self) -> "TrainingJob":
        """Send each worker its share of the histories, and return this worker's job."""
        workers = Workers.current()
        if workers.rank:
            return workers.receive()
        for rank in range(1, workers.size):
            share = workers._replace(rank=rank).share(self.histories)
            workers.send(replace(self, histories=share), rank)
        return replace(self, histories=workers.share(self.histories))

    def new_network(self) -> Network:
        """Return a network with random weights."""
        architecture, schedule = self.settings
        torch.default_generator.manual_seed(schedule.seed)
        return Network(architecture, self.item_features, self.user_features, self.kinds)

    def start(self, network: Network) -> TrainingStep:
        """Return the step that trains `network`, which first takes on rank 0's weights."""
        schedule = self.settings.schedule
        return TrainingStep(network, schedule, self.histories, self.clicks, self.target_kinds)


@contextmanager
def leading(device: torch.device) -> Iterator[None]:
    """On rank 0, let the workers that call `assist` take part in every fit within this block."""
    with joined_group(device) as workers:
        yield
        for rank in range(1, workers.size):
            workers.send(None, rank)


def assist(device: torch.device) -> None:
    """On the other ranks, run the jobs that rank 0 sends, until it has no more.

    These ranks need no access to the log's files. Rank 0 decides when a run stops.
    """
    with joined_group(device) as workers:
        while True:
            job = workers.receive()
            if job is None or _run(job, device) in ("interrupted", "diverged"):
                return


def _run(job: TrainingJob, device: torch.device) -> str:
    """Train, and return the outcome."""
    schedule = job.settings.schedule
    budget = Budget(schedule, time.monotonic())
    stopping = Stopping(schedule.patience)
    step = job.start(job.new_network().to(device))
    trainer = Trainer(step, budget, stopping, checkpoints=job.checkpoints)
    return trainer.run().outcome
