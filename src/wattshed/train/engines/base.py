"""What the rest of the trainer expects of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from wattshed.model.text import shorten
from wattshed.train.batches import Batch, form
from wattshed.train.learners import Learners
from wattshed.train.objective import Objective


class UnsupportedError(Exception):
    """This engine would not train the model as the loop does. The message says why."""


class Engine(ABC):
    name: ClassVar[str]
    # Whether it draws the same dropout masks as the loop, from the same random state.
    draws_like_loop: ClassVar[bool] = True

    def __init__(self, learners: Learners, objective: Objective, sample: Batch) -> None:
        self._learners = learners
        self._objective = objective
        self._form = form(sample)

    def accepts(self, batches: Sequence[Batch]) -> bool:
        """Whether every learner has a batch, of the form that the engine was checked on."""
        return len(batches) == self._learners.count and all(form(b) == self._form for b in batches)

    @abstractmethod
    def backward(self, batches: Sequence[Batch]) -> Tensor:
        """Give the learners the gradients of their batches. Return the sum of their losses."""


def store(gradients: Sequence[Tensor | None], views: list[Tensor]) -> list[bool]:
    """Copy gradients into the flat buffers, with zeros for None. Return which were there."""
    values = [
        torch.zeros_like(view) if gradient is None else gradient
        for view, gradient in zip(views, gradients, strict=True)
    ]
    torch._foreach_copy_(views, values)
    return [gradient is not None for gradient in gradients]


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )


def reason(error: Exception) -> str:
    """Why an engine failed, in one clause."""
    if isinstance(error, UnsupportedError):
        return str(error)
    if is_out_of_memory(error):
        return "it ran out of memory"
    first_line = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return f"it raised {type(error).__name__} ({shorten(first_line, 160)})"
