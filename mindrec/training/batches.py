"""Histories packed end to end into full rows, so that no position is padding."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindrec.data.sequences import Sequences


class Batch(NamedTuple):
    clicks: Tensor  # [rows, length]
    users: Tensor  # [rows, length]
    counts: Tensor  # [rows, length]: the clicks of this user in this row so far
    targets: Tensor  # [rows, length, horizon]: the next clicks
    present: Tensor  # [rows, length, horizon]: false past the end of a history


class PackedBatches:
    """Each epoch shuffles the users, joins their histories and cuts the result into rows.

    Every click with a successor is a target's newest click once an epoch. A history that is cut starts afresh in
    the next row; the cuts move from epoch to epoch. The last step is filled up by wrapping around.
    """

    def __init__(
        self, histories: Sequences, *, length: int, batch_size: int, horizon: int, device: torch.device, workers: int = 1
    ) -> None:
        users = np.flatnonzero(histories.lengths > 1)
        self.items = torch.tensor(histories.items, device=device)
        self.users, self.starts, self.sizes = (
            torch.tensor(array, device=device) for array in (users, histories.offsets[users], histories.lengths[users] - 1)
        )
        self.targets = int((histories.lengths[users] - 1).sum())
        self.length, self.horizon, self.workers = length, horizon, workers
        self.rows_per_worker = max(1, round(batch_size / length / workers))
        self.steps = math.ceil(self.targets / (length * self.rows_per_worker * workers))

    def epoch(self, seed: int, worker: int = 0, first_step: int = 0) -> Iterator[Batch]:
        """One worker's share of each step. Batches are built on the device, without synchronising."""
        device = self.items.device
        generator = torch.Generator(device).manual_seed(seed)
        order = torch.randperm(len(self.users), generator=generator, device=device)
        ends = self.sizes[order].cumsum(0)
        rows = torch.randperm(self.steps * self.workers * self.rows_per_worker, generator=generator, device=device)
        columns, ahead = torch.arange(self.length, device=device), torch.arange(1, self.horizon + 1, device=device)
        shift = torch.randint(self.length, (), generator=generator, device=device)
        for step_rows in rows.view(self.steps, self.workers, -1)[first_step:, worker]:
            places = (step_rows[:, None] * self.length + columns + shift) % self.targets
            slots = torch.searchsorted(ends, places, right=True)
            owners, remaining = order[slots], ends[slots] - places
            within = self.sizes[owners] - remaining
            positions = self.starts[owners] + within
            targets = positions[..., None] + torch.minimum(ahead, remaining[..., None])
            yield Batch(
                self.items[positions].long(),
                self.users[owners],
                torch.minimum(within, columns) + 1,
                self.items[targets].long(),
                ahead <= remaining[..., None],
            )
