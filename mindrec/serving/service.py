"""What the routes of one worker share: the models, the queues and the background tasks."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mindrec.data.placements import Placement, in_use
from mindrec.engine import Engine
from mindrec.errors import ConfigError, DataError, MindrecError, quote_values
from mindrec.models.pages import checked_names
from mindrec.models.placements import DRAFT, checked_settings, faults_of, find_placement, plan_of
from mindrec.models.request import default_when, unmatched_values
from mindrec.ranking.whens import VECTORS
from mindrec.serving import answering, intake, schemas
from mindrec.serving.answering import Content
from mindrec.serving.arms import Arm, Arms, Challenger
from mindrec.serving.defaults import Defaults
from mindrec.serving.intake import Intake, Snapshot
from mindrec.serving.live_model import LiveModel
from mindrec.serving.metrics import Metrics
from mindrec.serving.placements import ServedPlacements, plan_fields, with_plan
from mindrec.serving.scheduling import Batcher, Unavailable, WorkQueue
from mindrec.serving.served import ListRecorder, ServedLists, placement_in
from mindrec.serving.trainer import Timetable
from mindrec.serving.update_status import UpdateStatus
from mindrec.serving.workload import Workload, max_batched_clicks, shared_options, workload_of
from mindrec.storage import facts
from mindrec.version import __version__

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 0.5  # between two looks at the store, and at the folder
RECORD_SECONDS = 1.0
UPDATE_STATUS_SECONDS = 1.0
RETRY_SECONDS = 5.0  # between two trial writes to a store that has failed one
UPKEEP_SECONDS = 600.0
# A scoring thread counts as stuck once it has been at one request for so long.
STUCK_ORDINARY_SECONDS = 2.0
STUCK_HEAVY_SECONDS = 90.0
READY_SECONDS = 5.0  # for the list that /ready makes
READY_AGAIN_SECONDS = 1.0  # anyone can ask /ready, so one list answers for so long
MAX_ORDINARY = 128
MAX_HEAVY = 8
MAX_ITEM_WRITES = 32
_PROBLEMS = ("reload_failed", "store_failed", "write_failed", "behind")
PAGE = "/page"
_ID_FIELDS = frozenset({"item_id", "user_id", "visitor_id", "label_item_id"})


class Route(NamedTuple):
    """A question's route: its path, its bodies, and the function that answers it."""

    path: str
    body: type[schemas.Body]
    response: type
    answer: Callable[[Snapshot, Any], Content]
    serves_lists: bool = False
    # Vectors from the two arms could not be compared, so those always come from the main one.
    follows_arm: bool = True


class _Answered(NamedTuple):
    """What one arm gave for its part of a request."""

    arm: Arm
    body: Any
    snapshot: Snapshot
    content: Content


class Service:
    """The state of one worker. Its coroutines run on the event loop.

    Attributes:
        count_replaced: Returns how many processes the supervisor has had to replace.
    """

    def __init__(
        self,
        live: LiveModel,
        *,
        events: bool,
        record_lists: bool,
        defaults: Defaults,
        challenger: Challenger | None,
        timetable: Timetable | None = None,
    ) -> None:
        self.live = live
        self.arms = Arms(live, challenger)
        self.metrics = Metrics([arm.name for arm in self.arms.all], self._gauges)
        self.placements = ServedPlacements(self.arms)
        self.intake = Intake(live.store) if events else None
        self.updates = None if timetable is None else UpdateStatus(live.store, timetable)
        self.heavy = WorkQueue("heavy", MAX_HEAVY)
        self._ordinary = WorkQueue("ordinary", MAX_ORDINARY)
        self._item_writes = WorkQueue("/items", MAX_ITEM_WRITES)
        self._people = Batcher(self._answer_people)
        self._histories = Batcher(
            lambda key, requests: answering.recommend_encoded(key[0], requests)
        )
        self.count_replaced: Callable[[], int] = lambda: 0
        self._trial_list: asyncio.Task[None] | None = None
        self._trial_started = 0.0
        self._challenger = challenger
        self._defaults = defaults
        self.records_lists = record_lists
        self._recorder = ListRecorder(live.store, self.metrics) if record_lists else None
        self._served = ServedLists(self.metrics, self._recorder, challenger)
        if events:
            for arm in self.arms.all:
                arm.live.prefer_live()
        self._check_defaults()

    # Questions.

    async def answer(self, route: Route, body: Any) -> str:
        """Answers a question where its workload belongs, and returns the response as JSON."""
        parts = self._parts(route, body)
        arm, first = parts[0]
        # Most requests name only a user or a visitor. Those take the shortest way if they can.
        if (options := shared_options(first, self._defaults.fields)) is not None:
            response = await self._people.submit((route, arm, options), first)
            if response is not None:
                return response

        snapshots = [self._snapshot(*part) for part in parts]
        whole = first if len(parts) == 1 else _for_everyone(first, body)
        workload = workload_of(whole, snapshots[0].engine, self._defaults.conditions)
        if workload is Workload.BATCHED:
            request = answering.encode(snapshots[0], first)
            has_candidates = request.query.candidates is not None
            key = snapshots[0].engine, request.options, request.attributes, has_candidates
            answered = _Answered(
                arm, first, snapshots[0], await self._histories.submit(key, request)
            )
            return json.dumps(self._response(route, first, [answered]))

        def work() -> str:
            return _json_in_steps(self._response(route, whole, _answered(route, parts, snapshots)))

        return await (self.heavy if workload is Workload.HEAVY else self._ordinary).run(work)

    async def answer_page(self, route: Route, body: schemas.PageRequest) -> str:
        """Answers /page. `route` is that of /recommend, whose answer each placement gets."""
        arm = self.arms.of(body.user, body.visitor)
        engine = arm.live.engine
        shared = {name: vars(body)[name] for name in body.model_fields_set - {"placements"}}
        parts = []
        for name in checked_names(body.placements):
            ((_, part),) = self._parts(route, route.body.model_construct(**shared, placement=name))
            parts.append((self._snapshot(arm, part, engine), part))
        conditions = self._defaults.conditions
        workload = max(workload_of(part, snapshot.engine, conditions) for snapshot, part in parts)

        def work() -> str:
            on_page = route._replace(path=PAGE)
            lists = [
                self._response(on_page, part, [_Answered(arm, part, snapshot, content)])
                for (snapshot, part), content in zip(
                    parts, answering.page(engine, parts), strict=True
                )
            ]
            response: Content = {"placements": lists}
            for name in ("unknown", "unmatched"):  # which are about the request, and not a list
                found = [each.pop(name) for each in lists if name in each]
                response |= {name: found[0]} if found else {}
            return _json_in_steps(response)

        return await (self.heavy if workload is Workload.HEAVY else self._ordinary).run(work)

    async def preview(
        self,
        route: Route,
        body: Any,
        *,
        settings: object = None,
        placement_arm: str | None = None,
    ) -> Content:
        """Answers a question about one list as `answer` does, but records and counts nothing.

        Args:
            settings: Unsaved settings, which replace those of the placement that the body names.
            placement_arm: Whose settings to use, in place of the person's own arm.

        Raises:
            PlacementError: `settings` could not be stored as they are.
        """

        def work() -> Content:
            draft = None
            if settings is not None:
                checked = checked_settings(self.live.engine, settings)
                draft = Placement(body.placement or DRAFT, checked)
            ((arm, part),) = self._parts(route, body, draft, placement_arm)
            snapshot = self._snapshot(arm, part)
            workload_of(part, snapshot.engine, self._defaults.conditions)  # it refuses too much
            answers = _answered(route, [(arm, part)], [snapshot])
            return self._response(route, part, answers, is_served=False)

        return await self.heavy.run(work)

    def _answer_people(self, key: tuple[Route, Arm, str], bodies: list[Any]) -> list[str | None]:
        route, arm, _ = key
        snapshot = self._snapshot(arm, bodies[0])
        max_clicks = max_batched_clicks(bodies[0], snapshot.engine, self._defaults.conditions)
        contents = answering.recommend_people(snapshot, bodies, max_clicks)
        return [
            json.dumps(self._response(route, body, [_Answered(arm, body, snapshot, content)]))
            if content
            else None
            for body, content in zip(bodies, contents, strict=True)
        ]

    def _parts(
        self,
        route: Route,
        body: Any,
        placement: Placement | None = None,
        placement_arm: str | None = None,
    ) -> list[tuple[Arm, Any]]:
        """Returns each arm's part of a request, with its placement's options and the defaults.

        Only a batch can have several. `placement` and `placement_arm` replace the request's own.
        """
        if placement is None and vars(body).get("placement") is not None:
            placement = find_placement(self.live.engine, body.placement)
        rows: dict[tuple[Arm, str], list[int]] = {}
        for row, pair in enumerate(schemas.people_of(body) or [(None, None)]):
            arm = self.arms.of(*pair) if route.follows_arm else self.arms.main
            side = "" if placement is None else self.placements.arm_of(placement, *pair)
            rows.setdefault((arm, placement_arm or side), []).append(row)
        parts = []
        for (arm, side), own in rows.items():
            part = body if len(rows) == 1 else _for_rows(body, own)
            if placement is not None:
                part = with_plan(part, plan_of(arm.live.engine, placement, side))
            parts.append((arm, self._defaults.applied_to(part)))
        return parts

    def _snapshot(self, arm: Arm, body: Any, engine: Engine | None = None) -> Snapshot:
        engine = engine or arm.live.engine
        fields = vars(body)
        when = fields.get("when", VECTORS.name)
        if when is None:
            is_stored = fields.get("history") is None and fields.get("context") is None
            has_visitors = fields.get("visitor") is not None or fields.get("visitors") is not None
            when = default_when(
                engine,
                lists_all_candidates=schemas.lists_all_candidates(body),
                is_on_site=has_visitors or (is_stored and self.intake is not None),
                is_stored_history=is_stored,
            )
        engine = engine.view(when)
        return Snapshot(engine, when) if self.intake is None else self.intake.snapshot(engine, when)

    def _response(
        self, route: Route, body: Any, answers: list[_Answered], *, is_served: bool = True
    ) -> Content:
        """Assembles the response to any question from the content that each arm gave."""
        unknown = {each: None for *_, content in answers for each in content.pop("unknown", ())}
        on_unknown = vars(body).get("on_unknown", "warn")
        if unknown and on_unknown == "raise":
            raise DataError(f"unknown ids: {quote_values(unknown)}")
        if is_served:
            self._count_clicked_ids(body, unknown)
        for arm, part, snapshot, content in answers if route.serves_lists else ():
            if part.placement is not None:
                for entry in content.get("lists", [content]):
                    entry |= plan_fields(part.placement)
            if is_served:
                self._served.note(content, part, route.path, arm, snapshot.engine)

        response, *others = (each.content for each in answers)
        if others:
            keys = dict.fromkeys(self._key(*pair) for pair in body.pairs())
            order = {key: row for row, key in enumerate(keys)}
            response["lists"] += [entry for each in others for entry in each["lists"]]
            response["lists"].sort(
                key=lambda each: order.get(self._key(each["user_id"], each.get("visitor_id")), 0)
            )
        if unknown and on_unknown == "warn":
            response["unknown"] = list(map(str, unknown) if body.string_ids else unknown)
        rules = vars(body).get("where"), vars(body).get("boost")
        if unmatched := unmatched_values(answers[0].snapshot.engine, *rules):
            response["unmatched"] = [each._asdict() for each in unmatched]
        if body.string_ids:
            _spell_ids(response)
        return response

    def _key(self, user: object, visitor: object) -> tuple[str, str]:
        return self.arms.spelling(user), str(visitor)

    def _count_clicked_ids(self, body: Any, unknown: dict[Any, None]) -> None:
        for name in ("history", "context"):
            clicks = vars(body).get(name)
            if isinstance(clicks, list):
                missing = sum(item in unknown for item in clicks) if unknown else 0
                self.metrics.count_item_ids("questions", len(clicks), missing)

    def _check_defaults(self) -> None:
        """Refuses, before any request comes, defaults with which every list would fail."""
        body = self._trial_request()
        try:
            self._try_a_list()
        except MindrecError as error:
            raise ConfigError(f"the defaults don't suit the model: {error}") from error
        for unmatched in unmatched_values(self.live.engine, body.where, body.boost):
            log.warning("in the defaults, %s", unmatched)

    def _trial_request(self) -> schemas.RecommendRequest:
        return self._defaults.applied_to(schemas.RecommendRequest.model_validate({"history": []}))

    def _try_a_list(self) -> None:
        """Makes a guest's list in each arm, which counts in no metric and is not recorded."""
        body = self._trial_request()
        for arm in self.arms.all:
            answering.recommend(self._snapshot(arm, body), body)

    # Writes.

    async def take_events(self, body: schemas.EventsRequest) -> Content:
        """Stores a request's events and impressions, and returns the response's content."""
        assert self.intake is not None
        reading = self.live.engine.notes.reading
        batch = intake.checked_batch(body, self.live.engine.interactions, reading)
        items = [event.item for event in body.events]
        unknown = answering.unknown_items(self.live.catalogue(), items)
        await self.intake.store(batch)

        events = body.events
        self.metrics.events.inc(len(events))
        self.metrics.count_item_ids("events", len(events), len(unknown))
        for event in events:
            if event.list_id is not None:
                self.metrics.of_arm(self.arms.of(event.user, event.visitor).name).clicks.inc()
                self._count_click_of_placement(event, placement_in(event.list_id))
        content: Content = {"accepted": len(events)}
        if body.impressions:
            content["impressions"] = len(batch.impressions)
            self.metrics.impressions.inc(content["impressions"])
        if unknown:
            content["unknown"] = list(dict.fromkeys(unknown))
        engine = self.live.engine
        learned = engine.interactions.kinds[: engine.trained.network.kinds]
        known = {"", *learned, *engine.interactions.negative_kinds}
        if new_kinds := [kind for kind in batch.events.kinds.tolist() if kind not in known]:
            content["new_kinds"] = list(dict.fromkeys(new_kinds))
            self.metrics.new_kind_events.inc(len(new_kinds))
        return content

    def _count_click_of_placement(self, event: schemas.Event, name: str) -> None:
        # Only a known name becomes a label, or any client could make the metrics grow.
        if (placement := self.live.engine.placements.get(name)) is not None:
            arm = self.placements.arm_of(placement, event.user, event.visitor)
            self.metrics.of_placement(name, arm).clicks.inc()

    async def take_items(self, body: schemas.SetItemsRequest) -> None:
        """Stores attributes, and applies them before this worker's next request."""

        def write() -> None:
            frames = intake.item_frames(body)
            facts.set_items(self.live.folder, frames, self.live.store, body.types)
            self.follow_store()

        await self._item_writes.run(write)

    # Reports.

    @property
    def is_stuck(self) -> bool:
        """Whether a scoring thread has been at one request for much longer than any should take."""
        return (
            self._ordinary.busy_seconds > STUCK_ORDINARY_SECONDS
            or self.heavy.busy_seconds > STUCK_HEAVY_SECONDS
        )

    async def require_ready(self) -> None:
        """Raises `Unavailable` unless this worker can make a list in time."""
        if self.is_stuck:
            raise Unavailable("a scoring thread is stuck")
        is_outdated = time.monotonic() - self._trial_started > READY_AGAIN_SECONDS
        if self._trial_list is None or (is_outdated and self._trial_list.done()):
            self._trial_list = asyncio.create_task(self._ordinary.run(self._try_a_list))
            self._trial_started = time.monotonic()
        trial = self._trial_list
        await asyncio.wait([trial], timeout=READY_SECONDS)
        if not trial.done():
            raise Unavailable(f"a list took over {READY_SECONDS:g} seconds")
        if (error := trial.exception()) is not None:
            # The cause may name the business's rules, and this route needs no key.
            log.warning("not ready: %s", error)
            raise Unavailable("a list could not be made: the server's log says why")

    def status(self) -> Content:
        """Returns how the server is doing, as /health gives it to a caller with the key."""
        models = [arm.live for arm in self.arms.all]
        store_failed = any(live.store_error is not None for live in models)
        is_behind = any(live.is_behind for live in models)
        write_failed = self.live.store.write_failed
        set_aside = self.live.set_aside
        update_failed = self.updates is not None and self.updates.has_failed
        is_degraded = store_failed or write_failed or is_behind or set_aside > 0 or update_failed
        return {
            "status": "degraded" if is_degraded else "ok",
            "model": self.live.manifest_hash,
            "library_version": __version__,
            "version": self.live.engine.notes.version,
            "reload_failed": store_failed or any(live.reload_error for live in models),
            "store_failed": store_failed,
            "write_failed": write_failed,
            "behind": is_behind,
            "set_aside": set_aside,
            "update_failed": update_failed,
            "updates": self.updates and self.updates.summary(),
            "replaced": self.count_replaced(),
            "details": self._details(),
        }

    def _details(self) -> Content:
        """Returns the part of the status that tells of the business, and so needs the key."""
        engine = self.live.engine
        interactions = engine.interactions
        events = interactions.histories.event_count
        check = engine.notes.check
        errors = (self.live.store_error, self.live.reload_error)
        return {
            "events": int(events),
            "unlearned_events": int(events - interactions.counts.sum()),
            "newest_event": interactions.clock.written(interactions.newest) if events else None,
            "check": check and check["summary"],
            "updates": self.updates and self.updates.details(),
            "errors": [str(error) for error in errors if error is not None],
        }

    def _gauges(self) -> list[Metric]:
        status = self.status()
        unlearned = status["details"]["unlearned_events"]
        age = time.time() - self.live.saved_at
        is_degraded = status["status"] != "ok"
        coverage = GaugeMetricFamily(
            "mindrec_catalogue_coverage", "Share of items listed in the last hour", labels=["arm"]
        )
        for arm in self.arms.all:
            share = self.metrics.of_arm(arm.name).coverage.share(arm.live.catalogue())
            coverage.add_metric([arm.name], share)
        faults = GaugeMetricFamily(
            "mindrec_placement_faults", "Parts that the model can't apply", labels=["placement"]
        )
        engine = self.live.engine
        for placement in in_use(engine.placements):
            faults.add_metric([placement.name], len(faults_of(engine, placement)))
        problems = GaugeMetricFamily(
            "mindrec_problem", "1 while this field of /health is true", labels=["kind"]
        )
        for kind in _PROBLEMS:
            problems.add_metric([kind], status[kind])
        return [
            problems,
            *(self.updates.gauges() if self.updates else ()),
            GaugeMetricFamily("mindrec_model_age_seconds", "Time since the model was saved", age),
            GaugeMetricFamily("mindrec_unlearned_events", "Events not trained on yet", unlearned),
            GaugeMetricFamily(
                "mindrec_set_aside_events", "Events that wait for a decision", self.live.set_aside
            ),
            GaugeMetricFamily("mindrec_degraded", "1 while /health says so", is_degraded),
            CounterMetricFamily(
                "mindrec_replaced", "Processes that died or hung", status["replaced"]
            ),
            coverage,
            faults,
        ]

    # Background tasks.

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        """Runs the background tasks for as long as the app is served."""
        jobs: list[tuple[float, Callable[[], Awaitable[None]]]] = [
            (FOLLOW_SECONDS, self._merge_facts),
            (FOLLOW_SECONDS, lambda: asyncio.to_thread(self.follow_folders)),
            (RECORD_SECONDS, lambda: asyncio.to_thread(self._share_coverage)),
            (RETRY_SECONDS, lambda: asyncio.to_thread(self.live.store.retry_writing)),
            (UPKEEP_SECONDS, lambda: asyncio.to_thread(self._keep_up_store)),
        ]
        if (recorder := self._recorder) is not None:
            jobs.append((RECORD_SECONDS, lambda: asyncio.to_thread(recorder.flush)))
        if (updates := self.updates) is not None:
            jobs.append((UPDATE_STATUS_SECONDS, lambda: asyncio.to_thread(updates.follow)))
        tasks = [asyncio.create_task(_repeat(seconds, job)) for seconds, job in jobs]
        yield
        for task in tasks:
            task.cancel()
        if recorder is not None:
            await asyncio.to_thread(recorder.flush)
        self.live.store.close()

    def follow_store(self) -> None:
        """Applies the store's new facts to each arm."""
        for arm in self.arms.all:
            arm.live.follow_store()

    def follow_folders(self) -> None:
        """Loads any arm whose folder has changed."""
        for arm in self.arms.all:
            if result := arm.live.follow_folder():
                self.metrics.reloads.labels(result).inc()

    async def _merge_facts(self) -> None:
        await asyncio.to_thread(self.follow_store)
        if self.intake is not None:
            self.intake.drop_merged([arm.live.engine for arm in self.arms.all])

    def _share_coverage(self) -> None:
        for arm in self.arms.all:
            self.metrics.of_arm(arm.name).coverage.publish(arm.live.catalogue())

    def _keep_up_store(self) -> None:
        if self._challenger is not None:
            self._challenger.hold()
        if self._recorder is not None:
            self.live.store.prune_lists()


def _answered(
    route: Route, parts: list[tuple[Arm, Any]], snapshots: list[Snapshot]
) -> list[_Answered]:
    return [
        _Answered(arm, part, snapshot, route.answer(snapshot, part))
        for (arm, part), snapshot in zip(parts, snapshots, strict=True)
    ]


def _for_rows(batch: schemas.BatchRequest, rows: list[int]) -> schemas.BatchRequest:
    """Returns a batch for some of its people."""
    named = {name: vars(batch)[name] for name in ("users", "visitors") if vars(batch)[name]}
    return batch.model_copy(update={name: [ids[n] for n in rows] for name, ids in named.items()})


def _for_everyone(part: schemas.BatchRequest, batch: schemas.BatchRequest) -> schemas.BatchRequest:
    """Returns a part of a batch with all of the batch's people."""
    return part.model_copy(update={"users": batch.users, "visitors": batch.visitors})


async def _repeat(seconds: float, job: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await job()
        except Exception as error:  # the next turn may succeed
            log.warning("%s", error, exc_info=not isinstance(error, MindrecError))


def _spell_ids(content: Content) -> None:
    """Turns every id in a response into text, in place."""
    for name, value in content.items():
        if name in _ID_FIELDS and value is not None:
            content[name] = str(value)
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            for entry in value:
                _spell_ids(entry)


def _json_in_steps(content: Content) -> str:
    """Encodes each list entry by entry, because one long `json.dumps` would hold the GIL."""
    fields = []
    for name, value in content.items():
        if isinstance(value, list):
            text = "[" + ", ".join([json.dumps(entry) for entry in value]) + "]"
        else:
            text = json.dumps(value)
        fields.append(f'"{name}": {text}')
    return "{" + ", ".join(fields) + "}"
