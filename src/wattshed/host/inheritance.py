"""What a process takes from whoever started it, and would pass on to every job."""

import ctypes
import os
import resource
from contextlib import suppress

_LIMITS = {
    resource.RLIMIT_AS: "ulimit -v",
    resource.RLIMIT_CPU: "ulimit -t",
    resource.RLIMIT_DATA: "ulimit -d",
    resource.RLIMIT_FSIZE: "ulimit -f",
}
_STACK_BYTES = 8 << 20  # The kernel's default.
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "riscv64": 30, "ppc64le": 273}
_IOPRIO_WHO_PROCESS = 1


def shed_restrictions() -> None:
    """Undo `taskset`, `nice`, `chrt`, `ionice`, `choom` and `ulimit`, as far as the kernel allows.

    Call it before any thread starts. The CPUs become those of init, which leaves out isolated ones.
    """
    with suppress(OSError):
        os.sched_setaffinity(0, os.sched_getaffinity(0) | os.sched_getaffinity(1))
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)
    if number := _IOPRIO_SET.get(os.uname().machine):
        ctypes.CDLL(None).syscall(number, _IOPRIO_WHO_PROCESS, 0, 0)
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("0")
    for kind in (*_LIMITS, resource.RLIMIT_NPROC):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (hard, hard))
    for kind in _LIMITS:
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if 0 <= soft < _STACK_BYTES:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, hard))


def allow_many_files() -> None:
    """More than the 1,024 descriptors that a shell usually allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def restrictions() -> list[str]:
    """Those that this process is still under, by the commands that set them."""
    held = [name for kind, name in _LIMITS.items() if resource.getrlimit(kind)[0] >= 0]
    with suppress(OSError):
        held += ["taskset"] * bool(os.sched_getaffinity(1) - os.sched_getaffinity(0))
    return held + ["nice"] * (os.getpriority(os.PRIO_PROCESS, 0) > 0)
