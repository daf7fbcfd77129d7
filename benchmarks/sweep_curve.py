"""Whether a sweep finds the best limit of a measured curve, replayed on a stand-in V100.

The curves are from the Zeus traces (ml-energy/zeus, Apache-2.0). The job draws the trace's watts
for the trace's time, scaled down, and the sweep sees only the card and the clock.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from reference import machine, shared_path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.standin.nvml import V100, Nvml, build_library
from tests.standin.running import python
from wattshed.report.table import render_table

RUN_S = 1.5
JOB = """
import nvml, time
card = nvml.my_card()
seconds, card.draw_w = {curve}[card.limit_w]
time.sleep(seconds)
card.draw_w = 0
"""

Curve = dict[int, tuple[float, float]]


def curves() -> dict[str, Curve]:
    """For each network, its largest batch: seconds and watts by limit."""
    with shared_path("data", "zeus", "summary_power_v100.csv").open() as file:
        rows = list(csv.DictReader(file))
    found: dict[str, Curve] = {}
    for network in sorted({row["network"] for row in rows}):
        own = [row for row in rows if row["network"] == network]
        chosen = max((int(row["batch_size"]), row["optimizer"]) for row in own)
        own = [row for row in own if (int(row["batch_size"]), row["optimizer"]) == chosen]
        fastest_s = min(float(row["time_per_epoch"]) for row in own)
        found[network] = {
            int(row["power_limit"]): (
                float(row["time_per_epoch"]) / fastest_s * RUN_S,
                min(float(row["average_power"]), int(row["power_limit"])),
            )
            for row in own
        }
    return found


def replay(curve: Curve, folder: str) -> list[str]:
    sweep = [sys.executable, "-m", "wattshed", "power", "sweep", "--json", "--settle", "0s"]
    options = [
        "--out",
        folder,
        "--restart",
        "--repeat",
        "2",
        "--",
        *python(JOB.format(curve=curve)),
    ]
    results = json.loads(subprocess.check_output([*sweep, *options], stderr=subprocess.DEVNULL))
    energy_j = {limit_w: seconds * watts for limit_w, (seconds, watts) in curve.items()}
    best, found = min(energy_j, key=energy_j.get), results["best"]["energy"]["setting"]["limit_w"]
    return [f"{best} W", f"{found} W", f"{energy_j[found] / energy_j[best] - 1:.1%}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        nvml = Nvml.create(f"{folder}/nvml", build_library(folder), [V100._replace(idle_w=0)], 0.01)
        os.environ.update(nvml.environment, WATTSHED_HOME=folder, WATTSHED_RUN_DIR=folder)
        rows = [[name, *replay(curve, f"{folder}/out")] for name, curve in curves().items()]
    print(machine())
    print(render_table(["network", "best limit", "found", "energy above the best"], rows))


if __name__ == "__main__":
    main()
