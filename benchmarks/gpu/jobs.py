"""Real training jobs on a scratch queue and under `measure`, against NVML's counter read here.

The first NVIDIA card should be otherwise idle. The queue's power control is off.
"""

import json
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import pynvml

import wattshed
from wattshed.config.home import Home

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scratch_queue import COMMAND, scratch_queue

POLL_S = 0.05
PATIENCE_S = 60
Figures = dict[str, Any]


def training(steps: int, batch: int = 128) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name("_job.py")), str(steps), str(batch)]


class Session:
    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._card = pynvml.nvmlDeviceGetHandleByIndex(0)
        self._queue = wattshed.Client()

    def measured(self) -> Figures:
        start_j, start_s = self._counter_j(), time.monotonic()
        command = [*COMMAND, "measure", "--json", "--device", "0", "--", *training(150)]
        result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        outside = {"counter_j": self._counter_j() - start_j, "around_s": time.monotonic() - start_s}
        return _only(result, "seconds", "gpu_energy_j", "energy_source", "peak_w") | outside

    def alone(self) -> Figures:
        self._queue.devices()  # The daemon starts outside the comparison.
        start_j = self._counter_j()
        job = self._queue.submit(training(300), name="alone", device=0)
        halfway = self._until(job, lambda view: (view["progress"] or 0) >= 0.5)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._card)
        (ended,) = self._queue.wait(job)
        return _only(ended, "state", "seconds", "gpu_energy_j", "energy_source", "ended_at") | {
            "counter_j": self._counter_j() - start_j,
            "halfway": _only(halfway, "progress", "progress_source", "eta"),
            "peak_gpu_memory_bytes": self._queue.show(job)["attempts"][0]["peak_gpu_memory_bytes"],
            "nvml_memory_bytes": sum(each.usedGpuMemory for each in processes),
            "occupancy": _stored_occupancy(job),
        }

    def outsider(self) -> Figures:
        holds = "import sys, torch; x = torch.ones(1, device='cuda'); print(); sys.stdin.read()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-uc", holds], **pipes) as stranger:
            stranger.stdout.readline()
            job = self._queue.submit(["true"], device=0)
            time.sleep(2)
            waiting = self._queue.show(job)
        start_s = time.monotonic()
        (ended,) = self._queue.wait(job, timeout=PATIENCE_S)
        return _only(waiting, "state", "reason") | {
            "pid": stranger.pid,
            "then": ended["state"],
            "after_s": time.monotonic() - start_s,
        }

    def out_of_memory(self) -> Figures:
        job = self._queue.submit(training(1, batch=4096), name="too large", device=0)
        return _only(self._queue.wait(job)[0], "state", "reason")

    def pair(self) -> Figures:
        """Two jobs that each fill the card, until one is paused for good. Both are cancelled."""
        start_j, start_s = self._counter_j(), time.monotonic()
        options = {"share": True, "gpu_mem": "10G", "device": 0}
        jobs = [
            self._queue.submit(training(10**4, batch), name=f"batch {batch}", **options)
            for batch in (160, 192)
        ]
        phases: list[Figures] = []
        while (now_s := time.monotonic() - start_s) < PATIENCE_S:
            views = [self._queue.show(job) for job in jobs]
            states = [view["state"] for view in views]
            if not phases or states != phases[-1]["states"]:
                steps = [view["steps_done"] for view in views]
                phases.append({"from_s": now_s, "states": states, "steps": steps})
            elif "failed" in states or ("paused" in states and now_s > phases[-1]["from_s"] + 12):
                break
            time.sleep(POLL_S)
        last = [_only(view, "state", "reason", "steps_done") for view in views]
        cancel_s = time.monotonic()
        self._queue.cancel(jobs)
        ended = self._queue.wait(jobs)
        return {
            "cancel_s": time.monotonic() - cancel_s,
            "counter_j": self._counter_j() - start_j,
            "processes_left": len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._card)),
            "jobs": [_only(view, "state", "gpu_energy_j", "energy_source") for view in ended],
            "phases": phases,
            "until_s": now_s,
            "last": last,
        }

    def _counter_j(self) -> float:
        return pynvml.nvmlDeviceGetTotalEnergyConsumption(self._card) / 1000

    def _until(self, job: int, is_there: Callable[[Figures], bool]) -> Figures:
        end_s = time.monotonic() + PATIENCE_S
        while not is_there(view := self._queue.show(job)) and not view["ended_at"]:
            if time.monotonic() > end_s:
                raise TimeoutError(view)
            time.sleep(POLL_S)
        return view


def _stored_occupancy(job: int) -> float | None:
    with closing(sqlite3.connect(f"file:{Home().database}?mode=ro", uri=True)) as database:
        (record,) = database.execute("SELECT record FROM jobs WHERE id = ?", (job,)).fetchone()
    return json.loads(record)["attempts"][0]["usage"].get("occupancy")


def _only(figures: Figures, *keys: str) -> Figures:
    return {key: figures[key] for key in keys}


def main() -> None:
    results = {}
    with scratch_queue():
        session = Session()
        for name in ("measured", "alone", "outsider", "out_of_memory", "pair"):
            results[name] = getattr(session, name)()
            print(name, results[name], file=sys.stderr, flush=True)  # in case a later one fails
    print(json.dumps(results))


if __name__ == "__main__":
    main()
