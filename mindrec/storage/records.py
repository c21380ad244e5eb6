"""What goes into the store and comes out of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mindrec.data.batch import Batch
from mindrec.notes import Cursor, Position


class ServedList(NamedTuple):
    """A list that a server returned at the Unix time `served`.

    `items` are in the list's order, and `explored` has the positions, from 0, that were explored.
    `user` is a visitor's token if the request had no user, and `visitor` is one if it had both.
    `challenger` and `seed` are those of the server's A/B test, in both arms. `placement_test`
    names the placement's own test, in which the list has `placement_arm` and `placement_share`.
    """

    list_id: str
    served: float
    user: str | None
    version: str
    arm: str
    share: float
    route: str
    items: Sequence[str]
    explored: Sequence[int] = ()
    visitor: str | None = None
    challenger: str | None = None
    seed: int | None = None
    placement: str | None = None
    placement_test: str | None = None
    placement_arm: str | None = None
    placement_share: float | None = None


@dataclass(frozen=True, eq=False)
class Changes:
    """What a store gained after some position.

    Attributes:
        position: That of a reader who has taken these changes.
        revision: The last revision that they cover.
        batch: The changes, each kind in the order in which it was stored.
        keys: The repeat key of each of the batch's events, or None if it has none.
        needs_reload: The reader holds events that have since been set aside.
        missed: Events that the reader lacks have been pruned.
        set_aside: How many events are set aside in all.
    """

    position: Position
    revision: int = 0
    batch: Batch = field(default_factory=Batch)
    keys: Sequence[str | None] = ()
    needs_reload: bool = False
    missed: bool = False
    set_aside: int = 0


class HeldVersion(NamedTuple):
    """A version that a server compares with the served one, or once did."""

    folder: Path
    training_id: str
    cursor: Cursor
    in_use: bool
