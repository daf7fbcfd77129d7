"""The pages of `simulate`, `report` and `power sweep` in Chromium, on a phone and on desks."""

import pytest
from msgspec.structs import replace

from tests.browser import Tab
from tests.report.test_statements_of_the_past import COST, HOUR, KWH, T0, entry, history
from tests.simulation import test_a_simulations_page as simulated
from tests.standin.waiting import eventually
from tests.sweep.test_results_of_a_sweep import results_of
from wattshed.model.workload import Simulated
from wattshed.report.history_page import history_page
from wattshed.simulation.comparison import Purchase, Scene
from wattshed.simulation.page import simulation_page
from wattshed.sweep.html_report import render_report

LONG = "pretrain_a_transformer_with_a_very_long_name_and_no_spaces.py[lr=1e-4,seed=7]"
EVERY_COLUMN = dict.fromkeys(("gained_s", "saved_j", "could_save_j", "idle_gpu_s", "idle_j"), 900.0)
EVERY_COLUMN["shared_with"] = (1,)
# What is too small, off the screen, cut off by its chart, or too faint.
FAULTS = """(() => {
  document.querySelectorAll("details").forEach((each) => (each.open = true));
  const faults = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const paper = getComputedStyle(document.body).backgroundColor;
  const light = (colour) => colour.match(/[0-9.]+/g).slice(0, 3).reduce((a, b) => a + +b, 0) / 3;
  while (texts.nextNode()) {
    const holder = texts.currentNode.parentElement, words = texts.currentNode.data.trim();
    const box = holder.getBoundingClientRect(), style = getComputedStyle(holder);
    if (!words || !box.width) continue;
    const svg = holder.ownerSVGElement, matrix = svg ? holder.getScreenCTM() : {a: 1, b: 0};
    const frame = (svg ?? document.documentElement).getBoundingClientRect();
    if (parseFloat(style.fontSize) * Math.hypot(matrix.a, matrix.b) < 11)
      faults.push(`small: ${words}`);
    if (box.left < frame.left - 1 || box.right > Math.min(frame.right, innerWidth) + 1)
      faults.push(`cut off: ${words}`);
    const ink = svg ? style.fill : style.color, isOnBar = svg && ink == "rgb(255, 255, 255)";
    if (!isOnBar && !holder.style.color && Math.abs(light(ink) - light(paper)) < 100)
      faults.push(`faint: ${words}`);
  }
  return faults;
})()"""
A_TABLE_SCROLLS = """[...document.querySelectorAll(".table")].some(
  (each) => each.scrollWidth > each.clientWidth + 1)"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    past = history(
        replace(entry(1, 0, 5, 2, group="sweep", deadline_s=T0 + 4 * HOUR), name=LONG),
        replace(entry(2, 5, 9, 1, group="sweep", user="ben"), **EVERY_COLUMN),
    )
    (folder / "report.html").write_text(history_page(past, "job", COST))
    curve = {250: (100, 1000), 200: (103, 830), 150: (130, 800)}
    (folder / "sweep.html").write_text(render_report(results_of(curve)))
    today, ours = simulated.WORKLOAD, simulated.RESULT
    more = replace(today, devices=(*today.devices, replace(today.devices[0], name="b/0")))
    edf = Simulated("edf", replace(ours.summary, missed=0, energy_j=3 * KWH), ours.runs)
    after = replace(ours, summary=replace(ours.summary, energy_j=2.4 * KWH))
    purchase = Purchase(Scene(today, ours), Scene(more, after), COST)
    (folder / "simulate.html").write_text(
        simulation_page(more, [after, edf], [], COST, purchase=purchase)
    )
    with Tab(folder / "browser") as tab:

        def show(name):
            address = (folder / f"{name}.html").as_uri()
            tab.look(390)
            tab.call("Page.navigate", url=address)
            is_loaded = f"location.href == {address!r} && document.readyState == 'complete'"
            eventually(lambda: tab.run(is_loaded))
            return tab

        yield show
        assert tab.mishaps == []


def shown(tab, selector):
    chosen = f"[...document.querySelectorAll({selector!r})]"
    return tab.run(f"{chosen}.filter((e) => e.checkVisibility()).map((e) => e.textContent)")


@pytest.mark.parametrize(("name", "charts"), [("simulate", 3), ("report", 2), ("sweep", 2)])
def test_all_text_is_readable_and_on_the_screen(name, charts, pages):
    tab = pages(name)
    for width in (390, 1024, 1280):
        for scheme in ("light", "dark"):
            tab.look(width, scheme=scheme)
            assert tab.run(FAULTS) == [], (width, scheme)
            assert len(shown(tab, "figure > svg")) == charts
            assert not tab.run(A_TABLE_SCROLLS), width


def test_a_long_name_keeps_its_end_and_each_figure_its_heading_on_a_phone(pages):
    tab = pages("report")
    assert any(name.endswith("[lr=1e-4,seed=7]") for name in shown(tab, "td.name"))
    heading = "getComputedStyle(document.querySelector('[data-heading=kWh]'), '::before').content"
    assert tab.run(heading) == '"kWh"'


def test_a_tap_on_a_bar_shows_its_details(pages):
    tab = pages("report")
    assert shown(tab, "li[id]") == []
    tab.run("(bar = document.querySelector('.narrow .hover')).scrollIntoView({block: 'center'})")
    box = tab.run("bar.getBoundingClientRect().toJSON()")
    place = {"x": box["x"] + 5, "y": box["y"] + 5, "button": "left", "clickCount": 1}
    for event in ("mousePressed", "mouseReleased"):
        tab.call("Input.dispatchMouseEvent", type=event, **place)
    eventually(lambda: shown(tab, ":target"))
    (line,) = shown(tab, ":target")
    for words in (LONG, "ran 5h", "GPU 7.2", "1h late"):
        assert words in line


def test_two_users_groups_of_one_name_are_two_rows(pages):
    rows = pages("report").texts("tr")
    assert [row[:9] for row in rows if row.startswith("sweep")] == ["sweepada1", "sweepben1"]


def test_the_best_policy_is_named_and_today_stands_beside_more_cards(pages):
    tab = pages("simulate")
    assert "Best in this simulation: edf, by the fewest missed" in shown(tab, ".callout")[0]
    assert shown(tab, "th") == ["Simulated", "Today", "With 1 more GPU", "Change"]
    assert "GPU energy in 5h, kWh2.152.40+0.250" in shown(tab, "tr")


def test_a_sweeps_page_marks_the_recommended_point_and_its_bound(pages):
    tab = pages("sweep")
    for keys in shown(tab, ".keys"):
        assert "recommended" in keys
        assert "bound: 10% more time than 250 W" in keys
    assert [row[:5] for row in tab.texts("tr") if "recommended" in row] == ["200 W"]
    count = "document.querySelectorAll('.narrow {}').length".format
    # A star in each of four panels, and the bound in the two that have time on an axis.
    assert tab.run(count('use[style*="stroke: currentColor"][style*="fill: #"]')) == 4
    assert tab.run(count('[style*="dasharray"]')) == 2
