"""Fitting the ranking on the newest period, with a network that has not seen that period."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mindrec.data.ledger import Ledger
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.ranking.pairs import find, union
from mindrec.ranking.regression import fit_weights
from mindrec.ranking.scorers import LaterScorer, NowScorer
from mindrec.ranking.weights import NOW_WEIGHTS, POPULAR_WEIGHTS, TRENDS, Ranking
from mindrec.retrieval.index import Eligible

log = logging.getLogger(__name__)

NEWEST_SHARE = 0.1
MIN_USERS = 20
MAX_USERS = 3000
MAX_EVENTS = 500_000  # in those users' histories
RETRIEVED = 30
SAMPLED = 150


class Rehearsal(NamedTuple):
    """A ledger as it stood before its newest period, and each user's distinct known items in that period."""

    past: Ledger
    targets: Sequences

    @classmethod
    def of(cls, ledger: Ledger, target_kinds: np.ndarray) -> "Rehearsal | None":
        """None if the period is too thin to learn from."""
        histories, times = ledger.histories, np.asarray(ledger.histories.times)
        before = times < np.quantile(times, 1 - NEWEST_SHARE, method="higher")
        if not before.any():
            return None
        past = replace(ledger, histories=histories.keep(before), newest=times[before].max().item())
        wanted = ~before & (past.counts > 0)[histories.items]
        if len(target_kinds):
            wanted &= np.isin(np.asarray(histories.kinds), target_kinds)
        rehearsal = cls(past, union([histories.keep(wanted)]))
        return rehearsal if len(rehearsal.returning) >= MIN_USERS and past.histories.lengths.max() > 1 else None

    @property
    def returning(self) -> np.ndarray:
        return np.flatnonzero((self.past.histories.lengths > 0) & (self.targets.lengths > 0))

    def fitted_ranking(self, engine: Engine, seed: int, without: str = "") -> Ranking:
        """`engine` knows only the past. `without` names a term to do without, for ablations."""
        assert engine.ranking is not None
        rng, known = np.random.default_rng(seed), Eligible(self.past.counts > 0)
        users = rng.permutation(self.returning)[:MAX_USERS]
        users = users[: max(MIN_USERS, np.searchsorted(self.past.histories.lengths[users].cumsum(), MAX_EVENTS))]
        query, targets = Query.of_users(self.past, users), self.targets.take(users)

        # The softmax runs over all known items. Those that any term favours are scored; a sample stands for the rest.
        everything = {"interest.best": 0.3, "interest.taste": 0.3, "together.all": 1.0, TRENDS[0]: 0.5, TRENDS[1]: 0.5}
        scorer = replace(engine, ranking=replace(engine.ranking, weights=everything)).scorer(query, "later")
        assert isinstance(scorer, LaterScorer)
        nothing = Sequences.empty(len(users))
        favoured = [scorer.retrieve(RETRIEVED, nothing, known), NowScorer.retrieve(scorer, RETRIEVED, nothing, known)]
        certain = union([*favoured, targets])
        pairs = union([certain, Sequences.from_table(rng.choice(known.codes, (len(users), SAMPLED)))])
        is_sampled = ~find(certain.keys(), pairs.keys())[0]
        stands_for = (known.count - certain.lengths) / np.maximum(pairs.lengths - certain.lengths, 1)
        corrections = np.log(np.maximum(stands_for, 1), dtype=np.float32)[pairs.rows()] * is_sampled
        shares = find(targets.keys(), pairs.keys())[0] / targets.lengths[pairs.rows()]
        features = {
            name: values for name, values in scorer.features(pairs)[0].items() if not without or without not in name
        }
        weights = fit_weights(features, pairs, shares, corrections, NOW_WEIGHTS)
        log.info("ranking: fitted on the newest tenth of the events, with %d returning users", len(users))
        return replace(engine.ranking, weights=weights, cold_weights=self._cold_weights(engine.ranking, known))

    def _cold_weights(self, ranking: Ranking, known: Eligible) -> dict[str, float]:
        """The trend alone, fitted on everyone's targets at once."""
        targets = self.targets
        shares = np.bincount(targets.items, 1 / targets.lengths[targets.rows()], len(known.mask))[known.codes]
        features = dict(zip(TRENDS, ranking.trends[known.codes].T, strict=True))
        pairs = Sequences.from_lengths(known.codes, [known.count])
        return fit_weights(features, pairs, shares, np.zeros(known.count, np.float32), POPULAR_WEIGHTS)
