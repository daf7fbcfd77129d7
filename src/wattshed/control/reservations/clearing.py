"""Making jobs leave a card in time for its reservation."""

from wattshed.control import lifecycle, suspension
from wattshed.control.reservations.rule import limit_left_s, next_on, time_to_yield_s
from wattshed.control.running import power
from wattshed.control.running.record import Running
from wattshed.control.state.queue_state import QueueState
from wattshed.model.deadlines import format_time
from wattshed.model.jobs.reservation import Reservation
from wattshed.model.machines.device import Device

_NOTICE_S = 3600.0


def review(state: QueueState, now_s: float) -> None:
    """After each event. The samples of the jobs in question keep this going."""
    coming = (r for r in state.reservations if r.from_s - _NOTICE_S <= now_s < r.until_s)
    for card in state.cluster.find(dict.fromkeys(id for each in coming for id in each.devices)):
        for running in map(state.running.__getitem__, state.jobs_on(card.id)):
            reservation = next_on(state, card.id, now_s, running.job)
            if reservation and not (running.attempt.stopping or running.attempt.absence):
                _clear(state, running, card, reservation, now_s)


def warning(state: QueueState, running: Running) -> str | None:
    if (reservation := running.told_of) is None or reservation not in state.reservations:
        return None
    fate = "stopped and queued again" if running.job.spec.is_repeatable else "stopped"
    if _is_to_be_suspended(state, running):
        fate = "suspended until that ends"
    return (
        f'its GPU is reserved for "{reservation.name}" from {format_time(reservation.from_s)}. '
        f"If it has not ended, it is {fate}"
    )


def _clear(
    state: QueueState, running: Running, card: Device, reservation: Reservation, now_s: float
) -> None:
    job, left_s = running.job, reservation.from_s - now_s
    if left_s > _NOTICE_S or limit_left_s(state, job, now_s) < left_s:
        return
    is_due = left_s <= time_to_yield_s(state, job, card)
    if is_due and _is_to_be_suspended(state, running):
        notice = f'this job is being suspended until the reservation "{reservation.name}" ends'
        suspension.order_leave(state, running, "turn", notice)
    elif left_s <= 0 or (is_due and job.spec.restartable):
        lifecycle.stop(state, job, "reservation")
    elif running.told_of != reservation:
        running.told_of = reservation
        running.notice = warning(state, running)
        power.adjust(state, running)


def _is_to_be_suspended(state: QueueState, running: Running) -> bool:
    return not (running.job.spec.restartable or suspension.refusal(state, running))
