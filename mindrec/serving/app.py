"""The HTTP routes."""

import asyncio
import gc
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import pandas as pd
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, generate_latest

from mindrec.data.queries import Query
from mindrec.errors import ConfigError, MindrecError
from mindrec.models.recommender import Recommender
from mindrec.ranker import Options
from mindrec.serving import schemas
from mindrec.serving.batching import Batcher
from mindrec.serving.gate import Gate, json_response
from mindrec.serving.live_model import LiveModel
from mindrec.storage.folder import library_version

log = logging.getLogger(__name__)

RELOAD_CHECK_SECONDS = 1.0


def create_app(live: LiveModel, api_key: str | None) -> FastAPI:
    batcher, registry = Batcher(), CollectorRegistry()
    reloads = Counter("mindrec_reloads", "Attempts to load a newly saved model", ["result"], registry=registry)

    async def follow_folder() -> None:
        while True:
            await asyncio.sleep(RELOAD_CHECK_SECONDS)
            if result := await asyncio.to_thread(live.refresh):
                reloads.labels(result).inc()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(follow_folder())
        yield
        following.cancel()

    app = FastAPI(title="mindrec", version=library_version(), lifespan=lifespan, redoc_url=None)
    app.add_middleware(Gate, api_key=api_key, registry=registry)
    app.add_exception_handler(MindrecError, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)

    @app.post("/recommend", response_model=schemas.Recommendations)
    async def recommend(body: schemas.RecommendRequest) -> Response:
        """The best items for a known user or for a history."""
        model = live.current
        query, options, warning = _parse(model, body)
        lists = await batcher.lists(model, query, options)
        ids = model._log.items.ids.to_numpy()[lists.items[lists.items >= 0]].tolist()
        items = [
            {"item_id": item, "score": score, "rank": rank, "interest": None if interest < 0 else interest}
            for rank, (item, score, interest) in enumerate(
                zip(ids, lists.scores.tolist(), lists.interests.tolist(), strict=False), 1
            )
        ]
        return json_response({"items": items, **warning})

    @app.post("/explain", response_model=schemas.Explanations)
    def explain(body: schemas.ExplainRequest) -> Response:
        """The same list, with the past clicks behind each item."""
        model = live.current
        query, options, warning = _parse(model, body)
        rows = model._explained(query, options, body.clicks)
        items: dict[int, dict[str, Any]] = {}
        for row in rows.to_dict("records"):
            item = items.setdefault(
                row["rank"], {key: row[key] for key in schemas.Recommended.model_fields} | {"clicks": []}
            )
            if not pd.isna(row["interest"]):
                item["clicks"].append({"item_id": row["clicked_item_id"], "age": row["age"], "weight": row["weight"]})
        return json_response({"items": list(items.values()), **warning})

    @app.post("/similar", response_model=schemas.Similar)
    def similar(body: schemas.SimilarRequest) -> Response:
        """The items nearest to one item."""
        rows = live.current.similar_items([body.item], k=body.k, on_unknown="raise")
        return json_response({"items": rows.drop(columns="query_item_id").to_dict("records")})

    @app.get("/health")
    async def health() -> dict[str, str | bool]:
        """`reload_failed` means that the folder holds a model which could not be loaded."""
        return {"status": "ok", "model": live.version, "reload_failed": live.reload_error is not None}

    @app.get("/metrics")
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


def serve(live: LiveModel, host: str, port: int, api_key: str | None) -> None:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"can't listen on {host}:{port} ({error}): choose another --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address, port = listener.getsockname()[:2]
    if not api_key and not ipaddress.ip_address(address).is_loopback:
        log.warning("anyone who can reach %s can read users' clicks: set MINDREC_API_KEY", host)
    log.info("serving on http://%s:%d (API page: /docs)", f"[{address}]" if ":" in address else address, port)
    config = uvicorn.Config(create_app(live, api_key), log_level="warning", access_log=False, proxy_headers=False)
    # A full collection would walk all of torch's and pandas' objects, and stall requests for a tenth of a second.
    gc.freeze()
    uvicorn.Server(config).run([listener])


async def _refuse(_: Request, error: Exception) -> Response:
    detail = str(error)
    if isinstance(error, RequestValidationError):
        # FastAPI's own answer echoes the input, which may be huge or not valid JSON.
        faults = error.errors()[:3]
        detail = "; ".join(
            f"{'.'.join(map(str, fault['loc'][1:3]))[:80] or 'body'}: {fault['msg']}" for fault in faults
        )
    return json_response({"detail": detail}, 422)


def _parse(model: Recommender, body: schemas.RecommendRequest) -> tuple[Query, Options, dict[str, list[Any]]]:
    """The last part is the warning about unknown ids, which belongs in the response and not in the server's log."""
    quiet = "raise" if body.on_unknown == "raise" else "ignore"
    options = model._options(
        body.k, body.exclude_seen, body.candidates, body.exclude, body.diversity, body.diversify_by, quiet
    )
    query = model._query(body.users, body.history, None, quiet)
    unknown = list(dict.fromkeys(query.unknown + options.unknown))
    return query, options, {"unknown": unknown} if unknown and body.on_unknown == "warn" else {}
