"""Raw counters wrap, reset, stick and go missing. These turn them into joules that can be added."""

from typing import NamedTuple

from msgspec import Struct

# Power is integrated only between readings that are at most this far apart.
_MAX_INTEGRATED_STEP_S = 10.0
_ABSURD_BOARD_W = 20_000.0
# A counter is checked against power over this long, and distrusted below this share of it. The
# share is small because power is only sampled, and may have caught nothing but peaks.
_CHECK_S, _STUCK_S, _TRUSTED_SHARE = 5.0, 1.0, 0.1
MAX_ZONE_W = 1000.0


class Step(NamedTuple):
    energy_j: float
    integrated_j: float
    seconds: float


class BoardCounter(Struct):
    """A GPU's energy counter, with its power readings to fall back on and to check it against."""

    at_s: float | None = None
    counter_j: float | None = None
    power_w: float | None = None
    trusted: bool = True
    check_s: float = 0.0
    check_counted_j: float = 0.0
    check_integrated_j: float = 0.0

    @property
    def integrating(self) -> bool:
        return self.power_w is not None and (self.counter_j is None or not self.trusted)

    def advance(self, at_s: float, counter_j: float | None, power_w: float | None) -> Step | None:
        """What the board used since its last reading, or None if that cannot be known."""
        if counter_j is None and power_w is None:
            return None  # The counter may come back, and then it covers this time too.
        seconds = 0.0 if self.at_s is None else at_s - self.at_s
        counted_j = self._counted_j(counter_j, seconds)
        integrated_j = self._integrated_j(power_w, seconds)
        self.at_s, self.counter_j, self.power_w = at_s, counter_j, power_w
        if seconds <= 0:
            return Step(0.0, 0.0, 0.0)
        if counted_j is not None and self.trusted:
            missed_j = (
                0.0 if integrated_j is None else self._check(counted_j, integrated_j, seconds)
            )
            return Step(counted_j + missed_j, missed_j, seconds)
        if integrated_j is None:
            return None
        if counted_j is not None:
            self._check(counted_j, integrated_j, seconds)
        return Step(integrated_j, integrated_j, seconds)

    def _counted_j(self, counter_j: float | None, seconds: float) -> float | None:
        if counter_j is None or self.counter_j is None:
            return None
        step_j = counter_j - self.counter_j  # It falls when the driver has been reloaded.
        return step_j if 0 <= step_j <= _ABSURD_BOARD_W * (seconds + 1) else None

    def _integrated_j(self, power_w: float | None, seconds: float) -> float | None:
        if power_w is None or self.power_w is None or seconds > _MAX_INTEGRATED_STEP_S:
            return None
        return (power_w + self.power_w) / 2 * seconds

    def _check(self, counted_j: float, integrated_j: float, seconds: float) -> float:
        """Judge the counter once there is enough to go on. Returns what it was found to miss."""
        self.check_s += seconds
        self.check_counted_j += counted_j
        self.check_integrated_j += integrated_j
        if self.check_s < (_CHECK_S if self.check_counted_j else _STUCK_S):
            return 0.0
        self.trusted = self.check_counted_j >= self.check_integrated_j * _TRUSTED_SHARE
        missed_j = 0.0 if self.trusted else self.check_integrated_j - self.check_counted_j
        self.check_s = self.check_counted_j = self.check_integrated_j = 0.0
        return missed_j


class ZoneCounter(Struct):
    """A RAPL counter, which wraps at its range."""

    at_s: float
    counter_j: float

    def advance(self, at_s: float, counter_j: float, range_j: float | None) -> Step | None:
        seconds, step_j = at_s - self.at_s, counter_j - self.counter_j
        self.at_s, self.counter_j = at_s, counter_j
        if range_j is not None and seconds > max(range_j / MAX_ZONE_W, _MAX_INTEGRATED_STEP_S):
            return None  # It may have wrapped any number of times.
        if step_j < 0:
            step_j += range_j or 0.0
            if not 0 <= step_j <= MAX_ZONE_W * (seconds + 1):
                return None  # a reset, not a wrap
        return Step(step_j, 0.0, seconds)
