"""The rules for what a command leaves behind, on made-up processes and a made-up clock."""

import signal

import pytest

from wattshed.host.processes import Process
from wattshed.model.measurements.sample import Progress
from wattshed.node.supervisor import leftovers

SUPERVISOR = 1


class Job:
    def __init__(self, monkeypatch):
        self.notes, self.now_s, self.reaped_cpu_s = [], 0, 0.0
        self.processes, self.commands, self.written, self.started_s = {}, {}, {}, {}
        self.leftovers = leftovers.Leftovers(self.notes.append, self.cpu_s, most_s=None)
        monkeypatch.setattr(leftovers, "arguments_of", lambda pid: self.commands[pid].split())
        monkeypatch.setattr(leftovers, "bytes_moved", lambda pid: (0, self.written[pid]))
        age_s = property(lambda process: self.now_s - self.started_s[process.pid])
        monkeypatch.setattr(Process, "age_s", age_s)

    def cpu_s(self):
        return self.reaped_cpu_s + sum(each.cpu_s for each in self.processes.values())

    def start(self, command, parent=SUPERVISOR, age_s=0):
        pid = len(self.commands) + 2
        self.processes[pid] = Process(pid, parent, 0, pid, 0.0, False, 0.0, False)
        self.commands[pid], self.written[pid] = command.encode(), 0
        self.started_s[pid] = self.now_s - age_s
        return pid

    def work(self, pid, cpu_s=0.0, children_cpu_s=0.0, written=0):
        old = self.processes[pid]
        self.processes[pid] = old._replace(
            cpu_s=old.cpu_s + cpu_s + children_cpu_s, own_cpu_s=old.own_cpu_s + cpu_s
        )
        self.written[pid] += written

    def end(self, pid, status):
        process = self.processes.pop(pid)._replace(parent=SUPERVISOR)
        self.leftovers.ended(process, status, self.now_s)

    def lasts(self, seconds, step=lambda: None, every_s=1, uses_gpu=False):
        for _ in range(seconds):
            progress = step() if self.now_s % every_s == 0 else None
            if not self.leftovers.are_at_work(
                self.processes.values(), self.now_s, uses_gpu, progress
            ):
                return False
            self.now_s += 1
        return True


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


def test_a_training_that_rests_between_steps_lasts(job):
    pid = job.start("python train.py")
    assert job.lasts(3600, lambda: job.work(pid, cpu_s=0.3), every_s=15)


def test_the_gpu_or_a_rising_count_is_work_enough(job):
    job.start("./train")
    assert job.lasts(3600, uses_gpu=True)
    assert job.lasts(3600, lambda: Progress(0.0, job.now_s, None, "steps"))


def test_an_idle_server_is_ended_soon_and_fails_nothing(job):
    pid = job.start("python -m http.server")
    assert not job.lasts(30, lambda: job.work(pid, cpu_s=0.01), every_s=10)
    assert job.leftovers.failure is None
    assert job.notes[-1].endswith("which was idle: python -m http.server (pid 2)")


@pytest.mark.parametrize(
    "command", ["nvidia-smi -l 1", "/v/bin/python3 /v/bin/tensorboard --logdir x", "ssh-agent -s"]
)
def test_a_known_monitor_is_never_work(job, command):
    pid = job.start(command)
    assert not job.lasts(3, lambda: job.work(pid, cpu_s=0.5, written=2000))
    assert job.leftovers.failure is None


@pytest.mark.parametrize(("script_cpu_s", "fails"), [(3600, False), (0.01, True)])
def test_one_that_only_ticks_is_ended_and_fails_a_job_that_did_nothing_else(
    job, script_cpu_s, fails
):
    pid, job.reaped_cpu_s = job.start("sh run.sh"), script_cpu_s

    def tick():
        job.work(pid, children_cpu_s=0.1, written=2000)

    assert job.lasts(590, tick)
    assert not job.lasts(20, tick)
    assert bool(job.leftovers.failure) == fails


def test_a_training_that_hangs_is_not_done(job):
    pid = job.start("python train.py")
    assert job.lasts(1000, lambda: job.work(pid, cpu_s=1))
    assert job.lasts(500)
    assert not job.lasts(200)
    assert "unfinished" in job.leftovers.failure[1]


def test_a_script_lasts_from_one_training_to_the_next_and_through_a_pause(job):
    script = job.start("sh run.sh")
    for command, cpu_s in [("python a.py", 1), ("sleep 120", 0), ("python b.py", 1)]:
        pid = job.start(command, parent=script)
        assert job.lasts(121, lambda pid=pid, cpu_s=cpu_s: job.work(pid, cpu_s))
        del job.processes[pid]


def test_a_worker_that_goes_badly_with_its_parent_fails_nothing(job):
    early, training = job.start("python worker.py", age_s=100), job.start("python train.py")
    late = job.start("python worker.py", parent=training)
    job.lasts(1)
    job.end(early, 1 << 8)
    job.lasts(100, lambda: job.work(training, cpu_s=1))
    job.end(training, 0)
    job.end(late, signal.SIGKILL)
    assert job.leftovers.failure is None


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_training_that_is_killed_fails_the_job(job, number):
    pid = job.start("python train.py")
    job.lasts(100, lambda: job.work(pid, cpu_s=1))
    job.end(pid, number)
    assert job.leftovers.failure == (
        number,
        f"a process that it left running was killed by {number.name}",
    )


@pytest.mark.parametrize("client", ["docker run image", "/usr/bin/docker -H x wait 4f2a"])
def test_the_silent_client_of_a_container_is_at_work(job, client):
    job.start(client)
    assert job.lasts(3600)
