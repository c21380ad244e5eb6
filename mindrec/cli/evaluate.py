"""The command `mindrec evaluate`, and the flags of a test, which `train` shares."""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from mindrec.cli.arguments import add_model_arguments, comma_list, load_model
from mindrec.cli.data import add_data_arguments, describe_data, load_log
from mindrec.cli.printing import print_table
from mindrec.cli.text import print_lines
from mindrec.data.events import chosen_kinds, kinds_of, summarize_events
from mindrec.data.meanings import describe_kinds
from mindrec.data.next_clicks import REPLAYS, ReplayKind
from mindrec.data.splits import SPLITS, kind_of_split, split
from mindrec.errors import ConfigError, DataError, quote_values
from mindrec.evaluation.assessment import MAX_TEST_CLICKS, Assessment, Cut, Protocol
from mindrec.evaluation.live_assessment import LiveAssessment
from mindrec.evaluation.past import newest_trained
from mindrec.evaluation.replay import VISITS
from mindrec.evaluation.scoring import checked_depths
from mindrec.io import cells, read_features
from mindrec.io.columns import plain, usual_column
from mindrec.io.tables import Table, read_tables
from mindrec.limits import MAX_K
from mindrec.models.recommender import Recommender
from mindrec.notes import Sheet
from mindrec.storage.versions import TESTED, contents_of
from mindrec.system import between

log = logging.getLogger(__name__)

DEFAULT_SPLIT: dict[str, Any] = {"by": "last", "fraction": 0.1, "at": None, "test_clicks": 1}
# The flags that do not describe a test, and so need no --data.
_WITHOUT_DATA = {"store", "device", "index", "json"}
SPLIT_HELP = (
    "what to hold out for the test: each user's last click (last, the default), the newest events "
    "(time), or the last fifth of some users' clicks (user)"
)
TEST_HELP = (
    'A split by last click scores when="now", and one by time "later". The split by user is '
    "ComiRec's, but NDCG here is the standard one, and can't be compared with figures from "
    "ComiRec's code."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `evaluate`."""
    add_model_arguments(parser)
    add_data_arguments(parser, required=False, features=False, impressions=True)
    add = add_test_arguments(parser, SPLITS).add_argument
    add(
        "--replay",
        action="store_true",
        help="score live lists: walk through the events that followed the model's training, and "
        "ask for a list before each visit or click",
    )
    add(
        "--visits",
        type=between(1, 10**12),
        default=VISITS,
        metavar="N",
        help=f"a replay scores at most so many visits or clicks (default: {VISITS:,})",
    )
    add("--seed", type=int, help="chooses the users or visits (default: the model's seed)")
    add(
        "--items",
        metavar="PATH",
        help="labels to measure separation by; best are ones that the model did not see",
    )
    add("--items-id-col", metavar="COLUMN", help="that file's id column")
    # Without a flag, the split is the one that `train` made.
    parser.set_defaults(test_fraction=None, test_clicks=None)


def run(args: argparse.Namespace) -> None:
    """Score a saved model beside the baselines, on events that it has not learned.

    Without --data, it prints the figures of the test that `train` ran.
    """
    if args.data is None:
        _print_trial(args)
        return
    if args.items is None and args.items_id_col is not None:
        raise ConfigError("--items-id-col describes the file given as --items")
    replay_kind = ReplayKind(args.replay_by, args.as_guest)
    is_replay = args.replay or replay_kind.is_by_click
    has_other_split = args.split not in (None, "time") or args.test_clicks not in (None, 1)
    if is_replay and (args.lists or args.items or has_other_split):
        raise ConfigError(
            "--replay goes by time, and takes no --lists, --items, --test-clicks or other --split"
        )
    if args.impressions and not is_replay:
        raise ConfigError("only a replay hears impressions: add --replay")
    model = load_model(args)
    lists = load_lists(args.lists)
    data, impressions = load_log(args, model.engine.notes.reading)
    events = data.events
    kinds = model.engine.trained.target_events if args.target_events is None else args.target_events
    kinds_in_file = kinds_of(events)[1]
    negative = model.engine.interactions.negative_with(kinds_in_file)
    protocol = Protocol(
        **_split_options(args, model),
        seed=model.config.seed if args.seed is None else args.seed,
        target_events=chosen_kinds(kinds, kinds_in_file),
        negative_events=tuple(kind for kind in negative if kind in kinds_in_file),
        depths=checked_depths(args.k),
        exclude_seen=not args.repeats,
        test_users=args.test_users,
    )
    models = _models(args, model, events)
    result: Assessment | LiveAssessment
    if is_replay:
        model = next((each for each in models if _ends_before(each, events)), model)
        if args.at is not None:
            earlier, _ = split(events, at=args.at)
            model.remember(earlier)
            events = events.drop(earlier.index)
        result = LiveAssessment.of(model, events, impressions, protocol, replay_kind, args.visits)
    else:
        labels = data.items
        if args.items is not None:
            labels = read_features(args.items, "item", id=args.items_id_col)
        model, cut, protocol = _unlearned_cut(args, models, events, protocol)
        result = Assessment.of(model, cut, protocol, lists, labels)
    if model is not models[0]:
        log.info("the model has learned these events, so it was scored as train tested it")

    summary = summarize_events(data.events)
    if args.json:
        print(json.dumps({"data": summary, **result.to_json()}))
        return
    _print_sheet(result.sheet())
    print_lines(["", *describe_data(summary), *describe_kinds(summary, negative)])


def _print_trial(args: argparse.Namespace) -> None:
    """Print the results of the test that `train` ran."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = vars(parser.parse_args([f"--model={args.model}"]))
    if any(getattr(args, name) != defaults[name] for name in defaults.keys() - _WITHOUT_DATA):
        raise ConfigError("a test other than train's needs --data: the log, or a later file")
    trial = load_model(args).engine.notes.trial
    if trial is None:
        raise ConfigError(f"{args.model} keeps no test by train: pass later events as --data")
    if args.json:
        print(json.dumps(trial["figures"]))
        return
    for sheet in trial["sheets"]:
        _print_sheet(sheet)
        print_lines([""])
    print_lines(describe_data(trial["figures"]["data"]))
    print_lines(["This is train's test. To score today's model, pass later events as --data."])


def _split_options(args: argparse.Namespace, model: Recommender) -> dict[str, Any]:
    """Return the split that the flags name, or else the one that `train` made."""
    flags = {
        "by": args.split,
        "fraction": args.test_fraction,
        "at": args.at,
        "test_clicks": args.test_clicks,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    trial = model.engine.notes.trial
    options = trial["split"] if trial and not given else DEFAULT_SPLIT | given
    if args.lists and args.test_clicks is None:
        options = options | {"test_clicks": 1}  # finished lists can't follow a user's clicks
    return options | {"by": kind_of_split(options["by"], options["at"])}


def _models(
    args: argparse.Namespace, serving: Recommender, events: pd.DataFrame
) -> list[Recommender]:
    """Return the model that serves and, if it may have learned the events, its tested model."""
    if _follows_training(events, serving) or TESTED not in contents_of(args.model).version():
        return [serving]
    options = {"device": args.device, "index": args.index, "store": args.store}
    return [serving, Recommender.load(args.model, version=TESTED, **options)]


def _unlearned_cut(
    args: argparse.Namespace, models: list[Recommender], events: pd.DataFrame, protocol: Protocol
) -> tuple[Recommender, Cut, Protocol]:
    """Return the first model that has not learned its cut's targets, that cut and its protocol."""
    model = next((each for each in models if _follows_training(events, each)), None)
    if model is not None and args.split is None and args.at is None:
        log.info("all of these events came after the model's training, so all are targets")
        protocol = replace(protocol, by="time", at=None, test_clicks=args.test_clicks or 1)
        return model, protocol.cut_before(events, model), protocol
    (cut,) = protocol.cuts(events)
    if model is not None:
        return model, cut, protocol
    for model in models:
        learned = cut.learned_by(model, protocol.exclude_seen)
        if not learned:
            return model, cut, protocol
    raise DataError(
        f"the model has learned {learned:,} of this split's targets, so its score would be too "
        "high: pass later events as --data, or test its settings by train with this split"
    )


def _ends_before(model: Recommender, events: pd.DataFrame) -> bool:
    """Tell whether any event is later than those that the model was trained on."""
    times = model.engine.interactions.clock.read(events)
    return times is not None and bool(times.max() > newest_trained(model))


def _follows_training(events: pd.DataFrame, model: Recommender) -> bool:
    """Tell whether every event is later than those that the model was trained on."""
    times = model.engine.interactions.clock.read(events)
    return times is not None and bool(times.min() > newest_trained(model))


def add_test_arguments(
    parser: argparse.ArgumentParser, splits: tuple[str, ...]
) -> argparse._ArgumentGroup:
    """Add the flags that say how a model is tested, and return their group."""
    group = parser.add_argument_group("evaluation", TEST_HELP)
    add = group.add_argument
    untested = "; none skips the test" if "none" in splits else ""
    add("--split", choices=splits, help=SPLIT_HELP + untested)
    add(
        "--test-fraction",
        type=float,
        default=0.1,
        metavar="F",
        help="the share of events or users to hold out (default: 0.1)",
    )
    add(
        "--at",
        metavar="TIME",
        help="split by time, and hold out the events from this date or number on",
    )
    add(
        "-k",
        type=between(1, MAX_K),
        nargs="+",
        default=[10, 50],
        help="list lengths (default: 10 50)",
    )
    add(
        "--repeats",
        action="store_true",
        help="let items that a user has had be listed, and count as hits",
    )
    add(
        "--target-events",
        type=comma_list,
        metavar="A,B",
        help="the kinds of event to predict and score",
    )
    add(
        "--test-users",
        type=between(1, 10**12),
        default=50_000,
        metavar="N",
        help="score at most so many users (default: 50,000)",
    )
    add(
        "--test-clicks",
        type=between(1, MAX_TEST_CLICKS),
        default=1,
        metavar="N",
        help="hold out each user's last N clicks, and predict each from all before it (default: 1)",
    )
    add(
        "--replay-by",
        choices=REPLAYS,
        default="visit",
        help="what a replay predicts: each visit at its start (the default), or the next click "
        "within a visit, which implies --replay",
    )
    add(
        "--as-guest",
        action="store_true",
        help="in a replay by click, ask with only the visit's clicks so far, as a history",
    )
    add(
        "--lists",
        action="append",
        default=[],
        metavar="PATH",
        help="your own lists, to score too: user, item, and rank or score; repeatable",
    )
    add("--json", action="store_true", help="print one JSON object")
    return group


def _print_sheet(sheet: Sheet) -> None:
    """Print a verdict, its table and its notes."""
    print_lines(sheet["above"])
    print_table(pd.DataFrame(sheet["table"]))
    print_lines(sheet["below"])


def load_lists(paths: list[str]) -> dict[str, pd.DataFrame]:
    """Read the files of `--lists`, and return each one's frame under the file's name."""
    names = [Path(path).name for path in paths]
    if len(set(names)) < len(names):
        raise ConfigError("the files of --lists need different names, which label their results")
    lists = {}
    for name, path in zip(names, paths, strict=True):
        frames = [_as_lists(table) for table in read_tables(path, "lists", ["rank", "score"], None)]
        if not frames:
            raise DataError(f"no lists in {path}")
        lists[name] = pd.concat(frames, ignore_index=True)
    return lists


def _as_lists(table: Table) -> pd.DataFrame:
    """Return a table's user and item columns, with its rank or score if it has one."""
    if table.left_out.total():
        reasons = quote_values(+table.left_out)
        raise DataError(f"{table.name} has rows that can't be read: {reasons}")
    names = table.data.column_names
    columns = {}
    for role in ("user", "item"):
        place = usual_column(names, role, "its name")
        if place is None or table.cells(place).null_count:
            raise DataError(
                f"{table.name} needs a {role}_id column with an id in each row; "
                f"it has {quote_values(names)}"
            )
        columns[f"{role}_id"] = cells.as_ids(table.cells(place), role, from_text=table.is_text)
    for place, name in enumerate(map(plain, names)):
        if name in ("rank", "score"):
            columns[name] = pd.to_numeric(table.cells(place).to_pandas(), errors="coerce")
    return pd.DataFrame(columns)
