"""Links: how many users took one item within a few clicks of another."""

from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED, Sequences, ends_of_runs, offsets_of, pair_keys
from mindrec.ranking.pairs import DistinctItems, top_places

REACH = 6  # clicks
# The weight of a link between neighbours. Every distance divides it, so weights are whole numbers,
# and their sums don't depend on the order of adding.
UNIT = 60
LINKS_PER_ITEM = 100
MAX_EVENTS = 4_000_000  # those of the users who were active last are counted
EVENTS_PER_BLOCK = 1_000_000
LINKS_PER_BLOCK = 1_000_000


class LinkTable(NamedTuple):
    """The weights of links from a source item to a target item.

    A user adds `UNIT` over the distance in clicks at which they took the two closest together.
    They count once for each order of the two, so nobody can make a strong link alone.

    Attributes:
        keys: The sorted, distinct `pair_keys` of sources and targets.
        weights: `[links, 2]`: for the target after the source, and for either order.
    """

    keys: np.ndarray = np.zeros(0, np.int64)
    weights: np.ndarray = np.zeros((0, 2), np.int32)

    @classmethod
    def of_learned(cls, log: Interactions) -> "LinkTable":
        """Return each item's strongest links among a log's learned events."""
        histories = log.learned_histories()
        users = np.flatnonzero(histories.lengths > 1)
        if histories.times is not None:
            last_active = histories.times[histories.offsets[users + 1] - 1]
            users = users[np.argsort(last_active, kind="stable")]
        users = users[::-1]
        lengths = np.minimum(histories.lengths[users], EVENTS_PER_BLOCK)
        users = users[lengths.cumsum() <= MAX_EVENTS]
        blocks = np.array_split(users, 1 + min(lengths.sum(), MAX_EVENTS) // EVENTS_PER_BLOCK)
        clicks = histories.items_only()
        parts = [cls.of_unlearned(clicks.take(block, last=EVENTS_PER_BLOCK)) for block in blocks]
        # Summing takes several times the links' memory, so it goes by ranges of sources.
        ranges = 1 + sum(len(part.keys) for part in parts) // LINKS_PER_BLOCK
        bounds = np.linspace(0, len(log.items), ranges + 1).astype(np.int64) << 32
        pruned = [
            cls.sum([part.between(first, end) for part in parts]).pruned()
            for first, end in pairwise(bounds)
        ]
        return cls(*map(np.concatenate, zip(*pruned, strict=True)))

    @classmethod
    def of_unlearned(cls, histories: Sequences) -> "LinkTable":
        """Return the links between these events, except those between two learned ones."""
        is_new = ~histories.marked(LEARNED)
        if not is_new.any():
            return cls()
        # Only the events near a new one matter, and a gap of `REACH` others keeps runs apart.
        new_before = offsets_of(is_new)
        places = np.arange(len(is_new))
        ends = np.minimum(places + REACH + 1, len(is_new))
        is_near = new_before[ends] > new_before[np.maximum(places - REACH, 0)]
        events = histories.items_only().keep(is_near)
        sources, targets, distances = _closest_pairs(events, is_new[is_near])

        weights = np.zeros((2, len(sources), 2), np.int32)
        weights[0] = (UNIT // distances)[:, None]
        weights[1, :, 1] = weights[0, :, 1]
        keys = np.concatenate([pair_keys(sources, targets), pair_keys(targets, sources)])
        return cls._summed(keys, weights.reshape(-1, 2))

    @classmethod
    def sum(cls, parts: list["LinkTable"]) -> "LinkTable":
        """Return the sum of some tables, without the links whose weights cancel out."""
        parts = [part for part in parts if len(part.keys)] or [cls()]
        if len(parts) == 1:
            return parts[0]
        keys, weights = map(np.concatenate, zip(*parts, strict=True))
        # A stable sort merges sorted runs in linear time.
        return cls._summed(keys, weights, "stable")

    @classmethod
    def _summed(
        cls, keys: np.ndarray, weights: np.ndarray, sort: Literal["stable"] | None = None
    ) -> "LinkTable":
        if not len(keys):
            return cls()
        order = keys.argsort(kind=sort)
        keys = keys[order]
        is_last = ends_of_runs(keys)
        # A running sum may overflow, but its differences are right all the same.
        running = weights.take(order, axis=0).cumsum(axis=0, dtype=np.int32)
        sums = running.compress(is_last, axis=0)
        sums[1:] -= sums[:-1].copy()
        summed = cls(keys.compress(is_last), sums)
        is_left = (sums[:, 0] | sums[:, 1]) != 0
        return summed if is_left.all() else summed._keep(is_left.nonzero()[0])

    def between(self, first: int, end: int) -> "LinkTable":
        """Return the links with keys from `first` up to `end`, without a copy."""
        places = slice(*self.keys.searchsorted([first, end]))
        return LinkTable(self.keys[places], self.weights[places])

    def negated(self) -> "LinkTable":
        return LinkTable(self.keys, -self.weights)

    def including(self, other: "LinkTable") -> "LinkTable":
        """Return the pruned sum, for which only the sources that `other` has are sorted."""
        is_changed = np.isin(self.keys >> 32, other.keys >> 32)
        changed = LinkTable.sum([self._keep(is_changed), other]).pruned()
        return LinkTable.sum([self._keep(~is_changed), changed])

    def pruned(self) -> "LinkTable":
        """Keep each item's `LINKS_PER_ITEM` strongest links."""
        lengths = np.bincount(self.keys >> 32)
        by_source = Sequences.from_lengths(self.keys, lengths)
        kept, _ = top_places(by_source, self.weights[:, 0] + self.weights[:, 1], LINKS_PER_ITEM)
        return self._keep(np.sort(kept))

    def _keep(self, links: np.ndarray) -> "LinkTable":
        return LinkTable(self.keys[links], self.weights[links])

    def take(self, sources: np.ndarray) -> "LinkTable":
        """Return the links of some items, in which an item's place among them is the source."""
        if not len(self.keys):
            return self
        firsts = sources.astype(np.int64) << 32
        starts = self.keys.searchsorted(firsts)
        lengths = self.keys.searchsorted(firsts + (1 << 32)) - starts
        offsets = offsets_of(lengths)
        places = (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])
        keys = self.keys[places] + ((np.arange(len(sources)) << 32) - firsts).repeat(lengths)
        return LinkTable(keys, self.weights.take(places, axis=0))


def _closest_pairs(
    events: Sequences, is_new: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's distinct pairs of an earlier and a later item, and their least distance.

    Only pairs within `REACH` count, of which at least one event is new.
    """
    distinct = DistinctItems.of(events)
    ages = events.ages()
    parts = []
    for distance in range(1, REACH + 1):
        earlier = np.flatnonzero(ages >= distance)
        earlier = earlier[is_new[earlier] | is_new[earlier + distance]]
        pairs = distinct.of_event[earlier] << 31 | events.items[earlier + distance]
        parts.append(pairs << 3 | distance)
    packed = np.sort(np.concatenate(parts))
    packed = packed[np.diff(packed >> 3, prepend=-1) != 0]
    return distinct.pairs.items[packed >> 34], packed >> 3 & (2**31 - 1), packed & 7
