"""GPUs that are set aside between two times, and the work that fills the time before."""

import pytest
from msgspec.structs import replace

from tests.builders import Bench, node
from tests.control.test_suspension import lab, report
from wattshed.control import events
from wattshed.control.instructions import Replan, Stop, Wake
from wattshed.control.reservations.choice import choose_cards
from wattshed.control.reservations.plans import vetted
from wattshed.control.snapshots import take_snapshot
from wattshed.model.errors import BadInputError
from wattshed.model.jobs.reservation import Reservation
from wattshed.planning.greedy import greedy_plan

FROM_S, UNTIL_S = 11_000.0, 20_000.0  # A bench begins at 1,000.


def reserve(bench, gpus=1, name="paper", times_s=(FROM_S, UNTIL_S), force=False):
    cards = [each for each in bench.state.cluster.devices.values() if each.is_gpu]
    ids = choose_cards(bench.state, cards, gpus, times_s, bench.now_s, force)
    made = Reservation(name, ids, *times_s, ("ada",))
    return bench.tell(events.Reserved(bench.now_s, (*bench.state.reservations, made)))


def at(bench, now_s):
    bench.now_s = now_s
    return bench.tell(events.Woken(now_s))


def forecast(bench):
    plan = greedy_plan(take_snapshot(bench.state, bench.now_s, forecast=True))
    return {slot.job: (slot.start_s, slot.end_s) for slot in vetted(bench.state, plan).slots}


@pytest.mark.parametrize(
    ("fields", "starts"),
    [
        ({}, False),
        ({"service": True}, False),
        ({"time_limit_s": 9000.0}, True),
        ({"time_limit_s": 9500.0}, False),  # A lower power setting would stretch it.
        ({"expect_s": 600.0}, True),
        ({"expect_s": 6000.0}, False),
        ({"restartable": True}, True),
        ({"gpus": 0}, True),
    ],
)
def test_the_time_before_is_filled_by_what_will_end_or_can_yield(fields, starts):
    bench = Bench(node("A"))
    reserve(bench)
    assert (bench.submit(**fields).state == "running") == starts


def test_a_job_that_may_fill_it_is_not_hidden_behind_those_that_may_not():
    bench = Bench(node("A"))
    reserve(bench)
    for _ in range(5):
        bench.submit()
    assert bench.submit(time_limit_s=60.0).state == "running"


def test_only_its_own_jobs_have_its_cards_and_only_between_its_times():
    bench = Bench(node("A", "A"))
    assert Wake(FROM_S) in reserve(bench)
    own, late = bench.submit(reservation="paper"), bench.submit(reservation="paper")
    first, second = bench.submit(), bench.submit(priority=100)
    assert (bench.running(), first.attempts[0].devices) == ([first.id], ("g0",))
    assert Wake(UNTIL_S) in at(bench, FROM_S)
    assert (own.attempts[0].devices, second.state) == (("g1",), "queued")
    bench.exit(first)
    bench.exit(second)
    assert late.state == "queued"
    at(bench, UNTIL_S)
    assert bench.running() == [own.id, late.id]


def test_a_restartable_job_is_stopped_with_time_for_its_grace():
    bench = Bench(node("A"))
    job = bench.submit(restartable=True)
    reserve(bench)
    at(bench, FROM_S - 400)
    assert 'reserved for "paper"' in bench.state.running[job.id].notice
    assert Stop("n", job.key, "reservation") in at(bench, FROM_S - 301)
    bench.exit(job, 143, stopped="reservation")
    assert (job.state, job.retries_used) == ("queued", 0)
    at(bench, UNTIL_S)
    assert job.state == "running"


def test_a_job_with_no_checkpoint_is_suspended_in_time_and_goes_on_afterwards():
    bench = lab()
    reserve(bench)
    job, own = bench.submit(), bench.submit(reservation="paper")
    assert bench.submit(suspend=False).state == "queued"
    at(bench, FROM_S - 10)
    report(bench, job, is_away=True)
    at(bench, FROM_S)
    bench.exit(own)
    assert job.state == "suspended"
    at(bench, UNTIL_S)
    assert (job.state, len(job.attempts)) == ("running", 1)


@pytest.mark.parametrize("is_new", [True, False])
def test_a_job_that_outlasts_its_estimate_is_stopped_and_not_believed_again(is_new):
    bench = Bench(node("A"))
    reserve(bench)
    job = bench.submit(expect_s=10.0, retries=1)
    job.attempts[0].can_suspend = is_new
    assert not any(isinstance(each, Stop) for each in at(bench, FROM_S - 1))
    reason = "reservation" if is_new else "preempt"  # Release 0.1 knows no other.
    assert Stop("n", job.key, reason) in at(bench, FROM_S)
    bench.exit(job, 143, stopped=reason)
    reserve(bench, name="next", times_s=(40_000.0, 50_000.0))
    at(bench, UNTIL_S)
    assert (job.state, job.reason, job.left) == ("queued", "stopped for a reservation", 1.0)


@pytest.mark.parametrize(
    ("fields", "state"),
    [({}, "held"), ({"retries": 1}, "queued"), ({"service": True}, "queued")],
)
def test_a_stopped_job_runs_over_its_own_work_only_if_its_owner_allowed_that(fields, state):
    bench = Bench(node("A"))
    job = bench.submit(**fields)
    reserve(bench, force=True)
    at(bench, FROM_S - 400)
    assert ("queued again" in bench.state.running[job.id].notice) == (state == "queued")
    at(bench, FROM_S)
    bench.exit(job, 143, stopped="reservation")
    assert (job.state, job.reason, job.retries_used) == (state, "stopped for a reservation", 0)


def test_a_later_reservation_does_not_keep_an_earlier_ones_jobs_from_starting():
    bench = Bench(node("A"))
    reserve(bench, name="next", times_s=(UNTIL_S, 50_000.0))
    reserve(bench)
    own = bench.submit(reservation="paper")
    at(bench, FROM_S)
    assert Stop("n", own.key, "reservation") in at(bench, UNTIL_S)


def test_a_plan_that_has_gone_stale_starts_nothing_there_and_is_made_again():
    bench = Bench(node("A"))
    reserve(bench)
    job = bench.submit()
    job.spec = replace(job.spec, time_limit_s=9000.0)
    plan = greedy_plan(take_snapshot(bench.state, bench.now_s))
    assert plan.starts
    assert Replan() in bench.control.handle(events.PlanReady(2000.0, plan))
    assert job.state == "queued"


def test_a_forecast_promises_no_time_that_a_reservation_would_break():
    bench = Bench(node("A"))
    reserve(bench)
    bench.submit(expect_s=9000.0, time_limit_s=9000.0)
    behind = bench.submit(expect_s=900.0, time_limit_s=9000.0)
    assert forecast(bench)[behind.id] == (None, None)
    bench.tell(events.Cancelled(bench.now_s, (behind.id,)))
    own, long = bench.submit(expect_s=50.0, reservation="paper"), bench.submit(expect_s=8000.0)
    times_s = forecast(bench)
    assert (times_s[own.id][0], times_s[long.id][0]) == (FROM_S, UNTIL_S)


def test_what_cannot_be_met_is_refused_with_the_cause():
    bench = Bench(node("A", "A", "A"))
    bench.submit(devices=("g2",))
    reserve(bench)
    assert bench.state.reservations[0].devices == ("g1",)
    for options, cause in [
        ({"gpus": 4}, "there are 3"),
        ({"gpus": 3}, 'overlaps "paper", which leaves 2'),
        ({"gpus": 2}, "job 1 may still be running"),
        ({"times_s": (5000.0, 5000.0)}, "not after its start"),
    ]:
        with pytest.raises(BadInputError, match=cause):
            reserve(bench, name="class", **options)
    reserve(bench, 2, "class", force=True)
    bench.tell(events.Drained(bench.now_s, frozenset({"g0"})))
    with pytest.raises(BadInputError, match="n/gpu0: drained"):
        reserve(bench, 3, "later", (UNTIL_S, 50_000.0))
