"""A kernel is run only once its result has agreed with NumPy, so a point is proof of both."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from tests.standin.running import python, wattshed
from wattshed.sweep.kernels.catalogue import FRAMEWORKS, KERNELS
from wattshed.sweep.kernels.problems import make_problem

QUICK = ["--threads", "1", "--scale", "0.01", "--duration", "1ms", "--repeat", "1", "--json"]


def points_of(tmp_path, *words):
    command = [
        sys.executable,
        "-m",
        "wattshed",
        "power",
        "sweep",
        *QUICK,
        "--out",
        tmp_path / "out",
    ]
    done = subprocess.run([*command, *words], stdout=subprocess.PIPE, check=False)
    return json.loads(done.stdout)["points"]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_kernel_agrees_with_numpy_in_both_precisions(sysfs, tmp_path, framework):
    if framework == "torch" and not shutil.which("g++"):
        pytest.skip("needs g++, for torch.compile")
    words = ["--device", "cpu", "--framework", framework, "--precision", "fp32,double"]
    points = points_of(tmp_path, *words)
    assert [point["error"] for point in points] == [None] * 12
    assert {point["kernel"] for point in points if point["seconds"] > 0} == set(KERNELS)


@pytest.mark.gpu
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_kernel_agrees_with_numpy_on_a_real_gpu(real_gpu, tmp_path, framework):
    if not find_spec(framework):
        pytest.skip(f"needs {framework}")
    errors = [point["error"] for point in points_of(tmp_path, "--framework", framework)]
    if all(error and "ran it on the CPU" in error for error in errors):
        pytest.skip(f"needs the GPU build of {framework}")
    assert errors == [None] * 6


def test_a_kernel_that_ran_on_the_cpu_is_never_credited_to_the_gpu(nvml, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    done = wattshed(
        "power", "sweep", *QUICK, "--out", tmp_path / "out", *("--kernel=triad", "--framework=jax")
    )
    (point,) = json.loads(done.stdout)["points"]
    assert (done.returncode, point["energy_j"], point["seconds"]) == (1, None, None)
    assert "jax ran it on the CPU" in point["error"]


def test_a_missing_framework_is_skipped_with_its_install_command(sysfs):
    code = """
from wattshed.cli.main import main
sys.modules["jax"] = None
main(["power", "sweep", "--device", "cpu", "--framework", "jax,pytorch", "--dry-run", "--json"])
"""
    done = subprocess.run(python(code), capture_output=True, text=True, check=True)
    assert {one["framework"] for one in json.loads(done.stdout)["sweep"]["workloads"]} == {"torch"}
    assert "pip install jax" in done.stderr


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_check_refuses_a_wrong_answer_or_a_lower_precision(kernel):
    problem = make_problem(kernel, "fp64", 0.01, on_gpu=False)
    problem.check(problem.expected)
    for wrong in (problem.expected * 1.05, problem.expected.astype(np.float32)):
        with pytest.raises(ValueError, match="the result"):
            problem.check(wrong)
