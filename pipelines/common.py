"""Data and printing that the pipelines share."""

import multiprocessing
import os
import platform
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import mindrec

LOGS = {"ml-1m": "ml-1m/ratings.csv.gz", "beauty": "amazon-beauty/clicks.csv.gz", "toys": "amazon-toys/clicks.csv.gz"}


def data_path(name: str) -> Path:
    path = Path(os.environ.get("MINDREC_DATA", "data")) / name
    if not path.exists():
        sys.exit(f"{path} is missing: docs/accuracy.md says what MINDREC_DATA has to hold")
    return path


def load(name: str) -> mindrec.Dataset:
    """ML-100K with its features, ML-1M without, the Amazon sets with attributes, and the shop without returns."""
    if name == "demo":
        return mindrec.demo_data()
    if name == "ml-100k":
        return mindrec.load_movielens("100k")
    if name == "shop":
        return mindrec.Dataset(mindrec.read_interactions(data_path("online-retail"), where="Quantity>0"))
    log = data_path(LOGS[name])
    items = None if name == "ml-1m" else mindrec.read_features(log.with_name("items.csv.gz"))
    return mindrec.Dataset(mindrec.read_interactions(log), items)


def timed(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def isolated(job: Callable[..., Any], *arguments: Any) -> Any:
    """Run a job in a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{platform.machine()} CPU, {torch.get_num_threads()} of {os.cpu_count()} cores"


def print_table(rows: list[dict[str, Any]]) -> None:
    """As Markdown, for the docs."""
    table = pd.DataFrame(rows).map(
        lambda cell: "" if pd.isna(cell) else f"{cell:.4g}" if isinstance(cell, float) else str(cell)
    )
    for cells in [table.columns, ["---"] * table.shape[1], *table.to_numpy()]:
        print("| " + " | ".join(cells) + " |", flush=True)
    print()
