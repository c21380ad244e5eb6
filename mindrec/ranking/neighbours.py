"""Which items are taken together."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from mindrec.data.sequences import Sequences
from mindrec.ranking.pairs import top_places

PAIRS_PER_BLOCK = 2_000_000


def as_matrix(sequences: Sequences, items: int, weights: np.ndarray) -> sparse.csr_array:
    """A row for each sequence. A repeated item's weights add up."""
    matrix = sparse.csr_array(
        (weights.astype(np.float32), sequences.items.copy(), sequences.offsets.astype(np.int32)),
        (len(sequences), items),
    )
    matrix.sum_duplicates()
    return matrix


def as_pairs(matrix: sparse.csr_array) -> Sequences:
    """The places of a matrix's entries; `matrix.data` has their values."""
    return Sequences(matrix.indices, matrix.indptr.astype(np.int64))


def in_runs(histories: Sequences, length: int) -> Sequences:
    """Histories cut into runs of about `length` events, which keeps the number of pairs linear.

    A basket is only cut if it is longer than a run itself.
    """
    ages, starts_basket = histories.ages(), ~histories.tied()
    first_of_basket = np.maximum.accumulate(np.arange(len(ages)) * starts_basket)
    cuts = np.flatnonzero((ages + 1) % length == 0)
    cuts = np.where(cuts - first_of_basket[cuts] < length, first_of_basket[cuts], cuts)
    return histories.at(slice(None), np.union1d(histories.offsets, cuts))


def nearest_items(takes: sparse.csr_array, neighbours: int) -> sparse.csr_array:
    """Each item's largest cosine similarities to others, over the rows of `takes` `[groups, items]`."""
    items = takes.shape[1]
    lengths = np.sqrt(np.bincount(takes.indices, takes.data**2, items))
    # Without a floor, two items that met once, long ago, would count as perfect neighbours.
    takes = takes @ sparse.diags_array((1 / np.maximum(lengths, 1)).astype(np.float32))
    return largest_products(takes, takes, neighbours)


def largest_products(left: sparse.csr_array, right: sparse.csr_array, count: int) -> sparse.csr_array:
    """Each row's `count` largest entries of `left' right` off the diagonal, computed in blocks of bounded size."""
    by_item, items = left.T.tocsr(), left.shape[1]
    right = right.astype(np.float32, copy=False)
    pairs = np.minimum(by_item.sign() @ np.diff(right.indptr), items).cumsum()
    edges = np.unique([0, *np.searchsorted(pairs, np.arange(0, pairs[-1], PAIRS_PER_BLOCK)), items])
    blocks = []
    for first, last in pairwise(edges):
        block = by_item[first:last] @ right
        block.data[block.indices == as_pairs(block).rows() + first] = 0
        block.eliminate_zeros()
        blocks.append(_pruned(block, count))
    return sparse.vstack(blocks, format="csr")


def _pruned(matrix: sparse.csr_array, count: int) -> sparse.csr_array:
    """Each row's `count` largest entries."""
    found = as_pairs(matrix)
    places = top_places(found, matrix.data, count)[0]
    kept = Sequences.from_lengths(found.items[places], np.minimum(found.lengths, count))
    return as_matrix(kept, matrix.shape[1], matrix.data[places])
