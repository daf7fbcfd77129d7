import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.train.toys import batches, gap, loss, mlp, sgd
from wattshed import BadInputError
from wattshed.model.measurements.readings import GpuReading
from wattshed.train import Race, race
from wattshed.train.fitting import Evaluation
from wattshed.train.racing import _TrialTrainer
from wattshed.train.standings import Trial

pytestmark = pytest.mark.filterwarnings("error:.*too short for the sensors")
INPUTS, LABELS = batches(1, size=400)[0]


def accuracy(model):
    return (model(INPUTS).argmax(1) == LABELS).double().mean()


@pytest.mark.parametrize(
    "loader", [batches(100), DataLoader(TensorDataset(INPUTS, LABELS), 4, shuffle=True)]
)
def test_every_rule_races_a_larger_batch_and_the_model_is_left_alone(loader, sysfs):
    model, sizes = mlp(), set()

    def noting(model, batch):
        sizes.add(len(batch[1]))
        return loss(model, batch)

    result = race(model, sgd, noting, loader, evaluate=accuracy, target=0.8, device="cpu")
    assert [trial.name for trial in result.trials] == [
        "SMA, 4 learners",
        "gradient averaging, 4 learners",
        "local SGD, 4 learners",
        "one learner",
        "batch x4, lr x1",
        "batch x4, lr x2",
        "batch x4, lr x4",
    ]
    assert {trial.outcome for trial in result.trials} == {"reached"}
    assert (sizes, gap(model, mlp())) == ({4, 16}, 0)
    averaged, larger = ([e.score for e in result.trials[at].evaluations] for at in (1, 4))
    assert averaged == larger
    assert result.winner.seconds == min(trial.seconds for trial in result.trials)


def test_trials_that_diverge_or_run_out_of_time_are_reported(sysfs):
    def fragile(model, batch):
        return loss(model, batch) * (torch.nan if len(batch[1]) > 4 else 1)

    options = {"evaluate": accuracy, "target": 2, "time_limit_s": 0.01, "device": "cpu"}
    result = race(mlp(), sgd, fragile, batches(8), **options)
    assert [trial.outcome for trial in result.trials] == ["out of time"] * 4 + ["diverged"] * 3
    assert result.winner is None
    assert "No trial reached 2." in str(result)


def test_an_iterator_cannot_be_raced():
    with pytest.raises(BadInputError, match="many times"):
        race(mlp(), sgd, loss, iter(batches(4)), evaluate=accuracy, target=1)


def test_the_page_plots_time_and_joules_and_labels_an_estimate(tmp_path):
    def trial(name, seconds, energy_j, source):
        sources = {"gpu": None, "cpu": source}
        return Trial(
            name, "reached", seconds, energy_j, sources, "loop", [Evaluation(9, seconds, 1)]
        )

    result = Race(
        0.9, False, [trial("slow", 9, 200, "estimated"), trial("quick", 3, 300, "counter")]
    )
    result.save_html(tmp_path / "race.html")
    page = (tmp_path / "race.html").read_text()
    verdict = "Fastest to 0.9: quick, in 3s. Least energy: slow, with 200 J (estimated)."
    assert verdict in page
    assert str(result).splitlines()[-1] == verdict
    assert "Score against time" in page
    assert "joules, estimated" in page


def test_a_race_that_was_over_at_once_says_so():
    result = Race(0.9, False, [Trial("quick", "reached", 0.002, 0.1, {}, "loop", [])])
    assert "quick, in 2ms. That is too short" in str(result)


def test_only_the_card_that_it_trains_on_is_metered(monkeypatch):
    cards = [GpuReading(f"GPU-{n}a", "nvidia", n, "A100", f"GPU-{n}a", ordinal=n) for n in range(3)]
    sampler = SimpleNamespace(sample=lambda: SimpleNamespace(gpus=cards))
    monkeypatch.setattr(sys.modules["wattshed.metering.measure"], "Sampler", lambda _: sampler)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    trainer = _TrialTrainer(mlp(), sgd, loss, device="cpu", quiet=True)
    assert trainer.gpus() == []
    trainer._transport.device = torch.device("cuda", 1)
    for uuid, card in [("0a", "GPU-0a"), ("of a kind that is no id", "GPU-2a")]:
        properties = Mock(return_value=SimpleNamespace(uuid=uuid))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        assert trainer.gpus() == [card]
