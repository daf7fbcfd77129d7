"""PyTorch's caching allocator, replayed over a graph's buffers.

It keeps what it frees, and can reuse a block only for a request that fits in it. So a process holds
more than its tensors, most of all when they grow from layer to layer.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence

from wattshed.predict.graph import Buffer

_MIB = 2**20


def reserved_bytes(buffers: Sequence[Buffer]) -> int:
    """What the allocator has taken from the GPU by the end of the step."""
    pools = (_Pool(small=True), _Pool(small=False))
    events = []
    for index, buffer in enumerate(buffers):
        if buffer.size_bytes and buffer.born != buffer.freed:
            events.append((buffer.born, True, index))
            events += [] if buffer.freed is None else [(buffer.freed, False, index)]
    blocks = {}
    for _, taken, index in sorted(events):
        size = buffers[index].size_bytes
        if taken:
            blocks[index] = pools[size > _MIB].take(size)
        else:
            pools[size > _MIB].give_back(*blocks[index])
    return sum(pool.reserved_bytes for pool in pools)


class _Pool:
    """Blocks are (size, start). A gap after each segment keeps it from joining the next."""

    def __init__(self, *, small: bool) -> None:
        self.reserved_bytes = 0
        self._small = small
        self._free: list[tuple[int, int]] = []
        self._size_from: dict[int, int] = {}
        self._size_until: dict[int, int] = {}

    def take(self, wanted: int) -> tuple[int, int]:
        wanted = max(-(-wanted // 512), 1) * 512
        best_fit = bisect_left(self._free, (wanted, 0))
        if best_fit < len(self._free):
            size, start = self._free[best_fit]
            self._remove(size, start)
        else:
            size, start = self._segment_bytes(wanted), 2 * self.reserved_bytes
            self.reserved_bytes += size
        if size - wanted <= (0 if self._small else _MIB):
            return size, start
        self._add(size - wanted, start + wanted)
        return wanted, start

    def give_back(self, size: int, start: int) -> None:
        if after := self._size_from.get(start + size):
            self._remove(after, start + size)
            size += after
        if before := self._size_until.get(start):
            self._remove(before, start - before)
            size, start = size + before, start - before
        self._add(size, start)

    def _segment_bytes(self, wanted: int) -> int:
        if not self._small and wanted < 10 * _MIB:
            return 20 * _MIB
        return -(-wanted // (2 * _MIB)) * 2 * _MIB

    def _add(self, size: int, start: int) -> None:
        insort(self._free, (size, start))
        self._size_from[start] = self._size_until[start + size] = size

    def _remove(self, size: int, start: int) -> None:
        del self._free[bisect_left(self._free, (size, start))]
        del self._size_from[start], self._size_until[start + size]
