"""How far a running attempt has come, and what power limits have cost it."""

from msgspec.structs import replace

from wattshed.model.job import Attempt
from wattshed.model.plan import Demand, Holding
from wattshed.model.profile import Curve
from wattshed.planning.runs import point_at


class Pace:
    """Follows the job's profile from one change of limit to the next."""

    def __init__(self, demand: Demand, attempt: Attempt) -> None:
        self.demand = demand
        self.attempt = attempt
        self.left = demand.left
        self.at_s = attempt.started_at_s
        # The time run so far, less the time that the same work takes at the limit found.
        self.lost_s = 0.0

    @property
    def curve(self) -> Curve | None:
        """The curve of its slowest device."""
        profile = self.demand.profile
        if profile is None:
            return None
        curves = filter(None, map(profile.curves.get, self.attempt.device_types))
        return min(curves, key=lambda curve: curve.points[0].speed, default=None)

    def advance(self, now_s: float) -> None:
        """Account for the time since the last call, run at the attempt's present limit."""
        curve, profile, seconds = self.curve, self.demand.profile, max(now_s - self.at_s, 0.0)
        if curve is not None and profile is not None:
            speed = point_at(curve, self.attempt.limit_w).speed
            self.left -= seconds * speed / profile.work
            self.lost_s += seconds * (1 - speed / curve.points[0].speed)
        self.at_s = now_s

    def holding(self) -> Holding:
        attempt, curve = self.attempt, self.curve
        demand = replace(self.demand, left=self.left)
        holding = Holding(
            demand,
            attempt.node,
            attempt.devices,
            attempt.started_at_s,
            self.at_s,
            limit_w=attempt.limit_w,
            stopping=attempt.stopping is not None,
        )
        if curve is None:
            return holding
        at_default_s = self.at_s - attempt.started_at_s - self.lost_s
        at_default_s += max(demand.work, 0.0) / curve.points[0].speed
        adjustable = len(curve.points) > 1 and len(set(attempt.device_types)) == 1
        return replace(
            holding,
            end_s=self.at_s + demand.work / point_at(curve, attempt.limit_w).speed,
            sigma=curve.sigma,
            allowance_s=demand.max_slowdown * at_default_s - self.lost_s if adjustable else None,
        )
