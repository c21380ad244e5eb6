"""The index interface, and exact search."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mindrec.data.sequences import Sequences

ITEMS_PER_BLOCK = 32_768
SCORES_PER_BLOCK = 2**21


class Lists(NamedTuple):
    """`[users, k]` each, best first. Item -1 fills a list that has run out; interest -1 means none."""

    items: np.ndarray
    scores: np.ndarray
    interests: np.ndarray

    @classmethod
    def empty(cls, users: int, k: int) -> "Lists":
        return cls(np.full((users, k), -1), np.full((users, k), -np.inf, np.float32), np.full((users, k), -1))

    def put(self, rows: np.ndarray | int, other: "Lists") -> None:
        for mine, theirs in zip(self, other, strict=True):
            mine[rows, : theirs.shape[-1]] = theirs


class Index(Protocol):
    """Inner-product search over item vectors."""

    def search(self, interests: Tensor, k: int, excluded: Sequences) -> tuple[np.ndarray, np.ndarray]:
        """Each user's `k` best items and their scores, for `interests` `[users, K, dim]`.

        An item counts once, with its best interest's score. A list ends in -1 only if no eligible item is left.
        """


class ExactIndex:
    """Scores every item, or every one of the sorted `candidates`, in blocks of bounded size."""

    def __init__(self, vectors: Tensor, candidates: np.ndarray | None = None) -> None:
        self.candidates = candidates
        self.vectors = vectors if candidates is None else vectors[torch.from_numpy(candidates)]
        # A product with few rows is much faster in this layout, and a small table is cheap to copy.
        self.columns = self.vectors.T.contiguous() if len(self.vectors) <= ITEMS_PER_BLOCK else self.vectors.T

    def search(self, interests: Tensor, k: int, excluded: Sequences) -> tuple[np.ndarray, np.ndarray]:
        if self.candidates is not None:
            excluded = excluded.keep(np.isin(excluded.items, self.candidates))
            excluded = Sequences(np.searchsorted(self.candidates, excluded.items), excluded.offsets)
        items, scores, _ = Lists.empty(len(interests), k)
        budget = SCORES_PER_BLOCK * (64 if self.vectors.is_cuda else 1)
        step = max(16, budget // (interests.shape[1] * min(len(self.vectors), ITEMS_PER_BLOCK)))
        for start in range(0, len(interests), step):
            rows = np.arange(start, min(start + step, len(interests)))
            best, found = self._search_all_blocks(interests[start : start + step], k, excluded.take(rows))
            items[rows, : found.shape[1]], scores[rows, : found.shape[1]] = found.cpu().numpy(), best.cpu().numpy()
        if self.candidates is not None:
            items = self.candidates[items]
        return np.where(scores > -np.inf, items, -1), scores

    def _search_all_blocks(self, interests: Tensor, k: int, excluded: Sequences) -> tuple[Tensor, Tensor]:
        owners, best, found = excluded.rows(), [], []
        for first in range(0, len(self.vectors), ITEMS_PER_BLOCK):
            scores = (interests @ self.columns[:, first : first + ITEMS_PER_BLOCK]).amax(dim=1)
            inside = (excluded.items >= first) & (excluded.items < first + ITEMS_PER_BLOCK)
            places = owners[inside].astype(np.int64) * scores.shape[1] + excluded.items[inside] - first
            scores.view(-1).index_fill_(0, torch.from_numpy(places).to(scores.device), -torch.inf)
            top = scores.topk(min(k, scores.shape[1]))
            best.append(top.values)
            found.append(top.indices + first)
        if len(best) == 1:
            return best[0], found[0]
        top = torch.cat(best, dim=1).topk(min(k, len(self.vectors)))
        return top.values, torch.cat(found, dim=1).gather(1, top.indices)


def searchable(vectors: Tensor, active: Tensor) -> Tensor:
    """Replace inactive interests by the first, which is always active, so that they can't add to a list."""
    return torch.where(active[..., None], vectors, vectors[:, :1])
