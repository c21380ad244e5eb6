"""The terms of any pairs' scores, as numbers and in words."""

import numpy as np
import torch

from mindrec.data.interactions import POPULAR_SHARE, Interactions
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.ranking.listing import blocks
from mindrec.ranking.rules import Options
from mindrec.ranking.scorers import TERMS

_VERBS = {
    **dict.fromkeys(("purchase", "buy", "order", "transaction"), "bought"),
    **dict.fromkeys(("view", "pv"), "viewed"),
    **dict.fromkeys(("cart", "addtocart", "add_to_cart"), "put in the cart"),
    "click": "clicked",
}
# An item is rising if it has this many users at the half-life of 3 hours, and they are this share
# of those at 4.5 days. For an item with steady demand the share is 1 in 36.
RISING_USERS = 3
RISING_SHARE = 0.25
_HOURS = 2
_DAYS = 4


@torch.inference_mode()
def terms_of(
    engine: Engine, query: Query, pairs: Sequences, options: Options
) -> dict[str, np.ndarray]:
    """Return every term for each pair. For an unknown user, the trend is the whole score."""
    terms = {name: np.zeros(len(pairs.items), np.float32) for name in (*TERMS, "boost")}
    is_known = engine.is_personalised(query)
    is_guest = ~is_known[pairs.rows()]
    if is_guest.any():
        terms["trend"][is_guest] = engine.popularity(options)[pairs.items[is_guest]]
    places = Sequences(np.arange(len(pairs.items)), pairs.offsets)
    for block in blocks(len(query), 1):
        rows = block[is_known[block]]
        if len(rows):
            scores = engine.scorer(query.take(rows), options.when).score(pairs.take(rows))
            for name, values in scores.terms.items():
                terms[name][places.take(rows).items] = values
    if options.boost is not None:
        for name, bonuses in options.boost.terms.items():
            terms[name] = bonuses[pairs.items]
    return terms


def reasons_for(
    engine: Engine, query: Query, pairs: Sequences, options: Options
) -> list[list[str]]:
    """Return, for each pair, what raised its score other than likeness to the user's clicks."""
    terms = terms_of(engine, query, pairs, options)
    is_known = engine.is_personalised(query)
    trends = _trends_in_words(engine, pairs.items)
    reasons = []
    for place, (row, item) in enumerate(zip(pairs.rows(), pairs.items, strict=True)):
        found = []
        if terms["repeat"][place] > 0 and item in query.histories[row]:
            history = query.histories.take(np.array([row]))
            found.append(_how_often(engine.interactions, history, item))
        if trends[place] and (terms["trend"][place] > 0 or engine.is_live or not is_known[row]):
            found.append(trends[place])
        elif not is_known[row]:
            found.append("popular")
        if terms["boost"][place] > 0:
            found.append("boosted")
        reasons.append(found)
    return reasons


def _trends_in_words(engine: Engine, items: np.ndarray) -> list[str]:
    """Return what stands out about each item's recent events, or an empty text."""
    if not engine.is_live:
        is_popular, period = engine.interactions.popular_lately
        return np.where(is_popular[items], f"popular {period}", "").tolist()
    signals = engine.signals
    activity = signals.activity
    has_unit = engine.interactions.clock.day is not None
    others = activity.users.at(engine.hot_items.codes)[:, _DAYS]
    least = np.quantile(np.append(others[others >= 1], 2), 1 - POPULAR_SHARE)
    now, lately = activity.users.at(items).T[[_HOURS, _DAYS]]
    ages = signals.ages(items)
    phrases = {
        "new today" if has_unit else "new": (np.abs(ages) < signals.ranking.day),
        "rising now": (now >= RISING_USERS) & (now >= RISING_SHARE * lately),
        "popular this week" if has_unit else "popular lately": lately >= max(least, 2),
    }
    found = [[words for words, holds in phrases.items() if holds[n]] for n in range(len(items))]
    return ["; ".join(words[:2]) for words in found]


def _how_often(interactions: Interactions, history: Sequences, item: int) -> str:
    """Return a user's events on an item in words, such as "bought 4 times"."""

    def times(count: int) -> str:
        return "once" if count == 1 else f"{count} times"

    is_item = history.items == item
    if history.kinds is None or not history.kinds[is_item].all():
        # Without kinds, events that come in baskets are taken for purchases.
        verb = "bought" if history.tied().mean() >= 0.5 else "clicked"
        return f"{verb} {times(is_item.sum())}"
    kinds, counts = np.unique(history.kinds[is_item], return_counts=True)
    names = [interactions.kinds[kind - 1] for kind in kinds]
    return ", ".join(
        f"{_VERBS.get(name, name)} {times(count)}"
        for name, count in zip(names, counts, strict=True)
    )
