"""Giving a few places of each list to items that few users have had the chance to see."""

import zlib
from dataclasses import replace

import numpy as np

from mindrec.data.ids import canonical_text
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.ranking.caps import Caps, RankedItems
from mindrec.ranking.rules import Exploration, Options, Rules
from mindrec.retrieval.index import Eligible, Lists

# In `Lists.interests`, this marks an item that is listed for exploration.
EXPLORED = -2
# The items to explore are the least exposed twentieth of the eligible ones, and at least MIN_POOL.
POOL_SHARE = 0.05
MIN_POOL = 20
# A user's explored items are drawn from about this many, which the model ranks best for them.
DRAWN_FROM = 30


def explore(
    lists: Lists,
    ranked: RankedItems,
    rules: Rules,
    query: Query,
    excluded: Sequences,
    options: Options,
) -> None:
    """Insert explored items into the lists, in place. As many items drop off each list's end."""
    exploration = options.exploration
    assert exploration is not None
    pool = _least_exposed(exploration.exposure, options.eligible)
    if not pool.count or options.k < 2:
        return
    depth = min(pool.count, DRAWN_FROM + int(exploration.share * options.k))
    ruled_out = excluded.join(Sequences.from_table(lists.items))
    offers = ranked(query, ruled_out, replace(options, eligible=pool, k=depth, diversity=0.0))
    for row in range(len(query)):
        rng = _generator(exploration.seed, query, excluded, row)
        own = Lists(*(part[row] for part in lists))
        offered = Lists(*(part[row] for part in offers))
        # Rounding at random makes the share right on average, whatever k is.
        wanted = min(int(exploration.share * options.k + rng.random()), options.k - 1)
        drawn = _draw(rng, offered.items[offered.items >= 0], exploration)
        chosen = _within_caps(own.items, offered.items, drawn, wanted, rules, options)
        _insert(own, Lists(*(part[chosen] for part in offered)), rng)


def _least_exposed(exposure: np.ndarray, eligible: Eligible | None) -> Eligible:
    mask = np.isfinite(exposure)  # dormant items would crowd out the new ones
    if eligible is not None:
        mask &= eligible.mask
    values = exposure[mask]
    size = max(int(POOL_SHARE * len(values)), min(MIN_POOL, len(values) // 2))
    if not size:
        return Eligible(np.zeros_like(mask))
    return Eligible(mask & (exposure <= np.partition(values, size - 1)[size - 1]))


def _generator(seed: int, query: Query, excluded: Sequences, row: int) -> np.random.Generator:
    """Return random numbers for one list, which don't depend on the other users of the query.

    They change with the user's history, and with the exclusions and so from page to page.
    """
    user = canonical_text(query.ids[row]) if query.users[row] < 0 else str(query.users[row])
    items = np.concatenate([query.histories[row], excluded[row]], dtype=np.int64)
    return np.random.default_rng([seed, zlib.crc32(user.encode()), zlib.crc32(items.tobytes())])


def _draw(rng: np.random.Generator, items: np.ndarray, exploration: Exploration) -> np.ndarray:
    """Return the places of ranked items in a random order, favouring the best and least exposed."""
    ranks = np.arange(1, len(items) + 1)
    weights = 1 / (ranks * (1 + exploration.exposure[items]))
    # Sorting by an exponential number over the weight is sampling without replacement.
    return np.argsort(rng.exponential(size=len(items)) / weights)


def _within_caps(
    listed: np.ndarray,
    offered: np.ndarray,
    drawn: np.ndarray,
    wanted: int,
    rules: Rules,
    options: Options,
) -> list[int]:
    """Return up to `wanted` of the `drawn` places, whose items can each replace the list's last."""
    chosen: list[int] = []
    caps = Caps(rules, options)
    for place in drawn.tolist():
        if len(chosen) == wanted:
            break
        if options.max_per:
            staying = listed[: len(listed) - len(chosen) - 1]
            items = [*staying[staying >= 0], *offered[chosen], offered[place]]
            if len(caps.admitted(items, len(items))) < len(items):
                continue
        chosen.append(place)
    return chosen


def _insert(own: Lists, explored: Lists, rng: np.random.Generator) -> None:
    """Put explored items at random places of one list, in place, but never at the first."""
    count = len(explored.items)
    if not count:
        return
    length = min(len(own.items), int(np.count_nonzero(own.items >= 0)) + count)
    is_explored = np.zeros(length, bool)
    is_explored[1 + rng.choice(length - 1, count, replace=False)] = True
    explored = explored._replace(interests=np.full(count, EXPLORED))
    for column, values in zip(own, explored, strict=True):
        column[:length][~is_explored] = column[: length - count].copy()
        column[:length][is_explored] = values
