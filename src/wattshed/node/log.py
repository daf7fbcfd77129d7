"""A job's log: plain text, with redraws collapsed, within a size limit."""

import os
import stat
import time
from collections import deque
from contextlib import suppress

from wattshed.host.identity import Identity, acting_as, open_as
from wattshed.model.log_format import HEAD_BYTES, SEARCH_BYTES, cut_mark, find_cut
from wattshed.node.allowance import Allowance
from wattshed.node.flood import is_slow_to_draw, undrawn
from wattshed.node.screen import Screen

_COPY_BYTES = 1 << 18
_TAIL_CHARACTERS = 64 * 1024
# Drawing may take this share of the time, saved up to this much, before it must not hold a job up.
_DRAWING_SHARE = 0.05
_DRAWING_BURST_S = 0.1
# With this much waiting in its terminal, a job is about to be held up.
_BACKLOG_BYTES = 4000
_FLOOD_NOTE = "output came too fast to draw. Some below is as it was written, with ^ for ESC"


class Log:
    """The file holds the settled text and then the rows that may change, which are rewritten.

    A write that fails costs output, never the job. With a `user`, every write is theirs.
    """

    def __init__(
        self, path: bytes, limit_bytes: int, mode: int, append: bool, user: Identity | None = None
    ) -> None:
        self.screen = Screen()
        self._limit_bytes = limit_bytes
        self._user = user
        flags = os.O_RDWR | os.O_CREAT | os.O_NOCTTY | (0 if append else os.O_TRUNC)
        with acting_as(user):
            self._path = os.path.realpath(path)
        # A pipe that nobody reads must not keep an admin from cancelling the job.
        self._file = open_as(user, path, flags | (os.O_NONBLOCK if user else 0), mode)
        status = os.fstat(self._file)
        self._is_regular = stat.S_ISREG(status.st_mode)
        self._settled_bytes = self._size_bytes = status.st_size
        self._written = b""
        self._tail: deque[str] = deque()
        self._tail_characters = 0
        self._drawing = Allowance(_DRAWING_SHARE, _DRAWING_BURST_S)
        self._has_flooded = False
        self._lost_bytes = 0

    def feed(self, data: bytes) -> None:
        if len(data) < _BACKLOG_BYTES or not is_slow_to_draw(data):
            self._draw(data)
        elif self._drawing.is_left(time.monotonic()):
            with self._drawing.spending():
                self._draw(data)
        else:
            if not self._has_flooded:
                self._has_flooded = True
                self.note(_FLOOD_NOTE)
            self._draw(undrawn(data))

    def note(self, message: str) -> None:
        """Add a line of wattshed's own."""
        in_line = self.screen.rows[-1] or (
            self._is_regular
            and self._settled_bytes
            and self.screen.rows == [""]
            and os.pread(self._file, 1, self._settled_bytes - 1) != b"\n"
        )
        line = ("\n" if in_line else "\r") + f"[wattshed: {message}]\n"
        self._draw(b"\x1b[99B" + line.encode(errors="replace"))

    def flush(self) -> None:
        unsettled = self.screen.unsettled().encode()
        if self._is_regular and unsettled != self._written:
            with suppress(OSError), acting_as(self._user):
                self._write(unsettled)
                self._written = unsettled

    def tail(self) -> str:
        return "".join(self._tail)[-_TAIL_CHARACTERS:] + self.screen.unsettled()

    def close(self) -> None:
        self._settle(self.screen.unsettled().encode(), last=True)
        os.close(self._file)

    def _draw(self, data: bytes) -> None:
        self.screen.feed(data)
        if settled := self.screen.take_settled():
            self._tail.append(settled)
            self._tail_characters += len(settled)
            while self._tail_characters - len(self._tail[0]) >= _TAIL_CHARACTERS:
                self._tail_characters -= len(self._tail.popleft())
            self._settle(settled.encode())

    def _settle(self, text: bytes, last: bool = False) -> None:
        lost = b"[wattshed: %d bytes could not be written]\n" % self._lost_bytes
        data = lost + text if self._lost_bytes else text
        # Rows that only scrolled are already in place, with the later ones behind them.
        scrolled = self._written.startswith(data) and not last
        try:
            with acting_as(self._user):
                self._write(data, keep_rest=scrolled)
        except OSError:
            self._lost_bytes += len(text)
            return
        self._lost_bytes = 0
        self._settled_bytes += len(data)
        self._written = self._written[len(data) :] if scrolled else b""
        if self._is_regular and self._settled_bytes > self._limit_bytes:
            with acting_as(self._user):
                self._cut()

    def _write(self, data: bytes, keep_rest: bool = False) -> None:
        if not self._is_regular:
            os.write(self._file, data)
            return
        end = self._settled_bytes + len(data)
        # Before the write, so that a follower never finds old text behind the new.
        if self._size_bytes > end and not keep_rest:
            os.ftruncate(self._file, end)
            self._size_bytes = end
        self._size_bytes = max(self._size_bytes, end)
        if os.pwrite(self._file, data, self._settled_bytes) < len(data):
            raise OSError("the disk took only part of the write")

    def _cut(self) -> None:
        """Keep the start and the last half. A follower's open file stays whole."""
        head = os.pread(self._file, SEARCH_BYTES, 0)
        if earlier := find_cut(head):
            head_bytes, dropped = earlier
            middle = head_bytes + len(cut_mark(0))
        else:
            most = min(HEAD_BYTES, self._limit_bytes // 8)
            middle = head_bytes = _whole_characters(head, most)
            dropped = 0
        kept = self._settled_bytes - self._limit_bytes // 2
        near = os.pread(self._file, 4096, kept)
        kept += near.find(b"\n") + 1 or _whole_characters(near, 3)
        temporary = self._path + b".cut"
        try:
            self._replace(temporary, head[:head_bytes] + cut_mark(dropped + kept - middle), kept)
        except OSError:
            with suppress(OSError):
                os.unlink(temporary)
            self._limit_bytes += self._limit_bytes // 8  # Try again later, not at every line.

    def _replace(self, temporary: bytes, start: bytes, kept: int) -> None:
        mode = stat.S_IMODE(os.fstat(self._file).st_mode)
        with open(os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_TRUNC, mode), "r+b") as new:
            new.write(start)
            for offset in range(kept, self._settled_bytes, _COPY_BYTES):
                new.write(
                    os.pread(self._file, min(_COPY_BYTES, self._settled_bytes - offset), offset)
                )
            new.flush()
            os.replace(temporary, self._path)
            os.dup2(new.fileno(), self._file, inheritable=False)
            self._settled_bytes = self._size_bytes = new.tell()
            self._written = b""


def _whole_characters(text: bytes, most: int) -> int:
    """How many of its first `most` bytes can be taken without splitting a character."""
    while 0 < most < len(text) and text[most] & 0xC0 == 0x80:
        most -= 1
    return most
