"""Measures next-click accuracy by leave-one-out: the headline, an ablation, and the defaults."""

from dataclasses import replace
from typing import Any

import pandas as pd
from common import catalogue, fitted, leave_one_out, load, run_parts, titled, with_margin

import mindrec
from mindrec import Config

# The ablation's rows all have this size and schedule, so that they differ in one thing.
SMALL: dict[str, Any] = {"dim": 64, "negatives": 512, "epochs": 6}


def cells(
    label: str, scores: pd.DataFrame, model: mindrec.Recommender | None = None
) -> dict[str, Any]:
    """Return one row of a table."""
    metrics = {"HR@10": "hit_rate@10", "NDCG@10": "ndcg@10", "Recall@50": "recall@50"}
    row: dict[str, Any] = {"model": label} | {
        name: with_margin(scores[column]) for name, column in metrics.items()
    }
    if model is not None:
        row["fit"] = f"{len(model.learning_curve)} epochs, {model.engine.notes.seconds:.0f} s"
    return row


def by_vectors(model: mindrec.Recommender, test: mindrec.Holdout) -> pd.DataFrame:
    """Score the network alone, so that the ranking can't make up for a worse one."""
    return mindrec.evaluate(model, test, when="vectors")


def headline(name: str) -> list[dict[str, Any]]:
    """Compare the default model with a tuned item-kNN."""
    data = load(name)
    train, valid, test = leave_one_out(data.events)
    model = fitted(Config(), train, valid, data.items, data.users)
    rival = mindrec.ItemKNN().fit(train, valid)
    return [
        cells("default", mindrec.evaluate(model, test), model),
        cells('`when="vectors"`', by_vectors(model, test)),
        cells("ItemKNN", mindrec.evaluate(rival, test)),
    ]


def cold_start(name: str) -> list[dict[str, Any]]:
    """Train without the warm start, and so for about twice the epochs."""
    data = load(name)
    train, valid, test = leave_one_out(data.events)
    model = fitted(Config(warm_start=False), train, valid, data.items, data.users)
    return [cells("warm_start=False", mindrec.evaluate(model, test), model)]


def ablation(name: str) -> list[dict[str, Any]]:
    """Change one part of the model at a time."""
    data = load(name)
    train, valid, test = leave_one_out(data.events)
    changes: dict[str, dict[str, Any]] = {
        "routing by topic": {},
        "K=1": {"interests": 1},
        "K=8": {"interests": 8},
        "one routing iteration": {"iterations": 1},
        "no recency priors": {"recency_prior": False},
        "no path for the newest click": {"residual": False},
        "the paper's attention": {"attention": "paper"},
        "routing seeded by age (`b2i`)": {"extractor": "b2i"},
    }
    runs = [(label, Config(**SMALL, **change), data.items) for label, change in changes.items()]
    runs.append(("no attributes", Config(**SMALL), None))
    if name in ("beauty", "toys"):
        runs.append(
            ("with titles", Config(**SMALL), catalogue(name).merge(titled(name), how="left"))
        )
    runs += [
        (f"the `{preset}` preset", Config.preset(preset, **SMALL), data.items)
        for preset in ("paper", "comirec-dr", "comirec-sa")
    ]
    models = [
        (label, fitted(config, train, valid, items, data.users)) for label, config, items in runs
    ]
    return [cells(label, by_vectors(model, test), model) for label, model in models]


def parts(name: str) -> list[dict[str, Any]]:
    """Compare, on a part of the users, the settings chosen for that part with the whole log's."""
    data = load(name)
    train, valid, _ = leave_one_out(data.events)
    whole = fitted(Config(), train, valid, data.items, data.users).config
    rows = []
    for label, step in {"half": 2, "quarter": 4}.items():
        train, valid, _ = leave_one_out(
            data.events[data.events["user_id"].isin(data.events["user_id"].unique()[::step])]
        )
        items = (
            None if data.items is None else data.items[data.items["item_id"].isin(train["item_id"])]
        )
        own = fitted(Config(), train, None, items, data.users)
        # The same schedule, so that a longer one doesn't decide.
        borrowed = fitted(
            replace(whole, epochs=own.config.epochs, batch_size=own.config.batch_size),
            train,
            None,
            items,
            data.users,
        )
        models = {
            "its own settings": own,
            "the whole log's": borrowed,
            "ItemKNN": mindrec.ItemKNN().fit(train),
        }
        rows.append(
            {"users": label}
            | {
                column: with_margin(mindrec.evaluate(model, valid)["recall@50"])
                for column, model in models.items()
            }
        )
    return rows


if __name__ == "__main__":
    run_parts(
        __doc__,
        {
            "headline": headline,
            "cold-start": cold_start,
            "ablation": ablation,
            "parts": parts,
        },
        {
            "headline": ["ml-100k", "ml-1m", "beauty", "beauty-dated", "toys", "cds"],
            "cold-start": ["toys"],
            "ablation": ["beauty"],
            "parts": ["ml-100k", "beauty"],
        },
    )
