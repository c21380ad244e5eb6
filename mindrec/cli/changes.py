"""The commands that change a saved model's facts: forget and set-items."""

import argparse
from pathlib import Path

import pandas as pd

from mindrec.cli.arguments import (
    add_folder_and_store_arguments,
    comma_list,
)
from mindrec.cli.requests import IDS, ids_in
from mindrec.cli.text import print_lines
from mindrec.data.column_types import CONTENTS
from mindrec.data.ids import visitor_token
from mindrec.errors import ConfigError, DataError, quote_values, warn
from mindrec.io import read_attributes
from mindrec.storage import facts
from mindrec.storage.saving import forget_users
from mindrec.storage.versions import unknown_items, user_ids


def add_forget_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_and_store_arguments(parser)
    parser.add_argument("--user", **IDS, default=[], help="separated by spaces or commas")
    parser.add_argument("--visitor", **IDS, default=[], help="cookies or devices")


def run_forget(args: argparse.Namespace) -> None:
    """Erase users or visitors from every version and the store, and delete the report."""
    if not args.user and not args.visitor:
        raise ConfigError("one of the arguments --user, --visitor is required")
    users = list(dict.fromkeys(ids_in(args.user, user_ids(args.model))))
    visitors = list(dict.fromkeys(args.visitor))
    removed = forget_users(args.model, [*users, *map(visitor_token, visitors)], args.store)
    users += visitors
    kept_out = "Their events up to now will be left out of later files too"
    if not removed:
        raise DataError(
            f"nobody was removed: {args.model} has no user {quote_values(users)}. {kept_out}"
        )
    if removed < len(users):
        warn(f"{len(users) - removed:,} of the ids are not in {args.model}. {kept_out}")
    print_lines([f"users removed from {args.model}: {removed:,}"])


def add_set_items_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_and_store_arguments(parser)
    add = parser.add_argument
    add(
        "--items",
        metavar="PATH",
        help="an id column and any others, such as stock or available",
    )
    add(
        "--types",
        type=comma_list,
        default=[],
        metavar="COLUMN=TYPE,...",
        help=f"change columns' types, converting their stored cells: {', '.join(CONTENTS)}",
    )
    add("--items-id-col", metavar="COLUMN", help="that file's id column")
    add("--items-sheet", metavar="NAME", help="its sheet, if it is an xlsx file")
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
        help="of a text file, such as cp1251 (default: Unicode, or else Western)",
    )


def run_set_items(args: argparse.Namespace) -> None:
    """Store items' attributes for --where, --boost and --attributes, without training."""
    if args.items is None and not args.types:
        raise ConfigError("one of the arguments --items, --types is required")
    if not all("=" in pair for pair in args.types):
        raise ConfigError("--types takes columns with their types, such as price=number")
    types = dict(pair.rsplit("=", 1) for pair in args.types)
    frames = []
    if args.items is not None:
        options = {"id": args.items_id_col, "day_first": args.day_first, "encoding": args.encoding}
        frames.append(read_attributes(args.items, **options, sheet=args.items_sheet))
    facts.set_items(args.model, frames, args.store, types)
    print_lines(f"{name} now has the type {wanted}" for name, wanted in types.items())
    print_lines(_describe_items(frame, args.model) for frame in frames)


def _describe_items(frame: pd.DataFrame, folder: Path) -> str:
    """Say what a file has set."""
    line = f"set {', '.join(frame.columns.drop('item_id'))} for {len(frame):,} items"
    unknown = unknown_items(folder, frame["item_id"])
    if unknown:
        line += f"; {unknown:,} of them are kept for when the model knows them"
    return line
