"""The shapes and strides that an operator gives on CUDA, without computing it.

Most of PyTorch's shape functions are written in Python and take far longer than a look-up, and a
model repeats a few calls many times, so their answers are kept.
"""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch._dynamo  # The shape functions import it, which would stall the first prediction.
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

from wattshed.predict.capture.tensors import map_tensors, storage_key, tensors_in

_MAX_REMEMBERED = 200_000
_MAX_TRIED_ELEMENTS = 2**24
_NO_SHAPE_FUNCTION = ("fake impl", "'Meta' backend")
_CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


_FIRST_ARGUMENT = object()
_answers: dict[Hashable, object] = {}


def infer(function: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if function.is_view or torch.Tag.inplace_view in function.tags:
        return function(*args, **kwargs)
    question = (function, _signature(args), _signature(tuple(kwargs.items())))
    if question in _answers:
        answer = _answers[question]
        return args[0] if answer is _FIRST_ARGUMENT else _rebuilt(answer)
    result = _as_on_cuda(function, args, kwargs)
    if len(_answers) > _MAX_REMEMBERED:
        _answers.clear()
    inputs = set(map(storage_key, tensors_in((args, kwargs))))
    if args and result is args[0]:
        _answers[question] = _FIRST_ARGUMENT
    elif result is not None and inputs.isdisjoint(map(storage_key, tensors_in(result))):
        _answers[question] = map_tensors(_layout, result)
    return result


def is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and suggest_memory_format(tensor) == torch.channels_last


def _as_on_cuda(function: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if function.overloadpacket.__name__ == "_grouped_mm":  # Its shape function takes only BF16.
        left, right, *rest = args
        return function(left.bfloat16(), right.bfloat16(), *rest, **kwargs).to(left.dtype)
    try:
        result = function(*args, **kwargs)
    except RuntimeError as error:
        if not any(phrase in str(error) for phrase in _NO_SHAPE_FUNCTION):
            raise
        return _guessed(function, args, kwargs)
    if function not in _CONVOLUTIONS or not any(map(is_channels_last, tensors_in(args[:3]))):
        return result
    return map_tensors(
        lambda t: torch.empty_like(t, memory_format=torch.channels_last) if t.dim() == 4 else t,
        result,
    )


def _guessed(function: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """With no shape function, try the operator on zeros, or else copy its first input's shape."""
    inputs = list(tensors_in((args, kwargs)))
    if sum(map(torch.numel, inputs)) <= _MAX_TRIED_ELEMENTS:
        with suppress(Exception):  # It may exist only for CUDA, or refuse zeros.
            args, kwargs = map_tensors(partial(torch.zeros_like, device="cpu"), (args, kwargs))
            return map_tensors(partial(torch.empty_like, device="meta"), function(*args, **kwargs))
    results = tuple(torch.empty_like(inputs[0]) for _ in function._schema.returns)
    return results[0] if len(results) == 1 else results or None


def _layout(tensor: torch.Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _signature(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return _layout(value)
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return (type(value), value)  # 1 and 1.0 are equal, but give results of different types.


def _rebuilt(answer: object) -> object:
    if isinstance(answer, _Layout):
        return torch.empty_strided(answer.shape, answer.strides, dtype=answer.dtype, device="meta")
    if isinstance(answer, list | tuple):
        return type(answer)(map(_rebuilt, answer))
    return answer
