"""Measuring a running job, on a thread of its own, so that no slow sensor holds up its output."""

import os
import resource
import threading
import time
from collections.abc import Callable

from wattshed.host.processes import descendants
from wattshed.metering.link import MeterLink
from wattshed.metering.tally import Tally
from wattshed.model.job import Usage
from wattshed.model.readings import Reading
from wattshed.model.sample import Progress, Sample

_INTERVAL_S = 1.0
_METER_TIMEOUT_S = 15.0


class Observer:
    def __init__(
        self,
        meter_folder: str,
        gpus: tuple[str, ...],
        progress: Callable[[], Progress | None],
        publish: Callable[[Sample], None],
    ) -> None:
        self._link = MeterLink(meter_folder)
        self._gpus = gpus
        self._progress = progress
        self._publish = publish
        self._tally = Tally(gpus)
        self._earlier_cpu_s = _reaped_cpu_s()
        self._cpu_s = 0.0
        self._peak_memory_bytes: int | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._take(fresh=True, live_cpu_s=0.0)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> Usage:
        """The totals, once the job's processes are gone."""
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        self._take(fresh=True, live_cpu_s=0.0)
        return self._usage()

    def _watch(self) -> None:
        while not self._ended.wait(_INTERVAL_S):
            reaped_s = _reaped_cpu_s()
            live_cpu_s = sum(process.cpu_s for process in descendants(os.getpid()))
            # A process that was reaped during the listing would be counted twice.
            self._take(fresh=False, live_cpu_s=live_cpu_s - (_reaped_cpu_s() - reaped_s))
            progress = self._progress()  # First, so that it is never later than its sample.
            self._publish(Sample(time.time(), self._usage(), progress))

    def _take(self, fresh: bool, live_cpu_s: float) -> Reading | None:
        self._cpu_s = max(self._cpu_s, _reaped_cpu_s() - self._earlier_cpu_s + live_cpu_s)
        reading = self._link.read(fresh, _METER_TIMEOUT_S)
        self._tally.add(reading, self._cpu_s)
        for gpu in reading.gpus if reading else ():
            if gpu.id in self._gpus and gpu.memory_used_bytes:
                self._peak_memory_bytes = max(self._peak_memory_bytes or 0, gpu.memory_used_bytes)
        return reading

    def _usage(self) -> Usage:
        return Usage(self._tally.energy, self._cpu_s, self._peak_memory_bytes)


def _reaped_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
