"""What one event from a device with a fast clock costs everyone's live lists, by each route."""

import copy
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import run_parts
from fastapi.testclient import TestClient
from live import cut

import mindrec
from mindrec.serving.app import create_app
from mindrec.serving.live_model import LiveModel

HOURS_AHEAD = (0, 1, 9, 23)
LISTS = 600
PAUSE = 1800  # seconds; it ends a visit


def by_remember(model: mindrec.Recommender, event: pd.DataFrame) -> mindrec.Recommender:
    return copy.copy(model).remember(event)


def by_update(model: mindrec.Recommender, event: pd.DataFrame) -> mindrec.Recommender:
    return copy.copy(model).update(event)


def by_server(model: mindrec.Recommender, event: pd.DataFrame) -> mindrec.Recommender:
    body = event.rename(columns={"user_id": "user", "item_id": "item"}).to_dict("records")
    with tempfile.TemporaryDirectory() as name:
        copy.copy(model).save(name)
        live = LiveModel(Path(name), mindrec.Recommender.load)
        with TestClient(create_app(live, None, events=True)) as client:
            client.post("/events", json={"events": body}).raise_for_status()
        return mindrec.Recommender.load(name)


def visits_of(later: pd.DataFrame, known: pd.Series) -> list[pd.DataFrame]:
    """Return a sample of the visits of known users, in the order in which they began."""
    events = later[later["user_id"].isin(known)].sort_values(["user_id", "timestamp"])
    begins = events["user_id"].diff().ne(0) | events["timestamp"].diff().ge(PAUSE)
    visits = [visit for _, visit in events.groupby(begins.cumsum())]
    sample = np.random.default_rng(0).permutation(len(visits))[:LISTS]
    return sorted((visits[place] for place in sample), key=lambda visit: visit["timestamp"].min())


def recall(model: mindrec.Recommender, later: pd.DataFrame, visits: list[pd.DataFrame]) -> float:
    """Return the mean Recall@10 at the start of each visit, when all earlier events are known."""
    heard = 0
    recalls = []
    for visit in visits:
        end = later["timestamp"].searchsorted(visit["timestamp"].min())
        model.remember(later[heard:end])
        heard = end
        listed = model.recommend(visit["user_id"][:1], when="live", exclude_seen=False)
        recalls.append(visit["item_id"].drop_duplicates().isin(listed["item_id"]).mean())
    return float(np.mean(recalls))


def losses(name: str) -> list[dict[str, Any]]:
    """Recall@10 on the newest tenth of a log in Unix seconds, after one event hours ahead of it."""
    model, train, later = cut(name)
    later = later.sort_values("timestamp", kind="stable")
    visits = visits_of(later, train["user_id"])
    last = train.nlargest(1, "timestamp")[["user_id", "item_id", "timestamp"]]
    rows = []
    for route in (by_remember, by_update, by_server):
        row: dict[str, Any] = {"route": route.__name__.removeprefix("by_")}
        for hours in HOURS_AHEAD:
            event = last.assign(timestamp=last["timestamp"] + 1 + 3600 * hours)
            with warnings.catch_warnings(action="ignore"):
                row[f"{hours} h"] = recall(route(model, event), later, visits)
        rows.append(row)
    return rows


if __name__ == "__main__":
    run_parts(__doc__, {"losses": losses}, {"losses": ["ebnerd"]})
