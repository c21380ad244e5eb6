"""One self-contained HTML page about a trained model."""

from dataclasses import asdict
from typing import Any

import jinja2

from mindrec.evaluation.assessment import LABELS, Assessment, best_baseline
from mindrec.evaluation.examples import example_users
from mindrec.evaluation.report import charts
from mindrec.evaluation.report.flows import flow, home_page
from mindrec.models.recommender import Recommender


def render_report(
    model: Recommender, name: str, data: dict[str, Any], verdict: str, assessments: list[Assessment]
) -> str:
    """`data` is the summary of the log, and `assessments` has each cut's results. Users appear without their ids."""
    users = example_users(model, 3)
    exclude_seen = all(each.protocol.exclude_seen for each in assessments)
    page: dict[str, Any] = {
        "name": name,
        "data": data,
        "config": asdict(model.config),
        "curves": charts.learning_curves(model.learning_curve),
        "map": charts.item_map(model, users[0]) if users else None,
        "pages": [home_page(model, user, exclude_seen) for user in users],
        "flows": [flow(model, user, exclude_seen) for user in users],
        "colours": charts.INTEREST_COLOURS,
    }
    if assessments:
        newest = assessments[-1]
        means, rival = newest.means(), best_baseline(newest.comparison)
        page |= {
            "verdict": verdict,
            "cuts": assessments,
            "result": newest,
            "means": means,
            "rival": rival,
            "rival_label": LABELS[rival],
            "best": means.fillna(-1).to_numpy().argmax(axis=1),
            "slices": charts.slices(newest),
        }
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    return templates.get_template("report.html.jinja").render(page)
