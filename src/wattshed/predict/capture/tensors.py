"""Finding the tensors inside arguments and results."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(tuple(value.values()))


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list):
        return [map_tensors(change, item) for item in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, Mapping):
        return {key: map_tensors(change, item) for key, item in value.items()}
    return value


def storage_key(tensor: torch.Tensor) -> int:
    """What a tensor and all its views have in common, for as long as one of them lives."""
    return int(tensor.untyped_storage()._cdata)
