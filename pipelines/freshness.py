"""On the shop's log: an update against a full retrain, and items without clicks against chance.

The events are cut by time into old (81%), new (9%) and test (10%). An item's features are the words of its
description.
"""

import argparse
import copy

import pandas as pd
from common import data_path, hardware, load, print_table, timed

import mindrec


def item_words() -> pd.DataFrame:
    pairs = mindrec.read_interactions(
        data_path("online-retail"), user="StockCode", item="Description", time=False, where="Quantity>0"
    )
    descriptions = pairs.value_counts().reset_index().drop_duplicates("user_id")
    return pd.DataFrame(
        {"item_id": descriptions["user_id"], "words": descriptions["item_id"].str.lower().str.findall("[a-z]{3,}")}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, help="of the two full trainings")
    config = mindrec.Config(epochs=parser.parse_args().epochs)
    train, test = mindrec.split(load("shop").events, "time")
    old, recent = mindrec.split(train, "time")
    words = item_words()

    def features_of(events: pd.DataFrame) -> pd.DataFrame:
        return words[words["item_id"].isin(events["item_id"])]

    model, again = mindrec.Recommender(config), mindrec.Recommender(config)
    # Users with no new events show whether the old is forgotten.
    quiet = mindrec.Holdout(test.history[~test.history["user_id"].isin(recent.targets["user_id"])], test.targets)
    rows = []
    for label, each, action in (
        ("old model", model, lambda: model.fit(old, item_features=features_of(old))),
        ("updated", model, lambda: model.update(recent.targets, features_of(recent.targets))),
        ("retrained", again, lambda: again.fit(train, item_features=features_of(train))),
    ):
        row = {"model": label, "seconds": timed(action)}
        for name, holdout in {"Recall@50": test, "users without new events": quiet}.items():
            mean, low, high = mindrec.summarize(mindrec.evaluate(each, holdout)).loc["recall@50"]
            row[name] = f"{mean:.4f} ±{(high - low) / 2:.4f}"
        rows.append(row)
        if label == "old model":
            cold = cold_items(model, old, pd.concat([recent.targets, test.targets]), words)
    print(hardware())
    print_table(rows)
    print_table([cold])


def cold_items(
    trained: mindrec.Recommender, old: pd.DataFrame, later: pd.DataFrame, words: pd.DataFrame
) -> dict[str, float]:
    """Rank the items first bought later, from their words alone, for the known users who bought some."""
    new = later[~later["item_id"].isin(old["item_id"])]
    features = words[words["item_id"].isin(new["item_id"])]
    model = copy.deepcopy(trained).update(item_features=features)
    wanted = new[new["user_id"].isin(old["user_id"]) & new["item_id"].isin(features["item_id"])][
        ["user_id", "item_id"]
    ].drop_duplicates()
    listed = model.recommend(wanted["user_id"].unique(), k=10, candidates=features["item_id"])
    hits = wanted.merge(listed, how="left").groupby("user_id")["rank"].agg(lambda ranks: ranks.notna().mean())
    return {
        "cold items": len(features),
        "users": len(hits),
        "Recall@10": hits.mean(),
        "±": 1.96 * hits.sem(),
        "chance": 10 / len(features),
    }


if __name__ == "__main__":
    main()
