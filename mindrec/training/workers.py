"""The processes that train one model together under `torchrun`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import distributed, nn


class Workers(NamedTuple):
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Workers":
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size())
        return cls()

    @property
    def allows_sparse(self) -> bool:
        """NCCL can't reduce sparse gradients."""
        return self.size == 1 or distributed.get_backend() == "gloo"

    def from_leader(self, value: Any) -> Any:
        """Rank 0's value on every rank, so that all take the same decisions."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def largest(self, values: list[float], device: torch.device) -> list[float]:
        """Each value's maximum over the ranks."""
        if self.size == 1:
            return values
        tensor = torch.tensor(values, device=device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()

    def wrap(self, module: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(module, broadcast_buffers=False) if self.size > 1 else module


def launched_rank() -> int:
    return int(os.environ.get("RANK", "0")) if _launched() else 0


def _launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@contextmanager
def joined_group(device: torch.device) -> Iterator[Workers]:
    """Join torchrun's process group, if torchrun started this process."""
    if not _launched():
        yield Workers()
        return
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # torchrun's store outlives a restart, and still holds the addresses of the workers that died.
    store, rank, size = next(distributed.rendezvous("env://"))
    store = distributed.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size)
    try:
        yield Workers.current()
    finally:
        distributed.destroy_process_group()
