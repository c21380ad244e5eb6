"""One HTTP connection: uvicorn's, with two things that it lacks."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_SECONDS = 10.0
# Load balancers usually reuse a connection that has been idle for up to 60 seconds. If the server
# closed it first, the request that was just being sent on it would fail.
KEEP_ALIVE_SECONDS = 75


class Connection(HttpToolsProtocol):
    """An HTTP/1.1 connection that has a deadline for headers, and ignores offers to upgrade.

    Java's HttpClient and `curl --http2` offer h2c with their requests. The parser takes all that
    follows such headers for the other protocol, so the body would be lost.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._is_reading_headers = False
        self._timer = self.loop.call_later(KEEP_ALIVE_SECONDS, transport.close)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        # uvicorn starts a new cycle once a request's headers are complete.
        previous = self.cycle
        try:
            self._parse(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.send_400_response("Invalid HTTP request received.")
            return
        is_between_requests = previous is None or previous.response_complete
        if self.cycle is not previous:
            self._is_reading_headers = False
            self._timer.cancel()
        elif is_between_requests and not self._is_reading_headers:
            self._is_reading_headers = True
            self._timer.cancel()
            self._timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _parse(self, data: bytes) -> None:
        unread = memoryview(data)
        while True:
            try:
                return self.parser.feed_data(unread)
            except httptools.HttpParserUpgrade as upgrade:
                unread = unread[upgrade.args[0] :]
            self._parse_again_without_upgrade()

    def _parse_again_without_upgrade(self) -> None:
        """Gives a new parser the request so far, without the offer. CONNECT then fails again."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))
