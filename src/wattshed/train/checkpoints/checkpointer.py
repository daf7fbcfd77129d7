"""Saves a run when a checkpoint is due, and before it stops on SIGTERM or Ctrl-C.

A signal is put off until the end of a round, so that the checkpoint is exact.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic

from torch import Tensor

from wattshed.model.errors import located
from wattshed.model.text import printable
from wattshed.train.batches import Batch
from wattshed.train.checkpoints.folder import CheckpointFolder, decode
from wattshed.train.position import Requests, RunT


@dataclass(frozen=True)
class Contents(Generic[RunT]):
    """How one kind of run is put in a checkpoint, and taken out."""

    format: str
    capture: Callable[[RunT], dict[str, Any]]
    restore: Callable[[RunT, dict[str, Any]], None]


class Checkpointer(Generic[RunT]):
    def __init__(
        self, run: RunT, contents: Contents[RunT], folder: str | os.PathLike[str] | None
    ) -> None:
        self.run = run
        self._contents = contents
        self.has_folder = folder is not None
        self.is_out_of_time = False
        self._checkpoints = (
            None if folder is None else CheckpointFolder(folder, contents.format, run.say)
        )
        self._signal: int | None = None
        self._requests = Requests()
        self._saved_at = time.monotonic()
        if self._checkpoints is not None:
            self._resume(self._checkpoints)

    def _resume(self, checkpoints: CheckpointFolder) -> None:
        # Only the first rank touches the folder, so machines need not share a file system.
        data = self.run.transport.lead(checkpoints.read)
        if data is not None:
            with located(printable(str(checkpoints.latest))):
                self._contents.restore(self.run, decode(data))
            self.run.say(f"Resuming after batch {self.run.position.batches:,}.")

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Within this, SIGTERM and Ctrl-C wait for a checkpoint, if there is a folder for one."""
        # Only the main thread can handle signals.
        listens = self.has_folder and threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if listens else ()
        before = {number: signal.signal(number, self._note_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note_signal(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:  # Asked twice: do not wait for the round.
            self._signal = None
            raise KeyboardInterrupt
        self._signal = number

    def round(self, batches: Sequence[Batch], deadline: float = float("inf")) -> Tensor | None:
        """`Run.round`. Call `save_or_stop` once all that follows from it is done."""
        now, requests = time.monotonic(), self._requests
        requests.stop = self._signal is not None
        every_s = self.run.options.checkpoint_every_s
        requests.save = self.has_folder and now >= self._saved_at + every_s
        requests.out_of_time = now >= deadline
        loss = self.run.round(batches, requests)
        self.is_out_of_time = requests.out_of_time
        return loss

    def save_or_stop(self) -> None:
        if self._requests.stop or self._requests.save:
            self.save()
        if self._requests.stop:
            self._requests.stop = False
            self.run.say(f"Stopped, with a checkpoint at batch {self.run.position.batches:,}.")
            # End as the signal would have. Status 0 would tell the queue that the job had finished.
            number, self._signal = self._signal, None
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + signal.SIGTERM)

    def save(self) -> None:
        checkpoints = self._checkpoints
        if checkpoints is not None:
            state = self._contents.capture(self.run)
            self.run.transport.lead(lambda: checkpoints.write(state))
            self._requests.save = False
            self._saved_at = time.monotonic()

    def finish(self) -> None:
        """Leave the model and the checkpoint up to date, and honour a signal that came late."""
        self.run.publish()
        stops = self.run.transport.exchange(self._signal is not None)
        self._requests.stop, self._requests.save = any(stops), True
        self.save_or_stop()
