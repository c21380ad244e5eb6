"""Initial item vectors from co-occurrence, which save the first epochs of training.

The pairs that are counted include the training targets. For a rare item they are little more than
a list of its few users' clicks, so a network that starts from them predicts its targets without
learning anything that holds for other users. Such items keep a mostly random start.
"""

import numpy as np
import torch
from scipy import sparse

from mindrec.config import Schedule
from mindrec.data.sequences import Sequences
from mindrec.nn.network import Network

MAX_DISTANCE = 10  # clicks of one user that are at most this far apart count as a pair
CONTEXT_POWER = 0.75  # as in word2vec, which keeps rare items from having the largest PMI
PMI_SCALE = 5.0
LENGTH = 0.3  # short, so that the first gradients can still turn the vectors
PRIOR_CLICKS = 50  # an item with this many clicks gets half of its vector from co-occurrence
PRIOR_EPOCHS = (2, 5)  # the prior is phased in between these: a short run has no time to overfit
NOISE_SHARE = 0.5  # scales the random vectors to about `LENGTH`
MAX_EVENTS = 2_000_000  # of a larger log, a sample of users is counted


@torch.no_grad()
def start_from_co_occurrence(network: Network, histories: Sequences, schedule: Schedule) -> None:
    """Move the id embeddings towards an SVD of the PMI: the more clicks, the farther."""
    from sklearn.preprocessing import normalize  # slow to import, and not needed for serving
    from sklearn.utils.extmath import randomized_svd

    table = network.items.ids.weight
    dim = table.shape[1]
    sample = _sample(histories, schedule.seed)
    counts = _pair_counts(sample, len(table))
    items = np.flatnonzero(np.diff(counts.indptr))
    if len(items) <= dim + 1:
        return
    counts = counts[items][:, items].tocoo()
    totals = counts.sum(axis=1)
    context = totals**CONTEXT_POWER / (totals**CONTEXT_POWER).sum()
    lift = counts.data / (totals[counts.row] * context[counts.col])
    counts.data = np.log1p(lift / PMI_SCALE)
    vectors, values, _ = randomized_svd(
        normalize(counts.tocsr()), dim + 1, n_iter=2, random_state=schedule.seed
    )
    # The first direction is what all items have in common.
    vectors = LENGTH * normalize(vectors[:, 1:] * values[1:])
    clicks = np.bincount(sample.items)[items, None]
    shares = table.new_tensor(clicks / (clicks + _prior_clicks(schedule)))
    rows = torch.from_numpy(items).to(table.device)
    table[rows] = torch.lerp(NOISE_SHARE * table[rows], table.new_tensor(vectors), shares)


def _prior_clicks(schedule: Schedule) -> float:
    """Return how many clicks an item's random start counts for."""
    epochs = schedule.epochs or np.inf
    return float(np.interp(epochs, PRIOR_EPOCHS, (0, PRIOR_CLICKS)))


def _sample(histories: Sequences, seed: int) -> Sequences:
    """Return random users' histories, with about `MAX_EVENTS` events in all."""
    if len(histories.items) <= MAX_EVENTS:
        return histories
    users = np.random.default_rng(seed).permutation(len(histories))
    count = 1 + np.searchsorted(histories.lengths[users].cumsum(), MAX_EVENTS)
    return histories.items_only().take(users[:count], last=MAX_EVENTS)


def _pair_counts(histories: Sequences, items: int) -> sparse.csr_array:
    """Return the symmetric `[items, items]` count of pairs, each weighted by its nearness."""
    ages = histories.ages()
    counts = sparse.csr_array((items, items), dtype=np.float32)
    for distance in range(1, MAX_DISTANCE + 1):
        places = np.flatnonzero(ages >= distance)
        first = histories.items[places]
        second = histories.items[places + distance]
        weights = np.where(first == second, 0, distance**-0.5).astype(np.float32)
        counts += sparse.csr_array((weights, (first, second)), (items, items))
    counts.eliminate_zeros()
    return counts + counts.T
