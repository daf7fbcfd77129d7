"""The listening socket, and each client's connection: its requests one at a time, within limits."""

import asyncio
import fcntl
import os
import re
import resource
import signal
import ssl
import termios
import traceback
from array import array
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from math import inf
from typing import Any, TypeVar, cast

import uvloop

from wattshed.host.inheritance import allow_many_files
from wattshed.model.errors import WattshedError
from wattshed.model.units import format_size
from wattshed.serve.http.framing import CHUNKED, ChunkedBody, Limits, RefusalError, body_length
from wattshed.serve.http.request import RETRY, Request

T = TypeVar("T")

_IDLE, _HEAD, _BODY, _BUSY, _SWITCHED, _CLOSING = range(6)
_BLANK_LINES = re.compile(rb"(?:\r\n)++")
_LINGER_S = 5
_STEPS_IN_A_TURN = 16  # so that a flood of pipelined requests holds up no other client
_WRITE_BUFFER_BYTES = 256 << 10
_REFUSAL_HEADERS = {401: b"www-authenticate: Bearer\r\n", 503: RETRY}


class Server:
    """`handler` gets each whole request that is within the limits. It must not block, and if it
    raises the answer is 500. `screen` sees a request before its body, and may raise `RefusalError`.
    """

    def __init__(
        self,
        handler: Callable[[Request], None],
        limits: Limits | None = None,
        screen: Callable[[Request], None] | None = None,
    ) -> None:
        self.handler = handler
        self.screen = screen
        limits = limits or Limits()
        # A proxy needs a second descriptor for each connection.
        most = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 128, 2) // 2
        self.limits = limits._replace(max_connections=min(limits.max_connections, most))
        self.connections: set[ServerConnection] = set()
        self.refused: Counter[int] = Counter()  # by status, of what never reached the handler
        self.held_bytes = 0
        self.draining = False
        self.now = 0.0  # One coarse clock for all timeouts is cheaper than a timer for each.
        self._tick_s = min(1.0, limits.head_s / 4, limits.stall_s / 4, limits.idle_s / 4)
        self._listener: asyncio.Server | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> int:
        """Start serving, and return the port, which the system picks if it is given as 0."""
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                lambda: ServerConnection(self),
                host,
                port,
                backlog=4096,
                ssl=tls,
                ssl_handshake_timeout=self.limits.head_s if tls else None,
            )
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise WattshedError(f"cannot listen on {host}:{port}: {cause}.") from None
        self._tick()
        return int(self._listener.sockets[0].getsockname()[1])

    async def drain(self, grace_s: float) -> None:
        """Take no more connections, give running requests this long to end, and cut the rest."""
        loop = asyncio.get_running_loop()
        self.draining = True
        if self._listener is not None:
            self._listener.close()
        deadline = loop.time() + grace_s
        try:
            while self.connections and loop.time() < deadline:
                for connection in list(self.connections):
                    connection.close_when_idle()
                await asyncio.sleep(0.02)
        finally:
            for connection in list(self.connections):
                connection.transport.abort()
            if self._timer is not None:
                self._timer.cancel()
        await asyncio.sleep(0)

    def _tick(self) -> None:
        loop = asyncio.get_running_loop()
        self.now = loop.time()
        self._timer = loop.call_later(self._tick_s, self._tick)
        for connection in list(self.connections):
            connection.check_time(self.now)


class ServerConnection(asyncio.Protocol):
    transport: asyncio.Transport
    _on_data: Callable[[bytes], None]  # once it has switched protocols

    def __init__(self, server: Server) -> None:
        self._server = server
        self._limits = server.limits
        self._state = _IDLE
        self._request: Request | None = None
        self._unread = b""
        self._parts: list[bytes] = []
        self._chunked: ChunkedBody | None = None
        self._left = 0
        self._held_bytes = 0
        self._deadline = server.now + server.limits.idle_s
        self._unsent_bytes = 0
        self._send_deadline = inf
        self._reading = False  # whether `_read` is on the stack
        self._paused = False
        self._behind = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self.transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)
        self._server.connections.add(self)
        if len(self._server.connections) > self._limits.max_connections:
            self._refuse(RefusalError(503, "There are too many connections."))

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._state = _CLOSING
        self._abandon()

    def eof_received(self) -> None:
        """A client that stops sending has left, as nginx also takes it."""
        self._state = _CLOSING
        self._abandon()

    def pause_writing(self) -> None:
        self._set_behind(True)

    def resume_writing(self) -> None:
        self._send_deadline = inf
        self._set_behind(False)
        self._read_later()

    def data_received(self, data: bytes) -> None:
        if self._state > _BUSY:
            if self._state == _SWITCHED:
                self._on_data(data)
            return
        if self._unread:
            data, self._unread = self._unread + data, b""
        self._read(data)

    def answered(self, keep_alive: bool) -> None:
        self._release_body()
        if self._state == _CLOSING:
            return
        if not keep_alive:
            self.close()
            return
        self._state = _IDLE
        self._deadline = self._server.now + self._limits.idle_s
        if self._unread:
            self._read_later()

    def switch(self, on_data: Callable[[bytes], None]) -> None:
        self._state, self._on_data = _SWITCHED, on_data
        self.set_paused(False)
        unread, self._unread = self._unread, b""
        on_data(unread)

    def set_paused(self, paused: bool) -> None:
        if paused != self._paused and not self.transport.is_closing():
            self._paused = paused
            (self.transport.pause_reading if paused else self.transport.resume_reading)()

    def close_when_idle(self) -> None:
        """End now if there is no request, and otherwise after it."""
        if self._request is not None:
            self._request.keep_alive = False
        elif self._state == _IDLE:
            self._state = _CLOSING
            self.transport.close()

    def close(self) -> None:
        """Stop sending, but read on a while: closing on unread bytes would destroy the answer."""
        self._state = _CLOSING
        self._unread = b""
        self._deadline = self._server.now + _LINGER_S
        if not self.transport.is_closing():
            self.set_paused(False)
            # TLS cannot close one way, but its own goodbye reads on until the client's.
            self.transport.write_eof() if self.transport.can_write_eof() else self.transport.close()

    def check_time(self, now: float) -> None:
        if unsent := self.transport.get_write_buffer_size():
            unsent += self._bytes_in_kernel()
            credit_s = max(self._unsent_bytes - unsent, 0) / self._limits.least_bytes_per_s
            self._send_deadline = min(self._send_deadline + credit_s, now + self._limits.stall_s)
        else:
            self._send_deadline = inf
        self._unsent_bytes = unsent
        if now > self._send_deadline:
            self.transport.abort()
        elif now > self._deadline and self._state in (_HEAD, _BODY):
            self._refuse(RefusalError(408, "The request was sent too slowly."))
        elif now > self._deadline and not unsent:
            self.transport.close()

    def _bytes_in_kernel(self) -> int:
        """The kernel holds megabytes, and asks for more only when a third of them have gone."""
        count = array("i", [0])
        if (connection := self.transport.get_extra_info("socket")) is not None:
            with suppress(OSError, ValueError):  # It has just been closed.
                fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, count)
        return count[0]

    def _read_later(self) -> None:
        # On a later turn, so that the handler is not re-entered from its own answer.
        if self._unread and not self._reading:
            asyncio.get_running_loop().call_soon(self.data_received, b"")

    def _read(self, data: bytes) -> None:
        self._reading = True
        steps = 0
        try:
            while data and self._state < _BUSY and not (self._behind and self._state == _IDLE):
                if (steps := steps + 1) > _STEPS_IN_A_TURN:
                    asyncio.get_running_loop().call_soon(self.data_received, b"")
                    break
                if self._state == _BODY:
                    data = self._read_body(data)
                elif (rest := self._read_head(data)) is None:
                    break
                else:
                    data = rest
        except RefusalError as refusal:
            self._refuse(refusal)
        self._reading = False
        if data and self._state != _CLOSING:
            self._unread = data
        if len(self._unread) > self._limits.max_head_bytes:
            self.set_paused(True)
        elif self._paused:
            self.set_paused(False)

    def _read_head(self, data: bytes) -> bytes | None:
        """What follows the head, or None if it is not all here."""
        limits = self._limits
        # Old clients end a body with an extra line.
        if data[0] == 13 and (blank := _BLANK_LINES.match(data)):
            return data[blank.end() :]
        end = data.find(b"\r\n\r\n", 0, limits.max_head_bytes) + 4
        if end < 4:
            self._await_head(data)
            return None
        request = self._request = Request(self)
        request.parse(data[:end])
        length = body_length(request.headers, request.old_version, limits.max_body_bytes)
        if self._server.draining:
            request.keep_alive = False
        if self._server.screen is not None:
            self._server.screen(request)
        if 0 <= length <= len(data) - end:
            self._hold(length)
            self._hand_over(request, data[end : end + length])
            return data[end + length :]
        self._state, self._left = _BODY, length
        self._deadline = self._server.now + limits.stall_s
        self._chunked = ChunkedBody(limits.max_body_bytes) if length == CHUNKED else None
        if request.headers.get(b"expect", b"").lower() == b"100-continue":
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return data[end:]

    def _await_head(self, data: bytes) -> None:
        if len(data) >= self._limits.max_head_bytes:
            size = format_size(self._limits.max_head_bytes)
            raise RefusalError(431, f"The headers are larger than the limit of {size}.")
        if not (data[:1].isupper() or data == b"\r") or b"\n\n" in data:
            raise RefusalError(400, "The request is not plain HTTP with CRLF line endings.")
        if self._state == _IDLE:
            self._state = _HEAD
            self._deadline = self._server.now + self._limits.head_s

    def _read_body(self, data: bytes) -> bytes:
        assert self._request is not None
        limits = self._limits
        credit_s = len(data) / limits.least_bytes_per_s
        self._deadline = min(self._deadline + credit_s, self._server.now + limits.stall_s)
        if self._chunked is not None:
            before = len(self._chunked.body)
            rest = self._chunked.feed(data)
            self._hold(len(self._chunked.body) - before)
            if rest is not None:
                body, self._chunked = bytes(self._chunked.body), None
                self._hand_over(self._request, body)
            return rest or b""
        part = data[: self._left]
        self._hold(len(part))
        self._parts.append(part)
        self._left -= len(part)
        if not self._left:
            body, self._parts = b"".join(self._parts), []
            self._hand_over(self._request, body)
        return data[len(part) :]

    def _hold(self, count: int) -> None:
        self._held_bytes += count
        self._server.held_bytes += count
        if count and self._server.held_bytes > self._limits.max_held_bytes:
            raise RefusalError(503, "Too many large requests are waiting.")

    def _release_body(self) -> None:
        self._server.held_bytes -= self._held_bytes
        self._held_bytes = 0
        self._request = self._chunked = None
        if self._parts:
            self._parts = []

    def _hand_over(self, request: Request, body: bytes) -> None:
        request.body = body
        self._state, self._deadline = _BUSY, inf
        try:
            self._server.handler(request)
        except Exception:
            traceback.print_exc()
            request.fail(500, "The server failed on this request.")

    def _refuse(self, refusal: RefusalError) -> None:
        request = self._request or Request(self)
        request.keep_alive = False
        self._server.refused[refusal.status] += 1
        request.fail(refusal.status, str(refusal), _REFUSAL_HEADERS.get(refusal.status, b""))

    def _abandon(self) -> None:
        request = self._request
        self._release_body()
        self._unread = b""
        if request is not None:
            request.gone = True
            on_gone = request.on_gone
            request.on_gone = request.on_pressure = None
            if on_gone is not None:
                on_gone()

    def _set_behind(self, behind: bool) -> None:
        self._behind = behind
        if self._request is not None and self._request.on_pressure is not None:
            self._request.on_pressure(behind)


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run on uvloop, with room for many connections."""
    allow_many_files()
    return uvloop.run(main)


def stop_signal() -> asyncio.Event:
    """An event that TERM, INT and HUP set from now on. Call it on the main thread."""
    event = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event


async def sleep_unless(event: asyncio.Event, seconds: float) -> None:
    """It ends early once the event is set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def finish_unless(stop: asyncio.Event, work: Coroutine[Any, Any, object]) -> bool:
    """Run `work`, and cancel it if `stop` is set first. Returns whether it finished."""
    working, stopping = asyncio.create_task(work), asyncio.create_task(stop.wait())
    await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    working.cancel()
    with suppress(asyncio.CancelledError):
        await working
    return not working.cancelled()
