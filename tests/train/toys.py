"""Models and data small enough to train in milliseconds, in float64 unless a test says not."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from wattshed.train import Trainer

sgd = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
adam = partial(torch.optim.AdamW, lr=0.01)


def mlp(*middle, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3)).to(dtype)


def loss(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def batches(count, shape=(6,), *, size=4, seed=1, dtype=torch.float64):
    """Batches whose label is the largest of their first three values."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, size, *shape, generator=generator, dtype=dtype)
    return [(each, each.flatten(1)[:, :3].argmax(1)) for each in inputs]


def token_batches(count):
    tokens = torch.randint(5, (count, 4, 3), generator=torch.Generator().manual_seed(1))
    return [(each, each[:, 0] % 3) for each in tokens]


def trainer(model=None, optimizer=sgd, loss=loss, **options):
    defaults = {"learners": 4, "engine": "loop", "quiet": True, "device": "cpu"}
    return Trainer(mlp() if model is None else model, optimizer, loss, **defaults | options)


def trained(data, model=None, *, epochs=1, **options):
    each = trainer(model, **options)
    each.fit(data, epochs)
    return each


def gap(first, second):
    """The largest difference between two models, trainers or state dicts."""
    first, second = (x if isinstance(x, dict) else x.state_dict() for x in (first, second))
    assert first.keys() == second.keys()
    gaps = [(first[name].cpu() - second[name].cpu()).abs().max().double() for name in first]
    return float(torch.stack(gaps).max())


def said(trainer):
    return " ".join(trainer.notes)
