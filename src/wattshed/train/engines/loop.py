"""The reference engine: each learner's own module, one after another, as in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wattshed.model.errors import BadInputError
from wattshed.train.batches import Batch
from wattshed.train.engines.base import Engine


class Loop(Engine):
    name = "loop"
    _has_seen_gradient = False

    def accepts(self, batches: Sequence[Batch]) -> bool:
        return True

    def backward(self, batches: Sequence[Batch]) -> Tensor:
        self._learners.clear_gradients()
        total = None
        for learner, batch in zip(self._learners.each, batches, strict=False):
            loss = self._objective.loss(learner.module, batch)
            if loss.requires_grad:
                self._objective.scaled(loss).backward()  # type: ignore[no-untyped-call]
            learner.reattach()
            total = loss.detach() if total is None else total + loss.detach()
        if total is None:
            return torch.zeros((), device=self._learners.layout.device)
        if not self._has_seen_gradient:
            self._check_for_gradient()
        return total

    def _check_for_gradient(self) -> None:
        if all(p.grad is None for learner in self._learners.each for p in learner.parameters):
            raise BadInputError(
                "the loss gave no parameter a gradient. It must use the model that it is given, "
                "as in loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])."
            )
        self._has_seen_gradient = True
