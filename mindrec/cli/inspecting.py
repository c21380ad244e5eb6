"""The command `mindrec inspect`. It imports no torch, which takes longer than most files do."""

import argparse
import warnings
from contextlib import suppress

import pandas as pd

from mindrec.cli.data import (
    add_reading_arguments,
    describe_data,
    feature_options,
    given_options,
    load_features,
)
from mindrec.cli.text import aligned, print_lines
from mindrec.data.events import summarize_events
from mindrec.data.features import cell_text, describe_feature, title_column
from mindrec.data.ids import Vocabulary
from mindrec.data.meanings import describe_kinds
from mindrec.data.times import unix_unit
from mindrec.errors import DataError, MindrecError, quote_values
from mindrec.io.dataset import features_for
from mindrec.io.interactions import LogReader, describe_counts
from mindrec.io.roles import MissingColumnError
from mindrec.io.tables import read_tables
from mindrec.system import between

CONTENTS = ("log", "items", "users")
_CELL_WIDTH = 32
_SHOWN_COLUMNS = 12
# Each role of a log's column, in words, with the flag that chooses it.
_ROLES = {
    "user": ("the user", "--user-col"),
    "visitor": ("the visitor", "--visitor-col"),
    "item": ("the item", "--item-col"),
    "time": ("the time", "--time-col"),
    "clock": ("the time of day", "--time-col DATE+TIME"),
    "zone": ("the time zone", "--zones"),
    "event": ("the kind of event", "--event-col"),
    "status": ("the kind, where it undoes an order", "--event-col none"),
    "click": ("whether the item was clicked", "--click-col"),
    "event_id": ("the event's id", ""),
    "title": ("the item's title", ""),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `inspect`."""
    add = parser.add_argument
    add("data", metavar="FILE", help="a log or a catalogue: a file, a folder or a glob")
    add("--as", choices=CONTENTS, dest="content", help="what FILE holds (default: detected)")
    add("--rows", type=between(0, 1000), default=5, metavar="N", help="how many rows to show")
    add_reading_arguments(parser.add_argument_group("data"))


def run(args: argparse.Namespace) -> None:
    """Show how a log or a catalogue is read, without training.

    It takes the flags with which `train` reads its files. With --items or --users, it also shows
    how that file joins the log.
    """
    try:
        if args.content in (None, "log"):
            _inspect_log_or_features(args)
        else:
            _inspect_features(args, args.content.removesuffix("s"))
    except DataError:
        # Seeing the cells helps to choose the flags.
        print_lines(_first_rows(_first_table(args), args.rows, "as the file has them"))
        raise


def _inspect_log_or_features(args: argparse.Namespace) -> None:
    """Take a file without users for a catalogue, and one without items for profiles."""
    try:
        _inspect_log(args)
    except MissingColumnError as no_log:
        if args.content is not None:
            raise
        side = "item" if no_log.role == "user" else "user"
        try:
            _inspect_features(args, side)
        except DataError as error:
            raise DataError(f"as a log, {no_log}. As a file of {side}s, {error}") from error
        print_lines(["", f"if it is a log, name its {no_log.role} column: --{no_log.role}-col"])


def _inspect_log(args: argparse.Namespace) -> None:
    reader = LogReader(**given_options(args))
    events = reader.read(args.data, allow_empty=True).events
    impressions = reader.impressions
    columns, unused = reader.columns_used()
    summary = summarize_events(events) | {"columns": None}
    roles = [(columns[role], *_ROLES[role]) for role in _ROLES if role in columns]
    encoding = f", in {summary['encoding']}" if summary.get("encoding") else ""
    print_lines([f"{args.data} is read as a log{encoding}", ""])
    print_lines(aligned([("column", "becomes", "change with"), *roles]))
    if unused:
        print_lines([f"not used: {quote_values(unused, 40)}"])
    print_lines(["", *describe_data(summary), *describe_kinds(summary), _describe_times(events)])
    if impressions is not None:
        print_lines(
            [f"{len(impressions):,} impressions (choose with --click-col, --impression-events)"]
        )
    print_lines([*_first_rows(events, args.rows), "", "to leave out rows: --where, --event-types"])
    for side in ("item", "user"):
        features = load_features(args, side, None, events)
        if features is not None:
            name = getattr(args, f"{side}s") or args.data
            used = events[f"{side}_id"].dropna().drop_duplicates()
            known = (Vocabulary(features[f"{side}_id"]).codes(used) >= 0).sum()
            print_lines(["", *_describe_features(features, side, name, args.rows), ""])
            print_lines([f"it has {known:,} of the log's {len(used):,} {side}s"])


def _inspect_features(args: argparse.Namespace, side: str) -> None:
    options = feature_options(args, side)
    options = options._replace(sheet=options.sheet or args.sheet)
    frame = features_for(None, args.data, side, options)
    print_lines(_describe_features(frame, side, args.data, args.rows))


def _describe_features(frame: pd.DataFrame, side: str, source: str, rows: int) -> list[str]:
    reading = frame.attrs["reading"]
    title = title_column(frame.columns) if side == "item" else None
    table = [("column", "becomes", "change with")]
    table.append((reading["columns"][side], f"the {side}'s id", f"--{side}s-id-col"))
    for name in frame.columns.drop(f"{side}_id"):
        meaning = "the title" if name == title else describe_feature(frame[name], side)
        are_digits = frame[name].dropna()[:100].astype(str).str.fullmatch(r"\d+").all()
        flag = f"--{side}s-numeric" if are_digits and name != title else ""
        table.append((name, meaning, "--day-first, --month-first" if "date" in meaning else flag))
    lines = [f"{source} is read as {len(frame):,} {side}s", "", *aligned(table)]
    if reading["left_out"]:
        lines += ["", f"rows left out: {describe_counts(reading['left_out'])}"]
    return lines + _first_rows(frame, rows)


def _describe_times(events: pd.DataFrame) -> str:
    if "timestamp" not in events or events.empty:
        return "no times, so row order decides (choose with --time-col)"
    first, last = events["timestamp"].min(), events["timestamp"].max()
    if events["timestamp"].dtype.kind == "M":
        order = {True: ", day first", False: ", month first", None: ""}
        day_first = events.attrs.get("reading", {}).get("options", {}).get("day_first")
        return f"times from {first} to {last} UTC{order[day_first]} (--day-first, --month-first)"
    unit = unix_unit(events["timestamp"].median())
    if unit is None:
        return f"times from {first} to {last}, in an unknown unit (train takes --time-unit)"
    with suppress(ValueError, OverflowError):  # a wrong time may be past any calendar
        first, last = (pd.Timestamp(each, unit=unit) for each in (first, last))
    return f"times from {first} to {last} UTC, written as Unix times in {unit}"


def _first_table(args: argparse.Namespace) -> pd.DataFrame:
    """Return the first rows of the source as it has them, or none if it can't be read."""
    named = [args.user_col, args.visitor_col, args.item_col, args.time_col]
    with suppress(MindrecError), warnings.catch_warnings(action="ignore"):
        for table in read_tables(args.data, "inter", named, args.encoding, args.sheet):
            return table.data[: args.rows].to_pandas()
    return pd.DataFrame()


def _first_rows(frame: pd.DataFrame, count: int, how: str = "as they are read") -> list[str]:
    head = frame.iloc[:count, :_SHOWN_COLUMNS]
    if head.empty:
        return []
    rows = [[cell_text(cell) or "" for cell in row] for row in head.itertuples(index=False)]
    more = f", in the first {_SHOWN_COLUMNS} columns" if frame.shape[1] > _SHOWN_COLUMNS else ""
    shortened = [[_shortened(cell) for cell in row] for row in [list(head.columns), *rows]]
    return ["", f"the first rows, {how}{more}:", *aligned(shortened)]


def _shortened(cell: str) -> str:
    return cell if len(cell) <= _CELL_WIDTH else cell[: _CELL_WIDTH - 3] + "..."
