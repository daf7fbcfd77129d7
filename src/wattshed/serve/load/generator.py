"""The open loop: each request goes out when it is due, whether or not earlier ones are answered."""

import asyncio
import ctypes
import os
import resource
import time
from collections.abc import Callable, Sequence
from time import monotonic

from wattshed.serve.http import sleep_unless
from wattshed.serve.load.record import Client, Record
from wattshed.serve.load.schedule import Schedule

# Linux has about 28,000 ports to connect from.
MAX_IN_FLIGHT = 20_000
HOPELESS_LAG_S = 2.0

_SPARE_FILES = 64
_SENDS_A_TURN = 32  # When it is behind, answers must still be read, to free their connections.
_EXPIRY_PERIOD_S = 0.25

_ABSOLUTE = 1  # TFD_TIMER_ABSTIME


async def offer(
    clients: Sequence[Client],
    schedule: Schedule,
    body: Callable[[int], bytes],
    timeout_s: float,
    record: Record,
) -> None:
    """The clock starts here, so whatever takes time to set up must be done."""
    sender = _Sender(clients, schedule.times_s, body, record)
    try:
        while not record.settled.is_set():
            await sleep_unless(record.settled, min(_EXPIRY_PERIOD_S, timeout_s))
            for client in clients:
                client.expire(monotonic() - timeout_s)
    finally:
        sender.alarm.close()
    if len(record.lags_s) == len(schedule.times_s):
        await asyncio.sleep(sender.start_s + schedule.duration_s - monotonic())


class _Sender:
    def __init__(
        self,
        clients: Sequence[Client],
        times_s: Sequence[float],
        body: Callable[[int], bytes],
        record: Record,
    ) -> None:
        self._sends = [client.send for client in clients]
        self._times_s, self._body, self._record = times_s, body, record
        self._files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(MAX_IN_FLIGHT, self._files - _SPARE_FILES)
        self.alarm = Alarm(self._send_what_is_due)
        self.start_s = monotonic()
        self.alarm.set(self.start_s + times_s[0])

    def _send_what_is_due(self) -> None:
        record, times_s, sends = self._record, self._times_s, self._sends
        first = len(record.lags_s)
        for number in range(first, first + _SENDS_A_TURN):
            if number == len(times_s):
                self._stop()
                return
            due_s = self.start_s + times_s[number]
            lag_s = monotonic() - due_s
            if lag_s < 0:
                self.alarm.set(due_s)
                return
            if lag_s > HOPELESS_LAG_S or record.in_flight >= self._most or record.fell_behind:
                self._give_up(lag_s)
                return
            record.lags_s.append(lag_s)
            record.in_flight += 1
            sends[number % len(sends)](record, number, due_s, self._body(number))

    def _give_up(self, lag_s: float) -> None:
        record = self._record
        if lag_s > HOPELESS_LAG_S:
            record.fell_behind = f"the generator fell {lag_s:.1f} s behind, and stopped"
        elif record.in_flight >= MAX_IN_FLIGHT:
            record.hit_max_in_flight = True
        elif record.in_flight >= self._most:
            record.fell_behind = (
                f"the generator may open only {self._files:,} files: see ulimit -Hn"
            )
        self._stop()

    def _stop(self) -> None:
        self.alarm.close()
        self._record.end_sending()


class Alarm:
    """A timer good to microseconds. The loop's own is late by more than a fast server takes.

    It rings on every turn of the loop from its time on, until it is set again or closed.
    """

    def __init__(self, ring: Callable[[], None]) -> None:
        # Python has its own timerfd from 3.13. PyDLL keeps the GIL through these quick calls.
        libc = ctypes.PyDLL(None, use_errno=True)
        self._descriptor: int = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._settime = libc.timerfd_settime
        self._times = (ctypes.c_long * 4)()  # struct itimerspec: the interval, then the time
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, ring)

    def set(self, monotonic_s: float) -> None:
        self._times[2] = whole = int(monotonic_s)
        self._times[3] = int((monotonic_s - whole) * 1e9)
        self._settime(self._descriptor, _ABSOLUTE, self._times, None)

    def close(self) -> None:
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1
