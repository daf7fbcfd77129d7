"""Running wattshed, and scripts that use it, as children of a test."""

import subprocess
import sys
from contextlib import contextmanager

from tests.standin.nvml import FOLDER


def wattshed(*words, **options):
    command = [sys.executable, "-m", "wattshed", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)


def python(code):
    """The command that runs `code`, which can import the stand-in's `nvml`."""
    return [sys.executable, "-c", f"import sys; sys.path.insert(0, {FOLDER!r})\n{code}"]


@contextmanager
def started(command, **options):
    """A child in its own session, with pipes. It is killed if it outlasts the block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **options}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()
