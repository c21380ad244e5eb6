"""Lists for the newest tenth of a log: against baselines, by term, by kind, and from a cart."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from common import TIME_UNITS, fitted, gain, load, run_parts, with_margin
from scipy import sparse

import mindrec
from mindrec import Config
from mindrec.data.batch import Events
from mindrec.data.sequences import LEARNED
from mindrec.ranking.targets import coming_days
from mindrec.ranking.weights import Weights, fallback_weights
from mindrec.ranking.whens import LATER
from mindrec.training.ranking_examples import fitting_data
from mindrec.training.ranking_fit import RankingSplit
from mindrec.training.ranking_weights import fit_question

USERS = 8000
MODES = {"new items": True, "with repeats": False}
TARGET_KINDS = {"taobao": "purchase", "deskdrop": "like"}
CART = 3


def cut(name: str, kind: str | None = None) -> tuple[pd.DataFrame, mindrec.Holdout]:
    train, test = mindrec.split(load(name).events, "time", target_events=kind)
    return train, test.sample(USERS)


def recall(model: Any, test: mindrec.Holdout, exclude_seen: bool, **options: Any) -> pd.Series:
    return mindrec.evaluate(model, test, k=50, exclude_seen=exclude_seen, **options)["recall@50"]


def headline(name: str) -> list[dict[str, Any]]:
    """Recall at 10 and 50 beside that of each tuned baseline."""
    train, test = cut(name)
    model = fitted(Config(), train, time_unit=TIME_UNITS.get(name))
    rows = []
    for mode, exclude_seen in MODES.items():
        evaluate = partial(mindrec.evaluate, test=test, k=[10, 50], exclude_seen=exclude_seen)
        baselines = mindrec.tuned_baselines(
            train, "time", exclude_seen=exclude_seen, whole_catalogue=True
        ).values()
        scores = {type(baseline).__name__: evaluate(baseline) for baseline in baselines}
        ours = evaluate(model)
        for metric in ("recall@10", "recall@50"):
            theirs = {label: frame[metric] for label, frame in scores.items()}
            row = {"targets": mode, "metric": metric, "users": len(ours)}
            row |= {label: f"{values.mean():.4f}" for label, values in theirs.items()}
            row["mindrec"] = with_margin(ours[metric], 4)
            row["over the best"] = gain(ours[metric], max(theirs.values(), key=pd.Series.mean))
            row["fit s"] = round(model.engine.notes.seconds)
            rows.append(row)
    return rows


class Reweighted(mindrec.Recommender):
    """A model with other weights for "later"."""

    def __init__(self, model: mindrec.Recommender, weights: Weights) -> None:
        super().__init__()
        ranking = model.engine.signals.ranking
        ranking = replace(ranking, weights=ranking.weights | {"later": weights})
        self._engine = replace(model.engine, ranking=ranking)


def ablation(name: str) -> list[dict[str, Any]]:
    """Recall@50 without each term. The other weights are fitted again, with an older model."""
    train, test = cut(name)
    unit = TIME_UNITS.get(name)
    model = fitted(Config(), train, time_unit=unit)
    older = fitted(Config(), mindrec.split(train, "time")[0], time_unit=unit).engine
    log = older.interactions.merge(Events.of_frame(train)).interactions
    split = RankingSplit.after(log, log.histories.marked(LEARNED), np.zeros(0))
    older = older.with_interactions(split.past)
    period = split.period(older, seed=0)
    data = fitting_data(older, period, LATER, coming_days(period))

    def row(label: str, each: mindrec.Recommender, when: str = "later") -> dict[str, Any]:
        recalls = {mode: recall(each, test, seen, when=when).mean() for mode, seen in MODES.items()}
        return {"ranking": label} | recalls

    rows = []
    for term in ("", "interest", "trend", "repeat", "together"):
        weights = fit_question(LATER, data, fallback_weights()[LATER.name], {}, term)
        rows.append(row(f"without `{term}`" if term else "all terms", Reweighted(model, weights)))
    return [*rows, row('`when="vectors"`', model, "vectors")]


def new_items(name: str) -> list[dict[str, Any]]:
    """Recall@50 with and without a catalogue that says when each item was published.

    No public log has that, so an item's first event, less a day, stands in for it. The catalogue
    has the items that are published by the cut, of which the newest have no event yet.
    """
    events = load(name).events
    train, test = cut(name)
    day = pd.Timedelta(days=1) if events["timestamp"].dtype.kind == "M" else 86_400
    published = (events.groupby("item_id")["timestamp"].min() - day).rename("published")
    items = published[published <= train["timestamp"].max()].reset_index()
    targets = test.targets[test.targets["item_id"].isin(items["item_id"])]
    only_new = mindrec.Holdout(test.history, targets[~targets["item_id"].isin(train["item_id"])])
    rows = []
    for label, catalogue in (("none", None), ("with `published`", items)):
        model = fitted(Config(), train, items=catalogue, time_unit=TIME_UNITS.get(name))
        row = {"catalogue": label, "all targets": with_margin(recall(model, test, True), 4)}
        rows.append(row | {"never-clicked targets": with_margin(recall(model, only_new, True), 4)})
    return rows


def kinds(name: str) -> list[dict[str, Any]]:
    """Recall@50 with repeats for one kind of event, for the users who had that kind before."""
    kind = TARGET_KINDS[name]
    train, test = mindrec.split(load(name).events, "time", target_events=kind)
    alone = train[train["event"] == kind]
    test = mindrec.Holdout(
        test.history[test.history["user_id"].isin(alone["user_id"])], test.targets
    ).sample(USERS)
    ours = recall(fitted(Config(), train, target_events=kind), test, False)
    narrow = mindrec.Holdout(test.history[test.history["event"] == kind], test.targets)
    theirs = recall(fitted(Config(), alone), narrow, False)
    return [
        {
            "kind": kind,
            "users": len(ours),
            "that kind alone": theirs.mean(),
            "all kinds": ours.mean(),
            "gain": gain(ours, theirs),
        }
    ]


def carts(name: str) -> list[dict[str, Any]]:
    """Recall@50 of the rest of each test basket of five or more, from three of its items."""
    train, test = cut(name)
    later = test.targets.drop_duplicates(["user_id", "timestamp", "item_id"]).sample(
        frac=1, random_state=0
    )
    later = later[later["item_id"].isin(train["item_id"])]
    baskets = later.groupby(["user_id", "timestamp"])
    later = later.assign(user_id=-1 - baskets.ngroup(), place=baskets.cumcount())[
        baskets.transform("size") >= CART + 2
    ]
    later = later[["user_id", "item_id", "place"]]
    holdout = mindrec.Holdout(later[later["place"] < CART], later[later["place"] >= CART])
    ours = recall(fitted(Config(), train), holdout, True)
    row: dict[str, Any] = {"baskets": len(ours), "mindrec": with_margin(ours)}
    for label, power in {"co-occurrence counts": 0.0, "their cosines": 0.5}.items():
        theirs = recall(co_occurring(train, holdout.history, power), holdout, True)
        row |= {label: f"{theirs.mean():.3f}", f"over {label}": gain(ours, theirs)}
    return [row]


def co_occurring(train: pd.DataFrame, carts: pd.DataFrame, power: float) -> pd.DataFrame:
    """Return each cart's best items by shared baskets, over their own counts to some power."""
    items, ids = pd.factorize(train["item_id"])
    held = sparse.csr_array(
        (np.ones(len(train)), (train.groupby(["user_id", "timestamp"]).ngroup(), items))
    ).sign()
    held = held @ sparse.diags_array(held.sum(axis=0) ** -power)
    rows, owners = pd.factorize(carts["user_id"])
    asked = sparse.csr_array(
        (np.ones(len(carts)), (rows, ids.get_indexer(carts["item_id"]))), (len(owners), len(ids))
    )
    scores = (asked @ (held.T @ held)).toarray()
    scores[asked.nonzero()] = -1
    return pd.DataFrame(
        {"user_id": owners.repeat(50), "item_id": ids[np.argsort(-scores)[:, :50].ravel()]}
    )


def audiences(name: str) -> list[dict[str, Any]]:
    """The share of an item's buyers within its audience of 200, for 300 items with 10 buyers."""
    train, test = mindrec.split(load(name).events, "time")
    model = fitted(Config(), train)
    size = 200
    rows = []
    had = train[["item_id", "user_id"]].drop_duplicates()
    recent = mindrec.split(train, "time")[1].targets
    for mode, exclude_seen in MODES.items():
        buyers = test.targets[["item_id", "user_id"]].drop_duplicates()
        buyers = buyers[
            buyers["user_id"].isin(train["user_id"]) & buyers["item_id"].isin(train["item_id"])
        ]
        buyers = without(buyers, had) if exclude_seen else buyers
        counts = buyers["item_id"].value_counts()
        items = counts[counts >= 10].sample(300, random_state=0).index.to_frame(index=False)
        lists = {"mindrec": model.audience(items["item_id"], k=size, exclude_seen=exclude_seen)}
        for label, events in {"most active": train, "most active lately": recent}.items():
            everyone = items.merge(
                events["user_id"].value_counts().index.to_frame(index=False), how="cross"
            )
            lists[label] = (
                (without(everyone, had) if exclude_seen else everyone).groupby("item_id").head(size)
            )
        reached = {
            label: each.merge(buyers)["item_id"].value_counts() for label, each in lists.items()
        }
        shares = {
            label: (hits / counts).reindex(items["item_id"]).fillna(0)
            for label, hits in reached.items()
        }
        rows.append(
            {"buyers": mode} | {label: with_margin(share) for label, share in shares.items()}
        )
    return rows


def without(pairs: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    return pairs[
        (pairs.merge(others, how="left", indicator=True)["_merge"] == "left_only").to_numpy()
    ]


if __name__ == "__main__":
    logs = ["shop", "deskdrop", "taobao"]
    run_parts(
        __doc__,
        {
            "headline": headline,
            "ablation": ablation,
            "new-items": new_items,
            "kinds": kinds,
            "carts": carts,
            "audiences": audiences,
        },
        {
            "headline": [*logs, "foursquare", "dunnhumby"],
            "ablation": logs,
            "new-items": ["deskdrop"],
            "kinds": list(TARGET_KINDS),
            "carts": ["shop"],
            "audiences": ["shop"],
        },
    )
