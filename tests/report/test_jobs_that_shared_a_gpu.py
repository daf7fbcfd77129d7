import csv
import io
import random

import pytest

from tests.browser import open_page
from tests.report.test_statements_of_the_past import COST, HOUR, KWH, entry, history, statement
from wattshed.model.measurements.energy import Energy
from wattshed.report.accounts import DeviceUse, device_seconds
from wattshed.report.history_page import history_page
from wattshed.report.statements import cells_of, csv_of, json_of, remarks_on
from wattshed.simulation.workloads.history import trace_of_history
from wattshed.simulation.workloads.recorded import Period


def sharer(job, first_h, last_h, partners, gained_h, **more):
    more["gained_s"] = None if gained_h is None else gained_h * HOUR
    more["energy"] = Energy(KWH, "apportioned")
    return entry(job, first_h, last_h, 1, shared_with=partners, **more)


ENTRIES = (
    sharer(1, 0, 6, (2, 3), 1.0),
    sharer(2, 1, 3, (1,), 0.5, user="ben"),
    sharer(3, 4, 8, (1,), -0.25, user="ben"),
    entry(4, 8, 10, 0.5),
)


def columns(cells, *headings):
    return [[row[cells.header.index(heading)] for heading in headings] for row in cells.rows]


def test_the_table_has_partners_and_gains_and_counts_the_card_once():
    by_job = statement(history(*ENTRIES))
    assert columns(cells_of(by_job), "ID", "GPU hours", "Shared with", "Hours gained") == [
        ["1", "4.00", "2, 3", "1.00"],
        ["3", "3.00", "1", "-0.25"],
        ["2", "1.00", "1", "0.50"],
        ["4", "2.00", "", ""],
        ["", "1.00", "", ""],
        ["", "3.00", "", ""],
        ["", "14.00", "", "1.25"],
    ]
    assert any("gained are an estimate" in remark for remark in remarks_on(by_job))
    assert columns(cells_of(by_job, most=1), "Job", "Hours gained")[1] == ["3 other jobs", "0.25"]


def test_json_and_csv_have_them_in_every_grouping():
    by_user = statement(history(*ENTRIES), "user")
    assert [(row["name"], row["shared_with"], row["gained_s"]) for row in json_of(by_user)["rows"]][
        :3
    ] == [("ben", [1], 900), ("ada", [2, 3], 3600), ("idle cards", [], None)]
    rows = csv.DictReader(io.StringIO(csv_of(statement(history(*ENTRIES)))))
    assert [(row["shared_with"], row["gained_s"]) for row in rows][:4] == [
        ("2 3", "3600"),
        ("1", "-900"),
        ("1", "1800"),
        ("", ""),
    ]


def test_a_period_takes_its_part_of_the_hours_and_of_the_gain():
    rows = statement(history(*ENTRIES[:2], last_h=2)).rows
    assert {row.id: (row.gpu_s, row.extras.gained_s) for row in rows if row.id} == {
        1: (1.5 * HOUR, pytest.approx(HOUR / 3)),
        2: (0.5 * HOUR, HOUR / 4),
    }


def test_an_unknown_gain_is_not_zero_and_many_partners_are_counted():
    by_job = statement(history(sharer(1, 0, None, tuple(range(2, 12)), None)))
    assert by_job.total.extras.gained_s is None
    assert columns(cells_of(by_job), "Shared with", "Hours gained")[0] == [
        "2, 3, 4 and 7 more",
        "-",
    ]


@pytest.mark.parametrize("seed", range(5))
def test_stays_add_up_to_the_time_that_their_devices_were_held(seed):
    chance = random.Random(seed)
    uses = [
        DeviceUse(chance.sample("abc", chance.randint(1, 2)), start, start + chance.randint(-1, 9))
        for start in chance.choices(range(50), k=20)
    ]
    held = {(d, second) for s in uses for d in s.devices for second in range(s.start_s, s.end_s)}
    assert sum(device_seconds(uses)) == pytest.approx(len(held))


def test_the_page_shows_every_partner(tmp_path):
    (tmp_path / "r.html").write_text(history_page(history(*ENTRIES), "job", COST))
    seen = open_page(tmp_path / "r.html", width=420)
    assert "GPU time gained by sharing, estimated" in seen["text"]
    assert "one above the other" in seen["text"]
    hovers = {hover[0]: hover for hover in seen["hovers"]}
    assert "shared with 2, 3, gained 1h of GPU time (estimated)" in hovers["1"]
    assert "shared with 1, lost 15m of GPU time (estimated)" in hovers["3"]
    assert "shared" not in hovers["4"]


def test_a_replay_has_each_jobs_time_alone_and_its_joules():
    trace = trace_of_history(history(*ENTRIES), Period())
    assert [job.work / HOUR for job in trace.jobs] == [5, 1.5, 2.75, 2]
    joules = [job.work * trace.profiles[job.profile]["A100"][0].power_w for job in trace.jobs]
    assert joules == pytest.approx([KWH, KWH, KWH, KWH / 2])
    assert any("time alone: 3 jobs" in sentence for sentence in trace.assumptions)
