"""What the plan has in store: for the whole queue, for one job, and for the deadlines."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from msgspec.structs import replace

from wattshed.control.reservations.plans import needs_at
from wattshed.control.reservations.rule import limit_left_s
from wattshed.control.snapshots import take_snapshot
from wattshed.control.state.queue_state import QueueState
from wattshed.daemon.api import requests
from wattshed.daemon.api.context import Call
from wattshed.daemon.api.devices import device_labels, device_views
from wattshed.daemon.api.jobs.reasons import in_the_way
from wattshed.daemon.api.jobs.views import JobViews
from wattshed.daemon.api.selection import select_one
from wattshed.daemon.planner import plan_at_once
from wattshed.model.deadlines import iso_time, to_iso
from wattshed.model.jobs.job import Job
from wattshed.model.plan import Plan, Slot, or_never
from wattshed.model.text import counted
from wattshed.model.units import format_duration
from wattshed.model.views import Explanation, PlaceView, PlanView, SlotView
from wattshed.node.agent.allocation import Allocation
from wattshed.planning.candidates import alternatives
from wattshed.planning.timetable import running_slot

# By job: the devices of each service that runs, or starts now.
Services = dict[int, tuple[str, ...]]
_MOST_WARNINGS = 5


async def plan(call: Call, request: requests.Request) -> PlanView:
    state = call.state
    await call.planner.settled()
    forecast = call.planner.forecast()
    running = [
        running_slot(state.holding(job), forecast.at_s, each.attempt.why or "")
        for job, each in state.running.items()
    ]
    slots = _by_start([*running, *forecast.slots])
    planned = {slot.job for slot in slots}
    return {
        "at": to_iso(forecast.at_s),
        "devices": device_views(call),
        "slots": [_slot(state, state.jobs[slot.job], slot) for slot in slots],
        "unplanned": [id for id, job in state.jobs.items() if id not in planned and not job.ended],
    }


async def explain(call: Call, request: requests.Selection) -> Explanation:
    state = call.state
    await call.planner.settled()
    job, forecast = select_one(call, request), call.planner.forecast()
    snapshot = take_snapshot(state, forecast.at_s, forecast=True)
    demand = state.demands.fresh(job)
    own = next((slot for slot in forecast.slots if slot.job == job.id), None)
    earlier = takewhile(lambda slot: slot is not own, _by_start(forecast.slots))
    ahead = [*state.running, *(slot.job for slot in earlier)]
    devices_of = {each.job: each.devices for each in forecast.slots}
    devices_of |= {id: each.attempt.devices for id, each in state.running.items()}
    needs = needs_at(state, job, forecast.at_s) if job.wants_devices else job.present_needs
    refused = [(ids, why.about(needs)) for ids, why in state.usable.refusals(needs)]
    for device in state.cluster.devices.values():
        if obstacle := state.fleet.obstacle(device):
            refused.append(((device.id,), obstacle))
    # No device would let it start before the jobs that it waits for have ended.
    is_blocked = job.id in state.jobs.blockers
    return {
        "job": JobViews(call).detail(job),
        "why": own.why if own else job.attempts[-1].why if job.attempts else None,
        "slot": _slot(state, job, own) if own else None,
        "behind": [id for id in ahead if own and not set(own.devices).isdisjoint(devices_of[id])],
        "in_the_way": [
            {"job": id, "why": why}
            for id, why in in_the_way(state, snapshot, replace(demand, needs=needs))
            if job.wants_devices and not is_blocked
        ],
        "alternatives": [
            _slot(state, job, each)
            for each in alternatives(snapshot, forecast, replace(demand, needs=needs))
            if not (is_blocked and own and or_never(each.start_s) < or_never(own.start_s))
        ],
        "refused": [{**_place(state, ids), "why": why} for ids, why in refused],
    }


def deadline_warnings(call: Call, new: Sequence[Job]) -> list[str]:
    """For jobs just submitted: those that look late, and the others that they make late."""
    state, forecast, ids = call.state, call.planner.forecast(), {job.id for job in new}
    late_s = _lateness_s(state, forecast)
    services = _services(state, forecast)
    warnings = [
        text
        for job in new
        for text in _own_warning(state, job, late_s.get(job.id), services, forecast.at_s)
    ]
    if late_s.keys() - ids:
        snapshot = take_snapshot(state, forecast.at_s, forecast=True)
        others = [demand for demand in snapshot.waiting if demand.job not in ids]
        before = _lateness_s(state, plan_at_once(replace(snapshot, waiting=others)))
        warnings += [
            f"this puts the deadline of job {id} ({state.jobs[id].spec.name}) at risk."
            for id in sorted(late_s.keys() - ids - before.keys())
        ]
    more = len(warnings) - _MOST_WARNINGS
    return warnings[:_MOST_WARNINGS] + [f"and {more} more. See: wattshed plan"] * (more > 0)


def allocation_warnings(call: Call, new: Sequence[Job], allocation: Allocation | None) -> list[str]:
    """For jobs just submitted that should run past its end, or by their time limit may."""
    if allocation is None or allocation.end_s is None:
        return []
    forecast = call.planner.forecast()
    ends_s = {slot.job: slot.end_s or slot.start_s for slot in forecast.slots}
    ends_s |= {id: call.state.holding(id).end_s for id in call.state.running}
    late = [
        job.id
        for job in new
        if max(ends_s.get(job.id) or 0.0, forecast.at_s + (job.spec.time_limit_s or 0.0))
        > allocation.closes_s
    ]
    which = f"job {late[0]}" if len(late) == 1 else counted(len(late), "job")
    return [f"{which} may not finish: {allocation.ending}."] if late else []


def _own_warning(
    state: QueueState, job: Job, late_s: float | None, services: Services, now_s: float
) -> Iterator[str]:
    if job.spec.deadline_s is None or not job.is_waiting:
        return
    run_s = state.demands.fresh(job).shortest_run_s
    if run_s is not None and now_s + run_s > job.spec.deadline_s:
        yield (
            f"the deadline of {job.spec.name} looks impossible: it needs about "
            f"{format_duration(run_s)} on the fastest device."
        )
    elif late_s:
        yield (
            f"job {job.id} will probably miss its deadline, by about "
            f"{format_duration(late_s)}. See: wattshed explain {job.id}"
        )
    elif service := _service_in_the_way(state, job, services, now_s):
        yield (
            f"{job.spec.name} waits behind job {service}, a service, and will miss its deadline "
            "unless that makes way in time."
        )


def _services(state: QueueState, forecast: Plan) -> Services:
    places = {slot.job: slot.devices for slot in forecast.starts}
    places |= {id: e.attempt.devices for id, e in state.running.items() if not e.attempt.stopping}
    return {id: devices for id, devices in places.items() if state.jobs[id].spec.service}


def _service_in_the_way(
    state: QueueState, job: Job, services: Services, now_s: float
) -> int | None:
    """One that will outlast the job's deadline, if the job cannot start while such services run."""
    lasting = {
        id: devices
        for id, devices in services.items()
        if id != job.id
        and now_s + limit_left_s(state, state.jobs[id], now_s) > or_never(job.spec.deadline_s)
    }
    awaited = (id for id in job.awaited if id in lasting)
    held = tuple(device for devices in lasting.values() for device in devices)
    if state.usable.sites_for(replace(job.needs, barred=held)):
        return next(awaited, None)
    usable = {id for site in state.usable.sites_for(job.needs) for id in site.devices}
    return next((id for id in lasting if not usable.isdisjoint(lasting[id])), next(awaited, None))


def _lateness_s(state: QueueState, forecast: Plan) -> dict[int, float | None]:
    """A job with an estimate is late by an unknown time when it waits behind an unknown end."""
    late_s: dict[int, float | None] = {}
    for slot in forecast.slots:
        deadline_s, end_s = state.jobs[slot.job].spec.deadline_s, slot.end_s or slot.start_s
        if deadline_s is not None and (end_s or slot.run_s) and or_never(end_s) > deadline_s:
            late_s[slot.job] = end_s and end_s - deadline_s
    return late_s


def _by_start(slots: Iterable[Slot]) -> list[Slot]:
    """Those whose start is unknown come last, in the order of their booking."""
    return sorted(slots, key=lambda slot: or_never(slot.start_s))


def _slot(state: QueueState, job: Job, slot: Slot) -> SlotView:
    deadline_s, end_s = job.spec.deadline_s, slot.end_s
    return {
        "job": job.id,
        "name": job.spec.name,
        "state": state.state_of(job),
        "user": job.user,
        **_place(state, slot.devices),
        "start": iso_time(slot.start_s),
        "end": iso_time(end_s),
        "seconds": slot.run_s,
        "limit_w": slot.setting.limit_w,
        "clock_ceiling_mhz": slot.setting.clock_ceiling_mhz,
        "energy_j": slot.energy_j,
        "deadline": iso_time(deadline_s),
        "late_s": None if deadline_s is None or end_s is None else max(end_s - deadline_s, 0.0),
        "why": slot.why or None,
        "beside": slot.beside,
    }


def _place(state: QueueState, ids: Sequence[str]) -> PlaceView:
    devices = state.cluster.find(ids)
    return {
        "node": devices[0].node if devices else None,
        "devices": ids,
        "device_labels": device_labels(state.cluster, [device.id for device in devices]),
        "device_types": [device.type for device in devices],
    }
