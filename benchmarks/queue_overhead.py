"""What the queue itself costs, beside task-spooler and gflow, in one run.

    python benchmarks/queue_overhead.py [--gflow FOLDER]

task-spooler is Debian's `tsp`. FOLDER holds gflow's programs, from the PyPI package `runqd`.
A peer that is not there is left out. wattshed and task-spooler run two jobs at a time. gflow runs
all of them at once, which is its best case: it notices that a job has ended only every ten seconds.
"""

import argparse
import compileall
import json
import os
import resource
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

from reference import machine
from scratch_queue import COMMAND, scratch_queue

from wattshed import __path__ as wattshed_folder
from wattshed.host.processes import all_processes, has_variable, read_file
from wattshed.report.table import render_table

JOBS, QUEUED, IDLE_S = 300, 10_000, 20.0
Figures = dict[str, str]


def run(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def cpu_s(*command: str) -> float:
    """The median of 15 runs, with the CPU time of any children."""

    def once() -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        run(*command)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return median(once() for _ in range(15))


def wall_s(action: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    action()
    return time.perf_counter() - began_s


def listing_s(*command: str) -> str:
    return f"{median(wall_s(lambda: run(*command)) for _ in range(5)):.2f} s"


def idle_figures(variable: str) -> Figures:
    """For every process that was started with our value of `variable`, once it has settled."""
    time.sleep(8)
    mark = f"{variable}={os.environ[variable]}".encode()

    def ours() -> dict[int, float]:
        return {each.pid: each.cpu_s for each in all_processes() if has_variable(each.pid, mark)}

    before = ours()
    time.sleep(IDLE_S)
    after = ours()
    used_s = sum(after[pid] - before[pid] for pid in after.keys() & before.keys())
    lines = [line.split() for pid in after for line in read_file(pid, "smaps_rollup").splitlines()]
    pss, rss = (sum(int(w[1]) for w in lines if w[0] == name) / 1024 for name in (b"Pss:", b"Rss:"))
    return {
        "idle memory, PSS (RSS)": f"{pss:.1f} MiB ({rss:.1f})",
        "idle share of a core": f"{used_s / IDLE_S:.2%}",
    }


def figures(rate: float, submit_s: float, idle: Figures) -> Figures:
    return {"submit, CPU": f"{submit_s * 1e3:.0f} ms", "true jobs a second": f"{rate:.1f}", **idle}


def wattshed(folder: Path) -> Figures:
    with scratch_queue() as home:
        (home / "config.toml").write_text("cpu_slots = 2\n")
        (folder / "jobs.toml").write_text('[[job]]\ncommand = "true"\n' * JOBS)
        run(*COMMAND, "daemon", "start")
        rate = JOBS / wall_s(lambda: run(*COMMAND, "run", str(folder / "jobs.toml")))
        result = figures(rate, cpu_s(*COMMAND, "submit", "true"), idle_figures("WATTSHED_HOME"))
        grid = f'[[job]]\ncommand = "sleep 600.{{n}}"\ngrid = {{n = {list(range(QUEUED + 2))}}}'
        (folder / "jobs.toml").write_text(grid)
        run(*COMMAND, "run", "--detach", str(folder / "jobs.toml"))
        result["list, 10,000 queued"] = listing_s(*COMMAND, "ls")
        result["the same, all as JSON"] = listing_s(*COMMAND, "ls", "--all", "--json")
        return result


def task_spooler(folder: Path) -> Figures:
    os.environ.update(TS_SOCKET=str(folder / "tsp.sock"), TMPDIR=str(folder))

    def work() -> None:
        ids = [run("tsp", "true").strip() for _ in range(JOBS)]
        run("tsp", "-w", ids[-1])

    run("tsp", "-S", "2")
    try:
        return figures(JOBS / wall_s(work), cpu_s("tsp", "true"), idle_figures("TS_SOCKET"))
    finally:
        run("tsp", "-K")


def gflow(folder: Path, programs: str) -> Figures:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ.update(XDG_CONFIG_HOME=str(folder), XDG_DATA_HOME=str(folder / "data"))
    os.environ["PATH"] = f"{programs}:{os.environ['PATH']}"
    (folder / "gflow").mkdir()
    settings = f'[daemon]\nhost = "127.0.0.1"\nport = {port}\n[executor]\ntype = "process"\n'
    (folder / "gflow/gflow.toml").write_text(settings)

    def finished() -> int:
        listed = run("gqueue", "--states", "Finished", "--output", "json")
        return len(json.loads(listed)["jobs"]) if listed.startswith("{") else 0

    def work() -> None:
        run("gbatch", "--array", f"1-{JOBS}", "true")
        give_up_at_s = time.monotonic() + 300
        while finished() < JOBS and time.monotonic() < give_up_at_s:
            time.sleep(0.25)

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["gflow", "__multicall", "gflowd"], **quiet) as daemon:
        try:
            wait_for_port(port)
            seconds = wall_s(work)
            return figures(
                finished() / seconds, cpu_s("gbatch", "true"), idle_figures("XDG_DATA_HOME")
            )
        finally:
            daemon.terminate()


def wait_for_port(port: int) -> None:
    for _ in range(100):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gflow", metavar="FOLDER")
    programs = parser.parse_args(argv).gflow
    # As pip does on installing. An editable install may never have written its bytecode.
    compileall.compile_dir(Path(wattshed_folder[0]), quiet=1)
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        results = {"wattshed": wattshed(Path(name))}
        if shutil.which("tsp"):
            results["task-spooler"] = task_spooler(Path(name))
        if programs:
            results["gflow"] = gflow(Path(name), programs)
    rows = [
        (row, *(each.get(row, "-") for each in results.values())) for row in results["wattshed"]
    ]
    print(render_table(("", *results), rows, right=results))


if __name__ == "__main__":
    main()
