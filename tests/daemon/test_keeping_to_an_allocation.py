"""CUDA_VISIBLE_DEVICES at submission, and a queue that is started inside a Slurm job."""

import os
import shlex
import time

import pytest

from tests.builders import node
from tests.queue_driver import COMMAND
from tests.standin.nvml import A100, H100_MIG, Fault
from tests.standin.waiting import eventually, is_alive
from wattshed.hardware.visible import hidden_gpus, outside_allocation
from wattshed.model.measurements.readings import GpuReading, Reading
from wattshed.node.agent.allocation import Allocation, find_allocation

VISIBLE = "echo $CUDA_VISIBLE_DEVICES"
CARDS = tuple(GpuReading(f"g{i}", "nvidia", i, "A100", f"g{i}", ordinal=i) for i in range(4))


@pytest.fixture
def cards(make_nvml):
    return make_nvml(*[A100] * 4)


def given(queue, job):
    queue.finish(job)
    return sorted(queue.client.logs(job).strip().split(","))


def test_the_variable_at_submission_bounds_a_jobs_cards(cards, queue, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    submitted = queue.run("submit", "--gpus", 2, "--", "sh", "-c", VISIBLE)
    assert "may use gpu2, gpu3" in submitted.stderr
    assert given(queue, 1) == ["2", "3"]
    assert "leaves out gpu0, gpu1" in queue.refused("submit", "--gpus", 3, "true")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert queue.finish(queue.sh("true"))["device_types"] == ["CPU"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert "CUDA_VISIBLE_DEVICES" in queue.refused("submit", "true")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert "leaves out gpu0" in queue.refused("retry", 1, "--include-done", "--device", "0,2")
    # The daemon was started with the variable too, and has all four all the same.
    assert given(queue, queue.sh(VISIBLE, gpus=4)) == list("0123")


def test_the_value_that_the_queue_set_bounds_nothing(cards, queue):
    inner = shlex.join([*COMMAND, "submit", "--device", "3", "--", "sh", "-c", VISIBLE])
    assert queue.finish(queue.sh(inner, device=0))["state"] == "done"
    assert given(queue, 2) == ["3"]


def test_a_number_names_all_the_slices_of_a_board_and_is_cudas_own_where_that_is_known():
    slices = [GpuReading(f"MIG-{n}", "nvidia", 0, "H100", "board") for n in "ab"]
    whole = GpuReading("g1", "nvidia", 1, "A100", "g1", ordinal=1)
    assert hidden_gpus([*slices, whole], {"CUDA_VISIBLE_DEVICES": "0"}) == {"g1"}
    assert hidden_gpus([*slices, whole], {"CUDA_VISIBLE_DEVICES": "1"}) == {"MIG-a", "MIG-b"}


def test_a_whole_card_has_its_number_beside_one_that_is_lost_or_sliced(make_cuda, queue):
    nvml = make_cuda(A100, A100, H100_MIG, A100)
    nvml[1].faults = Fault.LOST
    assert given(queue, queue.sh(VISIBLE, device=0)) == ["0"]
    # CUDA passes over both, as the meter learns in its first seconds.
    eventually(lambda: given(queue, queue.sh(VISIBLE, device=3)) == ["1"])


def test_a_job_from_an_allocation_keeps_to_its_cards_under_a_daemon_outside(cards, queue):
    queue.daemon_pid()
    slurm = {"SLURM_JOB_ID": "41", "SLURM_JOB_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": "0,1"}
    queue.run("submit", "--gpus", 2, "--", "sh", "-c", VISIBLE, env=os.environ | slurm)
    assert given(queue, 1) == ["2", "3"]
    for seen, numbers in [(CARDS[:2], "0,1"), (CARDS, "2,3")]:  # Both inside; none is hidden.
        said = {"CUDA_VISIBLE_DEVICES": numbers}
        assert outside_allocation(seen, slurm | said) == said


def test_a_queue_inside_an_allocation_keeps_to_it_across_a_restart(cards, queue):
    end_s = str(int(time.time()) + 3600)
    slurm = {"SLURM_JOB_ID": "41", "SLURM_JOB_END_TIME": end_s, "CUDA_VISIBLE_DEVICES": "2,3"}
    queue.run("daemon", "start", env=os.environ | slurm)
    queue.kill_daemon()
    assert [each["index"] for each in queue.client.devices()] == [2, 3]
    long = queue.run("submit", "--expect", "2h", "true")
    assert "job 1 may not finish: this queue runs inside Slurm job 41" in long.stderr


def test_at_the_allocations_end_jobs_are_stopped_none_starts_and_the_daemon_goes(queue, tmp_path):
    # Its programs read a clock that is moved to the end once the jobs run.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\ntrue = time.time\n"
        f"time.time = lambda: true() + 3600 * os.path.exists({str(queue.work / 'late')!r})"
    )
    slurm = {"SLURM_JOB_ID": "41", "SLURM_JOB_END_TIME": str(int(time.time()) + 3600)}
    queue.run("daemon", "start", env=os.environ | slurm | {"PYTHONPATH": str(tmp_path)})
    daemon = queue.daemon_pid()
    plain = queue.gated()
    again = queue.sh("echo > up; [ $WATTSHED_ATTEMPT = 2 ] || sleep 600", restartable=True)
    waiting = queue.sh("date +%s > ran")
    queue.read("up")
    queue.open("late")
    eventually(lambda: not is_alive(daemon))
    assert not (queue.work / "ran").exists()
    ended = [queue.finish(job) for job in (plain, again, waiting)]
    assert [job["state"] for job in ended] == ["lost", "done", "done"]
    assert "end of the Slurm job" in ended[0]["reason"]


@pytest.mark.parametrize(
    ("said", "memory_bytes"),
    [
        ({"SLURM_MEM_PER_NODE": "4096"}, 4 << 30),
        ({"SLURM_MEM_PER_CPU": "512"}, 1 << 30),
        ({}, 9 << 30),
    ],
)
def test_an_allocation_has_only_its_own_cpus_and_memory(said, memory_bytes):
    allocation = Allocation({"SLURM_CPUS_ON_NODE": "2"} | said, None)
    ours = allocation.narrow(node(cpus=8, memory_bytes=9 << 30), Reading(0, CARDS))
    assert (ours.cpus, len(ours.devices), ours.memory_bytes) == (2, 2, memory_bytes)


def test_slurm_is_asked_for_an_end_that_it_did_not_set_or_that_came_early(tmp_path, monkeypatch):
    squeue, kept = tmp_path / "squeue", str(tmp_path / "allocation.json")
    squeue.write_text('#!/bin/sh\n[ "$SLURM_TIME_FORMAT" = %s ] && echo 4000000000')
    squeue.chmod(0o755)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "SLURM_JOB_ID": "41"})
    assert find_allocation(kept).end_s == 4_000_000_000
    os.environ["WATTSHED_JOB_ID"] = "7"  # As for a daemon that a job starts.
    assert find_allocation(kept).name == "Slurm job 41"
    squeue.write_text("#!/bin/sh\n")
    assert find_allocation(kept) is None
