"""Keeping devices free for urgent work that has not yet arrived."""

from bisect import bisect_left
from functools import cached_property
from itertools import takewhile
from math import sqrt
from statistics import median

from wattshed.model.machines.cluster import Site
from wattshed.model.plan import Arrival, Demand, Snapshot
from wattshed.planning import tuning
from wattshed.planning.constraints import takes_any_device
from wattshed.planning.timetable import Booking, Timetable


class Reserve:
    """A device's headroom is the share of recent urgent jobs that it could still finish in time.

    A job with time to spare may not take the total below what those arrivals call for. Where no
    deadlines have been arriving, none is kept. A device whose job can be suspended counts as free.
    """

    def __init__(self, snapshot: Snapshot, timetable: Timetable) -> None:
        self._timetable = timetable
        self._now_s = snapshot.now_s
        self._all_arrivals = snapshot.arrivals
        self._yielding = sum(each.demand.job in snapshot.movable for each in snapshot.running)

    @cached_property
    def is_kept(self) -> bool:
        """A burst from one user is no sign that more will come."""
        bursts, ends_s = 0, dict[str, float]()
        for each in self._arrivals:
            if each.at_s >= ends_s.get(each.user, each.at_s):
                bursts, ends_s[each.user] = bursts + 1, each.at_s + tuning.BURST_S
        return bursts >= tuning.FEWEST_ARRIVALS

    def held_until_s(self, demand: Demand, slot: Booking) -> float | None:
        """If starting `slot` would take the reserve, the latest time to keep the job back."""
        is_pressing = demand.priority > 0 or demand.interactive
        is_exempt = is_pressing or demand.profile is None or not demand.needs.gpus
        card = self._timetable.cluster.devices[slot.devices[0]]
        if is_exempt or not self.is_kept or (demand.suspendable and not card.suspend_fault):
            return None
        run_s = (slot.end_s - slot.start_s) / (demand.skew if takes_any_device(demand) else 1)
        until_s = demand.submitted_at_s + tuning.MOST_DELAY_RUNS * run_s
        until_s = min(until_s, demand.due_s - tuning.SPARE_RUNS * run_s)
        until_s = min(until_s, self._forgotten_at_s)
        if until_s <= slot.start_s:
            return None
        wanted = self._wanted(demand, slot) - self._yielding
        is_short = self._headroom_without(slot, wanted) < wanted
        return until_s if is_short and self._is_any_busy(slot.start_s) else None

    @property
    def _forgotten_at_s(self) -> float:
        return self._arrivals[-tuning.FEWEST_ARRIVALS].at_s + tuning.ARRIVALS_MEMORY_S

    def _is_any_busy(self, at_s: float) -> bool:
        """With every GPU free, no wait could leave more room."""
        pools = (pool for pool in self._timetable.cluster.pools if pool.sorts[0].is_gpu)
        return any(self._timetable.free_times(pool)[-1] > at_s for pool in pools)

    def _headroom_without(self, slot: Booking, enough: float) -> float:
        """At the slot's start. It stops counting once there is enough."""
        timetable = self._timetable
        pools = timetable.cluster.pool_of
        total = 1e-9 - sum(
            self._share(pools[id], timetable.free_at[id] - slot.start_s) for id in slot.devices
        )
        for pool in timetable.cluster.pools:
            shares = (
                self._share(pool, free_s - slot.start_s) for free_s in timetable.free_times(pool)
            )
            if (total := total + sum(takewhile(bool, shares))) >= enough:
                break
        return total

    def _share(self, pool: Site, wait_s: float) -> float:
        slacks_s = self._slacks_s.get(pool.sorts[0].type, ())
        return (len(slacks_s) - bisect_left(slacks_s, max(wait_s, 0.0))) / len(self._arrivals)

    @cached_property
    def _arrivals(self) -> list[Arrival]:
        since_s = self._now_s - tuning.ARRIVALS_MEMORY_S
        urgent = [each for each in self._all_arrivals if each.slack_s and each.at_s > since_s]
        return urgent[-tuning.RESERVE_SAMPLE :]

    @cached_property
    def _usual_slack_s(self) -> float:
        return max(median(max(each.slack_s.values()) for each in self._arrivals), 1.0)

    def _wanted(self, demand: Demand, slot: Booking) -> float:
        """Headroom is cheapest to keep on a device where the job would waste energy."""
        least_j = _least_energy_j(demand)
        if not least_j or slot.energy_j is None or demand.goal == "time":
            return self._usual
        waste = min(max(slot.energy_j / least_j - 1, 0.0) / tuning.WASTEFUL, 1.0)
        return self._usual * (1 + (tuning.WASTE_FACTOR - 1) * waste)

    @cached_property
    def _usual(self) -> float:
        span_s = max(self._now_s - self._arrivals[0].at_s, self._usual_slack_s)
        expected = len(self._arrivals) / span_s * self._usual_slack_s
        gpus = sum(
            len(pool.devices) for pool in self._timetable.cluster.pools if pool.sorts[0].is_gpu
        )
        return min(
            expected + tuning.RESERVE_SIGMAS * sqrt(expected), int(tuning.RESERVE_MOST * gpus)
        )

    @cached_property
    def _slacks_s(self) -> dict[str, list[float]]:
        by_type: dict[str, list[float]] = {}
        for arrival in self._arrivals:
            for name, slack_s in arrival.slack_s.items():
                by_type.setdefault(name, []).append(slack_s)
        return {name: sorted(slacks_s) for name, slacks_s in by_type.items()}


def _least_energy_j(demand: Demand) -> float | None:
    """On the job's most frugal type of device, at the setting found."""
    points = [curve.points[0] for curve in demand.profile.curves.values()] if demand.profile else []
    per_work_j = [point.power_w / point.speed for point in points if point.power_w]
    return min(per_work_j) * demand.work * demand.needs.device_count if per_work_j else None
