"""Which items others took within a few clicks of those that a user has just made."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from mindrec.data.sequences import Sequences, offsets_of, pair_keys
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.columns import Columns
from mindrec.ranking.features.base import Basis, Feature, shared_out
from mindrec.ranking.link_table import UNIT, LinkTable
from mindrec.ranking.pairs import find, from_keys, top_pairs
from mindrec.ranking.recent import FADES
from mindrec.ranking.signals import Listed, Pairs, Users, cached_on_argument
from mindrec.ranking.whens import When
from mindrec.retrieval.index import Eligible

# A share is shrunk as if its click had further links of this many users.
SHARE_SHRINKAGE = 5
SHARE_SCALE = 100
# An item "often follows" a click if that link weighs as much as this many users' next clicks.
OFTEN = 3
MIN_PATCH = 4096
_NAMES = [
    f"together.visit_{fade}_{way}{kind}"
    for kind in ("", "_share")
    for fade in FADES
    for way in ("onward", "both")
]


class _Linked(NamedTuple):
    """The items that are linked to some users' recent clicks.

    Attributes:
        keys: The sorted keys of the distinct pairs of a user and such an item.
        columns: Their columns.
    """

    keys: np.ndarray
    columns: Columns


@dataclass(frozen=True, eq=False)
class Links(Feature):
    """The links from a user's recent clicks to an item, summed with each of the `FADES`.

    together.visit_FADE_onward  log(1 + the users who took the item after the click)
    together.visit_FADE_both    the same for either order
    together.visit_*_share      the same as a percentage of all the click's links

    Attributes:
        learned: The links between learned events, which `Ranking` keeps.
        live: Those of the events since.
        patch: The newest changes to `live`, which spare most events a copy of it.
    """

    term = "together"
    search_weights: ClassVar = {"together.visit_recent_both_share": 1.0}
    from_basis = ("learned",)

    learned: LinkTable
    live: LinkTable
    patch: LinkTable

    def serves(self, when: When) -> bool:
        return when.follows_visit

    @classmethod
    def empty(cls, basis: Basis) -> Self:
        return cls(basis.links, LinkTable(), LinkTable())

    def after(self, change: HistoryChange) -> Self:
        gained = LinkTable.of_unlearned(change.after)
        lost = LinkTable.of_unlearned(change.before)
        patch = LinkTable.sum([self.patch, gained, lost.negated()])
        if len(patch.keys) <= max(MIN_PATCH, 16 * len(self.live.keys) ** 0.5):
            return replace(self, patch=patch)
        return replace(self, live=LinkTable.sum([self.live, patch]), patch=LinkTable())

    def without(self, histories: Sequences) -> Self:
        """Return the feature without the links of these events, learned or not."""
        lost = LinkTable.of_unlearned(histories.items_only())
        return replace(self, patch=LinkTable.sum([self.patch, lost.negated()]))

    def pair_columns(self, pairs: Pairs) -> Columns:
        linked = self._linked(pairs.users)
        is_linked, places = find(linked.keys, pairs.table.keys())
        values = np.zeros((len(linked.columns.names), len(pairs)), np.float32)
        values[:, is_linked] = linked.columns.values[:, places]
        return Columns(linked.columns.names, values)

    def candidates(self, users: Users, depth: int, eligible: Eligible | None) -> Sequences | None:
        if not any(map(users.weight, _NAMES)):
            return None
        linked = self._linked(users)
        pairs = from_keys(linked.keys, len(users))
        scores = linked.columns.weighted(users.weights)
        if eligible is not None:
            scores[~eligible.mask[pairs.items]] = -np.inf
        return top_pairs(pairs, scores, 2 * depth)

    def effects(self, pairs: Pairs) -> np.ndarray:
        user = pairs.users
        recent = user.recent
        by_click = self._weights(recent.clicks.items, pairs.items.codes)[..., 1]
        parts = user.by_own_item(by_click * recent.weights.sum(axis=0)[:, None])
        return shared_out(self.pair_columns(pairs).weighted(user.weights), parts.T)

    def reasons(self, listed: Listed) -> Iterator[tuple[int, str]]:
        recent = listed.signals.recent_clicks(listed.histories)
        for row in np.flatnonzero(recent.clicks.lengths * listed.pairs.lengths).tolist():
            clicks = recent.clicks[row]
            items = listed.pairs[row]
            onward = self._weights(clicks, items)[..., 0]
            is_often = (onward >= OFTEN) & (clicks[:, None] != items)
            is_often &= listed.rules.on_offer(clicks, listed.embargo)[:, None]
            faded = is_often * onward * recent.weights[:, recent.rows == row].sum(axis=0)[:, None]
            places = listed.pairs.offsets[row] + np.arange(len(items))
            has_helped = is_often.any(axis=0) & (listed.terms[self.term][places] > 0)
            titles = listed.rules.titles(clicks[faded.argmax(axis=0)[has_helped]])
            for place, title in zip(places[has_helped].tolist(), titles, strict=True):
                yield place, f"often follows {title}"

    def _of(self, clicks: np.ndarray) -> LinkTable:
        """Return the links of some clicks, in which a click's place among them is the source."""
        return LinkTable.sum(
            [table.take(clicks) for table in (self.learned, self.live, self.patch)]
        )

    def _weights(self, clicks: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the links' weights in users, as `[clicks, items, 2]`."""
        links = self._of(clicks)
        keys = pair_keys(np.arange(len(clicks))[:, None], items)
        is_linked, places = find(links.keys, keys.ravel())
        weights = np.zeros((keys.size, 2), np.float32)
        weights[is_linked] = np.maximum(links.weights[places], 0) / UNIT
        return weights.reshape(*keys.shape, 2)

    @cached_on_argument
    def _linked(self, users: Users) -> _Linked:
        recent = users.recent
        links = self._of(recent.clicks.items)
        targets = links.keys.astype(np.int32)
        # A link may lead to an item that this question can't list, and the fit takes users out
        # whose links were pruned.
        is_usable = (targets < users.signals.vectors.count) & (links.weights[:, 1] > 0)
        clicks = links.keys[is_usable] >> 32
        weights = np.maximum(links.weights[is_usable], 0).T / np.float32(UNIT)
        keys, places = np.unique(
            pair_keys(recent.rows[clicks], targets[is_usable]), return_inverse=True
        )

        count = len(recent.rows)
        offsets = offsets_of(np.bincount(clicks, minlength=count))
        sums = np.empty((2, len(FADES), 2, len(keys)), np.float32)
        for way, values in enumerate(weights):
            totals = np.bincount(clicks, values, count) + SHARE_SHRINKAGE
            factors = np.concatenate([recent.weights, SHARE_SCALE * recent.shares / totals])
            by_click = sparse.csc_array((values, places, offsets), (len(keys), count))
            sums[:, :, way] = (by_click @ factors.T).T.reshape(2, len(FADES), len(keys))
        return _Linked(keys, Columns(_NAMES, np.log1p(sums).reshape(len(_NAMES), len(keys))))
