"""uv, Hydra and Apptainer in a job whose code is edited while it waits."""

import os
import sys
import zipfile
from pathlib import Path

import pytest

# It needs no download, and records the folder that it is run in, as real back ends do.
BACKEND = """
import os, zipfile
def build_editable(folder, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(f"{folder}/mine-0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("mine.pth", os.path.abspath("src"))
        about = "Metadata-Version: 2.1\\nName: mine\\nVersion: 0"
        wheel.writestr("mine-0.dist-info/METADATA", about)
        wheel.writestr("mine-0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("mine-0.dist-info/RECORD", "")
    return "mine-0-py3-none-any.whl"
"""
PROJECT = """
[project]
name = "mine"
version = "0"
optional-dependencies.more = ["extra"]
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
HYDRA = """
import hydra
from hydra.core.hydra_config import HydraConfig

@hydra.main(version_base=None, config_path=PLACE, config_name="config")
def main(config):
    print(config.version, HydraConfig.get().run.dir)

main()
"""
# As Apptainer 1.4 with --cleanenv: the container has only the variables that have the prefix.
APPTAINER = '#!/bin/sh\necho "$APPTAINERENV_CUDA_VISIBLE_DEVICES $APPTAINER_BIND"\n'


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def output_after_edit(queue, command, edit):
    queue.run("drain")
    job = queue.client.submit(command)
    write(queue.work, edit)
    queue.run("resume")
    assert queue.finish(job)["state"] == "done", queue.client.logs(job)
    return queue.client.logs(job).split()


@pytest.mark.parametrize("has_environment", [False, True])
def test_uv_installs_what_a_job_asks_for_and_never_the_copy(
    queue, tmp_path, monkeypatch, has_environment
):
    uv = pytest.importorskip("uv").find_uv_bin()
    with zipfile.ZipFile(tmp_path / "extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "")
        wheel.writestr(
            "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1"
        )
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    monkeypatch.setenv("PATH", os.path.dirname(uv), prepend=":")
    for name, value in [("OFFLINE", 1), ("PYTHON", sys.executable), ("CACHE_DIR", tmp_path / "c")]:
        monkeypatch.setenv(f"UV_{name}", str(value))
    source = f'[tool.uv.sources]\nextra.path = "{wheel.filename}"'
    write(queue.work, {"pyproject.toml": PROJECT + source, "backend.py": BACKEND})
    write(queue.work, {"src/mine.py": "print('old')", "train.py": "import extra, mine"})
    if has_environment:
        assert os.system("uv sync --quiet") == 0
    command = ["uv", "-q", "run", "--extra", "more", "train.py", "--project", "name"]
    assert output_after_edit(queue, command, {"src/mine.py": "print('new')"}) == ["old"]
    (installed,) = queue.work.glob(".venv/lib/*/site-packages/mine.pth")
    assert installed.read_text() == str(queue.work / "src")


def test_hydra_reads_the_stored_configuration_and_writes_to_a_folder_of_the_jobs_own(queue):
    pytest.importorskip("hydra")
    # The real folder's path, as the submitit launcher hands it to its jobs.
    script = HYDRA.replace("PLACE", repr(str(queue.work / "conf")))
    write(queue.work, {"train.py": script, "conf/config.yaml": "version: old"})
    edit = {"conf/config.yaml": "version: new"}
    version, folder = output_after_edit(queue, [sys.executable, "train.py"], edit)[-2:]
    assert (version, folder[-5:]) == ("old", "-job1")
    assert (queue.work / folder / ".hydra/config.yaml").read_text() == "version: old\n"


def test_a_container_keeps_to_its_gpus_and_can_follow_the_links_of_a_copy(
    queue, tmp_path, monkeypatch
):
    write(tmp_path, {"bin/apptainer": APPTAINER})
    (tmp_path / "bin/apptainer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("APPTAINER_BIND", "/data")
    for prefix in ("APPTAINERENV", "SINGULARITYENV"):  # As in a ~/.bashrc.
        monkeypatch.setenv(f"{prefix}_CUDA_VISIBLE_DEVICES", "0")
    write(queue.work, {"run.sh": "CUDA_VISIBLE_DEVICES=3 apptainer exec --cleanenv a.sif true"})
    gpus, binds = output_after_edit(queue, ["sh", "run.sh"], {"run.sh": ""})
    theirs, copy, real = binds.split(",")
    assert (gpus, theirs, Path(copy).name, real) == ("3", "/data", "copy", str(queue.work))


def test_conda_run_does_not_hold_back_a_jobs_output(queue):
    write(queue.work, {"conda": '#!/bin/sh\necho "$@"'})
    (queue.work / "conda").chmod(0o755)
    queue.finish(job := queue.client.submit(["./conda", "run", "true"]))
    assert queue.client.logs(job).strip() == "run --no-capture-output true"


def test_a_conda_that_is_a_link_to_micromamba_gets_no_option_of_condas(queue, monkeypatch):
    write(queue.work, {"micromamba": '#!/bin/sh\necho "$@"'})
    (queue.work / "micromamba").chmod(0o755)
    (queue.work / "conda").symlink_to("micromamba")
    monkeypatch.setenv("PATH", str(queue.work), prepend=":")
    queue.finish(job := queue.client.submit(["conda", "run", "true"]))
    assert queue.client.logs(job).strip() == "run true"
