"""Scoring a model on a holdout."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from mindrec.data.ledger import Ledger
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.data.splits import Holdout
from mindrec.errors import ConfigError, DataError, MindrecWarning
from mindrec.evaluation.diagnostics import diagnose
from mindrec.limits import MAX_K, require_number
from mindrec.metrics import confidence_interval, find_hits, ranking_metrics
from mindrec.models.lookup import Lookup
from mindrec.models.ranker import Ranker
from mindrec.models.recommender import Recommender
from mindrec.models.request import Request


def evaluate(
    model: Ranker,
    test: Holdout,
    *,
    k: int | Iterable[int] = (10, 50),
    exclude_seen: bool = True,
    diversity: float = 0.0,
    diversify_by: str = "interest",
) -> pd.DataFrame:
    """Rank the whole catalogue for each user of a holdout.

    By default this scores discovery: items in a user's history leave both the list and the targets. A target
    that the model's catalogue lacks is a miss.

    Returns:
        A row per user, indexed by `user_id`, with `recall@k`, `hit_rate@k`, `ndcg@k` and `mrr@k`, and for a
        `Recommender` the diagnostics of its interests. `attrs["coverage"]` holds the catalogue coverage, and
        `attrs["counts"]` what was scored and what could not be.
    """
    depths = sorted(set(k)) if isinstance(k, Iterable) else [k]
    for depth in depths or [0]:
        require_number("k", depth, 1, MAX_K, whole=True)
    if not isinstance(test, Holdout):
        raise DataError(f"test must be a Holdout, as split returns, not {type(test).__name__}")
    if not isinstance(model, Ranker):
        raise ConfigError(f"model must be a Recommender or one of the baselines, not {type(model).__name__}")
    log, users = model.engine.ledger, test.users()
    # Items outside the catalogue get codes of their own, so that repeats and distinct misses count correctly.
    wider = log.with_ids(items=test.history["item_id"]).with_ids(items=test.targets["item_id"])
    wider = replace(wider, catalogue=len(wider.items))
    histories, all_targets = wider.encode(test.history, users), wider.encode(test.targets, users).distinct()
    repeated = np.isin(all_targets.keys(), histories.keys())
    targets = all_targets.keep(~repeated) if exclude_seen else all_targets
    rows = np.flatnonzero(targets.lengths)
    if not len(rows):
        raise DataError(
            "no user has both a history and a target to discover: if all are repeats, score with repeats on"
        )
    histories, targets, codes = histories.take(rows), targets.take(rows), log.users.codes(users.ids[rows])

    query = Query(users.ids.to_numpy()[rows], codes, histories.keep(histories.items < log.catalogue))
    request = Request(k=depths[-1], exclude_seen=exclude_seen, diversity=diversity, diversify_by=diversify_by)
    lists = model.engine.lists(query, request.options(model.engine, Lookup("ignore")))
    hits = find_hits(lists.items, targets)
    columns: dict[str, np.ndarray] = {}
    coverage = {}
    for depth in depths:
        columns |= {f"{name}@{depth}": values for name, values in ranking_metrics(hits, targets.lengths, depth).items()}
        coverage[f"coverage@{depth}"] = float(np.count_nonzero(np.unique(lists.items[:, :depth]) >= 0) / log.catalogue)
    if isinstance(model, Recommender):
        columns |= diagnose(model.engine, query, lists, depths)
    counts = {
        "users": len(rows),
        "targets": len(targets.items),
        "users_without_history": test.targets["user_id"].nunique() - len(users),
        "users_with_only_repeats": len(users) - len(rows),
        "repeat_targets": int(repeated.sum()),
        "new_item_targets": int((targets.items >= log.catalogue).sum()),
        "trained_targets": _count_trained(log, codes, histories, targets),
    }
    if counts["trained_targets"]:
        warnings.warn(
            f"the model was trained on {counts['trained_targets']:,} of these {counts['targets']:,} targets, "
            "so its scores are too high",
            MindrecWarning,
            stacklevel=2,
        )
    scores = pd.DataFrame(columns, index=pd.Index(query.ids, name="user_id"))
    scores.attrs = {"coverage": coverage, "counts": counts}
    return scores


def summarize(scores: pd.DataFrame) -> pd.DataFrame:
    """A row for each column of `evaluate`'s result: its `mean`, and a 95% interval from `low` to `high`."""
    rows = {name: (column.mean(), *confidence_interval(column.dropna().to_numpy())) for name, column in scores.items()}
    rows |= {name: (value, np.nan, np.nan) for name, value in scores.attrs.get("coverage", {}).items()}
    return pd.DataFrame.from_dict(rows, orient="index", columns=["mean", "low", "high"])


def _count_trained(log: Ledger, users: np.ndarray, histories: Sequences, targets: Sequences) -> int:
    """Targets that the model learned for the same user more often than the query's history accounts for."""
    rows = np.flatnonzero(users >= 0)
    wanted = targets.take(rows).keys()

    def occurrences(sequences: Sequences) -> np.ndarray:
        keys = np.sort(sequences.keys())
        return np.searchsorted(keys, wanted, "right") - np.searchsorted(keys, wanted)

    return int((occurrences(log.learned_histories().take(users[rows])) > occurrences(histories.take(rows))).sum())
