"""A timer good to microseconds. The loop's own is late by more than a fast server takes."""

import asyncio
import ctypes
import os
import time
from collections.abc import Callable

_ABSOLUTE = 1  # TFD_TIMER_ABSTIME


class Alarm:
    """It rings on every turn of the loop from its time on, until it is set again or closed."""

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
