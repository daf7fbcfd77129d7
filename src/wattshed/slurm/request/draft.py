"""From Slurm's options to a job of the queue's, with the variables that it is to see."""

import json
import os
import re
import time
from collections.abc import Sequence
from functools import partial

from wattshed.client.connection import Connection
from wattshed.config.jobs.drafts import Drafter
from wattshed.config.jobs.options import Fields, read_name, read_options
from wattshed.config.values import packed
from wattshed.model.errors import BadInputError, located
from wattshed.model.jobs.signals import read_signal_name
from wattshed.model.jobs.variables import SCRIPT_VARIABLE
from wattshed.model.text import quoted
from wattshed.slurm import grammars
from wattshed.slurm.getopt import Given, not_built
from wattshed.slurm.grammars import count, value_of
from wattshed.slurm.inside import PLAN, START
from wattshed.slurm.request.layout import MEMORIES, Layout, memory_bytes, spell_counts
from wattshed.slurm.request.options import LABELS

PARTITION = "main"
CLUSTER = "wattshed"
# `srun` takes these from its job, unless it is given its own.
_FOR_STEPS = ("ntasks", "ntasks-per-node", "gpus-per-task")
_PART_CHARACTERS = 30_000  # In any encoding, under Linux's limit for a variable.
_GRACE_S = 30.0  # Slurm's, and ours but for a restartable job.
_MAIL_TYPES = {
    "BEGIN": "started",
    "END": "ended",
    "REQUEUE": "requeued",
    "ALL": "started ended failed requeued",
    **dict.fromkeys(("FAIL", "TIME_LIMIT"), "failed"),
    **dict.fromkeys(("TIME_LIMIT_90", "TIME_LIMIT_80", "TIME_LIMIT_50"), "time_limit"),
    **dict.fromkeys(("NONE", "ARRAY_TASKS", "INVALID_DEPEND", "STAGE_OUT"), ""),
}
# The variable that repeats each option inside the job.
_REPEATED = {
    **{name: f"SLURM_JOB_{name.upper()}" for name in ("account", "qos", "dependency")},
    **{
        name: "SLURM_" + name.upper().replace("-", "_")
        for name in (
            *("cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "ntasks-per-gpu", "gpus"),
            *("gpus-per-node", "gpus-per-task", "open-mode"),
        )
    },
}


def overridden(lower: Given, higher: Given) -> Given:
    """A way to ask for memory replaces the others, and so do --requeue and --no-requeue."""
    for rivals in (MEMORIES, ("requeue", "no-requeue")):
        if not higher.keys().isdisjoint(rivals):
            lower = {name: value for name, value in lower.items() if name not in rivals}
    return lower | higher


def draft_job(
    connection: Connection,
    given: Given,
    own: Fields,
    words: Sequence[str],
    plan: Fields,
    script: str = "",
) -> tuple[Drafter, Fields]:
    """Slurm's options win over `own`, the queue's. `words`, `plan` and `script` are for `batch`."""
    layout = Layout(given)
    fields = _resources(given, layout) | _timing(given) | _nodes(connection, given)
    if "exclusive" in given:
        fields |= _whole_node(connection, fields)
    fields["name"] = read_name(given["job-name"])
    fields["labels"] = {name: packed(given[name]) for name in LABELS if name in given}
    fields["labels"] |= {"ntasks": str(sum(layout.tasks))}
    fields["labels"] |= {"requeue": "0"} if "no-requeue" in given else {}
    if "requeue" in given:
        fields["restartable"], own = True, {"grace_s": _GRACE_S} | own
    if size_bytes := value_of(given, "mem-per-cpu", grammars.memory_bytes):
        fields["labels"]["mem-per-cpu"] = grammars.spell_memory(size_bytes)
    # A script from another site may name one of that site's.
    if (name := given.get("reservation")) and fields["gpus"]:
        known = (each["name"] for each in connection.ask("reservations"))
        fields |= {"reservation": name} if name in known else {}
    if "chdir" in given:
        fields["directory"] = packed(given["chdir"])
    if dependency := given.get("dependency"):
        from wattshed.slurm.request.dependencies import dependency_fields

        fields |= dependency_fields(connection, dependency, fields["name"])
    is_array = bool(re.search("[-,]", given.get("array", "")))
    if (events := value_of(given, "mail-type", partial(_events, is_array))) is not None:
        fields["notify"] = events
    drafter = Drafter(lambda name: "--chdir" if name == "directory" else f"--{name}")
    drafter.environment = grammars.exported(packed(given.get("export", "ALL")), drafter.environment)
    (draft,) = drafter.expand([*START], own | fields)
    draft["command"] += map(packed, words)
    variables = _variables(given, layout, draft) | plan.get("variables", {})
    starts = range(0, len(script), _PART_CHARACTERS)
    for part, start in enumerate(starts):
        drafter.environment[f"{SCRIPT_VARIABLE}{part}"] = packed(
            script[start : start + _PART_CHARACTERS]
        )
    plan = plan | {"variables": variables, "parts": len(starts)}
    plan["port"] = drafter.environment.get("MASTER_PORT")
    plan["allocation"] = _allocation(given, layout, draft)
    drafter.environment[PLAN] = json.dumps(plan)
    return drafter, draft


def _allocation(given: Given, layout: Layout, draft: Fields) -> Fields:
    """What `srun` must know of the job."""
    for_steps = {name: given[name] for name in _FOR_STEPS if name in given}
    return {
        "tasks": layout.tasks,
        "cpus": draft["cpus"],
        "mem_bytes": draft.get("mem_bytes"),
        "cpus_per_task": layout.cpus_per_task or 1,
        "tasks_per_gpu": value_of(given, "ntasks-per-gpu", count),
        "gpu_types": draft.get("gpu_types") or [],
        "overcommits": "overcommit" in given,
        "for_steps": for_steps
        | ({"ntasks": str(sum(layout.tasks))} if "ntasks-per-gpu" in given else {}),
        "secret": os.urandom(32).hex() if layout.nodes > 1 else None,
    }


def _whole_node(connection: Connection, fields: Fields) -> Fields:
    nodes = (n for n in connection.ask("nodes") if fields.get("node") in (None, n["name"]))
    sizes = {(n["cpus"] or 1, n["gpus"]) for n in nodes if n["gpus"] >= fields["gpus"]}
    if len(sizes) > 1:
        raise not_built("--exclusive among nodes of several sizes", "Name one with --nodelist.")
    cpus, gpus = sizes.pop() if sizes else (0, 0)
    return {"cpus": max(cpus, fields["cpus"]), "gpus": max(gpus, fields["gpus"])}


def _resources(given: Given, layout: Layout) -> Fields:
    gpus = layout.gpus or 0
    cpus = (1 if "overcommit" in given else layout.tasks[0]) * (layout.cpus_per_task or 1)
    cpus = max(cpus, gpus * (value_of(given, "cpus-per-gpu", count) or 0))
    cpus = max(cpus, value_of(given, "mincpus", count) or 0)
    fields: Fields = {"gpus": gpus, "cpus": cpus, "nodes": layout.nodes}
    if "mem-per-gpu" in given and not gpus:
        raise BadInputError("--mem-per-gpu needs GPUs. Ask for some, as in --gpus=1.")
    if size_bytes := memory_bytes(given, cpus, gpus):
        fields["mem_bytes"] = size_bytes
    types = [layout.gpu_type] if layout.gpu_type and gpus else []
    if constraint := given.get("constraint"):
        if types or not gpus or not re.fullmatch(r"\[?[\w.|-]+\]?", constraint):
            hint = 'It can only choose the type of a job\'s GPUs, as in "a100|v100".'
            raise not_built(f"--constraint {quoted(constraint)}", hint)
        types = constraint.strip("[]").split("|")
    return fields | read_options({"gpu_type": [each.replace("_", " ") for each in types] or None})


def _timing(given: Given) -> Fields:
    fields: Fields = {
        "time_limit_s": value_of(given, "time", grammars.time_limit_s),
        "begin_s": value_of(given, "begin", grammars.instant_s),
        "deadline_s": value_of(given, "deadline", grammars.instant_s),
        "signal": value_of(given, "signal", _signal),
        "priority": value_of(given, "nice", _priority),
    }
    if fields["deadline_s"] and fields["deadline_s"] <= time.time():
        raise BadInputError(f"--deadline: {quoted(given['deadline'])} has already passed.")
    return {field: value for field, value in fields.items() if value}


def _signal(text: str) -> Fields:
    match = re.fullmatch(r"(?:([BR]{1,2}):)?([^@]*)(?:@([0-9]{1,5}))?", text)
    if not match:
        raise BadInputError(f'{quoted(text)} is not a signal. Try "USR1@90" or "B:USR1@90".')
    return {
        "name": read_signal_name(match[2]),
        "to": "command" if "B" in (match[1] or "") else "tasks",
        "before_s": int(match[3] or 60),
    }


def _events(is_array: bool, text: str) -> list[str]:
    """An array's end is one message, unless ARRAY_TASKS asks for each task's."""
    kinds = text.upper().split(",")
    if unknown := set(kinds) - _MAIL_TYPES.keys():
        raise BadInputError(f"{quoted(min(unknown))} is none of {', '.join(_MAIL_TYPES)}.")
    events = {event for kind in kinds for event in _MAIL_TYPES[kind].split()}
    whole = is_array and "ARRAY_TASKS" not in kinds
    return sorted("group_ended" if whole and event == "ended" else event for event in events)


def _priority(nice: str) -> int:
    return count(nice[1:], 0) if nice.startswith("-") else -count(nice or "100", 0)


def _nodes(connection: Connection, given: Given) -> Fields:
    if excluded := value_of(given, "exclude", grammars.hosts):
        names = {node["name"] for node in connection.ask("nodes")}
        if len(left := names - set(excluded)) < len(names):
            if len(left) != 1 or "nodelist" in given:
                raise not_built("--exclude of one of its nodes", "Name a node with --nodelist.")
            return {"node": left.pop()}
    named = value_of(given, "nodelist", grammars.hosts) or []
    if named[1:]:
        raise not_built("--nodelist of several nodes", "Name one, or give --nodes alone.")
    with located("--nodelist"):
        return {"node": read_name(named[0])} if named else {}


def _variables(given: Given, layout: Layout, draft: Fields) -> dict[str, str]:
    """Those that are known before the job starts."""
    variables: dict[str, object] = {
        "SLURM_JOB_NAME": draft["name"],
        "SLURM_JOB_PARTITION": given.get("partition", PARTITION).split(",")[0],
        "SLURM_CLUSTER_NAME": CLUSTER,
        "SLURM_SUBMIT_DIR": os.getcwd(),
        "SLURM_SUBMIT_HOST": os.uname().nodename,
        "SLURM_TASKS_PER_NODE": spell_counts(layout.tasks),
        "SLURM_CPUS_ON_NODE": draft["cpus"],
        "SLURM_JOB_CPUS_PER_NODE": spell_counts([draft["cpus"]] * layout.nodes),
        **{variable: given[name] for name, variable in _REPEATED.items() if name in given},
    }
    if layout.has_count:
        variables |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), sum(layout.tasks))
    for name, part in zip(MEMORIES, ("NODE", "CPU", "GPU"), strict=True):
        if name in given:
            variables[f"SLURM_MEM_PER_{part}"] = grammars.memory_bytes(given[name]) >> 20
    return {name: str(value) for name, value in variables.items()}
