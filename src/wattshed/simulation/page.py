"""The HTML report of a simulation: one policy's schedule, and all policies side by side."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from wattshed.config.settings import Cost
from wattshed.model.jobs.spec import Goal
from wattshed.model.measurements.energy import Energy
from wattshed.model.text import counted
from wattshed.model.units import format_duration, format_energy
from wattshed.model.workload import Simulated, Stretch, Workload
from wattshed.report import energy_page, page, power_chart
from wattshed.report.accounts import (
    By,
    Charge,
    DeviceUse,
    Statement,
    device_seconds,
    holdings,
    statement_of,
)
from wattshed.report.charts import PALETTE, Chart, Key
from wattshed.report.page import Html
from wattshed.report.power_chart import Draw
from wattshed.report.statements import cost_heading, idle_draw_text, money, partners_text, rounded
from wattshed.report.time_axis import TimeAxis
from wattshed.report.timeline import Bar, Lane, Verdict
from wattshed.simulation.comparison import (
    ENERGY,
    LAST_END,
    LATENESS,
    MISSED,
    P99,
    TURNAROUND,
    Measure,
    Purchase,
    verdict,
)
from wattshed.simulation.scoring import ROUNDING_S, busy_seconds, drawn_j


def simulation_page(
    workload: Workload,
    results: Sequence[Simulated],
    assumptions: Sequence[str],
    cost: Cost,
    goal: Goal = "balanced",
    purchase: Purchase | None = None,
) -> str:
    """Draw the first result's schedule, and put all of the results side by side."""
    result, summary = results[0], results[0].summary
    schedule = _Schedule(workload, result)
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
    drawn = f"The simulated draw of all GPUs, {idle_draw_text(statements[0].idle_known)}."
    parts = [
        page.paragraph(f"{size}. Every figure on this page is simulated.", faint=True),
        page.tiles(figures),
        *(_purchase_section(purchase) if purchase else ()),
        *(_comparison_section(results, goal, statements[0]) if len(results) > 1 else ()),
        *([page.heading("What was assumed"), page.bullets(assumptions)] if assumptions else []),
        *energy_page.timeline_section(lanes, schedule.bars(), axis),
        *energy_page.power_section(schedule.layers(), axis, drawn),
        *energy_page.energy_section(statements),
    ]
    return page.render_page(f"Simulated schedule: {result.policy}", parts)


class _Schedule:
    """A result's runs, in the terms of a report."""

    def __init__(self, workload: Workload, result: Simulated) -> None:
        self.horizon_s = max(workload.horizon_s or 0.0, result.summary.makespan_s)
        self._workload = workload
        self._jobs = {job.name: job for job in workload.jobs}
        self._devices = {device.name: device for device in workload.devices}
        self._metered = result.summary.energy_j is not None
        ordered = sorted(result.runs, key=lambda run: (run.job, run.attempt, run.start_s))
        self._attempts = [list(own) for _, own in groupby(ordered, lambda r: (r.job, r.attempt))]
        self._busy_s = busy_seconds(result.runs)
        uses = [DeviceUse(run.devices, run.start_s, run.end_s) for run in ordered]
        self._gpu_s = dict(zip(ordered, device_seconds(uses), strict=True))
        self._beside: defaultdict[Stretch, set[str]] = defaultdict(set)
        for holders, seconds in holdings(uses):
            for index in holders if len(holders) > 1 and seconds > ROUNDING_S else ():
                self._beside[ordered[index]] |= {ordered[other].job for other in holders - {index}}

    def charges(self) -> list[Charge]:
        charges = []
        for runs in self._attempts:
            job, node = self._jobs[runs[0].job], self._devices[runs[0].devices[0]].node
            gpu_s = sum(self._gpu_s[run] for run in runs)
            energy = Energy(sum(map(drawn_j, runs)) if self._metered else None)
            charges.append(Charge("job", node, gpu_s, energy, name=job.name, user=job.user))
        for name, device in self._devices.items():
            idle_s = max(self.horizon_s - self._busy_s[name], 0.0)
            idle_j = device.idle_w * idle_s if self._metered and device.idle_w is not None else None
            charges.append(Charge("idle", device.node, idle_s, Energy(idle_j)))
        return charges

    def bars(self) -> list[Bar]:
        last_of = {runs[0].job: runs for runs in self._attempts}
        return [self._bar(runs, last_of[runs[0].job]) for runs in self._attempts]

    def layers(self) -> dict[str, list[Draw]]:
        if not self._metered:
            return {}
        runs = [run for runs in self._attempts for run in runs]
        # Every device idles throughout, less what a run displaces.
        idle_w = {name: device.idle_w or 0.0 for name, device in self._devices.items()}
        idle = [(0.0, self.horizon_s, self.horizon_s * sum(idle_w.values()))]
        for run in runs:
            displaced_w = sum(idle_w[name] for name in run.devices)
            idle.append((run.start_s, run.end_s, -displaced_w * (run.end_s - run.start_s)))
        jobs = [(run.start_s, run.end_s, drawn_j(run)) for run in runs]
        return {power_chart.JOBS: jobs, power_chart.IDLE: idle}

    def _bar(self, runs: list[Stretch], last_attempt: list[Stretch]) -> Bar:
        first, job = runs[0], self._jobs[runs[0].job]
        points = self._workload.profiles[job.profile][self._devices[first.devices[0]].type]
        limited = [run for run in runs if run.limit_w not in (None, points[0].limit_w)]
        details = [
            f"on {partners_text(first.devices)}",
            f"submitted at {format_duration(job.arrival_s)}",
        ]
        if self._metered:
            details.append(format_energy(sum(map(drawn_j, runs))))
        if limited:
            details.append(f"limit down to {min(run.limit_w or 0 for run in limited):g} W")
        if partners := sorted({name for run in runs for name in self._beside.get(run, ())}):
            details.append(f"shared with {partners_text(partners)}")
        verdict: Verdict = "no deadline"
        if job.deadline_s is not None:
            is_late = last_attempt[-1].end_s > job.deadline_s + ROUNDING_S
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
                (a.end_s, b.start_s) for a, b in pairwise(runs) if b.start_s > a.end_s + ROUNDING_S
            ),
        )


def _purchase_section(purchase: Purchase) -> Iterable[Html]:
    yield page.heading(f"Today, and {purchase.title[0].lower()}{purchase.title[1:]}")
    yield page.table(*purchase.cells())
    yield page.paragraph(" ".join(purchase.remarks()), faint=True)


def _comparison_section(
    results: Sequence[Simulated], goal: Goal, rates: Statement
) -> Iterable[Html]:
    measures = [
        each
        for each in (
            *[MISSED, LATENESS] * bool(results[0].summary.deadlines),
            ENERGY,
            Measure(cost_heading(rates.cost), lambda s: rates.price(s.energy_j), money),
            Measure("CO2, kg", lambda s: rates.co2_kg(s.energy_j), rounded),
            TURNAROUND,
            P99,
            LAST_END,
        )
        if any(each.value(result.summary) is not None for result in results)
    ]
    header = ["Policy", *(each.heading for each in measures)]
    rows = [
        [result.policy, *(each.text(result.summary) for each in measures)] for result in results
    ]
    yield page.heading("Policies side by side")
    best, *leaders = verdict(results, goal)
    yield page.callout(best)
    yield page.bullets(leaders)
    yield _bars(results, [each for each in measures if each in (MISSED, ENERGY, TURNAROUND, P99)])
    yield page.table(header, rows, right=header[1:])


def _bars(results: Sequence[Simulated], measures: Sequence[Measure]) -> Html:
    rows = range(len(results))
    for drawing in (chart := Chart(len(measures), height_inches=0.4 + 0.25 * len(results))):
        for axes, measure in zip(drawing.axes, measures, strict=True):
            values = [measure.value(result.summary) or 0.0 for result in results]
            best = {result.policy for result in measure.best(results)}
            leads = [result.policy in best and len(best) < len(results) for result in results]
            bars = axes.barh(rows, values, 0.7, color=[PALETTE[0 if x else 7] for x in leads])
            axes.bar_label(bars, [measure.text(result.summary) for result in results], padding=3)
            axes.set(title=measure.heading, xlim=(0, 1.5 * max(values) or 1), xticks=[], yticks=[])
            axes.spines["bottom"].set_visible(False)
            axes.grid(False)
            axes.invert_yaxis()
            if drawing.is_narrow or axes is drawing.axes[0]:
                axes.set_yticks(rows, [result.policy for result in results])
                axes.tick_params(length=0)
    caption = "Shorter is better. Turnaround is from a job's submission to its end."
    return chart.html(caption, [Key("the best", PALETTE[0])])
