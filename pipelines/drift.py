"""When a server should train from scratch: after how many updates, and for the first time."""

import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import fitted, gain, load, run_parts

import mindrec
from mindrec import Config
from mindrec.engine import Engine
from mindrec.storage.model_files import Stored
from mindrec.storage.saving import save_model
from mindrec.storage.unsaved import Unsaved
from mindrec.updates.retraining import refitted
from mindrec.updates.untrained import untrained_engine

UPDATED_SHARES = (0.25, 0.5, 0.75, 0.9)
UPDATE_SHARE = 0.05  # of the log, in each update
MAX_EVENTS = 130_000  # of a larger log, a sample of the users is taken
FIRST_EVENTS = (500, 2000, 8000)
REPLAYED_EVENTS = 3000
CLICKS = 400


def validation_split(name: str) -> tuple[pd.DataFrame, mindrec.Holdout, mindrec.Holdout]:
    """Return training events, the coming days and the next clicks, without the newest tenth."""
    events = load(name).events
    users = np.random.default_rng(0).permutation(events["user_id"].unique())
    users = users[: int(len(users) * MAX_EVENTS / len(events))]
    events, _ = mindrec.split(events[events["user_id"].isin(users)], "time")
    train, coming_days = mindrec.split(events, "time")
    _, last = mindrec.split(events)
    is_later = last.targets["timestamp"] > train["timestamp"].max()
    next_clicks = mindrec.Holdout(last.history, last.targets[is_later])
    return train.sort_values("timestamp", kind="stable"), coming_days, next_clicks


def updates(name: str) -> list[dict[str, Any]]:
    """Compare a fresh fit with models that learned the newest part of the same log by updates."""
    train, coming_days, next_clicks = validation_split(name)
    tests = {"later": coming_days, "vectors": coming_days, "now": next_clicks}

    def scores(model: mindrec.Recommender) -> dict[str, pd.Series]:
        return {
            when: mindrec.evaluate(model, test, k=50, when=when)["recall@50"]
            for when, test in tests.items()
        }

    fresh = scores(fitted(Config(), train))
    rows = [{"learned by updates": "0%"} | {when: f"{fresh[when].mean():.3f}" for when in tests}]
    for share in UPDATED_SHARES:
        bounds = np.linspace(1 - share, 1, round(share / UPDATE_SHARE) + 1)
        first, *later = np.split(np.arange(len(train)), (bounds[:-1] * len(train)).astype(int))
        model = fitted(Config(), train.iloc[first])
        for part in later:
            model.update(train.iloc[part], on_worse="ignore")
        gains = {when: gain(recalls, fresh[when]) for when, recalls in scores(model).items()}
        rows.append({"learned by updates": f"{share:.0%}"} | gains)
    return rows


def model_of(engine: Engine) -> mindrec.Recommender:
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, Stored(engine, Config(), "auto"), Unsaved())
        return mindrec.Recommender.load(folder)


def first_training(name: str) -> list[dict[str, Any]]:
    """Compare the untrained model with its first training, on the clicks that follow."""
    data = load(name)
    events = data.events.sort_values("timestamp", kind="stable")
    if events["timestamp"].dtype.kind != "M":
        events["timestamp"] = pd.to_datetime(events["timestamp"], unit="s")
    rows = []
    for size in FIRST_EVENTS:
        period = events[: size + REPLAYED_EVENTS]
        first = period[period["timestamp"] < period["timestamp"].iloc[size]]
        items = period[["item_id"]].drop_duplicates() if data.items is None else data.items
        engine = untrained_engine(items)
        start = replace(engine.interactions, newest=first["timestamp"].min().value)
        untrained = model_of(engine.with_interactions(start)).remember(first)
        trained = model_of(refitted(untrained.engine, Config(), torch.device("cpu")))
        models = {"trained": trained, "untrained": untrained}
        replayed = mindrec.replay(models, period.drop(first.index), by="click", visits=CLICKS)
        recalls = replayed[replayed["metric"] == "recall@10"]
        rows.append(
            {"first events": size}
            | dict(zip(recalls["model"], recalls["mean"], strict=True))
            | {"difference": "{:+.3f} ({:+.3f} to {:+.3f})".format(*recalls.iloc[1, -3:])}
        )
    return rows


if __name__ == "__main__":
    run_parts(
        __doc__,
        {"updates": updates, "first-training": first_training},
        {"updates": ["shop", "deskdrop"], "first-training": ["shop", "deskdrop"]},
    )
