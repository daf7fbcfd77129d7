"""What `measure` costs to start and to keep sampling, beside Zeus, on two stand-in GPUs.

Zeus needs an environment of its own:  python -m venv /tmp/zeus && /tmp/zeus/bin/pip install zeus
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from reference import machine

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.standin.nvml import A100, V100, Nvml, build_library
from wattshed.report.table import render_table

STARTS, LONG_S = 9, 20
OURS = "import time, wattshed\nwith wattshed.measure(): time.sleep({})"
ZEUS = """import time
from zeus.monitor import ZeusMonitor
monitor = ZeusMonitor()
monitor.begin_window("w", sync_execution=False)
time.sleep({})
monitor.end_window("w", sync_execution=False)
"""


def cpu_s(command: list[str], seconds: float) -> float:
    """User and system time, with that of every child that it waited for."""
    child = subprocess.Popen([word.format(seconds) for word in command], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zeus", metavar="PYTHON", help="a Python that has Zeus")
    zeus = parser.parse_args().zeus
    tools = {
        "wattshed measure": [
            str(Path(sys.executable).with_name("wattshed")),
            "measure",
            "sleep",
            "{}",
        ],
        "wattshed.measure()": [sys.executable, "-c", OURS],
        **({"Zeus": [zeus, "-c", ZEUS]} if zeus else {}),
    }
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            Nvml.create(f"{folder}/nvml", build_library(folder), [A100, V100]).environment
        )
        # Every tool runs from compiled modules, as it would once installed.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = folder
        rounds = [{name: cpu_s(tool, 0) for name, tool in tools.items()} for _ in range(STARTS + 1)]
        rows = []
        for name, tool in tools.items():
            start_s = statistics.median(one[name] for one in rounds[1:])
            share = "none" if name == "Zeus" else f"{(cpu_s(tool, LONG_S) - start_s) / LONG_S:.2%}"
            rows.append([name, f"{start_s * 1000:.0f}", share])
    print(machine())
    print(render_table(["tool", "ms of CPU to start and end", "sampling, of a core"], rows))


if __name__ == "__main__":
    main()
