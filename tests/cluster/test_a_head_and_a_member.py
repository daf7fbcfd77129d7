"""All that crosses between two daemons, and what happens when it cannot."""

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace
from urllib.request import urlopen

import pytest

import wattshed
from tests.queue_driver import Queue
from tests.serve import replica
from tests.slurm.driver import Slurm
from tests.standin.cable import Cable, enrol, path_without_ray
from tests.standin.nvml import A100
from tests.standin.waiting import eventually, is_alive
from wattshed.cli.queue.results import follow_logs
from wattshed.cluster.joining import Ticket, read_ticket
from wattshed.cluster.membership import Membership, write_membership
from wattshed.cluster.this_node import this_node
from wattshed.config.home import Home
from wattshed.host import sockets


@pytest.fixture
def lab(tmp_path, sysfs, monkeypatch):
    """`lab.join()` starts birch in the environment of that moment. Commands go to the head."""
    monkeypatch.setenv("PYTHONPATH", path_without_ray())
    for name in ("alder", "birch"):
        (tmp_path / name).mkdir()
    member, head = (Queue(tmp_path / name, monkeypatch) for name in ("birch", "alder"))
    enrol(head.home, "alder", "head", "127.0.0.2")
    head.daemon_pid()
    cable = Cable(head.home, member.home)

    def on_member(*words, **options):
        return member.run(*words, env=os.environ | {"WATTSHED_HOME": str(member.home)}, **options)

    def is_(state):
        return [node["state"] for node in head.client._connection.ask("nodes")][1:] == [state]

    def join(name="birch"):
        enrol(member.home, name)
        on_member("daemon", "start")
        cable.plug()
        eventually(lambda: name != "birch" or is_("up"))

    def cut():
        cable.cut()
        eventually(lambda: is_("unreachable"))

    yield SimpleNamespace(
        head=head, member=member, cable=cable, on_member=on_member, join=join, cut=cut
    )
    cable.cut()
    head.close()
    member.close()


def test_a_member_is_sent_a_jobs_stored_code_and_runs_that(lab):
    (script := lab.head.work / "run.sh").write_text("echo old > out")
    lab.join()
    first = lab.head.gated(node="birch")
    job = lab.head.client.submit(["sh", "run.sh"], node="birch", after=first)
    script.write_text("echo new > out")
    lab.head.open()
    assert lab.head.finish(job)["code_changed"]
    assert lab.head.read("out") == "old"
    assert list(lab.member.home.rglob(f"{job}.code"))


def test_a_members_own_commands_follow_the_heads_settings_until_it_leaves(lab, make_cuda):
    make_cuda(A100)
    table = "[node.birch]\nexclude_devices = [0]"
    lab.head.configure(f'[notify]\nurls = ["json://secret"]\n{table}')
    lab.head.client.jobs()
    lab.join()
    home = Home(lab.member.home)
    eventually(lambda: this_node(home).folder != home.path)
    assert "it is in exclude_devices" in lab.on_member("doctor", "--gpu", status=1).stdout
    node = this_node(home)
    assert (node.name, node.settings.notify.urls) == ("birch", ())
    assert os.path.isdir(Home(node.folder).attempts)
    lab.head.run("cluster", "leave", "birch")
    eventually(lambda: not this_node(home).settings.node)


def test_a_job_that_ends_while_the_link_is_down_has_its_true_status(lab):
    lab.join()
    job = lab.head.gated(then="echo once >> ran; echo hello; exit 7", node="birch", retries=0)
    eventually(lambda: lab.member.client._connection.ask("status")["jobs_running"])
    lab.cut()
    shown = lab.head.show(job)
    assert (shown["state"], shown["reason"]) == ("unreachable", "birch is out of reach")
    assert [each["id"] for each in lab.head.client.jobs(state="unreachable")] == [job]
    assert "birch, which is out of reach" in lab.head.run("logs", job, status=1).stderr
    assert "birch is out of reach" in lab.head.run("doctor", status=1).stdout
    lab.head.open()
    lab.head.read("ran")
    lab.head.kill_daemon()
    assert lab.head.show(job)["state"] == "unreachable"
    lab.cable.plug()
    assert lab.head.finish(job)["exit_code"] == 7
    assert (lab.head.read("ran"), lab.head.client.logs(job)) == ("once", "hello\n")


def test_a_restartable_job_moves_on_and_its_stale_attempt_gets_no_time_to_checkpoint(lab):
    lab.head.configure('[cluster]\ngive_up_after = "1s"')
    lab.join()
    blocker = lab.head.gated("first", node="alder", cpus=2)
    script = "trap 'echo > saved' TERM; echo $$ > pid$WATTSHED_ATTEMPT; while sleep 0.1; do :; done"
    job = lab.head.sh(script, restartable=True)
    stale = int(lab.head.read("pid1"))
    lab.head.open("first")
    lab.head.finish(blocker)
    lab.cut()
    lab.head.read("pid2")
    assert is_alive(stale)
    lab.cable.plug()
    eventually(lambda: not is_alive(stale))
    assert not (lab.head.work / "saved").exists()
    assert [each["node"] for each in lab.head.show(job)["attempts"]] == ["birch", "alder"]


def test_a_member_meters_caps_and_cancels_and_its_users_submit_there(lab, make_nvml):
    lab.head.configure("[power]\ncontrol = true\n[node.birch]\nbudget_w = 150")
    nvml = make_nvml(A100)
    nvml[0].draw_w = 140
    lab.join()
    job = int(lab.on_member("submit", "--", "sh", "-c", "echo $WATTSHED_GPUS; sleep 500").stdout)
    (gpu,) = [each for each in lab.head.client.devices() if each["type"] != "CPU"]
    assert (gpu["node"], gpu["jobs"]) == ("birch", [job])
    eventually(lambda: nvml[0].limit_w == 150 and (lab.head.show(job)["gpu_energy_j"] or 0) > 200)
    assert lab.on_member("logs", job).stdout == gpu["id"] + "\n"
    lab.on_member("cancel", job)
    assert lab.head.finish(job)["state"] == "cancelled"
    assert nvml[0].limit_w == 250
    history = lab.head.client._connection.ask("history")
    assert {span[1] for span in history["spans"]} == {"birch"}
    log = lab.head.show(job)["log_path"]
    assert os.path.exists(log)
    lab.head.run("prune", "--older-than", "0s")
    eventually(lambda: not os.path.exists(log))


def test_a_service_listens_at_its_nodes_address_and_a_shell_stays_by_its_terminal(lab):
    lab.join()
    server = [sys.executable, "-m", "http.server", "--bind", "{host}", "{port}"]
    job = lab.head.client.submit(server, service=True, node="birch")
    host, port = eventually(lambda: lab.head.show(job)["address"]).split(":")
    assert host == "127.0.0.3"
    with socket.socket() as client:
        eventually(lambda: client.connect_ex((host, int(port))) == 0)
    assert lab.on_member("shell", "--", "echo", "here").stdout == "here\n"
    assert lab.head.show("@")["node"] == "birch"
    assert "Log in to birch" in lab.head.refused("shell", "--node", "birch", "true")


def test_a_gateway_on_the_head_serves_from_a_replica_that_it_starts_on_a_member(lab):
    lab.join()
    lab.head.open("loaded")
    command = [sys.executable, replica.__file__, "{port}", str(lab.head.work), "{host}"]
    text = f'listen = "127.0.0.1:0"\n[managed]\ncommand = {json.dumps(command)}\nnode = "birch"'
    (lab.head.work / "chat.toml").write_text(text)
    gateway = lab.head.spawn("serve", "chat.toml")
    body = json.dumps({"model": "m", "prompt": "hello"}).encode()
    with urlopen(
        gateway.stdout.readline().strip() + "/v1/completions", body, timeout=200
    ) as answer:
        assert answer.status == 200
    assert lab.head.show("@")["address"].startswith("127.0.0.3:")
    gateway.terminate()
    assert lab.head.finish("@")["state"] == "cancelled"


def test_a_slurm_script_runs_once_and_srun_spreads_its_tasks(lab, tmp_path, monkeypatch):
    lab.join()
    slurm = Slurm(lab.head, tmp_path, monkeypatch)
    task = "echo $SLURMD_NODENAME $SLURM_NODEID $SLURM_LOCALID $SLURM_NTASKS $(cat)"
    job = slurm.batch(
        "#SBATCH -N2 --ntasks-per-node=2",
        f"echo in | srun -l sh -c '{task}' | sort",
        "echo old > both",
        "srun -n2 -o both sh -c 'echo new; exit $((SLURM_PROCID * 3))' 2> /dev/null",
    )
    view = lab.head.finish(job)
    first, second = view["nodes"]
    assert slurm.output(job).splitlines() == [
        f"0: {first} 0 0 4 in",
        f"1: {first} 0 1 4 in",
        f"2: {second} 1 0 4 in",
        f"3: {second} 1 1 4 in",
    ]
    assert (view["exit_code"], lab.head.read("both")) == (3, "new\nnew")
    job = slurm.batch(
        "#SBATCH -N2", "srun sh -c 'trap exit USR1; echo > up$SLURM_PROCID; sleep 900 & wait'"
    )
    lab.head.read("up0"), lab.head.read("up1")
    slurm.run("scancel", "-s", "USR1", job)
    assert lab.head.finish(job)["attempts"][0]["stopped"] is None


def test_a_job_on_two_nodes_is_told_its_rank_and_charged_to_both(lab):
    lab.join()
    job = lab.head.sh("echo $NODE_RANK $NNODES $MASTER_ADDR:$PET_MASTER_PORT", nodes=2)
    first, second = lab.head.finish(job)["nodes"]
    place = f"{'127.0.0.2' if first == 'alder' else '127.0.0.3'}:{29000 + job}"
    logs = [lab.head.client.logs(job), lab.head.client.logs(job, node=second)]
    assert logs == [f"0 2 {place}\n", f"1 2 {place}\n"]
    rows = lab.head.json("report", "--by", "node")["rows"]
    assert {row["node"] for row in rows} == {"alder", "birch"}
    assert sum(row["energy_j"] for row in rows) == pytest.approx(lab.head.show(job)["energy_j"])
    assert "birch" in lab.head.run("top").stdout
    assert "on each of 2 nodes" in lab.head.run("show", job).stdout
    lab.head.gated()
    assert "birch/cpu0" in lab.head.run("plan").stdout.partition("\n\n")[0]


def test_a_member_shows_the_whole_queue_as_the_head_does(lab):
    lab.join()
    lab.head.until(job := lab.head.gated(node="alder"), "running")
    lab.head.sh("true", after=job)
    board = json.loads(lab.on_member("top", "--json").stdout)
    assert (board["jobs_running"], board["jobs_waiting"]) == (1, 1)
    for words in (["top"], ["plan"], ["devices"], ["report", "--by", "node"], ["explain", job]):
        assert "alder" in lab.on_member(*words).stdout


def test_a_node_leaves_once_it_is_idle_or_by_force_when_it_is_gone(lab):
    lab.join()
    job = lab.head.gated(node="birch")
    lab.head.until(job, "running")
    assert "drain birch" in lab.head.refused("cluster", "leave", "birch")
    assert "drain birch" in lab.head.refused("cluster", "leave")
    lab.head.run("drain", "birch")
    assert 'Did you mean "birch"' in lab.head.refused("drain", "bich")
    tied = lab.head.sh("true", node="birch")
    lab.cut()
    assert "--force" in lab.head.refused("cluster", "leave", "birch")
    result = lab.head.run("cluster", "leave", "birch", "--force", "--json")
    assert json.loads(result.stdout)["lost"] == [job]
    assert f"wattshed edit {tied} --node none" in result.stderr
    assert "has left the cluster" in lab.head.run("logs", job, status=1).stderr
    assert lab.head.show(job)["reason"] == "birch left the cluster"
    assert [node["name"] for node in lab.head.json("cluster", "status")] == ["alder"]
    lab.cable.plug()  # It was not gone after all, and is no longer drained.
    assert lab.head.finish(tied)["state"] == "done"


def test_a_member_that_leaves_has_its_own_queue_at_once(lab):
    lab.join()
    lab.head.finish(lab.head.sh("true", node="birch"))
    lab.on_member("cluster", "leave")
    assert lab.on_member("ls", "--json").stdout.strip() == "[]"


def test_a_member_that_leaves_unannounced_leaves_no_job_behind(lab):
    lab.join()
    job = lab.head.sh("trap '' TERM; echo $$ > pid; while sleep 0.1; do :; done", node="birch")
    pid = int(lab.head.read("pid"))
    lab.cut()
    assert "kills its jobs" in lab.on_member("cluster", "leave", status=1).stderr
    assert is_alive(pid)
    assert json.loads(lab.on_member("cluster", "leave", "--force", "--json").stdout) == {
        "left": "birch",
        "lost": [job],
    }
    assert not is_alive(pid)


def test_in_a_ray_that_is_not_ours_the_members_leave_with_the_head(lab):
    lab.join()
    lab.cable.delay_s = 1
    lab.head.run("cluster", "leave")
    lab.cable.cut()  # As the head's link to Ray ends, with whatever was on its way.
    for queue in (lab.head, lab.member):
        eventually(lambda queue=queue: queue.client._connection.ask("status")["role"] is None)


def test_a_request_whose_client_gave_up_while_the_head_was_away_is_not_carried_out(lab):
    lab.join()
    held = lab.head.sh("true", node="birch", after=lab.head.gated(node="alder"))
    lab.cut()
    with sockets.connect(str(lab.member.home / "daemon.sock")) as client:
        client.sendall(json.dumps({"op": "cancel", "jobs": [str(held)]}).encode() + b"\n")
        lab.on_member("daemon", "status")
    lab.cable.plug()
    assert json.loads(lab.on_member("show", held, "--json").stdout)["state"] == "queued"


def test_following_a_log_outlasts_a_cut(lab):
    lab.join()
    job = lab.head.gated(then="echo end", node="birch")
    lab.head.until(job, "running")
    connection, shown = lab.head.client._connection, lab.head.show(job)
    lab.cut()  # Between a look at the job and a read of its log.
    with open(lab.head.work / "out", "w") as out, ThreadPoolExecutor() as pool:
        following = pool.submit(follow_logs, connection, [shown], out)
        lab.head.open()
        lab.cable.plug()
        assert following.result(200)[0]["state"] == "done"
    assert lab.head.read("out") == "end"


def test_a_second_machine_of_one_name_is_turned_away_and_told_why(lab):
    lab.join("alder")
    eventually(lambda: lab.member.client._connection.ask("status")["refused"])
    assert "another --name" in lab.on_member("ls", status=1).stderr
    assert "alder was refused" in lab.head.run("cluster", "status").stderr


def test_a_ticket_is_found_in_whatever_it_was_pasted_with():
    ticket = Ticket("10.0.0.1:6380", "ab" * 32, system=True)
    assert read_ticket(f"\ufeffecho {ticket} | sudo wattshed cluster join\r\n") == ticket
    for text in ("", str(ticket)[:-1], str(ticket).replace("10.", "999.")):
        with pytest.raises(wattshed.BadInputError, match="no ticket"):
            read_ticket(text)


@pytest.mark.skipif(find_spec("ray") is None, reason="Ray is not installed")
def test_at_a_terminal_the_ticket_is_pasted_unseen_and_is_in_no_command(queue):
    head = Membership(role="head", address="127.0.0.2", head="127.0.0.2:1", secret="ab" * 32)
    write_membership(Home(queue.home), head)
    ours, theirs = os.openpty()
    with open(ours, "r+b", 0) as screen, open(theirs, "r+b", 0) as terminal:
        assert queue.spawn("cluster", "init", stdout=terminal).wait() == 0
        ticket = screen.readline()
        assert ticket.startswith(b"wattshed1/")
        options = {"stdin": terminal, "stderr": terminal, "start_new_session": True}
        join = queue.spawn("cluster", "join", **options)
        assert screen.read(1000).startswith(b"Paste")
        screen.write(ticket)
        assert join.wait() == 2
        assert b"wattshed1/" not in screen.readline()
        assert b"already in a cluster" in screen.readline()
