"""A faiss index's copy on a GPU."""

from threading import Lock
from types import ModuleType
from typing import Any

import numpy as np

GPU_LIMIT = 2048  # on both k and nprobe

# A resources object reserves scratch memory and serves one call at a time, so each device has one, under one lock.
_RESOURCES: dict[int, Any] = {}
_LOCK = Lock()


class GpuCopy:
    def __init__(self, faiss: ModuleType, index: Any, device: int) -> None:
        probes = getattr(index, "nprobe", None)
        with _LOCK:
            if device not in _RESOURCES:
                _RESOURCES[device] = faiss.StandardGpuResources()
            # The copy is refused if the original probes more cells than a GPU can.
            if probes is not None:
                index.nprobe = min(probes, GPU_LIMIT)
            self.index = faiss.index_cpu_to_gpu(_RESOURCES[device], device, index)
            if probes is not None:
                index.nprobe = probes

    def search(self, queries: np.ndarray, depth: int, probes: int | None) -> tuple[np.ndarray, np.ndarray]:
        with _LOCK:
            if probes is not None:
                self.index.nprobe = probes
            return self.index.search(queries, depth)
