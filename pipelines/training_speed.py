"""Training speed and memory against torch-rechub's MIND, each in a process of its own.

The peer is needed for this benchmark only: `pip install --no-deps torch-rechub==0.9.0`.
"""

import argparse
import contextlib
import io
import time
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import hardware, isolated, load, peak_gib, print_table, timed

import mindrec

DIM, INTERESTS, WINDOW, NEGATIVES = 64, 4, 50, 50
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PEER_BATCH, PEER_TEMPERATURE, PEER_RATE = 512, 0.1, 0.005
GOAL = 0.13


class Peer:
    """torch-rechub's own sample builder, model and trainer, with the temperature that its model leaves unused."""

    def __init__(self, events: pd.DataFrame) -> None:
        from torch_rechub.basic.features import SequenceFeature, SparseFeature
        from torch_rechub.models.matching import MIND
        from torch_rechub.trainers import MatchTrainer
        from torch_rechub.utils.data import TorchDataset
        from torch_rechub.utils.match import gen_model_input, generate_seq_feature_match

        ordered = events.sort_values("timestamp", kind="stable") if "timestamp" in events else events
        self.log = pd.DataFrame(
            {"user": pd.factorize(ordered["user_id"])[0] + 1, "item": pd.factorize(ordered["item_id"])[0] + 1}
        )
        self.log["time"] = np.arange(len(events))
        users, items = (self.log[[name]].drop_duplicates() for name in ("user", "item"))
        with contextlib.redirect_stdout(io.StringIO()):
            frames = generate_seq_feature_match(
                self.log, "user", "item", "time", sample_method=0, mode=2, neg_ratio=NEGATIVES
            )
        train, self.test = (gen_model_input(frame, users, "user", items, "item", WINDOW, "post") for frame in frames)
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
        self.model = MIND(*features, shared("neg_items"), WINDOW, interest_num=INTERESTS, dynamic_interest=True)
        self.model.register_forward_hook(lambda _, __, scores: scores / PEER_TEMPERATURE)
        self.trainer = MatchTrainer(
            self.model, mode=2, optimizer_params={"lr": PEER_RATE, "weight_decay": 1e-6}, device=DEVICE
        )

    def train(self, batches: int | None = None) -> float:
        with contextlib.redirect_stderr(io.StringIO()):
            return timed(lambda: self.trainer.train_one_epoch(islice(self.loader, batches)))

    @torch.no_grad()
    def hit_rate(self) -> float:
        inputs = {name: torch.tensor(self.test[name], device=DEVICE) for name in ("user", "item", "hist_item")}
        self.model.mode = "user"
        interests = self.model.user_tower(inputs)
        self.model.mode = "item"
        scores = (interests @ self.model.item_tower({"item": torch.arange(self.items, device=DEVICE)}).T).amax(dim=1)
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
        {"dim": DIM, "interests": INTERESTS, "window": WINDOW, "negatives": NEGATIVES} if preset == "paper" else {}
    )
    model = mindrec.Recommender(mindrec.Config.preset(preset, epochs=1, **same_work))
    seconds = timed(lambda: model.fit(events))
    targets = len(events) - events["user_id"].nunique()
    return {"model": f"mindrec {preset}, all of fit", "targets/s": targets / seconds, "peak GiB": peak_gib()}


def peer_time_to_goal(epochs: int) -> dict[str, Any]:
    """Its time to the goal, or else to its best epoch. Scoring is not timed."""
    events, started = load("ml-100k").events, time.perf_counter()
    peer = Peer(events)
    seconds = time.perf_counter() - started
    results: list[dict[str, Any]] = []
    for epoch in range(1, epochs + 1):
        seconds += peer.train()
        results.append({"model": "torch-rechub", "epochs": epoch, "HR@10": peer.hit_rate(), "seconds": seconds})
        if results[-1]["HR@10"] >= GOAL:
            break
    return max(results, key=lambda result: result["HR@10"])


def our_time_to_goal() -> dict[str, Any]:
    """The time of the shortest schedule that reaches the goal, over all of fit."""
    train, test = mindrec.split(load("ml-100k").events)
    for epochs in range(1, 6):
        model = mindrec.Recommender(mindrec.Config(epochs=epochs))
        seconds = timed(partial(model.fit, train))
        if (hit_rate := mindrec.evaluate(model, test)["hit_rate@10"].mean()) >= GOAL:
            break
    return {"model": "mindrec default", "epochs": epochs, "HR@10": hit_rate, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["throughput", "time-to-accuracy"])
    parser.add_argument("--peer-steps", type=int, default=150)
    parser.add_argument("--peer-epochs", type=int, default=15)
    args = parser.parse_args()
    print(hardware())
    if "throughput" in args.parts:
        rows = [
            isolated(peer_throughput, args.peer_steps),
            isolated(our_throughput, "paper"),
            isolated(our_throughput, "default"),
        ]
        print_table(
            [
                {**row, "targets/s": round(row["targets/s"]), "speed ratio": row["targets/s"] / rows[0]["targets/s"]}
                for row in rows
            ]
        )
    if "time-to-accuracy" in args.parts:
        rows = [isolated(peer_time_to_goal, args.peer_epochs), isolated(our_time_to_goal)]
        print_table([{**row, "speed ratio": rows[0]["seconds"] / row["seconds"]} for row in rows])


if __name__ == "__main__":
    main()
