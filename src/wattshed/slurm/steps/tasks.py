"""Running those of a step's tasks that are on this node."""

import os
import select
import signal
import subprocess
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache, partial
from typing import TypedDict

from wattshed.host.processes import families, send_signal
from wattshed.host.programs import set_process_name
from wattshed.host.threads import in_thread
from wattshed.model.jobs.output_paths import LOG_PIPE
from wattshed.model.jobs.signals import TASK_STARTER
from wattshed.slurm.inside import SET_BY_QUEUE, marked, own_folder, set_by_queue

_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_READ_BYTES = 1 << 16
# How long a task's output is still awaited from processes that it left behind.
_LINGER_S = 5.0
# Given a stream's number and what a task wrote to it, or a task's rank and its exit status.
Show = Callable[[int, bytes], None]
Ended = Callable[[int, int], None]


class Task(TypedDict):
    rank: int
    # Places in the list of the job's GPUs on its node. With None, it has them all.
    gpus: list[int] | None
    # For its input, output and errors. With None, that stream is `srun`'s own.
    files: list[str | None]


class Part(TypedDict):
    node: int
    command: list[str]
    directory: str
    environment: dict[str, str]
    tasks: list[Task]
    # The width of the rank that starts each line, or 0.
    labels: int
    # Only whole lines are shown, so that those of two tasks never mix.
    by_lines: bool
    # It is the step's one task, and runs beside `srun`.
    is_alone: bool


def environment_of(part: Part, task: Task) -> dict[str, str]:
    ranks = [each["rank"] for each in part["tasks"]]
    own = {
        "SLURM_PROCID": str(task["rank"]),
        "SLURM_LOCALID": str(ranks.index(task["rank"])),
        "SLURM_GTIDS": ",".join(map(str, ranks)),
    }
    environment = part["environment"]
    for name in _GPU_LISTS if task["gpus"] is not None else ():
        if (listed := set_by_queue().get(name, "-1")) not in ("", "-1"):
            own[name] = ",".join(listed.split(",")[place] for place in task["gpus"] or ())
    if gpus := own.get(_GPU_LISTS[0], set_by_queue().get(_GPU_LISTS[0])):
        own |= {"SLURM_STEP_GPUS": gpus, "SLURM_GPUS_ON_NODE": str(gpus.count(",") + 1)}
    slurms = {name: value for name, value in environment.items() if name.startswith("SLURM_")}
    return environment | own | {SET_BY_QUEUE: marked(slurms | own)[SET_BY_QUEUE]}


class Tasks:
    def __init__(self, part: Part, show: Show, ended: Ended) -> None:
        self._part, self._show, self._ended = part, show, ended
        self._processes: list[subprocess.Popen[bytes]] = []
        self._file = cache(self._open)
        set_process_name(TASK_STARTER)
        for task in part["tasks"]:
            try:
                self._start(task)
            except OSError as error:
                place = os.fsdecode(error.filename or part["command"][0])
                show(2, os.fsencode(f"srun: error: {place}: {error.strerror}\n"))
                ended(task["rank"], error.errno or 1)

    def signal(self, number: int) -> None:
        """KILL is also for what they have started, which would otherwise outlive the step."""
        if number == signal.SIGKILL:
            tasks = {each.pid for each in self._processes if each.returncode is None}
            send_signal(families(lambda process: process.pid in tasks), signal.SIGKILL)
        for process in self._processes:
            process.send_signal(number)

    def feed(self, data: bytes) -> None:
        """Every task gets the whole input. Nothing means its end."""
        for pipe in filter(None, (process.stdin for process in self._processes)):
            with suppress(OSError):
                write_all(pipe.fileno(), data) if data else pipe.close()

    def _start(self, task: Task) -> None:
        part, (source, output, error) = self._part, task["files"]
        files = [self._file(path) if path else None for path in (output, error)]
        # A task on its own writes straight to `srun`'s streams.
        is_direct = part["is_alone"] and not part["labels"]
        streams: list[int | None] = [
            None if is_direct and not f else subprocess.PIPE for f in files
        ]
        if output and output == error:
            streams[1] = subprocess.STDOUT
        reads = None if part["is_alone"] else subprocess.PIPE
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        process = subprocess.Popen(
            part["command"],
            stdin=os.open(os.path.join(part["directory"], source), os.O_RDONLY)
            if source
            else reads,
            stdout=streams[0],
            stderr=streams[1],
            cwd=part["directory"],
            env=environment_of(part, task),
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked),
        )
        self._processes.append(process)
        label = f"{task['rank']:{part['labels']}}: ".encode() if part["labels"] else b""
        relays = {
            pipe.fileno(): in_thread(partial(self._relay, pipe.fileno(), stream, file, label))
            for stream, pipe, file in zip(
                (1, 2), (process.stdout, process.stderr), files, strict=True
            )
            if pipe
        }
        in_thread(partial(self._wait_for, task["rank"], process, relays))

    def _open(self, name: str) -> int:
        path = os.path.join(self._part["directory"], name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def _relay(self, pipe: int, stream: int, file: int | None, label: bytes) -> None:
        """What goes to a file also goes to the job's log, where its progress is read."""
        rest = b""
        while (data := os.read(pipe, _READ_BYTES)) or rest:
            if label or (file is None and self._part["by_lines"]):
                lines = (rest + data).splitlines(keepends=True)
                is_whole = not data or lines[-1][-1] in b"\r\n" or len(rest) > _READ_BYTES
                rest = b"" if is_whole else lines.pop()
                data = b"".join(label + line for line in lines)
            if file is None:
                self._show(stream, data)
            for each in filter(None, [file, file and _log_pipe()]):
                with suppress(OSError):
                    write_all(each, data)

    def _wait_for(
        self, rank: int, process: subprocess.Popen[bytes], relays: dict[int, Future[None]]
    ) -> None:
        code = process.wait()
        # A slow reader holds a relay up for as long as it likes. A process left behind may not.
        for pipe, relay in relays.items():
            while not wait([relay], _LINGER_S).done and _has_no_writer(pipe):
                pass
        self._ended(rank, code if code >= 0 else 128 - code)


def _has_no_writer(pipe: int) -> bool:
    (poll := select.poll()).register(pipe, select.POLLHUP)
    return bool(poll.poll(0))


@cache
def _log_pipe() -> int | None:
    """The supervisor makes one for a job whose output goes to files."""
    with suppress(OSError):
        os.set_blocking(
            pipe := os.open(f"{own_folder()}/{LOG_PIPE}", os.O_WRONLY | os.O_NONBLOCK), True
        )
        return pipe
    return None


def write_all(file: int, data: bytes) -> None:
    while data:
        data = data[os.write(file, data) :]
