"""The console's addresses, and what stands in front of every page: the login and the headers."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple

from fastapi import FastAPI
from pydantic import ValidationError
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.staticfiles import StaticFiles

from mindrec.console import outcomes, overview, picking, placements, trying
from mindrec.console.logins import Logins
from mindrec.console.views import PageView, ServerParts, link, redirect
from mindrec.errors import MindrecError, ModelError, UnknownPlacementError
from mindrec.serving.access import CONSOLE, Access
from mindrec.serving.scheduling import Unavailable
from mindrec.serving.schemas import describe_faults

KEY_FIELD = "admin_key"
MAX_FIELDS = 50_000  # a placement's lists of items have a field for each id
# Pictures come from wherever the shop keeps them. Nothing else comes from another host.
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' https: http: data:; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
Handler = Callable[[PageView], Awaitable[Response]]


class Handlers(NamedTuple):
    """What shows a page, which changes nothing, and what takes its forms, if it has any."""

    show: Handler
    act: Handler | None = None


async def _not_found(view: PageView) -> Response:
    return await view.render("error", 404, message="the console has no such page")


PAGES = {
    "": Handlers(overview.show, overview.act),
    "/": Handlers(overview.show, overview.act),
    "/try": Handlers(trying.show),
    "/placements": Handlers(placements.show_all),
    "/placements/{name}": Handlers(placements.show, placements.act),
    "/new-placement": Handlers(placements.show, placements.act),
    "/outcomes": Handlers(outcomes.show),
    "/suggestions": Handlers(picking.suggestions),
    "/{other:path}": Handlers(_not_found),
}


def add_console(app: FastAPI, notice: str | None = None) -> None:
    """Adds the pages to an app of `create_app`, whose gate refuses cross-site requests to them."""
    access: Access = app.state.access
    service = app.state.service
    assert access.admin_key or not access.api_key, "the site's key must not leave the console open"
    logins = None if access.admin_key is None else Logins(access.admin_key, service.live.store)
    server = ServerParts(service, app.state.operations, app.state.finder, bool(logins), notice)

    def endpoint(handlers: Handlers) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            is_post = request.method == "POST"
            form = await request.form(max_files=0, max_fields=MAX_FIELDS) if is_post else None
            view = PageView(server, request, request.query_params if form is None else form)
            if logins is None:
                response = await _page(view, handlers)
            else:
                response = await _behind_login(view, handlers, access, logins)
            response.headers.update(HEADERS)
            return response

        return respond

    async def log_out(request: Request) -> Response:
        response = redirect()
        if logins is not None:
            try:
                await logins.end(request, response)
            except ModelError as error:
                message = f"this browser is logged out, but a copy of its cookie is not: {error}"
                page = await PageView(server, request, FormData()).render(
                    "error", 503, message=message
                )
                page.headers.update(HEADERS | {"Set-Cookie": response.headers["set-cookie"]})
                return page
        return response

    async def to_console(_: Request) -> Response:
        return redirect()

    app.mount(link("/static"), StaticFiles(packages=[(__package__, "static")]))
    app.add_route("/", to_console, include_in_schema=False)
    app.add_route(link("/logout"), log_out, ["POST"], include_in_schema=False)
    for path, handlers in PAGES.items():
        app.add_route(CONSOLE + path, endpoint(handlers), ["GET", "POST"], include_in_schema=False)


async def _behind_login(
    view: PageView, handlers: Handlers, access: Access, logins: Logins
) -> Response:
    """Shows the login in place of a page, at that page's own address.

    So no field says where to go next, and a form that was posted after its login had expired is
    carried through the new one.
    """
    request = view.request
    posted = view.fields.multi_items() if request.method == "POST" else []
    kept = [(name, value) for name, value in posted if name != KEY_FIELD]
    offers_key = len(kept) < len(posted)
    if not offers_key and await logins.is_logged_in(request):
        return await _page(view, handlers)
    if not offers_key or not access.is_admin_key(view.text(KEY_FIELD)):
        return await view.render("login", 401, kept=kept, is_wrong=offers_key)
    if kept:
        response = await _page(replace(view, fields=FormData(kept)), handlers)
    else:
        query = request.scope["query_string"].decode("latin-1")
        response = RedirectResponse(request.scope["path"] + (query and f"?{query}"), 303)
    logins.start(request, response)
    return response


async def _page(view: PageView, handlers: Handlers) -> Response:
    """Returns a page, or one that says why it can't be shown."""
    handler = handlers.act if view.request.method == "POST" else handlers.show
    try:
        return await (handler or _not_found)(view)
    except UnknownPlacementError as error:
        return await view.render("error", 404, message=error)
    except (ModelError, Unavailable) as error:
        return await view.render("error", 503, message=error)
    except MindrecError as error:
        return await view.render("error", 422, message=error)
    except ValidationError as error:
        return await view.render("error", 422, message=describe_faults(error.errors()))
