"""The commands that change a saved model: update, forget and set-items."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from mindrec.cli.arguments import (
    add_folder_and_store_arguments,
    add_keep_versions_argument,
    add_model_arguments,
    comma_list,
    load_model,
)
from mindrec.cli.data import (
    add_data_arguments,
    describe_data,
    load_features,
    load_impressions,
    load_log,
)
from mindrec.cli.printing import print_lines
from mindrec.cli.requests import IDS, ids_in
from mindrec.data.batch import Batch
from mindrec.data.column_types import CONTENTS
from mindrec.data.events import Dataset
from mindrec.data.ids import visitor_token
from mindrec.data.impressions import pruned
from mindrec.errors import ConfigError, DataError, UpdateRefusedError, quote_values, warn
from mindrec.experiment import summarize_events
from mindrec.io import read_attributes
from mindrec.models.recommender import Recommender
from mindrec.storage import facts
from mindrec.storage.folder import changing, prepare_folder
from mindrec.storage.saving import forget_users
from mindrec.storage.versions import unknown_items, user_ids


def add_update_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_data_arguments(parser, required=False, impressions=True)
    parser.add_argument("--epochs", type=int, metavar="N", help="passes over the new events")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="where to save (default: over --model)"
    )
    parser.add_argument(
        "--force", action="store_true", help="save the new version even if it fails the check"
    )
    add_keep_versions_argument(parser)


def run_update(args: argparse.Namespace) -> None:
    """Learn from new events, users and items, and from the server's live events.

    An update that fails its check is refused with exit status 3, and the served model stays.
    """
    out = args.out or args.model
    in_place = out.resolve() == args.model.resolve()
    with changing(args.model):
        model = load_model(args)
        waiting = _unlearned(model)
        reading = model.engine.notes.reading
        data = None
        if args.data:
            data, impressions = load_log(args, reading, allow_empty=True)
        else:
            impressions = load_impressions(args, reading)
        events = data.events if data else None
        items = load_features(args, "item", None, events)
        users = load_features(args, "user", None, events)
        prepare_folder(out)
        set_aside = facts.describe_store(args.model, args.store)["set_aside"]
        if set_aside:
            warn(f"{set_aside:,} live events of a refused night are still set aside")
        if waiting:
            print_lines([f"{waiting:,} live or remembered events were waiting"])
        if events is not None and len(events):
            _add_events(model, events)
        newly_shown = 0 if impressions is None else _add_impressions(model, impressions)
        if _unlearned(model) or newly_shown or items is not None or users is not None:
            try:
                model.update(
                    item_features=items,
                    user_features=users,
                    titles=_titles_in(data),
                    epochs=args.epochs,
                    on_worse="warn" if args.force else "raise",
                )
            except UpdateRefusedError:
                if in_place:
                    _set_live_events_aside(model, args)
                print_lines(["nothing was saved; if the new events are right, add --force"])
                raise
        else:
            print_lines(["nothing to learn, so the model is unchanged"])
            if in_place and args.keep_versions is None:
                return
        # Another folder gets a copy of the facts, so that it stands on its own.
        model.save(out, store=args.store if in_place else None, keep_versions=args.keep_versions)
    assert model.last_save is not None
    print_lines([f"saved as version {model.last_save.version}"])
    print_lines([f"model: {out}"])


def _set_live_events_aside(model: Recommender, args: argparse.Namespace) -> None:
    """Keep a refused night's live events out of the trend, and from failing every later night."""
    count = facts.set_aside(args.model, model.engine, args.store)
    if count:
        print_lines(
            [
                f"{count:,} live events are set aside, until "
                f"`mindrec store --model {args.model}` with --release or --drop"
            ]
        )


def _unlearned(model: Recommender) -> int:
    """Count the events that the model remembers, but has not been trained on."""
    interactions = model.engine.interactions
    return len(interactions.histories.items) - int(interactions.learned.sum())


def _add_events(model: Recommender, events: pd.DataFrame) -> None:
    """Have the model remember a file's events, and print how it was read and what was new."""
    in_training = model.engine.notes.reading
    options = events.attrs.get("reading", {}).get("options")
    if in_training and options:
        print_lines([_describe_reading(options, in_training)])
    elif options:
        model.note(reading=options)
    print_lines(describe_data(summarize_events(events)))
    with warnings.catch_warnings(action="ignore"):  # `remember` gives the same warnings
        print_lines([model.engine.interactions.merge(Batch.of_frames(events).events).describe()])
    model.remember(events)


def _add_impressions(model: Recommender, impressions: pd.DataFrame) -> int:
    """Have the model remember a file's impressions, and return how many more it then keeps."""

    def kept() -> int:
        table = pruned(model.engine.interactions).impressions
        return 0 if table is None else table.event_count

    before = kept()
    model.remember(impressions=impressions)
    added = kept() - before
    print_lines([f"{len(impressions):,} impressions, of which {added:,} are new and recent"])
    return added


def _describe_reading(used: dict[str, Any], in_training: dict[str, Any]) -> str:
    """Say which of the reader's options came from training, and which flags replaced."""
    kept = []
    changed = []
    for name, value in used.items():
        if name == "detected":
            continue
        if value != in_training.get(name):
            changed.append(f"{name}={value!r}")
        elif value not in (None, []):
            kept.append(f"{name}={value!r}")
    line = "read as in training"
    if kept:
        line += f", with {', '.join(kept)}"
    if changed:
        line += f"; this time {', '.join(changed)}"
    return line


def _titles_in(data: Dataset | None) -> pd.DataFrame | None:
    """Return the titles that the log itself has, if any."""
    if data is None or data.items is None or "title" not in data.items:
        return None
    return data.items[["item_id", "title"]]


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
        frames.append(read_attributes(args.items, **options))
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
