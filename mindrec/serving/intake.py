"""Takes what the site reports: live events, impressions and items' attributes.

The model merges the store's new events twice a second. So that an event counts in its user's
very next request, the worker that took it merges it for that request alone in the meantime.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from mindrec.data.batch import NO_EVENTS, Batch, Events
from mindrec.data.dates import read_dates
from mindrec.data.events import hash_ids
from mindrec.data.ids import Vocabulary, as_data_errors, visitor_token
from mindrec.data.interactions import Interactions
from mindrec.data.meanings import is_impression_kind
from mindrec.data.times import Time
from mindrec.engine import Engine
from mindrec.errors import DataError
from mindrec.io.guests import spelling
from mindrec.io.times import with_zones
from mindrec.models.request import EncodedRequest, Request
from mindrec.ranking.pairs import find
from mindrec.serving import schemas
from mindrec.serving.scheduling import Unavailable
from mindrec.storage.store import Store

COMMIT_SECONDS = 0.02  # the least time from one commit to the next
# Writes that wait for a store that hangs must leave room in the server for lists.
MAX_WAITING_REQUESTS = 128
MAX_UNMERGED_EVENTS = 200_000
MAX_ITEM_SHAPES = 32

Pairs = list[tuple[Any, Any]]  # of a user and a visitor, either of which may be None


class Unmerged(NamedTuple):
    """A request's stored events, with the revision of their commit and their place within it."""

    revision: int
    place: int
    events: Events


class Snapshot(NamedTuple):
    """What one request sees.

    Attributes:
        engine: The engine's view for the request's question.
        when: That question.
        unmerged: For each user and visitor, what this worker stored lately. The engine may lack it.
        now: The real time, if that is the log's present.
    """

    engine: Engine
    when: str
    unmerged: Mapping[str, list[Unmerged]] | None = None
    now: float | None = None

    def has_unmerged(self, user: object) -> bool:
        """Tells whether the user has events that the engine does not hold yet."""
        return bool(self._tables_of(user))

    def encode(self, request: Request, people: Pairs) -> EncodedRequest:
        """Encodes a request for these people, with the histories that the next merge will give."""
        held = self.engine.interactions
        asked = {held.users.spelling(user) for user, _ in people if user is not None}
        asked |= {visitor_token(visitor) for _, visitor in people if visitor is not None}
        events = self._events_of(asked)
        if events.visitors is not None and not asked.issuperset(events.visitors.values):
            # A login brings the visitor's anonymous events along.
            events = self._events_of(asked.union(events.visitors.values))
        if not len(events):
            return request.encode(self.engine)
        merged = held.as_draft().merge(events)
        log = merged.interactions
        encoded = request.encode(self.engine, log)
        query = encoded.query
        if log.negatives is not None:
            query = query.excluding(log.rejected(query.users))
        has_changed, _ = find(merged.users, query.users)
        known = np.where(query.users < len(held.users), query.users, -1)
        query = replace(query, users=known, as_stored=~has_changed & query.as_stored)
        return encoded._replace(query=query)

    def _events_of(self, ids: set[str]) -> Events:
        """Returns the unmerged events of these users and visitors, in the order of storing."""
        tables = {each[:2]: each.events for user in ids for each in self._tables_of(user)}
        if not tables:
            return NO_EVENTS
        events = Events.stack([tables[key] for key in sorted(tables)])
        is_own = np.array([user in ids for user in events.users.tolist()])
        if events.visitors is not None:
            is_own |= [visitor in ids for visitor in events.visitors.tolist()]
        return events if is_own.all() else events.take(is_own)

    def _tables_of(self, user: object) -> list[Unmerged]:
        if not self.unmerged:
            return []
        tables = self.unmerged.get(self.engine.interactions.users.spelling(user), [])
        return [each for each in tables if each.revision > self.engine.notes.revision]


class _Pending(NamedTuple):
    batch: Batch
    stored: asyncio.Future[None]


class Intake:
    """Stores live events and impressions. The requests that come during one commit share the next.

    Its methods run on the event loop.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "events")
        self._pending: list[_Pending] = []
        self._waiting_requests = 0
        self._committing: asyncio.Task[None] | None = None
        self._unmerged: dict[str, list[Unmerged]] = {}
        self._unmerged_counts: dict[int, int] = {}  # by revision

    def snapshot(self, engine: Engine, when: str) -> Snapshot:
        """Returns what a request to this engine should see."""
        clock = engine.interactions.clock
        now = clock.present(engine.interactions.newest)
        if now is not None:
            now -= now % int(clock.ticks(1))  # whole seconds, so that rules stay cached
        return Snapshot(engine, when, self._unmerged, now)

    def drop_merged(self, engines: list[Engine]) -> None:
        """Drops the events that all of these engines now hold."""
        merged = min(engine.notes.revision for engine in engines)
        # A new dict, since requests in other threads still read the old one with an older engine.
        self._unmerged = {
            user: [each for each in tables if each.revision > merged]
            for user, tables in self._unmerged.items()
            if tables[-1].revision > merged
        }
        counts = self._unmerged_counts.items()
        self._unmerged_counts = {revision: count for revision, count in counts if revision > merged}

    async def store(self, batch: Batch) -> None:
        """Stores one request's events and impressions, and returns once they are on disk."""
        if self._waiting_requests >= MAX_WAITING_REQUESTS:
            raise Unavailable("the store is not keeping up, so nothing was stored: try again")
        if sum(self._unmerged_counts.values()) >= MAX_UNMERGED_EVENTS:
            raise Unavailable("the model is not keeping up, so nothing was stored: try again")
        pending = _Pending(batch, asyncio.get_running_loop().create_future())
        self._pending.append(pending)
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._commit_pending())
        self._waiting_requests += 1
        try:
            await asyncio.shield(pending.stored)
        finally:
            self._waiting_requests -= 1

    async def _commit_pending(self) -> None:
        loop = asyncio.get_running_loop()
        while self._pending:
            started = loop.time()
            requests = self._pending
            self._pending = []
            batches = [request.batch for request in requests]
            try:
                stored, revision = await loop.run_in_executor(
                    self._thread, self._store.append, batches
                )
            except Exception as error:  # raised again in each request that waits for the commit
                for request in requests:
                    request.stored.set_exception(error)
                continue
            count = sum(map(len, stored))
            self._unmerged_counts[revision] = self._unmerged_counts.get(revision, 0) + count
            for place, (request, events) in enumerate(zip(requests, stored, strict=True)):
                visitors = () if events.visitors is None else events.visitors.values
                for user in {*events.users.values, *visitors}:
                    self._unmerged.setdefault(user, []).append(Unmerged(revision, place, events))
                request.stored.set_result(None)
            await asyncio.sleep(started + COMMIT_SECONDS - loop.time())


def item_frames(body: schemas.SetItemsRequest) -> list[pd.DataFrame]:
    """Returns a frame for each set of attributes, since one frame would blank any left out."""
    rows_by_shape = defaultdict[frozenset[str], list[dict[str, Any]]](list)
    for item in body.items:
        row = {"item_id": item.item_id, **(item.model_extra or {})}
        rows_by_shape[frozenset(row)].append(row)
    if len(rows_by_shape) > MAX_ITEM_SHAPES:
        raise DataError(
            f"the items have over {MAX_ITEM_SHAPES} different sets of attributes: "
            "send them in parts"
        )
    return [pd.DataFrame(rows, dtype=object) for rows in rows_by_shape.values()]


def checked_batch(
    body: schemas.EventsRequest, interactions: Interactions, reading: dict[str, Any] | None = None
) -> Batch:
    """Returns a request's events and impressions as they are stored.

    One client's mistake must not change the model for everyone. So the request is refused if a
    time is impossible.

    Args:
        reading: The options with which the model's log was read. Dates, kinds and the ids that
            stand for all guests follow them.
    """
    reading = reading or {}
    dates = _read_dates([each.timestamp for each in (*body.events, *body.impressions)], reading)
    shown_kinds = {kind.strip().lower() for kind in reading.get("impression_events", ())}
    placeholders = reading.get("placeholders", {}).items()
    guests = {*reading.get("guests", ()), *(name for name, is_guest in placeholders if is_guest)}
    clock = interactions.clock
    arrival = clock.written(clock.present(interactions.newest))

    def row(record: schemas.Reported, item: object, kind: str, value: float | None) -> tuple:
        is_own = record.timestamp is not None
        time, has_zone = arrival, True
        if record.timestamp is not None:
            time, has_zone = _checked_time(record.timestamp, dates, interactions)
        token = None if record.visitor is None else visitor_token(record.visitor)
        is_guest = bool(guests) and record.user is not None and spelling(record.user) in guests
        if is_guest and token is None:
            raise DataError(f"the user id {record.user!r} stands for all guests: send a visitor")
        if record.user is None or is_guest:
            user, token = token, None
        else:
            user = _checked_id(record.user, interactions.users, "user")
        item = _checked_id(item, interactions.items, "item")
        return (
            user,
            item,
            time,
            is_own,
            record.list_id,
            kind,
            value,
            token,
            has_zone,
            record.event_id,
        )

    def table(rows: list[tuple]) -> Events:
        if not rows:
            return NO_EVENTS
        *columns, has_zone, ids = zip(*rows, strict=True)
        hashes = hash_ids(ids) if any(each is not None for each in ids) else None
        return Events.of_live(*columns, has_zone=has_zone, id_hashes=hashes)

    events = []
    impressions = []
    for place, event in enumerate(body.events):
        with _naming(f"events.{place}"):
            kind = (event.event or "").strip().lower()
            if kind in shown_kinds or is_impression_kind(kind):
                impressions.append(row(event, event.item, "", None))
            else:
                events.append(row(event, event.item, kind, event.value))
    if (impressions or body.impressions) and not interactions.has_times:
        raise DataError("impressions need a model whose log has times; nothing was taken")
    for place, shown in enumerate(body.impressions):
        with _naming(f"impressions.{place}"):
            # All items of a list share its other fields, so those are checked once.
            for first in shown.items[:1]:
                user, _, *rest = row(shown, first, "", None)
                items = (_checked_id(item, interactions.items, "item") for item in shown.items)
                impressions += [(user, item, *rest) for item in items]
    return Batch(table(events), replace(table(impressions), visitors=None))


@contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{field}: {error}; none of the events was taken") from None


def _checked_id(value: object, known: Vocabulary, role: str) -> str:
    text = known.spelling(value)
    if not text:
        raise DataError(f"the {role} id can't be empty")
    return text


class _Date(NamedTuple):
    """What a text says: a time in UTC or NaT, whether it named its zone, and any doubt."""

    moment: np.datetime64
    has_zone: bool
    doubt: DataError | None


@as_data_errors("the timestamps")
def _read_dates(timestamps: list[Any], reading: dict[str, Any]) -> dict[str, _Date]:
    """Reads a request's dates in one go, as the log's were read."""
    texts = list({each: None for each in timestamps if isinstance(each, str)})
    if not texts:
        return {}
    column = with_zones(pa.chunked_array([texts]), reading.get("zones", {}))
    dates = read_dates(column, reading.get("day_first"))
    doubts = [dates.doubt if is_date else None for is_date in dates.is_date]
    return dict(zip(texts, map(_Date, dates.times, dates.has_zone.tolist(), doubts), strict=True))


def _checked_time(
    given: str | float, dates: dict[str, _Date], interactions: Interactions
) -> tuple[Time, bool]:
    """Returns a number, or a date as ISO text in UTC; and whether it named its time zone."""
    clock = interactions.clock
    if clock.kind == "none":
        raise DataError("the model's log has no times, so leave timestamp out")

    def refusal(fault: str) -> DataError:
        example = clock.show(interactions.newest)
        return DataError(f"{fault}: write it as the log does, such as {example}")

    if isinstance(given, str) != (clock.kind == "dates"):
        raise refusal(f"the model's times are {clock.kind}, and this one is {given!r:.60}")
    stored: str | float
    has_zone = False
    if isinstance(given, str):
        moment, has_zone, doubt = dates[given]
        if np.isnat(moment):
            fault = doubt or f"can't read {given!r:.60} as a time"
            raise refusal(f"{fault}, and it is not ISO 8601")
        is_possible = bool(np.datetime64("1701") <= moment < np.datetime64("2200"))
        stored = pd.Timestamp(moment).isoformat() if is_possible else given
    else:
        stored = int(given) if given % 1 == 0 else given
        is_possible = abs(given) < 2**62
    if not is_possible or not clock.is_possible(stored, interactions.newest):
        raise refusal(f"the time {given!r} is in the future or out of range")
    return stored, has_zone
