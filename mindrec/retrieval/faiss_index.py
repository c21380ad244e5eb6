"""Flat and IVF search with faiss, on the CPU or a GPU."""

import logging
from contextlib import nullcontext
from threading import Lock
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from mindrec.data.sequences import Sequences, pair_keys
from mindrec.errors import ConfigError
from mindrec.retrieval.index import ExactIndex, Lists

log = logging.getLogger(__name__)

GPU_LIMIT = 2048  # on both k and nprobe
TARGET_RECALL = 0.95
RECALL_DEPTH = 50
RESULTS_PER_SEARCH = 2**20


def import_faiss() -> ModuleType:
    try:
        import faiss
    except (ImportError, RuntimeError) as error:  # the GPU wheel raises RuntimeError without CUDA's libraries
        raise ConfigError(f"faiss can't be imported ({error}): install mindrec's cpu or gpu extra") from error
    return faiss


class FaissIndex:
    """Searches each interest, merges the lists by best score and removes excluded items.

    Items are removed after the search, because a GPU index may ignore an id selector. Searches past a GPU's
    limits run on the CPU index, and a list that an IVF probe leaves short is made by exact search.
    """

    def __init__(self, index: Any, vectors: Tensor) -> None:
        faiss = import_faiss()
        self.index, self.exact, self.on_gpu = index, ExactIndex(vectors), None
        self._gpu_lock = Lock()  # a GPU index takes one search at a time
        self.is_ivf = hasattr(index, "nprobe")
        if vectors.is_cuda and faiss.get_num_gpus():
            self._resources = faiss.StandardGpuResources()
            self.on_gpu = faiss.index_cpu_to_gpu(self._resources, vectors.device.index, index)
        log.info("index: faiss %s on the %s", "IVF" if self.is_ivf else "flat", "CPU" if self.on_gpu is None else "GPU")

    @classmethod
    def flat(cls, vectors: Tensor) -> "FaissIndex":
        index = import_faiss().IndexFlatIP(vectors.shape[1])
        index.add(vectors.cpu().numpy())
        return cls(index, vectors)

    @classmethod
    def ivf(cls, vectors: Tensor, interests: Tensor) -> "FaissIndex":
        """Build an approximate index, with as many probes as these real `interests` need."""
        faiss, array = import_faiss(), vectors.cpu().numpy()
        cells = max(1, min(int(4 * len(array) ** 0.5), len(array) // 40))
        index = faiss.index_factory(array.shape[1], f"IVF{cells},Flat", faiss.METRIC_INNER_PRODUCT)
        index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 32, 1
        index.train(array)
        index.add(array)
        built = cls(index, vectors)
        built._calibrate(interests)
        return built

    @classmethod
    def from_bytes(cls, content: bytes, vectors: Tensor) -> "FaissIndex":
        return cls(import_faiss().deserialize_index(np.frombuffer(content, np.uint8)), vectors)

    def serialized(self) -> np.ndarray:
        return import_faiss().serialize_index(self.index)

    def _calibrate(self, interests: Tensor) -> None:
        nothing = Sequences.from_lengths(np.zeros(0), [0] * len(interests))
        depth = min(RECALL_DEPTH, self.index.ntotal)
        # Comparing scores, not ids, lets either of two equal items count.
        floor = self.exact.search(interests, depth, nothing)[1][:, -1:]
        floor = floor - 1e-5 * np.abs(floor)
        while True:
            recalls = (self._merged(interests, depth, depth, nothing)[1] >= floor).mean(axis=1)
            margin = 3 * recalls.std() / len(recalls) ** 0.5
            if recalls.mean() - margin >= TARGET_RECALL or self.index.nprobe >= self.index.nlist:
                break
            self.index.nprobe = min(self.index.nlist, int(self.index.nprobe * 1.2) + 1)
        probes, cells = self.index.nprobe, self.index.nlist
        log.info(
            "index: recall@%d %.3f against exact search, probing %d of %d cells", depth, recalls.mean(), probes, cells
        )

    def search(self, interests: Tensor, k: int, excluded: Sequences) -> tuple[np.ndarray, np.ndarray]:
        items, scores, _ = Lists.empty(len(interests), k)
        needed = np.minimum(k + excluded.lengths, self.index.ntotal)
        # Users are grouped by depth, so that one long history doesn't deepen every search.
        groups = np.ceil(np.log2(needed))
        for group in np.unique(groups):
            members = np.flatnonzero(groups == group)
            depth = int(needed[members].max())
            step = max(1, RESULTS_PER_SEARCH // (depth * interests.shape[1]))
            for rows in np.split(members, range(step, len(members), step)):
                items[rows], scores[rows] = self._merged(interests[rows], k, depth, excluded.take(rows))
        if self.is_ivf and len(short := np.flatnonzero(items[:, -1] < 0)):
            items[short], scores[short] = self.exact.search(interests[short], k, excluded.take(short))
        return items, scores

    def _merged(self, interests: Tensor, k: int, depth: int, excluded: Sequences) -> tuple[np.ndarray, np.ndarray]:
        index, probes = self.index, self.index.nprobe if self.is_ivf else 1
        if self.on_gpu is not None and max(depth, probes) <= GPU_LIMIT:
            index = self.on_gpu
            if self.is_ivf:
                index.nprobe = probes
        with self._gpu_lock if index is self.on_gpu else nullcontext():
            scores, items = index.search(interests.flatten(0, 1).cpu().numpy(), depth)
        return merge(items.reshape(len(interests), -1), scores.reshape(len(interests), -1), k, excluded)


def merge(items: np.ndarray, scores: np.ndarray, k: int, excluded: Sequences) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `k` best distinct items, leaving out excluded ones and faiss's -1."""
    order = np.argsort(-scores, axis=1, kind="stable")
    items, scores = np.take_along_axis(items, order, 1), np.take_along_axis(scores, order, 1)
    keys = pair_keys(np.arange(len(items))[:, None], items)
    kept = np.zeros(items.shape, bool)
    kept.flat[np.unique(keys, return_index=True)[1]] = True
    kept &= (items >= 0) & ~np.isin(keys, excluded.keys())
    ranks = kept.cumsum(axis=1) - 1
    rows, columns = np.nonzero(kept & (ranks < k))
    best = Lists.empty(len(items), k)
    best.items[rows, ranks[rows, columns]] = items[rows, columns]
    best.scores[rows, ranks[rows, columns]] = scores[rows, columns]
    return best.items, best.scores
