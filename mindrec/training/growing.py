"""Growing a trained network for a catalogue that has grown, without changing what it scores."""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import linalg

from mindrec.data.features import Features
from mindrec.nn.embeddings import FeatureEmbedding, ItemTower
from mindrec.nn.network import Network

RIDGE = 1.0  # a value that only one clicked item has takes at most half of that item's embedding
MAX_RIDGE_STEPS = 30


@torch.no_grad()
def grown(
    old: Network, items: Features, users: Features, kinds: int, clicks: np.ndarray
) -> Network:
    """Return a copy with rows for new items, columns, category values and kinds.

    An item with clicks keeps its vector, since its id's embedding makes up for any change in its
    features. The new weights of users and kinds start at zero.

    Args:
        clicks: How many learned clicks each item has.
    """
    network = Network(old.architecture, items, users, kinds).to(old.device)
    known_weights = old.state_dict()
    for name, weight in network.state_dict().items():
        known = known_weights.get(name, weight[:0])
        weight[: len(known)] = known
        if not name.startswith("items.ids"):
            weight[len(known) :] = 0
    tower = network.items
    clicked = torch.from_numpy(np.flatnonzero(clicks)).to(old.device)
    growth = 1.0
    if not tower.unit_length:  # its vectors are means over the columns, which may now be more
        growth = (1 + tower.features.columns) / (1 + old.items.features.columns)
        for weight in tower.parameters():
            weight.mul_(growth)
    tower.ids.weight[clicked] += growth * old.items.features(clicked) - tower.features(clicked)
    _start_new_features(tower, old.items.features, clicked)
    return network


def _start_new_features(tower: ItemTower, old: FeatureEmbedding, clicked: torch.Tensor) -> None:
    """Move what the new features can explain of the clicked items' id embeddings into them.

    Gradients would take many updates to do that, as the ids already say all that the loss needs.
    Until then, the new features could not place a new item.
    """
    new = tower.features
    first_token = 0 if old.categories is None else old.categories.num_embeddings
    first_number = old.numbers.shape[1]
    tokens, weights = (each[clicked].cpu().numpy() for each in (new.tokens, new.weights))
    rows, slots = np.nonzero((tokens >= first_token) & (weights > 0))
    used, columns = np.unique(tokens[rows, slots], return_inverse=True)
    values = sparse.csr_array((weights[rows, slots], (rows, columns)), (len(clicked), len(used)))
    numbers = sparse.csr_array(new.numbers[clicked, first_number:].cpu().numpy())
    design = sparse.hstack([values, numbers], format="csr")
    has_new = np.diff(design.indptr) > 0
    if not has_new.any():
        return
    design = design[has_new]
    items = clicked[torch.from_numpy(has_new)]
    ids = tower.ids.weight
    solution = _ridge(design, ids[items].cpu().numpy())
    ids[items] -= ids.new_tensor(design @ solution)
    if new.categories is not None:
        new.categories.weight[torch.from_numpy(used).long()] = ids.new_tensor(solution[: len(used)])
    if new.projection is not None:
        new.projection[first_number:] = ids.new_tensor(solution[len(used) :])


def _ridge(design: sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    """Solve a ridge regression for all columns of `targets` at once, by conjugate gradients."""
    shape = (design.shape[1], targets.shape[1])
    size = shape[0] * shape[1]

    def normal_matrix_times(flat: np.ndarray) -> np.ndarray:
        return (design.T @ (design @ flat.reshape(shape))).ravel() + RIDGE * flat

    diagonal = np.repeat(design.multiply(design).sum(axis=0) + RIDGE, shape[1])
    solution, _ = linalg.cg(
        linalg.LinearOperator((size, size), normal_matrix_times, dtype=np.float32),
        (design.T @ targets).ravel(),
        rtol=1e-3,
        maxiter=MAX_RIDGE_STEPS,
        M=sparse.diags_array(1 / diagonal),
    )
    return solution.reshape(shape)
