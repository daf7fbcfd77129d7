"""The listening socket, the clock of its connections, and the loop that runs them."""

import asyncio
import contextlib
import os
import resource
import signal
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from wattshed.model.errors import WattshedError
from wattshed.serve.http.connection import Connection
from wattshed.serve.http.framing import Limits
from wattshed.serve.http.request import Request

T = TypeVar("T")
_WANTED_FILES = 65536


class Server:
    """`screen` sees each request before its body is read, and may raise `RefusalError`."""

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
        self.connections: set[Connection] = set()
        self.refused: Counter[int] = Counter()  # by status, of what never reached the handler
        self.held_bytes = 0
        self.draining = False
        self.now = 0.0  # One coarse clock for all timeouts is cheaper than a timer for each.
        self._tick_s = min(1.0, limits.head_s / 4, limits.stall_s / 4, limits.idle_s / 4)
        self._listener: asyncio.Server | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def listen(self, host: str, port: int) -> int:
        """Start serving, and return the port, which the system picks if it is given as 0."""
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                lambda: Connection(self), host, port, backlog=4096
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
                    connection.wind_down()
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


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run on uvloop, with more than the 1,024 descriptors that a shell usually allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_FILES)), hard))
    return uvloop.run(main)


def stop_signal() -> asyncio.Event:
    """An event that TERM, INT and HUP set from now on. Call it on the main thread."""
    event = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event
