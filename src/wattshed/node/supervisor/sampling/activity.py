"""For how long a job has left its GPUs unused, been quiet, and stood still."""

from collections.abc import Collection, Iterable, Sequence
from math import dist

from msgspec.structs import replace

from wattshed.host.processes import bytes_moved, families, read_file
from wattshed.model.jobs.attempt import Usage
from wattshed.model.measurements.readings import GpuReading
from wattshed.model.measurements.sample import Activity, Progress

# Its host is busy once a job has used this share of a core, and this much CPU time on top.
# So a notebook's autosave does not count, and a slow loader does.
_BUSY_CPU, _BURST_S = 0.05, 0.5
# Reading or writing this much counts as a second of CPU time.
_BYTES_PER_CPU_S = 10e6
# A GPU that is this busy counts as changing when its load, or its memory's, moves by this much.
_AT_WORK, _SWING = 0.1, 0.025
# What these start is their daemon's child.
_CONTAINER_CLIENTS = b"docker\n", b"docker-compose\n", b"nerdctl\n"


class ActivityWatch:
    """A card is unused if no kernel at all runs on it: a job's container is not its child."""

    def __init__(self) -> None:
        self.activity: Activity | None = None
        self._idle_gpu_s: float | None = None
        self._idle_j: float | None = None
        self._longest_stall_s = 0.0
        self._progress: Progress | None = None
        self._has_advanced = self._has_advanced_on_gpu = False
        self.restart()

    def restart(self) -> None:
        """After a time in which it could not work."""
        self.activity = None
        self._last: tuple[float, float, float] | None = None
        self._cards_j: dict[str, float] = {}
        self._unused_s: dict[str, float] = {}
        self._loads: dict[str, tuple[float, float]] = {}
        self._quiet_s = self._stalled_s = self._owed_s = self._flat_s = 0.0

    def add(
        self,
        at_s: float,
        gpus: Sequence[GpuReading],
        cpu_s: float,
        pids: Collection[int],
        progress: Progress | None,
        output_at_s: float,
    ) -> None:
        contained_s = _contained_work_s(gpus, pids)
        work_s = cpu_s + _file_work_s(pids) + (contained_s or 0.0)
        (last_s, last_work_s, last_output_s) = self._last or (at_s, work_s, output_at_s)
        self._last, seconds = (at_s, work_s, output_at_s), at_s - last_s
        owed_s = self._owed_s + max(work_s - last_work_s, 0.0) - _BUSY_CPU * seconds
        is_host_busy, self._owed_s = owed_s > _BURST_S, min(max(owed_s, 0.0), _BURST_S)
        is_host_busy |= contained_s is None
        known = [gpu for gpu in gpus if gpu.utilization is not None]
        self._flat_s += seconds
        for gpu in known:
            self._add_card(gpu, seconds)
        uses_gpu, has_advanced = any(gpu.utilization for gpu in known), self._advance(progress)
        is_quiet = not (uses_gpu or is_host_busy or has_advanced)
        self._quiet_s = self._quiet_s + seconds if is_quiet else 0.0
        # A stuck collective keeps both the GPU and a core busy. Loading leaves the GPU alone.
        # A count that never moved while the GPU worked, such as a loader's, is not of that work.
        self._has_advanced_on_gpu |= has_advanced and uses_gpu
        is_uncounted = self._has_advanced and not self._has_advanced_on_gpu
        is_other_work = is_uncounted if uses_gpu else is_host_busy
        if has_advanced or output_at_s != last_output_s or is_other_work:
            self._longest_stall_s = max(self._longest_stall_s, self._stalled_s)
            self._stalled_s = 0.0
        elif self._progress:  # The wait for its first advance shows how long a step takes.
            self._stalled_s += seconds
        is_part_way = self._has_advanced and progress is not None and progress.fraction != 1
        self.activity = Activity(
            sum(gpu.utilization or 0.0 for gpu in known) / len(known) if known else None,
            tuple(self._unused_s[gpu.id] for gpu in known),
            self._quiet_s,
            self._stalled_s if is_part_way else None,
            self._longest_stall_s,
            sum(gpu.memory_used_bytes or 0 for gpu in gpus),
            self._flat_s,
        )

    def add_idle(self, usage: Usage) -> Usage:
        return replace(usage, idle_gpu_s=self._idle_gpu_s, idle_j=self._idle_j)

    def _add_card(self, gpu: GpuReading, seconds: float) -> None:
        unused_s = 0.0 if gpu.utilization else seconds
        self._unused_s[gpu.id] = 0.0 if gpu.utilization else self._unused_s.get(gpu.id, 0) + seconds
        self._idle_gpu_s = (self._idle_gpu_s or 0.0) + unused_s
        load = gpu.utilization or 0.0, gpu.memory_utilization or 0.0
        before = self._loads.setdefault(gpu.id, load)
        if load[0] >= _AT_WORK and dist(load, before) >= _SWING:
            self._loads[gpu.id], self._flat_s = load, 0.0
        if gpu.energy_j is not None:
            used_j = gpu.energy_j - self._cards_j.get(gpu.id, gpu.energy_j)
            self._cards_j[gpu.id] = gpu.energy_j
            self._idle_j = (self._idle_j or 0.0) + (used_j if unused_s else 0.0)

    def _advance(self, progress: Progress | None) -> bool:
        before, self._progress = self._progress, progress or self._progress
        has_advanced = bool(before and progress and progress.done != before.done)
        self._has_advanced |= has_advanced
        return has_advanced


def _file_work_s(pids: Iterable[int]) -> float:
    return sum(sum(bytes_moved(pid)) for pid in pids) / _BYTES_PER_CPU_S


def _contained_work_s(gpus: Sequence[GpuReading], pids: Collection[int]) -> float | None:
    """That of the job's container, which is found by its processes on the GPUs. None until then."""
    is_unused = bool(gpus) and not any(gpu.utilization for gpu in gpus)
    if not (is_unused and any(read_file(pid, "comm") in _CONTAINER_CLIENTS for pid in pids)):
        return 0.0
    workers = {each.pid for gpu in gpus for each in gpu.workers(())}.difference(pids)
    found = families(lambda process: process.pid in workers) if workers else []
    cpu_s = sum(each.cpu_s for each in found)
    return cpu_s + _file_work_s(each.pid for each in found) if found else None
