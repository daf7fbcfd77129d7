import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.queue_driver import COMMAND, Queue
from tests.standin.running import started
from tests.standin.unprivileged import AS_NOBODY, NOBODY
from tests.standin.waiting import eventually
from wattshed.config.home import SYSTEM_MARK

AS_ANOTHER = [word.replace(str(NOBODY), "1") for word in AS_NOBODY]
HAS_IPV6 = os.path.exists("/proc/net/tcp6")


@pytest.fixture
def queue(sysfs, monkeypatch):
    """A system queue, in a folder that other users can reach."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to be two users")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        with closing(Queue(Path(folder), monkeypatch)) as queue:
            (queue.home / SYSTEM_MARK).touch()
            yield queue


def test_a_user_sees_anothers_job_but_not_its_command_or_log(queue, start_web, monkeypatch):
    os.chown(queue.work, NOBODY, NOBODY)
    monkeypatch.setenv("XDG_STATE_HOME", str(queue.work))
    queue.run("daemon", "start")
    script = 'echo classified={level}.5; until [ -e "$0" ]; do sleep 0.1; done'
    options = "--name", "public-{n}", "--group", "g", "--grid", "level=7", "--grid", "n=1"
    submit = [*AS_ANOTHER, *COMMAND, "submit", *options, "sh", "-c", script + " #{n}"]
    subprocess.run([*submit, queue.work / "gate"], cwd="/", check=True)
    ask = queue.client._connection.ask
    eventually(lambda: ask("trace", jobs=["1"])["metrics"].get("classified"))
    queue.open()
    owner = queue.finish(1)["user"]
    assert queue.json("results", 1)[0]["metrics"] == {"classified": 7.5}
    asked = [*AS_NOBODY, *COMMAND, "results", f"{owner}/g", "--json"]
    (row,) = json.loads(subprocess.run(asked, capture_output=True, check=True).stdout)
    assert (row["name"], row["grid"], row["metrics"]) == ("public-1", {}, {})
    command = [*AS_NOBODY, *COMMAND, "web", "--port", "0"]
    with started(command, stderr=subprocess.PIPE) as process:
        web = start_web(queue, process=process)

        def answer(path):
            return eventually(lambda: web.json(path)["value"])

        found = answer("/data/jobs?search=public")["jobs"]
        assert [(each["name"], each["command"]) for each in found] == [("public-1", None)]
        assert answer("/data/jobs?search=classified")["total"] == 0
        assert answer("/data/job?job=1")["curves"]["times_s"]
        for path in ("/data/job?job=1", f"/data/results?group={owner}/g"):
            assert not re.search("classified|level", str(answer(path)))
        assert "read its log" in eventually(lambda: web.json("/data/log?job=1")["fault"])
        assert eventually(lambda: web.json("/data/past?period=1h")["value"])["users"]
        for path in ("/", "/metrics", "/data/plan", "/data/log?job=1"):
            assert "classified" not in web.get(path).text
        web.stop()
    assert (queue.work / "wattshed/web.json").stat().st_uid == NOBODY


FETCH = """import socket, sys
for host in "127.0.0.1", "::ffff:127.0.0.1" if sys.argv[3] == "True" else "127.0.0.1":
    for path in "/", "/data/log", "/metrics":
        with socket.create_connection((host, sys.argv[1])) as link:
            line = f"GET {path}?job=1&token={sys.argv[2]} HTTP/1.0"
            link.sendall(f"{line}\\nHost: {sys.argv[4]}\\n\\n".encode())
            print(link.makefile("rb").read().split()[1].decode())"""


@pytest.mark.parametrize("options", [[], ["--any-user"]])
def test_a_leaked_token_gives_another_user_only_the_metrics(queue, start_web, monkeypatch, options):
    os.chown(queue.work, NOBODY, NOBODY)
    monkeypatch.setenv("XDG_STATE_HOME", str(queue.work))
    queue.run("daemon", "start")
    command = [*AS_NOBODY, *COMMAND, "web", "--port", "0", *options]
    with started(command, stderr=subprocess.PIPE) as process:
        web = start_web(queue, process=process)

        def statuses(user):
            fetch = [*user, sys.executable, "-c", FETCH, str(web.port), web.token, str(HAS_IPV6)]
            return list(map(int, subprocess.check_output([*fetch, web.name]).split()))

        assert statuses(AS_NOBODY) == statuses([]) == [200] * 6
        assert statuses(AS_ANOTHER) == ([200] * 6 if options else [403, 403, 200] * 2)
        web.stop()
