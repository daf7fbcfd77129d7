"""What is known of a kind of replica. Those on the same types of GPU learn as one."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from wattshed.serve.routing.capacity import LEVEL_OF, LEVELS, Capacity
from wattshed.serve.routing.power import PowerCurve
from wattshed.serve.slo import Slo

if TYPE_CHECKING:
    from wattshed.serve.load.curve import ReplicaCurve

_ENOUGH_WORK = 50
_MEMORY_S = 600.0


class Kind:
    """A unit of work is a streamed token, or a whole request that is not streamed."""

    def __init__(self, slo: Slo | None, max_in_flight: int) -> None:
        self.capacity = Capacity(slo, max_in_flight)
        self.power = PowerCurve()
        # By level of requests in flight: the time spent there, and the work done in it.
        self.seconds = [0.0] * len(LEVELS)
        self.work = [0.0] * len(LEVELS)

    def learn_from(self, curve: ReplicaCurve, holds_slo: bool) -> None:
        """Take in a `load` result. Its capacity counts only if it was judged by this SLO."""
        if not curve.estimated and curve.idle_w is not None:
            self.power.add(0.0, curve.idle_w)
        for step in curve.steps:
            rate = step.tokens_per_s or step.rate
            if not curve.estimated and step.power_w is not None:
                self.power.add(rate, step.power_w)
        if holds_slo and curve.steps and (last := curve.steps[-1]).in_flight:
            in_flight = min(math.ceil(last.in_flight), LEVELS[-1])
            self.capacity.assume(in_flight, curve.saturated)
            self.work[LEVEL_OF[in_flight]] += _ENOUGH_WORK
            self.seconds[LEVEL_OF[in_flight]] += _ENOUGH_WORK / (
                last.tokens_per_s or last.rate or 1
            )

    def review(self, now_s: float) -> None:
        self.capacity.review(now_s)
        if sum(self.seconds) > _MEMORY_S:
            self.seconds = [seconds / 2 for seconds in self.seconds]
            self.work = [work / 2 for work in self.work]

    @property
    def peak_rate(self) -> float:
        """Work a second at its capacity. It is endless until a limit has been met."""
        work = seconds = 0.0
        for level in range(LEVEL_OF[self.capacity.limit], -1, -1):
            work += self.work[level]
            seconds += self.seconds[level]
            if work >= _ENOUGH_WORK:
                break
        return work / seconds if self.capacity.bounded and work and seconds else math.inf
