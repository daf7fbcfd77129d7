"""The steps run on the CPU, by a clock that the test sets. The card is a stand-in."""

import itertools
import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.standin.nvml import T4
from wattshed.cli.main import main
from wattshed.model.errors import BadInputError
from wattshed.predict import calibrating, predict
from wattshed.predict.calibration import calibration_path, read_calibration

MIB = 2**20


@pytest.fixture
def card(monkeypatch):
    return stand_in_card(monkeypatch)


def stand_in_card(monkeypatch):
    state = SimpleNamespace(use=0, used=iter([100 * MIB, 420 * MIB, 520 * MIB]))
    for name, answer in {
        "is_available": lambda: True,
        "utilization": lambda _: state.use,
        "device_memory_used": lambda _: next(state.used),
        "memory_reserved": lambda _: 20 * MIB,
        "get_device_name": lambda _: T4.name,
        "synchronize": lambda: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    clock = SimpleNamespace(perf_counter=partial(next, itertools.count(step=0.002)))
    monkeypatch.setattr(calibrating, "time", clock)
    monkeypatch.setattr(calibrating, "_DEPTH", 2)
    monkeypatch.setattr(calibrating, "calibrate", partial(calibrating.calibrate, "cpu", 0))
    return state


def test_later_predictions_have_the_hosts_speed_and_the_cards_context(card, capsys):
    small = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)))
    before = predict(small, gpus="T4,A100")
    assert main(["predict", "--calibrate", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["contexts"] == {"T4": [300 * MIB, 400 * MIB]}
    after = predict(small, gpus="T4,A100")
    assert (before.calibrated, after.calibrated) == (False, True)
    assert after[1].step_s / before[1].step_s == pytest.approx(found["inference_factor"], rel=0.05)
    assert after[0].memory_bytes == pytest.approx(300 * MIB, rel=0.02)
    assert after[1].memory_bytes == before[1].memory_bytes


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"use": 80}, "80% busy"), ({"used": iter([900 * MIB, 0, 0])}, "another program's memory")],
)
def test_a_card_in_use_is_not_calibrated_on(card, capsys, change, cause):
    vars(card).update(change)
    assert main(["predict", "--calibrate"]) == 1
    assert cause in capsys.readouterr().err
    assert read_calibration() is None


def test_a_damaged_calibration_is_named_and_can_be_replaced(card):
    with open(calibration_path(), "w") as file:
        file.write("{")
    with pytest.raises(BadInputError, match=calibration_path()):
        predict(nn.Linear(8, 8), gpus="T4")
    assert main(["predict", "--calibrate"]) == 0
    assert predict(nn.Linear(8, 8), gpus="T4").calibrated
