"""The commands that look after a model folder: versions, rollback and store."""

import argparse
import json
import os
from pathlib import Path

from mindrec.cli.arguments import add_folder_and_store_arguments, comma_list
from mindrec.cli.output import require_usable_output, write_file
from mindrec.cli.printing import print_table
from mindrec.cli.requests import IDS
from mindrec.cli.text import print_lines
from mindrec.errors import ConfigError
from mindrec.serving.records import records
from mindrec.storage import facts
from mindrec.storage.backups import back_up, restore
from mindrec.storage.versions import rollback, versions

_COUNTS = {
    "events": "live events",
    "waiting": "of those, waiting for an update",
    "set_aside": "events set aside by an update's check",
    "impressions": "rows of impressions",
    "lists": "recorded lists",
    "erasures": "forgotten users",
}


def add_versions_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_and_store_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run_versions(args: argparse.Namespace) -> None:
    """List the versions that a folder keeps, and mark the one that serves."""
    _require_own_store(args)
    rows = versions(args.model)
    if args.json:
        print(json.dumps({"versions": records(rows)}))
        return
    rows["time"] = rows["time"].dt.strftime("%Y-%m-%d %H:%M:%S UTC")
    rows["events"] = rows["events"].map("{:,}".format)
    rows["serving"] = rows["serving"].map({True: "yes", False: ""})
    print_table(rows[["version", "serving", "time", "events", "newest_event", "check"]])


def add_rollback_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_and_store_arguments(parser)
    parser.add_argument(
        "--to", metavar="VERSION", help="a number from `mindrec versions` (default: the one before)"
    )


def run_rollback(args: argparse.Namespace) -> None:
    """Serve an earlier version again, and name the period whose files the next update needs."""
    _require_own_store(args)
    print_lines([str(rollback(args.model, args.to))])


def _require_own_store(args: argparse.Namespace) -> None:
    """Refuse a store that is named, and can't be reached or does not hold the folder's facts.

    Versions are files, so without a name these commands work while the database is away.
    """
    if args.store or os.environ.get(facts.STORE_VARIABLE):
        with facts.open_store(args.model, args.store) as store:
            store.identity()


def add_store_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_and_store_arguments(parser)
    action = parser.add_mutually_exclusive_group().add_argument
    action("--json", action="store_true", help="print the counts as one JSON object")
    action(
        "--out",
        type=Path,
        metavar="FILE",
        help="write the events that are set aside to a .csv or .parquet file, to look through",
    )
    action("--release", action="store_true", help="let the events that are set aside count again")
    action("--drop", action="store_true", help="delete the events that are set aside")
    action(
        "--back-up",
        type=Path,
        metavar="DIR",
        help="copy the versions and the facts, as of one moment, to a new folder",
    )
    action(
        "--restore",
        type=Path,
        metavar="DIR",
        help="replace the versions with those of this backup, less the users forgotten since",
    )
    action("--move-to", metavar="URL", help="move the facts to this PostgreSQL database")
    add = parser.add_argument
    add("--without-user", **IDS, default=[], help="with --release: delete these users' events")
    add("--without-item", **IDS, default=[], help="with --release: delete these items' events")
    add(
        "--lost",
        action="store_true",
        help="with --move-to: the old database is gone, so start from the folder's last save; "
        "with --restore: the folder is gone, and with it the record of who was forgotten",
    )


def run_store(args: argparse.Namespace) -> None:
    """Count a folder's facts, release or drop set-aside events, back up, restore, or move."""
    if (args.without_user or args.without_item) and not args.release:
        raise ConfigError("--without-user and --without-item go with --release")
    if args.lost and not (args.move_to or args.restore):
        raise ConfigError("--lost goes with --move-to or --restore")
    if args.release:
        users = _with_parts(args.without_user)
        items = _with_parts(args.without_item)
        released, deleted = facts.release_events(
            args.model, without_users=users, without_items=items, store=args.store
        )
        print_lines([f"{released:,} live events were released, and {deleted:,} deleted"])
    elif args.out:
        require_usable_output(args)
        facts.describe_store(args.model, args.store)  # refuses a folder without a model
        with facts.open_store(args.model, args.store) as store:
            write_file([store.set_aside_events()], args.out)
    elif args.drop:
        deleted = facts.drop_events(args.model, store=args.store)
        print_lines([f"{deleted:,} live events were deleted"])
    elif args.back_up:
        back_up(args.model, args.back_up, args.store)
        print_lines([f"backup: {args.back_up}"])
    elif args.restore:
        restored = restore(args.model, args.restore, args.store, lost=args.lost)
        print_lines(
            [
                f"version {restored.version} of {args.restore} serves now",
                f"{restored.erasures:,} later erasures were applied to it",
                "the folder has kept its store" if restored.kept_store else "its store is restored",
            ]
        )
    elif args.move_to:
        print_lines([f"store: {facts.move_store(args.model, args.move_to, lost=args.lost)}"])
    elif args.json:
        print(json.dumps(facts.describe_store(args.model, args.store)))
    else:
        counts = facts.describe_store(args.model, args.store)
        print_lines([f"store: {counts['store']}"])
        print_lines(f"{counts[name]:>12,}  {text}" for name, text in _COUNTS.items())


def _with_parts(words: list[str]) -> list[str]:
    """Return each word, and its parts between commas.

    The model does not know the ids of events that are set aside, so it can't tell whether a comma
    separates two ids or is part of one.
    """
    return [*words, *(part for word in words for part in comma_list(word))]
