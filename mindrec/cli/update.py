"""The command that learns a night's events: update."""

import argparse
import warnings
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from mindrec.cli.arguments import (
    add_keep_versions_argument,
    add_model_arguments,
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
from mindrec.data.batch import Batch
from mindrec.data.events import Dataset, as_events, with_linked_users
from mindrec.data.ids import canonical_text
from mindrec.data.impressions import pruned
from mindrec.data.splits import of_kinds
from mindrec.errors import UpdateRefusedError, warn
from mindrec.experiment import summarize_events
from mindrec.models.recommender import Recommender
from mindrec.storage import facts
from mindrec.storage.folder import changing, prepare_folder

# A large attack can hide a smaller one, but each round trains again.
MAX_ROUNDS_OF_SUSPECTS = 3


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


class Files(NamedTuple):
    """What an update has read from its files."""

    events: pd.DataFrame | None = None
    impressions: pd.DataFrame | None = None
    items: pd.DataFrame | None = None
    users: pd.DataFrame | None = None
    titles: pd.DataFrame | None = None

    @classmethod
    def read(cls, args: argparse.Namespace, reading: dict[str, Any] | None) -> "Files":
        """Read the files that the flags name, with the reader's options from training."""
        data = None
        if args.data:
            data, impressions = load_log(args, reading, allow_empty=True)
        else:
            impressions = load_impressions(args, reading)
        events = data.events if data else None
        items = load_features(args, "item", None, events)
        users = load_features(args, "user", None, events)
        return cls(events, impressions, items, users, _titles_in(data))

    def without(self, users: list[Any], negative_kinds: tuple[str, ...]) -> "Files":
        """Leave out some users' events, but for negative ones, which reach nobody else's lists."""
        if self.events is None or self.events.empty:
            return self
        events = as_events(self.events)
        owners = with_linked_users(events)["user_id"].map(canonical_text)
        is_kept = ~owners.isin(map(canonical_text, users)).to_numpy()
        if negative_kinds:
            is_kept |= of_kinds(events, negative_kinds)
        events = events[is_kept]
        events.attrs = self.events.attrs
        return self._replace(events=events)


def run(args: argparse.Namespace) -> None:
    """Learn from new events, users and items, and from the server's live events.

    If the check objects, the exit status is 3. The suspects' events are set aside, and the rest is
    learned if it passes by itself.
    """
    with changing(args.model):
        model = load_model(args)
        files = Files.read(args, model.engine.notes.reading)
        prepare_folder(args.out or args.model)
        set_aside = facts.describe_store(args.model, args.store)["set_aside"]
        if set_aside:
            warn(f"{set_aside:,} events of a refused night are still set aside")
        try:
            _learn(model, files, args)
        except UpdateRefusedError as refusal:
            if _is_in_place(args) and _learn_the_rest(model, files, refusal, args):
                message = str(refusal).replace("the update", "part of the update", 1)
                raise UpdateRefusedError(message, refusal.check) from refusal
            print_lines(["nothing was saved; if the new events are right, add --force"])
            raise


def _is_in_place(args: argparse.Namespace) -> bool:
    return args.out is None or args.out.resolve() == args.model.resolve()


def _learn(model: Recommender, files: Files, args: argparse.Namespace) -> None:
    """Update the model with the files and the waiting events, and save it."""
    if waiting := _unlearned(model):
        print_lines([f"{waiting:,} live or remembered events were waiting"])
    if files.events is not None and len(files.events):
        _add_events(model, files.events)
    newly_shown = 0 if files.impressions is None else _add_impressions(model, files.impressions)
    if _unlearned(model) or newly_shown or files.items is not None or files.users is not None:
        model.update(
            item_features=files.items,
            user_features=files.users,
            titles=files.titles,
            epochs=args.epochs,
            on_worse="warn" if args.force else "raise",
        )
    else:
        print_lines(["nothing to learn, so the model is unchanged"])
        if _is_in_place(args) and args.keep_versions is None:
            return
    out = args.out or args.model
    # Another folder gets a copy of the facts, so that it stands on its own.
    store = args.store if _is_in_place(args) else None
    model.save(out, store=store, keep_versions=args.keep_versions)
    assert model.last_save is not None
    print_lines([f"saved as version {model.last_save.version}"])
    print_lines([f"model: {out}"])


def _learn_the_rest(
    model: Recommender, files: Files, refusal: UpdateRefusedError, args: argparse.Namespace
) -> bool:
    """Take out what the check objects to, and return whether a version was saved of the rest."""
    for attempt in count():
        suspects = refusal.check["suspects"]
        if suspects and attempt < MAX_ROUNDS_OF_SUSPECTS:
            events = facts.set_users_aside(args.model, model.engine, suspects, args.store)
            _report_set_aside(f"{events:,} events of {len(suspects):,} suspects", args)
            files = files.without(suspects, model.engine.interactions.negative_kinds)
        elif any(each is not None for each in files):
            print_lines(["the files are left out, and the live events are tried alone"])
            files = Files()
        else:
            break
        model = load_model(args)  # events can't be taken out of a model again
        try:
            _learn(model, files, args)
        except UpdateRefusedError as again:
            refusal = again
        else:
            return model.last_save is not None
    # Otherwise they would stay in the trend, and fail every later night too.
    if events := facts.set_aside(args.model, model.engine, args.store):
        _report_set_aside(f"{events:,} live events", args)
    return False


def _report_set_aside(what: str, args: argparse.Namespace) -> None:
    command = f"mindrec store --model {args.model}"
    print_lines([f"{what} are set aside, until `{command}` with --release or --drop"])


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
