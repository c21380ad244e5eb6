"""The HTTP routes."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.types import Scope

from mindrec.errors import MindrecError, ModelError
from mindrec.serving import answering, inquiries, operation_routes, placement_routes, schemas
from mindrec.serving.access import ADMIN_ROUTES, PAGE_ASSETS, ROUTES_WITHOUT_KEY, Access
from mindrec.serving.arms import Challenger
from mindrec.serving.defaults import Defaults
from mindrec.serving.gate import Gate, error_response, json_response, unavailable_response
from mindrec.serving.live_model import LiveModel
from mindrec.serving.operations import Operations, StaleError
from mindrec.serving.scheduling import Unavailable
from mindrec.serving.service import Route, Service
from mindrec.serving.trainer import Timetable
from mindrec.storage.exporting import export_person
from mindrec.version import __version__

_list_route = partial(Route, serves_lists=True)
QUESTIONS = {
    route.path: route
    for route in (
        _list_route(
            "/recommend", schemas.RecommendRequest, schemas.Recommendations, answering.recommend
        ),
        _list_route("/recommend/batch", schemas.BatchRequest, schemas.UserLists, answering.batch),
        _list_route("/explain", schemas.ExplainRequest, schemas.Explanations, answering.explain),
        _list_route("/shelves", schemas.ShelvesRequest, schemas.Shelves, answering.shelves),
        _list_route("/similar", schemas.SimilarRequest, schemas.Similar, answering.similar),
        Route("/score", schemas.ScoreRequest, schemas.ScoredItems, answering.score),
        Route("/audience", schemas.AudienceRequest, schemas.Audience, answering.audience),
        Route(
            "/vectors/items",
            schemas.ItemVectorsRequest,
            schemas.ItemVectorList,
            answering.item_vectors,
        ),
        Route(
            "/vectors/user",
            schemas.UserVectorsRequest,
            schemas.UserVectors,
            answering.user_vectors,
            follows_arm=False,
        ),
    )
}
_ERROR_MEANINGS = {
    400: "The body can't be parsed",
    401: "The API key is missing or wrong",
    403: "It needs the admin's key, or comes from another site",
    408: "The body took too long",
    413: "The body is too large",
    422: "The request can't be answered as it stands",
    503: "The server is at its capacity, or can't write to its store",
}
ERRORS: dict[int | str, Any] = {
    status: {"model": schemas.Error, "description": meaning}
    for status, meaning in _ERROR_MEANINGS.items()
}
_REFUSALS = (MindrecError, RequestValidationError, Unavailable)
_JSON = (b"content-type", b"application/json")


class _DirectRoutes:
    """Hands a valid JSON body straight to its endpoint, if that takes nothing else.

    FastAPI's router and its solving of dependencies, which no route here has, would take a quarter
    of a list's time. They still get every other request, so that errors are reported as usual.
    """

    def __init__(self, app: FastAPI) -> None:
        self._endpoints = {
            route.path: route.endpoint
            for route in app.routes
            if isinstance(route, APIRoute) and route.methods == {"POST"}
            if route.endpoint.__annotations__.keys() == {"body", "return"}
        }

    async def __call__(self, scope: Scope, content: bytes) -> Response | None:
        endpoint = self._endpoints.get(scope["path"])
        if endpoint is None or scope["method"] != "POST" or _JSON not in scope["headers"]:
            return None
        try:
            body = endpoint.__annotations__["body"].model_validate_json(content)
        except ValidationError:
            return None
        try:
            return await endpoint(body)
        except _REFUSALS as error:
            return await _refuse(Request(scope), error)


def create_app(
    live: LiveModel,
    access: Access | None,
    *,
    events: bool = False,
    set_items: bool = False,
    set_placements: bool = False,
    operate: bool = False,
    record_lists: bool = False,
    defaults: Defaults | None = None,
    challenger: Challenger | None = None,
    timetable: Timetable | None = None,
) -> FastAPI:
    """Returns the app. Each of its switches lets it write something to the store.

    `operate` adds the routes that roll back and decide on set-aside events. With the `timetable`
    of a trainer, it reports on the updates. Without an `access`, it has no keys.
    """
    access = access or Access()
    has_key = access.api_key is not None
    service = Service(
        live,
        events=events,
        record_lists=record_lists,
        defaults=defaults or Defaults(),
        challenger=challenger,
        timetable=timetable,
    )
    # The API page takes the key, so it must run no script from another host.
    app = FastAPIOffline(
        title="mindrec",
        version=__version__,
        lifespan=service.lifespan,
        redoc_url=None,
        static_url=PAGE_ASSETS,
        redirect_slashes=False,
    )
    app.state.service = service
    app.state.access = access
    app.state.finder = inquiries.Finder(service)
    app.state.operations = Operations(service)
    for path, route in QUESTIONS.items():
        app.add_api_route(
            path,
            _endpoint(service, route),
            methods=["POST"],
            response_model=route.response,
            responses=ERRORS,
            name=route.answer.__name__,
            description=route.answer.__doc__,
        )

    placement_routes.add_routes(app, service, QUESTIONS, ERRORS, writes=set_placements)
    inquiries.add_routes(app, service, app.state.finder, ERRORS)
    if operate:
        operation_routes.add_routes(app, app.state.operations, ERRORS)

    @app.post(
        "/events", response_model=schemas.EventsAccepted, responses=ERRORS, include_in_schema=events
    )
    async def take_events(body: schemas.EventsRequest) -> Response:
        """Stores events and impressions, and answers once they are on disk."""
        if service.intake is None:
            return error_response("live events are off: start the server with --events", 404)
        return json_response(await service.take_events(body))

    @app.post(
        "/items", response_model=schemas.ItemsSet, responses=ERRORS, include_in_schema=set_items
    )
    async def take_items(body: schemas.SetItemsRequest) -> Response:
        """Stores items' attributes, such as their stock, which count in the next request."""
        if not set_items:
            return error_response("setting items is off: start the server with --set-items", 404)
        await service.take_items(body)
        return json_response({"items": len(body.items)})

    @app.post("/export-user", responses=ERRORS, include_in_schema=has_key)
    async def export_user(body: schemas.ExportUserRequest) -> Response:
        """Gives all that the folder and the store hold about one user or visitor."""
        if not has_key:
            return error_response("personal data is only given out with MINDREC_API_KEY set", 403)
        export = partial(export_person, body.user, body.visitor, live.folder, live.store)
        return await service.heavy.run(lambda: json_response(export()))

    @app.head("/health", include_in_schema=False)
    @app.get("/health", response_model=schemas.Health)
    async def health(request: Request) -> Response:
        """Says which model is served, and whether it is current. Only `details` needs the key."""
        status = service.status()
        if access.refusal_of_site(request.scope) is not None:
            del status["details"]
        return json_response(status)

    @app.head("/ready", include_in_schema=False)
    @app.get("/ready", response_model=schemas.Ready, responses={503: ERRORS[503]})
    async def ready() -> Response:
        """Makes a list, and fails if that can't be done in time. It needs no key."""
        await service.require_ready()
        return json_response({"ready": True})

    @app.get("/metrics", response_class=Response, responses={401: ERRORS[401]})
    async def metrics() -> Response:
        """Gives the metrics in Prometheus' text format."""
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    routes = {*QUESTIONS, *ROUTES_WITHOUT_KEY, "/events", "/items", "/export-user", "/metrics"}
    routes.update(placement_routes.PATHS, inquiries.PATHS, ADMIN_ROUTES)
    app.add_middleware(
        Gate,
        access=access,
        routes=routes,
        heavy=service.heavy,
        metrics=service.metrics,
        direct=_DirectRoutes(app),
    )
    for kind in _REFUSALS:
        app.add_exception_handler(kind, _refuse)
    # The schema is slow to build, so it waits until someone asks for it.
    build_schema = partial(_schema_with_key, app.openapi, required=has_key)
    app.openapi = cache(build_schema)  # type: ignore[method-assign]
    return app


def _endpoint(service: Service, route: Route) -> Callable[..., Any]:
    # FastAPI reads the body's type from the annotation.
    async def endpoint(body: route.body) -> Response:  # type: ignore[name-defined]
        return Response(await service.answer(route, body), media_type="application/json")

    return endpoint


def _schema_with_key(build: Callable[[], dict[str, Any]], *, required: bool) -> dict[str, Any]:
    """Returns the OpenAPI schema, with the API key declared in it.

    FastAPI declares a key only for a dependency that checks it, which is slower than the gate.
    """
    schema = build()
    schema["components"]["securitySchemes"] = {
        "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
        "bearer": {"type": "http", "scheme": "bearer"},
    }
    ways: list[dict[str, list]] = [{"key": []}, {"bearer": []}]
    if not required:
        ways.append({})
    for path in schema["paths"].keys() - ROUTES_WITHOUT_KEY:
        for operation in schema["paths"][path].values():
            operation["security"] = ways
    return schema


async def _refuse(_: Request, error: Exception) -> Response:
    # A ModelError here means that the store or the folder can't be used just now.
    if isinstance(error, Unavailable | ModelError):
        return unavailable_response(error)
    if isinstance(error, RequestValidationError):
        # FastAPI's own response echoes the input, which may be huge or not valid JSON.
        return error_response(schemas.describe_faults(error.errors(), skipped=1), 422)
    return error_response(error, 409 if isinstance(error, StaleError) else 422)
