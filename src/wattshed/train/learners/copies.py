"""One device's learners: real copies of the module, whose tensors are views of flat buffers."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from wattshed.train.learners.attribute_sync import AttributeSync
from wattshed.train.learners.layout import Layout
from wattshed.train.randomness import OwnStreams


@dataclass
class Learner:
    module: nn.Module
    parameters: list[nn.Parameter]  # One for each slot of the layout, as are the next two.
    weights: list[Tensor]
    gradients: list[Tensor]

    def __post_init__(self) -> None:
        self._addresses = [view.data_ptr() for view in self.weights]

    def reattach(self) -> None:
        """Take back any parameter that the forward pass moved, as `weight.data = ...` does."""
        if [parameter.data_ptr() for parameter in self.parameters] != self._addresses:
            for parameter, view in zip(self.parameters, self.weights, strict=True):
                parameter.data = view.copy_(parameter.detach())


class Learners:
    """A copy of each of `models`, but for the trained weights, which start as zeros.

    Gradients are either on each parameter's `grad`, or *packed* in `self.gradients`. Learners with
    `streams` are independent: each draws its random numbers as if the others were not there.
    """

    def __init__(
        self, models: Sequence[nn.Module], layout: Layout, streams: Sequence[OwnStreams] = ()
    ) -> None:
        self.layout = layout
        self.count = count = len(models)
        self.streams = streams
        self.weights = layout.new_rows(count)
        self.gradients = layout.new_rows(count)
        self.weight_views = layout.views(self.weights)
        self.gradient_views = layout.views(self.gradients)
        self.buffers = {
            name: torch.stack([model.get_buffer(name).detach() for model in models])
            for name, _ in models[0].named_buffers()
        }
        # While gradients are packed: whether each slot has one.
        self.packed: list[bool] | None = None
        self.attribute_sync = AttributeSync()
        self.each = [self._copy(model, row) for row, model in enumerate(models)]
        if any(isinstance(layer, nn.RNNBase) for layer in models[0].modules()):
            # cuDNN advises `flatten_parameters()`, which cannot hold for views of our buffers.
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")

    def _copy(self, model: nn.Module, row: int) -> Learner:
        # `.data` gives each view a version counter of its own, as a separate tensor would have.
        weights = [view[row].data for view in self.weight_views]
        originals = [model.get_parameter(slot.name) for slot in self.layout.slots]
        parameters = list(map(_parameter_like, originals, weights))
        given: dict[int, Any] = {
            id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()
        }
        given.update(zip(map(id, originals), parameters, strict=True))
        given.update({id(b): self.buffers[name][row].data for name, b in model.named_buffers()})
        for layer in model.modules():
            for value in vars(layer).values():
                if isinstance(value, Tensor) and not value.is_leaf:  # `weight_norm` leaves these.
                    given[id(value)] = value.detach().clone()
        module = copy.deepcopy(model, given)
        self.attribute_sync.add(given)
        return Learner(module, parameters, weights, [view[row] for view in self.gradient_views])

    def drawing(self, row: int, *, torch_only: bool = False) -> AbstractContextManager[None]:
        """Around work for one learner that may draw random numbers."""
        return self.streams[row].turn(torch_only=torch_only) if self.streams else nullcontext()

    def clear_gradients(self) -> None:
        self.packed = None
        for learner in self.each:
            for parameter in learner.parameters:
                parameter.grad = None

    def pack_gradients(self) -> list[bool]:
        """Move gradients to the flat buffers, with zeros for those that some learner lacks."""
        if self.packed is None:
            present = [False] * len(self.layout.slots)
            for learner in self.each:
                for slot, parameter in enumerate(learner.parameters):
                    if parameter.grad is None:
                        learner.gradients[slot].zero_()
                    else:
                        learner.gradients[slot].copy_(parameter.grad.to_dense())
                        present[slot] = True
            self.packed = present
        return self.packed

    def unpack_gradients(self) -> None:
        if self.packed is not None:
            for learner in self.each:
                triples = zip(learner.parameters, learner.gradients, self.packed, strict=True)
                for parameter, view, present in triples:
                    parameter.grad = view if present else None
            self.packed = None

    def sparse_slots(self) -> list[bool]:
        """Which slots have sparse gradients. Call it before they are packed."""
        if self.packed is not None:
            return [False] * len(self.layout.slots)
        columns = zip(*(learner.parameters for learner in self.each), strict=True)
        return [any(p.grad is not None and p.grad.is_sparse for p in column) for column in columns]

    def state(self, row: int) -> dict[str, Any]:
        return {
            "weights": [rows[row] for rows in self.weights],
            "buffers": dict(self.each[row].module.named_buffers()),
        } | ({"streams": self.streams[row].state()} if self.streams else {})

    def load_state(self, row: int, state: dict[str, Any]) -> None:
        for rows, saved in zip(self.weights, state["weights"], strict=True):
            rows[row].copy_(saved)
        self.load_buffers(row, state["buffers"])
        if self.streams:
            self.streams[row].load_state(state["streams"])

    def load_buffers(self, row: int, buffers: dict[str, Tensor]) -> None:
        for name, saved in buffers.items():
            put_buffer(self.each[row].module, name, saved.to(self.layout.device))

    def places(self, name: str) -> list[tuple[dict[str, Any], str]]:
        """Each table and key under which the first learner holds a parameter or buffer."""
        module = self.each[0].module
        path, _, key = name.rpartition(".")
        tensor = getattr(module.get_submodule(path), key)
        tables: Sequence[dict[str, Any]] = [
            table for layer in module.modules() for table in (layer._parameters, layer._buffers)
        ]
        return [(table, key) for table in tables for key, value in table.items() if value is tensor]


def put_buffer(module: nn.Module, name: str, value: Tensor) -> None:
    """Set a buffer, in place unless the forward pass has changed its shape."""
    path, _, key = name.rpartition(".")
    table = module.get_submodule(path)._buffers
    current = table.get(key)
    if current is not None and (current.shape, current.dtype) == (value.shape, value.dtype):
        current.detach().copy_(value)
    else:
        table[key] = value.detach().clone()


def _parameter_like(original: nn.Parameter, view: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(view)
    vars(parameter).update(vars(original))
    for hook in (original._backward_hooks or {}).values():
        parameter.register_hook(hook)  # type: ignore[no-untyped-call]
    return parameter
