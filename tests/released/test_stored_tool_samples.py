"""What each release's gateways, `predict` and members stored is still used whole."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest

from tests.serve.driver import Running
from tests.serve.replica import Replica
from tests.standin.nvml import A100
from wattshed.cli.main import main
from wattshed.cluster.this_node import this_node
from wattshed.config.home import Home
from wattshed.model.errors import WattshedError
from wattshed.predict.calibration import calibration_path, read_calibration
from wattshed.serve.gateway.learned import LearnedFile

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/gateways"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@contextmanager
def running(service, table, learned=None):
    service.write_text(f'listen = "127.0.0.1:0"\nslo = "p99=10m"\n{table}\n')
    if learned:
        path = Path(LearnedFile(str(service)).path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(learned)
    gateway = Running(service)
    try:
        yield gateway.gateway
    finally:
        gateway.signal()
        gateway.join()
    assert not gateway.has_said("is not used")


def stored_for(service):
    return json.loads(Path(LearnedFile(str(service)).path).read_text())


def test_there_are_samples():
    assert RELEASES


def test_a_gateway_knows_a_listed_replicas_model_capacity_and_watts(
    release, make_nvml, queue, tmp_path, request
):
    make_nvml(A100)
    replica, service = Replica(), tmp_path / "service.toml"
    replica.loaded = False  # So that nothing is learned anew.
    request.addfinalizer(replica.start().die)
    text = (release / "gateways/listed.json").read_text().replace(":8001", f":{replica.port}")
    with running(service, f'[[replica]]\nurl = "{replica.url}"\ndevices = [0]', text) as gateway:
        assert list(gateway.dispatcher.groups.by_model) == ["tiny"]
        (kind,) = (each.kind for each in gateway.dispatcher.endpoints)
    (then,) = json.loads(text)["kinds"].values()
    assert json.loads(msgspec.json.encode(kind.record())) == then
    assert stored_for(service) == json.loads(text)


def test_a_gateway_knows_how_long_a_managed_model_takes_to_start(release, queue, tmp_path):
    service = tmp_path / "service.toml"
    table = '[[managed]]\nmodel = "tiny"\ncommand = "true {port}"'
    with running(service, table) as gateway:
        group = gateway.replicas.models[0].job_group  # It is a digest of the user, host and paths.
    text = (release / "gateways/managed.json").read_text()
    ((old_group, then),) = json.loads(text)["returns"].items()
    with running(service, table, text := text.replace(old_group, group)) as gateway:
        model = gateway.replicas.models[0].model
    assert {"start_s": model.start_s, "wake_s": model.wake_s} == then
    assert stored_for(service) == json.loads(text)


def test_a_member_knows_its_name_and_its_heads_settings(release, tmp_path):
    stored = json.loads(
        shutil.copyfile(release / "member.json", tmp_path / "member.json").read_text()
    )
    node = this_node(Home(str(tmp_path)))
    own = node.settings.of_node(node.name)
    assert (node.name, own.budget_w, node.settings.power.max_slowdown) == ("birch", 900, "5%")
    assert json.loads(msgspec.json.encode(node)) == stored


def test_a_newer_record_of_a_member_is_refused(tmp_path):
    (tmp_path / "member.json").write_text('{"version": 2, "names": ["birch"]}')
    with pytest.raises(WattshedError, match=r"member\.json comes from a newer wattshed"):
        this_node(Home(str(tmp_path)))


@pytest.fixture
def calibration(release, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("wattshed.predict.calibration.default_home", lambda: str(tmp_path))
    return Path(shutil.copyfile(release / "calibration.json", calibration_path()))


def test_a_calibration_gives_the_hosts_speed_and_the_cards_context(calibration):
    from torch import nn

    from wattshed.predict import predict

    small = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)))
    stored = json.loads(calibration.read_text())
    assert json.loads(msgspec.json.encode(read_calibration())) == stored
    calibrated = predict(small, gpus="T4,A100")
    calibration.unlink()
    ratio = calibrated[1].step_s / predict(small, gpus="A100")[0].step_s
    assert ratio == pytest.approx(stored["inference_factor"], rel=0.05)
    assert calibrated[0].memory_bytes == pytest.approx(stored["contexts"]["T4"][0], rel=0.02)


def test_a_newer_calibration_is_refused_untouched(calibration, capsys):
    calibration.write_text(newer := calibration.read_text().replace("tion/1", "tion/99"))
    assert main(["predict", "--calibrate"]) == 1
    assert "newer wattshed" in capsys.readouterr().err
    assert calibration.read_text() == newer
