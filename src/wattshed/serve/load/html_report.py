"""A result as one page, around the three questions that GPU-NEST asks of an inference server."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from wattshed.model.text import counted
from wattshed.model.units import format_power, format_rate, format_request_energy
from wattshed.report import page
from wattshed.report.charts import INK, PALETTE, Chart
from wattshed.serve.load import answers
from wattshed.serve.load.answers import VERDICT, point_table, progress_text
from wattshed.serve.load_result import LoadResult, Packing, Point, held_points, replica_curve
from wattshed.serve.slo import Metric, parse_slo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Figure = Callable[[Point], float | None]

_PROTOCOLS = {"oip": "the Open Inference Protocol", "grpc": "gRPC", "openai": "OpenAI's API"}
_ARRIVALS = {
    "poisson": "Poisson arrivals",
    "constant": "even arrivals",
    "trace": "a replayed trace",
}
_LATENCIES: dict[Metric, tuple[str, Figure, Figure]] = {
    "latency": ("Whole request", lambda p: p.p50_s, lambda p: p.p99_s),
    "ttft": ("First token", lambda p: p.ttft_p50_s, lambda p: p.ttft_p99_s),
    "itl": ("Between tokens", lambda p: p.itl_p50_s, lambda p: p.itl_p99_s),
}
_HOLLOW = "Hollow points do not hold, and void ones are left out."
_WIDE = 12  # Values further apart than this factor get a logarithmic axis.


def render_report(result: LoadResult) -> str:
    header, rows = point_table(result.points)
    started = (result.started_at or "")[:16].replace("T", " ")
    parts = [
        page.paragraph(
            f"{', '.join(result.urls)}, over {_PROTOCOLS[result.protocol]}, with "
            f"{_ARRIVALS[result.arrivals]}. Started {started}.",
            faint=True,
        ),
        page.callout(answers.capacity_text(result)),
        *_headline(result),
        *([page.bullets(result.notes)] if result.notes else []),
        *_latency(result),
        page.heading("What does a request cost?"),
        *_cost(result),
        page.heading("Pack or spread?"),
        *_packing(result),
        page.heading("Is the CPU or the GPU the limit?"),
        *_limit(result),
        page.heading("Every point"),
        page.table(header, rows, right=set(header) - {VERDICT}),
        page.bullets(progress_text(p, len(result.urls)) for p in result.points if p.reason),
    ]
    return page.render_page(f"Load on {result.model}", parts)


def _headline(result: LoadResult) -> Iterator[str]:
    for best in held_points(result.points, len(result.urls))[-1:]:
        figures = [("requests a second", format_rate(best.rate))]
        if best.energy_j is not None:
            figures += [("a request", format_request_energy(best.request_energy_j))]
            figures += (
                [("a token", format_request_energy(best.token_energy_j))] if best.tokens else []
            )
            figures += [
                ("power", format_power(best.power_w)),
                ("idle", format_power(result.idle_w)),
            ]
        yield page.tiles(figures)


def _latency(result: LoadResult) -> Iterator[str]:
    shown = {m: each for m, each in _LATENCIES.items() if _series_of(result, each[2])}
    if not shown:
        return
    bounds = parse_slo(result.slo).bounds if result.slo else ()
    for drawing in (chart := Chart(columns=len(shown))):
        for axes, (metric, (title, median, tail)) in zip(drawing.axes, shown.items(), strict=True):
            _plot_figure(axes, result, tail, scale=1000)
            _plot_figure(axes, result, median, scale=1000, style=":")
            for bound in bounds:
                if bound.metric == metric:
                    axes.axhline(bound.limit_s * 1000, color=INK, lw=0.8, ls="--", label=str(bound))
            _finish_axes(axes, f"{title} (ms)")
    yield chart.html(
        f"p99 is solid and the median dotted, counted from when a request was due. {_HOLLOW}"
    )


def _cost(result: LoadResult) -> Iterator[str]:
    if not _series_of(result, lambda point: point.request_energy_j):
        yield page.paragraph("No energy was measured for a request.")
        return
    if text := answers.cost_text(result):
        yield page.callout(text)
    modelled = len(result.urls) == 1 and bool(result.packing)
    for drawing in (chart := Chart(columns=2 + modelled)):
        _plot_figure(drawing.axes[0], result, lambda point: point.request_energy_j)
        _finish_axes(drawing.axes[0], "Energy a request (J)")
        _plot_figure(drawing.axes[1], result, lambda point: point.power_w)
        if result.idle_w:
            drawing.axes[1].axhline(result.idle_w, color=INK, lw=0.8, ls="--", label="idle")
        _finish_axes(drawing.axes[1], "Power (W)", from_zero=True)
        if modelled:
            _draw_scaling(drawing.axes[2], result)
    metered = f"{counted(len(result.gpus), 'GPU')} and the CPUs" if result.gpus else "the CPUs"
    caption = f"Power is that of {metered}, and not at the wall. {_HOLLOW}"
    if modelled:
        own = "GPUs" if replica_curve(result).gpu_types else "CPU time"
        caption += (
            f" The model spreads the load over copies of this replica, and counts its {own} alone."
        )
    yield chart.html(caption)


def _draw_scaling(axes: "Axes", result: LoadResult) -> None:
    curve = replica_curve(result)
    for colour, count in zip(PALETTE, (1, *answers.MODELLED_COUNTS), strict=False):
        rates = np.geomspace(curve.steps[0].rate, curve.steps[-1].rate * count, 40)
        joules = [(answers.modelled_power_w(curve, count, count, r) or np.nan) / r for r in rates]
        axes.plot(rates, joules, color=colour, label=_name_of(count, count * len(curve.gpu_types)))
    _finish_axes(axes, "Modelled energy a request (J)")


def _packing(result: LoadResult) -> Iterator[str]:
    text = answers.packing_text(result)
    if text is None:
        yield page.paragraph(
            "This needs energy at two rates that hold, or a rate that holds on several URLs."
        )
        return
    yield page.callout(text)
    most = max(each.replicas for each in result.packing)
    rows = [each for each in result.packing if each.replicas == most]
    source = rows[0].source.capitalize()
    for drawing in (chart := Chart(columns=2)):
        cost, saving = drawing.axes
        rates = [each.rate for each in rows]
        spread_j = [each.spread_request_energy_j for each in rows]
        packed_j = [each.packed_request_energy_j for each in rows]
        cost.plot(rates, spread_j, "o-", label="spread", color=PALETTE[4])
        cost.plot(rates, packed_j, "o-", label="packed", color=PALETTE[2])
        _finish_axes(cost, f"{source} energy a request, {most} replicas (J)", from_zero=True)
        for count in sorted({each.replicas for each in result.packing}):
            own = [each for each in result.packing if each.replicas == count]
            counts = (1, *answers.MODELLED_COUNTS) if len(result.urls) == 1 else [count]
            rates, percents = [each.rate for each in own], [each.saving * 100 for each in own]
            name = counted(count, "replica")
            saving.plot(rates, percents, "o-", color=_colour_of(count, counts), label=name)
        _finish_axes(saving, f"{source} saving (%)", from_zero=True)
        saving.set_ylim(top=max(saving.get_ylim()[1], 10))
    caption = "Packing uses as many replicas as hold for the least energy, and the rest stay warm."
    if rows[0].source == "modelled":
        caption += " To measure it, give the URL of each replica."
    yield chart.html(caption)
    header = ["rate", "replicas used", "spread, a request", "packed, a request", "saving"]
    yield page.folded("The figures", page.table(header, map(_packing_row, rows), right=header))


def _packing_row(each: Packing) -> list[str]:
    return [
        format_rate(each.rate),
        f"{each.packed_replicas} of {each.replicas}",
        format_request_energy(each.spread_request_energy_j),
        format_request_energy(each.packed_request_energy_j),
        f"{each.saving:.0%}",
    ]


def _limit(result: LoadResult) -> Iterator[str]:
    yield page.callout(answers.limit_of(result).text)
    shares: dict[str, Figure] = {
        "GPUs that served": lambda point: answers.gpu_share(result, point),
        "server's busiest thread": lambda point: point.cpu.busiest_thread,
        "host's cores": lambda point: point.cpu.host_utilization,
        "generator's core": lambda point: point.cpu.generator_cores,
    }
    everyone = len(result.urls)
    if not _series_of(result, lambda point: point.ok_per_s).get(everyone):
        return
    metered = bool(_series_of(result, shares["host's cores"]))
    for drawing in (chart := Chart(columns=1 + metered)):
        _plot_figure(drawing.axes[0], result, lambda point: point.ok_per_s)
        _finish_axes(drawing.axes[0], "Answered a second", from_zero=True)
        if metered:
            for colour, (name, share) in zip(PALETTE[4:], shares.items(), strict=True):
                if points := _series_of(result, share).get(everyone):
                    _draw_points(drawing.axes[1], points, 100, colour, name, "-")
            on = f", on {everyone} replicas" if everyone > 1 else ""
            _finish_axes(drawing.axes[1], f"Busy (%){on}", from_zero=True)
            drawing.axes[1].set_ylim(0, 105)
    yield chart.html("A GPU is busy whenever any kernel runs, so it may be busy and not full.")


def _series_of(result: LoadResult, figure: Figure) -> dict[int, list[tuple[Point, float]]]:
    series: dict[int, list[tuple[Point, float]]] = {}
    for point in sorted(result.points, key=lambda point: (point.replicas, point.rate)):
        if not point.void and (value := figure(point)) is not None:
            series.setdefault(point.replicas, []).append((point, value))
    return series


def _plot_figure(
    axes: "Axes", result: LoadResult, figure: Figure, scale: float = 1, style: str = "-"
) -> None:
    counts = sorted({point.replicas for point in result.points})
    for count, points in _series_of(result, figure).items():
        gpus = sum(0 < (gpu.replica or 0) <= count for gpu in result.gpus)
        name = _name_of(count, gpus) if len(counts) > 1 and style == "-" else None
        _draw_points(axes, points, scale, _colour_of(count, counts), name, style)


def _draw_points(
    axes: "Axes",
    points: list[tuple[Point, float]],
    scale: float,
    colour: str,
    name: str | None,
    style: str,
) -> None:
    rates, values = [point.rate for point, _ in points], [value * scale for _, value in points]
    axes.plot(rates, values, style, color=colour, label=name)
    size = 5 if style == "-" else 3
    for point, value in points:
        fill = "full" if point.holds else "none"
        axes.plot(point.rate, value * scale, "o", color=colour, ms=size, fillstyle=fill)


def _finish_axes(axes: "Axes", title: str, from_zero: bool = False) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    axes.set_title(title)
    axes.set_xlabel("requests a second")
    limits = axes.dataLim
    if not np.isfinite(limits.get_points()).all():
        return
    wide_x = 0 < limits.x0 * _WIDE < limits.x1 and not from_zero
    wide_y = 0 < limits.y0 * _WIDE < limits.y1 and not from_zero
    if wide_x:
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, limits.x1 * 1.05)
    if wide_y:
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, limits.y1 * 1.1 or 1)
    for axis, wide in ((axes.xaxis, wide_x), (axes.yaxis, wide_y)):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))
        if wide:
            axis.set_major_locator(LogLocator(subs=(1, 3), numticks=12))
            axis.set_minor_formatter(NullFormatter())
    if axes.get_legend_handles_labels()[0]:
        axes.legend()


def _name_of(replicas: int, gpus: int) -> str:
    if gpus in (0, replicas):
        return counted(replicas, "GPU" if gpus else "replica")
    return f"{counted(replicas, 'replica')}, {counted(gpus, 'GPU')}"


def _colour_of(count: int, counts: Sequence[int]) -> str:
    return PALETTE[counts.index(count) % len(PALETTE)]
