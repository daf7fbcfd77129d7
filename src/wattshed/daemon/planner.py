"""Runs the planner whenever `control` asks, one plan at a time."""

import asyncio
import time
from collections.abc import Callable

from wattshed.control import events
from wattshed.control.snapshots import take_snapshot
from wattshed.control.state import QueueState
from wattshed.model.plan import Plan
from wattshed.planning.greedy import greedy_plan

_FORECAST_LIFE_S = 1.0


class Planner:
    def __init__(self, state: QueueState, emit: Callable[[events.Event], None]) -> None:
        self._state = state
        self._emit = emit
        self._due = False
        self._forecast: Plan | None = None

    def request(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._plan)

    def forecast(self) -> Plan:
        """Where and when every waiting job should run."""
        now_s = time.time()
        if self._forecast is None or abs(now_s - self._forecast.at_s) > _FORECAST_LIFE_S:
            self._forecast = greedy_plan(take_snapshot(self._state, now_s, forecast=True))
        return self._forecast

    def forget_forecast(self) -> None:
        self._forecast = None

    def close(self) -> None:
        self._due = True

    def _plan(self) -> None:
        self._due = False
        plan = greedy_plan(take_snapshot(self._state, time.time()))
        self._emit(events.PlanReady(time.time(), plan))
