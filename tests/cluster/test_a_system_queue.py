"""One daemon for a host, as root, and two unprivileged users."""

import json

import pytest

from tests.standin.machines import HOME, LAB_GID, USERS
from tests.standin.waiting import eventually

SECRET = "hunter2-of-ada"
WAITING = "until [ -e /mnt/gate ]; do sleep 0.1; done"
# What a user can do without the `wattshed` command, whose own checks then protect nobody.
RAW_SUBMIT = """
import json, os, sys
from wattshed.client.connection import Connection
from wattshed.config.home import Home
spec = {"name": "raw", "directory": "/mnt"} | json.loads(sys.argv[1])
batches = [{"place": "", "specs": [spec]}]
environment = {"PATH": "/usr/bin:/bin"} | json.loads(sys.argv[2])
request = {"id": os.urandom(8).hex(), "batches": batches, "environment": environment}
print(Connection(Home()).ask("submit", **request, user="root", uid=0)[0]["id"])
"""
READ_THROUGH_PROC = """
import os
from wattshed.host.identity import identity_of
from wattshed.host.log_file import read_piece
path = f"/proc/self/fd/{os.open('/mnt/private/log', os.O_RDONLY)}"
for user in (identity_of("ada", 2001), identity_of("bob", 2002)):
    print(read_piece(path, 0, 100, user).data.decode(), end="")
"""


@pytest.fixture
def host(network):
    machine = network.machine("alder")
    machine.install_queue('cpu_slots = 2\n[users]\nadmins = ["cyd"]\n[user.bob]\nmax_jobs = 20\n')
    return machine


def test_slurms_commands_show_and_allow_no_more_than_ours(host):
    host.run("slurm", "install", "/mnt/bin")

    def sh(user, line, **options):
        return host.call("sh", "-c", f"PATH=/mnt/bin:$PATH; {line}", user=user, **options)

    wrap = f"srun -o /mnt/task id -un; echo up > /dev/stderr; {WAITING} # {SECRET}"
    sh("ada", f"sbatch -o /mnt/{SECRET} -e /mnt/e --comment={SECRET} --wrap '{wrap}'")
    eventually(lambda: host.path("/mnt/e").exists() and host.path("/mnt/e").read_text() == "up\n")
    assert host.path("/mnt/task").read_text() == "ada\n"
    assert host.path("/mnt/e").stat().st_uid == USERS["ada"]
    look = "squeue -o %all; scontrol show job 1; sacct -aP -o JobID,Comment,WorkDir"
    assert SECRET in sh("ada", look).stdout and SECRET not in sh("bob", look).stdout
    for line in ("scancel 1", "scancel -fs USR1 1", "scontrol requeue 1", "scancel -u ada"):
        assert "is ada's" in sh("bob", line, status=1).stderr
    assert "may not write" in sh("bob", "sbatch -o /etc/x --wrap true", status=1).stderr


def test_a_jobs_containers_are_killed_with_its_owners_rights(host):
    docker = host.path("/mnt/docker")
    docker.write_text('#!/bin/sh\necho "$(id -un) $1" >> /mnt/calls; echo 4f2a\n')
    docker.chmod(0o755)
    raw(host, "ada", {"PATH": "/mnt:/usr/bin:/bin"}, command=["docker", "run", "image"])
    assert host.path("/mnt/calls").read_text().splitlines() == ["ada run", "ada ps", "ada kill"]


def raw(host, user, environment=None, **spec):
    words = json.dumps(spec), json.dumps(environment or {})
    return host.finish(int(host.call("python", "-c", RAW_SUBMIT, *words, user=user).stdout))


def test_a_job_runs_as_its_submitter_with_their_groups_and_nothing_else(host):
    script = "grep -E '^(Uid|Gid|Groups|CapPrm|CapEff)' /proc/self/status; ls /proc/self/fd"
    script += '; echo 1 2 > "$WATTSHED_PROGRESS_FILE"; echo reopened > /dev/stdout'
    job = host.sh(script, "--on-end", 'id -un > hook; cat "$WATTSHED_JOB_LOG" >> hook', user="ada")
    ended, uid = host.finish(job), str(USERS["ada"])
    assert (ended["state"], ended["user"], ended["attempts"][0]["cause"]) == ("done", "ada", None)
    assert host.run("logs", job, user="ada").stdout.split() == [
        *("Uid:", *[uid] * 4, "Gid:", *[uid] * 4, "Groups:", uid, str(LAB_GID)),
        *("CapPrm:", "0" * 16, "CapEff:", "0" * 16, "0", "1", "2", "3", "reopened"),
    ]
    hook = host.path("/mnt/hook")
    eventually(lambda: hook.exists() and "reopened" in hook.read_text())
    assert hook.read_text().startswith("ada\n")
    assert host.run("shell", "--", "id", "-un", user="bob").stdout == "bob\n"
    assert "no job as root" in host.run("submit", "true", status=2).stderr
    rows = host.json("report", "--by", "user", user="bob")["rows"]
    assert {row["user"] for row in rows} == {"ada", "bob"}


def test_a_job_runs_its_frozen_code_with_its_owners_rights_alone(host):
    script = "id -un; mkdir out; cat data/in > out/copy; ! cat data/secret 2> /dev/null"
    make = f"mkdir -p p/data; cd p; echo in > data/in; echo '{script}' > run.sh"
    host.call("sh", "-c", make, user="ada")
    host.call("sh", "-c", "umask 077; echo secret > p/data/secret")
    host.run("drain")
    job = int(host.run("submit", "--chdir", "p", "sh", "-e", "run.sh", user="ada").stdout)
    host.call("sh", "-c", "echo exit 9 > p/run.sh", user="ada")
    host.run("resume")
    ended = host.finish(job)
    assert (ended["state"], ended["code_changed"], ended["warnings"]) == ("done", True, [])
    assert host.run("logs", job, user="ada").stdout == "ada\n"
    assert host.call("sh", "-c", "stat -c %U p/out p/out/*; cat p/out/*").stdout == "ada\nada\nin\n"


def test_nobody_but_the_owner_or_an_admin_can_touch_a_job_or_read_what_is_its_own(host):
    script = f"echo $TOKEN; : {SECRET}; {WAITING}"
    job = host.sh(script, "--group", "sweep", user="ada", variables={"TOKEN": SECRET})
    eventually(lambda: SECRET in host.run("logs", job, user="ada").stdout)
    for words in (["cancel"], ["hold"], ["retry"], ["logs"], ["edit", "--name", "mine"]):
        assert "is ada's" in host.run(*words, job, user="bob", status=1).stderr
    for words in (["cancel", "ada/sweep"], ["drain"], ["prune"], ["daemon", "stop"]):
        host.run(*words, user="bob", status=1)
    for words in (["ls"], ["show", job], ["explain", job], ["plan"], ["report"]):
        assert SECRET not in host.run(*words, "--json", user="bob").stdout
        assert SECRET not in host.run(*words, user="bob").stdout

    files = host.call("find", HOME, "-type", "f", "-size", "+0").stdout.split()
    readable = host.call(
        "sh", "-c", "for f; do [ -r $f ] && echo $f; done; :", "-", *files, user="bob"
    )
    assert len(files) > 5
    assert readable.stdout.split() == [f"{HOME}/config.toml"]
    environments = host.call("sh", "-c", "cat /proc/*/environ", user="bob", status=None)
    assert SECRET not in environments.stdout
    assert SECRET not in host.call("sh", "-c", "cat /proc/$(pgrep -x wattshed-job)/environ").stdout

    assert SECRET in host.run("logs", job, user="cyd").stdout
    assert "only they" in host.run("edit", job, "--on-end", "id", user="cyd", status=1).stderr
    waiting = host.sh("true", "--after", job, user="ada")
    assert "only they" in host.run("edit", waiting, "--env", "A=1", user="cyd", status=1).stderr
    assert host.json("show", job)["state"] == "running"
    assert '"ada/sweep"' in host.run("cancel", "sweep", user="cyd", status=2).stderr
    host.run("cancel", "ada/sweep", user="cyd")
    assert host.finish(job)["state"] == "cancelled"


def test_no_path_or_link_lends_a_user_roots_rights(host):
    host.call(
        "sh", "-c", "umask 077; mkdir -p closed/open; chmod 777 closed/open; echo 7 9 > secret"
    )
    host.call("sh", "-c", "mkdir links; ln -s /mnt/secret links/secret", user="bob")
    before = host.path("/mnt/secret").read_text()
    for output in (
        "/mnt/links/secret",
        "/mnt/closed/open/log",
        f"{HOME}/x",
        "/proc/sys/kernel/domainname",
    ):
        ended = raw(host, "bob", command=["echo", "x"], output=output)
        assert "could not open its log on alder: Permission denied" in ended["reason"]
        assert "7 9" not in host.run("logs", ended["id"], user="bob", status=None).stdout
    ended = raw(host, "bob", command=["touch", "in"], directory="/mnt/closed/open")
    assert ended["reason"] == "could not enter its directory on alder: Permission denied"

    swap = 'ln -s /mnt/secret "$WATTSHED_PROGRESS_FILE"; ln -sf /mnt/secret $0; exit 1'
    ended = raw(host, "bob", command=["sh", "-c", swap, "/mnt/links/log"], output="/mnt/links/log")
    assert ended["progress"] is None
    for reader in ("bob", "cyd"):
        assert "Permission denied" in host.run("logs", ended["id"], user=reader, status=1).stderr
    host.call("ln", "-sf", "/proc/self/maps", "links/log", user="bob")
    assert "Permission denied" in host.run("logs", ended["id"], user="bob", status=1).stderr
    assert host.path("/mnt/secret").read_text() == before
    assert not list(host.path("/mnt/closed/open").iterdir())


def test_a_log_is_never_a_file_that_the_daemon_has_open_for_someone_else(host):
    host.call("sh", "-c", "mkdir -m 700 private; echo hers > private/log", user="ada")
    result = host.call("python", "-c", READ_THROUGH_PROC, status=1)
    assert result.stdout == "hers\n"
    assert "PermissionError" in result.stderr


def test_no_variable_runs_a_users_code_as_root(host):
    plant = (
        "mkdir -p own/.git; cd own;"
        "printf '#!/bin/sh\\nid -u >> /mnt/own/ran\\n' > git; chmod +x git;"
        "echo 'import os; os.system(\"/mnt/own/git\")' > sitecustomize.py"
    )
    host.call("sh", "-c", plant, user="bob")
    names = ("PYTHONPATH", "LD_LIBRARY_PATH", "HOME", "WATTSHED_HOME", "WATTSHED_RUN_DIR")
    environment = dict.fromkeys(names, "/mnt/own") | {"PATH": "/mnt/own:/usr/bin:/bin"}
    git = {"commit": "0", "branch": None, "changes": None}
    ended = raw(host, "bob", environment, command=["true"], directory="/mnt/own", git=git)
    assert (ended["state"], ended["user"]) == ("done", "bob")
    assert host.path("/mnt/own/ran").read_text().split() == [str(USERS["bob"])]


def test_a_process_that_poses_as_one_of_wattsheds_own_is_ended_with_its_job(host):
    poser = "setsid sh -c 'echo $$ > poser; sleep 500; :' -P -m wattshed.daemon.main &"
    host.finish(host.sh(f"{poser} until [ -s poser ]; do sleep 0.1; done", user="bob"))
    assert not host.path(f"/proc/{host.path('/mnt/poser').read_text().strip()}").exists()


def test_500_jobs_with_false_deadlines_delay_anothers_job_by_one_run(host):
    grid = "n=" + ",".join(map(str, range(1, 501)))
    claims = "--deadline", "1s", "--expect", "1s", "--priority", "100", "--grid", grid
    script = "until [ -e /mnt/gate{n} ]; do sleep 0.1; done"
    host.run("submit", *claims, "--", "sh", "-c", script, user="ada")
    single = host.sh(WAITING, user="bob")
    first = host.json("ls", "--state", "running")[0]["id"]
    lines = host.run("ls", user="bob").stdout.splitlines()
    assert [line.split()[0] for line in lines[1:3]] == ["1-500", str(single)]
    host.path(f"/mnt/gate{first}").touch()
    host.until(single, "running")
    assert [job["id"] for job in host.json("ls", "--state", "done")] == [first]
    refusal = host.run("submit", "--grid", grid, "echo", "{n}", user="bob", status=2).stderr
    assert "bob may have at most 20 unfinished jobs (max_jobs), and has 1" in refusal


def test_doctor_names_an_admin_who_does_not_exist(host):
    host.path(f"{HOME}/config.toml").write_text('[users]\nadmins = ["cyd", "%lab", "%labb", "dee"]')
    notes = [each["message"] for each in host.json("doctor") if each["topic"] == "settings"]
    assert [note.split()[0] for note in notes] == ['"%labb"', '"dee"']


def test_after_a_reboot_a_running_job_is_lost_and_a_waiting_one_runs(host):
    running, waiting = (host.sh(f"echo >> ran; {WAITING}", "--cpus", 2, user="ada") for _ in "12")
    eventually(host.path("/mnt/ran").exists)
    host.reboot()
    host.path("/mnt/gate").touch()
    host.start_queue()
    assert host.finish(running)["reason"] == "the machine restarted"
    assert host.finish(waiting)["state"] == "done"
    assert host.path("/mnt/ran").read_text() == "\n\n"


def test_a_user_cannot_start_the_hosts_daemon_or_one_of_their_own_beside_it(host):
    host.run("daemon", "stop")
    assert "systemctl start wattshed" in host.run("submit", "true", user="ada", status=1).stderr
    assert host.call("pgrep", "-x", "wattshed-daemon", status=1).stdout == ""


def test_no_job_can_keep_its_devices_for_longer_than_the_longest_grace(host):
    refusal = host.run("submit", "--grace", "3650d", "true", user="ada", status=2).stderr
    assert "the longest grace here is 10m (max_grace)" in refusal
    host.path(f"{HOME}/config.toml").write_text('[users]\nmax_grace = "1s"\n')
    # A restartable job's default grace, five minutes, is cut too.
    job = host.sh(f"trap '' TERM; touch ready; {WAITING}", "--restartable", user="ada")
    eventually(host.path("/mnt/ready").exists)
    later = host.sh("true", "--after", job, user="ada")
    assert "max_grace" in host.run("edit", later, "--grace", "1h", user="ada", status=2).stderr
    host.run("cancel", job)
    assert host.finish(job)["attempts"][0]["signal"] == "SIGKILL"
