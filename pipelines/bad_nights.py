"""Measures the check of an update: its alarms on ordinary and on spoiled nights, and its cost."""

import copy
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from common import fitted, load, run_parts
from freshness import before_last_hours, hours_of

import mindrec
from mindrec.models import recommender
from mindrec.training.check import checked_update

NIGHTS = 30
SPOILED_EVERY = 15  # nights
FAKE_USERS = 400
RARE_ITEMS = 20
FLOOD_EVENTS = 5000


def spoiled(past: pd.DataFrame, today: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each fault's name, and today's events with that fault."""
    rare = past["item_id"].value_counts().index[-RARE_ITEMS:]
    fake_users = pd.Series(10**9 + np.arange(FAKE_USERS)).astype(today["user_id"].dtype)

    def with_events(users: Any, count: int) -> pd.DataFrame:
        added = today.sample(count, replace=True, random_state=0)
        return pd.concat([today, added.assign(user_id=users, item_id=np.resize(rare, count))])

    burst = fake_users.repeat(RARE_ITEMS).to_numpy()
    yield "a burst of fake users", with_events(burst, len(burst))
    yield "one user's flood", with_events(today["user_id"].iloc[0], FLOOD_EVENTS)
    yield "swapped columns", today.rename(columns={"user_id": "item_id", "item_id": "user_id"})


def night(model: mindrec.Recommender, events: pd.DataFrame) -> dict[str, Any]:
    """Update the model unless the check objects. Return the result, with the processor times."""
    seconds = {}

    def timed_check(*arguments: Any) -> Any:
        seconds["check"] = -time.process_time()
        try:
            return checked_update(*arguments)
        finally:
            seconds["check"] += time.process_time()

    started = time.process_time()
    with mock.patch.object(recommender, "checked_update", timed_check):
        try:
            check: dict[str, Any] = {
                **(model.update(events, on_worse="raise").engine.notes.check or {})
            }
        except mindrec.UpdateRefusedError as error:
            check = error.check
    seconds["rest"] = time.process_time() - started - seconds["check"]
    return check | seconds


def nights_after(
    model: mindrec.Recommender, older: pd.DataFrame, newer: pd.DataFrame
) -> list[dict[str, Any]]:
    """Update a model of `older` with the days of `newer`, and try spoiled copies of some."""
    results = []
    days = list(newer.groupby(hours_of(newer["timestamp"]) // 24))[:NIGHTS]
    for number, (_, today) in enumerate(days):
        if number % SPOILED_EVERY == 1:
            for fault, events in spoiled(older, today):
                results.append({"night": fault} | night(copy.copy(model), events))
        results.append({"night": "ordinary"} | night(model, today))
    rows = []
    for label, group in pd.DataFrame(results).groupby("night", sort=False):
        change = group["after"] / group["before"] - 1
        rows.append(
            {
                "night": label,
                "nights": len(group),
                "refused": (group["verdict"] == "worse").sum(),
                "unchecked": (group["verdict"] == "unchecked").sum(),
                "change in next-click NDCG@10": f"{change.min():+.0%} to {change.max():+.0%}",
                "time added": f"{group['check'].sum() / group['rest'].sum():.0%}",
                "at most": f"{(group['check'] / group['rest']).max():.0%}",
            }
        )
    return rows


def nights(name: str) -> list[dict[str, Any]]:
    """Start from the model that freshness.py updates hourly."""
    events = load(name).events
    older = before_last_hours(mindrec.split(events, "time")[0])
    return nights_after(fitted(mindrec.Config(), older), older, events.drop(older.index))


if __name__ == "__main__":
    run_parts(__doc__, {"nights": nights}, {"nights": ["deskdrop", "shop"]})
