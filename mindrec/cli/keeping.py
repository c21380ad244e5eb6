"""The commands about what a folder keeps: retention, export-user and export-events."""

import argparse
import json
from pathlib import Path

from mindrec.cli.arguments import add_folder_and_store_arguments
from mindrec.cli.output import require_usable_output, write_file
from mindrec.cli.text import print_lines
from mindrec.data.retention import Retention, checked_durations
from mindrec.errors import warn
from mindrec.storage.exporting import PARTS, export_events, export_person
from mindrec.storage.folder import change_of, model_folder
from mindrec.storage.model_files import clock_of
from mindrec.storage.saving import MAX_KEPT_VERSIONS
from mindrec.storage.versions import KEPT_VERSIONS, contents_of
from mindrec.system import between

_MEANINGS = {
    "events": "stay in the model; older ones move to the archive",
    "impressions": "stay in the model; older ones are deleted",
    "visitors": "keep their ids after their last event",
    "archive": "keeps events; older ones are deleted, from the model too",
}


def add_retention_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_and_store_arguments(parser)
    for name, default in Retention().written().items():
        parser.add_argument(
            f"--{name}",
            metavar="DURATION",
            help=f"how long the {name} {_MEANINGS[name]} ({default} at first)",
        )
    parser.add_argument(
        "--versions",
        type=between(1, MAX_KEPT_VERSIONS),
        metavar="N",
        help=f"how many versions the folder keeps ({KEPT_VERSIONS} at first)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run_retention(args: argparse.Namespace) -> None:
    """Show or set how long a folder keeps its data. The updates apply it.

    A duration is a number of days or weeks, such as 90d or 52w, or "forever".
    """
    folder = model_folder(args.model)
    contents = contents_of(folder)
    given = {name: vars(args)[name] for name in Retention._fields}
    durations = checked_durations(given, clock_of(contents.version()))
    if durations or args.versions:
        with change_of(folder) as change:
            contents = contents_of(folder)
            contents.retention |= durations
            contents.keep_versions = args.versions or contents.keep_versions
            contents.commit(change)
    retention = Retention().changed(contents.retention).written()
    versions = contents.keep_versions or KEPT_VERSIONS
    archived = sum(part["rows"] for part in contents.archive)
    if args.json:
        print(json.dumps(retention | {"versions": versions, "archived_events": archived}))
        return
    print_lines(f"{text:>8}  the {name} {_MEANINGS[name]}" for name, text in retention.items())
    print_lines([f"{versions:>8}  versions are kept", f"the archive has {archived:,} events"])


def add_export_user_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_and_store_arguments(parser)
    who = parser.add_mutually_exclusive_group(required=True)
    who.add_argument("--user", metavar="ID", help="an account")
    who.add_argument("--visitor", metavar="ID", help="a cookie or a device")


def run_export_user(args: argparse.Namespace) -> None:
    """Print all that a folder and its store hold about one user or visitor, as JSON."""
    folder = model_folder(args.model)
    contents_of(folder)
    held = export_person(args.user, args.visitor, folder, args.store)
    if not any(held[name] for name in PARTS if name != "unread_files"):
        warn(f"{folder} holds nothing about {args.user or args.visitor!r}")
    print(json.dumps(held, indent=1))


def add_export_events_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_and_store_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="write a .parquet or .csv file"
    )
    parser.set_defaults(json=False)


def run_export_events(args: argparse.Namespace) -> None:
    """Write all of a folder's events, the archived and the live ones too, for `train --data`."""
    require_usable_output(args)
    events = export_events(args.model, store=args.store)
    write_file([events], args.out)
    print_lines([f"{len(events):,} events: {args.out}"])
