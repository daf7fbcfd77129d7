"""The state machine: each event changes the state, and says what the shell must do."""

from collections.abc import Callable, Iterable
from typing import Any

from wattshed.control import events, lifecycle, nodes, sick_cards, suspension
from wattshed.control.instructions import Instruction, SendSignal, Wake
from wattshed.control.reservations import clearing
from wattshed.control.reservations.rule import next_change_s
from wattshed.control.running import power
from wattshed.control.snapshots import fronts
from wattshed.control.starts import start_planned
from wattshed.control.state.queue_state import QueueState
from wattshed.estimation.estimator import Estimator
from wattshed.model.jobs.job import Job, Notice
from wattshed.model.machines.device import CardHealth
from wattshed.model.plan import Arrival


class Control:
    """Starting afresh and recovering from a crash are the same: give it the stored jobs."""

    def __init__(
        self,
        jobs: Iterable[Job] = (),
        estimator: Estimator | None = None,
        health: CardHealth | None = None,
    ) -> None:
        self.state = QueueState(estimator or Estimator())
        self.state.change_fleet(health=health or CardHealth())
        lifecycle.recover(self.state, list(jobs))
        self.state.take_instructions()  # Each node is told all that matters when it joins.

    def handle(self, event: events.Event) -> list[Instruction]:
        """If this raises, the state is half changed. Start again from the stored jobs."""
        state, readied = self.state, self.state.jobs.readied
        state.pass_time(event.at_s)
        _HANDLERS[type(event)](state, event)
        sick_cards.review(state, event.at_s)
        if state.reservations:
            clearing.review(state, event.at_s)
        may_bring_users = state.jobs.readied > readied or not isinstance(event, events.Sampled)
        if state.fair_share.quotas and may_bring_users:
            holdings = map(state.holding, state.running)
            state.fair_share.enrol(state.jobs.ready.accounts, holdings, event.at_s)
        return state.take_instructions()

    def needed_jobs(self) -> set[int]:
        """Those whose states `Recovered` must bring."""
        return {id for job in self.state.jobs.values() for id in job.after + job.after_failure}


def _recovered(state: QueueState, event: events.Recovered) -> None:
    nodes.drop_unknown(state, event.at_s)
    lifecycle.cancel_doomed(state, state.jobs.values(), event.states, event.at_s)


def _submitted(state: QueueState, event: events.Submitted) -> None:
    state.jobs.add(event.jobs, event.again)
    lifecycle.cancel_doomed(state, event.jobs, event.ended, event.at_s)
    # One job stands for a whole submission: a sweep is one arrival, not a stream of them.
    for job in state.jobs.unended(each.id for each in event.jobs[:1]):
        demand = state.demands.of(job)
        if demand.profile and job.needs.gpus:
            slack_s = {
                name: due_s - event.at_s - demand.work / curve.points[0].speed
                for name, curve in demand.profile.curves.items()
                if (due_s := job.spec.deadline_s)
            }
            gpu_s = (demand.likely_run_s or 0.0) * job.needs.gpus * len(event.jobs)
            state.note_arrival(Arrival(event.at_s, slack_s, gpu_s, job.user))
    state.replan()


def _cancelled(state: QueueState, event: events.Cancelled) -> None:
    # Dependents first, so that each is cancelled in its own right.
    for job in reversed(state.jobs.unended(event.jobs)):
        if attempt := job.live_attempt:
            attempt.forced |= event.force
            lifecycle.stop(state, job, "cancel")
        else:
            lifecycle.end(state, job, "cancelled", None, event.at_s)
    state.replan()


def _requeued(state: QueueState, event: events.Requeued) -> None:
    for job in state.jobs.unended(event.jobs):
        if (attempt := job.live_attempt) and attempt.stopping != "cancel":
            lifecycle.stop(state, job, "requeue")


def _signalled(state: QueueState, event: events.Signalled) -> None:
    for job in state.jobs.unended(event.jobs):
        for share in attempt.live_shares if (attempt := job.live_attempt) else ():
            state.emit(SendSignal(share.node, job.key, event.signal))


def _at_risk(state: QueueState, event: events.DeadlinesAtRisk) -> None:
    for job in state.jobs.unended(event.texts):
        if job.warned_of_deadline_s != job.spec.deadline_s:
            job.warned_of_deadline_s = job.spec.deadline_s
            state.jobs.save(job)
            lifecycle.notify(state, job, Notice("deadline_at_risk", event.texts[job.id]))


def _held(state: QueueState, event: events.Held) -> None:
    for job in state.jobs.unended(event.jobs):
        if record := state.record(job.id):
            suspension.hold(state, record)
        else:
            state.jobs.move(job, "held", job.reason)
    state.replan()


def _slept(state: QueueState, event: events.Slept) -> None:
    for running in filter(None, map(state.running.get, event.jobs)):
        suspension.sleep(state, running)
    state.replan()


def _ceiling_asked(state: QueueState, event: events.CeilingAsked) -> None:
    for running in filter(None, map(state.running.get, event.jobs)):
        running.asked = event.clock_mhz, event.at_s


def _released(state: QueueState, event: events.Released) -> None:
    for job in state.jobs.unended(event.jobs):
        if record := state.record(job.id):
            suspension.release(state, record)
        else:
            state.jobs.move(job, "queued", job.reason)
    state.replan()


def _edited(state: QueueState, event: events.Edited) -> None:
    for job in state.jobs.unended(event.specs):
        job.spec, job.needs = event.specs[job.id]
        job.group_round = event.group_rounds.get(job.id, job.group_round)
        state.jobs.edited(job)
        if running := state.record(job.id):
            power.adjust(state, running)
    state.replan(afresh=True)


def _profiled(state: QueueState, event: events.Profiled) -> None:
    state.estimator.add_file(event.command, event.directory, event.profile)
    state.replan()


def _plan_ready(state: QueueState, event: events.PlanReady) -> None:
    state.adopt(plan := event.plan)
    for id, setting in plan.settings.items():
        if running := state.running.get(id):
            power.follow_plan(state, running, setting, event.at_s)
    for running in filter(None, map(state.running.get, plan.preempt)):
        if running.job.spec.restartable and not running.attempt.stopping:
            lifecycle.stop(state, running.job, "preempt")
    for running in filter(None, map(state.running.get, plan.suspend)):
        if not suspension.refusal(state, running):
            suspension.order_leave(state, running, "turn")
    # A plan sees only the front of the queue. Jobs behind it may fit the devices still free.
    was_running = len(state.running)
    hid_some = bool(plan.starts) and len(fronts(state)) < len(state.jobs.ready)
    start_planned(state, plan.starts, event.at_s)
    has_room = len(state.holder) < len(state.usable.devices)
    if hid_some and has_room and len(state.running) > was_running:
        state.replan()
    times_s = plan.review_at_s, state.jobs.next_begin_s, next_change_s(state, event.at_s)
    if wake_at_s := [each_s for each_s in times_s if each_s is not None]:
        state.emit(Wake(min(wake_at_s)))


_HANDLERS: dict[type[events.Event], Callable[[QueueState, Any], None]] = {
    events.Configured: QueueState.configure,
    events.Submitted: _submitted,
    events.Recovered: _recovered,
    events.Cancelled: _cancelled,
    events.DeadlinesAtRisk: _at_risk,
    events.Requeued: _requeued,
    events.Signalled: _signalled,
    events.Held: _held,
    events.Slept: _slept,
    events.CeilingAsked: _ceiling_asked,
    events.Released: _released,
    events.Edited: _edited,
    events.Profiled: _profiled,
    events.PairsGiven: lambda state, event: state.estimator.add_pairs(event.speeds),
    events.Drained: lambda state, event: state.change_fleet(drained=event.names),
    events.Reserved: lambda state, event: state.reserve(event.reservations),
    events.Resumed: lambda state, event: sick_cards.resume(state, event.cards),
    events.NodeJoined: nodes.joined,
    events.NodeChanged: nodes.changed,
    events.NodeLost: nodes.lost,
    events.NodeOverdue: nodes.overdue,
    events.NodeLeft: nodes.left,
    events.Started: nodes.started,
    events.Sampled: nodes.sampled,
    events.Exited: nodes.exited,
    events.PlanReady: _plan_ready,
    events.Woken: lambda state, event: state.replan(),
}
