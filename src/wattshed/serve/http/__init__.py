"""A small, strict HTTP/1.1 server, on callbacks because a task for each request doubles its cost.

    def handle(request: Request) -> None:
        if request.path == b"/hello":
            request.respond(200, b'{"hello": 1}')
        else:
            request.fail(404, "There is no such route.")

    async def main() -> None:
        server = Server(handle, Limits(max_body_bytes=1 << 20))
        port = await server.listen("127.0.0.1", 0)
        await stop_signal().wait()
        await server.drain(30)

    run(main())

A handler gets a whole request, body included, and must not block. It answers once, then or later
and on the loop's thread: with `respond` or `fail`, or with `begin`, `write` and `end`. When the
client leaves first, `request.gone` turns true, `request.on_gone` is called, and answering does
nothing. A handler that raises gives 500. Requests that are malformed, ambiguous, too large or too
slow never reach it.
"""

from wattshed.model.errors import MissingExtraError

try:
    from wattshed.serve.http.framing import Limits
    from wattshed.serve.http.request import JSON, Request
    from wattshed.serve.http.server import Server, run, stop_signal
except ModuleNotFoundError as error:
    raise MissingExtraError("serve", error.name or "httptools") from None

__all__ = ["JSON", "Limits", "Request", "Server", "run", "stop_signal"]
