"""How many learners a device should run: Crossbow's tuner, with a guard on learning.

Crossbow adds learners while throughput rises. That alone is unsafe: k learners move the central
model about one step for every k batches, so more samples a second can still mean less learnt in a
second. Here throughput only nominates a count. To be taken up, it must then reach a lower loss
than the present count in the same time.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Protocol

_MIN_GAIN = 1.1
# Rounds a second, as a share of one learner's. A short trial cannot see what slower rounds cost
# over a whole run: it can be won by a team that hardly moves.
_MIN_PACE = 0.7
# vmap has a fixed cost, so two learners or four may gain nothing where eight do.
_PATIENCE = 3


class Trials(Protocol):
    """Experiments on copies of the model. Every rank gets the same answers."""

    def affordable(self) -> bool:
        """Whether there is time for another."""

    def speed(self, count: int) -> float | None:
        """Batches a second with `count` learners, or None if they do not fit in memory."""

    def learns_faster(self, rival: int, present: int, speed_ratio: float) -> bool:
        """Whether `rival`, at `speed_ratio` times the speed of `present`, clearly learns faster."""


class Tuner:
    def __init__(self, counts: Sequence[int]) -> None:
        self._counts = list(counts)  # Those allowed, rising from 1.
        self._speeds: dict[int, float] = {}

    @property
    def is_settled(self) -> bool:
        """Whether more learners are known not to help."""
        return self._next_to_time() is None and len(self.ladder) <= 1

    @property
    def ladder(self) -> list[int]:
        """The counts that are faster than every smaller one, and whose rounds keep pace."""
        rungs: list[int] = []
        for count in takewhile(self._speeds.__contains__, self._counts):
            if not rungs or self._gains(count, over=rungs[-1]):
                rungs.append(count)
        return rungs

    def _gains(self, count: int, over: int) -> bool:
        speeds = self._speeds
        keeps_pace = speeds[count] / count >= _MIN_PACE * speeds[1]
        return keeps_pace and speeds[count] > _MIN_GAIN * speeds[over]

    def review(self, present: int, trials: Trials) -> int:
        """The count to go on with."""
        while (count := self._next_to_time()) is not None:
            if not trials.affordable():
                return present
            speed = trials.speed(count)
            if speed is None:
                self.back_off(count)
            else:
                self._speeds[count] = speed
        more = [count for count in self.ladder if count > present]
        fewer = [count for count in self.ladder if count < present]
        if not self._speeds.get(present):  # A resumed run's count, which gains nothing here.
            return fewer[-1] if fewer else present
        for rival in (*more[:1], *fewer[-1:]):
            ratio = self._speeds[rival] / self._speeds[present]
            if trials.affordable() and trials.learns_faster(rival, present, ratio):
                return rival
        return present

    def back_off(self, too_many: int) -> int:
        """Never try `too_many` or more again. Return the most that are left."""
        self._counts = [count for count in self._counts if count < too_many] or [1]
        if too_many == 1:
            self._speeds[1] = 0.0
        return self._counts[-1]

    def _next_to_time(self) -> int | None:
        timed = [count for count in self._counts if count in self._speeds]
        if len(timed) == len(self._counts):
            return None
        if timed and sum(count > self.ladder[-1] for count in timed) >= _PATIENCE:
            return None
        return self._counts[len(timed)]
