"""Lists with at most so many items of one brand, category or other attribute."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.ranking.rules import Options, Rules, search_depth
from mindrec.retrieval.index import Eligible, Lists

# A function that gives users' best items, after their exclusions, without regard to the caps.
RankedItems = Callable[[Query, Sequences, Options], Lists]

# The second search, for the lists that the first leaves short, is so many times as deep.
DEEPER = 4
# The number of a cap, and the code of one of its attribute's values.
_Value = tuple[int, int]


class Caps:
    """Says which items a list may hold under `options.max_per`, beside its `options.pinned`.

    An item with several values counts for each of them. One without a value is always admitted.
    """

    def __init__(self, rules: Rules, options: Options) -> None:
        self._catalogue_size = rules.catalogue_size
        self._members = [rules.groups(name).members for name, _ in options.max_per]
        self._most = [most for _, most in options.max_per]
        self._pinned = options.pinned
        self._values: dict[int, list[_Value]] = {}

    def admitted(self, offered: list[int], room: int, listed: Iterable[int] = ()) -> list[int]:
        """Return the places of the first `room` items that can follow those that are `listed`."""
        counts, full = self._counted(listed)
        places: list[int] = []
        for place, item in enumerate(offered):
            if item < 0 or len(places) == room:
                break
            values = self._values_of(item)
            if full.isdisjoint(values):
                self._count(values, counts, full)
                places.append(place)
        return places

    def admissible(self, eligible: Eligible | None, listed: Iterable[int]) -> Eligible:
        """Return those of the eligible items that could follow those that are `listed`."""
        mask = np.ones(self._catalogue_size, bool) if eligible is None else eligible.mask.copy()
        _, full = self._counted(listed)
        for number, members in enumerate(self._members):
            values = [value for cap, value in full if cap == number]
            mask[members.rows()[np.isin(members.items, values)]] = False
        return Eligible(mask)

    def _counted(self, listed: Iterable[int]) -> tuple[dict[_Value, int], set[_Value]]:
        """Return how many listed items have each value, and the values that are at their cap."""
        counts: dict[_Value, int] = {}
        full: set[_Value] = set()
        for item in (*self._pinned, *listed):
            self._count(self._values_of(item), counts, full)
        return counts, full

    def _count(self, values: list[_Value], counts: dict[_Value, int], full: set[_Value]) -> None:
        for value in values:
            counts[value] = counts.get(value, 0) + 1
            if counts[value] >= self._most[value[0]]:
                full.add(value)

    def _values_of(self, item: int) -> list[_Value]:
        if item not in self._values:
            self._values[item] = [
                (cap, value)
                for cap, members in enumerate(self._members)
                for value in set(members[item].tolist())
            ]
        return self._values[item]


def capped_lists(
    ranked: RankedItems, rules: Rules, query: Query, excluded: Sequences, options: Options
) -> Lists:
    """Go down each user's ranking, and skip the items that would exceed a cap."""
    caps = Caps(rules, options)
    lists = Lists.empty(len(query), options.k)

    def fill(rows: np.ndarray, offered: Lists) -> np.ndarray:
        """Make these rows' lists anew, and return the rows that a further search could add to."""
        places = np.full((len(rows), options.k), -1)
        for own, items in zip(places, offered.items.tolist(), strict=True):
            admitted = caps.admitted(items, options.k)
            own[: len(admitted)] = admitted
        for column, values, gap in zip(lists, offered, Lists.empty(1, 1), strict=True):
            column[rows] = np.where(places >= 0, np.take_along_axis(values, places, 1), gap)
        # A search that came back short has found all that there is.
        return rows[(places[:, -1] < 0) & (offered.items[:, -1] >= 0)]

    def searching(length: int) -> Options:
        # A plain list's search has scored more items than it lists, and those cost nothing more.
        return replace(options, k=min(search_depth(length), rules.catalogue_size), searched=length)

    short = fill(np.arange(len(query)), ranked(query, excluded, searching(options.k)))
    deep = searching(DEEPER * options.k)
    if len(short):
        short = fill(short, ranked(query.take(short), excluded.take(short), deep))
    for row in short.tolist():
        user = np.array([row])
        own = Lists(*(part[row] for part in lists))
        _complete(own, ranked, caps, query.take(user), excluded.take(user), deep)
    return lists


def _complete(
    own: Lists, ranked: RankedItems, caps: Caps, user: Query, excluded: Sequences, options: Options
) -> None:
    """Fill one user's short list, in place, by searching only among the admissible items."""
    while own.items[-1] < 0:
        listed = own.items[own.items >= 0].tolist()
        admissible = caps.admissible(options.eligible, listed)
        if not admissible.count:
            return
        ruled_out = excluded.join(Sequences.from_table(own.items[None]))
        narrowed = replace(options, eligible=admissible, k=min(options.k, admissible.count))
        offered = Lists(*(part[0] for part in ranked(user, ruled_out, narrowed)))
        places = caps.admitted(offered.items.tolist(), len(own.items) - len(listed), listed)
        for column, values in zip(own, offered, strict=True):
            column[len(listed) : len(listed) + len(places)] = values[places]
        if offered.items[-1] < 0:
            return
