"""Requests about reservations, and who may use one."""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from wattshed.control import events
from wattshed.control.admission import resolve_needs
from wattshed.control.reservations.choice import choose_cards
from wattshed.control.reservations.rule import find
from wattshed.daemon.api import requests
from wattshed.daemon.api.context import Call, is_among, unknown_kind
from wattshed.daemon.api.devices import device_labels
from wattshed.daemon.engine import Engine
from wattshed.model.deadlines import format_time, to_iso
from wattshed.model.errors import BadInputError, suggestion
from wattshed.model.jobs.reservation import Reservation
from wattshed.model.jobs.spec import JobSpec, Needs
from wattshed.model.machines.cluster import refusal
from wattshed.model.machines.device import Device
from wattshed.model.text import counted, quoted
from wattshed.model.views import ReservationView

MAX_RESERVATIONS = 200


def list_reservations(call: Call, request: requests.Request) -> list[ReservationView]:
    return _views(call, _current(call))


def reserve(engine: Engine, call: Call, request: requests.Reserve) -> list[ReservationView]:
    call.require_admin("reserve GPUs")
    name, now_s, others = request.name, time.time(), _current(call)
    if find(call.state, name, now_s):
        raise BadInputError(
            f"there is already a reservation {quoted(name)}. To change it, --delete it first."
        )
    if len(others) >= MAX_RESERVATIONS:
        raise BadInputError(f"that is more than the limit of {MAX_RESERVATIONS} reservations.")
    users, cards = _users(call, request), _candidates(call, request)
    for job in call.state.jobs.unended(call.state.jobs):
        if job.spec.reservation == name and not is_among(job.user, users):
            raise BadInputError(
                f"job {job.id}, of {job.user}, still names an earlier {quoted(name)}. "
                "Choose another name."
            )
    times_s = max(request.from_s or now_s, now_s), request.until_s
    count = request.gpus or (len(cards) if request.devices else 1)
    ids = choose_cards(call.state, cards, count, times_s, now_s, request.force)
    _store(engine, [*others, made := Reservation(name, ids, *times_s, users)])
    return _views(call, [made])


def unreserve(engine: Engine, call: Call, request: requests.Unreserve) -> list[ReservationView]:
    call.require_admin("delete a reservation")
    gone = _named(call, request.name)
    _store(engine, [each for each in _current(call) if each != gone])
    waiting = (job for job in call.state.jobs.values() if job.is_waiting)
    if count := sum(job.spec.reservation == gone.name for job in waiting):
        call.notes.append(f"{counted(count, 'job')} that waited for it may now run on any GPU.")
    return _views(call, [gone])


def check_use(call: Call, user: str, spec: JobSpec, needs: Needs) -> None:
    """For a job that may name a reservation."""
    if spec.reservation is None:
        return
    own, cluster = _named(call, spec.reservation), call.state.cluster
    which = f"the reservation {quoted(own.name)}"
    if not is_among(user, own.users):
        raise BadInputError(f"{which} is for {', '.join(own.users)}, and not for {user}.")
    barred = tuple(id for id in cluster.devices if id not in own.devices)
    if not cluster.sites_for(replace(needs, barred=barred)):
        cards = ", ".join(device_labels(cluster, own.devices))
        misfit = "the job does not fit there" if needs.gpus else "the job asks for no GPU"
        raise BadInputError(f"{which} has {cards}, and {misfit}.")
    if spec.deadline_s and spec.deadline_s <= own.from_s:
        raise BadInputError(
            f"{which} begins at {format_time(own.from_s)}, which is not before the job's "
            f"deadline, {format_time(spec.deadline_s)}."
        )
    if spec.begin_s and spec.begin_s >= own.until_s:
        raise BadInputError(
            f"{which} ends at {format_time(own.until_s)}, before the job's --begin."
        )


def _current(call: Call) -> list[Reservation]:
    return [each for each in call.state.reservations if time.time() < each.until_s]


def _named(call: Call, name: str) -> Reservation:
    if found := find(call.state, name, time.time()):
        return found
    hint = suggestion(name, [each.name for each in _current(call)]) or " See: wattshed reserve"
    raise BadInputError(f"there is no reservation {quoted(name)}.{hint}")


def _users(call: Call, request: requests.Reserve) -> tuple[str, ...]:
    if call.home.system and call.caller.uid == 0 and not request.users:
        raise BadInputError("say whom it is for, as in: --for ada,%students")
    for name in request.users:
        if kind := unknown_kind(name):
            raise BadInputError(f"--for: this host has no {kind} {quoted(name)}.")
    return tuple(dict.fromkeys(request.users)) or (call.user,)


def _candidates(call: Call, request: requests.Reserve) -> list[Device]:
    cluster = call.state.cluster
    if not any(each.is_gpu for each in cluster.devices.values()):
        raise BadInputError("there is no GPU here to reserve.")
    wanted = JobSpec(("reserve",), "/", request.name, gpus=1, gpu_types=request.gpu_types)
    needs = resolve_needs(replace(wanted, node=request.node, devices=request.devices), cluster)
    return [each for each in cluster.devices.values() if not refusal(each, needs)]


def _store(engine: Engine, reservations: list[Reservation]) -> None:
    engine.save_facts(reservations=reservations)
    engine.dispatch(events.Reserved(time.time(), tuple(reservations)))


def _views(call: Call, reservations: Iterable[Reservation]) -> list[ReservationView]:
    cluster, views = call.state.cluster, list[ReservationView]()
    for each in reservations:
        labels = device_labels(cluster, each.devices)
        for id, label in zip(each.devices, labels, strict=True):
            card = cluster.devices.get(id)
            if obstacle := call.state.fleet.obstacle(card) if card else "it is gone":
                call.warnings.append(f"{label} of {quoted(each.name)} takes no job: {obstacle}.")
        views.append(
            {
                "name": each.name,
                "gpus": len(each.devices),
                "devices": each.devices,
                "device_labels": labels,
                "starts_at": to_iso(each.from_s),
                "ends_at": to_iso(each.until_s),
                "users": each.users,
                "active": each.from_s <= time.time(),
            }
        )
    return views
