"""NVIDIA cards and their MIG slices, through NVML."""

from collections.abc import Callable
from typing import Any

import pynvml as nvml
from msgspec.structs import replace

from wattshed.hardware.gpm import OccupancyGauges
from wattshed.hardware.gpu import Board, CardError, DriverError, NoDriverError, checked_processes
from wattshed.hardware.sysfs import has_pci_gpu
from wattshed.model.readings import GpuProcess, GpuReading

_PCI_VENDOR = "0x10de"
_FATAL = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)
# Reasons for a lowered clock. The second is hardware slowdown, two thermal ones and power brake.
_CAPPED, _HOT = 0x4, 0x8 | 0x20 | 0x40 | 0x80


class Nvidia:
    def __init__(self) -> None:
        self._gauges = OccupancyGauges()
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
        return str(_required(nvml.nvmlDeviceGetUUID, _handle(number)))

    def read_sensor(self, number: int, counter: bool) -> tuple[float | None, float | None]:
        handle = _handle(number)
        energy = _optional(nvml.nvmlDeviceGetTotalEnergyConsumption, handle) if counter else None
        return _from_milli(energy), _from_milli(_optional(nvml.nvmlDeviceGetPowerUsage, handle))

    def describe(self, number: int, board: Board) -> Board:
        handle = _handle(number)
        card = _read_card(handle, number, board.id)
        pci = _optional(nvml.nvmlDeviceGetPciInfo, handle)
        board = replace(board, bus_id=pci and f"{pci.domain:08x}:{pci.bus:02x}:{pci.device:02x}")
        mig_mode = _optional(nvml.nvmlDeviceGetMigMode, handle)
        if not mig_mode or mig_mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return replace(
                board, gpus=(self._measured(_with_contents(card, handle), handle, handle),)
            )
        slices = _slice_handles(handle)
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


def _required(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except Exception as error:
        raise CardError(str(error)) from None


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    """The call's answer, or None if this card or driver has none. A lost card still raises."""
    try:
        return call(*arguments)
    except Exception as error:  # Beside NVMLError, pynvml raises UnicodeDecodeError and Exception.
        if getattr(error, "value", None) in _FATAL:
            raise CardError(str(error)) from None
        return None


def _handle(number: int) -> Any:
    return _required(nvml.nvmlDeviceGetHandleByIndex, number)


def _from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1000


def _read_card(handle: Any, index: int, uuid: str) -> GpuReading:
    low, high = _optional(nvml.nvmlDeviceGetPowerManagementLimitConstraints, handle) or (None, None)
    limit = _optional(nvml.nvmlDeviceGetPowerManagementLimit, handle)
    utilization = _optional(nvml.nvmlDeviceGetUtilizationRates, handle)
    reasons = _optional(nvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if reasons is None:  # its name before driver 535
        reasons = _optional(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    return GpuReading(
        id=uuid,
        vendor="nvidia",
        index=index,
        name=_optional(nvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        board_id=uuid,
        limit_w=_from_milli(limit or _optional(nvml.nvmlDeviceGetEnforcedPowerLimit, handle)),
        min_limit_w=_from_milli(low),
        max_limit_w=_from_milli(high),
        default_limit_w=_from_milli(
            _optional(nvml.nvmlDeviceGetPowerManagementDefaultLimit, handle)
        ),
        utilization=utilization and utilization.gpu / 100,
        clock_mhz=_optional(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_GRAPHICS),
        memory_clock_mhz=_optional(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_MEM),
        capped=None if reasons is None else bool(reasons & _CAPPED),
        hot=None if reasons is None else bool(reasons & _HOT),
    )


def _with_contents(gpu: GpuReading, handle: Any) -> GpuReading:
    # The first version of the call counts what the driver reserves as used.
    memory = _optional(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    memory = memory or _optional(nvml.nvmlDeviceGetMemoryInfo, handle)
    return replace(
        gpu,
        memory_bytes=memory and memory.total,
        memory_used_bytes=memory and memory.used,
        processes=_read_processes(handle),
    )


def _read_processes(handle: Any) -> tuple[GpuProcess, ...] | None:
    computing = _optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if computing is None:
        return None
    drawing = _optional(nvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    return checked_processes(
        (process.pid, process.usedGpuMemory, graphics)
        for processes, graphics in ((computing, False), (drawing, True))
        for process in processes
    )


def _slice_handles(handle: Any) -> list[Any]:
    places = range(_optional(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    found = (_optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place) for place in places)
    return [one for one in found if one is not None]


def _read_slice(card: GpuReading, handle: Any) -> GpuReading:
    gpu = replace(
        card,
        id=_required(nvml.nvmlDeviceGetUUID, handle),
        name=_optional(nvml.nvmlDeviceGetName, handle) or f"{card.name} MIG",
        apportioned=True,
    )
    return _with_contents(gpu, handle)


def _slice_sizes(handles: list[Any], gpus: tuple[GpuReading, ...]) -> tuple[float, ...]:
    attributes = [_optional(nvml.nvmlDeviceGetAttributes, handle) for handle in handles]
    if all(one and one.multiprocessorCount for one in attributes):
        return tuple(one.multiprocessorCount for one in attributes)
    return tuple(gpu.memory_bytes or 1 for gpu in gpus)
