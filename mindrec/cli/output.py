"""Writing a command's result: as a table, as JSON, or as a stream of CSV or Parquet."""

import argparse
import json
import logging
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from mindrec.cli.printing import print_table
from mindrec.errors import ConfigError
from mindrec.evaluation.examples import titles_of
from mindrec.models.recommender import Recommender
from mindrec.serving.records import records
from mindrec.system import printable, replacing, require_writable

log = logging.getLogger(__name__)

# A spreadsheet runs a cell that starts with one of these signs. mindrec's reader takes one leading
# quote off such a cell, so text that already has quotes there gets another too.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `emit` reads."""
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write a .parquet or .csv file")


def require_usable_output(args: argparse.Namespace) -> None:
    """Refuse output flags that can't work, before any time is spent."""
    if args.out and args.out.suffix not in (".csv", ".parquet"):
        raise ConfigError(f"--out must end in .parquet or .csv, not {args.out.name!r}")
    if args.json and (args.out or getattr(args, "all", False)):
        raise ConfigError("--json goes with neither --out nor --all")


def emit(args: argparse.Namespace, model: Recommender, blocks: Iterable[pd.DataFrame]) -> None:
    """Write the blocks of a result where the flags say."""
    if args.out:
        write_file(blocks, args.out)
    elif getattr(args, "all", False):
        _write_csv(blocks, sys.stdout)
    elif args.json:
        print_json(pd.concat(blocks))
    else:
        print_table(_readable(model, pd.concat(blocks)))


def print_json(rows: pd.DataFrame) -> None:
    """Print the rows as one JSON object, as the server would return them."""
    print(json.dumps({"items": records(rows)}))


def write_file(blocks: Iterable[pd.DataFrame], path: Path) -> None:
    """Write the blocks one at a time. The file appears only once it is whole."""
    if path.is_dir():
        raise ConfigError(
            f"{path} is a folder, as torchrun's workers write, and one process writes a file: "
            "delete it, or choose another --out"
        )
    require_writable(path.parent)
    with replacing(path) as scratch:
        if path.suffix == ".parquet":
            write_parquet(blocks, scratch)
        else:
            with scratch.open("w", encoding="utf-8", newline="") as file:
                _write_csv(blocks, file)
    log.info("wrote %s", path)


def _readable(model: Recommender, rows: pd.DataFrame) -> pd.DataFrame:
    """Prepare rows for a person to read: rounded, with blanks for gaps, and with titles."""

    def cell(value: Any) -> Any:
        if pd.isna(value):
            return ""
        return f"{value:.3f}" if isinstance(value, float) else value

    columns = {name: map(cell, column.tolist()) for name, column in rows.items()}
    shown = pd.DataFrame(columns, dtype=object)
    if "rank" in shown and "interest" in shown:
        shown["interest"] = shown["interest"].replace("", "popular")
        for mark in {"explored", "pinned"}.intersection(shown):
            shown.loc[rows[mark].to_numpy(), "interest"] = ""
    engine = model.engine.view("live")  # it knows the items that are new since the last update
    title = engine.rules.attributes.title
    names = {name.lower() for name in shown}
    if title is not None and not names & {"title", title.lower()}:
        is_known = engine.interactions.item_codes(rows["item_id"]) >= 0
        titles = pd.Series(titles_of(model, rows["item_id"]), dtype=object)
        shown["title"] = titles.where(is_known, "")
    is_anonymous = "user_id" in rows and rows["user_id"].isna().all()
    return shown.drop(columns="user_id") if is_anonymous else shown


def write_parquet(blocks: Iterable[pd.DataFrame], path: Path) -> None:
    """Write at least one block as a Parquet file."""

    def arrow(block: pd.DataFrame) -> pa.Table:
        # Every block must have the same schema, but Arrow can infer no type for a column of
        # objects that is empty, or that mixes known and unknown ids.
        text = {name: "string" for name in _text_columns(block) if name != "vector"}
        return pa.Table.from_pandas(block.astype(text), preserve_index=False)

    tables = map(arrow, blocks)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))


def _write_csv(blocks: Iterable[pd.DataFrame], file: TextIO) -> None:
    """Write CSV in which no text can act as a formula, or drive a terminal."""
    guarded = set()
    on_terminal = file.isatty()

    def as_text(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        if _FORMULA.match(cell):
            guarded.add(cell)
            cell = f"'{cell}"
        return printable(cell) if on_terminal else cell

    for number, block in enumerate(blocks):
        for name in _text_columns(block):
            block[name] = block[name].astype("string").map(as_text)
        block.rename(columns=as_text).to_csv(
            file, header=not number, index=False, lineterminator="\n"
        )
    if guarded:
        log.warning(
            "%d values that a spreadsheet would run as formulas got a leading '; "
            "Parquet keeps them exact",
            len(guarded),
        )


def _text_columns(block: pd.DataFrame) -> list[str]:
    return [name for name, kind in block.dtypes.items() if kind.kind == "O"]
