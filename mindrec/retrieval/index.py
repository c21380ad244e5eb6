"""The index interface, and exact search."""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mindrec.data.sequences import Sequences

ITEMS_PER_BLOCK = 32_768
SCORES_PER_BLOCK = 2**21  # on a CPU, where a block should stay in the cache
GPU_SCORES_PER_BLOCK = 2**27


class Lists(NamedTuple):
    """A ranked list for each user, as three `[users, k]` arrays with the best item first.

    Item -1 pads a list that has run out of items. Interest -1 means that none found the item.
    """

    items: np.ndarray
    scores: np.ndarray
    interests: np.ndarray

    @classmethod
    def empty(cls, users: int, k: int) -> "Lists":
        """Return lists that hold only padding."""
        return cls(
            np.full((users, k), -1),
            np.full((users, k), -np.inf, np.float32),
            np.full((users, k), -1),
        )

    def put(self, rows: np.ndarray | int, other: "Lists") -> None:
        """Copy `other`, whose lists may be shorter, into these rows."""
        for mine, theirs in zip(self, other, strict=True):
            mine[rows, : theirs.shape[-1]] = theirs


class Eligible:
    """The items that a search may return, as a mask over the catalogue.

    The forms that the indexes need are cached, so reuse one object for searches under one filter.
    """

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self._subset: tuple[Tensor, ExactIndex] | None = None

    @classmethod
    def among(cls, codes: np.ndarray, items: int) -> "Eligible":
        """Allow only `codes`, in a catalogue of `items` items."""
        mask = np.zeros(items, bool)
        mask[codes] = True
        return cls(mask)

    @cached_property
    def codes(self) -> np.ndarray:
        """The eligible items' codes, in ascending order."""
        return np.flatnonzero(self.mask)

    @cached_property
    def bitmap(self) -> np.ndarray:
        """The mask as bits, for `faiss.IDSelectorBitmap`."""
        return np.packbits(self.mask, bitorder="little")

    def exact_index(self, vectors: Tensor) -> "ExactIndex":
        """Return an index of only the eligible rows of `vectors`."""
        subset = self._subset
        if subset is None or subset[0] is not vectors:
            subset = vectors, ExactIndex(vectors[torch.from_numpy(self.codes)])
            self._subset = subset
        return subset[1]


class Index(Protocol):
    """Inner-product search over item vectors."""

    def search(
        self, interests: Tensor, k: int, excluded: Sequences, eligible: Eligible | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's `k` best items and their scores, as two `[users, k]` arrays.

        An item is listed once, with its best interest's score. A list ends in -1 only if no item
        is left.

        Args:
            interests: `[users, K, dim]`.
            k: The length of each list.
            excluded: For each user, the items to leave out.
            eligible: The items that any user may get; by default all.
        """


class ExactIndex:
    """Scores every eligible item with torch, in blocks of bounded size.

    It is the reference against which the other indexes are calibrated and tested.
    """

    def __init__(self, vectors: Tensor) -> None:
        self.vectors = vectors

    @cached_property
    def columns(self) -> Tensor:
        """The vectors as `[dim, items]`."""
        # A product with few rows is much faster in this layout, and a small table is cheap to copy.
        columns = self.vectors.T
        return columns.contiguous() if len(self.vectors) <= ITEMS_PER_BLOCK else columns

    def search(
        self, interests: Tensor, k: int, excluded: Sequences, eligible: Eligible | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's `k` best items and their scores, as `Index.search` describes."""
        if eligible is not None and eligible.count <= ITEMS_PER_BLOCK:
            return self._search_few(interests, k, excluded, eligible)
        items, scores, _ = Lists.empty(len(interests), k)
        ineligible = None
        if eligible is not None:
            ineligible = torch.from_numpy(~eligible.mask).to(self.vectors.device)
        budget = GPU_SCORES_PER_BLOCK if self.vectors.is_cuda else SCORES_PER_BLOCK
        step = max(16, budget // (interests.shape[1] * min(len(self.vectors), ITEMS_PER_BLOCK)))
        excluded = excluded.items_only()
        for start in range(0, len(interests), step):
            rows = np.arange(start, min(start + step, len(interests)))
            best, found = self._search_all_blocks(
                interests[start : start + step], k, excluded.take(rows), ineligible
            )
            items[rows, : found.shape[1]] = found.cpu().numpy()
            scores[rows, : found.shape[1]] = best.cpu().numpy()
        return np.where(scores > -np.inf, items, -1), scores

    def _search_few(
        self, interests: Tensor, k: int, excluded: Sequences, eligible: Eligible
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search a copy of the eligible items' vectors, and translate the codes back."""
        if not eligible.count:
            return Lists.empty(len(interests), k)[:2]
        excluded = excluded.items_only().keep(eligible.mask[excluded.items])
        excluded = Sequences(np.searchsorted(eligible.codes, excluded.items), excluded.offsets)
        places, scores = eligible.exact_index(self.vectors).search(interests, k, excluded)
        return np.where(places >= 0, eligible.codes[places], -1), scores

    def _search_all_blocks(
        self, interests: Tensor, k: int, excluded: Sequences, ineligible: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the `(scores, items)` of the top `k`, taken from each block's own top `k`."""
        excluded_users = excluded.rows().astype(np.int64)
        best = []
        found = []
        for first in range(0, len(self.vectors), ITEMS_PER_BLOCK):
            scores = (interests @ self.columns[:, first : first + ITEMS_PER_BLOCK]).amax(dim=1)
            if ineligible is not None:
                scores.masked_fill_(ineligible[first : first + ITEMS_PER_BLOCK], -torch.inf)
            inside = (excluded.items >= first) & (excluded.items < first + ITEMS_PER_BLOCK)
            places = excluded_users[inside] * scores.shape[1] + excluded.items[inside] - first
            scores.view(-1).index_fill_(0, torch.from_numpy(places).to(scores.device), -torch.inf)
            top = scores.topk(min(k, scores.shape[1]))
            best.append(top.values)
            found.append(top.indices + first)
        if len(best) == 1:
            return best[0], found[0]
        top = torch.cat(best, dim=1).topk(min(k, len(self.vectors)))
        return top.values, torch.cat(found, dim=1).gather(1, top.indices)
