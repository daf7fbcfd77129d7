"""Which trials can take their steps at once."""

import io
import pickle
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType, ModuleType
from typing import TypeVar

from torch import Tensor, nn

from wattshed.train.batches import digest
from wattshed.train.sweeps.trial import Trial

K = TypeVar("K")


def grouped(trials: Iterable[Trial], key: Callable[[Trial], K]) -> dict[K, list[Trial]]:
    groups: dict[K, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(key(trial), []).append(trial)
    return groups


def storage(trial: Trial) -> Hashable:
    """Equal for trials whose tensors fit the same flat buffers, under one type of optimizer."""
    model, optimizer = trial.model, trial.schedule.optimizer
    tensors = (*model.named_parameters(), *model.named_buffers())
    shapes = tuple((name, tensor.shape, tensor.dtype) for name, tensor in tensors)
    kind: type = type(optimizer)
    return shapes, tuple(trial.layout.describe()), kind, len(optimizer.param_groups)


def program(trial: Trial) -> Hashable:
    """Equal for trials that differ only in the values of their parameters and buffers.

    vmap runs the first trial's Python for all. Comparing its results with the loop's would miss a
    small difference, such as in an epsilon, or one that matters only later.
    """
    described = io.BytesIO()
    try:
        _Describer(described, trial.model).dump(trial.model)
    except Exception:  # What cannot be described is like nothing else.
        return trial.number
    return storage(trial), described.getvalue()


class _Describer(pickle.Pickler):
    """Pickle reaches all that a module holds. What it writes here is only ever compared."""

    def __init__(self, file: io.BytesIO, model: nn.Module) -> None:
        super().__init__(file)
        state = (*model.named_parameters(), *model.named_buffers())
        self._names = {id(tensor): name for name, tensor in state}

    def persistent_id(self, obj: object) -> object:
        if isinstance(obj, Tensor):
            return self._names.get(id(obj)) or f"{obj.shape} {obj.dtype} {digest(obj)}"
        if isinstance(obj, FunctionType):
            held = [cell.cell_contents for cell in obj.__closure__ or ()]
            return [id(obj.__code__), held, obj.__defaults__, obj.__kwdefaults__]
        return id(obj) if isinstance(obj, type | ModuleType) else None
