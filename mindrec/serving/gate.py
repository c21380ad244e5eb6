"""The middleware that every request passes first.

It checks the caller's access, the size and pace of the body and the server's capacity, and it
records the request's status and duration.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mindrec.serving.access import Access
from mindrec.serving.metrics import Metrics
from mindrec.serving.scheduling import Unavailable, WorkQueue
from mindrec.serving.schemas import MAX_BODY_BYTES

ROUTES_WITHOUT_LIMIT = ("/health", "/metrics")  # an overloaded server must still report on itself
BODY_SECONDS = 10.0
MAX_IN_FLIGHT = 256
HEAVY_BODY_BYTES = 2**17
# A client that is cut off while it still sends may never read the answer. So an oversized body is
# read and discarded up to this size, and only then refused.
MAX_DISCARDED_BYTES = 16 * MAX_BODY_BYTES
_CLOSE = {"Connection": "close"}


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    """Returns `content` as JSON, escaped to ASCII so that no client's text can fail to encode."""
    return Response(json.dumps(content), status, headers, "application/json")


def error_response(detail: object, status: int, headers: dict[str, str] | None = None) -> Response:
    """Returns an error in the one shape that all routes use."""
    return json_response({"detail": str(detail)}, status, headers)


def unavailable_response(error: Exception) -> Response:
    """Returns a 503 that asks the client to try again in a second."""
    return error_response(error, 503, {"Retry-After": "1"})


class Gate:
    """ASGI middleware that reads a request's body, and refuses the request or passes it on.

    `direct` is offered the request first, and returns None to leave it to the app.
    """

    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        routes: Collection[str],
        heavy: WorkQueue,
        metrics: Metrics,
        direct: Callable[[Scope, bytes], Awaitable[Response | None]],
    ) -> None:
        self.app = app
        self.direct = direct
        self.access = access
        self.routes = routes
        self.heavy = heavy
        self.in_flight = 0
        self.metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        # A redirect would have to guess the scheme and the host that a proxy in front uses.
        if (path := scope["path"].rstrip("/")) in self.routes:
            scope["path"] = path
        # Labels come from a fixed list, or any client could make the metrics grow without bound.
        route = scope["path"] if scope["path"] in self.routes else "other"
        status = 500
        started = time.perf_counter()

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            body_or_refusal = await self._admit(scope, receive)
            if isinstance(body_or_refusal, Response):
                await body_or_refusal(scope, receive, send_and_note_status)
            else:
                await self._pass_on(body_or_refusal, scope, receive, send_and_note_status)
        finally:
            self.metrics.requests.labels(route, status).inc()
            self.metrics.request_seconds.labels(route).observe(time.perf_counter() - started)

    async def _admit(self, scope: Scope, receive: Receive) -> bytes | Response:
        """Returns the request's body, or the response that refuses the request."""
        body = await _read_body(receive)
        if (refusal := self.access.refusal(scope)) is not None:
            headers = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else {}
            if isinstance(body, Response):
                # The unread rest of the body would be taken for the next request.
                headers |= _CLOSE
            return error_response(refusal.detail, refusal.status, headers)
        if isinstance(body, Response) or scope["path"] in ROUTES_WITHOUT_LIMIT:
            return body
        try:
            self._require_room(body)
        except Unavailable as error:
            return unavailable_response(error)
        return body

    def _require_room(self, body: bytes) -> None:
        if self.in_flight >= MAX_IN_FLIGHT:
            raise Unavailable(
                f"the server has its limit of {MAX_IN_FLIGHT} requests: try again shortly"
            )
        # Parsing a large body blocks the event loop, which is wasted if the request has no room.
        if len(body) > HEAVY_BODY_BYTES:
            self.heavy.require_room()

    async def _pass_on(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        unread = [{"type": "http.request", "body": body}]

        async def receive_body_again() -> Message:
            return unread.pop() if unread else await receive()

        self.in_flight += 1
        try:
            response = await self.direct(scope, body)
            await (response or self.app)(scope, receive_body_again, send)
        finally:
            self.in_flight -= 1


async def _read_body(receive: Receive) -> bytes | Response:
    """Returns the whole body, or a refusal that closes the connection."""
    body = bytearray()
    size = 0
    has_more = True
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while has_more and size <= MAX_DISCARDED_BYTES:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return error_response("the client left before the body ended", 400, _CLOSE)
                part = message.get("body", b"")
                has_more = message.get("more_body", False)
                size += len(part)
                if size <= MAX_BODY_BYTES:
                    body += part
    except TimeoutError:
        if size <= MAX_BODY_BYTES:
            detail = f"the body did not arrive within {BODY_SECONDS:g} seconds"
            return error_response(detail, 408, _CLOSE)
    if size > MAX_BODY_BYTES:
        return error_response(f"the body is larger than {MAX_BODY_BYTES:,} bytes", 413, _CLOSE)
    return bytes(body)
