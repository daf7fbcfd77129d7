"""Finding and signalling the processes that belong to a job."""

import os
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    """A pid can be used again, but not with the same start time."""

    pid: int
    parent: int
    session: int
    start_ticks: int
    # Its own CPU time, and that of the children that it has waited for.
    cpu_s: float
    zombie: bool


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def become_subreaper() -> None:
    """Have orphaned descendants become our children, so that none can slip away to init."""
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER)")


def read_process(pid: int) -> Process | None:
    # The name, in brackets, may hold anything, brackets and spaces too.
    fields = read_file(pid, "stat").rpartition(b")")[2].split()
    if len(fields) < 20:
        return None
    cpu_s = sum(map(int, fields[11:15])) / _TICKS_PER_S
    # A process whose first thread has ended shows as a zombie while its other threads run.
    zombie = fields[0] in b"ZX" and int(fields[17]) <= 1
    return Process(pid, int(fields[1]), int(fields[3]), int(fields[19]), cpu_s, zombie)


def all_processes() -> list[Process]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return list(filter(None, map(read_process, pids)))


def descendants(pid: int) -> list[Process]:
    return families(lambda process: process.parent == pid)


def families(is_root: Callable[[Process], bool]) -> list[Process]:
    """The chosen processes and all below them, but for wattshed's own background programs.

    A job that runs `wattshed submit` may start the daemon, and a supervisor may restart the meter.
    Those serve every job, and must not end with this one.
    """
    table = all_processes()
    children = defaultdict(list)
    for process in table:
        children[process.parent].append(process)
    found: dict[int, Process] = {}
    frontier = list(filter(is_root, table))
    while frontier:
        process = frontier.pop()
        if process.pid not in found and not _is_background_program(process.pid):
            found[process.pid] = process
            frontier += children[process.pid]
    return list(found.values())


def _is_background_program(pid: int) -> bool:
    """Anyone can write that command line, so it counts only in a process of our own user's."""
    return b"\0-P\0-m\0wattshed." in read_file(pid, "cmdline") and owner_of(pid) == os.getuid()


def owner_of(pid: int) -> int | None:
    """The real uid of a process."""
    words = read_file(pid, "status").partition(b"\nUid:")[2].split(maxsplit=1)
    return int(words[0]) if words else None


def has_variable(pid: int, assignment: bytes) -> bool:
    """Whether the process was started with this NAME=value."""
    return assignment in read_file(pid, "environ").split(b"\0")


def send_signal(processes: Iterable[Process], number: signal.Signals) -> None:
    """Signal each process, unless its pid has passed to another since it was seen."""
    for process in processes:
        handle = None
        with suppress(OSError, AttributeError):  # Kernels before 5.3 have no pidfd.
            handle = os.pidfd_open(process.pid)
        now = read_process(process.pid)
        with suppress(ProcessLookupError, PermissionError):
            if now is not None and now.start_ticks == process.start_ticks:
                if handle is None:
                    os.kill(process.pid, number)
                else:
                    signal.pidfd_send_signal(handle, number)
        if handle is not None:
            os.close(handle)


def read_file(pid: int, name: str) -> bytes:
    """One of the process's files in /proc, or nothing if it has gone or is not ours to read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
