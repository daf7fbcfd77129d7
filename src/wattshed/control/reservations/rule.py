"""A job may start on a card before its reservation if it will have ended, or can yield."""

from math import exp, inf

from wattshed.control.state.queue_state import QueueState
from wattshed.model.jobs.job import Job
from wattshed.model.jobs.reservation import Reservation
from wattshed.model.machines.device import Device
from wattshed.model.plan import Slot

# An estimate is trusted if the job has room for this many times as long, and this many sigmas.
_LEAST_MARGIN, _SIGMAS = 2.0, 3.0
_TRUSTED = "given", "measured", "history", "expected"
# For an order to reach its node, and for a supervisor to start or end.
_SLACK_S = 5.0
# A job is not started only to be sent away again sooner than this.
_WORTH_STARTING_S = 60.0


def find(state: QueueState, name: str | None, at_s: float) -> Reservation | None:
    """Once it is over, its jobs are like any other."""
    return next((r for r in state.reservations if r.name == name and at_s < r.until_s), None)


def next_on(
    state: QueueState, card: str, at_s: float, job: Job | None = None
) -> Reservation | None:
    """The one that has the card then, or else the next. The job's own does not count."""
    own = job.spec.reservation if job else None
    found = (r for r in state.reservations if at_s < r.until_s and card in r.devices)
    return next((each for each in found if each.name != own), None)


def next_change_s(state: QueueState, now_s: float) -> float | None:
    times_s = (each_s for r in state.reservations for each_s in (r.from_s, r.until_s))
    return min((each_s for each_s in times_s if each_s > now_s), default=None)


def bar(state: QueueState, job: Job, card: Device, at_s: float) -> Reservation | None:
    """The reservation that keeps the job from starting on the card at that time."""
    # A suspended job has only one card to go to.
    own = None if job.state == "suspended" else find(state, job.spec.reservation, at_s)
    if own and (at_s < own.from_s or card.id not in own.devices):
        return own
    if (other := next_on(state, card.id, at_s, job)) is None:
        return None
    if job.spec.restartable or (state.demands.may_suspend(job) and not card.suspend_fault):
        room_s = time_to_yield_s(state, job, card) + _WORTH_STARTING_S
    else:
        # Otherwise a later reservation could make an earlier one useless.
        room_s = _WORTH_STARTING_S if own else _safe_run_s(state, job, card)
    return other if at_s + min(room_s, limit_left_s(state, job, at_s)) >= other.from_s else None


def is_barred(state: QueueState, slot: Slot, at_s: float) -> bool:
    job = state.jobs.get(slot.job) if state.reservations else None
    cards = state.cluster.find(slot.devices)
    return bool(job and job.needs.gpus and any(bar(state, job, card, at_s) for card in cards))


def time_to_yield_s(state: QueueState, job: Job, card: Device) -> float:
    """A job's own checkpoint comes first, since a suspended job cannot move to another card."""
    if job.spec.restartable:
        return job.spec.effective_grace_s + _SLACK_S
    times = state.estimator.move_times(card.node)
    return _LEAST_MARGIN * times.out_s(card.memory_bytes or 0) + _SLACK_S


def limit_left_s(state: QueueState, job: Job, now_s: float) -> float:
    """The longest that its time limit may still let it run."""
    attempt = job.live_attempt
    stretch = max(1 + state.demands.of(job).max_slowdown, attempt.stretch if attempt else 1.0)
    if (limit_s := state.time_limit_s(job, stretch)) is None:
        return inf
    return max(limit_s - (attempt.seconds(now_s) if attempt else 0.0), 0.0)


def with_margin(seconds: float, sigma: float) -> float:
    return seconds * max(_LEAST_MARGIN, exp(min(_SIGMAS * sigma, 50.0))) + _SLACK_S


def _safe_run_s(state: QueueState, job: Job, card: Device) -> float:
    demand = state.demands.of(job)
    is_trusted = demand.profile and demand.profile.basis in _TRUSTED
    was_wrong = any(each.stopping == "reservation" for each in job.attempts)
    if not is_trusted or was_wrong or (curve := demand.curve_on(card)) is None:
        return inf
    return with_margin(demand.work / curve.points[0].speed, curve.sigma)
