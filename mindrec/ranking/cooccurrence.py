"""Item-to-item tables from co-occurrence: cosine neighbours, EASE, and the `together` term's."""

from itertools import pairwise

import numpy as np
import torch
from scipy import sparse

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.ranking.changes import times_of
from mindrec.ranking.counts import decayed
from mindrec.ranking.pairs import DistinctItems, top_places

PAIRS_PER_BLOCK = 2_000_000

# The settings of the `together` table.
NEIGHBOURS = 150
PENALTY = 2.0
# Added to each item's number of users. Without it, two items that one user clicked long ago would
# be perfect neighbours.
SHRINKAGE = 5.0
NEGLIGIBLE = 1e-6
EXACT_ITEMS = 4000
EVENTS_PER_USER = 1000
MAX_PAIRS = 200_000_000


def as_matrix(sequences: Sequences, items: int, weights: np.ndarray) -> sparse.csr_array:
    """Return a matrix with a row for each sequence. A repeated item's weights add up."""
    arrays = weights.astype(np.float32), sequences.items.copy(), sequences.offsets.astype(np.int32)
    matrix = sparse.csr_array(arrays, (len(sequences), items))
    matrix.sum_duplicates()
    return matrix


def as_pairs(matrix: sparse.csr_array) -> Sequences:
    """Return the columns of each row's entries. `matrix.data` has their values."""
    return Sequences(matrix.indices, matrix.indptr.astype(np.int64))


def in_runs(histories: Sequences, length: int) -> Sequences:
    """Cut histories into runs of about `length` events, which keeps the number of pairs linear.

    A basket is only cut if it is longer than a run itself.
    """
    ages = histories.ages()
    starts_basket = ~histories.tied()
    first_of_basket = np.maximum.accumulate(np.arange(len(ages)) * starts_basket)
    cuts = np.flatnonzero((ages + 1) % length == 0)
    cuts = np.where(cuts - first_of_basket[cuts] < length, first_of_basket[cuts], cuts)
    return histories.at(slice(None), np.union1d(histories.offsets, cuts))


def nearest_items(clicks: sparse.csr_array, neighbours: int) -> sparse.csr_array:
    """Return each item's largest cosine similarities, from `clicks` `[groups, items]`."""
    lengths = np.sqrt(np.bincount(clicks.indices, clicks.data**2, clicks.shape[1]))
    # Without a floor, two items that one user clicked long ago would be perfect neighbours.
    clicks = clicks @ sparse.diags_array((1 / np.maximum(lengths, 1)).astype(np.float32))
    return largest_products(clicks, clicks, neighbours)


def largest_products(
    left: sparse.csr_array, right: sparse.csr_array, count: int
) -> sparse.csr_array:
    """Return the `count` largest entries of each row of `left.T @ right`, without the diagonal.

    The product is computed in blocks of rows, so its memory is bounded.
    """
    items = left.shape[1]
    by_item = left.T.tocsr()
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
    """Keep each row's `count` largest entries."""
    found = as_pairs(matrix)
    places = top_places(found, matrix.data, count)[0]
    kept = Sequences.from_lengths(found.items[places], np.minimum(found.lengths, count))
    return as_matrix(kept, matrix.shape[1], matrix.data[places])


def regress_items(clicks: sparse.csr_array, penalty: float) -> np.ndarray:
    """Solve EASE (Steck, 2019), the ridge regression of each column of `clicks` on the others.

    With `P = inverse(X'X + penalty I)`, the weight of item `i` for item `j` is
    `-P[i, j] / P[j, j]`, and 0 on the diagonal.
    """
    # The table may fill much of the memory, so it is built in blocks and inverted in place.
    items = clicks.shape[1]
    by_item = clicks.T.tocsr()
    table = np.empty((items, items), np.float32)
    step = max(1, PAIRS_PER_BLOCK // max(1, items))
    for first in range(0, items, step):
        table[first : first + step] = (by_item[first : first + step] @ clicks).toarray()
    # LAPACK works in place only on columns, and a symmetric matrix is its own transpose.
    gram = torch.from_numpy(table).T
    gram.diagonal().add_(penalty)
    torch.linalg.cholesky(gram, out=gram)
    inverse = torch.cholesky_inverse(gram, out=gram).T
    return inverse.div_(-inverse.diagonal().clone()).fill_diagonal_(0).numpy()


def together_table(interactions: Interactions, half_life: float) -> sparse.csr_array:
    """Return each item's largest EASE weights for other items, as `[items, items]`.

    EASE is solved exactly among the most popular items. They share so many users that plain
    co-occurrence would count the same users many times. Rare items hardly share users, and for
    them the solution is close to their cosine similarity, which is far cheaper.
    """
    clicks = _decayed_clicks(interactions, half_life)
    sizes = np.bincount(clicks.indices, clicks.data**2, clicks.shape[1])
    clicked = np.count_nonzero(sizes)
    popular = np.sort(np.argsort(-sizes, kind="stable")[: min(EXACT_ITEMS, clicked)]).astype(
        np.int32
    )
    clicks = clicks @ sparse.diags_array(((sizes + SHRINKAGE) ** -0.5).astype(np.float32))

    exact = torch.from_numpy(regress_items(clicks[:, popular], PENALTY))
    weights, columns = (part.numpy() for part in exact.topk(min(NEIGHBOURS, len(popular))))
    rows, ranks = np.nonzero(weights > NEGLIGIBLE)
    entries = weights[rows, ranks], (popular[rows], popular[columns[rows, ranks]])
    table = sparse.csr_array(entries, (len(sizes), len(sizes)))

    if len(popular) < clicked:
        rest = largest_products(clicks, clicks / (1 + PENALTY), NEIGHBOURS)
        is_popular = np.isin(np.arange(len(sizes)), popular)
        rest.data[np.repeat(is_popular, np.diff(rest.indptr)) & is_popular[rest.indices]] = 0
        table = table + rest
    arrays = table.data, table.indices.astype(np.int32), table.indptr.astype(np.int32)
    return sparse.csr_array(arrays, table.shape)


def _decayed_clicks(interactions: Interactions, half_life: float) -> sparse.csr_array:
    """Return `[users, items]`, where a user's newest event on an item is weighted by its age.

    If there are over `MAX_PAIRS` pairs of items, the users who were active longest ago are dropped.
    """
    histories = interactions.histories
    users = np.flatnonzero(histories.lengths)
    last_active = times_of(histories)[histories.offsets[users + 1] - 1]
    users = users[np.argsort(last_active, kind="stable")[::-1]]
    pairs = np.minimum(histories.lengths[users], EVENTS_PER_USER) ** 2
    recent = histories.take(users[pairs.cumsum() <= MAX_PAIRS], last=EVENTS_PER_USER)
    recent = recent.keep(recent.items < interactions.catalogue_size)
    distinct = DistinctItems.of(recent)
    times = times_of(recent)[distinct.newest]
    weights = decayed(times, interactions.newest, np.array([half_life]))[:, 0]
    # The floor keeps products of old events from turning into slow denormal numbers.
    return as_matrix(distinct.pairs, interactions.catalogue_size, np.maximum(weights, 0.01))
