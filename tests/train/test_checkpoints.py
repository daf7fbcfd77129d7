import os
import signal
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.train import job
from tests.train.test_fitting import Shuffled, numbered, recording
from tests.train.toys import adam, batches, gap, loss, mlp, said, trained, trainer
from wattshed import BadInputError, WattshedError
from wattshed.train import DivergedError

ROOT = Path(__file__).parents[2]


def terminate_at(wanted):
    return lambda batch: signal.raise_signal(signal.SIGTERM) if batch == wanted else None


@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -9), ("SIGTERM", 143)])
def test_a_process_that_is_killed_and_resumed_equals_an_unbroken_one(tmp_path, name, status):
    command = [sys.executable, "-m", "tests.train.job", tmp_path, name]
    assert subprocess.run(command, cwd=ROOT, start_new_session=True).returncode == status
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert saved["position"]["batches"] == (15 if name == "SIGKILL" else 23)
    assert gap(job.train(tmp_path, workers=2)[0], job.train(None, workers=1)[0]) == 0


def test_as_a_restartable_job_it_survives_a_shutdown(queue, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-m", "tests.train.job", "run", "wait"]
    number = queue.client.submit(command, restartable=True)
    supervisor = int(queue.read("run/waiting"))
    os.kill(supervisor, signal.SIGTERM)
    finished = queue.finish(number)
    assert (finished["state"], finished["attempt"]) == ("done", 2), queue.client.logs(number)
    assert gap(torch.load(queue.work / "run/result.pt"), job.train(None, workers=1)[0]) == 0


@pytest.mark.parametrize("batch", [1, 9, 13, 24, 45])
@pytest.mark.parametrize(
    "options",
    [{}, {"engine": "loop", "rule": "local"}, {"rule": "average", "period": 1}],
    ids=["sma", "local", "average"],
)
def test_a_stop_anywhere_in_a_period_or_an_epoch_resumes_exactly(tmp_path, batch, options):
    with pytest.raises(SystemExit, match="143"):
        job.train(tmp_path, terminate_at(batch), **options)
    resumed, result = job.train(tmp_path, **options)
    unbroken, expected = job.train(None, **options)
    assert gap(resumed, unbroken) == 0
    assert (result.losses, result.batches) == (expected.losses, 45)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_crash_resumes_from_the_last_timed_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError):
        job.train(tmp_path, lambda batch: 1 / (batch - 10), checkpoint_every_s=1e-9)
    resumed, _ = job.train(tmp_path)
    assert "Resuming after batch 8." in resumed.notes
    assert gap(resumed, job.train(None)[0]) == 0


def test_ctrl_c_saves_first(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        job.train(tmp_path, lambda batch: batch == 2 and signal.raise_signal(signal.SIGINT))
    assert "Resuming after batch 8." in job.train(tmp_path)[0].notes


def test_the_engine_that_was_chosen_is_kept(tmp_path):
    trained(batches(8), engine="vectorised", checkpoint=tmp_path)
    each = trained(batches(8), epochs=2, engine="auto", checkpoint=tmp_path)
    assert each.notes[-1] == "The vectorised engine matched the loop."


def test_a_finished_run_does_nothing_again_and_more_epochs_extend_it(tmp_path):
    first = trained(batches(10), epochs=2, checkpoint=tmp_path)
    assert (
        gap(trained(batches(10), epochs=2, checkpoint=tmp_path, loss=lambda m, b: 1 / 0), first)
        == 0
    )
    longer = trained(batches(10), epochs=3, checkpoint=tmp_path)
    assert gap(longer, trained(batches(10), epochs=3)) == 0


def test_a_script_with_two_fits_resumes_in_the_second(tmp_path):
    def script(folder, second):
        each = trained(batches(8), epochs=2, checkpoint=folder)
        each.fit(batches(8, seed=2), second)
        return each

    script(tmp_path, 1)
    assert gap(script(tmp_path, 3), script(None, 3)) == 0


def test_an_own_loop_is_saved_on_sigterm_and_goes_on_from_its_round(tmp_path):
    def script(folder, interrupt=lambda round_: None):
        with trainer(mlp(nn.Dropout()), checkpoint=folder) as each:
            for round_ in range(each.rounds, 6):
                interrupt(round_)
                each.step(batches(4, seed=round_))
        return each

    with pytest.raises(SystemExit, match="143"):
        script(tmp_path, terminate_at(2))
    assert gap(script(tmp_path), script(None)) == 0


@pytest.mark.parametrize("dataset", [numbered(23), Shuffled()])
def test_another_number_of_learners_neither_repeats_nor_loses_a_sample(tmp_path, dataset):
    seen = []

    def stopping(model, batch):
        terminate_at(6)(len(seen))
        return recording(seen)(model, batch)

    loader = DataLoader(dataset, 2, shuffle=not isinstance(dataset, Shuffled))
    with pytest.raises(SystemExit):
        trained(loader, loss=stopping, checkpoint=tmp_path)
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["model"]
    each = trainer(mlp(seed=7), loss=recording(seen), learners=3, checkpoint=tmp_path)
    assert gap(each, saved) == 0
    each.fit(loader)
    assert Counter(seen) == Counter(range(23))
    assert "start again from the central model" in said(each)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flip_a_weight(data):
    at = data.index(b"archive/data/0") + 100
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = [lambda data: data[: len(data) // 2], lambda data: b"", flip_a_weight]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage):
    trained(batches(8), epochs=2, checkpoint=tmp_path)
    good = files(tmp_path)["checkpoint.previous.pt"]
    latest = tmp_path / "checkpoint.pt"
    latest.write_bytes(damage(latest.read_bytes()))
    each = trained(batches(8), epochs=2, checkpoint=tmp_path)
    assert "is damaged" in said(each)
    assert gap(each, trained(batches(8), epochs=2)) == 0
    assert files(tmp_path)["checkpoint.previous.pt"] == good


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_with_nothing_before_it_is_an_error(tmp_path, damage):
    trained(batches(8), checkpoint=tmp_path)
    latest = tmp_path / "checkpoint.pt"
    latest.write_bytes(damage(latest.read_bytes()))
    before = files(tmp_path)
    with pytest.raises(BadInputError, match=r"checkpoint\.pt is damaged"):
        trainer(checkpoint=tmp_path)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"model": nn.Sequential(nn.Linear(6, 3))},
            r"0.weight is \(8, 6\) there and \(3, 6\) here",
        ),
        ({"model": mlp(dtype=torch.float32)}, "dtype"),
        ({"rule": "local"}, "its rule is sma"),
        ({"optimizer": adam}, "its optimizer is SGD"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_left_alone(tmp_path, options, message):
    trained(batches(8), checkpoint=tmp_path)
    before = files(tmp_path)
    with pytest.raises(BadInputError, match=message):
        trainer(checkpoint=tmp_path, **options)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [(mlp(), "not a wattshed checkpoint"), ({"format": "wattshed-checkpoint/9"}, "Upgrade")],
)
def test_a_foreign_or_newer_file_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(BadInputError, match=message):
        trainer(checkpoint=tmp_path)


def test_a_file_in_place_of_the_folder_is_refused_before_training(tmp_path):
    (tmp_path / "a").write_text("mine")
    with pytest.raises(BadInputError, match="it is a file"):
        trainer(checkpoint=tmp_path / "a")


def test_a_run_with_another_learning_rate_does_not_pass_for_the_first(tmp_path):
    first = trained(batches(4), checkpoint=tmp_path)
    first.optimizer.param_groups[0]["lr"] = 0.001
    first.save()
    faster = partial(torch.optim.SGD, lr=0.5, momentum=0.9)
    with pytest.raises(BadInputError, match=r"began with lr 0\.05, and this run has 0\.5"):
        trainer(optimizer=faster, checkpoint=tmp_path)
    for options in ({}, {"optimizer": faster, "learners": 8}):
        assert trainer(checkpoint=tmp_path, **options).optimizer.param_groups[0]["lr"] == 0.001


def test_two_runs_cannot_share_a_folder(tmp_path):
    first, second = trainer(checkpoint=tmp_path), trainer(checkpoint=tmp_path)
    first.fit(batches(4))
    with pytest.raises(WattshedError, match="another run has written"):
        second.fit(batches(4))


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    each = trained(batches(4), checkpoint=tmp_path)
    before = files(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(WattshedError, match="No space left"):
        each.fit(batches(4))
    assert files(tmp_path) == before


def test_a_kill_between_the_two_renames_loses_nothing(tmp_path):
    trained(batches(8), checkpoint=tmp_path)
    (tmp_path / "checkpoint.pt").rename(tmp_path / "checkpoint.previous.pt")
    (tmp_path / "checkpoint.next.77.tmp").write_bytes(b"half")
    each = trained(batches(8), epochs=2, checkpoint=tmp_path)
    assert "Resuming after batch 8." in each.notes
    assert files(tmp_path).keys() == {"checkpoint.pt", "checkpoint.previous.pt"}


@pytest.mark.parametrize("spoil", [lambda x: x * float("nan"), lambda x: x + (x - x).sqrt()])
def test_a_nan_loss_or_gradient_never_replaces_a_good_checkpoint(tmp_path, spoil):
    trained(batches(4), checkpoint=tmp_path)
    before = files(tmp_path)
    with pytest.raises(DivergedError):
        trained(batches(4), epochs=2, loss=lambda m, b: spoil(loss(m, b)), checkpoint=tmp_path)
    assert files(tmp_path) == before
