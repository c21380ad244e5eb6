"""The commands that list items for users: recommend, explain and shelves."""

import argparse
from collections.abc import Iterator

import numpy as np

from mindrec.cli.arguments import add_model_arguments, load_model
from mindrec.cli.everyone import answer_everyone
from mindrec.cli.output import add_output_arguments, emit, require_usable_output
from mindrec.cli.printing import print_interests, print_shelves
from mindrec.cli.requests import (
    add_question_flags,
    add_subject_arguments,
    in_blocks,
    request_of,
    require_subject,
)
from mindrec.data.visitors import is_token
from mindrec.models import answers
from mindrec.models.recommender import Recommender
from mindrec.models.request import EncodedRequest


def add_recommend_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_subject_arguments(parser, everyone=True)
    add_question_flags(parser, Recommender.recommend)
    add_output_arguments(parser)


def run_recommend(args: argparse.Namespace) -> None:
    """List the best items for users or for a history."""
    require_subject(args)
    require_usable_output(args)
    if args.all:
        answer_everyone(args, answers.recommend)
        return
    model = load_model(args)
    engine = model.engine
    blocks = (block.encode(engine) for block in in_blocks(request_of(args, engine)))
    emit(args, model, (answers.recommend(engine, block) for block in blocks))


def add_explain_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_subject_arguments(parser, everyone=False)
    add_question_flags(parser, Recommender.explain, clicks=5)
    add_output_arguments(parser)


def run_explain(args: argparse.Namespace) -> None:
    """Show a user's interests: the clicks that built each, the items that it retrieves, and why."""
    require_subject(args)
    require_usable_output(args)
    model = load_model(args)
    engine = model.engine
    blocks = (block.encode(engine) for block in in_blocks(request_of(args, engine)))
    if args.json or args.out:
        frames = (answers.explain(engine, block, args.clicks, args.reasons) for block in blocks)
        emit(args, model, frames)
        return
    for name, request in _user_by_user(blocks, args):
        weights = answers.interests(engine, request.query, args.clicks)
        listed = answers.explain(engine, request, clicks=1, reasons=True)
        listed = listed.drop(columns=["clicked_item_id", "age", "weight"])
        print_interests(model, f"the interests of {name}", weights, listed)


def add_shelves_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_subject_arguments(parser, everyone=True)
    add_question_flags(parser, Recommender.shelves)
    add_output_arguments(parser)


def run_shelves(args: argparse.Namespace) -> None:
    """List a row of items for each of a user's topics, as a home page shows them."""
    require_subject(args)
    require_usable_output(args)
    if args.all:
        answer_everyone(args, answers.shelves)
        return
    model = load_model(args)
    engine = model.engine
    blocks = (block.encode(engine) for block in in_blocks(request_of(args, engine)))
    if args.json or args.out or args.attributes:
        emit(args, model, (answers.shelves(engine, block) for block in blocks))
        return
    for name, request in _user_by_user(blocks, args):
        print_shelves(model, f"the shelves of {name}", answers.shelves(engine, request))


def _user_by_user(
    blocks: Iterator[EncodedRequest], args: argparse.Namespace
) -> Iterator[tuple[str, EncodedRequest]]:
    """Yield each user's name for a heading, with a request for that user alone."""
    for block in blocks:
        for row, user in enumerate(block.query.ids):
            name = "this history" if args.history else f"user {user}"
            if block.query.visitors is not None and is_token(user):
                name = f"visitor {block.query.visitors[row]}"
            yield name, block.take(np.array([row]))
