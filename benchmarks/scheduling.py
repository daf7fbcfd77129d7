"""The planner on the reference workloads, simulated, and scored by their independent judge.

    python benchmarks/scheduling.py [hydra] [noise] [lab] [learn] [draws] [plain] [headline]
        [office] [suspend] [sharing] [campus]

But for sharing, every file has the same defaults: the goal `balanced`, and a slowdown of 10%.
"""

import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
from reference import machine, shared_path

from wattshed.report.table import render_table
from wattshed.simulation.engine import simulate
from wattshed.simulation.scenario import Options
from wattshed.simulation.workloads import read_workload

Score = dict[str, float]
RATIOS = ("energy_j", "missed", "tardiness_s", "mean_jct_s", "p99_jct_s")
FORECASTS = ("forecast_given", "forecast_held", "forecast_width")
LEARNERS: dict[str, dict[str, Any]] = {
    "wattshed": {"learn": True, "forecasts": True},
    "edf": {"learn": True, "policy": "edf", "power_control": False},
}
UNSEEN = (*range(4), *range(300, 320))  # Draws 6 to 107, and from 1000, were used in tuning.
ORDINARY = 12  # The table's other cases are overloaded.


def score(path: Path, **options: Any) -> Score:
    began_s = time.process_time()
    result = simulate(read_workload(str(path))[0], Options(**options))
    cpu_s = time.process_time() - began_s
    judge = [sys.executable, shared_path("tools", "judge.py"), path]
    judged = json.loads(subprocess.check_output(judge, input=msgspec.json.encode(result)))
    return judged | {"cpu_s": cpu_s, "planning_cpu_s": result.summary.planning_cpu_s}


def hydra_cases() -> dict[Path, Score]:
    """The best results of Hydra's own program, from the table beside the cases."""
    table = shared_path("workloads", "README.md").read_text()
    rows = re.findall(r"\| (\d+-\d+-\d+) \|[^|]+\| ([\d,]+) \| ([\d,]+) \|", table)
    return {
        shared_path("workloads", "hydra", f"{name}.json"): {
            "tardiness_s": float(late.replace(",", "")),
            "mean_jct_s": float(mean.replace(",", "")),
        }
        for name, late, mean in rows
    }


def print_cases(runs: dict[str, dict[str, Any]], with_records: bool) -> None:
    records = hydra_cases()
    results = {"Hydra's records": list(records.values())} if with_records else {}
    results |= {
        name: [score(path, **options) for path in records] for name, options in runs.items()
    }
    rows = []
    for name, scores in results.items():
        late_s = [each["tardiness_s"] for each in scores]
        pairs = zip(scores, records.values(), strict=True)
        jct = fmean(ours["mean_jct_s"] / theirs["mean_jct_s"] for ours, theirs in pairs)
        longest_s = max(each.get("planning_cpu_s", 0) for each in scores)
        totals = (f"{sum(part):,.0f}" for part in (late_s[:ORDINARY], late_s[ORDINARY:]))
        rows.append((name, *totals, f"{jct:.3f}", f"{longest_s:.2f}" if longest_s else "-"))
    header = ("", "late s, ordinary", "overloaded", "mean JCT / records", "most planning CPU s")
    print(render_table(header, rows, right=header[1:]), flush=True)


def print_against_fifo(
    sets: Mapping[str, Sequence[Path]], variants: dict[str, dict[str, Any]]
) -> None:
    """Ratios are of the files' totals, and a forecast's figures are their means."""
    header = ("energy", "missed", "late", "mean JCT", "p99 JCT", "suspensions", "too slow")
    header += ("range given", "held", "width", "most CPU s")
    for name, paths in sets.items():
        fifo, rows = [score(path, policy="fifo") for path in paths], []
        for variant, options in variants.items():
            ours = [score(path, **options) for path in paths]
            ratios = (
                sum(each[key] for each in ours) / sum(each[key] for each in fifo) for key in RATIOS
            )
            jobs = sum(len(json.loads(path.read_text())["jobs"]) for path in paths)
            told = (fmean(each.get(key, 0) for each in ours) for key in FORECASTS)
            rows.append(
                (
                    variant,
                    *(f"{each:.3f}" for each in ratios),
                    f"{sum(each['suspensions'] for each in ours) / jobs:.2f}",
                    str(sum(each["too_slow"] for each in ours)),
                    *(f"{each:.3f}" if each else "-" for each in told),
                    f"{max(each['cpu_s'] for each in ours):.1f}",
                )
            )
        print(render_table((f"{name}, against fifo", *header), rows, right=header), flush=True)


def lab_files(kind: str) -> list[Path]:
    return [shared_path("workloads", f"lab-{kind}-{number}.json") for number in (1, 2, 3)]


def hydra() -> None:
    runs = {"wattshed": {}, "hydra, heuristic": {"policy": "hydra", "iterations": 0}}
    print_cases(runs | {name: {"policy": name} for name in ("hydra", "edf")}, with_records=True)


def noise() -> None:
    policies = ("wattshed", "hydra", "edf")
    print_cases(
        {f"{p}, noise 0.15": {"policy": p, "noise": 0.15} for p in policies}, with_records=False
    )


def lab() -> None:
    sets = {f"lab-{kind}": lab_files(kind) for kind in ("busy", "quiet")}
    print_against_fifo(
        sets, {"power control": {"forecasts": True}, "none": {"power_control": False}}
    )


def learn() -> None:
    variants = {"power control": {"learn": True}, "none": {"learn": True, "power_control": False}}
    print_against_fifo({"lab-busy, learning": lab_files("busy")}, variants)


def drawn(folder: str, count: int, numbers: Sequence[int], habits: str = "") -> list[Path]:
    """Samples of `count` of the campus's jobs, on the lab's GPUs. `habits`: "plain" or "office"."""
    jobs = json.loads(shared_path("workloads", "campus.json").read_text())["jobs"]
    base = json.loads(lab_files("busy")[0].read_text())
    paths = [Path(folder, f"{count}-{number}.json") for number in numbers]
    for number, path in zip(numbers, paths, strict=True):
        workload = base | {"jobs": random.Random(path.name).sample(jobs, count)}
        if habits:
            workload = as_people_use_it(workload, number, habits == "office")
        path.write_text(json.dumps(workload))
    return paths


def as_people_use_it(
    workload: dict[str, Any], seed: int, office_hours: bool = False
) -> dict[str, Any]:
    """By the recipe of lab-plain. With `office_hours`, deadlines move on to 09:00 or 18:00."""
    plain = json.loads(lab_files("plain")[0].read_text())["jobs"]
    commands = {job["profile"]: job["command"][:-1] for job in plain}
    errors = [job["expect_s"] / job["work"] for job in plain if "expect_s" in job]
    chance, jobs = random.Random(seed), []
    for number, job in enumerate(workload["jobs"]):
        expect_s = job["work"] * chance.choice(errors) if chance.random() < 0.15 else None
        (shows,) = chance.choices(("total", "count", "nothing"), (7, 2, 1))
        command = [*commands[job["profile"]], str(number)]
        jobs.append(job | {"expect_s": expect_s, "shows": shows, "command": command})
        if office_hours and (due_s := job.get("deadline_s")):
            hours = (due_s // 86400 * 24 + hour for hour in (9, 18, 33))
            jobs[-1]["deadline_s"] = next(hour * 3600 for hour in hours if hour * 3600 >= due_s)
    return workload | {"jobs": jobs}


def draws() -> None:
    """No number of the planner was chosen on these."""
    with tempfile.TemporaryDirectory() as folder:
        sets = {f"6 draws of {count}": drawn(folder, count, range(6)) for count in (600, 350)}
        print_against_fifo(sets, {"power control": {"forecasts": True}})


def plain() -> None:
    print_against_fifo({"lab-plain": lab_files("plain")}, {"wattshed": LEARNERS["wattshed"]})


def headline() -> None:
    """No number of the planner was chosen on these."""
    with tempfile.TemporaryDirectory() as folder:
        print_against_fifo({"24 plain draws": drawn(folder, 600, UNSEEN, "plain")}, LEARNERS)


def office() -> None:
    """The first eight of those, with deadlines that say nothing of a job's run."""
    with tempfile.TemporaryDirectory() as folder:
        print_against_fifo({"8 office draws": drawn(folder, 600, UNSEEN[:8], "office")}, LEARNERS)


def suspendable_draws(folder: str, numbers: range) -> list[Path]:
    """By the recipe of lab-suspend."""
    times = json.loads(lab_files("suspend")[0].read_text())["suspension"]
    for path in (paths := drawn(folder, 600, numbers, "plain")):
        workload, chance = json.loads(path.read_text()), random.Random(f"suspend {path.name}")
        for job in workload["jobs"]:
            job["suspendable"] = job.get("gpus", 1) == 1 and chance.random() < 0.8
        path.write_text(json.dumps(workload | {"suspension": times}))
    return paths


def suspend() -> None:
    """No number of the planner was chosen on the draws."""
    with tempfile.TemporaryDirectory() as folder:
        sets = {"4 suspend draws": suspendable_draws(folder, range(200, 204))}
        variants: dict[str, dict[str, Any]] = {"true profiles": {}, "learning": {"learn": True}}
        print_against_fifo(sets | {"lab-suspend": lab_files("suspend")}, variants)


def sharing() -> None:
    """Makespan, against the total work spread evenly with one job to a GPU."""
    sets = {
        "sharing-v100": [f"sharing-v100-{n}" for n in (1, 2, 3)],
        "sharing-k80": ["sharing-k80"],
    }
    rows = []
    for name, files in sets.items():
        paths = [shared_path("workloads", f"{file}.json") for file in files]
        loads = [json.loads(path.read_text()) for path in paths]
        best_s = sum(
            sum(job["work"] for job in each["jobs"]) / len(each["devices"]) for each in loads
        )
        spans_s = (
            sum(score(path, goal="time", learn=learning)["makespan_s"] for path in paths)
            for learning in (False, True)
        )
        rows.append((name, *(f"{span_s / best_s:.3f}" for span_s in spans_s)))
    header = ("goal: time", "true pair table", "learning")
    print(render_table(header, rows, right=header[1:]), flush=True)


def campus() -> None:
    print_against_fifo({"campus": [shared_path("workloads", "campus.json")]}, {"power control": {}})
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


def main() -> None:
    every = hydra, noise, lab, learn, draws, plain, headline, office, suspend, sharing, campus
    parts = {part.__name__: part for part in every}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"There is no part {unknown.pop()}. The parts: {', '.join(parts)}.")
    print(f"Simulated, on {machine()}")
    score(next(iter(hydra_cases())))  # numba compiles or loads the kernel here.
    for name in sys.argv[1:] or parts:
        print()
        parts[name]()


if __name__ == "__main__":
    main()
