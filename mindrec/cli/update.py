"""The command that learns a night's events: update."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from mindrec.cli.arguments import add_keep_versions_argument, add_model_arguments
from mindrec.cli.data import (
    add_data_arguments,
    describe_data,
    load_features,
    load_impressions,
    load_log,
)
from mindrec.cli.text import print_lines
from mindrec.data.events import Dataset, summarize_events
from mindrec.errors import UpdateRefusedError
from mindrec.storage.folder import changing
from mindrec.updates import retraining
from mindrec.updates.learning import Files, Updater
from mindrec.updates.untrained import is_untrained


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(args: argparse.Namespace) -> None:
    """Learn from new events, users and items, and from the server's live events.

    If the check objects, the exit status is 3. The suspects' events are set aside, and the rest is
    learned if it passes by itself.
    """
    updater = updater_of(args, print_lines, out=args.out, epochs=args.epochs, force=args.force)
    with changing(args.model):
        model = updater.load()
        files = read_events(args, model.engine.notes.reading, print_lines)
        learned = updater.learn(model, _with_features(args, files))
    if (refusal := learned.refusal) is not None:
        if learned.model is None:
            print_lines(["nothing was saved; if the new events are right, add --force"])
            raise refusal
        message = str(refusal).replace("the update", "part of the update", 1)
        raise UpdateRefusedError(message, refusal.check) from refusal
    if is_untrained(model.engine):
        print_lines([retraining.describe_wait(model.engine)])
        if updater.is_in_place and retraining.is_due(model.engine):
            retraining.retrain(updater)


def updater_of(
    args: argparse.Namespace, report: Callable[[Iterable[str]], None], **options: Any
) -> Updater:
    """Return an updater of the model that the flags name."""
    return Updater(
        args.model, report, args.store, args.device, args.index, args.keep_versions, **options
    )


def read_events(
    args: argparse.Namespace,
    reading: dict[str, Any] | None,
    report: Callable[[Iterable[str]], None],
) -> Files:
    """Read --data and --impressions, with the reader's options from training."""
    if not args.data:
        impressions = load_impressions(args, reading)
        return Files(impressions=[] if impressions is None else [impressions])
    data, impressions = load_log(args, reading, allow_empty=True)
    if len(data.events):
        report(describe_data(summarize_events(data.events)))
    shown = [] if impressions is None else [impressions]
    return Files([data.events], shown, titles=_titles_in(data))


def _with_features(args: argparse.Namespace, files: Files) -> Files:
    events = files.events[0] if files.events else None
    items = load_features(args, "item", None, events)
    users = load_features(args, "user", None, events)
    return files._replace(items=items, users=users)


def _titles_in(data: Dataset) -> pd.DataFrame | None:
    """Return the titles that the log itself has, if any."""
    if data.items is None or "title" not in data.items:
        return None
    return data.items[["item_id", "title"]]
