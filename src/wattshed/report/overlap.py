"""Jobs that held one device at the same time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Stay(NamedTuple):
    devices: Sequence[str]
    start_s: float
    end_s: float


def device_seconds(stays: Sequence[Stay]) -> list[float]:
    """For each stay. Time on a shared device is split evenly, so that none is counted twice."""
    seconds = [0.0] * len(stays)
    for holders, length_s in holdings(stays):
        for index in holders:
            seconds[index] += length_s / len(holders)
    return seconds


def holdings(stays: Sequence[Stay]) -> Iterable[tuple[frozenset[int], float]]:
    """Each while in which a device's holders stay the same: their indices, and its seconds."""
    changes: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for index, (devices, start_s, end_s) in enumerate(stays):
        for device in devices if end_s > start_s else ():
            changes[device] += (start_s, index), (end_s, index)
    for own in changes.values():
        holders: frozenset[int] = frozenset()
        since_s = 0.0
        for at_s, index in sorted(own):
            if holders and at_s > since_s:
                yield holders, at_s - since_s
            holders, since_s = holders ^ {index}, at_s
