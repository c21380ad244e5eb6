"""Scoring a model on a holdout."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from mindrec.data.events import chosen_kinds, is_frame, kinds_of
from mindrec.data.holdouts import EncodedHoldout, follows_history
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.data.splits import Holdout, Kinds, of_kinds
from mindrec.engine import Engine
from mindrec.errors import ConfigError, DataError
from mindrec.evaluation.diagnostics import diagnose
from mindrec.evaluation.intervals import Estimate
from mindrec.evaluation.lists import as_table, encode_lists
from mindrec.kinds import Switch
from mindrec.limits import MAX_K, require_choice, require_number
from mindrec.metrics import confidence_interval, find_hits, ranking_metrics
from mindrec.models.base import Model
from mindrec.models.request import IdLookup, Request
from mindrec.ranking.listing import Ranker
from mindrec.ranking.rules import Options
from mindrec.ranking.whens import LATER, NOW, WHENS, question_of
from mindrec.retrieval.index import Lists

# The moments at which "now" is asked. Each may count much of the log again.
USERS_PER_MOMENT = 10
MIN_MOMENTS = 10
MAX_MOMENTS = 200
EVENTS_TIMES_MOMENTS = 20_000_000


def evaluate(
    model: Model | pd.DataFrame,
    test: Holdout,
    *,
    k: int | Iterable[int] = (10, 50),
    exclude_seen: bool = True,
    diversity: float = 0.0,
    diversify_by: str = "interest",
    when: str | None = None,
    target_events: Kinds = None,
) -> pd.DataFrame:
    """Score a model's list for each user of a holdout, ranked over the whole catalogue.

    A target that the model's catalogue lacks is a miss. Unless the split is by time, "now" is asked
    with the trends as they stood at about each user's last click.

    Args:
        model: A fitted model, or finished lists: a frame of `user_id`, `item_id` and optionally
            `rank` or `score`.
        test: The holdout that `split` returned.
        k: The list length, or several.
        exclude_seen: Take the items of a user's history out of both the list and the targets.
        diversity: As for `recommend`.
        diversify_by: As for `recommend`.
        when: The question to ask. By default "later" if all targets come after all of the history
            and the model was fitted with times, and otherwise "now".
        target_events: Only events of these kinds are targets. By default the model's own. `()`
            stands for all kinds.

    Returns:
        A row for each user, indexed by `user_id`, with `recall@k`, `hit_rate@k`, `ndcg@k` and
        `mrr@k`, and for a `Recommender` the diagnostics of its interests. `attrs` has `when`, the
        catalogue's `coverage`, the `counts` of what was scored and what could not be, and the
        recall on `new_items`, which had features but no clicks.

    Raises:
        ConfigError: If `model` is neither a model nor a frame, or an option is invalid.
        DataError: If the model was trained on any of the targets, the holdout has no user to score,
            or finished lists don't match its ids.
        ModelError: If the model is not fitted.
    """
    depths = checked_depths(k)
    if when is not None:
        require_choice("when", when, WHENS)
    if not isinstance(model, Model) and not is_frame(model):
        raise ConfigError(
            "model must be a Recommender, a baseline or a frame of lists, "
            f"not {type(model).__name__}"
        )
    test = with_targets(test, own_target_events(model) if target_events is None else target_events)
    if not isinstance(model, Model):
        if diversity:
            raise ConfigError("finished lists can't be diversified")
        return _evaluate_lists(model, test, depths, exclude_seen)
    ranker = model.engine
    if when is None:
        when = question_of(test) if ranker.answers(LATER.name) else NOW.name
    request = Request(
        k=depths[-1],
        when=when,
        exclude_seen=exclude_seen,
        diversity=diversity,
        diversify_by=diversify_by,
    )
    history_times = ranker.interactions.clock.read(test.history)
    is_spread_out = not follows_history(test)
    if WHENS[when].is_ranked:
        # The model may remember the targets themselves, which would show in its trend and links.
        # Only a split by time tells which remembered events are not among them.
        is_unknown = is_spread_out or history_times is None
        ranker = as_of(ranker, -np.inf if is_unknown else np.max(history_times).item())
    if isinstance(ranker, Engine) and ranker.interactions.negatives is not None:
        # The model may remember held-out dislikes. The holdout's history has those that count.
        ranker = replace(ranker, interactions=replace(ranker.interactions, negatives=None))
    ranker = ranker.view(when)
    options = request.options(ranker, IdLookup("ignore"))
    interactions = ranker.interactions
    holdout = encode_holdout(interactions, test, exclude_seen)
    trained = count_trained(interactions, holdout)
    if trained:
        raise DataError(
            f"the model was trained on {trained:,} of these {holdout.targets.event_count:,} "
            "targets, so its scores would be too high: fit it on the training part of the same "
            'split, or load the model that `train` scored, with version="tested"'
        )
    if (
        is_spread_out
        and history_times is not None
        and isinstance(ranker, Engine)
        and _follows_trend(ranker, when)
    ):
        lists = _lists_in_their_time(ranker, holdout.query, options)
    else:
        lists = ranker.lists(holdout.query, options)

    scores = score_lists(lists.items, holdout.targets, holdout.query.ids, depths)
    if isinstance(ranker, Engine):
        scores = scores.assign(**diagnose(ranker, holdout.query, lists, depths))
    counts = _counts(test, holdout)
    counts["new_item_targets"] = int((holdout.targets.items >= interactions.catalogue_size).sum())
    counts["trained_targets"] = trained
    coverage = {}
    for depth in depths:
        listed = np.count_nonzero(np.unique(lists.items[:, :depth]) >= 0)
        coverage[f"coverage@{depth}"] = float(listed / interactions.catalogue_size)
    scores.attrs = {
        "coverage": coverage,
        "counts": counts,
        "when": when,
        "new_items": _new_item_recall(interactions, holdout, lists.items, depths),
    }
    return scores


def summarize(scores: pd.DataFrame) -> pd.DataFrame:
    """Average the users' scores.

    Args:
        scores: The result of `evaluate`.

    Returns:
        A row for each column of `scores`, with its `mean` and a 95% interval from `low` to `high`.
        The rows of `coverage@k` have no interval.
    """
    rows = {name: (column.mean(), *_interval(column.dropna())) for name, column in scores.items()}
    for name, value in scores.attrs.get("coverage", {}).items():
        rows[name] = (value, np.nan, np.nan)
    return pd.DataFrame.from_dict(rows, orient="index", columns=["mean", "low", "high"])


def score_lists(
    items: np.ndarray, targets: Sequences, users: np.ndarray, depths: list[int]
) -> pd.DataFrame:
    """Return the metrics of each row of `items` `[lists, k]`, indexed by its user's id."""
    hits = find_hits(items, targets)
    columns = {}
    for depth in depths:
        for name, values in ranking_metrics(hits, targets.lengths, depth).items():
            columns[f"{name}@{depth}"] = values
    return pd.DataFrame(columns, index=pd.Index(users, name="user_id"))


def joined_scores(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Join a model's results of `evaluate` on its users' last click, the one before, and so on."""
    scores = pd.concat(frames)
    last = frames[0].attrs
    counts = pd.DataFrame([frame.attrs["counts"] for frame in frames]).sum().to_dict()
    users = scores.index.nunique()
    returning = last["counts"]["users"] + last["counts"]["users_with_only_repeats"]
    counts |= {
        "users": users,
        "users_without_history": last["counts"]["users_without_history"],
        "users_with_only_repeats": returning - users,
    }
    coverage = pd.DataFrame([frame.attrs["coverage"] for frame in frames]).mean().to_dict()
    new_items = {}
    parts = pd.DataFrame([frame.attrs["new_items"] for frame in frames]).dropna()
    if not parts.empty:
        # Each of these lists has one target, so the lists and the targets weigh the same.
        means = np.average(parts, axis=0, weights=parts["targets"]).tolist()
        new_items = dict(zip(parts, means, strict=True))
        new_items |= parts[["users", "targets"]].sum().astype(int).to_dict()
    scores.attrs = last | {"counts": counts, "coverage": coverage, "new_items": new_items}
    return scores


def checked_depths(k: int | Iterable[int]) -> list[int]:
    """Check one or more list lengths, and return them in ascending order."""
    depths = list(k) if isinstance(k, Iterable) else [k]
    for depth in depths or [0]:
        require_number("k", depth, 1, MAX_K, whole=True)
    return sorted(set(map(int, depths)))


def encode_holdout(interactions: Interactions, test: Holdout, exclude_seen: bool) -> EncodedHoldout:
    """Encode a holdout, and refuse one that leaves no user to score."""
    Switch().check("exclude_seen", exclude_seen)
    holdout = EncodedHoldout.of(interactions, test, exclude_seen)
    if not len(holdout):
        raise DataError(
            "no user has both a history and a target to discover: if all are repeats, "
            "score with repeats on (exclude_seen=False or --repeats)"
        )
    return holdout


def own_target_events(model: object) -> tuple[str, ...]:
    """Return the kinds of event that a model was fitted to predict, or () for all."""
    engine = model.engine if isinstance(model, Model) else None
    return engine.trained.target_events if isinstance(engine, Engine) else ()


def with_targets(test: Holdout, target_events: Kinds) -> Holdout:
    """Return the holdout with only the targets of these kinds."""
    if not isinstance(test, Holdout):
        raise DataError(f"test must be a Holdout, as split returns, not {type(test).__name__}")
    names = [*kinds_of(test.targets)[1], *kinds_of(test.history)[1]]
    try:
        wanted = of_kinds(test.targets, chosen_kinds(target_events, dict.fromkeys(names)))
    except DataError as error:
        raise DataError(f"{error}; target_events=() scores all events") from error
    if not wanted.any():
        raise DataError(
            "no target is of the kinds in target_events: hold out more, or name other kinds"
        )
    return test if wanted.all() else Holdout(test.history, test.targets[wanted])


def as_of(ranker: Ranker, time: float) -> Ranker:
    """Drop the events later than `time` that a model remembers, but has not been trained on."""
    if not isinstance(ranker, Engine) or ranker.ranking is None:
        return ranker
    return ranker.as_of(time)


def _follows_trend(engine: Engine, when: str) -> bool:
    """Tell whether the question is about the moment of a click, at which the trend counts."""
    is_timed = engine.ranking is not None and engine.ranking.has_times
    return is_timed and engine.is_ranked(when) and WHENS[when].has_just_clicked


def _lists_in_their_time(engine: Engine, query: Query, options: Options) -> Lists:
    """Return each user's list with the counts of about the time of their history's last click.

    The trend at the log's end says nothing about someone who left long before. Neighbours in time
    share the counts of the earliest among them.
    """
    assert engine.activity is not None
    last_clicks = query.histories.take(np.arange(len(query)), last=1)
    times = np.full(len(query), engine.interactions.newest)
    times[last_clicks.rows()] = np.minimum(np.asarray(last_clicks.times), times[0])
    affordable = EVENTS_TIMES_MOMENTS // max(engine.interactions.histories.event_count, 1)
    count = max(1, min(len(query) // USERS_PER_MOMENT, max(affordable, MIN_MOMENTS), MAX_MOMENTS))
    groups = np.array_split(np.argsort(times, kind="stable"), count)
    moments = np.array([times[rows[0]] for rows in groups])
    lists = Lists.empty(len(query), options.k)
    for rows, activity in zip(groups, engine.activity.earlier(moments), strict=True):
        lists.put(rows, replace(engine, activity=activity).lists(query.take(rows), options))
    return lists


def _interval(values: pd.Series) -> tuple[float, float]:
    """Return the 95% interval of a mean. Values of the same user count as one observation."""
    if values.index.is_unique:
        return confidence_interval(values.to_numpy())
    return Estimate.of_mean(values).interval()


def _evaluate_lists(
    frame: pd.DataFrame, test: Holdout, depths: list[int], exclude_seen: bool
) -> pd.DataFrame:
    """Do what `evaluate` does, for a frame of finished lists."""
    holdout = encode_holdout(Interactions(), test, exclude_seen)
    items = as_table(encode_lists(frame, holdout), holdout, depths[-1])
    scores = score_lists(items, holdout.targets, holdout.query.ids, depths)
    scores.attrs = {"coverage": {}, "counts": _counts(test, holdout)}
    return scores


def _counts(test: Holdout, holdout: EncodedHoldout) -> dict[str, int]:
    returning = len(test.users())
    return {
        "users": len(holdout),
        "targets": len(holdout.targets.items),
        "users_without_history": test.targets["user_id"].nunique() - returning,
        "users_with_only_repeats": returning - len(holdout),
        "repeat_targets": holdout.repeats,
    }


def _new_item_recall(
    interactions: Interactions, holdout: EncodedHoldout, items: np.ndarray, depths: list[int]
) -> dict[str, float]:
    """Return the recall on targets that are in the catalogue, but had no click to train on."""
    never_clicked = np.flatnonzero(interactions.counts == 0)
    targets = holdout.targets.keep(np.isin(holdout.targets.items, never_clicked))
    rows = np.flatnonzero(targets.lengths)
    if not len(rows):
        return {}
    targets = targets.take(rows)
    scores = score_lists(items[rows], targets, rows, depths)
    recalls = {f"recall@{k}": float(scores[f"recall@{k}"].mean()) for k in depths}
    return {"users": len(rows), "targets": len(targets.items), **recalls}


def count_trained(interactions: Interactions, holdout: EncodedHoldout) -> int:
    """Count the targets that the model was trained on.

    A target may repeat an item of the history. So it counts only if the model learned that user's
    item more often than the history has it.
    """
    rows = np.flatnonzero(holdout.query.users >= 0)
    wanted = holdout.targets.take(rows).keys()

    def occurrences(sequences: Sequences) -> np.ndarray:
        keys = np.sort(sequences.keys())
        return np.searchsorted(keys, wanted, "right") - np.searchsorted(keys, wanted)

    learned = interactions.learned_histories().take(holdout.query.users[rows])
    return int((occurrences(learned) > occurrences(holdout.seen.take(rows))).sum())
