"""Schedules small enough to check by hand, through the simulator."""

import itertools
import random

import pytest
from msgspec.structs import replace

from tests.builders import CURVE, job, schedule, workload
from wattshed.model.profile import Point

PLAIN = {"p": {"A": 1.0}}


def order(runs):
    return "".join(sorted(runs, key=lambda name: runs[name][0].start_s))


def random_case(seed, count, arrivals=False):
    chance = random.Random(seed)
    profiles = {f"j{n}": {t: 1 / chance.randint(10, 100) for t in "AB"} for n in range(count)}
    jobs = []
    for name in profiles:
        arrival_s = chance.uniform(0, 15 * count) if arrivals else 0
        deadline_s = chance.choice([None, arrival_s + chance.randint(60, 200)])
        jobs.append(job(name, 1, name, arrival_s=arrival_s, deadline_s=deadline_s))
    return workload("AB", profiles, *jobs)


def every_schedule(load):
    """The misses, tardiness and mean turnaround of each way to queue the jobs on two devices."""
    for ordered in itertools.permutations(load.jobs):
        for split in range(len(ordered) + 1):
            late_s, total_s = [], 0.0
            for name, queue in (("A", ordered[:split]), ("B", ordered[split:])):
                end_s = 0.0
                for each in queue:
                    end_s += round(1 / load.profiles[each.profile][name][0].speed)
                    total_s += end_s
                    late_s.append(max(end_s - (each.deadline_s or end_s), 0))
            yield sum(map(bool, late_s)), sum(late_s), total_s / len(ordered)


@pytest.mark.parametrize("seed", range(40))
def test_small_cases_are_optimal_against_brute_force(seed):
    load = random_case(seed, 6)
    summary, _ = schedule(load)
    ours = summary.missed, round(summary.tardiness_s, 6), round(summary.mean_jct_s, 6)
    others = {(missed, late_s, round(mean_s, 6)) for missed, late_s, mean_s in every_schedule(load)}
    assert not [each for each in others if each < ours and each[1] <= ours[1]]
    assert ours == min(others) or ours[1] < min(others)[1]


@pytest.mark.parametrize("options", [{}, {"noise": 0.2}, {"learn": True}, {"policy": "hydra"}])
def test_the_same_seed_gives_the_same_schedule_and_later_arrivals_change_nothing_earlier(options):
    load = random_case(1, 40, arrivals=True)
    _, runs = schedule(load, **options)
    assert schedule(load, **options)[1] == runs
    _, cut = schedule(
        replace(load, jobs=tuple(j for j in load.jobs if j.arrival_s < 300)), **options
    )

    def early(by_name):
        return {
            (r.job, r.devices, r.start_s) for rs in by_name.values() for r in rs if r.start_s < 300
        }

    assert early(cut) == early(runs) != set()


def test_the_baselines_keep_their_own_orders():
    jobs = job("a", 30), job("b", 20, deadline_s=1000), job("c", 10), job("d", 40, deadline_s=45)
    load = workload("A", PLAIN, *jobs)
    orders = {
        name: order(schedule(load, policy=name)[1]) for name in ("fifo", "edf", "hydra", "wattshed")
    }
    assert orders == {"fifo": "abcd", "edf": "dbca", "hydra": "dcba", "wattshed": "dcba"}


def test_equal_jobs_run_in_the_order_that_they_came_and_priority_goes_first():
    jobs = [job(name, 100) for name in "bcdefg"]
    assert order(schedule(workload("A", PLAIN, *jobs, job("a", 900, priority=1)))[1]) == "abcdefg"


def test_dependencies_memory_and_several_gpus_are_respected():
    jobs = job("a", 50), job("b", 10, gpus=2, after=("a",)), job("c", 10, memory_bytes=8)
    load = workload("AAB", {"p": {"A": 1.0, "B": 0.1}}, *jobs)
    sizes = [replace(each, memory_bytes=8 if each.type == "B" else 4) for each in load.devices]
    _, runs = schedule(replace(load, devices=tuple(sizes)))
    assert (runs["b"][0].start_s, sorted(runs["b"][0].devices)) == (50, ["A/0", "A/1"])
    assert runs["c"][0].devices == ("B/2",)


def test_the_goal_trades_joules_for_time_within_the_slowdown():
    load = workload("A", {"p": {"A": CURVE}}, job("a", 1000), idle_w=0)
    assert [schedule(load, goal=goal)[1]["a"][0].limit_w for goal in ("time", "balanced")] == [
        200,
        175,
    ]
    assert schedule(load, goal="energy", max_slowdown=0.2)[1]["a"][0].limit_w == 150
    assert schedule(load, power_control=False)[0].energy_j == pytest.approx(200_000)


def test_a_limit_never_costs_a_deadline_and_is_raised_for_one_that_arrives():
    tight = workload("A", {"p": {"A": CURVE}}, job("a", 1000, deadline_s=1010))
    assert schedule(tight)[0].missed == 0
    jobs = job("a", 1000), job("b", 100, arrival_s=10, deadline_s=1105)
    summary, runs = schedule(workload("A", {"p": {"A": CURVE}}, *jobs))
    assert (summary.missed, [run.limit_w for run in runs["a"]]) == (0, [175, 200])


def test_a_limit_that_was_found_by_probing_is_raised_for_a_deadline_too():
    urgent = job("b", 1000, arrival_s=2000, deadline_s=11_200, expect_s=1000)
    load = workload("A", {"p": {"A": CURVE}}, job("a", 10_000, expect_s=10_000), urgent)
    summary, runs = schedule(load, learn=True)
    assert summary.missed == 0 and min(run.limit_w for run in runs["a"]) < 200


@pytest.mark.parametrize(
    ("wait_s", "goal", "device"),
    [
        (50, "balanced", "A/0"),
        (200, "balanced", "B/1"),
        (200, "energy", "A/0"),
        (50, "time", "B/1"),
    ],
)
def test_a_job_passes_up_a_free_gpu_only_within_its_slowdown(wait_s, goal, device):
    frugal, hungry = (Point(1.0, 250, 100),), (Point(1.0, 250, 250),)
    profiles = {"p": {"A": frugal, "B": hungry}, "pinned": {"A": frugal}}
    load = workload("AB", profiles, job("a", wait_s + 1, "pinned"), job("b", 1000, arrival_s=1))
    assert schedule(load, goal=goal)[1]["b"][0].devices == (device,)


@pytest.mark.parametrize(("restartable", "missed"), [(True, 0), (False, 1)])
def test_only_a_restartable_job_is_stopped_to_save_a_deadline(restartable, missed):
    jobs = job("a", 1000, restartable=restartable), job("b", 100, arrival_s=10, deadline_s=200)
    summary, runs = schedule(workload("A", PLAIN, *jobs))
    assert (summary.missed, summary.makespan_s) == (missed, pytest.approx(1100))
    assert [run.attempt for run in runs["a"]] == [1, 2][: 1 + restartable]


def test_room_is_kept_once_urgent_jobs_have_been_arriving_and_not_before():
    urgent = [job(f"u{n}", 100, arrival_s=150 * n, deadline_s=150 * n + 200) for n in range(20)]
    long = [job(f"l{n}", 5000, arrival_s=1510) for n in range(4)]
    assert schedule(workload("AAAA", PLAIN, *urgent, *long))[0].missed == 0
    _, runs = schedule(workload("AAAA", PLAIN, *long))
    assert {each[0].start_s for each in runs.values()} == {1510}


@pytest.mark.parametrize("big", [{"work": 200}, {"work": 10, "gpus": 2}])
def test_an_endless_stream_of_short_jobs_starves_nobody(big):
    stream = [job(f"s{n}", 10, arrival_s=4.9 * n) for n in range(700)]
    _, runs = schedule(
        workload("AA", PLAIN, *stream, job("big", arrival_s=12, **big)), iterations=300
    )
    assert runs["big"][0].start_s < 0.7 * stream[-1].arrival_s


def test_an_uncertain_estimate_gets_a_margin():
    load = workload("A", PLAIN, job("a", 20), job("b", 100, deadline_s=150))
    assert order(schedule(load)[1]) == "ab"
    assert {order(schedule(load, noise=0.3, seed=seed)[1]) for seed in range(4)} == {"ba"}


@pytest.mark.parametrize("policy", ["wattshed", "edf", "hydra"])
def test_a_deadline_that_has_passed_is_still_a_deadline(policy):
    jobs = job("a", 10), job("b", 100, deadline_s=0)
    assert order(schedule(workload("A", PLAIN, *jobs), policy=policy)[1]) == "ba"
