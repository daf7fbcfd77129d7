"""Building and copying modules without memory for their weights."""

# ruff: noqa: SIM905

import copy
from collections.abc import Callable
from math import prod
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from wattshed.predict.capture.as_on_cuda import without_moves
from wattshed.predict.capture.recorder import Recorder

T = TypeVar("T")

_MAX_REAL_ELEMENTS = 2**22
_FACTORIES = frozenset(["empty", "zeros", "ones", "full", "rand", "randn"])
_FILLS = frozenset(
    "uniform_ normal_ trunc_normal_ kaiming_uniform_ constant_ fill_ zero_ erfinv_ mul_ add_ div_ "
    "clamp_".split()
)


def build_weightless(factory: Callable[[], T]) -> T:
    """Call a factory of modules. Parameters get only a shape; small constants keep their values."""
    hook = nn.modules.module.register_module_parameter_registration_hook(_without_data)
    try:
        with torch.random.fork_rng(devices=[]), _NoLargeTensors():
            try:
                return factory()
            except RuntimeError:  # It computes with a weight and a constant together.
                with torch.device("meta"):
                    return factory()
    finally:
        hook.remove()


def shape_only_copy(model: nn.Module, recorder: Recorder, dtype: torch.dtype | None) -> nn.Module:
    """A copy to run, so that the caller's model keeps its weights, its mode and its caches."""
    stand_ins: dict[int, Any] = {}
    for module in model.modules():
        for value in (*module._parameters.values(), *module._buffers.values()):
            if value is not None and id(value) not in stand_ins:
                stand_ins[id(value)] = _stand_in(value, recorder, dtype)
        for value in vars(module).values():
            if isinstance(value, torch.Tensor) and id(value) not in stand_ins:
                stand_ins[id(value)] = recorder.stand_in(value)
    return copy.deepcopy(model, stand_ins)


def _stand_in(tensor: torch.Tensor, recorder: Recorder, dtype: torch.dtype | None) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        raise ValueError("it has lazy modules. Run one batch through it first")
    stand_in = recorder.stand_in(tensor, dtype if tensor.is_floating_point() else None)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(stand_in, tensor.requires_grad)
    return stand_in


def _without_data(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    if parameter is None or parameter.is_meta or nn.parameter.is_lazy(parameter):
        return None
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


class _NoLargeTensors(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _FILLS:
            target = args[0] if args else kwargs["tensor"]
            if target.is_meta:
                return target
        if str(kwargs.get("device")) != "meta":
            func, args, kwargs = without_moves(name, func, args, kwargs)
        if name in _FACTORIES and _elements(args, kwargs) > _MAX_REAL_ELEMENTS:
            kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)


def _elements(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    size = kwargs.get("size", args[0] if args and isinstance(args[0], tuple | list) else args)
    return int(prod(size))
