"""Jobs that take a card that they were not given, and queues that want the same card."""

import os
import signal
import sys

import pytest

from tests.queue_driver import Queue
from tests.standin.nvml import FOLDER, T4
from tests.standin.waiting import eventually
from wattshed.hardware import claims
from wattshed.model.machines.device import Claimant

QUIET = T4._replace(idle_w=0)
# As DeepSpeed's --num_gpus does, it takes the first card whatever it was given.
ON_FIRST_CARD = f"""
import os, sys, time
sys.path.insert(0, {FOLDER!r})
from nvml import Nvml
Nvml()[0].add_process(os.getpid())
open("up", "w").write(f"{{os.getpid()}}\\n")
while not os.path.exists("gate"): time.sleep(0.05)
"""


@pytest.fixture
def cards(make_nvml):
    return make_nvml(QUIET, QUIET)


@pytest.fixture
def other(queue, tmp_path, monkeypatch):
    """A second queue on the same host. Reach each through its client."""
    (tmp_path / "other").mkdir()
    queue.client.devices()
    driver = Queue(tmp_path / "other", monkeypatch)
    driver.client.devices()
    yield driver
    driver.close()


def first_card(queue):
    view = queue.client.devices()[0]
    return view["state"], view["reason"]


def warned(queue, job):
    return eventually(lambda: queue.show(job)["warnings"])[0]


@pytest.mark.parametrize("asked", [{"device": 1}, {"gpus": 0}])
def test_a_stray_is_charged_and_warned_and_others_keep_off_its_card(cards, queue, asked):
    stray = queue.python(ON_FIRST_CARD, **asked)
    queue.read("up")
    assert first_card(queue) == ("busy", "in use by job 1, which was not given it")
    warning = warned(queue, stray)
    assert (warning["kind"], "gpu0" in warning["text"]) == ("stray_gpu", True)
    waiting = queue.sh("true", device=0)
    assert "gpu0: in use by job 1" in queue.show(waiting)["reason"]
    queue.kill_daemon()
    cards[0].energy_j += 1440
    assert first_card(queue)[0] == "busy"
    queue.open()
    ended = queue.finish(stray)
    assert (ended["state"], ended["energy_source"]["gpu"]) == ("done", "apportioned")
    assert ended["gpu_energy_j"] == pytest.approx(1440)
    assert "was not given gpu0" in queue.client.logs(stray)
    assert queue.finish(waiting)["attempt"] == 1


def test_the_neighbour_of_a_stray_of_its_own_user_pays_only_its_half(cards, queue):
    neighbour = queue.gated(device=0)
    eventually(lambda: queue.show(neighbour)["energy_j"] is not None)
    stray = queue.python(ON_FIRST_CARD, device=1)
    warned(queue, stray)
    cards[0].energy_j += 1000
    queue.open()
    for ended in map(queue.finish, (neighbour, stray)):
        assert (ended["state"], ended["gpu_energy_j"]) == ("done", pytest.approx(500))
        assert ended["energy_source"]["gpu"] == "apportioned"


def test_joules_that_an_outsider_had_a_part_in_are_an_estimate(cards, queue):
    job = queue.python(ON_FIRST_CARD, device=0)
    queue.read("up")
    cards[0].add_process(os.getpid())
    cards[0].energy_j += 1000
    eventually(lambda: queue.show(job)["gpu_energy_j"])
    queue.open()
    ended = queue.finish(job)
    assert ended["energy_source"]["gpu"] == "estimated"
    assert ended["gpu_energy_j"] == pytest.approx(1000)


def test_a_stray_on_the_card_of_another_users_job_is_stopped(cards, queue):
    with claims.take(Claimant(1, 7, 2_000_000_001), [cards[0].id]):
        ended = queue.finish(queue.python(ON_FIRST_CARD))
    assert (ended["state"], ended["attempts"][0]["stopped"]) == ("failed", "stray")
    assert ended["reason"] == (
        "stopped for working on gpu0, which was given to user 2000000001's job 7 in another queue"
    )


def test_a_card_is_one_queues_from_a_jobs_start_to_its_end_or_crash(make_nvml, request):
    make_nvml(QUIET)
    queue, other = map(request.getfixturevalue, ("queue", "other"))
    queue.sh("echo $PPID > up; sleep 600")
    supervisor = int(other.read("up"))
    queue.kill_daemon()
    waiting = other.sh("true")
    assert "'s job 1 in another queue" in other.show(waiting)["reason"]
    os.kill(supervisor, signal.SIGKILL)
    assert other.finish(waiting)["state"] == "done"


def test_no_job_starts_under_a_sweep_and_no_sweep_under_a_job(make_nvml, queue):
    make_nvml(QUIET)
    sweep = ["power", "sweep", "--threads", 1, "--repeat", 1, "--settle", "0s", "--", "sh", "-c"]
    sweeping = queue.spawn(*sweep, "echo > up; until [ -e swept ]; do sleep 0.05; done")
    queue.read("up")
    job = queue.gated()
    assert f"power sweep or self-test (pid {sweeping.pid})" in queue.show(job)["reason"]
    queue.open("swept")
    queue.until(job, "running")
    assert "GPU 0 is in use by" in queue.refused(*sweep, "true")
    queue.open()
    inside = queue.client.submit([sys.executable, "-m", "wattshed", *map(str, sweep), "sleep 0.3"])
    assert queue.finish(inside)["state"] == "done", queue.client.logs(inside)
