"""A forecast as text for a terminal."""

from string import ascii_lowercase

from wattshed.model.units import (
    UNKNOWN,
    format_duration,
    format_energy,
    format_power,
    format_size,
)
from wattshed.predict.forecast import Forecast, Prediction
from wattshed.report.table import render_table

_LAUNCH_BOUND = "The host's speed at launching kernels sets the pace. A larger batch does more."
_FROM_LAUNCH_SHAPES = (
    "Occupancy with ~ is an estimate from launch shapes. The network has seen only synthetic MLPs\n"
    "and CNNs in FP32 training on an A100."
)


def render_forecast(title: str, forecast: Forecast, steps: int | None, width: int | None) -> str:
    notes = dict.fromkeys(note for one in forecast for note in _notes(one))
    letters = dict(zip(notes, ascii_lowercase * 2, strict=False))
    header = ["GPU", "STEP", "90% RANGE", "ENERGY", "POWER", "MEMORY", "MAX BATCH", "OCC."]
    header += ["JOB TIME", "JOB ENERGY"] if steps else []
    rows = [
        [*_figures(one, steps), " ".join(sorted(letters[note] for note in _notes(one)))]
        for one in forecast
    ]
    footnotes = [f"{letter}  {note}" for note, letter in letters.items()]
    if not all(one.fits for one in forecast):
        footnotes.insert(0, "!  It does not fit.")
    if any(one.occupancy_source == "launch_shapes" for one in forecast):
        footnotes.append(_FROM_LAUNCH_SHAPES)
    parts = [
        f"Predicted for one {'training' if forecast.train else 'inference'} step of {title}: "
        f"batch {forecast.batch:,}, {forecast.precision}, "
        f"{_scaled(forecast.parameters)} parameters, {_scaled(forecast.flops)} operations",
        render_table([*header, "NOTES"], rows, right=header[1:]),
        "\n".join(footnotes),
        _operators(min(forecast, key=lambda one: (not one.fits, one.step_s)), width),
    ]
    return "\n\n".join(filter(None, parts))


def _notes(one: Prediction) -> list[str]:
    return [_LAUNCH_BOUND] * one.launch_bound + one.outside


def _figures(one: Prediction, steps: int | None) -> list[str]:
    scale, unit = (1000, "ms") if one.step_s < 1 else (1, "s")
    step, least, most = (_digits(scale * value) for value in (one.step_s, *one.step_range_s))
    job = (
        [format_duration(steps * one.step_s), format_energy(steps * one.energy_j)] if steps else []
    )
    return [
        one.gpu,
        f"{step} {unit}",
        f"{least}-{most}",
        format_energy(one.energy_j) if one.energy_j >= 1 else f"{_digits(one.energy_j * 1000)} mJ",
        format_power(round(one.power_w)),
        "! " * (not one.fits) + format_size(one.memory_bytes),
        UNKNOWN if one.largest_batch is None else f"{one.largest_batch:,}",
        "~" * (one.occupancy_source == "launch_shapes") + f"{one.occupancy:.0%}",
        *job,
    ]


def _operators(one: Prediction, width: int | None) -> str:
    rows = [
        [
            f"{cost.time_share:.0%}",
            f"{cost.calls:,}",
            cost.operator,
            ", ".join("x".join(map(str, shape)) for shape in cost.inputs if len(shape) > 1),
            cost.place or UNKNOWN,
        ]
        for cost in one.operators
    ]
    header = ["TIME", "CALLS", "OPERATOR", "INPUTS", "FIRST IN"]
    table = render_table(header, rows, right=header[:2], width=width)
    return f"The costliest operators on the {one.gpu}:\n{table}"


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.3g}"


def _scaled(count: int) -> str:
    for size, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if count >= size:
            return f"{_digits(count / size)} {word}"
    return f"{count:,}"
