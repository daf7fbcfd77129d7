"""What a trainer's run and a sweep's have in common: their place in the data, and their rounds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from wattshed.train.batches import Batch
from wattshed.train.options import Options, Say
from wattshed.train.randomness import get_streams, set_streams
from wattshed.train.transport import Transport


@dataclass
class Position:
    """How far a run has come. Batches are counted over all learners of all ranks."""

    seed: int
    rounds: int = 0
    batches: int = 0
    epochs: int = 0
    batches_in_epoch: int = 0
    # Which call of `fit` this is, and the epoch and batch at which it began.
    fit: int = 0
    fit_began: int = 0
    fit_began_at_batch: int = 0
    losses: list[float] = field(default_factory=list)  # The mean of each finished epoch.
    evaluations: list[tuple[int, float, float]] = field(default_factory=list)
    seconds: float = 0.0


@dataclass
class Requests:
    """What any one rank may ask of all, at the end of a round."""

    stop: bool = False
    save: bool = False
    out_of_time: bool = False


class Run(ABC):
    """All that `Fit` and `Checkpointer` know of what they drive."""

    def __init__(self, options: Options, transport: Transport, say: Say, seed: int) -> None:
        self.options = options
        self.transport = transport
        self.say = say
        self.position = Position(seed)
        self.own_batches_in_epoch = 0
        self.saved_streams: dict[str, Any] | None = None
        self._has_begun = False

    @property
    @abstractmethod
    def batches_per_round(self) -> int:
        """The most that this rank wants for the next round."""

    @abstractmethod
    def round(self, batches: Sequence[Batch], requests: Requests) -> Tensor | None:
        """Train, on every rank. None if there was nothing to train on."""

    @abstractmethod
    def publish(self) -> None:
        """Bring the user's modules up to date. Every rank must call it."""

    @abstractmethod
    def take_loaded_weights(self, fit: int) -> None:
        """Go on from the user's modules, if they have changed them. Every rank must call it.

        A resumed script loads its weights again, and then the checkpoint's are the later ones.
        """

    def begin(self) -> None:
        """Take up the random streams, only now so that the script's own set-up draws as before."""
        if not self._has_begun:
            self.take_loaded_weights(fit=0)
        if not self._has_begun and self.saved_streams is not None:
            set_streams(self.saved_streams, self.transport.device)
        self._has_begun = True

    def streams(self) -> dict[str, Any]:
        waiting = None if self._has_begun else self.saved_streams
        return waiting or get_streams(self.transport.device)

    def leave_epoch(self) -> None:
        self.position.epochs += 1
        self.position.batches_in_epoch = self.own_batches_in_epoch = 0

    def _advance(self, own_batches: int, all_batches: int) -> None:
        position = self.position
        position.rounds += 1
        position.batches += all_batches
        position.batches_in_epoch += all_batches
        self.own_batches_in_epoch += own_batches


RunT = TypeVar("RunT", bound=Run)
