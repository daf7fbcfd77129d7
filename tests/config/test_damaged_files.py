"""Slips, other editors and damage: each gives a result, or a message that names the cause."""

import json
from datetime import datetime
from itertools import product
from random import Random

import msgspec
import pytest

from wattshed.config.jobs.drafts import Drafter
from wattshed.config.jobs.jobs_file import read_jobs_file
from wattshed.config.profile_file import read_profile
from wattshed.config.settings import read_settings
from wattshed.model.deadlines import parse_past_time
from wattshed.model.errors import BadInputError
from wattshed.model.jobs.spec import JobSpec
from wattshed.predict.occupancy.recordings import summarise_recording
from wattshed.serve.load.trace import read_trace
from wattshed.simulation.workloads import read_workload

JOBS = """[defaults]
deadline = 18:00:00
env = { A = "1", B = 2 }
directory = "~"
[[job]]
name = "s{lr}"
command = "true --lr {lr} 'a b'"
grid = { lr = ["1e-3", 0.1, true] }
gres = "gpu:a100:2"
expect = "1.5h"
retries = 2
progress = '(\\d+)'
"""
SETTINGS = """goal = "time"
cpu_slots = 8
[cost]
per_kwh = 0.30
[node.gpu1]
memory = "200G"
exclude_devices = [0]
"""
PROFILE = """{"format": "wattshed-profile/1",
 "profile": {"work": 10, "curves": {"A100": {"points": [{"speed": 2.5, "power_w": 100}]}}}}"""
SACCT = """JobID|Submit|Start|Elapsed|AllocTRES
1|2027-01-01T00:00:00|2027-01-01T01:00:00|1-02:00:00|gres/gpu:a100=4,node=2
2_[1-3]|1800000000|1800000001|01:00|gres/gpu=1
"""
NSIGHT = """ID,Kernel Name,Metric Name,Metric Unit,Metric Value
0,gemm,Achieved Occupancy,%,50.5
0,gemm,Duration,usecond,"1,200.5"
"""
TRACE = """{"deviceProperties": [{"id": 0, "computeMajor": 8, "computeMinor": 0, "numSms": 108}],
 "traceEvents": [{"cat": "kernel", "name": "gemm", "dur": 5,
  "args": {"grid": [10], "block": [256], "registers per thread": 32}}]}"""
SPLINTERS = (
    *("", "0", "-", ".", ",", '"', "\n", "\0", "\\u0000", "\\ud800", "\xa0", "²", "٣", "[", "{"),
    *("9" * 25, "0x" + "f" * 4000, "1e-320", "1e99", "nan", "null", "0001-01-01", "9999"),
)


def specs_in(path):
    """As the daemon would take them."""
    drafts = [draft for _, drafts in read_jobs_file(path, Drafter()) for draft in drafts]
    return msgspec.convert(drafts, list[JobSpec])


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr("wattshed.config.jobs.drafts.git_state", lambda *given: None)

    def read(reader, text):
        (tmp_path / "file").write_bytes(text if isinstance(text, bytes) else text.encode())
        return reader(str(tmp_path / "file"))

    return read


CLEAN = {
    "jobs": (specs_in, JOBS),
    "settings": (read_settings, SETTINGS),
    "profile": (read_profile, PROFILE),
    "sacct": (read_workload, SACCT),
    "nsight": (summarise_recording, NSIGHT),
    "trace": (summarise_recording, TRACE),
}


@pytest.mark.parametrize("kind", CLEAN)
def test_a_damaged_file_is_read_or_refused_by_name(read, tmp_path, kind):
    (reader, clean), chance, outcomes = CLEAN[kind], Random(kind), set()
    for _ in range(400):
        at = chance.randrange(len(clean))
        damaged = clean[:at] + chance.choice(SPLINTERS) + clean[at + chance.randrange(4) :]
        try:
            outcomes.add(
                bool(json.dumps(msgspec.to_builtins(read(reader, damaged)), allow_nan=False))
            )
        except BadInputError as error:
            assert str(error).startswith(str(tmp_path)), damaged
            outcomes.add(False)
    assert outcomes == {True, False}


@pytest.mark.parametrize("kind", ["jobs", "settings", "profile", "trace"])
@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 2)])
def test_toml_or_json_that_is_not_utf_8_is_refused_with_its_line(read, kind, encoding, line):
    reader, clean = CLEAN[kind]
    with pytest.raises(BadInputError, match=f"line {line} is not UTF-8.*Save the file as UTF-8"):
        read(reader, f"\n{clean.strip()[0]}é{clean.strip()[1:]}".encode(encoding))


@pytest.mark.parametrize(
    ("kind", "encoding"),
    [*product(CLEAN, ["utf-8-sig"]), *product(["sacct", "nsight"], ["utf-16", "cp1252"])],
)
def test_a_file_from_windows_reads_like_a_clean_one(read, kind, encoding):
    reader, clean = CLEAN[kind]
    clean = clean.replace("gemm", "réduire").replace("18:00:00", "2030-01-15")
    clean = clean.replace("2030", str(2 + datetime.now().year))
    assert read(reader, f"\n{clean}\n\n".replace("\n", "\r\n").encode(encoding)) == read(
        reader, clean
    )


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("settings", '"time"', '"Time "'),
        ("settings", "= 8", '= "8"'),
        ("profile", "2.5", '"2.5"'),
        ("nsight", "Achieved Occupancy", "ACHIEVED\xa0OCCUPANCY"),
        ("trace", "108", "108.0"),
    ],
)
def test_another_spelling_means_the_same(read, kind, old, new):
    reader, clean = CLEAN[kind]
    assert read(reader, clean.replace(old, new)) == read(reader, clean)


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("settings", "0.30", "0,30", "line 4.*decimal point and no commas: 0.30"),
        ("settings", "goal = ", "goal =\xa0", "invisible character U\\+00A0"),
        ("settings", "goal", "Our lab\ngoal", '"Our lab" is not key = value'),
        ("settings", "cpu_slots = 8", "share = True", "Write share = true"),
        ("settings", "[cost]", "[Cost]", 'Did you mean "cost"'),
        ("settings", "[0]", "[0]\nshare = true", "belongs above the first"),
        ("settings", "cpu_slots", "per_kwh", r"belongs under \[cost\]"),
        ("settings", "= 8", "= 0x" + "f" * 4000, "does not fit 64 bits"),
        ("settings", "goal", "a." * 100_000 + "goal", "nested too deeply"),
        ("jobs", '"~"', '"C:\\data"', "backslashes in single quotes"),
        ("jobs", '"~"', '"~a\\u0000"', "directory: .* holds a NUL"),
        ("jobs", '"~"', '"~zoë"', "is not a directory"),
        ("jobs", "retries = 2", 'output = "~zoë/log"', "output: the folder .* does not exist"),
        ("jobs", "retries = 2", 'profile = "\\u0000"', "profile: .* holds a NUL"),
        ("jobs", "retries = 2", "retries = 1001", "between 0 and 1,000"),
        (
            "jobs",
            '["1e-3", 0.1, true] }',
            f'{[*range(2000)]} }}\non_end = "{"#" * 10**5}"',
            "128 MiB",
        ),
        ("profile", "2.5", "NaN", 'line 2, column 67 is not valid JSON.* at "NaN'),
        ("profile", "2.5", "1e-320", "speed"),
        ("profile", "}}}}", "", "Is it cut off"),
        ("trace", '{"dev', '// run 3\n{"dev', 'line 1, column 1 .* at "// run 3"'),
        ("sacct", "2027-01-01T01", "2072-01-01T01", "row 2.*Start is more than 10 years"),
        (
            "sacct",
            "[1-3]|1800000000|1800000001|01:00|gres/gpu=1",
            "[1-999999]|1800000000|1800000001|01:00|gres/gpu=9000,node=9000",
            "more than the limit",
        ),
    ],
    ids=range(22),
)
def test_a_slip_is_named(read, kind, old, new, message):
    reader, clean = CLEAN[kind]
    with pytest.raises(BadInputError, match=message):
        read(reader, clean.replace(old, new))


def test_what_a_spreadsheet_made_of_dates_and_ids_is_pointed_out(read):
    table = "name,arrival,A100\na,46402.375,60\nb,46403.5,60"
    with pytest.raises(BadInputError, match=r'"46402\.375" may be a spreadsheet.s number'):
        read(read_workload, table)
    for old, new in [("arrival", "arrival_s"), ("46403.5", "0")]:
        assert read(read_workload, table.replace(old, new))[0].jobs
    with pytest.raises(BadInputError, match="may be a spreadsheet's number for a date"):
        read(read_trace, "timestamp\n46402.375\n46402.5")
    assert read(read_trace, "time_s\n46402.375\n46402.5").times_s == [0, 0.125]
    with pytest.raises(BadInputError, match="Every JobID is that of a step"):
        read(read_workload, "JobID,Submit,Elapsed\n12.0,2027-01-01T00:00:00,01:00")


def test_a_past_time_that_could_not_be_shown_is_refused():
    with pytest.raises(BadInputError, match="more than 200 years"):
        parse_past_time("0001-01-01 00:00+14:00", 1.8e9)
