"""Looking after a server's folder and store: rolling back, and deciding on set-aside events."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

from mindrec.data.ids import canonical_text
from mindrec.errors import ConfigError
from mindrec.serving.records import records
from mindrec.serving.scheduling import Unavailable, WorkQueue
from mindrec.serving.service import Service
from mindrec.storage.folder import changing
from mindrec.storage.versions import contents_of, rollback, versions

MAX_WAITING = 8
LOCK_SECONDS = 3.0  # for the folder, which an update holds for as long as it trains
NAMED = 5  # users and items with the most set-aside events
HOUR = 3600
HOURS = 24
Content = dict[str, Any]


class StaleError(ConfigError):
    """What a decision was about has changed since it was looked at, so nothing was done."""


class Operations:
    """Does what `mindrec versions`, `rollback` and `store` do. Its coroutines run on the loop.

    A change counts at once on this worker. It may name what it is based on, and then raises
    `StaleError` if that no longer holds.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._live = service.live
        self._changes = WorkQueue("operating", MAX_WAITING)

    async def versions(self) -> list[Content]:
        """Returns the rows of `mindrec.versions`, the newest first."""
        return await asyncio.to_thread(lambda: records(versions(self._live.folder))[::-1])

    async def arrivals(self) -> Content:
        """Returns the live events of the last day `by_hour`, and the Unix time of the `last`."""
        start = time.time() - HOURS * HOUR
        by_hour, last = await asyncio.to_thread(self._live.store.arrivals, start, HOUR, HOURS)
        return {"by_hour": by_hour, "last": last}

    async def set_aside(self) -> Content:
        """Counts the `events` that are set aside, and names the `users` and `items` with most."""

        def read() -> Content:
            events = self._live.store.set_aside_events()
            content: Content = {"events": len(events)}
            for side in ("user", "item"):
                counts = events[f"{side}_id"].value_counts().head(NAMED)
                content[f"{side}s"] = records(counts.rename("events").reset_index())
            return content

        return await asyncio.to_thread(read)

    async def roll_back(self, to: int | None = None, based_on: int | None = None) -> Content:
        """Serves the version `to`, or the one before. `based_on` is the version that serves."""
        folder = self._live.folder

        def work() -> Content:
            try:
                with changing(folder, LOCK_SECONDS):
                    serving = contents_of(folder).serving
                    if based_on not in (None, serving):
                        raise StaleError(
                            f"version {serving} serves by now, and not {based_on}, "
                            "so nothing was changed"
                        )
                    result = rollback(folder, to)
            except TimeoutError:
                detail = "an update is under way, so nothing was changed: try again after it"
                raise Unavailable(detail) from None
            self._service.follow_folders()
            return {"version": result.version, "previous": result.previous, "detail": str(result)}

        return await self._changes.run(work)

    async def release(
        self,
        without_users: Iterable[Any] = (),
        without_items: Iterable[Any] = (),
        events: int | None = None,
    ) -> Content:
        """Lets the set-aside events count again, and deletes those of some users and items."""

        def work() -> Content:
            self._require_set_aside(events)
            released, deleted = self._live.store.release(
                map(canonical_text, without_users), map(canonical_text, without_items)
            )
            self._service.follow_store()
            return {"released": released, "deleted": deleted}

        return await self._changes.run(work)

    async def drop(self, events: int | None = None) -> Content:
        """Deletes the set-aside events."""

        def work() -> Content:
            self._require_set_aside(events)
            deleted = self._live.store.drop_set_aside()
            self._service.follow_store()
            return {"released": 0, "deleted": deleted}

        return await self._changes.run(work)

    def _require_set_aside(self, events: int | None) -> None:
        self._live.follow_store()
        if events not in (None, self._live.set_aside):
            raise StaleError(
                f"{self._live.set_aside:,} events are set aside by now, and not {events:,}, "
                "so nothing was changed"
            )
