"""Headless Chromium. `open_page` says what a report shows, and `Tab` drives a live page."""

import base64
import html
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.standin.waiting import eventually

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
# A report allows no script, so a page around it does the looking.
_HARNESS = """<!doctype html><meta charset="utf-8"><pre></pre>
<script>
function look(frame) {
  const page = frame.contentDocument, all = (what) => [...page.querySelectorAll(what)];
  document.querySelector("pre").textContent = JSON.stringify({
    text: page.body.innerText,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    charts: all("figure > svg").filter((svg) => svg.getBBox().width > 100).length,
    hovers: all(".hover").filter((g) => g.getBBox().width > 0).map((g) => g.firstChild.textContent),
    rows: all("tr").map((row) => [...row.cells].map((cell) => cell.textContent)),
    scripts: all("script").length,
    fetched: frame.contentWindow.performance.getEntriesByType("resource").map((each) => each.name),
  });
}
</script>
<iframe src="PAGE" width="WIDTH" height="900" onload="look(this)"></iframe>
"""


def _command(profile):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("needs chromium on PATH")
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    return [browser, *_FLAGS.split(), f"--user-data-dir={profile}", *as_root]


def open_page(path, width=1100):
    command = _command(path.with_name("browser"))
    command += ["--allow-file-access-from-files", "--enable-logging=stderr", "--dump-dom"]
    harness = path.with_name("harness.html")
    harness.write_text(_HARNESS.replace("PAGE", path.as_uri()).replace("WIDTH", str(width)))
    result = subprocess.run(
        [*command, harness.as_uri()], capture_output=True, text=True, timeout=250, check=True
    )
    assert "CONSOLE" not in result.stderr, result.stderr
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", result.stdout, re.DOTALL)[1]))
    assert (seen["scripts"], seen["fetched"], seen["overflows"]) == (0, [], False)
    return seen


class Tab:
    """A browser with one tab, driven through the DevTools protocol on a pipe.

    `requests` has each address that the page asked for. `mishaps` has each dialog, uncaught error
    and breach of the page's policy.
    """

    def __init__(self, profile):
        flags = ["--remote-debugging-pipe", "--hide-scrollbars", "--no-proxy-server"]
        # Chromium reads commands from descriptor 3, and answers on 4.
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", *_command(profile), *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.requests, self.mishaps = [], []
        self._unread, self._sent, self._session = b"", 0, {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def call(self, method, **parameters):
        wanted = self._send(method, parameters)
        while (message := self._receive()).get("id") != wanted:
            self._notice(message.get("method"), message.get("params"))
        assert "error" not in message, message
        return message["result"]

    def open(self, url):
        self.call("Page.navigate", url="about:blank")
        self.call("Page.navigate", url=url)
        self.arrive()

    def arrive(self, leaving=""):
        """Wait for the live page under its server's name, which is not the one it is leaving."""

        def name():
            with suppress(AssertionError):  # A question is dropped if the page moves meanwhile.
                return self.run("document.readyState == 'complete' && location.hostname")

        eventually(lambda: (found := name() or "").endswith(".localhost") and found != leaving)

    def look(self, width, height=900, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def run(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.run(f"[...document.querySelectorAll({selector!r})].map((e) => e.textContent)")

    def until(self, selector, words):
        """Wait for these words in one of the elements."""
        eventually(lambda: any(words in text for text in self.texts(selector)))

    def click(self, selector):
        self.run(f"document.querySelector({selector!r}).click()")

    def overflows(self):
        return self.run("document.documentElement.scrollWidth > innerWidth")

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def _send(self, method, parameters):
        self._sent += 1
        message = {"id": self._sent, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        return self._sent

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1(1 << 20)
            assert more, "the browser has gone"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def _notice(self, event, details):
        if event == "Network.requestWillBeSent":
            self.requests.append(details["request"]["url"])
        elif event == "Page.javascriptDialogOpening":
            self.mishaps.append(details)
            self._send("Page.handleJavaScriptDialog", {"accept": True})
        elif event == "Runtime.exceptionThrown" or (
            event == "Log.entryAdded" and details["entry"]["source"] == "security"
        ):
            self.mishaps.append(details)
