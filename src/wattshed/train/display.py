"""A run's notes and progress bar on standard error, and its progress reports to the queue."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from wattshed.client.progress import progress
from wattshed.model.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_REFRESH_S = 0.5


class Display:
    def __init__(self, *, shows: bool, reports: bool) -> None:
        self.notes: list[str] = []  # Kept even when they are not shown.
        self._shows = shows
        self._reports = reports
        self._bar: Progress | None = None
        self._refresh_at = 0.0

    def say(self, note: str) -> None:
        self.notes.append(note)
        self.line(note)

    def line(self, text: str) -> None:
        if self._shows:
            print(printable(text), file=sys.stderr, flush=True)

    @contextmanager
    def bar(self) -> Iterator[None]:
        if not (self._shows and sys.stderr.isatty()):
            yield
            return
        from rich.console import Console
        from rich.progress import Progress

        self._bar = Progress(
            console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
        )
        try:
            with self._bar:
                self._bar.add_task("starting", total=None)
                yield
        finally:
            self._bar = None

    def is_due(self) -> bool:
        return time.monotonic() >= self._refresh_at

    def update(self, done: int, total: int | None, label: str) -> None:
        self._refresh_at = time.monotonic() + _REFRESH_S
        if self._reports and total:
            progress(min(done, total), total)
        if self._bar is not None:
            task = self._bar.task_ids[0]
            self._bar.update(task, completed=done, total=total, description=label, refresh=True)
