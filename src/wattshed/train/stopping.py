"""SIGTERM and Ctrl-C, put off until the end of a round so that a checkpoint can be exact."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_WORKER_GRACE_S = 60


class Stopper:
    def __init__(self) -> None:
        self.received: int | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Only the main thread can handle signals.
            return
        before = {number: signal.signal(number, self._note) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:  # Asked twice: do not wait for the round.
            self.received = None
            raise KeyboardInterrupt
        self.received = number

    def stop(self) -> NoReturn:
        """End as the signal would have. Status 0 would tell the queue that the job had finished."""
        received, self.received = self.received, None
        if received == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)


def outlast_signals() -> None:
    """In a loader's worker: stay until the trainer has saved.

    A queue or a terminal signals every process of a job, and PyTorch turns a worker's death into an
    exception at whatever line the trainer has reached.
    """

    def leave_later(*_: object) -> None:
        timer = threading.Timer(_WORKER_GRACE_S, os._exit, [0])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, leave_later)
