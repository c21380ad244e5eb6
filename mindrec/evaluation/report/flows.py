"""The data for pictures of clicks flowing into interests, and on to recommendations."""

from typing import Any

import numpy as np

from mindrec.models.recommender import Recommender

CLICKS_PER_INTEREST = 4
LIST_LENGTH = 12
DIVERSITY = 0.5


def example_users(model: Recommender, count: int) -> list[Any]:
    """Users of middling history length, spaced evenly: typical ones, not the ones who look best."""
    log = model.engine.ledger
    users = np.flatnonzero(log.learned)
    users = users[np.argsort(log.learned[users], kind="stable")]
    chosen = np.unique(users[(np.linspace(0.5, 0.8, count) * len(users)).astype(int)]) if len(users) else users
    return log.users.ids[chosen].tolist()


def flow(model: Recommender, user: Any) -> dict[str, Any]:
    weights = model.interests([user], clicks=CLICKS_PER_INTEREST)
    listed = model.recommend([user], k=LIST_LENGTH, diversity=DIVERSITY).dropna(subset="interest")
    clicks = weights.drop_duplicates("age").sort_values("age")
    places = {age: place for place, age in enumerate(clicks["age"])}
    return {
        "clicks": list(
            zip(
                model.engine.rules.titles(model.engine.ledger.item_codes(clicks["item_id"])), clicks["age"], strict=True
            )
        ),
        "interests": int(weights["interest"].max()) + 1,
        "routes": [(places[row.age], row.interest, row.weight) for row in weights.itertuples()],
        "items": list(
            zip(
                model.engine.rules.titles(model.engine.ledger.item_codes(listed["item_id"])),
                listed["interest"].tolist(),
                strict=True,
            )
        ),
        "diversity": DIVERSITY,
    }
