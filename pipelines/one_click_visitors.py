"""What a million visitors with one click each cost an update, and the model after it."""

import copy
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import cpu_seconds, run_parts
from live import cut

import mindrec

VISITORS = (0, 100_000, 1_000_000)


def one_click_each(night: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return anonymous copies of random events of a night, each with a visitor of its own."""
    rows = np.random.default_rng(0).integers(len(night), size=count)
    clicks = night.iloc[rows].drop(columns="user_id")
    return clicks.assign(visitor_id=[f"cookie-{number}" for number in range(count)])


def megabytes(model: mindrec.Recommender) -> float:
    with tempfile.TemporaryDirectory() as name:
        model.save(name)
        return sum(path.stat().st_size for path in Path(name).iterdir()) / 1e6


def cost(name: str) -> list[dict[str, Any]]:
    """CPU seconds to take the visitors' events in, and for the updates of two nights."""
    model, _, later = cut(name)
    later = later.sort_values("timestamp", kind="stable")
    first, second = later[: len(later) // 2], later[len(later) // 2 :]
    rows = []
    for count in VISITORS:
        own = copy.copy(model)
        clicks = one_click_each(first, count)
        row = {"visitors": count, "`remember`": cpu_seconds(partial(own.remember, clicks))}
        row["`update`"] = cpu_seconds(partial(own.update, first))
        row["folder, MB"] = megabytes(own)
        row["the next `update`"] = cpu_seconds(partial(own.update, second))
        rows.append(row)
    return rows


if __name__ == "__main__":
    run_parts(__doc__, {"cost": cost}, {"cost": ["ebnerd"]})
