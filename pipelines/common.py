"""Data and printing that the pipelines share."""

import argparse
import hashlib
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
from mindrec.metrics import student_interval

LOGS = {
    "ml-1m": "ml-1m/ratings.csv.gz",
    "beauty": "amazon-beauty/clicks.csv.gz",
    "beauty-dated": "amazon-beauty/timed.csv.gz",
    "toys": "amazon-toys/clicks.csv.gz",
    "cds": "amazon-cds/clicks.csv.gz",
    "deskdrop": "deskdrop/events.csv.gz",
    "taobao": "taobao/events.csv.gz",
    "ebnerd": "ebnerd/events.csv.gz",
    "foursquare": "foursquare-nyc/events.csv.gz",
    "dunnhumby": "dunnhumby/events.csv.gz",
}
# These logs count seconds from their own start, which a model can't tell by itself.
TIME_UNITS = {"foursquare": "s", "dunnhumby": "s"}
MODELS = Path("runs/models")


def data_path(name: str) -> Path:
    path = Path(os.environ.get("MINDREC_DATA", "data")) / name
    if not path.exists():
        sys.exit(f"{path} is missing: docs/measurements.md says what MINDREC_DATA has to hold")
    return path


def load(name: str) -> mindrec.Dataset:
    """Read a data set. ML-100K, Beauty and Toys come with features, and the shop with titles."""
    if name == "demo":
        return mindrec.demo_data()
    if name == "ml-100k":
        return mindrec.load_movielens("100k")
    if name == "shop":
        return mindrec.read_dataset(data_path("online-retail"), where="Quantity>0")
    log = data_path(LOGS[name])
    attributes = log.with_name("items.csv.gz")
    return mindrec.read_dataset(
        log, items=attributes if name.startswith(("beauty", "toys")) else None
    )


def catalogue(name: str) -> pd.DataFrame:
    if (items := load(name).items) is None:
        sys.exit(f"{name} has no item features")
    return items


def titled(name: str) -> pd.DataFrame:
    """The items with their titles, which the Amazon sets keep in a file of their own."""
    if name not in LOGS:
        return catalogue(name)
    return mindrec.read_features(data_path(LOGS[name]).with_name("titles.csv.gz"))


def fitted(
    config: mindrec.Config,
    train: pd.DataFrame,
    valid: mindrec.Holdout | None = None,
    items: pd.DataFrame | None = None,
    users: pd.DataFrame | None = None,
    target_events: str | None = None,
    time_unit: str | None = None,
    impressions: pd.DataFrame | None = None,
) -> mindrec.Recommender:
    """Fit a model once and keep it in runs/models, which must be deleted when the code changes.

    `engine.notes.seconds` is the CPU time of `fit`, which other work doesn't stretch.
    """

    def summary(frame: pd.DataFrame | None) -> object:
        if frame is None:
            return None
        return frame.shape, list(frame), str(frame.head(50).to_numpy().tolist())

    frames = [summary(frame) for frame in (train, items, users, impressions)]
    identity = repr([config, frames, valid is None, target_events, time_unit])
    folder = MODELS / hashlib.sha256(identity.encode()).hexdigest()[:12]
    if not (folder / "model.json").exists():
        started = time.process_time()
        model = mindrec.Recommender(config).fit(
            train,
            valid,
            items,
            users,
            impressions=impressions,
            target_events=target_events,
            time_unit=time_unit,
        )
        model.note(seconds=time.process_time() - started).save(folder)
    return mindrec.Recommender.load(folder)


def leave_one_out(events: pd.DataFrame) -> tuple[pd.DataFrame, mindrec.Holdout, mindrec.Holdout]:
    """Training events, validation and test. Neither target is trained on."""
    train, test = mindrec.split(events)
    return *mindrec.split(train), test


def recall(lists: pd.DataFrame, targets: pd.DataFrame) -> pd.Series:
    """The share of each user's targets that their list holds."""
    hits = targets[["user_id", "item_id"]].merge(lists, how="left")["rank"].notna()
    return hits.groupby(targets["user_id"].to_numpy()).mean()


def with_margin(values: pd.Series, digits: int = 3) -> str:
    """The mean, and half the width of its 95% interval."""
    low, high = student_interval(values.dropna().to_numpy(float))
    return f"{values.mean():.{digits}f} ±{(high - low) / 2:.{digits}f}"


def gain(ours: pd.Series, theirs: pd.Series) -> str:
    """The paired difference as a share of `theirs`, with its 95% interval."""
    differences = (ours - theirs).dropna() / theirs.mean()
    low, high = student_interval(differences.to_numpy(float))
    return f"{differences.mean():+.1%} ({low:+.1%} to {high:+.1%})"


def run_parts(
    description: str | None,
    parts: dict[str, Callable[[str], list[dict[str, Any]]]],
    sets: dict[str, list[str]],
) -> None:
    """The command line of a script whose parts each print a table, from some data sets."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "parts", nargs="*", default=list(parts), help=f"some of: {', '.join(parts)}"
    )
    parser.add_argument("--data", nargs="+", help="in place of each part's own sets")
    args = parser.parse_args()
    for name in args.parts:
        print(f"{name} ({hardware()})\n")
        print_table(
            [{"data": data, **row} for data in args.data or sets[name] for row in parts[name](data)]
        )


def cpu_seconds(action: Callable[[], Any]) -> float:
    started = time.process_time()
    action()
    return time.process_time() - started


def timed(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def isolated(job: Callable[..., Any], *arguments: Any) -> Any:
    """Run a job in a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
        30 if sys.platform == "darwin" else 20
    )


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{platform.machine()} CPU, {torch.get_num_threads()} of {os.cpu_count()} cores"


def print_table(rows: list[dict[str, Any]]) -> None:
    """As Markdown, for the docs."""

    def text(cell: Any) -> str:
        if pd.isna(cell):
            return ""
        return f"{cell:.4g}" if isinstance(cell, float) else str(cell)

    table = pd.DataFrame(rows).map(text)
    for cells in [table.columns, ["---"] * table.shape[1], *table.to_numpy()]:
        print("| " + " | ".join(cells) + " |", flush=True)
    print()
