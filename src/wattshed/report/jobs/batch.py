"""For `run`: jobs' progress, as bars on a terminal or else as lines, and then how they ended."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from wattshed.model.text import counted, printable
from wattshed.model.units import UNKNOWN, format_duration, format_energy
from wattshed.model.views import JobView
from wattshed.report.jobs.listing import job_columns
from wattshed.report.jobs.phrases import (
    FIGURES,
    deadline_verdict,
    format_devices,
    format_progress,
    format_when,
    marked_energy,
)
from wattshed.report.table import render_columns

Show = Callable[[Sequence[JobView]], None]

_LINE_EVERY_S = 5.0
_STYLES = {"running": "cyan", "done": "green", "failed": "red", "lost": "red", "queued": "dim"}


@contextmanager
def live_progress() -> Iterator[Show]:
    """Yields a function to call with the jobs as they stand. It draws on standard error."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _Lines(console).show
        return
    with Live(console=console, transient=True, auto_refresh=False) as live:
        yield lambda jobs: live.update(_bars(jobs, console.height - 4), refresh=True)


def _bars(jobs: Sequence[JobView], rows: int) -> Group:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("ID", "NAME", "STATE", "DEVICE", "", "DONE", "TIME", "ENDS", "ENERGY"):
        table.add_column(heading, no_wrap=True, max_width=28)
    # Where not all fit: those running, then those to come, then those that have ended.
    ranked = sorted(jobs, key=lambda job: (job["state"] != "running", bool(job["ended_at"])))
    for job in sorted(ranked[: max(rows, 1)], key=lambda job: job["id"]):
        unknown = job["state"] == "running" and job["progress"] is None
        table.add_row(
            str(job["id"]),
            Text(printable(job["name"])),
            Text(job["state"], _STYLES.get(job["state"], "")),
            Text(printable(",".join(job["device_labels"]))),
            ProgressBar(1.0, job["progress"] or 0.0, width=16, pulse=unknown),
            format_progress(job),
            format_duration(job["seconds"]),
            format_when(job["eta"], time.time(), ""),
            marked_energy(job),
        )
    return Group(table, Text(f"{_totals_line(jobs)} Ctrl-C detaches.", "dim"))


class _Lines:
    def __init__(self, console: Console) -> None:
        self._file = console.file
        self._states: dict[int, str] = {}
        self._all_at_s = time.monotonic() + _LINE_EVERY_S

    def show(self, jobs: Sequence[JobView]) -> None:
        if due := time.monotonic() >= self._all_at_s:
            self._all_at_s = time.monotonic() + _LINE_EVERY_S
        for job in jobs:
            changed = job["state"] != self._states.get(job["id"], "queued")
            self._states[job["id"]] = job["state"]
            moving = job["state"] == "running" and job["progress"] is not None
            if changed or (due and moving):
                done = f", {format_progress(job)}" if moving else ""
                line = f"job {job['id']} {job['name']}: {job['state']}{done}"
                print(printable(line), file=self._file, flush=True)


def summary_table(jobs: Sequence[JobView], width: int | None) -> str:
    usual = job_columns(time.time(), width)
    columns = {
        "ID": usual["ID"],
        "NAME": usual["NAME"],
        "STATE": _ending,
        "DEVICE": format_devices,
        "TIME": usual["TIME"],
        "DEADLINE": deadline_verdict,
        "ENERGY": lambda job: format_energy(job["energy_j"]),
    }
    table = render_columns(columns | {"SOURCE": _sources}, jobs, FIGURES)
    sources = set(map(_sources, jobs))
    if width and len(sources) == 1 and max(map(len, table.splitlines())) > width:
        table = f"{render_columns(columns, jobs, FIGURES)}\nSource of the energy: {sources.pop()}."
    return f"{table}\n\n{_totals_line(jobs)}"


def _totals_line(jobs: Sequence[JobView]) -> str:
    states = ", ".join(f"{n:,} {state}" for state, n in Counter(j["state"] for j in jobs).items())
    parts = [f"{counted(len(jobs), 'job')}: {states}"]
    if due := [job for job in jobs if job["deadline"] and not _is_called_off(job)]:
        met = sum(bool(job["deadline_met"]) for job in due)
        parts.append(f"{met:,} of {counted(len(due), 'deadline')} met")
    if known := [job["energy_j"] for job in jobs if job["energy_j"] is not None]:
        sources = {str(each) for job in jobs for each in job["energy_source"].values() if each}
        parts.append(f"{format_energy(sum(known))} ({', '.join(sorted(sources))})")
    if saved := [job["saved_j"] for job in jobs if job["saved_j"] is not None]:
        parts.append(f"Power control saved an estimated {format_energy(sum(saved))}")
    return ". ".join(parts) + "."


def _ending(job: JobView) -> str:
    return f"failed ({job['exit_code']})" if job["state"] == "failed" else job["state"]


def _is_called_off(job: JobView) -> bool:
    """Whether it was cancelled before its deadline, which it then neither met nor missed."""
    return job["state"] == "cancelled" and job["deadline_met"] is None


def _sources(job: JobView) -> str:
    sources = job["energy_source"]
    parts = [f"GPU {sources['gpu'] or 'unknown'}"] if job["gpus"] and job["devices"] else []
    return ", ".join(parts + [f"CPU {sources['cpu']}"] * bool(sources["cpu"])) or UNKNOWN
