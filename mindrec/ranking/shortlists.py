"""The items that are best by their own columns, which no index can hold: events move them."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mindrec.data.sequences import Sequences
from mindrec.ranking.features.interest import Interest
from mindrec.ranking.pairs import find, largest_columns
from mindrec.ranking.rules import Boost
from mindrec.ranking.signals import Items, Signals, Users
from mindrec.retrieval.index import Eligible

HOT_ITEMS = 20_000
ITEMS_PER_BLOCK = 16_384
SCORES_PER_BLOCK = 2**21


class _Shortlist:
    """A large catalogue's item scores as they were a while ago, since they are slow to compute.

    An item that has had no event since then can only have fallen.
    """

    def __init__(self, scores: np.ndarray) -> None:
        self.scores = scores
        self.best = np.argpartition(-scores, HOT_ITEMS)[:HOT_ITEMS]

    @classmethod
    def of(cls, signals: Signals, weights: dict[str, float]) -> "_Shortlist":
        cache = signals.activity.shortlists
        key = signals.when.name, *weights.items()
        if key not in cache:
            items = np.arange(len(signals.vectors.learned))
            blocks = np.array_split(items, 1 + len(items) // ITEMS_PER_BLOCK)
            scores = [Items(signals, block).columns().weighted(weights) for block in blocks]
            cache[key] = cls(np.concatenate(scores))
        return cache[key]

    @cached_property
    def order(self) -> np.ndarray:
        return np.argsort(-self.scores, kind="stable")

    def current(self, signals: Signals) -> np.ndarray:
        """Return the sorted items that may be among the best now, and the awake new ones."""
        learned = len(self.scores)
        hot = np.union1d(self.best, signals.activity.touched)
        return np.concatenate([hot[hot < learned], signals.searched[learned:]])


def guest_ranking(signals: Signals) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's score for a user of whom nothing is known, and the items best first.

    In a large catalogue, the scores beyond the best `HOT_ITEMS` are only refreshed now and then.
    """
    weights = signals.ranking.weights[signals.when.name].guest
    if len(signals.vectors.learned) <= HOT_ITEMS:
        scores = np.zeros(signals.vectors.count, np.float32)
        items = signals.searched
        scores[items] = Items(signals, items).columns().weighted(weights)
        return _with_dormant(signals, scores, items[np.argsort(-scores[items], kind="stable")])
    shortlist = _Shortlist.of(signals, weights)
    hot = shortlist.current(signals)
    scores = np.pad(shortlist.scores, (0, len(signals.vectors.new)))
    scores[hot] = Items(signals, hot).columns().weighted(weights)
    is_rest = np.ones(len(scores), bool)
    is_rest[hot] = False
    rest = shortlist.order[is_rest[shortlist.order]]
    # New items are all among `hot`, but may belong far down.
    hot = hot[np.argsort(-scores[hot], kind="stable")]
    order = np.insert(rest, np.searchsorted(-scores[rest], -scores[hot]), hot)
    return _with_dormant(signals, scores, order)


def _with_dormant(
    signals: Signals, scores: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Put the dormant items last, with the lowest score of the others."""
    if signals.awake is None:
        return scores, order
    dormant = np.flatnonzero(~signals.awake[: len(scores)])
    scores[dormant] = scores[order[-1]]
    return scores, np.concatenate([order, dormant])


class HotItems:
    """The items with the largest trend terms, which are scored exactly for every user.

    Beyond these items the trend is low and flat, and the main index finds the best. All new items
    are among these, but for the dormant ones.

    Attributes:
        codes: The sorted items.
        columns: Their own columns.
        is_everything: Whether they are the whole catalogue, apart from any dormant items.
    """

    def __init__(self, signals: Signals, weights: dict[str, float]) -> None:
        vectors = signals.vectors
        self.is_everything = len(vectors.learned) <= HOT_ITEMS
        if self.is_everything:
            self.codes = signals.searched
            self._vectors = vectors.take(self.codes) if len(vectors.new) else vectors.learned
        else:
            self.codes = _Shortlist.of(signals, weights).current(signals)
            self._vectors = vectors.take(self.codes)
        self._items = Items(signals, self.codes)
        device = self._vectors.device
        scales = signals[Interest].scales(self._items)
        if scales is not None:
            self._vectors = self._vectors * torch.from_numpy(scales[:, None]).to(device)
        self.columns = self._items.columns()
        self._scores = torch.from_numpy(self.columns.weighted(weights)).to(device)

    def suffice(self, k: int, eligible: Eligible | None) -> bool:
        """Return whether no other item need be searched for a list of `k`."""
        if eligible is None or len(self.codes) == len(eligible.mask):
            return self.is_everything
        return self.is_everything and int(np.count_nonzero(eligible.mask[self.codes])) >= k

    def search(
        self,
        vectors: Tensor,
        users: Users,
        k: int,
        excluded: Sequences,
        eligible: Eligible | None,
        boost: Boost | None = None,
    ) -> Sequences:
        """Return each user's `k` best items by all the features that take part in a search.

        `vectors` `[users, K, dim]` are already weighted.
        """
        item_scores = self._scores
        device = item_scores.device
        if boost is not None:
            item_scores = item_scores + torch.from_numpy(boost.bonuses[self.codes]).to(device)
        if eligible is not None:
            is_barred = torch.from_numpy(~eligible.mask[self.codes]).to(device)
            item_scores = item_scores.masked_fill(is_barred, -torch.inf)
        found = []
        step = max(1, SCORES_PER_BLOCK // (len(self.codes) * vectors.shape[1]))
        for start in range(0, len(vectors), step):
            rows = slice(start, start + step)
            scores = (vectors[rows] @ self._vectors.T).amax(dim=1).add_(item_scores)
            for feature in users.signals.features:
                feature.add_to_search(scores, users, rows, self._items)
            skipped = excluded.take(np.arange(start, start + len(scores)))
            is_hot, columns = find(self.codes, skipped.items)
            places = skipped.rows()[is_hot] * len(self.codes) + columns
            scores.view(-1).index_fill_(0, torch.from_numpy(places).to(device), -torch.inf)
            found.append(_best_columns(scores, k))
        best = found[0] if len(found) == 1 else Sequences.stack(found)
        return Sequences(self.codes[best.items].astype(np.int32), best.offsets)


def _best_columns(scores: Tensor, k: int) -> Sequences:
    """Return the columns of each row's `k` best scores, except any of minus infinity."""
    if scores.is_cpu:
        return largest_columns(scores.numpy(), k, above=-np.inf)
    top = scores.topk(min(k, scores.shape[1]), sorted=False)
    return Sequences.from_table(torch.where(top.values > -torch.inf, top.indices, -1).cpu().numpy())
