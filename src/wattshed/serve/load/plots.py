"""A figure of each point, drawn against the rate, with a line for each count of replicas."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from wattshed.model.text import counted
from wattshed.report.charts import PALETTE
from wattshed.serve.load.result import LoadResult, Point

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Figure = Callable[[Point], float | None]

_WIDE = 12  # Values further apart than this factor get a logarithmic axis.


def series_of(result: LoadResult, figure: Figure) -> dict[int, list[tuple[Point, float]]]:
    series: dict[int, list[tuple[Point, float]]] = {}
    for point in sorted(result.points, key=lambda point: (point.replicas, point.rate)):
        if not point.void and (value := figure(point)) is not None:
            series.setdefault(point.replicas, []).append((point, value))
    return series


def plot_figure(
    axes: "Axes", result: LoadResult, figure: Figure, scale: float = 1, style: str = "-"
) -> None:
    counts = sorted({point.replicas for point in result.points})
    for count, points in series_of(result, figure).items():
        gpus = sum(0 < (gpu.replica or 0) <= count for gpu in result.gpus)
        name = name_of(count, gpus) if len(counts) > 1 and style == "-" else None
        draw_points(axes, points, scale, colour_of(count, counts), name, style)


def draw_points(
    axes: "Axes",
    points: list[tuple[Point, float]],
    scale: float,
    colour: str,
    name: str | None,
    style: str,
) -> None:
    axes.plot(
        [p.rate for p, _ in points], [v * scale for _, v in points], style, color=colour, label=name
    )
    for point, value in points:
        size = 5 if style == "-" else 3
        axes.plot(
            point.rate,
            value * scale,
            "o",
            color=colour,
            ms=size,
            fillstyle="full" if point.holds else "none",
        )


def finish_axes(axes: "Axes", title: str, from_zero: bool = False) -> None:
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
        axes.legend(fontsize=8.5)


def name_of(replicas: int, gpus: int) -> str:
    if gpus in (0, replicas):
        return counted(replicas, "GPU" if gpus else "replica")
    return f"{counted(replicas, 'replica')}, {counted(gpus, 'GPU')}"


def colour_of(count: int, counts: Sequence[int]) -> str:
    return PALETTE[counts.index(count) % len(PALETTE)]
