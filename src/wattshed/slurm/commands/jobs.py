"""The queue's jobs in Slurm's words, and finding them by Slurm's ids and filters."""

from __future__ import annotations

import os
import pwd
import re
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from wattshed.client.connection import Connection
from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted
from wattshed.slurm import grammars
from wattshed.slurm.getopt import Given
from wattshed.slurm.inside import START, own_name
from wattshed.slurm.request.draft import PARTITION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from wattshed.model.views import JobRecord

# fmt: off
STATES = {
    "PENDING": "PD", "RUNNING": "R", "SUSPENDED": "S", "COMPLETING": "CG", "COMPLETED": "CD",
    "CANCELLED": "CA", "FAILED": "F", "TIMEOUT": "TO", "NODE_FAIL": "NF",
    # No job is ever in one of these, but filters name them.
    "CONFIGURING": "CF", "PREEMPTED": "PR", "BOOT_FAIL": "BF", "DEADLINE": "DL", "STOPPED": "ST",
    "OUT_OF_MEMORY": "OOM", "REQUEUED": "RQ", "RESIZING": "RS",
}
# Any other state is RUNNING, since clients take a SUSPENDED job for an ended one.
_STATE_OF = {
    "queued": "PENDING", "held": "PENDING", "done": "COMPLETED", "failed": "FAILED",
    "cancelled": "CANCELLED", "lost": "NODE_FAIL",
}
# fmt: on
# How long `squeue` and `scontrol` still know of a job that has ended.
MIN_JOB_AGE_S = 300


class Job:
    """A job, or the waiting tasks of an array together."""

    def __init__(self, view: JobRecord) -> None:
        self.view = view
        self.id: int = view["id"]
        self.name: str = view["name"]
        self.user: str = view["user"]
        self.index: int | None = view["index"]
        self.array_id: int = self.id if self.index is None else view["array"] or self.id
        self.indices = [] if self.index is None else [self.index]
        self.labels: dict[str, str] = {"partition": PARTITION} | dict(view["labels"])
        self.ended = view["ended_at"] is not None
        self.state = _STATE_OF.get(view["state"], "RUNNING")
        if self.state == "FAILED" and view["stopped"] == "time_limit":
            self.state = "TIMEOUT"
        elif view["stopping"]:
            self.state = "COMPLETING"
        self.cpus: int = (view["cpus"] or 1) * view["node_count"]
        self.seconds: float = view["seconds"] or 0.0
        self.node_list = ",".join(view["nodes"])

    @property
    def task_text(self) -> str:
        cap = self.view["max_running"] if self.indices[1:] else None
        return grammars.spell_array(self.indices) + (f"%{cap}" if cap else "")

    @property
    def id_text(self) -> str:
        if self.index is None:
            return str(self.id)
        tasks = f"[{self.task_text}]" if self.indices[1:] else self.index
        return f"{self.array_id}_{tasks}"

    @property
    def reason(self) -> str:
        view = self.view
        if self.state != "PENDING":
            return {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit"}.get(self.state, "None")
        if view["state"] == "held":
            return "JobHeldUser"
        starts = {
            "waiting for job": "Dependency",
            "waiting until": "BeginTime",
            "its group": "JobArrayTaskLimit",
            "no device": "ReqNodeNotAvail",
        }
        return next(
            (starts[s] for s in starts if (view["reason"] or "").startswith(s)), "Resources"
        )

    @property
    def exit_text(self) -> str:
        if number := getattr(signal, self.view["signal"] or "", 0):
            return f"0:{number:d}"
        return f"{self.view['exit_code'] or 0}:0"

    @property
    def dependency(self) -> str:
        view = self.view
        kinds = {"ok": view["after"], "any": view["after_any"], "notok": view["after_failure"]}
        terms = (f"after{kind}:{id}(unfulfilled)" for kind, ids in kinds.items() for id in ids)
        return ",".join(terms) if self.reason == "Dependency" else ""

    @property
    def command(self) -> str:
        """Without what starts a script, and with the script's whole path."""
        words = list(self.view["command"] or ())
        if tuple(words[1 : len(START)]) == START[1:]:
            first, *rest = words[len(START) :]
            if first == "-c":  # From --wrap.
                return " ".join(rest)
            path = os.path.join(self.view["directory"] or "", first)
            words = [path if os.path.isfile(path) else first, *rest]
        return " ".join(words)

    @property
    def uid(self) -> int | str:
        with suppress(KeyError):
            return pwd.getpwnam(self.user).pw_uid
        return "?"

    def moment(self, *keys: str, unknown: str = "N/A") -> str:
        """The first of these times that is known, in the reader's zone."""
        from datetime import datetime

        iso = next(filter(None, map(self.view.get, keys)), None)
        return (
            f"{datetime.fromisoformat(str(iso)).astimezone():%Y-%m-%dT%H:%M:%S}" if iso else unknown
        )

    def limit(self, short: bool = False, less_s: float = 0.0) -> str:
        if (limit_s := self.view["time_limit_s"]) is None:
            return "UNLIMITED"
        return grammars.spell_duration(max(limit_s - int(less_s), 0), short)

    def resources(self) -> str:
        view, nodes = self.view, self.view["node_count"]
        gpus = f",gres/gpu={view['gpus'] * nodes}" if view["gpus"] else ""
        size = view["mem_bytes"] and f",mem={grammars.spell_memory(view['mem_bytes'] * nodes)}"
        return f"cpu={self.cpus}{gpus}{size or ''},node={nodes}"


def find_jobs(connection: Connection, since_s: float | None = None) -> list[Job]:
    """Those that are unfinished, and those that have ended since then."""
    return list(map(Job, connection.ask("find", since_s=since_s)))


def find_named(connection: Connection, ids: Sequence[str], strict: bool = True) -> list[Job]:
    """Ids are like "12", "12_3" and "12_[1-4]". An array's id means all of its tasks."""
    wanted = {text: _read_id(text) for text in ids}
    views = connection.ask("find", ids=sorted({id for id, _ in wanted.values()}))
    by_id: dict[int, list[Job]] = {}
    for job in map(Job, views):
        for id in {job.id, job.id if job.index is None else job.array_id}:
            by_id.setdefault(id, []).append(job)
    found: dict[int, Job] = {}
    for text, (id, indices) in wanted.items():
        named = [job for job in by_id.get(id, ()) if indices is None or job.index in indices]
        if strict and not named:
            raise BadInputError(f"Invalid job id specified: there is no job {text}.")
        found |= {job.id: job for job in named}
    return [found[id] for id in sorted(found)]


def split_ids(*texts: str) -> list[str]:
    return [id for text in texts for id in re.findall(r"(?:\[[^]]*\]|[^,\s])+", text)]


def _read_id(text: str) -> tuple[int, set[int] | None]:
    if not (match := re.fullmatch(r"([0-9]{1,15})(?:_(?:\*|([0-9]+|\[.+\])))?", text)):
        raise BadInputError(f'{quoted(text)} is not a job\'s id. Try "12" or "12_3".')
    return int(match[1]), set(grammars.array(match[2])[0]) if match[2] else None


def filtered(jobs: Iterable[Job], given: Given) -> list[Job]:
    """By the options that the commands share. A filter's entries are alternatives."""
    values: dict[str, Callable[[Job], Iterable[str | None]]] = {
        "user": lambda job: [job.user],
        "name": lambda job: [job.name],
        "nodelist": lambda job: job.view["nodes"],
        "state": lambda job: [job.state],
        "partition": lambda job: [*job.labels["partition"].split(","), PARTITION],
        **{
            name: lambda job, name=name: [job.labels.get(name)]
            for name in ("account", "qos", "wckey", "reservation")
        },
    }
    readers: dict[str, Callable[[str], Iterable[str]]] = {
        "user": lambda text: map(_user, text.split(",")),
        "nodelist": grammars.hosts,
        "state": _states,
    }
    given = given | {"user": own_name()} if "me" in given else given
    for name in given.keys() & values.keys():
        wanted = set(readers.get(name, lambda text: [text, *text.split(",")])(given[name]))
        jobs = [job for job in jobs if not wanted.isdisjoint(values[name](job))]
    return list(jobs)


def _user(word: str) -> str:
    with suppress(KeyError, ValueError, OverflowError):
        return pwd.getpwuid(int(word)).pw_name
    return word


def _states(text: str) -> Iterable[str]:
    for word in text.upper().split(","):
        if not (named := [name for name in STATES if word in ("ALL", name, STATES[name])]):
            raise BadInputError(f'{quoted(word)} is not a state. Try "PENDING", "R" or "all".')
        yield from named


def folded(jobs: Iterable[Job]) -> list[Job]:
    """With the tasks of an array that wait for the same reason, and have never run, as one."""
    rows: dict[object, Job] = {}
    for job in jobs:
        folds = job.index is not None and job.state == "PENDING" and not job.view["attempt"]
        row = rows.setdefault((job.array_id, job.reason) if folds else job.id, job)
        if row is not job:
            row.indices += job.indices
    return list(rows.values())
