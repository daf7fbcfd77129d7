"""Telling the queue how far a job has come."""

import os
import time
from contextlib import suppress

from wattshed.host.files import write_atomically

_INTERVAL_S = 0.1
_written_at_s = float("-inf")


def progress(done: float, total: float) -> None:
    """Report that `done` of `total` steps are finished. Outside a job, this does nothing.

    It is cheap enough to call at every step, and a full disk never makes it raise.
    """
    global _written_at_s
    path = os.environ.get("WATTSHED_PROGRESS_FILE")
    if not path or (time.monotonic() - _written_at_s < _INTERVAL_S and done < total):
        return
    _written_at_s = time.monotonic()
    with suppress(OSError):
        write_atomically(path, f"{float(done)!r} {float(total)!r}\n".encode(), durable=False)
