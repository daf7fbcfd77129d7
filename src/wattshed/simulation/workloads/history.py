"""The queue's own past, from its daemon."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from wattshed.client.connection import Connection
from wattshed.config.home import Home
from wattshed.model.machines.device import CPU_TYPE
from wattshed.model.measurements.history import History
from wattshed.model.measurements.ledger import Entry
from wattshed.model.workload import WorkloadDevice
from wattshed.report.accounts import DeviceUse, device_seconds, end_of
from wattshed.simulation.workloads.recorded import NO_GPU, PastRun, Period, remarks_on, trace_of
from wattshed.simulation.workloads.trace import Trace

# Every device of a workload is taken as a job takes a GPU, so slots go by a type of their own.
_SLOT_TYPE = "CPU slot"
_SHORTEST_RUN_S = 0.001
_LEAST_IDLE_S = 5.0
_RUNNING = "Still running, and counted for the time so far: {}."
_SHARED = "Shared a GPU, and replayed with the same joules in its estimated time alone: {}."
_SPLIT = "Split into independent parts, one for each attempt, suspension and GPU type: {}."


def read_history(period: Period) -> Trace:
    answer = Connection(Home()).ask_raw("history", since_s=period.since_s, with_predictions=True)
    return trace_of_history(msgspec.json.decode(answer, type=History), period)


def trace_of_history(history: History, period: Period) -> Trace:
    entries = [entry for entry in history.entries if period.holds(entry.submitted_at_s)]
    on_gpus = [entry for entry in entries if CPU_TYPE not in entry.device_types]
    chosen = on_gpus or entries
    parts = sorted(chosen, key=_place)
    ready_s = {_place(b): a.ended_at_s for a, b in pairwise(parts) if a.job == b.job}
    alone_s = _times_alone_s(history)
    runs = [
        replace(run, prediction=history.predictions.get(entry.job))
        for entry in chosen
        for run in _runs_of(
            entry, ready_s.get(_place(entry)), alone_s.get(_place(entry)), history.now_s
        )
    ]
    trace = trace_of(runs, _assumptions(entries, chosen, on_gpus=bool(on_gpus)))
    trace.devices = list(_devices(history, on_gpus=bool(on_gpus)))
    trace.types = list(dict.fromkeys([*trace.types, *(each.type for each in trace.devices)]))
    return trace


def _place(entry: Entry) -> tuple[int, int, int]:
    return entry.job, entry.attempt, entry.stay


def _devices(history: History, on_gpus: bool) -> Iterable[WorkloadDevice]:
    for device in history.devices:
        if device.is_gpu == on_gpus:
            type_name = device.type if on_gpus else _SLOT_TYPE
            idle_w = _idle_w(history, device.id)
            yield WorkloadDevice(
                device.full_label, device.node, type_name, idle_w, device.memory_bytes
            )


def _times_alone_s(history: History) -> dict[tuple[int, int, int], float]:
    """For each stay that shared a GPU: its part of the GPU's time, and what sharing gained."""
    stays = [DeviceUse(e.devices, e.started_at_s, end_of(e, history)) for e in history.entries]
    return {
        _place(entry): max(
            min(held_s + (entry.gained_s or 0.0), stay.end_s - stay.start_s), _SHORTEST_RUN_S
        )
        for entry, stay, held_s in zip(history.entries, stays, device_seconds(stays), strict=True)
        if entry.shared_with
    }


def _runs_of(
    entry: Entry, requeued_at_s: float | None, alone_s: float | None, now_s: float
) -> Iterable[PastRun]:
    seconds = max((entry.ended_at_s or now_s) - entry.started_at_s, _SHORTEST_RUN_S)
    on_slots = CPU_TYPE in entry.device_types
    energy_j = entry.energy.cpu_j if on_slots else entry.energy.gpu_j
    is_overdue = entry.ended_at_s is None and now_s > (entry.deadline_s or now_s)
    # As in a report, a job that failed, was cancelled or may yet be in time is not counted.
    deadline_s = entry.deadline_s if entry.state == "done" or is_overdue else None
    for part, (type_name, count) in enumerate(Counter(entry.device_types).items()):
        yield PastRun(
            f"id {entry.job}",
            f"{entry.job} {entry.name}",
            entry.user,
            _SLOT_TYPE if on_slots else type_name,
            count,
            requeued_at_s or entry.submitted_at_s,
            entry.started_at_s,
            seconds,
            None if part else deadline_s,
            None if energy_j is None else energy_j / (alone_s or seconds) / len(entry.devices),
            alone_s,
        )


def _idle_w(history: History, device: str) -> float | None:
    spans = [span for span in history.spans if span.device == device]
    idle_s = sum(span.idle_s for span in spans)
    return sum(span.idle_j for span in spans) / idle_s if idle_s >= _LEAST_IDLE_S else None


def _assumptions(entries: list[Entry], chosen: list[Entry], on_gpus: bool) -> Iterable[str]:
    if not chosen:
        return
    if on_gpus:
        yield "Each job draws the mean GPU power that was recorded for it."
    else:
        yield "No job used a GPU, so the devices are CPU slots, and watts are the CPU's estimate."
    jobs = {
        NO_GPU: {each.job for each in entries} - {each.job for each in chosen},
        _RUNNING: {each.job for each in chosen if each.ended_at_s is None},
        _SHARED: {each.job for each in chosen if each.shared_with},
        _SPLIT: {e.job for e in chosen if e.attempt > 1 or e.stay or len(set(e.device_types)) > 1},
    }
    yield from remarks_on(jobs)
    yield "The ledger keeps no priorities, dependencies or needs of type and memory."
