"""Which of a user's clicks raised which item's score."""

import numpy as np
import pandas as pd
import torch

from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.nn.network import infer_interests
from mindrec.questions.interests import read_places
from mindrec.ranking.scorers import RankingScorer
from mindrec.ranking.signals import Pairs, Users
from mindrec.retrieval.index import Lists

# Each click that is tested costs a pass through the network.
MAX_TESTED_CLICKS = 64
EFFECTS_PER_BLOCK = 2**22
_COLUMNS = dict.fromkeys(("row", "rank", "item", "age"), np.int64) | dict.fromkeys(
    ("effect", "weight"), np.float32
)


@torch.inference_mode()
def named_clicks(
    engine: Engine, query: Query, lists: Lists, when: str, top: int | None
) -> pd.DataFrame:
    """Return the `top` clicks with the largest effect on each listed item, or all of them.

    The columns are `row` (in the query), `rank` (from 1), `item` (a code), `age`, `effect` and
    `weight`. A click's effect is what the item's score loses without it, and its weight is its
    share of all positive effects.
    """
    columns: dict[str, list[np.ndarray]] = {
        name: [np.zeros(0, kind)] for name, kind in _COLUMNS.items()
    }
    for row in np.flatnonzero(query.histories.lengths):
        user = query.take(np.array([row]))
        clicks = user.histories.items
        listed = np.flatnonzero(lists.interests[row] >= 0)
        for ranks in np.array_split(listed, 1 + len(listed) * len(clicks) // EFFECTS_PER_BLOCK):
            places, effects = _effects(engine, user, lists.items[row, ranks], when)
            order = np.argsort(-effects, axis=1, kind="stable")[:, :top]
            gains = np.maximum(effects, 0)
            shares = gains / np.maximum(gains.sum(axis=1, keepdims=True), 1e-30)
            named = places[order].ravel()
            columns["row"].append(np.full(len(named), row))
            columns["rank"].append(np.repeat(ranks + 1, order.shape[1]))
            columns["item"].append(clicks[named])
            columns["age"].append(len(clicks) - 1 - named)
            columns["effect"].append(np.take_along_axis(effects, order, 1).ravel())
            columns["weight"].append(np.take_along_axis(shares, order, 1).ravel())
    return pd.DataFrame({name: np.concatenate(parts) for name, parts in columns.items()})


def _effects(
    engine: Engine, user: Query, items: np.ndarray, when: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of one user's clicks that count, and their effects `[items, clicks]`."""
    tested, on_interest = _effects_on_interest(engine, user, items)
    if not engine.is_ranked(when):
        return tested, on_interest
    scorer = engine.scorer(user, when)
    assert isinstance(scorer, RankingScorer)
    effects = np.zeros((len(items), len(user.histories.items)), np.float32)
    effects[:, tested] = scorer.users.weight("interest.best") * on_interest
    # The other features count an own item once, so its clicks share its effect.
    of_event = scorer.users.own.of_event
    effects += (_effects_of_own_items(scorer.users, items) / np.bincount(of_event))[:, of_event]
    return np.arange(effects.shape[1]), effects


def _effects_on_interest(
    engine: Engine, user: Query, items: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Measure the effects on the best interest, by running the network without each click."""
    tower = engine.trained.network.users
    history = user.histories
    readable = np.flatnonzero(history.items < len(engine.table))
    read = readable[read_places(engine, engine.for_network(user).histories).items]
    read = read[-tower.window - 1 :]
    if len(read) <= 1:
        return read, np.ones((len(items), len(read)), np.float32)
    dropped = np.arange(len(read))[-min(tower.reach, MAX_TESTED_CLICKS) :]
    # The first variant drops nothing.
    is_kept = np.arange(len(read)) != np.append(-1, dropped)[:, None]
    places = Sequences.from_table(np.where(is_kept, read, -1))
    untimed = Sequences(history.items, history.offsets, kinds=history.kinds)
    variants = untimed.at(places.items, places.offsets)
    profiles = engine.profiles(user).expand(len(variants), -1)
    interests = infer_interests(tower, engine.table, variants, profiles).searchable()
    scores = (interests @ engine.vectors.take(items).T).amax(dim=1).cpu().numpy()
    return read[dropped], (scores[0] - scores[1:]).T


def _effects_of_own_items(user: Users, items: np.ndarray) -> np.ndarray:
    """Return the effects through all other columns, as `[items, the user's distinct items]`."""
    pairs = Pairs(user, Sequences.from_lengths(items, [len(items)]))
    parts = [feature.effects(pairs) for feature in user.signals.features]
    return np.sum([part for part in parts if part is not None], axis=0)
