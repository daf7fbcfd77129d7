import json
import os
import re
import socket

import pytest

from tests.standin.waiting import eventually
from wattshed.cli.queue import live
from wattshed.model.errors import WattshedError
from wattshed.web.token_file import kept_token, token_path

pytestmark = pytest.mark.filterwarnings("ignore:.*looks impossible")

PATHS = (
    "/data/jobs",
    "/data/job?job=1",
    "/data/results?group=1",
    "/",
    "/metrics",
    "/data/board",
    "/data/plan",
    "/data/past?period=1h",
    "/data/log?job=1",
)
# A sample's name, its labels if any, and a number.
SAMPLE = re.compile(r'wattshed_\w+(\{(\w+="([^"\\\n]|\\["\\n])*",?)+\})? [-0-9.e+]+')


def test_nothing_is_served_without_the_token_or_under_another_name(queue, start_web):
    queue.finish(queue.sh("echo classified", name="classified"))
    web = start_web(queue)
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[\w-]{43}", web.url)
    for path in PATHS:
        assert web.get(path).status == 200
        joint = "&" if "?" in path else "?"
        assert web.request(f"{path}{joint}token={web.token}").status == 200
        for refused, status in (
            (web.request(path), 401),
            (web.request(f"{path}{joint}token=%C3%A9%FF{web.token}"), 401),
            (web.request(path, Authorization=f"Bearer {web.token[:-1]}"), 401),
            (web.request(path, Cookie=f"token={web.token}"), 401),
            (web.get(path, Host="localhost.example.org"), 403),
            (web.request(path, "POST", Authorization=f"Bearer {web.token}"), 405),
        ):
            assert (refused.status, "classified" in refused.text) == (status, False)

    for name in ("127.0.0.1", "localhost:2222", "[::1]", "0123.localhost"):
        answers = {path: web.get(path, Host=name) for path in PATHS}
        assert answers.pop("/metrics").status == answers["/"].status == 200
        assert "classified" not in answers.pop("/").text
        assert {each.status for each in answers.values()} == {421}

    page = web.get("/", Host=f"{web.name}:2222", **{"Accept-Encoding": "gzip"})
    assert (page.status, '"jobs_waiting":0' in page.text) == (200, True)
    assert web.token not in page.text
    assert "Set-Cookie" not in page.headers
    assert page.headers["Referrer-Policy"] == "no-referrer"
    assert page.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert "unsafe" not in page.headers["Content-Security-Policy"]
    assert web.request(f"/?token={web.token}", "HEAD").text == ""
    assert web.get("/../web.json").status == 404
    assert web.get("/data/log?job=@").status == web.get("/data/past?period=1y").status == 400
    assert "no job 99" in eventually(lambda: web.json("/data/log?job=99")["fault"])
    with socket.create_connection(("127.0.0.1", web.port)) as stranger:
        stranger.sendall(b"\xff\x00 not HTTP\r\n\r\n")
        assert stranger.recv(1)
    assert web.get("/").status == 200

    taken = queue.run("web", "--port", web.port, status=1)
    assert (taken.stdout, f"cannot listen on port {web.port}" in taken.stderr) == ("", True)
    assert "from 0 to 65,535" in queue.refused("web", "--port", "65536")
    web.stop()
    assert start_web(queue, web.port).url == web.url


def test_metrics_follow_the_cards_and_say_when_the_daemon_is_down(nvml, queue, start_web):
    def scrape_until(*wanted):
        def scrape():
            text = web.get("/metrics").text
            return all(each in text for each in wanted) and text

        return eventually(scrape)

    report = 'echo 1 4 > "$WATTSHED_PROGRESS_FILE"; until [ -e gate ]; do sleep 0.1; done'
    user = queue.show(queue.sh(report, name='say "hi" \\', device="0"))["user"]
    queue.gated(device="0", expect="2h", deadline="1h")
    nvml[0].draw_w = 180
    web = start_web(queue)
    where = f'device="gpu0",id="{nvml[0].id}",node="{queue.client.devices()[0]["node"]}"'
    kind = 'type="NVIDIA A100-PCIE-40GB"'
    text = scrape_until(
        "wattshed_up 1.0\n",
        "wattshed_jobs_running 1.0\n",
        "wattshed_jobs_waiting 1.0\n",
        f"{where},{kind}}} 180.0\n",
        f"{where},{kind}}} 250.0\n",
        f'{where},state="busy",{kind}}} 1.0\n',
        f'{where},state="free",{kind}}} 0.0\n',
        f'wattshed_user_gpus{{user="{user}"}} 1.0\n',
        f'wattshed_user_power_watts{{user="{user}"}} 180.0\n',
        rf'wattshed_job_progress_ratio{{job_id="1",name="say \"hi\" \\",user="{user}"}} 0.25',
    )
    assert all(SAMPLE.fullmatch(line) for line in text.splitlines() if line[0] != "#")

    queue.run("daemon", "stop")
    assert "device" not in scrape_until("wattshed_up 0.0\n")
    assert not queue.json("daemon", "status", status=None)["running"]
    queue.run("daemon", "start")
    scrape_until("wattshed_up 1.0\n", "wattshed_jobs_running 1.0\n")


def test_the_token_is_private_and_a_doubtful_file_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("WATTSHED_HOME", str(tmp_path / "home"))
    file = tmp_path / "home/web.json"
    token = kept_token(token_path())
    assert json.loads(file.read_text()) == {"version": 1, "token": token}
    assert (file.stat().st_mode & 0o777, os.listdir(file.parent)) == (0o600, ["web.json"])
    assert kept_token(str(file)) == token

    file.chmod(0o644)
    with pytest.raises(WattshedError, match="open to other users"):
        kept_token(str(file))
    file.chmod(0o600)
    for text in ("", '{"version": 1, "token": ""}', json.dumps({"version": 2, "token": token})):
        file.write_text(text)
        with pytest.raises(WattshedError, match="damaged, or from a newer wattshed"):
            kept_token(str(file))
        assert file.read_text() == text


def test_with_anothers_queue_the_token_goes_in_the_users_own_folder(tmp_path, monkeypatch):
    theirs = "/usr"
    if os.geteuid() == 0:
        (theirs := tmp_path / "theirs").mkdir()
        os.chown(theirs, 65534, 65534)
    monkeypatch.setenv("WATTSHED_HOME", str(theirs))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert token_path() == str(tmp_path / "state/wattshed/web.json")


def test_where_the_usual_port_is_taken_the_address_is_the_same_at_each_start(monkeypatch):
    def address():
        with live._listening(None, None, "token", "/home/ada/web.json") as server:
            return server.url

    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(live, "_USUAL_PORT", taken.getsockname()[1])
        assert address() == address()
        assert f":{live._USUAL_PORT}/" not in address()


def test_nobody_else_has_the_port_where_browsers_look_for_its_name_first():
    try:
        theirs = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("needs ::1")
    with theirs, pytest.raises(WattshedError, match="already in use"):
        live._listening(theirs.getsockname()[1], None, "token", "")
    with live._listening(0, None, "token", "") as server, pytest.raises(OSError, match="in use"):
        socket.create_server(("::1", server.server_address[1]), family=socket.AF_INET6)
