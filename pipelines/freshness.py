"""Measures what `fit` has not seen: frequent updates, new items, and users without clicks."""

import copy
import time
from typing import Any

import numpy as np
import pandas as pd
from common import catalogue, fitted, gain, leave_one_out, load, run_parts, titled, with_margin

import mindrec
from mindrec import Config

NIGHTS = 30
HOURS = 169
CATALOGUE_FACTOR = 10


def nightly(name: str) -> list[dict[str, Any]]:
    """Compare a model that learned its last 30 days one by one with a fresh fit."""
    is_small = name == "small"
    results: dict[str, list[pd.Series]] = {}
    costs = []
    # A hundred users say little, so the small log is generated several times.
    for events in (
        [mindrec.demo_data(users=100, seed=seed).events for seed in range(8)]
        if is_small
        else [load(name).events]
    ):
        train, test = mindrec.split(events, "time")
        times = train["timestamp"]
        days = times // 86_400 if is_small else times.dt.floor("D")
        last = np.sort(days.unique())[-NIGHTS:]
        model, fresh = fitted(Config(), train[days < last[0]]), fitted(Config(), train)
        for day in last:
            started = time.process_time()
            model.update(train[days == day])
            costs.append((time.process_time() - started) / fresh.engine.notes.seconds)
        for label, each in {"updated": model, "fresh": fresh}.items():
            for when in ("later", "vectors"):
                results.setdefault(f"{label} {when}", []).append(
                    mindrec.evaluate(each, test.sample(2000), when=when)["recall@50"]
                )
    scores = {key: pd.concat(parts, ignore_index=True) for key, parts in results.items()}
    return [
        {
            "when": when,
            "fresh fit": scores[f"fresh {when}"].mean(),
            "30 updates": scores[f"updated {when}"].mean(),
        }
        | {
            "difference": gain(scores[f"updated {when}"], scores[f"fresh {when}"]),
            "an update's share of a fit": f"{np.median(costs):.1%}",
        }
        for when in ("later", "vectors")
    ]


def hours_of(times: pd.Series) -> pd.Series:
    """Number the hours of dates, or of times in seconds."""
    if times.dtype.kind == "M":
        times = times.dt.as_unit("s").astype(np.int64)
    return times // 3600


def before_last_hours(train: pd.DataFrame) -> pd.DataFrame:
    """Return the events without the last `HOURS` hours that have any."""
    hours = hours_of(train["timestamp"])
    return train[hours < np.sort(hours.unique())[-HOURS]]


def hourly(name: str) -> list[dict[str, Any]]:
    """Compare a model that learned its last weeks hour by hour with a fresh fit, by Recall@50."""
    events = load(name).events
    train, coming_days = mindrec.split(events, "time")
    older = before_last_hours(train)
    fresh = fitted(Config(), train)
    model = fitted(Config(), older)
    newer = train.drop(older.index)
    started = time.process_time()
    for _, hour in newer.groupby(hours_of(newer["timestamp"])):
        model.update(hour, on_worse="ignore")
    seconds = (time.process_time() - started) / HOURS

    # The next click is each user's last one, where that comes after the training events.
    _, last = mindrec.split(events)
    is_later = last.targets["timestamp"] > train["timestamp"].max()
    next_click = mindrec.Holdout(last.history, last.targets[is_later])
    questions = [
        ("the coming days", coming_days, "later", True),
        ("the coming days, with repeats", coming_days, "later", False),
        ("the coming days", coming_days, "vectors", True),
        ("the next click", next_click, "vectors", True),
    ]
    rows = []
    for label, test, when, exclude_seen in questions:
        updated, refitted = (
            mindrec.evaluate(each, test, k=50, when=when, exclude_seen=exclude_seen)["recall@50"]
            for each in (model, fresh)
        )
        rows.append(
            {
                "targets": label,
                "when": when,
                "fresh fit": refitted.mean(),
                f"{HOURS} updates": updated.mean(),
                "difference": gain(updated, refitted),
                "seconds an update": seconds,
            }
        )
    return rows


def new_items(name: str) -> list[dict[str, Any]]:
    """Score the items that are first clicked after the cut, which have only their titles."""
    data = load(name)
    train, test = mindrec.split(data.events, "time", fraction=0.2)
    titles = titled(name)
    model = fitted(Config(), train, None, titles)
    test = test.sample(2000)
    new = titles[~titles["item_id"].isin(train["item_id"])]
    wanted = test.targets[test.targets["item_id"].isin(new["item_id"])]
    asked = mindrec.Holdout(test.history, wanted)
    among_new = mindrec.evaluate(
        model.recommend(asked.users().ids, k=10, candidates=new["item_id"]), asked, k=10
    )
    row = {
        "new items": len(new),
        "users": len(among_new),
        "Recall@10 among them": with_margin(among_new["recall@10"]),
        "chance": 10 / len(new),
    }
    for when in ("vectors", "later"):
        row[f"Recall@50 among all, {when}"] = mindrec.evaluate(model, test, when=when).attrs[
            "new_items"
        ]["recall@50"]
    return [row]


def flooding(name: str) -> list[dict[str, Any]]:
    """Make the catalogue ten times as large, with never-clicked copies of the items."""
    data = load(name)
    train, valid, test = leave_one_out(data.events)
    first_free = catalogue(name)["item_id"].max() + 1
    copies = pd.concat([data.items] * (CATALOGUE_FACTOR - 1), ignore_index=True)
    copies["item_id"] = first_free + copies.index
    plain = fitted(Config(), train, valid, data.items, data.users)
    models = {
        "as clicked": plain,
        "ten times, in `fit`": fitted(
            Config(), train, valid, pd.concat([data.items, copies]), data.users
        ),
        "ten times, by `update`": copy.deepcopy(plain).update(item_features=copies),
    }
    sample = test.sample(1000).history
    rows = []
    for label, model in models.items():
        hits = with_margin(mindrec.evaluate(model, test)["hit_rate@10"])
        share = (model.recommend(history=sample)["item_id"] >= first_free).mean()
        rows.append(
            {"catalogue": label, "HR@10": hits, "never-clicked in the top 10": f"{share:.1%}"}
        )
    return rows


def profiles(name: str) -> list[dict[str, Any]]:
    """Leave a third of the users out of training, and recommend from their profiles alone."""
    data = load(name)
    is_new = data.events["user_id"].isin(data.events["user_id"].unique()[::3])
    model = fitted(Config(), data.events[~is_new], None, data.items, data.users)
    clicks = data.events[is_new]
    users = clicks["user_id"].unique()
    lists = {
        "profile": model.recommend(users, k=50),
        "no profile": model.recommend([-1], k=50, on_unknown="ignore"),
        "Popular": mindrec.Popular()
        .fit(data.events[~is_new])
        .recommend([-1], k=50, on_unknown="ignore"),
    }
    sizes = clicks.groupby("user_id").size()
    recalls = {}
    for label, listed in lists.items():
        hits = clicks.merge(listed[["user_id", "item_id"] if label == "profile" else ["item_id"]])
        recalls[label] = hits.groupby("user_id").size().reindex(sizes.index, fill_value=0) / sizes
    row = {"users": len(users)} | {label: with_margin(values) for label, values in recalls.items()}
    return [row | {"over Popular": gain(recalls["profile"], recalls["Popular"])}]


if __name__ == "__main__":
    run_parts(
        __doc__,
        {
            "nightly": nightly,
            "hourly": hourly,
            "new-items": new_items,
            "flooding": flooding,
            "profiles": profiles,
        },
        {
            "nightly": ["shop", "small"],
            "hourly": ["shop", "deskdrop"],
            "new-items": ["shop"],
            "flooding": ["ml-100k"],
            "profiles": ["ml-100k"],
        },
    )
