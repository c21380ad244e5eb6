"""Flat and IVF search with faiss, on the CPU or a GPU."""

import logging
import math
from functools import cached_property
from threading import RLock
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mindrec.data.sequences import Sequences
from mindrec.errors import ConfigError
from mindrec.retrieval.index import ITEMS_PER_BLOCK, Eligible, ExactIndex, Lists

log = logging.getLogger(__name__)

GPU_LIMIT = 2048  # the largest k, and the largest nprobe, that faiss accepts on a GPU
TARGET_RECALL = 0.95  # of an IVF index against exact search, in the top RECALL_DEPTH
RECALL_DEPTH = 50
FEW_EXCLUDED = 64  # searching so much deeper costs less than a filter
RESULTS_PER_SEARCH = 2**20  # bounds the memory of one call to faiss

# faiss keeps a device's scratch memory in a resources object, which is not thread-safe. The lock
# is re-entrant because the garbage collector may free an old index in a thread that holds it.
_RESOURCES: dict[int, Any] = {}
_LOCK = RLock()


def import_faiss() -> ModuleType:
    """Import faiss, or raise a `ConfigError` that says how to install it."""
    try:
        import faiss
    except (ImportError, RuntimeError) as error:
        # The GPU wheel raises RuntimeError where CUDA's libraries are missing.
        raise ConfigError(
            f"faiss can't be imported ({error}): install mindrec's cpu or gpu extra"
        ) from error
    return faiss


class FaissIndex:
    """Searches each interest with faiss, and merges a user's results by their best score.

    Where faiss can't answer, or would be slower, torch's exact search does; see `_suits_faiss`.

    Args:
        index: A flat or IVF faiss index on the CPU, by inner product. With None, a flat one is
            built when it is first searched, as the ranking of a small catalogue does without.
        vectors: The `[items, dim]` vectors that it holds. If they are on a GPU, so is the search.
    """

    def __init__(self, index: Any, vectors: Tensor) -> None:
        if index is not None:
            self.index = index
        self.is_ivf = hasattr(index, "nprobe")
        self._exact = ExactIndex(vectors)
        self._all_items = Eligible(np.ones(len(vectors), bool))
        self._on_gpu = vectors.is_cuda
        self._gpu_copy = None
        if self._on_gpu and self.is_ivf and index.nprobe > GPU_LIMIT:
            log.warning(
                "index: exact search with torch on the GPU, because IVF needs %d probes for its "
                "recall and faiss allows %d there",
                index.nprobe,
                GPU_LIMIT,
            )
        elif self._on_gpu:
            self._gpu_copy = GpuCopy(self.index, vectors.device.index)

    def __reduce__(self) -> tuple[Any, ...]:
        return FaissIndex.from_bytes, (self.serialized().tobytes(), self._exact.vectors)

    @classmethod
    def flat(cls, vectors: Tensor) -> "FaissIndex":
        """Build an index that scores every item."""
        return cls(None, vectors)

    @cached_property
    def index(self) -> Any:
        """The faiss index."""
        vectors = self._exact.vectors
        index = import_faiss().IndexFlatIP(vectors.shape[1])
        index.add(vectors.cpu().numpy())
        return index

    @classmethod
    def ivf(cls, vectors: Tensor, interests: Tensor) -> "FaissIndex":
        """Build an approximate index that reaches `TARGET_RECALL` for a sample of `interests`."""
        faiss = import_faiss()
        array = vectors.cpu().numpy()
        cells = max(1, min(int(4 * len(array) ** 0.5), len(array) // 40))
        index = faiss.index_factory(array.shape[1], f"IVF{cells},Flat", faiss.METRIC_INNER_PRODUCT)
        index.cp.max_points_per_centroid = 32
        index.cp.min_points_per_centroid = 1
        index.train(array)
        index.add(array)
        _calibrate_probes(index, vectors, interests)
        return cls(index, vectors)

    @classmethod
    def from_bytes(cls, content: Any, vectors: Tensor) -> "FaissIndex":
        """Restore a `serialized` index of these same vectors, which reads from the given buffer."""
        faiss = import_faiss()
        data = np.frombuffer(content, np.uint8)
        index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(data), len(data)))
        index.referenced_objects = [data]  # faiss's own way to keep an object alive
        return cls(index, vectors)

    def serialized(self) -> np.ndarray:
        """Return the bytes of a file that `faiss.read_index` opens."""
        return import_faiss().serialize_index(self.index)

    def search(
        self, interests: Tensor, k: int, excluded: Sequences, eligible: Eligible | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's `k` best items and their scores, as `Index.search` describes."""
        users = interests.shape[0]
        if not self._suits_faiss(users, eligible):
            items, scores, _ = Lists.empty(users, k)
        elif users == 1 and not self._on_gpu:
            items, scores = self._search_one(interests, k, excluded, eligible)
        else:
            items, scores = self._search_many(interests, k, excluded.items_only(), eligible)
        # Exact search makes every list that faiss did not fill: those that it wasn't asked for,
        # those too deep for a GPU, and those whose probed cells hold fewer than k items.
        (short,) = (items[:, -1] < 0).nonzero()
        if len(short):
            items[short], scores[short] = self._exact.search(
                interests[short], k, excluded.take(short), eligible
            )
        return items, scores

    def _suits_faiss(self, users: int, eligible: Eligible | None) -> bool:
        """Tell whether faiss can make this search, and is likely to be quicker than torch."""
        if self._on_gpu:
            # A GPU index may ignore the id selector that a filter needs.
            return self._gpu_copy is not None and eligible is None
        if users > 1 and not self.is_ivf:
            # Both score every item, but torch masks each user's excluded ones and needs no merge.
            return False
        if eligible is None:
            return True
        # Scoring a few eligible items directly costs less than filtering all that faiss scans.
        scanned_share = self.index.nprobe / self.index.nlist if self.is_ivf else 0.25
        return eligible.count > min(ITEMS_PER_BLOCK, self.index.ntotal * max(scanned_share, 1 / 32))

    def _search_one(
        self, interests: Tensor, k: int, excluded: Sequences, eligible: Eligible | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search for one user. If many items are excluded, a filter spares a deeper search."""
        queries = interests.numpy()[0]
        left_out = excluded.items
        if eligible is None and len(left_out) <= FEW_EXCLUDED:
            scores, items = self.index.search(queries, min(k + len(left_out), self.index.ntotal))
            return _merge_interests(items, scores, k, excluded)
        bitmap = (eligible or self._all_items).bitmap.copy()
        bits = (1 << (left_out & 7)).astype(np.uint8)
        np.bitwise_and.at(bitmap, left_out >> 3, ~bits)
        scores, items = self._search_filtered(queries, min(k, self.index.ntotal), bitmap, eligible)
        return _merge_interests(items, scores, k, Sequences.empty(1))

    def _search_many(
        self, interests: Tensor, k: int, excluded: Sequences, eligible: Eligible | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search deep enough that `k` items remain once each user's excluded ones are dropped.

        A user who would need more depth than a GPU allows gets an empty list.
        """
        items, scores, _ = Lists.empty(len(interests), k)
        depths = np.minimum(k + excluded.lengths, self.index.ntotal)
        # Users are grouped by depth, so that one long history doesn't deepen every search.
        groups = np.ceil(np.log2(depths))
        for group in np.unique(groups):
            members = np.flatnonzero(groups == group)
            depth = int(depths[members].max())
            if self._on_gpu and depth > GPU_LIMIT:
                continue
            step = max(1, RESULTS_PER_SEARCH // (depth * interests.shape[1]))
            for rows in np.split(members, range(step, len(members), step)):
                found_scores, found = self._nearest(interests[rows].flatten(0, 1), depth, eligible)
                items[rows], scores[rows] = _merge_interests(
                    found, found_scores, k, excluded.take(rows)
                )
        return items, scores

    def _nearest(
        self, queries: Tensor, depth: int, eligible: Eligible | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return faiss's `(scores, items)` for `[n, dim]` queries."""
        if self._gpu_copy is not None:
            return self._gpu_copy.search(queries, depth)
        if eligible is None:
            return self.index.search(queries.numpy(), depth)
        return self._search_filtered(queries.numpy(), depth, eligible.bitmap, eligible)

    def _search_filtered(
        self, queries: np.ndarray, depth: int, bitmap: np.ndarray, eligible: Eligible | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return faiss's `(scores, items)` among the items whose bit is set."""
        faiss = import_faiss()
        selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
        parameters = faiss.SearchParametersIVF() if self.is_ivf else faiss.SearchParameters()
        parameters.sel = selector
        if self.is_ivf:
            # Under a filter the best items lie farther from the query, so more cells are probed.
            widening = 1 if eligible is None else (self.index.ntotal / eligible.count) ** 0.7
            parameters.nprobe = min(self.index.nlist, math.ceil(self.index.nprobe * widening))
        return self.index.search(queries, depth, params=parameters)


class GpuCopy:
    """A faiss index on a GPU. It is made, searched and freed under the lock on the resources."""

    def __init__(self, index: Any, device: int) -> None:
        faiss = import_faiss()
        self._lock = _LOCK  # the module's names may be gone when `__del__` runs at exit
        with self._lock:
            if device not in _RESOURCES:
                _RESOURCES[device] = faiss.StandardGpuResources()
            self._index = faiss.index_cpu_to_gpu(_RESOURCES[device], device, index)

    def __del__(self) -> None:
        # Freeing an index returns its memory to the resources, which another thread may be using.
        with self._lock:
            self._index = None

    def search(self, queries: Tensor, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """Return faiss's `(scores, items)` for `[n, dim]` queries, which stay on the device.

        faiss gets their address. Its `contrib.torch_utils` would do the same, but by patching
        every faiss class in the process.
        """
        faiss = import_faiss()
        queries = queries.float().contiguous()
        scores = np.empty((len(queries), depth), np.float32)
        items = np.empty((len(queries), depth), np.int64)
        if queries.is_cuda:
            # faiss reads on a stream of its own, so torch must have finished writing.
            torch.cuda.current_stream(queries.device).synchronize()
        address = faiss.cast_integer_to_float_ptr(queries.data_ptr())
        with self._lock:
            self._index.search_c(
                len(queries), address, depth, faiss.swig_ptr(scores), faiss.swig_ptr(items)
            )
        return scores, items


def _calibrate_probes(index: Any, vectors: Tensor, interests: Tensor) -> None:
    """Raise an IVF index's `nprobe` until its recall for `interests` is safely at the target.

    This searches on the CPU, where probes have no limit. The result is saved with the index, so
    it must be right for any machine that loads it.
    """
    nothing = Sequences.empty(len(interests))
    depth = min(RECALL_DEPTH, index.ntotal)
    queries = interests.flatten(0, 1).cpu().numpy()
    # Comparing scores, not ids, lets either of two equal items count.
    lowest_exact = ExactIndex(vectors).search(interests, depth, nothing)[1][:, -1:]
    lowest_exact -= 1e-5 * np.abs(lowest_exact)
    while True:
        scores, items = index.search(queries, depth)
        _, best_scores = _merge_interests(items, scores, depth, nothing)
        recalls = (best_scores >= lowest_exact).mean(axis=1)
        margin = 3 * recalls.std() / len(recalls) ** 0.5
        if recalls.mean() - margin >= TARGET_RECALL or index.nprobe >= index.nlist:
            break
        index.nprobe = min(index.nlist, int(index.nprobe * 1.2) + 1)
    log.info(
        "index: recall@%d %.3f against exact search, probing %d of %d cells",
        depth,
        recalls.mean(),
        index.nprobe,
        index.nlist,
    )


def _merge_interests(
    items: np.ndarray, scores: np.ndarray, k: int, excluded: Sequences
) -> tuple[np.ndarray, np.ndarray]:
    """Merge faiss's `[users * K, depth]` results into each user's `k` best distinct items."""
    users = len(excluded)
    items = items.reshape(users, -1)
    scores = scores.reshape(users, -1)
    merged = Lists.empty(users, k)
    for user, order in enumerate((-scores).argsort(axis=1, kind="stable")):
        skipped = {-1, *excluded[user].tolist()}  # faiss pads a short result with -1
        best: dict[int, float] = {}
        best_first = zip(items[user, order].tolist(), scores[user, order].tolist(), strict=True)
        for item, score in best_first:
            if item not in skipped:
                best.setdefault(item, score)
                if len(best) == k:
                    break
        merged.items[user, : len(best)] = list(best)
        merged.scores[user, : len(best)] = list(best.values())
    return merged.items, merged.scores
