"""What a server's trainer does: an update with the watched files, and a training from scratch."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from filelock import Timeout

from mindrec.errors import DataError, ModelError, UpdateRefusedError
from mindrec.models.recommender import Recommender
from mindrec.storage import facts
from mindrec.storage.folder import changing
from mindrec.storage.schedule import Outcome, WatchedFile
from mindrec.storage.versions import contents_of
from mindrec.system import printable
from mindrec.updates import retraining
from mindrec.updates.learning import Files, Updater
from mindrec.updates.untrained import is_untrained, keep_current
from mindrec.updates.watching import Delivery, Findings, Watch

log = logging.getLogger(__name__)

FOLDER_LOCK_SECONDS = 300


class Done(NamedTuple):
    """How a task ended. Its message names no user, since the store keeps it."""

    outcome: Outcome
    message: str = ""
    is_retraining_due: bool = False


def log_lines(lines: Iterable[str]) -> None:
    """Write an updater's lines to the log."""
    for line in lines:
        log.info("%s", printable(line))


def run_update(updater: Updater, watch: Watch | None) -> Done:
    """Learn the live events and the watched folder's new files."""
    if watch is not None:
        watch.wait_for_quiet()
    try:
        with changing(updater.folder, FOLDER_LOCK_SECONDS):
            return _Round(updater, updater.load()).run(watch)
    except Timeout:
        raise ModelError(f"another process keeps {updater.folder} locked") from None


def run_retraining(updater: Updater) -> Done:
    """Train from scratch."""
    try:
        return Done("learned", f"saved as version {retraining.retrain(updater)}")
    except UpdateRefusedError as refusal:
        log_lines([str(refusal)])
        return Done("refused", refusal.check["summary"])


@dataclass
class _Round:
    """One scheduled update, which takes several if a file has to be singled out.

    Attributes:
        model: The version that serves, until an update has been tried on it.
        files: The account of the watched files that are dealt with.
    """

    updater: Updater
    model: Recommender | None
    files: list[WatchedFile] = field(default_factory=list)
    objection: str | None = None
    saved_version: int | None = None

    def run(self, watch: Watch | None) -> Done:
        if watch is None:
            self._learn([])
        else:
            findings = self._look(watch)
            self.files = findings.others
            self._learn(findings.deliveries)
            with facts.open_store(self.updater.folder, self.updater.store) as store:
                store.note_watched_files(self.files)

        engine = self._serving().engine
        is_due = retraining.is_due(engine)
        if self.objection is not None:
            return Done("refused", self.objection, is_due)
        if is_untrained(engine):
            keep_current(engine, self.updater.folder, self.updater.store)
            return Done("untrained", retraining.describe_wait(engine), is_due)
        if self.saved_version is None:
            return Done("unchanged", "nothing to learn", is_due)
        return Done("learned", f"saved as version {self.saved_version}", is_due)

    def _serving(self) -> Recommender:
        self.model = self.model or self.updater.load()
        return self.model

    def _look(self, watch: Watch) -> Findings:
        """Find the new files. Those that a rollback or a restore took out count as new again."""
        with facts.open_store(self.updater.folder, self.updater.store) as store:
            known = store.watched_files()
        contents = contents_of(self.updater.folder)
        undone = dict(contents.versions)
        number = contents.serving
        while number in undone:
            number = undone.pop(number)["parent"]
        newest = max(contents.versions)
        known = [
            each
            for each in known
            if each.problem or (each.version not in undone and (each.version or 0) <= newest)
        ]
        return watch.look(known, self._serving().engine)

    def _learn(self, deliveries: list[Delivery]) -> None:
        """Learn some files and the live events. If the files are at fault, try each half."""
        problem = self._try(deliveries)
        if problem is None:
            return
        if len(deliveries) == 1:
            log_lines([f"{deliveries[0].file.name} is left out: {problem}"])
            self._note(deliveries, problem)
            return
        middle = len(deliveries) // 2
        self._learn(deliveries[:middle])
        self._learn(deliveries[middle:])

    def _try(self, deliveries: list[Delivery]) -> str | None:
        """Run one update, and return what is wrong with the files, if anything."""
        model, self.model = self._serving(), None
        try:
            learned = self.updater.learn(model, Files.joined([each.content for each in deliveries]))
        except DataError as error:
            if not deliveries:
                raise
            self._try([])
            return str(error)
        if learned.model is not None:
            assert learned.model.last_save is not None
            self.saved_version = learned.model.last_save.version
        if learned.has_files:
            self._note(deliveries)
        if learned.refusal is None:
            self.model = model
            return None
        log_lines([str(learned.refusal)])
        self.objection = self.objection or learned.refusal.check["summary"]
        return learned.refusal.check["summary"] if learned.are_files_at_fault else None

    def _note(self, deliveries: list[Delivery], problem: str | None = None) -> None:
        version = contents_of(self.updater.folder).serving
        self.files += [each.file._replace(version=version, problem=problem) for each in deliveries]
