"""Measures what a placement costs a server, and how near its lists are to an exact ranking.

One server answers plain lists and lists with options in short turns, so that noise cancels. The
model is that of the shop, whose products get a kind, which is the last word of their title.
"""

import argparse
import random
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pandas as pd
from common import hardware, load, print_table
from serving_speed import Load, Server, copy_of, measure, serving

import mindrec

K = 10
MOST_OF_A_KIND = 2
WHERE = "stock>0"
BOOST = {"title~christmas": 2.0}


def with_attributes(model: mindrec.Recommender, items: pd.DataFrame) -> pd.DataFrame:
    """Gives the items a kind, a price and a stock, of which a tenth is 0, and returns those."""
    rng = np.random.default_rng(0)
    items = items[["item_id", "title"]].assign(
        kind=items["title"].str.split().str[-1],
        price=rng.lognormal(size=len(items)).round(2),
        stock=rng.integers(10, size=len(items)),
    )
    model.set_items(items)
    return items.set_index("item_id")


def agreement(model: mindrec.Recommender, users: list[Any], items: pd.DataFrame) -> None:
    """Prints the share of the exact lists' items that the lists hold. Exact ones score all."""
    catalogue = model.item_vectors()["item_id"]
    every_pair = pd.DataFrame({"user_id": users}).merge(catalogue, how="cross")
    cases: dict[str, dict[str, Any]] = {
        "plain": {},
        "boost": {"boost": BOOST},
        "strong boost": {"boost": dict.fromkeys(BOOST, 100.0)},
        "cap and boost": {"boost": BOOST, "max_per": {"kind": MOST_OF_A_KIND}},
        "cap of 1": {"max_per": {"kind": 1}},
    }
    kinds = items["kind"].to_dict()
    rows = []
    for when, (name, options) in product(("now", "live", "later"), cases.items()):
        most = options.get("max_per", {}).get("kind", K)
        asked = {**options, "when": when, "max_per": None, "candidates": every_pair}
        exact = set()
        for user, ranked in model.recommend(users, k=30 * K, **asked).groupby("user_id"):
            counts: Counter[Any] = Counter()
            admitted = []
            for item in ranked["item_id"]:
                counts[kinds.get(item, item)] += 1
                if counts[kinds.get(item, item)] <= most:
                    admitted.append((user, item))
            exact.update(admitted[:K])
        listed = model.recommend(users, k=K, when=when, **options)
        found = exact & set(zip(listed["user_id"], listed["item_id"], strict=True))
        rows.append({"when": when, "options": name, "share": len(found) / len(exact)})
    print_table(rows)


def rates(server: Server, loads: dict[str, tuple[Load, str]], turns: int) -> None:
    """Prints lists a second of the server's processor time, and their ratio to a plain load's."""
    lists: Counter[str] = Counter()
    seconds = dict.fromkeys(loads, 0.0)
    for turn in range(1 + turns):
        for name, (requests, _) in loads.items():
            before = server.cpu_seconds(), served(server)
            (figures,) = measure([requests], server, seconds=1)
            assert not figures["errors"], name
            if turn:  # the first warms up
                seconds[name] += server.cpu_seconds() - before[0]
                lists[name] += served(server) - before[1]
    rate = {name: lists[name] / seconds[name] for name in loads}
    print_table(
        [
            {"lists": name, "a CPU second": rate[name], "over plain": rate[name] / rate[plain]}
            for name, (_, plain) in loads.items()
        ]
    )


def served(server: Server) -> int:
    """Returns how many lists the server has counted."""
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{server.port}/metrics") as answer:
        lines = answer.read().decode().splitlines()
    counts = (line.split()[-1] for line in lines if line.startswith("mindrec_lists_total"))
    return int(sum(map(float, counts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, default=Path("runs/shop"), help="trained for an epoch if absent")
    add("--turns", type=int, default=10, help="of a second each, for each kind of request")
    add("--only", choices=("agreement", "placement", "options"))
    args = parser.parse_args()
    random.seed(0)
    events, titled, _ = load("shop")[:3]
    assert titled is not None
    if not args.model.exists():
        mindrec.Recommender(mindrec.Config(epochs=1)).fit(events).save(args.model)
    histories = events.groupby("user_id")["item_id"].agg(pd.Series.tolist)
    users = histories.index.tolist()
    print(hardware())
    with copy_of(args.model) as folder:
        model = mindrec.Recommender.load(folder)
        items = with_attributes(model, titled)
        if args.only in (None, "agreement"):
            agreement(model, random.sample(users, 100), items)
        in_stock = items.index[items["stock"] > 0].tolist()
        rules = [{"pin": in_stock[0], "rank": 2}]
        settings = {"where": WHERE, "max_per": {"kind": MOST_OF_A_KIND}, "boost": BOOST}
        model.set_placement("home", settings | {"k": K, "rules": rules}).save(folder)

        def load_of(bodies: list[dict[str, Any]], **options: Any) -> Load:
            return Load("/recommend", [body | options for body in bodies], 16)

        by_user = [{"user": user} for user in users]
        by_history = [{"history": clicks[-10:]} for clicks in histories]
        loads = {"by user": (load_of(by_user), "by user")}
        if args.only in (None, "placement"):
            loads["by user, placement"] = load_of(by_user, placement="home"), "by user"
            loads["by history"] = load_of(by_history), "by history"
            loads["by history, placement"] = load_of(by_history, placement="home"), "by history"
        if args.only in (None, "options"):
            options = {"value": "price", "offset": K, "diversity": 0.5, "max_per": {"kind": 1}}
            for name, value in options.items():
                loads[f"by user, {name}"] = load_of(by_user, **{name: value}), "by user"
            for name, count in {"exclude": 5, "candidates": 50}.items():
                bodies = [body | {name: random.sample(in_stock, count)} for body in by_user]
                loads[f"by user, own {name}"] = load_of(bodies), "by user"
        if len(loads) > 1:
            with serving(folder) as server:
                rates(server, loads, args.turns)


if __name__ == "__main__":
    main()
