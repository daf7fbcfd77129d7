import shutil
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from tests.train import transcription
from tests.train.toys import adam, batches, gap, mlp, said, sgd, trained, trainer
from wattshed import BadInputError

compiles = [
    pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler"),
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.mark.parametrize(
    "engine", ["loop", "vectorised", "graphs", pytest.param("compiled", marks=compiles)]
)
def test_every_engine_matches_a_literal_transcription_of_sma(engine, cuda):
    data = batches(120)
    each = trained(data, engine=engine, optimizer=partial(sgd, weight_decay=0.01))
    assert each.engine == engine, said(each)
    assert gap(each, transcription.sma(mlp(), data, 4, decay=0.01)) < 1e-12
    assert gap(each, mlp()) > 0.1


@pytest.mark.parametrize("learners", [1, 3])
def test_alpha_and_central_momentum_are_those_given(learners):
    data = batches(60)
    each = trained(data, learners=learners, alpha=0.1, central_momentum=0.5)
    assert gap(each, transcription.sma(mlp(), data, learners, alpha=0.1, mu=0.5)) < 1e-12


def test_a_period_turns_central_momentum_off_since_it_would_oscillate():
    data = batches(128)
    assert gap(trained(data, period=8), transcription.sma(mlp(), data, 4, period=8, mu=0)) < 1e-12
    assert "oscillate" in said(trainer(period=8, central_momentum=0.9))


def test_the_period_ticks_once_a_round_whatever_the_parameter_groups():
    def groups(parameters):
        return sgd([{"params": [each]} for each in parameters])

    data = batches(40)
    each = trained(data, optimizer=groups, rule="local", period=3, engine="vectorised")
    assert gap(each, transcription.local_sgd(mlp(), data, 4, period=3)) < 1e-12


@pytest.mark.parametrize("engine", ["loop", "vectorised"])
def test_learners_restart_from_the_central_model_when_the_rate_drops(engine):
    data = batches(20)
    each = trained(data, epochs=3, engine=engine, scheduler=lambda o: lr_scheduler.StepLR(o, 2))
    expected = transcription.sma(mlp(), data * 3, 4, rates=[0.05] * 10 + [0.005] * 5)
    assert gap(each, expected) < 1e-12


def test_a_rate_set_by_hand_reaches_every_learner_and_restarts_them():
    data, each = batches(24), trainer()
    for round_ in range(6):
        each.optimizer.param_groups[0]["lr"] = 0.05 if round_ < 3 else 0.01
        each.step(data[4 * round_ : 4 * round_ + 4])
    assert gap(each, transcription.sma(mlp(), data, 4, rates=[0.05] * 3 + [0.01] * 3)) < 1e-12


def test_a_smooth_decay_never_restarts():
    data = batches(40)
    decay = partial(lr_scheduler.ExponentialLR, gamma=0.9)
    each = trained(data, scheduler=decay, scheduler_unit="batch")
    rates = [0.05 * 0.9 ** (4 * round_) for round_ in range(10)]
    assert gap(each, transcription.sma(mlp(), data, 4, rates=rates)) < 1e-12


@pytest.mark.parametrize("engine", ["loop", "vectorised"])
@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_gradient_averaging_is_one_large_batch_even_in_a_short_last_round(engine, clip_norm):
    data = batches(22)
    each = trained(data, rule="average", optimizer=adam, engine=engine, clip_norm=clip_norm)
    assert gap(each, transcription.large_batch(mlp(), data, 4, adam, clip_norm)) < 1e-12


def test_one_automatic_learner_is_plain_pytorch_to_the_bit():
    data = batches(20)
    assert gap(trained(data, learners="auto"), transcription.large_batch(mlp(), data, 1, sgd)) == 0


@pytest.mark.parametrize("rule", ["sma", "average", "local"])
def test_the_moving_average_follows_any_rule(rule):
    # Within a period, local SGD shows the learners' mean but averages the last synchronised one.
    data, plain = batches(80), trainer(rule=rule, period=1)
    expected = plain.state_dict()
    for done in range(4, 84, 4):
        plain.step(data[done - 4 : done])
        keep = min(0.8, (1 + done) / (10 + done)) ** 4
        expected = {n: keep * expected[n] + (1 - keep) * v for n, v in plain.state_dict().items()}
    assert gap(trained(data, rule=rule, period=1, moving_average=0.8), expected) < 1e-12


@pytest.mark.parametrize(("mu", "most"), [(0.9, 36), (0.0, 18)])
def test_the_stability_bound_is_where_the_mathematics_blows_up(mu, most):
    def size_after_many_rounds(k):
        z = u = 0.0
        w = 1.0
        for _ in range(500):
            c = 0.1 * (w - z)
            w, u = w - c, mu * u + k * c
            z += u
        return abs(w - z)

    assert size_after_many_rounds(most) < 1 < size_after_many_rounds(most + 2)
    assert trainer(learners=most, alpha=0.1, central_momentum=mu).learners == most
    with pytest.raises(BadInputError, match=r"stability bound.*Keep alpha under 0\.[01]"):
        trainer(learners=most + 1, alpha=0.1, central_momentum=mu)


def test_one_cycle_is_counted_in_batches_as_in_a_plain_loop():
    cycle = partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=44)
    each = trained(batches(22), epochs=2, scheduler=cycle)
    assert each.scheduler.last_epoch == 44


def test_reduce_on_plateau_is_given_the_score():
    each = trainer(scheduler=partial(lr_scheduler.ReduceLROnPlateau, mode="max", patience=0))
    scores = iter([0.5, 0.6, 0.4])
    each.fit(batches(8), 3, evaluate=lambda model: next(scores))
    assert each.optimizer.param_groups[0]["lr"] == pytest.approx(0.005)


@pytest.mark.parametrize("engine", ["loop", "vectorised"])
def test_clipping_does_not_couple_the_learners(engine):
    def weights_after(other):
        each = trainer(learners=2, clip_norm=0.01, engine=engine)
        each.step([batches(1)[0], other])
        return each._run.team.learners.weights[0][0]

    inputs, labels = batches(2)[1]
    assert torch.equal(weights_after((inputs, labels)), weights_after((inputs * 50, labels)))
