"""What a schedule costs, in seconds of one job's turnaround. `docs/planner.md` explains each."""

from math import sqrt

from wattshed.model.device import Device
from wattshed.model.job import Goal
from wattshed.model.plan import Demand
from wattshed.model.profile import Point

# How many joules one second of turnaround is worth.
WATTS_OF_TIME: dict[Goal, float] = {"time": 1e6, "balanced": 30.0, "energy": 5.0}
# A second of lateness, and a missed deadline in typical run times of lateness.
LATENESS = 1000.0
MISS = 1.0
# A second past the end that a job was promised when it passed up a free device.
BROKEN_PROMISE = 20.0
# Each step down in priority.
PRIORITY_DISCOUNT = 0.01
# A job that later ones have overtaken for this many typical run times goes before them.
PATIENCE = 100.0
# An end is taken to be spread in a triangle that reaches this many standard deviations each way.
SPREAD = 2.8


def running_rate(demand: Demand, point: Point, device: Device) -> float:
    """The cost of each second at `point`, beyond that of the turnaround itself."""
    if point.power_w is None:
        return 0.0
    watts = point.power_w - (device.idle_w or 0.0)
    return watts * demand.needs.device_count / WATTS_OF_TIME[demand.goal]


def deadline_cost(late_s: float, variance: float, miss_s: float) -> float:
    """The expected lateness, plus `miss_s` times the chance of any, for an uncertain end."""
    reach_s = SPREAD * sqrt(variance) + 1e-6
    if late_s <= 1e-6 - reach_s or (variance == 0 and late_s <= 1e-6):
        return 0.0
    if late_s >= reach_s:
        return late_s + miss_s
    tail = (reach_s - abs(late_s)) / reach_s
    chance = tail * tail / 2
    return (
        max(late_s, 0.0)
        + chance * tail * reach_s / 3
        + miss_s * (1 - chance if late_s > 0 else chance)
    )
