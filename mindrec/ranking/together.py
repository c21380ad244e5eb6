"""The table behind the `together` term: how much having one item speaks for another."""

import numpy as np
import torch
from scipy import sparse

from mindrec.data.ledger import Ledger
from mindrec.ranking.decay import Distinct, decayed
from mindrec.ranking.neighbours import as_matrix, largest_products

NEIGHBOURS = 150
PENALTY = 2.0
SHRINKAGE = 5.0  # users; without it, two items that met once, long ago, would be perfect neighbours
NEGLIGIBLE = 1e-6
EXACT_ITEMS = 4000
EVENTS_PER_USER = 1000
MAX_PAIRS = 200_000_000


def together_table(ledger: Ledger, half_life: float) -> sparse.csr_array:
    """`[items, items]`: the largest weights of a ridge regression of each item on the others (EASE).

    It is solved exactly among the most popular items, which overlap so much that plain co-occurrence counts the
    same evidence many times. Rare items hardly overlap, and for them the solution is their cosine co-occurrence.
    """
    takes = _recent_takes(ledger, half_life)
    sizes = np.bincount(takes.indices, takes.data**2, takes.shape[1])
    popular = np.sort(np.argsort(-sizes, kind="stable")[: min(EXACT_ITEMS, np.count_nonzero(sizes))])
    takes = takes @ sparse.diags_array(((sizes + SHRINKAGE) ** -0.5).astype(np.float32))
    exact = torch.from_numpy(regress_items(takes[:, popular], PENALTY)).topk(min(NEIGHBOURS, len(popular)))
    weights, columns = exact.values.numpy(), exact.indices.numpy()
    rows, ranks = np.nonzero(weights > NEGLIGIBLE)
    entries = weights[rows, ranks], (popular[rows], popular[columns[rows, ranks]])
    table = sparse.csr_array(entries, (len(sizes), len(sizes)))
    if len(popular) < np.count_nonzero(sizes):
        rest = largest_products(takes, takes / (1 + PENALTY), NEIGHBOURS).tocoo()
        is_popular = np.isin(np.arange(len(sizes)), popular)
        rest.data[is_popular[rest.row] & is_popular[rest.col]] = 0
        table = table + rest.tocsr()
    return sparse.csr_array((table.data, table.indices.astype(np.int32), table.indptr.astype(np.int32)), table.shape)


def regress_items(takes: sparse.csr_array, penalty: float) -> np.ndarray:
    """EASE (Steck, 2019): with `P = (X'X + penalty)^-1`, the weights are `-P / diag(P)`, and 0 on the diagonal."""
    gram = torch.from_numpy((takes.T @ takes).toarray())
    gram.diagonal().add_(penalty)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    return inverse.div_(-inverse.diagonal().clone()).fill_diagonal_(0).numpy()


def _recent_takes(ledger: Ledger, half_life: float) -> sparse.csr_array:
    """`[users, items]`, weighted by age. Past a budget of pairs, the users who left first are left out."""
    histories, users = ledger.histories, np.flatnonzero(ledger.histories.lengths)
    users = users[np.argsort(np.asarray(histories.times)[histories.offsets[users + 1] - 1], kind="stable")[::-1]]
    pairs = np.minimum(histories.lengths[users], EVENTS_PER_USER) ** 2
    recent = histories.take(users[pairs.cumsum() <= MAX_PAIRS], last=EVENTS_PER_USER)
    recent = recent.keep(recent.items < ledger.catalogue)
    distinct = Distinct.of(recent)
    weights = decayed(np.asarray(recent.times)[distinct.newest], ledger.newest, np.array([half_life]))[:, 0]
    # The floor keeps products of old events from turning into slow denormal numbers.
    return as_matrix(distinct.pairs, ledger.catalogue, np.maximum(weights, 0.01))
