"""From a script's directives to what the queue is asked for. No daemon runs."""

import json
import os

import pytest

from tests.shared_data import shared_path
from wattshed.cli.main import build_parser
from wattshed.config.jobs.drafts import Drafter
from wattshed.model.errors import BadInputError
from wattshed.slurm import grammars
from wattshed.slurm.install import install
from wattshed.slurm.request.draft import draft_job
from wattshed.slurm.request.script import directives_of

GIB = 1 << 30


def draft(*lines):
    given, own = directives_of("\n".join(["#!/bin/sh", *lines]))
    return draft_job(None, {"job-name": "job"} | given, own, ["job.sh"], {})[1]


def resources(job):
    return job["nodes"], job["gpus"], job["cpus"], job.get("mem_bytes"), job.get("time_limit_s")


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("5", 5), ("1:30", 2), ("48:0:00", 2880), ("1-2", 1560), ("1-2:03", 1563), ("0", None)],
)
def test_a_bare_time_is_minutes(text, minutes):
    assert grammars.time_limit_s(text) == (minutes and minutes * 60)


def test_arrays_and_hosts():
    assert grammars.array("0-6:3,1%2") == ([0, 1, 3, 6], 2)
    assert grammars.hosts("g[08-10],a") == ["g08", "g09", "g10", "a"]
    assert grammars.spell_hosts(["g1", "g2", "g4", "a", "h01"]) == "g[1-2,4],a,h01"
    for read, text in [(grammars.array, "0-9999999"), (grammars.hosts, "g[1-999][1-999]")]:
        with pytest.raises(BadInputError):
            read(text)


def test_directives_end_at_the_first_command_and_are_not_expanded():
    job = draft('#SBATCH -J "$A b" --mem 500 # --gres=gpu', "", "true", "#SBATCH -G 2")
    assert (job["name"], resources(job)) == ("$A b", (1, 0, 1, 500 << 20, None))


def test_the_later_of_two_spellings_of_an_option_wins():
    assert draft("#SBATCH --ntasks-per-node=4", "#SBATCH --tasks-per-node=2")["cpus"] == 2


def test_a_type_of_gpu_is_kept_beside_a_plain_count():
    assert draft("#SBATCH --gpus=1 --gres=gpu:v100:1")["gpu_types"] == ["v100"]


def test_slurms_options_win_over_the_queues_own():
    job = draft("#SBATCH --nice=5 --requeue", "#WATTSHED --priority 9", "#WATTSHED --grace 2m")
    assert (job["priority"], job["grace_s"]) == (-5, 120)


def test_a_script_can_give_the_queues_own_options():
    job = draft("#SBATCH -n2 --gpus-per-task=a100:2", "#WATTSHED --expect 2 h", "#WATTSHED --trial")
    assert (job["gpus"], job["gpu_types"], job["expect_s"], job["trial"]) == (
        4,
        ["a100"],
        7200,
        True,
    )


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--licenses=matlab", "--licenses"),
        ("--gres=shard:1", "shard"),
        ("-G1 -C 'a&b'", "--constraint"),
        ("--gpu-freq=low", "--gpu-freq"),
        ("hetjob", "hetjob"),
        ("--gpus=1 --gres=gpu:2", "--gpus and --gres"),
        ("--gpus=a100:1 --gres=gpu:v100:1", "--gpus and --gres"),
        ("--gpus=1 --gres=shard:1", "shard"),
        ("-G2\n#WATTSHED --gpus 1", "#SBATCH line"),
        ("-t9\n#WATTSHED --time 5m", "#SBATCH line"),
        ("--begin=now+99999999weeks", "10 years"),
        ("--tiem=5", '"--time"'),
        ("-J 'open", "line 2"),
    ],
)
def test_what_is_not_built_is_refused_by_name(line, named):
    with pytest.raises(BadInputError, match=named):
        draft(f"#SBATCH {line}")


def test_a_universitys_scripts_get_their_resources():
    (path,) = shared_path("data", "sbatch-options").glob("*.json")
    scripts = json.loads(path.read_text()).values()
    assert [resources(draft(*(f"#SBATCH {k}={v}" for k, v in each))) for each in scripts] == [
        (1, 1, 1, 8 * GIB, 300),
        (2, 2, 16, 32 * GIB, 300),
        (2, 2, 16, 32 * GIB, 60),
        (1, 2, 16, 64 * GIB, 120),
        (1, 1, 4, 16 * GIB, 120),
        (1, 2, 16, 64 * GIB, 300),
    ]


def test_submit_refuses_a_script_whose_directives_it_would_drop(tmp_path):
    (script := tmp_path / "job.sh").write_text("#!/bin/sh\n\n#SBATCH --array=1-3\ntrue\n")
    script.chmod(0o755)
    for command in ([script], ["bash", "-l", script]):
        with pytest.raises(BadInputError, match="Queue it with sbatch"):
            Drafter().draft(command, {})
    assert Drafter().draft(["env", script], {"time": "48:0:00"})[0]["time_limit_s"] == 48 * 3600
    with pytest.raises(BadInputError, match="Write --grid"):
        build_parser("submit").parse_args(["--array=1-3", "true"])


def test_another_slurm_is_neither_replaced_nor_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (real := tmp_path / "squeue").write_text("#!/bin/sh\n")
    real.chmod(0o755)
    for folder in (tmp_path, tmp_path / "other"):
        with pytest.raises(BadInputError, match="is not wattshed's"):
            install(folder)
    assert os.listdir(tmp_path) == ["squeue"]
    real.unlink()
    install(tmp_path)
    install(tmp_path)
    assert len(os.listdir(tmp_path)) == 8
