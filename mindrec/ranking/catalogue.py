"""The catalogue of live lists, which also has the items that arrived since the last update."""

from functools import cached_property
from itertools import pairwise
from threading import Lock
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from cachetools import LRUCache
from torch import Tensor
from torch.nn import functional

from mindrec.data.arrivals import Arrivals
from mindrec.data.attributes import Attributes
from mindrec.data.catalogue_features import described, followed_columns
from mindrec.data.cells import are_equal
from mindrec.data.clock import DAY
from mindrec.data.features import Features
from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.errors import ConfigError, DataError, warn
from mindrec.nn.embeddings import ItemTower
from mindrec.ranking.news import NEWS_DAYS, RELATIVES, News
from mindrec.ranking.pairs import top_lists
from mindrec.ranking.rules import Rules
from mindrec.ranking.tables import RowTable
from mindrec.retrieval.index import Eligible, ExactIndex, Index

CACHED_MASKS = 64
# The vectors of an upload's old items are shortened to this, until an update finds their length.
UPLOAD_LENGTH = 0.5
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


class _Split(NamedTuple):
    """The eligible items among the network's, among the new ones, and among the awake new ones."""

    learned: Eligible | None
    new: Eligible | None
    awake: Eligible | None


class _Embedded(NamedTuple):
    """The vectors of some rows of the attributes, and the columns that they were made from."""

    columns: dict[str, pa.Array]
    rows: np.ndarray
    vectors: Tensor

    def places(self, columns: dict[str, pa.Array], rows: np.ndarray) -> np.ndarray:
        """Return the place in `vectors` of each row whose cells are still the same, or -1."""
        if columns.keys() != self.columns.keys():
            return np.full(len(rows), -1)
        # The last place is that of row -1, which has no cells.
        places = np.full(max(rows.max(initial=0), self.rows.max(initial=0)) + 2, -1)
        places[self.rows] = np.arange(len(self.rows))
        for name, old in self.columns.items():
            if columns[name] is not old:
                size = min(len(old), len(columns[name]), len(places) - 1)
                places[:size][~are_equal(old[:size], columns[name][:size])] = -1
        return places[rows]


def joining_items(interactions: Interactions, attributes: Attributes) -> pd.Series:
    """Return the ids that an update takes into the network from the catalogue alone."""
    rules = Rules(attributes, interactions.items, interactions.catalogue_size)
    return CatalogueItems(interactions, rules).joining()


class CatalogueItems:
    """Every item that a live list may hold: the network's, then those known from events alone,
    then those known from their attributes alone.

    Args:
        interactions: The log, whose catalogue is the network's.
        rules: The rules over that catalogue.
    """

    def __init__(self, interactions: Interactions, rules: Rules) -> None:
        self._logged = interactions.items
        self._clock = interactions.clock
        self._newest = interactions.newest
        self._clicks = interactions.counts
        self._learned_rules = rules
        self._learned = rules.catalogue_size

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
    def launched(self) -> np.ndarray:
        """The Unix time at which each item was launched, or NaN if it is no news."""
        launched = self._arrivals.times
        if self.published is None:
            return launched
        has_date = ~np.isnan(self.published)
        if has_date[: self._learned][self._clicks > 0].any():
            # The ranking has learned what such a date is worth.
            return np.where(has_date, np.nan, launched)
        return np.where(has_date & ~self._is_published_lately, np.nan, launched)

    @cached_property
    def awake(self) -> np.ndarray | None:
        """Which items are not dormant, or None if none is."""
        is_dormant = self._arrivals.is_dormant & ~self._is_published_lately
        return ~is_dormant if is_dormant.any() else None

    @property
    def with_events(self) -> int:
        """How many of the new items are known from events. They come first."""
        return len(self._logged) - self._learned

    def joining(self) -> pd.Series:
        """Return the ids of the items that are known from their attributes alone, and awake."""
        codes = np.arange(len(self._logged), len(self.items))
        if len(codes) and self.awake is not None:
            codes = codes[self.awake[codes]]
        return pd.Series(self.items.ids[codes], name="item_id")

    @cached_property
    def _arrivals(self) -> Arrivals:
        arrived = self.rules.attributes.arrived
        times = np.full(len(self.items), np.nan)
        if arrived is not None:
            times = np.append(arrived, np.nan)[self.rules.rows]
        return Arrivals.of(times, self._clicks, len(self._logged))

    @cached_property
    def _is_published_lately(self) -> np.ndarray:
        if self.published is None:
            return np.zeros(len(self.items), bool)
        return self.published >= self._newest - NEWS_DAYS * (self._clock.day or 0)


class LiveCatalogue(CatalogueItems):
    """The items of live lists, with vectors for the new ones.

    It stays valid, with all that it has cached, until an item is added or an attribute changes.

    Args:
        interactions: The log, whose catalogue is the network's.
        rules: The rules over that catalogue.
        tower: The network's item tower.
        features: The item features that the tower was built on.
        table: The tower's vectors.
    """

    def __init__(
        self,
        interactions: Interactions,
        rules: Rules,
        tower: ItemTower,
        features: Features,
        table: Tensor,
    ) -> None:
        super().__init__(interactions, rules)
        self._tower = tower
        self._features = features
        self._table = table
        self._embedded: _Embedded | None = None
        self._relatives: dict[bytes, np.ndarray] = {}  # by an item's vector
        self._masks: LRUCache[Eligible | None, _Split] = LRUCache(CACHED_MASKS)

    def changed(self, interactions: Interactions, rules: Rules) -> "LiveCatalogue":
        """Return the catalogue with other items or attributes, which reuses what is the same.

        So a change of stock costs no lookup of the ids, and an item is embedded only once.
        """
        later = LiveCatalogue(interactions, rules, self._tower, self._features, self._table)
        later._embedded = self._embedded
        later._relatives = self._relatives
        has_same_ids = rules.attributes.items is self._learned_rules.attributes.items
        if has_same_ids and interactions.items is self._logged and "rules" in vars(self):
            later.items = self.items
            if len(self.items) > self._learned:
                later.rules = self.rules.with_attributes(rules.attributes)
        return later

    @cached_property
    def news(self) -> News | None:
        """The items that have been launched since training, if any."""
        if self.rules.attributes.arrived is None:
            return None
        launched = self.launched
        # Older launches would only cost a search for their relatives.
        launched = np.where(launched > np.fmax.reduce(launched) - NEWS_DAYS * DAY, launched, np.nan)
        codes = np.flatnonzero(~np.isnan(launched))
        if not len(codes):
            return None
        established = Eligible(self._clicks > 0 if self._clicks.any() else self._clicks == 0)
        relatives = self._relatives_of(codes, established)
        return News(launched, relatives, established.count, self._clock)

    @torch.no_grad()
    def _relatives_of(self, codes: np.ndarray, established: Eligible) -> np.ndarray:
        vectors = ItemVectors(self._table, self.vectors).take(codes)
        # An update gives an item without features the mean vector of the rare items.
        places = np.flatnonzero(codes < self._learned)
        rows = torch.from_numpy(codes[places]).to(vectors.device)
        vectors[places] *= self._tower.features.describes(rows)[:, None]
        keys = [vector.tobytes() for vector in vectors.cpu().numpy()]
        known = {key: self._relatives[key] for key in keys if key in self._relatives}
        if missing := [place for place, key in enumerate(keys) if key not in known]:
            depth = min(RELATIVES, established.count)
            nothing = Sequences.empty(len(missing))
            index = ExactIndex(self._table)
            found, _ = index.search(vectors[missing, None], depth, nothing, established)
            found[~vectors[missing].any(dim=1).cpu().numpy()] = -1
            known |= {keys[place]: row for place, row in zip(missing, found, strict=True)}
        self._relatives = known
        return np.stack([known[key] for key in keys])

    @cached_property
    def vectors(self) -> Tensor:
        """The new items' vectors, from their attributes. An item without any gets zeros."""
        vectors = self._described_vectors()
        is_old = (self._arrivals.is_upload & ~self._is_published_lately)[self._learned :]
        if self.awake is not None:
            is_old &= self.awake[self._learned :]
        if not is_old.any():
            return vectors
        return vectors * vectors.new_tensor(np.where(is_old, UPLOAD_LENGTH, 1))[:, None]

    def _described_vectors(self) -> Tensor:
        tower = self._tower
        attributes = self.rules.attributes
        followed = followed_columns(self._features, attributes).values()
        if tower.features.is_empty or not followed or len(self.items) == self._learned:
            return tower.lengths.new_zeros(len(self.items) - self._learned, tower.features.dim)
        columns = {name: attributes.columns[name] for name in followed}
        rows = self.rules.rows[self._learned :]
        before = self._embedded or _Embedded({}, rows[:0], tower.ids.weight[:0])
        places = before.places(columns, rows)
        vectors = before.vectors
        if not np.array_equal(places, np.arange(len(vectors))):
            missing = np.flatnonzero(places < 0)
            places[missing] = len(vectors) + np.arange(len(missing))
            vectors = _rows(torch.cat([vectors, self._embed(self._learned + missing)]), places)
        self._embedded = _Embedded(columns, rows, vectors)
        return vectors

    @torch.no_grad()
    def _embed(self, codes: np.ndarray) -> Tensor:
        tower = self._tower
        features = described(self._features, self.rules.attributes, self.rules.rows[codes])
        try:
            # The texts of a large upload would hold up every other change for minutes.
            features = features.embedded(self.awake is None or self.awake[codes])
        except ConfigError as error:  # stock, events and erasures must still get through
            warn(f"new items get their vectors without the text_model, because {error}")
        vectors = tower.features.embed(features.encoded)
        if tower.unit_length:
            vectors = functional.normalize(vectors, dim=1)
        else:
            vectors = vectors / (1 + tower.features.columns)
        # The network shortens the vectors of items without clicks, and these are such items.
        return vectors * tower.lengths.min()

    @cached_property
    def lengths(self) -> RowTable | None:
        """The factor by which each item's vector is shortened, or None if none is."""
        lengths = self._tower.lengths.cpu().numpy()
        return RowTable.of(lengths, lengths.min()) if lengths.min() < 1 else None

    def split(self, eligible: Eligible | None, k: int) -> tuple[Eligible | None, Eligible | None]:
        """Return the items to search for a list of `k`: the network's, and the new ones."""
        if eligible is not None and len(eligible.mask) == self._learned:
            return eligible, None
        with _MASKS_LOCK:
            if eligible not in self._masks:
                self._masks[eligible] = self._split(eligible)
            learned, new, awake = self._masks[eligible]
        # Dormant items are searched only if a filter leaves too few others.
        is_short = learned is not None and awake is not None and learned.count + awake.count < k
        return learned, new if is_short else awake

    def _split(self, eligible: Eligible | None) -> _Split:
        learned = new = None
        if eligible is not None:
            learned, new = map(Eligible, np.split(eligible.mask, [self._learned]))
        if self.awake is None:
            return _Split(learned, new, new)
        awake = self.awake[self._learned :]
        return _Split(learned, new, Eligible(awake if new is None else awake & new.mask))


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
        learned, new = self._catalogue.split(eligible, k)
        excluded = excluded.items_only()
        is_new = excluded.items >= self._first_new
        items, scores = self.learned.search(interests, k, excluded.keep(~is_new), learned)
        shifted = Sequences(excluded.items - self._first_new, excluded.offsets).keep(is_new)
        new_items, new_scores = self._new.search(interests, k, shifted, new)
        items = np.hstack([items, np.where(new_items >= 0, new_items + self._first_new, -1)])
        scores = np.hstack([scores, new_scores])
        return top_lists(Sequences.from_table(items), scores[items >= 0], k)[:2]
