import gzip
import http.client
import json
import re
from urllib.parse import urlsplit

import pytest

from tests.browser import Tab


class Web:
    """A running `wattshed web`."""

    def __init__(self, queue, port=0, process=None):
        self.process = process or queue.spawn("web", "--port", port)
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.stderr.read()
        self.port, self.token = urlsplit(self.url).port, self.url.partition("?token=")[2]
        self.name = "127.0.0.1"
        if moved := re.search(r'"move_to":"(.+?)"', self.get("/").text):
            self.name = moved[1]

    def request(self, path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=100)
        try:
            connection.request(method, path, headers={"Host": self.name} | headers)
            response = connection.getresponse()
            body = response.read()
        finally:
            connection.close()
        packed = response.headers["Content-Encoding"] == "gzip"
        response.text = (gzip.decompress(body) if packed else body).decode()
        return response

    def get(self, path, **headers):
        return self.request(path, Authorization=f"Bearer {self.token}", **headers)

    def json(self, path):
        return json.loads(self.get(path).text)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(100) == 0
        said = self.process.stderr.read()
        assert "Traceback" not in said
        assert self.token not in said


@pytest.fixture
def start_web():
    return Web


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Tab(tmp_path_factory.mktemp("browser")) as tab:
        yield tab


@pytest.fixture
def tab(browser):
    browser.look(1200)
    browser.requests.clear()
    yield browser
    browser.call("Page.navigate", url="about:blank")
    assert browser.mishaps == []
