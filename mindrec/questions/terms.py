"""The terms of any pairs' scores, as numbers and in words."""

from collections import Counter

import numpy as np
import torch

from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.ranking.features import term_names
from mindrec.ranking.features.trend import popular_lately
from mindrec.ranking.listing import blocks
from mindrec.ranking.rules import Options
from mindrec.ranking.signals import Listed

PHRASES_PER_TERM = 2


@torch.inference_mode()
def terms_of(
    engine: Engine, query: Query, pairs: Sequences, options: Options
) -> dict[str, np.ndarray]:
    """Return every term for each pair. For an unknown user, the trend is the whole score."""
    terms = {name: np.zeros(len(pairs.items), np.float32) for name in (*term_names(), "boost")}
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
    is_guest = ~engine.is_personalised(query)[pairs.rows()]
    if engine.is_ranked(options.when):
        hot = engine.hot_items.codes
        known = engine.signals, engine.interactions, query.histories
        found = _phrases(Listed(*known, pairs, terms, is_guest, hot, engine.rules, options.embargo))
    else:
        found = popular_lately(engine.interactions, pairs.items, is_guest)
    reasons: list[list[str]] = [[] for _ in pairs.items]
    for place, phrase in found:
        reasons[place].append(phrase)
    for place, phrases in enumerate(reasons):
        if is_guest[place] and not phrases:
            phrases.append("popular")
        if terms["boost"][place] > 0:
            phrases.append("boosted")
    return reasons


def _phrases(listed: Listed) -> list[tuple[int, str]]:
    """Return the features' reasons, of which a pair gets only the first few for each term."""
    found = []
    given: Counter[tuple[int, str]] = Counter()
    for feature in listed.signals.features:
        for place, phrase in feature.reasons(listed):
            given[place, feature.term] += 1
            if given[place, feature.term] <= PHRASES_PER_TERM:
                found.append((place, phrase))
    return found
