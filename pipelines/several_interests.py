"""Compares four interests with one: overall, outside a user's largest topic, and by topics covered.

No model gets item features, so none has seen the categories that the topics come from.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from common import data_path, fitted, gain, leave_one_out, load, recall, run_parts
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

import mindrec
from mindrec import Config, Holdout

K = 50
COVERAGE_DEPTH = 20
USERS = 12_000
SEEDS = (0, 1, 2)
CLUSTERS = 20
# What each number of interests may choose from, by its Recall@50 on validation.
TUNING: list[dict[str, Any]] = [{}, {"temperature": 0.1}, {"dropout": 0.3}]
# The default schedule for ML-1M would take two hours for these ten fits.
EPOCHS = {"ml-1m": 2}
QUESTIONS: dict[str, dict[str, Any]] = {
    '`"vectors"`': {"when": "vectors"},
    '`"now"`': {"when": "now"},
    '`"now"`, `diversity=0.5`': {"when": "now", "diversity": 0.5},
}


def topics_of(name: str, items: pd.DataFrame | None, train: pd.DataFrame) -> pd.Series:
    """Return each item's topic: a department, a genre or, without categories, a cluster."""
    if name == "ml-1m":
        movies = mindrec.read_features(data_path("ml-1m/movies.dat"), encoding="latin-1")
        movies.columns = ["item_id", "title", "genres"]
        # The rarest, since "Drama" or "Comedy" would otherwise take most films.
        return labels_by_frequency(movies, "genres").last()
    if items is not None:
        return labels_by_frequency(items, "attributes").first()
    return clusters(train)


def labels_by_frequency(items: pd.DataFrame, column: str) -> Any:
    """Group the labels of a column of lists by item, with the commonest label first."""
    labels = items.set_index("item_id")[column].str.split("|").explode().dropna()
    counts = labels.map(labels.value_counts()).to_numpy()
    return labels.iloc[np.argsort(-counts, kind="stable")].groupby(level=0)


def clusters(train: pd.DataFrame) -> pd.Series:
    """Cluster the items by an SVD of who clicked them."""
    items, ids = pd.factorize(train["item_id"])
    users, _ = pd.factorize(train["user_id"])
    clicks = sparse.csr_array((np.ones(len(train)), (items, users)))
    vectors, _, _ = randomized_svd(normalize(normalize(clicks, axis=0)), 32, random_state=0)
    labels = KMeans(CLUSTERS, n_init=3, random_state=0).fit_predict(normalize(vectors))
    return pd.Series(labels, ids)


def measured(lists: pd.DataFrame, test: Holdout, topics: pd.Series) -> pd.DataFrame:
    """Return each user's recall, their recall outside their largest topic, and their coverage."""

    def with_topics(frame: pd.DataFrame) -> pd.DataFrame:
        return frame[["user_id", "item_id"]].assign(topic=frame["item_id"].map(topics)).dropna()

    own = with_topics(test.history).groupby(["user_id", "topic"]).size().reset_index(name="clicks")
    own["is_largest"] = own["clicks"] == own.groupby("user_id")["clicks"].transform("max")
    targets = with_topics(test.targets).merge(own, how="left")
    outside = targets[targets["is_largest"].ne(True)]

    top = with_topics(lists[lists["rank"] <= COVERAGE_DEPTH]).drop_duplicates(["user_id", "topic"])
    is_covered = own.merge(top, how="left")["item_id"].notna()
    return pd.DataFrame(
        {
            "all": recall(lists, test.targets),
            "outside": recall(lists, outside),
            "coverage": is_covered.groupby(own["user_id"].to_numpy()).mean(),
        }
    )


def listed(model: mindrec.Recommender, holdout: Holdout, **options: Any) -> pd.DataFrame:
    return model.recommend(history=holdout.history, k=K, on_unknown="ignore", **options)


def tuned(base: Config, train: pd.DataFrame, valid: Holdout) -> dict[str, Any]:
    """Return the entry of `TUNING` that is best on validation."""
    sample = valid.sample(USERS)

    def score(changes: dict[str, Any]) -> float:
        model = fitted(replace(base, **changes), train, valid)
        return recall(listed(model, sample, when="vectors"), sample.targets).mean()

    return max(TUNING, key=score)


def by_seed(
    config: Config, train: pd.DataFrame, valid: Holdout, test: Holdout, topics: pd.Series
) -> pd.DataFrame:
    """Return `measured` for each question, seed and user."""
    tables = {}
    for seed in SEEDS:
        model = fitted(replace(config, seed=seed), train, valid)
        for question, options in QUESTIONS.items():
            tables[question, seed] = measured(listed(model, test, **options), test, topics)
    return pd.concat(tables, names=["question", "seed", "user"]).sort_index()


def compared(one: pd.DataFrame, four: pd.DataFrame) -> dict[str, str]:
    """Return a row's cells, from one question's figures for each seed and user."""
    seed_gains = four["all"].groupby("seed").mean() / one["all"].groupby("seed").mean() - 1
    one = one.groupby("user").mean()
    four = four.groupby("user").mean()
    means = {column: f"{one[column].mean():.3f}, {four[column].mean():.3f}" for column in one}
    return {
        "Recall@50 of one, four": means["all"],
        "gain": gain(four["all"], one["all"]),
        "by seed": ", ".join(f"{each:+.1%}" for each in seed_gains),
        "outside the largest topic": means["outside"],
        "gain there": gain(four["outside"], one["outside"]),
        "share of targets": f"{one['outside'].notna().mean():.0%}",
        "topics covered": means["coverage"],
    }


def table(name: str) -> list[dict[str, Any]]:
    data = load(name)
    # A purchase after a cart would be a repeat, which no list here may hold.
    events = data.events.drop_duplicates(["user_id", "item_id"])
    train, valid, test = leave_one_out(events)
    test = test.sample(USERS)
    topics = topics_of(name, data.items, train)
    choices = []
    results = []
    for interests in (1, 4):
        base = Config(interests=interests, epochs=EPOCHS.get(name))
        choices.append(tuned(base, train, valid))
        results.append(by_seed(replace(base, **choices[-1]), train, valid, test, topics))
    one, four = results
    tuning = str(choices)
    return [
        {"when": question, **compared(one.loc[question], four.loc[question]), "tuning": tuning}
        for question in QUESTIONS
    ]


if __name__ == "__main__":
    run_parts(__doc__, {"table": table}, {"table": ["beauty", "cds", "taobao", "ml-1m"]})
