"""Simulations side by side, in words and rows: several policies, or today and with more GPUs."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from wattshed.config.settings import Cost
from wattshed.model.jobs.spec import Goal
from wattshed.model.machines.gpu_specs import find_gpu
from wattshed.model.text import counted
from wattshed.model.units import UNKNOWN, format_duration
from wattshed.model.workload import Simulated, Summary, Workload
from wattshed.report.accounts import at_rate
from wattshed.report.statements import Cells, cost_heading, kwh, money, rounded
from wattshed.simulation.scenario import Options
from wattshed.simulation.scoring import busy_seconds, period_s
from wattshed.simulation.workloads.recorded import IDLE_SHARE_OF_RATED

# Figures this close are a tie.
_ALIKE = 0.005
_BASELINES = {
    "fifo": "starts the oldest job that fits, on the fastest free GPUs",
    "edf": "starts the job with the earliest deadline, where it ends soonest",
    "hydra": "chooses the order and the GPUs for the least lateness",
}


class Measure(Struct, frozen=True):
    """Less of it is better."""

    heading: str
    value: Callable[[Summary], float | None]
    spelled: Callable[[float], str]

    def text(self, summary: Summary) -> str:
        return UNKNOWN if (value := self.value(summary)) is None else self.spelled(value)

    def best(self, results: Sequence[Simulated]) -> list[Simulated]:
        """Those with the least, or all if that is unknown for any."""
        values = [value for each in results if (value := self.value(each.summary)) is not None]
        if len(values) < len(results):
            return list(results)
        most = min(values) * (1 if self is MISSED else 1 + _ALIKE)
        return [each for each, value in zip(results, values, strict=True) if value <= most]


MISSED = Measure("Missed deadlines", lambda s: s.missed, "{:,.0f}".format)
LATENESS = Measure("Total lateness", lambda s: s.tardiness_s, format_duration)
ENERGY = Measure("GPU energy, kWh", lambda s: kwh(s.energy_j), rounded)
TURNAROUND = Measure("Mean turnaround", lambda s: s.mean_jct_s, format_duration)
P99 = Measure("p99 turnaround", lambda s: s.p99_jct_s, format_duration)
LAST_END = Measure("Last job ends", lambda s: s.makespan_s, format_duration)
_BOTH = Measure("", lambda s: s.energy_j and s.energy_j * s.mean_jct_s, str)
_BY_GOAL: dict[Goal, tuple[Measure, str]] = {
    "energy": (ENERGY, "the least energy"),
    "time": (TURNAROUND, "the shortest mean turnaround"),
    "balanced": (_BOTH, "the least energy times mean turnaround"),
}


def terms_of(workload: Workload, tried: Sequence[Options]) -> Iterator[str]:
    """What the policies knew, and what each was allowed."""
    known = "every job's exact run time on each type of GPU, which a live queue does not"
    if tried[0].learn:
        known = "only what a live queue would: users' guesses, and what running jobs show"
    elif tried[0].noise:
        known = f"every job's run time on each type of GPU, to about {tried[0].noise:.0%}"
    yield f"Each policy knows {known}. None sees a job before it is submitted."
    curves = (points for by_type in workload.profiles.values() for points in by_type.values())
    has_limits = any(len(points) > 1 for points in curves)
    for options in tried:
        if does := _BASELINES.get(options.policy):
            yield f"{options.policy} {does}. It lowers no power limit, and interrupts no job."
            continue
        shares = ", may put two jobs on one GPU" if workload.pairs else ""
        limits = "It lowers no power limit."
        if options.power_control and has_limits:
            limits = (
                "It alone may lower power limits, slowing a job by up to "
                f"{options.max_slowdown:.0%} unless the job says otherwise. To compare without "
                "that, add --no-power-control."
            )
        yield (
            f"{options.policy} chooses the order and the GPUs{shares}, and may interrupt jobs that "
            f"allow it. {limits}"
        )


def best_of(results: Sequence[Simulated], goal: Goal) -> tuple[list[Simulated], list[str]]:
    """By deadlines, and then by the goal. Also what set them apart from the rest."""
    steps = (
        (MISSED, "the fewest missed deadlines"),
        (LATENESS, "the least lateness"),
        _BY_GOAL[goal],
        _BY_GOAL["time"],
    )
    best, reasons = list(results), []
    for measure, reason in steps:
        if len(fewer := measure.best(best)) < len(best):
            best = fewer
            reasons.append(reason)
    return best, reasons


def verdict(results: Sequence[Simulated], goal: Goal) -> Iterator[str]:
    """The best policy, and then the best at each thing."""
    best, reasons = best_of(results, goal)
    if reasons:
        yield f"Best in this simulation: {_names(best)}, by {' and then '.join(reasons)}."
    else:
        yield "No policy is ahead in this simulation."
    for title, measure, unit in (
        ("Fewest missed", MISSED, ""),
        ("Least energy", ENERGY, " kWh"),
        ("Shortest mean turnaround", TURNAROUND, ""),
    ):
        leaders = measure.best(results)
        if rest := [each for each in results if each not in leaders]:
            second = measure.best(rest)[0]
            yield (
                f"{title}: {_names(leaders)}, {measure.text(leaders[0].summary)}{unit} against "
                f"{second.policy}'s {measure.text(second.summary)}."
            )


def _names(results: Sequence[Simulated]) -> str:
    *others, last = (each.policy for each in results)
    return f"{', '.join(others)} and {last}" if others else last


class Scene(NamedTuple):
    workload: Workload
    result: Simulated


class Purchase:
    """One policy on today's devices, and with more."""

    def __init__(self, today: Scene, after: Scene, cost: Cost) -> None:
        self._scenes, self._cost = (today, after), cost
        added = len(after.workload.devices) - len(today.workload.devices)
        self.title = f"With {counted(added, 'more GPU')}"
        self._period_s = max(period_s(each.workload, each.result.runs) for each in self._scenes)

    def cells(self) -> Cells:
        header = ["Simulated", "Today", self.title, "Change"]
        return Cells(header, list(filter(None, self._rows())), header[1:])

    def remarks(self) -> Iterator[str]:
        yield (
            "A wait is from submission to the first start. Utilisation is the share of the GPUs' "
            "time, to the end of that simulation, in which jobs held them."
        )
        if None in map(self._energy_j, self._scenes):
            return
        unknown = [each.type for each in self._scenes[1].workload.devices if each.idle_w is None]
        yield (
            "Both columns count the GPUs' electricity alone, until the later of the two ends, "
            "so cards that finish sooner go on drawing idle power."
        )
        if assumed := sum(find_gpu(name) is not None for name in unknown):
            yield (
                f"In this table alone, the idle draw of {counted(assumed, 'GPU')} is assumed to be "
                f"{IDLE_SHARE_OF_RATED:.0%} of the rated power."
            )
        if left_out := len(unknown) - assumed:
            yield f"The idle draw of {counted(left_out, 'device')} is unknown, and is left out."
        if self._cost.per_kwh is None:
            yield "For the cost, set per_kwh under [cost] in config.toml."

    def _rows(self) -> Iterator[list[str]]:
        summaries = [each.result.summary for each in self._scenes]
        energies_j = list(map(self._energy_j, self._scenes))
        costs = [at_rate(energy_j, self._cost.per_kwh) for energy_j in energies_j]
        yield _row("Mean wait", [each.mean_wait_s for each in summaries], format_duration)
        yield _row("Longest wait", [each.max_wait_s for each in summaries], format_duration)
        for measure in (TURNAROUND, *[MISSED, LATENESS] * bool(summaries[0].deadlines), LAST_END):
            yield _row(measure.heading, list(map(measure.value, summaries)), measure.spelled)
        shares = [round(each.utilization, 2) for each in summaries]
        *start, change = _row("Utilisation", shares, "{:.0%}".format)
        yield [*start, change.replace("%", " points")]
        period = format_duration(self._period_s)
        yield _row(f"GPU energy in {period}, kWh", list(map(kwh, energies_j)), rounded)
        yield _row(cost_heading(self._cost), costs, money)

    def _energy_j(self, scene: Scene) -> float | None:
        """The summary's, and the idle draw that it lacks."""
        workload, result = scene
        if (energy_j := result.summary.energy_j) is None:
            return None
        busy_s = busy_seconds(result.runs)
        for device in workload.devices:
            if device.idle_w is not None:
                energy_j += device.idle_w * (self._period_s - period_s(workload, result.runs))
            elif spec := find_gpu(device.type):
                idle_s = self._period_s - busy_s[device.name]
                energy_j += IDLE_SHARE_OF_RATED * spec.tdp_w * idle_s
        return energy_j


def _row(name: str, values: Sequence[float | None], spelled: Callable[[float], str]) -> list[str]:
    today, after = values
    if today is None or after is None:
        return []
    sign = "+" if after > today else "\u2212"
    change = "none" if spelled(today) == spelled(after) else sign + spelled(abs(after - today))
    return [name, spelled(today), spelled(after), change]
