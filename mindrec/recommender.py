"""The facade: raw ids and frames outside, integers and tensors inside."""

import time
import warnings
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from mindrec.config import Config, fit_to_data
from mindrec.data.clicklog import ClickLog, shape_of
from mindrec.data.events import as_events
from mindrec.data.features import Features, check_features
from mindrec.data.queries import Query, look_up
from mindrec.data.sequences import Sequences
from mindrec.data.splits import Holdout
from mindrec.errors import ConfigError, MindrecWarning, ModelError
from mindrec.explanations import click_weights
from mindrec.fitted import Fitted
from mindrec.limits import MAX_HISTORY, MAX_K, require_choice, require_memory, require_number
from mindrec.ranker import Options, Ranker
from mindrec.retrieval.choice import INDEXES
from mindrec.retrieval.faiss_index import import_faiss
from mindrec.retrieval.index import Lists
from mindrec.storage.model_files import load_model, save_model
from mindrec.system import choose_device, setup_errors_as
from mindrec.training.fitting import diverged, fit_network, update_network

Ids = Iterable[Any]


class Recommender(Ranker):
    """Routes a user's clicks into several interests, and retrieves items for each.

    Args:
        config: `Config()` by default. After `fit`, `self.config` also shows the settings chosen from the data.
        device: "auto", "cpu", "cuda" or "cuda:N".
        index: "exact" (torch), "faiss" (flat), "ivf" (faiss, approximate), or "auto" to choose by catalogue size.
    """

    def __init__(self, config: Config | None = None, *, device: str = "auto", index: str = "auto") -> None:
        if not isinstance(config, Config | None):
            raise ConfigError(f"config must be a Config, not {type(config).__name__}")
        require_choice("index", index, INDEXES)
        if index in ("faiss", "ivf"):
            import_faiss()
        with setup_errors_as(ConfigError):
            self._device = choose_device(str(device))
        self._requested, self._index = config or Config(), index
        self._state: Fitted | None = None

    @property
    def config(self) -> Config:
        return self._requested if self._state is None else self._state.network.config

    @property
    def learning_curve(self) -> pd.DataFrame:
        """A row for each epoch of `fit`: `epoch`, `loss`, `seconds` and, with validation, `valid_ndcg`."""
        return pd.DataFrame(self._fitted.training["epochs"])

    def fit(
        self,
        train: pd.DataFrame,
        valid: Holdout | None = None,
        item_features: pd.DataFrame | None = None,
        user_features: pd.DataFrame | None = None,
        *,
        checkpoint: str | PathLike[str] | None = None,
        resume: bool = False,
    ) -> Self:
        """Train from scratch. Ctrl-C ends training early and keeps the best weights so far.

        Args:
            valid: What early stopping watches. By default, the last clicks of a sample of users.
            checkpoint: A file to save the run to after each epoch, and every five minutes within one.
            resume: Continue from that file if it exists.
        """
        started = time.monotonic()
        if resume and checkpoint is None:
            raise ConfigError("resume needs the checkpoint to resume from")
        log = self._new_log(train)
        config = fit_to_data(self._requested, shape_of(log, train))
        log, features = _with_features(log, None, item_features, user_features)
        log, path = log.all_learned(), None if checkpoint is None else Path(checkpoint)
        state = fit_network(
            config, log, features, valid, device=self._device, checkpoint=path, resume=resume, started=started
        )
        if state.training["outcome"] == "diverged" and not state.training["best_epoch"]:
            raise diverged(state.network.config, "no epoch had finished")
        self._adopt(state, log)
        if state.training["outcome"] == "diverged":
            raise diverged(self.config, f"the weights of epoch {state.training['best_epoch']} are kept")
        return self

    def update(
        self,
        events: pd.DataFrame | None = None,
        item_features: pd.DataFrame | None = None,
        user_features: pd.DataFrame | None = None,
        *,
        epochs: int | None = None,
    ) -> Self:
        """Learn from new events, users and items, in place. Events are added after each user's known clicks."""
        started, old, log = time.monotonic(), self._fitted, self._log
        if epochs is not None:
            require_number("epochs", epochs, 1, 100_000, whole=True)
        if events is not None and len(events := as_events(events, allow_empty=True)):
            log = log.with_events(events)
        log, features = _with_features(log, old, item_features, user_features)
        self._adopt(update_network(old, log, features, epochs, started), log.all_learned())
        return self

    def remember(self, events: pd.DataFrame) -> Self:
        """Add clicks to users' histories without training. The next `update` learns from them."""
        if len(events := as_events(events, allow_empty=True)):
            log = self._log.with_events(events)
            self._fitted.store_interests(log, np.unique(log.users.codes(events["user_id"])))
            self._clicks = log
        return self

    def forget(self, users: Ids, *, on_unknown: str = "warn") -> Self:
        """Remove users' ids, histories and profiles. `save` then removes them from the folder."""
        state, log = self._fitted, self._log
        codes, _ = look_up(log.users.codes, users, "users", on_unknown)
        kept = np.setdiff1d(np.arange(len(log.users)), codes)
        state.keep_users(kept)
        self._clicks = log.only_users(kept)
        return self

    def interests(
        self,
        users: Ids | None = None,
        *,
        history: Ids | pd.DataFrame | None = None,
        clicks: int | None = None,
        user_features: pd.DataFrame | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """The clicks that make up each active interest, heaviest first; at most `clicks` of them if given.

        Returns:
            Columns `user_id`, `interest`, `item_id`, `age` (0 is the newest click) and `weight`.
        """
        query = self._query(users, history, user_features, on_unknown)
        weights = self._click_weights(query, clicks).rename(columns={"item": "item_id"})
        return weights.rename(columns={"row": "user_id"}).assign(user_id=query.ids[weights["row"]])

    def explain(
        self,
        users: Ids | None = None,
        *,
        history: Ids | pd.DataFrame | None = None,
        k: int = 10,
        clicks: int | None = 3,
        exclude_seen: bool = True,
        candidates: Ids | None = None,
        exclude: Ids | None = None,
        diversity: float = 0.0,
        diversify_by: str = "interest",
        user_features: pd.DataFrame | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """`recommend`, with a row for each of the heaviest `clicks` of the interest that retrieved each item.

        Returns:
            `recommend`'s columns, then `clicked_item_id`, `age` and `weight`, which are missing for a popular item.
        """
        options = self._options(k, exclude_seen, candidates, exclude, diversity, diversify_by, on_unknown)
        return self._explained(self._query(users, history, user_features, on_unknown), options, clicks)

    def similar_items(self, items: Ids, *, k: int = 10, on_unknown: str = "warn") -> pd.DataFrame:
        """The `k` items whose vectors have the largest dot product with each of `items`.

        Returns:
            Columns `query_item_id`, `item_id`, `score` and `rank`.
        """
        require_number("k", k, 1, MAX_K, whole=True)
        state, log = self._fitted, self._log
        codes, _ = look_up(log.item_codes, items, "items", on_unknown)
        codes, k = pd.unique(codes[codes >= 0]), min(k, log.catalogue)
        require_memory(len(codes) * k * 100, "this many similar items", "ask for fewer at a time")
        themselves = Sequences.from_lengths(codes, [1] * len(codes))
        found, scores = state.index.search(state.table[codes, None], k, themselves)
        rows, ranks = np.nonzero(found >= 0)
        ids = log.items.ids.to_numpy()
        return pd.DataFrame(
            {
                "query_item_id": ids[codes[rows]],
                "item_id": ids[found[rows, ranks]],
                "score": scores[rows, ranks],
                "rank": ranks + 1,
            }
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write a model folder. Whatever happens, it then holds this model or the earlier one, whole."""
        save_model(Path(path), self._fitted, self._log, self._requested, self._index)

    @classmethod
    def load(cls, path: str | PathLike[str], *, device: str = "auto", index: str | None = None) -> Self:
        """Open a model folder, with the kind of index that it was saved with unless `index` names another."""
        model = cls(device=device, index=index or "auto")
        model._state, model._clicks, model._requested, model._index = load_model(Path(path), model._device, index)
        return model

    @property
    def _fitted(self) -> Fitted:
        if self._state is None:
            raise ModelError("this Recommender is not fitted yet: call fit or load first")
        return self._state

    def _adopt(self, state: Fitted, log: ClickLog) -> None:
        state.store_interests(log)
        state.build_index(self._index, log)
        self._state, self._clicks = state, log

    def _query(self, users: Any, history: Any, user_features: pd.DataFrame | None, on_unknown: str) -> Query:
        query = super()._query(users, history, user_features, on_unknown)
        return query if user_features is None else query.with_profiles(user_features, self._fitted.user_features)

    def _check_grouping(self, name: str) -> None:
        require_choice("diversify_by", name, ["interest", *self._fitted.item_features.category_columns])

    def _rank(self, query: Query, excluded: Sequences, options: Options) -> Lists:
        return self._fitted.rank(
            query, options.k, excluded, options.candidates, options.diversity, options.diversify_by
        )

    def _titles(self, items: pd.Series) -> list[str]:
        """For showing items of the catalogue to people: the title, or else the id."""
        titles = self._fitted.item_features.take(self._log.item_codes(items)).titles
        known = [None] * len(items) if titles is None else titles.to_pylist()
        return [title or str(item) for title, item in zip(known, items, strict=True)]

    def _explained(self, query: Query, options: Options, clicks: int | None) -> pd.DataFrame:
        weights = self._click_weights(query, clicks).rename(columns={"item": "clicked_item_id"})
        lists = self._lists(query, options)
        listed = self._frame(query, lists).assign(row=np.nonzero(lists.items >= 0)[0])
        # Nullable types keep ids exact where a popular item has no click.
        weights = weights.astype(
            {"age": "Int64"} | ({"clicked_item_id": "Int64"} if self._log.items.is_integer else {})
        )
        return listed.merge(weights, how="left", on=["row", "interest"]).drop(columns="row")

    def _click_weights(self, query: Query, clicks: int | None) -> pd.DataFrame:
        if clicks is not None:
            require_number("clicks", clicks, 1, MAX_HISTORY, whole=True)
        weights = click_weights(self._fitted, query, clicks)
        return weights.assign(item=self._log.items.ids.to_numpy()[weights["item"]])


def _with_features(
    log: ClickLog, old: Fitted | None, items: pd.DataFrame | None, users: pd.DataFrame | None
) -> tuple[ClickLog, tuple[Features, Features]]:
    """Add the frames' ids to the log, and their rows to the item and user features of `old`, if any."""
    known = (old.item_features, old.user_features) if old else (Features(), Features())
    if items is not None:
        items = check_features(items, "item_id")
        if old:
            old.item_features.require_known_columns(items, "item_id")
        elif (log.items.codes(items["item_id"]) < 0).all():
            warnings.warn("no item of item_features occurs in the events: check its ids", MindrecWarning, stacklevel=3)
        log = log.with_ids(items=items["item_id"])
    if users is not None:
        users = check_features(users, "user_id")
        if old:
            old.user_features.require_known_columns(users, "user_id")
        log = log.with_ids(users=users["user_id"])
    merged = known[0].merged(items, "item_id", log.items), known[1].merged(users, "user_id", log.users)
    return log, (merged[0].fitted(), merged[1].fitted())
