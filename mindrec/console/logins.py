"""The console's login: a signed cookie, which any server with the same admin key accepts."""

import asyncio
import hashlib
import secrets
import time

from itsdangerous import BadData, TimestampSigner
from starlette.requests import Request
from starlette.responses import Response

from mindrec.serving.access import CONSOLE
from mindrec.storage.database import StoreError
from mindrec.storage.store import Store

COOKIE = "mindrec_login"
LOGIN_SECONDS = 12 * 3600


class Logins:
    """Starts, checks and ends logins. The cookie holds a random name, and its signature.

    A logout is written to the store, so that a copy of the cookie stops working on every server.
    """

    def __init__(self, admin_key: str, store: Store) -> None:
        self._signer = TimestampSigner(admin_key, salt=COOKIE, digest_method=hashlib.sha256)
        self._store = store

    def start(self, request: Request, response: Response) -> None:
        """Gives the response the cookie of a new login."""
        # Behind a proxy, only the browser knows that it speaks TLS. It names its page in each post.
        is_tls = request.headers.get("origin", "").startswith("https://")
        cookie = self._signer.sign(secrets.token_hex(16)).decode()
        response.set_cookie(
            COOKIE, cookie, LOGIN_SECONDS, path=CONSOLE, secure=is_tls, httponly=True
        )

    async def is_logged_in(self, request: Request) -> bool:
        """Says whether a request has the cookie of a login that has neither expired nor ended."""
        login = self._login_of(request)
        try:
            return bool(login) and not await asyncio.to_thread(self._store.is_logged_out, login)
        except StoreError:
            return True  # by its signature, since the console is most needed when things fail

    async def end(self, request: Request, response: Response) -> None:
        """Ends the request's login, and has the response delete its cookie."""
        response.delete_cookie(COOKIE, CONSOLE)
        if login := self._login_of(request):
            await asyncio.to_thread(self._store.log_out, login, time.time() + LOGIN_SECONDS)

    def _login_of(self, request: Request) -> str:
        try:
            return self._signer.unsign(request.cookies.get(COOKIE, ""), LOGIN_SECONDS).decode()
        except BadData:
            return ""
