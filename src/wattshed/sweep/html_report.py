"""A sweep's results as one page."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from wattshed.report import page
from wattshed.report.charts import INK, PALETTE, chart, label
from wattshed.sweep.kernels.catalogue import FRAMEWORKS
from wattshed.sweep.records import KNOB_LABELS, Point, Results, Sweep, show_setting
from wattshed.sweep.tables import FIGURES, point_table, scale_for, subject_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _Figure(NamedTuple):
    title: str
    unit: str
    mean: str  # the names of a point's fields
    bounds: str


_TIME = _Figure("Time", "s", "seconds", "seconds_range")
_ENERGY = _Figure("Energy", "J", "energy_j", "energy_range_j")
_EDP = _Figure("Energy-delay product", "J s", "edp", "edp_range")
_MAX_LABELS = 12


def render_report(results: Results) -> str:
    sweep = results.sweep
    unit = "run of the command" if sweep.command else "call of a kernel"
    parts: list[str] = [
        page.paragraph(subject_of(sweep)),
        page.paragraph(
            f"Figures are for one {unit}. Bars and margins are 95% confidence intervals."
            + _sources(results.points),
            faint=True,
        ),
        *([] if results.complete else [page.callout("This sweep has not finished.")]),
        *map(page.paragraph, results.notes),
    ]
    for kernel, precision in dict.fromkeys((p.kernel, p.precision) for p in results.points):
        parts += _section(results, kernel, precision)
    return page.render_page("Power sweep", parts)


def _sources(points: list[Point]) -> str:
    found = {f"{k.upper()} {v}" for point in points for k, v in point.energy_source.items() if v}
    return f" Energy is from: {', '.join(sorted(found))}." if found else ""


def _section(results: Results, kernel: str | None, precision: str | None) -> Iterator[str]:
    points = [p for p in results.points if (p.kernel, p.precision) == (kernel, precision)]
    if kernel:
        yield page.heading(f"{kernel}, {precision} precision")
    for advice in results.recommendations:
        if (advice.kernel, advice.precision) == (kernel, precision):
            yield page.callout(f"{advice.framework}: {advice.text}" if kernel else advice.text)
    measured = [point for point in points if point.runs]
    sensed = [point for point in measured if point.energy_j]
    for knob in results.sweep.values if measured else ():
        yield _against(knob, results.sweep, measured, [_TIME, _ENERGY, _EDP] if sensed else [_TIME])
    if sensed:
        yield _front(sensed)
    yield page.table(*point_table(points), right=FIGURES)


def _against(knob: str, sweep: Sweep, points: list[Point], figures: list[_Figure]) -> str:
    others = {name: value for name, value in sweep.reference.items() if name != knob}
    values = sweep.values[knob]
    named = knob == "governor"
    places = {value: n if named else float(value) for n, value in enumerate(values)}
    shown = sorted(
        (point for point in points if others.items() <= point.setting.items()),
        key=lambda point: places[point.setting[knob]],
    )
    unit = " (W)" if knob.endswith("_w") else " (MHz)" if knob.endswith("_mhz") else ""
    with chart(columns=len(figures), height_inches=2.9) as drawing:
        for axes, figure in zip(drawing.axes, figures, strict=True):
            size = _label_figure(axes, figure, shown)
            for framework, own in _by_framework([p for p in shown if getattr(p, figure.mean)]):
                axes.errorbar(
                    [places[point.setting[knob]] for point in own],
                    [getattr(point, figure.mean) / size for point in own],
                    yerr=[_margin(point, figure) / size for point in own],
                    fmt="o" if named else "o-",
                    capsize=2,
                    color=_colour(framework),
                    label=framework,
                )
            axes.set_xlabel(KNOB_LABELS[knob] + unit)
            if len(values) <= 8:
                axes.set_xticks(list(places.values()), [label(str(value), 14) for value in values])
            axes.set_ylim(bottom=max(axes.get_ylim()[0], 0))
        if any(point.framework for point in shown):
            drawing.axes[0].legend()
    held = f", at {show_setting(others)}" if others else ""
    return drawing.html(f"Against the {KNOB_LABELS[knob]}{held}.")


def _front(points: list[Point]) -> str:
    with chart(height_inches=3.4) as drawing:
        axes = drawing.axes[0]
        joules = _label_figure(axes, _ENERGY, points)
        seconds, unit = scale_for(max(point.seconds or 0 for point in points), "s")
        axes.set_xlabel(f"time ({unit})")

        def place(point: Point) -> tuple[float, float]:
            return (point.seconds or 0) / seconds, (point.energy_j or 0) / joules

        for framework, own in _by_framework(points):
            colour = _colour(framework)
            front = sorted(place(point) for point in own if point.pareto)
            axes.plot(*zip(*map(place, own), strict=True), "o", color=colour, fillstyle="none")
            axes.plot(*zip(*front, strict=True), "o-", color=colour, label=framework)
        few = len(points) <= _MAX_LABELS
        for point in [point for point in points if few or point.pareto][:_MAX_LABELS]:
            name = label(show_setting(point.setting))
            offset = {"xytext": (6, 5), "textcoords": "offset points"}
            axes.annotate(name, place(point), size=8, color=INK, **offset)  # type: ignore[arg-type]
        axes.margins(0.1, 0.15)
        if points[0].framework:
            axes.legend()
    return drawing.html(
        "The Pareto front, filled: no other setting is both faster and more frugal."
    )


def _label_figure(axes: "Axes", figure: _Figure, points: list[Point]) -> float:
    largest = max((getattr(point, figure.mean) or 0 for point in points), default=1)
    size, unit = scale_for(largest, figure.unit)
    axes.set_title(f"{figure.title} ({unit})")
    return size


def _margin(point: Point, figure: _Figure) -> float:
    bounds = getattr(point, figure.bounds)
    return max(float(bounds[1] - getattr(point, figure.mean)), 0.0) if bounds else 0.0


def _by_framework(points: list[Point]) -> list[tuple[str | None, list[Point]]]:
    frameworks = sorted({point.framework for point in points}, key=str)
    return [(one, [point for point in points if point.framework == one]) for one in frameworks]


def _colour(framework: str | None) -> str:
    return PALETTE[FRAMEWORKS.index(framework) if framework in FRAMEWORKS else 0]
