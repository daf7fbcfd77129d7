"""Events in, instructions out."""

import copy
import random

import pytest
from msgspec.structs import replace

from tests.builders import Bench, node
from wattshed.control import events
from wattshed.control.instructions import Forget, RunHook, Save, Start, Stop, Wake
from wattshed.control.machine import Control
from wattshed.model.jobs.attempt import AttemptKey, Outcome, Usage
from wattshed.model.plan import Choice, Plan, Slot
from wattshed.model.profile import Curve, Point, Profile


def kinds(instructions):
    return [type(each) for each in instructions]


def test_an_attempt_is_saved_before_it_starts_and_before_it_is_forgotten():
    bench = Bench(node("A"))
    job = bench.submit()
    started = kinds(bench.instructions)
    assert started.index(Save) < started.index(Start)
    ended = kinds(bench.exit(job, 3))
    assert ended.index(Save) < ended.index(Forget)
    assert (job.state, job.exit_code, job.reason) == ("failed", 3, "exit code 3")


def test_a_repeated_or_stale_exit_changes_nothing():
    bench = Bench(node("A"))
    job = bench.submit(retries=1)
    first = job.key
    bench.exit(job, 1)
    assert bench.tell(events.Exited(bench.now_s, "n", first, Outcome(0, 0))) == [Forget("n", first)]
    assert (job.state, job.attempts[0].outcome.exit_code) == ("running", 1)


def test_recovery_says_again_what_a_node_may_have_missed_and_stops_strays():
    bench = Bench(node("A", "A"))
    running, stopping = bench.submit(), bench.submit()
    bench.tell(events.Cancelled(bench.now_s, (stopping.id,)))
    control, stray = Control(copy.deepcopy([running, stopping])), AttemptKey(9, 1)
    told = control.handle(events.NodeJoined(0, node("A", "A"), (stopping.key, stray)))
    assert [each.key for each in told if isinstance(each, Start)] == [running.key]
    assert [each.key for each in told if isinstance(each, Stop)] == [stopping.key, stray]


def test_a_plan_that_has_gone_stale_starts_nothing():
    bench = Bench(node("A", "B"))
    bench.submit(gpu_types=("A",))
    waiting = bench.submit(gpu_types=("A",))
    for devices in (("g0",), ("g1",), ("c0",), ("gone",)):
        plan = Plan(0, (Slot(waiting.id, "n", devices, 0, 1),))
        assert bench.tell(events.PlanReady(bench.now_s, plan)) == []


@pytest.mark.parametrize(
    ("fields", "code", "outcome", "state", "attempts"),
    [
        ({}, None, {"cause": "lost"}, "lost", 1),
        ({"restartable": True}, None, {"cause": "lost"}, "running", 2),
        ({"retries": 1}, 143, {"stopped": "shutdown"}, "running", 2),
        ({"restartable": True}, 0, {"stopped": "preempt"}, "running", 2),
        ({"restartable": True}, 1, {}, "failed", 1),
        ({"retries": 3}, 0, {"stopped": "cancel"}, "cancelled", 1),
        ({"time_limit_s": 5}, 0, {"stopped": "time_limit"}, "failed", 1),
    ],
)
def test_how_an_attempt_ended_decides_whether_its_job_runs_again(
    fields, code, outcome, state, attempts
):
    bench = Bench(node("A"))
    job = bench.submit(**fields)
    bench.exit(job, code, **outcome)
    assert (job.state, len(job.attempts)) == (state, attempts)
    assert job.retries_used == ("retries" in fields and attempts == 2)


def test_a_failure_cancels_a_long_chain_and_each_link_runs_its_hook():
    bench = Bench(node("A"))
    bench.check = lambda: None
    first = bench.submit()
    for _ in range(1500):
        last = bench.submit(after=(len(bench.jobs),), on_end="true")
    assert kinds(bench.exit(first, 1)).count(RunHook) == 1500
    assert last.state == "cancelled"


def test_a_job_for_several_gpus_is_not_starved_by_a_stream_of_small_ones():
    bench = Bench(node("A", "B"))
    first, second = bench.submit(), bench.submit()
    wide = bench.submit(gpus=2)
    for job in (first, second):
        bench.submit()
        bench.exit(job)
    assert bench.running() == [wide.id]


def test_a_device_that_waits_for_a_wide_job_runs_only_what_is_known_to_end_in_time():
    bench = Bench(node("A", "A"))
    long = bench.submit(expect_s=1000)
    bench.submit(gpus=2, priority=1)
    bench.submit(), bench.submit(expect_s=2000)
    short = bench.submit(expect_s=100)
    assert bench.running() == [long.id, short.id]


def test_a_job_that_others_wait_for_inherits_their_deadline():
    bench = Bench(node("A"))
    running, _, needed = bench.submit(), bench.submit(deadline_s=9000), bench.submit()
    bench.submit(after=(needed.id,), deadline_s=5000)
    bench.exit(running)
    assert bench.running() == [needed.id]


def test_an_inherited_deadline_moves_once_the_waiting_jobs_run_is_known():
    bench = Bench(node("A", "A"))
    needed, twin = bench.submit(), bench.submit(("evaluate",))
    bench.submit(("evaluate",), after=(needed.id,), deadline_s=50_000)
    assert bench.state.demands.of(needed).deadline_s == 50_000
    bench.now_s += 600
    bench.exit(twin, usage=Usage(cpu_s=600))
    assert bench.state.demands.of(needed).deadline_s == pytest.approx(49_400, abs=60)


def test_thousands_of_waiting_jobs_do_not_hide_one_that_could_start():
    bench = Bench(node("A", "B"))
    first = bench.submit(gpu_types=("A",))
    many = tuple(replace(first, id=id, state="queued", attempts=[]) for id in range(2, 3000))
    bench.jobs |= {job.id: job for job in many}
    bench.tell(events.Submitted(bench.now_s, many))
    assert bench.submit(gpu_types=("B",)).state == bench.submit(gpus=0).state == "running"


@pytest.mark.parametrize("seed", range(15))
def test_whatever_happens_nothing_is_over_committed_and_the_queue_drains(seed):
    chance, bench = random.Random(seed), Bench(node("A", "A", "B", memory_bytes=10))
    for _ in range(120):
        bench.now_s += chance.expovariate(0.1)
        ids = tuple(chance.sample(list(bench.state.jobs), min(len(bench.state.jobs), 1)))
        roll = chance.random()
        if roll < 0.5:
            bench.submit(
                gpus=chance.randrange(4),
                cpus=chance.choice([None, 1, 3]),
                mem_bytes=chance.choice([None, 4, 8]),
                expect_s=chance.choice([None, 10, 100]),
                deadline_s=chance.choice([None, bench.now_s + 100]),
                restartable=chance.random() < 0.3,
                share=chance.random() < 0.4,
                group="g",
                max_running=chance.choice([None, 2]),
                after_any=ids if roll < 0.1 else (),
            )
        elif roll < 0.65:
            bench.tell(
                chance.choice([events.Cancelled, events.Held, events.Released])(bench.now_s, ids)
            )
        elif running := bench.running():
            job = bench.jobs[chance.choice(running)]
            bench.exit(job, chance.randrange(2), stopped=job.attempts[-1].stopping)
        needs = [bench.jobs[id].needs for id in bench.state.running]
        assert sum(each.cpus for each in needs) <= 4
        assert sum(each.mem_bytes for each in needs) <= 10
    bench.tell(events.Released(bench.now_s, tuple(bench.jobs)))
    while running := bench.running():
        bench.exit(bench.jobs[running[0]])
    assert all(job.ended for job in bench.jobs.values())


def test_a_profile_from_another_type_of_gpu_is_carried_over():
    bench = Bench(node("Tesla V100"))
    job = bench.submit(profile=Profile({"NVIDIA A100": Curve((Point(1.0, None, 400),))}, 60))
    (point,) = bench.state.demands.of(job).profile.curves["Tesla V100"].points
    assert (job.state, point.speed < 1, point.power_w) == ("running", True, pytest.approx(300))


def test_a_job_with_no_estimate_does_not_slip_in_ahead_of_a_deadline():
    bench = Bench(node("A"))
    running, _ = bench.submit(expect_s=8), bench.submit()
    short, urgent = bench.submit(expect_s=60), bench.submit(expect_s=600, deadline_s=9000)
    choices = tuple(Choice(job.id, "g0") for job in (short, urgent))
    bench.tell(events.PlanReady(bench.now_s, Plan(bench.now_s, choices=choices)))
    bench.exit(running)
    assert bench.running() == [short.id]


def test_a_restartable_job_that_overruns_is_stopped_in_time_and_does_not_come_straight_back():
    bench = Bench(node("A"))
    victim = bench.submit(restartable=True, expect_s=2, grace_s=1)
    bench.now_s += 3
    urgent = bench.submit(expect_s=3, deadline_s=bench.now_s + 20)
    bench.now_s = [each.at_s for each in bench.instructions if isinstance(each, Wake)][-1]
    assert Stop("n", victim.key, "preempt") in bench.tell(events.Woken(bench.now_s))
    bench.exit(victim, 143, stopped="preempt")
    assert bench.running() == [urgent.id]
    assert bench.now_s + 3 < urgent.spec.deadline_s


def test_no_job_is_stopped_for_one_that_could_not_start_anyway():
    bench = Bench(node("A", cpus=2))
    bench.submit(gpus=0, cpus=2, expect_s=3600)
    victim = bench.submit(restartable=True, expect_s=3600)
    bench.submit(cpus=1, expect_s=10, deadline_s=bench.now_s + 300)
    assert victim.attempts[0].stopping is None
