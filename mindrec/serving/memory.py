"""Keeps small the memory that each worker has to itself."""

import ctypes
import gc
import platform
import sys
from contextlib import suppress
from importlib import import_module

import pyarrow as pa

from mindrec.errors import ConfigError
from mindrec.retrieval.faiss_index import import_faiss

_M_ARENA_MAX = -8  # the number of this option of `mallopt`
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def prepare_to_fork() -> None:
    """Does once, in the supervisor, what each worker would otherwise do in memory of its own."""
    import_module("mindrec.serving.app")
    if sys.platform == "linux":
        with suppress(ConfigError):  # a worker that needs it says so
            import_faiss()
    # Each thread's arena, and Arrow's own pool, would keep the most that it ever needed.
    pa.set_memory_pool(pa.system_memory_pool())
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)
    # A collection in a fork would write to every object, and so copy the pages that it shares.
    gc.freeze()


def release_free_memory() -> None:
    """Gives the system the pages that malloc keeps, such as an earlier version's."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
