"""Regenerate the tables of docs/accuracy.md.

Each run's per-user scores are kept in --out, so the script can be stopped and started again, and several copies
can share the work.
"""

import argparse
import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from common import hardware, load, print_table, timed

import mindrec

NARROW = {"dim": 64, "negatives": 512, "dropout": 0.4}


@dataclass(frozen=True)
class Row:
    data: str
    label: str
    preset: str = "default"
    settings: dict[str, Any] = field(default_factory=dict)
    features: bool = True
    by: str = "last"


def headline() -> list[Row]:
    rows = []
    for data in ("ml-100k", "ml-1m", "beauty", "toys"):
        rows += [Row(data, "default"), Row(data, "default, K=1", settings={"interests": 1})]
        rows += [Row(data, "default, no attributes", features=False)] * (data in ("beauty", "toys"))
        rows += [Row(data, "ItemKNN", "item-knn")]
    return rows


def large() -> list[Row]:
    return [Row(data, "large", "large") for data in ("ml-1m", "beauty", "toys")]


def ablation(data: str) -> list[Row]:
    additions: dict[str, dict[str, Any]] = {
        "+ recency prior": {"recency_prior": True},
        "+ calibrated attention, always K interests": {"attention": "calibrated", "adaptive_interests": False},
        "+ cosine scores, dropout": {"similarity": "cosine", "dropout": NARROW["dropout"]},
        "+ residual and query seed": {"residual": True},
        "+ balanced interests": {"balance": 0.3},
    }
    rows, settings = [Row(data, "paper MIND", "paper")], dict[str, Any]()
    for label, addition in additions.items():
        settings = settings | addition
        rows.append(Row(data, label, "paper", settings))
    changes: dict[str, dict[str, Any]] = {
        "+ seen items masked, other settings by data (default)": {},
        **{f"default, K={count}": {"interests": count} for count in (1, 2, 8)},
        "default, 1 routing iteration": {"iterations": 1},
        "default with a 2-layer encoder": {"encoder_layers": 2},
        "the encoder alone": {"encoder_layers": 2, "extractor": "none"},
    }
    # Width and negatives stay the paper preset's, so that rows differ in one thing.
    rows += [Row(data, label, settings=NARROW | change) for label, change in changes.items()]
    return rows + [Row(data, preset, preset) for preset in ("comirec-dr", "comirec-sa")]


def interests() -> list[Row]:
    """Each K=4 row is compared with the K=1 row above it."""
    return [
        Row(data, f"K={count}{label}", settings={"interests": count, **width}, by="user")
        for data, label, width in [
            ("shop", "", {}),
            ("ml-100k", "", {}),
            ("beauty", "", {}),
            ("toys", "", {}),
            ("beauty", ", dim 64", NARROW),
            ("toys", ", dim 64", NARROW),
        ]
        for count in (1, 4)
    ]


def run(row: Row, seed: int, changes: dict[str, Any], out: Path, cached_only: bool) -> pd.DataFrame | None:
    """Per-user scores. In leave-one-out, neither the test target nor the validation target is trained on."""
    identity = json.dumps([{**asdict(row), "label": ""}, seed, changes], sort_keys=True)
    path = out / f"{row.data}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.parquet"
    if path.exists() or cached_only:
        return pd.read_parquet(path) if path.exists() else None
    data = load(row.data)
    train, test = mindrec.split(data.events, row.by, fraction=0.2)
    train, valid = mindrec.split(train) if row.by == "last" else (train, None)
    model: mindrec.ItemKNN | mindrec.Recommender = mindrec.ItemKNN()
    if row.preset != "item-knn":
        model = mindrec.Recommender(mindrec.Config.preset(row.preset, seed=seed, **row.settings | changes))
    features = (data.items, data.users) if row.features else (None, None)
    seconds = timed(lambda: model.fit(train, valid, *features))
    scores = mindrec.evaluate(model, test)
    epochs = len(model.learning_curve) if isinstance(model, mindrec.Recommender) else None
    scores.attrs = {"seconds": seconds, "epochs": epochs, "hardware": hardware()}
    scores.to_parquet(path)
    return scores


def describe(row: Row, runs: list[pd.DataFrame], single: pd.DataFrame | None) -> dict[str, Any]:
    """Users' scores are averaged over seeds; the interval is over users."""
    scores = pd.concat(runs).groupby(level=0).mean()
    summary, attrs = mindrec.summarize(scores), runs[0].attrs
    cells: dict[str, Any] = {"data": row.data, "model": row.label}
    for metric, label in {"hit_rate@10": "HR@10", "ndcg@10": "NDCG@10", "recall@50": "Recall@50"}.items():
        mean, low, high = summary.loc[metric]
        cells[label] = f"{mean:.4f} ±{(high - low) / 2:.4f}"
    if single is not None:
        gains = (scores[["recall@50"]] - single[["recall@50"]]) / single["recall@50"].mean()
        cells["over K=1"] = "{:+.1%} ({:+.1%} to {:+.1%})".format(*mindrec.summarize(gains).iloc[0])
    for column, label in {"interest_similarity": "cosine", "interests_in_use@50": "in use"}.items():
        cells[label] = f"{scores[column].mean():.2f}" if column in scores else None
    budget = f"{attrs['epochs']} epochs, " * bool(attrs["epochs"]) + f"{attrs['seconds']:.0f} s"
    return cells | {"seeds": len(runs), "budget": budget, "hardware": attrs["hardware"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["headline", "interests", "ablation"], help="also: large")
    parser.add_argument("--data", help="only this set; for the ablation, the set to use (default: beauty)")
    parser.add_argument("--model", help="only rows with this label")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, help="cut the schedules short")
    parser.add_argument("--cached", action="store_true", help="print what has been run, and run nothing")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    tables = {
        "headline": headline(),
        "large": large(),
        "interests": interests(),
        "ablation": ablation(args.data or "beauty"),
    }
    changes = {"epochs": args.epochs} if args.epochs else {}
    for name in args.tables:
        lines = []
        singles: dict[tuple[str, str], pd.DataFrame] = {}
        for row in tables[name]:
            if args.data not in (None, row.data) or args.model not in (None, row.label):
                continue
            seeds = args.seeds[:1] if row.preset == "item-knn" else args.seeds
            if runs := [
                scores for seed in seeds if (scores := run(row, seed, changes, args.out, args.cached)) is not None
            ]:
                lines.append(describe(row, runs, singles.get((row.data, row.label))))
                if row.label.startswith("K=1"):
                    singles[row.data, row.label.replace("K=1", "K=4")] = pd.concat(runs).groupby(level=0).mean()
        print_table(lines)


if __name__ == "__main__":
    main()
