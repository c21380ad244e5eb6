"""What a worker knows of the scheduled updates, whichever server runs them."""

import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from prometheus_client.core import GaugeMetricFamily

from mindrec.serving.trainer import Timetable
from mindrec.storage.database import StoreError
from mindrec.storage.schedule import Run, UpdateState, WatchedFile
from mindrec.storage.store import Store

# Updates are overdue if no trainer has been heard from for so long after one was due.
OVERDUE_SECONDS = 120
MAX_NAMED_FILES = 20


class UpdateStatus:
    """The trainers' state, as of the last call of `follow`."""

    def __init__(self, store: Store, timetable: Timetable) -> None:
        self._store = store
        self._timetable = timetable
        self._since = time.time()
        self._state = UpdateState()
        self._left_out: list[WatchedFile] = []
        self.follow()

    def follow(self) -> None:
        """Reads the state again. While the store is away, the last one stands."""
        with suppress(StoreError):
            state = self._store.update_state()
            if state.update != self._state.update:
                self._left_out = self._store.watched_files(only_left_out=True)
            self._state = state

    @property
    def has_failed(self) -> bool:
        """Whether a person should look: a task went wrong or is overdue, or a file is left out."""
        runs = (self._state.update, self._state.retraining)
        return any(run and run.setbacks for run in runs) or self._is_overdue or bool(self._left_out)

    def summary(self) -> dict[str, Any]:
        """Returns what anyone may know. Its times are Unix times."""
        state = self._state
        return {
            "every": self._timetable.interval,
            "running": state.turn and state.turn.task,
            "next": None if state.turn else max(self._timetable.next_update(state), self._since),
            "overdue": self._is_overdue,
            "last_update": _without_message(state.update),
            "last_retraining": _without_message(state.retraining),
            "files_left_out": len(self._left_out),
        }

    def details(self) -> dict[str, Any]:
        """Returns the messages, which may name paths and quote files."""
        state = self._state
        named = self._left_out[:MAX_NAMED_FILES]
        return {
            "last_update": state.update and state.update.message,
            "last_retraining": state.retraining and state.retraining.message,
            "files_left_out": {each.name: each.problem for each in named},
        }

    def gauges(self) -> list[GaugeMetricFamily]:
        """Returns the metrics."""
        failed, refused, seconds = (
            GaugeMetricFamily(f"mindrec_update_{name}", meaning, labels=["task"])
            for name, meaning in (
                ("failed", "1 if the task's last run failed"),
                ("refused", "1 if the check objected to the task's last run"),
                ("seconds", "How long the task's last run took"),
            )
        )
        for task in ("update", "retraining"):
            run: Run | None = getattr(self._state, task)
            failed.add_metric([task], run is not None and run.outcome == "failed")
            refused.add_metric([task], run is not None and run.outcome == "refused")
            seconds.add_metric([task], run.finished - run.started if run else 0)
        return [
            failed,
            refused,
            seconds,
            GaugeMetricFamily(
                "mindrec_update_overdue", "1 while no trainer is at work on time", self._is_overdue
            ),
            GaugeMetricFamily(
                "mindrec_files_left_out", "Watched files that are not learned", len(self._left_out)
            ),
        ]

    @property
    def _is_overdue(self) -> bool:
        turn = self._state.turn
        expected = turn.renewed if turn else self._timetable.next_update(self._state)
        return time.time() > max(expected, self._since) + OVERDUE_SECONDS


def _without_message(run: Run | None) -> dict[str, Any] | None:
    if run is None:
        return None
    return {name: value for name, value in asdict(run).items() if name != "message"}
