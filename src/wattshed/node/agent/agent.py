"""A node as `control` knows it: instructions in, events out."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from wattshed.config.home import Home
from wattshed.config.settings import Settings
from wattshed.control import events
from wattshed.control.instructions import (
    Adjust,
    Forget,
    NodeInstruction,
    RunHook,
    SendSignal,
    Start,
    Stop,
)
from wattshed.hardware import claims
from wattshed.host.files import write_atomically
from wattshed.host.log_file import Piece
from wattshed.metering import spool
from wattshed.metering.link import MeterLink
from wattshed.model.errors import WattshedError
from wattshed.model.jobs.attempt import AttemptKey
from wattshed.model.machines.device import Node
from wattshed.model.measurements.readings import GpuReading, Reading
from wattshed.node.agent.allocation import find_allocation
from wattshed.node.agent.inventory import describe_node, is_controlled
from wattshed.node.agent.limits import as_numbered_inside, hook_limits, job_limits
from wattshed.node.agent.logs import LogQuery, LogStore
from wattshed.node.agent.orders import hook_order, job_order
from wattshed.node.agent.power import PowerSurvey
from wattshed.node.agent.supervisors import Launcher, SupervisorLink
from wattshed.node.containers import kill_containers, may_have_containers
from wattshed.node.enclosure.scope import Scope
from wattshed.node.folder import folder_of, keys_in
from wattshed.node.messages import Claim, Deliver, Halt, Order, Owner, Report, Steer

_FIRST_READING_TIMEOUT_S = 60.0
_METER_TIMEOUT_S = 15.0
# For each user. Cancelling a sweep ends all of its jobs at once, and each may have an --on-end.
_HOOKS_AT_ONCE = 8


class NodeLink(Protocol):
    """This machine, or one at the far end of a wire.

    Its events go to the function that it was made with. A call may raise `WattshedError`.
    """

    name: str
    home: Home
    reading: Reading

    @property
    def power_faults(self) -> Mapping[str, str | None]:
        """By GPU: why the queue may not set its limit, or None where it may."""

    def configure(self, settings: Settings) -> None: ...

    def carry_out(self, instruction: NodeInstruction, environment: Mapping[str, str]) -> None: ...

    async def read_log(self, query: LogQuery) -> Piece | None: ...

    def prune_logs(self, jobs: Sequence[int]) -> None: ...

    async def take_spans(self, open_too: bool) -> spool.Batch:
        """They come again until they are dropped."""

    def drop_spans(self, batch: spool.Batch) -> None: ...


class Agent:
    """The `NodeLink` to this machine. Every instruction is keyed by attempt, and may come twice."""

    reading: Reading

    def __init__(
        self,
        name: str,
        home: Home,
        settings: Settings,
        emit: Callable[[events.Event], None],
        address: str = "127.0.0.1",
    ) -> None:
        self.address = address
        self.name = name
        self.settings = settings
        self.power = PowerSurvey()
        self.allocation = find_allocation(home.allocation)
        self.scope = Scope(home.system)
        self.home = home
        self._emit = emit
        self._meter = MeterLink(home.meter)
        self._meter_turn = asyncio.Lock()
        self._logs = LogStore(home)
        self._launcher = Launcher()
        # By owner and program, so that notices to a dead address hold up no --on-end.
        self._hook_turns: dict[tuple[Owner | None, str], asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, _HOOKS_AT_ONCE)
        )
        self._links: dict[AttemptKey, SupervisorLink] = {}
        self._claims: dict[AttemptKey, ExitStack] = {}
        self._queue = claims.queue_number(home.path)
        self._tasks: set[asyncio.Task[None]] = set()
        self._node: Node | None = None

    async def join(self) -> None:
        await self._keep_scope()
        await self.power.restore_orphans()
        reading = await asyncio.to_thread(self._meter.read, True, _FIRST_READING_TIMEOUT_S)
        if reading is None:
            raise WattshedError(f"the meter did not start. See {self.home.meter}/meter.log.")
        self.reading = reading
        await self.check_power()
        self._node = self._describe()
        self._emit(events.NodeJoined(time.time(), self._node, tuple(keys_in(self.home.attempts))))

    async def refresh(self, fresh: bool = False) -> None:
        """Look at the devices again, and report any change."""
        async with self._meter_turn:
            reading = await asyncio.to_thread(self._meter.read, fresh, _METER_TIMEOUT_S)
        self.reading = reading or self.reading
        await self._launcher.check()
        await self._keep_scope()
        self._publish()

    async def check_power(self, again: bool = False) -> None:
        """Where the owner allows power control, find out on which cards it works."""
        if self.settings.power.control:
            ours = {device.id for device in self._describe().devices if not device.obstacle}
            gpus = [gpu for gpu in self._controlled() if gpu.id in ours]
            await self.power.check_permission(gpus, again)

    def _controlled(self) -> list[GpuReading]:
        return [gpu for gpu in self.reading.gpus if is_controlled(gpu, self.settings, self.name)]

    async def check_install(self) -> None:
        await self._launcher.check(thoroughly=True)

    @property
    def power_faults(self) -> Mapping[str, str | None]:
        faults = self.power.faults
        return {gpu.id: faults[gpu.id] for gpu in self._controlled() if gpu.id in faults}

    @property
    def attempts(self) -> int:
        return sum(not key.hook for key in self._links)

    def configure(self, settings: Settings) -> None:
        self.settings = settings

    def carry_out(self, instruction: NodeInstruction, environment: Mapping[str, str]) -> None:
        home, settings, key = self.home, self.settings, instruction.key
        match instruction:
            case Start():
                devices, gpus = instruction.devices, self.reading.gpus
                limits = job_limits(self.scope.delegation, instruction.job, devices, gpus)
                inside = as_numbered_inside(limits, devices, gpus)
                order = job_order(home, settings, instruction, environment, inside)
                order = replace(order, limits=limits)
                self._link(key).order = self.allocation.bound(order) if self.allocation else order
                self._claim(key, order)
            case RunHook():
                limits = hook_limits(self.scope.delegation, self.reading.gpus)
                order = hook_order(home, settings, instruction, environment)
                self._link(key).order = replace(order, limits=limits)
            case Adjust() if key in self._links:
                self._links[key].send(self._steer(instruction))
            case Stop():
                self._link(key).send(Halt(instruction.reason))
                if instruction.force:
                    self._link(key).kill()
            case SendSignal() if key in self._links:
                self._links[key].send_once(Deliver(instruction.signal))
            case Forget():
                discard = folder_of(home.attempts, key).discard
                asyncio.get_running_loop().run_in_executor(None, discard)

    def store_code(self, name: str, archive: bytes) -> None:
        """On a member, which keeps only this and what its attempts use. The head has it all."""
        orders = filter(None, (each.order for each in self._links.values()))
        used = {order.code.archive.rpartition("/")[2] for order in orders if order.code}
        with suppress(OSError):  # The job then fails to start, and says why.
            for unused in set(os.listdir(self.home.code)) - used:
                os.unlink(os.path.join(self.home.code, unused))
            write_atomically(os.path.join(self.home.code, name), archive, durable=False)

    async def read_log(self, query: LogQuery) -> Piece | None:
        return await self._logs.read(query)

    def prune_logs(self, jobs: Sequence[int]) -> None:
        self._logs.prune(jobs)

    async def take_spans(self, open_too: bool) -> spool.Batch:
        if open_too:
            await self.refresh(fresh=True)
        return spool.take(self.home.meter, open_until=self.reading if open_too else None)

    def drop_spans(self, batch: spool.Batch) -> None:
        spool.drop(batch)

    async def kill_attempts(self) -> list[int]:
        """End all that runs here, as stale. Returns the ids of the jobs that were running."""
        await self.join()
        attempts = self.home.attempts
        keys = [key for key in keys_in(attempts) if not folder_of(attempts, key).exit_record()]
        for key in keys:
            self._link(key).send(Halt("stale"))
        await asyncio.gather(*self._tasks, return_exceptions=True)
        return sorted(key.job for key in keys if not key.hook)

    def detach(self) -> None:
        """The supervisors run on, at their ceilings, until the next `join`."""
        for task in self._tasks:
            task.cancel()
        self._links.clear()
        while self._claims:
            self._claims.popitem()[1].close()
        self._launcher.close()

    def close(self) -> None:
        self.detach()
        self._meter.close()
        self.scope.close()

    async def _keep_scope(self) -> None:
        if self.scope.is_due():
            await asyncio.to_thread(self.scope.open)

    def _claim(self, key: AttemptKey, order: Order) -> None:
        """The supervisor's claim decides. Ours covers the time before it starts, or if it dies."""
        if order.gpus and order.claimant and key not in self._claims:
            with suppress(claims.TakenError):
                self._claims[key] = claims.take(order.claimant, order.gpus)

    def _steer(self, adjust: Adjust) -> Steer:
        partner = folder_of(self.home.attempts, adjust.partner).path if adjust.partner else None
        shared = {name: getattr(adjust, name) for name in Steer.__struct_fields__}
        return replace(Steer(**shared), partner=partner)

    def _link(self, key: AttemptKey) -> SupervisorLink:
        if key not in self._links:
            folder = folder_of(self.home.attempts, key)
            report = partial(self._reported, key)
            self._links[key] = SupervisorLink(folder, self._launcher, report, key.hook)
            task = asyncio.create_task(self._follow(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return self._links[key]

    async def _follow(self, key: AttemptKey) -> None:
        order = self._links[key].order
        turns = self._hook_turns[order.owner, order.command[0]] if key.hook and order else None
        async with turns or nullcontext():
            record = await self._links[key].follow()
        # A forced stop may have killed the supervisor's own try.
        if may_have_containers(folder := folder_of(self.home.attempts, key)):
            await asyncio.to_thread(kill_containers, folder)
        if record.outcome.cause == "lost":
            await self.power.restore_orphans()
        if self.reading.gpus:
            # Something may still be on its GPUs, such as a container that it started under sudo.
            await self.refresh(fresh=True)
        await self._launcher.check()  # Before the next job is given its devices.
        del self._links[key]
        self._claims.pop(key, ExitStack()).close()
        self._publish()
        self._emit(
            events.Exited(
                time.time(), self.name, key, record.outcome, record.usage, record.progress
            )
        )

    def _reported(self, key: AttemptKey, report: Report) -> None:
        if isinstance(report, Claim):
            self._emit(
                events.Started(
                    time.time(), self.name, key, report.git, report.port, report.is_copied
                )
            )
        else:
            presence = report.sample.presence
            self._links[key].is_away = bool(presence and presence.is_away)
            self._emit(events.Sampled(time.time(), self.name, key, report.sample))

    def _describe(self) -> Node:
        orders = (each.order for each in self._links.values() if not each.is_away)
        held = {gpu for order in orders if order for gpu in order.gpus}
        self.power.observe(self.reading, held)
        node = describe_node(
            self.home,
            self.name,
            self.address,
            self.reading,
            self.settings,
            held,
            self.power,
            self._queue,
        )
        if self.allocation:
            node = self.allocation.narrow(node, self.reading)
        if fault := self._launcher.fault:
            return replace(node, devices=tuple(replace(d, obstacle=fault) for d in node.devices))
        return node

    def _publish(self) -> None:
        if (node := self._describe()) != self._node:
            self._node = node
            self._emit(events.NodeChanged(time.time(), node))
