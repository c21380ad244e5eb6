"""A faiss index's copy on a GPU."""

from threading import Lock
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

GPU_LIMIT = 2048  # on both k and nprobe

# A resources object reserves scratch memory and serves one call at a time, so each device has one, under one lock.
_RESOURCES: dict[int, Any] = {}
_LOCK = Lock()


class GpuCopy:
    def __init__(self, faiss: ModuleType, index: Any, device: int) -> None:
        self.faiss, probes = faiss, getattr(index, "nprobe", None)
        with _LOCK:
            if device not in _RESOURCES:
                _RESOURCES[device] = faiss.StandardGpuResources()
            # The copy is refused if the original probes more cells than a GPU can.
            if probes is not None:
                index.nprobe = min(probes, GPU_LIMIT)
            self.index = faiss.index_cpu_to_gpu(_RESOURCES[device], device, index)
            if probes is not None:
                index.nprobe = probes

    def search(self, queries: Tensor, depth: int, probes: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The queries stay on the device: faiss takes their address, which spares `contrib.torch_utils`' patches."""
        faiss, queries = self.faiss, queries.float().contiguous()
        scores, items = np.empty((len(queries), depth), np.float32), np.empty((len(queries), depth), np.int64)
        if queries.is_cuda:
            torch.cuda.current_stream(queries.device).synchronize()  # faiss works on a stream of its own
        address = faiss.cast_integer_to_float_ptr(queries.data_ptr())
        with _LOCK:
            if probes is not None:
                self.index.nprobe = probes
            self.index.search_c(len(queries), address, depth, faiss.swig_ptr(scores), faiss.swig_ptr(items))
        return scores, items
