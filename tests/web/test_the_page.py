"""The page in headless Chromium."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.made_up_lab import Lab
from tests.standin.waiting import eventually
from wattshed.web.routes import Routes
from wattshed.web.server import Server

pytestmark = pytest.mark.filterwarnings("ignore:.*looks impossible")

HOSTILE = "<script>alert(1)</script>"
HOSTILE_OUTPUT = "</pre><img src=x onerror=alert(2)>"
TALKER = f"""
echo 1 4 > "$WATTSHED_PROGRESS_FILE"; echo '{HOSTILE_OUTPUT}'
until [ -e gate ]; do sleep 0.1; done; echo and later
until [ -e last ]; do sleep 0.1; done
"""


def test_a_live_queue_is_shown_and_a_hostile_name_stays_text(nvml, queue, start_web, tab):
    job = queue.sh(TALKER, name=HOSTILE, device="0", expect="2h", deadline="1h")
    queue.gated("last", name="behind", device="0", expect="1h")
    user = queue.until(job, "running")["user"]
    nvml[0].draw_w = 180
    web = start_web(queue)
    tab.open(web.url)
    for part in ("#devices", "#jobs", "#risks", "#plan .late"):
        tab.until(part, f"1 {HOSTILE}")
    tab.until("#totals", "205 W of 500 W")
    tab.until(".card.is-busy", "180 W of 250 W")
    tab.until("#jobs", "25%")
    tab.until("#plan .planned", "2 behind")
    tab.until("#energy", user)
    assert tab.run("document.title") == "1 at risk · 1 running · wattshed"

    tab.click("#jobs .link")
    tab.until("#panel-heading", HOSTILE)
    tab.until("#log", HOSTILE_OUTPUT)
    queue.open()
    tab.until("#log", "and later")
    tab.open(f"{web.url}#job=1")
    tab.until("#log", "and later")
    assert (len(tab.texts("script")), tab.texts("img")) == (2, [])

    papers = set()
    for width, scheme in ((340, "dark"), (800, "light")):
        tab.look(width, scheme=scheme)
        assert not tab.overflows()
        papers.add(tab.run("getComputedStyle(document.body).backgroundColor"))
    assert len(papers) == 2

    queue.run("daemon", "stop")
    tab.until("#banner", "not running")
    assert HOSTILE in tab.texts("#jobs")[0]
    web.stop()
    tab.until("#banner", "The server does not answer")
    again = start_web(queue, web.port)
    tab.arrive(leaving=web.name)
    assert tab.run("location.hash") == "#job=1"
    queue.run("hold", 2)
    tab.until("#jobs", "held")
    eventually(lambda: tab.run("document.querySelector('#banner').hidden"))
    tab.until("#power", "idle cards")

    own = [f"http://{name}:{web.port}/" for name in ("127.0.0.1", web.name, again.name)]
    assert all(url.startswith((*own, "data:")) for url in tab.requests)


# It reads what it can through the browser, at its own address and at the one that it is sent to.
PLANTED = b"""<!doctype html><script>
async function read() {
  const text = (url) => fetch(url + "&" + location.search.slice(1)).then((r) => r.text(), String);
  const page = await text("/?"), name = page.match(/"move_to":"(.+?)"/)[1];
  const log = "/data/log?job=1", there = `http://${name}:${location.port}`;
  window.got = [page, await text(log), await text(there + "/?"), await text(there + log)];
}
</script>"""


class Planter(BaseHTTPRequestHandler):
    timeout = 1

    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n" + PLANTED)


@pytest.mark.parametrize("is_bookmark", [False, True])
def test_a_page_served_on_the_port_while_web_was_stopped_reads_no_job(
    queue, start_web, tab, is_bookmark
):
    queue.finish(queue.sh("echo classified"))
    (web := start_web(queue)).stop()
    url = web.url.replace("127.0.0.1", web.name) if is_bookmark else web.url
    with ThreadingHTTPServer(("127.0.0.1", web.port), Planter) as planter:
        planter.daemon_threads = False  # So that no spare connection of the browser's outlives it.
        threading.Thread(target=planter.serve_forever, daemon=True).start()
        tab.call("Page.navigate", url=url)
        eventually(lambda: tab.run("typeof read == 'function'"))
        planter.shutdown()
    start_web(queue, web.port)
    tab.run("void read()")
    page, *others = eventually(lambda: tab.run("window.got"))
    assert "classified" not in page
    assert others == ["Open / again.\n", *["TypeError: Failed to fetch"] * 2]
    tab.call("Page.navigate", url="about:blank")
    tab.call("Page.navigate", url=f"{url}#job=1")
    tab.arrive(leaving=web.name)
    tab.until("#log", "classified")


def test_a_browser_that_cannot_reach_the_servers_name_is_told_what_to_do(queue, start_web, tab):
    web = start_web(queue)
    tab.call("Network.setBlockedURLs", urls=[f"*{web.name}*"])
    tab.call("Page.navigate", url=web.url)
    tab.until("#banner", f"cannot reach {web.name}:{web.port}")


def test_a_hundred_nodes_and_ten_thousand_jobs_stay_readable(tab):
    lab = Lab()
    with Server(0, Routes(lab.feed, lab.history), "token") as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            tab.open(server.url)
            tab.until("#totals", "10,000")
            tab.until("#risks", f"sweep-{lab.late}")
            tab.until("#jobs", "1 to 25 of 10,800")
            tab.until("#power", "jobs, GPU 160 kW")
            assert tab.texts(".tile b") == [f"gpu{number}" for number in range(1, 101)]
            assert not tab.overflows()

            tab.click(".tile[data-value=gpu7]")
            assert tab.texts(".card .state") == ["unreachable"] * 8
            tab.until("#jobs", "1 to 8 of 8")
            tab.click(".card .link")
            tab.until("#log", "Job 49 is bob's, and so is its log.")
        finally:
            server.shutdown()
