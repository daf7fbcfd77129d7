"""The time and energy of one call of each kernel in each framework, on the GPU as it is set."""

import json
import os
import subprocess
import sys
import tempfile

FIELDS = ("kernel", "framework", "seconds", "energy_j", "power_w", "clock_mhz", "error")


def main() -> None:
    # The thread count is the one knob that belongs to the process, so no setting changes.
    options = ["--threads", str(len(os.sched_getaffinity(0))), "--repeat", "1", "--duration", "2s"]
    with tempfile.TemporaryDirectory() as folder:
        sweep = [sys.executable, "-m", "wattshed", "power", "sweep", "--json", "--out", folder]
        done = subprocess.run([*sweep, *options], stdout=subprocess.PIPE, check=False)
    if done.stdout:
        results = json.loads(done.stdout)
        points = [{name: point[name] for name in FIELDS} for point in results["points"]]
        print(json.dumps({"gpus": results["sweep"]["gpus"], "points": points}))
    sys.exit(done.returncode)


if __name__ == "__main__":
    main()
