"""One request, and the ways to answer it."""

import asyncio
import hmac
import json
from collections.abc import Callable
from http import HTTPStatus
from typing import Protocol

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from wattshed.serve.http.framing import JOIN_UP_TO_BYTES, RefusalError

JSON = b"application/json"
RETRY = b"retry-after: 1\r\n"  # the header that goes with a 503
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {n: b"HTTP/1.1 %d %s\r\n" % (n, _PHRASES.get(n, b"")) for n in range(1000)}


class Peer(Protocol):
    """The connection that a request came on."""

    transport: asyncio.Transport

    def answered(self, keep_alive: bool) -> None: ...
    def switch(self, on_data: Callable[[bytes], None]) -> None: ...
    def set_paused(self, paused: bool) -> None: ...


class Request:
    """It is answered once, on the loop's thread: by `respond` or `fail`, or by `begin`, `write`
    and `end`. If the client leaves first, `on_gone` is called, and answering does nothing.

    Header names are in lower case, and repeats are joined with commas.
    Extra response `headers` are whole lines, each ending in CRLF, and are sent as they are.
    """

    method = b""
    target = b""  # the path with its query, not unescaped
    path = b""
    body = b""
    keep_alive = False
    old_version = False  # HTTP/1.0
    begun = False  # whether the status has been given
    switched = False  # whether the connection now carries another protocol
    ended = False
    gone = False
    on_gone: Callable[[], None] | None = None
    on_pressure: Callable[[bool], None] | None = None  # true while the client is behind
    _chunked = False
    _bodiless = False

    def __init__(self, peer: Peer) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.peer = peer

    def parse(self, head: bytes) -> None:
        # Only the head goes to the parser, which cannot stop between pipelined requests, and
        # which skips the body of any request that offers an upgrade, as `curl --http2` does.
        parser = HttpRequestParser(self)
        try:
            parser.feed_data(head)
        except HttpParserUpgrade:
            pass
        except HttpParserError as error:
            raise RefusalError(400, f"The request is malformed: {error}.") from None
        self.method = parser.get_method()
        self.path = self.target.partition(b"?")[0]
        line = head[: head.index(b"\r")]
        version = line[-9:]
        if version == b" HTTP/1.0":
            self.old_version = True
        elif version != b" HTTP/1.1":
            raise RefusalError(505, "Only HTTP/1.1 and 1.0 are spoken here, so not gRPC.")
        elif b"," in self.headers.get(b"host", b","):
            raise RefusalError(400, "The request needs one Host header.")
        if self.path[:1] != b"/" or len(line) != len(self.method) + len(self.target) + 10:
            raise RefusalError(400, "The request's first line must be METHOD /PATH HTTP/1.1.")
        wish = self.headers.get(b"connection", b"").lower()
        self.keep_alive = not self.old_version and not (wish and b"close" in wish)

    def on_url(self, target: bytes) -> None:
        self.target += target

    def on_header(self, name: bytes, value: bytes) -> None:
        name, value = name.lower(), value.rstrip()
        headers = self.headers
        headers[name] = b"%s, %s" % (headers[name], value) if name in headers else value

    def respond(
        self, status: int, body: bytes = b"", content_type: bytes = JSON, headers: bytes = b""
    ) -> None:
        self.begin(status, b"content-type: %s\r\n%s" % (content_type, headers), len(body), body)
        self.end()

    def fail(self, status: int, message: str, headers: bytes = b"") -> None:
        """Answer with an error in the shape that the route's clients expect."""
        if self.begun:
            self.abort()
        else:
            self.respond(status, error_body(self.path, status, message), JSON, headers)

    def begin(
        self, status: int, headers: bytes, length: int | None = None, first: bytes = b""
    ) -> None:
        """Send the status, the headers and the `first` of the body. With no length, it streams."""
        if self.begun or self.gone:
            return
        self.begun = True
        if status in (204, 304):
            self._bodiless, framing = True, b""
        elif length is not None:
            framing = b"content-length: %d\r\n" % length
        elif self.old_version:
            framing = b""
        else:
            self._chunked, framing = True, b"transfer-encoding: chunked\r\n"
        if not self.keep_alive:
            framing += b"connection: close\r\n"
        if self._bodiless or self.method == b"HEAD":
            self._bodiless, self._chunked, first = True, False, b""
        if self._chunked and first:
            first = b"%x\r\n%s\r\n" % (len(first), first)
        transport = self.peer.transport
        if transport.is_closing():
            return
        if len(first) <= JOIN_UP_TO_BYTES:
            transport.write(b"%s%s%s\r\n%s" % (_STATUS_LINES[status], headers, framing, first))
        else:
            transport.writelines((_STATUS_LINES[status], headers, framing, b"\r\n", first))

    def switch(self, headers: bytes, on_data: Callable[[bytes], None]) -> None:
        """Answer 101. What the client sends then goes to `on_data`, and `write` adds no framing."""
        self.begun, self.switched, self.keep_alive = True, True, False
        self.write(b"%s%s\r\n" % (_STATUS_LINES[101], headers))
        self.peer.switch(on_data)

    def write(self, data: bytes) -> None:
        transport = self.peer.transport
        if data and not (self.ended or self._bodiless or transport.is_closing()):
            transport.write(b"%x\r\n%s\r\n" % (len(data), data) if self._chunked else data)

    def end(self) -> None:
        if self.ended or self.gone:
            return
        self.ended = True
        self.on_gone = self.on_pressure = None
        if self._chunked and not self.peer.transport.is_closing():
            self.peer.transport.write(b"0\r\n\r\n")
        self.peer.answered(self.keep_alive)

    def abort(self) -> None:
        """End a response that has begun so that the client can tell that it is incomplete."""
        self.keep_alive = self._chunked = False
        self.end()


def error_body(path: bytes, status: int, message: str) -> bytes:
    """The Open Inference Protocol's error under /v2, and OpenAI's anywhere else."""
    if path == b"/v2" or path.startswith(b"/v2/"):
        return json.dumps({"error": message}).encode()
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return json.dumps({"error": {"message": message, "type": kind, "code": status}}).encode()


def require_key(key: bytes, request: Request) -> None:
    scheme, _, given = request.headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), key):
        raise RefusalError(401, "This needs the API key, as Authorization: Bearer KEY.")
