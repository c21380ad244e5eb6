"""Do interests mean what they claim? Topic agreement, faithful explanations, and accuracy against diversity."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import load, print_table
from matplotlib.figure import Figure
from sklearn.metrics import adjusted_rand_score

import mindrec

REMOVED = 3


def topic_agreement(model: mindrec.Recommender, test: mindrec.Holdout, items: pd.DataFrame) -> float:
    """Adjusted Rand index between the interests and the planted topics of each user's top 30."""
    listed = model.recommend(history=test.history, k=30).merge(items, on="item_id")
    return float(
        np.mean([adjusted_rand_score(rows["topic"], rows["interest"]) for _, rows in listed.groupby("user_id")])
    )


def faithfulness(model: mindrec.Recommender, test: mindrec.Holdout) -> list[dict[str, Any]]:
    """How far an item's score falls when three clicks are removed from the history.

    The item is each user's best, and their best from an older interest: one whose three heaviest clicks are not
    among the three newest.
    """
    rng, drops = np.random.default_rng(0), []
    history = test.sample(300).history
    for _, events in (history.sort_values("timestamp", kind="stable") if "timestamp" in history else history).groupby(
        "user_id"
    ):
        clicks = events["item_id"].to_numpy()[-(model.config.window or 0) :]
        if len(clicks) < 3 * REMOVED:
            continue
        explained = model.explain(history=clicks, k=50, clicks=REMOVED)
        older = explained[explained.groupby("rank")["age"].transform("min") >= REMOVED]
        for kind, rows in {"best": explained[:REMOVED], "from an older interest": older[:REMOVED]}.items():
            if len(rows):
                removals = {
                    "heaviest": rows["age"].to_numpy(int),
                    "random": rng.choice(len(clicks), REMOVED, replace=False),
                    "newest": np.arange(REMOVED),
                }
                after = {
                    name: model.recommend(history=np.delete(clicks, -1 - ages), candidates=rows["item_id"])
                    for name, ages in removals.items()
                }
                drops.append(
                    {"item": kind}
                    | {name: rows["score"].iloc[0] - listed["score"].item() for name, listed in after.items()}
                )
    return [
        {"item": kind, "users": len(rows)}
        | {f"{name} removed": f"{rows[name].mean():.2f} ±{1.96 * rows[name].sem():.2f}" for name in rows.columns[1:]}
        for kind, rows in pd.DataFrame(drops).groupby("item")
    ]


def trade_off(model: mindrec.Recommender, test: mindrec.Holdout, category: str, path: Path) -> list[dict[str, Any]]:
    rows = []
    for by in ("interest", category):
        for diversity in (0, 0.25, 0.5, 0.75, 1):
            means = mindrec.evaluate(model, test, k=10, diversity=diversity, diversify_by=by).mean()
            rows.append(
                {
                    "by": by,
                    "diversity": diversity,
                    **means[["hit_rate@10", "interests_in_use@10", "category_coverage@10"]],
                }
            )
    figure = Figure((9, 3.4), layout="constrained")
    for axes, measure in zip(
        figure.subplots(1, 2, sharey=True), ("interests_in_use@10", "category_coverage@10"), strict=True
    ):
        for by, curve in pd.DataFrame(rows).groupby("by"):
            axes.plot(curve[measure], curve["hit_rate@10"], marker="o", label=f"by {by}")
        axes.set(xlabel=measure, ylabel="hit_rate@10")
        axes.legend(title="diversity 0 to 1")
    figure.savefig(path)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/diversity.png"))
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for name in ("demo", "ml-100k"):
        data = load(name)
        train, test = mindrec.split(data.events)
        # The demo's features would give its topics away.
        model = mindrec.Recommender().fit(train, item_features=None if name == "demo" else data.items)
        print(name)
        print_table(faithfulness(model, test))
        if name == "demo":
            print(f"adjusted Rand index: {topic_agreement(model, test, data.items):.3f}\n")
        else:
            print_table(trade_off(model, test, "genres", args.out))


if __name__ == "__main__":
    main()
