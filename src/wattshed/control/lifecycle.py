"""The steps of a job's life, which several events share."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from wattshed.control import events, sick_cards
from wattshed.control.endings import judge, needs_after_overflow
from wattshed.control.instructions import RunHook, Start, Stop
from wattshed.control.running import power, sharing
from wattshed.control.running.parts import note_outcome, note_usage, rendezvous_port
from wattshed.control.running.record import Running
from wattshed.control.state.queue_state import QueueState
from wattshed.model.jobs.attempt import Attempt, AttemptKey, Outcome, Part, Share, StopReason
from wattshed.model.jobs.job import ENDED_STATES, Hook, Job, Notice, State
from wattshed.model.machines.setting import FOUND
from wattshed.model.measurements.sample import Progress, Sample
from wattshed.model.plan import Slot
from wattshed.planning import tuning
from wattshed.planning.order import is_brief

# A job that is stopped past its estimate is taken to have this share of what it did still to do.
_OVERRUN_LEFT = 0.5
# Where the clock and the supervisor differ by more on an attempt's length, the clock was set.
_CLOCK_STEP_S = 10.0
_NEEDED = "it needed job"


def recover(state: QueueState, jobs: Sequence[Job]) -> None:
    state.jobs.add(jobs)
    sick_cards.recover(state, jobs)
    for job in jobs:
        if job.state == "paused":  # A pause does not outlast the daemon that ordered it.
            state.jobs.move(job, "running")
        if job.state == "suspended":
            state.park(state.new_record(job))
        elif attempt := job.live_attempt:
            sharing.begin(state, state.occupy(job), attempt.started_at_s)


def start(state: QueueState, job: Job, slot: Slot, trial: bool, now_s: float) -> None:
    types = tuple(state.cluster.devices[id].type for id in slot.devices)
    placement = state.cluster.shares_of(slot.devices)
    attempt = Attempt(len(job.attempts) + 1, placement, types, now_s, slot.why or None, trial)
    attempt.git = job.spec.git if job.spec.code else None
    attempt.can_suspend = True
    if len(placement) > 1:
        attempt.port = rendezvous_port(job.id, (each.attempt for each in state.running.values()))
    job.attempts.append(attempt)
    sick_cards.note_start(state, job)
    state.jobs.move(job, "running")
    running = state.occupy(job)
    for share in placement:
        order_start(state, job, share)
    sharing.begin(state, running, now_s)
    for share in placement:
        power.share_budget(state, share.node, now_s)
    power.follow_plan(state, running, FOUND if trial else slot.setting, now_s)
    if not trial:
        notify(state, job, Notice("started", f"has started on {attempt.node}"))
    if state.demands.may_share(job) and state.jobs.ready:
        state.replan()


def order_start(state: QueueState, job: Job, share: Share) -> None:
    first = state.fleet.nodes.get(job.attempts[-1].node)
    order = Start(share.node, job.key, job.copy(), share.devices)
    state.emit(replace(order, leader=first.address) if first else order)


def stop(state: QueueState, job: Job, reason: StopReason) -> None:
    attempt = job.attempts[-1]
    attempt.stopping = reason
    state.jobs.edited(job)
    for share in attempt.live_shares:
        order_stop(state, job, share.node, reason)


def order_stop(state: QueueState, job: Job, node: str, reason: StopReason) -> None:
    """A supervisor of release 0.1 ignores an order whose reason it does not know."""
    attempt = job.attempts[-1]
    is_known = attempt.can_suspend or reason not in ("requeue", "reservation")
    state.emit(Stop(node, job.key, reason if is_known else "preempt", attempt.forced))


def write_off(state: QueueState, job: Job, node: str, why: str, at_s: float) -> None:
    """End the job's part on a node without the node's word. It is stale if it shows again."""
    attempt = job.attempts[-1]
    usage = attempt.parts.get(node, Part()).usage if attempt.parts else attempt.usage
    lost = Outcome(at_s, cause="lost", detail=why)
    record = state.suspended.get(job.id) or state.running[job.id]
    finish_part(state, record, events.Exited(at_s, node, job.key, lost, usage))


def finish_part(state: QueueState, running: Running, event: events.Exited) -> None:
    attempt = running.attempt
    attempt.usage = note_usage(attempt, event.node, event.usage)
    if outcome := note_outcome(attempt, event.node, event.outcome):
        _finish_attempt(state, running, replace(event, outcome=outcome))
        state.replan()
    elif event.outcome.succeeded or attempt.stopping:
        state.jobs.save(running.job)
    else:
        stop(state, running.job, "peer")


def end(state: QueueState, first: Job, ending: State, reason: str | None, at_s: float) -> None:
    """End a job, and with it every job that needed it to end otherwise."""
    pending = [(first, ending, reason)]
    while pending:
        job, ending, reason = pending.pop()
        if job.ended:
            continue
        sick_cards.forget(state, job)
        for dependent in state.jobs.end(job, ending, reason, at_s):
            if dependent.is_ruled_out_by(job.id, ending):
                pending.append((dependent, "cancelled", _needed(job.id, ending)))
        if job.spec.on_end:
            _owe(state, job, None)
        for notice in state.notices.of_ending(job, state.jobs.values()):
            notify(state, job, notice)


def notify(state: QueueState, job: Job, notice: Notice) -> None:
    """Tell the job's owner, if they asked to hear of such things."""
    if state.notices.take_if_news(job, notice.event):
        _owe(state, job, notice)


def warn(state: QueueState, running: Running, notice: Notice) -> None:
    """Write it in the job's log too."""
    running.notice = f"this job {notice.text}"
    notify(state, running.job, notice)
    power.adjust(state, running)


def _owe(state: QueueState, job: Job, notice: Notice | None) -> None:
    job.hooks_issued += 1
    node = _hook_node(state, job)
    job.hooks.append(Hook(job.hooks_issued, job.state, job.exit_code, node, notice))
    state.jobs.save(job)
    run_hook(state, job, job.hooks[-1])


def cancel_doomed(
    state: QueueState, jobs: Iterable[Job], states: Mapping[int, State], at_s: float
) -> None:
    """Cancel each waiting job that needed one to end otherwise than, by `states`, it has."""
    for job in jobs:
        ended = (id for id in job.awaited if states.get(id) in ENDED_STATES)
        bar = next((id for id in ended if job.is_ruled_out_by(id, states[id])), None)
        if bar and job.is_waiting:
            end(state, job, "cancelled", _needed(bar, states[bar]), at_s)


def was_cancelled_for_another(job: Job) -> bool:
    return job.state == "cancelled" and (job.reason or "").startswith(_NEEDED)


def run_hook(state: QueueState, job: Job, hook: Hook) -> AttemptKey:
    key = AttemptKey(job.id, hook.number, hook=True)
    state.emit(RunHook(hook.node, key, job.copy(), hook))
    return key


def hook_ran(state: QueueState, key: AttemptKey, outcome: Outcome) -> None:
    if job := state.jobs.get(key.job):
        failure = None if outcome.succeeded else outcome
        if any(hook.notice and hook.number == key.number for hook in job.hooks):
            job.notice_failure = failure
        else:
            job.hook_failure = failure
        job.hooks = [hook for hook in job.hooks if hook.number != key.number]
        state.jobs.save(job)


def teach(state: QueueState, running: Running, finished_at_s: float | None = None) -> None:
    """`finished_at_s` is for an attempt that did the whole job."""
    job, attempt, pace = running.job, running.attempt, running.pace
    on_one_type = len(set(attempt.device_types)) == 1 and not attempt.usage.strays
    if on_one_type and not (job.spec.interactive or job.spec.service):
        # Brief jobs end many times a second, and one more as brief as expected changes no plan.
        was_brief = finished_at_s is not None and attempt.seconds(finished_at_s) < tuning.BRIEF_S
        is_news = not (was_brief and is_brief(pace.demand))
        lesson, progress = pace.lesson(finished_at_s), pace.watch.progress
        if progress and progress.source not in ("lines", "eta") and finished_at_s is not None:
            lesson = replace(lesson, steps=progress.done)
        state.estimator.learn(job, lesson, is_news)


def note_work_left(running: Running, at_s: float) -> None:
    (pace := running.pace).advance(at_s)
    running.job.left = pace.left if pace.left > 0 else _OVERRUN_LEFT * (1 - pace.left)


def _finish_attempt(state: QueueState, running: Running, event: events.Exited) -> None:
    job, attempt, outcome = running.job, running.attempt, event.outcome
    # The node's clock may be wrong, or have been set since the start.
    ended_at_s = min(outcome.ended_at_s, event.at_s)
    if outcome.seconds is not None:
        step_s = ended_at_s - attempt.started_at_s - outcome.seconds
        attempt.shift(step_s if abs(step_s) > _CLOCK_STEP_S else 0.0)
    ended_at_s = max(ended_at_s, attempt.stays[-1].start_s)
    out_of_memory = outcome.cause == "gpu_memory"
    is_beside_sleeper = not job.spec.service and state.sleepers_on(attempt.devices)
    if out_of_memory and (running.partner or is_beside_sleeper):
        outcome, job.runs_alone = replace(outcome, cause="shared_memory"), True
    outcome = sick_cards.with_blame(state, job, outcome)
    attempt.outcome = outcome = replace(outcome, ended_at_s=ended_at_s)
    if was_present := not state.drop_parked(job.id):
        state.vacate(running, ended_at_s)
        _learn_from(state, running, outcome, event.progress)
    if outcome.cause == "suspension":
        state.estimator.learn_suspend_fault(job, outcome.detail or "")
    sharing.end(state, running, ended_at_s, out_of_memory)
    for share in attempt.placement:
        power.share_budget(state, share.node, event.at_s)
        state.watts_queue.note_room(share.node)
    if outcome.cause == "gpu_memory":
        job.needs = needs_after_overflow(job, attempt, state.cluster)
    verdict = judge(job, attempt, outcome)
    sick_cards.note_ending(state, job, outcome, verdict.uses_retry, event.at_s)
    if verdict.state not in ("queued", "held"):
        end(state, job, verdict.state, verdict.reason, ended_at_s)
        return
    if outcome.stopped in ("preempt", "reservation") and job.spec.restartable and was_present:
        note_work_left(running, ended_at_s)
    elif len(attempt.stays) > 1 or attempt.absence:
        job.left = 1.0  # What it had done lay in its processes.
    job.retries_used += verdict.uses_retry
    state.jobs.move(job, "queued", verdict.reason)
    if verdict.state == "held":
        state.jobs.move(job, "held", verdict.reason)
        text = f"is held: {verdict.reason}. Release it to run it again from its beginning"
        notify(state, job, Notice("requeued", text))
    elif verdict.reason:
        notify(state, job, Notice("requeued", f"is queued again: {verdict.reason}"))


def _learn_from(
    state: QueueState, running: Running, outcome: Outcome, progress: Progress | None
) -> None:
    attempt, pace = running.attempt, running.pace
    if pace.watch.at_s is None and attempt.usage.cpu_s is None:
        return  # Nothing was seen of it.
    step_s = running.clock_step_s
    last = Sample(outcome.ended_at_s - step_s, attempt.usage, progress).later(step_s)
    pace.observe(last.at(attempt.setting))
    if pace.watch.progress and pace.watch.progress.total:
        attempt.progress = pace.watch.progress.fraction
    attempt.saved_j = pace.saved_j
    # A later attempt may have gone on from a checkpoint.
    earlier = running.job.attempts[:-1]
    whole = outcome.succeeded and all(each.trial or each.never_began for each in earlier)
    if whole or pace.watch.is_sure or (attempt.trial and pace.watch.rate.per_s):
        teach(state, running, outcome.ended_at_s if whole else None)


def _hook_node(state: QueueState, job: Job) -> str:
    """Beside the job's log if that is within reach, and else where it was submitted."""
    fleet = state.fleet
    wanted = [*(each.node for each in job.attempts[-1:]), job.origin, *fleet.nodes]
    known = [name for name in wanted if name in fleet.nodes] or wanted
    return next((name for name in known if name not in fleet.lost), known[0])


def _needed(job: int, state: State) -> str:
    if state == "done":
        return f"it was to run only if job {job} failed"
    return f"{_NEEDED} {job}, which {'failed' if state == 'failed' else f'was {state}'}"
