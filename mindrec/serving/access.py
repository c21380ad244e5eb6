"""Who may use which route: the site's key, the admin's key, and requests from other sites."""

import hmac
import ipaddress
import os
from dataclasses import dataclass
from typing import NamedTuple

from starlette.types import Scope

from mindrec.errors import ConfigError

API_KEY = "MINDREC_API_KEY"
ADMIN_KEY = "MINDREC_ADMIN_KEY"
ROUTES_WITHOUT_KEY = ("/health", "/ready", "/docs", "/openapi.json")
PAGE_ASSETS = "/docs/assets"  # the API page's scripts and styles, which need no key either
CONSOLE = "/console"  # whose pages ask for the admin's key themselves, with a login
ADMIN_ROUTES = ("/versions", "/rollback", "/set-aside", "/set-aside/release", "/set-aside/drop")
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")

_Headers = dict[bytes, bytes]


class Refusal(NamedTuple):
    """The status and the message with which a request is turned away."""

    status: int
    detail: str


@dataclass(frozen=True)
class Access:
    """A server's keys.

    The site's key asks for lists and reports events and items. The admin's does that too, and it
    alone opens the console, changes placements, rolls back and decides on set-aside events.

    Attributes:
        is_guarded: Something else guards the port, so the site's routes take any host name.
    """

    api_key: str | None = None
    admin_key: str | None = None
    is_guarded: bool = False

    @classmethod
    def from_environment(cls, *, is_guarded: bool, has_admin_routes: bool) -> "Access":
        """Reads the keys, and refuses a choice that leaves a door open or shut by accident."""
        access = cls(_key_in(API_KEY), _key_in(ADMIN_KEY), is_guarded)
        if is_guarded and access.api_key is not None:
            raise ConfigError(f"{API_KEY} is set: unset it, or leave out --no-key")
        if has_admin_routes and access.api_key is not None and access.admin_key is None:
            raise ConfigError(
                f"--console and --set-placements need a key of their own, since {API_KEY} is "
                f"also in your site's code: set {ADMIN_KEY} to another long random text"
            )
        return access

    def is_admin_key(self, offered: str) -> bool:
        """Says whether a text that someone typed is the admin's key."""
        return _is_key(offered.strip().encode(errors="replace"), self.admin_key)

    def refusal(self, scope: Scope) -> Refusal | None:
        """Returns why a request may not pass, or None if it may."""
        path = scope["path"]
        if path in ROUTES_WITHOUT_KEY or path.startswith(f"{PAGE_ASSETS}/"):
            return None
        is_page = path in ("/", CONSOLE) or path.startswith(f"{CONSOLE}/")
        is_change = path.startswith("/placements/") and scope["method"] not in _SAFE_METHODS
        if is_page or is_change or path in ADMIN_ROUTES:
            return self._refusal_of_admin(scope, has_login=is_page)
        return self.refusal_of_site(scope)

    def refusal_of_site(self, scope: Scope) -> Refusal | None:
        """Does what `refusal` does, as for a route that takes the site's key."""
        headers = dict(scope["headers"])
        offered = _offered_key(headers)
        if _is_key(offered, self.api_key) or _is_key(offered, self.admin_key):
            return None  # no page of another site can make a browser add a key
        if self.api_key is not None:
            return Refusal(401, "send the API key as X-API-Key, or as Authorization: Bearer KEY")
        if not self.is_guarded:
            advice = f"set {API_KEY}, or pass --no-key if a proxy guards the server"
            return _foreign_host(headers, advice) or _cross_site(scope["method"], headers)
        # A browser sends JSON to another site only if that agrees, as a proxy in front may.
        is_json = headers.get(b"content-type", b"").startswith(b"application/json")
        return None if is_json else _cross_site(scope["method"], headers)

    def _refusal_of_admin(self, scope: Scope, *, has_login: bool) -> Refusal | None:
        headers = dict(scope["headers"])
        if self.api_key is None and self.admin_key is None:
            foreign = _foreign_host(headers, f"set {ADMIN_KEY}")
            return foreign or _cross_site(scope["method"], headers)
        if has_login:
            return _cross_site(scope["method"], headers)
        offered = _offered_key(headers)
        if _is_key(offered, self.admin_key):
            return None
        status = 403 if _is_key(offered, self.api_key) else 401
        return Refusal(status, f"this needs the key in {ADMIN_KEY}, sent as X-API-Key")


def _key_in(variable: str) -> str | None:
    key = os.environ.get(variable)
    if key is not None and not key.strip():
        raise ConfigError(f"{variable} is empty: give it a value, or unset it")
    return key and key.strip()


def _offered_key(headers: _Headers) -> bytes:
    _, _, bearer_token = headers.get(b"authorization", b"").partition(b" ")
    return headers.get(b"x-api-key") or bearer_token


def _is_key(offered: bytes, key: str | None) -> bool:
    return key is not None and hmac.compare_digest(offered, key.encode())


def _foreign_host(headers: _Headers, advice: str) -> Refusal | None:
    """Refuses a name that a stranger could own and point at this machine (DNS rebinding).

    A browser would take this server for a part of the stranger's site.
    """
    host = headers.get(b"host", b"").decode("latin-1").lower()
    name = host.partition(":")[0]
    if host.startswith("[") or "." not in name or name.endswith(".localhost"):
        return None
    try:
        ipaddress.IPv4Address(name)
    except ValueError:
        detail = "without a key, this answers only at an IP address or a name such as localhost"
        return Refusal(403, f"{detail}, and not at {name!r:.80}: {advice}")
    return None


def _cross_site(method: str, headers: _Headers) -> Refusal | None:
    """Refuses a change that a page of another origin has made a browser ask for.

    Browsers say so in Sec-Fetch-Site, but only over TLS and on loopback. Elsewhere they give the
    page's Origin. A request with neither comes from no browser.
    """
    if method in _SAFE_METHODS:
        return None
    if (site := headers.get(b"sec-fetch-site")) is not None:
        is_own = site in (b"same-origin", b"none")
    elif (origin := headers.get(b"origin")) is not None:
        hosts = headers.get(b"host"), headers.get(b"x-forwarded-host")
        is_own = origin.partition(b"://")[2] in hosts
    else:
        return None
    if is_own:
        return None
    return Refusal(
        403,
        "this request comes from a page of another site, so nothing was done. "
        "If it doesn't, have the proxy pass the Host header on",
    )
