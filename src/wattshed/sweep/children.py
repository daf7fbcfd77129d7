"""The processes that do a sweep's work: started with a thread count, and always ended."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import IO

from wattshed.host.processes import families, send_signal

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "NPROC",  # XLA's
)
_GRACE_S = 5.0
_TAIL_BYTES = 2000


class RunFailedError(Exception):
    """One run has no result. The sweep goes on."""


class Child:
    """It stays in our process group, so that whatever ends the group ends it too."""

    def __init__(
        self,
        command: Sequence[str | bytes],
        environment: Mapping[str, str],
        threads: int | None,
        log: IO[bytes],
        stdin: int = subprocess.DEVNULL,
    ) -> None:
        self._log, self._log_start = log, log.seek(0, os.SEEK_END)
        cores = os.sched_getaffinity(0)
        if threads is not None:
            # The variables reach the usual libraries, and the cores that it inherits bind the rest.
            environment = {**environment, **dict.fromkeys(_THREAD_VARIABLES, str(threads))}
            os.sched_setaffinity(0, sorted(cores)[:threads])
        try:
            self._process = subprocess.Popen(
                command, stdin=stdin, stdout=log, stderr=log, env=environment
            )
        except OSError as error:
            raise RunFailedError(f"it did not start: {error.strerror}") from None
        finally:
            os.sched_setaffinity(0, cores)
        try:
            self._handle: int | None = os.pidfd_open(self._process.pid)
        except (OSError, AttributeError):  # before Linux 5.3
            self._handle = None

    def has_ended(self, timeout_s: float) -> bool:
        if self._handle is not None:
            select.select([self._handle], [], [], timeout_s)
            return self._process.poll() is not None
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return False
        return True

    def failure(self) -> str | None:
        """How it ended, with its last words, unless it succeeded."""
        status = self._process.wait()
        if status == 0:
            return None
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _TAIL_BYTES, self._log_start))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        how = f"exit status {status}" if status > 0 else signal.strsignal(-status) or "a signal"
        return f"{how}: {lines[-1][:200]}" if lines else how

    def end(self) -> None:
        if self._process.poll() is None:
            family = families(lambda process: process.pid == self._process.pid)
            send_signal(family, signal.SIGTERM)
            self._process.terminate()
            deadline_s = time.monotonic() + _GRACE_S
            while not self.has_ended(0.05) and time.monotonic() < deadline_s:
                pass
            send_signal(family, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
        if self._handle is not None:
            os.close(self._handle)
            self._handle = None
