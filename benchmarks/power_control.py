"""A two-minute job on a stand-in card, in an unprivileged queue, through the root helper.

    sudo python benchmarks/power_control.py

It installs the helper under a scratch root, and changes nothing on the host.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from reference import machine

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.standin.nvml import FOLDER, RTX_3090, Fault, Nvml, build_library
from tests.standin.unprivileged import AS_NOBODY, NOBODY, root_helper

WORK_S, FOUND_W = 120, 200


def wattshed(*words: str) -> str:
    command = [*AS_NOBODY, sys.executable, "-m", "wattshed", *words]
    return subprocess.check_output(command, cwd="/", text=True, stderr=subprocess.DEVNULL)


def main() -> None:
    if os.geteuid():
        sys.exit("This needs root, to run the helper and to act as another user.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder, home = Path(name), Path(name, "home")
        folder.chmod(0o755)
        nvml = Nvml.create(folder / "state", build_library(folder), [RTX_3090], tick_s=0.1)
        card = nvml[0]
        card.faults = Fault.ROOT_ONLY
        home.mkdir()
        (home / "config.toml").write_text("[power]\ncontrol = true\n")
        os.chown(home, NOBODY, NOBODY)
        os.environ.update(nvml.environment, WATTSHED_HOME=str(home), WATTSHED_RUN_DIR=name)
        with root_helper(folder / "root"):
            wattshed("daemon", "start")
            before_j = card.energy_j
            trainer = f"exec {sys.executable} {FOLDER}/trainer.py {WORK_S}"
            job = json.loads(wattshed("submit", "--wait", "--json", "sh", "-c", trainer))
            used_j = card.energy_j - before_j
            wattshed("daemon", "stop")
    print(f"On a stand-in card; {machine()}")
    print(f"slowdown        {job['seconds'] / WORK_S - 1:.1%}, start-up included")
    print(f"energy saved    {1 - used_j / (WORK_S * FOUND_W):.1%}, by the card's own count")
    print(f"as reported     {job['saved_j'] / (job['saved_j'] + job['gpu_energy_j']):.1%}")
    print(f"joules reported {job['gpu_energy_j']:,.0f}, and the card's own {used_j:,.0f}")
    print(f"limit after     {card.limit_w:g} W")


if __name__ == "__main__":
    main()
