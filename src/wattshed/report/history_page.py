"""The HTML report of the real queue."""

import math
from typing import get_args

from wattshed.config.settings import Cost
from wattshed.model.deadlines import to_iso
from wattshed.model.measurements.history import History
from wattshed.model.measurements.ledger import Entry
from wattshed.model.units import format_duration, format_energy
from wattshed.report import energy_page, page
from wattshed.report.accounts import By, charges_of, end_of, statement_of
from wattshed.report.power_chart import layers_of
from wattshed.report.statements import partners_text, period_of
from wattshed.report.time_axis import TimeAxis
from wattshed.report.timeline import Bar, Lane, Outsider, Verdict

_TITLE = "The queue's energy and deadlines"
_POWER_CAPTION = (
    "GPU power is from the cards' own meters, as a mean over ten seconds or more. A job's CPU "
    "energy, which is apportioned or estimated, is spread evenly over its run."
)
_SOURCES = (
    "counter: from the card's own energy counter.",
    "integrated: added up from the card's power readings.",
    "apportioned: a measured total, divided between those who shared it or cut to the period.",
    "estimated: not measured, or only in part.",
    "A sum has the source of its least direct part. Cost and CO2 are the energy at flat rates.",
)


def history_page(history: History, by: By, cost: Cost) -> str:
    if history.is_empty:
        return page.render_page(_TITLE, [page.callout(period_of(history))])
    charges = charges_of(history)
    statements = [statement_of(charges, each, cost) for each in dict.fromkeys([by, *get_args(By)])]
    axis = TimeAxis(history.start_s, history.end_s, dated=True)
    bars = [_bar(entry, history) for entry in history.entries]
    total = statements[0].total
    figures = [*energy_page.headline_figures(statements[0]), ("Jobs", f"{total.jobs:,}")]
    met, missed = (sum(bar.verdict == v for bar in bars) for v in ("met its deadline", "missed"))
    if met or missed:
        figures.append(("Deadlines met", f"{met:,} of {met + missed:,}"))
    if (gained_s := total.extras.gained_s) is not None:
        change = "lost to" if gained_s < 0 else "gained by"
        figures.append((f"GPU time {change} sharing, estimated", format_duration(abs(gained_s))))
    since, until = to_iso(math.floor(history.start_s)), to_iso(math.ceil(history.end_s))
    return page.render_page(
        _TITLE,
        [
            page.paragraph(period_of(history), faint=True),
            page.tiles(figures),
            *energy_page.timeline_section(_lanes(history), bars, axis, _outsider_spans(history)),
            *energy_page.power_section(layers_of(history), axis, _POWER_CAPTION),
            *energy_page.energy_section(statements),
            page.heading("Sources"),
            page.bullets(_SOURCES),
            page.paragraph(
                "To put other policies or more cards beside this period, run: "
                f"wattshed simulate history --since {since} --until {until} --compare --html FILE",
                faint=True,
            ),
        ],
    )


def _lanes(history: History) -> list[Lane]:
    """Every GPU, the CPU slots that were used, and devices that have gone since."""
    used = {
        device: Lane(device, f"{entry.node}/{device.rpartition('/')[2][:12]}", type_name)
        for entry in history.entries
        for device, type_name in zip(entry.devices, entry.device_types, strict=True)
    }
    present = {
        device.id: Lane(device.id, device.full_label, device.type)
        for device in history.devices
        if device.is_gpu or device.id in used
    }
    return [*present.values(), *(lane for id, lane in used.items() if id not in present)]


def _outsider_spans(history: History) -> list[Outsider]:
    """The spans that were mostly an outsider's, with neighbours joined."""
    outsiders: list[Outsider] = []
    for span in sorted(history.spans, key=lambda span: (span.device, span.start_s)):
        if span.outsider_s >= (span.end_s - span.start_s) / 2:
            last = outsiders[-1] if outsiders else None
            goes_on = last and last.device == span.device and last.end_s > span.start_s - 1
            start_s = outsiders.pop().start_s if goes_on else span.start_s
            outsiders.append(Outsider(span.device, start_s, span.end_s))
    return outsiders


def _bar(entry: Entry, history: History) -> Bar:
    end_s, energy = end_of(entry, history), entry.energy
    details = [entry.user, entry.state or f"attempt {entry.attempt}"]
    for part, energy_j, source in (
        ("GPU", energy.gpu_j, energy.gpu_source),
        ("CPU", energy.cpu_j, energy.cpu_source),
    ):
        if energy_j is not None:
            details.append(f"{part} {format_energy(energy_j)} ({source})")
    if entry.stay:
        details.append("resumed")
    if entry.idle_gpu_s:
        details.append(f"{format_duration(entry.idle_gpu_s)} of GPU time held idle")
    if entry.shared_with:
        details.append(f"shared with {partners_text(entry.shared_with)}")
    if (gained_s := entry.gained_s) is not None:
        change = "lost" if gained_s < 0 else "gained"
        details.append(f"{change} {format_duration(abs(gained_s))} of GPU time (estimated)")
    verdict = _verdict(entry, end_s)
    deadline_s = None if verdict in ("suspended", "did not finish") else entry.deadline_s
    name, detail = f"{entry.job} {entry.name}", ", ".join(details)
    return Bar(name, entry.devices, entry.started_at_s, end_s, verdict, deadline_s, detail=detail)


def _verdict(entry: Entry, end_s: float) -> Verdict:
    if entry.state == "suspended":
        return "suspended"
    if entry.ended_at_s is not None and entry.state != "done":
        return "did not finish"
    if entry.deadline_s is None:
        return "no deadline"
    if end_s > entry.deadline_s:
        return "missed"
    return "deadline ahead" if entry.ended_at_s is None else "met its deadline"
