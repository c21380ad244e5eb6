"""Printing results as text for a terminal."""

import pandas as pd

from mindrec.cli.text import aligned, print_lines
from mindrec.evaluation.examples import as_shelves, titles_of
from mindrec.models.recommender import Recommender

LINE_WIDTH = 100
LIST_COLUMNS = ["user_id", "item_id", "score", "rank", "interest"]


def print_table(table: pd.DataFrame) -> None:
    """Print a frame in aligned columns, without its index."""
    print_lines(aligned([list(table.columns), *table.itertuples(index=False)]))


def print_shelves(model: Recommender, heading: str, shelves: pd.DataFrame) -> None:
    """Print one user's rows of `model.shelves`: each label, and its titles under it."""
    print_lines(["", heading])
    for shelf in as_shelves(model, shelves):
        print_lines([f"  {shelf.label}"])
        print_lines(f"    {line}" for line in _wrapped(shelf.titles))


def print_interests(
    model: Recommender, heading: str, weights: pd.DataFrame, listed: pd.DataFrame
) -> None:
    """Print one user's interests: the clicks that built each, and the items that it retrieved.

    `weights` has the rows of `model.interests`, and `listed` those of `model.recommend`.
    """
    print_lines(["", heading])
    if "pinned" in listed:
        is_pinned = listed["pinned"]
        listed = listed.drop(columns="pinned")
        _print_ranks(model, listed[is_pinned])
        listed = listed[~is_pinned]
    for interest, clicks in weights.groupby("interest"):
        print_lines([f"interest {interest}"])
        for weight, label in zip(clicks["weight"], _labels(model, clicks), strict=True):
            print_lines([f"  clicked {weight:4.0%}  {label}"])
        _print_ranks(model, listed[listed["interest"] == interest])
    popular = listed[listed["interest"].isna()]
    if len(popular):
        print_lines(["popular items" if len(weights) else "no known clicks, so popular items"])
        _print_ranks(model, popular)


def _wrapped(titles: list[str]) -> list[str]:
    """Put as many titles on a line as fit. Unlike `textwrap`, this never breaks a title."""
    lines = titles[:1]
    for title in titles[1:]:
        joined = f"{lines[-1]} | {title}"
        if len(joined) <= LINE_WIDTH:
            lines[-1] = joined
        else:
            lines.append(title)
    return lines


def _print_ranks(model: Recommender, listed: pd.DataFrame) -> None:
    """Print a line for each item, with its reason and any attributes that were asked for."""
    extras = listed.iloc[:, len(LIST_COLUMNS) :]
    rows = zip(listed["rank"], _labels(model, listed), extras.to_numpy(object), strict=True)
    for rank, label, values in rows:
        notes = []
        for name, value in zip(extras.columns, values, strict=True):
            if not pd.isna(value) and value != "":
                notes.append(value if name == "reason" else f"{name} {value}")
        line = f"  -> rank {rank:4}  {label}"
        print_lines([f"{line}  ({'; '.join(notes)})" if notes else line])


def _labels(model: Recommender, rows: pd.DataFrame) -> list[str]:
    """Return "title [id]" for each item, or the id alone for one without a title."""
    pairs = zip(rows["item_id"], titles_of(model, rows["item_id"]), strict=True)
    return [title if title == str(item) else f"{title} [{item}]" for item, title in pairs]
