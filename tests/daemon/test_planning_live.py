"""The planner in the real daemon: what it tells users, and what happens when it fails."""

import asyncio
import sys

import pytest

from tests.standin.waiting import eventually
from wattshed.config.profile_file import write_profile
from wattshed.daemon import planner, searcher
from wattshed.model.plan import Snapshot
from wattshed.model.profile import Curve, Point, Profile

pytestmark = pytest.mark.filterwarnings("ignore:wattshed")


def submit(queue, *options):
    return queue.run("submit", *options, "sleep", "600").stderr


def test_submit_says_when_a_job_should_run_and_warns_about_deadlines(queue):
    queue.configure("", slots=1)
    assert "should start now and end at about" in submit(queue, "--expect", "1h")
    assert "warning" not in submit(queue, "--expect", "1h", "--deadline", "150m")
    assert "puts the deadline of job 2" in submit(queue, "--expect", "1h", "--priority", 1)
    assert "looks impossible" in submit(queue, "--expect", "1h", "--deadline", "10m")
    assert "will probably miss" in submit(queue, "--expect", "20m", "--deadline", "30m")
    chances = {job["id"]: job["deadline_chance"] for job in queue.json("ls")}
    assert (chances[1], chances[4], chances[5] < 0.1) == (None, 0, True)
    early, late = (job := queue.show(2))["eta_range"]
    assert early < job["eta"] < late
    for text in (queue.run(command, 2).stdout for command in ("show", "explain")):
        assert "likely to be met" in text
        assert "(estimated " in text
    queue.client.cancel(4)
    assert "looks impossible" in queue.run("retry", 4).stderr


def test_submit_warns_of_a_deadline_that_waits_behind_a_service(queue):
    submit(queue, "--service")
    assert "warning" not in submit(queue, "--deadline", "1h", "--dry-run")
    assert "behind job 1, a service" in submit(queue, "--deadline", "1h", "--after-any", 1)
    assert "behind job 1, a service" in submit(queue, "--deadline", "1h", "--cpus", 2)
    queue.client.cancel([2, 3])
    submit(queue, "--service", "--time-limit", "2h")
    assert "behind job 1, a service" in submit(queue, "--deadline", "1h", "--expect", "5m")
    assert "warning" not in submit(queue, "--deadline", "5h")


def test_plan_and_explain_show_the_schedule_and_the_alternatives(nvml, queue):
    for _ in range(3):
        submit(queue, "--expect", "1h", "--gpu-type", "A100")
    plan = queue.json("plan")
    assert [(slot["job"], slot["state"]) for slot in plan["slots"]] == [
        (1, "running"),
        (2, "queued"),
        (3, "queued"),
    ]
    lane = next(line for line in queue.run("plan").stdout.splitlines() if line.startswith("gpu0"))
    assert lane.index("|1=") < lane.index("|2-") < lane.index("|3-")
    text = queue.run("explain", 3).stdout
    assert all(
        part in text for part in ("behind", "job 1, 2", "RUNS FOR", "the job asked for A100")
    )
    assert queue.json("explain", 1)["why"]


def test_explain_offers_no_earlier_start_to_a_job_that_waits_for_another(queue):
    queue.configure("", slots=2)
    submit(queue, "--expect", "1h")
    submit(queue, "--expect", "5m", "--after", 1)
    explained = queue.json("explain", 2)
    assert not explained["in_the_way"]
    assert all(each["start"] >= explained["slot"]["start"] for each in explained["alternatives"])


def test_a_profile_file_places_a_job_on_the_card_that_suits_it(nvml, queue):
    curves = {"A100 PCIe 40GB": Curve((Point(1.0),)), "V100 PCIe 32GB": Curve((Point(3.0),))}
    write_profile(queue.work / "p.json", Profile(curves, 3600, "predicted"))
    submit(queue, "--profile", "p.json")
    job = queue.until(1, "running")
    assert (job["devices"], job["estimate_source"]) == ([nvml[1].id], "predicted")


def test_the_search_lets_a_short_job_before_a_distant_deadline_which_greed_would_not(queue):
    queue.configure("", slots=1)
    queue.until(queue.gated(expect="1h"), "running")
    long, short = queue.gated(expect="5h", deadline="3d"), queue.gated(expect="10m")
    eventually(
        lambda: [slot["job"] for slot in queue.json("plan")["slots"]] == [1, short, long], 200
    )


def test_a_restartable_job_yields_to_a_deadline_and_uses_no_retry(queue):
    queue.configure("", slots=1)
    yielding = queue.until(queue.gated(expect="10h", restartable=True), "running")["id"]
    assert queue.finish(queue.sh("true", expect="10m", deadline="1h"))["state"] == "done"
    queue.open()
    assert [each["stopped"] for each in queue.finish(yielding)["attempts"]] == ["preempt", None]


def test_a_jobs_progress_gives_a_finish_time_and_teaches_its_sweep_across_a_restart(queue):
    queue.configure("", slots=1)
    (queue.work / "t.py").write_text(
        "import time, wattshed as w\nfor n in range(10**5): w.progress(n, 10**5); time.sleep(0.02)"
    )
    first, second = queue.client.submit_grid([sys.executable, "t.py", "--lr={lr}"], {"lr": [1, 2]})
    eventually(lambda: queue.show(second)["estimate_source"] == "history")
    job = queue.show(first)
    assert (job["estimate_source"], job["progress_source"]) == ("measured", "file")
    assert job["eta_range"][0] < job["eta"] < job["eta_range"][1]
    assert "from its measured speed" in queue.run("show", first).stdout
    queue.run("daemon", "stop")
    assert queue.show(second)["estimate_source"] == "history"


@pytest.mark.parametrize(
    ("ending", "fault"), [("exit 1", "it crashed"), ("exec sleep 600", "it overran")]
)
def test_a_search_that_fails_gives_no_plan_and_is_rested(ending, fault):
    answer = r"printf '\0\0\0\2N.'"  # One pickled None, for the rehearsal.

    async def search():
        child = searcher.Searcher(["sh", "-c", f"head -c 1 > /dev/null; {answer}; {ending}"])
        assert await child.start()
        plan = await child.search(searcher._warm_up_snapshot(), 0)
        await asyncio.sleep(0.2)
        return plan, child.fault, child.start()

    assert asyncio.run(search()) == (None, fault, None)


def test_a_greedy_plan_that_throws_is_replaced_by_a_simpler_one(monkeypatch):
    def throw(snapshot: Snapshot, seed):
        raise ZeroDivisionError

    monkeypatch.setattr(planner, "greedy_plan", throw)
    assert len(planner.plan_at_once(searcher._warm_up_snapshot()).starts) == 1


def test_a_sweeps_profile_in_the_queues_folder_serves_jobs_with_its_command(queue):
    queue.run("daemon", "start")
    profile = Profile({"CPU": Curve((Point(1 / 600),))}, basis="measured")
    write_profile(queue.home / "profiles/p.json", profile, ("sleep", "600"), str(queue.work))
    assert "end at about" in submit(queue)
    assert queue.show(1)["estimate_source"] == "measured"
