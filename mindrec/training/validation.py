"""The held-out clicks on which early stopping scores each epoch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from mindrec.data.holdouts import EncodedHoldout
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import Sequences
from mindrec.data.splits import Holdout
from mindrec.errors import DataError, warn
from mindrec.metrics import find_hits, ranking_metrics
from mindrec.nn.network import Network, infer_interests
from mindrec.retrieval.index import Eligible, ExactIndex

# Deeper than the usual 10, which makes the figure steadier on a sample of users.
DEPTH = 50
MAX_USERS = 4000
MIN_USERS = 30
MAX_SCORES = 500_000_000  # users times items; a large catalogue is validated on fewer users
MAX_SHARE_OF_CLICKS = 0.02  # the most of the log that is withheld from training
# If fewer users than this share have a target that is new to them, repeats are scored too.
MIN_DISCOVERY_SHARE = 0.2


class NextClicks(NamedTuple):
    """Some users' histories, and the held-out click that follows each."""

    users: np.ndarray
    histories: Sequences
    items: np.ndarray


@dataclass(frozen=True)
class Validation:
    """The users to validate on, with a row for each.

    Attributes:
        users: Their codes, with -1 for users who are not in the training events.
        excluded: The items to leave out of each user's list.
        next_clicks: Every user's first target, repeats included.
        clicked: The items with training clicks, or None if all have some. The others get their
            vectors only when training has ended, so they are not listed.
    """

    users: np.ndarray
    histories: Sequences
    targets: Sequences
    excluded: Sequences
    next_clicks: NextClicks
    clicked: Eligible | None = None

    @classmethod
    def of(
        cls, users: np.ndarray, histories: Sequences, targets: Sequences, clicked: Eligible | None
    ) -> "Validation":
        """Keep the targets that are new to their user, as `evaluate` does, if there are enough."""
        next_clicks = NextClicks(users, histories, targets.items[targets.offsets[:-1]])
        new = targets.keep(~np.isin(targets.keys(), histories.keys()))
        rows = np.flatnonzero(new.lengths)
        if len(rows) < MIN_DISCOVERY_SHARE * len(users):
            warn(
                f"only {len(rows):,} of {len(users):,} validation users have a target that is new "
                "to them, so validation scores repeats too, as evaluate(exclude_seen=False) does"
            )
            return cls(users, histories, targets, Sequences.empty(len(users)), next_clicks, clicked)
        histories = histories.take(rows)
        return cls(users[rows], histories, new.take(rows), histories, next_clicks, clicked)

    @torch.no_grad()
    def score(self, network: Network) -> float:
        """Return the mean NDCG of the network's lists."""
        table = network.items.table()
        profiles = network.profiles.of_users(self.users)
        network.users.centre_on(table, np.bincount(self.histories.items, minlength=len(table)))
        interests = infer_interests(network.users, table, self.histories, profiles).searchable()
        lists = ExactIndex(table).search(interests, DEPTH, self.excluded, self.clicked)[0]
        hits = find_hits(lists, self.targets)
        return float(ranking_metrics(hits, self.targets.lengths, DEPTH)["ndcg"].mean())


def prepare_validation(
    interactions: Interactions, holdout: Holdout | None, seed: int
) -> tuple[Sequences, Validation | None]:
    """Return the histories to train on, and what to validate with.

    Without a holdout, the last clicks of a sample of users are withheld. A log that is too small
    for a meaningful sample gets no validation.
    """
    histories = interactions.histories
    limit = int(np.clip(MAX_SCORES // np.count_nonzero(interactions.counts), 500, MAX_USERS))
    clicked = None if interactions.counts.all() else Eligible(interactions.counts > 0)
    if holdout is not None:
        if not isinstance(holdout, Holdout):
            raise DataError(
                f"valid must be a Holdout, as split returns, not {type(holdout).__name__}"
            )
        return histories, _from_holdout(interactions, holdout.sample(limit, seed=seed), clicked)

    eligible = np.flatnonzero(histories.lengths > 2)
    count = min(limit, len(eligible), int(len(histories.items) * MAX_SHARE_OF_CLICKS))
    if count < MIN_USERS:
        return histories, None
    users = np.sort(np.random.default_rng(seed).choice(eligible, count, replace=False))
    is_trained = np.ones(len(histories.items), bool)
    is_trained[histories.offsets[users + 1] - 1] = False
    remaining = histories.keep(is_trained)
    last_clicks = histories.take(users, last=1)
    return remaining, Validation.of(users, remaining.take(users), last_clicks, clicked)


def _from_holdout(
    interactions: Interactions, holdout: Holdout, clicked: Eligible | None
) -> Validation:
    """Keep the users who have both a history and a target within the catalogue."""
    encoded = EncodedHoldout.of(interactions, holdout, exclude_seen=False)
    targets = encoded.targets.keep(encoded.targets.items < interactions.catalogue_size)
    rows = np.flatnonzero((encoded.query.histories.lengths > 0) & (targets.lengths > 0))
    if not len(rows):
        raise DataError("no user in valid has both a history and a target among the training items")
    query = encoded.query.take(rows)
    return Validation.of(query.users, query.histories, targets.take(rows), clicked)
