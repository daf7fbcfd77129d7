"""From what was asked to a sweep that this machine can run. Every refusal comes from here."""

import math
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

from msgspec import Struct

from wattshed.config.settings import NodeSettings, Settings
from wattshed.hardware.claims import Claims, this_sweep
from wattshed.hardware.knobs.client import Knobs
from wattshed.hardware.knobs.knob import (
    CPU,
    GPU_KNOBS,
    InUseError,
    NotPermittedError,
    Offer,
    UnsupportedError,
    Value,
)
from wattshed.hardware.knobs.leases import live_lease
from wattshed.hardware.visible import named_gpus, visible_gpus
from wattshed.model.errors import BadInputError, WattshedError
from wattshed.model.machines.device import OUTSIDER
from wattshed.model.measurements.readings import GpuReading, Reading
from wattshed.model.text import pack, quoted
from wattshed.node.agent.inventory import occupant_of
from wattshed.sweep.kernels.catalogue import FRAMEWORKS, KERNELS, install_command
from wattshed.sweep.records import KNOB_LABELS, THREADS, Gpu, Sweep, Workload
from wattshed.sweep.values import choose_values, nearest, thread_offer

MAX_RUNS = 20_000
# A GPU's sensor averages over a second, where RAPL does not average at all.
_GPU_RUN_S, _CPU_RUN_S = 3.0, 1.0


class Request(Struct, frozen=True):
    """An empty tuple leaves the choice to us."""

    values: dict[str, tuple[Value, ...]]
    command: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    frameworks: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    repeats: int = 3
    duration_s: float | None = None
    scale: float | None = None


class Designer:
    def __init__(
        self, reading: Reading, knobs: Knobs, settings: Settings, node: NodeSettings
    ) -> None:
        self._reading = reading
        self._knobs = knobs
        self._settings, self._node = settings, node
        self.notes: list[str] = []

    def design(self, request: Request) -> tuple[Sweep, list[GpuReading]]:
        gpus = self._choose_gpus(request)
        workloads = self._workloads(request, gpus)
        asked = request.values or {self._default_knob(gpus): ()}
        offers = {knob: self._offer(knob, gpus) for knob in KNOB_LABELS if knob in asked}
        values = {knob: asked[knob] or choose_values(knob, offers[knob]) for knob in offers}
        runs = math.prod(map(len, values.values())) * len(workloads) * request.repeats
        if runs > MAX_RUNS:
            raise BadInputError(f"that would be {runs:,} runs, and the limit is {MAX_RUNS:,}.")
        for knob, chosen in values.items():
            self._check_values(knob, chosen, gpus)
        default_s = _GPU_RUN_S if gpus else _CPU_RUN_S
        sweep = Sweep(
            gpus=tuple(Gpu(gpu.id, gpu.name) for gpu in gpus),
            workloads=workloads,
            values=values,
            reference={knob: nearest(values[knob], knob, offers[knob]) for knob in values},
            command=tuple(pack(os.fsencode(word)) for word in request.command),
            directory=pack(os.getcwdb()) if request.command else None,
            duration_s=None if request.command else request.duration_s or default_s,
            scale=request.scale or 1.0,
            cpufreq_driver=offers["governor"].driver if "governor" in offers else None,
        )
        if doubted_clocks(sweep, self._settings):
            self.notes.append("One more run comes first, to see that nobody has locked the clock.")
        return sweep, gpus

    def check_permission(self, sweep: Sweep) -> None:
        for knob in sweep.values:
            for device in devices_of(knob, sweep.gpus):
                if knob in doubted_clocks(sweep, self._settings):
                    # Trying the clock would unlock it. The power limit takes the same right.
                    with suppress(UnsupportedError):
                        self._knobs.check(device, "limit_w")
                else:
                    self._knobs.check(device, knob)

    def _choose_gpus(self, request: Request) -> list[GpuReading]:
        reading = self._reading
        gpu_knob = next((knob for knob in request.values if knob in GPU_KNOBS), None)
        if request.devices:
            gpus = named_gpus(reading.gpus, request.devices)
        elif reading.driver_fault and all(gpu.fault for gpu in reading.gpus):
            raise WattshedError(f"{reading.driver_fault} To sweep the CPU, give --device cpu.")
        else:
            visible = visible_gpus(reading.gpus, os.environ)
            free = [gpu for gpu in visible if not obstacle_on(gpu, self._node)]
            gpus = (free or visible)[:1]
        if gpu_knob and not gpus:
            raise BadInputError(
                f"the {KNOB_LABELS[gpu_knob]} belongs to a GPU, and this sweep has none. The "
                "CPU's knobs are --cpu-limit, --cpu-freq, --governor and --threads."
            )
        for gpu in gpus:
            if obstacle := obstacle_on(gpu, self._node):
                raise BadInputError(f"{obstacle} Wait for it, or choose another with --device.")
        return gpus

    def _workloads(self, request: Request, gpus: Sequence[GpuReading]) -> tuple[Workload, ...]:
        if request.command:
            _check_command(request)
            return (Workload(),)
        if len(gpus) > 1:
            raise BadInputError("the kernels run on one GPU. Give --device just one.")
        wanted = request.frameworks or FRAMEWORKS
        missing = [name for name in wanted if find_spec(name) is None]
        hints = [
            f"{name} is not installed: {install_command(name, bool(gpus))}" for name in missing
        ]
        if len(missing) == len(wanted):
            raise BadInputError("\n".join(["there is no framework to run the kernels in.", *hints]))
        self.notes += [f"Skipped, because {hint}" for hint in hints]
        return tuple(
            Workload(kernel, framework, precision)
            for kernel in request.kernels or KERNELS
            for precision in request.precisions or ("fp32",)
            for framework in wanted
            if framework not in missing
        )

    def _default_knob(self, gpus: Sequence[GpuReading]) -> str:
        """The first that has a range here. Only a CPU sweep goes on without permission."""
        for knob in ("limit_w", "gpu_clock_mhz") if gpus else ("cpu_freq_mhz",):
            with suppress(UnsupportedError):
                try:
                    if len(choose_values(knob, self._offer(knob, gpus))) > 1:
                        if not gpus:
                            self._knobs.check(CPU, knob)
                        return knob
                except NotPermittedError as error:
                    if gpus:
                        raise
                    self.notes.append(f"Only the thread count is swept: {error}")
        return THREADS

    def _offer(self, knob: str, gpus: Sequence[GpuReading]) -> Offer:
        """With several GPUs, the range that they share."""
        offers = [self._knobs.offer(device, knob) for device in devices_of(knob, gpus)]
        if not offers:
            return thread_offer()
        if any(offer.low is None for offer in offers):
            return offers[0]
        return offers[0]._replace(
            current=min(float(offer.current or 0) for offer in offers),
            low=max(offer.low or 0 for offer in offers),
            high=min(offer.high or 0 for offer in offers),
        )

    def _check_values(self, knob: str, values: Sequence[Value], gpus: Sequence[GpuReading]) -> None:
        for device in devices_of(knob, gpus):
            if lease := live_lease(device, knob):
                raise InUseError(f"the {KNOB_LABELS[knob]} is leased to process {lease.holder[0]}.")
            offer = self._knobs.offer(device, knob)
            for value in values:
                offer.check(device, knob, value)
        most = thread_offer().high or 1
        if knob == THREADS and not all(1 <= int(value) <= most for value in values):
            raise BadInputError(f"--threads can be from 1 to {most:g} here.")


def devices_of(knob: str, gpus: Sequence[Gpu | GpuReading]) -> list[str]:
    return [] if knob == THREADS else [gpu.id for gpu in gpus] if knob in GPU_KNOBS else [CPU]


def doubted_clocks(sweep: Sweep, settings: Settings) -> list[str]:
    """The swept knobs that the owner may have locked."""
    clocks = (
        () if settings.power.clock_ceilings == "always" else ("gpu_clock_mhz", "memory_clock_mhz")
    )
    return [knob for knob in clocks if knob in sweep.values]


def obstacle_on(gpu: GpuReading, node: NodeSettings) -> str | None:
    """Why this GPU cannot be swept now."""
    if gpu.fault:
        return f"GPU {gpu.index} has a fault: {gpu.fault.rstrip('.')}."
    if use := occupant_of(gpu, node, Claims(), this_sweep()):
        return f"GPU {gpu.index} is in use{use.removeprefix(OUTSIDER)}."
    for lease in filter(None, (live_lease(gpu.board_id, knob) for knob in GPU_KNOBS)):
        if lease.holder[0] != os.getpid():
            return f"GPU {gpu.index} is in use by process {lease.holder[0]}."
    return None


def _check_command(request: Request) -> None:
    for_kernels = request.kernels, request.frameworks, request.precisions
    if any(for_kernels) or request.duration_s or request.scale:
        raise BadInputError(
            "--kernel, --framework, --precision, --duration and --scale are for the built-in "
            f"kernels, and {quoted(request.command[0])} was given as a command."
        )
    if not shutil.which(request.command[0]):
        raise BadInputError(f"cannot run {quoted(request.command[0])}: there is no such program.")
