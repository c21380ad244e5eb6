"""Joining the other processes that `torchrun` started."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

from mindrec.errors import ConfigError, TrainingError
from mindrec.training.workers import Workers

TIMEOUT_VARIABLE = "MINDREC_WORKER_TIMEOUT"
DEFAULT_TIMEOUT = "600"


def launched() -> Workers:
    """This process's place in a torchrun job, whether or not it has joined the others."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return Workers()
    return Workers(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def take_own_gpu(device: torch.device) -> None:
    """From here on, "cuda" means another GPU in each worker of a machine."""
    if device.type == "cuda" and launched().size > 1:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


@contextmanager
def joined_group(device: torch.device) -> Iterator[Workers]:
    """Join torchrun's process group, unless there is none or the program has joined it itself."""
    if launched().size == 1 or Workers.current().size > 1:
        yield Workers.current()
        return
    take_own_gpu(device)
    timeout, backend = _timeout(), "nccl" if device.type == "cuda" else "gloo"
    store, rank, size = next(distributed.rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart, and still holds the addresses of the workers that died.
    store = distributed.PrefixStore(_name_of_attempt(store, Workers(rank, size), timeout), store)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    try:
        yield Workers.current()
    finally:
        distributed.destroy_process_group()


def _timeout() -> timedelta:
    seconds = os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT)
    if not seconds.isdecimal() or not 1 <= int(seconds) <= 1_000_000:
        raise ConfigError(f"{TIMEOUT_VARIABLE} must be a whole number of seconds up to 1,000,000, not {seconds!r}")
    return timedelta(seconds=int(seconds))


def _name_of_attempt(store: distributed.Store, workers: Workers, timeout: timedelta) -> str:
    """A name that all living workers agree on, and that no earlier attempt had.

    torchrun's restart count won't do, since each machine counts for itself. So rank 0 makes up a name, and tells it
    to each worker under a key that this worker has just made up. Answering a dead worker's key does no harm.
    """
    own, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()

    def pause() -> None:
        if time.monotonic() > deadline:
            raise TrainingError(f"the workers did not all arrive within {timeout}: see {TIMEOUT_VARIABLE}")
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
            if store.check([key := f"mindrec/asks/{rank}"]):
                store.set(store.get(key).decode(), own)
        pause()
    return own
