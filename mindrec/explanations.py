"""Which clicks built which interest."""

import numpy as np
import pandas as pd

from mindrec.data.queries import Query
from mindrec.fitted import Fitted

USERS_PER_BLOCK = 2048


def click_weights(model: Fitted, query: Query, top: int | None) -> pd.DataFrame:
    """Columns `row` (in the query), `interest`, `item` (a code), `age` and `weight`, heaviest click first.

    A weight is the click's share of the interest's coupling, so an interest's weights sum to 1.
    """
    warm = np.flatnonzero(query.histories.lengths)
    columns = {"row": np.int64, "interest": np.int64, "item": np.int64, "age": np.int64, "weight": np.float32}
    frames = [pd.DataFrame({name: np.zeros(0, kind) for name, kind in columns.items()})]
    for start in range(0, len(warm), USERS_PER_BLOCK):
        rows = warm[start : start + USERS_PER_BLOCK]
        block = query.take(rows)
        _, active, coupling = (part.cpu().numpy() for part in model.interests(block))
        weights = coupling / np.maximum(coupling.sum(axis=2, keepdims=True), 1e-30)
        clicks = block.histories.padded(weights.shape[2], fill=-1)
        heaviest = np.argsort(np.where(clicks[:, None] < 0, 1, -weights), axis=2, kind="stable")[..., :top]
        user, interest, place = np.nonzero(active[..., None] & (np.take_along_axis(clicks[:, None], heaviest, 2) >= 0))
        position = heaviest[user, interest, place]
        values = (
            rows[user],
            interest,
            clicks[user, position],
            clicks.shape[1] - 1 - position,
            weights[user, interest, position],
        )
        frames.append(pd.DataFrame(dict(zip(columns, values, strict=True))))
    return pd.concat(frames, ignore_index=True)
