"""Results as text for a terminal."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from mindrec.evaluation.comparison import Comparison
from mindrec.models.recommender import Recommender
from mindrec.system import printable


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line).rstrip(), flush=True)


def print_table(table: pd.DataFrame) -> None:
    rows = [[printable(cell) for cell in row] for row in [table.columns, *table.itertuples(index=False)]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print_lines("  ".join(map(str.ljust, row, widths)) for row in rows)


def print_comparison(comparison: Comparison, split: str) -> None:
    counts = comparison.counts
    print_lines(["", f"split by {split}: {counts['targets']:,} targets of {counts['users']:,} users, 95% intervals"])
    print_table(comparison.table().reset_index(names=""))
    print_lines(
        [", ".join(f"{name} {value:.2f}" for name, value in comparison.diagnostics.items()), *comparison.notes()]
    )


def print_interests(model: Recommender, heading: str, weights: pd.DataFrame, listed: pd.DataFrame) -> None:
    """One user's `interests`, each with the recommendations that it retrieved."""
    print_lines(["", heading])
    for interest, clicks in weights.groupby("interest"):
        print_lines([f"interest {interest}"])
        print_lines(
            f"  clicked {weight:4.0%}  {label}"
            for weight, label in zip(clicks["weight"], _labels(model, clicks), strict=True)
        )
        _print_ranks(model, listed[listed["interest"] == interest])
    if len(popular := listed[listed["interest"].isna()]):
        print_lines(["no known clicks, so popular items"])
        _print_ranks(model, popular)


def _print_ranks(model: Recommender, listed: pd.DataFrame) -> None:
    print_lines(
        f"  -> rank {rank:4}  {label}" for rank, label in zip(listed["rank"], _labels(model, listed), strict=True)
    )


def _labels(model: Recommender, rows: pd.DataFrame) -> list[Any]:
    pairs = zip(rows["item_id"], model._titles(rows["item_id"]), strict=True)
    return [title if title == str(item) else f"{title} [{item}]" for item, title in pairs]
