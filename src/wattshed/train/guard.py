"""Keeps a run safe: checkpoints when they are due, and a clean stop when one is asked for."""

import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from wattshed.model.errors import located
from wattshed.model.text import printable
from wattshed.train import resuming
from wattshed.train.batches import Batch
from wattshed.train.checkpoints import Checkpoints, decode
from wattshed.train.run import Requests, Run
from wattshed.train.stopping import Stopper


class Guard:
    def __init__(self, run: Run, folder: str | os.PathLike[str] | None) -> None:
        self.run = run
        self.has_folder = folder is not None
        self.is_out_of_time = False
        self._checkpoints = None if folder is None else Checkpoints(folder, run.say)
        self._stopper = Stopper()
        self._requests = Requests()
        self._save_at = self._next_save()
        if self._checkpoints is not None:
            self._resume(self._checkpoints)

    def _resume(self, checkpoints: Checkpoints) -> None:
        # Only the first rank touches the folder, so machines need not share a file system.
        data = self.run.setup.transport.lead(checkpoints.read)
        if data is not None:
            with located(printable(str(checkpoints.latest))):
                resuming.restore(self.run, decode(data))
            self.run.say(f"Resuming after batch {self.run.position.batches:,}.")

    def listening(self) -> AbstractContextManager[None]:
        """Within this, SIGTERM and Ctrl-C wait for a checkpoint, if there is a folder for one."""
        return self._stopper.listening() if self.has_folder else nullcontext()

    def round(self, batches: Sequence[Batch], deadline: float = float("inf")) -> Tensor | None:
        """`Run.round`. Call `do_chores` once whatever else follows from the round is done."""
        now, requests = time.monotonic(), self._requests
        requests.stop = self._stopper.received is not None
        requests.save = now >= self._save_at
        requests.out_of_time = now >= deadline
        loss = self.run.round(batches, requests)
        self.is_out_of_time = requests.out_of_time
        return loss

    def do_chores(self) -> None:
        if self._requests.stop or self._requests.save:
            self.save()
        if self._requests.stop:
            self._requests.stop = False
            self.run.say(f"Stopped, with a checkpoint at batch {self.run.position.batches:,}.")
            self._stopper.stop()

    def save(self) -> None:
        checkpoints = self._checkpoints
        if checkpoints is not None:
            state = resuming.capture(self.run)
            self.run.setup.transport.lead(lambda: checkpoints.write(state))
            self._requests.save = False
            self._save_at = self._next_save()

    def finish(self) -> None:
        """Leave the model and the checkpoint up to date, and honour a signal that came late."""
        self.run.publish()
        stops = self.run.setup.transport.exchange(self._stopper.received is not None)
        self._requests.stop, self._requests.save = any(stops), True
        self.do_chores()

    def _next_save(self) -> float:
        if not self.has_folder:
            return float("inf")
        return time.monotonic() + self.run.setup.settings.checkpoint_every_s
