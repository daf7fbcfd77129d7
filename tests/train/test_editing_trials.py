"""What a script does to `sweep.models` is trained on, or refused. It is never lost in silence."""

import pytest
import torch
from torch import nn

from tests.train.sweeps import TRIALS, largest_gap, net, sgd, sweep
from tests.train.toys import batches, gap, loss, said
from wattshed.model.errors import BadInputError

DATA = batches(3)
TWO = TRIALS[:2]


def make(trial):
    torch.manual_seed(0)
    model = net(nn.BatchNorm1d(8))
    model[0].bias.requires_grad_(False)
    return model


def halve(model):
    model[0].weight.data.mul_(0.5)
    model[1].running_mean.zero_()


def load_another(model):
    model.load_state_dict(net(nn.BatchNorm1d(8)).state_dict())


def replace_frozen(model):
    model[0].bias.data = torch.ones(8).double()


def edited(model, edit):
    torch.manual_seed(1)
    edit(model)


def plain_loop(trial, edit):
    model = make(trial)
    optimizer = sgd(model.parameters(), trial)
    for change in (edit, lambda model: None):
        for batch in DATA:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
        edited(model, change)
    return model


@pytest.mark.parametrize("engine", ["loop", "vectorised", "graphs"])
@pytest.mark.parametrize("edit", [halve, load_another, replace_frozen])
def test_a_trial_goes_on_from_an_edit_as_it_would_alone(edit, engine, cuda, tmp_path):
    each = sweep(make, trials=TWO, engine=engine, at_once=2, checkpoint=tmp_path)
    for batch in DATA:
        each.step(batch)
    edited(each.models[0], edit)
    each.save()
    for batch in DATA:
        each.step(batch)
    expected = plain_loop(TWO[0], edit), plain_loop(TWO[1], lambda model: None)
    assert largest_gap(each.models, expected) < 1e-12
    assert ("Using the loop" in said(each)) == (edit is not halve and engine != "loop")


def test_an_edit_to_a_model_that_is_out_of_date_is_an_error_and_the_training_is_kept():
    each = sweep(make, trials=TWO)
    models = each.models
    for batch in DATA * 2:
        each.step(batch)
    halve(models[1])
    with pytest.raises(BadInputError, match=r"trial 1 .* take it from sweep\.models again"):
        each.end_epoch()
    assert gap(each.models[1], plain_loop(TWO[1], lambda model: None)) < 1e-12


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    "edit", [lambda m: m[3].requires_grad_(False), lambda m: m.__setitem__(2, nn.ReLU())]
)
def test_a_change_of_layers_is_refused(edit, steps):
    each = sweep(make, trials=TWO)
    for batch in DATA[:steps]:
        each.step(batch)
    edit(each.models[1])
    with pytest.raises(BadInputError, match="the layers of trial 1"):
        each.step(DATA[0])


@pytest.mark.parametrize("epochs", [(1,), (2, 1)])
def test_a_resumed_script_makes_each_edit_once(epochs, tmp_path):
    def script(folder, epochs):
        each = sweep(make, trials=TWO, engine="loop", checkpoint=folder)
        for count in epochs:
            halve(each.models[0])
            each.fit(DATA, count)
        return each

    script(tmp_path, epochs)
    resumed = script(tmp_path, (2, 2))
    assert largest_gap(resumed.models, script(None, (2, 2)).models) == 0
    assert "Trial 0 goes on from the checkpoint" in said(resumed)
    assert "Trial 1" not in said(resumed)
