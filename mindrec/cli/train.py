"""`mindrec train`."""

import argparse
import json
import logging
import re
from dataclasses import asdict, fields
from pathlib import Path

import pandas as pd

from mindrec.cli import arguments
from mindrec.cli.data import add_data_arguments, describe_data, load_events, load_features, summarize_data
from mindrec.cli.evaluate import hold_out
from mindrec.cli.printing import print_interests, print_lines
from mindrec.cli.results import print_comparison
from mindrec.config import PRESETS, Config
from mindrec.data.events import Dataset
from mindrec.data.splits import SPLITS
from mindrec.errors import DataError, TrainingError
from mindrec.evaluation.comparison import Comparison
from mindrec.models.recommender import Recommender
from mindrec.storage.folder import CHECKPOINTS, REPORT, prepare_folder
from mindrec.system import choose_device
from mindrec.training.workers import Workers, joined_group, launched_rank

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="the model folder (default: runs/NAME)")
    parser.add_argument("--refit", action="store_true", help="save a model trained again on all events")
    parser.add_argument("--resume", action="store_true", help="continue from the checkpoint in --out")
    arguments.add_runtime_arguments(parser)
    add_data_arguments(parser)
    arguments.add_scoring_arguments(parser, (*SPLITS, "none"))
    add = parser.add_argument_group("model", "The settings of mindrec.Config; see docs/reference.md.").add_argument
    add("--preset", choices=PRESETS, default="default")
    for field in fields(Config):
        flag = "--" + field.name.replace("_", "-")
        if "choices" in field.metadata:
            add(flag, choices=field.metadata["choices"])
        elif "range" in field.metadata:
            add(flag, type=type(field.metadata["range"][0]), metavar="SECONDS" if field.name == "time_budget" else "N")
        else:
            add(flag, action=argparse.BooleanOptionalAction)


def run(args: argparse.Namespace) -> None:
    """Train a model, score it beside the baselines, and save it with a report."""
    settings = {field.name: value for field in fields(Config) if (value := getattr(args, field.name)) is not None}
    config = Config.preset(args.preset, **settings)
    name = re.sub(r"[^\w-]+", "", Path(args.data).name.split(".")[0]) or "model"
    args.out, leader = args.out or Path("runs") / name, launched_rank() == 0
    args.device = str(choose_device(args.device))
    model = Recommender(config, device=args.device, index=args.index or "auto")
    data = load_events(args)
    data = Dataset(
        data.events,
        load_features(args, "item", data.items),
        load_features(args, "user", data.users),
    )
    summary = summarize_data(data.events)
    for line in describe_data(summary):
        print_lines([line]) if leader and not args.json else log.info("%s", line)
    train, test = (data.events, None) if args.split == "none" else hold_out(data.events, args, config.seed)
    if leader:
        prepare_folder(args.out)
    with joined_group(choose_device(args.device)):
        _fit_and_save(model, data, train, args, args.out / CHECKPOINTS[0])
        if args.refit and test is not None:
            log.info("training again, on all events")
            again = Recommender(config, device=args.device, index=args.index or "auto")
            _fit_and_save(again, data, data.events, args, args.out / CHECKPOINTS[1], keep_unfinished=False)
    if not leader:
        return
    for checkpoint in CHECKPOINTS:
        (args.out / checkpoint).unlink(missing_ok=True)
    try:
        result = (
            None if test is None else (Comparison.run(model, train, test, args.split, args.k, not args.repeats), test)
        )
    except DataError as error:
        raise DataError(f"the model is saved in {args.out}, but can't be scored: {error}") from error

    from mindrec.evaluation.report import example_users, write_report  # keeps matplotlib out of --help

    report = args.out / REPORT
    write_report(report, model, name, {**summary, "split": args.split}, result)
    if args.json:
        scores = result[0].to_json() if result else {"metrics": {}}
        training = {"epochs": len(model.learning_curve), "seconds": model.learning_curve["seconds"].max()}
        print(
            json.dumps(
                {
                    "data": summary,
                    **scores,
                    "config": asdict(model.config),
                    "training": training,
                    "model": str(args.out),
                }
            )
        )
        return
    if result:
        print_comparison(result[0], args.split)
    for user in example_users(model, 1):
        listed = model.recommend([user], exclude_seen=not args.repeats, diversity=1)
        print_interests(
            model, f"the interests of user {user}, taking turns in the list", model.interests([user], clicks=3), listed
        )
    print_lines(["", f"model: {args.out}", f"report: {report}"])


def _fit_and_save(
    model: Recommender,
    data: Dataset,
    train: pd.DataFrame,
    args: argparse.Namespace,
    checkpoint: Path,
    *,
    keep_unfinished: bool = True,
) -> None:
    """The saved model knows all events. With `keep_unfinished`, good weights are saved however training ends."""
    workers = Workers.current()
    # torchrun restarts a failed job with the same command line.
    resume = args.resume or workers.size > 1
    if checkpoint.exists() and not resume:
        log.warning("starting over, though %s holds an unfinished run that --resume would continue", args.out)
    failure: BaseException | None = None
    try:
        model.fit(train, None, data.items, data.users, checkpoint=checkpoint, resume=resume)
    except TrainingError as error:
        if model._engine is None:
            raise
        failure = error
    if model.engine.trained.record["outcome"] == "interrupted":
        failure = KeyboardInterrupt()
    if workers.rank == 0 and (keep_unfinished or not failure):
        model.remember(data.events.drop(train.index)).save(args.out)
    if isinstance(failure, KeyboardInterrupt):
        log.warning("the best model so far is saved in %s; --resume continues the run", args.out)
    if failure:
        raise failure
