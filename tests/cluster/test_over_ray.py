"""A real Ray cluster of two machines, on a network that has loopback alone."""

import json
import re
import sys

import pytest

from tests.standin.machines import HOME, USERS
from tests.standin.waiting import eventually
from wattshed.cluster.environment import CONFINED

pytest.importorskip("cryptography")
pytestmark = pytest.mark.timeout(900)

TRAINING = """
import os, socket, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    x = torch.randn(32, 4)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
print("result", socket.gethostname(), dist.get_world_size(), loss.item(), model.module.bias.item())
dist.destroy_process_group()
"""
RAY_CLIENT = """
import ray
from ray._raylet import GcsClient
print("nodes", len(GcsClient(address="127.0.0.2:6380").get_all_node_info(timeout=5)))
"""
CONFINING = {
    "PYTHONPATH": CONFINED,
    "RAY_WATTSHED_ADDRESS": "127.0.0.2",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}
IMPATIENT = {"RAY_py_gcs_connect_timeout_s": "2", "RAY_gcs_rpc_server_connect_timeout_s": "2"}


def all_up(machine, count=2):
    def states():
        result = machine.run("cluster", "status", "--json", status=None)
        return [node["state"] for node in json.loads(result.stdout or "[]")]

    eventually(lambda: states() == ["up"] * count, 250)


def check_torchrun(alder, birch):
    alder.path("/mnt/train.py").write_text(TRAINING)
    command = "--nodes", "2", "--", sys.executable, "-m", "torch.distributed.run", "train.py"
    job = int(
        birch.run("submit", *command, user="ada", variables={"GLOO_SOCKET_IFNAME": "lo"}).stdout
    )
    ended = alder.finish(job)
    logs = [birch.run("logs", job, "--node", name, user="ada").stdout for name in ended["nodes"]]
    assert ended["state"] == "done", logs
    results = [log.partition("result ")[2].split()[:4] for log in logs]
    assert {(name, size) for name, size, *_ in results} == {("alder", "2"), ("birch", "2")}
    assert all(float(loss) < 1e-3 for _, _, loss, _ in results)
    assert results[0][3] == results[1][3]


def check_credentials(alder):
    folder = f"{HOME}/cluster"
    tls = {
        "RAY_USE_TLS": "1",
        "RAY_TLS_CA_CERT": f"{folder}/authority.pem",
        "RAY_TLS_SERVER_CERT": f"{folder}/node.pem",
        "RAY_TLS_SERVER_KEY": f"{folder}/node.key",
    }
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": f"{folder}/token"}
    wrong = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}

    def ask(variables):
        return alder.call(
            "python", "-c", RAY_CLIENT, status=None, variables=CONFINING | IMPATIENT | variables
        )

    assert "nodes 2" in ask(tls | token).stdout
    for variables in (tls, tls | wrong):
        assert "nodes" not in (refused := ask(variables)).stdout
        assert "token" in refused.stderr.lower()
    assert "nodes" not in ask(token).stdout
    for name in ("token", "node.key", "membership.json"):
        assert "denied" in alder.call("cat", f"{folder}/{name}", user="ada", status=1).stderr


def check_failures(alder, birch):
    """Each failure finds jobs running on both nodes, some of which end while it lasts."""
    failures = [
        lambda: alder.kill("wattshed-daemon"),
        lambda: birch.kill("wattshed-daemon", "ray::Relay"),
        lambda: alder.kill("gcs_server"),
    ]
    for number, fail in enumerate(failures):
        script = (
            f"echo $WATTSHED_JOB_ID >> ran{number}; until [ -e gate{number} ]; do sleep 0.1; done; "
            "exit $WATTSHED_JOB_ID"
        )
        jobs = [birch.sh(script, "--node", name, user="ada") for name in ("alder", "birch") * 3]
        ran = alder.path(f"/mnt/ran{number}")
        eventually(lambda ran=ran: ran.exists() and len(ran.read_text().split()) == 4)
        fail()
        alder.path(f"/mnt/gate{number}").touch()
        assert [alder.finish(job)["exit_code"] for job in jobs] == jobs
        assert sorted(map(int, ran.read_text().split())) == jobs
        all_up(alder)


def test_a_system_cluster_runs_jobs_everywhere_and_loses_none(network):
    alder = network.machine("alder")
    birch = network.machine("birch", {"ada": USERS["ada"], "bob": 2999})
    for machine in (alder, birch):
        machine.install_queue("cpu_slots = 2")
    command = alder.run("cluster", "init", "--address", alder.address).stdout.strip()
    join = f"{command.replace('sudo ', '')} --address {birch.address}"
    mistyped = re.sub("[0-9a-f]{64}", "0" * 64, join)
    assert "has another ticket" in birch.call("sh", "-c", mistyped, status=2).stderr
    birch.call("sh", "-c", join)

    for here, there in ((alder, birch), (birch, alder)):
        words = "submit", "--wait", "--node", there.name, "--", "sh", "-c", "id -un; hostname"
        assert here.run(*words, user="ada").stdout.split() == ["ada", there.name]
    alder.call("mkdir", "/tmp/only-here", user="ada")
    lacking = alder.call(
        "sh", "-c", "cd /tmp/only-here; wattshed submit --node birch true", user="ada"
    )
    jobs = [
        int(lacking.stdout),
        *(alder.sh("true", "--node", "birch", user=u) for u in ("cyd", "bob")),
    ]
    assert [alder.finish(job)["reason"] for job in jobs] == [
        "could not enter its directory on birch: No such file or directory",
        "birch has no user cyd",
        f"birch knows bob as uid 2999, and not as {USERS['bob']}",
    ]
    assert "is bob's" in birch.run("logs", jobs[2], user="bob", status=1).stderr
    assert "root" in birch.run("submit", "true", status=2).stderr

    assert network.attempts_to_leave() == 0
    check_credentials(alder)
    for machine in (alder, birch):
        search = "find", "/tmp", "-type", "s", "-o", "-name", "sockets"
        assert "/sockets/raylet" in machine.call(*search).stdout
        assert machine.call(*search, user="ada", status=1).stdout == ""
    assert network.attempts_to_leave() == 0
    check_failures(alder, birch)
    assert network.attempts_to_leave() == 0
    check_torchrun(alder, birch)

    assert "leaves last" in alder.run("cluster", "leave", status=2).stderr
    birch.run("cluster", "leave")
    birch.call("sh", "-c", join)
    assert alder.run("logs", 1, user="ada").stdout.split() == ["ada", "birch"]
    birch.run("cluster", "leave")
    assert birch.call("pgrep", "-l", "ray", status=None).stdout == ""
    assert "wattshed-ray" not in birch.call("ls", "/tmp").stdout
    alder.run("cluster", "leave")
    eventually(lambda: alder.call("pgrep", "gcs_server", status=None).returncode)
    assert network.attempts_to_leave() == 0


def test_one_user_can_use_a_ray_cluster_that_is_already_there(network):
    alder, birch = network.machine("alder"), network.machine("birch")
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "ab" * 32}
    for machine, role in (
        (alder, ["--head", "--include-dashboard=false"]),
        (birch, ["--address=127.0.0.2:6379"]),
    ):
        machine.call("sh", "-c", "mkdir ~; echo {} > ~/ray_bootstrap_config.yaml", user="ada")
        path = ":".join(filter(None, [CONFINED, machine.variables.get("PYTHONPATH")]))
        variables = (
            CONFINING | token | {"RAY_WATTSHED_ADDRESS": machine.address, "PYTHONPATH": path}
        )
        start = "ray", "start", *role, f"--node-ip-address={machine.address}", "--num-cpus=0"
        words = " ".join(
            [*start, "--object-store-memory=100000000", "> ~/ray.log 2>&1 || ! cat ~/ray.log"]
        )
        machine.call("sh", "-c", words, user="ada", variables=variables)
    alder.run(
        "cluster",
        "init",
        "--ray",
        "alder:6379",
        "--address",
        alder.address,
        user="ada",
        variables=token,
    )
    eventually(lambda: len(alder.json("cluster", "status", user="ada")) == 2, 250)
    words = "submit", "--wait", "--node", "birch", "--", "hostname"
    assert alder.run(*words, user="ada").stdout == "birch\n"
    assert birch.json("show", user="ada")["state"] == "done"
    assert network.attempts_to_leave() == 0
    alder.run("cluster", "leave", user="ada")
    eventually(lambda: birch.json("daemon", "status", user="ada").get("role", "member") is None)
