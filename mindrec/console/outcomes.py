"""The page about what came of the served lists."""

import asyncio
from typing import Any

from starlette.responses import Response

from mindrec.console.views import PageView
from mindrec.console.wording import figure_label
from mindrec.evaluation.outcomes import (
    CLICK_RATE,
    VALUE,
    Outcomes,
    comparison_table,
    outcomes_table,
)
from mindrec.serving.placements import MAX_OUTCOME_LISTS

PERIODS = {"1d": "24 hours", "7d": "7 days", "14d": "14 days", "35d": "35 days"}
DEFAULT_PERIOD = "14d"


async def show(view: PageView) -> Response:
    """Shows each test's verdict, and the figures by placement and day."""
    since = view.text("since") if view.text("since") in PERIODS else DEFAULT_PERIOD
    service = view.server.service
    outcomes = await service.placements.outcomes(since)
    report = None if outcomes is None else await asyncio.to_thread(_report, outcomes)
    return await view.render(
        "outcomes",
        since=since,
        periods=PERIODS,
        outcomes=outcomes,
        report=report,
        limit=MAX_OUTCOME_LISTS,
        records_lists=service.records_lists,
        takes_events=service.intake is not None,
    )


def _report(outcomes: Outcomes) -> dict[str, Any]:
    from mindrec.evaluation.report import charts  # so that a worker has matplotlib only if needed

    totals = outcomes.table(["placement"]).sort_values("lists", ascending=False, kind="stable")
    by_day = outcomes.table(["placement", "day"])
    # The style sheet has these colours in the same order, for the legend.
    colours = dict(zip(totals["placement"].unique(), charts.INTEREST_COLOURS, strict=False))
    plotted = [*(name for name in (CLICK_RATE, VALUE) if name in outcomes.credits), "lists"]
    days = outcomes_table(by_day, ["day", "placement"])
    return {
        "totals": outcomes_table(totals, ["placement"]),
        "days": days.sort_values("day", ascending=False, kind="stable"),
        "plotted": list(colours),
        "placement_count": totals["placement"].nunique(),
        "charts": {figure_label(n): charts.placements_by_day(by_day, n, colours) for n in plotted},
        "tests": [
            {
                "test": test,
                "verdict": test.verdict,
                "table": comparison_table(test),
                "chart": charts.relative_gains(test, charts.SMALL_WIDTH, figure_label),
            }
            for test in outcomes.tests
        ],
    }
