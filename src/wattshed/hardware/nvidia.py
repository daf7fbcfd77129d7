"""NVIDIA cards and their MIG slices, through NVML."""

import os
from typing import Any

import pynvml as nvml
from msgspec.structs import replace

from wattshed.hardware.gpm import OccupancyGauges
from wattshed.hardware.gpu import Board, DriverError, NoDriverError, checked_processes
from wattshed.hardware.nvidia_health import BoardHealth
from wattshed.hardware.nvml_calls import optional, required
from wattshed.hardware.sysfs import has_pci_gpu, sysfs_paths
from wattshed.model.measurements.readings import GpuProcess, GpuReading

_PCI_VENDOR = "0x10de"
_PROHIBITED = "its compute mode is PROHIBITED. To allow jobs: sudo nvidia-smi -i {} -c DEFAULT"
_EXCLUSIVE = (nvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD, nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
# Terminals and browsers are listed as computing and as drawing. So are simulators and renderers,
# which hold more memory than this.
_DESKTOP_BYTES = 1 << 30
# Reasons for a lowered clock: hardware slowdown, two thermal ones and power brake.
_HOT = 0x8 | 0x20 | 0x40 | 0x80
_CLOCK_SETTING = 0x2  # Some drivers give this one for a lock.


class Nvidia:
    def __init__(self) -> None:
        self._gauges = OccupancyGauges()
        self._health: dict[str, BoardHealth] = {}
        self._clock_ranges: dict[str, tuple[int, int] | None] = {}
        self._is_wsl = bool(sysfs_paths("class/misc/dxg"))
        try:
            nvml.nvmlInit()
        except Exception as error:
            raise _start_error(error) from None

    def count(self) -> int:
        try:
            return int(nvml.nvmlDeviceGetCount())
        except Exception as error:
            raise _start_error(error) from None

    def identify(self, number: int) -> str:
        return str(required(nvml.nvmlDeviceGetUUID, _handle(number)))

    def read_sensor(self, number: int, counter: bool) -> tuple[float | None, float | None]:
        handle = _handle(number)
        energy = optional(nvml.nvmlDeviceGetTotalEnergyConsumption, handle) if counter else None
        return _from_milli(energy), _from_milli(optional(nvml.nvmlDeviceGetPowerUsage, handle))

    def describe(self, number: int, board: Board) -> Board:
        handle = _handle(number)
        if board.id not in self._health:
            self._health[board.id] = BoardHealth(handle)
            self._clock_ranges[board.id] = _clock_range(handle)
        health = self._health[board.id]
        is_numa_node = optional(nvml.nvmlDeviceGetNumaNodeId, handle) is not None
        mode = optional(nvml.nvmlDeviceGetVirtualizationMode, handle)
        card = replace(
            _read_card(handle, number, board.id),
            clock_range_mhz=self._clock_ranges[board.id],
            sickness=health.sickness(handle),
            host_manages_memory=is_numa_node or self._is_wsl,
            driver=optional(nvml.nvmlSystemGetDriverVersion),
            is_virtual=mode == nvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
        )
        pci = optional(nvml.nvmlDeviceGetPciInfo, handle)
        bus_id = pci and f"{pci.domain:08x}:{pci.bus:02x}:{pci.device:02x}"
        board = replace(board, bus_id=bus_id, errors=health.take_errors())
        mig_mode = optional(nvml.nvmlDeviceGetMigMode, handle)
        if not mig_mode or mig_mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return replace(
                board, gpus=(self._measured(_with_contents(card, handle), handle, handle),)
            )
        board, slices = replace(board, sliced=True), _slice_handles(handle)
        if not slices:
            fault = "MIG is on, and it has no slices. Create some with nvidia-smi mig."
            return replace(board, gpus=(replace(card, fault=fault),))
        gpus = tuple(self._measured(_read_slice(card, one), handle, one) for one in slices)
        return replace(board, gpus=gpus, sizes=_slice_sizes(slices, gpus))

    def _measured(self, gpu: GpuReading, board_handle: Any, handle: Any) -> GpuReading:
        return replace(gpu, occupancy=self._gauges.read(gpu, board_handle, handle))


def _start_error(error: Exception) -> Exception:
    code = getattr(error, "value", None)
    if code == nvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        hint = "There is an NVIDIA card, but no libnvidia-ml.so.1. Install NVIDIA's driver."
        return NoDriverError(hint if has_pci_gpu(_PCI_VENDOR) else "")
    if code == nvml.NVML_ERROR_DRIVER_NOT_LOADED:
        # Clusters put one image, library included, on machines that have no card.
        message = "NVIDIA's driver is not loaded. Try: sudo modprobe nvidia"
        return DriverError(message) if has_pci_gpu(_PCI_VENDOR) else NoDriverError(message)
    if code == nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return DriverError(
            "NVIDIA's driver and library have a version mismatch, as after an upgrade. "
            "Reboot, or reload the driver."
        )
    return DriverError(f"NVIDIA's driver does not start: {error}. See what nvidia-smi says.")


def _handle(number: int) -> Any:
    return required(nvml.nvmlDeviceGetHandleByIndex, number)


def _from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1000


def _read_card(handle: Any, index: int, uuid: str) -> GpuReading:
    low, high = optional(nvml.nvmlDeviceGetPowerManagementLimitConstraints, handle) or (None, None)
    requested = optional(nvml.nvmlDeviceGetPowerManagementLimit, handle)
    enforced = optional(nvml.nvmlDeviceGetEnforcedPowerLimit, handle)
    limit = min(filter(None, (requested, enforced)), default=None)
    utilization = optional(nvml.nvmlDeviceGetUtilizationRates, handle)
    reasons = optional(nvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if reasons is None:  # its name before driver 535
        reasons = optional(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    minor = optional(nvml.nvmlDeviceGetMinorNumber, handle)
    return GpuReading(
        id=uuid,
        vendor="nvidia",
        index=index,
        name=optional(nvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        board_id=uuid,
        limit_w=_from_milli(limit),
        requested_limit_w=_from_milli(requested) if requested and requested != limit else None,
        device_files=() if minor is None else (f"/dev/nvidia{minor}",),
        min_limit_w=_from_milli(low),
        max_limit_w=_from_milli(high),
        default_limit_w=_from_milli(
            optional(nvml.nvmlDeviceGetPowerManagementDefaultLimit, handle)
        ),
        utilization=utilization and utilization.gpu / 100,
        memory_utilization=utilization and utilization.memory / 100,
        clock_mhz=optional(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_GRAPHICS),
        memory_clock_mhz=optional(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_MEM),
        hot=None if reasons is None else bool(reasons & _HOT),
        throttled=None if reasons is None else bool(reasons & ~_CLOCK_SETTING),
    )


def _clock_range(handle: Any) -> tuple[int, int] | None:
    memory_mhz = optional(nvml.nvmlDeviceGetSupportedMemoryClocks, handle)
    steps = memory_mhz and optional(
        nvml.nvmlDeviceGetSupportedGraphicsClocks, handle, max(memory_mhz)
    )
    return (min(steps), max(steps)) if steps else None


def _with_contents(gpu: GpuReading, handle: Any) -> GpuReading:
    mode = optional(nvml.nvmlDeviceGetComputeMode, handle)
    gpu = replace(
        gpu,
        processes=_read_processes(handle),
        exclusive=mode in _EXCLUSIVE,
        fault=_PROHIBITED.format(gpu.index) if mode == nvml.NVML_COMPUTEMODE_PROHIBITED else None,
    )
    # The first version of the call counts what the driver reserves as used.
    memory = optional(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    memory = memory or optional(nvml.nvmlDeviceGetMemoryInfo, handle, unsupported=False)
    if memory is False:  # An integrated GPU, such as a GB10, uses the host's memory.
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return replace(gpu, memory_bytes=host_bytes, host_manages_memory=True)
    return replace(
        gpu, memory_bytes=memory and memory.total, memory_used_bytes=memory and memory.used
    )


def _read_processes(handle: Any) -> tuple[GpuProcess, ...] | None:
    computing = optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if computing is None:
        return None
    computing += optional(nvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    drawing = optional(nvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    heavy = {each.pid for each in computing if (each.usedGpuMemory or 0) >= _DESKTOP_BYTES}
    desktop = {each.pid for each in drawing} - heavy
    return checked_processes(
        (each.pid, each.usedGpuMemory, each.pid in desktop) for each in computing + drawing
    )


def _slice_handles(handle: Any) -> list[Any]:
    places = range(optional(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    found = (optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place) for place in places)
    return [one for one in found if one is not None]


def _read_slice(card: GpuReading, handle: Any) -> GpuReading:
    gpu = replace(
        card,
        id=required(nvml.nvmlDeviceGetUUID, handle),
        name=optional(nvml.nvmlDeviceGetName, handle) or f"{card.name} MIG",
        apportioned=True,
    )
    return _with_contents(gpu, handle)


def _slice_sizes(handles: list[Any], gpus: tuple[GpuReading, ...]) -> tuple[float, ...]:
    attributes = [optional(nvml.nvmlDeviceGetAttributes, handle) for handle in handles]
    if all(one and one.multiprocessorCount for one in attributes):
        return tuple(one.multiprocessorCount for one in attributes)
    return tuple(gpu.memory_bytes or 1 for gpu in gpus)
