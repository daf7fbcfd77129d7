"""All learners in one pass: the first learner's module, run under `vmap` on stacked tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from wattshed.train.batches import Batch, stacked, with_tensors
from wattshed.train.engines.base import Engine, UnsupportedError, store
from wattshed.train.engines.kernels import LearnerKernels
from wattshed.train.learners.copies import Learners
from wattshed.train.learners.loss import Criterion


class Vectorised(Engine):
    name = "vectorised"
    draws_like_loop = False

    def __init__(self, learners: Learners, criterion: Criterion, sample: Batch) -> None:
        super().__init__(learners, criterion, sample)
        self._sample = sample
        self._weights = [view.data.requires_grad_() for view in learners.weight_views]
        fixed = learners.buffers | _unequal_frozen(learners)
        self._state = [*self._weights, *fixed.values()]
        self._names = [*(slot.name for slot in learners.layout.slots), *fixed]
        self._places = [learners.places(name) for name in self._names]
        self._kernels = LearnerKernels(learners.count, learners.layout.device, learners.streams)
        # vmap draws for all learners from one stream.
        self._randomness = "error" if learners.streams else "different"

    def refresh(self) -> None:
        if not self._learners.attribute_sync.is_even:
            raise UnsupportedError("a number was changed in some of the models alone")

    def backward(self, batches: Sequence[Batch]) -> Tensor:
        with self._undone_on_error():
            losses = self._losses(stacked(batches))
            scaled = self._criterion.scaled(losses.sum())
            gradients = torch.autograd.grad(scaled, self._weights, allow_unused=True)
        self._learners.packed = store(gradients, self._learners.gradient_views)
        return losses.detach()

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """The loop will do the round again, and must find the buffers and streams as they were."""
        buffers = [(rows, rows.clone()) for rows in self._learners.buffers.values()]
        streams = [(own, own.state()) for own in self._learners.streams]
        try:
            yield
        except Exception:
            for rows, before in buffers:
                rows.copy_(before)
            for own, state in streams:
                own.load_state(state)
            raise

    def _losses(self, inputs: list[Tensor]) -> Tensor:
        # One argument is enough for vmap, whose own wrapping of each is slow.
        mapped = torch.vmap(lambda _: self._one_loss(inputs), randomness=self._randomness)
        losses: Tensor = mapped(self._state[0])
        return losses

    def _one_loss(self, inputs: list[Tensor]) -> Tensor:
        # `torch.func.functional_call` does this too, but finds every place again on each call, and
        # does not notice a buffer that the forward pass replaces.
        with self._kernels as kernels:
            swaps = [
                (name, table, key, table[key], kernels.wrap(tensor))
                for name, places, tensor in zip(self._names, self._places, self._state, strict=True)
                for table, key in places
            ]
            try:
                for _, table, key, _, mapped in swaps:
                    table[key] = mapped
                batch = with_tensors(self._sample, map(kernels.wrap, inputs))
                loss = self._criterion.loss(self._learners.each[0].module, batch)
                for name, table, key, _, mapped in swaps:
                    if table[key] is not mapped:
                        raise UnsupportedError(f"the forward pass reassigns {name}")
                return loss
            finally:
                for _, table, key, own, _ in swaps:
                    table[key] = own


def _unequal_frozen(learners: Learners) -> dict[str, Tensor]:
    """The frozen parameters for which the first learner's cannot serve all, stacked."""
    stacks = {}
    for name, first in learners.each[0].module.named_parameters():
        if not first.requires_grad:
            column = [learner.module.get_parameter(name) for learner in learners.each]
            if not all(each.is_set_to(first) or torch.equal(each, first) for each in column):
                stacks[name] = torch.stack(list(column))
    return stacks


class Compiled(Vectorised):
    """The same forward and backward passes, through `torch.compile`."""

    name = "compiled"

    def __init__(self, learners: Learners, criterion: Criterion, sample: Batch) -> None:
        super().__init__(learners, criterion, sample)
        scored = _Scored(learners.each[0].module, criterion)
        names = [f"module.{name}" for name in self._names]
        randomness = self._randomness

        def one_loss(state: list[Tensor], inputs: list[Tensor]) -> Tensor:
            tensors = dict(zip(names, state, strict=True))
            loss: Tensor = torch.func.functional_call(
                scored, tensors, (with_tensors(sample, inputs),)
            )
            return loss

        def all_losses(state: list[Tensor], inputs: list[Tensor]) -> Tensor:
            losses: Tensor = torch.vmap(one_loss, randomness=randomness)(state, inputs)
            return losses

        # Dynamo allows a few compilations for each code object, so each engine brings its own.
        all_losses.__code__ = all_losses.__code__.replace()
        self._compiled = torch.compile(all_losses, fullgraph=True, dynamic=False)

    def _losses(self, inputs: list[Tensor]) -> Tensor:
        return self._compiled(self._state, inputs)


class _Scored(nn.Module):
    """The loss as a module, so that its own reads of parameters see the stacked ones too."""

    def __init__(self, module: nn.Module, criterion: Criterion) -> None:
        super().__init__()
        self.module = module
        self.criterion = criterion

    def forward(self, batch: Batch) -> Tensor:
        return self.criterion.loss(self.module, batch)
