import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import predict_labels
from benchmarks.prediction import fit_operators, labels
from benchmarks.prediction.collected import read_collected
from wattshed.model.errors import WattshedError

CASE = predict_labels.Case("timm:test_resnet", 2, "fp32", True)
KERNELS = """\
"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"
"0","gemm","gpu__time_duration.sum","nsecond","3,000,000"
"0","gemm","sm__warps_active.avg.pct_of_peak_sustained_active","%","20"
"0","gemm","sm__warps_active.avg.pct_of_peak_sustained_elapsed","%","10"
"1","add","gpu__time_duration.sum","nsecond","1,000,000"
"1","add","sm__warps_active.avg.pct_of_peak_sustained_active","%","60"
"1","add","sm__warps_active.avg.pct_of_peak_sustained_elapsed","%","50"
"""


@pytest.fixture
def stand_in_ncu(tmp_path, monkeypatch):
    def install(log, status=0):
        ncu = tmp_path / "ncu"
        ncu.write_text(
            f"#!{sys.executable}\nimport sys\n"
            "assert sys.argv[sys.argv.index('--clock-control') + 1] == 'none'\n"
            f"open(sys.argv[sys.argv.index('--log-file') + 1], 'w').write({log!r})\n"
            f"sys.exit({status})\n"
        )
        ncu.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


def test_nsight_compute_gives_both_labels_and_leaves_the_clocks_alone(stand_in_ncu):
    stand_in_ncu(KERNELS)
    got = predict_labels.occupancy(CASE, step_s=0.008, timeout_s=200)
    assert got == pytest.approx({"mean_kernel_occupancy": 0.4, "profiled_occupancy": 0.2 / 2})


def test_each_case_has_a_process_of_its_own():
    assert len({os.getpid(), predict_labels.apart(os.getpid), predict_labels.apart(os.getpid)}) == 3


def test_a_refusal_to_read_the_counters_is_passed_on(stand_in_ncu):
    stand_in_ncu("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission\n", status=1)
    with pytest.raises(WattshedError, match="ERR_NVGPUCTRPERM"):
        predict_labels.occupancy(CASE, step_s=0.008, timeout_s=200)


@pytest.mark.filterwarnings("ignore:wattshed.measure")
def test_the_training_script_learns_from_what_the_collector_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "CACHE", tmp_path)
    row = predict_labels.measure(CASE, "cpu", timed_s=0) | {"step_s": 0.02}
    output = {"format": "wattshed-labels/1", "gpu": "NVIDIA L40S", "labels": [row]}
    path = tmp_path / "report.json"
    path.write_text(json.dumps({"scripts": [{"result": output}]}))

    (label,) = read_collected(path)
    assert (label.gpu.name, label.family, label.graph.batch) == ("L40S", "resnet", 2)
    data = fit_operators.Encoded([label], fit_operators.vocabulary_of([label]))
    settings = fit_operators.Settings(width=8, epochs=150, batch=1, learning_rate=0.03)
    rows = torch.tensor([0])
    step_s, _, _ = fit_operators.predict(fit_operators.fit(data, rows, settings, 0), data, rows)[0]
    assert step_s == pytest.approx(0.02, rel=0.15)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_it_measures_time_energy_and_memory():
    command = [sys.executable, predict_labels.__file__, "--seconds", "3", "timm:resnet18"]
    label = json.loads(subprocess.check_output(command))["labels"][0]
    assert min(label["step_s"], label["energy_j"], label["memory_bytes"]) > 0
