"""Starting supervisors, and keeping in touch with each until its attempt has an exit record."""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from wattshed.host import sockets
from wattshed.host.files import is_locked
from wattshed.host.processes import Process, read_process, send_signal
from wattshed.host.programs import import_fault, python_command, start_detached
from wattshed.node.enclosure.kinds import recover_enclosure
from wattshed.node.ending import give_up, suspend_again
from wattshed.node.folder import AttemptFolder
from wattshed.node.messages import REPORTS, Deliver, ExitRecord, Halt, Order, Report, Steer, line_of

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 1.0
_IDLE_S = 5.0
_KILL_EVERY_S = 0.25
# A supervisor that has not ended this long after its job's processes is stuck.
_STUCK_AFTER_S = 30.0
_LAUNCHES_BEFORE_CHECK = 5
_LAUNCHER = "wattshed.node.launcher"
BROKEN_INSTALL = "the daemon's own Python can start no job"
logger = logging.getLogger(__name__)


class Launcher:
    """Starts the program that forks supervisors when one is wanted, and lets it go when idle."""

    def __init__(self) -> None:
        # Why no supervisor can be started, as when the daemon's virtual environment has gone.
        self.fault: str | None = None
        self._checking: asyncio.Future[str | None] | None = None
        self._requests: socket.socket | None = None
        self._idle: asyncio.TimerHandle | None = None

    def launch(self, folder: AttemptFolder) -> socket.socket:
        """A connection to a new supervisor for the attempt."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._connected(), [os.fsencode(folder.path)], [theirs.fileno()])
            except OSError:
                ours.close()
                self.close()
                raise
        if self._idle:
            self._idle.cancel()
        self._idle = asyncio.get_running_loop().call_later(_IDLE_S, self.close)
        return ours

    async def check(self, thoroughly: bool = False) -> None:
        """Bring `fault` up to date. That starts a Python, so it is done only on suspicion."""
        if thoroughly or self.fault or not all(map(os.path.exists, (sys.executable, __file__))):
            if self._checking is None or self._checking.done():
                self._checking = asyncio.ensure_future(asyncio.to_thread(_launch_fault))
            self.fault = await asyncio.shield(self._checking)

    def close(self) -> None:
        if self._requests:
            self._requests.close()
            self._requests = None

    def _connected(self) -> socket.socket:
        if self._requests is None:
            self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._requests.setblocking(False)
            with theirs:
                start_detached(python_command(_LAUNCHER), {0: theirs.fileno(), 2: 2})
        return self._requests


def _launch_fault() -> str | None:
    why = import_fault(_LAUNCHER)
    repair = "Install wattshed again, then run: wattshed daemon start --replace"
    return why and f"{BROKEN_INSTALL}: {why}. {repair}"


class SupervisorLink:
    def __init__(
        self,
        folder: AttemptFolder,
        launcher: Launcher,
        report: Callable[[Report], None],
        is_hook: bool,
    ) -> None:
        self.order: Order | None = None
        # It is suspended, so what is on its GPU is someone else's.
        self.is_away = False
        self._folder = folder
        self._launcher = launcher
        self._report = report
        self._is_hook = is_hook
        # The latest command of each kind, said again to whichever supervisor we next reach.
        self._standing: dict[type, Halt | Steer] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._killing: asyncio.Task[None] | None = None
        self._launches = 0

    def send(self, command: Halt | Steer) -> None:
        self._standing[type(command)] = command
        self.send_once(command)

    def send_once(self, command: Halt | Steer | Deliver) -> None:
        if self._writer:
            self._writer.write(line_of(command))

    def kill(self) -> None:
        """After a `Halt`: KILL at once, whatever grace a supervisor of any release is keeping."""
        self._killing = self._killing or asyncio.create_task(self._keep_killing())

    async def follow(self) -> ExitRecord:
        try:
            return await self._follow()
        finally:
            if self._killing:
                self._killing.cancel()

    async def _follow(self) -> ExitRecord:
        pause_s = _FIRST_PAUSE_S
        while (record := self._folder.exit_record()) is None:
            try:
                if self._launches >= _LAUNCHES_BEFORE_CHECK:
                    await self._check_launcher()
                if not self._folder.exit_record() and (reached := self._reach()):
                    await self._converse(*reached)
            except OSError as error:
                logger.warning("%s: %s", self._folder.path, error)
            if record := self._folder.exit_record():
                break
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, _LONGEST_PAUSE_S)
        if claim := self._folder.claim():
            self._report(claim)
        return record

    async def _keep_killing(self) -> None:
        await asyncio.to_thread(suspend_again, self._folder)
        supervisor, seen_at_s = None, time.monotonic()
        while True:
            if not (supervisor and supervisor.exists()):
                supervisor = self._listening()
            enclosure = await asyncio.to_thread(recover_enclosure, self._folder, supervisor)
            if await asyncio.to_thread(enclosure.kill):
                seen_at_s = time.monotonic()
            elif supervisor and time.monotonic() - seen_at_s > _STUCK_AFTER_S:
                send_signal([supervisor], signal.SIGKILL)
            await asyncio.sleep(_KILL_EVERY_S)

    def _listening(self) -> Process | None:
        """The kernel names the supervisor, even if that no longer answers."""
        with suppress(OSError), sockets.connect(self._folder.socket, timeout_s=0) as connection:
            return read_process(sockets.peer(connection)[0])
        return None

    async def _check_launcher(self) -> None:
        """A hook holds no device, so it waits for the repair."""
        self._launches = 0
        await self._launcher.check(thoroughly=True)
        may_wait = self._is_hook and Halt not in self._standing
        if self._launcher.fault and not may_wait:
            await asyncio.to_thread(give_up, self._folder, self._launcher.fault)

    def _reach(self) -> tuple[socket.socket, bytes] | None:
        """A connection to the supervisor, which is started if there is none, and its greeting."""
        with suppress(FileNotFoundError, ConnectionRefusedError, BlockingIOError):
            return sockets.connect(self._folder.socket, timeout_s=0), b""
        os.makedirs(self._folder.path, mode=0o700, exist_ok=True)
        if is_locked(self._folder.lock):
            return None
        self._launches += 1
        first = self._standing.get(Halt) or self.order or Halt("cancel")
        return self._launcher.launch(self._folder), line_of(first)

    async def _converse(self, connection: socket.socket, greeting: bytes) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        writer.write(greeting + b"".join(map(line_of, self._standing.values())))
        self._writer = writer
        try:
            with suppress(ConnectionError):
                async for line in reader:
                    with suppress(msgspec.DecodeError):
                        self._report(REPORTS.decode(line))
        finally:
            self._writer = None
            writer.close()
