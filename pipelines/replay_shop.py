"""The shop's last days, replayed through the commands of docs/examples.md."""

import argparse
import io
import re
import shlex
import shutil
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path

import pandas as pd
from common import data_path, hardware, print_table

from mindrec import cli

PAGE = Path(__file__).parents[1] / "docs/examples.md"
COMMANDS = [shlex.split(line) for line in re.findall(r"^mindrec (.*)", PAGE.read_text(), re.M)]
CUT = pd.Timestamp("2011-11-01")  # of the page's test, at which its current lists were made


def run(*words: str, extra: tuple[str, ...] = (), **swaps: str) -> str:
    """Run the page's first command that has all these words, and return what it prints.

    `swaps` replace the values of its flags.
    """
    command = [*next(command for command in COMMANDS if set(words) <= set(command)), *extra]
    for flag, value in swaps.items():
        command[command.index(f"--{flag}") + 1] = value
    with redirect_stdout(io.StringIO()) as printed:
        if cli.main(command):
            sys.exit(f"failed: mindrec {shlex.join(command)}")
    return printed.getvalue()


def sales_in(files: list[Path]) -> pd.DataFrame:
    rows = pd.concat(
        pd.read_csv(file, dtype={"StockCode": str}, parse_dates=["InvoiceDate"]) for file in files
    )
    return rows[rows["Quantity"] > 0].dropna(subset="CustomerID").astype({"CustomerID": int})


def write_current_lists(sales: pd.DataFrame) -> None:
    """The best sellers of the month before the cut, for everyone."""
    month = sales[sales["InvoiceDate"].between(CUT - pd.Timedelta(days=30), CUT, inclusive="left")]
    best = pd.DataFrame(
        {"item_id": month["StockCode"].value_counts().index[:50], "rank": range(1, 51)}
    )
    pd.DataFrame({"user_id": sales["CustomerID"].unique()}).join(best, how="cross").to_csv(
        "current-lists.csv", index=False
    )


def write_stock(sales: pd.DataFrame) -> None:
    """Write a stock file, with the last fortnight's sales as stock, and fees withdrawn."""
    recent = sales["InvoiceDate"] > sales["InvoiceDate"].max() - pd.Timedelta(days=14)
    items = sales.assign(stock=sales["Quantity"] * recent).groupby("StockCode")
    stock = items.agg(stock=("stock", "sum"), price=("UnitPrice", "median"))
    stock.assign(available=stock.index.str.match(r"\d{5}")).to_csv("stock.csv")


def replay_day(file: Path, earlier: pd.DataFrame) -> dict[str, object]:
    write_stock(earlier)
    run("set-items")
    run("recommend", "--boost")
    mailed = pd.read_parquet("mailed.parquet")
    bought = sales_in([file])
    hits = mailed.merge(
        bought, left_on=["user_id", "item_id"], right_on=["CustomerID", "StockCode"]
    )
    shutil.copy(file, "today.csv")
    started = time.perf_counter()
    new = next(line for line in run("update").splitlines() if "new events" in line)
    return {
        "day": file.name[:10],
        "buyers who were mailed": len(set(bought["CustomerID"]) & set(mailed["user_id"])),
        "took a mailed item": hits["user_id"].nunique(),
        "update": new,
        "update, s": time.perf_counter() - started,
    }


def show_customers(sales: pd.DataFrame, count: int) -> None:
    for user, rows in sales[
        sales["CustomerID"].isin(sales["CustomerID"].unique()[-count:])
    ].groupby("CustomerID"):
        cart = rows.drop_duplicates("StockCode", keep="last").tail(2)
        codes = ",".join(cart["StockCode"])
        print(run("shelves", user=str(user)), run("explain", user=str(user)), sep="")
        print("with a cart of", " and ".join(cart["Description"].str.strip()))
        print(run("recommend", "--context", user=str(user), context=codes, exclude=codes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=30, help="how many to replay, at most 37")
    parser.add_argument(
        "--since", default="2010", metavar="DATE", help="leave out earlier days, for a quick run"
    )
    parser.add_argument("--epochs", help="of the first training, for a quick run")
    parser.add_argument("--customers", type=int, default=3, help="how many to print lists for")
    args = parser.parse_args()
    files = sorted(
        file.resolve() for file in data_path("online-retail").glob("20*") if file.name >= args.since
    )
    first_day = str(pd.Timestamp(files[-1].name[:10]).date() - pd.Timedelta(days=args.days - 1))
    history = [file for file in files if file.name < first_day]
    sales = sales_in(history)
    days = []
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("orders").mkdir()
        for file in history:
            shutil.copy(file, "orders")
        write_current_lists(sales)
        print(run("train", extra=("--epochs", args.epochs) if args.epochs else ()))
        for file in files[len(history) :]:
            days.append(replay_day(file, sales))
            sales = pd.concat([sales, sales_in([file])])
        print_table(days)
        print("the last day, delivered again:", run("update"), sep="\n")
        run("recommend", "--exclude-file")
        run("audience")
        show_customers(sales, args.customers)


if __name__ == "__main__":
    main()
