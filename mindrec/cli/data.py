"""The flags that name a log and its features, and the functions that load them."""

import argparse
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from mindrec.cli.arguments import Flags, comma_list
from mindrec.data.events import Dataset
from mindrec.errors import ConfigError, DataError, quote_values
from mindrec.io.dataset import features_for, recbole_features, with_features
from mindrec.io.demo import demo_data
from mindrec.io.feature_files import FeatureOptions
from mindrec.io.interactions import FINDINGS, LogReader, describe_counts
from mindrec.io.movielens import SHA256, load_movielens

log = logging.getLogger(__name__)

MOVIELENS = {"movielens": "100k"} | {f"ml-{size}": size for size in SHA256}


def add_data_arguments(
    parser: argparse.ArgumentParser,
    *,
    required: bool = True,
    features: bool = True,
    impressions: bool = False,
) -> Flags:
    """Add --data and the flags that say how to read it, and return their group.

    `features` adds --items and --users, and `impressions` adds --impressions.
    """
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        required=required,
        metavar="NAME|PATH",
        help="the log of events: a file, a folder or a glob; or demo, movielens, ml-1m and so on",
    )
    if impressions:
        text = "a row for each time that an item was shown"
        group.add_argument("--impressions", metavar="PATH", help=text)
    add_reading_arguments(group, features=features)
    return group


def add_reading_arguments(group: Flags, *, features: bool = True) -> None:
    """Add the flags that say how to read a log, and with `features` also --items and --users."""
    add = group.add_argument
    for role in ("user", "item", "time"):
        text = f"the {role} column's name or position from 0 (default: detected)"
        if role == "time":
            text += "; Date+Time joins two, and none takes the order of the rows"
        add(f"--{role}-col", metavar="COLUMN", help=text)
    add(
        "--visitor-col",
        metavar="COLUMN",
        help="the column of cookies or devices (default: detected beside a user column)",
    )
    add(
        "--click-col",
        metavar="COLUMN",
        help="a 0/1 column of --data: clicked rows are the events, and all rows are impressions "
        "(default: detected); none takes every row as an event",
    )
    add(
        "--event-col",
        metavar="COLUMN",
        help="the column of kinds, such as view and purchase (default: detected); with none, "
        "every row is a click",
    )
    add(
        "--impression-events",
        type=comma_list,
        metavar="A,B",
        help="kinds which say that an item was only shown, beside those such as view_item_list",
    )
    add(
        "--guests",
        type=comma_list,
        metavar="A,B",
        help="the ids that stand for all guests, such as 0 (default: detected); or none",
    )
    add(
        "--zones",
        type=comma_list,
        metavar="NAME=ZONE,...",
        help="what the names of time zones stand for, such as CST=-06:00",
    )
    add("--sheet", metavar="NAME", help="of an xlsx file (default: the one with a log's header)")
    add("--day-first", action="store_true", default=None, help="read 1/2/2024 as 1 February")
    add(
        "--month-first",
        action="store_false",
        default=None,
        dest="day_first",
        help="read it as January 2",
    )
    add(
        "--encoding",
        metavar="NAME",
        help="of the text files, such as cp1251 (default: Unicode, or else Western)",
    )
    add(
        "--where",
        action="append",
        default=[],
        metavar="CONDITION",
        help="keep rows such as 'Quantity>0'; repeatable",
    )
    add(
        "--event-types",
        type=lambda text: tuple(comma_list(text)),
        default=[],
        metavar="A,B",
        help="keep only these kinds of event",
    )
    for side in ("user", "item"):
        add(f"--min-{side}-events", type=int, default=1, metavar="N", help=f"drop rarer {side}s")
    for side in ("items", "users") if features else ():
        add(f"--{side}", metavar="PATH", help=f"a file of the {side}' ids and features")
        add(f"--{side}-id-col", metavar="COLUMN", help="that file's id column")
        add(f"--{side}-sheet", metavar="NAME", help="its sheet, if it is an xlsx file")
        add(
            f"--{side}-numeric",
            type=comma_list,
            default=[],
            metavar="A,B",
            help="its whole numbers that are amounts",
        )


def add_features(args: argparse.Namespace, data: Dataset) -> Dataset:
    """Return the data set with the features that --items and --users name."""
    for side in ("item", "user"):
        if (features := load_features(args, side, None, data.events)) is not None:
            data = with_features(data, side, features)
    return data


def load_log(
    args: argparse.Namespace, remembered: dict[str, Any] | None = None, *, allow_empty: bool = False
) -> tuple[Dataset, pd.DataFrame | None]:
    """Load the events of --data, and any impressions: those of --click-col, or of --impressions.

    `remembered` is the `attrs["reading"]["options"]` of the log that a model was trained on. Each
    applies unless a flag replaces it. With `allow_empty`, a day without events is no error.
    """
    data, impressions = _load_data(args, remembered, allow_empty=allow_empty)
    if getattr(args, "impressions", None) is None:
        return data, impressions
    if impressions is not None:
        raise ConfigError(
            "--data already gives impressions, by its click column or its kinds of event: leave "
            "out --impressions, or pass --click-col '' and a --where that keeps the clicks"
        )
    return data, load_impressions(args, data.events.attrs.get("reading", {}).get("options"))


def load_impressions(
    args: argparse.Namespace, log_options: dict[str, Any] | None
) -> pd.DataFrame | None:
    """Load --impressions, with the log's encoding and order of dates.

    The file's columns have either the usual names or those of the log.
    """
    if args.impressions is None:
        return None
    options = (log_options or {}) | given_options(args)
    kept = ("day_first", "encoding", "zones", "guests", "impression_events", *FINDINGS)
    shared = {name: options[name] for name in kept if name in options}
    return LogReader(**shared).read_impressions(args.impressions)


def _load_data(
    args: argparse.Namespace, remembered: dict[str, Any] | None, *, allow_empty: bool
) -> tuple[Dataset, pd.DataFrame | None]:
    given = given_options(args)
    inherited = {name: value for name, value in (remembered or {}).items() if name not in given}
    reader = LogReader(**given, **inherited)
    if _is_built_in(args.data):
        data = _load_built_in(args.data)
        if given or inherited:
            data = data._replace(events=reader.read(data.events).events)
        return data, None
    try:
        data = reader.read(args.data, allow_empty=allow_empty)
    except DataError as error:
        shown = [
            f"{name}={value!r}"
            for name, value in inherited.items()
            if name not in FINDINGS and value not in (None, [])
        ]
        if not shown:
            raise
        raise DataError(
            f"{error} (read as in training, with {', '.join(shown)}; "
            "a flag replaces its option, and --where '' clears the filter)"
        ) from error
    return data, reader.impressions


def _is_built_in(name: str) -> bool:
    return name == "demo" or name in MOVIELENS


def _load_built_in(name: str) -> Dataset:
    if Path(name).exists():
        message = "--data %s is the built-in set; for the path of that name, write ./%s"
        log.warning(message, name, name)
    return demo_data() if name == "demo" else load_movielens(MOVIELENS[name])


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the `LogReader` options that were set by a flag."""
    flags = {
        "user": args.user_col,
        "visitor": args.visitor_col,
        "item": args.item_col,
        "time": False if args.time_col == "none" else args.time_col,
        "day_first": args.day_first,
        "encoding": args.encoding,
        "event": False if args.event_col == "none" else args.event_col,
        "impression_events": args.impression_events,
        "guests": [] if args.guests == ["none"] else args.guests,
        "sheet": args.sheet,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    if args.zones is not None:
        if not all("=" in pair for pair in args.zones):
            raise ConfigError("--zones takes names with their zones, such as CST=-06:00")
        given["zones"] = dict(pair.rsplit("=", 1) for pair in args.zones)
    if args.click_col is not None:
        # '' clears a remembered one.
        given["click"] = False if args.click_col == "none" else args.click_col or None
    if args.where:
        given["where"] = [condition for condition in args.where if condition.strip()]
    # The default is a list, so an empty tuple shows that the flag was given as ''.
    if args.event_types != []:
        given["event_types"] = args.event_types
    minimums = {"min_user_events": args.min_user_events, "min_item_events": args.min_item_events}
    return given | {name: least for name, least in minimums.items() if least != 1}


def load_features(
    args: argparse.Namespace,
    side: str,
    default: pd.DataFrame | None,
    events: pd.DataFrame | None = None,
) -> pd.DataFrame | None:
    """Load --items or --users, for the `side` "item" or "user", or else return `default`.

    The ids in `events` choose the file's id column, and the log's encoding and order of dates
    apply to it too.
    """
    path = getattr(args, f"{side}s")
    options = feature_options(args, side)
    if path is None and args.data and not _is_built_in(args.data):
        path = recbole_features(args.data, side)
    if path is not None:
        return features_for(events, path, side, options)
    if options.id or options.numeric or options.sheet:
        raise ConfigError(
            f"--{side}s-id-col, --{side}s-numeric and --{side}s-sheet describe the file given as "
            f"--{side}s"
        )
    return default


def feature_options(args: argparse.Namespace, side: str) -> FeatureOptions:
    """Return what the flags say about the file of the `side` "item" or "user"."""
    id_column, numeric, sheet = (
        getattr(args, f"{side}s_{name}") for name in ("id_col", "numeric", "sheet")
    )
    return FeatureOptions(id_column, numeric, args.day_first, args.encoding, sheet)


def describe_data(summary: dict[str, Any]) -> list[str]:
    """Format the result of `summarize_events` as lines to print."""
    lines = ["{events:,} events, {users:,} users, {items:,} items".format(**summary)]
    if "visitors" in summary:
        lines[0] += ", {visitors:,} visitors".format(**summary)
    if columns := summary.get("columns"):
        chosen = ", ".join(f"{role} = {name}" for role, name in columns.items())
        files = "1 file" if summary["files"] == 1 else f"{summary['files']:,} files"
        files += f" in {summary['encoding']}" if summary.get("encoding") else ""
        order = "" if "time" in columns else "; no times, so row order decides"
        lines.append(f"{files}; columns: {chosen}{order}")
    for is_guest, meaning in (True, "stand for all guests"), (False, "are taken as people"):
        if ids := [
            id for id, found in summary.get("placeholders", {}).items() if found == is_guest
        ]:
            lines.append(f"ids that {meaning}: {quote_values(ids)} (choose with --guests)")
    if summary.get("left_out"):
        lines.append(f"rows left out: {describe_counts(summary['left_out'])}")
    return lines
