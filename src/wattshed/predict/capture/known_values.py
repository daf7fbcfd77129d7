"""The values of small tensors that depend on no weight: masks, positions, lengths.

Models read these to choose a path ("is anything padded?"), so they are computed for real, beside
the tensors that have only shapes.
"""

from collections.abc import Callable
from typing import Any

import torch

from wattshed.model.errors import BadInputError
from wattshed.predict.capture.tensors import map_tensors, storage_key, tensors_in

_MAX_INTEGERS = 2**20
_MAX_FLOATS = 2**12


class KnownValues:
    def __init__(self) -> None:
        self._storage_of: dict[int, torch.Tensor] = {}

    def remember(self, shape_only: torch.Tensor, values: torch.Tensor) -> None:
        if _is_small(shape_only) and not values.is_meta:
            length = shape_only.untyped_storage().nbytes() // shape_only.element_size()
            self._storage_of[storage_key(shape_only)] = torch.empty(length, dtype=shape_only.dtype)
            self.read(shape_only).copy_(values.detach())

    def forget(self, key: int) -> None:
        self._storage_of.pop(key, None)

    def has(self, tensor: torch.Tensor) -> bool:
        if not tensor.is_meta:
            return True
        storage = self._storage_of.get(storage_key(tensor))
        return storage is not None and storage.dtype == tensor.dtype

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        if not self.has(tensor):
            raise BadInputError(
                "it reads the values in a tensor (an `if` on a tensor, .item(), a boolean index), "
                "and those are not known until it runs with real weights and data. "
                "Give it a form whose shapes and branches do not depend on them."
            )
        storage = self._storage_of[storage_key(tensor)]
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def compute(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        on_host = {"device": "cpu"} if "device" in kwargs else {}
        return function(*map_tensors(self.read, args), **map_tensors(self.read, kwargs) | on_host)

    def follow(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: object
    ) -> None:
        """Work out the values of `result` if they can be known, and otherwise forget them."""
        outputs = list(tensors_in(result))
        if all(map(_is_small, outputs)) and all(map(self.has, tensors_in((args, kwargs)))):
            computed = tensors_in(self.compute(function, args, kwargs))
            for output, values in zip(outputs, computed, strict=True):
                if not self.has(output):  # An operator that works in place has written them.
                    self.remember(output, values)
        else:
            for output in outputs:
                self.forget(storage_key(output))


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= (_MAX_FLOATS if tensor.is_floating_point() else _MAX_INTEGERS)
