"""The last step of training, which mainly gives a place to the items that nobody has clicked."""

import numpy as np
import torch

from mindrec.data.ledger import Ledger
from mindrec.data.sequences import Sequences
from mindrec.nn.inference import infer_interests
from mindrec.nn.network import Network
from mindrec.retrieval.index import Eligible, ExactIndex

SAMPLE_USERS = 500
DEPTH = 10
NEW_SHARE = 0.05  # of the places in the top 10, at most


@torch.no_grad()
def reset_unclicked_ids(network: Network, counts: np.ndarray) -> None:
    """Their features decide. An item without any gets the mean id embedding of the rarest items."""
    network.items.lengths.fill_(1)
    if (clicked := counts > 0).all() or not clicked.any():
        return
    table, unclicked = network.items.ids.weight, torch.from_numpy(~clicked).to(network.device)
    rare = clicked & (counts <= np.quantile(counts[clicked], 0.2))
    table[unclicked] = table[torch.from_numpy(rare)].mean(dim=0)
    if network.items.hidden_ids:
        table[unclicked & network.items.features.describes(slice(None))] = 0


@torch.no_grad()
def settle(network: Network, ledger: Ledger) -> None:
    """Make a network that has finished training ready to answer."""
    reset_unclicked_ids(network.eval(), ledger.counts)
    table = network.items.table()
    network.users.centre_on(table, ledger.counts)
    _shorten_unclicked(network, table, ledger)


def _shorten_unclicked(network: Network, table: torch.Tensor, ledger: Ledger) -> None:
    """Until they take few of the top places.

    Features put such an item in the middle of its kind, where it outscores the kind's real members, and no negative
    ever corrects it. A real catalogue has far more of them than of clicked ones.
    """
    clicked = Eligible(ledger.counts > 0)
    if clicked.count in (0, ledger.catalogue):
        return
    users = np.random.default_rng(0).permutation(np.flatnonzero(ledger.histories.lengths))[:SAMPLE_USERS]
    histories = ledger.histories.take(users)
    interests = infer_interests(network.users, table, histories, network.profiles.of_users(users)).searchable()
    index = ExactIndex(table)
    known = index.search(interests, DEPTH, histories, clicked)[1]
    new = index.search(interests, DEPTH, Sequences.empty(len(users)), Eligible(~clicked.mask))[1]
    # The best new item displaces the tenth known one, the second best the ninth, and so on.
    displaced = known[:, ::-1]
    contested = (new > 0) & (displaced > 0)
    entering_lengths = np.sort(displaced[contested] / new[contested])
    allowed = int(NEW_SHARE * new.size)
    if len(entering_lengths) > allowed:
        network.items.lengths[torch.from_numpy(~clicked.mask)] = min(1.0, float(entering_lengths[allowed]))
