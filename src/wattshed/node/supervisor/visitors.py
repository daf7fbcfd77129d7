"""Telling that the user of a frozen shell or notebook has come back."""

import fcntl
import os
import struct
import termios
from collections.abc import Collection, Iterator
from contextlib import suppress

from wattshed.host.processes import read_file

_LISTENING = b"0A"


class Visitors:
    """Nothing reads a frozen job's input, so what comes to it piles up, and can be counted."""

    def __init__(self, pids: Collection[int], terminal: int | None) -> None:
        self._terminal = terminal
        self._pid = min(pids, default=os.getpid())
        own = {link for pid in pids for link in _open_files(pid)}
        self._ports = {
            port
            for port, state, _, inode in self._sockets()
            if state == _LISTENING and f"socket:[{inode}]" in own
        }
        self._before = self._waiting()

    @property
    def have_come(self) -> bool:
        return self._waiting() > self._before

    def _waiting(self) -> int:
        """Bytes typed, connections not yet accepted, and bytes sent on those that were."""
        sockets = self._sockets() if self._ports else ()
        count = sum(queued for port, _, queued, _ in sockets if port in self._ports)
        with suppress(OSError):
            if self._terminal is not None:
                typed = fcntl.ioctl(self._terminal, termios.FIONREAD, bytes(4))
                count += struct.unpack("i", typed)[0]
        return count

    def _sockets(self) -> Iterator[tuple[bytes, bytes, int, int]]:
        """The local port, the state, what waits to be read, and the inode."""
        for table in ("net/tcp", "net/tcp6"):
            for row in map(bytes.split, read_file(self._pid, table).splitlines()[1:]):
                yield row[1].partition(b":")[2], row[3], int(row[4][9:], 16), int(row[9])


def _open_files(pid: int) -> Iterator[str]:
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{name}")
