"""How fast two jobs run when they share a GPU."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

# "speed" pairs jobs by the speeds expected of them. "occupancy" is DNN-occu's rule.
PairRule = Literal["speed", "occupancy"]
# A type of device, the family whose speed it is, and the family beside it.
PairKey = tuple[str, str, str]

# With no occupancy to go by. It is hopeful, since a pair that disappoints is soon separated.
_USUAL_SPEED = 0.6
_LEAST_SPEED = 0.05
# Jobs claim memory late, and each has a context of its own on the card.
_MEMORY_MARGIN, _CONTEXT_BYTES = 1.1, 512 << 20


class Sharer(Struct, frozen=True):
    """What is known of a job that may share its GPU."""

    family: str
    peak_bytes: int | None = None
    occupancy: float | None = None


class PairModel(Struct, frozen=True):
    """A pair that has not been seen gets its prior, corrected by what each of the two has shown."""

    # Relative to running alone. 0 means that the two do not fit.
    known: Mapping[PairKey, float] = {}
    # By type of device and family: how much faster than the prior it runs, and lets others run.
    tolerance: Mapping[tuple[str, str], float] = {}
    courtesy: Mapping[tuple[str, str], float] = {}
    offset: Mapping[str, float] = {}

    def speed(self, device_type: str, job: Sharer, beside: Sharer) -> float:
        known = self.known.get((device_type, job.family, beside.family))
        if known is not None:
            return known
        speed = prior_speed(job, beside) + self.offset.get(device_type, 0.0)
        speed += self.tolerance.get((device_type, job.family), 0.0)
        speed += self.courtesy.get((device_type, beside.family), 0.0)
        return min(max(speed, _LEAST_SPEED), 1.0)


def prior_speed(job: Sharer, beside: Sharer) -> float:
    if job.occupancy is None or beside.occupancy is None:
        return _USUAL_SPEED
    return 1 / max(job.occupancy + beside.occupancy, 1.0)


def fit_in_memory(first: Sharer, second: Sharer, memory_bytes: int | None) -> bool:
    if memory_bytes is None:
        return True
    if first.peak_bytes is None or second.peak_bytes is None:
        return False
    reserved = (first.peak_bytes + second.peak_bytes) * _MEMORY_MARGIN + 2 * _CONTEXT_BYTES
    return reserved <= memory_bytes
