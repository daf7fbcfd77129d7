"""Why an attempt is stopped, its time limits and grace, and the signals that it is sent."""

import signal
import time

from wattshed.host.processes import families, read_file, send_signal
from wattshed.model.jobs.attempt import StopReason
from wattshed.model.jobs.signals import TASK_STARTER
from wattshed.model.jobs.spec import Signal
from wattshed.node.enclosure.base import Enclosure
from wattshed.node.messages import Order

# The most grace for a job that uses what is someone else's, or that has no GPU to save from.
_SHORT_GRACE_S = 10.0
# A signal at the very start would end a job before it could set a handler.
_START_UP_S = 30.0


class Stop:
    """The first reason stands. A `keep_` method returns within how long to call it again."""

    def __init__(self, order: Order, enclosure: Enclosure) -> None:
        self.reason: StopReason | None = None
        self._order, self._enclosure = order, enclosure
        # The time limit that its --signal has been sent for.
        self._warned_of_s: float | None = None

    def request(self, reason: StopReason) -> None:
        self.reason = self.reason or reason

    def grace_s(self, is_off_its_gpu: bool) -> float | None:
        # A stale one's last checkpoint could overwrite those of the attempt that replaced it.
        if self.reason == "stale":
            return None
        grace_s = self._order.grace_s
        if times_s := self._order.stop_between_s:
            grace_s = min(grace_s, max(times_s[1] - time.time(), 0.0))
        return min(grace_s, _SHORT_GRACE_S) if self.reason == "stray" or is_off_its_gpu else grace_s

    def keep_time_limit(self, limit_s: float | None, run_s: float) -> float | None:
        if limit_s is None or self.reason:
            return None
        if (left_s := limit_s - run_s) <= 0:
            self.request("time_limit")
        elif (warning := self._order.signal) and self._warned_of_s != limit_s:
            if (due_s := warning_at_s(warning, limit_s) - run_s) > 0:
                return due_s
            self._warned_of_s = limit_s
            deliver(warning, self._enclosure)
        return left_s

    def keep_to_allocation(self) -> float | None:
        if not self._order.stop_between_s or self.reason:
            return None
        if (left_s := self._order.stop_between_s[0] - time.time()) <= 0:
            self.request("allocation")
        return left_s


def warning_at_s(warning: Signal, time_limit_s: float) -> float:
    """How far into the attempt its --signal is due."""
    return max(time_limit_s - warning.before_s, min(_START_UP_S, time_limit_s / 2))


def deliver(wanted: Signal, enclosure: Enclosure) -> None:
    processes = enclosure.processes()
    if wanted.to == "command":
        processes = [each for each in processes if each.pid == enclosure.command_pid]
    elif wanted.to == "tasks":
        name = f"{TASK_STARTER}\n".encode()
        starters = {each.pid for each in processes if read_file(each.pid, "comm") == name}
        processes = families(lambda each: each.parent in starters)
    send_signal(processes, signal.Signals[f"SIG{wanted.name}"])
