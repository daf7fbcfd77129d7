"""What `control` makes of the events that concern nodes."""

from msgspec.structs import replace

from wattshed.control import events, idling, lifecycle, suspension, time_limits
from wattshed.control.instructions import Forget, Stop
from wattshed.control.running import power, sharing
from wattshed.control.running.parts import note_usage
from wattshed.control.running.record import Running
from wattshed.control.starts import trial_is_over
from wattshed.control.state.queue_state import QueueState
from wattshed.model.jobs.attempt import AttemptKey, Outcome
from wattshed.model.jobs.job import Job
from wattshed.model.machines.device import Node


def joined(state: QueueState, event: events.NodeJoined) -> None:
    name, expected = event.node.name, set()
    _describe(state, event.node, state.fleet.lost - {name}, event.at_s)
    for job in [job for job in state.jobs.values() if job.hooks]:
        expected |= {
            lifecycle.run_hook(state, job, hook) for hook in job.hooks if hook.node == name
        }
    for job in state.jobs_at(name):
        attempt = job.attempts[-1]
        expected.add(job.key)
        if attempt.stopping:
            lifecycle.order_stop(state, job, name, attempt.stopping)
        elif attempt.confirmed and attempt.node == name and job.key not in event.attempts:
            # To start it again would be to run it twice.
            lifecycle.write_off(state, job, name, f"{name} has lost its record of it", event.at_s)
        else:
            lifecycle.order_start(state, job, next(s for s in attempt.placement if s.node == name))
            power.adjust(state, state.suspended.get(job.id) or state.running[job.id])
    stale = [key for key in event.attempts if key not in expected]
    state.change_fleet(stale={**state.fleet.stale, name: frozenset(stale)})
    for key in stale:
        state.emit(Stop(name, key, "stale"))


def changed(state: QueueState, event: events.NodeChanged) -> None:
    _describe(state, event.node, state.fleet.lost, event.at_s)


def lost(state: QueueState, event: events.NodeLost) -> None:
    _describe(state, event.node, state.fleet.lost | {event.node.name}, event.at_s)
    for job in state.jobs_at(event.node.name):
        state.jobs.save(job)


def overdue(state: QueueState, event: events.NodeOverdue) -> None:
    for job in state.jobs_at(event.name) if event.name in state.fleet.lost else ():
        if _may_give_up(job):
            lifecycle.write_off(
                state, job, event.name, f"{event.name} was out of reach", event.at_s
            )


def left(state: QueueState, event: events.NodeLeft) -> None:
    name, why = event.name, f"{event.name} left the cluster"
    state.change_fleet(lost=state.fleet.lost | {name})
    for job in state.jobs_at(name):
        lifecycle.write_off(state, job, name, why, event.at_s)
    for job in state.jobs.values():
        for hook in [hook for hook in job.hooks if hook.node == name]:
            key = AttemptKey(job.id, hook.number, hook=True)
            lifecycle.hook_ran(state, key, Outcome(event.at_s, cause="lost", detail=why))
    nodes = {each: node for each, node in state.fleet.nodes.items() if each != name}
    state.change_fleet(nodes=nodes, lost=state.fleet.lost - {name})


def drop_unknown(state: QueueState, at_s: float) -> None:
    """A node that holds jobs and is no member has left, and nothing would ever end them."""
    named = {share.node for each in state.records() for share in each.attempt.live_shares}
    named |= {hook.node for job in state.jobs.values() for hook in job.hooks}
    unknown = named - state.fleet.nodes.keys()
    state.change_fleet(lost=state.fleet.lost | unknown)
    for name in sorted(unknown):
        left(state, events.NodeLeft(at_s, name))


def started(state: QueueState, event: events.Started) -> None:
    running = _running(state, event.key, event.node)
    if running and (attempt := running.attempt).node == event.node:
        attempt.confirmed = True  # Not worth a write to the disk of its own.
        port = event.port if running.job.spec.service else attempt.port
        said = event.git or attempt.git, port, event.is_copied
        if (attempt.git, attempt.port, attempt.is_copied) != said:
            attempt.git, attempt.port, attempt.is_copied = said
            state.jobs.save(running.job)


def sampled(state: QueueState, event: events.Sampled) -> None:
    if (running := _running(state, event.key, event.node)) is None:
        return
    job, attempt, sample = running.job, running.attempt, event.sample
    attempt.usage = note_usage(attempt, event.node, sample.usage)
    if event.node != attempt.node:  # The first node's progress stands for all.
        return
    if running.follow_clock(sample):
        sharing.begin(state, running, sample.wall_s)
        state.jobs.save(job)
    if not suspension.follow(state, running, sample, event.at_s):
        return
    sample = replace(sample, usage=attempt.usage).later(running.clock_step_s)
    # Progress from before a suspension would count the time away as work.
    is_old = attempt.moves and sample.progress and sample.progress.at_s < running.present_since_s
    sample = replace(sample, progress=None) if job.spec.service or is_old else sample
    sample = running.with_total(sample)
    idling.follow(state, running, sample)
    time_limits.follow(state, running, sample)
    devices = state.cluster.find(attempt.devices)
    running.observe(sample, devices, state.plan.pressure)
    power.apply_wanted(state, running, sample.at_s)
    if has_lesson := running.take_lesson():
        lifecycle.teach(state, running)
    if (running.take_new_end(sample.at_s) or has_lesson) and state.jobs.ready:
        state.replan(afresh=True)
    sharing.observe(state, running, sample)
    if attempt.trial and not attempt.stopping and trial_is_over(running.pace, event.at_s):
        lifecycle.stop(state, job, "trial")


def exited(state: QueueState, event: events.Exited) -> None:
    if event.key in (stale := state.fleet.stale.get(event.node, frozenset())):
        state.change_fleet(stale={**state.fleet.stale, event.node: stale - {event.key}})
    elif event.key.hook:
        lifecycle.hook_ran(state, event.key, event.outcome)
    elif running := _running(state, event.key, event.node):
        lifecycle.finish_part(state, running, event)
    state.emit(Forget(event.node, event.key))


def _describe(state: QueueState, node: Node, lost: frozenset[str], at_s: float) -> None:
    state.watts_queue.note_room(node.name)
    state.change_fleet(nodes={**state.fleet.nodes, node.name: node}, lost=lost)
    power.share_budget(state, node.name, at_s)


def _running(state: QueueState, key: AttemptKey, node: str) -> Running | None:
    """Reports of any attempt but a job's live one are stale."""
    running = state.record(key.job)
    shares = running.attempt.live_shares if running and running.job.key == key else ()
    return running if any(each.node == node for each in shares) else None


def _may_give_up(job: Job) -> bool:
    """Whether it is harmless that the job may still be running on a node that is out of reach."""
    stopping = job.attempts[-1].stopping
    # Its other parts have failed, and their devices stay idle until this one is accounted for.
    has_failed_for_good = stopping == "peer" and job.retries_used >= job.spec.retries
    return job.spec.restartable or stopping == "cancel" or has_failed_for_good
