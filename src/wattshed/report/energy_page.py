"""The parts that the queue's report and a simulation's have in common."""

from collections.abc import Iterable, Mapping, Sequence

from wattshed.model.text import shorten_middle
from wattshed.model.units import format_duration
from wattshed.report import page
from wattshed.report.accounts import Statement
from wattshed.report.page import Html
from wattshed.report.power_chart import Draw, power_chart
from wattshed.report.statements import cells_of, csv_of, hours, kwh, money, remarks_on, rounded
from wattshed.report.time_axis import TimeAxis
from wattshed.report.timeline import Bar, Lane, Outsider, timeline

_MOST_ROWS = 200
_MOST_OPEN_ROWS = 30
_MOST_MISSES = 20


def headline_figures(statement: Statement) -> list[tuple[str, str]]:
    energy, extras = statement.total.energy, statement.total.extras
    energy_j, sources = energy.total_j, statement.sources(energy)
    figures = [
        (f"GPUs, {sources['gpu']}", kwh(energy.gpu_j), rounded, "kWh"),
        (f"CPUs, {sources['cpu']}", kwh(energy.cpu_j), rounded, "kWh"),
        ("Held idle by jobs", hours(extras.idle_gpu_s or None), rounded, "GPU-hours"),
        ("Drawn while held idle", kwh(extras.idle_j or None), rounded, "kWh"),
        ("Saved by power control, estimated", kwh(extras.saved_j or None), rounded, "kWh"),
        ("Power control could save, roughly", kwh(extras.could_save_j or None), rounded, "kWh"),
        ("Cost", statement.price(energy_j), money, statement.cost.currency),
        ("CO2", statement.co2_kg(energy_j), rounded, "kg"),
    ]
    return [(name, f"{spell(x)} {unit}") for name, x, spell, unit in figures if x is not None]


def timeline_section(
    lanes: Sequence[Lane], bars: Sequence[Bar], axis: TimeAxis, outsiders: Sequence[Outsider] = ()
) -> Iterable[Html]:
    yield page.heading("Timeline")
    if bars or outsiders:
        yield timeline(lanes, bars, axis, outsiders)
    if not bars:
        yield page.paragraph("No job ran in this period.")
    missed = sorted((bar for bar in bars if bar.verdict == "missed"), key=lambda bar: -bar.late_s)
    rows = [
        (
            shorten_middle(bar.name, 60),
            axis.spell(bar.start_s),
            axis.spell(bar.deadline_s),
            format_duration(bar.late_s),
        )
        for bar in missed[:_MOST_MISSES]
        if bar.deadline_s is not None
    ]
    if rows:
        header = ("Job", "Started", "Deadline", "Late by")
        title = f"Missed deadlines: the worst {len(rows)} of {len(missed):,}"
        title = title if len(missed) > len(rows) else "Missed deadlines"
        yield page.folded(title, page.table(header, rows, right=header[1:]))


def power_section(
    layers: Mapping[str, Sequence[Draw]], axis: TimeAxis, caption: str
) -> Iterable[Html]:
    yield page.heading("Power over time")
    yield power_chart(layers, axis, caption) or page.paragraph("There is no power data.")


def energy_section(statements: Sequence[Statement]) -> Iterable[Html]:
    """The first statement is open, and so is any other that is short."""
    yield page.heading("Energy, cost and CO2")
    first, *others = remarks_on(statements[0])
    yield page.callout(first)
    yield from (page.paragraph(remark, faint=True) for remark in others)
    for statement in statements:
        cells, by = cells_of(statement, _MOST_ROWS), statement.by
        yield page.folded(
            f"By {by}",
            page.table(*cells, total=True),
            page.download("Download every row as CSV", f"energy-by-{by}.csv", csv_of(statement)),
            opened=statement is statements[0] or len(cells.rows) <= _MOST_OPEN_ROWS,
        )
