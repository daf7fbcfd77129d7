"""`sinfo`: the nodes, which are all in one partition."""

import os
import re
import time
from collections import Counter
from typing import NamedTuple

from wattshed.client.connection import Connection
from wattshed.config.home import Home
from wattshed.model.machines.type_names import short_type
from wattshed.slurm.commands.columns import Field, Format, sorted_by
from wattshed.slurm.commands.jobs import find_jobs
from wattshed.slurm.getopt import Options, no_operands
from wattshed.slurm.grammars import hosts
from wattshed.slurm.main import warn
from wattshed.slurm.request.draft import PARTITION

_OPTIONS = Options(
    """a,all e,exact o,format= O,Format= l,long N,Node n,nodes= h,noheader p,partition= S,sort=
    t,states= s,summarize M,clusters= r,responding local noconvert hide v,verbose""",
    "i,iterate= json yaml R,list-reasons T,reservation d,dead",
)
_SHORT = {"allocated": "alloc", "mixed": "mix", "drained": "drain", "draining": "drng"}


class Node(NamedTuple):
    name: str
    state: str
    cpus: int
    cpus_used: int
    memory_bytes: int | None
    gres: str
    gres_used: str


def find_nodes(connection: Connection) -> list[Node]:
    jobs, devices = find_jobs(connection), connection.ask("devices")
    nodes = []
    for view in connection.ask("nodes"):
        name, cpus = view["name"], view["cpus"] or 0
        gpus = [d for d in devices if d["node"] == name and not d["label"].startswith("cpu")]
        used = sum(job.view["cpus"] or 0 for job in jobs if name in job.view["nodes"])
        state = "allocated" if used >= cpus else "mixed" if view["jobs"] else "idle"
        if view["state"] != "up":
            drained = "draining" if view["jobs"] else "drained"
            state = drained if view["state"] == "drained" else "down"
        types = [(gpu["type"], gpu["state"] != "free") for gpu in gpus]
        gres, taken = _gres([t for t, _ in types]), _gres([t for t, is_taken in types if is_taken])
        nodes.append(Node(name, state, cpus, used, view["memory_bytes"], gres, taken))
    return nodes


def _gres(types: list[str]) -> str:
    counts = Counter(re.sub(r"\W+", "_", short_type(name)).lower() for name in types)
    return ",".join(f"gpu:{name}:{count}" for name, count in counts.items()) or "(null)"


def _is_up(node: Node) -> bool:
    return node.state in ("idle", "mixed", "allocated")


def _cpu_states(nodes: list[Node]) -> str:
    used, total = sum(node.cpus_used for node in nodes), sum(node.cpus for node in nodes)
    idle = sum(node.cpus - node.cpus_used for node in nodes if _is_up(node))
    return f"{used}/{idle}/{total - used - idle}/{total}"


def _node_states(nodes: list[Node]) -> str:
    idle, up = sum(node.state == "idle" for node in nodes), sum(map(_is_up, nodes))
    return f"{up - idle}/{idle}/{len(nodes) - up}/{len(nodes)}"


def _names(nodes: list[Node]) -> str:
    return ",".join(node.name for node in nodes)


# Nodes share a line if they agree in all that it shows of these.
_EACH: list[Field[list[Node]]] = [
    Field("n", "nodehost", "HOSTNAMES", _names),
    Field("t", "statecompact", "STATE", lambda ns: _SHORT.get(ns[0].state, ns[0].state)),
    Field("T", "statelong", "STATE", lambda nodes: nodes[0].state),
    Field("c", "cpus", "CPUS", lambda nodes: nodes[0].cpus),
    Field("m", "memory", "MEMORY", lambda nodes: (nodes[0].memory_bytes or 0) >> 20),
    Field("G", "gres", "GRES", lambda nodes: nodes[0].gres),
    Field("", "gresused", "GRES_USED", lambda nodes: nodes[0].gres_used),
]
_FIELDS: list[Field[list[Node]]] = [
    *_EACH,
    Field("P", "partition", "PARTITION", lambda nodes: f"{PARTITION}*"),
    Field("R", "partitionname", "PARTITION", lambda nodes: PARTITION),
    Field("a", "available", "AVAIL", lambda nodes: "up"),
    Field("l", "time", "TIMELIMIT", lambda nodes: "infinite"),
    Field("L", "defaulttime", "DEFAULTTIME", lambda nodes: "n/a"),
    Field("f", "features", "AVAIL_FEATURES", lambda nodes: "(null)"),
    Field("E", "reason", "REASON", lambda nodes: "none"),
    Field("D", "nodes", "NODES", len),
    Field("N", "nodelist", "NODELIST", _names),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", _cpu_states),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", _node_states),
    Field("A", "nodeai", "NODES(A/I)", lambda nodes: _node_states(nodes).rsplit("/", 2)[0]),
]


def sinfo(words: list[str]) -> None:
    given, operands = _OPTIONS.read(words, mixed=True)
    no_operands(operands)
    nodes = find_nodes(Connection(Home(), warn))
    width = max(len("NODELIST"), *(len(node.name) for node in nodes)) + 1
    defaults = {
        "summarize": "%9P %.5a %.10l %.16F %N",
        "Node": f"%{width}N %.6D %.9P %6t",
        "long": "%9P %.5a %.10l %.6D %.11T %N",
    }
    default = next((defaults[name] for name in defaults if name in given), None)
    short = given.get("format", default or os.environ.get("SINFO_FORMAT"))
    text = given.get("Format") or (short or "%9P %.5a %.10l %.6D %.6t %N").replace("%#", "%9")
    layout = Format(_FIELDS, text, is_long="Format" in given)
    if "nodes" in given:
        nodes = [node for node in nodes if node.name in hosts(given["nodes"])]
    if (states := set(given.get("states", "all").lower().split(","))) != {"all"}:
        nodes = [node for node in nodes if states & {node.state, _SHORT.get(node.state)}]
    lines: dict[object, list[Node]] = {}
    for node in nodes:
        shown = [each.field.value([node]) for each in layout.columns if each.field in _EACH]
        lines.setdefault((node.name if "Node" in given else "", *shown), []).append(node)
    if "noheader" not in given:
        print(*[time.ctime()] * ("long" in given), layout.header(), sep="\n")
    for line in sorted_by(_FIELDS, given.get("sort", ""), list(lines.values())):
        print(layout.line(line))
