"""The command `mindrec train`."""

import argparse
import json
import logging
import re
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from mindrec.cli.arguments import (
    add_keep_versions_argument,
    add_runtime_arguments,
    add_store_argument,
    comma_list,
)
from mindrec.cli.data import add_data_arguments, add_features, describe_data, load_log
from mindrec.cli.evaluate import add_test_arguments, load_lists
from mindrec.cli.printing import print_shelves
from mindrec.cli.text import print_lines
from mindrec.config import PRESETS, Config
from mindrec.data.clock import TIME_UNITS
from mindrec.data.events import summarize_events
from mindrec.data.meanings import describe_kinds
from mindrec.data.splits import MAX_FOLDS, SPLITS
from mindrec.errors import UpdateRefusedError
from mindrec.evaluation.assessment import scored_options
from mindrec.evaluation.examples import example_users, top_with_reasons
from mindrec.experiment import Experiment, run_experiment
from mindrec.kinds import Choice, Number, Switch, Text
from mindrec.models.recommender import Recommender
from mindrec.storage.folder import REPORT, model_folder
from mindrec.system import between, choose_device
from mindrec.training.distributed import launched
from mindrec.training.job import assist

log = logging.getLogger(__name__)

SHELF_LENGTH = 4
REASONS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `train`."""
    data = add_data_arguments(parser, impressions=True)
    data.add_argument(
        "--time-unit",
        choices=TIME_UNITS,
        help="what numeric timestamps count, if they are not Unix times (m is minutes)",
    )
    data.add_argument(
        "--negative-events",
        type=comma_list,
        metavar="A,B",
        help="the kinds of event that show no interest (default: those named like refund, "
        "remove_from_cart or dislike); '' for none",
    )
    _add_saving_arguments(parser)
    add_runtime_arguments(parser.add_argument_group("hardware"))
    evaluation = add_test_arguments(parser, (*SPLITS, "none"))
    evaluation.add_argument(
        "--folds",
        type=between(1, MAX_FOLDS),
        default=1,
        metavar="N",
        help="train and score at N rolling time cuts",
    )
    evaluation.add_argument(
        "--replay",
        action=argparse.BooleanOptionalAction,
        help="also score live lists by a replay, which takes one more training unless the "
        "split is by time (default: where items go stale fast)",
    )
    _add_model_arguments(parser)


def _add_saving_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("saving")
    add = group.add_argument
    add("--out", type=Path, metavar="DIR", help="where to save the model (default: runs/NAME)")
    add(
        "--refit",
        action="store_true",
        help="learn the held-out events by training again from scratch, and not by an update",
    )
    add(
        "--resume",
        action="store_true",
        help="refuse to start over if the checkpoint in --out is from a run with other data or "
        "settings. One from the same run is continued anyway",
    )
    add(
        "--start-afresh",
        action="store_true",
        help="for a new catalogue: drop the item attributes and live events that --out has from "
        "earlier models, and skip the check",
    )
    add("--force", action="store_true", help="save the new version even if it fails the check")
    add_keep_versions_argument(group)
    add_store_argument(group)


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    about = (
        "The settings of mindrec.Config. One without a default is chosen from the data, or is off."
    )
    add = parser.add_argument_group("model", about).add_argument
    add(
        "--preset",
        choices=PRESETS,
        default="default",
        help="the settings that the other flags change",
    )
    for setting in fields(Config):
        flag = "--" + setting.name.replace("_", "-")
        text = _help_of(setting)
        match kind := setting.metadata["kind"]:
            case Choice():
                add(flag, choices=kind.values, help=text)
            case Number():
                metavar = "N" if kind.is_whole else "F"
                if setting.name == "time_budget":
                    metavar = "SECONDS"
                add(flag, type=type(kind.low), metavar=metavar, help=text)
            case Text():
                add(flag, metavar="NAME", help=text)
            case Switch():
                add(flag, action=argparse.BooleanOptionalAction, help=text)


def _help_of(setting: Field[Any]) -> str:
    """Return a setting's help, followed by its range and its default."""
    facts = []
    kind = setting.metadata["kind"]
    if isinstance(kind, Number):
        facts.append(f"{kind.low:,.10g} to {kind.high:,.10g}")
    if setting.default is not None:
        facts.append(f"default: {setting.default}")
    text = setting.metadata["help"].replace("%", "%%")
    return f"{text} ({'; '.join(facts)})" if facts else text


def run(args: argparse.Namespace) -> None:
    """Train a model, score it beside the baselines, and save it with a report.

    A model that fails its check against the version that serves is refused with exit status 3.
    """
    flags = {setting.name: getattr(args, setting.name) for setting in fields(Config)}
    given = {name: value for name, value in flags.items() if value is not None}
    config = Config.preset(args.preset, **given)
    device = choose_device(args.device)
    if launched().rank:
        assist(device)
        return
    name = re.sub(r"[^\w-]+", "", Path(args.data).name.split(".")[0]) or "model"
    out = model_folder(args.out or Path("runs") / name)
    lists = load_lists(args.lists)
    data, impressions = load_log(args)
    data = add_features(args, data)
    summary = summarize_events(data.events)
    lines = describe_data(summary) + describe_kinds(summary, args.negative_events)
    if impressions is not None:
        lines.append(f"{len(impressions):,} impressions")
    for line in lines:
        if args.json:
            log.info("%s", line)
        else:
            print_lines([line])
    try:
        experiment = run_experiment(
            data,
            config,
            out=out,
            by=None if args.split == "none" else args.split or "last",
            fraction=args.test_fraction,
            at=args.at,
            folds=args.folds,
            impressions=impressions,
            target_events=args.target_events,
            negative_events=args.negative_events,
            time_unit=args.time_unit,
            k=args.k,
            exclude_seen=not args.repeats,
            test_users=args.test_users,
            test_clicks=args.test_clicks,
            lists=lists,
            replay=args.replay,
            replay_by=args.replay_by,
            as_guest=args.as_guest,
            refit=args.refit,
            resume=args.resume,
            store=args.store,
            keep_facts=not args.start_afresh,
            keep_versions=args.keep_versions,
            on_worse="warn" if args.force else "raise",
            device=str(device),
            index=args.index or "auto",
            name=name,
        )
    except UpdateRefusedError:
        log.warning("nothing was saved; if the new model is right, add --force")
        raise
    if args.json:
        print(json.dumps({**experiment.summary, "model": str(out)}))
        return
    options = {"exclude_seen": not args.repeats} | scored_options(experiment.assessments)
    if experiment.live is not None:
        options["when"] = experiment.live.comparison.when
    _print_example(experiment.model, options)
    _print_headlines(experiment)
    saved = experiment.summary["saved"]
    print_lines(["", f"saved as version {saved['version']}"])
    if saved["kept_items"] or saved["kept_events"]:
        print_lines(
            [
                f"kept from before: the attributes of {saved['kept_items']:,} items, and "
                f"{saved['kept_events']:,} live events; --start-afresh drops them"
            ]
        )
    print_lines([f"model: {out}", f"report, with all the figures: {out / REPORT}"])


def _print_headlines(experiment: Experiment) -> None:
    """Print how the model did, in a few lines. The report has the tables."""
    # A replay is only run where live lists are what matters, so it leads.
    if experiment.live is not None:
        print_lines(["", *experiment.live.headline()])
        print_lines(f"Note: {text}." for text in experiment.live.advice())
    if experiment.assessments:
        newest = experiment.assessments[-1]
        print_lines(["", *experiment.headline, *newest.against_lists()])
        print_lines(f"Note: {text}." for text in newest.advice())


def _print_example(model: Recommender, options: dict[str, Any]) -> None:
    """Print one user's shelves and best items, so that the reader can judge the lists too."""
    for user in example_users(model, 1):
        shelves = model.shelves([user], k=SHELF_LENGTH, **options)
        print_shelves(model, f"the shelves of user {user}", shelves)
        best = top_with_reasons(model, user, REASONS, **options)
        if best:
            print_lines(["", "the top of their list"])
        for rank, (title, reason) in enumerate(best, 1):
            print_lines([f"  {rank}. {title}  ({reason})" if reason else f"  {rank}. {title}"])
