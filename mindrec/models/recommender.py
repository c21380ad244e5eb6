"""`Recommender`: training, asking, changing and storing a multi-interest model."""

import copy
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any, Self

import pandas as pd

from mindrec import expiry
from mindrec.config import Config, resolve
from mindrec.data.attributes import Attributes
from mindrec.data.batch import Batch
from mindrec.data.cells import checked_cells, require_exact_with, require_retypable
from mindrec.data.erasures import Erasures
from mindrec.data.events import as_events, chosen_kinds
from mindrec.data.features import Features
from mindrec.data.forgetting import covering
from mindrec.data.ids import as_id_list, visitor_token
from mindrec.data.impressions import merge_impressions, pruned
from mindrec.data.interactions import Interactions
from mindrec.data.linking import links_of
from mindrec.data.placements import in_use, newest_revision
from mindrec.data.retention import checked_durations
from mindrec.data.splits import Holdout
from mindrec.engine import Engine
from mindrec.errors import ConfigError, DataError, warn
from mindrec.limits import require_choice, require_number
from mindrec.models import absences, answers, pages
from mindrec.models.base import Model
from mindrec.models.features import SideInformation, missing_titles
from mindrec.models.lookup import IdLookup
from mindrec.models.placement_settings import require_name
from mindrec.models.placements import checked_settings, find_placement, notes_on, placed
from mindrec.models.replacing import checked_replacement
from mindrec.models.request import (
    AUDIENCE_EXCLUDE_SEEN,
    AUDIENCE_SIZE,
    Ids,
    Request,
    Seen,
    Texts,
    question,
)
from mindrec.notes import Notes
from mindrec.retrieval.choice import INDEXES
from mindrec.retrieval.faiss_index import import_faiss
from mindrec.state import apply
from mindrec.storage.exporting import export_person
from mindrec.storage.folder import model_folder
from mindrec.storage.model_files import Stored
from mindrec.storage.saving import Saved, load_model, save_model
from mindrec.storage.store import Store
from mindrec.storage.unsaved import Unsaved, random_id
from mindrec.system import choose_device, setup_errors_as
from mindrec.training.check import ON_WORSE, checked_update
from mindrec.training.fitting import Fit, diverged
from mindrec.training.loop import training_state
from mindrec.training.ranking_fit import reweighted
from mindrec.training.stopping import OnEpoch
from mindrec.training.updating import updated


class Recommender(Model[Engine]):
    """A model that routes a user's clicks into several interests, and ranks items for them.

    Any number of threads may ask it while others change it. Writers take turns, and a question is
    answered wholly by the model before a change or wholly by the one after it.

    Args:
        config: The settings, `Config()` by default. After `fit`, `self.config` also shows those
            that were chosen from the data.
        device: "auto", "cpu", "cuda" or "cuda:N".
        index: How items are searched: "faiss" (flat), "ivf" (faiss, approximate), "exact" (torch),
            or "auto", which takes faiss where it is installed, flat or IVF by the catalogue's size.

    Raises:
        ConfigError: An argument is invalid, or the device or faiss is not there.

    Example:
        >>> model = Recommender().fit(events)
        >>> model.recommend([196], k=5)
    """

    def __init__(
        self, config: Config | None = None, *, device: str = "auto", index: str = "auto"
    ) -> None:
        if not isinstance(config, Config | None):
            raise ConfigError(f"config must be a Config, not {type(config).__name__}")
        require_choice("index", index, INDEXES)
        with setup_errors_as(ConfigError):
            self._device = choose_device(str(device))
        if index in ("faiss", "ivf") and self._device.type != "cuda":
            import_faiss()
        self._requested = config or Config()
        self._index = index
        self._writing = RLock()
        self._unsaved = Unsaved()
        self.last_save: Saved | None = None  # for mindrec's own commands

    @property
    def config(self) -> Config:
        """The settings. After `fit` they include those that were chosen from the data."""
        if self._engine is None:
            return self._requested
        return self._engine.trained.settings.as_config()

    @property
    def learning_curve(self) -> pd.DataFrame:
        """A row for each epoch of `fit`: `epoch`, `loss`, `seconds`, and `valid_ndcg` if scored."""
        return pd.DataFrame(self.engine.trained.record["epochs"])

    # Training

    def fit(
        self,
        train: pd.DataFrame,
        valid: Holdout | None = None,
        item_features: pd.DataFrame | None = None,
        user_features: pd.DataFrame | None = None,
        *,
        impressions: pd.DataFrame | None = None,
        target_events: str | Iterable[str] | None = None,
        negative_events: str | Iterable[str] | None = None,
        time_unit: str | None = None,
        on_epoch: OnEpoch | None = None,
        checkpoint: str | PathLike[str] | None = None,
        resume: bool = False,
    ) -> Self:
        """Train from scratch. Ctrl-C ends training early, and keeps the best weights so far.

        Args:
            train: The events: `user_id` and `item_id`, and optionally `timestamp` and `event`.
                `visitor_id`, for a cookie or a device, may join `user_id` or replace it.
            valid: The holdout that early stopping watches, as `split` returns it. The default is
                the last clicks of a sample of users.
            item_features: A frame of `item_id` and any categories, numbers, vectors or titles. They
                become the catalogue, which the rules read and the network learns from.
                `available`, `published` and `stock` are for the rules only.
            user_features: A frame of `user_id` and the users' profiles.
            impressions: What was shown: `user_id`, `item_id`, `timestamp` and optionally a 0/1
                `click`, with a row for each item of each list. "live" and "later" lower what a
                user has passed over. They are kept for 14 days by default, up to 2,000 a user.
            target_events: The kinds in the `event` column to predict, such as "purchase". All kinds
                are still read as part of a history.
            negative_events: The kinds that show no interest, such as "dislike" or "return". They
                are not learned from, and their item is not listed for that user again unless the
                user clicks it later. By default they are known by their names, as are
                "remove_from_cart" and "refund". Kinds that first come later always are.
            time_unit: What numeric timestamps count, if they are not Unix times: "ns", "us", "ms",
                "s", "m", "h" or "d". Durations such as "14d" need it.
            on_epoch: Called with each epoch's row of `learning_curve`, as a dict. If it returns
                True, training stops.
            checkpoint: A file to save the run to, after each epoch and every five minutes.
            resume: Continue from `checkpoint` if that file exists.

        Returns:
            This model.

        Raises:
            ConfigError: An argument or a setting is invalid, or the model can't fit in memory.
            DataError: A frame is malformed, the events hold nothing to learn from, or a frame of
                features has none of their ids.
            TrainingError: The loss diverged.
        """
        started = time.monotonic()
        if resume and checkpoint is None:
            raise ConfigError("resume needs the checkpoint to resume from")
        if on_epoch is not None and not callable(on_epoch):
            raise ConfigError(f"on_epoch must be a function, not {type(on_epoch).__name__}")
        train = as_events(train, "train")
        path = None if checkpoint is None else Path(checkpoint)
        reading = train.attrs.get("reading", {}).get("options") or None
        with self._writing:
            started_at = time.time()
            # Attributes, erasures and links are facts, which outlive any model.
            attributes = Attributes() if self._engine is None else self._engine.rules.attributes
            known = Interactions() if self._engine is None else self._engine.interactions
            interactions = Interactions.of(
                train, time_unit, negative_events, known.erasures, links_of(known)
            )
            retention = known.retention.changed(self._unsaved.retention)
            interactions = replace(interactions, retention=retention)
            settings = resolve(self._requested, interactions.shape())
            targets = chosen_kinds(target_events, interactions.kinds)
            for kind in targets:
                if kind in interactions.negative_kinds:
                    raise ConfigError(f"{kind!r} is in both target_events and negative_events")
            shown = Batch.of_frames(impressions=impressions).impressions
            interactions = merge_impressions(interactions, shown, prune=False).interactions
            no_item_features = Features(
                words=settings.architecture.title_words,
                text_model=settings.architecture.text_model,
            )
            side = SideInformation(interactions, no_item_features, Features(), attributes)
            side = side.with_frames(item_features, user_features, is_new=True)
            interactions = side.interactions.all_learned()
            fit = Fit(
                settings,
                interactions,
                side.items,
                side.users,
                targets,
                self._device,
                started,
                side.attributes,
            )
            trained, ranking = fit.run(valid, path, resume, on_epoch)
            engine = Engine.of(trained, pruned(interactions), side.attributes, ranking)
            engine = expiry.without_singles(engine, by_age=False)
            self._adopt(engine, Notes(reading, random_id()), side, started_at, from_scratch=True)
        if trained.record["outcome"] == "diverged":
            kept = f"the weights of epoch {trained.record['best_epoch']} are kept"
            raise diverged(settings.schedule, kept)
        return self

    def update(
        self,
        events: pd.DataFrame | None = None,
        item_features: pd.DataFrame | None = None,
        user_features: pd.DataFrame | None = None,
        *,
        impressions: pd.DataFrame | None = None,
        titles: pd.DataFrame | None = None,
        epochs: int | None = None,
        on_worse: str = "raise",
    ) -> Self:
        """Learn from new events, users and items, and from what `remember` was given, in place.

        Events are merged by time, and those that the model already holds are not added again. Old
        events leave the model as `set_retention` says, and `save` moves them to the archive.

        Args:
            events: New events, with the columns that `fit` takes.
            item_features: New or changed items, with any columns. What `set_items` has stored is
                learned too, but for columns that keep changing.
            user_features: New or changed profiles, with columns that `fit` was given.
            impressions: What was shown, as `fit` takes it.
            titles: A frame of `item_id` and `title`, such as `read_dataset` finds in a log. It
                names the items that have no title yet, and changes no other.
            epochs: Passes over the new events. The default depends on how many there are.
            on_worse: What to do if the update makes returning users' lists much worse, or if the
                new events have swapped id columns, a flood from one user or a burst of fake users.
                "raise" leaves the model as it was, "warn" applies the update, and "ignore" skips
                the check. The message names the users and items with the most new events.

        Returns:
            This model.

        Raises:
            DataError: A frame is malformed, or has a user feature that `fit` was not given.
            ModelError: The model is not fitted.
            TrainingError: The loss diverged. The model is then as it was.
            UpdateRefusedError: The check objected, and `on_worse` is "raise".
        """
        if epochs is not None:
            require_number("epochs", epochs, 1, 100_000, whole=True)
        require_choice("on_worse", on_worse, ON_WORSE)
        batch = Batch.of_frames(events, impressions)
        with self._writing:
            started_at = time.time()
            old = self.engine
            # What an engine has counted from its log would only be counted again after training.
            grown = apply(old.with_interactions(old.interactions), batch)
            old, interactions, singles = expiry.without_singles_in_both(old, grown)
            new, side = _learned(old, interactions, item_features, user_features, titles, epochs)
            check = checked_update(old, new, side.interactions, on_worse)
            new, retired = expiry.without_old_events(expiry.without_absent_ids(new))
            updated_events = old.notes.updated_events + check["new_events"]
            notes = replace(old.notes, check=check, updated_events=updated_events)
            self._adopt(new, notes, side, started_at, from_scratch=False)
            unsaved = self._unsaved.after(batch, started_at)
            self._unsaved = replace(unsaved, retired=(*unsaved.retired, *singles, *retired))
        return self

    def learn_held_out(self) -> Self:
        """Finish a `fit` by learning the remembered events. It may change in any release.

        It is for mindrec's own commands. Unlike `update`, it checks nothing and no visitor expires.

        Returns:
            This model.
        """
        with self._writing:
            started_at = time.time()
            old = self.engine
            new, side = _learned(old, old.interactions)
            self._adopt(new, old.notes, side, started_at, from_scratch=False)
        return self

    # Questions. Each reads `engine` once, so a change in another thread can't reach it halfway.

    @question()
    def recommend(
        self,
        users: Ids | None = None,
        *,
        visitors: Ids | None = None,
        history: Ids | pd.DataFrame | None = None,
        context: Ids | pd.DataFrame | None = None,
        placement: str | Mapping[str, Any] | None = None,
        k: int = 10,
        offset: int = 0,
        when: str | None = None,
        exclude_seen: Seen = True,
        max_shown: int | None = None,
        candidates: Ids | pd.DataFrame | None = None,
        exclude: Ids | pd.DataFrame | None = None,
        where: Texts | None = None,
        boost: Mapping[str, float] | None = None,
        value: str | None = None,
        max_per: Mapping[str, int] | None = None,
        diversity: float = 0.0,
        diversify_by: str = "interest",
        explore: float = 0.0,
        seed: int = 0,
        attributes: Texts | None = None,
        user_features: pd.DataFrame | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """List each user's `k` best items, or all that are eligible if those are fewer.

        Args:
            {options}

        Returns:
            A frame of `user_id`, `item_id`, `score`, `rank` (from 1) and `interest` (from 0), which
            is the interest that scores the item best. A user of whom nothing is known gets popular
            items, whose `interest` is missing. With `explore` there is a column `explored`, and
            the items that it marks have no `interest` either. With `placement`, which also takes
            unsaved settings, the same goes for a column `pinned`.

        Raises:
            ConfigError: An option has a value that it can't take.
            DataError: An id or a frame is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.

        Example:
            >>> model.recommend([196, 22], k=5, where="stock>0", attributes="title")
        """
        request = Request(
            users=users,
            visitors=visitors,
            history=history,
            context=context,
            placement=placement,
            k=k,
            offset=offset,
            when=when,
            exclude_seen=exclude_seen,
            max_shown=max_shown,
            candidates=candidates,
            exclude=exclude,
            where=where,
            boost=boost,
            value=value,
            max_per=max_per,
            diversity=diversity,
            diversify_by=diversify_by,
            explore=explore,
            seed=seed,
            attributes=attributes,
            user_features=user_features,
            on_unknown=on_unknown,
        )
        engine = self.engine
        return answers.recommend(engine, placed(request, engine).encode(engine))

    @question()
    def explain(
        self,
        users: Ids | None = None,
        *,
        visitors: Ids | None = None,
        history: Ids | pd.DataFrame | None = None,
        context: Ids | pd.DataFrame | None = None,
        placement: str | Mapping[str, Any] | None = None,
        k: int = 10,
        offset: int = 0,
        clicks: int | None = 3,
        reasons: bool = False,
        when: str | None = None,
        exclude_seen: Seen = True,
        max_shown: int | None = None,
        candidates: Ids | pd.DataFrame | None = None,
        exclude: Ids | pd.DataFrame | None = None,
        where: Texts | None = None,
        boost: Mapping[str, float] | None = None,
        value: str | None = None,
        max_per: Mapping[str, int] | None = None,
        diversity: float = 0.0,
        diversify_by: str = "interest",
        explore: float = 0.0,
        seed: int = 0,
        attributes: Texts | None = None,
        user_features: pd.DataFrame | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """List what `recommend` lists, with the past clicks that did most for each item's score.

        Args:
            {options}

        Returns:
            A row for each item and click: `recommend`'s columns, then `clicked_item_id`, `age` (0
            is the newest click) and `weight`, which is the click's share of all that the user's
            clicks added. These three are missing for a user without clicks. With `reasons`, there
            is a column `reason` too.

        Raises:
            ConfigError: An option has a value that it can't take.
            DataError: An id or a frame is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.
        """
        request = Request(
            users=users,
            visitors=visitors,
            history=history,
            context=context,
            placement=placement,
            k=k,
            offset=offset,
            clicks=clicks,
            reasons=bool(reasons),
            when=when,
            exclude_seen=exclude_seen,
            max_shown=max_shown,
            candidates=candidates,
            exclude=exclude,
            where=where,
            boost=boost,
            value=value,
            max_per=max_per,
            diversity=diversity,
            diversify_by=diversify_by,
            explore=explore,
            seed=seed,
            attributes=attributes,
            user_features=user_features,
            on_unknown=on_unknown,
        )
        engine = self.engine
        return answers.explain(
            engine, placed(request, engine).encode(engine), clicks, request.reasons
        )

    @question()
    def why_not(
        self,
        items: Ids,
        users: Ids | None = None,
        *,
        visitors: Ids | None = None,
        history: Ids | pd.DataFrame | None = None,
        context: Ids | pd.DataFrame | None = None,
        placement: str | Mapping[str, Any] | None = None,
        k: int = 10,
        when: str | None = None,
        exclude_seen: Seen = True,
        max_shown: int | None = None,
        candidates: Ids | pd.DataFrame | None = None,
        exclude: Ids | pd.DataFrame | None = None,
        where: Texts | None = None,
        boost: Mapping[str, float] | None = None,
        value: str | None = None,
        max_per: Mapping[str, int] | None = None,
        diversity: float = 0.0,
        diversify_by: str = "interest",
        explore: float = 0.0,
        seed: int = 0,
        user_features: pd.DataFrame | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """Say why some items are not in the list that `recommend` gives one person.

        Args:
            items: The ids of up to 100 items.
            {options}

        Returns:
            A row for each item and each `cause` that keeps it out, such as "withdrawn", "seen" or
            "score"; docs/asking.md has them all. An item that is in the list has "listed". `reason`
            says the same in words, and `setting` names the option or the placement's rule behind
            it. `rank` is the item's in the list, or else by score among those that break no rule.
            Then come the columns of `score`.

        Raises:
            ConfigError: An option has a value that it can't take.
            DataError: An id or a frame is malformed, or it is not about one person.
            ModelError: The model is not fitted.

        Example:
            >>> model.why_not([50], [196], placement="home")
        """
        request = Request(
            users=users,
            visitors=visitors,
            history=history,
            context=context,
            placement=placement,
            k=k,
            when=when,
            exclude_seen=exclude_seen,
            max_shown=max_shown,
            candidates=candidates,
            exclude=exclude,
            where=where,
            boost=boost,
            value=value,
            max_per=max_per,
            diversity=diversity,
            diversify_by=diversify_by,
            explore=explore,
            seed=seed,
            user_features=user_features,
            on_unknown=on_unknown,
        )
        engine = self.engine
        request = placed(request, engine).reusable()
        return absences.why_not(engine, items, request, request.encode(engine))

    @question()
    def shelves(
        self,
        users: Ids | None = None,
        *,
        visitors: Ids | None = None,
        history: Ids | pd.DataFrame | None = None,
        context: Ids | pd.DataFrame | None = None,
        placement: str | Mapping[str, Any] | None = None,
        k: int = 6,
        when: str | None = None,
        exclude_seen: Seen = True,
        max_shown: int | None = None,
        candidates: Ids | pd.DataFrame | None = None,
        exclude: Ids | pd.DataFrame | None = None,
        where: Texts | None = None,
        boost: Mapping[str, float] | None = None,
        value: str | None = None,
        diversity: float = 0.0,
        diversify_by: str = "interest",
        attributes: Texts | None = None,
        user_features: pd.DataFrame | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """List `k` items for each of a user's topics, as the rows of a home page, with none twice.

        Interests that share a topic share a shelf.

        Args:
            {options}

        Returns:
            `recommend`'s columns, with `rank` counted within the shelf. Then `shelf` (from 1, the
            strongest first), `label`, `label_item_id` and `category`. The label joins the title of
            `label_item_id`, which is the topic's most central click that is still on offer, and
            the category that marks the topic out, if there is one. Without such a click, the label
            is "Picked for you".

        Raises:
            ConfigError: An option has a value that it can't take.
            DataError: An id or a frame is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.
        """
        request = Request(
            users=users,
            visitors=visitors,
            history=history,
            context=context,
            placement=placement,
            k=k,
            when=when,
            exclude_seen=exclude_seen,
            max_shown=max_shown,
            candidates=candidates,
            exclude=exclude,
            where=where,
            boost=boost,
            value=value,
            diversity=diversity,
            diversify_by=diversify_by,
            attributes=attributes,
            user_features=user_features,
            on_unknown=on_unknown,
        )
        engine = self.engine
        return answers.shelves(engine, placed(request, engine).encode(engine))

    @question()
    def page(
        self,
        placements: Texts,
        users: Ids | None = None,
        *,
        visitors: Ids | None = None,
        history: Ids | pd.DataFrame | None = None,
        context: Ids | pd.DataFrame | None = None,
        exclude: Ids | pd.DataFrame | None = None,
        where: Texts | None = None,
        attributes: Texts | None = None,
        user_features: pd.DataFrame | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """List the items of several placements for each user, with none repeated between them.

        Args:
            placements: Their names. An item goes to the first that pins it, or else to the first
                that lists it.
            {options}

        Returns:
            A frame of `placement` and `recommend`'s columns, with `rank` counted within each list.

        Raises:
            ConfigError: A placement is unknown, or an option has a value that it can't take.
            DataError: An id or a frame is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.

        Example:
            >>> model.page(["home", "sale"], [196], attributes="title")
        """
        request = Request(
            users=users,
            visitors=visitors,
            history=history,
            context=context,
            exclude=exclude,
            where=where,
            attributes=attributes,
            user_features=user_features,
            on_unknown=on_unknown,
        )
        return pages.page(self.engine, placements, request)

    @question()
    def interests(
        self,
        users: Ids | None = None,
        *,
        visitors: Ids | None = None,
        history: Ids | pd.DataFrame | None = None,
        context: Ids | pd.DataFrame | None = None,
        clicks: int | None = None,
        user_features: pd.DataFrame | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """List the clicks that make up each of a user's active interests, the heaviest first.

        Args:
            {options}

        Returns:
            A frame of `user_id`, `interest`, `item_id`, `age` (0 is the newest click) and `weight`,
            which is the click's share of the interest.

        Raises:
            ConfigError: An option has a value that it can't take.
            DataError: An id or a frame is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.
        """
        request = Request(
            users=users,
            visitors=visitors,
            history=history,
            context=context,
            clicks=clicks,
            user_features=user_features,
            on_unknown=on_unknown,
        )
        engine = self.engine
        return answers.interests(engine, request.for_network(engine), clicks)

    @question()
    def score(
        self,
        pairs: pd.DataFrame,
        *,
        context: Ids | pd.DataFrame | None = None,
        when: str | None = None,
        boost: Mapping[str, float] | None = None,
        value: str | None = None,
        user_features: pd.DataFrame | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """Score pairs of a user and an item as `recommend` would, term by term.

        Args:
            pairs: A frame of `item_id`, and `user_id`, `visitor_id` or both.
            {options}

        Returns:
            The frame with `score`, and with the terms that sum to it: `interest`, `trend`,
            `repeat`, `together` and `boost`, and `value` if that was asked for. They are all
            missing for an unknown item.

        Raises:
            ConfigError: An option has a value that it can't take.
            DataError: An id or a frame is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.
        """
        request = Request(
            context=context,
            when=when,
            boost=boost,
            value=value,
            user_features=user_features,
            on_unknown=on_unknown,
        )
        return answers.score(self.engine, pairs, request)

    @question()
    def similar_items(
        self,
        items: Ids,
        *,
        users: Ids | None = None,
        visitors: Ids | None = None,
        history: Ids | None = None,
        placement: str | Mapping[str, Any] | None = None,
        k: int = 10,
        exclude_seen: Seen = True,
        candidates: Ids | None = None,
        exclude: Ids | None = None,
        where: Texts | None = None,
        boost: Mapping[str, float] | None = None,
        attributes: Texts | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """List the `k` items whose vectors have the largest dot product with each of `items`.

        `candidates` and `exclude` must be lists here. `users`, `visitors` or `history` may name
        one person, whose own items are then left out as `exclude_seen` says.

        Args:
            items: The ids of the items to find neighbours for.
            {options}

        Returns:
            A frame of `query_item_id`, `item_id`, `score` and `rank` (from 1), and with a
            `placement` also `pinned`.

        Raises:
            ConfigError: An option has a value that it can't take.
            DataError: An id or a frame is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.
        """
        request = Request(
            users=users,
            visitors=visitors,
            history=history,
            placement=placement,
            k=k,
            exclude_seen=exclude_seen,
            candidates=candidates,
            exclude=exclude,
            where=where,
            boost=boost,
            attributes=attributes,
            on_unknown=on_unknown,
        )
        engine = self.engine
        return answers.similar_items(engine, items, placed(request, engine))

    @question(AUDIENCE_SIZE, AUDIENCE_EXCLUDE_SEEN)
    def audience(
        self,
        items: Ids,
        *,
        k: int = 1000,
        when: str | None = None,
        exclude_seen: bool = True,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """List the `k` users who are most likely to click each of `items`.

        It goes through all users, so ask about many items in one call. An item that is withdrawn
        or not published yet gets a warning and no users.

        Args:
            items: The ids of the items to find users for.
            {options}

        Returns:
            A frame of `item_id`, `user_id`, `score` and `rank` (from 1).

        Raises:
            ConfigError: An option has a value that it can't take.
            DataError: An id or a frame is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.
        """
        request = Request(k=k, when=when, exclude_seen=exclude_seen, on_unknown=on_unknown)
        return answers.audience(self.engine, items, request)

    @question()
    def find_items(
        self, text: str, *, k: int = 10, attributes: Texts | None = None
    ) -> pd.DataFrame:
        """Find items by the words of their titles, in any order, letter case and accents.

        First comes the item whose id is the text, then those with that title, then those whose
        titles start with it. Ties go to the most clicked. Withdrawn items are found too.

        Args:
            text: Words or parts of words. If the items have no titles, their ids are searched.
            {options}

        Returns:
            A frame of `item_id` and `title`.

        Raises:
            ConfigError: The text has over 20 words, or an option has a value that it can't take.
            ModelError: The model is not fitted.
        """
        return answers.find_items(self.engine, text, k, attributes)

    @question()
    def item_vectors(self, items: Ids | None = None, *, on_unknown: str = "warn") -> pd.DataFrame:
        """Return items' vectors, for another ranker or a vector database.

        Args:
            items: The ids of the items. The default is the whole catalogue.
            {options}

        Returns:
            A frame of `item_id` and `vector`.

        Raises:
            DataError: An id is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.
        """
        return answers.item_vectors(self.engine, items, on_unknown)

    @question()
    def user_vectors(
        self,
        users: Ids | None = None,
        *,
        visitors: Ids | None = None,
        history: Ids | pd.DataFrame | None = None,
        context: Ids | pd.DataFrame | None = None,
        user_features: pd.DataFrame | None = None,
        on_unknown: str = "warn",
    ) -> pd.DataFrame:
        """Return a vector for each of a user's interests.

        With `when="vectors"`, an item's score is its largest dot product with any of these.
        If nobody is named, it answers for every user who has a click or a profile.

        Args:
            {options}

        Returns:
            A frame of `user_id`, `interest` and `vector`.

        Raises:
            ConfigError: An option has a value that it can't take.
            DataError: An id or a frame is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.
        """
        engine = self.engine
        if users is None and visitors is None and history is None:
            known = engine.interactions.users
            users = known.ids_of(known.accounts())
        request = Request(
            users=users,
            visitors=visitors,
            history=history,
            context=context,
            user_features=user_features,
            on_unknown=on_unknown,
        )
        return answers.user_vectors(engine, request.for_network(engine))

    # Changes that need no training

    def remember(
        self, events: pd.DataFrame | None = None, *, impressions: pd.DataFrame | None = None
    ) -> Self:
        """Add events to the histories and the trend at once. The next `update` learns from them.

        They count for everyone's "live" lists, which can hold an item from its first event.

        Args:
            events: New events, with the columns that `fit` takes. Those that the model already
                holds are not added again.
            impressions: What was shown, as `fit` takes it.

        Returns:
            This model.

        Raises:
            DataError: A frame is malformed, or neither is given.
            ModelError: The model is not fitted.
        """
        if events is None and impressions is None:
            raise DataError("remember needs a frame of events, of impressions, or both")
        return self._apply(Batch.of_frames(events, impressions))

    def forget(
        self, users: Ids | None = None, *, visitors: Ids | None = None, on_unknown: str = "warn"
    ) -> Self:
        """Remove users' or visitors' ids, histories and profiles.

        Their events up to now never come back through `fit`, `update` or `remember`; later ones
        start a new user. `save` then removes them from every version in the folder and from its
        store, and deletes the folder's report and checkpoints.

        Args:
            users: The ids of the users. The anonymous events that were linked to them go too.
            visitors: The ids of the visitors. Events that a login has given to a user stay.
            on_unknown: What to do about ids that the model does not know: "warn", "raise" or
                "ignore".

        Returns:
            This model.

        Raises:
            DataError: An id is malformed, or is unknown under `on_unknown="raise"`.
            ModelError: The model is not fitted.
        """
        if users is None and visitors is None:
            raise DataError("forget needs users, visitors or both")
        users = [] if users is None else as_id_list(users, "users")
        visitors = [] if visitors is None else as_id_list(visitors, "visitors")
        tokens = list(map(visitor_token, visitors))
        with self._writing:
            log = self.engine.interactions
            lookup = IdLookup(on_unknown)
            lookup.codes(log.users.codes, users, "users")
            lookup.codes(lambda _: log.users.codes(tokens), visitors, "visitors")
            # Unknown ids are erased too: their events may be in the store, or in the next file.
            erasures = Erasures.of_users([*users, *tokens], log.clock.erasure_time(log.newest))
            return self._apply(Batch(erasures=covering(erasures, log)))

    def export_user(self, user: Any = None, *, visitor: Any = None) -> dict[str, Any]:
        """Return all that is held about one user or visitor, which is what `forget` would erase.

        That is what this model holds, and the folder that it was loaded from or last saved to:
        every kept version, the archive, the store and any challenger's folder.

        Args:
            user: The id of a user. The anonymous events that were linked to them are included.
            visitor: Or the id of a visitor. Events that a login has given to a user are not.

        Returns:
            JSON values: the id, and a list of records for each part, such as `events`,
            `stored_events` or `lists`. All lists are empty for an id that is unknown.

        Raises:
            DataError: The id is malformed, or both or neither are given.
            ModelError: The model is not fitted, its folder is damaged, or its store can't be
                reached.

        Example:
            >>> json.dumps(model.export_user(196))
        """
        with self._writing:
            engine = self.engine
            unsaved = self._unsaved
        return export_person(
            user, visitor, unsaved.folder, unsaved.address, engine, unsaved.retired
        )

    def set_retention(
        self,
        *,
        events: str | None = None,
        impressions: str | None = None,
        visitors: str | None = None,
        archive: str | None = None,
    ) -> Self:
        """Say how long data is kept. The updates apply it, and `save` makes it the folder's.

        Each value is a duration such as "90d", or "forever". None leaves it as it is.

        Args:
            events: How long events stay in the model; "400d" at first. A user's newest 100 stay
                until the user has been away for three times as long. Those that leave are archived.
            impressions: How long impressions stay before they are deleted; "14d" at first.
            visitors: How long a visitor keeps its id after its last event; "730d" at first.
            archive: The age at which events are deleted, from the archive and from the model;
                "forever" at first.

        Returns:
            This model.

        Raises:
            ConfigError: A duration is malformed or under a day, or the model's times have no unit.
        """
        given = {"events": events, "impressions": impressions}
        given |= {"visitors": visitors, "archive": archive}
        with self._writing:
            engine = self._engine
            clock = None if engine is None else engine.interactions.clock
            durations = checked_durations(given, clock)
            if engine is not None:
                log = engine.interactions.with_retention(durations)
                self._engine = replace(engine, interactions=log)
            self._unsaved = replace(self._unsaved, retention=self._unsaved.retention | durations)
        return self

    def set_items(
        self, frame: pd.DataFrame | None = None, *, types: Mapping[str, str] | None = None
    ) -> Self:
        """Change the catalogue. Rules read it at once, and the next `update` learns it.

        Args:
            frame: `item_id` and any columns, old or new. Other items and columns keep their values.
                `available` False withdraws an item from every list. A new item is placed by its
                row, and can be in "now" and "live" lists at once, and in all after an `update`.
            types: New types for columns, such as `{"price": "number"}`: "number", "boolean",
                "time" or "text". Their stored cells are converted, and `frame` must replace any
                that can't be. Without this, a column keeps its type.

        Returns:
            This model.

        Raises:
            ConfigError: `types` names an unknown column or type.
            DataError: The frame is malformed, or a cell doesn't suit its column's type. Nothing is
                changed then.
            ModelError: The model is not fitted.
        """
        if frame is None and not types:
            raise DataError("set_items needs a frame, types or both")
        with self._writing:
            attributes = self.engine.rules.attributes
            cells = checked_cells([] if frame is None else [frame], attributes.types, types)
            if types:
                require_retypable(attributes, cells)
            require_exact_with(attributes, cells)
            return self._apply(Batch(cells=cells))

    @property
    def placements(self) -> dict[str, dict[str, Any]]:
        """A copy of each placement's settings, by its name."""
        placements = in_use(self.engine.placements)
        return {each.name: copy.deepcopy(each.settings or {}) for each in placements}

    def set_placement(self, name: str, settings: Mapping[str, Any] | None) -> Self:
        """Name a set of options and rules, for `placement=`. `save` writes it to the store.

        A likely slip, such as a value that no item has, gets a warning.

        Args:
            name: Up to 64 letters, digits, - and _, such as "home".
            settings: Options of `recommend`, and optionally `rules` that pin, hide or boost items
                and a `challenger` for an A/B test; see docs/placements.md. They replace any
                earlier ones. None deletes the placement.

        Returns:
            This model.

        Raises:
            PlacementError: The name or the settings can't be used. It names each faulty field.
            ConfigError: There is no such placement to delete.
            ModelError: The model is not fitted.

        Example:
            >>> model.set_placement("home", {"k": 12, "rules": [{"pin": 50, "rank": 1}]})
        """
        require_name(name)
        with self._writing:
            engine = self.engine
            newest = newest_revision(engine.placements, name)
            if settings is None:
                find_placement(engine, name)
            checked = None if settings is None else checked_settings(engine, settings)
            changed = newest.changed(checked, time.time())
            for note in notes_on(engine, changed):
                warn(f"in the placement {name!r}, {note}")
            return self._apply(Batch(placements=[changed]))

    def note(self, **notes: Any) -> Self:
        """Keep values in `engine.notes`, for mindrec's own commands. It may change in any release.

        Args:
            **notes: Fields of `Notes`.

        Returns:
            This model.
        """
        with self._writing:
            self._engine = replace(self.engine, notes=replace(self.engine.notes, **notes))
            self._unsaved = replace(self._unsaved, is_changed=True)
        return self

    # Storage

    def save(
        self,
        path: str | PathLike[str],
        *,
        overwrite: bool = False,
        store: str | None = None,
        keep_facts: bool = True,
        keep_versions: int | None = None,
        on_worse: str = "raise",
        tested: "Recommender | None" = None,
    ) -> None:
        """Write a model folder. Whatever happens, it then serves this model or the earlier one.

        Each `fit` or `update` becomes a new version, beside the last ones. What the folder knows
        about items, forgotten users and live events stays, and applies to the new version. If
        only `set_items`, `set_placement` and `forget` were called since `load`, only those facts
        are written.

        A model that stems from another `fit` than the serving version is first checked against it.

        Args:
            path: The folder, which must be new, empty or a model folder.
            overwrite: Save even if another version serves than when this model was loaded, or if
                the folder's manifest or its copy of the facts is damaged.
            store: The URL of a PostgreSQL database for the folder's facts, as for `load`. The
                folder records it, without the password.
            keep_facts: False drops the folder's item attributes, live events and archive, as for a
                new catalogue, and so skips the check. Forgotten users stay forgotten.
            keep_versions: How many versions the folder keeps from now on; 5 at first.
            on_worse: What to do if the model fails that check: "raise" saves nothing, "warn" saves
                it, and "ignore" skips the check.
            tested: For mindrec's own commands: the model that was scored in this one's place,
                which the version keeps for `mindrec evaluate`.

        Raises:
            ConfigError: `path` is a URL, or another argument is invalid.
            ModelError: The model is not fitted, the folder has changed or can't be written, or
                its store can't be reached.
            UpdateRefusedError: The check objected, and `on_worse` is "raise".
        """
        require_choice("on_worse", on_worse, ON_WORSE)
        folder = model_folder(path)
        with self._writing:
            if keep_facts and not self._unsaved.is_from(folder):
                check = checked_replacement(self.engine, folder, store, self._device, on_worse)
                if check is not None:
                    self.note(check=check)
            self._unsaved, self.last_save = save_model(
                folder,
                Stored(self.engine, self._requested, self._index),
                self._unsaved,
                overwrite=overwrite,
                store=store,
                keep_facts=keep_facts,
                keep_versions=keep_versions,
                tested=None if tested is None else tested.engine,
            )

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        *,
        device: str = "auto",
        index: str | None = None,
        store: str | Store | None = None,
        version: int | str | None = None,
    ) -> Self:
        """Open a model folder, with the attributes, erasures and live events in its store.

        Args:
            path: The folder.
            device: "auto", "cpu", "cuda" or "cuda:N".
            index: How items are searched, as for `Recommender`. The default is the saved choice.
            store: A URL such as "postgresql://user:password@host/database". The default is
                `MINDREC_STORE`, or else the store that the folder records, or else SQLite in the
                folder. The model holds no connection, and its pickle no password.
            version: A number from `mindrec.versions`. The default is the version that serves.
                "tested" is that version as `train` scored it, without the held-out events.

        Returns:
            The model.

        Raises:
            ConfigError: `path` is a URL, `store` is not one, or `version` is not kept.
            ModelError: The folder holds no model, is damaged or is of a newer format, or its store
                can't be reached.
        """
        model = cls(device=device, index=index or "auto")
        model._open(path, index, store, version)
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_writing"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _writing=RLock())

    def _open(
        self,
        path: str | PathLike[str],
        index: str | None,
        store: str | Store | None,
        version: int | str | None,
    ) -> None:
        stored, self._unsaved = load_model(path, self._device, index, store, version)
        self._engine, self._requested, self._index = stored

    def _apply(self, batch: Batch) -> Self:
        """Switch to the engine with a batch applied, and keep the batch's facts for `save`."""
        with self._writing:
            engine = apply(self.engine, batch)
            if engine is not self.engine:
                self._engine = engine
                self._unsaved = self._unsaved.after(batch)
        return self

    def _adopt(
        self,
        engine: Engine,
        notes: Notes,
        side: SideInformation,
        started: float,
        *,
        from_scratch: bool,
    ) -> None:
        """Switch to the engine of a training that began at this Unix time."""
        # `on_epoch` may have changed the earlier model meanwhile, and those facts are the newest.
        late_cells = [cells for cells in self._unsaved.cells if (cells.written or 0) > started]
        known = Erasures() if self._engine is None else self._engine.interactions.erasures
        late_erasures = covering(known - engine.interactions.erasures, engine.interactions)
        placements = [] if self._engine is None else list(self._engine.placements.values())
        facts = Batch(cells=late_cells, erasures=late_erasures, placements=placements)
        engine = apply(engine, facts)
        self._engine = replace(engine, notes=notes).with_stored_interests().indexed(self._index)
        unsaved = self._unsaved.after(Batch(cells=side.cells), started)
        self._unsaved = unsaved.after_training(started, from_scratch=from_scratch)

    def _summary(self) -> list[str]:
        interactions = self.engine.interactions
        architecture = self.engine.trained.network.architecture
        phrases = super()._summary()
        unlearned = len(interactions.histories.items) - interactions.learned.sum()
        if unlearned:
            phrases.append(f"{unlearned:,} events not learned yet")
        if interactions.kinds:
            phrases.append(f"kinds {'/'.join(interactions.kinds)}")
        phrases.append(f"{architecture.interests} interests of {architecture.dim} dimensions")
        phrases.append(f"on {self._device}")
        return phrases


def _learned(
    old: Engine,
    interactions: Interactions,
    item_features: pd.DataFrame | None = None,
    user_features: pd.DataFrame | None = None,
    titles: pd.DataFrame | None = None,
    epochs: int | None = None,
) -> tuple[Engine, SideInformation]:
    """Return `old` trained on the unlearned events of `interactions`, and what it learned from."""
    with training_state(old.table.device):
        weighted = reweighted(old, interactions)
    side = SideInformation(
        interactions,
        old.trained.item_features,
        old.trained.user_features,
        old.rules.attributes,
    )
    side = side.with_frames(item_features, user_features, is_new=False)
    if titles is not None:
        titles = missing_titles(old, titles, item_features)
        side = side if titles.empty else side.with_titles(titles)
    trained = updated(old.trained, side.interactions, side.items, side.users, epochs)
    interactions = pruned(side.interactions.all_learned())
    with training_state(old.table.device):
        ranking = weighted and weighted.after_learning(side.interactions)
    return Engine.of(trained, interactions, side.attributes, ranking), side
