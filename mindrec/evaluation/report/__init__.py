"""One self-contained HTML page about a trained model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from mindrec.data.splits import Holdout
from mindrec.evaluation.comparison import Comparison
from mindrec.evaluation.report import charts
from mindrec.evaluation.report.flows import example_users, flow
from mindrec.models.recommender import Recommender
from mindrec.system import replacing


def write_report(
    path: Path, model: Recommender, name: str, data: dict[str, Any], result: tuple[Comparison, Holdout] | None
) -> None:
    """`data` is the summary of the log. Users appear without their ids."""
    users = example_users(model, 3)
    page: dict[str, Any] = {
        "name": name,
        "data": data,
        "config": asdict(model.config),
        "curves": charts.learning_curves(model.learning_curve),
        "map": charts.item_map(model, users[0]) if users else None,
        "flows": [flow(model, user) for user in users],
        "colours": charts.INTEREST_COLOURS,
    }
    if result is not None:
        comparison, test = result
        means = np.column_stack([rows.loc[comparison.metrics, "mean"] for rows in comparison.summaries.values()])
        page |= {
            "comparison": comparison,
            "best": means.argmax(axis=1),
            "slices": charts.slices(model, comparison, test),
        }
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    with replacing(path) as scratch:
        scratch.write_text(templates.get_template("report.html.jinja").render(page), "utf-8")
