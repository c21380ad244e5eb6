"""The command `mindrec outcomes`."""

import argparse
import json
from pathlib import Path

from mindrec.cli.arguments import add_folder_and_store_arguments, comma_list
from mindrec.cli.printing import print_table
from mindrec.cli.text import print_lines
from mindrec.errors import ConfigError
from mindrec.evaluation.outcomes import (
    GROUPINGS,
    WINDOW,
    Outcomes,
    checked_groupings,
    comparison_table,
    outcomes_table,
)
from mindrec.serving.records import records
from mindrec.system import replacing, require_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_and_store_arguments(parser)
    add = parser.add_argument
    add(
        "--by",
        type=comma_list,
        default=GROUPINGS,
        metavar="A,B",
        help="any of day, version, placement, arm and test (default: day,version,arm)",
    )
    add(
        "--window",
        default=WINDOW,
        metavar="DURATION",
        help="an event without a list_id is credited to the user's last list that held the item, "
        f"if that was served at most so long before (default: {WINDOW})",
    )
    add("--since", metavar="DURATION", help="only the lists of this last period, such as 14d")
    add("--json", action="store_true", help="print one JSON object")
    add("--out", type=Path, metavar="FILE", help="also write an .html page with plots")


def run(args: argparse.Namespace) -> None:
    """Report click rates, conversions and value of the recorded lists, and judge A/B tests."""
    by = checked_groupings(args.by)
    if args.out:
        if args.out.suffix != ".html":
            raise ConfigError(f"--out must end in .html, not {args.out.name!r}")
        require_writable(args.out.parent)
    outcomes = Outcomes.read(args.model, args.window, args.since, args.store)
    by = outcomes.groupings(by)
    if args.out:
        from mindrec.evaluation.report import render_outcomes  # keeps matplotlib out of --help

        with replacing(args.out) as scratch:
            scratch.write_text(render_outcomes(outcomes, args.model.resolve().name, by), "utf-8")
    rows = outcomes.frame(by)
    if args.json:
        if "day" in by:
            rows["day"] = rows["day"].dt.strftime("%Y-%m-%d")
        print(json.dumps({**rows.attrs, "rows": records(rows)}))
        return
    if not outcomes.tests:
        print_lines([outcomes.verdict, ""])
    for test in outcomes.tests:
        print_lines([test.verdict, *test.notes, ""])
        print_table(comparison_table(test))
        print_lines([""])
    print_table(outcomes_table(rows, by))
    print_lines(["each metric is per list, with a 95% interval over users", *outcomes.credit_notes])
    if args.out:
        print_lines([f"page: {args.out}"])
