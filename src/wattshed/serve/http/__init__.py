"""Strict HTTP/1.1, on callbacks because a task for each request doubles its cost.

server    listens, and gives each whole request to a handler
request   what a handler reads, and answers on
framing   where a request's body ends, and the limits
client    sends a request, and reads its response
sse       server-sent events
tls       a server's certificate
"""

from wattshed.model.errors import MissingExtraError

try:
    from wattshed.serve.http.framing import Limits
    from wattshed.serve.http.request import Request
    from wattshed.serve.http.server import Server, finish_unless, run, sleep_unless, stop_signal
except ModuleNotFoundError as error:
    raise MissingExtraError("serve", error.name or "httptools") from None

__all__ = ["Limits", "Request", "Server", "finish_unless", "run", "sleep_unless", "stop_signal"]
