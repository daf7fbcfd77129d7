"""New labels for `wattshed predict`, from the first GPU: time, memory, energy and occupancy.

    python benchmarks/gpu/predict_labels.py [--seconds 90] [timm:NAME ...] > labels.json
    python -m benchmarks.train_predictor --labels labels.json

The GPU should be otherwise idle. Occupancy comes from GPM, or before Hopper from Nsight Compute
(`ncu`), which needs the right to read the GPU's counters. Without either it is null, and `notes`
says why. No clock or limit is changed.
"""

import argparse
import csv
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

import wattshed
from wattshed.hardware.survey import Surveyor
from wattshed.model.errors import WattshedError
from wattshed.predict.capture.libraries import import_library
from wattshed.predict.capture.step import loss_of
from wattshed.predict.occupancy.recordings import summarise_recording

MODELS = ("timm:resnet50", "timm:vit_small_patch16_224", "timm:efficientnet_b0")
# The batch, the precision and whether to train. DNN-occu's label is of the first.
SETTINGS = ((32, "fp32", False), (64, "amp", True), (1, "fp32", False), (128, "amp", False))
# Power sensors average over as much as a second.
TIMED_S = 2.0
# "Achieved occupancy" leaves out the SMs that a kernel does not use. GPM and DCGM count them all.
ACHIEVED = "sm__warps_active.avg.pct_of_peak_sustained_active"
OF_ALL_SMS = "sm__warps_active.avg.pct_of_peak_sustained_elapsed"
DURATION = "gpu__time_duration.sum"


class Case(NamedTuple):
    model: str
    batch: int
    precision: str
    train: bool


def warmed_step(case: Case, device: str) -> tuple[Callable[[], None], tuple[int, ...]]:
    """One step that ends when the GPU has, and the shape of a sample."""
    model = import_library("timm").create_model(case.model.removeprefix("timm:"))
    model.to(device).train(case.train)
    shape = model.pretrained_cfg["input_size"]
    images = torch.randn(case.batch, *shape, device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)

    def step() -> None:
        optimizer.zero_grad()
        with (
            torch.set_grad_enabled(case.train),
            torch.autocast(device, enabled=case.precision == "amp"),
        ):
            output = model(images)
            loss = loss_of(output) if case.train else None
        if loss is not None:
            loss.backward()
            optimizer.step()
        getattr(torch, device).synchronize()

    for _ in range(3):
        step()
    return step, shape


def measure(case: Case, device: str, timed_s: float = TIMED_S) -> dict[str, Any]:
    step, shape = warmed_step(case, device)
    steps, surveyor = 0, Surveyor()
    gpm_occupancy(surveyor)
    with wattshed.measure(devices=[0] if device == "cuda" else []) as meter:
        start = time.perf_counter()
        while (seconds := time.perf_counter() - start) < timed_s or not steps:
            step()
            steps += 1
    sampled = gpm_occupancy(surveyor)
    free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
    return case._asdict() | {
        "input": "x".join(map(str, shape)),
        "step_s": seconds / steps,
        "energy_j": meter.gpu_energy_j / steps if meter.gpu_energy_j else None,
        "memory_bytes": total - free or None,
        "occupancy": sampled,
        "profiled_occupancy": None,
        "mean_kernel_occupancy": None,
    }


def gpm_occupancy(surveyor: Surveyor) -> float | None:
    """What the queue would read, since the last call. Only a card at work has a figure."""
    gpus = (gpu for board in surveyor.survey().boards for gpu in board.gpus or ())
    return next((gpu.occupancy for gpu in gpus if gpu.occupancy is not None), None)


def occupancy(case: Case, step_s: float, timeout_s: float) -> dict[str, float]:
    """DNN-occu's label, the plain mean over kernels, and the mean over the step's time."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "kernels.csv")
        command = ["ncu", "--csv", "--log-file", str(log), "--print-units", "base"]
        command += ["--metrics", ",".join((ACHIEVED, OF_ALL_SMS, DURATION))]
        # By default ncu locks the clocks, and empties the caches before each kernel.
        command += ["--clock-control", "none", "--cache-control", "none"]
        command += ["--profile-from-start", "off", sys.executable, __file__]
        command += ["--one-step", json.dumps(case)]
        with subprocess.Popen(command, stdout=sys.stderr, start_new_session=True) as ncu:
            try:
                ncu.wait(timeout_s)
            except BaseException:
                os.killpg(ncu.pid, signal.SIGKILL)
                raise
        if ncu.returncode:
            lines = log.read_text().splitlines() if log.exists() else []
            errors = [line for line in lines if "ERROR" in line]
            raise WattshedError(errors[0] if errors else f"ncu exited with {ncu.returncode}")
        summary = summarise_recording(str(log))
        pairs = zip(_column(log, OF_ALL_SMS), _column(log, DURATION), strict=True)
    occupied_s = sum(percent / 100 * nanoseconds / 1e9 for percent, nanoseconds in pairs)
    return {
        "profiled_occupancy": occupied_s / max(step_s, summary.kernel_time_s),
        "mean_kernel_occupancy": summary.occupancy,
    }


def _column(log: Path, metric: str) -> list[float]:
    rows = csv.DictReader(line for line in log.read_text().splitlines() if line.startswith('"'))
    values = (row["Metric Value"] for row in rows if row["Metric Name"] == metric)
    return [float(value.replace(",", "")) for value in values]


def apart(work: Callable[..., Any], *arguments: object) -> Any:
    """In a new process, since CUDA keeps the memory of every kernel that an earlier case loaded."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *arguments).result()


def collect(cases: list[Case], seconds: float) -> dict[str, Any]:
    """Up to two thirds of the time go to timing, and what is left to the profiler."""
    end = time.monotonic() + seconds
    labels, notes = {}, []
    for case in cases:
        if time.monotonic() < end - seconds / 3:
            try:
                labels[case] = apart(measure, case, "cuda")
            except torch.OutOfMemoryError:
                notes.append(f"{case} ran out of memory")
    try:
        if not shutil.which("ncu"):
            raise WattshedError("ncu is not on the PATH")
        for case, label in labels.items():
            label |= occupancy(case, label["step_s"], end - time.monotonic())
            label["occupancy"] = label["occupancy"] or label["profiled_occupancy"]
    except subprocess.TimeoutExpired:
        notes.append("time ran out before every case was profiled: raise --seconds")
    except WattshedError as error:
        notes.append(f"nothing was profiled: {error}")
    return {"gpu": torch.cuda.get_device_name(), "labels": list(labels.values()), "notes": notes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="timm:NAME")
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--one-step", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU.")
    if arguments.one_step:
        step, _ = warmed_step(Case(*json.loads(arguments.one_step)), "cuda")
        with torch.cuda.profiler.profile():
            step()
        return
    cases = [Case(model, *setting) for setting in SETTINGS for model in arguments.models]
    header = {"format": "wattshed-labels/1", "torch": torch.__version__}
    print(json.dumps(header | collect(cases, arguments.seconds)))


if __name__ == "__main__":
    main()
