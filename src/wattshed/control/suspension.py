"""Taking a live job off its devices, and putting it back.

A job keeps its devices until its node says that it has left them, and has them again from the
order to return. So two jobs are never told that one card is theirs.
"""

import re
from itertools import chain

from msgspec.structs import replace

from wattshed.control import lifecycle
from wattshed.control.running import power
from wattshed.control.running.record import Running
from wattshed.control.state.queue_state import QueueState
from wattshed.model.jobs.attempt import Absence, Stay
from wattshed.model.jobs.job import Job
from wattshed.model.machines.setting import FOUND
from wattshed.model.measurements.sample import Presence, Sample
from wattshed.model.plan import Movable, Slot
from wattshed.model.units import format_size
from wattshed.planning.timetable import expected_end_s

_NOTEBOOK = re.compile(r"\b(jupyter|jupyterlab|marimo|ipykernel|code-server)\b")
_NOTICES: dict[Absence, str] = {
    "hold": "this job is being suspended by hand",
    "idle": "this job is being suspended, as it is idle",
    "turn": "this job is being suspended for another. It goes on when its turn comes",
}


def refusal(state: QueueState, running: Running, by_hand: bool = False) -> str | None:
    """Why a running job cannot be suspended."""
    job, attempt = running.job, running.attempt
    device = state.cluster.devices.get(attempt.devices[0])
    reasons = (
        (job.spec.suspend is False, "it was submitted with --no-suspend"),
        (not attempt.can_suspend, "an older wattshed started it"),
        (attempt.stopping or attempt.absence or attempt.trial, "it is about to leave anyway"),
        (job.needs.nodes > 1, "it spans nodes"),
        (job.needs.gpus > 1, "it has several GPUs, and the driver cannot suspend NCCL"),
        (running.partner, "it shares its GPU"),
        (device is None or attempt.node in state.fleet.lost, "its device is out of reach"),
        (attempt.suspend_fault and not by_hand, f"the last try failed: {attempt.suspend_fault}"),
    )
    if (why := next((why for holds, why in reasons if holds), None)) or not job.needs.gpus:
        return why
    if device and device.suspend_fault:
        return device.suspend_fault
    if fault := state.estimator.family(job).suspend_fault:
        return f"the driver failed on this program before: {fault}"
    return _lack_of_memory(state, running, size_bytes(running))


def sleep_refusal(state: QueueState, running: Running) -> str | None:
    """Why a service that gives up its own GPU memory cannot leave its cards."""
    attempt = running.attempt
    devices = state.cluster.find(attempt.devices)
    reasons = (
        (running.job.spec.suspend is False, "it was submitted with --no-suspend"),
        (not attempt.can_suspend, "an older wattshed started it"),
        (attempt.stopping or attempt.absence, "it is about to leave anyway"),
        (not devices or attempt.node in state.fleet.lost, "its device is out of reach"),
        (any(each.under_mps for each in devices), "under MPS, freezing it could stall others"),
        (any(each.exclusive for each in devices), "its GPU admits one process at a time"),
        (attempt.suspend_fault, f"the last try failed: {attempt.suspend_fault}"),
    )
    why = next((why for holds, why in reasons if holds), None)
    return why or _lack_of_memory(state, running, _sleeping_bytes(running))


def _sleeping_bytes(running: Running) -> int:
    """A bound on the host memory that its weights take. With --mem, they count against that."""
    needs, peak_bytes = running.job.needs, running.attempt.usage.peak_gpu_memory_bytes
    return 0 if needs.mem_bytes else max((peak_bytes or 0) * needs.gpus, size_bytes(running))


def _lack_of_memory(state: QueueState, running: Running, size: int) -> str | None:
    attempt = running.attempt
    if (most := state.cluster.nodes[attempt.node].memory_bytes) is None:
        return None
    reserved = sum(e.job.needs.mem_bytes for e in state.running.values() if _beside(e, running))
    if reserved + state.parked_bytes(attempt.node) + size > most:
        return f"its machine cannot spare {format_size(size)} of memory for its GPU's state"
    return None


def size_bytes(running: Running) -> int:
    """The host memory that suspending it would take. Its supervisor checks again."""
    now_bytes = running.activity.gpu_memory_bytes if running.activity else 0
    return now_bytes or running.attempt.usage.peak_gpu_memory_bytes or 0


def movable(state: QueueState, now_s: float) -> dict[int, Movable]:
    """The jobs that the planner may suspend, and those that wait to go on."""
    cards = state.cluster.devices
    running = (
        each
        for each in (state.running.values() if state.jobs.ready else ())
        if (card := cards.get(each.attempt.devices[0])) and not card.suspend_fault
        if each.is_back and not why_kept(state, each)
    )
    away = (e for e in state.suspended.values() if e.job.needs.gpus and not e.job.spec.service)
    return {each.job.id: _movable(state, each, now_s) for each in chain(running, away)}


def why_kept(state: QueueState, running: Running) -> str | None:
    """Why a running job is not suspended for another's sake."""
    spec = running.job.spec
    if spec.service or _has_user(running):
        return "it is a service" if spec.service else "someone may be working in it"
    if not running.job.needs.gpus:
        return "it has no GPU to give up"
    times, size = state.estimator.move_times(running.attempt.node), size_bytes(running)
    if spec.restartable and spec.effective_grace_s <= times.out_s(size) + times.back_s(size):
        return "its own checkpoint is quicker"
    return refusal(state, running)


def _movable(state: QueueState, running: Running, now_s: float) -> Movable:
    attempt, times = running.attempt, state.estimator.move_times(running.attempt.node)
    stay, size, ran_s = attempt.stays[-1], size_bytes(running), attempt.seconds(now_s)
    away_s = now_s - attempt.started_at_s - ran_s
    past = stay.end_s or stay.start_s, len(attempt.stays) - 1, ran_s, away_s
    known = Movable(times.out_s(size), times.back_s(size), size, *past)
    if stay.end_s is None:
        return known
    holding = replace(running.holding(), stopping=False)
    rest_s = expected_end_s(holding, stay.end_s) - stay.end_s
    return replace(known, rest_s=rest_s, sigma=holding.sigma)


def hold(state: QueueState, running: Running) -> None:
    if running.attempt.absence:
        _set_absence(state, running, "hold")
    elif not refusal(state, running, by_hand=True):
        order_leave(state, running, "hold")


def sleep(state: QueueState, running: Running) -> None:
    """It is then frozen and held like any other, but leaves a little memory on its cards."""
    if not sleep_refusal(state, running):
        running.attempt.parked_bytes, running.attempt.asleep = _sleeping_bytes(running), True
        _order(state, running, "hold", "this service is going to sleep")


def release(state: QueueState, running: Running) -> None:
    if running.attempt.absence:
        _set_absence(state, running, "turn")


def order_leave(state: QueueState, running: Running, absence: Absence, notice: str = "") -> None:
    attempt = running.attempt
    attempt.parked_bytes, attempt.suspend_fault = size_bytes(running), None
    wake = ". Press Enter to go on" if running.job.spec.interactive and absence != "turn" else ""
    _order(state, running, absence, (notice or _NOTICES[absence]) + wake)


def order_return(state: QueueState, job: Job, slot: Slot, now_s: float) -> None:
    attempt = job.attempts[-1]
    attempt.placement = state.cluster.shares_of(slot.devices)  # Any CPU slots will do.
    attempt.stays += (Stay(now_s, before=attempt.usage),)
    attempt.absence = None
    clock_step_s = state.suspended[job.id].clock_step_s
    state.jobs.move(job, "running")
    running = state.occupy(job)
    running.clock_step_s = clock_step_s
    _order(state, running, None, "this job goes on")
    power.share_budget(state, attempt.node, now_s)
    power.follow_plan(state, running, slot.setting, now_s)


def follow(state: QueueState, running: Running, sample: Sample, now_s: float) -> bool:
    """Act on where a sample says that the job is. Returns whether it is at work."""
    attempt, presence = running.attempt, sample.presence
    if not attempt.moves:
        return True
    if presence is None or presence.move != attempt.moves:
        return False
    before, running.presence = running.presence, presence
    if not attempt.absence:
        if not presence.is_away and (before is None or before.is_away):
            running.present_since_s = sample.wall_s
            running.pace.skip_to(sample.wall_s)
            _learn_time(state, running, presence)
            state.replan()  # Others may now have its host memory, or share its GPU.
        return not presence.is_away
    if running.job.state != "suspended":
        if presence.is_away:
            _note_gone(state, running, presence, min(sample.wall_s, now_s))
        else:
            _give_up(state, running, presence)
    elif not presence.is_away:
        _adopt(state, running, now_s)
    elif presence.has_visitor and _wakes(running):
        _set_absence(state, running, "turn")
    return False


def _order(state: QueueState, running: Running, absence: Absence | None, notice: str) -> None:
    running.attempt.absence, running.notice = absence, notice
    running.attempt.asleep &= absence is not None
    running.attempt.moves += 1
    state.jobs.edited(running.job)
    power.adjust(state, running)


def _set_absence(state: QueueState, running: Running, absence: Absence) -> None:
    running.attempt.absence = absence
    state.jobs.edited(running.job)
    state.replan()


def _note_gone(state: QueueState, running: Running, presence: Presence, at_s: float) -> None:
    job, attempt = running.job, running.attempt
    at_s = max(at_s, attempt.stays[-1].start_s)
    lifecycle.note_work_left(running, max(at_s - presence.seconds, attempt.stays[-1].start_s))
    if running.pace.watch.is_sure:
        lifecycle.teach(state, running)
    _learn_time(state, running, presence)
    attempt.kept_bytes = presence.kept_bytes
    attempt.parked_bytes = attempt.parked_bytes if attempt.asleep else presence.moved_bytes
    attempt.change_to(FOUND)
    state.vacate(running, at_s)
    state.park(running)
    state.jobs.move(job, "suspended")
    running.waste = running.activity = running.ceiling_w = None
    power.share_budget(state, attempt.node, at_s)
    state.watts_queue.note_room(attempt.node)
    state.replan(afresh=True)


def _give_up(state: QueueState, running: Running, presence: Presence) -> None:
    why = running.attempt.suspend_fault = presence.obstacle or "no reason was given"
    if presence.is_unfit:
        state.estimator.learn_suspend_fault(running.job, why)
    _order(state, running, None, f"this job could not be suspended, and goes on: {why}")
    state.replan(afresh=True)


def _adopt(state: QueueState, running: Running, now_s: float) -> None:
    """A database restored from its backup can have a job suspended that has since gone on."""
    job, attempt = running.job, running.attempt
    if all(id in state.cluster.devices and id not in state.holder for id in attempt.devices):
        order_return(state, job, Slot(job.id, attempt.node, attempt.devices, now_s, None), now_s)


def _learn_time(state: QueueState, running: Running, presence: Presence) -> None:
    if presence.moved_bytes and presence.seconds:
        times = presence.moved_bytes, presence.seconds
        state.estimator.learn_move(running.attempt.node, presence.is_away, *times)


def _wakes(running: Running) -> bool:
    """A training that was held by hand must stay so when its metrics are next scraped."""
    absence = running.attempt.absence
    return absence == "idle" or (absence == "hold" and _has_user(running))


def _has_user(running: Running) -> bool:
    spec = running.job.spec
    return spec.interactive or bool(_NOTEBOOK.search(" ".join(spec.command)))


def _beside(one: Running, other: Running) -> bool:
    return any(share.node == other.attempt.node for share in one.attempt.placement)
