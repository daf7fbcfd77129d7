"""The network that corrects the physical model's time, operator by operator, and predicts power."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wattshed.model.machines.gpu_specs import GpuSpec
from wattshed.predict.features import layout_features, node_features
from wattshed.predict.graph import KINDS
from wattshed.predict.roofline import HOST_S, KERNEL_FLOOR_S, VIEW_HOST_S, Work, costs_of

_MAX_LOG_CORRECTION = 4.0
_LATE_NAMES = {"sm_100": "sm_90", "sm_37": "sm_60"}


class EncodedSteps(NamedTuple):
    """Several steps, each on its own GPU, with their nodes end to end."""

    features: Tensor
    kinds: Tensor
    calls: Tensor
    compute_us: Tensor
    memory_us: Tensor
    step_of: Tensor
    # The rest has a row for each step.
    views: Tensor
    headroom: Tensor
    gpu_ids: Tensor


class StepCosts(NamedTuple):
    """`node_s` covers all of a node's calls. `power_share` is of the GPU's power limit."""

    node_s: Tensor
    host_s: Tensor
    step_s: Tensor
    power_share: Tensor


def gpu_names(gpu: GpuSpec) -> tuple[str, str, str]:
    """What a GPU shares its quirks with: its architecture, its product, and itself."""
    architecture = "sm_{}{}".format(*gpu.capability)
    return _LATE_NAMES.get(architecture, architecture), gpu.product, gpu.name


def encode_step(
    work: Work,
    gpu: GpuSpec,
    vocabulary: Sequence[str],
    *,
    clock_fraction: float = 1.0,
    tf32: bool = True,
) -> EncodedSteps:
    """`vocabulary` has the GPU names that the network has a vector for. Any other gets zeros."""
    costs = costs_of(work, gpu, clock_fraction=clock_fraction, tf32=tf32)
    ids = [vocabulary.index(name) + 1 if name in vocabulary else 0 for name in gpu_names(gpu)]
    features = node_features(work, costs, gpu, clock_fraction), layout_features(work, costs, gpu)
    return EncodedSteps(
        features=torch.from_numpy(np.hstack(features)),
        kinds=torch.from_numpy(work.kinds),
        calls=_floats(work.calls),
        compute_us=_floats(costs.compute_s * 1e6),
        memory_us=_floats(costs.memory_s * 1e6),
        step_of=torch.zeros(len(work.kinds), dtype=torch.int64),
        views=_floats([work.views]),
        headroom=_floats([costs.headroom / clock_fraction]),
        gpu_ids=torch.tensor([ids]),
    )


def join_steps(steps: Sequence[EncodedSteps]) -> EncodedSteps:
    numbered = [one._replace(step_of=one.step_of + index) for index, one in enumerate(steps)]
    return EncodedSteps(*map(torch.cat, zip(*numbered, strict=True)))


class OperatorNetwork(nn.Module):
    """It starts as the physical model: every correction is zero until it is trained."""

    def __init__(self, features: int, gpu_names: int, width: int) -> None:
        super().__init__()
        self.read = nn.Linear(features, width)
        self.gpu = nn.Embedding(gpu_names + 1, 2 * width, padding_idx=0)
        self.hidden = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width)])
        self.corrections = nn.Linear(width, 4)
        self.log_host = nn.Parameter(torch.zeros(len(KINDS) + 1))
        self.log_waiting_power = nn.Parameter(torch.zeros(()))
        # A board's limit can be set below its data sheet's: one H100 PCIe had 310 of 350 W.
        self.log_limit = nn.Embedding(gpu_names + 1, 1, padding_idx=0)
        for parameter in (self.gpu.weight, self.log_limit.weight, *self.corrections.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, steps: EncodedSteps, host_factor: Tensor | float = 1.0) -> StepCosts:
        first, second = self.gpu(steps.gpu_ids).sum(1).index_select(0, steps.step_of).chunk(2, 1)
        state = nn.functional.silu(self.read(steps.features) + first)
        state = state + nn.functional.silu(self.hidden[0](state) + second)
        state = nn.functional.silu(self.hidden[1](state))
        known = steps.kinds != KINDS.index("unknown")  # The rest keep the physical estimate.
        logs = self.corrections(state) * known[:, None] / _MAX_LOG_CORRECTION
        compute, memory, floor, activity = (_MAX_LOG_CORRECTION * logs.tanh()).exp().unbind(1)

        def total(values: Tensor) -> Tensor:
            return torch.zeros_like(steps.views).index_add(0, steps.step_of, values)

        bound_us = _slower(steps.compute_us * compute, steps.memory_us * memory, 3)
        node_s = steps.calls * (bound_us / 1e6 + KERNEL_FLOOR_S * floor)
        launch_s = _floats([*HOST_S, VIEW_HOST_S]) * self.log_host.exp()
        host_s = total(steps.calls * launch_s[steps.kinds]) + steps.views * launch_s[-1]
        busy_s, host_s = total(node_s), host_s * host_factor
        step_s = _slower(busy_s, host_s, 4)
        # The GPU holds its average draw, not each kernel's, under its limit.
        waiting = 0.25 * self.log_waiting_power.exp()
        wanted = waiting + 0.6 * total(node_s * activity) / step_s / steps.headroom
        limit = self.log_limit(steps.gpu_ids[:, -1]).squeeze(1).exp().clamp(max=1)
        return StepCosts(node_s, host_s, step_s, wanted * limit / _slower(wanted, limit, 8))


def _slower(one: Tensor, other: Tensor | float, sharpness: int) -> Tensor:
    """A maximum with a rounded corner."""
    other = torch.as_tensor(other)
    scale = torch.maximum(one, other).detach()
    return scale * ((one / scale) ** sharpness + (other / scale) ** sharpness) ** (1 / sharpness)


def _floats(values: object) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype=np.float32))
