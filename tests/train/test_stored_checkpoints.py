"""A checkpoint of each released format still resumes. Never remake the files in `stored`."""

import shutil
from pathlib import Path

import torch
from torch import nn

from tests.train.toys import adam, gap, trainer

# No random numbers, so that the same run can be made by any release of PyTorch.
DATA = [(each, each.argmax(1)) for each in torch.arange(120.0).double().sin().view(10, 4, 3)]


def run(folder, epochs):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)).double()
    nn.init.eye_(model[1].weight)
    nn.init.zeros_(model[1].bias)
    options = {"learners": 2, "period": 2, "moving_average": 0.9, "checkpoint": folder}
    each = trainer(
        model, adam, scheduler=lambda o: torch.optim.lr_scheduler.StepLR(o, 1), **options
    )
    each.fit(DATA, epochs, evaluate=lambda model: model[1].bias.sum())
    return each


def test_format_1_resumes_as_if_unbroken(tmp_path):
    shutil.copy(Path(__file__).parent / "stored/format-1.pt", tmp_path / "checkpoint.pt")
    resumed = run(tmp_path, 3)
    assert resumed.notes == ["Resuming after batch 10."]
    assert gap(resumed, run(None, 3)) < 1e-9
