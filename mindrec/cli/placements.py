"""The commands `mindrec placements` and `mindrec page`."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd

from mindrec.cli.arguments import add_model_arguments, comma_list, load_model
from mindrec.cli.output import add_output_arguments, emit, require_usable_output
from mindrec.cli.printing import print_table
from mindrec.cli.requests import (
    add_question_flags,
    add_subject_arguments,
    in_blocks,
    request_of,
    require_subject,
)
from mindrec.cli.text import print_lines
from mindrec.data.placements import Placement, in_use
from mindrec.engine import Engine
from mindrec.errors import ConfigError, DataError, PlacementError, quote_values, warn
from mindrec.models import pages
from mindrec.models.placement_settings import BINDING, REPLACEABLE, RULES, require_name
from mindrec.models.placements import checked_settings, faults_of, notes_on
from mindrec.models.recommender import Recommender
from mindrec.storage.facts import open_store
from mindrec.storage.placements import placement_history, set_placements, undo_placement
from mindrec.system import between

MAX_FILE_BYTES = 2**24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--set",
        type=Path,
        metavar="FILE",
        help='store the placements in a JSON file such as {"home": {"k": 12}}; null deletes one',
    )
    add("--delete", metavar="NAME", help="delete one. Requests that name it then fail")
    add("--history", metavar="NAME", help="list its changes")
    add("--undo", metavar="NAME", help="undo its last change; again, the one before")
    add = parser.add_argument
    revision: dict[str, Any] = {"type": between(0, 2**31), "metavar": "N"}
    add("--to", **revision, help="with --undo, bring back this revision")
    add("--based-on", **revision, help="refuse the change unless the newest revision is this")
    add("--json", action="store_true", help="print JSON: for all placements, as --set reads it")


def run(args: argparse.Namespace) -> None:
    """List or change the placements: named options and rules, which servers follow at once."""
    if args.to is not None and args.undo is None:
        raise ConfigError("--to goes with --undo")
    if args.based_on is not None and not (args.set or args.delete or args.undo):
        raise ConfigError("--based-on goes with --set, --delete or --undo")
    if args.history is not None:
        _print_history(args)
    elif args.undo is not None:
        options = {"to": args.to, "based_on": args.based_on, "store": args.store}
        revision = undo_placement(args.model, args.undo, **options)
        print_lines([f"{args.undo}: undone, as revision {revision}"])
    elif args.set is not None:
        _change(args, read_placements_file(args.set))
    elif args.delete is not None:
        _change(args, {args.delete: None})
    else:
        _print_all(load_model(args).engine, as_json=args.json)


def read_placements_file(path: Path) -> dict[str, Any]:
    """Read a JSON object with the settings of each placement, by its name."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
        if repeated:
            raise DataError(f"{path} has {quote_values(repeated)} twice in one object")
        return dict(pairs)

    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise DataError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes")
        found = json.loads(content, object_pairs_hook=without_repeats)
    except OSError as error:
        raise DataError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not Unicode text ({error}): save it as UTF-8") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from None
    is_named = isinstance(found, dict) and not any(
        name in (*REPLACEABLE, *BINDING, RULES) and not isinstance(value, dict | None)
        for name, value in found.items()
    )
    if not found or not is_named:
        raise DataError(f'{path} must give placements by name, as in {{"home": {{"k": 12}}}}')
    return found


def _change(args: argparse.Namespace, given: dict[str, Any]) -> None:
    if args.based_on is not None and len(given) > 1:
        raise ConfigError("--based-on names one placement's revision, so the file must have one")
    engine = load_model(args).engine
    changes = {}
    faults = []
    for name, settings in given.items():
        try:
            require_name(name)
            changes[name] = None if settings is None else checked_settings(engine, settings)
        except PlacementError as error:
            faults += [each._replace(field=f"{name}.{each.field}") for each in error.faults]
    if faults:
        raise PlacementError(faults)
    based_on = {} if args.based_on is None else dict.fromkeys(changes, args.based_on)
    with open_store(args.model, args.store, write=True) as store:
        results = set_placements(store, changes, based_on)
    for placement in results:
        state = "deleted, as" if placement.settings is None else "at"
        print_lines([f"{placement.name}: {state} revision {placement.revision}"])
        _warn_of(engine, placement)


def _warn_of(engine: Engine, placement: Placement) -> None:
    for fault in faults_of(engine, placement):
        warn(f"the placement {placement.name!r} is applied without {fault}")
    for note in notes_on(engine, placement):
        warn(f"in the placement {placement.name!r}, {note}")


def _print_all(engine: Engine, *, as_json: bool) -> None:
    placements = in_use(engine.placements)
    if as_json:
        print(json.dumps({each.name: each.settings for each in placements}, indent=2))
    elif placements:
        rows = [(each.name, each.revision, each.time, each.settings) for each in placements]
        print_table(_readable(pd.DataFrame(rows, columns=["name", "revision", "time", "settings"])))
    else:
        print_lines(["there are no placements yet: store some with --set FILE"])
    for placement in placements:
        _warn_of(engine, placement)


def _print_history(args: argparse.Namespace) -> None:
    history = placement_history(args.model, args.history, store=args.store)
    if args.json:
        history["time"] = [moment.isoformat() for moment in history["time"]]
        print(json.dumps({"revisions": history.to_dict("records")}))
    else:
        print_table(_readable(history))


def _readable(rows: pd.DataFrame) -> pd.DataFrame:
    def text(settings: Any) -> str:
        return "deleted" if settings is None else json.dumps(settings, ensure_ascii=False)

    times = rows["time"].dt.strftime("%Y-%m-%d %H:%M:%S UTC")
    return rows.assign(time=times, settings=list(map(text, rows["settings"])))


def add_page_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--placements",
        type=comma_list,
        required=True,
        metavar="A,B",
        help="those of the page; an item goes to the first that lists it",
    )
    add_subject_arguments(parser, everyone=True)
    add_question_flags(parser, Recommender.page)
    add_output_arguments(parser)


def run_page(args: argparse.Namespace) -> None:
    """List the items of several placements, with none repeated between them."""
    require_subject(args)
    require_usable_output(args)
    model = load_model(args)
    engine = model.engine
    blocks = in_blocks(request_of(args, engine))
    emit(args, model, (pages.page(engine, args.placements, block) for block in blocks))
