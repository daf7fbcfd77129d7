"""Everything that the queue knows, and what is on each device.

Only this class writes its fields. Others see them through properties and read-only types.
"""

import dataclasses
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Final

from msgspec.structs import replace

from wattshed.control.events import Configured
from wattshed.control.instructions import Instruction, Replan, Save
from wattshed.control.notices import Notices
from wattshed.control.running.record import Running
from wattshed.control.sick_cards import Suspects
from wattshed.control.state.demands import Demands
from wattshed.control.state.fair_share import FairShare
from wattshed.control.state.fleet import Fleet
from wattshed.control.state.jobs import Jobs
from wattshed.control.state.watts_queue import WattsQueue
from wattshed.estimation.estimator import Estimator
from wattshed.model.jobs.job import Job, State
from wattshed.model.jobs.reservation import Reservation
from wattshed.model.jobs.users import account_of
from wattshed.model.machines.cluster import Cluster
from wattshed.model.machines.device import Device
from wattshed.model.plan import Arrival, Holding, Plan

_ARRIVALS_KEPT = 400


class QueueState:
    def __init__(self, estimator: Estimator) -> None:
        self._defaults = Configured(0.0, "balanced", 0.1)
        self._fleet = Fleet()
        self._plan = Plan()
        self._reservations: tuple[Reservation, ...] = ()
        # How many of their starts and ends had passed at the last event.
        self._reservation_marks = 0
        self._running: dict[int, Running] = {}
        self._suspended: dict[int, Running] = {}
        self._holder: dict[str, int] = {}
        self._running_in_group: Counter[tuple[str, str | None]] = Counter()
        self._arrivals: deque[Arrival] = deque(maxlen=_ARRIVALS_KEPT)
        self._changes = self._news = 0
        self._instructions: list[Instruction] = []

        self.estimator: Final = estimator
        self.jobs: Final = Jobs()
        self.demands: Final = Demands(self.jobs, estimator, lambda: (self.defaults, self.cluster))
        self.fair_share: Final = FairShare(lambda: self.defaults)
        self.suspects: Final = Suspects()
        self.watts_queue: Final = WattsQueue()
        self.notices: Final = Notices()
        self.running: Final[Mapping[int, Running]] = self._running
        # The records of attempts that are alive, but off their devices.
        self.suspended: Final[Mapping[int, Running]] = self._suspended
        # Of two jobs that share a device, the holder is the first.
        self.holder: Final[Mapping[str, int]] = self._holder
        self.running_in_group: Final[Mapping[tuple[str, str | None], int]] = self._running_in_group
        self.arrivals: Final[Sequence[Arrival]] = self._arrivals

    @property
    def defaults(self) -> Configured:
        return self._defaults

    @property
    def fleet(self) -> Fleet:
        return self._fleet

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def reservations(self) -> tuple[Reservation, ...]:
        """By their starts, and with those that are over until the set next changes."""
        return self._reservations

    @property
    def changes(self) -> int:
        """It rises with each event that changed a job or gave an instruction."""
        return self._changes

    @property
    def cluster(self) -> Cluster:
        return self.fleet.cluster

    @property
    def usable(self) -> Cluster:
        return self.fleet.usable

    @property
    def revision(self) -> int:
        """It rises whenever anything happens other than jobs starting and ending."""
        return self._news + self.jobs.readied + self.estimator.revision

    def open_to(self, job: Job) -> Cluster:
        """A drained device takes no new job, but takes back one that is suspended."""
        return self.fleet.undrained if job.state == "suspended" else self.usable

    def state_of(self, job: Job) -> State:
        """A job is unreachable for as long as one of its nodes is. That is never stored."""
        attempt = job.live_attempt if self.fleet.lost else None
        lost = attempt and any(share.node in self.fleet.lost for share in attempt.live_shares)
        return "unreachable" if lost else job.state

    def time_limit_s(self, job: Job, stretch: float) -> float | None:
        """A job's own --max-slowdown stretches it no further past the longest than the queue's."""
        limit_s, defaults = job.spec.time_limit_s, self.defaults
        if limit_s and (longest_s := defaults.quotas.of(job.user).max_time_limit_s):
            return min(limit_s * stretch, max(limit_s, longest_s * (1 + defaults.max_slowdown)))
        return limit_s and limit_s * stretch

    def records(self) -> Iterable[Running]:
        """Of every live attempt."""
        return chain(self.running.values(), self.suspended.values())

    def record(self, job: int) -> Running | None:
        return self.running.get(job) or self.suspended.get(job)

    def parked_bytes(self, node: str) -> int:
        """The host memory of the node's suspended jobs, and of those on their way."""
        return sum(
            each.attempt.parked_bytes + (each.job.state == "suspended") * each.job.needs.mem_bytes
            for each in self.records()
            if not each.is_back and each.attempt.node == node
        )

    def sleepers_on(self, devices: tuple[str, ...]) -> list[Job]:
        """The sleeping services that keep memory on any of these."""
        return [
            each.job
            for each in self.suspended.values()
            if each.attempt.kept_bytes and any(id in devices for id in each.attempt.devices)
        ]

    def less_sleepers(self, cluster: Cluster) -> Cluster:
        """Each card's memory is less what sleeping services keep there."""
        kept: Counter[str] = Counter()
        for attempt in (each.attempt for each in self.suspended.values()):
            if attempt.kept_bytes:
                kept.update(dict.fromkeys(attempt.devices, attempt.kept_bytes))

        def less(each: Device) -> Device:
            return replace(
                each, memory_bytes=each.memory_bytes and each.memory_bytes - kept[each.id]
            )

        nodes = (replace(n, devices=tuple(map(less, n.devices))) for n in cluster.nodes.values())
        return Cluster(nodes) if kept else cluster

    def jobs_at(self, node: str) -> list[Job]:
        """Those that have processes on the node."""
        return [
            each.job
            for each in self.records()
            if any(share.node == node for share in each.attempt.live_shares)
        ]

    def jobs_on(self, device: str) -> list[int]:
        if (holder := self.holder.get(device)) is None:
            return []
        return [holder, *filter(None, [self.beside(holder)])]

    def beside(self, job: int) -> int | None:
        running = self.running.get(job)
        return running.partner.job.id if running and running.partner else None

    def holding(self, job: int) -> Holding:
        running = self.running[job]
        holding = running.holding()
        if (partner := running.partner) is None:
            return holding
        end_s = holding.end_s
        if not running.pace.share_speed:  # It goes on when its partner has ended.
            resumes_s = partner.holding().end_s
            end_s = end_s + resumes_s - holding.at_s if end_s and resumes_s else None
        return replace(holding, beside=partner.job.id, end_s=end_s)

    def new_record(self, job: Job) -> Running:
        earlier = partial(self.estimator.marks, job, job.attempts[-1].device_types[0])
        return Running(job, partial(self.demands.of, job), earlier, self.estimator.steps(job))

    def occupy(self, job: Job) -> Running:
        """Begin a stay of the job's attempt on its devices."""
        attempt = job.attempts[-1]
        self._suspended.pop(job.id, None)
        self._running[job.id] = running = self.new_record(job)
        for device in attempt.devices:
            if (holder := self._holder.setdefault(device, job.id)) != job.id:
                running.partner, self.running[holder].partner = self.running[holder], running
        self._running_in_group[job.user, job.spec.group] += 1
        self.fair_share.held[account_of(job.user, job.needs)] += len(attempt.devices)
        return running

    def vacate(self, running: Running, at_s: float) -> None:
        """End that stay, and charge its user for it."""
        job, attempt = running.job, running.attempt
        del self._running[job.id]
        for device in attempt.devices:
            del self._holder[device]
        if partner := running.partner:
            partner.partner, self._holder[attempt.devices[0]] = None, partner.job.id
        self._running_in_group[job.user, job.spec.group] -= 1
        account, count = account_of(job.user, job.needs), len(attempt.devices)
        self.fair_share.held[account] -= count
        self.fair_share.charge(account, count * attempt.leave(at_s).seconds(at_s))

    def park(self, record: Running) -> None:
        """Its attempt is alive, and off its devices."""
        self._suspended[record.job.id] = record

    def drop_parked(self, job: int) -> bool:
        """Whether it was parked."""
        return self._suspended.pop(job, None) is not None

    def configure(self, defaults: Configured) -> None:
        self._defaults = defaults
        self.replan(afresh=True)

    def reserve(self, reservations: Iterable[Reservation]) -> None:
        self._reservations = tuple(sorted(reservations, key=lambda each: each.from_s))
        self.replan(afresh=True)

    def pass_time(self, now_s: float) -> None:
        """Plan again if a job may now begin, or a reservation has begun or ended."""
        if self.jobs.pass_time(now_s):
            self.replan()
        marks = sum((now_s >= each.from_s) + (now_s >= each.until_s) for each in self.reservations)
        if marks != self._reservation_marks:
            self._reservation_marks = marks
            self.replan(afresh=True)

    def note_arrival(self, arrival: Arrival) -> None:
        self._arrivals.append(arrival)

    def adopt(self, plan: Plan) -> None:
        self._plan = plan

    def change_fleet(self, **changes: Any) -> None:
        self._fleet = dataclasses.replace(self.fleet, **changes)
        self.replan(afresh=True)

    def replan(self, afresh: bool = False) -> None:
        """`afresh` says that the last search's choices may no longer be good ones."""
        self._news += afresh
        self.emit(Replan())

    def emit(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)

    def take_instructions(self) -> list[Instruction]:
        """At the end of an event. Each job that it changed is saved first, as it now stands."""
        instructions = [*map(Save, self.jobs.take_changed()), *self._instructions]
        self._instructions = []
        self._changes += bool(instructions)
        return instructions
