"""Measuring a running job and setting its limit, on a thread of its own, so that no slow sensor
holds up its output."""

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from wattshed.metering.link import MeterLink
from wattshed.metering.tally import Tally
from wattshed.model.jobs.attempt import Usage
from wattshed.model.machines.device import Claimant
from wattshed.model.machines.setting import FOUND
from wattshed.model.measurements.readings import GpuReading
from wattshed.model.measurements.sample import Progress, Sample
from wattshed.node.enclosure.base import Enclosure, ProcessUsage
from wattshed.node.messages import Order, Steer
from wattshed.node.supervisor.clock import SteadyClock
from wattshed.node.supervisor.output import Output
from wattshed.node.supervisor.sampling.activity import ActivityWatch
from wattshed.node.supervisor.sampling.gpu_use import EnergyShare, PeakMemory
from wattshed.node.supervisor.sampling.power_limit import BUSY_UTILIZATION, PowerLimit
from wattshed.node.supervisor.sampling.strays import Strays
from wattshed.node.supervisor.suspension import Suspension

_INTERVAL_S = 1.0
_METER_TIMEOUT_S = 15.0


class Observer:
    def __init__(
        self,
        meter_folder: str,
        order: Order,
        enclosure: Enclosure,
        clock: SteadyClock,
        suspension: Suspension,
    ) -> None:
        self.uses_gpu = False
        self.progress: Progress | None = None
        own = order.claimant or Claimant(0, 0, 0)
        self.strays = Strays(own, order.gpus, order.ignored_processes)
        self._meter = MeterLink(meter_folder)
        self._gpus = order.gpus
        self._enclosure = enclosure
        self._clock = clock
        self._tally = Tally(order.gpus)
        self._limit = PowerLimit(order.gpus, order.ignored_processes, order.clocks_unlocked)
        self._setting = FOUND
        self._share = EnergyShare()
        self._suspension = suspension
        self._activity = ActivityWatch()
        self._is_paused = False
        # The last reading of its cards, and what its processes had used by then.
        self._cards: list[GpuReading] = []
        self._used = ProcessUsage(0.0, set())
        self._occupancy_sum, self._occupancy_count = 0.0, 0
        self._memory = PeakMemory()
        self._ended = False
        self._woken = threading.Event()
        self._thread: threading.Thread | None = None

    def steer(self, steer: Steer) -> None:
        self._setting, self._is_paused = steer.setting, steer.paused
        self._suspension.wanted = steer.move, steer.away, steer.asleep
        self._share.wanted = steer.energy_part, steer.partner
        self._woken.set()

    def prepare(self) -> None:
        """Just before the command starts: set its first limit, and take the first reading."""
        self._apply_setting()
        self._take(running=False)

    def start(self, output: Output, publish: Callable[[Sample], None]) -> None:
        self._thread = threading.Thread(target=self._watch, args=(output, publish), daemon=True)
        self._thread.start()

    def finish(self) -> Usage:
        """The totals, once the job's processes are gone. It puts the limit found back."""
        self._ended = True
        self._woken.set()
        if self._thread:
            self._thread.join()
        self._take(running=False)
        self._limit.release()
        self.strays.release()
        return self._usage()

    def _watch(self, output: Output, publish: Callable[[Sample], None]) -> None:
        sample_at_s = _next_sample_s()
        while not self._ended:
            if self._woken.wait(sample_at_s - time.monotonic()):
                self._woken.clear()
                if self._share.is_due and not self._ended:
                    self._take(running=True)
            else:
                sample_at_s = _next_sample_s()
                self.progress = output.progress.latest()  # First, so it is never after its sample.
                # Watts over a few seconds need joules that are as of the sample's own time.
                at_s = self._take(running=True, fresh=bool(self._gpus))
                self._note_activity(at_s, output.fed_at_s)
                publish(replace(self._sample(at_s), metrics=output.log.metrics(output.fed_at_s)))
            self._apply_setting()
            if self._suspension.is_due and not self._ended:
                self._limit.release()
                self._suspension.step(self._read_cards, self._memory.taken_bytes)
                self._activity.restart()
                publish(self._sample(self._take(running=True)))

    def _apply_setting(self) -> None:
        is_absent = self._suspension.is_away or self._suspension.is_due
        self._limit.wanted = FOUND if is_absent else self._setting
        self._limit.apply()

    def _note_activity(self, at_s: float, output_at_s: float) -> None:
        self._suspension.look_for_visitors()
        if self._suspension.is_away or self._is_paused:
            self._activity.restart()
        else:
            self._activity.add(at_s, self._cards, *self._used, self.progress, output_at_s)

    def _read_cards(self) -> list[GpuReading]:
        self._take(running=False)
        return self._cards

    def _take(self, running: bool, fresh: bool = True) -> float:
        """Returns when the meter was read."""
        reading, at_s = self._meter.read(fresh, _METER_TIMEOUT_S), self._clock.now_s()
        cpu_s, pids = self._used = self._enclosure.usage()
        self._tally.add(reading, cpu_s)
        self._cards = [gpu for gpu in (reading.gpus if reading else ()) if gpu.id in self._gpus]
        gpus = [] if self._suspension.is_away else self._cards
        if reading:
            self.strays.add(reading, pids)
        self._share.add(self.strays.without_visitors(self._tally.energy), self._suspension.has_card)
        for gpu in gpus if running and self._share.is_alone else ():
            if gpu.occupancy:  # It is 0 while the job loads its data.
                self._occupancy_sum += gpu.occupancy
                self._occupancy_count += 1
        self._memory.add(gpus, pids)
        self._limit.watch_clocks(self._cards)
        self.uses_gpu = any(self._is_used_by(pids, gpu) for gpu in gpus + self.strays.visiting)
        if running and self._limit.wanted != FOUND:
            self._limit.yield_to_outsiders(gpus, pids)
        return at_s

    def _is_used_by(self, pids: set[int], gpu: GpuReading) -> bool:
        """Where its processes cannot be seen, as in a container, a job alone on it is the user."""
        seen = {each.pid for each in gpu.processes or () if each.name}
        is_ours = bool(seen & pids) if seen else self._share.is_alone
        return is_ours and (gpu.utilization or 0.0) >= BUSY_UTILIZATION

    def _sample(self, at_s: float) -> Sample:
        seconds, step_s = at_s - self._clock.began_at_s, self._clock.step_s()
        limit = self._limit
        sample = Sample(at_s, self._usage(), self.progress, limit.fault, seconds, step_s)
        activity, presence = self._activity.activity, self._suspension.presence
        sample = replace(sample, activity=activity, presence=presence)
        sample = replace(sample, clock_mhz=limit.clock_mhz, clock_fault=limit.clock_fault)
        return sample.at(limit.setting)

    def _usage(self) -> Usage:
        occupancy = self._occupancy_sum / self._occupancy_count if self._occupancy_count else None
        strays = self.strays
        energy = strays.with_visits(self._share.own(strays.without_visitors(self._tally.energy)))
        usage = Usage(energy, self._tally.cpu_s, self._memory.peak_bytes, occupancy)
        return self._activity.add_idle(replace(usage, strays=strays.visited))


def _next_sample_s() -> float:
    """A node's jobs all ask at the same instants, so that one reading of its cards serves many."""
    return (round(time.monotonic() / _INTERVAL_S) + 1) * _INTERVAL_S
