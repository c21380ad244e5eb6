"""`mindrec evaluate`."""

import argparse
import json
import logging

import pandas as pd

from mindrec.cli.arguments import (
    add_model_arguments,
    add_scoring_arguments,
    load_model,
)
from mindrec.cli.data import add_data_arguments, describe_data, load_events, summarize_data
from mindrec.cli.printing import print_lines
from mindrec.cli.results import print_comparison
from mindrec.data.splits import SPLITS, Holdout, split
from mindrec.evaluation.comparison import Comparison

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_data_arguments(parser, features=False)
    add_scoring_arguments(parser, SPLITS)
    parser.add_argument("--seed", type=int, help="chooses the held-out users (default: the model's seed)")


def run(args: argparse.Namespace) -> None:
    """Score a saved model beside the baselines."""
    model, events = load_model(args), load_events(args).events
    train, test = hold_out(events, args, model.config.seed if args.seed is None else args.seed)
    comparison = Comparison.run(model, train, test, args.split, args.k, not args.repeats)
    if args.json:
        print(json.dumps({"data": summarize_data(events), **comparison.to_json()}))
    else:
        print_lines(describe_data(summarize_data(events)))
        print_comparison(comparison, args.split)


def hold_out(events: pd.DataFrame, args: argparse.Namespace, seed: int) -> tuple[pd.DataFrame, Holdout]:
    train, test = split(events, args.split, fraction=args.test_fraction, seed=seed)
    sample = test.sample(args.test_users, seed=seed)
    if sample is not test:
        log.info("scoring a sample of %d users; --test-users changes that", args.test_users)
    return train, sample
