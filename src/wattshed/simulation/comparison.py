"""The part of a simulation's page that puts policies side by side."""

from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from wattshed.model.text import counted
from wattshed.model.units import UNKNOWN, format_duration
from wattshed.model.workload import Simulated, Summary
from wattshed.report import page
from wattshed.report.accounts import Statement
from wattshed.report.charts import PALETTE, chart, label
from wattshed.report.energy_page import money, rounded
from wattshed.report.page import Html
from wattshed.report.statements import kwh

_BASELINE = "fifo"


class _Measure(Struct, frozen=True):
    heading: str
    value: Callable[[Summary], float | None]
    spelled: Callable[[float], str]
    charted: bool = False

    def text(self, summary: Summary) -> str:
        return UNKNOWN if (value := self.value(summary)) is None else self.spelled(value)


def comparison_section(results: Sequence[Simulated], rates: Statement) -> Iterable[Html]:
    measures = [
        each
        for each in _measures(rates, any(result.summary.deadlines for result in results))
        if any(each.value(result.summary) is not None for result in results)
    ]
    baseline = next((each for each in results[1:] if each.policy == _BASELINE), results[1])
    header = ["Policy", *(each.heading for each in measures)]
    rows = [
        [result.policy, *(each.text(result.summary) for each in measures)] for result in results
    ]
    yield page.heading("Policies side by side")
    yield page.callout(_verdict(results[0], baseline))
    yield _bars(results, [each for each in measures if each.charted])
    yield page.table(header, rows, right=header[1:])


def _measures(rates: Statement, with_deadlines: bool) -> Iterable[_Measure]:
    currency = f", {rates.cost.currency}" if rates.cost.currency else ""
    yield _Measure("GPU energy, kWh", lambda s: kwh(s.energy_j), rounded, charted=True)
    yield _Measure(f"Cost{currency}", lambda s: rates.price(s.energy_j), money)
    yield _Measure("CO2, kg", lambda s: rates.co2_kg(s.energy_j), rounded)
    if with_deadlines:
        yield _Measure("Missed deadlines", lambda s: s.missed, "{:,.0f}".format, charted=True)
        yield _Measure("Total lateness", lambda s: s.tardiness_s, format_duration)
    yield _Measure("Mean turnaround", lambda s: s.mean_jct_s, format_duration, charted=True)
    yield _Measure("p99 turnaround", lambda s: s.p99_jct_s, format_duration, charted=True)
    yield _Measure("Last job ends", lambda s: s.makespan_s, format_duration)


def _verdict(result: Simulated, baseline: Simulated) -> str:
    ours, theirs = result.summary, baseline.summary
    claims = [f"mean turnaround is {_change(ours.mean_jct_s, theirs.mean_jct_s)}"]
    if ours.energy_j is not None and theirs.energy_j is not None:
        claims.insert(0, f"GPU energy is {_change(ours.energy_j, theirs.energy_j)}")
    sentence = (
        f"Simulated with {result.policy} instead of {baseline.policy}, {' and '.join(claims)}."
    )
    if ours.deadlines:
        sentence += f" It misses {counted(ours.missed, 'deadline')}, against {theirs.missed:,}."
    return sentence


def _change(ours: float, theirs: float) -> str:
    change = ours / theirs - 1 if theirs else 0.0
    if abs(change) < 0.005:
        return "about the same"
    return f"{abs(change):.0%} {'lower' if change < 0 else 'higher'}"


def _bars(results: Sequence[Simulated], measures: Sequence[_Measure]) -> Html:
    rows = range(len(results))
    colours = [PALETTE[0], *[PALETTE[7]] * (len(results) - 1)]
    with chart(columns=len(measures), height_inches=0.5 + 0.3 * len(results)) as drawing:
        for axes, measure in zip(drawing.axes, measures, strict=True):
            values = [measure.value(result.summary) or 0.0 for result in results]
            bars = axes.barh(rows, values, 0.7, color=colours)
            axes.bar_label(bars, [measure.text(result.summary) for result in results], padding=3)
            axes.set(title=measure.heading, xlim=(0, 1.35 * max(values) or 1), xticks=[], yticks=[])
            axes.spines["bottom"].set_visible(False)
            axes.grid(False)
            axes.invert_yaxis()
        drawing.axes[0].set_yticks(rows, [label(result.policy, 28) for result in results])
        drawing.axes[0].tick_params(length=0)
    return drawing.html("Shorter is better. Turnaround is from a job's submission to its end.")
