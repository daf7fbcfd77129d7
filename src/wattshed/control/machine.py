"""The state machine: each event changes the state, and says what the shell must do."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from wattshed.control import events
from wattshed.control.budget import fits_budget
from wattshed.control.checks import may_start
from wattshed.control.endings import judge, needs_after_overflow
from wattshed.control.instructions import (
    Forget,
    Instruction,
    Replan,
    RunHook,
    Save,
    Start,
    Stop,
    Wake,
)
from wattshed.control.sharing import Sharing
from wattshed.control.state import QueueState
from wattshed.control.steering import Steering
from wattshed.control.trials import trial_is_over, trial_slot
from wattshed.estimation.estimator import Estimator
from wattshed.model.job import Attempt, AttemptKey, Hook, Job, Share, State, StopReason
from wattshed.model.plan import Arrival, Slot

# A job that is stopped past its estimate is taken to have this share of what it did still to do.
_OVERRUN_LEFT = 0.5


class Control:
    """Starting afresh and recovering from a crash are the same: give it the stored jobs."""

    def __init__(self, jobs: Iterable[Job] = (), estimator: Estimator | None = None) -> None:
        self.state = QueueState(estimator or Estimator())
        self._out: list[Instruction] = []
        self._steering = Steering(self.state, self._emit)
        self._sharing = Sharing(self.state, self._steering, self._emit)
        self._handlers: dict[type[events.Event], Callable[[Any], None]] = {
            events.Configured: self._configured,
            events.Submitted: self._submitted,
            events.Cancelled: self._cancelled,
            events.Held: self._held,
            events.Released: self._released,
            events.Edited: self._edited,
            events.Profiled: self._profiled,
            events.PairsGiven: lambda event: self.state.estimator.add_pairs(event.speeds),
            events.Drained: self._drained,
            events.NodeJoined: self._node_joined,
            events.NodeChanged: self._node_changed,
            events.Started: self._started,
            events.Sampled: self._sampled,
            events.Exited: self._exited,
            events.PlanReady: self._plan_ready,
            events.Woken: self._woken,
        }
        self._add(list(jobs))

    def handle(self, event: events.Event) -> list[Instruction]:
        self._out = []
        self._handlers[type(event)](event)
        return self._out

    # What people do.

    def _configured(self, event: events.Configured) -> None:
        self.state.goal, self.state.max_slowdown = event.goal, event.max_slowdown
        self.state.share, self.state.pair_rule = event.share, event.pair_rule
        self.state.reconsider_all()
        self._out.append(Replan())

    def _submitted(self, event: events.Submitted) -> None:
        self._add(event.jobs)
        for job in event.jobs:
            failed = [id for id in job.after if event.ended.get(id, "done") != "done"]
            if failed and not job.ended:
                self._end(job, "cancelled", _needed(failed[0], event.ended[failed[0]]), event.at_s)
        self._note_arrival(event)
        self._out.append(Replan())

    def _cancelled(self, event: events.Cancelled) -> None:
        # Dependents first, so that each is cancelled in its own right.
        for job in reversed(self._unended(event.jobs)):
            if attempt := job.live_attempt:
                self._stop(job, attempt, "cancel")
            elif not job.ended:
                self._end(job, "cancelled", None, event.at_s)
        self._out.append(Replan())

    def _held(self, event: events.Held) -> None:
        self._move(event.jobs, "queued", "held")

    def _released(self, event: events.Released) -> None:
        self._move(event.jobs, "held", "queued")

    def _edited(self, event: events.Edited) -> None:
        for job in self._unended(event.specs):
            job.spec, job.needs = event.specs[job.id]
            self._save(job)
            if job.live_attempt:
                self._steering.adjust(job)
        self.state.reconsider_deadlines()
        self._out.append(Replan())

    def _profiled(self, event: events.Profiled) -> None:
        self.state.estimator.add_file(event.command, event.directory, event.profile)
        self.state.reconsider_estimates()
        self._out.append(Replan())

    def _drained(self, event: events.Drained) -> None:
        self.state.set_drained(event.names)
        self._out.append(Replan())

    # What nodes report.

    def _node_joined(self, event: events.NodeJoined) -> None:
        self._node_changed(events.NodeChanged(event.at_s, event.node))
        name, expected = event.node.name, set()
        for job in self.state.jobs.values():
            for hook in job.hooks:
                expected.add(self._run_hook(job, hook))
            if (attempt := job.live_attempt) and attempt.node == name:
                expected.add(job.key)
                if attempt.stopping:
                    self._out.append(Stop(name, job.key, attempt.stopping))
                else:
                    self._out.append(Start(name, job.key, job, attempt.devices))
                    self._steering.adjust(job)
        self._out += [Stop(name, key, "cancel") for key in event.attempts if key not in expected]

    def _node_changed(self, event: events.NodeChanged) -> None:
        self.state.set_node(event.node)
        self._steering.share_budget(event.node.name, event.at_s)
        self._out.append(Replan())

    def _started(self, event: events.Started) -> None:
        if (job := self._running(event.key)) and job.attempts[-1].git != event.git:
            job.attempts[-1].git = event.git
            self._out.append(Save(job))

    def _sampled(self, event: events.Sampled) -> None:
        if job := self._running(event.key):
            self._steering.observe(job, event.sample)
            self._sharing.observe(job, event.sample)
            attempt = job.attempts[-1]
            if (
                attempt.trial
                and not attempt.stopping
                and trial_is_over(self.state.paces[job.id], event.at_s)
            ):
                self._stop(job, attempt, "trial")

    def _exited(self, event: events.Exited) -> None:
        if event.key.hook:
            self._hook_ran(event.key)
        elif job := self._running(event.key):
            self._finish_attempt(job, job.attempts[-1], event)
            self._out.append(Replan())
        self._out.append(Forget(event.node, event.key))

    # What the planner proposes.

    def _plan_ready(self, event: events.PlanReady) -> None:
        self.state.plan = plan = event.plan
        for job in self._unended(plan.limits_w):
            if job.live_attempt:
                self._steering.follow_plan(job, plan.limits_w[job.id], event.at_s)
        for job in self._unended(plan.preempt):
            if (attempt := job.live_attempt) and job.spec.restartable and not attempt.stopping:
                self._stop(job, attempt, "preempt")
        self._start_planned(plan.starts, event.at_s)
        if plan.review_at_s is not None:
            self._out.append(Wake(plan.review_at_s))

    def _woken(self, event: events.Woken) -> None:
        self._out.append(Replan())

    # The steps that events share.

    def _add(self, jobs: Iterable[Job]) -> None:
        state = self.state
        state.jobs.update((job.id, job) for job in jobs)
        for job in jobs:
            if job.state in ("queued", "held"):
                blockers = self._unended((*job.after, *job.after_any))
                state.dependencies.add(job.id, (blocker.id for blocker in blockers))
            state.refile(job)
        for job in jobs:
            if attempt := job.live_attempt:
                state.occupy(job, attempt)
                self._steering.begin(job)
                self._sharing.begin(job, attempt.started_at_s)

    def _note_arrival(self, event: events.Submitted) -> None:
        """One job stands for a whole submission: a sweep is one arrival, not a stream of them."""
        for job in self._unended(each.id for each in event.jobs[:1]):
            demand = self.state.demand(job)
            if job.spec.deadline_s and demand.profile and job.needs.gpus:
                window_s = job.spec.deadline_s - event.at_s
                slack_s = {
                    name: window_s - demand.work / curve.points[0].speed
                    for name, curve in demand.profile.curves.items()
                }
                self.state.arrivals.append(Arrival(event.at_s, slack_s))

    def _move(self, ids: Iterable[int], before: State, after: State) -> None:
        for job in self._unended(ids):
            if job.state == before:
                job.state = after
                self._save(job)
        self._out.append(Replan())

    def _start_planned(self, slots: list[Slot], now_s: float) -> None:
        state = self.state
        promised = {device for slot in slots for device in slot.devices}
        state.over_budget.clear()
        for slot in slots:
            if not may_start(state, slot):
                continue
            job = state.jobs[slot.job]
            trial = trial_slot(state, job, slot, promised)
            slot = trial if trial and may_start(state, trial) else slot
            node = state.cluster.nodes[slot.node]
            # Once a job waits for watts, those behind it do too, or it might wait for ever.
            behind = job.needs.gpus and slot.node in state.over_budget.values()
            if behind or not fits_budget(state, state.demand(job), node, slot.devices):
                state.over_budget[job.id] = slot.node
            else:
                self._start(job, slot, slot is trial, now_s)

    def _start(self, job: Job, slot: Slot, trial: bool, now_s: float) -> None:
        types = tuple(self.state.cluster.devices[id].type for id in slot.devices)
        placement = (Share(slot.node, slot.devices),)
        attempt = Attempt(len(job.attempts) + 1, placement, types, now_s, slot.why or None, trial)
        job.attempts.append(attempt)
        job.state, job.reason = "running", None
        self.state.occupy(job, attempt)
        self._steering.begin(job)
        self._save(job)
        self._out.append(Start(slot.node, job.key, job, slot.devices))
        self._sharing.begin(job, now_s)
        self._steering.share_budget(slot.node, now_s)
        self._steering.follow_plan(job, None if trial else slot.limit_w, now_s)
        if self.state.may_share(job) and self.state.ready:
            self._out.append(Replan())

    def _stop(self, job: Job, attempt: Attempt, reason: StopReason) -> None:
        attempt.stopping = reason
        self._save(job)
        self._out.append(Stop(attempt.node, job.key, reason))

    def _finish_attempt(self, job: Job, attempt: Attempt, event: events.Exited) -> None:
        # The node's clock may have been set back since the start.
        ended_at_s = max(event.outcome.ended_at_s, attempt.started_at_s)
        attempt.outcome = outcome = replace(event.outcome, ended_at_s=ended_at_s)
        attempt.usage = event.usage
        pace = self.state.vacate(job, attempt)
        out_of_memory = outcome.cause == "gpu_memory"
        self._steering.finish(job, pace, event.progress)
        if self._sharing.end(job, ended_at_s, out_of_memory) and out_of_memory:
            attempt.outcome = outcome = replace(outcome, cause="shared_memory")
            job.runs_alone = True
        self._steering.share_budget(attempt.node, event.at_s)
        if outcome.cause == "gpu_memory":
            job.needs = needs_after_overflow(job, attempt, self.state.cluster)
        verdict = judge(job, attempt, outcome)
        if verdict.state != "queued":
            self._end(job, verdict.state, verdict.reason, ended_at_s)
            return
        if outcome.stopped == "preempt":
            pace.advance(ended_at_s)
            job.left = pace.left if pace.left > 0 else _OVERRUN_LEFT * (1 - pace.left)
        job.state, job.reason = "queued", verdict.reason
        job.retries_used += verdict.uses_retry
        self._save(job)

    def _end(self, first: Job, state: State, reason: str | None, at_s: float) -> None:
        """End a job, and with it every job that needed it to succeed."""
        first.state, first.reason = state, reason
        ending = [first]
        while ending:
            job = ending.pop()
            job.ended_at_s = at_s
            if job.id in self.state.dependencies.blockers:
                self.state.reconsider_deadlines()
            for dependent in self._unended(self.state.dependencies.remove(job.id)):
                if job.state != "done" and job.id in dependent.after:
                    dependent.state, dependent.reason = "cancelled", _needed(job.id, job.state)
                    ending.append(dependent)
                else:
                    self.state.refile(dependent)
            self._retire(job)

    def _retire(self, job: Job) -> None:
        self._save(job)
        if job.spec.on_end:
            job.hooks_issued += 1
            job.hooks.append(hook := Hook(job.hooks_issued, job.state, job.exit_code))
            self._run_hook(job, hook)
        if not job.hooks:
            del self.state.jobs[job.id]

    def _run_hook(self, job: Job, hook: Hook) -> AttemptKey:
        key = AttemptKey(job.id, hook.number, hook=True)
        self._out.append(RunHook(key, job, hook))
        return key

    def _hook_ran(self, key: AttemptKey) -> None:
        if job := self.state.jobs.get(key.job):
            job.hooks = [hook for hook in job.hooks if hook.number != key.number]
            self._out.append(Save(job))
            if job.ended and not job.hooks:
                del self.state.jobs[job.id]

    def _emit(self, instruction: Instruction) -> None:
        self._out.append(instruction)

    def _save(self, job: Job) -> None:
        self.state.refile(job)
        self._out.append(Save(job))

    def _unended(self, ids: Iterable[int]) -> list[Job]:
        return [job for id in ids if (job := self.state.jobs.get(id)) and not job.ended]

    def _running(self, key: AttemptKey) -> Job | None:
        """The job whose live attempt this is. Reports of any other attempt are stale."""
        job = self.state.jobs.get(key.job)
        return job if job and job.live_attempt and job.key == key else None


def _needed(job: int, state: State) -> str:
    return f"it needed job {job}, which {'failed' if state == 'failed' else f'was {state}'}"
