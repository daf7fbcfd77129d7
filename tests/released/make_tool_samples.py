"""Add samples of what `serve`, `predict` and a cluster's member store to a release's folder.

    sudo python -m tests.released.make_tool_samples 0.2

The gateways are the real program, with stand-in replicas and cards. The calibration is the real
command's, on a stand-in card and clock. The member and its head are real daemons, without Ray.
"""

import json
import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.predict.test_calibration import stand_in_card
from tests.queue_driver import Queue
from tests.serve import replica
from tests.standin.cable import Cable, enrol, path_without_ray
from tests.standin.machines import Network
from tests.standin.nvml import A100, Nvml, build_library
from tests.standin.waiting import eventually
from wattshed.cli.main import main
from wattshed.predict.calibration import calibration_path

REPLICA = ["env", "-u", "WATTSHED_STANDIN_NVML", sys.executable, "/mnt/replica.py"]
SERVICES = {
    "listed": '[[replica]]\nurl = "127.0.0.1:8001"\ndevices = [0]',
    "managed": f'[[managed]]\nmodel = "tiny"\ncommand = {json.dumps([*REPLICA, "{port}"])}',
}
HEAD_SETTINGS = """
power = {max_slowdown = "5%", clock_ceilings = "never"}
suspend.allow = true
node.birch = {budget_w = 900, exclude_devices = [0], ignore_processes = ["nvtop"]}
"""
TRAFFIC = """
import subprocess, sys, time, urllib.request
replica = subprocess.Popen([*sys.argv[1:], "8001"])
gateway = subprocess.Popen(
    [sys.executable, "-m", "wattshed", "serve", "service.toml"], stdout=subprocess.PIPE, text=True
)
url = gateway.stdout.readline().strip()
time.sleep(5)
for _ in range(200):
    urllib.request.urlopen(url + "/v1/completions", b'{"model": "tiny"}').read()
    time.sleep(0.03)
gateway.terminate()
replica.terminate()
sys.exit(gateway.wait())
"""


def make_gateways(network, samples):
    alder, shared = network.machine("alder"), network.shared
    nvml = Nvml.create(shared / "cards", build_library(shared), [A100])
    nvml[0].draw_w = 200
    alder.variables |= {k: v.replace(str(shared), "/mnt") for k, v in nvml.environment.items()}
    alder.variables |= {"WATTSHED_HOME": "/mnt/queue", "WATTSHED_RUN_DIR": "/mnt/run"}
    shutil.copy(replica.__file__, shared)
    samples.mkdir(parents=True)
    for name, table in SERVICES.items():
        (shared / "service.toml").write_text(f'slo = "p99=10m"\n{table}\n')
        alder.call(sys.executable, "-c", TRAFFIC, *REPLICA, user="ada")
        (path,) = (shared / "queue/gateways").iterdir()
        (samples / f"{name}.json").write_bytes(path.read_bytes())
        path.unlink()


def make_calibration(scratch, sample):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", scratch)
        stand_in_card(monkeypatch)
        assert main(["predict", "--calibrate"]) == 0
        shutil.copyfile(calibration_path(), sample)


def make_member(scratch, sample):
    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as stack:
        monkeypatch.setenv("PYTHONPATH", path_without_ray())
        homes = []
        for name, role in [("alder", "head"), ("birch", "member")]:
            (folder := Path(scratch, role)).mkdir()
            queue = stack.enter_context(closing(Queue(folder, monkeypatch)))
            queue.configure(HEAD_SETTINGS if role == "head" else "")
            enrol(queue.home, name, role, "127.0.0.2")
            queue.run("daemon", "start")
            homes.append(queue.home)
        stack.callback((cable := Cable(*homes)).cut)
        cable.plug()
        eventually((record := queue.home / "member.json").exists)
        sample.write_text(record.read_text().replace(str(queue.home), "/mnt/queue"))


if __name__ == "__main__":
    release = Path(__file__).with_name(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch, closing(Network(Path(scratch))) as made:
        make_gateways(made, release / "gateways")
        make_calibration(scratch, release / "calibration.json")
        make_member(scratch, release / "member.json")
