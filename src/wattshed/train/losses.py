"""The training loss: its running mean, and the check that it is still a number."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from wattshed.model.errors import WattshedError
from wattshed.train.transport import Transport

# Reading a loss waits for the GPU or for other ranks, so there it is read for many rounds at once.
_ROUNDS_PER_READ = 32


class DivergedError(WattshedError, FloatingPointError):
    """The loss or the weights stopped being finite. No checkpoint holds such a state."""


def diverged(what: str) -> DivergedError:
    return DivergedError(
        f"{what}. Training has stopped, and any checkpoint from before is unharmed. Look for bad "
        "values in the data, or try a lower learning rate or clip_norm."
    )


@dataclass
class LossWatch:
    transport: Transport
    total: float = 0.0  # Over all ranks, in this epoch.

    def __post_init__(self) -> None:
        self._is_free_to_read = self.transport.ranks == 1 and self.transport.device.type == "cpu"
        self._unread: list[tuple[Tensor, int, int]] = []

    def add(self, loss: Tensor, epoch: int, batch: int) -> None:
        """Note the round that began at `batch` of `epoch`. Every rank raises at the same call."""
        if self._is_free_to_read:
            self._accept(loss.item(), epoch, batch)
            return
        self._unread.append((loss, epoch, batch))
        if len(self._unread) == _ROUNDS_PER_READ:
            self.read()

    def read(self) -> None:
        unread, self._unread = self._unread, []
        if unread:
            losses = torch.stack([loss for loss, _, _ in unread]).cpu().double()
            sums = self.transport.add_on_host(losses).tolist()
            for value, (_, epoch, batch) in zip(sums, unread, strict=True):
                self._accept(value, epoch, batch)

    def _accept(self, loss: float, epoch: int, batch: int) -> None:
        if not math.isfinite(loss):
            word = "NaN" if math.isnan(loss) else "infinite"
            raise diverged(
                f"the loss became {word} in epoch {epoch + 1}, in the round that began at batch "
                f"{batch + 1:,}"
            )
        self.total += loss
