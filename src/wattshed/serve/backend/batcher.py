"""The queue in front of a model: whatever waits when the model comes free runs as one batch."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from wattshed.serve.backend.model import Feeds, OnnxModel, RunError
from wattshed.serve.tensors import Array

Outcome = list[Array] | RunError

MAX_WAITING, MAX_WAITING_BYTES = 4096, 1 << 30

# Handing a batch to a thread costs more than a small model does, so such a model runs on the loop.
_QUICK_S, _MOST_OVERRUN_S = 0.0005, 0.02
_LOOK_AHEAD = 256


class Stacker:
    """Runs several requests as one, so that each gets the answer that it would have alone."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self.allowed = model.can_batch
        self.executions = 0

    def run(self, requests: Sequence[Feeds]) -> Sequence[Outcome]:
        if len(requests) > 1 and self.allowed and (stacked := self._stacked(requests)):
            return stacked
        # Also where a batch failed, so that the error goes only to the request that caused it.
        return [self._alone(feeds) for feeds in requests]

    def _alone(self, feeds: Feeds) -> Outcome:
        self.executions += 1
        try:
            return self._model.run(feeds)
        except RunError as error:
            return error

    def _stacked(self, requests: Sequence[Feeds]) -> list[list[Array]] | None:
        outputs = self._alone(
            {name: np.concatenate([r[name] for r in requests]) for name in requests[0]}
        )
        if isinstance(outputs, RunError):
            return None
        rows = [len(next(iter(feeds.values()))) for feeds in requests]
        answers, start = [], 0
        for count in rows:
            answers.append([output[start : start + count] for output in outputs])
            start += count
        return answers


class QueuedRequest:
    __slots__ = ("feeds", "reply", "size_bytes")

    def __init__(self, feeds: Feeds, reply: Callable[[Outcome], None], body_bytes: int = 0) -> None:
        """The unpacked body counts too: strings are not in an array's size, and a view keeps it."""
        self.feeds = feeds
        self.reply: Callable[[Outcome], None] | None = reply
        tensor_bytes = 0
        for array in feeds.values():
            tensor_bytes += array.nbytes
        self.size_bytes = max(tensor_bytes, body_bytes)

    def rows(self) -> int:
        """0 where its inputs disagree, and then it is run by itself."""
        leading = {array.shape[0] if array.ndim else 0 for array in self.feeds.values()}
        return leading.pop() if len(leading) == 1 else 0

    def row_shapes(self) -> list[tuple[int, ...]]:
        return [array.shape[1:] for array in self.feeds.values()]


class Batcher:
    def __init__(self, stacker: Stacker, max_batch: int) -> None:
        self._stacker, self._max_batch = stacker, max_batch
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "wattshed-model")
        self._waiting: dict[QueuedRequest, None] = {}
        self._waiting_bytes = 0
        self._busy = False
        self._quick_bytes = -1  # the largest batch that is known to run quickly
        self._overrun_s = 0.0
        self._ran_at_s = 0.0

    @property
    def full(self) -> bool:
        return len(self._waiting) >= MAX_WAITING or self._waiting_bytes >= MAX_WAITING_BYTES

    def submit(self, queued: QueuedRequest) -> None:
        is_quick = queued.size_bytes <= self._quick_bytes
        if is_quick and not self._busy and time.perf_counter() > self._ran_at_s + _QUICK_S:
            # After a lull no batch is likely, and a turn of the loop costs as much as the run.
            self._finish([queued], queued.size_bytes, *self._run([queued]))
            return
        self._waiting[queued] = None
        self._waiting_bytes += queued.size_bytes
        if not self._busy:
            self._busy = True
            self._loop.call_soon(self._start)  # after the other requests of this turn of the loop

    def cancel(self, queued: QueuedRequest) -> None:
        """Its client has left. If it is already running, its answer is dropped."""
        queued.reply = None
        if queued in self._waiting:
            self._remove(queued)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _remove(self, queued: QueuedRequest) -> None:
        del self._waiting[queued]
        self._waiting_bytes -= queued.size_bytes

    def _start(self) -> None:
        if not self._waiting:
            self._busy = False
            return
        batch = self._choose() if len(self._waiting) > 1 else list(self._waiting)
        size_bytes = self._waiting_bytes
        for queued in batch:
            self._remove(queued)
        size_bytes -= self._waiting_bytes
        if size_bytes <= self._quick_bytes:
            self._finish(batch, size_bytes, *self._run(batch))
        else:
            running = self._loop.run_in_executor(self._thread, self._run, batch)
            running.add_done_callback(partial(self._collect, batch, size_bytes))

    def _choose(self) -> list[QueuedRequest]:
        """The oldest request, and those behind it whose every size but the first is the same."""
        batch = [first := next(iter(self._waiting))]
        room = self._max_batch - first.rows() if first.rows() else 0
        shapes = first.row_shapes()
        for queued in islice(self._waiting, 1, _LOOK_AHEAD + self._max_batch):
            if room <= 0:
                break
            if 0 < (rows := queued.rows()) <= room and queued.row_shapes() == shapes:
                batch.append(queued)
                room -= rows
        return batch

    def _run(self, batch: list[QueuedRequest]) -> tuple[Sequence[Outcome], float]:
        start_s = time.perf_counter()
        outcomes: Sequence[Outcome]
        try:
            outcomes = self._stacker.run([queued.feeds for queued in batch])
        except Exception as error:  # Such as no memory to stack in. The queue must go on.
            outcomes = [RunError(error)] * len(batch)
        self._ran_at_s = time.perf_counter()
        return outcomes, self._ran_at_s - start_s

    def _collect(
        self, batch: list[QueuedRequest], size_bytes: int, running: "asyncio.Future[Any]"
    ) -> None:
        if not running.cancelled():
            self._finish(batch, size_bytes, *running.result())

    def _finish(
        self,
        batch: list[QueuedRequest],
        size_bytes: int,
        outcomes: Sequence[Outcome],
        seconds: float,
    ) -> None:
        # Overruns are summed, since one slow run is usually the scheduler's and not the model's.
        self._overrun_s = max(self._overrun_s + seconds - _QUICK_S, 0.0)
        if self._overrun_s > _MOST_OVERRUN_S:
            self._quick_bytes, self._overrun_s = min(self._quick_bytes, size_bytes - 1), 0.0
        elif (
            size_bytes > self._quick_bytes and seconds < _QUICK_S and isinstance(outcomes[0], list)
        ):
            self._quick_bytes = size_bytes
        self._busy = bool(self._waiting)
        if self._busy:
            self._loop.call_soon(self._start)
        for queued, outcome in zip(batch, outcomes, strict=True):
            if queued.reply is not None:
                queued.reply(outcome)
