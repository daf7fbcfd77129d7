"""How ranks reach each other. One process needs nothing; several use torch.distributed.

Weights travel on the device's own backend. Everything that the host must read (who has data, who
was told to stop) travels over gloo, so that reading it never waits for a GPU.
"""

import atexit
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from wattshed.model.errors import BadInputError, WattshedError
from wattshed.model.text import counted, quoted

T = TypeVar("T")


class Transport:
    """A single process. With more, every rank must make the same calls in the same order."""

    rank = 0
    ranks = 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def start_adding(self, tensor: Tensor) -> Callable[[], object]:
        """Start summing `tensor` over ranks, in place. The result waits for the sum."""
        return lambda: None

    def start_counting(self, counts: Sequence[int]) -> Callable[[], Sequence[int]]:
        """Start summing `counts` over ranks. The result waits for the sums and returns them."""
        return lambda: counts

    def add_on_host(self, tensor: Tensor) -> Tensor:
        """Sum a CPU tensor over ranks, in place."""
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        """Give every rank the first rank's values."""

    def exchange(self, value: T) -> list[T]:
        """Every rank's `value`."""
        return [value]

    def collect(self, value: T) -> list[T]:
        """Every rank's `value` on the first rank, and nothing on the others."""
        return [value]

    def lead(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank alone. Every rank gets its result, or its error."""
        return work()

    def check_same(self, **arguments: object) -> None:
        """Ranks that disagree on these would wait for each other in different calls."""
        every = self.exchange(arguments)
        for name in arguments:
            if any(other[name] != every[0][name] for other in every):
                raise BadInputError(f"the ranks differ in {name}. Give every rank the same.")


class Distributed(Transport):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.rank = dist.get_rank()
        self.ranks = dist.get_world_size()
        self._host = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
        self._weights = self._host if device.type == "cpu" else None

    def start_adding(self, tensor: Tensor) -> Callable[[], object]:
        wait: Callable[[], object] = dist.all_reduce(
            tensor, group=self._weights, async_op=True
        ).wait
        return wait

    def start_counting(self, counts: Sequence[int]) -> Callable[[], Sequence[int]]:
        sums = torch.tensor(counts, dtype=torch.int64)
        work = dist.all_reduce(sums, group=self._host, async_op=True)

        def wait() -> Sequence[int]:
            work.wait()
            return sums.tolist()

        return wait

    def add_on_host(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self._host)
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        dense = tensor.contiguous()
        dist.broadcast(dense, src=0, group=self._weights)
        tensor.copy_(dense)

    def exchange(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.ranks
        dist.all_gather_object(values, value, group=self._host)
        return values

    def collect(self, value: T) -> list[T]:
        values: list[Any] | None = [None] * self.ranks if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self._host)
        return values or []

    def lead(self, work: Callable[[], T]) -> T:
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except WattshedError as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self._host)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result


def connect(model: object, device: str | torch.device | None) -> Transport:
    """Join the other ranks if torchrun started any, or if the script made a process group."""
    chosen = _choose_device(model, device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
        atexit.register(_leave)
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return Distributed(chosen)
    return Transport(chosen)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _choose_device(model: object, asked: str | torch.device | None) -> torch.device:
    if asked is None:
        first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        if first is not None and first.device.type != "cpu" and "LOCAL_RANK" not in os.environ:
            return first.device
        asked = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(asked)
    except (RuntimeError, TypeError):
        raise BadInputError(f'device={quoted(asked)} is not a device. Try "cuda".') from None
    if device.type != "cuda":
        return device
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise BadInputError(
            f"this rank needs cuda:{index}, and PyTorch sees "
            f"{counted(torch.cuda.device_count(), 'GPU')}. Start one rank for each GPU."
        )
    return torch.device("cuda", index)
