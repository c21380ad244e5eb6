"""A holdout in a model's integer codes, for tuning and for scoring."""

from dataclasses import dataclass, replace

import numpy as np

from mindrec.data.clock import Clock
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.data.splits import Holdout


@dataclass(frozen=True, eq=False)
class EncodedHoldout:
    """The users of a holdout who have a target to find, with a row for each.

    Attributes:
        query: What to ask the model. Its histories hold only items of the model's catalogue.
        seen: The whole histories, items that the model doesn't know included.
        targets: The distinct items to find.
        wider: The model's interactions, with codes for the unknown items too, so that repeats and
            misses of those are counted correctly.
        exclude_seen: Whether targets that the user has already seen were dropped.
        repeats: How many targets, of all users, were in their user's history.
    """

    query: Query
    seen: Sequences
    targets: Sequences
    wider: Interactions
    exclude_seen: bool
    repeats: int

    @classmethod
    def of(cls, interactions: Interactions, test: Holdout, exclude_seen: bool) -> "EncodedHoldout":
        """Encodes `test` with the ids of `interactions`."""
        users = test.users()
        wider = interactions.with_ids(items=test.history["item_id"])
        wider = wider.with_ids(items=test.targets["item_id"])
        wider = wider.with_whole_catalogue()
        seen = wider.encode(test.history, users)
        targets = wider.encode(test.targets, users).items_only().distinct()
        # A rejected item counts as seen, as it does for a model that knows no negative events.
        # Both are then scored on the same targets.
        met = seen
        if wider.negative_kinds:
            met = replace(wider, negative_kinds=()).encode(test.history, users)
        repeated = np.isin(targets.keys(), met.keys())
        targets = targets.keep(~repeated) if exclude_seen else targets
        rows = np.flatnonzero(targets.lengths)
        seen = seen.take(rows)
        ids = users.ids[rows]
        query = Query(
            ids.to_numpy(),
            interactions.users.codes(ids),
            seen.keep(seen.items < interactions.catalogue_size),
        )
        rejected = interactions.rejected_in(test.history, users)
        if rejected is not None:
            query = query.excluding(rejected.take(rows))
        return cls(
            query, seen.items_only(), targets.take(rows), wider, exclude_seen, int(repeated.sum())
        )

    def __len__(self) -> int:
        return len(self.query)


def follows_history(test: Holdout) -> bool:
    """Tells whether all of a holdout's targets are later than all of its history."""
    clock = Clock.of(test.history)
    history = clock.read(test.history)
    targets = clock.read(test.targets)
    return history is not None and targets is not None and bool(targets.min() > history.max())
