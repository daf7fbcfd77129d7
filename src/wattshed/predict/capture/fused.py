"""Calls that CUDA runs as one kernel or a few, and that a CPU splits into many operators."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.nn import functional

_FLASH_MAX_WIDTH = 256
_ALIGNMENT_BYTES = 16
_is_before_ampere = ContextVar("is_before_ampere", default=False)


@contextmanager
def before_ampere(is_so: bool) -> Iterator[None]:
    token = _is_before_ampere.set(is_so)
    try:
        yield
    finally:
        _is_before_ampere.reset(token)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """The kernel that `scaled_dot_product_attention` would choose."""
    operands = (query, key, value)
    fusable = all(t.dim() == 4 and t.stride(-1) == 1 and len(t) == len(query) for t in operands)
    if fusable and _is_before_ampere.get():
        # Flash then stands for the efficient kernel, as it did when the labels were traced.
        fusable = query.dtype != torch.bfloat16 and query.shape[1] == key.shape[1]
    if fusable and query.shape[-1] == key.shape[-1] and key.shape[:3] == value.shape[:3]:
        width = query.shape[-1]
        half = query.element_size() == 2
        if half and attn_mask is None and width == value.shape[-1] <= _FLASH_MAX_WIDTH:
            return _flash(query, key, value, dropout_p, is_causal)
        aligned = all(t.shape[-1] * t.element_size() % _ALIGNMENT_BYTES == 0 for t in operands)
        readable = attn_mask is None or attn_mask.stride(-1) == 1
        if aligned and readable and query.shape[1] == key.shape[1]:
            return _efficient(query, key, value, attn_mask, dropout_p, is_causal)
    # On tensors without data this is the unfused form, which CUDA falls back on too.
    return functional.scaled_dot_product_attention(
        *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _flash(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout_p: float, causal: bool
) -> torch.Tensor:
    operands = [_aligned(tensor) for tensor in (query, key, value)]
    kernel = torch.ops.aten._scaled_dot_product_flash_attention
    output: torch.Tensor = kernel(*operands, dropout_p, causal)[0]
    return output[..., : value.shape[-1]]


def _efficient(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    causal: bool,
) -> torch.Tensor:
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), float("-inf"))
        mask = _aligned(mask)[..., : mask.shape[-1]].expand(*query.shape[:3], key.shape[2])
    for_backward = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    output: torch.Tensor = kernel(query, key, value, mask, for_backward, dropout_p, causal)[0]
    return output


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    padding = -tensor.shape[-1] % 8
    return functional.pad(tensor, (0, padding)) if padding else tensor


def _recurrent(function: Callable[..., Any], *args: Any) -> Any:
    """As cuDNN: one product for all inputs, then a product and a gate kernel for each time step."""
    if not isinstance(args[3], bool):
        return _recurrent_on_packed(function, *args)
    sequence, state, weights, _, layers, _, _, bidirectional, batch_first = args
    states = list(state) if isinstance(state, tuple | list) else [state]
    if states[0].shape != states[-1].shape:  # An LSTM with projections.
        return function(*args)
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    last = []
    for layer in range(layers):
        passes = [
            _one_pass(sequence, states[0][index], weights[index * each :][:each])
            for index in range(layer * directions, (layer + 1) * directions)
        ]
        sequence = torch.cat(passes, dim=2) if bidirectional else passes[0]
        last += [one[-1] for one in passes]
    return sequence.transpose(0, 1) if batch_first else sequence, *[torch.stack(last)] * len(states)


def _recurrent_on_packed(
    function: Callable[..., Any], rows: torch.Tensor, sizes: torch.Tensor, *args: Any
) -> Any:
    """As if all the sequences were as long as the longest, which takes as many kernels."""
    steps, batch = len(sizes), int(sizes[0])
    padded = functional.pad(rows, (0, 0, 0, steps * batch - len(rows))).view(steps, batch, -1)
    output, *states = _recurrent(function, padded, *args, False)
    return output.flatten(0, 1)[: len(rows)], *states


def _one_pass(
    sequence: torch.Tensor, hidden: torch.Tensor, weights: list[torch.Tensor]
) -> torch.Tensor:
    from_input, from_hidden, *biases = weights
    bias = biases[0] + biases[1] if biases else None
    steps = []
    for from_step in functional.linear(sequence, from_input, bias):
        gates = torch.addmm(from_step, hidden, from_hidden.t())
        hidden = gates.view(len(hidden), -1, hidden.shape[1]).mean(1)
        steps.append(hidden)
    return torch.stack(steps)


def _dropout(
    tensor: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    """One kernel and a mask of bytes, where a CPU has three kernels and a mask of floats."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(tensor, p, True)[0]
    return functional.dropout(tensor, p, training, inplace)


FUSED: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.dropout: _dropout,
    **{
        layer: partial(_recurrent, layer)
        for layer in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
    },
}
