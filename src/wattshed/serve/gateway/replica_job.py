"""One managed replica: what the queue says of its job, and the orders that bring it to its goal."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from time import monotonic

from wattshed.model.measurements.energy import known_sum, weakest
from wattshed.model.units import format_duration
from wattshed.model.views import DeviceView, JobView, ServiceView
from wattshed.serve.addresses import parse_listen
from wattshed.serve.gateway.dispatch import Dispatcher
from wattshed.serve.gateway.endpoint import Endpoint
from wattshed.serve.gateway.groups import Group
from wattshed.serve.gateway.service_file import Listed, Managed
from wattshed.serve.gateway.service_jobs import ServiceJobs
from wattshed.serve.routing.clock import ClockControl
from wattshed.serve.routing.models import Instance, Model

_LOG_WAITING_AFTER_S = 3.0
_METER_EVERY_S = 0.9
_REPEAT_CEILING_S = 10.0  # The queue lets one lapse after 30 s.
_LEAST_WAKE_TIMEOUT_S = 60.0


@dataclass(eq=False)
class ManagedModel:
    """One [[managed]] table."""

    table: Managed
    job_group: str
    group: Group
    model: Model
    failures: int = 0
    can_sleep: bool = True  # until a try has failed

    @property
    def label(self) -> str:
        """To go after the word "replica"."""
        return f" of {self.table.models[0]}" if self.table.models else ""


class ReplicaJob:
    """`on_failure` is told why, when the job is given up."""

    def __init__(
        self,
        id: int,
        owner: ManagedModel,
        instance: Instance,
        dispatcher: Dispatcher,
        on_failure: Callable[[ManagedModel, str], None],
    ) -> None:
        self.id, self.owner, self.instance = id, owner, instance
        self.energy_j = 0.0
        self.is_cancelled = False
        self._dispatcher, self._on_failure = dispatcher, on_failure
        self._log = dispatcher.log
        self._endpoint: Endpoint | None = None
        self.is_suspended = self._is_released = self._is_leaving = self._logged_waiting = False
        self._sleeps_by_itself = False
        self._call: asyncio.Task[str | None] | None = None  # of /sleep or /wake_up
        self._clock: ClockControl | None = None
        self._ceiling: tuple[int | None, float] = None, 0.0  # as last asked for, and when
        self._metered_at_s = 0.0

    def follow(self, view: ServiceView, devices: Mapping[str, DeviceView], now_s: float) -> None:
        job, instance = view["job"], self.instance
        instance.model.device_count = view["device_count"]
        instance.model.usable = frozenset(view["usable_devices"])
        instance.devices = tuple(job["devices"] or ())
        own = [devices[each] for each in instance.devices if each in devices]
        was_suspended, self.is_suspended = self.is_suspended, job["state"] == "suspended"
        if self.is_suspended or job["state"] in ("queued", "held"):
            self.disconnect()
            self._follow_absence(was_suspended, now_s)
            if view["is_in_the_way"] and instance.goal == "sleep":
                self._log(f"job {self.id} is stopped, since a waiting job needs its memory.")
                instance.goal = "stop"
            return
        self._is_released = False
        if instance.phase == "asleep" and instance.goal == "sleep":  # It was released by hand.
            instance.goal = "serve"
        if self._is_leaving and not view["is_moving"] and instance.goal == "sleep":
            self._cannot_sleep(view["suspend_fault"] or "the queue declined")
        if self._is_leaving or self.is_cancelled:
            return
        if self._endpoint is not None or not view["is_moving"]:
            self._connect(job["address"], own)
        if self._endpoint is not None and self._endpoint.health == "ready":
            self._follow_ready(self._endpoint, view, own, now_s)
        elif instance.goal != "sleep":
            self._follow_unready(now_s)

    def count_energy(self, job: JobView) -> None:
        if job["energy_j"] and job["energy_j"] > self.energy_j:
            source = weakest((job["energy_source"]["gpu"], job["energy_source"]["cpu"]))
            self._dispatcher.totals.add_energy(job["energy_j"] - self.energy_j, source)
            self.energy_j = job["energy_j"]

    def disconnect(self) -> None:
        if self._call is not None:
            self._call.cancel()
        if self._endpoint is not None:
            self._dispatcher.remove(self._endpoint)
        self._endpoint = self._call = self._clock = self.instance.replica = None
        self.instance.is_pinned = False

    def follow_goal(self) -> None:
        """At once, so that no request reaches one that is to leave."""
        draining = self.instance.goal != "serve"
        if self._endpoint is not None and self._endpoint.draining != draining:
            self._endpoint.set_draining(draining)

    async def act(self, queue: ServiceJobs) -> None:
        goal, endpoint = self.instance.goal, self._endpoint
        if goal == "serve":
            await self._serve(queue)
        elif self.is_cancelled or (endpoint is not None and endpoint.exchanges):
            return
        elif goal == "stop":
            self.instance.is_committed = True
            self.disconnect()
            await asyncio.to_thread(queue.order, "cancel", self.id)
            self.is_cancelled = True
        elif not (self.is_suspended or self._is_leaving):
            await self._sleep(queue)

    async def _serve(self, queue: ServiceJobs) -> None:
        endpoint = self._endpoint
        if self.is_suspended and not self._is_released:
            await asyncio.to_thread(queue.order, "release", self.id)
            self._is_released = True
            self._log(f"job {self.id} is to wake.")
        elif endpoint is not None and endpoint.is_asleep and self._call is None:
            self._call = asyncio.create_task(endpoint.set_asleep(False))
        elif self._call is not None and self._call.done():
            if fault := self._call.result():
                self._give_up(f"job {self.id} did not wake: {fault}.")
            self._call = None
        wanted_mhz, now_s = self._clock.ceiling_mhz if self._clock else None, monotonic()
        asked_mhz, asked_at_s = self._ceiling
        if wanted_mhz != asked_mhz or (wanted_mhz and now_s > asked_at_s + _REPEAT_CEILING_S):
            await asyncio.to_thread(queue.order, "ceiling", self.id, clock_mhz=wanted_mhz)
            self._ceiling = wanted_mhz, now_s

    async def _sleep(self, queue: ServiceJobs) -> None:
        """It has drained, which matters: vLLM aborts whatever it has in flight."""
        self.instance.is_committed = True
        if self._sleeps_by_itself and self._endpoint is not None:
            self._call = self._call or asyncio.create_task(self._endpoint.set_asleep(True))
            if not self._call.done():
                return
            if fault := self._call.result():
                self._cannot_sleep(fault)
                return
        self.disconnect()
        self._is_leaving = True
        await asyncio.to_thread(queue.order, "sleep", self.id, by_itself=self._sleeps_by_itself)

    def _cannot_sleep(self, why: str) -> None:
        self._log(f"job {self.id} cannot sleep, and is stopped: {why}.")
        self.instance.goal = "stop"
        # Beside other sleepers there may be no room for one more, which is no fault of its own.
        self.owner.can_sleep &= "is still taken" in why

    def _follow_absence(self, was_suspended: bool, now_s: float) -> None:
        instance, self._is_leaving = self.instance, False
        if self.is_suspended and not was_suspended:
            instance.enter("asleep", now_s)
            self._log(f"job {self.id} is asleep, and its devices are free.")
        elif not self.is_suspended:
            instance.has_slept = False
            instance.enter("queued", now_s)
        is_late = instance.is_blocked and now_s > instance.since_s + _LOG_WAITING_AFTER_S
        if is_late and not self._logged_waiting:
            self._log(f"job {self.id} is queued. See: wattshed explain {self.id}")
        self._logged_waiting = is_late

    def _connect(self, where: str | None, devices: list[DeviceView]) -> None:
        address = parse_listen(where) if where else None
        if self._endpoint is not None and self._endpoint.address != address:
            self.disconnect()
        if self._endpoint is None and address is not None and self.instance.goal == "serve":
            types = tuple(sorted(device["type"] for device in devices))
            metered = bool(devices) and all(each["power_w"] is not None for each in devices)
            self._endpoint = self._dispatcher.add(
                f"job {self.id}",
                Listed(address, api_key=self.owner.table.api_key),
                types,
                metered,
                self.owner.group,
                self.owner.job_group,
            )
            self._endpoint.has_meter = True
            self.instance.replica = self._endpoint.replica

    def _follow_ready(
        self, endpoint: Endpoint, view: ServiceView, devices: list[DeviceView], now_s: float
    ) -> None:
        instance, replica = self.instance, endpoint.replica
        if instance.called_at_s is not None:
            self.owner.failures = 0
        instance.enter("ready", now_s)
        instance.is_wanted = view["is_wanted"]
        instance.is_pinned = any(each.request.switched for each in endpoint.exchanges)
        if not instance.is_committed:
            self._sleeps_by_itself = endpoint.offers_sleep and not view["sleep_refusal"]
            can_leave = self._sleeps_by_itself or view["can_suspend"]
            instance.can_sleep = can_leave and self.owner.can_sleep
            if endpoint.offers_sleep and not can_leave and instance.model.sleep_timeout_s:
                message = f"job {self.id} will not sleep: {view['sleep_refusal']}."
                self._dispatcher.log_rarely(message, inf)
        if replica.keeps_failing and not endpoint.is_overloaded and instance.goal == "serve":
            self._give_up(f"job {self.id} fails every request. See: wattshed logs {self.id}")
        elif now_s >= self._metered_at_s + _METER_EVERY_S:
            self._metered_at_s = now_s
            endpoint.power_w = known_sum(each["power_w"] for each in devices)
            endpoint.ceiling_mhz = view["job"]["clock_ceiling_mhz"]
            if endpoint.power_w is not None:
                replica.saw_power(now_s, endpoint.power_w)
            if slo := self._dispatcher.service.slo:
                self._clock = self._clock or ClockControl(replica, slo, now_s)
                self._clock.review(now_s, view["clocks_mhz"], bool(self.owner.group.waiting))

    def _follow_unready(self, now_s: float) -> None:
        instance, timeout_s = self.instance, self.owner.table.startup_timeout_s
        instance.enter("starting", now_s)
        self._clock = None
        if instance.has_slept and instance.called_at_s is not None:
            timeout_s = min(timeout_s, max(instance.model.start_s, _LEAST_WAKE_TIMEOUT_S))
        if now_s > instance.since_s + timeout_s and instance.goal == "serve":
            self._give_up(f"job {self.id} was not ready in {format_duration(timeout_s)}.")

    def _give_up(self, message: str) -> None:
        self.instance.goal, self.instance.is_committed = "stop", True
        self.disconnect()
        self._on_failure(self.owner, message)
