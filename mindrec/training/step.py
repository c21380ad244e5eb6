"""One step of training: a batch, its negatives, the loss and the update."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from mindrec.config import Schedule
from mindrec.data.sequences import Sequences
from mindrec.nn.network import Network
from mindrec.system import mixed_precision
from mindrec.training.batches import Minibatch, NegativeSampler, PackedBatches
from mindrec.training.distributed import Workers
from mindrec.training.loss import Objective
from mindrec.training.optimizer import Optimizer


class TrainingStep:
    """Runs one optimiser step on a batch.

    Each step is seeded by its number, so a resumed run repeats an unbroken one.
    """

    def __init__(
        self,
        network: Network,
        schedule: Schedule,
        histories: Sequences,
        clicks: np.ndarray,
        target_kinds: np.ndarray,
    ) -> None:
        """Prepare the batches, the negatives and the optimiser.

        Args:
            histories: This worker's share of the histories.
            clicks: Each item's number of clicks in the whole log.
            target_kinds: The codes of the event kinds to predict. If it is empty, all are.
        """
        self.network = network
        self.seed = schedule.seed
        self.workers = Workers.current()
        self.batches = PackedBatches(
            histories,
            length=row_length(network),
            batch_size=schedule.batch_size / self.workers.size,
            horizon=schedule.horizon,
            device=network.device,
            shuffle_baskets=network.architecture.unordered_baskets,
            target_kinds=target_kinds,
        )
        # All workers must take the same number of steps in an epoch.
        (steps,) = self.workers.largest([float(self.batches.steps)], network.device)
        self.batches.steps = round(steps)
        self.sampler = NegativeSampler(clicks, schedule.negatives, network.device)
        self.workers.copy_from_leader(list(network.parameters()))
        self.optimizer = Optimizer(network)
        self.objective = Objective(network, schedule)

    def rest_of_epoch(self, step: int) -> Iterator[Minibatch]:
        """Yield the batches from the run's step number `step` to the end of its epoch."""
        epoch, first_step = divmod(step, self.batches.steps)
        self.network.train()
        return self.batches.epoch(_seed(self.seed, epoch), first_step)

    def step(self, batch: Minibatch, number: int, rate: float) -> Tensor:
        """Update the weights at the learning rate `rate`, and return the loss."""
        device = self.network.device
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        else:
            generator = torch.default_generator
        generator.manual_seed(_seed(self.seed, number, self.workers.rank + 1))
        with mixed_precision(device):
            loss = self.objective(batch, *self.sampler.draw())
        loss.backward()
        self.workers.average_gradients(list(self.optimizer.parameters))
        self.optimizer.step(rate)
        return loss.detach()


def row_length(network: Network) -> int:
    """Return the number of positions in a row of a batch."""
    # Longer rows cut fewer histories short, but an encoder's cost grows with their square.
    tower = network.users
    wanted = max(64, tower.window) if tower.encoder is not None else max(128, 4 * tower.window)
    return math.ceil(wanted / tower.block_size) * tower.block_size


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])
