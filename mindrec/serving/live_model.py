"""The model being served, which follows its folder."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from mindrec.models.recommender import Recommender
from mindrec.storage.folder import read_manifest_bytes

log = logging.getLogger(__name__)


class LiveModel:
    """A request reads `current` once, so a reload never changes the model under it."""

    def __init__(self, folder: Path, load: Callable[[Path], Recommender]) -> None:
        self._folder, self._load = folder, load
        self._seen = self._listing()
        self.version, self.current = self._version(), self._warm_model()
        self.reload_error: str | None = None

    def refresh(self) -> str | None:
        """Load a newly saved model. Returns "loaded", "failed", or None if nothing is new."""
        listing, version = self._listing(), self._version()
        # After a failure, any change is worth another try: a copy may have delivered the manifest first.
        if (version == self.version and not self.reload_error) or listing == self._seen:
            return None
        self._seen = listing
        try:
            model = self._warm_model()
        except Exception as error:  # whatever went wrong, the old model goes on serving
            self.reload_error = str(error)
            log.warning("keeping the old model: %s", error)
            return "failed"
        self.current, self.version, self.reload_error = model, version, None
        log.info("serving the new model %s", version)
        return "loaded"

    def _warm_model(self) -> Recommender:
        """pandas builds its id tables on first use, which is slow and not safe among threads."""
        model = self._load(self._folder)
        model.recommend([0], exclude=[0], on_unknown="ignore")
        return model

    def _version(self) -> str:
        return hashlib.sha256(read_manifest_bytes(self._folder) or b"").hexdigest()[:12]

    def _listing(self) -> set[tuple[str, int, int]]:
        try:
            return {(path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in self._folder.iterdir()}
        except OSError:
            return set()
