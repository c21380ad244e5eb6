"""The command `mindrec evaluate`, and the flags of a test, which `train` shares."""

import argparse
import json
import logging
from pathlib import Path

import pandas as pd

from mindrec.cli.arguments import add_model_arguments, comma_list, load_model
from mindrec.cli.data import add_data_arguments, describe_data, load_log
from mindrec.cli.printing import print_lines, print_table
from mindrec.data.events import chosen_kinds, kinds_of
from mindrec.data.next_clicks import REPLAYS, ReplayKind
from mindrec.data.splits import SPLITS, kind_of_split, split
from mindrec.errors import ConfigError, DataError, quote_values
from mindrec.evaluation.assessment import MAX_TEST_CLICKS, Assessment, Protocol
from mindrec.evaluation.live_assessment import LiveAssessment
from mindrec.evaluation.past import newest_trained
from mindrec.evaluation.replay import VISITS
from mindrec.evaluation.scoring import checked_depths
from mindrec.experiment import summarize_events
from mindrec.io import cells, read_features
from mindrec.io.columns import plain, usual_column
from mindrec.io.tables import Table, read_tables
from mindrec.limits import MAX_K
from mindrec.models.recommender import Recommender
from mindrec.system import between

log = logging.getLogger(__name__)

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
    add_data_arguments(parser, features=False, impressions=True)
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


def run(args: argparse.Namespace) -> None:
    """Score a saved model beside the baselines, on a split of its log or on a later file."""
    if args.items is None and args.items_id_col is not None:
        raise ConfigError("--items-id-col describes the file given as --items")
    replay_kind = ReplayKind(args.replay_by, args.as_guest)
    is_replay = args.replay or replay_kind.is_by_click
    has_other_split = args.split not in (None, "time") or args.test_clicks > 1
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
    is_later = _follows_training(events, model) and args.split is None and args.at is None
    kinds = model.engine.trained.target_events if args.target_events is None else args.target_events
    kinds_in_file = kinds_of(events)[1]
    negative = model.engine.interactions.negative_kinds
    protocol = Protocol(
        by="time" if is_later else kind_of_split(args.split or "last", args.at),
        fraction=args.test_fraction,
        at=args.at,
        seed=model.config.seed if args.seed is None else args.seed,
        target_events=chosen_kinds(kinds, kinds_in_file),
        negative_events=tuple(kind for kind in negative if kind in kinds_in_file),
        depths=checked_depths(args.k),
        exclude_seen=not args.repeats,
        test_users=args.test_users,
        test_clicks=args.test_clicks,
    )
    result: Assessment | LiveAssessment
    if is_replay:
        if args.at is not None:
            earlier, _ = split(events, at=args.at)
            model.remember(earlier)
            events = events.drop(earlier.index)
        result = LiveAssessment.of(model, events, impressions, protocol, replay_kind, args.visits)
    else:
        labels = data.items
        if args.items is not None:
            labels = read_features(args.items, "item", id=args.items_id_col)
        if is_later:
            log.info("all of these events came after the model's training, so all are targets")
        cut = protocol.cut_before(events, model) if is_later else protocol.cuts(events)[0]
        result = Assessment.of(model, cut, protocol, lists, labels)

    summary = summarize_events(data.events)
    if args.json:
        print(json.dumps({"data": summary, **result.to_json()}))
        return
    if isinstance(result, LiveAssessment):
        _print_replay(result)
    else:
        _print_assessment(result)
    print_lines(["", *describe_data(summary)])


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


def _print_assessment(result: Assessment) -> None:
    """Print a split's verdict and table."""
    print_lines([result.verdict, *result.against_lists(), "", result.heading()])
    print_table(result.table().reset_index(names=""))
    diagnostics = [
        f"{name} {value:.2f}" for name, value in result.diagnostics.items() if name != "separation"
    ]
    print_lines([", ".join(diagnostics)])
    if result.separation:
        print_lines([result.separation.describe()])
    print_lines([*result.notes(), f"the lists that were scored: {result.call()}"])


def _print_replay(result: LiveAssessment) -> None:
    """Print a replay's verdict and table."""
    print_lines([result.verdict, "", result.heading()])
    print_table(result.table().reset_index(names=""))
    print_lines([*result.notes(), f"the lists that were scored: {result.call()}"])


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
