"""The live page of a busy queue, as people use it: on a phone, a small laptop and a larger one."""

import json
import shlex
from itertools import product

import pytest

from tests.standin.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*(looks impossible|will probably miss|at risk)")

LONG = "resnet50-imagenet-cosine-schedule-with-warmup-and-label-smoothing"
ERROR = "KeyError: 'the learning rate is missing from the configuration of this run'"
TRAINER = """i=0; until [ -e last ]; do i=$((i + 1))
echo "step $i/9000 loss $((9000 - i)).5"; echo "val acc 0.$((100 + i))"; sleep 0.2; done"""
TOO_SMALL = """[...document.querySelectorAll("body *")].filter((e) => e.checkVisibility()
  && parseFloat(getComputedStyle(e).fontSize) < 11).map((e) => e.outerHTML)"""
# The text of those that can be read whole.
LEGIBLE = """[...document.querySelectorAll(%s)].filter((e) => e.checkVisibility()
  && e.scrollWidth <= e.clientWidth + 1 && e.getBoundingClientRect().right <= innerWidth)
  .map((e) => e.textContent).join("|")"""
SPILLS = "((e) => e.scrollWidth > e.clientWidth + 1)(document.querySelector('#jobs'))"
LOG_GAP = "((e) => e.scrollHeight - e.scrollTop - e.clientHeight)(document.querySelector('#log'))"


def fill(queue):
    """Job 1 failed, 2 to 13 are a sweep, and 500 wait behind those that are returned."""
    client = queue.client
    queue.configure('[idle]\nafter = "1s"\n')
    queue.sh(f'echo "Traceback (most recent call last):"; echo "{ERROR}"; exit 1', name="night")
    script = "echo loss {lr} val acc 0.9$((7 * {seed} % 10))"
    grid = {"lr": [0.1, 0.01, 0.001], "seed": range(4)}
    client.submit_grid(["sh", "-c", script], grid, name=LONG, group="tuning", gpus=0)
    client.wait(timeout=200)
    ids = {
        "trainer": queue.sh(TRAINER, name="trainer", device="0", expect="30m"),
        "idle": queue.sh("exec sleep 1000", name="notebook", device="1"),
        "suspended": queue.gated(name="parked", gpus=0),
    }
    queue.until(ids["suspended"], "running")
    client.hold(ids["suspended"])
    client.submit_grid(["echo", "{i}"], {"i": range(500)}, name="big", device="0", expect="10m")
    ids["next"] = queue.sh(
        "true", name="urgent", device="0", priority=9, expect="10m", deadline="9h"
    )
    client.hold(held := queue.sh("true", name="held", begin="1m", expect="3h", deadline="2h"))
    client.cancel(cancelled := queue.sh("true", name="called-off", begin="1h", deadline="5h"))
    queue.run("reserve", "course", "--device", 1, "--from", "1h", "--until", "3h", "--force")
    return ids | {"held": held, "cancelled": cancelled}


def enter(tab, field, text):
    tab.run(f"""{{ const e = document.querySelector('#{field}'); e.value = {text!r};
        e.dispatchEvent(new Event('input')) }}""")


def at_every_size(tab, expected):
    """`expected` has the words that must be legible, by selector."""
    for width, scheme in product((390, 1024, 1280), ("light", "dark")):
        tab.look(width, scheme=scheme)
        for selector, words in expected.items():
            script = LEGIBLE % json.dumps(selector)
            eventually(lambda script=script, words=words: words in tab.run(script))
        assert (tab.overflows(), tab.run(SPILLS), tab.run(TOO_SMALL)) == (False, False, [])


def test_a_busy_queue_answers_what_people_open_it_for(nvml, queue, start_web, tab):
    nvml[0].draw_w = 180
    ids = fill(queue)
    web = start_web(queue)
    tab.open(web.url)
    at_every_size(
        tab,
        {
            "#risks li": f"{ids['held']} held",
            "#idle li": "notebook",
            "#suspended li": f"wattshed release {ids['suspended']}",
            "#reservations li": "gpu1",
            "#jobs tr:nth-child(4) td.name": f"{ids['next']} urgent",
            "#jobs tr:nth-child(4) td.ends": ":",
            "#jobs td.where": "gpu0",
            "#groups td": "12 done",
        },
    )
    for check in (finding_jobs, reading_panels, following_a_log, keeping_the_focus):
        check(tab, queue, ids)
        tab.look(1280)
        tab.open(web.url)

    # What a chart showed is still there when the job has ended and the daemon has been replaced.
    queue.open("last")
    queue.finish(ids["trainer"])
    queue.run("daemon", "stop")
    assert queue.client._connection.ask("trace", jobs=[str(ids["trainer"])])["metrics"]["loss"]


def test_odd_values_stay_text_and_a_pruned_jobs_panel_says_so(queue, start_web, tab):
    queue.client.submit_grid(["echo", "{constructor}"], {"constructor": ["\u202eab"]}, group="g")
    queue.sh("true")
    queue.client.wait(timeout=200)
    tab.open(start_web(queue).url + "#group=1-2")
    tab.until("#details", "u202eab")
    assert tab.texts("#details td.value") == ["\\u202eab", ""]
    assert tab.run("getComputedStyle(document.querySelector('td.value')).whiteSpace") == "nowrap"
    queue.run("prune", "--older-than", "0s")
    tab.until("#details", "There is no job")


def finding_jobs(tab, queue, ids):
    tab.until("#jobs", "1 to 25 of 519")
    tab.click("[data-key=Next]")
    tab.until("#jobs", "26 to 50 of 519")
    tab.click("#kinds [data-value=failed]")
    at_every_size(tab, {"#jobs td.note": ERROR})
    tab.run("history.back()")
    tab.until("#jobs", "26 to 50 of 519")

    enter(tab, "search", "BIG i=499 waiting")
    tab.until("#jobs", "1 to 1 of 1")
    enter(tab, "search", "tuning done")
    tab.until("#jobs", "1 to 12 of 12")
    tab.open(tab.run("location.href"))
    assert tab.run("document.querySelector('#search').value") == "tuning done"
    at_every_size(tab, {"#jobs td.name": f"{LONG}[lr=0.001,seed=3]"})
    enter(tab, "search", "called-off")
    tab.until("#jobs", "1 to 1 of 1")
    assert "missed" not in tab.texts("#jobs")[0]


def reading_panels(tab, queue, ids):
    tab.until("#groups", "tuning")
    tab.click("#groups [data-value=tuning]")
    at_every_size(tab, {"#details p": "By val_acc, highest first", "#details th": "val_acc"})
    assert "0.97" in tab.texts("#details tbody tr")[0]
    tab.click("#details [data-value=loss]")
    tab.until("#details p", "By loss, lowest first")
    tab.click("#details tbody .link")
    tab.until("#details", "lr 0.001")
    tab.run("history.back()")
    tab.until("#panel-heading", "Results of tuning")

    tab.run("location.hash = 'job=1'")
    at_every_size(tab, {"#details dd": ERROR})
    assert shlex.split(tab.texts(".command")[0]) == queue.show(1)["command"]
    tab.run(f"location.hash = 'job={ids['next']}'")
    for words in (
        "waiting for 1 GPU",
        f"Behind{ids['trainer']}",
        "Should start",
        "% chance",
        f"In its way{ids['trainer']}it is not --restartable",
        "Not open to it",
    ):
        tab.until("#details", words)
    tab.run(f"location.hash = 'job={ids['held']}'")
    tab.until("#details", "unknown: it is held")
    assert "at risk: at least" in queue.run("explain", ids["held"]).stdout


def following_a_log(tab, queue, ids):
    tab.run(f"location.hash = 'job={ids['trainer']}'")
    for chart in ("Power", "GPU utilisation", "loss", "val_acc"):
        tab.until("figcaption", chart)
    assert shlex.split(tab.texts(".command")[0]) == ["sh", "-c", TRAINER]
    at_every_size(tab, {"#details dd": "9 times in 10", "figcaption": "100%"})
    eventually(lambda: len(tab.texts("#log")[0].splitlines()) > 40)
    tab.look(1280, height=400)
    before = tab.texts("#log")
    eventually(lambda: tab.texts("#log") != before and tab.run(LOG_GAP) < 8)
    assert tab.texts("#following") == ["Following"]
    tab.run("document.querySelector('#log').scrollTop = 0")
    tab.until("#following", "Paused")
    tab.click("#following button")
    assert tab.run(LOG_GAP) < 8


def keeping_the_focus(tab, queue, ids):
    tab.until("#jobs", "urgent")
    tab.run("document.querySelector('#jobs tr:nth-child(3) .link').focus()")
    focused = tab.run("document.activeElement.textContent")
    queue.client.cancel(ids["idle"], force=True)
    tab.until("#jobs tr:nth-child(2) .link", focused)
    assert tab.run("document.activeElement.textContent") == focused
    tab.run("document.activeElement.click()")
    tab.until("#panel-heading", focused)
    tab.click("#panel-heading button")
    assert tab.run("document.activeElement.textContent") == focused
