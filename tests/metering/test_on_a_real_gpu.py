import subprocess
import sys

import pytest

from tests.standin.waiting import eventually, is_unlocked, read_until
from wattshed.metering.link import MeterLink

pytestmark = pytest.mark.gpu


@pytest.fixture
def link(real_gpu, tmp_path):
    link = MeterLink(str(tmp_path))
    yield link
    link.close()
    eventually(lambda: is_unlocked(tmp_path / "meter.lock"))


def test_a_card_reads_sanely_and_its_energy_agrees_with_its_power(real_gpu, link):
    samples = []

    def has_run_for_5_s(reading):
        samples.append(next(gpu for gpu in reading.gpus if gpu.id == real_gpu))
        return samples[-1].power_w is None or samples[-1].measured_s > samples[0].measured_s + 5

    read_until(link, has_run_for_5_s)
    first, last = samples[0], samples[-1]
    assert last.fault is None
    if last.power_w is None:
        pytest.skip("needs a GPU with a power sensor")
    mean_w = (last.energy_j - first.energy_j) / (last.measured_s - first.measured_s)
    assert mean_w == pytest.approx(sum(gpu.power_w for gpu in samples) / len(samples), rel=0.25)


def test_measure_waits_for_the_work_that_torch_has_queued(real_gpu):
    """In a child, since a CUDA context here would make later tests find the card in use."""
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs the GPU build of torch")
    code = """
import torch, wattshed
matrix = torch.rand(4096, 4096, device="cuda")
with wattshed.measure():
    for _ in range(100):
        matrix @ matrix
assert torch.cuda.current_stream().query()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
