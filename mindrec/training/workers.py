"""The processes that train one model together under `torchrun`, and what they tell each other."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from mindrec.data.sequences import Sequences


class Workers(NamedTuple):
    """Only dense tensors travel, because NCCL takes no others."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Workers":
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size())
        return cls()

    def share(self, histories: Sequences) -> Sequences:
        """This worker's users keep their events. They are dealt out by length, so that the shares are about equal."""
        if self.size == 1:
            return histories
        teaching = np.argsort(-histories.lengths, kind="stable")[: np.count_nonzero(histories.lengths > 1)]
        own = np.resize(teaching, max(len(teaching), self.size))[self.rank :: self.size]
        lengths = np.zeros_like(histories.lengths)
        lengths[own] = histories.lengths[own]
        return histories.take(np.arange(len(histories)), last=lengths)

    def from_leader(self, value: Any) -> Any:
        """Rank 0's value on every rank, so that all take the same decisions."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def send(self, value: Any, rank: int) -> None:
        distributed.send_object_list([value], rank)

    def receive(self) -> Any:
        """What rank 0 sends next."""
        box = [None]
        distributed.recv_object_list(box, 0)
        return box[0]

    def largest(self, values: list[float], device: torch.device) -> list[float]:
        """Each value's maximum over the ranks."""
        if self.size == 1:
            return values
        tensor = torch.tensor(values, device=device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()

    def copy_leaders(self, weights: list[Tensor]) -> None:
        """One seed need not give the same weights on another kind of processor."""
        if self.size > 1:
            for weight in weights:
                distributed.broadcast(weight.detach(), 0)

    def average_gradients(self, weights: list[Tensor]) -> None:
        """Of a sparse gradient, only the rows that some worker touched are exchanged."""
        if self.size == 1:
            return
        dense = []
        for weight in weights:
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = self._mean_of_rows(weight.grad.coalesce())
            elif weight.grad is not None:
                dense.append(weight.grad)
        joined = torch.cat([gradient.flatten() for gradient in dense]) / self.size
        distributed.all_reduce(joined)
        for gradient, mean in zip(dense, joined.split([gradient.numel() for gradient in dense]), strict=True):
            gradient.copy_(mean.view_as(gradient))

    def _mean_of_rows(self, gradient: Tensor) -> Tensor:
        counts = torch.zeros(self.size, dtype=torch.int64, device=gradient.device)
        counts[self.rank] = len(gradient.values())
        distributed.all_reduce(counts)
        rows, values = (self._gathered(part, counts.tolist()) for part in (gradient.indices()[0], gradient.values()))
        return torch.sparse_coo_tensor(rows[None], values / self.size, gradient.shape, check_invariants=False)

    def _gathered(self, own: Tensor, counts: list[int]) -> Tensor:
        """Every rank's rows, in the order of the ranks. A collective needs equal sizes, so they travel padded."""
        padded = own.new_zeros(max(counts), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in counts]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
