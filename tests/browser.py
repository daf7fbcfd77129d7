"""Opens a page in headless Chromium, and says what it shows."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files "
    "--enable-logging=stderr --dump-dom"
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


def open_page(path, width=1100):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("needs chromium on PATH")
    harness = path.with_name("harness.html")
    harness.write_text(_HARNESS.replace("PAGE", path.as_uri()).replace("WIDTH", str(width)))
    flags = [*_FLAGS.split(), f"--user-data-dir={path.with_name('browser')}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    result = subprocess.run(
        [browser, *flags, harness.as_uri()], capture_output=True, text=True, timeout=250, check=True
    )
    assert "CONSOLE" not in result.stderr, result.stderr
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", result.stdout, re.DOTALL)[1]))
    assert (seen["scripts"], seen["fetched"], seen["overflows"]) == (0, [], False)
    return seen
