"""Which clicks make up which interest."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.nn.network import reading_order
from mindrec.ranking.listing import blocks

_COLUMNS = dict.fromkeys(("row", "interest", "item", "age"), np.int64) | {"weight": np.float32}


class RoutedClicks(NamedTuple):
    """Some users' interests, with the clicks that the routing assigned to them."""

    vectors: Tensor  # [users, K, dim]
    active: np.ndarray  # [users, K]
    membership: np.ndarray  # [users, K, clicks]: how well each click belongs to each interest
    places: np.ndarray  # [users, clicks]: each click's place in the query's histories, or -1

    @classmethod
    def of(cls, engine: Engine, query: Query) -> "RoutedClicks":
        """Run the network on the query's histories."""
        vectors, active, membership = engine.interests(query)
        places = read_places(engine, query.histories).padded(membership.shape[2], fill=-1)
        is_click = places >= 0
        weights = membership.cpu().numpy() * is_click[:, None]
        return cls(vectors, active.cpu().numpy(), weights, places)


def read_places(engine: Engine, histories: Sequences) -> Sequences:
    """Return the places of each history's events, in the order in which the network reads them."""
    order = reading_order(engine.trained.network.users, histories)
    if order is None:
        order = np.arange(len(histories.items))
    return Sequences(order, histories.offsets)


def click_weights(engine: Engine, query: Query, top: int | None) -> pd.DataFrame:
    """Return each active interest's `top` heaviest clicks, or all of them.

    The columns are `row` (in the query), `interest`, `item` (a code), `age` and `weight`. A weight
    is the click's share of the interest, so an interest's weights sum to 1.
    """
    with_clicks = np.flatnonzero(query.histories.lengths)
    frames = [pd.DataFrame({name: np.zeros(0, dtype) for name, dtype in _COLUMNS.items()})]
    for block in blocks(len(with_clicks), 1):
        frames.append(_weights_of_rows(engine, query, with_clicks[block], top))
    return pd.concat(frames, ignore_index=True)


def _weights_of_rows(
    engine: Engine, query: Query, rows: np.ndarray, top: int | None
) -> pd.DataFrame:
    block = query.take(rows)
    _, active, membership, places = RoutedClicks.of(engine, block)
    weights = membership / np.maximum(membership.sum(axis=2, keepdims=True), 1e-30)
    is_click = places[:, None] >= 0
    heaviest = np.argsort(np.where(is_click, -weights, 1), axis=2, kind="stable")[..., :top]
    # The topics extractor gives a click outside a topic no weight. The others weight every click.
    by_topic = engine.trained.network.architecture.extractor == "topics"
    is_member = weights > 0 if by_topic else is_click
    is_listed = active[..., None] & np.take_along_axis(is_member, heaviest, 2)
    user, interest, rank = np.nonzero(is_listed)
    position = heaviest[user, interest, rank]
    place = places[user, position]
    return pd.DataFrame(
        {
            "row": rows[user],
            "interest": interest,
            "item": block.histories.items[place],
            "age": block.histories.ages()[place],
            "weight": weights[user, interest, position],
        }
    )
