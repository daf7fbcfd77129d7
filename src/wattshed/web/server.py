"""HTTP on loopback. Every user of the host can connect, so every request needs the token.

There is no cookie, since a browser would send it to every other port of the host too. Whoever
takes the port while we are stopped is sent the token, so for another user it opens only /metrics.
They can also leave a script in the owner's browser, under any name that it asked for. So jobs are
served only under a name that is new at each start, which the browser keeps from such a script.
"""

import errno
import gzip
import hmac
import os
import re
import secrets
import socket
import sys
import threading
from contextlib import ExitStack
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl

from wattshed.host.sockets import loopback_peer_uid
from wattshed.web.routes import Reply, Routes, refusal

HOST = "127.0.0.1"

# Any other name may be a site that has pointed itself at loopback. A tunnel changes the port.
_OWN_NAME = re.compile(r"(127\.0\.0\.1|(?:[0-9a-f]+\.)?localhost|\[::1\])(?::[0-9]{1,5})?")
_MOST_CONNECTIONS = 128
_GZIP_FROM_BYTES = 16 << 10
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_HEADERS_BY_STATUS = {
    HTTPStatus.UNAUTHORIZED: {
        "WWW-Authenticate": "Bearer",
        # The page asks without the token, to learn whether the browser can reach the new name.
        "Cross-Origin-Resource-Policy": "cross-origin",
    },
    HTTPStatus.METHOD_NOT_ALLOWED: {"Allow": "GET, HEAD"},
}


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _MOST_CONNECTIONS
    any_user = False

    def __init__(self, port: int, routes: Routes, token: str) -> None:
        self._ipv6_port = ExitStack()
        super().__init__((HOST, port), _Handler)
        self.routes = routes
        self.token = token
        self.name = f"{secrets.token_hex(8)}.localhost"
        self._free_connections = threading.Semaphore(_MOST_CONNECTIONS)

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.server_address[1]}/?token={self.token}"

    def server_bind(self) -> None:
        """Browsers try a name at ::1 first, so nobody else may have the port there."""
        super().server_bind()
        try:
            held = self._ipv6_port.enter_context(socket.socket(socket.AF_INET6))
            held.bind(("::1", self.server_address[1]))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # Any other means that this host has no ::1.
                raise

    def server_close(self) -> None:
        super().server_close()
        self._ipv6_port.close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._free_connections.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._free_connections.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # That is only a client that has gone.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 15
    error_content_type = "text/plain; charset=utf-8"
    error_message_format = "%(explain)s\n"

    def do_GET(self) -> None:
        body, content_type, status = self._reply()
        headers = _HEADERS | _HEADERS_BY_STATUS.get(status, {})
        if len(body) >= _GZIP_FROM_BYTES and "gzip" in self.headers.get("Accept-Encoding", ""):
            body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
        headers["Content-Security-Policy"] = self.server.routes.document.policy
        headers |= {"Content-Type": content_type, "Content-Length": str(len(body))}
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_GET

    def version_string(self) -> str:
        return "wattshed"

    def log_message(self, format: str, *args: Any) -> None:
        """A request's line holds the token."""

    def _reply(self) -> Reply:
        path, _, query_text = self.path.partition("?")
        query = dict(parse_qsl(query_text, keep_blank_values=True))
        if not (host := _OWN_NAME.fullmatch(",".join(self.headers.get_all("Host", ())).lower())):
            return refusal(HTTPStatus.FORBIDDEN, f"Ask for this page as localhost or {HOST}.")
        scheme, _, bearer = self.headers.get("Authorization", "").partition(" ")
        given = bearer.strip() if scheme.lower() == "bearer" else query.get("token", "")
        if not hmac.compare_digest(given.encode(errors="replace"), self.server.token.encode()):
            message = "This needs the token. Open the whole address that wattshed web printed."
            return refusal(HTTPStatus.UNAUTHORIZED, message)
        if self.command not in ("GET", "HEAD"):
            return refusal(HTTPStatus.METHOD_NOT_ALLOWED, "This server changes nothing.")
        if path == "/metrics" or self.server.any_user:
            return self.server.routes.answer(path, query)
        if loopback_peer_uid(self.connection) not in (0, os.geteuid()):
            message = (
                "This page is for the user who started wattshed web. A proxy needs --any-user."
            )
            return refusal(HTTPStatus.FORBIDDEN, message)
        if host[1] != self.server.name:
            return self.server.routes.send_to(self.server.name, path)
        return self.server.routes.answer(path, query)
