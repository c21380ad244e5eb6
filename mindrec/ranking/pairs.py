"""Set operations and top-k selection on (user row, item) pairs, which a `Sequences` holds."""

from typing import NamedTuple

import numpy as np

from mindrec.data.sequences import Sequences, ends_of_runs, stable_order
from mindrec.retrieval.index import Lists


class DistinctItems(NamedTuple):
    """The distinct items of each of some histories."""

    pairs: Sequences  # each row's items, in the order of their codes
    keys: np.ndarray  # `pairs.keys()`
    newest: np.ndarray  # for each pair, the place of its newest event in the histories
    of_event: np.ndarray  # for each event, the place of its pair

    @classmethod
    def of(cls, histories: Sequences) -> "DistinctItems":
        keys = histories.keys()
        order = stable_order(keys)
        keys = keys[order]
        is_last = ends_of_runs(keys)
        of_event = np.empty(len(keys), np.int64)
        of_event[order] = is_last.cumsum() - is_last
        keys = keys[is_last]
        return cls(from_keys(keys, len(histories)), keys, order[is_last], of_event)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Return each pair's sum of a value for each event."""
        return np.bincount(self.of_event, values, len(self.keys))


def from_keys(keys: np.ndarray, rows: int) -> Sequences:
    """Return the pairs that these sorted `Sequences.keys` stand for."""
    return Sequences(keys.astype(np.int32), keys.searchsorted(np.arange(rows + 1) << 32))


def union(parts: list[Sequences]) -> Sequences:
    """Return each row's distinct items, in the order of their codes."""
    keys = np.concatenate([part.keys() for part in parts])
    keys.sort()
    return from_keys(keys[ends_of_runs(keys)], len(parts[0]))


def distinct_codes(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted, distinct codes, and each entry's place among them."""
    # Where the entries are many beside the catalogue, marking is much faster than sorting.
    if not len(codes) or (size := codes.max() + 1) > 8 * len(codes) + 8192:
        return np.unique(codes, return_inverse=True)
    is_present = np.zeros(size, bool)
    is_present[codes] = True
    (distinct,) = is_present.nonzero()
    places = np.empty(size, np.intp)
    places[distinct] = np.arange(len(distinct))
    return distinct, places[codes]


def find(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which of `wanted` are among the sorted `keys`, and the places of those that are."""
    if not len(keys):
        return np.zeros(len(wanted), bool), np.zeros(0, np.int64)
    places = keys.searchsorted(wanted)
    found = keys.take(places, mode="clip") == wanted
    return found, places[found]


def without(pairs: Sequences, excluded: Sequences) -> Sequences:
    """Return the pairs that are not among `excluded`."""
    if not len(excluded.items):
        return pairs
    is_excluded, _ = find(np.sort(excluded.keys()), pairs.keys())
    return pairs.keep(~is_excluded)


def top_places(pairs: Sequences, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of each row's `k` best scores, row by row, and their ranks from 0."""
    # One sort of integers orders by row and then by falling score. A float32 sorts like its bits,
    # once the bits of the negative numbers are flipped.
    bits = scores.astype(np.float32).view(np.int32)
    sortable = bits ^ (bits >> 31 & 0x7FFFFFFF)
    order = stable_order((np.arange(len(pairs)) << 33).repeat(pairs.lengths) - sortable)
    lengths = np.minimum(pairs.lengths, k)
    ranks = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    return order[pairs.offsets[:-1].repeat(lengths) + ranks], ranks


def top_pairs(pairs: Sequences, scores: np.ndarray, k: int) -> Sequences:
    """Return each row's `k` best items, the best first."""
    places, _ = top_places(pairs, scores, k)
    return Sequences.from_lengths(pairs.items[places], np.minimum(pairs.lengths, k))


def largest_columns(values: np.ndarray, count: int, above: float) -> Sequences:
    """Return the sorted columns of each row's `count` largest values that are `above` a floor.

    Of equal values, the first are taken.
    """
    rows, width = values.shape
    # Sorting is vectorised, and so is faster than `topk`, or than `partition` with many ties.
    least = np.sort(values, axis=1)[:, -min(count, width), None]
    is_among = values >= np.maximum(least, np.nextafter(values.dtype.type(above), np.inf))
    (cells,) = is_among.ravel().nonzero()
    offsets = cells.searchsorted(np.arange(rows + 1) * width)
    columns = Sequences((cells % width).astype(np.int32), offsets)
    if columns.lengths.max(initial=0) <= count:
        return columns
    return union([top_pairs(columns, values.ravel()[cells], count)])


def top_lists(
    pairs: Sequences, scores: np.ndarray, k: int, interests: np.ndarray | None = None
) -> Lists:
    """Return each row's `k` best items as lists. `scores` and `interests` have one per pair."""
    places, ranks = top_places(pairs, scores, k)
    rows = pairs.rows()[places]
    lists = Lists.empty(len(pairs), k)
    lists.items[rows, ranks] = pairs.items[places]
    lists.scores[rows, ranks] = scores[places]
    if interests is not None:
        lists.interests[rows, ranks] = interests[places]
    return lists
