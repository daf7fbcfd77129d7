"""Through the real Apprise, to servers on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.builders import Bench, node
from tests.slurm.driver import Slurm
from tests.standin.waiting import eventually
from wattshed.config.settings import read_settings
from wattshed.control import events
from wattshed.control.instructions import RunHook
from wattshed.model.errors import BadInputError

pytest.importorskip("apprise")
SECRET = "hunter2"


@pytest.fixture
def inbox():
    messages = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield SimpleNamespace(
            url=f"json://127.0.0.1:{server.server_port}/{SECRET}",
            texts=lambda: sorted(each["message"] for each in messages),
        )
        server.shutdown()


def test_a_sweep_tells_of_its_first_failure_and_of_its_tally(queue, inbox):
    queue.configure(f'[notify]\nurls = ["{inbox.url}"]')
    queue.client.submit_grid(["sh", "-c", "exit {code}"], {"code": [0, 3, 4]}, group="sweep")
    eventually(lambda: len(inbox.texts()) == 2)
    tally, failure = inbox.texts()
    assert tally == "Group sweep has ended: 1 done, 2 failed."
    assert failure.startswith(("Job 2 ", "Job 3 ")) and ": exit code" in failure


def test_each_job_of_a_file_has_its_own_address(queue, inbox):
    job = '[[job]]\ncommand = "false"\n'
    (queue.work / "a.toml").write_text(f'{job}{job}env.WATTSHED_NOTIFY_URLS = "{inbox.url}"')
    queue.client.submit_file("a.toml")
    assert eventually(inbox.texts)[0].startswith("Job 2 ")


def test_a_dead_address_holds_up_nothing_and_is_not_shown(queue, inbox, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dead = f"json://127.0.0.1:{silent.getsockname()[1]}/{SECRET}?rto=1"
        monkeypatch.setenv("WATTSHED_NOTIFY_URLS", f"{dead} {inbox.url}")
        job = Slurm(queue, tmp_path, monkeypatch).batch("#SBATCH -J toy --mail-type=END", "true")
        assert queue.finish(job)["state"] == "done"
        eventually(lambda: queue.show(job)["warnings"])
    (warning,) = queue.show(job)["warnings"]
    assert warning["kind"] == "notify_failed" and "address 1 is wrong" in warning["text"]
    assert inbox.texts()[0].startswith("Job 1 (toy) is done after")
    assert SECRET not in queue.run("show", job).stdout + (queue.home / "daemon.log").read_text()


def test_a_deadline_that_comes_to_be_at_risk_is_told(queue, inbox, monkeypatch):
    monkeypatch.setenv("WATTSHED_NOTIFY_URLS", inbox.url)
    job = queue.gated(expect="1h", deadline="2h")
    queue.until(job, "running")
    queue.client.edit(job, deadline="10m")
    eventually(inbox.texts, 200)
    assert "will probably miss its deadline" in inbox.texts()[0]


def test_a_deadline_is_told_once_and_only_to_those_who_asked():
    bench = Bench(node("A"))
    asked, other = (bench.submit(deadline_s=1e9, notify=n) for n in (("deadline_at_risk",), None))
    event = events.DeadlinesAtRisk(bench.now_s, {asked.id: "is late", other.id: "is late"})
    told = [each for _ in range(2) for each in bench.tell(event) if isinstance(each, RunHook)]
    assert [each.key.job for each in told] == [asked.id]


def test_bad_input_never_repeats_an_address(queue):
    assert "for want of an address" in queue.run("submit", "--notify=ended", "true").stderr
    assert '"failed"' in queue.refused("submit", "--notify=fialed", "true")
    for urls in (f'"{SECRET}"', f'["{SECRET}"]', f'{{a = "{SECRET}"}}'):
        queue.configure(f"[notify]\nurls = {urls}")
        with pytest.raises(BadInputError, match=r"notify\.urls") as caught:
            read_settings(str(queue.home / "config.toml"))
        assert SECRET not in str(caught.value)
