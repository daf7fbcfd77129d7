"""A step: the tasks that one `srun` starts inside a job, from their places to their status."""

import json
import os
import signal
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from wattshed.host.threads import in_thread
from wattshed.model.errors import BadInputError
from wattshed.model.jobs.output_paths import fill_patterns
from wattshed.model.machines.type_names import type_matches
from wattshed.model.text import quoted
from wattshed.slurm import grammars
from wattshed.slurm.getopt import Given, not_built
from wattshed.slurm.grammars import count, value_of
from wattshed.slurm.inside import ALLOCATION, become, pattern_values, set_by_queue
from wattshed.slurm.main import remark
from wattshed.slurm.request.layout import Layout, memory_bytes, spell_counts
from wattshed.slurm.steps.slots import MEMORY_SHARES, Request, Slots, next_step
from wattshed.slurm.steps.tasks import Part, Task, Tasks, environment_of, write_all

_FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGALRM}
_FORWARDED |= {signal.SIGUSR1, signal.SIGUSR2}
_READ_BYTES = 1 << 16
_GRACE_S = 30.0
Allocation = dict[str, Any]


def run_step(given: Given, command: list[str]) -> int:
    job: Allocation = json.loads(os.environ[ALLOCATION])
    parts = _parts(given, command, job)
    if "pty" in given:  # Job control needs the shell itself in the foreground.
        if len(parts) > 1 or parts[0]["node"]:
            raise not_built("--pty on a job's other nodes")
        os.chdir(parts[0]["directory"])
        become(command, environment_of(parts[0], parts[0]["tasks"][0]))
    appends = given.get("open-mode", os.environ.get("SLURM_OPEN_MODE")) == "append"
    if not appends and os.environ["WATTSHED_ATTEMPT"] == "1":
        _empty_files(parts)
    return _Step(given, parts, job).wait()


def _empty_files(parts: list[Part]) -> None:
    """Before any task starts, or one node would wipe out what another has written."""
    for part in parts:
        for name in filter(None, {name for task in part["tasks"] for name in task["files"][1:]}):
            if os.path.isfile(path := os.path.join(part["directory"], name)):
                os.truncate(path, 0)


def _parts(given: Given, command: list[str], job: Allocation) -> list[Part]:
    """What each of its nodes is to run."""
    names = os.environ.get("WATTSHED_NODES", os.environ["WATTSHED_JOB_NODE"]).split(",")
    nodes = _allowed(given, names)
    layout = _layout(given, job, len(nodes))
    places = _places(given, job, layout, nodes)
    step = next_step()
    environment = grammars.exported(given.get("export", "ALL"), dict(os.environ))
    environment = {n: os.environ[n] for n in set_by_queue() if n in os.environ} | environment
    environment |= _variables(given, layout, step, [names[node] for node in places])
    parts: list[Part] = []
    for place, (node, gpus) in enumerate(places.items()):
        tasks: list[Task] = []
        for local in range(layout.tasks[place]):
            rank = sum(layout.tasks[:place]) + local
            values = pattern_values(step, rank, place, names[node])
            values |= {"x": given["job-name"]} if "job-name" in given else {}
            output, error, source = (_path(given, n, values) for n in ("output", "error", "input"))
            own_gpus = _gpus_of(local, given, job, layout, gpus)
            tasks.append(Task(rank=rank, gpus=own_gpus, files=[source, output, error or output]))
        parts.append(
            Part(
                node=node,
                command=command,
                directory=os.path.abspath(given.get("chdir", ".")),
                environment=environment | {"SLURM_NODEID": str(place)},
                tasks=tasks,
                labels=len(str(sum(layout.tasks) - 1)) if "label" in given else 0,
                by_lines="unbuffered" not in given,
                is_alone=layout.tasks == [1] and not node,
            )
        )
    return parts


def _gpus_of(
    local: int, given: Given, job: Allocation, layout: Layout, gpus: list[int]
) -> list[int] | None:
    """A task's share of the `gpus` that its step took on its node."""
    if each := layout.gpus_per_task:
        return gpus[local * each : (local + 1) * each]
    sharers = value_of(given, "ntasks-per-gpu", count)
    if layout.gpus is None:
        sharers, gpus = sharers or job["tasks_per_gpu"], [*range(job["gpus"])]
    if sharers and gpus:
        return [gpus[local // sharers % len(gpus)]]
    return None if layout.gpus is None else gpus


def _allowed(given: Given, names: list[str]) -> list[int]:
    named = value_of(given, "nodelist", grammars.hosts) or names
    if strange := set(named) - set(names):
        raise BadInputError(f"--nodelist: {min(strange)} is not one of this job's nodes.")
    allowed = set(named) - set(value_of(given, "exclude", grammars.hosts) or ())
    if not allowed:
        raise BadInputError("--exclude leaves none of this job's nodes.")
    return [node for node, name in enumerate(names) if name in allowed]


def _layout(given: Given, job: Allocation, nodes: int) -> Layout:
    """What the step does not say is as its job said."""
    inherited = {"nodes": str(nodes)} | job["for_steps"]
    if names_gpus := not given.keys().isdisjoint({"gres", "gpus", "gpus-per-node"}):
        inherited.pop("gpus-per-task", None)
    if not given.keys().isdisjoint({"ntasks", "ntasks-per-node", "ntasks-per-gpu"}):
        inherited.pop("ntasks", None)
        inherited.pop("ntasks-per-node", None)
    if "ntasks-per-gpu" in given and "ntasks" not in given and not names_gpus:
        inherited["gpus-per-node"] = str(job["gpus"])
    layout = Layout(inherited | given)
    kind = layout.gpu_type if layout.gpus else None
    if kind and not all(type_matches(kind, each) for each in job["gpu_types"] or [""]):
        hint = "Ask sbatch for that type, or give srun only a count."
        raise not_built(f"choice of {quoted(kind)} among a job's GPUs", hint)
    cpus = 1 if "overcommit" in given else layout.tasks[0] * (layout.cpus_per_task or 1)
    for wanted, has, what in [
        (layout.nodes, nodes, "nodes"),
        (cpus, cpus if job["overcommits"] else job["cpus"], "CPUs on a node"),
        (layout.gpus or 0, job["gpus"], "GPUs on a node"),
    ]:
        if wanted > has:
            raise BadInputError(f"this step needs {wanted} {what}, and its job has {has}.")
    return layout


def _places(
    given: Given, job: Allocation, layout: Layout, nodes: list[int]
) -> dict[int, list[int]]:
    """A step waits for CPUs only with --exclusive or --exact, and for GPUs or memory it names."""
    shares = _memory_shares(given, job, layout)
    if "overlap" in given:
        return {node: [*range(layout.gpus or 0)] for node in nodes[: layout.nodes]}
    is_exact = "exclusive" in given or "exact" in given
    each = (layout.cpus_per_task or job["cpus_per_task"]) * (is_exact or not layout.gpus)
    each *= is_exact or not shares
    requests = [Request(min(n * each, job["cpus"]), layout.gpus or 0, shares) for n in layout.tasks]
    slots = Slots(Request(job["cpus"], job["gpus"], MEMORY_SHARES))
    return slots.take(requests, nodes, is_exact or bool(layout.gpus or shares))


def _memory_shares(given: Given, job: Allocation, layout: Layout) -> int:
    """A job that asked for no memory has none to divide."""
    cpus = min(layout.tasks[0] * (layout.cpus_per_task or 1), job["cpus"])
    wanted = memory_bytes(given, cpus, job["gpus"] if layout.gpus is None else layout.gpus)
    if not (has := job["mem_bytes"]):
        return 0
    if wanted > has:
        sizes = [grammars.spell_memory(size) for size in (wanted, has)]
        raise BadInputError(f"this step needs {sizes[0]} of memory, and its job has {sizes[1]}.")
    return int(MEMORY_SHARES * wanted // has)


def _variables(given: Given, layout: Layout, step: int, names: list[str]) -> dict[str, str]:
    tasks, spelled = sum(layout.tasks), spell_counts(layout.tasks)
    variables: dict[str, object] = {
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), step),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), tasks),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), layout.nodes),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), spelled),
        "SLURM_STEP_NODELIST": ",".join(names),
    }
    for name in given.keys() & {"cpus-per-task", "ntasks-per-node", "job-name"}:
        variables["SLURM_" + name.upper().replace("-", "_")] = given[name]
    if set_by_queue().get("OMP_NUM_THREADS", "") == os.environ.get("OMP_NUM_THREADS"):
        share = int(os.environ["OMP_NUM_THREADS"]) // layout.tasks[0]
        variables["OMP_NUM_THREADS"] = layout.cpus_per_task or max(share, 1)
    return {name: str(value) for name, value in variables.items()}


def _path(given: Given, name: str, values: dict[str, object]) -> str | None:
    if (text := given.get(name, "all")).lower() == "all":
        return None
    if text.isdigit():  # The one task that has the stream.
        return None if int(text) == values["t"] else os.devnull
    return os.devnull if text.lower() == "none" else fill_patterns(text, values)


class _Step:
    def __init__(self, given: Given, parts: list[Part], job: Allocation) -> None:
        self._given = given
        self._count = sum(len(part["tasks"]) for part in parts)
        self._exits: SimpleQueue[tuple[int, int]] = SimpleQueue()
        self._showing = threading.Lock()
        self._groups: list[Any] = []
        self._wait_s = value_of(given, "wait", lambda text: count(text, 0))
        time_limit_s = value_of(given, "time", grammars.time_limit_s)
        signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        for part in parts:
            if part["node"]:
                from wattshed.slurm.steps.peers import RemoteTasks

                peer = job["peers"][part["node"] - 1]
                self._groups.append(RemoteTasks(peer, job["secret"], part, self._show, self._ended))
            else:
                self._groups.append(Tasks(part, self._show, self._ended))
        in_thread(lambda: self._forward_signals(job["supervisor"]))
        if time_limit_s:
            self._signal_later(time_limit_s, signal.SIGTERM)
            self._signal_later(time_limit_s + _GRACE_S, signal.SIGKILL)
        if not parts[0]["is_alone"]:
            in_thread(self._forward_input)

    def wait(self) -> int:
        """The highest status of its tasks."""
        worst = 0
        for _ in range(self._count):
            rank, status = self._exits.get()
            worst = max(worst, status)
            if status:
                remark(f"srun: error: task {rank}: exit code {status}")
            if status and self._given.get("kill-on-bad-exit", "0") != "0":
                self._signal(signal.SIGKILL)
            elif self._wait_s:
                self._signal_later(self._wait_s, signal.SIGKILL)
        return worst

    def _signal_later(self, after_s: float, number: int) -> None:
        timer = threading.Timer(after_s, self._signal, [number])
        timer.daemon = True
        timer.start()

    def _ended(self, rank: int, status: int) -> None:
        self._exits.put((rank, status))

    def _show(self, stream: int, data: bytes) -> None:
        with self._showing, suppress(OSError):
            write_all(stream, data)

    def _signal(self, number: int) -> None:
        for group in self._groups:
            group.signal(number)

    def _forward_signals(self, supervisor: int) -> None:
        """The supervisor and the terminal reach the tasks themselves."""
        while caught := signal.sigwaitinfo(_FORWARDED):
            if caught.si_pid not in (supervisor, 0):
                self._signal(caught.si_signo)

    def _forward_input(self) -> None:
        with suppress(OSError):
            while data := os.read(0, _READ_BYTES):
                for group in self._groups:
                    group.feed(data)
        for group in self._groups:
            group.feed(b"")
