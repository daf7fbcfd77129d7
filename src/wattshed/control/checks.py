"""The planner proposes from a snapshot. These checks see that its proposal still holds."""

from wattshed.control.state import QueueState
from wattshed.model.cluster import has_room, suits
from wattshed.model.device import Device
from wattshed.model.job import Job
from wattshed.model.pairs import fit_in_memory
from wattshed.model.plan import Slot


def may_start(state: QueueState, slot: Slot) -> bool:
    if slot.job not in state.ready:
        return False
    job = state.jobs[slot.job]
    return (
        _devices_free(state, job, slot)
        and _group_has_room(state, job)
        and _host_has_room(state, job, slot.node)
    )


def _devices_free(state: QueueState, job: Job, slot: Slot) -> bool:
    devices = [state.usable.devices[id] for id in set(slot.devices) if id in state.usable.devices]
    return (
        len(devices) == len(slot.devices) == job.needs.device_count
        and all(_is_open(state, job, device, slot.beside) for device in devices)
        and all(device.node == slot.node and suits(device, job.needs) for device in devices)
        and not (job.needs.same_type and len({device.type for device in devices}) > 1)
    )


def _is_open(state: QueueState, job: Job, device: Device, beside: int | None) -> bool:
    present = state.jobs_on(device.id)
    if beside is None or present != [beside]:
        return not present
    own, other = state.demand(job).sharer, state.demand(state.jobs[beside]).sharer
    trial = state.paces[beside].attempt.trial
    return bool(own and other and not trial and fit_in_memory(own, other, device.memory_bytes))


def _group_has_room(state: QueueState, job: Job) -> bool:
    cap = job.spec.max_running
    return cap is None or state.running_in_group[job.spec.group] < cap


def _host_has_room(state: QueueState, job: Job, name: str) -> bool:
    if not (job.needs.cpus or job.needs.mem_bytes):
        return True
    beside = [state.jobs[id].needs for id, pace in state.paces.items() if pace.attempt.node == name]
    return has_room(state.usable.nodes[name], job.needs, beside)
