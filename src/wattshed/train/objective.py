"""The user's loss in the chosen precision, and what is done to its gradients before a step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wattshed.model.errors import BadInputError
from wattshed.train.batches import Batch
from wattshed.train.learners import Learner, Learners
from wattshed.train.settings import Settings

_DTYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
# The policy of torch.amp.GradScaler, which itself cannot skip one learner of a stacked optimizer.
_FIRST_SCALE = 2.0**16
_ROUNDS_TO_GROW = 2000


class Objective:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.autocast = _DTYPES[settings.mixed_precision]
        self._loss = settings.loss
        self._device = device
        self._clip_norm = settings.clip_norm
        # A tensor that is only changed in place, so that a captured graph sees each new value.
        self._scale = torch.tensor(_FIRST_SCALE, device=device)
        self._is_scaled = self.autocast is torch.float16
        self._clean_rounds = 0

    def loss(self, module: nn.Module, batch: Batch) -> Tensor:
        if self.autocast is None:
            loss = self._loss(module, batch)
        else:  # CUDA graphs cannot capture autocast's cache of weights.
            with torch.autocast(self._device.type, self.autocast, cache_enabled=False):
                loss = self._loss(module, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise BadInputError(f"loss must return a tensor with one value, not {got}.")
        return loss.reshape(()) if loss.ndim else loss

    def scaled(self, loss: Tensor) -> Tensor:
        """What to differentiate: float16 gradients vanish unless the loss is scaled up."""
        return loss * self._scale if self._is_scaled else loss

    def condition(self, learners: Learners, rows: Sequence[int]) -> Sequence[int]:
        """Unscale and clip each learner's gradients. Return the rows that did not overflow."""
        if not rows or (not self._is_scaled and self._clip_norm is None):
            return rows
        norms = _norms(learners, rows)
        factors = torch.ones_like(norms)
        if self._is_scaled:
            factors /= self._scale
        if self._clip_norm is not None:
            factors *= (self._clip_norm / (norms * factors + 1e-6)).clamp(max=1)
        _multiply(learners, rows, factors)
        if not self._is_scaled:
            return rows
        clean = [row for row, ok in zip(rows, norms.isfinite().tolist(), strict=True) if ok]
        self._adjust_scale(overflowed=len(clean) < len(rows))
        return clean

    def _adjust_scale(self, *, overflowed: bool) -> None:
        self._clean_rounds = 0 if overflowed else self._clean_rounds + 1
        if overflowed:
            self._scale /= 2
        elif self._clean_rounds % _ROUNDS_TO_GROW == 0:
            self._scale *= 2

    def state(self) -> dict[str, Any]:
        return {"scale": float(self._scale), "clean_rounds": self._clean_rounds}

    def load_state(self, state: dict[str, Any]) -> None:
        self._scale.fill_(state["scale"])
        self._clean_rounds = state["clean_rounds"]


def _norms(learners: Learners, rows: Sequence[int]) -> Tensor:
    layout = learners.layout
    if learners.packed is not None:
        blocks = [m.norm(dim=1, dtype=layout.dtype) for m in learners.gradients]
        return torch.stack(blocks).square().sum(0).sqrt()
    zero = torch.zeros((), dtype=layout.dtype, device=layout.device)
    each = [torch._foreach_norm([zero, *_values(learners.each[row])]) for row in rows]
    return torch.stack([torch.stack(norms).square().sum().sqrt() for norms in each])


def _multiply(learners: Learners, rows: Sequence[int], factors: Tensor) -> None:
    if learners.packed is not None:
        for matrix in learners.gradients:
            matrix.mul_(factors[:, None])
        return
    for row, factor in zip(rows, factors, strict=True):
        if values := _values(learners.each[row]):
            torch._foreach_mul_(values, factor)


def _values(learner: Learner) -> list[Tensor]:
    for parameter in learner.parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    gradients = [p.grad for p in learner.parameters if p.grad is not None]
    return [gradient.values() if gradient.is_sparse else gradient for gradient in gradients]
