"""A real queue that a benchmark has to itself."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

COMMAND = [sys.executable, "-m", "wattshed"]


@contextmanager
def scratch_queue() -> Iterator[Path]:
    """Its home, which `WATTSHED_HOME` names from here on."""
    with tempfile.TemporaryDirectory(prefix="wattshed-", ignore_cleanup_errors=True) as home:
        os.environ["WATTSHED_HOME"] = home
        try:
            yield Path(home)
        finally:
            subprocess.run([*COMMAND, "cancel", "--mine"], capture_output=True)
            subprocess.run([*COMMAND, "daemon", "stop"], capture_output=True)
