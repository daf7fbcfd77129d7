"""The real command, a real queue and stand-in cards."""

import json
import signal
import sys

import pytest

from tests.serve import replica
from tests.serve.driver import Front, answer
from tests.standin.nvml import A100, FOLDER
from tests.standin.waiting import eventually

TRAINING = f"""
import os, pathlib, signal, sys, time
sys.path.insert(0, {FOLDER!r})
from nvml import my_card
my_card().add_process(os.getpid())
checkpoint, stopping = pathlib.Path("checkpoint"), []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
step = int(checkpoint.read_text()) if checkpoint.exists() else 0
pathlib.Path("attempt" + os.environ["WATTSHED_ATTEMPT"]).write_text(f"{{step}}\\n")
while True:
    step += 1
    time.sleep(0.02)
    if stopping:
        checkpoint.write_text(f"{{step}}\\n")
        sys.exit(143)
"""


@pytest.fixture
def one_card(make_nvml):
    return make_nvml(A100)


def start(queue, options, command=None, top=""):
    command = command or [sys.executable, replica.__file__, "{port}", str(queue.work)]
    text = f'listen = "127.0.0.1:0"\n{top}\n[managed]\ncommand = {json.dumps(command)}\n{options}'
    (queue.work / "chat.toml").write_text(text)
    process = queue.spawn("serve", "chat.toml")
    url = process.stdout.readline().strip()
    assert url, process.stderr.read()
    return Front(url), process


def stop(process):
    process.send_signal(signal.SIGTERM)
    said = process.communicate(timeout=100)[1]
    assert process.returncode == 0 and "Traceback" not in said, said
    return said


def states(queue):
    return [job["state"] for job in queue.client.jobs() if job["name"] == "chat"]


def test_a_quiet_service_lends_its_gpu_to_training_and_takes_it_back(one_card, queue):
    queue.open("loaded")
    gateway, process = start(queue, 'min = 0\nmax = 1\nidle_timeout = "1s"')
    assert states(queue) == []

    # A response that outlasts the idle timeout keeps its replica, and so the GPU.
    stream = gateway.send(act="held_stream")
    gateway.until("tokens_total", 1)
    training = queue.python(TRAINING, restartable=True)
    assert gateway.get("/v1/models").status == 200
    spent_j = 'energy_joules_total{source="estimated"}'
    eventually(lambda: gateway.metrics().get(spent_j, 0) > 4 * A100.idle_w)
    assert states(queue) == ["running"] and queue.show(training)["state"] == "queued"
    queue.open("release")
    assert answer(stream).body.endswith(b"[DONE]\n\n")

    # Traffic falls. Polling neither keeps the replica nor brings it back.
    def is_training_despite_polls():
        for path in ("/metrics", "/health", "/v2/health/ready", "/v2/models/m/ready", "/v1/models"):
            assert gateway.get(path).status in (200, 404)
        return (queue.work / "attempt1").exists()

    eventually(is_training_despite_polls)
    assert queue.read("attempt1") == "0" and queue.show(training)["devices"] == [one_card[0].id]
    assert b"tiny" in gateway.get("/v1/models").body and gateway.get("/favicon.ico").status == 503
    assert states(queue) == ["cancelled"]

    # Traffic returns all at once, and waits for one replica while the job checkpoints and yields.
    (queue.work / "loaded").unlink()
    waiting = [gateway.send(body=b"%d" % number) for number in range(20)]
    gateway.until("queued_requests", 20)
    eventually(lambda: states(queue) == ["cancelled", "running"])
    step = queue.read("checkpoint")
    assert int(step) > 0 and queue.show(training)["state"] == "queued"
    queue.open("loaded")
    assert [answer(each).body for each in waiting] == [b"%d" % number for number in range(20)]
    found = gateway.metrics()
    assert {name: n for name, n in found.items() if name.startswith("requests_total")} == {
        'requests_total{code="200"}': 21
    }
    assert found["starts_total"] == 2

    assert "stopped after 21 requests and " in stop(process)
    assert states(queue) == ["cancelled", "cancelled"]
    assert queue.read("attempt2") == step


def test_a_gateways_key_guards_its_replicas_ports_too(queue):
    queue.open("loaded")
    key = {"authorization": "Bearer hunter2"}
    gateway, process = start(queue, "", top='api_key = "hunter2"')
    direct = Front(f"http://127.0.0.1:{gateway.post(**key).headers['x-port']}")
    assert (direct.post().status, direct.post(**key).status) == (401, 401)
    process.kill()
    process.wait()
    gateway, process = start(queue, "", top='api_key = "hunter2"')
    adopted = gateway.post(**key)
    assert (adopted.status, adopted.headers["x-port"]) == (200, str(direct.port))
    stop(process)
    gateway, process = start(queue, 'api_key = "hunter2"')
    direct = Front(f"http://127.0.0.1:{gateway.post().headers['x-port']}")
    assert [each.status for each in (direct.post(), direct.post(**key))] == [401, 200]
    stop(process)


def test_after_a_crash_a_gateway_adopts_its_replicas_or_cancels_outdated_ones(queue):
    queue.open("loaded")
    gateway, process = start(queue, "")
    port = gateway.post().headers["x-port"]
    assert "already serving" in queue.run("serve", "chat.toml", status=1).stderr
    process.kill()
    process.wait()

    gateway, process = start(queue, "")
    assert gateway.post().headers["x-port"] == port and states(queue) == ["running"]
    process.kill()
    process.wait()

    gateway, process = start(queue, 'env = {CHANGED = "1"}')
    assert gateway.post().status == 200
    eventually(lambda: states(queue) == ["cancelled", "running"])

    # One that dies is replaced, and a request in between waits for that.
    queue.client.cancel("@")
    eventually(lambda: states(queue)[1] == "cancelled")
    assert gateway.post().status == 200
    assert "ended by itself (cancelled)" in stop(process)
    assert states(queue) == ["cancelled"] * 3


def test_at_zero_metadata_is_remembered_however_it_was_framed_but_a_passing_refusal_is_not(queue):
    queue.open("loaded")
    gateway, process = start(queue, 'min = 0\nidle_timeout = "2s"')
    body = gateway.get("/v1/models/in-pieces").body
    assert gateway.get("/v1/models/busy").status == 429
    eventually(lambda: states(queue)[-1] == "cancelled")
    starts = gateway.metrics()["starts_total"]
    assert gateway.get("/v1/models/in-pieces").body == body == b'{"id": "in-pieces"}'
    assert gateway.metrics()["starts_total"] == starts
    gateway.get("/v1/models/busy")
    assert gateway.metrics()["starts_total"] == starts + 1
    stop(process)


def test_lasting_load_starts_a_second_replica_and_its_end_stops_that(queue):
    queue.open("loaded")
    gateway, process = start(
        queue, 'min = 1\nmax = 2\nidle_timeout = "1s"', top="max_in_flight = 1"
    )
    held = [gateway.send(act="hold") for _ in range(2)]
    gateway.until('replicas{state="ready"}', 2)
    queue.open("release")
    assert len({answer(each).headers["x-port"] for each in held}) == 2
    eventually(lambda: states(queue) == ["running", "cancelled"])
    stop(process)


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        (["false", "{port}"], "", "ended by itself (failed). See: wattshed logs"),
        (["sleep", "{port}"], 'startup_timeout = "200ms"', "was not ready in 0.2s"),
    ],
)
def test_replicas_that_cannot_start_fail_the_requests_that_wait(queue, command, options, words):
    gateway, process = start(queue, f"min = 0\n{options}", command)
    response = gateway.post()
    assert response.status == 503 and b"failing to start" in response.body
    assert gateway.metrics()["wanted_replicas"] == 0
    assert words in stop(process)


def test_what_the_queue_would_refuse_is_refused_at_the_start(one_card, queue):
    text = '[managed]\ncommand = "sleep {port}"\nmin = 0\n'
    for option, words in [('gpu_mem = "900G"', "GiB"), ('gpu_mme = "1G"', 'mean "gpu_mem"?')]:
        (queue.work / "s.toml").write_text(text + option)
        message = queue.refused("serve", "s.toml", "--listen", "0")
        assert "s.toml: managed: " in message and words in message
