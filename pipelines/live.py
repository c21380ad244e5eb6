"""Live lists on the newest tenth of a log, replayed visit by visit, and what they cost."""

import copy
import time
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from common import TIME_UNITS, cpu_seconds, data_path, fitted, load, run_parts, with_margin
from scale import generate
from sklearn.metrics import roc_auc_score

import mindrec
from mindrec import Config
from mindrec.data.batch import Events
from mindrec.data.impressions import merge_impressions
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED
from mindrec.ranking.pairs import top_places
from mindrec.ranking.regression import Choices
from mindrec.ranking.targets import visits
from mindrec.ranking.weights import Weights, fallback_weights
from mindrec.ranking.whens import LIVE, When
from mindrec.training.ranking_examples import FittingData, fitting_data
from mindrec.training.ranking_fit import RankingSplit
from mindrec.training.ranking_weights import fit_question

LOGS = ["deskdrop", "ebnerd", "foursquare", "shop"]
MODES = {"new items": True, "with repeats": False}
VISITS = 1500
# The features that each row of the ablation leaves out.
ABLATIONS = {
    "nothing": "",
    "the capsules": "interest.best",
    "`interest`": "interest",
    "`trend`'s counts": r"trend.(faint_)?\d",
    "`trend`'s age": "trend.new",
    "`together`": "together",
    "`repeat`, but for its constant": r"repeat\.(?!own)",
}
SHOWN_LISTS = 2000
LARGE_CATALOGUE = 1_000_000


def cut(name: str) -> tuple[mindrec.Recommender, pd.DataFrame, pd.DataFrame]:
    """Return a model of a log's older events, those events, and the newest tenth."""
    events = load(name).events
    train, _ = mindrec.split(events, "time")
    later = events[events["timestamp"] > train["timestamp"].max()]
    return fitted(Config(), train, time_unit=TIME_UNITS.get(name)), train, later


def headline(name: str) -> list[dict[str, Any]]:
    """Recall@10 against the tuned live baseline. Neither model is trained during the replay."""
    model, train, later = cut(name)
    rival = mindrec.LiveTrending(time_unit=TIME_UNITS.get(name)).fit(train)
    rows = []
    for mode, exclude_seen in MODES.items():
        models: dict[str, Any] = {"mindrec": model, "LiveTrending": rival}
        result = mindrec.replay(models, later, exclude_seen=exclude_seen, visits=VISITS)
        recall = result[result["metric"] == "recall@10"]
        rows += [{"targets": mode, **row.to_dict()} for _, row in recall.iterrows()]
    return rows


def terms(name: str) -> list[dict[str, Any]]:
    """Recall@10 without each term, at the start of visits and in their middle."""
    model, _, later = cut(name)
    log = model.engine.interactions.merge(Events.of_frame(later)).interactions
    split = RankingSplit.after(log, log.histories.marked(LEARNED), np.zeros(0))
    engine = model.engine.with_interactions(split.past)
    period = split.period(engine, seed=0)
    return ablated(LIVE, fitting_data(engine, period, LIVE, visits(period)), ABLATIONS)


def ablated(when: When, examples: FittingData, ablations: dict[str, str]) -> list[dict[str, Any]]:
    """Recall@10 without some columns, among the few hundred candidates that the fit would use.

    Each half of the examples is scored with weights fitted on the other. Only targets that someone
    had clicked before count, so the figures are higher than a replay's.
    """
    unseen, own, item_columns = examples
    start = fallback_weights().get(when.name, Weights({}, {}))

    def half(choices: Choices, is_second: bool) -> Choices:
        return choices.keep((choices.pairs.rows() >= len(choices.pairs) / 2) == is_second)

    rows = []
    for label, pattern in ablations.items():
        recalls: dict[str, list[float]] = {mode: [] for mode in MODES}
        for is_second in (False, True):
            data = FittingData(half(unseen, not is_second), half(own, not is_second), item_columns)
            weights = fit_question(when, data, start, {}, pattern).personal
            scored = half(unseen, is_second)
            recalls["new items"] += recalls_of(scored, weights)
            recalls["with repeats"] += recalls_of(scored.beside(half(own, is_second)), weights)
        cells = {mode: with_margin(pd.Series(values)) for mode, values in recalls.items()}
        rows.append({"without": label} | cells)
    return rows


def recalls_of(choices: Choices, weights: dict[str, float]) -> list[float]:
    """Return Recall@10 for each example that has a target."""
    is_listed = np.zeros(len(choices.shares), bool)
    is_listed[top_places(choices.pairs, choices.columns.weighted(weights), 10)[0]] = True
    totals = choices.totals(choices.shares)
    hits = choices.totals(choices.shares * is_listed)
    return (hits[totals > 0] / totals[totals > 0]).tolist()


def impressions(name: str) -> list[dict[str, Any]]:
    """The AUC within shown lists on the week's last three days, from what came before each."""
    events = load(name).events.sort_values("timestamp", kind="stable")
    shown = pd.read_csv(data_path(f"{name}/impressions.csv.gz"))
    shown = shown.sort_values("timestamp", kind="stable")
    start = shown["timestamp"].min() + 4 * 86_400
    model = fitted(
        Config(), events[events["timestamp"] < start], impressions=shown[shown["timestamp"] < start]
    )
    later = shown[shown["timestamp"] >= start]
    clicks = later.groupby("impression_id")["click"].mean()
    sampled = clicks[clicks.between(0, 1, "neither")].sample(SHOWN_LISTS, random_state=0).index
    aucs: dict[str, list[float]] = {"shown": [], "live": []}
    for _, rows in later[later["impression_id"].isin(sampled)].groupby("impression_id", sort=False):
        now = rows["timestamp"].iloc[0]
        model.remember(during(events, start, now), impressions=during(later, start, now))
        start = now
        for when, values in aucs.items():
            scores = model.score(rows[["user_id", "item_id"]], when=when, on_unknown="ignore")
            # Nothing is known yet of an item that is shown for the first time.
            known = scores["score"].fillna(scores["score"].mean()).fillna(0)
            values.append(roc_auc_score(rows["click"], known))
    return [{"when": when, "AUC": with_margin(pd.Series(values))} for when, values in aucs.items()]


def during(frame: pd.DataFrame, start: int, end: int) -> pd.DataFrame:
    """Return the rows of a sorted frame from `start` until just before `end`."""
    return frame.iloc[slice(*frame["timestamp"].searchsorted([start, end]))]


def impression_memory(name: str) -> list[dict[str, Any]]:
    """What a model keeps of ten times the impressions: those of ten copies of every user."""

    def copied(frame: pd.DataFrame) -> pd.DataFrame:
        return pd.concat([frame.assign(user_id=10 * frame["user_id"] + n) for n in range(10)])

    shown = pd.read_csv(data_path(f"{name}/impressions.csv.gz"))
    log = Interactions.of(copied(shown[shown["click"] == 1]))
    shown = copied(shown)
    started = time.process_time()
    kept = merge_impressions(log, Events.of_impressions(shown)).interactions.impressions
    seconds = time.process_time() - started
    assert kept is not None
    size = sum(column.nbytes for column in (*kept.columns, kept.offsets) if column is not None)
    return [{"given": len(shown), "kept": kept.event_count, "MB": size / 1e6, "merge s": seconds}]


def stability(name: str) -> list[dict[str, Any]]:
    """How much of the top 10 of a list of 1,000 a list of 10 holds."""
    model, train, later = cut(name)
    users = later["user_id"][later["user_id"].isin(train["user_id"])].drop_duplicates()
    users = users.sample(min(500, len(users)), random_state=0)
    rows = []
    for when in ("now", "live", "later"):
        row: dict[str, Any] = {"when": when}
        for mode, exclude_seen in MODES.items():
            ask = partial(model.recommend, users, when=when, exclude_seen=exclude_seen)
            top = ask(k=1000).query("rank <= 10")
            row[mode] = len(top.merge(ask(k=10), on=["user_id", "item_id"])) / len(top)
        rows.append(row)
    return rows


def cost(name: str) -> list[dict[str, Any]]:
    """CPU milliseconds for one user's list and for one event, with new items waiting."""
    if name == "million":
        events = generate(2 * LARGE_CATALOGUE, LARGE_CATALOGUE)
        events = events.sort_values("timestamp", kind="stable")
        # The network's quality hardly matters here, so it is barely trained.
        model = fitted(Config(time_budget=20), events[:-5000])
        later = events[-5000:]
    else:
        model, _, later = cut(name)
    model = copy.copy(model).remember(later[:-200])
    users = later["user_id"].unique()[:200]
    row = {}
    for when in ("now", "later", "live"):
        ask = partial(model.recommend, when=when, on_unknown="ignore")
        ask(users[:1])
        row[when] = 1000 * np.median([cpu_seconds(partial(ask, [user])) for user in users])
    row["live / later"] = row["live"] / row["later"]
    remembering, asking = [], []
    for place, user in enumerate(users):
        remembering.append(cpu_seconds(partial(model.remember, later[-200:][place : place + 1])))
        asking.append(cpu_seconds(partial(ask, [user])))
    row["an event"] = 1000 * np.mean(remembering)
    row["the first live list after it"] = 1000 * np.mean(asking)
    return [row]


if __name__ == "__main__":
    run_parts(
        __doc__,
        {
            "headline": headline,
            "terms": terms,
            "impressions": impressions,
            "impression-memory": impression_memory,
            "stability": stability,
            "cost": cost,
        },
        {
            "headline": LOGS,
            "terms": LOGS,
            "impressions": ["ebnerd"],
            "impression-memory": ["ebnerd"],
            "stability": [*LOGS, "taobao"],
            "cost": ["shop", "million"],
        },
    )
