"""The vectorised forward and backward passes through `torch.compile`."""

import torch
from torch import Tensor, nn

from wattshed.train.batches import Batch, with_tensors
from wattshed.train.engines.vectorised import Vectorised
from wattshed.train.learners import Learners
from wattshed.train.objective import Objective


class Compiled(Vectorised):
    name = "compiled"

    def __init__(self, learners: Learners, objective: Objective, sample: Batch) -> None:
        super().__init__(learners, objective, sample)
        scored = _Scored(learners.each[0].module, objective)
        names = [f"module.{name}" for name in self._names]

        def one_loss(state: list[Tensor], inputs: list[Tensor]) -> Tensor:
            tensors = dict(zip(names, state, strict=True))
            loss: Tensor = torch.func.functional_call(
                scored, tensors, (with_tensors(sample, inputs),)
            )
            return loss

        def all_losses(state: list[Tensor], inputs: list[Tensor]) -> Tensor:
            losses: Tensor = torch.vmap(one_loss, randomness="different")(state, inputs)
            return losses

        # Dynamo allows a few compilations for each code object, so each engine brings its own.
        all_losses.__code__ = all_losses.__code__.replace()
        self._compiled = torch.compile(all_losses, fullgraph=True, dynamic=False)

    def _losses(self, inputs: list[Tensor]) -> Tensor:
        return self._compiled(self._state, inputs)


class _Scored(nn.Module):
    """The loss as a module, so that its own reads of parameters see the stacked ones too."""

    def __init__(self, module: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.module = module
        self.objective = objective

    def forward(self, batch: Batch) -> Tensor:
        return self.objective.loss(self.module, batch)
