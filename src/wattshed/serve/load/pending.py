"""Requests that are carried by a task. One that is cancelled has timed out."""

import asyncio
from collections.abc import Coroutine
from math import inf
from typing import Any

from wattshed.serve.load.record import Failure, Record


class Pending:
    def __init__(self) -> None:
        self._due_s: dict[asyncio.Task[None], float] = {}

    def __len__(self) -> int:
        return len(self._due_s)

    def start(self, work: Coroutine[Any, Any, None], record: Record, due_s: float) -> None:
        def done(task: "asyncio.Task[None]") -> None:
            del self._due_s[task]
            if task.cancelled():
                record.fail(Failure("timeout"))

        self._due_s[task := asyncio.create_task(work)] = due_s
        task.add_done_callback(done)

    def expire(self, due_before_s: float) -> None:
        for task, due_s in self._due_s.items():
            if due_s < due_before_s:
                task.cancel()

    async def close(self) -> None:
        self.expire(inf)
        await asyncio.gather(*self._due_s, return_exceptions=True)
