"""Saving a training run in progress, and resuming it."""

import hashlib
import logging
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mindrec.config import Config
from mindrec.errors import ConfigError, ModelError
from mindrec.system import (
    SetupError,
    load_checkpoint,
    require_writable,
    save_checkpoint,
    setup_errors_as,
)
from mindrec.training.distributed import Workers

log = logging.getLogger(__name__)

SECONDS_BETWEEN = 300


class OtherRunError(ConfigError):
    """A checkpoint is from a run with other data or settings, which `cause` names."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}: repeat that run, or delete it")
        self.cause = cause


class Checkpoints:
    """Saves a run's state to one file, and refuses to resume from the file of a different run.

    Only rank 0 touches the file, so that several machines need no shared disk.
    """

    def __init__(self, path: Path, config: Config, data: list[np.ndarray], *, resume: bool) -> None:
        digest = hashlib.sha256()
        for array in data:
            digest.update(np.ascontiguousarray(array).ravel().view(np.uint8).data)
        self.path = path
        self.resume = resume
        self.identity = {
            **asdict(config),
            "data": digest.hexdigest(),
            "workers": Workers.current().size,
        }
        self.saved_at = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self.saved_at > SECONDS_BETWEEN

    def save(self, state: dict[str, Any]) -> None:
        if Workers.current().rank == 0:
            try:
                save_checkpoint({**state, "identity": self.identity}, self.path)
            except OSError as error:
                raise ModelError(
                    f"could not save the checkpoint {self.path}: {error.strerror or error}"
                ) from error
        self.saved_at = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        """Return the state to continue from, if there is one."""
        found: dict[str, Any] | SetupError | None = None
        if Workers.current().rank == 0:
            try:
                require_writable(self.path.parent)
                if self.path.is_dir():
                    raise SetupError(f"the checkpoint {self.path} is a folder: name a file")
                found = load_checkpoint(self.path) if self.resume and self.path.exists() else None
            except SetupError as error:
                found = error
        found = Workers.current().from_leader(found)
        if isinstance(found, SetupError):
            with setup_errors_as(ModelError):
                raise found
        if found is None:
            if self.resume:
                log.info("no checkpoint at %s: starting from the beginning", self.path)
            return None
        saved = found.get("identity", {})
        changed = [name for name, value in self.identity.items() if saved.get(name) != value]
        if changed:
            raise OtherRunError(
                f"{self.path} is from a run that differs in {', '.join(changed[:5])}"
            )
        return found
