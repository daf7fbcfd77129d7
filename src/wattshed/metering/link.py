"""The meter's client. It loads no vendor library, so a card that hangs cannot take it along."""

import os
import socket
import time
from contextlib import suppress
from subprocess import CalledProcessError

import msgspec

from wattshed.host import sockets
from wattshed.host.files import try_lock
from wattshed.host.messages import receive_message
from wattshed.host.programs import open_log, python_command, start_detached
from wattshed.model.measurements.readings import Reading

SOCKET_NAME = "meter.sock"
# A request is one of these bytes, and its answer is a `Reading`.
LATEST, FRESH = b"l", b"f"

_FIRST_PAUSE_S = 0.005
# Built once, before supervisors are forked.
_READING = msgspec.msgpack.Decoder(Reading)


class MeterLink:
    """A connection to the meter of `folder`, which lives for as long as any link is open.

    It connects at the first `read`, and starts the meter whenever it finds none. One thread at a
    time may use it.
    """

    def __init__(self, folder: str) -> None:
        self._folder = os.path.abspath(folder)
        self._connection: socket.socket | None = None

    def read(self, fresh: bool = False, timeout_s: float = 10.0) -> Reading | None:
        """The latest reading, at most a second old, or with `fresh` one taken now.

        None if the meter does not answer in time.
        """
        deadline_s = time.monotonic() + timeout_s
        pause_s = _FIRST_PAUSE_S
        while (left_s := deadline_s - time.monotonic()) > 0:
            try:
                self._connection = connection = self._connection or self._connect(left_s)
                connection.sendall(FRESH if fresh else LATEST, socket.MSG_NOSIGNAL)
                return _READING.decode(receive_message(connection, left_s))
            except (OSError, EOFError, msgspec.DecodeError):
                self.close()
            time.sleep(max(min(pause_s, deadline_s - time.monotonic()), 0))
            pause_s *= 2
        return None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self, timeout_s: float) -> socket.socket:
        path = os.path.join(self._folder, SOCKET_NAME)
        with suppress(FileNotFoundError, ConnectionRefusedError):
            return sockets.connect(path, timeout_s)
        self._start_meter(path)
        return sockets.connect(path, timeout_s)

    def _start_meter(self, path: str) -> None:
        """Hand a new meter its lock and its socket, so that requests can queue while it starts."""
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        lock = try_lock(os.path.join(self._folder, "meter.lock"))
        if lock is None:
            return
        log_path = os.path.join(self._folder, "meter.log")
        with open(lock, "rb"), sockets.listen(path) as listener, open_log(log_path) as log:
            command = python_command("wattshed.metering.meter", self._folder)
            with suppress(CalledProcessError):
                start_detached(command, {0: lock, 1: listener.fileno(), 2: log.fileno()})
