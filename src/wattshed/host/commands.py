"""What `wattshed` and Slurm's commands do alike: start quickly, and end with no traceback."""

import gc
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from wattshed.model.errors import WattshedError

INTERRUPTED = 130  # The exit status after Ctrl-C.
_BROKEN_PIPE = 141


def run_command(run: Callable[[], int | None], on_error: Callable[[WattshedError], int]) -> int:
    """The exit status. `on_error` prints an error, and says which status it has."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = run() or 0
        sys.stdout.flush()
    except WattshedError as error:
        return on_error(error)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes again at exit, which would print the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except OSError as error:
        name = os.fsdecode(error.filename) if isinstance(error.filename, bytes) else error.filename
        place = f"{name}: " if name else ""
        return on_error(WattshedError(f"{place}{error.strerror or error}"))
    return status


@contextmanager
def uncollected() -> Iterator[None]:
    """For work that makes many objects and no garbage, such as imports or reading a large file."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
