"""What every page works with: the server's parts, the request's fields, and the templates."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode
from zoneinfo import ZoneInfo

import jinja2
from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from mindrec.console import wording
from mindrec.console.times import known_zones, zone_named
from mindrec.questions.finding import ItemCard
from mindrec.serving.access import CONSOLE
from mindrec.serving.inquiries import Finder
from mindrec.serving.operations import Operations
from mindrec.serving.service import Service

ZONE_COOKIE = "mindrec_zone"  # which the pages' script sets to the browser's time zone
FormFields = ImmutableMultiDict[str, Any]


class ServerParts(NamedTuple):
    """What the API's routes call too. Every page shows the `notice`, if there is one."""

    service: Service
    operations: Operations
    finder: Finder
    has_login: bool
    notice: str | None = None


def link(path: str = "", **query: Any) -> str:
    """Returns the address of a page. A list gives a field several times, and an empty one none."""
    fields = urlencode({name: value for name, value in query.items() if value}, doseq=True)
    return f"{CONSOLE}{path}{'?' if fields else ''}{fields}"


def redirect(path: str = "", **query: Any) -> Response:
    """Sends the browser on to a page of the console, so that a reload posts nothing again."""
    return RedirectResponse(link(path, **query), 303)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(link=link, known_zones=known_zones)
_TEMPLATES.filters.update(wording.FILTERS)


@dataclass(frozen=True)
class PageView:
    """One request for a page. `fields` are those of its form, or else of its address."""

    server: ServerParts
    request: Request
    fields: FormFields

    @property
    def zone(self) -> ZoneInfo:
        """The reader's time zone, or UTC until the browser has named it."""
        return zone_named(unquote(self.request.cookies.get(ZONE_COOKIE, "")))

    def text(self, name: str) -> str:
        """Returns a field without the spaces around it, or "" if it is absent."""
        return str(self.fields.get(name, "")).strip()

    def whole(self, name: str) -> int:
        """Returns a hidden field's whole number. Anything else gives -1, which nothing matches."""
        text = self.text(name)
        return int(text) if text.isdecimal() and len(text) < 10 else -1

    async def cards(self, ids: Iterable[Any]) -> dict[str, ItemCard]:
        """Returns the cards of some items, by the text of their ids."""
        texts = list(dict.fromkeys(map(str, ids)))
        return dict(zip(texts, await self.server.finder.cards(texts), strict=True))

    async def render(self, template: str, status: int = 200, /, **values: Any) -> Response:
        """Returns a template's page. It is rendered in a thread, since lists wait on the loop."""
        shared = {"server": self.server, "zone": self.zone, "path": self.request.url.path}

        def render() -> bytes:
            page = _TEMPLATES.get_template(f"{template}.html.jinja").render(shared | values)
            return page.encode(errors="replace")

        return HTMLResponse(await asyncio.to_thread(render), status)
