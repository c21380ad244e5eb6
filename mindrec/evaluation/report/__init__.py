"""Self-contained HTML pages: one about a trained model, and one about the lists that it served."""

from dataclasses import asdict
from typing import Any

import jinja2

from mindrec.evaluation import examples
from mindrec.evaluation.assessment import LABELS, Assessment, best_baseline, scored_options
from mindrec.evaluation.live_assessment import LiveAssessment
from mindrec.evaluation.outcomes import CLICK_RATE, Outcomes, comparison_table, outcomes_table
from mindrec.evaluation.report import charts
from mindrec.models.recommender import Recommender

EXAMPLE_USERS = 3
SHELF_LENGTH = 5
REASONS = 5


def render_report(
    model: Recommender,
    name: str,
    data: dict[str, Any],
    headline: list[str],
    verdict: str,
    assessments: list[Assessment],
    live: LiveAssessment | None,
) -> str:
    """Return the training report as HTML. Example users appear without their ids.

    Args:
        model: The model to show examples from.
        name: The page's title.
        data: The log's summary, from `summarize_events`.
        headline: The lines that lead the page.
        verdict: The same in one exact sentence.
        assessments: Each cut's results, oldest first. Empty if nothing was held out.
        live: The replay, if there was one.
    """
    users = examples.example_users(model, EXAMPLE_USERS)
    options = scored_options(assessments)
    if live is not None:
        options["when"] = live.comparison.when
    page: dict[str, Any] = {
        "name": name,
        "data": data,
        "live": live,
        "config": asdict(model.config),
        "curves": charts.learning_curves(model.learning_curve),
        "map": charts.item_map(model, users[0]) if users else None,
        "pages": [_home_page(model, user, options) for user in users],
        "flows": [examples.routing_diagram(model, user, **options) for user in users],
        "colours": charts.INTEREST_COLOURS,
    }
    if assessments:
        newest = assessments[-1]
        means = newest.means()
        rival = best_baseline(newest.comparison)
        page |= {
            "headline": headline,
            "verdict": verdict,
            "cuts": assessments,
            "result": newest,
            "means": means,
            "rival": rival,
            "rival_label": LABELS[rival],
            "best": means.fillna(-1).to_numpy().argmax(axis=1),
            "slices": charts.recall_by_group(newest),
        }
    return _render("report", page)


def render_outcomes(outcomes: Outcomes, name: str, by: list[str]) -> str:
    """Return the page about served lists as HTML. `by` groups the rows of its table."""
    arms = outcomes.table(outcomes.groupings(["arm"]))
    if outcomes.test is not None and "test" in arms:
        arms = arms[arms["test"] == outcomes.test.name]
    page = {
        "name": name,
        "outcomes": outcomes,
        "arms": list(arms[arms["metric"] == CLICK_RATE].itertuples()),
        "tests": [
            (test, comparison_table(test), charts.relative_gains(test)) for test in outcomes.tests
        ],
        "by_day": charts.outcomes_by_day(outcomes.table(["day", "arm"])),
        "table": outcomes_table(outcomes.table(by), by),
    }
    return _render("outcomes", page)


def _render(kind: str, page: dict[str, Any]) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    return templates.get_template(f"{kind}.html.jinja").render(page, kind=kind)


def _home_page(model: Recommender, user: Any, options: dict[str, Any]) -> dict[str, Any]:
    shelves = model.shelves([user], k=SHELF_LENGTH, **options)
    return {
        "shelves": examples.as_shelves(model, shelves),
        "reasons": examples.top_with_reasons(model, user, REASONS, **options),
    }
