"""Telling from a card's clock whether someone else has locked it, which NVML cannot be asked.

A ceiling replaces any lock, and lifting it clears the lock. A lock is a range, so a card whose
clock has been seen at both ends of its own has none.
"""

from wattshed.hardware.knobs.knob import contradicts
from wattshed.model.measurements.readings import GpuReading

# One odd reading may be a throttle that came and went between two calls.
_READINGS = 3
# An empty card's clock falls within so many.
_READINGS_TO_REST = 10
_DOUBT = "its {} {}, so someone may have locked it."


class LockWatch:
    """One card, over one attempt. `trusted` says that the owner locks no clock."""

    def __init__(self, trusted: bool, name: str = "clock") -> None:
        self._trusted, self._name = trusted, name
        self.has_rested = self._peaked = False
        self._last_mhz: int | None = None
        # How many readings in a row have shown one clock that nothing of ours explains.
        self._odd = 0
        self._restless = 0
        self._taken = False

    def add(self, gpu: GpuReading, ceiling_mhz: int | None) -> None:
        if gpu.clock_mhz is None or gpu.clock_range_mhz is None:
            return
        (least_mhz, top_mhz), clock_mhz = gpu.clock_range_mhz, gpu.clock_mhz
        is_empty = gpu.processes == () and not gpu.utilization
        self._restless = self._restless + 1 if is_empty and clock_mhz > least_mhz else 0
        self.has_rested = clock_mhz <= least_mhz or (
            self.has_rested and self._restless < _READINGS_TO_REST
        )
        self._peaked |= clock_mhz >= top_mhz
        expected_mhz = ceiling_mhz or (None if self._trusted else top_mhz)
        if expected_mhz and contradicts(expected_mhz, clock_mhz, gpu.utilization, gpu.throttled):
            self._odd = self._odd + 1 if clock_mhz == self._last_mhz else 1
        else:
            self._odd = 0
        self._last_mhz = clock_mhz
        if self._odd >= _READINGS:
            self._peaked = False
            self._taken |= ceiling_mhz is not None

    @property
    def doubt(self) -> str | None:
        """Why the card's clock is to be left alone."""
        if self._taken:
            return "someone else has locked its clock."
        if not (self._trusted or self._peaked):
            return _DOUBT.format(self._name, "stays below the card's highest")
        if not (self._trusted or self.has_rested):
            return _DOUBT.format(self._name, "did not fall to the card's lowest while idle")
        return None

    @property
    def is_calm(self) -> bool:
        """Whether the last reading gave no cause for doubt."""
        return not self._odd
