"""Latencies, rates and a request's joules as people read them. They are small beside a job's."""

from wattshed.model.units import UNKNOWN, format_duration


def format_latency(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 0.9995:
        return f"{seconds * 1000:.2f} ms" if seconds < 0.001 else f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else format_duration(seconds)


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 99.95 else f"{rate:.3g}"


def format_joules(energy_j: float | None) -> str:
    """A request can cost microjoules."""
    if energy_j is None:
        return UNKNOWN
    units = ((1e3, "kJ"), (1.0, "J"), (1e-3, "mJ"), (1e-6, "µJ"))
    size, unit = next((pair for pair in units if energy_j >= pair[0] * 0.9995), units[-1])
    return f"{energy_j / size:.3g} {unit}" if energy_j else "0 J"
