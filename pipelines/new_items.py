"""Measures products that a model knows from their catalogue rows alone."""

import copy
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from common import (
    catalogue,
    cpu_seconds,
    fitted,
    gain,
    leave_one_out,
    load,
    recall,
    run_parts,
    titled,
    with_margin,
)
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

import mindrec
from mindrec import Config, Holdout

NEW_SHARE = 0.1
K = 50
USERS = 3000
TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"
UPLOAD = 100_000


class Launch(NamedTuple):
    """A log without a tenth of its items, whose rows are `new`. Only the targets have them."""

    train: pd.DataFrame
    valid: Holdout
    test: Holdout
    old: pd.DataFrame
    new: pd.DataFrame
    when: str

    @classmethod
    def of(cls, name: str) -> "Launch":
        """Split the shop by time and its users into halves, and the others by their last clicks."""
        events = load(name).events
        items = titled(name)
        if name == "shop":
            train, later = mindrec.split(events, "time")
            items = items[items["item_id"].isin(train["item_id"])]
            targets = later.targets[later.targets["item_id"].isin(items["item_id"])]
            is_valid = pd.factorize(targets["user_id"])[0] % 2 == 0
            holdouts = [Holdout(later.history, targets[rows]) for rows in (is_valid, ~is_valid)]
        else:
            items = items.merge(catalogue(name), how="outer")
            train, *holdouts = leave_one_out(events)
        is_new = np.random.default_rng(0).random(len(items)) < NEW_SHARE

        def old(frame: pd.DataFrame) -> pd.DataFrame:
            return frame[~frame["item_id"].isin(items["item_id"][is_new])]

        valid, test = (Holdout(old(each.history), each.targets) for each in holdouts)
        when = "live" if name == "shop" else "now"
        return cls(old(train), valid, test, items[~is_new], items[is_new], when)

    def model(self, config: Config) -> mindrec.Recommender:
        """Return a model that has never heard of the new items."""
        valid = None
        if self.when == "now":
            targets = self.valid.targets
            valid = Holdout(
                self.valid.history, targets[targets["item_id"].isin(self.old["item_id"])]
            )
        return fitted(config, self.train, valid, self.old)

    def lists(self, model: mindrec.Recommender, holdout: Holdout) -> pd.DataFrame:
        if self.when == "now":
            return model.recommend(history=holdout.history, k=K, when="now", on_unknown="ignore")
        return model.recommend(holdout.users().ids, k=K, when=self.when)

    def samples(self, holdout: Holdout) -> tuple[Holdout, Holdout]:
        """Return a sample of the users with their targets, and one with only the new targets."""
        targets = holdout.targets
        new = Holdout(holdout.history, targets[targets["item_id"].isin(self.new["item_id"])])
        return scored(holdout).sample(USERS), scored(new).sample(USERS)


def scored(holdout: Holdout) -> Holdout:
    """Keep the targets that are new to their users, and the users who have both parts."""
    pairs = [
        pd.MultiIndex.from_frame(each[["user_id", "item_id"]]) for each in vars(holdout).values()
    ]
    targets = holdout.targets[~pairs[1].isin(pairs[0]) & ~pairs[1].duplicated()]
    targets = targets[targets["user_id"].isin(holdout.history["user_id"])]
    return Holdout(holdout.history[holdout.history["user_id"].isin(targets["user_id"])], targets)


class NearestTitles:
    """Lists the items whose titles are nearest, by TF-IDF, to those of a user's clicks."""

    def __init__(self, items: pd.DataFrame, longest_phrase: int, decay: float) -> None:
        self.ids = pd.Index(items["item_id"])
        vectorizer = TfidfVectorizer(ngram_range=(1, longest_phrase), binary=True, dtype=np.float32)
        self.titles = vectorizer.fit_transform(items["title"].fillna(""))
        self.decay = decay

    def lists(self, holdout: Holdout) -> pd.DataFrame:
        history = holdout.history
        if "timestamp" in history:
            history = history.sort_values("timestamp", kind="stable")
        history = history.drop_duplicates(["user_id", "item_id"], keep="last")
        rows, users = pd.factorize(history["user_id"])
        ages = history.groupby("user_id").cumcount(ascending=False).to_numpy()
        places = rows, self.ids.get_indexer(history["item_id"])
        weights = (self.decay**ages).astype(np.float32)
        clicks = sparse.csr_array((weights, places), (len(users), len(self.ids)))
        scores = (clicks @ self.titles @ self.titles.T).toarray()
        scores[places] = -1
        best = np.argpartition(-scores, K, axis=1)[:, :K].ravel()
        return pd.DataFrame({"user_id": users.repeat(K), "item_id": self.ids[best], "rank": 1})


def tuned_titles(launch: Launch) -> NearestTitles:
    """Return the baseline that is best on the new items among the validation targets."""
    items = pd.concat([launch.old, launch.new])
    _, valid = launch.samples(launch.valid)
    grid = [NearestTitles(items, *each) for each in product((1, 2), (0.4, 0.7, 0.9, 0.98, 1.0))]
    return max(grid, key=lambda each: recall(each.lists(valid), valid.targets).mean())


def accuracy(config: Config, name: str) -> list[dict[str, Any]]:
    """Recall@50 on the test's new targets, its other targets and all, before and after a launch."""
    launch = Launch.of(name)
    before = launch.model(config)
    after = copy.copy(before).set_items(launch.new)
    everyone, new = launch.samples(launch.test)
    rest = everyone.targets[~everyone.targets["item_id"].isin(launch.new["item_id"])]
    baseline = tuned_titles(launch)
    by_titles = recall(baseline.lists(new), new.targets)
    on_new = recall(launch.lists(after, new), new.targets)
    lists = launch.lists(after, everyone)
    on_rest = recall(lists, rest)
    rest_before = recall(launch.lists(before, everyone), rest)
    return [
        {
            "new": with_margin(on_new),
            "new, by TF-IDF": by_titles.mean(),
            "gain": gain(on_new, by_titles),
            "the rest": on_rest.mean(),
            "change by the launch": gain(on_rest, rest_before),
            "all": recall(lists, everyone.targets).mean(),
            "all, by TF-IDF": recall(baseline.lists(everyone), everyone.targets).mean(),
            "places of new items": f"{lists['item_id'].isin(launch.new['item_id']).mean():.1%}",
        }
    ]


def upload(name: str) -> list[dict[str, Any]]:
    """The cost of lists after a first upload of many old items, and after a launch."""
    launch = Launch.of(name)
    old = launch.old.sample(UPLOAD, replace=True, random_state=0)
    old["item_id"] = np.arange(UPLOAD).astype(str) + "-old"
    added = {"an upload": old, "a launch": launch.new}
    return [{"after": label, **costs_with(launch, items)} for label, items in added.items()]


def costs_with(launch: Launch, added: pd.DataFrame) -> dict[str, str]:
    """Ask a model with these items and one without them in turn, and compare their CPU times."""
    rng = np.random.default_rng(0)
    plain = launch.model(Config())
    models = [plain, copy.copy(plain).set_items(added)]
    users = rng.choice(launch.train["user_id"].unique(), 100)
    items = rng.choice(launch.train["item_id"].unique(), len(users))

    def after_click(model: mindrec.Recommender, turn: int) -> None:
        model.remember(launch.train.tail(1).assign(user_id=users[turn], item_id=items[turn]))
        model.recommend([users[turn]], when="live")

    def after_stock(model: mindrec.Recommender, turn: int) -> None:
        model.set_items(pd.DataFrame({"item_id": [items[turn]], "stock": turn}))
        model.recommend([users[turn]], when="live")

    actions = {
        "a user's list": lambda model, turn: model.recommend([users[turn]], when="live"),
        "a product page": lambda model, turn: model.recommend(history=[items[turn]]),
        "similar items": lambda model, turn: model.similar_items([items[turn]]),
        "a click, then a list": after_click,
        "a change of stock, then a list": after_stock,
    }
    listed = models[1].recommend(users, k=K, when="live")["item_id"].isin(added["item_id"]).mean()
    row = {"their places": f"{listed:.1%}"}
    for label, action in actions.items():
        turns = range(len(users))
        costs = [[cpu_seconds(partial(action, each, turn)) for each in models] for turn in turns]
        without, with_upload = np.median(costs, axis=0)
        row[label] = f"{with_upload / without:.2f} times {1000 * without:.1f} ms"
    return row


if __name__ == "__main__":
    parts: dict[str, Any] = {
        "words": partial(accuracy, Config()),
        "text-model": partial(accuracy, Config(text_model=TEXT_MODEL)),
        "upload": upload,
    }
    every = ["shop", "beauty", "toys"]
    run_parts(__doc__, parts, {"words": every, "text-model": every, "upload": ["shop"]})
