"""Requests about the cluster's machines and their daemons."""

import os

from wattshed import __version__
from wattshed.config.home import Home
from wattshed.control.state.queue_state import QueueState
from wattshed.daemon.api import requests
from wattshed.daemon.api.context import Call
from wattshed.daemon.cluster.head import Head
from wattshed.daemon.engine import Engine
from wattshed.daemon.maintenance import Stop
from wattshed.model.errors import BadInputError, suggestion
from wattshed.model.text import counted, quoted
from wattshed.model.views import DaemonStatus, Departure, NodeView, Status


def list_nodes(head: Head, call: Call, request: requests.Request) -> list[NodeView]:
    call.warnings += [f"{name} was refused: {why}" for name, why in head.refusals.items()]
    names = sorted(call.state.fleet.nodes, key=lambda name: (name != head.name, name))
    return [_node_view(head, call.state, name) for name in names]


def _node_view(head: Head, state: QueueState, name: str) -> NodeView:
    node, is_lost = state.fleet.nodes[name], name in state.fleet.lost
    return {
        "name": name,
        "role": "head" if name == head.name else "member",
        "address": node.address,
        "state": "unreachable" if is_lost else "drained" if name in state.fleet.drained else "up",
        "reason": head.refusals.get(name) if is_lost else None,
        "gpus": sum(device.is_gpu for device in node.devices),
        "cpus": node.cpus,
        "memory_bytes": node.memory_bytes,
        "jobs": sorted(job.id for job in state.jobs_at(name)),
    }


def status(head: Head, call: Call, request: requests.Request) -> Status:
    is_head = os.path.isdir(call.home.cluster)
    return {
        **daemon_status(call.home, head.name),
        "role": "head" if is_head else None,
        "fault": "Ray does not answer." if is_head and not head.transport_works else None,
        "jobs_running": len(call.state.running) + len(call.state.suspended),
        "jobs_waiting": sum(job.is_waiting for job in call.state.jobs.values()),
    }


def shut_down(stop: Stop, call: Call, request: requests.Shutdown) -> None:
    call.caller.require_host_owner("stop this node's daemon")
    stop(request.restart)


async def leave(engine: Engine, head: Head, call: Call, request: requests.Leave) -> Departure:
    call.require_admin("remove a node")
    name = request.name
    if name not in head.members:
        raise BadInputError(f"no member is called {quoted(name)}.{suggestion(name, head.members)}")
    jobs = call.state.jobs_at(name)
    if jobs and name in call.nodes:
        raise BadInputError(
            f"{name} is running {counted(len(jobs), 'job')}. Run wattshed drain {name}, "
            "and wait for them or cancel them."
        )
    if jobs and not request.force:
        raise BadInputError(
            f"{name} is out of reach, and may still be running {counted(len(jobs), 'job')}. "
            "With --force they count as lost."
        )
    remote = head.dismiss(name)
    call.commit(engine)
    if tied := [j.id for j in call.state.jobs.values() if j.spec.node == name and not j.ended]:
        call.warnings.append(
            f"{counted(len(tied), 'job')} can run only on {name}, and will wait for it. "
            f"To move one: wattshed edit {tied[0]} --node none"
        )
    # The head may leave next, which ends the stream. A member that asks waits for itself.
    if remote and call.caller.node != name and not await remote.has_heard():
        call.warnings.append(
            f"{name} did not answer. If it is still a member, run there: "
            "wattshed cluster leave --force"
        )
    return {"left": name, "lost": [job.id for job in jobs]}


def daemon_status(home: Home, node: str) -> DaemonStatus:
    return {
        "running": True,
        "pid": os.getpid(),
        "version": __version__,
        "home": home.path,
        "node": node,
        "system": home.system,
    }
