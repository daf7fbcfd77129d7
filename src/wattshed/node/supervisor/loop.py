"""A supervisor's event loop."""

import math
import os
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress

_READ_BYTES = 1 << 16
_LONGEST_POLL_S = 5.0


class Loop:
    def __init__(self) -> None:
        # Called before each poll. One that must be called again soon returns within how long.
        self.before_poll: list[Callable[[], float | None]] = []
        self._selector = selectors.DefaultSelector()
        woken, self.wakeup_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(woken, lambda: os.read(woken, _READ_BYTES))

    def watch(self, source: socket.socket | int, callback: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, callback)

    def ignore(self, source: socket.socket | int) -> None:
        self._selector.unregister(source)

    def watch_if(self, wanted: bool, source: int, callback: Callable[[], object]) -> None:
        if wanted != (source in self._selector.get_map()):
            self.watch(source, callback) if wanted else self.ignore(source)

    def run_until(self, condition: Callable[[], object], timeout_s: float = math.inf) -> None:
        until_s = time.monotonic() + timeout_s
        while not condition() and (left_s := until_s - time.monotonic()) > 0:
            due_s = [each for callback in self.before_poll if (each := callback()) is not None]
            for key, _ in self._selector.select(min(left_s, _LONGEST_POLL_S, *due_s)):
                key.data()

    def wake(self, *_: object) -> None:
        """Wake the loop, from any thread."""
        with suppress(BlockingIOError):
            os.write(self.wakeup_fd, b"\0")
