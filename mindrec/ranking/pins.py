"""Putting items at fixed ranks of lists, each once over all pages."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.ranking.caps import Caps, RankedItems
from mindrec.ranking.pairs import find
from mindrec.ranking.rules import Options, Pin, Rules
from mindrec.retrieval.index import Eligible, Lists

# In `Lists.interests`, this marks an item that is listed because it is pinned.
PINNED = -3


def settled(pins: list[Pin], eligible: Eligible | None) -> tuple[Pin, ...]:
    """Return the pins of eligible items by rank, with each item and each rank used once.

    An item keeps its best rank. Of two pins for one rank, the later takes the next.
    """
    by_item: dict[int, Pin] = {}
    last_rank = 0
    for pin in sorted(pins, key=lambda pin: pin.rank):
        is_eligible = pin.item >= 0 and (eligible is None or eligible.mask[pin.item])
        if is_eligible and pin.item not in by_item:
            last_rank = max(pin.rank, last_rank + 1)
            by_item[pin.item] = pin._replace(rank=last_rank)
    return tuple(by_item.values())


class WaitingPins:
    """For each of some users, the pins that they are to get and that no page has held yet.

    Args:
        pins: As `settled` returns them.
        rules: The catalogue's.
        query: The users.
        seen: The items that `exclude_seen` leaves out for each.
        barred: The other items that are ruled out for each.
    """

    def __init__(
        self, pins: tuple[Pin, ...], rules: Rules, query: Query, seen: Sequences, barred: Sequences
    ) -> None:
        self._rules = rules
        self._items = np.array([pin.item for pin in pins], np.int64)
        self._ranks = np.array([pin.rank for pin in pins], np.int64)
        shape = len(query), len(pins)
        keys = Sequences.from_table(np.broadcast_to(self._items, shape)).keys()

        def among(pairs: Sequences) -> np.ndarray:
            return find(np.sort(pairs.keys()), keys)[0].reshape(shape)

        self._waiting = ~among(barred)
        if any(unless_seen := [pin.unless_seen for pin in pins]):
            self._waiting &= ~(among(seen) & unless_seen)
        if query.candidates is not None:
            self._waiting &= among(query.candidates)

    def items(self, last_rank: float = np.inf) -> Sequences:
        """Return each user's waiting items, up to a rank."""
        is_due = self._waiting & (self._ranks <= last_rank)
        return Sequences.from_table(np.where(is_due, self._items, -1))

    def page(
        self, others: RankedItems, query: Query, excluded: Sequences, options: Options, skipped: int
    ) -> Lists:
        """Return the page after `skipped` items, with the pins whose ranks it covers.

        `others` fills the remaining places, and `excluded` must hold all waiting items.
        """
        lists = Lists.empty(len(query), options.k)
        is_due = self._waiting & (self._ranks <= skipped + options.k)
        self._waiting &= ~is_due
        for rows, own in equal_rows(is_due):
            items = self._items[own]
            rest = Lists.empty(len(rows), 0)
            if len(items) < options.k:
                shorter = replace(options, k=options.k - len(items), pinned=tuple(items.tolist()))
                is_everyone = len(rows) == len(query)
                whose = (
                    (query, excluded) if is_everyone else (query.take(rows), excluded.take(rows))
                )
                rest = others(*whose, shorter)
            lists.put(rows, with_pins(rest, items, self._ranks[own] - skipped - 1))
        for row in np.flatnonzero((lists.items < 0).any(axis=1)).tolist():
            self._close_gaps(lists, row, Caps(self._rules, options))
        return lists

    def _close_gaps(self, lists: Lists, row: int, caps: Caps) -> None:
        """Move a short list's pins up, in place. Later pages' pins follow, if the caps allow."""
        own = Lists(*(part[row] for part in lists))
        is_other = (own.items >= 0) & (own.interests != PINNED)
        others = Lists(*(part[is_other][None] for part in own))
        places = np.flatnonzero(own.interests == PINNED)
        room = int(np.count_nonzero(own.items < 0))
        later = np.flatnonzero(self._waiting[row])
        listed = own.items[own.items >= 0].tolist()
        early = later[caps.admitted(self._items[later].tolist(), room, listed)]
        self._waiting[row, early] = False
        items = np.concatenate([own.items[places], self._items[early]])
        places = np.concatenate([places, np.full(len(early), len(own.items))])
        closed = with_pins(others, items, places)
        lists.put(np.array([row]), Lists.empty(1, len(own.items)))
        lists.put(np.array([row]), closed)


def with_pins(lists: Lists, items: np.ndarray, places: np.ndarray) -> Lists:
    """Return longer lists, with these items at these rising places, or else at their ends.

    A pin takes the score of the item that it pushes down, so that sorting by score keeps the order.
    """
    users, width = lists.items.shape
    others_before = np.minimum(places - np.arange(len(places)), width)
    scores = np.zeros((users, len(items)), np.float32)
    if width:
        scores = lists.scores[:, np.minimum(others_before, width - 1)]
    is_pin = np.zeros(width + len(items), bool)
    is_pin[others_before + np.arange(len(items))] = True
    longer = Lists.empty(users, len(is_pin))
    for column, rest, pinned in zip(longer, lists, (items, scores, PINNED), strict=True):
        column[:, ~is_pin] = rest
        column[:, is_pin] = pinned
    return longer


def equal_rows(table: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the numbers of each group of equal rows of a table, and the row that they have."""
    if len(table) and (table == table[0]).all():
        yield np.arange(len(table)), table[0]
        return
    distinct, groups = np.unique(table, axis=0, return_inverse=True)
    for number, row in enumerate(distinct):
        yield np.flatnonzero(groups.ravel() == number), row
