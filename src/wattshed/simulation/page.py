"""The HTML report of a simulation."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from wattshed.config.settings import Cost
from wattshed.model.energy import Energy
from wattshed.model.text import counted
from wattshed.model.units import format_duration, format_energy
from wattshed.model.workload import Simulated, Stretch, Workload
from wattshed.report import energy_page, page, power_chart
from wattshed.report.accounts import By, Charge, statement_of
from wattshed.report.overlap import Stay, device_seconds, holdings
from wattshed.report.power_chart import Draw
from wattshed.report.statements import partners_text
from wattshed.report.time_axis import TimeAxis
from wattshed.report.timeline import Bar, Lane, Verdict
from wattshed.simulation.comparison import comparison_section

# A job that ends within this of its deadline has met it.
_SLACK_S = 1e-3


def write_report(
    path: str,
    workload: Workload,
    results: Sequence[Simulated],
    assumptions: Sequence[str],
    cost: Cost,
) -> None:
    """Draw the first result's schedule, and put all of the results side by side."""
    result, summary = results[0], results[0].summary
    schedule = Schedule(workload, result)
    charges = schedule.charges()
    ways: list[By] = ["node", "job"]
    if any(job.user for job in workload.jobs):
        ways.insert(0, "user")
    statements = [statement_of(charges, by, cost, simulated=True) for by in ways]
    figures = energy_page.headline_figures(statements[0])
    if summary.deadlines:
        met = summary.deadlines - summary.missed
        figures.append(("Deadlines met", f"{met:,} of {summary.deadlines:,}"))
    figures.append(("Mean turnaround", format_duration(summary.mean_jct_s)))
    lanes = [Lane(device.name, device.name, device.type) for device in workload.devices]
    axis = TimeAxis(0.0, schedule.horizon_s, dated=False)
    size = f"{counted(len(workload.jobs), 'job')} on {counted(len(lanes), 'device')}"
    parts = [
        page.paragraph(f"{size}. Every figure on this page is simulated.", faint=True),
        page.tiles(figures),
        *([page.heading("What was assumed"), page.bullets(assumptions)] if assumptions else []),
        *(comparison_section(results, statements[0]) if len(results) > 1 else ()),
        *energy_page.timeline_section(lanes, schedule.bars(), axis),
        *energy_page.power_section(schedule.layers(), axis, "The simulated draw of all GPUs."),
        *energy_page.energy_section(statements),
    ]
    page.write_document(path, page.render_page(f"Simulated schedule: {result.policy}", parts))


class Schedule:
    """A result's runs, in the terms of a report."""

    def __init__(self, workload: Workload, result: Simulated) -> None:
        self.horizon_s = max(workload.horizon_s or 0.0, result.summary.makespan_s)
        self._workload = workload
        self._jobs = {job.name: job for job in workload.jobs}
        self._devices = {device.name: device for device in workload.devices}
        self._metered = result.summary.energy_j is not None
        ordered = sorted(result.runs, key=lambda run: (run.job, run.attempt, run.start_s))
        self._attempts = [list(own) for _, own in groupby(ordered, lambda r: (r.job, r.attempt))]
        self._free = self._free_stretches(result.runs)
        stays = [Stay(run.devices, run.start_s, run.end_s) for run in ordered]
        self._gpu_s = dict(zip(ordered, device_seconds(stays), strict=True))
        self._beside: defaultdict[Stretch, set[str]] = defaultdict(set)
        for holders, seconds in holdings(stays):
            for index in holders if len(holders) > 1 and seconds > _SLACK_S else ():
                self._beside[ordered[index]] |= {ordered[other].job for other in holders - {index}}

    def charges(self) -> list[Charge]:
        charges = []
        for runs in self._attempts:
            job, node = self._jobs[runs[0].job], self._devices[runs[0].devices[0]].node
            gpu_s = sum(self._gpu_s[run] for run in runs)
            energy = Energy(sum(map(_energy_j, runs)) if self._metered else None)
            charges.append(Charge("job", node, gpu_s, energy, name=job.name, user=job.user))
        for name, stretches in self._free.items():
            device, idle_s = self._devices[name], sum(end - start for start, end in stretches)
            idle_j = device.idle_w * idle_s if self._metered and device.idle_w is not None else None
            charges.append(Charge("idle", device.node, idle_s, Energy(idle_j)))
        return charges

    def bars(self) -> list[Bar]:
        last_of = {runs[0].job: runs for runs in self._attempts}
        return [self._bar(runs, last_of[runs[0].job]) for runs in self._attempts]

    def layers(self) -> dict[str, list[Draw]]:
        if not self._metered:
            return {}
        runs = (run for runs in self._attempts for run in runs)
        return {
            power_chart.JOBS: [(run.start_s, run.end_s, _energy_j(run)) for run in runs],
            power_chart.IDLE: [
                (start_s, end_s, (self._devices[name].idle_w or 0.0) * (end_s - start_s))
                for name, stretches in self._free.items()
                for start_s, end_s in stretches
            ],
        }

    def _free_stretches(self, runs: Iterable[Stretch]) -> dict[str, list[tuple[float, float]]]:
        free: dict[str, list[tuple[float, float]]] = {name: [] for name in self._devices}
        busy_until_s: defaultdict[str, float] = defaultdict(float)
        for run in sorted(runs, key=lambda run: run.start_s):
            for name in run.devices:
                if run.start_s > busy_until_s[name]:
                    free[name].append((busy_until_s[name], run.start_s))
                busy_until_s[name] = max(busy_until_s[name], run.end_s)
        for name, stretches in free.items():
            stretches.append((busy_until_s[name], self.horizon_s))
        return free

    def _bar(self, runs: list[Stretch], last_attempt: list[Stretch]) -> Bar:
        first, job = runs[0], self._jobs[runs[0].job]
        points = self._workload.profiles[job.profile][self._devices[first.devices[0]].type]
        limited = [run for run in runs if run.limit_w not in (None, points[0].limit_w)]
        details = [f"submitted at {format_duration(job.arrival_s)}"]
        if self._metered:
            details.append(format_energy(sum(map(_energy_j, runs))))
        if limited:
            details.append(f"limit down to {min(run.limit_w or 0 for run in limited):g} W")
        if partners := sorted({name for run in runs for name in self._beside.get(run, ())}):
            details.append(f"shared with {partners_text(partners)}")
        verdict: Verdict = "no deadline"
        if job.deadline_s is not None:
            is_late = last_attempt[-1].end_s > job.deadline_s + _SLACK_S
            verdict = "missed" if is_late else "met its deadline"
        return Bar(
            job.name,
            first.devices,
            first.start_s,
            runs[-1].end_s,
            verdict if runs is last_attempt else "did not finish",
            job.deadline_s if runs is last_attempt else None,
            tuple((run.start_s, run.end_s) for run in limited),
            ", ".join(details),
            tuple(
                (a.end_s, b.start_s) for a, b in pairwise(runs) if b.start_s > a.end_s + _SLACK_S
            ),
        )


def _energy_j(run: Stretch) -> float:
    return (run.power_w or 0.0) * (run.end_s - run.start_s) * len(run.devices)
