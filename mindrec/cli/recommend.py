"""`mindrec recommend` and `mindrec explain`."""

import argparse
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from mindrec.cli.arguments import add_model_arguments, comma_list, load_model
from mindrec.cli.printing import print_interests, print_table
from mindrec.data.queries import ON_UNKNOWN
from mindrec.errors import ConfigError
from mindrec.limits import MAX_K
from mindrec.models.recommender import Recommender
from mindrec.system import between, replacing, require_writable

log = logging.getLogger(__name__)

ROWS_PER_BLOCK = 200_000
USERS_PER_BLOCK = 4096
_FORMULA = r"^(?=[=+\-@\t\r])"


def _add_query_arguments(parser: argparse.ArgumentParser, *, everyone: bool) -> None:
    add_model_arguments(parser)
    who = parser.add_mutually_exclusive_group(required=True).add_argument
    who("--user", nargs="+", action="extend", metavar="ID", help="users whose history the model holds")
    who("--history", nargs="+", type=comma_list, metavar="ID", help="one user's items, oldest first")
    if everyone:
        who("--all", action="store_true", help="every user, streamed as CSV or to --out")
    add = parser.add_argument
    add("-k", type=between(1, MAX_K), default=10, help="list length (default: 10)")
    add("--repeats", action="store_true", help="let seen items be listed")
    add("--candidates", nargs="+", type=comma_list, metavar="ID", help="choose only among these items")
    add("--exclude", nargs="+", type=comma_list, metavar="ID", help="never list these items")
    add("--diversity", type=float, default=0.0, metavar="F", help="from 0 to 1")
    add("--diversify-by", default="interest", metavar="NAME", help="interest, or a category column of the items")
    add("--on-unknown", choices=ON_UNKNOWN, default="warn")
    add("--json", action="store_true", help="print one JSON object")


def add_recommend_arguments(parser: argparse.ArgumentParser) -> None:
    _add_query_arguments(parser, everyone=True)
    parser.add_argument("--out", type=Path, metavar="FILE", help="write a .parquet or .csv file")


def add_explain_arguments(parser: argparse.ArgumentParser) -> None:
    _add_query_arguments(parser, everyone=False)
    parser.add_argument("--clicks", type=int, default=5, metavar="N", help="shown for each interest (default: 5)")


def run_recommend(args: argparse.Namespace) -> None:
    """List the best items for users or for a history."""
    if args.out and args.out.suffix not in (".csv", ".parquet"):
        raise ConfigError(f"--out must end in .parquet or .csv, not {args.out.name!r}")
    if args.json and (args.out or args.all):
        raise ConfigError("--json goes with neither --out nor --all")
    model = load_model(args)
    blocks = _everyone(model, args) if args.all else iter([model.recommend(args.user, **_options(args))])
    if args.out:
        require_writable(args.out.parent)
        with replacing(args.out) as scratch:
            if args.out.suffix == ".parquet":
                _write_parquet(blocks, scratch)
            else:
                with scratch.open("w", encoding="utf-8", newline="") as file:
                    _write_csv(blocks, file)
        log.info("wrote %s", args.out)
    elif args.all:
        _write_csv(blocks, sys.stdout)
    elif args.json:
        _print_json(next(blocks))
    else:
        listed = next(blocks)
        shown = listed.assign(
            score=listed["score"].map("{:.3f}".format), interest=listed["interest"].astype(object).fillna("popular")
        )
        if model._fitted.item_features.titles is not None:
            shown["title"] = model._titles(listed["item_id"])
        print_table(shown if args.user else shown.drop(columns="user_id"))


def run_explain(args: argparse.Namespace) -> None:
    """Show a user's interests: the clicks that built each, and the items that it retrieves."""
    model, options = load_model(args), _options(args)
    if args.json:
        _print_json(model.explain(args.user, clicks=args.clicks, **options))
        return
    for users in [[user] for user in args.user] if args.user else [None]:
        listed = model.recommend(users, **options)
        weights = model.interests(users, history=options["history"], clicks=args.clicks, on_unknown="ignore")
        print_interests(model, f"the interests of {f'user {users[0]}' if users else 'this history'}", weights, listed)


def _options(args: argparse.Namespace) -> dict[str, Any]:
    lists = {name: getattr(args, name) for name in ("history", "candidates", "exclude")}
    options = {
        name: None if parts is None else [item for part in parts for item in part] for name, parts in lists.items()
    }
    return (
        options
        | {name: getattr(args, name) for name in ("k", "diversity", "diversify_by", "on_unknown")}
        | {"exclude_seen": not args.repeats}
    )


def _everyone(model: Recommender, args: argparse.Namespace) -> Iterator[pd.DataFrame]:
    users, step = model._log.users.ids, min(USERS_PER_BLOCK, max(1, ROWS_PER_BLOCK // args.k))
    for start in tqdm(range(0, max(1, len(users)), step), unit="block", disable=None, leave=False):
        yield model.recommend(users[start : start + step], **_options(args))


def _print_json(rows: pd.DataFrame) -> None:
    print(json.dumps({"items": rows.astype(object).where(rows.notna(), None).to_dict("records")}))


def _write_parquet(blocks: Iterator[pd.DataFrame], path: Path) -> None:
    def arrow(block: pd.DataFrame) -> pa.Table:
        # Text ids, and a mix of known and unknown ones, get one type even where a block is empty.
        text = [name for name in ("user_id", "item_id") if block[name].dtype.kind == "O"]
        return pa.Table.from_pandas(block.astype(dict.fromkeys(text, "string")), preserve_index=False)

    first = arrow(next(blocks))
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for block in blocks:
            writer.write_table(arrow(block))


def _write_csv(blocks: Iterable[pd.DataFrame], file: TextIO) -> None:
    guarded = 0
    for number, block in enumerate(blocks):
        for name in ("user_id", "item_id"):
            if block[name].dtype.kind == "O":
                ids = block[name].astype("string[python]")
                block[name] = ids.str.replace(_FORMULA, "'", regex=True)
                guarded += (block[name] != ids).sum()
        block.to_csv(file, header=not number, index=False, lineterminator="\n")
    if guarded:
        log.warning(
            "%d ids that a spreadsheet would run as formulas got a leading '; Parquet keeps them exact", guarded
        )
