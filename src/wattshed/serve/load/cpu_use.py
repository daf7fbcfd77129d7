"""The server's processes on this host, and how busy they keep its CPUs."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from wattshed.hardware.rapl import busy_s
from wattshed.host.processes import all_processes, families, read_file
from wattshed.serve.load_result import CpuUse

_LISTENING = "0A"
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
# These hold a port for a server that is in a container, or on another host.
_FORWARDERS = (b"docker-proxy", b"rootlesskit", b"rootlessport", b"slirp4netns", b"pasta")
_TUNNELS = (b"ssh", b"autossh", b"kubectl")


class Listener(NamedTuple):
    pids: frozenset[int]  # empty where they are another user's, or in a container
    tunnel: bool


class CpuTimes(NamedTuple):
    at_s: float
    host_s: float | None
    own_s: float
    threads_s: dict[tuple[int, int], float]  # the server's, by process and thread
    processes_s: dict[int, float]


def listener_on(port: int) -> Listener:
    links = {f"socket:[{inode}]" for inode in _listening_inodes(port)}
    holders = [each.pid for each in all_processes() if links and _holds(each.pid, links)]
    names = {pid: read_file(pid, "comm").strip() for pid in holders}
    pids = frozenset(pid for pid in holders if not names[pid].startswith(_FORWARDERS))
    return Listener(pids, any(name in _TUNNELS for name in names.values()))


def tree_cpu_s(roots: Collection[int]) -> dict[int, float]:
    """The CPU time of these processes and of all below them, such as a server's workers."""
    tree = families(lambda each: each.pid in roots) if roots else []
    return {each.pid: each.cpu_s for each in tree if each.pid != os.getpid()}


def read_times(roots: Collection[int]) -> CpuTimes:
    processes_s = tree_cpu_s(roots)
    threads_s = {}
    for pid in processes_s:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                fields = read_file(pid, f"task/{thread}/stat").rpartition(b")")[2].split()
                threads_s[pid, int(thread)] = sum(map(int, fields[11:13])) / _TICKS_PER_S
    return CpuTimes(time.monotonic(), busy_s(), time.process_time(), threads_s, processes_s)


def use_between(first: CpuTimes, last: CpuTimes) -> CpuUse:
    seconds = last.at_s - first.at_s
    threads = [s - first.threads_s.get(key, 0.0) for key, s in last.threads_s.items()]
    processes = [s - first.processes_s.get(pid, 0.0) for pid, s in last.processes_s.items()]
    # A worker that has ended is in its parent's time.
    server_s = max(sum(last.processes_s.values()) - sum(first.processes_s.values()), 0.0)
    host_cores = None
    if first.host_s is not None and last.host_s is not None:
        host_cores = max(last.host_s - first.host_s, 0.0) / seconds
    return CpuUse(
        server_cores=server_s / seconds if processes else None,
        busiest_thread=min(max(*threads, 0.0) / seconds, 1.0) if threads else None,
        busiest_process=max(*processes, 0.0) / seconds if processes else None,
        allowed_cores=_allowed_cores(last.processes_s) or None,
        host_utilization=host_cores and min(host_cores / (os.cpu_count() or 1), 1.0),
        generator_cores=(last.own_s - first.own_s) / seconds,
    )


def _listening_inodes(port: int) -> list[str]:
    inodes = []
    for table in ("net/tcp", "net/tcp6"):
        for line in read_file(os.getpid(), table).decode().splitlines()[1:]:
            fields = line.split()
            if fields[3] == _LISTENING and fields[1].endswith(f":{port:04X}"):
                inodes.append(fields[9])
    return inodes


def _holds(pid: int, links: set[str]) -> bool:
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{name}") in links:
                    return True
    return False


def _allowed_cores(pids: Collection[int]) -> int:
    cores: set[int] = set()
    for pid in pids:
        with suppress(OSError):
            cores |= os.sched_getaffinity(pid)
    return len(cores)
