"""The work that cuDNN does for a recurrent layer, which a CPU splits into many more operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


def recurrent_as_on_cuda(function: Callable[..., Any], *args: Any) -> Any:
    """One product for all the inputs, then a product and a gate kernel for each time step."""
    sequence, state, weights, with_bias, layers, _, _, bidirectional, batch_first = args
    states = list(state) if isinstance(state, tuple | list) else [state]
    packed = not isinstance(with_bias, bool)
    if packed or states[0].shape != states[-1].shape:  # The second is an LSTM with projections.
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
