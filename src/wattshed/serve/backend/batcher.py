"""The queue in front of a model: whatever waits when the model comes free goes in together."""

import asyncio
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from wattshed.serve.backend.model import Feeds, RunError
from wattshed.serve.backend.stacking import Outcome, Stacker

MAX_WAITING, MAX_WAITING_BYTES = 4096, 1 << 30

# Handing a batch to a thread costs more than a small model does, so such a model runs on the loop.
_QUICK_S = 0.0005
_LOOK_AHEAD = 256


class Ticket:
    __slots__ = ("feeds", "key", "reply", "rows", "size_bytes")

    def __init__(self, feeds: Feeds, reply: Callable[[Outcome], None]) -> None:
        self.feeds = feeds
        self.reply: Callable[[Outcome], None] | None = reply
        self.size_bytes = sum(array.nbytes for array in feeds.values())
        leading = {array.shape[0] if array.ndim else 0 for array in feeds.values()}
        self.rows = leading.pop() if len(leading) == 1 else 0
        # Requests stack where every size but the first is the same.
        self.key: Hashable = tuple(a.shape[1:] for a in feeds.values()) if self.rows else None


class Batcher:
    def __init__(self, stacker: Stacker, max_batch: int) -> None:
        self._stacker, self._max_batch = stacker, max_batch
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "wattshed-model")
        self._waiting: dict[Ticket, None] = {}
        self._waiting_bytes = 0
        self._busy = False
        self._quick_bytes = -1  # the largest batch that is known to run quickly

    @property
    def batches(self) -> bool:
        return self._stacker.allowed and self._max_batch > 1

    @property
    def full(self) -> bool:
        return len(self._waiting) >= MAX_WAITING or self._waiting_bytes >= MAX_WAITING_BYTES

    def submit(self, ticket: Ticket) -> None:
        self._waiting[ticket] = None
        self._waiting_bytes += ticket.size_bytes
        if not self._busy:
            self._busy = True
            self._loop.call_soon(self._start)  # after the other requests of this turn of the loop

    def cancel(self, ticket: Ticket) -> None:
        """Its client has left. If it is already running, its answer is dropped."""
        ticket.reply = None
        if ticket in self._waiting:
            self._remove(ticket)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _remove(self, ticket: Ticket) -> None:
        del self._waiting[ticket]
        self._waiting_bytes -= ticket.size_bytes

    def _start(self) -> None:
        if not self._waiting:
            self._busy = False
            return
        batch = self._take()
        if sum(ticket.size_bytes for ticket in batch) <= self._quick_bytes:
            self._finish(batch, *self._run(batch))
        else:
            running = self._loop.run_in_executor(self._thread, self._run, batch)
            running.add_done_callback(partial(self._collect, batch))

    def _take(self) -> list[Ticket]:
        """The oldest request, and those behind it that stack with it."""
        waiting = iter(self._waiting)
        batch = [first := next(waiting)]
        room = self._max_batch - first.rows if self.batches and first.rows else 0
        for _, ticket in zip(range(_LOOK_AHEAD + room), waiting, strict=False):
            if room <= 0:
                break
            if ticket.key == first.key and ticket.rows <= room:
                batch.append(ticket)
                room -= ticket.rows
        for ticket in batch:
            self._remove(ticket)
        return batch

    def _run(self, batch: list[Ticket]) -> tuple[Sequence[Outcome], float]:
        start_s = time.perf_counter()
        outcomes: Sequence[Outcome]
        try:
            outcomes = self._stacker.run([ticket.feeds for ticket in batch])
        except Exception as error:  # Such as no memory to stack in. The queue must go on.
            outcomes = [RunError(error)] * len(batch)
        return outcomes, time.perf_counter() - start_s

    def _collect(
        self, batch: list[Ticket], running: "asyncio.Future[tuple[Sequence[Outcome], float]]"
    ) -> None:
        if not running.cancelled():
            self._finish(batch, *running.result())

    def _finish(self, batch: list[Ticket], outcomes: Sequence[Outcome], seconds: float) -> None:
        size_bytes = sum(ticket.size_bytes for ticket in batch)
        if seconds > _QUICK_S:
            self._quick_bytes = min(self._quick_bytes, size_bytes - 1)
        elif size_bytes > self._quick_bytes and isinstance(outcomes[0], list):
            self._quick_bytes = size_bytes
        self._busy = bool(self._waiting)
        if self._busy:
            self._loop.call_soon(self._start)
        for ticket, outcome in zip(batch, outcomes, strict=True):
            if ticket.reply is not None:
                ticket.reply(outcome)
