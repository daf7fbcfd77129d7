"""Does predicted occupancy say how fast two jobs run when they share a GPU?

    python benchmarks/occupancy_and_interference.py

Occupancy is predicted for the rebuilt jobs of Gavel's table, whose speeds were measured alone and
in pairs. A pair's speed is the sum of its jobs' speeds, each relative to its own alone. If
occupancy predicts interference, the correlations are negative. Needs the `predict` extra.
"""

import json
import re
from ast import literal_eval
from itertools import combinations_with_replacement
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from gavel_models import RECIPES
from reference import shared_path

from wattshed.predict import Prediction, predict
from wattshed.report.table import render_table

GPUS = {"v100": "V100", "p100": "P100", "k80": "K80"}


class Job(NamedTuple):
    key: str
    model: str
    batch: int


class Pair(NamedTuple):
    one: Job
    other: Job
    speed: float


def rebuilt_jobs(table: dict[str, Any]) -> list[Job]:
    jobs = []
    for key in table:
        name, gpus = literal_eval(key)
        model, batch = re.fullmatch(r"(\S+)(?: \(batch size (\d+)\))?", name).groups()
        if gpus == 1 and model in RECIPES:
            jobs.append(Job(key, model, int(batch or 1)))
    return jobs


def predictions_for(job: Job) -> dict[str, Prediction]:
    build, sample, optimizer = RECIPES[job.model]
    with torch.device("meta"):
        model = build()
    forecast = predict(
        model, sample, GPUS.values(), batch=job.batch, train=True, optimizer=optimizer
    )
    return dict(zip(GPUS, forecast.predictions, strict=True))


def measured_pairs(table: dict[str, Any], jobs: list[Job]) -> list[Pair]:
    """Each pair once, a job beside its twin included. Gavel's zeros mark those that cannot run."""
    pairs = []
    for one, other in combinations_with_replacement(jobs, 2):
        alone = table[one.key]["null"], table[other.key]["null"]
        together = table[one.key][other.key]
        if all([*alone, *together]):
            pairs.append(Pair(one, other, together[0] / alone[0] + together[1] / alone[1]))
    return pairs


def ranks(values: list[float]) -> np.ndarray:
    """Ties have the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def correlation(pairs: list[Pair], occupancy: dict[Job, float]) -> float:
    sums = [occupancy[pair.one] + occupancy[pair.other] for pair in pairs]
    return np.corrcoef(ranks(sums), ranks([pair.speed for pair in pairs]))[0, 1]


def figures(table: dict[str, Any], predicted: dict[Job, Prediction]) -> dict[str, str]:
    pairs = measured_pairs(table, list(predicted))
    occupancy = {job: each.occupancy for job, each in predicted.items()}
    # A job that was slower than predicted left the GPU idle for the rest of its step.
    busy = {job: each.step_s * table[job.key]["null"] for job, each in predicted.items()}
    diluted = {job: occupancy[job] * min(busy[job], 1) for job in predicted}
    # Pairs with a job in common are not independent, so a p-value would flatter.
    without = [
        correlation([p for p in pairs if model not in (p.one.model, p.other.model)], occupancy)
        for model in RECIPES
    ]
    admitted = [p for p in pairs if occupancy[p.one] + occupancy[p.other] <= 1]
    return {
        "Pairs": f"{len(pairs)}",
        "Median pair speed": f"{median(pair.speed for pair in pairs):.2f}",
        "Spearman, summed occupancy and pair speed": f"{correlation(pairs, occupancy):+.2f}",
        "  with any one model left out": f"{min(without):+.2f} to {max(without):+.2f}",
        "  with occupancy scaled to the measured step": f"{correlation(pairs, diluted):+.2f}",
        "Pairs whose occupancies sum to at most 100%": f"{len(admitted)}",
        "  that are slower than taking turns": f"{sum(pair.speed < 1 for pair in admitted)}",
        "Pairs slower than taking turns, in all": f"{sum(pair.speed < 1 for pair in pairs)}",
    }


def main() -> None:
    tables = json.loads(shared_path("data", "gavel", "simulation_throughputs.json").read_text())
    predicted = {job: predictions_for(job) for job in rebuilt_jobs(tables["v100"])}
    names = list(GPUS.values())

    def cell(job: Job, gpu: str) -> str:
        each, speed = predicted[job][gpu], tables[gpu][job.key]["null"]
        return f"{each.occupancy:.0%} ({each.step_s * speed:.2f})" if speed else "-"

    print("Predicted occupancy in training (predicted step time over measured)\n")
    rows = [[job.model, f"{job.batch}", *(cell(job, gpu) for gpu in GPUS)] for job in predicted]
    print(render_table(["Model", "Batch", *names], rows, right=["Batch", *names]))
    sources = {each.occupancy_source for by_gpu in predicted.values() for each in by_gpu.values()}
    print(f"\nOccupancy is from: {', '.join(sorted(sources))}\n")
    columns = [figures(tables[gpu], {j: p[gpu] for j, p in predicted.items()}) for gpu in GPUS]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print(render_table(["", *names], rows, right=names))


if __name__ == "__main__":
    main()
