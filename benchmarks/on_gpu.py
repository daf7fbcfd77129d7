"""Every `gpu` test and every script in `gpu/`, in under ten minutes, changing no setting.

A script there takes no arguments and prints one JSON value. The results go to one JSON file.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from reference import machine

from wattshed.hardware.probe import Probe
from wattshed.metering.sampler import Sampler

ROOT = Path(__file__).resolve().parents[1]
BUDGET_S = 570  # which leaves time to stop the last step and write the results
FIRST = ("meter", "kernels", "jobs")
TESTS = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider"]
MIN_STEP_S = 10


def run_step(command: list[str], limit_s: float) -> dict[str, object]:
    start_s = time.monotonic()
    pipes = subprocess.PIPE
    child = subprocess.Popen(
        command, cwd=ROOT, stdout=pipes, stderr=pipes, text=True, start_new_session=True
    )
    output, errors, outcome = "", "", "out of time"
    try:
        output, errors = child.communicate(timeout=limit_s)
        outcome = "failed" if child.returncode else "ok"
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGINT)  # so that it can stop what it started
        with suppress(subprocess.TimeoutExpired):
            output, errors = child.communicate(timeout=MIN_STEP_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    step: dict[str, object] = {"outcome": outcome, "seconds": round(time.monotonic() - start_s, 1)}
    try:
        return {**step, "result": json.loads(output)}
    except ValueError:
        return {**step, "output": (output + errors)[-4000:]}


def steps() -> dict[str, list[str]]:
    scripts = {path.stem: path for path in sorted((ROOT / "benchmarks/gpu").glob("[a-z]*.py"))}
    commands = {name: [sys.executable, str(scripts[name])] for name in (*FIRST, *scripts)}
    # Only these files are collected, so the machine needs none of the other tests' packages.
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    marked = [str(path) for path in files if "pytest.mark.gpu" in path.read_text()]
    return {**commands, "tests": [*TESTS, *marked]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--only", choices=steps(), action="append", help="just this step")
    arguments = parser.parse_args()
    deadline_s = time.monotonic() + BUDGET_S
    with closing(Probe()) as probe:
        reading = Sampler(probe.survey).sample()
    if not reading.gpus:
        sys.exit(reading.driver_fault or "There is no GPU here.")
    done: dict[str, dict[str, object]] = {}
    results = {"machine": machine(), "gpus": msgspec.to_builtins(reading.gpus), "steps": done}
    chosen = {name: step for name, step in steps().items() if name in (arguments.only or [name])}
    for name, command in chosen.items():
        # A step may use twice its share of what is left, but never all of the later ones' time.
        later, left_s = len(chosen) - len(done) - 1, deadline_s - time.monotonic()
        done[name] = run_step(command, min(2 * left_s / (later + 1), left_s - later * MIN_STEP_S))
        print(f"{name}: {done[name]['outcome']} after {done[name]['seconds']} s", flush=True)
        arguments.out.write_text(json.dumps(results, indent=2) + "\n")
    print(f"Wrote {arguments.out}")
    return int(any(step["outcome"] != "ok" for step in done.values()))


if __name__ == "__main__":
    sys.exit(main())
