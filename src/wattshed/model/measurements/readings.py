"""What a machine's sensors say at one moment. Unknown is None.

Joules and measured seconds count up from when the meter's state began, and never fall. The energy
of a window is the difference between two readings.
"""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

MPS_SERVER = "nvidia-cuda-mps-server"
Vendor = Literal["nvidia", "amd"]
KERNEL_NAME_LENGTH = 15  # Linux cuts the name of a process to this


class GpuProcess(Struct, frozen=True, omit_defaults=True):
    pid: int
    name: str | None = None  # None for a process that this PID namespace cannot see
    memory_bytes: int | None = None
    graphics: bool = False  # it is part of a desktop, like a display server or a terminal

    def is_one_of(self, names: Collection[str]) -> bool:
        """Either name may have been cut short, as `ps` shows it."""
        own, cut = self.name or "", KERNEL_NAME_LENGTH
        return any(own in (name, name[:cut]) or own[:cut] == name for name in names)


class GpuReading(Struct, frozen=True, omit_defaults=True):
    """One GPU that a job can be given: a whole card, a MIG slice, or one die of two."""

    id: str
    vendor: Vendor
    index: int  # as nvidia-smi or amd-smi shows it; slices have their board's
    name: str
    board_id: str  # power, limits and clocks belong to the board
    device_files: tuple[str, ...] = ()  # those that are its own, or its board's
    ordinal: int | None = None  # to CUDA in PCI bus order, or to HIP; None if in doubt
    memory_bytes: int | None = None
    memory_used_bytes: int | None = None
    # An operating system manages its memory, so memory in use does not show a process.
    host_manages_memory: bool = False
    power_w: float | None = None  # its part of the board's
    limit_w: float | None = None  # the one in force
    requested_limit_w: float | None = None  # only where something else enforces a lower one
    min_limit_w: float | None = None
    max_limit_w: float | None = None
    default_limit_w: float | None = None
    utilization: float | None = None  # the share of time in which any kernel ran
    memory_utilization: float | None = None  # and in which its memory was read or written
    occupancy: float | None = None  # the share of its warp slots in use, idle time included
    clock_mhz: int | None = None
    clock_range_mhz: tuple[int, int] | None = None  # the lowest and highest that it takes
    memory_clock_mhz: int | None = None
    hot: bool | None = None  # heat, or the board's own protection, is holding the clock down
    throttled: bool | None = None  # anything but a lock is holding the clock down, even idleness
    processes: tuple[GpuProcess, ...] | None = None
    fault: str | None = None  # why it cannot be used
    sickness: str | None = None  # it answers, but its driver has reported damage
    driver: str | None = None  # NVIDIA's, as in "580.95.05"
    is_virtual: bool = False  # a vGPU
    exclusive: bool = False  # its compute mode admits one process at a time
    energy_j: float | None = None
    integrated_j: float = 0.0  # the part of `energy_j` that came from power readings
    measured_s: float = 0.0  # the time that `energy_j` covers
    counter_ratio: float | None = None  # of its counter to its power, only while they disagree
    apportioned: bool = False  # `power_w` and `energy_j` are its part of a shared board's

    @property
    def is_under_mps(self) -> bool:
        return any(each.is_one_of([MPS_SERVER]) for each in self.processes or ())

    def workers(self, ignored_names: Collection[str]) -> list[GpuProcess]:
        """The processes that compute on it."""
        computing = (each for each in self.processes or () if not each.graphics)
        return [each for each in computing if not each.is_one_of(ignored_names)]


class HostReading(Struct, frozen=True, omit_defaults=True):
    """The CPUs and memory, from RAPL."""

    busy_s: float | None = None  # CPU time spent by everything on the host since it booted
    package_j: float | None = None
    dram_j: float | None = None
    platform_j: float | None = None  # RAPL's `psys`, which overlaps the other two
    measured_s: float = 0.0  # the time that `package_j` covers
    power_w: float | None = None  # packages and DRAM

    @property
    def energy_j(self) -> float | None:
        return None if self.package_j is None else self.package_j + (self.dram_j or 0.0)


class Reading(Struct, frozen=True, omit_defaults=True):
    at_s: float  # Unix time
    gpus: tuple[GpuReading, ...] = ()
    host: HostReading = HostReading()
    driver_fault: str | None = None
    expects_gpus: bool = False  # it has shown a GPU before, or has a driver that is broken
    hints: tuple[str, ...] = ()  # sentences for `doctor`
    uptime_s: float = 0.0  # a clock that is never set, for the length of a window
