"""Ending an attempt's processes, in its supervisor or where it has none.

Killing a process that the driver has restored, while it is on its GPU, has been reported to hang
the host. So such a process is first suspended again.
"""

import math
import os
import signal
import time
from collections.abc import Callable

from wattshed.hardware.checkpoint import move
from wattshed.host.files import try_lock
from wattshed.host.processes import boot_id, catches, end_processes, read_process, send_signal
from wattshed.model.jobs.attempt import Outcome, Usage
from wattshed.model.jobs.spec import GRACE_S
from wattshed.node.containers import kill_containers
from wattshed.node.enclosure.base import Enclosure
from wattshed.node.enclosure.kinds import recover_enclosure
from wattshed.node.folder import AttemptFolder
from wattshed.node.frozen_code import finish_lost_copy
from wattshed.node.messages import ExitRecord


def end_job(
    folder: AttemptFolder,
    enclosure: Enclosure,
    grace_s: float | None,
    hang_up: bool,
    pause: Callable[[float], None] = time.sleep,
) -> None:
    """`Enclosure.end`, for any job."""
    if (parking := folder.parking()) and not parking.is_out:
        if grace_s is not None:
            suspend_again(folder, but_term_handlers=True)
            end_processes(enclosure.processes, math.inf, hang_up, pause, timeout_s=grace_s)
        suspend_again(folder)
        grace_s = None
    enclosure.end(grace_s, hang_up, pause)
    kill_containers(folder)


def suspend_again(folder: AttemptFolder, but_term_handlers: bool = False) -> None:
    """One that handles TERM may need its GPU to save a checkpoint."""
    if (parking := folder.parking()) is None or parking.is_out:
        return
    for pid, start_ticks in parking.processes:
        process = read_process(pid)
        is_spared = but_term_handlers and catches(pid, signal.SIGTERM)
        if process and process.start_ticks == start_ticks and not (process.zombie or is_spared):
            send_signal([process], signal.SIGCONT)
            move("out", [pid], parking.size_bytes)


def give_up(folder: AttemptFolder, why: str) -> None:
    """End the attempt from the agent's own process, where no supervisor can be started."""
    if (lock := try_lock(folder.lock)) is None:
        return
    try:
        if not folder.exit_record():
            never = ExitRecord(Outcome(time.time(), cause="no_supervisor", detail=why, seconds=0.0))
            folder.write_exit_record(recover(folder) if folder.is_claimed() else never)
    finally:
        os.close(lock)


def recover(folder: AttemptFolder) -> ExitRecord:
    """The supervisor died. End what is left of its job, so that the devices are really free."""
    claim, status = folder.claim(), folder.status()
    usage = status.sample.usage if status else Usage()
    ended_at_s, seconds = (status.sample.wall_s, status.sample.seconds) if status else (0.0, None)
    # Only a loss of power tears a claim.
    restarted = claim is None or claim.boot_id != boot_id()
    if claim is None or not restarted:
        enclosure = recover_enclosure(folder)
        ran_on = bool(enclosure.processes())
        end_job(folder, enclosure, claim.grace_s if claim else GRACE_S, hang_up=True)
        enclosure.remove()
        if ran_on:
            restarted, ended_at_s = False, time.time()
            seconds = time.monotonic() - claim.began_s if claim and claim.began_s else None
    detail = "the machine restarted" if restarted else "its supervisor died"
    notes = finish_lost_copy(folder)
    lost = Outcome(ended_at_s, cause="lost", detail=detail, seconds=seconds, code_notes=notes)
    return ExitRecord(lost, usage)
