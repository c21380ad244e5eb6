"""The users who are most likely to click an item."""

import numpy as np
import torch
from scipy.special import logsumexp

from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.ranking.counts import decayed
from mindrec.ranking.listing import RESULTS_PER_BLOCK, blocks
from mindrec.ranking.pairs import find
from mindrec.ranking.rules import Options
from mindrec.retrieval.index import Lists

# This many of a user's best items stand for all that an item competes with.
COMPETITORS = 100
ACTIVITY_HALF_LIFE = 1 / 5  # of the log's span


@torch.inference_mode()
def audience_of(engine: Engine, items: np.ndarray, k: int, exclude_seen: bool, when: str) -> Lists:
    """Return a row of user codes for each item, with the likeliest user first.

    The score is `log(the item's share of the user's clicks * how much the user clicks)`. Plain
    scores don't compare across users, and a keen user is of no use if they never come back.
    """
    best = Lists.empty(len(items), 0)
    everyone = np.flatnonzero(engine.interactions.histories.lengths)
    everyone = everyone[~engine.interactions.users.are_visitors(everyone)]
    depth = min(COMPETITORS, engine.interactions.catalogue_size)
    options = Options(depth, exclude_seen=False, when=when)
    # `blocks` bounds the users times their results, so this keeps a block to the engine's size.
    results = max(COMPETITORS + len(items), RESULTS_PER_BLOCK // engine.users_per_block)
    for rows in blocks(len(everyone), results):
        query = Query.of_users(engine.interactions, everyone[rows])
        query = query.take(np.flatnonzero(query.histories.lengths))
        if not len(query):
            continue
        scorer = engine.scorer(query, when)
        competitors = engine.rank_by(scorer, query, Sequences.empty(len(query)), options).scores
        pairs = Sequences.from_table(np.tile(items, (len(query), 1)))
        scores = scorer.score(pairs).total
        ruled_out = engine.interactions.rejected(query.users).items_only()
        if exclude_seen:
            ruled_out = ruled_out.join(query.histories.items_only())
        scores[find(np.sort(ruled_out.keys()), pairs.keys())[0]] = -np.inf
        offsets = np.log(_activity(engine, query.histories)) - logsumexp(competitors, axis=1)
        scores = scores.reshape(len(query), -1).T + offsets

        scores = np.hstack([best.scores, scores], dtype=np.float32)
        users = np.hstack([best.items, np.tile(query.users, (len(items), 1))])
        order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        best = best._replace(
            items=np.take_along_axis(users, order, 1), scores=np.take_along_axis(scores, order, 1)
        )
    return best._replace(items=np.where(best.scores > -np.inf, best.items, -1))


def _activity(engine: Engine, histories: Sequences) -> np.ndarray:
    """Return each user's number of events, decayed by their age if they have times."""
    if engine.ranking is None or not engine.ranking.has_times:
        return histories.lengths
    half_life = np.array([engine.ranking.span * ACTIVITY_HALF_LIFE])
    weights = decayed(np.asarray(histories.times), engine.interactions.newest, half_life)[:, 0]
    return np.bincount(histories.rows(), weights, len(histories))
