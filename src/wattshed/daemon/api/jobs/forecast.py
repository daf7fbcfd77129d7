"""When jobs should start and end, and how their deadlines stand."""

import time
from functools import cached_property

from wattshed.control.reservations.plans import is_cut_short
from wattshed.daemon.api.context import Call
from wattshed.daemon.engine import Engine
from wattshed.model import views
from wattshed.model.deadlines import iso_time, to_iso
from wattshed.model.jobs.job import Job
from wattshed.model.plan import Slot, or_never
from wattshed.planning.ends import chance_by, end_range_s

_FEWEST_RUNS = 5


class Forecast:
    """As of one moment."""

    def __init__(self, queue: Call | Engine) -> None:
        self._state = queue.state
        self._planner = queue.planner
        self.now_s = time.time()

    def expected_s(self, job: Job) -> tuple[float | None, float | None]:
        """When the job should start and end."""
        if job.id in self._state.running:
            end_s = None if self._is_cut_short(job) else self._state.holding(job.id).end_s
            return None, end_s if end_s is not None and end_s >= self.now_s else None
        slot = self._slots.get(job.id) if job.wants_devices else None
        return (slot.start_s, slot.end_s) if slot else (None, None)

    def range_s(self, job: Job) -> tuple[float, float] | None:
        """Two times between which the job should end, 9 times in 10."""
        if job.id in self._state.running:
            holding = self._state.holding(job.id)
            return None if self._is_cut_short(job) else end_range_s(holding, self.now_s)
        slot = self._slots.get(job.id) if job.wants_devices else None
        return slot.end_range_s if slot else None

    def late_s(self, job: Job) -> float | None:
        """How late an unfinished job should be, if at all. With no end in sight, the least."""
        if job.ended or job.spec.deadline_s is None:
            return None
        start_s, end_s = self.expected_s(job)
        if end_s is None and job.is_waiting:
            end_s = max(start_s or self.now_s, job.spec.begin_s or 0.0)
            end_s += self._state.demands.of(job).shortest_run_s or 0.0
        late_s = max(end_s or start_s or 0.0, self.now_s) - job.spec.deadline_s
        return late_s if late_s > 0 else None

    def deadline_chance(self, job: Job, range_s: tuple[float, float] | None) -> float | None:
        if job.spec.deadline_s is None:
            return None
        if (is_met := deadline_met(job, self.now_s)) is not None:
            return float(is_met)
        # A new queue's guesses rest on nothing that has happened here.
        is_new = len(self._state.estimator.history.latest) < _FEWEST_RUNS
        if range_s is None or (is_new and self.expected_s(job)[1] is None):
            return None
        return round(chance_by(job.spec.deadline_s, range_s, self.now_s), 2)

    def risk(self, job: Job) -> views.RiskView | None:
        if (late_s := self.late_s(job)) is None or (deadline_s := job.spec.deadline_s) is None:
            return None
        return {
            "id": job.id,
            "name": job.spec.name,
            "deadline": to_iso(deadline_s),
            "eta": iso_time(self.expected_s(job)[1]),
            "late_s": late_s,
            "missed": self.now_s > deadline_s,
        }

    def turn(self, job: Job) -> tuple[int, float, int, int]:
        """Sorts jobs as running, suspended, then waiting: the next to start first."""
        if not job.is_waiting:
            return job.state == "suspended", 0.0, 0, job.id
        slot = self._slots.get(job.id)
        kind = 2 if slot else 4 if job.state == "held" else 3
        return kind, or_never(slot.start_s if slot else None), -job.spec.priority, job.id

    def _is_cut_short(self, job: Job) -> bool:
        """Whether it runs, and a reservation will take its GPU before it ends."""
        state = self._state
        end_s = state.reservations and job.id in state.running and state.holding(job.id).end_s
        cards = job.attempts[-1].devices if end_s else ()
        return bool(end_s and is_cut_short(state, job, cards, self.now_s, end_s))

    @cached_property
    def _slots(self) -> dict[int, Slot]:
        return {slot.job: slot for slot in self._planner.forecast().slots}


def deadline_met(job: Job, now_s: float) -> bool | None:
    deadline_s = job.spec.deadline_s
    if deadline_s is None:
        return None
    if job.ended_at_s is None:
        return False if now_s > deadline_s else None
    if job.state == "cancelled" and job.ended_at_s <= deadline_s:
        return None
    return job.state == "done" and job.ended_at_s <= deadline_s
