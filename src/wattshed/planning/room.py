"""Keeping room for urgent work that has not yet arrived."""

from bisect import bisect_left
from functools import cached_property
from math import sqrt
from statistics import median

from wattshed.model.plan import Demand, Slot, Snapshot
from wattshed.planning.runs import least_energy_j
from wattshed.planning.timetable import Timetable

_REMEMBERED_S = 3 * 86400.0
_SAMPLE = 60
_FEWEST_ARRIVALS = 5
# Room for the urgent jobs expected within one usual wait, and so many deviations more.
SAFETY = 2.5
MOST_OF_CLUSTER = 0.25
# So many times the room is asked of a job that would use this much more than its least energy.
WASTE_FACTOR, WASTEFUL = 1.75, 0.15
# No job is kept back for longer than this many times its own run.
MOST_DELAY = 2.0
# Nor past the time at which it has this many runs left before its own deadline.
SPARE_RUNS = 3.0


class Room:
    """A device's room is the share of recent urgent jobs that it could still finish in time.

    A job with time to spare may not take the room below what those arrivals call for. Where no
    deadlines have been arriving, no room is kept.
    """

    def __init__(self, snapshot: Snapshot, timetable: Timetable) -> None:
        self._timetable = timetable
        self._now_s = snapshot.now_s
        self._rooms: dict[str, float] = {}
        self._total = 0.0
        sample = snapshot.arrivals[-_SAMPLE:]
        self._arrivals = [each for each in sample if each.at_s > self._now_s - _REMEMBERED_S]

    def held_until_s(self, demand: Demand, slot: Slot) -> float | None:
        """If starting `slot` now would take the room, the latest time to keep the job back."""
        if (
            len(self._arrivals) < _FEWEST_ARRIVALS
            or demand.profile is None
            or not demand.needs.gpus
        ):
            return None
        run_s = slot.end_s - slot.start_s
        until_s = demand.submitted_at_s + MOST_DELAY * run_s
        if demand.deadline_s is not None:
            until_s = min(until_s, demand.deadline_s - SPARE_RUNS * run_s)
        if until_s <= self._now_s or demand.priority > 0:
            return None
        return until_s if self._room_without(slot) < self._wanted(demand, slot) else None

    def note_booking(self, slot: Slot) -> None:
        if self._rooms:
            for device in slot.devices:
                before, self._rooms[device] = self._rooms[device], self._room_on(device)
                self._total += self._rooms[device] - before

    def _room_without(self, slot: Slot) -> float:
        if not self._rooms:
            self._rooms = {
                device: self._room_on(device) for device in self._timetable.cluster.devices
            }
            self._total = sum(self._rooms.values())
        return self._total - sum(self._rooms[device] for device in slot.devices) + 1e-9

    def _room_on(self, device: str) -> float:
        slacks_s = self._slacks_s.get(self._timetable.cluster.devices[device].type, ())
        too_late = bisect_left(slacks_s, self._timetable.free_at[device] - self._now_s)
        return (len(slacks_s) - too_late) / len(self._arrivals)

    @cached_property
    def _usual_slack_s(self) -> float:
        return max(median(max(each.slack_s.values()) for each in self._arrivals), 1.0)

    def _wanted(self, demand: Demand, slot: Slot) -> float:
        """Room is cheapest to keep on a device where the job would waste energy."""
        least_j = least_energy_j(demand)
        if not least_j or slot.energy_j is None or demand.goal == "time":
            return self._usual_room
        waste = min(max(slot.energy_j / least_j - 1, 0.0) / WASTEFUL, 1.0)
        return self._usual_room * (1 + (WASTE_FACTOR - 1) * waste)

    @cached_property
    def _usual_room(self) -> float:
        span_s = max(self._now_s - self._arrivals[0].at_s, self._usual_slack_s)
        expected = len(self._arrivals) / span_s * self._usual_slack_s
        gpus = sum(
            len(pool.devices) for pool in self._timetable.cluster.pools if pool.sorts[0].is_gpu
        )
        return min(expected + SAFETY * sqrt(expected), int(MOST_OF_CLUSTER * gpus))

    @cached_property
    def _slacks_s(self) -> dict[str, list[float]]:
        by_type: dict[str, list[float]] = {}
        for arrival in self._arrivals:
            for name, slack_s in arrival.slack_s.items():
                by_type.setdefault(name, []).append(slack_s)
        return {name: sorted(slacks_s) for name, slacks_s in by_type.items()}
