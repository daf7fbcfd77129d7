"""CPU time and memory at a usual size and at ten times that, and how soon a limit is refused.

    python benchmarks/scaling.py [--repeats N] [WORD...]     only rows with one of these words

Each measurement has a process and a queue of its own, and counts the daemon's CPU time with the
client's. Memory is the rise in their peak resident size. The inputs are made up.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from io import StringIO
from multiprocessing import get_context
from pathlib import Path

from reference import machine
from scaling_inputs import GROWING, REFUSED, Work
from scratch_queue import scratch_queue

from wattshed.client.connection import Connection, NoDaemonError
from wattshed.config.home import Home
from wattshed.report.table import render_table

_WARM_UP_SIZE = 10


def daemon_pids() -> list[int]:
    try:
        return [Connection(Home()).ask("status", start=False)["pid"]]
    except NoDaemonError:
        return []


def cpu_s(daemons: list[int]) -> float:
    nanoseconds = (Path(f"/proc/{pid}/schedstat").read_text().split()[0] for pid in daemons)
    return time.process_time() + sum(map(int, nanoseconds)) / 1e9


def peak_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def measured(prepare: Callable[[int], Work], size: int) -> tuple[float, int, str]:
    """CPU seconds, bytes, and what was said on standard error."""
    with ExitStack() as stack:
        stack.enter_context(chdir(stack.enter_context(scratch_queue())))
        stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        said = stack.enter_context(redirect_stderr(StringIO()))
        work, daemons = prepare(size), daemon_pids()
        pids = [os.getpid(), *daemons]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Makes the peak the present size.
        before_bytes, before_s = sum(map(peak_bytes, pids)), cpu_s(daemons)
        work()
        daemons = daemon_pids()  # One that the work has started counts whole.
        rise_bytes = sum(map(peak_bytes, [os.getpid(), *daemons])) - before_bytes
        return cpu_s(daemons) - before_s, rise_bytes, said.getvalue()


def after_warming_up(name: str, size: int) -> tuple[float, int, str]:
    """So that imports, which would flatter the ratio, are left out."""
    measured(GROWING[name][1], _WARM_UP_SIZE)
    return measured(GROWING[name][1], size)


def refusal(name: str) -> tuple[float, int, str]:
    return measured(lambda size: REFUSED[name](), 0)


def apart(
    function: Callable[..., tuple[float, int, str]], *given: object
) -> tuple[float, int, str]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *given).result()


def growth_row(name: str, repeats: int) -> list[str]:
    size = GROWING[name][0]
    (small_s, small, _), (large_s, large, _) = (
        min(apart(after_warming_up, name, each) for _ in range(repeats))
        for each in (size, 10 * size)
    )
    times = f"{small_s:.2f}", f"{large_s:.2f}", f"{large_s / small_s:.1f}"
    return [
        name,
        f"{size:,}",
        *times,
        f"{max(small, 0) / 2**20:.0f}",
        f"{max(large, 0) / 2**20:.0f}",
    ]


def refusal_row(name: str) -> list[str]:
    seconds, _, said = apart(refusal, name)
    return [name, f"{seconds:.2f}", said.splitlines()[-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--repeats", type=int, default=1, help="keep the fastest of this many")
    arguments = parser.parse_args()

    def chosen(names: Iterable[str]) -> list[str]:
        return [name for name in names if any(word in name for word in arguments.words)]

    print(machine())
    header = ("WORK", "USUAL", "CPU S", "AT 10x", "RATIO", "MIB", "AT 10x")
    if rows := [growth_row(name, arguments.repeats) for name in chosen(GROWING)]:
        print(render_table(header, rows, right=header[1:]), flush=True)
    if rows := [refusal_row(name) for name in chosen(REFUSED)]:
        print(render_table(("PAST A LIMIT", "CPU S", "MESSAGE"), rows, right=["CPU S"]))


if __name__ == "__main__":
    main()
