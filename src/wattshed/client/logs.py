"""Following a log whose last rows are redrawn in place, and whose middle may be cut out."""

import os
import time
from typing import BinaryIO

from wattshed.model.log_format import SEARCH_BYTES, cut_mark, find_cut

# More rows than a job's terminal has. Those above them never change again.
_OPEN_ROWS = 50
_READ_BYTES = 4 << 20
_REPRINT_EVERY_S = 10.0


class Follower:
    """Copies a log to `out` as it grows.

    On a terminal of `size` columns and lines, redrawn rows are redrawn. A pipe gets whole lines,
    and a row that was redrawn after it was sent comes again now and then.
    """

    def __init__(self, path: str, out: BinaryIO, size: os.terminal_size | None = None) -> None:
        self._path = path
        self._out = out
        self._size = size
        self._file: int | None = None
        self._offset = 0  # where `_shown` starts in the file
        self._shown: list[bytes] = []
        self._reprint_at_s = time.monotonic() + _REPRINT_EVERY_S

    def update(self, last: bool = False) -> None:
        """Show what is new. With `last`, the log is complete."""
        try:
            current = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return
        if self._file is not None:
            if not os.path.samestat(os.fstat(self._file), os.fstat(current)):
                self._cross_cut(self._file, current)
            os.close(self._file)
        self._file = current
        self._catch_up(current, last)
        self._out.flush()

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _cross_cut(self, old: int, new: int) -> None:
        self._catch_up(old, last=False)
        old_cut, new_cut = (find_cut(os.pread(file, SEARCH_BYTES, 0)) for file in (old, new))
        mark_bytes = len(cut_mark(0))
        shift = (old_cut[1] - mark_bytes if old_cut else 0) - (new_cut[1] if new_cut else 0)
        self._offset += shift + mark_bytes
        if new_cut is None or self._offset < new_cut[0] + mark_bytes:
            self._offset, self._shown = new_cut[0] if new_cut else 0, []

    def _catch_up(self, file: int, last: bool) -> None:
        while True:
            data = os.pread(file, _READ_BYTES, self._offset)
            more = len(data) == _READ_BYTES
            rows = data.splitlines(keepends=True)
            if self._size:
                self._redraw(rows, self._size)
            else:
                self._append(rows, last and not more)
            closed = len(rows) - _OPEN_ROWS
            if more and closed <= 0:  # A few very long lines. They are not redrawn.
                self._out.write(b"".join(rows[len(self._shown) :]))
                closed = len(rows)
            if closed > 0:
                self._offset += sum(map(len, rows[:closed]))
                del self._shown[:closed]
            if not more:
                return

    def _append(self, rows: list[bytes], last: bool) -> None:
        whole = rows if last or not rows or rows[-1].endswith(b"\n") else rows[:-1]
        due = last or time.monotonic() >= self._reprint_at_s
        if due:
            self._reprint_at_s = time.monotonic() + _REPRINT_EVERY_S
        for index, (row, shown) in enumerate(zip(whole, self._shown, strict=False)):
            # A row with new rows after it has probably taken its final form.
            if row != shown and (due or len(whole) > len(self._shown)):
                self._out.write(row)
                self._shown[index] = row
        fresh = whole[len(self._shown) :]
        self._out.write(b"".join(fresh))
        self._shown += fresh

    def _redraw(self, rows: list[bytes], size: os.terminal_size) -> None:
        pairs = enumerate(zip(rows, self._shown, strict=False))
        same = next((i for i, (a, b) in pairs if a != b), min(len(rows), len(self._shown)))
        if same == len(self._shown) - 1 < len(rows) and rows[same].startswith(self._shown[same]):
            # The last row has only grown, perhaps to more than the screen holds.
            self._out.write(b"".join(rows[same:])[len(self._shown[same]) :])
            self._shown = rows[:]
            return
        # Rows that have scrolled off the screen cannot be reached.
        while (up := _height(self._shown[same:], size.columns)) >= size.lines:
            same += 1
        if same < len(self._shown):
            self._out.write(b"\r" + (b"\x1b[%dA" % up if up else b"") + b"\x1b[J")
        self._out.write(b"".join(rows[same:]))
        self._shown = rows[:]


def _height(rows: list[bytes], columns: int) -> int:
    """How far the cursor moved down while these were printed."""
    lines = 0
    for row in rows:
        width = len(row.rstrip(b"\n").decode(errors="replace").expandtabs())
        lines += max(width - 1, 0) // columns + row.endswith(b"\n")
    return lines
