"""Which power limit to try next, so that a few probes find the best one."""

from collections.abc import Sequence

from wattshed.model.profile import Point

# The first probe caps the job at this share of its draw, less the slowdown allowed.
_FIRST_SHARE, _LEAST_SHARE = 0.9, 0.65
# Past this slowdown, the best limit more likely lies above the best so far than below it.
_STEEP = 0.2


def best_point(points: Sequence[Point], max_slowdown: float) -> Point:
    """The one with the least energy within the slowdown. `points` start with the limit found."""
    least_speed = points[0].speed / (1 + max_slowdown)
    allowed = (point for point in points if point.speed >= least_speed)
    return min(allowed, key=lambda point: (point.power_w or 0.0) / point.speed)


def next_probe(
    points: Sequence[Point], limits_w: Sequence[float], max_slowdown: float
) -> float | None:
    """An untried neighbour of the best point so far, or None when it has none.

    `limits_w` fall from the limit found. Energy is U-shaped in the limit, and the lowest often
    costs more than the highest, so the search goes there only when led.
    """
    found, lower_w = points[0], limits_w[1:]
    if not lower_w or found.power_w is None:
        return None
    if len(points) == 1:
        target_w = found.power_w * max(_FIRST_SHARE - max_slowdown, _LEAST_SHARE)
        return min(lower_w, key=lambda limit_w: abs(limit_w - target_w))
    tried_w = [point.limit_w or 0.0 for point in points[1:]]
    best = best_point(points, max_slowdown)
    pivot_w = max(tried_w) if best is found else best.limit_w or 0.0
    above = [limit_w for limit_w in lower_w if limit_w > pivot_w][-1:]
    below = [limit_w for limit_w in lower_w if limit_w < pivot_w][:1]
    if best is found:
        candidates = above
    else:
        candidates = above + below if found.speed / best.speed > 1 + _STEEP else below + above
    return next((limit_w for limit_w in candidates if limit_w not in tried_w), None)
