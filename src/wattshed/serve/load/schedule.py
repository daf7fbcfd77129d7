"""When each request of a point is due. It is fixed beforehand, whatever the server then does."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from wattshed.model.errors import BadInputError
from wattshed.model.units import format_duration
from wattshed.serve.load.trace import Trace

MAX_REQUESTS = 10_000_000

Arrivals = Literal["poisson", "constant"] | Trace


class Schedule(NamedTuple):
    rate: float
    duration_s: float
    times_s: Sequence[float]


def request_count(rate: float, duration_s: float) -> int:
    count = round(rate * duration_s)
    if not 1 <= count <= MAX_REQUESTS:
        raise BadInputError(
            f"{rate:g} a second for {format_duration(duration_s)} is {count:,} requests, and a "
            f"point has from 1 to {MAX_REQUESTS:,}. Change --rate or --duration."
        )
    return count


def at_rate(arrivals: Arrivals, rate: float, duration_s: float, seed: int) -> Schedule:
    """Exactly rate x duration requests, so that points differ by load and not by luck."""
    count = request_count(rate, duration_s)
    if isinstance(arrivals, Trace):
        laps, rows = np.divmod(np.arange(count + 1), len(arrivals.times_s))
        recorded_s = np.array(arrivals.times_s)[rows] + laps * arrivals.span_s
        times_s = recorded_s[:-1] * (duration_s / (recorded_s[-1] or 1.0))
    elif arrivals == "constant":
        times_s = np.arange(count) / rate
    else:
        # Given their number, the arrivals of a Poisson process are uniform and independent.
        times_s = np.sort(np.random.default_rng(seed).uniform(0, duration_s, count))
    return Schedule(rate, duration_s, array("d", times_s.tobytes()))


def as_recorded(trace: Trace, duration_s: float | None) -> Schedule:
    seconds = min(duration_s or trace.span_s, trace.span_s)
    times_s = trace.times_s[: bisect_left(trace.times_s, seconds)]
    return Schedule(len(times_s) / seconds, seconds, times_s)
