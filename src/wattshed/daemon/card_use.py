"""Dividing what a GPU's meter counted between our jobs, outsiders and idleness."""

from collections import deque
from collections.abc import Iterable

from wattshed.metering.spool import Span
from wattshed.model.history import CardSpan

Interval = tuple[float, float]
# A reading may be a second old, and is looked at every second.
_SIGHTING_LAG_S = 2.0
# Longer than any span that the meter closes while the daemon runs.
_MEMORY_S = 3600.0
_IDLE_READINGS_KEPT = 30


class CardUse:
    """What has been seen on one GPU lately, apart from our own jobs."""

    def __init__(self) -> None:
        self._outsiders: deque[Interval] = deque()
        self._idle_readings_w: deque[float] = deque(maxlen=_IDLE_READINGS_KEPT)

    def saw_outsider(self, at_s: float) -> None:
        seen, start_s = self._outsiders, at_s - _SIGHTING_LAG_S
        if seen and seen[-1][1] >= start_s - _SIGHTING_LAG_S:
            start_s = seen.pop()[0]
        seen.append((start_s, at_s))
        while seen[0][1] < at_s - _MEMORY_S:
            seen.popleft()

    def saw_idle(self, power_w: float) -> None:
        self._idle_readings_w.append(power_w)

    def divide(self, span: Span, node: str, jobs: Iterable[Interval]) -> CardSpan:
        whole = (span.start_s, span.start_s + span.seconds)
        job_s = _covered_s(jobs := list(jobs), whole)
        busy_s = _covered_s([*jobs, *self._outsiders], whole)
        idle_s = max(whole[1] - whole[0] - busy_s, 0.0)
        idle_j = span.energy_j * idle_s / span.seconds if busy_s else span.energy_j
        if busy_s and self._idle_readings_w:
            # A busy second costs many idle ones, so dividing by time would overcharge idleness.
            # The least reading is taken because a card's draw falls slowly after a job.
            idle_j = min(min(self._idle_readings_w) * idle_s, idle_j)
        outsider_s = busy_s - job_s
        outsider_j = (span.energy_j - idle_j) * outsider_s / busy_s if busy_s else 0.0
        amounts = span.energy_j, idle_s, idle_j, outsider_s, outsider_j
        return CardSpan(span.gpu_id, node, *whole, *amounts)


def _covered_s(intervals: Iterable[Interval], whole: Interval) -> float:
    covered_s, (reached_s, last_s) = 0.0, whole
    for start_s, end_s in sorted(i for i in intervals if i[0] < last_s and i[1] > reached_s):
        covered_s += max(min(end_s, last_s) - max(start_s, reached_s), 0.0)
        reached_s = max(reached_s, end_s)
    return covered_s
