"""Recall@20 on the splits of SimRec (Liu et al., WSDM 2024), to set beside published figures.

The protocol is ComiRec's. Test users are not trained on. The last 20 clicks of the first 80% of
a user's sequence are the history, the rest are the targets, and seen items may be listed.
"""

from typing import Any

import numpy as np
import pandas as pd
from common import data_path, fitted, run_parts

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


def splits(name: str) -> tuple[pd.DataFrame, mindrec.Holdout, mindrec.Holdout]:
    """Return the training events, validation and test."""
    events = pd.read_csv(data_path(f"simrec-{name}/events.csv.gz"))
    events = events.sort_values(["user_id", "position"])
    # The files number the items by popularity, which would leak through any tie.
    shuffled = np.random.default_rng(0).permutation(events["item_id"].max() + 1)
    events["item_id"] = shuffled[events["item_id"]]

    def part(split: str) -> pd.DataFrame:
        return events.loc[events["split"] == split, ["user_id", "item_id"]]

    return part("train"), holdout(part("valid")), holdout(part("test"))


def holdout(events: pd.DataFrame) -> mindrec.Holdout:
    by_user = events.groupby("user_id")["item_id"]
    is_history = by_user.cumcount() < (HISTORY_SHARE * by_user.transform("size")).astype(int)
    return mindrec.Holdout(events[is_history].groupby("user_id").tail(HISTORY), events[~is_history])


def recall(model: mindrec.Recommender | pd.DataFrame, test: mindrec.Holdout) -> float:
    """Return the paper's recall, whose denominator counts a repeated target each time."""
    standard = mindrec.evaluate(model, test, k=K, exclude_seen=False)[f"recall@{K}"]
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


if __name__ == "__main__":
    run_parts(__doc__, {"table": table}, {"table": ["beauty", "retailrocket"]})
