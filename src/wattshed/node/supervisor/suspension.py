"""Taking a job off its GPU while it lives, and putting it back.

The driver works through a thread of the job's own, so the job is frozen only after it has left
its card, and is thawed before it returns. A service that is *asleep* has given up its memory by
itself, so the driver has no part, and a little stays on its cards.
"""

import re
import signal
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from msgspec.structs import replace

from wattshed.hardware import checkpoint
from wattshed.hardware.claims import awake_workers
from wattshed.host.polling import wait_until
from wattshed.host.processes import Process, living, read_file, send_signal, spare_memory_bytes
from wattshed.model.measurements.readings import GpuProcess, GpuReading
from wattshed.model.measurements.sample import Presence
from wattshed.model.units import format_size
from wattshed.node.enclosure.base import Enclosure
from wattshed.node.folder import AttemptFolder
from wattshed.node.messages import Order, Parking
from wattshed.node.supervisor.memory_watch import MemoryWatch
from wattshed.node.supervisor.visitors import Visitors

# A fresh reading of the job's cards.
ReadCards = Callable[[], list[GpuReading]]
# Of a card's memory, for all of its sleepers together. vLLM starts only if the rest is free.
_SLEEPERS_SHARE = 0.1
# The driver may need this much host memory on top of the state that it moves.
_SPARE_BYTES = 256 << 20
_FREED_WITHIN_S = 10.0
# A job that fails this soon after a process of its died in the driver's hands was broken by that.
_BLAME_S = 30.0
# Libraries that stand between a program and the driver.
_INTERCEPTORS = re.compile(rb"/(libvgpu|libnvshare|libcuda-control|libgemhook|libnvidia-vgpu)")


class _RefusedError(Exception):
    def __init__(self, why: str, is_unfit: bool = False) -> None:
        super().__init__(why)
        self.is_unfit = is_unfit


class Suspension:
    """`step` is for the observer's thread, and the rest for the supervisor's."""

    def __init__(
        self, folder: AttemptFolder, order: Order, enclosure: Enclosure, memory: MemoryWatch
    ) -> None:
        # The number of the latest order, and whether it is to be away, and whether it is asleep.
        self.wanted = 0, False, False
        self.presence: Presence | None = None
        self.terminal: int | None = None
        self.is_away = False
        self.has_card = True
        self._folder, self._order = folder, order
        self._enclosure, self._memory = enclosure, memory
        self._parked: list[Process] = []
        self._size_bytes = self._kept_bytes = 0
        self._visitors: Visitors | None = None
        self._moving = threading.Lock()
        self._is_over = False
        self._failure: tuple[str, float] | None = None
        self._stopped_clock: tuple[float, float | None] = 0.0, None

    @property
    def total_s(self) -> float:
        """The time from each order to leave until it was back, which no limit counts."""
        earlier_s, since_s = self._stopped_clock
        return earlier_s + (0.0 if since_s is None else time.monotonic() - since_s)

    @property
    def is_due(self) -> bool:
        move, away, _ = self.wanted
        is_answered = self.presence is not None and self.presence.move == move
        return (move > 0 and not is_answered) or (self.is_away and not away)

    @property
    def failure(self) -> str | None:
        """How the driver has just broken the job."""
        is_recent = self._failure and time.monotonic() - self._failure[1] < _BLAME_S
        return self._failure[0] if self._failure and is_recent else None

    def close(self) -> bool:
        """Make no further move. Says whether any that had begun is over."""
        self._is_over = True
        return not self._moving.locked()

    def step(self, read: ReadCards, taken_bytes: int) -> None:
        """`taken_bytes` is the most that it has held on one card."""
        (move, away, asleep), began_s = self.wanted, time.monotonic()
        with self._moving:
            if self._is_over:
                return
            self._stopped_clock = self.total_s, began_s
            try:
                if (has_moved := away != self.is_away) and away:
                    self._fall_asleep(read) if asleep else self._leave(read)
                    self._visitors = Visitors(self._enclosure.usage().pids, self.terminal)
                    self.is_away, self.has_card = True, False
                elif has_moved:
                    self._return(read, taken_bytes)
                seconds = (time.monotonic() - began_s) * has_moved
                presence = Presence(move, away, None, False, self._size_bytes, seconds)
                self.presence = replace(presence, kept_bytes=self._kept_bytes)
            except _RefusedError as error:
                self.presence = Presence(move, self.is_away, str(error), error.is_unfit)
            if not self.is_away:
                self._stopped_clock = self.total_s, None

    def look_for_visitors(self) -> None:
        if self.is_away and self.presence and self._visitors:
            self.presence = replace(self.presence, has_visitor=self._visitors.have_come)

    def _fall_asleep(self, read: ReadCards) -> None:
        """A vLLM that was started without its sleep mode says that it sleeps, and frees nothing."""
        gpus = read() if self._order.gpus else []
        if len(gpus) < len(self._order.gpus) or any(not gpu.processes for gpu in gpus):
            raise _RefusedError("its processes cannot be seen on its GPU")
        own, kept_bytes = self._enclosure.usage().pids, 0
        for gpu in gpus:
            workers, used_bytes = self._workers([gpu]), gpu.memory_used_bytes or 0
            _refuse_others(workers, own)
            if used_bytes > _SLEEPERS_SHARE * (gpu.memory_bytes or 0):
                raise _RefusedError(f"{format_size(used_bytes)} of its GPU's memory is still taken")
            kept_bytes = max(kept_bytes, sum(each.memory_bytes or used_bytes for each in workers))
        self._parked, self._size_bytes, self._kept_bytes = [], 0, kept_bytes
        self._enclosure.freeze()

    def _leave(self, read: ReadCards) -> None:
        self._parked, self._size_bytes = self._on_card(read) if self._order.gpus else ([], 0)
        if self._parked:
            self._park()
        self._enclosure.freeze()
        # One of its processes may have taken the card meanwhile.
        if self._order.gpus and not wait_until(lambda: not self._workers(read()), _FREED_WITHIN_S):
            self._enclosure.thaw()
            self._unpark()
            raise _RefusedError("its GPU did not come free")

    def _return(self, read: ReadCards, taken_bytes: int) -> None:
        self.has_card = True
        needed_bytes = taken_bytes - self._kept_bytes if self._kept_bytes else self._size_bytes
        if self._order.gpus and (obstacle := self._obstacle(read(), needed_bytes)):
            self.has_card = False
            raise _RefusedError(obstacle)
        send_signal(self._parked, signal.SIGCONT)
        self._unpark()
        self._enclosure.thaw()
        self.is_away, self._kept_bytes = False, 0

    def _on_card(self, read: ReadCards) -> tuple[list[Process], int]:
        """NVML cannot name them once they have left."""
        gpu = next(iter(read()), None)
        if gpu is None or gpu.processes is None or gpu.fault:
            raise _RefusedError("the processes on its GPU cannot be listed")
        if why := checkpoint.refusal(gpu):
            raise _RefusedError(why)
        own = {each.pid: each for each in living(self._enclosure.processes)}
        workers = self._workers([gpu])
        _refuse_others(workers, own)
        if any(_INTERCEPTORS.search(read_file(each.pid, "maps")) for each in workers):
            raise _RefusedError("it loads a library that intercepts CUDA", is_unfit=True)
        size = sum(each.memory_bytes or gpu.memory_used_bytes or 0 for each in workers)
        if size and size + _SPARE_BYTES > spare_memory_bytes():
            raise _RefusedError(f"the host has no {format_size(size)} free for its GPU's state")
        return [own[each.pid] for each in workers], size

    def _park(self) -> None:
        try:
            self._record(is_out=True)
        except OSError as error:
            raise _RefusedError(f"its folder cannot be written: {error.strerror}") from None
        self._memory.allow(self._size_bytes + _SPARE_BYTES)
        send_signal(self._parked, signal.SIGCONT)  # Its user may have stopped it.
        if failure := self._move("out"):
            if not all(each.exists() for each in self._parked):
                self._failure = f"it died as it was suspended: {failure.why}", time.monotonic()
            self._unpark()
            raise _RefusedError(failure.why, not (failure.is_passing or self._failure))

    def _unpark(self) -> None:
        """A restore that has failed can never be repeated, so the job is then ended."""
        self._parked = [each for each in self._parked if each.exists()]
        if self._parked and (failure := self._move("back")):
            self._failure = f"the driver could not restore it: {failure.why}", time.monotonic()
            self._enclosure.kill()
            raise _RefusedError(failure.why, is_unfit=True)
        self._memory.allow(0)
        with suppress(OSError):
            self._record(is_out=False)

    def _obstacle(self, gpus: list[GpuReading], needed_bytes: int) -> str | None:
        if len(gpus) < len(self._order.gpus) or any(gpu.fault for gpu in gpus):
            return "its GPU does not answer"
        own = self._enclosure.usage().pids if self._kept_bytes else ()
        if other := next((each for each in self._workers(gpus) if each.pid not in own), None):
            return f"{other.name or 'a process'} (pid {other.pid}) is on its GPU"
        for gpu in gpus:
            free_bytes = (gpu.memory_bytes or 0) - (gpu.memory_used_bytes or 0)
            if needed_bytes and free_bytes < needed_bytes and not gpu.host_manages_memory:
                return f"its GPU has {format_size(free_bytes)} free, of {format_size(needed_bytes)}"
        return None

    def _workers(self, gpus: list[GpuReading]) -> list[GpuProcess]:
        return [each for gpu in gpus for each in awake_workers(gpu, self._order.ignored_processes)]

    def _move(self, direction: checkpoint.Direction) -> checkpoint.Failure | None:
        return checkpoint.move(direction, [each.pid for each in self._parked], self._size_bytes)

    def _record(self, is_out: bool) -> None:
        processes = tuple((each.pid, each.start_ticks) for each in self._parked)
        self._folder.write_parking(Parking(processes, self._size_bytes, is_out))


def _refuse_others(workers: list[GpuProcess], own_pids: Collection[int]) -> None:
    if other := next((each for each in workers if each.pid not in own_pids), None):
        raise _RefusedError(f"pid {other.pid} is on its GPU, and is not one of its processes")
