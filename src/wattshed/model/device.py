"""The machines and devices that jobs run on."""

import re

from msgspec import Struct

CPU_TYPE = "CPU"


class Device(Struct, frozen=True):
    """A GPU, a MIG slice or a CPU slot. `id` is unique in the cluster: for a GPU, its UUID."""

    id: str
    node: str
    type: str
    index: int
    memory_bytes: int | None = None
    idle_w: float | None = None
    # The power limits that the queue may set, from the one that it found downwards.
    # Empty where it may set none.
    limits_w: tuple[float, ...] = ()
    # Why no job may start here just now: a fault, or an outsider's process.
    obstacle: str | None = None

    @property
    def is_gpu(self) -> bool:
        return self.type != CPU_TYPE

    @property
    def label(self) -> str:
        return f"{'gpu' if self.is_gpu else 'cpu'}{self.index}"


class Node(Struct, frozen=True):
    """One machine. `cpus` and `memory_bytes` are what the queue may hand out."""

    name: str
    devices: tuple[Device, ...]
    cpus: int | None = None
    memory_bytes: int | None = None
    budget_w: float | None = None
    # Set on a machine that should have GPUs while its driver shows none.
    driver_fault: str | None = None


def type_matches(wanted: str, device_type: str) -> bool:
    """Whether "a100" or "rtx4090" names a type. "A10" does not name an A100, nor "L40" an L40S."""
    target = "".join(_words(wanted))
    words = _words(device_type)
    return any(
        "".join(words[first:last]) == target
        for first in range(len(words))
        for last in range(first + 1, len(words) + 1)
    )


def short_type(device_type: str) -> str:
    """A type without its maker's brand names, for narrow columns."""
    return re.sub(r"^(?:(?:NVIDIA|Tesla|GeForce|AMD|Instinct) +)+", "", device_type)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())
