"""Carries out `control`'s instructions, in the order that makes a crash at any point harmless."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from msgspec.structs import replace

from wattshed.config.home import Home
from wattshed.config.settings import Settings
from wattshed.control import events
from wattshed.control.instructions import Action, NodeInstruction, Replan, RunHook, Start, Wake
from wattshed.control.machine import Control
from wattshed.control.outbox import Outbox
from wattshed.daemon.planner import Planner
from wattshed.daemon.traces import Traces
from wattshed.estimation.estimator import Estimator
from wattshed.estimation.history import History
from wattshed.model.errors import WattshedError
from wattshed.model.jobs.code import EarlierRun
from wattshed.model.jobs.job import Job, State
from wattshed.model.jobs.reservation import Reservation
from wattshed.model.machines.device import CardHealth
from wattshed.node.agent.agent import Agent, NodeLink
from wattshed.store.database import Store, StoreError
from wattshed.store.lookups import ended_last, tally_of

_MOST_EARLIER = 100
logger = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        home: Home,
        store: Store,
        settings: Settings,
        node_name: str,
        address: str = "127.0.0.1",
    ) -> None:
        self.home = home
        self.store = store
        self._saved_health = store.fact("card_health", CardHealth) or CardHealth()
        estimator = Estimator(store.fact("history", History))
        self.control = Control(store.live_jobs(), estimator, self._saved_health)
        self.state = self.control.state
        self.traces = Traces(store, self.state)
        self.agent = Agent(node_name, home, settings, self.dispatch, address)
        # The nodes that are within reach, and the folder in which each node keeps its logs.
        self.nodes: dict[str, NodeLink] = {node_name: self.agent}
        self.homes = {node_name: home}
        self.planner = Planner(self.state, self.dispatch)
        # Why the last save failed. While it is set, nothing new starts.
        self.store_fault: str | None = None
        self.on_saved: set[Callable[[list[Job]], None]] = set()
        self.on_broken: Callable[[], None] = lambda: None
        self._outbox = Outbox(self.state.jobs.values())
        self._flush_due = self._closed = False
        self._alarm: asyncio.TimerHandle | None = None

    @property
    def settings(self) -> Settings:
        return self.agent.settings

    async def begin(self) -> None:
        self.configure(self.settings)
        drained = self.store.fact("drained", frozenset[str]) or frozenset()
        self.dispatch(events.Drained(time.time(), drained))
        reserved = self.store.fact("reservations", tuple[Reservation, ...]) or ()
        self.dispatch(events.Reserved(time.time(), reserved))
        await self.agent.join()
        self.dispatch(events.Recovered(time.time(), self.states(self.control.needed_jobs())))

    def configure(self, settings: Settings) -> None:
        for node in self.nodes.values():
            node.configure(settings)
        with suppress(StoreError):
            self.store.save((), {"settings": settings})
        defaults = settings.goal, settings.max_slowdown, settings.share, settings.share_rule
        policies = settings.idle_policy, settings.quotas, self.home.system
        self.dispatch(events.Configured(time.time(), *defaults, *policies))

    def dispatch(self, event: events.Event) -> None:
        if self._closed:
            return
        try:
            instructions = self.control.handle(event)
        except Exception:
            # The state is half changed. What is saved and in the outbox is whole.
            self._closed = True
            self.on_broken()
            raise
        if isinstance(event, events.Sampled):
            self.traces.add(event)
        for instruction in instructions:
            if isinstance(instruction, Replan) and self.store_fault is None:
                # A plan that is ready at once is saved with this change, in one transaction.
                self.planner.request()
            else:
                self._outbox.take(instruction)
        if instructions and not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        """Save all that has changed in one transaction, then do what was waiting for that."""
        self._flush_due = False
        if self._closed:
            return
        self._save()
        for instruction in self._outbox.release():
            self._carry_out(instruction)

    def jobs(self, ids: list[int]) -> list[Job]:
        """The jobs as they stand, in the order of their ids, whether in memory or on disk."""
        unsaved = self._outbox.unsaved
        known = {id: job for id in ids if (job := self.state.jobs.get(id) or unsaved.get(id))}
        known |= {job.id: job for job in self.store.jobs(set(ids) - known.keys())}
        return [known[id] for id in sorted(known)]

    def jobs_in_memory(self) -> list[Job]:
        """Those that are unfinished, and those that have ended but are not yet saved."""
        return list({**self.state.jobs, **self._outbox.unsaved}.values())

    def states(self, ids: Collection[int]) -> dict[int, State]:
        """How each job stands on disk. A pruned one that left no record was cancelled unstarted."""
        known = self.store.states(ids)
        return {id: known.get(id, "cancelled") for id in ids}

    def save_facts(self, **facts: object) -> None:
        """For a request whose change takes effect only once it is stored."""
        try:
            self.store.save((), facts)
        except StoreError as error:
            raise WattshedError(f"nothing was changed: {error}.") from None

    def save_history(self) -> None:
        """History is saved now and then, since a crash costs only a few lessons."""
        estimator = self.state.estimator
        if estimator.unsaved:
            with suppress(StoreError):
                self.store.save((), {"history": estimator.history})
                estimator.unsaved = False

    def close(self) -> None:
        self._closed = True
        self._save()
        self.save_history()
        self.traces.save(everything=True)
        self.planner.close()
        self.agent.close()

    def _save(self) -> None:
        jobs, health = list(self._outbox.unsaved.values()), self.state.fleet.health
        facts = {} if health == self._saved_health else {"card_health": health}
        try:
            if jobs or facts:
                self.store.save(jobs, facts)
            self._saved_health = health
        except StoreError as error:
            if self.store_fault is None:
                logger.error("%s", error)
            self.store_fault = str(error)
        else:
            self.store_fault = None
            self._outbox.note_saved()
        for notice in self.on_saved:
            notice(jobs)

    def _earlier_runs(self, job: Job) -> tuple[EarlierRun, ...]:
        """Its own, and those of the jobs that it waited for, directly or not."""
        found, newest = {job.id: job}, [job]
        while ids := {id for each in newest for id in each.awaited} - found.keys():
            newest = self.jobs(sorted(ids, reverse=True)[: _MOST_EARLIER - len(found)])
            found |= {each.id: each for each in newest}
        return tuple(
            EarlierRun(id, each.spec.command, each.spec.directory, attempt.started_at_s, end_s)
            for id, each in found.items()
            for attempt in each.attempts
            if attempt.outcome and (end_s := attempt.outcome.ended_at_s) > job.submitted_at_s
        )

    def _sibling_run(self, job: Job) -> tuple[EarlierRun, ...]:
        """The time since its submission in which its owner's other jobs ran in its directory."""
        spec, now_s = job.spec, time.time()
        running = (each.job for each in self.state.records())
        times_s = [
            (attempt.started_at_s, end_s)
            for other in (*running, *ended_last(self.store, job.user))
            if other.id != job.id
            and (other.user, other.spec.directory) == (job.user, spec.directory)
            for attempt in other.attempts
            if (end_s := attempt.outcome.ended_at_s if attempt.outcome else now_s + 3600)
            > job.submitted_at_s
        ]
        if not times_s:
            return ()
        start_s, end_s = min(times_s)[0], max(end_s for _, end_s in times_s)
        return (EarlierRun(job.id, spec.command, spec.directory, start_s, end_s, is_sibling=True),)

    def _carry_out(self, action: Action) -> None:
        if isinstance(action, Replan):
            self.planner.request()
        elif isinstance(action, Wake):
            self._wake_at(action.at_s)
        # A node that is out of reach is told all that still matters when it joins again.
        elif node := self.nodes.get(action.node):
            job = action.job if isinstance(action, Start | RunHook) else None
            environment = self.store.environment(job.environment) if job else {}
            node.carry_out(self._completed(action), environment)

    def _completed(self, action: NodeInstruction) -> NodeInstruction:
        """With what `control` cannot know, since it is in the store."""
        match action:
            case Start(job=job) if job.spec.code:
                return replace(action, earlier=self._earlier_runs(job) + self._sibling_run(job))
            case RunHook(job=job, hook=hook) if hook.notice and hook.notice.event == "group_ended":
                return replace(action, tally=tally_of(self.store, *job.round))
        return action

    def _wake_at(self, at_s: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = asyncio.get_running_loop().call_later(
            max(at_s - time.time(), 0.1), lambda: self.dispatch(events.Woken(time.time()))
        )
