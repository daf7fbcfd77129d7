"""Measures what the shipped weights cannot know: this host's speed, and the size of a context.

The models are so small that the GPU waits for the host, so a step's time is that of its launches.
"""

import time
from contextlib import suppress
from statistics import geometric_mean, median

import torch
from torch import nn

from wattshed.model.errors import BadInputError, WattshedError
from wattshed.model.machines.gpu_specs import GpuSpec, find_gpu
from wattshed.model.text import quoted
from wattshed.predict.calibration import Calibration, read_calibration
from wattshed.predict.capture.errors import cause_of
from wattshed.predict.capture.step import capture_step, loss_of
from wattshed.predict.predictor import timings_of
from wattshed.predict.roofline import Work
from wattshed.predict.weights import load_weights

_SECONDS_EACH = 3.0
_MOST_USE_PERCENT = 10
_MOST_CONTEXT_BYTES = 4 << 30
_CHOOSE_ANOTHER = "Try again when it is idle, or choose another with CUDA_VISIBLE_DEVICES."
_DEPTH = 12
_Probe = tuple[nn.Module, torch.Tensor]


def calibrate(device: str = "cuda", seconds_each: float = _SECONDS_EACH) -> Calibration:
    """On the first GPU that CUDA shows. Contexts measured earlier on other types are kept."""
    contexts = {}
    with suppress(BadInputError):  # A damaged file is replaced.
        contexts = earlier.contexts if (earlier := read_calibration()) else {}
    if not torch.cuda.is_available():
        raise WattshedError("--calibrate needs an NVIDIA GPU, and PyTorch sees none here.")
    try:
        # These two ask NVML, and make no context.
        use, before_bytes = torch.cuda.utilization(0), torch.cuda.device_memory_used(0)
        if use > _MOST_USE_PERCENT:
            raise WattshedError(f"the GPU is {use}% busy. {_CHOOSE_ANOTHER}")
        if (gpu := find_gpu(name := torch.cuda.get_device_name(0))) is None:
            raise WattshedError(f"{quoted(name)} is not a GPU that predict knows.")
        factors: dict[bool, list[float]] = {False: [], True: []}
        sizes = []
        for probe in (_transformer, _convolutions):  # cuDNN loads with the second.
            for train, found in factors.items():
                step_s = _step_s(probe(), device, train, seconds_each)
                found.append(step_s / _usual_host_s(probe(), gpu, train))
            used_bytes = torch.cuda.device_memory_used(0) - before_bytes
            sizes.append(used_bytes - torch.cuda.memory_reserved(0))
    except WattshedError:
        raise
    except Exception as error:  # CUDA's, and NVML's.
        raise WattshedError(f"the GPU could not be measured: {cause_of(error)}") from None
    if not 0 < sizes[0] <= sizes[1] < _MOST_CONTEXT_BYTES:
        raise WattshedError(f"another program's memory on the GPU changed. {_CHOOSE_ANOTHER}")
    return Calibration(
        inference_factor=geometric_mean(factors[False]),
        training_factor=geometric_mean(factors[True]),
        contexts=contexts | {gpu.name: (sizes[0], sizes[1])},
    )


def _transformer() -> _Probe:
    """With GELU by its function, PyTorch's fused path for inference stays out of it."""
    layers = (
        nn.TransformerEncoderLayer(
            32, 2, 64, 0.0, lambda x: nn.functional.gelu(x), batch_first=True
        )
        for _ in range(_DEPTH)
    )
    return nn.Sequential(*layers), torch.randn(2, 8, 32)


def _convolutions() -> _Probe:
    layers = (
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        for _ in range(2 * _DEPTH)
    )
    return nn.Sequential(*layers), torch.randn(2, 8, 8, 8)


def _usual_host_s(probe: _Probe, gpu: GpuSpec, train: bool) -> float:
    weights, work = load_weights(), Work.of(capture_step(*probe, train=train))
    (timing,) = timings_of(work, [gpu], weights.operator_networks, weights.vocabulary)
    return timing.step_s * timing.host_share


def _step_s(probe: _Probe, device: str, train: bool, seconds: float) -> float:
    model, inputs = probe[0].to(device).train(train), probe[1].to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)

    def step() -> None:
        with torch.set_grad_enabled(train):
            output = model(inputs)
        if train:
            optimizer.zero_grad()
            torch.autograd.backward(loss_of(output))
            optimizer.step()
        torch.cuda.synchronize()

    step()  # The first loads its kernels.
    durations: list[float] = []
    while not durations or sum(durations) < seconds:
        start = time.perf_counter()
        step()
        durations.append(time.perf_counter() - start)
    return median(durations)
