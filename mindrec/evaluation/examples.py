"""Example users and their lists, for `mindrec train` to print and for the report to draw."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mindrec.models.recommender import Recommender

CLICKS_PER_INTEREST = 4
LIST_LENGTH = 12
DIVERSITY = 0.5


class TitledShelf(NamedTuple):
    """One row of a user's home page."""

    label: str
    interest: int
    titles: list[str]


def example_users(model: Recommender, count: int) -> list[Any]:
    """Choose users by the length of their history alone, so that they are typical."""
    interactions = model.engine.interactions
    users = np.flatnonzero(interactions.learned)
    is_visitor = interactions.users.are_visitors(users)
    users = users if is_visitor.all() else users[~is_visitor]
    if not len(users):
        return []
    by_length = users[np.argsort(interactions.learned[users], kind="stable")]
    places = (np.linspace(0.5, 0.8, count) * len(users)).astype(int)
    return interactions.users.ids[np.unique(by_length[places])].tolist()


def titles_of(model: Recommender, items: Any) -> list[str]:
    """Return each item's title, or its id if it has none or is not on offer."""
    engine = model.engine.widest_view()
    log = engine.interactions
    codes = log.item_codes(items)
    is_on_offer = engine.rules.on_offer(codes, engine.rules.embargo(log.clock, log.newest))
    titles = zip(engine.rules.titles(codes), items, is_on_offer, strict=True)
    return [title if is_named else str(item) for title, item, is_named in titles]


def as_shelves(model: Recommender, rows: pd.DataFrame) -> list[TitledShelf]:
    """Turn one user's rows of `model.shelves` into labels and titles."""
    shelves = []
    for _, shelf in rows.groupby("shelf"):
        label = shelf["label"].iloc[0]
        if shelf["label_item_id"].notna().iloc[0]:
            label = f"Because of {label}"
        interest = int(shelf["interest"].fillna(0).iloc[0])
        shelves.append(TitledShelf(label, interest, titles_of(model, shelf["item_id"])))
    return shelves


def top_with_reasons(
    model: Recommender, user: Any, k: int, **options: Any
) -> list[tuple[str, str]]:
    """Return the title and the reason of each of a user's `k` best items."""
    rows = model.explain([user], k=k, clicks=1, reasons=True, **options).drop_duplicates("rank")
    return list(zip(titles_of(model, rows["item_id"]), rows["reason"], strict=True))


def routing_diagram(model: Recommender, user: Any, **options: Any) -> dict[str, Any]:
    """Gather what the report needs to draw a user's clicks, interests and list, joined by lines."""
    weights = model.interests([user], clicks=CLICKS_PER_INTEREST)
    listed = model.recommend([user], k=LIST_LENGTH, diversity=DIVERSITY, **options)
    listed = listed.dropna(subset="interest")
    clicks = weights.drop_duplicates("age").sort_values("age")
    place_of_age = {age: place for place, age in enumerate(clicks["age"])}
    listed_titles = titles_of(model, listed["item_id"])
    return {
        "clicks": list(zip(titles_of(model, clicks["item_id"]), clicks["age"], strict=True)),
        "interests": int(max([0, *weights["interest"], *listed["interest"]])) + 1,
        "routes": [
            (place_of_age[row.age], row.interest, row.weight) for row in weights.itertuples()
        ],
        "items": list(zip(listed_titles, listed["interest"].tolist(), strict=True)),
        "diversity": DIVERSITY,
    }
