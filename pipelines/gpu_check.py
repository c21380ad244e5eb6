"""Check everything that depends on a GPU, on this machine's, and print one table.

`--toy` runs the same steps on tiny data, and needs no GPU.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common import hardware, load, print_table, timed
from training_speed import PEER_BATCH, Peer

import mindrec
from capsnet_core.mnist.data import Digits, load_mnist
from capsnet_core.mnist.experiments import run_experiment
from capsnet_core.mnist.model import RECONSTRUCTION
from capsnet_core.mnist.training import Run
from mindrec.data.sequences import Sequences
from mindrec.retrieval.choice import build_index
from mindrec.retrieval.faiss_index import FaissIndex

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Row(NamedTuple):
    """One line of the table."""

    check: str
    result: str
    passed: bool | None = None  # None for a figure that has no pass mark


def cuda_tests(toy: bool) -> Iterator[Row]:
    """Run the tests marked gpu. A CPU skips them all, so a toy run collects only a few."""
    folder = "tests/retrieval" if toy else "tests"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "0", folder]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        print(done.stdout, file=sys.stderr)
    yield Row("CUDA tests", done.stdout.strip().rpartition("\n")[2], done.returncode == 0)


def recommender(toy: bool) -> Iterator[Row]:
    """Fit on the device, and compare its lists with those of exact search on the CPU."""
    events = (mindrec.demo_data(users=100) if toy else load("ml-100k")).events
    model = mindrec.Recommender(mindrec.Config(epochs=2), device=DEVICE).fit(events)
    users = events["user_id"].unique()
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        on_cpu = mindrec.Recommender.load(folder, device="cpu", index="exact")
    for when in ("vectors", "now", "later"):
        ours, theirs = (
            each.recommend(users, when=when)[["user_id", "item_id"]] for each in (model, on_cpu)
        )
        shared = len(ours.merge(theirs)) / len(theirs)
        yield Row(
            f"top 10 for {when}, shared with exact search on the CPU",
            f"{shared:.2%}",
            shared >= 0.99,
        )


def training(toy: bool) -> Iterator[Row]:
    """Compare the speed of training with torch-rechub's.

    Its rate counts only its steps, so a part of the log is enough. Ours counts all of `fit`.
    """
    events = (mindrec.demo_data(users=100) if toy else load("ml-1m")).events
    peer = Peer(events.head(200_000))
    steps = 2 if toy else 150
    epochs = 1 if toy else 3
    peer.train(1)
    theirs = steps * PEER_BATCH / peer.train(steps)
    model = mindrec.Recommender(mindrec.Config(epochs=epochs), device=DEVICE)
    ours = epochs * (len(events) - events["user_id"].nunique()) / timed(lambda: model.fit(events))
    yield Row(
        "training, targets a second",
        f"{ours:,.0f}, {ours / theirs:.1f} times torch-rechub's {theirs:,.0f}",
    )


def search(toy: bool) -> Iterator[Row]:
    """Time each index and measure its recall, on clustered unit vectors."""
    torch.manual_seed(0)
    items = 4000 if toy else 1_000_000
    users = 50 if toy else 1000
    centres = torch.randn(items // 1000, 64, device=DEVICE)

    def scattered(*shape: int) -> torch.Tensor:
        noise = torch.randn(*shape, 64, device=DEVICE)
        return torch.nn.functional.normalize(
            centres[torch.randint(len(centres), shape)] + noise, dim=-1
        )

    vectors = scattered(items)
    interests = scattered(users, 4)
    sample = scattered(300, 4)
    exact = None
    for kind, floor in {"exact": None, "faiss": 0.99, "ivf": 0.9}.items():
        index = build_index(kind, vectors, lambda: sample)
        ask = partial(index.search, interests, 50, Sequences.empty(users))
        found, _ = ask()
        seconds = timed(ask)
        exact = found if exact is None else exact
        recall = np.mean(
            [np.isin(theirs, ours).mean() for ours, theirs in zip(found, exact, strict=True)]
        )
        result = f"{users / seconds:,.0f} users a second, recall@50 {recall:.3f}"
        result += f", by {type(index).__name__}"
        passed = None if floor is None else bool(isinstance(index, FaissIndex) and recall >= floor)
        yield Row(f"search of {items:,} items, `{kind}`", result, passed)


def capsnet(toy: bool) -> Iterator[Row]:
    """Train the CapsNet on MNIST. A toy run must not download, so it classifies two bars."""
    if toy:
        labels = torch.arange(40) % 2
        bars = (torch.arange(28) // 7 == 1 + labels[:, None])[:, :, None].expand(-1, -1, 28)
        train = test = Digits(255 * bars.to(torch.uint8), labels)
    else:
        train, test, _ = load_mnist()
    images = 96 if toy else 10 * len(train.labels)
    batch_size = 16 if toy else 256
    run = Run("digits", "capsnet", 3, RECONSTRUCTION, images, batch_size, 2e-3, 0)
    device = torch.device(DEVICE)
    with tempfile.TemporaryDirectory() as folder:
        result = run_experiment(run, train.to(device), test.to(device), Path(folder))
    error = result["test_error"]
    speed = images / result["train_seconds"]
    yield Row(
        f"CapsNet, {images:,} images",
        f"{error:.2%} error, {speed:,.0f} images a second",
        None if toy else error < 0.01,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--toy", action="store_true", help="tiny generated data, on whatever device there is"
    )
    toy = parser.parse_args().toy
    if DEVICE == "cpu" and not toy:
        parser.error("torch sees no CUDA GPU; --toy runs the same steps on a CPU")
    rows: list[Row] = []
    for step in (cuda_tests, recommender, training, search, capsnet):
        print(f"{step.__name__} ...", file=sys.stderr)
        try:
            rows.extend(step(toy))
        # The other steps should still be reported. `load` exits when a data set is missing.
        except (Exception, SystemExit) as error:
            rows.append(
                Row(step.__name__, f"{type(error).__name__}: {error}".splitlines()[0], False)
            )
    print(f"{hardware()}, torch {torch.__version__}\n")
    marks = {True: "ok", False: "FAILED", None: ""}
    print_table([{"check": row.check, "result": row.result, "": marks[row.passed]} for row in rows])
    return int(any(row.passed is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
