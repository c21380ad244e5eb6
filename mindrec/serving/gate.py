"""What every request passes first: the API key, the size limit and the metrics."""

import hmac
import json
import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mindrec.serving.schemas import MAX_BODY_BYTES

OPEN_ROUTES = ("/health", "/docs", "/openapi.json")
ROUTES = ("/recommend", "/explain", "/similar", "/metrics", *OPEN_ROUTES)


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # Escaped to ASCII, so that no text from a request can fail to encode.
    return Response(json.dumps(content), status, headers, "application/json")


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, registry: CollectorRegistry) -> None:
        self.app, self.api_key = app, api_key
        self.requests = Counter("mindrec_requests", "Requests answered", ["route", "status"], registry=registry)
        self.seconds = Histogram("mindrec_request_seconds", "Time to answer", ["route"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        # Labels come from a fixed list, or any client could make the metrics grow without bound.
        route, status, started = scope["path"] if scope["path"] in ROUTES else "other", 500, time.perf_counter()

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            handler, replay = await self._admit(scope, receive)
            await handler(scope, replay, noting_status)
        finally:
            self.requests.labels(route, status).inc()
            self.seconds.labels(route).observe(time.perf_counter() - started)

    async def _admit(self, scope: Scope, receive: Receive) -> tuple[ASGIApp, Receive]:
        if self.api_key and scope["path"] not in OPEN_ROUTES:
            headers = dict(scope["headers"])
            offered = headers.get(b"x-api-key") or headers.get(b"authorization", b"").partition(b" ")[2]
            if not hmac.compare_digest(offered, self.api_key.encode()):
                detail = "send the API key as X-API-Key, or as Authorization: Bearer KEY"
                return json_response({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"}), receive
        body, more = bytearray(), True
        while more:
            message = await receive()
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > MAX_BODY_BYTES:
                return json_response({"detail": f"the body is larger than {MAX_BODY_BYTES:,} bytes"}, 413), receive
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return self.app, replay
