"""Make a sample of each stored format with the real program, in a new folder beside this file.

    sudo python -m tests.released.make_samples 0.2

Run it for a release that changes a format. The samples of earlier releases are never made again.
It runs on a machine of namespaces, so that nothing of the real host's gets into them.
`make_tool_samples` adds those of `serve` and `predict`.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.standin.machines import Network
from tests.standin.nvml import A100, Nvml, build_library
from tests.standin.waiting import eventually

SWEEP = [
    "power",
    "sweep",
    "--settle",
    "0s",
    "--power-limit",
    "200,250",
    "--repeat",
    "1",
    "--out",
    "sweep",
    "--",
    "sleep",
    "1",
]
HOLDER = """
import os, signal
from wattshed.hardware.knobs.client import Knobs
from wattshed.hardware.knobs.leases import read_lease
import sys
knobs = Knobs()
knobs.set(sys.argv[1], "limit_w", 160)
os.kill(read_lease(sys.argv[1], "limit_w").keeper[0], signal.SIGKILL)
os._exit(0)
"""


def make(network, samples):
    alder, shared = network.machine("alder"), network.shared
    nvml = Nvml.create(shared / "cards", build_library(shared), [A100])
    nvml[0].draw_w = 200
    alder.variables |= {k: v.replace(str(shared), "/mnt") for k, v in nvml.environment.items()}
    alder.variables |= {"WATTSHED_HOME": "/mnt/queue", "WATTSHED_RUN_DIR": "/mnt/run", "TZ": "UTC"}

    def run(*words):
        return alder.run(*words, user="ada").stdout

    def submit(*words):
        bare = "env", "-i", "-C/", "PATH=/usr/bin:/bin", "WATTSHED_HOME=/mnt/queue", "KEPT=é"
        alder.call(*bare, sys.executable, "-m", "wattshed", "submit", *words, user="ada")

    run(*SWEEP)
    alder.call("sh", "-c", "echo 'keep_jobs = \"3650d\"' > queue/config.toml", user="ada")
    run("daemon", "start")
    submit(
        "--deadline",
        "1h",
        "--grid",
        "n=1,2",
        "--group",
        "sweep",
        "--",
        "sh",
        "-c",
        "echo {n}; sleep 2",
    )
    submit("--retries", "1", "--", "sh", "-c", "exit 3")
    submit("--after", "3", "--", "true")
    alder.run("wait", user="ada", status=1)
    submit("--", "sh", "-c", "touch /mnt/began; until [ -e /mnt/gate ]; do sleep 0.1; done; exit 5")
    submit("--gpu-mem", "20G", "--profile", "/mnt/sweep/profile.json", "--", "printenv", "KEPT")
    run("hold", "6")
    alder.call("sh", "-c", "mkdir project; echo 'echo stored' > project/run.sh", user="ada")
    submit("--chdir", "/mnt/project", "--begin", "3650d", "--", "sh", "run.sh")
    run("reserve", "paper", "--gpus", "1", "--from", "3000d", "--until", "3001d", "--force")
    eventually((shared / "began").exists)
    eventually((shared / "queue/attempts/5.1/status.json").exists)
    answers = {" ".join(words): json.loads(run(*words, "--json")) for words in ASKED}
    run("daemon", "stop")
    (shared / "gate").touch()
    eventually((shared / "queue/attempts/5.1/exit.json").exists)
    alder.call("python", "-c", HOLDER, nvml[0].id, user="ada")

    with closing(sqlite3.connect(shared / "queue/queue.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    transient = shutil.ignore_patterns(
        "*.sock", "*lock", "daemon.log", "meter", "*.html", "*.csv", "*-wal", "*-shm"
    )
    for name in ("queue", "sweep", "run/leases"):
        shutil.copytree(shared / name, samples / Path(name).name, ignore=transient)
    (samples / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")


ASKED = ("ls", "1-4"), ("show", "3"), ("devices",), ("plan",), ("report",), ("daemon", "status")

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, closing(Network(Path(scratch))) as made:
        make(made, Path(__file__).with_name(sys.argv[1]))
