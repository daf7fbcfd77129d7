"""Add samples of what `serve` and `predict` store to a release's folder, as `make_samples` does.

    sudo python -m tests.released.make_tool_samples 0.2

The gateways are the real program, with stand-in replicas and cards. The calibration is the real
command's, on a stand-in card and clock.
"""

import json
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.predict.test_calibration import stand_in_card
from tests.serve import replica
from tests.standin.machines import Network
from tests.standin.nvml import A100, Nvml, build_library
from wattshed.cli.main import main
from wattshed.predict.calibration import calibration_path

REPLICA = ["env", "-u", "WATTSHED_STANDIN_NVML", sys.executable, "/mnt/replica.py"]
SERVICES = {
    "listed": '[[replica]]\nurl = "127.0.0.1:8001"\ndevices = [0]',
    "managed": f'[[managed]]\nmodel = "tiny"\ncommand = {json.dumps([*REPLICA, "{port}"])}',
}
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


if __name__ == "__main__":
    release = Path(__file__).with_name(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch, closing(Network(Path(scratch))) as made:
        make_gateways(made, release / "gateways")
        make_calibration(scratch, release / "calibration.json")
