"""A row of items, or shelf, for each of a user's topics."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.io.catalogues import HANDLES
from mindrec.io.columns import plain
from mindrec.nn.topics import SAME_TOPIC
from mindrec.questions.interests import RoutedClicks
from mindrec.ranking.caps import Caps
from mindrec.ranking.diversity import diversified
from mindrec.ranking.listing import allowed_pairs, blocks, excluded_items, pins_of
from mindrec.ranking.pairs import union
from mindrec.ranking.pins import PINNED, with_pins
from mindrec.ranking.rules import Options
from mindrec.ranking.scorers import VectorScorer
from mindrec.retrieval.index import Lists

# A shelf is searched with its topic's direction plus this much of its interest's vector. Interests
# all lean towards the newest clicks, so with the vector alone the shelves would look alike.
INTEREST_SHARE = 0.3
# The ranking chooses a shelf's k items from the POOL * k that are nearest to its topic.
POOL = 2
# A category labels a shelf only if this share of the topic's clicks has it.
MIN_CATEGORY_SHARE = 0.4
# As a label, a year or a code says less than a word, so it needs stronger evidence.
NUMBER_WEIGHT = 0.3
# Two topics share a shelf if SHARED_NEIGHBOURS of their NEIGHBOURS nearest items are the same.
NEIGHBOURS = 30
SHARED_NEIGHBOURS = 0.4


class Shelf(NamedTuple):
    """One shelf. A user without clicks gets a single one, whose `interest` and `centre` are -1."""

    row: int  # the user's, in the query
    interest: int
    centre: int  # the item of the topic's most central click that is on offer, or -1
    category: str | None
    items: np.ndarray
    scores: np.ndarray
    is_pinned: np.ndarray


class _Topics(NamedTuple):
    """One user's topics, the strongest first."""

    interests: list[int]
    membership: np.ndarray  # [topics, clicks]
    clicks: np.ndarray
    directions: np.ndarray  # [topics, dim]
    centres: np.ndarray


@torch.inference_mode()
def shelves_of(engine: Engine, query: Query, options: Options) -> list[Shelf]:
    """Return the shelves that are not empty, by user, and each user's strongest first."""
    shelves: list[Shelf] = []
    if not options.k:
        return shelves
    has_clicks = engine.for_network(query).histories.lengths > 0
    without_clicks = np.flatnonzero(~has_clicks)
    if len(without_clicks):
        lists = engine.lists(query.take(without_clicks), options)
        for row, items, scores, marks in zip(without_clicks.tolist(), *lists, strict=True):
            columns = (each[items >= 0] for each in (items, scores, marks == PINNED))
            shelves.append(Shelf(row, -1, -1, None, *columns))
    interests = engine.trained.network.architecture.interests
    for block in blocks(len(query), max(options.k * POOL, NEIGHBOURS) * interests):
        rows = block[has_clicks[block]]
        if len(rows):
            found = _topic_shelves(engine, query.take(rows), options)
            shelves += [shelf._replace(row=rows[shelf.row]) for shelf in found]
    return sorted((shelf for shelf in shelves if len(shelf.items)), key=lambda shelf: shelf.row)


def _topic_shelves(engine: Engine, query: Query, options: Options) -> list[Shelf]:
    """Return the shelves of users who all have clicks. Any pins go on each user's first shelf."""
    pinned = Sequences.empty(len(query))
    if options.pins:
        pinned = pins_of(engine, query, options).items(options.k)
        query = query.excluding(pinned)
    readable = engine.for_network(query)
    routed = RoutedClicks.of(engine, readable)
    topics = _topics(engine, readable.histories, routed, options)
    searcher = _topic_searcher(engine, topics, routed)
    pairs = _candidates(engine, searcher, query, options)
    scores = engine.scores(engine.scorer(query, options.when), pairs, options).total
    nearness = searcher.vectors.products(searcher.interests, pairs)
    if options.boost is not None:
        # Nearness is a cosine and a bonus is a score. The temperature converts between them.
        temperature = engine.trained.network.architecture.temperature
        nearness += options.boost.bonuses[pairs.items, None] * temperature

    shelves = []
    for row, own in enumerate(topics):
        span = slice(*pairs.offsets[row : row + 2])
        pools = _assign_to_shelves(nearness[span, : len(own.interests)], options.k)
        for number, pool in enumerate(pools):
            # Live candidates include the ranking's best, so being far drops none of them.
            # Caps need the farther ones too, to fill the places that they deny to the nearest.
            if not engine.is_live and not options.max_per:
                pool = pool[: POOL * options.k]
            own_pins = () if number else tuple(pinned[row].tolist())
            own_options = replace(options, pinned=own_pins)
            listed = _best(engine, pairs.items[span][pool], scores[span][pool], own_options)
            shelf = Shelf(
                row=row,
                interest=own.interests[number],
                centre=own.centres[number],
                category=_distinctive_category(engine, own, number),
                items=listed.items[0],
                scores=listed.scores[0],
                is_pinned=listed.interests[0] == PINNED,
            )
            shelves.append(shelf)
    return shelves


def _topic_searcher(engine: Engine, topics: list[_Topics], routed: RoutedClicks) -> VectorScorer:
    """Return a scorer that has a vector for each topic in place of each interest."""
    count = max(len(own.interests) for own in topics)
    # A user with fewer topics repeats them, which adds nothing to a search.
    shape = (count, engine.table.shape[1])
    directions = np.stack([np.resize(own.directions, shape) for own in topics])
    numbers = torch.from_numpy(np.stack([np.resize(own.interests, count) for own in topics]))
    users = torch.arange(len(topics))[:, None]
    interests = functional.normalize(routed.vectors[users, numbers], dim=-1)
    vectors = engine.table.new_tensor(directions) + INTEREST_SHARE * interests
    return VectorScorer(*engine.placed_items, functional.normalize(vectors, dim=-1))


def _candidates(
    engine: Engine, searcher: VectorScorer, query: Query, options: Options
) -> Sequences:
    """Return the items near any of each user's topics that break no rule."""
    excluded = excluded_items(engine, query, options)
    pairs = query.candidates
    if pairs is None:
        count = searcher.interests.shape[1]
        depth = min(engine.vectors.count, (POOL + count) * options.k)
        found = [Sequences.empty(len(query))]
        is_searched = np.ones(len(query), bool)
        if engine.is_live:
            # On a feed the items nearest to a topic are stale, so the topics share out the best.
            best = replace(options, k=2 * depth, diversity=0.0)
            found = [Sequences.from_table(engine.rank(query, excluded, best).items)]
            # Within a visit, the best may all be of the topic that was clicked last.
            is_searched = engine.signals.visit_lengths(query.histories) > 0
        if is_searched.any():
            for level, topic in product(options.levels(), range(count)):
                near = searcher.retrieve(depth, excluded, level, slice(topic, topic + 1))
                found.append(near.keep(is_searched[near.rows()]))
        pairs = union(found)
    return allowed_pairs(pairs, query, excluded, options)


def _topics(
    engine: Engine, histories: Sequences, routed: RoutedClicks, options: Options
) -> list[_Topics]:
    """Return each user's topics: their active interests, with those that are alike joined."""
    clicks = histories.items[routed.places]
    vectors = engine.table[torch.from_numpy(clicks)]
    centred = functional.normalize(vectors, dim=-1) - engine.trained.network.users.centre
    directions = functional.normalize(centred.new_tensor(routed.membership) @ centred, dim=-1)
    cosines = (directions @ directions.mT).cpu().numpy()
    depth = max(1, min(NEIGHBOURS, len(engine.table) // 10))
    nothing = Sequences.empty(routed.active.size)
    nearest, _ = engine.index.search(directions.flatten(0, 1)[:, None], depth, nothing)
    nearest = nearest.reshape(*routed.active.shape, depth)

    found = []
    for row, click_vectors in enumerate(centred.cpu().numpy()):
        joined = _join_alike(routed.membership[row], routed.active[row], cosines[row], nearest[row])
        membership = np.stack(list(joined.values()))
        own_directions = _normalised(membership @ click_vectors)
        is_click = routed.places[row] >= 0
        centrality = (membership * (own_directions @ click_vectors.T))[:, is_click]
        items = clicks[row, is_click]
        on_offer = engine.rules.on_offer(items, options.embargo)
        centres = _centres(items, centrality, membership[:, is_click], on_offer)
        found.append(_Topics(list(joined), membership[:, is_click], items, own_directions, centres))
    return found


def _centres(
    items: np.ndarray, centrality: np.ndarray, membership: np.ndarray, on_offer: np.ndarray
) -> np.ndarray:
    """Return each topic's most central item that is on offer, or -1 if it has none.

    `centrality` and `membership` are `[topics, clicks]`.
    """
    best = centrality.argmax(axis=1)
    # A stand-in must be one of the topic's own clicks, or it would label another topic's shelf.
    may_stand_in = on_offer & (membership > 0) & (membership == membership.max(axis=0))
    stand_ins = np.where(may_stand_in, centrality, -np.inf).argmax(axis=1)
    others = np.where(may_stand_in.any(axis=1), items[stand_ins], -1)
    return np.where(on_offer[best], items[best], others)


def _join_alike(
    membership: np.ndarray, active: np.ndarray, cosines: np.ndarray, nearest: np.ndarray
) -> dict[int, np.ndarray]:
    """Join one user's interests that point the same way or share many of their nearest items.

    Returns each topic's membership of the clicks, under the number of its strongest interest, the
    strongest topic first.
    """
    recency = np.arange(membership.shape[1], 0, -1) ** -0.5
    interests = np.flatnonzero(active).tolist()
    interests.sort(key=lambda interest: -(membership[interest] @ recency))
    topics: dict[int, np.ndarray] = {}
    for interest in interests:
        shared = np.isin(nearest, nearest[interest]).mean(axis=1)
        is_alike = (cosines[interest] >= SAME_TOPIC) | (shared >= SHARED_NEIGHBOURS)
        topic = next((stronger for stronger in topics if is_alike[stronger]), interest)
        topics[topic] = topics.get(topic, 0) + membership[interest]
    by_strength = sorted(topics, key=lambda topic: -(topics[topic] @ recency))
    return {topic: topics[topic] for topic in by_strength}


def _assign_to_shelves(nearness: np.ndarray, k: int) -> list[np.ndarray]:
    """Return each shelf's items, nearest first, as rows of `nearness`, which is `[items, shelves]`.

    An item goes to its nearest shelf. A shelf with fewer than `k` then takes more from the weaker
    shelves, and from those that have more than `k`.
    """
    shelves = range(nearness.shape[1])
    owners = nearness.argmax(axis=1)
    for shelf in shelves:
        for item in np.argsort(-nearness[:, shelf], kind="stable"):
            if np.count_nonzero(owners == shelf) >= k:
                break
            if owners[item] > shelf or np.count_nonzero(owners == owners[item]) > k:
                owners[item] = shelf
    pools = []
    for shelf in shelves:
        pool = np.flatnonzero(owners == shelf)
        nearest_first = np.argsort(-nearness[pool, shelf], kind="stable")
        pools.append(pool[nearest_first])
    return pools


def _best(engine: Engine, items: np.ndarray, scores: np.ndarray, options: Options) -> Lists:
    """Return one list without padding, from a shelf's pool and `options.pinned`."""
    groups = None
    if options.diversify_by != "interest":
        groups = engine.rules.groups(options.diversify_by).members
    pool = Sequences.from_lengths(items, [len(items)])
    one_interest = np.zeros(len(items), np.int64)
    ordered = diversified(pool, scores, one_interest, groups, len(items), options.diversity)
    room = options.k - len(options.pinned)
    places = Caps(engine.rules, options).admitted(ordered.items[0].tolist(), room)
    best = Lists(*(part[:, places] for part in ordered))
    if not options.pinned:
        return best
    ranks = [pin.rank for pin in options.pins or () if pin.item in options.pinned]
    return with_pins(best, np.array(options.pinned), np.array(ranks) - 1)


def _distinctive_category(engine: Engine, topics: _Topics, shelf: int) -> str | None:
    """Return a category that is common in this topic, and rare in the catalogue and other topics.

    It is shown beside the central click's title, so that click must have it too.
    """
    if topics.centres[shelf] < 0:
        return None
    inside = topics.membership[shelf] / topics.membership[shelf].sum()
    outside = topics.membership.sum(axis=0) - topics.membership[shelf]
    best_name = None
    best_score = 0.0
    for column in engine.category_columns:
        if plain(column) in HANDLES:  # the id that a product's variants share, and no category
            continue
        groups = engine.rules.groups(column)
        held = groups.members.take(topics.clicks)
        values, places = np.unique(held.items, return_inverse=True)
        share = np.bincount(places, inside[held.rows()], len(values))
        in_other_topics = np.bincount(places, outside[held.rows()], len(values))
        in_other_topics = in_other_topics / max(outside.sum(), 1e-6)
        in_catalogue = groups.sizes[values] / engine.interactions.catalogue_size
        usual = (in_catalogue + in_other_topics) / 2
        scores = share * np.log((share + 0.05) / (usual + 0.05)) * (share >= MIN_CATEGORY_SHARE)
        scores[groups.sizes[values] < 2] = 0  # a value that only one item has is no category
        for place in np.flatnonzero(np.isin(values, groups.members[topics.centres[shelf]])):
            name = groups.names[values[place]]
            score = scores[place]
            if not any(map(str.isalpha, name)):
                name = f"{column} {name}"
                score *= NUMBER_WEIGHT
            if score > best_score:
                best_name = name
                best_score = score
    return best_name


def _normalised(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
