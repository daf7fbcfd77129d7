"""The first GPU's counter against its integrated power, how often each moves, and their cost."""

import json
import os
import statistics
import sys
import threading
import time
from itertools import pairwise
from typing import NamedTuple, get_args

import wattshed
from wattshed.hardware.survey import Depth, Surveyor
from wattshed.hardware.visible import visible_gpus

SECONDS = 5.0
POLL_S = 0.002
READS = 30


class Sample(NamedTuple):
    at_s: float
    counter_j: float | None
    power_w: float | None


def watch(surveyor: Surveyor, board_id: str) -> dict[str, float | None]:
    samples: list[Sample] = []
    while not samples or samples[-1].at_s < samples[0].at_s + SECONDS:
        board = next(one for one in surveyor.survey("energy").boards if one.id == board_id)
        samples.append(Sample(time.perf_counter(), board.counter_j, board.power_w))
        time.sleep(POLL_S)
    counts_j = [one.counter_j for one in samples if one.counter_j is not None]
    counted_j = counts_j[-1] - counts_j[0] if counts_j else None
    integrated_j = sum((a.power_w or 0) * (b.at_s - a.at_s) for a, b in pairwise(samples)) or None
    return {
        "counter_j": counted_j,
        "integrated_j": integrated_j,
        "counter_over_integrated": counted_j and integrated_j and counted_j / integrated_j,
        "counter_period_s": period_s(samples, "counter_j"),
        "power_period_s": period_s(samples, "power_w"),
        "poll_period_s": SECONDS / len(samples),
    }


def period_s(samples: list[Sample], field: str) -> float | None:
    changes_s = [b.at_s for a, b in pairwise(samples) if getattr(a, field) != getattr(b, field)]
    return statistics.median(b - a for a, b in pairwise(changes_s)) if changes_s[2:] else None


def watch_under_load(surveyor: Surveyor, board_id: str) -> dict[str, float | None] | None:
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    matrix, stop = torch.rand(4096, 4096, device="cuda"), threading.Event()

    def work() -> None:
        while not stop.is_set():
            (matrix @ matrix).sum().item()

    worker = threading.Thread(target=work)
    worker.start()
    try:
        time.sleep(2)
        return watch(surveyor, board_id)
    finally:
        stop.set()
        worker.join()


def read_cpu_s(surveyor: Surveyor, depth: Depth) -> float:
    """The CPU time of one reading of every card."""
    start_s = time.process_time()
    for _ in range(READS):
        surveyor.survey(depth)
        time.sleep(0.03)
    return (time.process_time() - start_s) / READS


def measure_share() -> float:
    """What an open `wattshed.measure()` takes of a core."""
    with wattshed.measure():
        start_s = time.process_time()
        time.sleep(SECONDS)
        return (time.process_time() - start_s) / SECONDS


def main() -> None:
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    surveyor = Surveyor()
    listed = [gpu for board in surveyor.survey().boards for gpu in board.gpus or ()]
    gpu = next(iter(visible_gpus(listed, os.environ)), None) or sys.exit("There is no GPU here.")
    cost = {f"{depth}_cpu_s": read_cpu_s(surveyor, depth) for depth in get_args(Depth)}
    cost["measure_share_of_a_core"] = measure_share()
    idle, loaded = watch(surveyor, gpu.board_id), watch_under_load(surveyor, gpu.board_id)
    print(json.dumps({"gpu": gpu.name, "idle": idle, "loaded": loaded, "cost": cost}))


if __name__ == "__main__":
    main()
