"""Groups, dependencies, files of jobs, and changing what is queued."""

import json
import socket
import sqlite3
from contextlib import closing

import pytest

from tests.standin.waiting import eventually
from wattshed.host import sockets

JOBS = """
[defaults]
deadline = "1h"
env = {GREETING = "hello"}

[[job]]
name = "plot"
command = "sh -c 'cat out-* > plot'"
after = "sweep"

[[job]]
name = "sweep"
command = ["sh", "-c", "echo $GREETING {n} > out-{n}"]
grid = {n = [1, 2, 3]}
"""


def test_run_shows_progress_then_each_jobs_device_time_deadline_and_energy(queue):
    (queue.work / "jobs.toml").write_text(JOBS)
    result = queue.run("run", "jobs.toml")
    assert queue.read("plot") == "hello 1\nhello 2\nhello 3"
    row = next(line for line in result.stdout.splitlines() if "sweep[n=2]" in line)
    assert all(word in row for word in ("done", "cpu", "met", " J", "CPU estimated"))
    assert "4 jobs: 4 done. 4 of 4 deadlines met." in result.stdout


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('command = "true"\ngpus = 2', 'job "bad": there is no GPU here'),
        ('command = "true"\nafter = "nothing"', 'job "bad": after: "nothing" is not'),
        ('command = "true"\nafter = "bad"', "cannot wait for itself"),
        (
            'command = "true"\nafter = "c"\n[[job]]\nname = "c"\ncommand = "true"\nafter = "bad"',
            "wait for each other",
        ),
    ],
)
def test_a_file_with_one_bad_job_submits_none(queue, bad, cause):
    (queue.work / "jobs.toml").write_text(f'{JOBS}\n[[job]]\nname = "bad"\n{bad}')
    assert cause in queue.refused("run", "jobs.toml")
    assert queue.client.jobs() == []


def test_a_capped_grid_runs_one_at_a_time_and_does_not_hold_up_others(queue):
    script = "mkdir lock || exit 1; until [ -e gate ]; do sleep 0.05; done; rmdir lock # {n}"
    ids = queue.run("submit", "--grid", "n=1,2,3", "--max-running", 1, "sh", "-c", script).stdout
    assert ids.split() == ["1", "2", "3"]
    assert queue.finish(queue.sh("true"))["state"] == "done"
    assert queue.show(3)["reason"] == "its group runs at most 1 at once"
    queue.open()
    queue.run("wait", "grid-1")


def test_a_failure_cancels_what_needed_it_and_a_retry_brings_both_back(queue):
    first = queue.gated(then="test -e fixed")
    needs, follows = queue.sh("true", after=first), queue.sh("true", after_any=first)
    queue.open()
    queue.run("wait", status=1)
    assert queue.show(needs)["reason"] == "it needed job 1, which failed"
    assert queue.show(follows)["state"] == "done"
    queue.open("fixed")
    assert [job["id"] for job in queue.json("retry", "1-3")] == [first, needs]
    queue.run("wait")


def test_a_job_after_one_that_has_already_failed_is_cancelled_and_the_queue_goes_on(queue):
    failed = queue.finish(queue.sh("exit 1"))["id"]
    assert "job 2 is cancelled" in queue.run("submit", "--after", failed, "true").stderr
    assert queue.finish(queue.sh("true"))["state"] == "done"


def test_host_memory_and_cpus_limit_what_runs_together(queue):
    node = queue.json("daemon", "start")["node"]
    queue.configure(f'[node."{node}"]\nmemory = "10G"', slots=4)
    queue.until(queue.gated(mem="6G"), "running")
    large, small = queue.gated(mem="6G"), queue.gated(mem="1G", cpus=2)
    assert len(queue.until(small, "running")["devices"]) == 2
    assert queue.show(large)["state"] == "queued"
    assert "the most on one machine is 10 GiB" in queue.refused("submit", "--mem", "11G", "true")
    assert "the most on one machine is 4" in queue.refused("submit", "--cpus", "5", "true")


def test_jobs_start_by_priority_then_deadline_then_age_as_edited(queue):
    queue.configure("", slots=1)
    queue.until(queue.gated(), "running")
    options = {"e": {}, "d": {"deadline": "2h"}, "c": {"deadline": "1h"}, "a": {}, "b": {}, "f": {}}
    ids = {name: queue.sh(f"echo {name} >> order", **given) for name, given in options.items()}
    queue.run("edit", ids["a"], "--priority", 1)
    queue.run("edit", ids["b"], "--deadline", "30m")
    assert "cannot be changed while it runs" in queue.refused("edit", 1, "--cpus", 1)
    queue.open()
    queue.run("wait")
    assert queue.read("order").split() == list("abcdef")


def test_jobs_are_named_by_id_range_group_latest_or_owner(queue):
    queue.run("drain")
    queue.client.submit_grid(["echo", "{n}"], {"n": range(3)}, group="sweep")
    queue.sh("true")

    def ids(*words):
        return [job["id"] for job in queue.json("ls", *words)]

    assert (ids("2-9"), ids("sweep"), ids("@", "1,2")) == ([2, 3, 4], [1, 2, 3], [1, 2, 4])
    queue.run("hold", "sweep")
    queue.run("release", 2)
    assert (ids("--state", "held"), ids("--mine")) == ([1, 3], [1, 2, 3, 4])
    assert 'Did you mean "sweep"?' in queue.refused("cancel", "swep")
    assert "there is no job 9" in queue.refused("cancel", "1", "9")
    assert "name some jobs" in queue.refused("cancel")
    assert "is still queued" in queue.run("wait", 4, "--timeout", "0.1s", status=1).stderr


def test_a_dry_run_shows_the_commands_and_queues_nothing(queue):
    result = queue.run("submit", "--dry-run", "--grid", "a=1,2", "echo", "{a} {{b}}")
    assert result.stdout == "echo '1 {b}'\necho '2 {b}'\n"
    assert queue.client.jobs() == []


def test_a_container_that_the_queue_cannot_end_gets_a_warning(queue):
    result = queue.run("submit", "--dry-run", "sh", "-c", "sudo docker run --rm image")
    assert "escapes cancel and GPU assignment" in result.stderr
    plain = "cd ./docker && docker run image"
    assert "escapes" not in queue.run("submit", "--dry-run", "sh", "-c", plain).stderr


def test_pruning_deletes_logs_and_secrets_but_keeps_energy_and_never_reuses_an_id(
    queue, monkeypatch
):
    monkeypatch.setenv("SECRET", "hunter2")
    job = queue.finish(queue.sh("echo hi"))
    assert queue.json("prune") == {"pruned": 0}
    assert queue.json("prune", "--older-than", "0s") == {"pruned": 1}
    assert "It has been pruned" in queue.refused("show", 1)
    queue.run("daemon", "stop")
    assert not list((queue.home / "logs").iterdir())
    assert b"hunter2" not in (queue.home / "queue.db").read_bytes()
    with closing(sqlite3.connect(queue.home / "queue.db")) as database:
        ((record,),) = database.execute("SELECT record FROM ledger")
    assert json.loads(record)["energy"]["cpu_j"] == job["energy_j"]
    assert queue.sh("true") == 2


def test_only_the_owner_can_read_what_is_stored(queue):
    queue.home.chmod(0o777)
    queue.run("submit", "sleep", "600", umask=0)
    eventually(lambda: (queue.home / "logs/1.log").exists())
    names = (".", "queue.db", "queue.db-wal", "daemon.sock", "logs/1.log")
    assert [(queue.home / name).stat().st_mode & 0o077 for name in names] == [0] * len(names)


def test_no_request_can_end_the_daemon(queue):
    pid = queue.daemon_pid()
    spec = {"command": ["a\0"], "directory": "/", "name": "n"}
    submit = {
        "op": "submit",
        "id": "x",
        "environment": {},
        "batches": [{"place": "", "specs": [spec]}],
    }
    requests = [
        submit,
        {"op": "nothing"},
        {"op": "show", "jobs": ["9" * 30]},
        {"op": "wait", "jobs": 1},
    ]
    junk = [b"", b"\xff\x00", b"[" * 100_000, b'{"op": "list", "x": ' + b"[" * 100_000]
    for line in [*junk, *(json.dumps(request).encode() for request in requests)]:
        with sockets.connect(str(queue.home / "daemon.sock"), 60) as connection:
            connection.sendall(line + b"\n")
            connection.shutdown(socket.SHUT_WR)
            assert json.loads(connection.makefile().readline())["status"] == 2
    with sockets.connect(str(queue.home / "daemon.sock")):  # One that says nothing blocks nobody.
        assert queue.daemon_pid() == pid


def test_a_submission_that_is_sent_twice_is_queued_once(queue):
    batches = [{"place": "", "specs": [{"command": ["true"], "directory": "/", "name": "n"}]}]
    for _ in range(2):
        queue.client._connection.ask("submit", id="same", batches=batches, environment={})
    assert len(queue.client.jobs()) == 1


@pytest.mark.filterwarnings("ignore:wattshed")
def test_bad_settings_stop_a_start_but_not_a_running_daemon(queue):
    queue.configure('goal = "fast"')
    assert "The choices: balanced, time, energy" in queue.refused("ls")
    queue.configure("")
    queue.run("daemon", "start")
    queue.configure("gaol = 1")
    assert "The last good settings hold" in queue.run("submit", "sleep", "600").stderr
    queue.kill_daemon()
    assert "The last good settings hold" in queue.run("cancel", 1).stderr


def test_a_name_cannot_draw_on_the_terminal(queue):
    queue.finish(queue.sh("true", name="a\x1b[2J\nb"))
    for command in ("ls", "show"):
        assert r"a\x1b[2J\nb" in queue.run(command).stdout


def test_a_home_with_a_very_long_path_works(queue, monkeypatch):
    monkeypatch.setenv("WATTSHED_HOME", str(home := queue.home / ("long" * 50)))
    queue.home = home
    assert queue.run("submit", "--wait", "echo", "hi").stdout == "hi\n"
