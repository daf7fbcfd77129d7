"""Rough figures from the makers' specifications, for a type on which a job never ran."""

from math import log

from wattshed.model.gpu_specs import GpuSpec, find_gpu
from wattshed.model.profile import Point
from wattshed.simulation.reading.trace import Curves


def speed_ratio(source: GpuSpec, target: GpuSpec) -> float:
    """A job is bound by some mix of these three, so this is the geometric mean of their ratios."""
    product = (
        (target.fp32_flop_per_s / source.fp32_flop_per_s)
        * (target.fp16_flop_per_s / source.fp16_flop_per_s)
        * (target.bandwidth_bytes_per_s / source.bandwidth_bytes_per_s)
    )
    return float(product ** (1 / 3))


def nearest_source(curves: Curves, target: GpuSpec) -> tuple[str, GpuSpec] | None:
    """The type to scale from: the nearest in speed, as it leaves the least to guess."""
    known = [(name, spec) for name in curves if (spec := find_gpu(name))]
    return min(known, key=lambda each: abs(log(speed_ratio(each[1], target))), default=None)


def scaled(points: tuple[Point, ...], source: GpuSpec, target: GpuSpec) -> tuple[Point, ...]:
    faster, hungrier = speed_ratio(source, target), target.tdp_w / source.tdp_w
    return tuple(
        Point(
            point.speed * faster,
            None if point.limit_w is None else point.limit_w * target.tdp_w / source.tdp_w,
            None if point.power_w is None else point.power_w * hungrier,
        )
        for point in points
    )
