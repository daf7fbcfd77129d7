"""The energy and the use of this host's GPUs and CPUs, while a point runs."""

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from wattshed.hardware.survey import Surveyor
from wattshed.hardware.visible import named_gpus
from wattshed.metering.sampler import Sampler
from wattshed.metering.window import Result, Window
from wattshed.model.errors import located
from wattshed.model.measurements.energy import known_sum
from wattshed.model.measurements.readings import GpuReading
from wattshed.serve.load import cpu_use
from wattshed.serve.load_result import CpuUse, Gpu, GpuUse, Point

_PERIOD_S = 0.5
# A GPU serves a replica if it draws this much more than when idle.
_LEAST_RISE_W, _LEAST_RISE_SHARE = 5.0, 0.1
_BUSY = 0.2


class Usage(NamedTuple):
    energy: Result
    gpus: tuple[GpuUse, ...]
    cpu: CpuUse


class Meters:
    """`servers` holds the listening processes of each URL, where they could be found."""

    def __init__(self, devices: Sequence[str] | None, servers: Sequence[frozenset[int]]) -> None:
        self._servers = servers
        self._pids = frozenset().union(*servers) if all(servers) else frozenset[int]()
        self._sampler = Sampler(Surveyor().survey)
        first = self._sampler.sample()
        self._gpus = list(first.gpus)
        if devices is not None:
            with located("--device"):
                self._gpus = named_gpus(first.gpus, devices)
        self._named = devices is not None
        self.has_sensors = bool(self._gpus) or first.host.package_j is not None
        self.finds_server = bool(self._pids)
        self.fault = first.driver_fault
        self.idle: Usage | None = None

    def start(self) -> "Recording":
        return Recording(self._sampler, self._gpus, self._pids)

    def busy_beforehand(self) -> list[GpuReading]:
        busy = {use.id for use in self._idle_uses().values() if (use.utilization or 0) > _BUSY}
        return [gpu for gpu in self._gpus if gpu.id in busy]

    def gpus(self, points: Sequence[Point]) -> tuple[Gpu, ...]:
        idle = self._idle_uses()
        owners = self._owners_by_power(points)
        # A light load may not show in a replica's watts.
        held = {gpu: n for gpu, n in self._owners_by_process().items() if n not in owners.values()}
        owners = held | owners
        if self._named and not (owners or self.finds_server):  # Nothing else shows which served.
            owners = {gpu.id: len(self._servers) for gpu in self._gpus}
        return tuple(
            Gpu(
                id=gpu.id,
                name=gpu.name,
                idle_w=idle[gpu.id].power_w if idle else None,
                replica=owners.get(gpu.id),
            )
            for gpu in self._gpus
        )

    def _idle_uses(self) -> dict[str, GpuUse]:
        return {use.id: use for use in self.idle.gpus} if self.idle else {}

    def _owners_by_power(self, points: Sequence[Point]) -> dict[str, int]:
        """Power comes first, since a process often holds GPUs that it never uses."""
        idle, others = self._idle_uses(), {gpu.id for gpu in self.busy_beforehand()}
        owners: dict[str, int] = {}
        for point in sorted(points, key=lambda point: point.replicas):
            for use in point.gpus:
                idle_w = idle[use.id].power_w if idle and use.id not in others else None
                if idle_w is None or use.power_w is None:
                    continue
                if use.power_w - idle_w > max(_LEAST_RISE_W, idle_w * _LEAST_RISE_SHARE):
                    owners.setdefault(use.id, point.replicas)
        return owners

    def _owners_by_process(self) -> dict[str, int]:
        owners: dict[str, int] = {}
        listed = self._sampler.sample().gpus
        for replica, pids in enumerate(self._servers, 1):
            tree = cpu_use.tree_cpu_s(pids)
            for gpu in listed:
                if any(process.pid in tree for process in gpu.processes or ()):
                    owners.setdefault(gpu.id, replica)
        return owners


class Recording:
    """It samples on a thread, since a call into a vendor's library can take milliseconds."""

    def __init__(self, sampler: Sampler, gpus: list[GpuReading], pids: frozenset[int]) -> None:
        self._sampler, self._pids = sampler, pids
        self._utilizations: dict[str, list[float]] = defaultdict(list)
        self._times = cpu_use.read_times(pids)
        self._first = sampler.sample(full=False)
        self._window = Window(self._first, gpus)
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="wattshed.load", daemon=True)
        self._thread.start()

    def finish(self) -> Usage:
        self._ending.set()
        self._thread.join()
        self._window.add(last := self._sampler.sample(full=False))
        seconds = last.uptime_s - self._first.uptime_s
        cpu = cpu_use.use_between(self._times, cpu_use.read_times(self._pids))
        cores = cpu.server_cores
        if cores is None:
            host_cores = (cpu.host_utilization or 0.0) * (os.cpu_count() or 1)
            cores = max(host_cores - (cpu.generator_cores or 0.0), 0.0)
        energy = self._window.result(seconds, cores * seconds)
        means = {gpu_id: fmean(each) for gpu_id, each in self._utilizations.items()}
        gpus = [
            GpuUse(id=part.id, power_w=part.power_w, utilization=means.get(part.id))
            for part in energy.devices
            if part.kind == "gpu"
        ]
        return Usage(energy, tuple(gpus), cpu)

    def _watch(self) -> None:
        while not self._ending.wait(self._sampler.period_s(_PERIOD_S)):
            self._window.add(reading := self._sampler.sample())
            for gpu in reading.gpus:
                if gpu.utilization is not None:
                    self._utilizations[gpu.id].append(gpu.utilization)


def with_usage(point: Point, usage: Usage) -> Point:
    return replace(
        point,
        energy_j=usage.energy.energy_j,
        gpu_energy_j=usage.energy.gpu_energy_j,
        cpu_energy_j=usage.energy.cpu_energy_j,
        energy_source=usage.energy.energy_source,
        power_w=usage.energy.power_w,
        gpus=usage.gpus,
        cpu=usage.cpu,
    )


def with_costs(point: Point, gpus: Sequence[Gpu]) -> Point:
    """A GPU that served no replica is no part of what a request costs."""
    serving = {gpu.id for gpu in gpus if gpu.replica}
    serving_w = known_sum(use.power_w for use in point.gpus if use.id in serving)
    gpu_j = None
    if serving_w is not None and point.gpu_energy_j is not None:
        all_w = sum(use.power_w or 0.0 for use in point.gpus)
        gpu_j = point.gpu_energy_j * serving_w / all_w if all_w else 0.0
    if (energy_j := known_sum([gpu_j, point.cpu_energy_j])) is None:
        return point
    return replace(
        point,
        request_energy_j=energy_j / point.ok if point.ok else None,
        token_energy_j=energy_j / point.tokens if point.tokens else None,
    )
