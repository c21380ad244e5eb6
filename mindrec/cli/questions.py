"""The commands for a model's other questions: similar, audience, why-not, score and vectors."""

import argparse
from pathlib import Path

import pandas as pd

from mindrec.cli.arguments import add_model_arguments, load_model
from mindrec.cli.output import (
    add_output_arguments,
    emit,
    print_json,
    require_usable_output,
    write_file,
)
from mindrec.cli.requests import (
    IDS,
    add_question_flags,
    add_subject_arguments,
    ids_in,
    in_blocks,
    read_ids,
    request_of,
    require_subject,
)
from mindrec.engine import Engine
from mindrec.errors import ConfigError, DataError
from mindrec.models import absences, answers
from mindrec.models.recommender import Recommender

ITEMS_PER_BLOCK = 4096


def add_similar_arguments(parser: argparse.ArgumentParser) -> None:
    _add_item_arguments(parser, every_item=True)
    add = parser.add_argument_group("the person whose own items are left out").add_argument
    add("--user", nargs=1, metavar="ID", help="a user whose history the model holds")
    add("--visitor", nargs=1, metavar="ID", help="a cookie or a device, with or without --user")
    add("--history", **IDS, help="in place of those, the items themselves")
    add_question_flags(parser, Recommender.similar_items)


def run_similar(args: argparse.Namespace) -> None:
    """List the items that are nearest to some items."""
    require_usable_output(args)
    model = load_model(args)
    engine = model.engine
    items = _items(args, engine)
    # Here --all stands for all items, and not for all users.
    request = request_of(argparse.Namespace(**vars(args) | {"all": False}), engine)
    # Without any items there is still one block, so that the output has its columns.
    starts = range(0, max(len(items), 1), ITEMS_PER_BLOCK)
    blocks = (items[start : start + ITEMS_PER_BLOCK] for start in starts)
    emit(args, model, (answers.similar_items(engine, block, request) for block in blocks))


def add_audience_arguments(parser: argparse.ArgumentParser) -> None:
    _add_item_arguments(parser, every_item=False)
    add_question_flags(parser, Recommender.audience)


def run_audience(args: argparse.Namespace) -> None:
    """List the users who are most likely to take some items."""
    require_usable_output(args)
    model = load_model(args)
    engine = model.engine
    emit(args, model, [answers.audience(engine, _items(args, engine), request_of(args, engine))])


def add_why_not_arguments(parser: argparse.ArgumentParser) -> None:
    _add_item_arguments(parser, every_item=False)
    add_subject_arguments(parser, everyone=False)
    add_question_flags(parser, Recommender.why_not)


def run_why_not(args: argparse.Namespace) -> None:
    """Say why some items are not in one person's list."""
    require_subject(args)
    require_usable_output(args)
    model = load_model(args)
    engine = model.engine
    request = request_of(args, engine)
    causes = absences.why_not(engine, _items(args, engine), request, request.encode(engine))
    is_for_reading = not args.json and not args.out
    emit(args, model, [causes[["item_id", "cause", "reason"]] if is_for_reading else causes])


def add_score_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--pairs", required=True, metavar="PATH", help="a file with a user and an item column"
    )
    add_question_flags(parser, Recommender.score)
    add_output_arguments(parser)


def run_score(args: argparse.Namespace) -> None:
    """Score pairs of a user and an item, term by term."""
    require_usable_output(args)
    model = load_model(args)
    engine = model.engine
    pairs = read_ids(args.pairs, "item", engine, pairs=True)
    if not isinstance(pairs, pd.DataFrame):
        raise DataError(f"{args.pairs} needs rows with a user and an item column")
    pairs = pairs.filter(["user_id", "visitor_id", "item_id"])
    scores = answers.score(engine, pairs, request_of(args, engine))
    emit(args, model, [scores])


def add_vectors_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    subject = add_subject_arguments(parser, everyone=True)
    subject.add_argument("--item", **IDS, help="these items' vectors")
    subject.add_argument("--all-items", action="store_true", help="the whole catalogue's")
    add_question_flags(parser, Recommender.user_vectors)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="write a .parquet file instead of printing JSON"
    )


def run_vectors(args: argparse.Namespace) -> None:
    """Give items' vectors, or users' (one for each interest), to another ranker or a database."""
    if args.out and args.out.suffix != ".parquet":
        raise ConfigError(f"--out must end in .parquet, not {args.out.name!r}")
    if not args.item and not args.all_items:
        require_subject(args)
    engine = load_model(args).engine
    if args.item or args.all_items:
        items = ids_in(args.item, engine.interactions.items) if args.item else None
        blocks = iter([answers.item_vectors(engine, items, args.on_unknown)])
    else:
        requests = in_blocks(request_of(args, engine))
        blocks = (answers.user_vectors(engine, each.encode(engine).query) for each in requests)
    if args.out:
        write_file(blocks, args.out)
    else:
        print_json(pd.concat(blocks))


def _add_item_arguments(parser: argparse.ArgumentParser, *, every_item: bool) -> None:
    """Add the flags of a question about items. `every_item` offers --all."""
    add_model_arguments(parser)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--item", **IDS, help="the items to ask about")
    add("--item-file", metavar="PATH", help="the same, from a file's item column")
    if every_item:
        add("--all", action="store_true", help="every item, streamed")
    add_output_arguments(parser)


def _items(args: argparse.Namespace, engine: Engine) -> list[object]:
    """Return the ids of the items that the flags name."""
    if args.item:
        return [*ids_in(args.item, engine.interactions.items)]
    if args.item_file:
        return read_ids(args.item_file, "item", engine)
    interactions = engine.view("live").interactions
    return interactions.items.ids[: interactions.catalogue_size].tolist()
