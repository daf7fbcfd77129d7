"""A Python value that changes in the middle of a run is trained with, whatever the engine."""

import os
from dataclasses import make_dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.train.sweeps import TRIALS, net, sweep
from tests.train.toys import batches, gap, loss, mlp, said, trainer

WEIGHT = 1.0


def in_a_cell():
    weight = 1.0

    def put(value):
        nonlocal weight
        weight = value

    return lambda model, batch: weight * loss(model, batch), put


def weighted(model, batch):
    return WEIGHT * loss(model, batch)


def in_a_global():
    return lambda model, batch: weighted(model, batch), lambda value: globals().update(WEIGHT=value)


def in_a_dict():
    config = SimpleNamespace(weights={})

    def put(value):
        config.weights["main"] = value
        config.unread = object()

    return lambda model, batch: sum(config.weights.values()) * loss(model, batch), put


def in_a_slot():
    config = make_dataclass("Config", ["weight"], slots=True)(1.0)
    return lambda model, batch: config.weight * loss(model, batch), partial(
        setattr, config, "weight"
    )


class Weighted(nn.Module):
    @property
    def weight(self):
        return self.hidden

    def forward(self, model, batch):
        return self.weight * loss(model, batch)


def in_the_loss():
    own = Weighted()
    return own, lambda value: setattr(own, "hidden", value)


def in_the_environment():
    def read(model, batch):
        return float(os.environ["WEIGHT"]) * loss(model, batch)

    return read, lambda value: os.environ.update(WEIGHT=str(value))


def annealed(place, engine, values):
    function, put = place()
    torch.manual_seed(0)
    each = trainer(mlp(nn.BatchNorm1d(8), nn.Dropout()), loss=function, learners=2, engine=engine)
    data = batches(2)
    for value in values:
        put(value)
        each.step(data)
    return each


@pytest.mark.parametrize("place", [in_a_cell, in_a_global, in_a_dict, in_a_slot, in_the_loss])
def test_graphs_are_captured_again_with_a_new_weight(place, cuda):
    graphs, loop = (annealed(place, name, [1.0, 1.0, 0.5, 0.5]) for name in ("graphs", "loop"))
    assert graphs.engine == "graphs", said(graphs)
    assert said(graphs).count("captured again") == 1
    assert gap(graphs.model, loop.model) < 1e-12


def test_a_weight_that_changes_at_every_step_is_left_to_the_loop(cuda):
    values = [0.9**step for step in range(6)]
    graphs, loop = (annealed(in_a_cell, name, values) for name in ("graphs", "loop"))
    assert "dropped for the loop: weight changes too often" in said(graphs)
    assert gap(graphs.model, loop.model) < 1e-12


def test_a_value_that_has_no_name_is_caught_by_a_later_check(cuda, monkeypatch):
    monkeypatch.setenv("WEIGHT", "1")
    each = annealed(in_the_environment, "graphs", [1.0, 1.0, 1.0001, 1.0001])
    assert (each.engine, "changed unseen" in said(each)) == ("loop", True)


def test_a_loss_that_counts_its_own_calls_is_not_captured(cuda):
    state = {"calls": 0}

    def warming_up(model, batch):
        state["calls"] += 1
        return (2 if state["calls"] > 1000 else 1) * loss(model, batch)

    each = annealed(lambda: (warming_up, float), "graphs", [1])
    assert (each.engine, "changes state['calls']" in said(each)) == ("loop", True)


@pytest.mark.parametrize("engine", ["loop", "vectorised", "graphs"])
def test_a_dropouts_rate_reaches_every_learner(engine, cuda):
    dropout, data = nn.Dropout(0.0), batches(2)
    each = trainer(nn.Sequential(mlp(), dropout), learners=2, engine=engine)
    each.step(data)
    dropout.p = 1.0
    assert float(each.step(data)) == pytest.approx(torch.tensor(3.0).log())
    assert each.engine == engine, said(each)


@pytest.mark.parametrize("engine", ["loop", "vectorised", "graphs"])
def test_one_trials_model_may_be_changed_alone(engine, cuda):
    slopes, (batch,) = [], batches(1)

    def make(trial):
        slopes.append(nn.LeakyReLU(0.1))
        return net(slopes[-1])

    each = sweep(make, trials=TRIALS[:2], engine=engine, at_once=2)
    each.step(batch)
    slopes[1].negative_slope = 0.9
    expected = [loss(model, batch).item() for model in each.models]
    assert slopes[1].negative_slope == 0.9
    assert each.step(batch).tolist() == pytest.approx(expected)
