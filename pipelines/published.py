"""Accuracy on papers' own splits and protocols, to set beside their figures.

In both parts the test users are not trained on, the whole catalogue is ranked, and seen items may
be listed.

`table` has the splits of SimRec (Liu et al., WSDM 2024), and ComiRec's protocol: the last 20 clicks
of the first 80% of a user's sequence are the history, and the rest are the targets.

`sessions` has the anonymous sessions of SR-GNN (Wu et al., AAAI 2019) and its successors: every
prefix of a test session is a history, and the click that follows it is the target.
"""

from typing import Any

import numpy as np
import pandas as pd
from common import data_path, fitted, run_parts, with_margin

import mindrec
from mindrec import Config
from mindrec.data.splits import HISTORY_SHARE

SEEDS = (0, 1, 2)
HISTORY = 20
K = 20
# The default's loss and regularisation. None lets `fit` choose, as it does by default.
OUR_LOSS = {
    "attention": "calibrated",
    "similarity": "cosine",
    "balance": None,
    "dropout": None,
    "mask_seen": None,
    "negatives": None,
    "learning_rate": None,
}
# For each row, a preset and the changes to it.
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "the default": ("default", {}),
    "the default with one interest": ("default", {"interests": 1}),
    "`paper` with the default's loss": ("paper", OUR_LOSS),
    "`paper`": ("paper", {}),
    "`comirec-sa`": ("comirec-sa", {}),
    "`comirec-dr`": ("comirec-dr", {}),
}


def read_parts(folder: str) -> dict[str, pd.DataFrame]:
    """Return the events of each part of a published split, by its name."""
    events = pd.read_csv(data_path(f"{folder}/events.csv.gz"))
    events = events.sort_values(["user_id", "position"])
    # The files number the items by popularity or by first click, which would leak through any tie.
    shuffled = np.random.default_rng(0).permutation(events["item_id"].max() + 1)
    events["item_id"] = shuffled[events["item_id"]]
    return {str(name): rows[["user_id", "item_id"]] for name, rows in events.groupby("split")}


def splits(name: str) -> tuple[pd.DataFrame, mindrec.Holdout, mindrec.Holdout]:
    """Return the training events, validation and test."""
    parts = read_parts(f"simrec-{name}")
    return parts["train"], holdout(parts["valid"]), holdout(parts["test"])


def holdout(events: pd.DataFrame) -> mindrec.Holdout:
    by_user = events.groupby("user_id")["item_id"]
    is_history = by_user.cumcount() < (HISTORY_SHARE * by_user.transform("size")).astype(int)
    return mindrec.Holdout(events[is_history].groupby("user_id").tail(HISTORY), events[~is_history])


def recall(model: mindrec.Recommender | pd.DataFrame, test: mindrec.Holdout) -> float:
    """Return the paper's recall, whose denominator counts a repeated target each time."""
    standard = mindrec.evaluate(model, test, k=K, exclude_seen=False, when="vectors")[f"recall@{K}"]
    targets = test.targets.groupby("user_id")["item_id"]
    return (standard * targets.nunique() / targets.size()).mean()


def table(name: str) -> list[dict[str, Any]]:
    """The mean and the standard deviation over the seeds, and the user's own history beside."""
    train, valid, test = splits(name)
    rows = []
    for label, (preset, changes) in ROWS.items():
        configs = [Config.preset(preset, **changes, seed=seed) for seed in SEEDS]
        models = [fitted(config, train, valid) for config in configs]
        recalls = pd.Series([recall(model, test) for model in models])
        rows.append(
            {
                "model": label,
                f"Recall@{K}": f"{recalls.mean():.4f} ±{recalls.std():.4f}",
                "epochs": len(models[0].learning_curve),
                "fit s": round(np.mean([model.engine.notes.seconds for model in models])),
            }
        )
    newest_first = test.history[::-1].drop_duplicates()
    own = {"model": "the user's own history", f"Recall@{K}": f"{recall(newest_first, test):.4f}"}
    return [*rows, own]


def session_split(name: str) -> tuple[pd.DataFrame, mindrec.Holdout]:
    """Return the training sessions, and a holdout with a user for each prefix of a test session."""
    parts = read_parts(f"sessions-{name}")
    clicks = parts["test"].assign(position=parts["test"].groupby("user_id").cumcount())
    targets = clicks[clicks["position"] > 0]
    # A prefix must not get the id of a training session.
    targets = targets.assign(prefix=parts["train"]["user_id"].max() + 1 + np.arange(len(targets)))
    history = targets.merge(clicks, on="user_id", suffixes=("_target", ""))
    history = history[history["position"] < history["position_target"]]
    history = history.sort_values(["prefix", "position"])

    def by_prefix(rows: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"user_id": rows["prefix"], "item_id": rows["item_id"]})

    return parts["train"], mindrec.Holdout(by_prefix(history), by_prefix(targets))


def sessions(name: str) -> list[dict[str, Any]]:
    """The default model's hit rate and MRR for the next click, over all prefixes."""
    train, test = session_split(name)
    model = fitted(Config(), train)
    scores = mindrec.evaluate(model, test, k=K, exclude_seen=False)
    return [
        {
            "prefixes": len(scores),
            f"HR@{K}": with_margin(scores[f"hit_rate@{K}"]),
            f"MRR@{K}": with_margin(scores[f"mrr@{K}"]),
            "fit s": round(model.engine.notes.seconds),
        }
    ]


if __name__ == "__main__":
    run_parts(
        __doc__,
        {"table": table, "sessions": sessions},
        {"table": ["beauty", "retailrocket"], "sessions": ["diginetica", "yoochoose-64"]},
    )
