"""A job's log: plain text, with redraws collapsed, within a size limit."""

import os
import stat
from contextlib import suppress

from wattshed.model.log_format import HEAD_BYTES, SEARCH_BYTES, cut_mark, find_cut
from wattshed.node.screen import Screen

_COPY_BYTES = 1 << 20
_TAIL_CHARACTERS = 64 * 1024


class Log:
    """The file holds the settled text and then the rows that may change, which are rewritten.

    A write that fails costs output, never the job.
    """

    def __init__(self, path: bytes, limit_bytes: int, mode: int, append: bool) -> None:
        self.screen = Screen()
        self._path = os.path.realpath(path)
        self._limit_bytes = limit_bytes
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | (0 if append else os.O_TRUNC), mode)
        status = os.fstat(self._file)
        self._is_regular = stat.S_ISREG(status.st_mode)
        self._settled_bytes = status.st_size
        self._written = b""
        self._tail = ""
        self._lost_bytes = 0

    def feed(self, data: bytes) -> None:
        self.screen.feed(data)
        if settled := self.screen.take_settled():
            self._tail = (self._tail + settled)[-_TAIL_CHARACTERS:]
            self._settle(settled.encode())

    def note(self, message: str) -> None:
        """Add a line of wattshed's own."""
        in_line = self.screen.rows[-1] or (
            self._is_regular
            and self._settled_bytes
            and self.screen.rows == [""]
            and os.pread(self._file, 1, self._settled_bytes - 1) != b"\n"
        )
        line = ("\n" if in_line else "") + f"[wattshed: {message}]\n"
        self.feed(b"\x1b[99B" + line.encode(errors="replace"))

    def flush(self) -> None:
        unsettled = self.screen.unsettled().encode()
        if self._is_regular and unsettled != self._written:
            with suppress(OSError):
                self._write(unsettled)
                self._written = unsettled

    def tail(self) -> str:
        return self._tail + self.screen.unsettled()

    def close(self) -> None:
        self._settle(self.screen.unsettled().encode(), last=True)
        os.close(self._file)

    def _settle(self, text: bytes, last: bool = False) -> None:
        lost = b"[wattshed: %d bytes could not be written]\n" % self._lost_bytes
        data = lost + text if self._lost_bytes else text
        # Rows that only scrolled are already in place, with the later ones behind them.
        scrolled = self._written.startswith(data) and not last
        try:
            self._write(data, keep_rest=scrolled)
        except OSError:
            self._lost_bytes += len(text)
            return
        self._lost_bytes = 0
        self._settled_bytes += len(data)
        self._written = self._written[len(data) :] if scrolled else b""
        if self._is_regular and self._settled_bytes > self._limit_bytes:
            self._cut()

    def _write(self, data: bytes, keep_rest: bool = False) -> None:
        if not self._is_regular:
            os.write(self._file, data)
            return
        if os.pwrite(self._file, data, self._settled_bytes) < len(data):
            raise OSError("the disk took only part of the write")
        if not keep_rest:
            os.ftruncate(self._file, self._settled_bytes + len(data))

    def _cut(self) -> None:
        """Keep the start and the last half. A follower's open file stays whole."""
        head = os.pread(self._file, SEARCH_BYTES, 0)
        if earlier := find_cut(head):
            head_bytes, dropped = earlier
            middle = head_bytes + len(cut_mark(0))
        else:
            middle = head_bytes = min(HEAD_BYTES, self._limit_bytes // 8)
            dropped = 0
        kept = self._settled_bytes - self._limit_bytes // 2
        kept += os.pread(self._file, 4096, kept).find(b"\n") + 1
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
            self._settled_bytes, self._written = new.tell(), b""
