"""Noticing a job that holds its GPUs unused or has hung, and acting on it after a warning."""

from wattshed.control import lifecycle, suspension
from wattshed.control.running.record import Running
from wattshed.control.state.queue_state import QueueState
from wattshed.model.jobs.idle import Waste
from wattshed.model.jobs.job import Notice
from wattshed.model.measurements.sample import Activity, Sample
from wattshed.model.units import format_duration

# A job is hung only once it has stalled for this many times as long as it ever did before.
_STALL_MARGIN = 3.0
# Loading explains unused GPUs, and evaluating a stall, for this long or this many times `after`.
_LONGEST_LOAD_S, _LOAD_MARGIN = 4 * 3600.0, 8.0


def follow(state: QueueState, running: Running, sample: Sample) -> None:
    job, attempt, policy = running.job, running.attempt, state.defaults.idle
    running.activity, before = sample.activity, running.waste
    is_exempt = job.spec.service or job.state == "paused" or attempt.stopping
    running.waste = waste = None if is_exempt else find_waste(sample.activity, policy.after_s)
    was, now = ((each.kind, each.is_total) if each else None for each in (before, waste))
    if is_new := was != now:
        running.warned_at_s = None
        state.replan(afresh=True)
    if waste is None:
        return
    news = f"is {waste.kind}: {waste.text}"
    if not _calls_for_action(state, running, waste):
        running.warned_at_s = None
        if is_new:
            lifecycle.warn(state, running, Notice("idle", news))
    elif running.warned_at_s is None:
        running.warned_at_s = sample.at_s
        done = "stopped" if policy.action == "stop" else "suspended"
        when = format_duration(policy.notice_s)
        news += f". Unless it works, it is {done} in {when}"
        lifecycle.warn(state, running, Notice("idle", news))
    elif sample.at_s - running.warned_at_s >= policy.notice_s:
        if policy.action == "stop":
            lifecycle.stop(state, job, waste.kind)
        else:
            suspension.order_leave(state, running, "idle")


def find_waste(activity: Activity | None, after_s: float) -> Waste | None:
    if activity is None:
        return None
    stalled_s, unused_s = activity.stalled_s or 0.0, activity.unused_s
    excused_s = max(_LONGEST_LOAD_S, _LOAD_MARGIN * after_s)
    if stalled_s >= max(after_s, _STALL_MARGIN * activity.longest_stall_s):
        text = f"it has made no progress for {format_duration(stalled_s)}"
        if activity.flat_s is None or activity.flat_s >= after_s:
            return Waste("hung", text)
        if stalled_s >= excused_s:
            return Waste("hung", f"{text}, though its GPU is at work", is_total=False)
    unused = [seconds for seconds in unused_s if seconds >= after_s]
    if not unused:
        return None
    time = format_duration(min(unused))
    if len(unused) < len(unused_s):
        text = f"{len(unused)} of its {len(unused_s)} GPUs went unused for {time}"
        return Waste("idle", text, is_total=False)
    text = f"its {'GPU has' if len(unused) == 1 else 'GPUs have'} been unused for {time}"
    if activity.quiet_s >= after_s:
        return Waste("idle", text)
    if min(unused) >= excused_s:
        return Waste("idle", f"{text}, though it is busy on the host", is_total=False)
    return None


def _calls_for_action(state: QueueState, running: Running, waste: Waste) -> bool:
    """Of a job that spans nodes, only the first node's GPUs are watched."""
    action = state.defaults.idle.action
    is_sure = waste.is_total and (waste.kind == "hung" or running.job.needs.nodes == 1)
    is_possible = action == "stop" or (
        action == "suspend" and not suspension.refusal(state, running)
    )
    return is_sure and is_possible
