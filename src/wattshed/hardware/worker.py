"""A forked child that calls vendors' libraries for its parent, and may hang or crash doing so."""

import gc
import mmap
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from wattshed.host.messages import receive_message, send_message
from wattshed.host.programs import set_process_name

_PLACE_BYTES = 256
_PR_SET_PDEATHSIG = 1

Announce = Callable[[str], None]
Handler = Callable[[bytes], bytes]


class WorkerLostError(Exception):
    def __init__(self, place: str, hung: bool) -> None:
        super().__init__(f"{'hung' if hung else 'crashed'} at {place}")
        self.place = place
        self.hung = hung


class Worker:
    """Answers requests with the handler that `start` returns. Only for a parent with no threads.

    The child writes each place that it is about to touch into shared memory, so that the parent
    knows what to blame. A fork costs no start-up time and shares most of the parent's memory.
    """

    def __init__(self, start: Callable[[Announce], Handler]) -> None:
        self._place = mmap.mmap(-1, _PLACE_BYTES)
        self._connection, theirs = socket.socketpair()
        parent = os.getpid()
        self._pid: int | None = os.fork()
        if self._pid == 0:
            try:
                _detach_from(parent, theirs.fileno())
                handle = start(self._announce)
                while True:
                    send_message(theirs, handle(receive_message(theirs, None)))
            except (EOFError, ConnectionError):
                pass
            except Exception as error:
                sys.excepthook(type(error), error, error.__traceback__)
            finally:
                os._exit(0)
        theirs.close()

    @property
    def place(self) -> str:
        return self._place[:].rstrip(b"\0").decode(errors="replace")

    def send(self, request: bytes) -> None:
        with suppress(OSError):  # `receive` will find it dead.
            send_message(self._connection, request)

    def has_answered(self, timeout_s: float = 0.0) -> bool:
        """True also if it has died."""
        poll = select.poll()
        poll.register(self._connection, select.POLLIN)
        return bool(poll.poll(timeout_s * 1000))

    def receive(self, patience_s: Callable[[str], float]) -> bytes:
        """The answer. Gives up once the child has stayed at one place for that place's patience."""
        place, waited_s = self.place, 0.0
        while not self.has_answered(step_s := min(patience_s(place), 0.25)):
            waited_s = waited_s + step_s if self.place == place else 0.0
            place = self.place
            if waited_s >= patience_s(place):
                raise WorkerLostError(place, hung=True)
        try:
            return receive_message(self._connection, patience_s(place))
        except (OSError, EOFError):
            raise WorkerLostError(self.place, hung=False) from None

    def stop(self, timeout_s: float = 0.25) -> bool:
        """Kill it. False while it is stuck in the kernel, where no signal reaches; ask again."""
        self._connection.close()
        deadline_s = time.monotonic() + timeout_s
        if self._pid is not None:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                while not os.waitpid(self._pid, os.WNOHANG)[0]:
                    if time.monotonic() >= deadline_s:
                        return False
                    time.sleep(0.002)
            self._pid = None
        return True

    def _announce(self, place: str) -> None:
        self._place[:] = place.encode()[:_PLACE_BYTES].ljust(_PLACE_BYTES, b"\0")


def _detach_from(parent: int, kept: int) -> None:
    """Hold none of the parent's locks, sockets or signals, and never outlive it."""
    import ctypes
    import resource

    gc.freeze()  # Collecting the parent's objects would copy the pages that we share with it.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    os.setsid()
    signal.set_wakeup_fd(-1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    set_process_name("wattshed-probe")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2 and int(name) != kept:
            with suppress(OSError):
                os.close(int(name))
