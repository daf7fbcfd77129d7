"""The base class of `Trainer` and `Sweep`."""

from contextlib import ExitStack
from typing import Generic, Self

import torch

from wattshed.model.errors import BadInputError
from wattshed.train.checkpoints.checkpointer import Checkpointer
from wattshed.train.display import Display
from wattshed.train.position import RunT
from wattshed.train.transport import Transport


class Driver(Generic[RunT]):
    _reports_to_queue = True
    _run: RunT  # A subclass sets these two.
    _checkpointer: Checkpointer[RunT]

    def __init__(self, transport: Transport, *, quiet: bool) -> None:
        leads = transport.rank == 0
        self._transport = transport
        self._display = Display(shows=leads and not quiet, reports=leads and self._reports_to_queue)
        self._fits = 0
        self._own_loop = ExitStack()

    def __enter__(self) -> Self:
        """Around your own loop: a checkpoint on SIGTERM and at the end, and unequal ranks."""
        self._run.begin()
        self._own_loop.enter_context(self._checkpointer.listening())
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._own_loop:
            if error_type is None:
                while self._checkpointer.round([]) is not None:  # Other ranks still have data.
                    self._checkpointer.save_or_stop()
                self._checkpointer.finish()

    def save(self) -> None:
        """Write a checkpoint now. Every rank must call it."""
        if not self._checkpointer.has_folder:
            raise BadInputError(
                f'there is nowhere to save. Give the {type(self).__name__} checkpoint="FOLDER".'
            )
        self._checkpointer.save()

    @property
    def notes(self) -> list[str]:
        """What has been decided, and why."""
        return list(self._display.notes)

    @property
    def batches(self) -> int:
        """How many it has trained on, those before a resumption included."""
        return self._run.position.batches

    @property
    def rank(self) -> int:
        return self._transport.rank

    @property
    def device(self) -> torch.device:
        return self._transport.device
