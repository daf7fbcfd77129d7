"""A job's containers, against a stand-in for Docker."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.standin import docker
from tests.standin.waiting import eventually
from wattshed.node import supervisor

WRAPPER = Path(supervisor.__file__).with_name("wrappers") / "docker/docker"
# As a container's first process does, unless it has a handler.
DEAF = "image sh -c 'trap \"\" TERM; echo > up; exec sleep 600'"
LOOP = "until [ -e gate ]; do sleep 0.05; done"


def install(folder, script):
    (folder / "bin").mkdir()
    (folder / "bin/docker").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bin/docker").chmod(0o755)
    return str(folder / "bin")


@pytest.fixture
def containers(queue, tmp_path, monkeypatch):
    client = shlex.join([sys.executable, "-IS", docker.__file__])
    monkeypatch.setenv("PATH", install(tmp_path, f'exec {client} "$@"'), prepend=":")
    monkeypatch.setenv("DOCKER_HOST", str(tmp_path / "docker's daemon"))
    with docker.daemon(tmp_path / "docker's daemon") as running:
        yield running.values()


@pytest.mark.parametrize("how", ["cancel", "force", "time limit", "lost"])
def test_a_container_ends_with_its_job_and_no_other_does(queue, containers, how):
    subprocess.run(["docker", "run", "-d", "image", "sleep", "600"], check=True)
    eventually(lambda: containers)
    script = f'echo $PPID > supervisor; DOCKER_HOST= docker -H "$DOCKER_HOST" run --rm {DEAF}'
    job = queue.sh(script, grace="1h" if how == "force" else "0.2s", time_limit="1h")
    queue.read("up")
    eventually(lambda: len(containers) == 2)  # It may be up before the stand-in has listed it.
    others, own = containers
    if how == "lost":
        os.kill(int(queue.read("supervisor")), signal.SIGKILL)
    elif how == "time limit":
        queue.run("edit", job, "--time-limit", "1s")
    else:
        queue.client.cancel(job, force=how == "force")
    queue.finish(job)
    assert (own.returncode, others.returncode) == (-signal.SIGKILL, None)


def test_a_job_lasts_as_long_as_its_detached_container_and_fails_with_it(queue, containers):
    job = queue.sh(f"id=$(docker run -d image sh -c '{LOOP}; exit 3' 2>&1); echo got $id")
    eventually(lambda: "The job lasts while these work" in queue.client.logs(job))
    queue.open()
    ended = queue.finish(job)
    assert (ended["state"], ended["exit_code"]) == ("failed", 3)


def test_a_detached_container_has_the_grace_period_to_save_its_work(queue, containers):
    script = f'trap "sleep 0.5; echo > saved; exit" TERM; echo > up; {LOOP}'
    job = queue.sh(f"docker run -d image sh -c '{script}'", grace="1h")
    queue.read("up")
    eventually(lambda: "The job lasts while these work" in queue.client.logs(job))
    queue.client.cancel(job)
    assert queue.finish(job)["state"] == "cancelled"
    assert (queue.work / "saved").exists()


def wrapped(folder, line, **variables):
    """The words that reach Docker, without the label."""
    environment = {
        "PATH": f"{folder}:" + install(folder, "printf '%s\\n' \"$@\"") + ":/usr/bin:/bin",
        "WATTSHED_PROGRESS_FILE": str(folder / "progress"),
        "WATTSHED_GPUS": "A,B",
        "WATTSHED_GPU_COUNT": "2",
    }
    output = subprocess.check_output([WRAPPER, *shlex.split(line)], env=environment | variables)
    return " ".join(output.decode().splitlines()).replace(f" --label wattshed.attempt={folder}", "")


OWN = "run --env NVIDIA_VISIBLE_DEVICES=A,B"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run --rm --gpus all -v a:b image", f'{OWN} --rm --gpus "device=A,B" -v a:b image'),
        ("-c x container run --gpus=1 image", f'-c x {OWN} --gpus "device=A" image'),
        ("run --gpus count=all image", f'{OWN} --gpus "device=A,B" image'),
        ("run --gpus '\"all\"' image", f'{OWN} --gpus "device=A,B" image'),
        ("run --gpus all,driver=x image", f'{OWN} --gpus "device=A,B",driver=x image'),
        ("run -itw /a image train --gpus 2 -d", f"{OWN} -itw /a image train --gpus 2 -d"),
        ("create -itPp 80 --gpus 1 x", f'create{OWN[3:]} -itPp 80 --gpus "device=A" x'),
        ("run -e NVIDIA_VISIBLE_DEVICES=all image", f"{OWN} -e NVIDIA_VISIBLE_DEVICES=A,B image"),
        ("run --gpus '\"device=A,B\"' image", f'{OWN} --gpus "device=A,B" image'),
        ("run --gpus all -e CUDA_VISIBLE_DEVICES image", None),
        ("exec run --gpus all", None),
        ("--version", None),
    ],
)
def test_a_container_is_given_its_jobs_gpus(tmp_path, line, words):
    assert wrapped(tmp_path, line) == (words or line)


def test_numbers_that_count_from_0_mean_the_jobs_gpus_in_a_container_too(tmp_path):
    line = "run --gpus all -e CUDA_VISIBLE_DEVICES image"
    words = wrapped(tmp_path, line, CUDA_VISIBLE_DEVICES="0,1")
    assert words == f'{OWN} --gpus "device=A,B" -e CUDA_VISIBLE_DEVICES image'


def test_a_folder_named_docker_on_the_path_is_passed_over(tmp_path):
    (tmp_path / "docker").mkdir()
    assert wrapped(tmp_path, "ps") == "ps"


def test_the_container_of_a_job_with_no_gpu_gets_none(tmp_path):
    words = wrapped(tmp_path, "run --gpus all image", WATTSHED_GPUS="", WATTSHED_GPU_COUNT="0")
    assert words == "run --env NVIDIA_VISIBLE_DEVICES=void image"


@pytest.mark.parametrize(
    ("mount", "adds_project"), [("/copy{}:/w", True), ("/copy{0}:{0}", False), ("/data:/w", False)]
)
def test_a_container_that_mounts_a_copy_can_follow_its_links(tmp_path, mount, adds_project):
    copy = {"WATTSHED_JOB_COPY": "/copy", "WATTSHED_JOB_ROOTS": str(tmp_path)}
    words = wrapped(tmp_path, f"run -v {mount.format(tmp_path)} image", **copy)
    assert (f"--volume {tmp_path}:{tmp_path} " in words) == adds_project
