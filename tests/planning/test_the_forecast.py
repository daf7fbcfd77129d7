"""What a waiting job is told, against what then happens to it."""

import random
from itertools import combinations

import pytest

from tests.builders import Bench, job, node, workload
from wattshed.control.snapshots import take_snapshot
from wattshed.model.profile import Curve, Point, Profile
from wattshed.planning.ends import chance_by, end_range_s
from wattshed.planning.forecast import forecast
from wattshed.simulation.engine import simulate
from wattshed.simulation.scenario import Options


def told(bench, submitted):
    slots = forecast(take_snapshot(bench.state, bench.now_s, forecast=True)).slots
    return next(slot for slot in slots if slot.job == submitted.id)


def test_no_card_is_shown_empty_that_the_queue_will_fill():
    bench = Bench(node("A100", "A100", "V100", "V100"))
    running = [bench.submit(expect_s=seconds) for seconds in (320, 310, 80, 85)]
    waiting = [bench.submit(expect_s=seconds) for seconds in (200, 240, 240, 300, 360)]
    slots = {each.id: told(bench, each) for each in waiting}
    ends_s = {each.id: bench.state.holding(each.id).end_s for each in running}
    while ends_s:
        first = min(ends_s, key=ends_s.get)
        bench.now_s = ends_s.pop(first)
        bench.exit(bench.jobs[first])
        ends_s |= {id: slots[id].end_s for id in bench.running() if id not in ends_s}
    for each in waiting:
        assert each.attempts[0].started_at_s == pytest.approx(slots[each.id].start_s)
    assert {slot.devices for slot in slots.values()} >= {("g2",), ("g3",)}


def test_jobs_that_are_kept_back_for_urgent_ones_are_not_shown_on_one_card_at_once():
    bench = after_urgent_jobs()
    jobs = [bench.submit(expect_s=1000 + 100 * n) for n in range(7)]
    slots = [told(bench, each) for each in jobs if each.is_waiting]
    assert len(slots) == 4
    for first, second in combinations(sorted(slots, key=lambda slot: slot.start_s), 2):
        assert first.devices != second.devices or first.end_s <= second.start_s
    assert min(slot.start_s for slot in slots) == pytest.approx(bench.now_s + 1000)


@pytest.mark.parametrize(("gap_s", "started"), [(100, 4), (1000, 3)])
def test_a_card_is_kept_for_one_users_stream_of_urgent_jobs_but_not_for_a_burst(gap_s, started):
    bench = Bench(node("A", "A", "A", "A"))
    for _ in range(6):
        past = bench.submit(expect_s=gap_s, deadline_s=bench.now_s + 1.5 * gap_s)
        bench.now_s += gap_s
        bench.exit(past)
    for _ in range(4):
        bench.submit(expect_s=10_000)
    assert len(bench.running()) == started


def after_urgent_jobs():
    bench = Bench(node("A", "A", "A", "A"))
    for user in "abcdef":
        past = bench.submit(expect_s=100, deadline_s=bench.now_s + 150, user=user)
        bench.now_s += 100
        bench.exit(past)
    return bench


def test_a_job_is_not_kept_back_for_urgent_ones_when_every_gpu_is_free():
    assert after_urgent_jobs().submit(gpus=4, expect_s=5 * 86400).state == "running"


def test_a_person_at_a_terminal_is_not_kept_back_for_urgent_jobs():
    bench = after_urgent_jobs()
    states = [bench.submit(expect_s=10_000).state for _ in range(4)]
    assert states[-1] == "queued"
    assert bench.submit(expect_s=10_000, interactive=True).state == "running"


def test_a_job_is_kept_back_only_until_the_urgent_ones_are_forgotten():
    bench = after_urgent_jobs()
    bench.submit(expect_s=30 * 86400)
    assert bench.submit(gpus=3, expect_s=5 * 86400).state == "queued"
    assert bench.state.plan.review_at_s <= bench.now_s + 3 * 86400
    bench.now_s = bench.state.plan.review_at_s
    bench.submit(gpus=4)
    assert len(bench.running()) == 2


def test_a_job_that_will_stop_another_is_told_so():
    bench = Bench(node("A"))
    bench.submit(expect_s=7 * 86400, restartable=True)
    urgent = bench.submit(expect_s=600, deadline_s=bench.now_s + 3600)
    assert told(bench, urgent).end_s == pytest.approx(bench.now_s + 600, abs=1)


def test_a_job_that_will_stop_a_guess_in_time_is_told_an_end_before_its_deadline():
    bench = Bench(node("A"))
    bench.submit(restartable=True)
    urgent = bench.submit(expect_s=600, deadline_s=bench.now_s + 3600)
    assert bench.now_s + 600 < told(bench, urgent).end_s < bench.now_s + 3600


def test_jobs_that_will_stop_others_later_are_not_shown_on_one_card_at_once():
    bench = Bench(node("A"))
    bench.submit(restartable=True)
    jobs = [bench.submit(expect_s=600, deadline_s=bench.now_s + due_s) for due_s in (3600, 3700)]
    first, second = (told(bench, each) for each in jobs)
    assert first.end_s <= second.start_s


@pytest.mark.parametrize("ahead", [{}, {"service": True}])
def test_behind_a_guess_there_is_only_a_range_and_behind_a_service_not_even_that(ahead):
    bench = Bench(node("A"))
    bench.submit(**ahead)
    slot = told(bench, bench.submit(expect_s=600))
    assert (slot.start_s, slot.end_s, slot.end_range_s is None) == (None, None, bool(ahead))


def test_on_the_only_card_a_range_reaches_past_that_of_the_job_ahead():
    bench = Bench(node("A"))
    ahead = bench.submit()
    behind = told(bench, bench.submit(expect_s=36_000))
    latest_s = end_range_s(bench.state.holding(ahead.id), bench.now_s)[1]
    assert behind.end_range_s[1] >= latest_s + 35_999


def test_behind_a_guess_a_range_leaves_time_for_the_jobs_own_run():
    bench = Bench(node("A"))
    bench.submit()
    assert told(bench, bench.submit(expect_s=600)).end_range_s[0] > bench.now_s + 300


def test_behind_a_job_that_is_long_past_an_exact_profile_no_start_is_promised_at_once():
    bench = Bench(node("A"))
    bench.submit(profile=Profile({"A": Curve((Point(1.0),), sigma=0.0)}, 100))
    bench.now_s += 36_000
    assert told(bench, bench.submit(expect_s=600)).start_s > bench.now_s + 3600


def test_a_range_allows_for_arrivals_only_where_jobs_have_been_arriving():
    def latest_s(earlier):
        bench = Bench(node("A"))
        for _ in range(earlier):
            past = bench.submit(expect_s=3000)
            bench.now_s += 3000
            bench.exit(past)
        bench.submit(expect_s=3000)
        return told(bench, bench.submit(expect_s=3000)).end_range_s[1] - bench.now_s

    assert 6000 < latest_s(0) < 0.8 * latest_s(10)


def test_most_ranges_hold_on_a_busy_queue():
    chance, jobs = random.Random(0), []
    for number in range(150):
        arrival_s, work = 1500 * number * chance.uniform(0.9, 1.1), chance.lognormvariate(8, 0.8)
        due_s = chance.choice([None, arrival_s + 3 * work])
        jobs.append(job(f"j{number}", work, arrival_s=arrival_s, deadline_s=due_s))
    result = simulate(workload("AABB", {"p": {"A": 1.0, "B": 0.6}}, *jobs), Options(forecasts=True))
    ends_s = {run.job: run.end_s for run in result.runs}
    held = [each.range_s[0] <= ends_s[each.job] <= each.range_s[1] for each in result.forecasts]
    assert len(held) == 150
    assert sum(held) > 0.8 * 150


def test_the_chance_of_a_deadline_agrees_with_the_range():
    chances = [chance_by(due_s, (200, 500), 100) for due_s in (50, 200, 300, 500)]
    assert chances == pytest.approx([0, 0.05, 0.5, 0.95], abs=1e-3)
