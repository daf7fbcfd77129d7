"""Requests about devices, and how devices are shown."""

import time
from collections.abc import Sequence

from wattshed.control import events
from wattshed.control.admission import find_devices
from wattshed.control.reservations.rule import next_on
from wattshed.control.state.fleet import DRAINED, UNREACHABLE
from wattshed.control.state.queue_state import QueueState
from wattshed.daemon.api import requests
from wattshed.daemon.api.context import Call
from wattshed.daemon.engine import Engine
from wattshed.model.deadlines import format_near
from wattshed.model.errors import BadInputError, suggestion
from wattshed.model.jobs.reservation import Reservation
from wattshed.model.machines.cluster import Cluster
from wattshed.model.machines.device import Device
from wattshed.model.measurements.readings import GpuReading
from wattshed.model.text import quoted
from wattshed.model.views import DeviceState, DeviceView
from wattshed.node.agent.agent import Agent

_STATES: dict[str, DeviceState] = {UNREACHABLE: "unreachable", DRAINED: "drained"}


async def list_devices(agent: Agent, call: Call, request: requests.Devices) -> list[DeviceView]:
    await agent.refresh(fresh=True)
    return device_views(call, request.all)


def drain(engine: Engine, call: Call, request: requests.Drain) -> list[DeviceView]:
    call.require_admin("drain or resume devices")
    cluster, before = call.state.cluster, call.state.fleet.drained
    names = {name for word in request.names or cluster.nodes for name in _named(cluster, word)}
    drained = before | names
    if request.resume:
        # Resuming one device of a drained node leaves the node's other devices drained.
        spelled_out = {d.id for d in cluster.devices.values() if d.node in before}
        resumed = names | {d.id for d in cluster.devices.values() if d.node in names}
        touched = {device.node for device in cluster.find(resumed)}
        drained = (before | spelled_out) - resumed - touched
    engine.save_facts(drained=sorted(drained))
    engine.dispatch(events.Drained(time.time(), frozenset(drained)))
    if request.resume:  # A sick card must be named: resuming its node leaves it out.
        engine.dispatch(events.Resumed(time.time(), tuple(sorted(names - cluster.nodes.keys()))))
        call.commit(engine)
    views = device_views(call, everything=True)
    return [view for view in views if view["id"] in names or view["node"] in names]


def _named(cluster: Cluster, word: str) -> list[str]:
    """A node's name, or the ids of devices."""
    if word in cluster.nodes:
        return [word]
    try:
        return [device.id for device in find_devices(word, list(cluster.devices.values()))]
    except BadInputError:
        if hint := suggestion(word, cluster.nodes):
            raise BadInputError(f"there is no node or device {quoted(word)}.{hint}") from None
        raise


def device_labels(cluster: Cluster, ids: Sequence[str]) -> list[str]:
    """Each is "gpu0", or in a cluster "alder/gpu0". A device that has gone keeps its id."""
    devices = [cluster.devices.get(id, id) for id in ids]
    if len(cluster.nodes) == 1:
        return [each if isinstance(each, str) else each.label for each in devices]
    return [each if isinstance(each, str) else each.full_label for each in devices]


def device_views(call: Call, everything: bool = False) -> list[DeviceView]:
    """A node's CPU slots are shown where it has no GPUs, and otherwise only while in use."""
    state, views = call.state, []
    readings = {gpu.id: gpu for node in call.nodes.values() for gpu in node.reading.gpus}
    for _, node in sorted(state.cluster.nodes.items()):
        has_gpus = any(device.is_gpu for device in node.devices)
        for device in node.devices:
            if everything or device.is_gpu or not has_gpus or state.jobs_on(device.id):
                views.append(_view(state, device, readings.get(device.id)))
    return views


def describe_reservation(reservation: Reservation, now_s: float) -> str:
    start = f" from {format_near(reservation.from_s, now_s)}" if now_s < reservation.from_s else ""
    end = format_near(reservation.until_s, now_s)
    return f"kept for {quoted(reservation.name)}{start} until {end}"


def _view(state: QueueState, device: Device, gpu: GpuReading | None) -> DeviceView:
    jobs, obstacle = state.jobs_on(device.id), state.fleet.obstacle(device)
    standing: DeviceState = "busy" if jobs else "free"
    if obstacle and obstacle == device.obstacle and device.has_stray:
        standing = "busy"
    elif obstacle:
        standing = _STATES.get(obstacle, "outsider" if device.has_outsider else "quarantined")
    reservation = next_on(state, device.id, now_s := time.time())
    if reservation and reservation.from_s <= now_s and standing == "free":
        standing = "reserved"
    away = [id for id, each in state.suspended.items() if device.id in each.attempt.devices]
    notes = [None if obstacle in _STATES else obstacle]
    notes += [describe_reservation(reservation, now_s)] if reservation else []
    notes += [f"job {id} is suspended here" for id in away]
    return {
        "id": device.id,
        "index": device.index,
        "label": device.label,
        "node": device.node,
        "type": device.type,
        "memory_bytes": device.memory_bytes,
        "memory_used_bytes": gpu.memory_used_bytes if gpu else None,
        "utilization": gpu.utilization if gpu else None,
        "power_w": gpu.power_w if gpu else None,
        "limit_w": gpu.limit_w if gpu else None,
        "jobs": jobs,
        "reservation": reservation.name if reservation else None,
        "state": standing,
        "reason": "; ".join(filter(None, notes)) or None,
    }
