"""Replicas that are jobs: started when traffic calls for them, then put to sleep or stopped."""

import asyncio
from collections.abc import Sequence
from functools import partial
from time import monotonic

from wattshed.model.errors import WattshedError
from wattshed.model.text import counted
from wattshed.model.units import format_duration
from wattshed.model.views import JobView
from wattshed.serve.gateway.dispatch import Dispatcher
from wattshed.serve.gateway.learned import StartTimes
from wattshed.serve.gateway.replica_job import ManagedModel, ReplicaJob
from wattshed.serve.gateway.service_file import Managed
from wattshed.serve.gateway.service_jobs import ServiceJobs
from wattshed.serve.http import sleep_unless
from wattshed.serve.routing.models import Instance, Model
from wattshed.serve.routing.turns import CHANGING_PERIOD_S, PERIOD_S, Turns

_LONGEST_BACKOFF_S = 60.0
_FAILURES_BEFORE_REFUSING = 2


class ManagedReplicas:
    """One task alone starts and stops jobs, so however many requests wake it, one job starts."""

    def __init__(self, dispatcher: Dispatcher, tables: Sequence[Managed]) -> None:
        self._dispatcher = dispatcher
        self._log = dispatcher.log
        self._queue = ServiceJobs(dispatcher.service.path, tables)
        self.models = list(map(self._manage, tables, self._queue.groups))
        self._turns = Turns([each.model for each in self.models])
        self._jobs: dict[int, ReplicaJob] = {}
        self._woken = asyncio.Event()
        self._must_adopt = True  # whether the queue may hold jobs of ours that we do not know
        self._has_run = False

    async def prepare(self) -> None:
        await asyncio.to_thread(self._queue.check)

    async def run(self, stop: asyncio.Event) -> None:
        self._has_run = True
        while not stop.is_set():
            self._woken.clear()
            try:
                self._decide(await self._poll())
                await self._act()
            except (WattshedError, OSError) as error:
                self._must_adopt = True
                self._log(f"the queue: {error}")
                for each in self.models:
                    self._back_off(each)
                await asyncio.sleep(PERIOD_S)
            changing = any(each.instance.is_changing for each in self._jobs.values())
            await sleep_unless(self._woken, CHANGING_PERIOD_S if changing else PERIOD_S)

    async def close(self, hurry: asyncio.Event) -> None:
        """Cancel every job, and unless in a hurry wait for them to end."""
        if self._jobs:
            self._log(f"stopping {counted(len(self._jobs), 'replica')}.")
        try:
            while self._has_run and (ids := await asyncio.to_thread(self._queue.cancel_all)):
                if hurry.is_set():
                    self._log(f"job {ids[0]} is cancelled, and has yet to end.")
                    break
                await asyncio.sleep(CHANGING_PERIOD_S)
        finally:
            self._queue.close()

    def _manage(self, table: Managed, job_group: str) -> ManagedModel:
        group = self._dispatcher.groups.add_managed(table.models)
        timeouts_s = table.warm_s, table.sleep_timeout_s
        model = Model(group.router, group.waiting, table.least, table.most, *timeouts_s)
        if known := self._dispatcher.learned.returns.get(job_group):
            model.start_s = model.scaler.startup_s = known.start_s
            model.wake_s = known.wake_s
        group.on_no_replica = partial(self._wake, model)
        return ManagedModel(table, job_group, group, model)

    def _wake(self, model: Model) -> None:
        if model.call(monotonic()):
            self._woken.set()

    async def _poll(self) -> list[str]:
        """Returns the devices that are free."""
        if self._must_adopt:
            await self._adopt()
        if not self._jobs:
            return []
        views, devices = await asyncio.to_thread(self._queue.look, list(self._jobs))
        now_s, by_id = monotonic(), {device["id"]: device for device in devices}
        for view in views:
            job = self._jobs[view["job"]["id"]]
            job.count_energy(view["job"])
            if view["job"]["ended_at"] is None:
                job.follow(view, by_id, now_s)
            else:
                self._ended(job, view["job"])
        return [device["id"] for device in devices if device["state"] == "free"]

    async def _adopt(self) -> None:
        views = await asyncio.to_thread(self._queue.find)
        for gone in self._jobs.keys() - {view["id"] for view in views}:
            self._forget(self._jobs[gone])
        known = [job.instance for job in self._jobs.values()]
        owners = {each.job_group: each for each in self.models}
        for each in self.models:  # Those whose submission failed.
            each.model.instances = [one for one in each.model.instances if one in known]
        for view in (view for view in views if view["id"] not in self._jobs):
            if (owner := owners.get(view["group"] or "")) is None:
                await asyncio.to_thread(self._queue.order, "cancel", view["id"])
                self._log(f"job {view['id']} is from an earlier service file, and is cancelled.")
                continue
            model = owner.model
            model.instances.append(Instance(model, monotonic(), None))
            self._add(view["id"], owner, model.instances[-1]).energy_j = view["energy_j"] or 0.0
            own = (each for each in views if each["group"] == view["group"])
            model.scaler.need(monotonic(), sum(each["state"] != "suspended" for each in own))
            self._log(f"job {view['id']} was left by an earlier gateway, and is adopted.")
        self._must_adopt = False

    def _decide(self, free: list[str]) -> None:
        declined = [each.model.scaler.declining for each in self.models]
        self._turns.step(monotonic(), free)
        for job in self._jobs.values():
            job.follow_goal()
        returns = self._dispatcher.learned.returns
        for each, had_declined in zip(self.models, declined, strict=True):
            model = each.model
            returns.pop(each.job_group, None)
            returns[each.job_group] = StartTimes(model.start_s, model.wake_s)
            if model.scaler.declining and not had_declined:
                self._log(
                    f"spare replicas{each.label} are kept: traffic is too bursty for a start-up "
                    f"of {format_duration(model.scaler.startup_s)}."
                )

    async def _act(self) -> None:
        for job in list(self._jobs.values()):
            await job.act(self._queue)
        known = [job.instance for job in self._jobs.values()]
        for owner in sorted(self.models, key=lambda each: each.model.starved_at_s):
            for instance in [each for each in owner.model.instances if each not in known]:
                id = await asyncio.to_thread(self._queue.start, owner.job_group)
                self._add(id, owner, instance)
                self._dispatcher.totals.starts += 1
                self._log(f"job {id} is submitted as a replica{owner.label}.")

    def _add(self, id: int, owner: ManagedModel, instance: Instance) -> ReplicaJob:
        self._jobs[id] = ReplicaJob(id, owner, instance, self._dispatcher, self._failed)
        return self._jobs[id]

    def _forget(self, job: ReplicaJob) -> None:
        job.disconnect()
        job.owner.model.instances.remove(job.instance)
        del self._jobs[job.id]

    def _ended(self, job: ReplicaJob, view: JobView) -> None:
        self._forget(job)
        if job.instance.goal == "stop":
            self._log(f"job {job.id} has stopped, and its devices are free.")
            return
        if view["state"] == "cancelled" and job.is_suspended:  # by the queue, or by hand
            self._log(f"job {job.id} was stopped in its sleep.")
            return
        advice = f"See: wattshed logs {job.id}"
        self._failed(job.owner, f"job {job.id} ended by itself ({view['state']}). {advice}")
        # It may have wanted the memory that sleepers keep on its cards.
        for other in (each.instance for each in self._jobs.values()):
            is_beside = not set(other.devices).isdisjoint(view["devices"] or ())
            if other.phase == "asleep" and is_beside and job.instance.phase != "ready":
                other.goal = "stop"

    def _failed(self, owner: ManagedModel, message: str) -> None:
        self._log(message)
        self._back_off(owner)

    def _back_off(self, owner: ManagedModel) -> None:
        owner.failures = min(owner.failures + 1, 30)
        owner.model.retry_at_s = monotonic() + min(2 ** (owner.failures - 2), _LONGEST_BACKOFF_S)
        if owner.failures >= _FAILURES_BEFORE_REFUSING and not owner.model.placed:
            message = f"The service's replicas{owner.label} are failing to start."
            self._dispatcher.fail_waiting(message, among=owner.group)
            # Each try may stop someone's training, so the next is left to the next request.
            owner.model.scaler.release(0)
