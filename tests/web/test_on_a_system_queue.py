import os
import subprocess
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
    submit = [*AS_ANOTHER, *COMMAND, "submit", "--name", "public", "echo", "classified"]
    subprocess.run(submit, cwd="/", check=True)
    assert queue.finish(1)["state"] == "done"
    command = [*AS_NOBODY, *COMMAND, "web", "--port", "0"]
    with started(command, stderr=subprocess.PIPE) as process:
        web = start_web(queue, process=process)
        board = eventually(lambda: web.json("/data/board")["value"])
        assert [(each["name"], each["command"]) for each in board["jobs"]] == [("public", None)]
        assert "read its log" in eventually(lambda: web.json("/data/log?job=1")["fault"])
        assert eventually(lambda: web.json("/data/past?period=1h")["value"])["users"]
        for path in ("/", "/metrics", "/data/plan", "/data/log?job=1"):
            assert "classified" not in web.get(path).text
        web.stop()
    assert (queue.work / "wattshed/web.json").stat().st_uid == NOBODY
