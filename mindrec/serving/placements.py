"""A server's placements: reading and changing them, and giving a request the one that it names."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from mindrec.data.clock import parse_duration
from mindrec.data.placements import CHALLENGER, MAIN, Placement, in_use
from mindrec.engine import Engine
from mindrec.errors import FieldFault
from mindrec.evaluation.outcomes import Outcomes
from mindrec.models.placement_settings import require_name
from mindrec.models.placements import (
    ab_test_of,
    checked_settings,
    faults_of,
    find_placement,
    notes_on,
)
from mindrec.ranking.plans import Plan
from mindrec.serving.arms import Arms, position_of
from mindrec.serving.scheduling import WorkQueue
from mindrec.storage import placements as stored

log = logging.getLogger(__name__)

MAX_WAITING_CHANGES = 16
MAX_WAITING_REPORTS = 4
MAX_OUTCOME_LISTS = 200_000
Content = dict[str, Any]


class ServedPlacements:
    """Reads and changes the placements of a server's store. Its coroutines run on the event loop.

    A change is checked against the main model, and counts in this worker's next request. Each
    names the revision that it is `based_on`, which is 0 for a new placement, and raises
    `PlacementConflictError` if that is no longer the newest. Faulty settings raise
    `PlacementError`, and an unknown name `UnknownPlacementError`.

    A placement is described by its `name`, `revision`, `time`, `settings` and `can_undo`, its
    `faults`, which are the parts that the model can't apply now, and `notes` on likely slips.
    """

    def __init__(self, arms: Arms) -> None:
        self._arms = arms
        self._live = arms.main.live
        self._changes = WorkQueue("placement", MAX_WAITING_CHANGES)
        self._reports = WorkQueue("outcomes", MAX_WAITING_REPORTS)

    async def all(self) -> Content:
        """Returns the `placements` by name, and the newest revisions of the `deleted` ones."""

        def read(engine: Engine) -> Content:
            every = sorted(engine.placements.items())
            return {
                "placements": [_described(engine, each) for each in in_use(engine.placements)],
                "deleted": [_revision(each) for _, each in every if each.settings is None],
            }

        return await self._reading(read)

    async def get(self, name: str) -> Content:
        """Describes one placement."""
        return await self._reading(lambda engine: _described(engine, find_placement(engine, name)))

    async def history(self, name: str) -> list[Content]:
        """Returns all revisions of a placement, the newest first."""

        def read(engine: Engine) -> list[Content]:
            history = stored.history_of(self._live.store, name, engine.placements.values())
            return list(map(_revision, reversed(history)))

        return await self._reading(read)

    async def check(self, settings: object) -> Content:
        """Returns the `settings` as `set` would store them, and the `notes` on them."""

        def check(engine: Engine) -> Content:
            draft = Placement("", checked_settings(engine, settings))
            return {"settings": draft.settings, "notes": as_json(notes_on(engine, draft))}

        return await self._reading(check)

    async def set(self, name: str, settings: object, based_on: int) -> Content:
        """Stores a placement's settings, and describes it."""

        def change() -> Placement:
            require_name(name)
            checked = checked_settings(self._live.engine, settings)
            return stored.set_placements(self._live.store, {name: checked}, {name: based_on})[0]

        return await self._changing(change)

    async def delete(self, name: str, based_on: int) -> Content:
        """Deletes a placement. Its history stays, so `undo` brings it back."""
        store = self._live.store
        return await self._changing(
            lambda: stored.set_placements(store, {name: None}, {name: based_on})[0]
        )

    async def undo(self, name: str, based_on: int, to: int | None = None) -> Content:
        """Brings back the settings from before the last change, or those of the revision `to`."""
        return await self._changing(lambda: stored.undo(self._live.store, name, based_on, to))

    async def outcomes(self, since: str = "14d") -> Outcomes | None:
        """Returns the outcomes of this last period, or None if no list was recorded in it.

        They cover only its last `MAX_OUTCOME_LISTS` lists, which a server has the memory for.
        """

        def read() -> Outcomes | None:
            start = time.time() - parse_duration(since, "since")
            start = max(start, self._live.store.start_of_last_lists(MAX_OUTCOME_LISTS))
            lists, events = self._live.store.lists_and_events(start)
            negative_kinds = self._live.engine.interactions.negative_kinds
            return (
                None if lists.empty else Outcomes.of(lists, events, negative_kinds=negative_kinds)
            )

        return await self._reports.run(read)

    def arm_of(self, placement: Placement, user: object, visitor: object) -> str:
        """Returns whose settings a user or a visitor gets: "main" or "challenger"."""
        challenger = (placement.settings or {}).get(CHALLENGER)
        if challenger is None or (user is None and visitor is None):
            return MAIN
        # With the name in the hash, tests that run at the same time split users independently.
        unit = f"{placement.name}:{self._arms.unit(user, visitor)}"
        return CHALLENGER if position_of(unit, challenger["seed"]) < challenger["share"] else MAIN

    async def _reading(self, read: Callable[[Engine], Any]) -> Any:
        def work() -> Any:
            self._live.follow_store()  # another worker may have taken a change a moment ago
            return read(self._live.engine)

        return await asyncio.to_thread(work)

    async def _changing(self, change: Callable[[], Placement]) -> Content:
        def work() -> Content:
            self._live.follow_store()
            placement = change()
            for arm in self._arms.all:
                arm.live.follow_store()
            return _described(self._live.engine, placement)

        return await self._changes.run(work)


def with_plan(body: Any, plan: Plan) -> Any:
    """Returns a body with a plan in place of its placement's name, and with that plan's options."""
    fields = vars(body)
    options = {
        name: value
        for name, value in plan.options.items()
        if name in fields and (name not in body.model_fields_set or fields[name] is None)
    }
    for fault in plan.faults:
        _log_once(plan.name, plan.revision, fault)
    return body.model_copy(update=options | {"placement": plan})


def plan_fields(plan: Plan) -> Content:
    """Returns what a list in a response says about its placement."""
    fields: Content = {"placement": plan.name, "placement_revision": plan.revision}
    if plan.test is not None:
        fields["placement_arm"] = plan.arm
    if plan.faults:
        fields["faults"] = as_json(plan.faults)
    return fields


@lru_cache(1024)
def _log_once(name: str, revision: int, fault: FieldFault) -> None:
    log.warning("revision %d of the placement %r is applied without %s", revision, name, fault)


def as_json(faults: Iterable[FieldFault]) -> list[Content]:
    """Returns faults or notes, each as its `field` and `message`."""
    return [each._asdict() for each in faults]


def _revision(placement: Placement) -> Content:
    return {
        "name": placement.name,
        "revision": placement.revision,
        "time": placement.time.isoformat(timespec="seconds"),
        "settings": placement.settings,
        "can_undo": placement.undo_to is not None,
        "undo_to": placement.undo_to,
    }


def _described(engine: Engine, placement: Placement) -> Content:
    test = ab_test_of(placement)
    return _revision(placement) | {
        "test": None if test is None else test.name,
        "faults": as_json(faults_of(engine, placement)),
        "notes": as_json(notes_on(engine, placement)),
    }
