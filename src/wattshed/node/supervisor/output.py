"""Carrying what a job prints from its terminal to its log, and reading its progress on the way."""

import fcntl
import os
import struct
import termios
import time
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial

from wattshed.host.identity import Identity
from wattshed.host.threads import in_thread
from wattshed.node.messages import Order, StartError
from wattshed.node.supervisor.clock import SteadyClock
from wattshed.node.supervisor.log.log import Log
from wattshed.node.supervisor.log.screen import COLUMNS, ROWS
from wattshed.node.supervisor.loop import Loop
from wattshed.node.supervisor.progress.reader import ProgressReader
from wattshed.node.supervisor.progress.stated import ProgressFile
from wattshed.node.supervisor.streams import Stream

_READ_BYTES = 1 << 16
_FLUSH_S = 0.1
# A job that prints without a pause would wake us for each line. Its terminal holds this long's.
_GATHER_S = 0.0003
_GATHER_BYTES = 2048
_DISMISS_S = 0.5


def open_terminal(user: Identity | None) -> tuple[int, int]:
    """A terminal for output alone: our end, and the job's. Bars draw only on one with a size."""
    ours, theirs = os.openpty()
    if user:  # Or the job could not open /dev/stdout.
        os.fchown(theirs, user.uid, -1)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", ROWS, COLUMNS, 0, 0))
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    os.set_blocking(ours, False)
    return ours, theirs


class Output:
    """While the log takes no more, the terminal goes unread, so the job waits and loses nothing."""

    def __init__(
        self, log: Log, loop: Loop, order: Order, progress_file: ProgressFile, clock: SteadyClock
    ) -> None:
        self.log = log
        self.fed_at_s = 0.0
        # The terminal of an interactive job, whose output does not pass through here.
        self.shell: int | None = None
        self._notice: str | None = None
        self._loop = loop
        self._clock = clock
        self._terminal: int | None = None
        self._streams: list[Stream] = []
        self._writing: Future[None] | None = None
        self._flush_at_s: float | None = None
        self._gather_until_s = 0.0
        self._dismiss_at_s = time.monotonic() + _DISMISS_S
        if order.heading:
            self.note(order.heading)
        self.progress = ProgressReader(progress_file, order.progress_pattern, self.note)
        loop.before_poll += self._dismiss_prompts, self._flush_if_due, self._watch_streams

    def open_streams(self, user: Identity | None) -> list[int]:
        """The job's input, output and errors."""
        try:
            self._terminal, theirs = open_terminal(user)
        except OSError as error:
            raise StartError(f"could not open a terminal: {error.strerror}") from None
        self._watch(True)
        return [os.open(os.devnull, os.O_RDONLY), theirs, theirs]

    def divert(
        self, streams: list[int], files: list[int | None], user: Identity | None, thread: Executor
    ) -> list[int]:
        """`streams`, with a pipe in the place of each that has one of `open_files`' files."""
        output, error, log_pipe = files
        ends = {}
        for file in {output, error} - {None}:
            ours, ends[file] = os.pipe()
            if user:  # Or the job could not open /dev/stderr.
                os.fchown(ours, user.uid, -1)
            self._streams.append(Stream(ours, file, user, thread))
        if log_pipe is not None:
            self._streams.append(Stream(log_pipe, None, user, thread))
        if output is not None:
            os.close(streams[1])
        return [streams[0], ends.get(output, streams[1]), ends[error]]

    def note(self, message: str) -> None:
        self.log.note(message)
        self._flush_soon()

    def show_notice(self, notice: str | None) -> None:
        """Each goes once to the log, and to the terminal of a shell."""
        if notice and notice != self._notice:
            self._notice = notice
            self.note(notice)
            if self.shell is not None:  # Nobody may be reading it.
                in_thread(partial(os.write, self.shell, f"\r\nwattshed: {notice}.\r\n".encode()))

    def drain(self) -> None:
        """Take what is left in the terminal, once the job's processes are gone."""
        while self._read():
            pass
        self._watch(False)
        self._terminal = None
        for stream in self._streams:
            self._read_stream(stream)  # One read empties a pipe.
            stream.is_open = False
        if any(stream.lost_bytes for stream in self._streams):
            self.note("some of this could not be written to its --output or --error")

    def close(self) -> Future[None]:
        self._flush_at_s = None
        return self.log.close()

    def _read(self) -> bool:
        if self._terminal is None:
            return False
        if time.monotonic() < self._gather_until_s:
            time.sleep(_GATHER_S)
        parts: list[bytes] = []
        try:
            # A terminal hands over 4 KiB at a time, and larger pieces are cheaper to process.
            while len(parts) < 16 and (part := os.read(self._terminal, _READ_BYTES)):
                parts.append(part)
        except BlockingIOError:
            pass
        except OSError:  # Every process has closed its end.
            self._watch(False)
            self._terminal = None
        self._take(data := b"".join(parts))
        self._gather_until_s = time.monotonic() + _GATHER_S if len(data) < _GATHER_BYTES else 0.0
        return bool(data)

    def _read_stream(self, stream: Stream) -> None:
        self._take(stream.read(self._loop.wake))

    def _take(self, data: bytes) -> None:
        if data:
            self.fed_at_s = self._clock.now_s()
            self.log.feed(data)
            self.progress.feed(data, self.fed_at_s)
            self._flush_soon()

    def _watch_streams(self) -> None:
        for stream in self._streams:
            wanted = stream.is_ready and not self.log.has_full_batch
            self._loop.watch_if(wanted, stream.pipe, partial(self._read_stream, stream))

    def _dismiss_prompts(self) -> None:
        """A prompt or pager that finds no input turns to the terminal of its output for keys.

        One that reads lines is given the end of input, and one that reads keys is told to quit.
        """
        if self._terminal is None or time.monotonic() < self._dismiss_at_s:
            return
        self._dismiss_at_s = time.monotonic() + _DISMISS_S
        with suppress(OSError, termios.error):
            *_, flags, _, _, characters = termios.tcgetattr(self._terminal)
            if flags & termios.ICANON:
                os.write(self._terminal, characters[termios.VEOF])
            elif not flags & termios.ECHO:
                os.write(self._terminal, b"q")

    def _flush_if_due(self) -> float | None:
        if self._flush_at_s is None:
            return None
        left_s = 0.0 if self.log.has_full_batch else self._flush_at_s - time.monotonic()
        if left_s > 0:
            return left_s
        if self._writing is None or self._writing.done():
            self._writing, self._flush_at_s = self.log.flush(), None
            self._writing.add_done_callback(self._loop.wake)
        self._watch(not self.log.has_full_batch)
        return None

    def _flush_soon(self) -> None:
        self._flush_at_s = self._flush_at_s or time.monotonic() + _FLUSH_S

    def _watch(self, wanted: bool) -> None:
        if self._terminal is not None:
            self._loop.watch_if(wanted, self._terminal, self._read)
