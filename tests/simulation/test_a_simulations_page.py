import base64
import csv
import io
import re

import pytest
from msgspec.structs import replace

from tests.browser import open_page
from wattshed.config.settings import Cost
from wattshed.model.profile import Point
from wattshed.model.workload import (
    FORMAT,
    Simulated,
    Stretch,
    Summary,
    Workload,
    WorkloadDevice,
    WorkloadJob,
)
from wattshed.simulation.page import simulation_page

HOUR, KWH = 3600.0, 3.6e6
HOSTILE = "</svg><script>alert(1)</script> $\\bad{$"
PROFILES = {"p": {"A100": (Point(1.0, 400, 400), Point(0.5, 200, 200))}}
WORKLOAD = Workload(
    FORMAT,
    tuple(WorkloadDevice(f"a/{n}", "a", "A100", idle_w=50) for n in range(2)),
    PROFILES,
    (
        WorkloadJob("wide", "p", 2 * HOUR, gpus=2, deadline_s=4 * HOUR, user="ada"),
        WorkloadJob(HOSTILE, "p", HOUR, deadline_s=3 * HOUR, user="ben"),
    ),
    horizon_s=5 * HOUR,
)
# 1.6 kWh, 0.4 kWh, and three idle hours at 50 W.
RESULT = Simulated(
    "wattshed",
    Summary(1, 2, HOUR, 3.5 * HOUR, 3 * HOUR, 4 * HOUR, 2.15 * KWH, 0.0),
    (
        Stretch("wide", ("a/0", "a/1"), 0, HOUR, 400, 1, 400),
        Stretch("wide", ("a/0", "a/1"), HOUR, 3 * HOUR, 200, 1, 200),
        Stretch(HOSTILE, ("a/0",), 3 * HOUR, 4 * HOUR, 400, 1, 400),
    ),
)


def carried_rows(text, by):
    encoded = re.search(rf'energy-by-{by}.csv" href="[^,]*,([^"]*)"', text)[1]
    return list(csv.DictReader(io.StringIO(base64.b64decode(encoded).decode())))


def test_the_page_shows_the_schedule_the_policies_and_the_bill(tmp_path):
    fifo = Simulated("fifo", replace(RESULT.summary, energy_j=4.3 * KWH, missed=2), RESULT.runs)
    (tmp_path / "r.html").write_text(
        simulation_page(WORKLOAD, [RESULT, fifo], [HOSTILE], Cost(2, "EUR", 0.5))
    )
    seen = open_page(tmp_path / "r.html", width=420)
    assert seen["charts"] == 3
    for words in ("is simulated", "2.15 kWh against fifo's 4.30", "not wall power", HOSTILE):
        assert words in seen["text"]
    assert ["ada", "1", "6.00", "1.600", "3.200", "0.800", "simulated"] in seen["rows"]
    assert ["idle cards", "", "3.00", "0.150", "0.300", "0.075", "simulated"] in seen["rows"]
    assert ["total", "2", "10.00", "2.150", "4.300", "1.075", "simulated"] in seen["rows"]
    # Three bars and two deadlines.
    assert len(seen["hovers"]) == 5
    assert "limit down to 200 W" in seen["hovers"][0]
    assert any(each.startswith(HOSTILE) and each.endswith("1h late") for each in seen["hovers"])


def test_without_power_data_no_energy_is_shown(tmp_path):
    runs = tuple(replace(run, power_w=None) for run in RESULT.runs)
    result = Simulated("edf", replace(RESULT.summary, energy_j=None), runs)
    (tmp_path / "r.html").write_text(
        simulation_page(WORKLOAD, [result, result], [], Cost(2, "EUR"))
    )
    text = (tmp_path / "r.html").read_text()
    assert "There is no power data" in text
    assert {row["energy_j"] for row in carried_rows(text, "job")} == {""}


def test_a_large_schedule_is_one_picture_and_its_csv_is_whole(tmp_path):
    devices = tuple(WorkloadDevice(f"{n // 4}/{n % 4}", f"{n // 4}", "A100", 50) for n in range(80))
    jobs = tuple(WorkloadJob(f"j{n}", "p", HOUR) for n in range(4000))
    runs = tuple(
        Stretch(
            job.name, (devices[n % 80].name,), n // 80 * HOUR, (n // 80 + 1) * HOUR, 400, 1, 400
        )
        for n, job in enumerate(jobs)
    )
    result = Simulated("fifo", Summary(0, 0, 0, HOUR, HOUR, 50 * HOUR, 1600 * KWH, 0), runs)
    workload = Workload(FORMAT, devices, PROFILES, jobs)
    (tmp_path / "r.html").write_text(simulation_page(workload, [result], [], Cost()))
    text = (tmp_path / "r.html").read_text()
    assert text.count("<image") == 2  # Wide and narrow.
    assert text.count("<") < 10_000
    rows = carried_rows(text, "job")
    assert len(rows) == 4001
    assert sum(float(row["energy_kwh"]) for row in rows) == pytest.approx(1600)


def test_jobs_that_share_a_device_do_not_hide_each_other(tmp_path):
    runs = tuple(Stretch(job.name, ("a/0",), 0, HOUR, None, 1, None) for job in WORKLOAD.jobs)
    result = Simulated("wattshed", replace(RESULT.summary, energy_j=None), runs)
    (tmp_path / "r.html").write_text(simulation_page(WORKLOAD, [result], [], Cost()))
    text = (tmp_path / "r.html").read_text()
    tops = re.findall(r'</title>\s*<path d="M [\d.]+ ([\d.]+)', text)[:2]
    assert len(set(tops)) == 2


def test_runs_that_overlap_share_the_cards_hours_and_a_gap_is_a_pause(tmp_path):
    jobs = tuple(WorkloadJob(name, "p", HOUR) for name in ("first", "second"))
    runs = tuple(
        Stretch(name, ("a/0",), start_h * HOUR, end_h * HOUR, 400, 1, None)
        for name, start_h, end_h in (("first", 0, 3), ("second", 1, 2), ("second", 3, 4))
    )
    result = Simulated("wattshed", replace(RESULT.summary, energy_j=None), runs)
    (tmp_path / "r.html").write_text(
        simulation_page(replace(WORKLOAD, jobs=jobs), [result], [], Cost())
    )
    rows = carried_rows((tmp_path / "r.html").read_text(), "job")
    hours = {row["name"]: float(row["gpu_s"]) / HOUR for row in rows}
    assert hours == {"first": 2.5, "second": 1.5, "idle cards": 6}
    first, second = open_page(tmp_path / "r.html")["hovers"]
    assert "shared with second" in first
    assert "paused" not in first
    for words in ("ran 2h from", "shared with first", "paused for 1h"):
        assert words in second
