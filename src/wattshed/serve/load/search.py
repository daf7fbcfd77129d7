"""Which rate to try next, to find the highest that holds."""

import math
from collections.abc import Sequence

from wattshed.serve.load.result import Point
from wattshed.serve.load.schedule import MAX_REQUESTS

# It ends when a rate that holds is within this factor of one that does not.
RESOLUTION = 1.1

_FIRST_LOAD = 0.1  # of what one request at a time could reach
_FASTEST_FIRST_RATE = 250.0
_FEWEST_FIRST, _FEWEST = 10, 3  # requests in a point
_MOST_HALVINGS = 4


def first_rate(latency_s: float, duration_s: float) -> float:
    rate = min(_FIRST_LOAD / latency_s, _FASTEST_FIRST_RATE, MAX_REQUESTS / 2 / duration_s)
    return _rounded(max(rate, _FEWEST_FIRST / duration_s))


def next_rate(tried: Sequence[Point], first: float, duration_s: float) -> float | None:
    """Double until a rate fails, and then halve the gap. None when the search is over."""
    if not tried:
        return first
    rates = [point.rate for point in tried]
    if tried[-1].void and rates.count(rates[-1]) == 1:  # It may have been a passing stall.
        return rates[-1]
    latest = {point.rate: point for point in tried}
    failed = min((rate for rate, point in latest.items() if not point.holds), default=math.inf)
    held = max((rate for rate in latest if rate < failed), default=None)
    if held is None:
        enough = failed / 2 * duration_s >= _FEWEST and failed > first / 2**_MOST_HALVINGS
        return failed / 2 if enough else None
    if failed == math.inf:
        return held * 2 if held * 2 * duration_s <= MAX_REQUESTS else None
    if latest[failed].void:  # Closing in would only find the generator's limit more exactly.
        return None
    between = _rounded(math.sqrt(held * failed))
    return between if failed / held > RESOLUTION and held < between < failed else None


def replica_counts(replicas: int) -> list[int]:
    """Each count up to 4, then the powers of two, and all."""
    return [n for n in range(1, replicas + 1) if n <= 4 or n.bit_count() == 1 or n == replicas]


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
