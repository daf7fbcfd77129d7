"""New settings for running jobs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from wattshed.model.machines.cluster import Site
from wattshed.model.machines.device import Device
from wattshed.model.machines.setting import Setting
from wattshed.model.plan import Choice, Holding, Slot, Snapshot, or_never
from wattshed.model.profile import Point
from wattshed.planning import tuning
from wattshed.planning.objective import Objective, energy_rate


def pressure_of(snapshot: Snapshot, later: Sequence[Slot | Choice]) -> dict[str, float]:
    """Where hurrying the running jobs could save the deadline of one that waits behind them."""
    deadlines_s = {demand.job: demand.due_s for demand in snapshot.waiting}
    pool_of = snapshot.cluster.pool_of
    slowed_by: dict[Site, float] = defaultdict(float)
    for holding in snapshot.running:
        if pool := pool_of.get(holding.devices[0]):
            slowed_by[pool] = max(slowed_by[pool], holding.demand.max_slowdown)
    by_pool: dict[Site, float] = defaultdict(float)
    for each in later:
        device = each.device if isinstance(each, Choice) else each.devices[0]
        if pool := pool_of.get(device):
            late_s = or_never(each.end_s) - deadlines_s[each.job]
            if 0 < late_s < slowed_by[pool] * (or_never(each.start_s) - snapshot.now_s):
                by_pool[pool] += tuning.LATENESS / len(pool.devices)
    return {device: pressure for pool, pressure in by_pool.items() for device in pool.devices}


def review_settings(
    snapshot: Snapshot, pressure: Mapping[str, float], seed: int
) -> dict[int, Setting]:
    adjustable = [each for each in snapshot.running if each.allowance_s is not None]
    stride = -(-len(adjustable) // tuning.REVIEWED) or 1
    settings = {}
    for holding in adjustable[seed % stride :: stride]:
        if device := snapshot.cluster.devices.get(holding.devices[0]):
            setting = best_setting(holding, device, snapshot.now_s, pressure)
            if setting != holding.setting:
                settings[holding.demand.job] = setting
    return settings


def best_setting(
    holding: Holding, device: Device, now_s: float, pressure: Mapping[str, float]
) -> Setting:
    """The cheapest setting that could be kept to the job's end within its allowance."""
    demand = holding.demand
    curve = demand.curve_on(device)
    if curve is None or holding.allowance_s is None:
        return holding.setting
    default, present = curve.points[0], curve.point_at(holding.setting)
    since_s = now_s - holding.at_s
    # An estimate that has run out says only that some work is left.
    work = max(demand.work - since_s * present.speed, curve.sigma * since_s * present.speed, 1e-9)
    allowance_s = holding.allowance_s - since_s * (1 - present.speed / default.speed)
    # Time saved up so far is spread over the rest, which may be longer than it seems.
    rest_s = work / default.speed
    saved_s = allowance_s - demand.max_slowdown * rest_s
    whole_s = rest_s + now_s - holding.started_at_s
    doubt_s = tuning.SAVED_TIME_SIGMAS * curve.sigma * whole_s if saved_s > 0 else 0.0
    slowdown = demand.max_slowdown + saved_s / (rest_s + doubt_s)
    hurry = pressure.get(device.id, 0.0) * demand.needs.device_count
    objective = Objective.alone(demand, now_s)

    def cost(point: Point) -> float:
        run_s, rate = work / point.speed, hurry + energy_rate(demand, point, device)
        return objective.total(0.0, run_s, (curve.sigma * run_s) ** 2, rate)

    return curve.setting_of(min(curve.usable_points(device, max(slowdown, 0.0)), key=cost))
