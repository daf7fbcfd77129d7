"""Batches as loaders give them: tensors inside any nest of tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

Batch: TypeAlias = Any


def map_leaves(change: Callable[[Any], Any], batch: Batch) -> Batch:
    """A batch of the same form, with `change` applied to everything that is not a container."""
    if isinstance(batch, Tensor):
        return change(batch)
    if type(batch) in (list, tuple):
        return type(batch)([map_leaves(change, part) for part in batch])
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(map_leaves(change, part) for part in batch))
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        changed.update({key: map_leaves(change, part) for key, part in batch.items()})
        return changed
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_leaves(change, getattr(batch, field.name)))
        return record
    return change(batch)


def leaves(batch: Batch) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, batch)
    return found


def tensors(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)]


def with_tensors(batch: Batch, replacements: Iterable[Tensor]) -> Batch:
    """`batch` with its tensors replaced, in the order of `tensors`."""
    supply = iter(replacements)
    return map_leaves(lambda leaf: next(supply) if isinstance(leaf, Tensor) else leaf, batch)


def form(batch: Batch) -> Batch:
    """All of a batch but its tensors' values. Batches of equal form can share one kernel call."""
    return map_leaves(_leaf_form, batch)


def _leaf_form(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.layout
    if leaf is None or isinstance(leaf, str | bytes | int | float):
        return leaf
    return object()  # It may hide tensors, so it equals nothing.


def stacked(batches: Sequence[Batch]) -> list[Tensor]:
    """The tensors of batches of one form, each with a new first dimension for the learner."""
    return [torch.stack(column) for column in zip(*map(tensors, batches), strict=True)]


def to_device(batch: Batch, device: torch.device) -> Batch:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=True)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move, batch)


def digest(batch: Batch) -> str:
    """A name for the batch's values that is the same in every process."""
    summary = hashlib.sha256()
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor):
            values = leaf.detach().cpu().to_dense().flatten().contiguous()
            summary.update(values.view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, str | int | float):
            summary.update(repr(leaf).encode())
    return summary.hexdigest()
