"""What each rule of the planner earns: the scheduling workloads with one rule off at a time.

    python benchmarks/ablation.py [WORKLOADS...] [--only RULE...] [--seeds N]

Simulated. Each figure is the change from the mean of the planner as it is, over some seeds, whose
own rows show how much is chance. The draws are not those of `scheduling.py`, which stay unseen.
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from math import inf
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

from reference import machine, shared_path
from scheduling import RATIOS, Score, drawn, hydra_cases, lab_files, score, suspendable_draws

from wattshed.planning import tuning

FIGURES = (*RATIOS, "makespan_s", "cpu_s")
OPTIONS: dict[str, dict[str, Any]] = {
    "sharing": {"goal": "time"},
    "sharing-learn": {"goal": "time", "learn": True},
    "busy": {},
    "plain": {"learn": True},
    "quiet-noisy": {"noise": 0.15},
    "hydra": {},
    "hydra-noisy": {"noise": 0.15},
    "campus": {},
    "suspend": {},
}
# The value that switches each rule off, and the workloads on which it could matter.
RULES: dict[str, tuple[float, str]] = {
    "SCARCITY": (0, "sharing sharing-learn"),
    "LENGTH": (0, "sharing sharing-learn"),
    "LEAST_PAIR_GAIN": (0, "sharing sharing-learn"),
    "WASTE_FACTOR": (1, "busy"),
    "RESERVE_MOST": (0, "busy"),
    "RESERVE_SIGMAS": (0, "busy"),
    "MOST_DELAY_RUNS": (1e3, "busy"),
    "SPARE_RUNS": (1, "busy"),
    "GUESS_SKEW": (1, "plain"),
    "GPUS_WORTH_A_WAIT": (1, "plain"),
    "SAFE_CHANCE": (0.999, "plain"),
    "MISS": (0, "busy hydra"),
    "STARVED_AFTER_RUNS": (inf, "busy"),
    "SPREAD": (0, "hydra-noisy"),
    "SAVED_TIME_SIGMAS": (0, "quiet-noisy"),
    "FIRST_LATENESS": (tuning.LATENESS, "hydra"),
    "HOT": (tuning.COLD, "hydra"),
    "MOVES_TO_COOL": (1e-9, "busy"),
    "MOVES_FOR_PLACED": (0, "busy"),
    "MOVES_FOR_NEW": (0, "hydra"),
    "LONG_QUEUE": (inf, "hydra"),
    "RUNNING_TO_HALVE_MOVES": (10**6, "campus"),
    "LARGE_CLUSTER": (inf, "campus"),
    "TURN_MISS_S": (0, "suspend"),
    "TURN_LATENESS_SHARE": (1, "suspend"),
    "PASSING_COST": (1, "suspend"),
    "FAST_CARD_RENT": (0, "suspend"),
    "HELD_FAST_RENT": (0, "suspend"),
    "WIDE_DELAY_RUNS": (0, "suspend"),
    "REVIEWED": (10**6, "campus"),
}


def files_of(name: str, folder: str) -> list[Path]:
    if name.startswith("sharing"):
        return sorted(shared_path("workloads").glob("sharing-*.json"))
    if name == "campus":
        campus, path = json.loads(shared_path("workloads", "campus.json").read_text()), Path(folder)
        until_s = campus["horizon_s"] / 30
        jobs = [job for job in campus["jobs"] if job["arrival_s"] < until_s]
        (path / "start.json").write_text(json.dumps(campus | {"jobs": jobs, "horizon_s": until_s}))
        return [path / "start.json"]
    if name.startswith("hydra"):
        return list(hydra_cases())
    if name == "plain":
        return lab_files("plain")
    if name == "suspend":
        return suspendable_draws(folder, range(100, 108))
    if name == "quiet-noisy":
        return lab_files("quiet")
    return lab_files("busy") + drawn(folder, 600, range(6, 11))


def totals(paths: list[Path], options: dict[str, Any], numbers: dict[str, float]) -> Score:
    vars(tuning).update(numbers)
    score(next(iter(hydra_cases())))  # numba compiles or loads the kernel here.
    scores = [score(path, **options) for path in paths]
    return {key: sum(each.get(key) or 0 for each in scores) for key in (*FIGURES, "too_slow")}


def apart(paths: list[Path], options: dict[str, Any], numbers: dict[str, float]) -> Score:
    """In a process of its own, since the kernel compiles the objective's numbers in."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(totals, paths, options, numbers).result()


def print_row(name: str, figures: Score, usual: Score) -> None:
    changes = (f"{figures[key] / usual[key] - 1:+.1%}" if usual[key] else "-" for key in FIGURES)
    cells = "".join(f"{cell:>12}" for cell in (*changes, figures["too_slow"]))
    print(f"{name:<24}{cells}", flush=True)


def ablate(name: str, rules: list[str], seed_count: int, folder: str) -> None:
    paths, options = files_of(name, folder), OPTIONS[name]
    print(f"\n{name:<24}" + "".join(f"{key:>12}" for key in (*FIGURES, "too_slow")))
    seeds = [apart(paths, options | {"seed": seed}, {}) for seed in range(seed_count)]
    usual = {key: fmean(each[key] for each in seeds) for key in FIGURES}
    for seed, figures in enumerate(seeds):
        print_row(f"as it is, seed {seed}", figures, usual)
    for rule in rules:
        print_row(rule, apart(paths, options, {rule: RULES[rule][0]}), usual)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of: {', '.join(OPTIONS)}")
    parser.add_argument("--only", nargs="+", choices=RULES, default=RULES, metavar="RULE")
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - OPTIONS.keys():
        parser.error(f"there are no workloads {unknown.pop()}. Try: {', '.join(OPTIONS)}.")
    print(f"Simulated, on {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.workloads or OPTIONS:
            if rules := [rule for rule in arguments.only if name in RULES[rule][1].split()]:
                ablate(name, rules, arguments.seeds, folder)


if __name__ == "__main__":
    main()
