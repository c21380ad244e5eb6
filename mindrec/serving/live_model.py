"""The model being served, which follows its folder for versions and its store for facts."""

import hashlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from mindrec.data.interactions import Interactions
from mindrec.data.placements import in_use
from mindrec.engine import Engine
from mindrec.models.placements import plans_of
from mindrec.models.recommender import Recommender
from mindrec.models.request import Request
from mindrec.ranking.whens import LIVE
from mindrec.storage import facts
from mindrec.storage.database import StoreError
from mindrec.storage.folder import STORE, read_manifest_bytes
from mindrec.storage.store import Store

log = logging.getLogger(__name__)

# A model that has not caught up with the store for this long is reported as behind.
BEHIND_SECONDS = 10.0


class LiveModel:
    """Holds the engine that serves, and replaces it as the folder and the store change.

    A request reads `engine` once, so no change reaches it halfway. The folder and the store are
    followed by separate calls, so that facts keep arriving while a large version loads.

    Args:
        folder: The model's folder.
        load: Loads that folder with the store applied.
        store: The store to follow, by default the folder's own.
        attributes_from: For a challenger, the main model. Sharing its attributes makes both arms
            obey the same rules, whatever the challenger's own folder holds.
    """

    def __init__(
        self,
        folder: Path,
        load: Callable[[Path], Recommender],
        store: Store | None = None,
        attributes_from: "LiveModel | None" = None,
    ) -> None:
        self.folder = folder
        self.store = facts.open_store(folder) if store is None else store
        self.engine: Engine
        self.reload_error: str | None = None
        self.store_error: Exception | None = None
        self.set_aside = 0  # events, as of the last look at the store
        self._load = load
        self._attributes_from = attributes_from
        self._changing_engine = Lock()
        self._prefers_live = False
        self._holds_refused_events = False
        self._files_when_tried: set[tuple[str, int, int]] | None = None
        self._open(self._manifest_hash())

    @property
    def is_behind(self) -> bool:
        """Whether it lacks facts: the store has not been read lately, or has pruned some."""
        is_stale = time.monotonic() - self._caught_up_at > BEHIND_SECONDS
        return is_stale or self.engine.notes.missed

    def prefer_live(self) -> None:
        """Gets each version ready for "live" lists, which a server with events gives by default."""
        self._prefers_live = True
        self._warm_up(self.engine)

    def catalogue(self) -> Interactions:
        """Returns the log whose catalogue has every item that a list may hold."""
        return self.engine.widest_view().interactions

    def follow_store(self) -> None:
        """Applies the store's new facts. If that fails, the engine serves on as it is."""
        try:
            with self._changing_engine:
                self._serve(self.engine)
        except Exception as error:
            if self.store_error is None:
                is_fault = not isinstance(error, StoreError)
                log.warning("serving from memory: %s", error, exc_info=is_fault)
            self.store_error = error
            return
        if self.store_error is not None:
            log.info("following the store again")
        self.store_error = None

    def follow_folder(self) -> str | None:
        """Loads the folder if it has changed. Returns "loaded", "failed", or None if it has not."""
        manifest_hash = self._manifest_hash()
        is_current = manifest_hash == self.manifest_hash and not self._holds_refused_events
        if is_current and not self.reload_error:
            return None
        if isinstance(self.store_error, StoreError):  # a load needs the store too
            return None
        # A load that failed is tried again once any file changes, since a copy in progress may
        # have delivered the manifest first.
        files = self._files()
        if self.reload_error and files == self._files_when_tried:
            return None
        self._files_when_tried = files
        try:
            self._open(manifest_hash)
        except Exception as error:  # whatever went wrong, the old model goes on serving
            if isinstance(error, StoreError):  # the files may be fine
                self._files_when_tried = None
            if self.reload_error != str(error):
                log.warning("keeping the old model: %s", error)
            self.reload_error = str(error)
            return "failed"
        self.reload_error = None
        log.info("serving version %s of %s", self.engine.notes.version, self.folder)
        return "loaded"

    def _open(self, manifest_hash: str) -> None:
        engine = self._load(self.folder).engine
        self._warm_up(engine)
        with self._changing_engine:
            self._serve(engine, is_new=True)
        self.manifest_hash = manifest_hash
        self.saved_at = engine.notes.saved_at

    def _serve(self, engine: Engine, *, is_new: bool = False) -> None:
        """Brings an engine up to date with the store, and switches to it."""
        started = time.monotonic()
        changes = self.store.changes_since(engine.notes.position)
        if self._attributes_from is None:
            current = facts.apply_changes(engine, changes)
        else:
            current = facts.apply_changes(engine, changes, cells=())
            attributes = self._attributes_from.engine.rules.attributes
            if current.rules.attributes is not attributes:
                current = current.with_attributes(attributes)
        if current is not engine:
            self._warm_up(current, has_answered=current.live_catalogue is engine.live_catalogue)
        self.engine = current
        self.set_aside = changes.set_aside
        # Events can't be taken out of an engine again, so those of a refused night need a reload.
        if is_new or changes.needs_reload:
            self._holds_refused_events = changes.needs_reload
        self._caught_up_at = started

    def _warm_up(self, engine: Engine, *, has_answered: bool = False) -> None:
        """Asks about a known user, an unknown one and a history, so that the caches are built.

        That is slow for a large model, and pandas' hash tables of ids are not safe to build from
        several threads. They go apart, so that the known user's stored interests can be used.

        Args:
            has_answered: An engine with the same items has. Only what events outdate is then built.
        """

        def ask(ranker: Engine, **options: Any) -> None:
            asked = Request(**options, on_unknown="ignore").encode(ranker)
            if has_answered:
                ranker.prepare(asked.options, for_guests=not asked.query.histories.event_count)
            else:
                ranker.lists(asked.query, asked.options)

        when = LIVE.name if self._prefers_live and engine.answers(LIVE.name) else None
        view = engine.view(when)
        users = view.interactions.users
        first_user = users.ids_of(np.arange(min(1, len(users)))).tolist()
        for user in [*first_user, ""]:
            ask(view, users=[user], when=when)
        if users.has_visitors:
            ask(view, visitors=["anyone"], when=when)
        first_item = view.interactions.items.ids_of(np.arange(1)).tolist()
        ask(engine, history=first_item)
        view.interactions.item_codes([0])
        # A request with a placement joins a batch on the event loop, so its masks must be ready.
        for placement in in_use(engine.placements):
            for plan in plans_of(engine, placement):
                options: dict[str, Any] = {"when": when, **plan.options}
                Request(users=[], placement=plan, **options).encode(engine)

    def _manifest_hash(self) -> str:
        return hashlib.sha256(read_manifest_bytes(self.folder) or b"").hexdigest()[:12]

    def _files(self) -> set[tuple[str, int, int]]:
        """Returns the name, size and time of change of each file but the store's."""
        try:
            paths = [path for path in self.folder.iterdir() if not path.name.startswith(STORE)]
            return {(path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in paths}
        except OSError:
            return set()
