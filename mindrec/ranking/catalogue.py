"""The catalogue of live lists, which also has the items that arrived since the last update."""

from functools import cached_property
from itertools import pairwise
from threading import Lock
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from cachetools import LRUCache
from torch import Tensor
from torch.nn import functional

from mindrec.data.features import Features
from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.errors import DataError, warn
from mindrec.nn.embeddings import ItemTower
from mindrec.ranking.pairs import top_lists
from mindrec.ranking.rules import Rules
from mindrec.ranking.tables import RowTable
from mindrec.retrieval.index import Eligible, ExactIndex, Index

CACHED_MASKS = 64
PAIRS_PER_BLOCK = 16_384
# From here on, a CPU is faster with one product for each user than with one for each pair.
MIN_PRODUCTS_PER_USER = 100

# All catalogues share it, since one with a lock of its own could not be pickled.
_MASKS_LOCK = Lock()


class ItemVectors(NamedTuple):
    """The network's item vectors, followed by those of new items. Neither table is copied."""

    learned: Tensor
    new: Tensor

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.learned.shape[0] + self.new.shape[0]

    def take(self, items: np.ndarray) -> Tensor:
        """Return `[items, dim]`."""
        learned = self.learned.shape[0]
        if not self.new.shape[0] or items.max(initial=0) < learned:
            return _rows(self.learned, items)
        vectors = _rows(self.learned, np.minimum(items, learned - 1))
        places = np.flatnonzero(items >= learned)
        new = _rows(self.new, items[places] - learned)
        return vectors.index_copy_(0, torch.from_numpy(places).to(new.device), new)

    def products(self, vectors: Tensor, pairs: Sequences) -> np.ndarray:
        """Return each pair's products with its user's `vectors` `[users, n, dim]`: `[pairs, n]`."""
        products = np.empty((len(pairs.items), vectors.shape[1]), np.float32)
        if vectors.is_cpu and products.size >= MIN_PRODUCTS_PER_USER * (len(pairs) - 1):
            return self._products_by_user(vectors.numpy(), pairs, products)
        rows = torch.from_numpy(pairs.rows()).to(vectors.device)
        for start in range(0, len(rows), PAIRS_PER_BLOCK):
            block = slice(start, start + PAIRS_PER_BLOCK)
            items = self.take(pairs.items[block])[:, :, None]
            products[block] = (vectors.index_select(0, rows[block]) @ items)[..., 0].cpu().numpy()
        return products

    def _products_by_user(
        self, vectors: np.ndarray, pairs: Sequences, products: np.ndarray
    ) -> np.ndarray:
        """Fill in `products`. NumPy's many small calls cost much less than torch's would."""
        learned = self.learned.numpy()
        has_new = pairs.items.max(initial=0) >= len(learned)
        for own, (start, end) in zip(vectors, pairwise(pairs.offsets.tolist()), strict=True):
            items = pairs.items[start:end]
            taken = self.take(items).numpy() if has_new else learned.take(items, axis=0)
            np.matmul(taken, own.T, out=products[start:end])
        return products


def _rows(table: Tensor, codes: np.ndarray) -> Tensor:
    return table.index_select(0, torch.from_numpy(codes).to(table.device))


class LiveCatalogue:
    """Every item that a live list may hold: the network's, then those known from events alone,
    then those known from their attributes alone.

    It stays valid, with all that it has cached, until an item is added or an attribute changes.

    Args:
        interactions: The log, whose catalogue is the network's.
        rules: The rules over that catalogue.
        tower: The network's item tower.
        features: The item features that the tower was built on.
    """

    def __init__(
        self, interactions: Interactions, rules: Rules, tower: ItemTower, features: Features
    ) -> None:
        self._logged = interactions.items
        self._clock = interactions.clock
        self._learned_rules = rules
        self._learned = rules.catalogue_size
        self._tower = tower
        self._features = features
        self._masks: LRUCache[Eligible, tuple[Eligible, Eligible]] = LRUCache(CACHED_MASKS)

    @cached_property
    def items(self) -> Vocabulary:
        """The ids of all items."""
        described = self._learned_rules.attributes.items.ids
        is_learned = np.zeros(len(described) + 1, bool)
        is_learned[self._learned_rules.rows] = True
        others = described[~is_learned[:-1]]
        if not len(others):
            return self._logged
        return self._logged.extended(pd.Series(others, name="item_id"))

    @cached_property
    def rules(self) -> Rules:
        """The rules over all items."""
        if len(self.items) == self._learned:
            return self._learned_rules
        return Rules(self._learned_rules.attributes, self.items, len(self.items))

    @cached_property
    def published(self) -> np.ndarray | None:
        """Each item's attribute `published` on the log's clock, or NaN. None if none has one."""
        try:
            return self.rules.published(self._clock)
        except DataError as error:
            warn(f"the ranking counts each item's age from its first event, because {error}")
            return None

    @cached_property
    def vectors(self) -> Tensor:
        """The new items' vectors from the attributes that the network knows as features.

        An item without any gets zeros.
        """
        tower = self._tower
        codes = np.arange(self._learned, len(self.items))
        features = None if tower.features.is_empty else self.features_of(codes)
        if features is None:
            return tower.lengths.new_zeros(len(codes), tower.features.dim)
        with torch.no_grad():
            vectors = tower.features.embed(features.encoded)
        if tower.unit_length:
            vectors = functional.normalize(vectors, dim=1)
        else:
            vectors = vectors / (1 + tower.features.columns)
        # The network shortens the vectors of items without clicks, and these are such items.
        return vectors * tower.lengths.min()

    def features_of(self, codes: np.ndarray) -> Features | None:
        """Return some items' attributes as the network's features, or None if none is one."""
        stored = {name.casefold() for name in self.rules.attributes.columns}
        names = [name for name in self._features.columns if name.casefold() in stored]
        if not names or not len(codes):
            return None
        features = self._features.take(np.full(len(codes), -1))
        for name in names:
            column = self.rules.values(name, codes).to_pandas()
            frame = pd.DataFrame({"item_id": codes, name: column})
            try:
                features = features.merged(frame, "item_id", Vocabulary(codes))
            except DataError as error:
                warn(f"new items get their vectors without {name!r}, because {error}")
        return features

    @cached_property
    def lengths(self) -> RowTable | None:
        """The factor by which each item's vector is shortened, or None if none is."""
        lengths = self._tower.lengths.cpu().numpy()
        return RowTable.of(lengths, lengths.min()) if lengths.min() < 1 else None

    def split(self, eligible: Eligible | None) -> tuple[Eligible | None, Eligible | None]:
        """Return the eligible items among the network's, and among the new ones."""
        if eligible is None or len(eligible.mask) == self._learned:
            return eligible, None
        with _MASKS_LOCK:
            if eligible not in self._masks:
                learned, new = np.split(eligible.mask, [self._learned])
                self._masks[eligible] = Eligible(learned), Eligible(new)
            return self._masks[eligible]


class LiveIndex:
    """An `Index` over the network's items and the new ones, which searches each part on its own."""

    def __init__(self, index: Index, vectors: ItemVectors, catalogue: LiveCatalogue) -> None:
        self.learned = index
        self._new = ExactIndex(vectors.new)
        self._first_new = len(vectors.learned)
        self._catalogue = catalogue

    def search(
        self, interests: Tensor, k: int, excluded: Sequences, eligible: Eligible | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's `k` best items and their scores, as `Index.search` describes."""
        learned, new = self._catalogue.split(eligible)
        excluded = excluded.items_only()
        is_new = excluded.items >= self._first_new
        items, scores = self.learned.search(interests, k, excluded.keep(~is_new), learned)
        shifted = Sequences(excluded.items - self._first_new, excluded.offsets).keep(is_new)
        new_items, new_scores = self._new.search(interests, k, shifted, new)
        items = np.hstack([items, np.where(new_items >= 0, new_items + self._first_new, -1)])
        scores = np.hstack([scores, new_scores])
        return top_lists(Sequences.from_table(items), scores[items >= 0], k)[:2]
