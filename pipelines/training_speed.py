"""Measures speed against torch-rechub's MIND and implicit's ALS, each in a process of its own.

The part `als` needs `pip install implicit==0.7.3`, and draws docs/accuracy-by-time.png.
"""

import argparse
import contextlib
import io
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import (
    cpu_seconds,
    fitted,
    hardware,
    isolated,
    leave_one_out,
    load,
    peak_gib,
    print_table,
    timed,
)
from matplotlib.figure import Figure
from scipy import sparse

import mindrec
from mindrec.config import LogShape, resolve
from mindrec.data.features import Features
from mindrec.data.sequences import Sequences
from mindrec.nn.network import Network
from mindrec.system import keeping_freed_memory
from mindrec.training.step import TrainingStep

DIM = 64
INTERESTS = 4
WINDOW = 50
NEGATIVES = 50
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PEER_BATCH = 512
PEER_TEMPERATURE = 0.1
PEER_RATE = 0.005
STEPS_PER_TURN = 30
GOAL = 0.13  # HR@10 on MovieLens 100K
SHORT_EPOCHS = (1, 2)
PLOT = Path(__file__).parents[1] / "docs/accuracy-by-time.png"

Steps = Callable[[int], int]


class Peer:
    """Trains torch-rechub's MIND with its own tools, and applies the temperature that it omits."""

    def __init__(self, events: pd.DataFrame) -> None:
        from torch_rechub.basic.features import SequenceFeature, SparseFeature
        from torch_rechub.models.matching import MIND
        from torch_rechub.trainers import MatchTrainer
        from torch_rechub.utils.data import TorchDataset
        from torch_rechub.utils.match import gen_model_input, generate_seq_feature_match

        ordered = (
            events.sort_values("timestamp", kind="stable") if "timestamp" in events else events
        )
        self.log = pd.DataFrame(
            {
                "user": pd.factorize(ordered["user_id"])[0] + 1,
                "item": pd.factorize(ordered["item_id"])[0] + 1,
            }
        )
        self.log["time"] = np.arange(len(events))
        users, items = (self.log[[name]].drop_duplicates() for name in ("user", "item"))
        with contextlib.redirect_stdout(io.StringIO()):
            frames = generate_seq_feature_match(
                self.log, "user", "item", "time", sample_method=0, mode=2, neg_ratio=NEGATIVES
            )
        train, self.test = (
            gen_model_input(frame, users, "user", items, "item", WINDOW, "post") for frame in frames
        )
        self.loader = torch.utils.data.DataLoader(
            TorchDataset(train, np.zeros(len(frames[0]))), PEER_BATCH, shuffle=True
        )
        self.items = len(items) + 1

        def shared(name: str) -> list[Any]:
            return [SequenceFeature(name, self.items, DIM, pooling="concat", shared_with="item")]

        features = (
            [SparseFeature("user", len(users) + 1, DIM)],
            shared("hist_item"),
            [SparseFeature("item", self.items, DIM)],
        )
        self.model = MIND(
            *features, shared("neg_items"), WINDOW, interest_num=INTERESTS, dynamic_interest=True
        )
        self.model.register_forward_hook(lambda _, __, scores: scores / PEER_TEMPERATURE)
        self.trainer = MatchTrainer(
            self.model,
            mode=2,
            optimizer_params={"lr": PEER_RATE, "weight_decay": 1e-6},
            device=DEVICE,
        )

    def train(self, batches: int | None = None) -> float:
        with contextlib.redirect_stderr(io.StringIO()):
            return timed(lambda: self.trainer.train_one_epoch(islice(self.loader, batches)))

    @torch.no_grad()
    def hit_rate(self) -> float:
        inputs = {
            name: torch.tensor(self.test[name], device=DEVICE)
            for name in ("user", "item", "hist_item")
        }
        self.model.mode = "user"
        interests = self.model.user_tower(inputs)
        self.model.mode = "item"
        scores = (
            interests @ self.model.item_tower({"item": torch.arange(self.items, device=DEVICE)}).T
        ).amax(dim=1)
        self.model.mode = None
        seen = self.log.groupby("user")["item"].agg(list)
        for row, user in enumerate(self.test["user"]):
            scores[row, [0, *seen[user][:-1]]] = -torch.inf
        return (scores.topk(10).indices == inputs["item"][:, None]).any(dim=1).float().mean().item()


def peer_throughput(batches: int) -> dict[str, Any]:
    peer = Peer(load("ml-1m").events)
    peer.train(3)
    return {
        "model": f"torch-rechub, {batches} steps alone",
        "targets/s": batches * PEER_BATCH / peer.train(batches),
        "peak GiB": peak_gib(),
    }


def our_throughput(preset: str) -> dict[str, Any]:
    events = load("ml-1m").events
    same_work = (
        {"dim": DIM, "interests": INTERESTS, "window": WINDOW, "negatives": NEGATIVES}
        if preset == "paper"
        else {}
    )
    model = mindrec.Recommender(mindrec.Config.preset(preset, epochs=1, **same_work))
    seconds = timed(lambda: model.fit(events))
    targets = len(events) - events["user_id"].nunique()
    return {
        "model": f"mindrec {preset}, all of fit",
        "targets/s": targets / seconds,
        "peak GiB": peak_gib(),
    }


@cache
def peer_steps() -> Steps:
    """Return what trains the peer for some steps on ML-1M, and counts their targets."""
    peer = Peer(load("ml-1m").events)
    batches = iter(peer.loader)

    def train(steps: int) -> int:
        with contextlib.redirect_stderr(io.StringIO()):
            peer.trainer.train_one_epoch(islice(batches, steps))
        return steps * PEER_BATCH

    return train


@cache
def default_steps() -> Steps:
    """Return the same for the steps that `fit` takes by default."""
    events = load("ml-1m").events
    users, items = (pd.factorize(events[name])[0] for name in ("user_id", "item_id"))
    shape = LogShape(users.max() + 1, items.max() + 1, len(events))
    architecture, schedule = resolve(mindrec.Config(), shape)
    network = Network(architecture, Features(shape.items), Features(shape.users)).to(DEVICE)
    histories = Sequences.from_pairs(users, items, shape.users)
    step = TrainingStep(network, schedule, histories, np.bincount(items), np.zeros(0))
    batches = enumerate(step.rest_of_epoch(0))

    @keeping_freed_memory()  # as in `Trainer.run`
    def train(steps: int) -> int:
        for number, batch in islice(batches, steps):
            step.step(batch, number, schedule.learning_rate).item()
        return steps * step.batches.rows * step.batches.length

    return train


def one_turn(steps_of: Callable[[], Steps]) -> float:
    """Take some steps, with the making of their batches. Return the targets in a CPU second."""
    train = steps_of()
    started = time.process_time()
    return train(STEPS_PER_TURN) / (time.process_time() - started)


def step_rates(steps: int) -> list[dict[str, Any]]:
    """Time the peer's steps and the default's, in two processes that take turns."""
    sides = {"torch-rechub": peer_steps, "mindrec default": default_steps}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:
        processes = list(zip((first, second), sides.values(), strict=True))
        turns = [
            [process.submit(one_turn, side).result() for process, side in processes]
            for _ in range(1 + steps // STEPS_PER_TURN)
        ]
    rates = np.array(turns[1:])  # the first turn is a warm-up
    ratios = np.median(rates / rates[:, :1], axis=0)
    return [
        {"steps alone": name, "targets/s": round(median), "speed ratio": ratio}
        for name, median, ratio in zip(sides, np.median(rates, axis=0), ratios, strict=True)
    ]


def peer_time_to_goal(epochs: int) -> dict[str, Any]:
    """Time the peer to the goal, or else to its best epoch. Scoring is not timed."""
    events = load("ml-100k").events
    started = time.perf_counter()
    peer = Peer(events)
    seconds = time.perf_counter() - started
    results: list[dict[str, Any]] = []
    for epoch in range(1, epochs + 1):
        seconds += peer.train()
        results.append(
            {"model": "torch-rechub", "epochs": epoch, "HR@10": peer.hit_rate(), "seconds": seconds}
        )
        if results[-1]["HR@10"] >= GOAL:
            break
    return max(results, key=lambda result: result["HR@10"])


def our_time_to_goal() -> dict[str, Any]:
    """Time all of `fit`, with the fewest epochs that reach the goal."""
    train, test = mindrec.split(load("ml-100k").events)
    for epochs in range(1, 6):
        model = mindrec.Recommender(mindrec.Config(epochs=epochs))
        seconds = timed(partial(model.fit, train))
        if (
            hit_rate := mindrec.evaluate(model, test, when="vectors")["hit_rate@10"].mean()
        ) >= GOAL:
            break
    return {"model": "mindrec default", "epochs": epochs, "HR@10": hit_rate, "seconds": seconds}


def call_times() -> list[dict[str, Any]]:
    """Time the peer's user tower and all of `recommend` in turns, for one user with 50 clicks."""
    data = load("ml-100k")
    train, valid, _ = leave_one_out(data.events)
    model = fitted(mindrec.Config(), train, valid, data.items, data.users)
    peer = Peer(data.events.head(20_000))
    peer.model.eval().mode = "user"
    longest = int(np.argmax((peer.test["hist_item"] > 0).sum(axis=1)))
    inputs = {
        name: torch.tensor(peer.test[name][longest], device=DEVICE)[None]
        for name in ("user", "hist_item")
    }
    history = train["item_id"].unique()[:WINDOW].tolist()
    calls = {
        "torch-rechub's user tower": torch.no_grad()(partial(peer.model.user_tower, inputs)),
        "mindrec's `recommend(history=)`": partial(
            model.recommend, history=history, when="vectors"
        ),
    }
    wall, processor = (
        1000 * np.median([[clock(call) for call in calls.values()] for _ in range(1000)], axis=0)
        for clock in (timed, cpu_seconds)
    )
    return [
        {"call": name, "ms": ms, "ratio": ms / wall[0], "ratio by CPU time": cpu / processor[0]}
        for name, ms, cpu in zip(calls, wall, processor, strict=True)
    ]


def beside_als(name: str) -> list[dict[str, Any]]:
    """Compare with ALS and EASE in processor seconds, by default and with fewer epochs.

    Both are tuned. Only ALS's best setting is timed, while EASE's `fit` includes its tuning.
    """
    from implicit.cpu.als import AlternatingLeastSquares

    data = load(name)
    train, valid, test = leave_one_out(data.events)
    users, items = (pd.Index(train[column].unique()) for column in ("user_id", "item_id"))

    def matrix(events: pd.DataFrame) -> sparse.csr_matrix:
        events = events[events["item_id"].isin(items)]
        places = users.get_indexer(events["user_id"]), items.get_indexer(events["item_id"])
        return sparse.csr_matrix(
            (np.ones(len(events), np.float32), places), (len(users), len(items))
        )

    def scores(als: Any, holdout: mindrec.Holdout) -> pd.Series:
        found = als.recommend(
            np.arange(len(users)), matrix(holdout.history), N=10, recalculate_user=True
        )[0]
        lists = pd.DataFrame({"user_id": users.repeat(10), "item_id": items[found.ravel()]})
        return mindrec.evaluate(lists, holdout, k=10)[["hit_rate@10", "ndcg@10"]].mean()

    trials = []
    for factors, alpha, penalty in product((32, 128), (2, 20), (10, 100)):
        als = AlternatingLeastSquares(factors, penalty, alpha, random_state=0)
        started = time.process_time()
        als.fit(matrix(train), show_progress=False)
        seconds = time.process_time() - started
        trials.append((scores(als, valid)["ndcg@10"], seconds, als))
    _, seconds, als = max(trials, key=lambda trial: trial[0])

    def row(label: str, model: Any, seconds: float) -> dict[str, Any]:
        metrics = mindrec.evaluate(model, test, k=10)[["hit_rate@10", "ndcg@10"]].mean()
        return {"data": name, "model": label, **metrics, "fit s": seconds}

    rows = [{"data": name, "model": "ALS", **scores(als, test), "fit s": seconds}]
    ease = mindrec.EASE()
    rows.append(row("EASE", ease, cpu_seconds(partial(ease.fit, train, valid))))
    for epochs in (*SHORT_EPOCHS, None):
        model = fitted(mindrec.Config(epochs=epochs), train, valid, data.items, data.users)
        label = f"mindrec, epochs={model.config.epochs}"
        rows.append(row(label, model, model.engine.notes.seconds))
    return rows


def draw(rows: list[dict[str, Any]]) -> Figure:
    """Plot the rows of `beside_als`, with a panel for each data set."""
    table = pd.DataFrame(rows)
    groups = table.groupby("data", sort=False)
    figure = Figure(figsize=(3.3 * len(groups), 3.2), layout="constrained")
    panels = figure.subplots(1, len(groups), squeeze=False)[0]
    styles = {"mindrec": "o-", "EASE": "s", "ALS": "^"}
    for axes, (name, points) in zip(panels, groups, strict=True):
        for model, style in styles.items():
            own = points[points["model"].str.startswith(model)]
            axes.plot(own["fit s"], own["hit_rate@10"], style, label=model)
        axes.set(title=name, xscale="log", xlabel="seconds to fit, on one core")
        axes.set_ylim(0, 1.1 * points["hit_rate@10"].max())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelbottom=False)
        axes.set_xlim(table["fit s"].min() / 1.5, table["fit s"].max() * 1.5)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("hit rate at 10, next click")
    panels[0].legend(loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["step", "throughput", "time-to-accuracy", "call", "als"]
    )
    parser.add_argument(
        "--data", nargs="+", default=["ml-100k", "ml-1m", "beauty"], help="for the part als"
    )
    parser.add_argument("--peer-steps", type=int, default=150)
    parser.add_argument("--peer-epochs", type=int, default=15)
    args = parser.parse_args()
    print(hardware())
    if "step" in args.parts:
        print_table(step_rates(args.peer_steps))
    if "throughput" in args.parts:
        rows = [
            isolated(peer_throughput, args.peer_steps),
            isolated(our_throughput, "paper"),
            isolated(our_throughput, "default"),
        ]
        print_table(
            [
                {
                    **row,
                    "targets/s": round(row["targets/s"]),
                    "speed ratio": row["targets/s"] / rows[0]["targets/s"],
                }
                for row in rows
            ]
        )
    if "time-to-accuracy" in args.parts:
        rows = [isolated(peer_time_to_goal, args.peer_epochs), isolated(our_time_to_goal)]
        print_table([{**row, "speed ratio": rows[0]["seconds"] / row["seconds"]} for row in rows])
    if "call" in args.parts:
        print_table(call_times())
    if "als" in args.parts:
        rows = [row for name in args.data for row in beside_als(name)]
        print_table(rows)
        draw(rows).savefig(PLOT, dpi=110)


if __name__ == "__main__":
    main()
