"""Keeps account of the lists that are served: their ids, their metrics and their record."""

import logging
import random
import time
from threading import Lock
from typing import Any

from mindrec.data.ids import visitor_token
from mindrec.data.placements import CHALLENGER
from mindrec.engine import Engine
from mindrec.ranking.plans import Plan
from mindrec.serving.arms import Arm, Challenger
from mindrec.serving.metrics import ArmMetrics, Metrics, PlacementMetrics
from mindrec.storage.database import StoreError
from mindrec.storage.records import ServedList
from mindrec.storage.store import Store

log = logging.getLogger(__name__)

# While the store is away, lists wait in memory up to this many items in all: about 100 MB.
MAX_WAITING_ITEMS = 1_000_000
LISTS_PER_COMMIT = 2000


class ListRecorder:
    """Writes served lists to the store in bulk, so that no request waits for the disk.

    Any thread may call its methods.
    """

    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store = store
        self._metrics = metrics
        self._lock = Lock()
        self._flushing = Lock()
        self._waiting: list[ServedList] = []
        self._size = 0
        self._has_warned = False

    def add(self, served: ServedList) -> None:
        """Keeps a list for the next flush, or counts it as lost if too many are waiting."""
        with self._lock:
            has_room = self._size < MAX_WAITING_ITEMS
            if has_room:
                self._waiting.append(served)
                self._size += _size_of(served)
        if not has_room:
            self._metrics.unrecorded_lists.inc()

    def flush(self) -> None:
        """Writes the waiting lists. Those that can't be written wait for the next call."""
        with self._flushing:
            try:
                for _ in range(0, len(self._waiting), LISTS_PER_COMMIT):
                    self._write_oldest()
            except StoreError as error:
                if not self._has_warned:
                    log.warning("served lists wait in memory: %s", error)
                self._has_warned = True

    def _write_oldest(self) -> None:
        lists = self._waiting[:LISTS_PER_COMMIT]
        self._store.add_lists(lists)
        self._has_warned = False
        with self._lock:
            del self._waiting[: len(lists)]
            self._size -= sum(map(_size_of, lists))


def _size_of(served: ServedList) -> int:
    """Returns a list's memory in items. Its other fields take about as much as five."""
    return len(served.items) + 5


def placement_in(list_id: str) -> str:
    """Returns the name of the placement that a list's id ends in, or "" if it has none."""
    return list_id.partition(".")[2]


def _placement_fields(plan: Plan | None) -> dict[str, Any]:
    """Returns what the record of a list says about its placement."""
    if plan is None or plan.test is None:
        return {"placement": plan and plan.name}
    share = plan.test.share if plan.arm == CHALLENGER else 1 - plan.test.share
    return {
        "placement": plan.name,
        "placement_test": plan.test.name,
        "placement_arm": plan.arm,
        "placement_share": share,
    }


class ServedLists:
    """Gives each list its id, version and arm, counts it, and records it if that is on."""

    def __init__(
        self, metrics: Metrics, recorder: ListRecorder | None, challenger: Challenger | None
    ) -> None:
        self._metrics = metrics
        self._recorder = recorder
        self._challenger = challenger
        self._random = random.Random()  # seeded by the system, so no two workers give the same ids

    def note(
        self, content: dict[str, Any], body: Any, route: str, arm: Arm, engine: Engine
    ) -> None:
        """Takes note of the lists in a response's content, which it changes in place."""
        if "lists" in content:
            lists = [(each, each["user_id"], each.get("visitor_id")) for each in content["lists"]]
        else:
            lists = [(content, vars(body).get("user"), vars(body).get("visitor"))]
        interactions = engine.interactions
        version = engine.notes.version
        counters = self._metrics.of_arm(arm.name)
        plan = vars(body).get("placement")
        counted: list[ArmMetrics | PlacementMetrics] = [counters]
        if plan is not None:
            counted.append(self._metrics.of_placement(plan.name, plan.arm))
        for entry, user, visitor in lists:
            # With the name in the id, any worker can count a click for its placement.
            list_id = self._random.randbytes(12).hex() + ("" if plan is None else f".{plan.name}")
            entry |= {"list_id": list_id, "version": version, "arm": arm.name}
            # The shelves of one response count as one list, from the first shelf to the last.
            rows = [shelf["items"] for shelf in entry.get("shelves", [entry])]
            items = [item for row in rows for item in row]
            ids = [item["item_id"] for item in items]
            is_short = min(map(len, rows), default=0) < body.k
            is_fallback = items and all(item.get("interest", 0) is None for item in items)
            for each in counted:
                each.lists.inc()
                if is_short:
                    each.short.inc()
                if is_fallback:
                    each.fallback.inc()
            counters.coverage.mark(ids)
            if self._recorder is not None:
                token = None if visitor is None else visitor_token(visitor)
                served = ServedList(
                    list_id=list_id,
                    served=time.time(),
                    user=token if user is None else interactions.users.spelling(user),
                    version=str(version),
                    arm=arm.name,
                    share=arm.share,
                    route=route,
                    items=list(map(str, ids)),
                    explored=[place for place, item in enumerate(items) if item.get("explored")],
                    visitor=None if user is None else token,
                    challenger=None if self._challenger is None else self._challenger.name,
                    seed=None if self._challenger is None else self._challenger.seed,
                    **_placement_fields(plan),
                )
                self._recorder.add(served)
