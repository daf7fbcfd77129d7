"""What is wrong with this queue, and what to do about it."""

import asyncio
import os
import resource
import shutil
from collections.abc import Iterator
from itertools import chain

from wattshed.config.home import Home, on_network_filesystem
from wattshed.control.running.budget import excess_w
from wattshed.daemon.api import requests
from wattshed.daemon.api.context import Call, unknown_kind
from wattshed.daemon.api.devices import device_labels, device_views
from wattshed.daemon.api.jobs.reasons import waiting_for
from wattshed.daemon.api.submission import lack_of_disk_space
from wattshed.daemon.cluster.head import Head
from wattshed.daemon.engine import Engine
from wattshed.daemon.maintenance import Reloader
from wattshed.daemon.systemd import is_lingering, removes_shared_memory
from wattshed.host.inheritance import restrictions
from wattshed.model.machines.type_names import short_type
from wattshed.model.measurements.readings import Reading
from wattshed.model.text import counted, quoted
from wattshed.model.units import format_size
from wattshed.model.views import DeviceView, Finding, Severity
from wattshed.node.agent.agent import Agent
from wattshed.node.agent.allocation import Allocation
from wattshed.node.agent.inventory import is_named
from wattshed.node.agent.limits import device_numbers
from wattshed.node.agent.supervisors import BROKEN_INSTALL

# Each a topic, a status and a message.
Findings = Iterator[tuple[str, Severity, str]]
_LOW_FREE_BYTES = 1 << 30
_MOST_SKEW_S = 2.0
_POLLED = "--mem is enforced by polling"


async def doctor(
    engine: Engine, head: Head, reloader: Reloader, call: Call, request: requests.Request
) -> list[Finding]:
    agent = engine.agent
    await agent.check_power(again=True)
    await agent.check_install()
    await agent.refresh(fresh=True)

    def of_node(name: str, *findings: Findings) -> Findings:
        where = f"{name}: " if len(call.state.fleet.nodes) > 1 else ""
        return ((topic, status, where + text) for topic, status, text in chain(*findings))

    limits = _cgroups(agent), _device_filter(agent), _logouts(agent), _locked_memory(agent)
    enforced = await asyncio.to_thread(list, of_node(head.name, *limits))  # It waits for systemd.
    found = [*_settings(call, head.name, reloader.settings_fault), *_storage(engine)]
    found += _cluster(call.home, head)
    views = device_views(call, everything=True)
    for name, node in call.nodes.items():
        own = [view for view in views if view["node"] == name]
        found += of_node(name, _devices(node.reading, own), _energy(node.reading))
    found += chain(_sick_cards(call), _power(call), _jobs(call))
    found += chain(enforced, _inheritance(agent.allocation))
    return [Finding(topic=topic, status=status, message=text) for topic, status, text in found]


def _settings(call: Call, node: str, fault: str | None) -> Findings:
    if fault:
        yield "settings", "problem", f"{fault} The last good ones hold."
    known = call.state.cluster.nodes
    for name in call.settings.node:
        if name not in known and name.split(".")[0] not in known:
            yield "settings", "note", f"[node.{name}] matches no machine. This one is {node}."
    for name in dict.fromkeys([*call.settings.users.admins, *call.settings.user]):
        if kind := unknown_kind(name):
            message = f"{quoted(name)} is in the settings, but is no {kind} of {node}."
            yield "settings", "note", message


def _storage(engine: Engine) -> Findings:
    path, free_bytes = engine.home.path, shutil.disk_usage(engine.home.path).free
    if cause := lack_of_disk_space(engine):
        yield "disk", "problem", f"{cause}. No job is accepted until there is room."
    else:
        status: Severity = "ok" if free_bytes > _LOW_FREE_BYTES else "note"
        yield "disk", status, f"{path} has {format_size(free_bytes)} free."
    if on_network_filesystem(path):
        message = f"{path} is on a network file system. Set WATTSHED_HOME to a local folder."
        yield "disk", "problem", message


def _cluster(home: Home, head: Head) -> Findings:
    if os.path.isdir(home.cluster) and not head.transport_works:
        yield "cluster", "problem", f"Ray does not answer. See {home.cluster}/*.log"
        return
    for name, why in head.refusals.items():
        yield "cluster", "problem", f"{name} was refused: {why}"
    for name in head.members:
        if name not in head.remotes:
            message = f"{name} is out of reach. If for good, run: wattshed cluster leave {name}"
            yield "cluster", "problem", message
        elif (skew_s := abs(head.remotes[name].lag_s)) > _MOST_SKEW_S:
            message = f"the clock of {name} is {skew_s:.0f} s off, and so are its jobs' times."
            yield "cluster", "problem", f"{message} Run NTP on every node."


def _devices(reading: Reading, views: list[DeviceView]) -> Findings:
    reasons = (view["reason"] or "" for view in views)
    if broken := next((each for each in reasons if each.startswith(BROKEN_INSTALL)), None):
        yield "install", "problem", broken
        return
    gpus = [view for view in views if view["label"].startswith("gpu")]
    if reading.driver_fault and reading.expects_gpus:
        message = f"{reading.driver_fault.rstrip('.')}. Jobs that need a GPU wait until it works."
        yield "driver", "problem", message
    elif not gpus:
        message = f"no GPU is in use, so jobs run on {counted(len(views), 'CPU slot')}."
        yield "devices", "ok", message
    if {view["state"] for view in views} == {"drained"}:
        undo = f"wattshed resume {views[0]['node']}"
        yield "devices", "note", f"every device is drained. Undo that with: {undo}"
        return
    for view in views:
        name = f"{view['label']} ({short_type(view['type'])})"
        if view["state"] == "quarantined":
            yield "devices", "problem", f"{name} is quarantined: {view['reason']}"
        elif view["state"] == "outsider":
            yield "devices", "note", f"{name} is {view['reason']}. Jobs go round it."
        elif view["state"] == "drained":
            yield "devices", "note", f"{name} is drained. Undo that with: wattshed resume"
        elif view in gpus:
            yield "devices", "ok", f"{name} is {view['state']}."


def _sick_cards(call: Call) -> Findings:
    fleet = call.state.fleet
    for card in fleet.cluster.devices.values():
        (label,) = device_labels(fleet.cluster, [card.id])
        if (sickness := fleet.sickness(card)) and sickness != card.obstacle:
            cure = "Stop the daemon and reset the card, or reboot. "
            cure *= sickness == card.sickness
            yield "devices", "note", f"{cure}To use {label} as it is: wattshed resume {label}"
        elif card.sickness and not card.obstacle:
            yield "devices", "note", f"{label} was put back in service, though {card.sickness}."


def _energy(reading: Reading) -> Findings:
    for gpu in reading.gpus:
        if gpu.energy_j is None and not gpu.fault:
            message = f"gpu{gpu.index} reports neither energy nor power, so its joules are unknown."
            yield "energy", "note", message
        if gpu.counter_ratio is not None:
            message = f"gpu{gpu.index} counts {gpu.counter_ratio:.0%} of the energy that its power"
            yield "energy", "problem", f"{message} readings add up to, so its joules are in doubt."
        if gpu.requested_limit_w:
            message = f"gpu{gpu.index} is set to {gpu.requested_limit_w:g} W, and its machine holds"
            yield "power", "note", f"{message} it to {gpu.limit_w:g} W."
    if reading.host.energy_j is None:
        yield "energy", "note", "without RAPL, CPU energy is estimated from CPU time."
    else:
        yield "energy", "ok", "CPU energy comes from RAPL, apportioned by CPU time."
    for hint in reading.hints:
        yield "hardware", "note", hint


def _power(call: Call) -> Findings:
    faults = {id: fault for node in call.nodes.values() for id, fault in node.power_faults.items()}
    if not any(node.reading.gpus for node in call.nodes.values()):
        return
    for node in call.state.cluster.nodes.values():
        if over_w := excess_w(call.state, node):
            message = f"the GPUs of {node.name} may draw {over_w:.0f} W over its budget_w."
            yield "power", "problem", f"{message} Their limits cannot be set low enough."
    if not call.settings.power.control:
        message = "power control is off. To save energy, run: sudo wattshed power setup"
        yield "power", "note", message
        return
    for fault in dict.fromkeys(filter(None, faults.values())):
        yield "power", "problem", f"jobs run at the limit found, since {fault}"
    if working := sum(fault is None for fault in faults.values()):
        yield "power", "ok", f"power control works on {counted(working, 'GPU')}."
    cards = call.state.cluster.devices.values()
    for fault in dict.fromkeys(each.clock_fault for each in cards if each.clock_fault):
        yield "power", "note", f"jobs get power limits but no clock ceilings, since {fault}"
    for name, link in call.nodes.items():
        for entry in call.settings.of_node(name).power_devices or ():
            if not any(is_named(gpu, [entry]) for gpu in link.reading.gpus):
                yield "power", "problem", f"power_devices has {quoted(entry)}, no GPU of {name}."


def _inheritance(allocation: Allocation | None) -> Findings:
    if allocation:
        yield "limits", "note", f"{allocation.ending}. It keeps to what that was given."
    elif held := restrictions():
        message = f"jobs inherit the daemon's {', '.join(held)}. If that is not meant, run"
        again = "wattshed daemon start --replace"
        yield "limits", "note", f"{message} this from a shell without: {again}"


def _jobs(call: Call) -> Findings:
    state = call.state
    if fault := call.planner.searcher.fault:
        yield "planner", "note", f"plans are greedy for now: the search was tried, and {fault}."
    queued = (job for job in state.jobs.values() if job.id in state.jobs.ready)
    if stuck := [job for job in queued if not state.usable.sites_for(job.needs)]:
        first = f"job {stuck[0].id}: {waiting_for(state, stuck[0])}"
        yield "jobs", "note", f"{counted(len(stuck), 'job')} cannot start; {first}"


def _cgroups(agent: Agent) -> Findings:
    delegation, without = agent.scope.delegation, f"{_POLLED}, and --cpus is not enforced"
    if delegation.folder:
        memory = "the kernel enforces --mem" if "memory" in delegation.controllers else _POLLED
        cpus = "weighs its CPU time" if "cpu" in delegation.controllers else "is not enforced"
        status: Severity = "ok" if len(delegation.controllers) == 2 else "note"
        yield "enforced", status, f"each job has a cgroup: {memory}, and --cpus {cpus}."
    elif delegation.fault:
        yield "enforced", "note", f"{without}. Jobs get no cgroup: {delegation.fault}"
    else:
        yield "enforced", "ok", f"{without}. For cgroups, under systemd: {_install(agent)}"


def _device_filter(agent: Agent) -> Findings:
    delegation, gpus = agent.scope.delegation, agent.reading.gpus
    if not gpus:
        return
    is_open = "a job can open GPUs that it was not given"
    if not agent.home.system:
        yield "enforced", "ok", f"{is_open}. Only a system queue can prevent that."
    elif not delegation.filters_devices:
        yield "enforced", "note", f"{is_open}: {delegation.fault or 'it has no cgroup'}."
    elif unknown := sorted({f"gpu{gpu.index}" for gpu in gpus if not device_numbers(gpu)}):
        yield "enforced", "note", f"{is_open}: {', '.join(unknown)}, with no known device file."
    else:
        yield "enforced", "ok", "a job can open only the GPUs that it was given."


def _logouts(agent: Agent) -> Findings:
    if agent.home.system and removes_shared_memory():
        message = "a logout deletes the shared memory of that user's jobs (logind's RemoveIPC)."
        yield "systemd", "problem", f"{message} Run: {_install(agent)}"
    if not agent.home.system and agent.scope.unit and not is_lingering():
        yield "systemd", "problem", "your jobs end when you log out. Run: loginctl enable-linger"


def _locked_memory(agent: Agent) -> Findings:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit >= 0 and agent.reading.gpus and (agent.home.system or agent.scope.unit):
        message = f"jobs may lock {format_size(limit)} of memory. NCCL over InfiniBand needs more."
        repair = "An admin can set LimitMEMLOCK=infinity for user@.service."
        repair = f"Under systemd, run: {_install(agent)}" if agent.home.system else repair
        yield "systemd", "note", f"{message} {repair}"


def _install(agent: Agent) -> str:
    return "sudo " * agent.home.system + "wattshed daemon install"
