"""Which items others took within a few clicks of those that a user has just made."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from mindrec.data.sequences import Sequences, pair_keys
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.columns import Columns, log_of_one_plus
from mindrec.ranking.features.base import Basis, Feature, shared_out
from mindrec.ranking.link_table import UNIT, LinkTable
from mindrec.ranking.pairs import distinct_codes, find, from_keys, top_pairs
from mindrec.ranking.recent import FADES
from mindrec.ranking.signals import Items, Listed, Pairs, Users, cached_on_argument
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
        pairs: A row of such items for each user, in the order of their codes.
        columns: Their columns.
    """

    pairs: Sequences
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
        is_linked, places = find(linked.pairs.keys(), pairs.table.keys())
        values = np.zeros((len(linked.columns.names), len(pairs)), np.float32)
        values[:, is_linked] = linked.columns.values.take(places, axis=1)
        return Columns(linked.columns.names, values)

    def candidates(self, users: Users, depth: int, eligible: Eligible | None) -> Sequences | None:
        if not any(map(users.weight, _NAMES)):
            return None
        linked = self._linked(users)
        pairs = linked.pairs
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

    def _with_borrowed(self, clicks: Items) -> LinkTable:
        """Do what `_of` does, and give an item with a head start its relatives' links too."""
        links = self._of(clicks.codes)
        if clicks.head_starts is None:
            return links
        places, _, relatives = clicks.head_starts
        parts = [links]
        for lenders in relatives.T:
            lent = self.learned.take(lenders)
            pairs = from_keys(lent.keys, len(places))
            parts.append(LinkTable(pair_keys(places[pairs.rows()], pairs.items), lent.weights))
        return LinkTable.sum(parts)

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
        links = self._with_borrowed(Items(users.signals, recent.clicks.items))
        catalogue = users.signals.vectors.count
        # A link may lead to an item that this question can't list, and the fit takes users out
        # whose links were pruned.
        is_usable = (links.keys.astype(np.int32) < catalogue) & (links.weights[:, 1] > 0)
        if not is_usable.all():
            links = LinkTable(*(part.compress(is_usable, axis=0) for part in links))
        count = len(recent.rows)
        by_click = from_keys(links.keys, count)
        firsts = recent.rows.astype(np.int64) * catalogue
        cells, places = distinct_codes(firsts.repeat(by_click.lengths) + by_click.items)
        offsets = cells.searchsorted(np.arange(len(users) + 1) * catalogue)
        pairs = Sequences((cells % catalogue).astype(np.int32), offsets)

        # One matrix serves both ways, with a column for each click and a row for each pair.
        arrays = np.zeros(len(places), np.float32), places, by_click.offsets
        matrix = sparse.csc_array(arrays, (len(cells), count))
        clicks = by_click.rows()
        sums = np.empty((2, len(FADES), 2, len(cells)), np.float32)
        for way, weights in enumerate(links.weights.T):
            matrix.data = np.maximum(weights, 0, dtype=np.float32) / UNIT
            totals = np.bincount(clicks, matrix.data, count) + SHARE_SHRINKAGE
            shares = SHARE_SCALE * recent.shares / totals
            factors = np.concatenate([recent.weights, shares], dtype=np.float32)
            sums[:, :, way] = (matrix @ factors.T).T.reshape(2, len(FADES), len(cells))
        return _Linked(
            pairs, Columns(_NAMES, log_of_one_plus(sums).reshape(len(_NAMES), len(cells)))
        )
