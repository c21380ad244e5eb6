"""Several processes under `torchrun`, which train one model or share out its lists."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from mindrec.data.sequences import Sequences
from mindrec.errors import ConfigError, TrainingError

TIMEOUT_VARIABLE = "MINDREC_WORKER_TIMEOUT"
DEFAULT_TIMEOUT = "600"  # seconds


class Workers(NamedTuple):
    """This process's rank among the workers, and the messages that they exchange.

    Only dense tensors are sent, because NCCL takes no others.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Workers":
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size())
        return cls()

    def share(self, histories: Sequences) -> Sequences:
        """Return the histories with only this worker's users' events.

        Users are dealt out in order of their history's length, so that the shares are about equal.
        """
        if self.size == 1:
            return histories
        longest_first = np.argsort(-histories.lengths, kind="stable")
        trainable = longest_first[: np.count_nonzero(histories.lengths > 1)]
        # With fewer users than workers, users are repeated so that every worker has one.
        own = np.resize(trainable, max(len(trainable), self.size))[self.rank :: self.size]
        lengths = np.zeros_like(histories.lengths)
        lengths[own] = histories.lengths[own]
        return histories.take(np.arange(len(histories)), last=lengths)

    def from_leader(self, value: Any) -> Any:
        """Return rank 0's value on every rank, so that all take the same decisions."""
        box = [value]
        if self.size > 1:
            with _naming_a_loss("rank 0" if self.rank else "a worker"):
                distributed.broadcast_object_list(box)
        return box[0]

    def wait_for_all(self) -> None:
        """Return once every rank has got here."""
        if self.size > 1:
            with _naming_a_loss("a worker"):
                distributed.barrier()

    def send(self, value: Any, rank: int) -> None:
        distributed.send_object_list([value], rank)

    def receive(self) -> Any:
        """Return what rank 0 sends next."""
        box = [None]
        with _naming_a_loss("rank 0"):
            distributed.recv_object_list(box, 0)
        return box[0]

    def largest(self, values: list[float], device: torch.device) -> list[float]:
        """Return each value's maximum over the ranks."""
        if self.size == 1:
            return values
        tensor = torch.tensor(values, device=device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()

    def copy_from_leader(self, weights: list[Tensor]) -> None:
        """Copy rank 0's weights, since one seed may give other weights on another processor."""
        if self.size > 1:
            for weight in weights:
                distributed.broadcast(weight.detach(), 0)

    def average_gradients(self, weights: list[Tensor]) -> None:
        """Average the gradients over the ranks, sending only the touched rows of sparse ones."""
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
        means = joined.split([gradient.numel() for gradient in dense])
        for gradient, mean in zip(dense, means, strict=True):
            gradient.copy_(mean.view_as(gradient))

    def _mean_of_rows(self, gradient: Tensor) -> Tensor:
        counts = torch.zeros(self.size, dtype=torch.int64, device=gradient.device)
        counts[self.rank] = len(gradient.values())
        distributed.all_reduce(counts)
        rows = self._gathered(gradient.indices()[0], counts.tolist())
        values = self._gathered(gradient.values(), counts.tolist())
        return torch.sparse_coo_tensor(
            rows[None], values / self.size, gradient.shape, check_invariants=False
        )

    def _gathered(self, own: Tensor, counts: list[int]) -> Tensor:
        """Return every rank's rows, in the order of the ranks."""
        # `all_gather` needs tensors of equal size.
        padded = own.new_zeros(max(counts), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in counts]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


@contextmanager
def _naming_a_loss(who: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TrainingError(
            f"{who} has failed, or was silent for longer than {TIMEOUT_VARIABLE} allows"
        ) from error


def launched() -> Workers:
    """Return this process's place in a torchrun job, even before it has joined the others."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return Workers()
    return Workers(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def take_own_gpu(device: torch.device) -> None:
    """Make "cuda" mean a different GPU in each worker of a machine, unless `device` names one."""
    if device.type != "cuda" or launched().size == 1:
        return
    index = int(os.environ["LOCAL_RANK"]) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"this machine has more workers than its {torch.cuda.device_count()} GPUs: "
            "lower torchrun's --nproc-per-node"
        )
    torch.cuda.set_device(index)


def _claim_gpu(device: torch.device, store: distributed.Store) -> None:
    """Refuse a named GPU that another worker of this machine has, which NCCL can't work with."""
    if device.type != "cuda" or device.index is None:
        return
    machine = os.environ["GROUP_RANK"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if store.add(f"gpu/{machine}/{visible}/{device.index}", 1) > 1:
        raise ConfigError(
            f'several workers were given the device "{device}": use "cuda", which gives each its '
            "own GPU, and choose among the GPUs with CUDA_VISIBLE_DEVICES"
        )


@contextmanager
def joined_group(device: torch.device) -> Iterator[Workers]:
    """Join torchrun's process group, unless there is none or the program has joined it itself."""
    if launched().size == 1 or Workers.current().size > 1:
        yield Workers.current()
        return
    take_own_gpu(device)
    timeout = _timeout()
    backend = "nccl" if device.type == "cuda" else "gloo"
    store, rank, size = next(distributed.rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart and still holds the addresses of the workers that died,
    # so each attempt keeps its keys under a prefix of its own.
    store = distributed.PrefixStore(_name_of_attempt(store, Workers(rank, size), timeout), store)
    _claim_gpu(device, store)
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timeout
    )
    try:
        yield Workers.current()
    finally:
        distributed.destroy_process_group()


def _timeout() -> timedelta:
    seconds = os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT)
    if not seconds.isdecimal() or not 1 <= int(seconds) <= 1_000_000:
        raise ConfigError(
            f"{TIMEOUT_VARIABLE} must be a whole number of seconds up to 1,000,000, not {seconds!r}"
        )
    return timedelta(seconds=int(seconds))


def _name_of_attempt(store: distributed.Store, workers: Workers, timeout: timedelta) -> str:
    """Return a name that all living workers agree on, and that no earlier attempt had.

    torchrun's restart count can't serve, since each machine has its own count. So each worker posts
    a random key, and rank 0 writes a random name under every key that it finds. Writing under the
    key of a worker that has died does no harm.
    """
    own = uuid.uuid4().hex
    deadline = time.monotonic() + timeout.total_seconds()

    def pause() -> None:
        if time.monotonic() > deadline:
            raise TrainingError(
                f"the workers did not all arrive within {timeout}: see {TIMEOUT_VARIABLE}"
            )
        time.sleep(0.05)

    if workers.rank:
        store.set(f"mindrec/asks/{workers.rank}", own)
        while not store.check([own]):
            pause()
        name = store.get(own).decode()
        store.add(f"{name}/arrived", 1)
        return name
    while store.add(f"{own}/arrived", 0) < workers.size - 1:
        for rank in range(1, workers.size):
            key = f"mindrec/asks/{rank}"
            if store.check([key]):
                store.set(store.get(key).decode(), own)
        pause()
    return own
