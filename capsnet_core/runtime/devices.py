"""Choosing where to compute."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from capsnet_core.runtime import SetupError

if TYPE_CHECKING:
    import torch

# The numbers of `mallopt`'s parameters, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4


def choose_device(name: str) -> "torch.device":
    """Resolve "auto", "cpu", "cuda" or "cuda:N". Only "auto" falls back to the CPU."""
    import torch  # slow to import, and not needed by every command

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "mps":
        raise SetupError(
            "device 'mps' (Apple's GPUs) is not supported, as it has no float64: use cpu"
        )
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", str(name)):
        raise SetupError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        gpus = torch.cuda.device_count()
        raise SetupError(f"device {name!r} is not available: torch sees {gpus} CUDA GPUs; use cpu")
    return device


def mixed_precision(device: "torch.device") -> "torch.autocast":
    """Return a context that computes in bfloat16 on a GPU that has it, and else in float32.

    A CPU without the hardware would be many times slower in bfloat16.
    """
    import torch

    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc keep freed buffers for reuse within the block, in the whole process.

    By default it returns them to the system after every training step, and page faults then take
    from a tenth to half of the time.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_MMAP_MAX, 0)
    try:
        yield
    finally:
        # glibc no longer adapts its thresholds once one is set, so they get the values at which
        # it ends in any process that frees large arrays.
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.mallopt(_MMAP_MAX, 2**16)
        libc.malloc_trim(0)
