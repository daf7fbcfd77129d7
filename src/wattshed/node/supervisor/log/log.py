"""A job's log: plain text, with redraws collapsed."""

import time
from concurrent.futures import Executor, Future
from itertools import islice
from math import isfinite

from wattshed.estimation.metrics import last_metrics
from wattshed.model.measurements.trace import MOST_METRICS
from wattshed.node.supervisor.clock import CpuBudget
from wattshed.node.supervisor.log.screen import Screen
from wattshed.node.supervisor.log.writer import LogWriter

_BATCH_BYTES = 1 << 18
_TAIL_BYTES = 64 * 1024
_RECENT_BYTES = 8 * 1024
# Drawing may take this share of the time, saved up to this much, before it must not hold a job up.
_DRAWING_SHARE = 0.05
_DRAWING_BURST_S = 0.1
_METRICS_SHARE, _METRICS_BURST_S = 0.002, 0.02
# With this much waiting in its terminal, a job is about to be held up.
_BACKLOG_BYTES = 4000
_FLOOD_NOTE = "output came too fast to draw. Some below is as it was written, with ^ for ESC"
# Such a flood is made plain at the speed of a copy, and no text is lost: each drawing gets a line.
_SHOWN = bytes.maketrans(b"\x1b\r", b"^\n")
_UNSHOWN = bytes(set(range(0x20)) - set(b"\x1b\r\n\t")) + b"\x7f"


class Log:
    """No call blocks: text is gathered here, and written in batches on the one `thread`."""

    def __init__(self, writer: LogWriter, thread: Executor) -> None:
        self.screen = Screen()
        self._writer = writer
        self._thread = thread
        self._batch = bytearray()
        self._settled_in_line = writer.began_in_line
        self._tail = bytearray()
        self._drawing = CpuBudget(_DRAWING_SHARE, _DRAWING_BURST_S)
        self._has_flooded = False
        self._metrics = CpuBudget(_METRICS_SHARE, _METRICS_BURST_S)
        self._metrics_at_s = 0.0

    @property
    def has_full_batch(self) -> bool:
        return len(self._batch) >= _BATCH_BYTES

    def feed(self, data: bytes) -> None:
        is_slow_to_draw = b"\x1b" in data or b"\x08" in data or (b"\r" in data and b"\n" in data)
        if len(data) < _BACKLOG_BYTES or not is_slow_to_draw:
            self._draw(data)
        elif self._drawing.is_left(time.monotonic()):
            with self._drawing.spending():
                self._draw(data)
        else:
            if not self._has_flooded:
                self._has_flooded = True
                self.note(_FLOOD_NOTE)
            self._draw(data.translate(_SHOWN, _UNSHOWN))

    def note(self, message: str) -> None:
        """Add a line of wattshed's own."""
        in_line = self.screen.rows[-1] or (self._settled_in_line and self.screen.rows == [""])
        line = ("\n" if in_line else "\r") + f"[wattshed: {message}]\n"
        self._draw(b"\x1b[99B" + line.encode(errors="replace"))

    def flush(self) -> Future[None]:
        return self._thread.submit(self._writer.write, *self._take())

    def tail(self) -> str:
        return self._tail.decode(errors="ignore") + self.screen.unsettled()

    def metrics(self, fed_at_s: float) -> dict[str, float | None]:
        """Those printed lately, if there is new output. None stands for NaN, which JSON lacks.

        One other thread may ask.
        """
        if fed_at_s == self._metrics_at_s or not self._metrics.is_left(fed_at_s):
            return {}
        self._metrics_at_s = fed_at_s
        with self._metrics.spending():
            settled = bytes(self._tail[-_RECENT_BYTES:])
            whole = settled.partition(b"\n")[2] if len(settled) == _RECENT_BYTES else settled
            recent = whole + "\n".join(self.screen.rows[:]).encode()
            found = islice(last_metrics(recent).items(), MOST_METRICS)
        return {name: float(f"{value:.6g}") if isfinite(value) else None for name, value in found}

    def close(self) -> Future[None]:
        return self._thread.submit(self._writer.close, b"".join(self._take()))

    def _take(self) -> tuple[bytes, bytes]:
        settled, self._batch = bytes(self._batch), bytearray()
        return settled, self.screen.unsettled().encode()

    def _draw(self, data: bytes) -> None:
        self.screen.feed(data)
        if settled := self.screen.take_settled().encode():
            self._batch += settled
            self._tail += settled
            del self._tail[:-_TAIL_BYTES]
            self._settled_in_line = not settled.endswith(b"\n")
