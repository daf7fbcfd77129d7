"""The rules written out as in their papers, sharing no code with the trainer and no optimizer."""

import copy

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from tests.train.toys import loss


def gradient(model, weights, batch):
    vector_to_parameters(weights.clone(), model.parameters())
    return parameters_to_vector(torch.autograd.grad(loss(model, batch), list(model.parameters())))


def sma(model, batches, k, *, alpha=None, mu=0.9, beta=0.9, decay=0.0, period=1, rates=None):
    """`rates` gives the learning rate of each round. Momentum has PyTorch's form."""
    model = copy.deepcopy(model)
    alpha = 1 / k if alpha is None else alpha
    z = parameters_to_vector(model.parameters()).detach()
    z_before = z
    w, v = [z] * k, [0] * k
    rates = rates or [0.05] * (len(batches) // k)
    for n, lr in enumerate(rates):
        if n and lr < rates[n - 1] / 2:
            w, z_before = [z] * k, z
        synchronises = (n + 1) % period == 0
        c = [alpha * (w[j] - z) if synchronises else 0 for j in range(k)]
        for j in range(k):
            g = gradient(model, w[j], batches[n * k + j]) + decay * w[j]
            v[j] = beta * v[j] + g
            w[j] = w[j] - lr * v[j] - c[j]
        if synchronises:
            z, z_before = z + sum(c) + mu * (z - z_before), z
    vector_to_parameters(z, model.parameters())
    return model


def local_sgd(model, batches, k, *, period, lr=0.05, beta=0.9):
    model = copy.deepcopy(model)
    w, v = [parameters_to_vector(model.parameters()).detach()] * k, [0] * k
    for n in range(len(batches) // k):
        for j in range(k):
            v[j] = beta * v[j] + gradient(model, w[j], batches[n * k + j])
            w[j] = w[j] - lr * v[j]
        if (n + 1) % period == 0:
            w = [sum(w) / k] * k
    vector_to_parameters(sum(w) / k, model.parameters())
    return model


def large_batch(model, batches, k, optimizer, clip_norm=None):
    """Plain PyTorch on each round's batches joined into one."""
    model = copy.deepcopy(model)
    optimizer = optimizer(model.parameters())
    for first in range(0, len(batches), k):
        optimizer.zero_grad()
        joined = [torch.cat(parts) for parts in zip(*batches[first : first + k], strict=True)]
        loss(model, joined).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
    return model
