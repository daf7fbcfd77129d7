"""A gateway on a thread of the test's own process, and plain ways to ask one."""

import asyncio
import http.client
import socket
import threading
from concurrent.futures import Future
from urllib.parse import urlsplit

from tests.standin.waiting import eventually
from wattshed.serve.gateway.program import Gateway
from wattshed.serve.gateway.service_file import read_service
from wattshed.serve.http import run

CHAT = "/v1/chat/completions"


class Front:
    """A client of the gateway at `url`."""

    def __init__(self, url):
        self.url, self.port = url, urlsplit(url).port

    def send(self, path=CHAT, body=b"{}", act=None, method="POST", **headers):
        """Returns the connection, whose response has not been awaited."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=100)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, body, headers | ({"x-act": act} if act else {}))
        return connection

    def post(self, *arguments, **options):
        return answer(self.send(*arguments, **options))

    def get(self, path, **headers):
        return self.post(path, None, method="GET", **headers)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=100)

    def metrics(self, **headers):
        lines = self.get("/metrics", **headers).body.decode().splitlines()
        pairs = [line.rsplit(" ", 1) for line in lines if line[0] != "#"]
        return {name.removeprefix("wattshed_serve_"): float(value) for name, value in pairs}

    def until(self, name, value):
        eventually(lambda: self.metrics().get(name) == value)


class Running(Front):
    def __init__(self, path, limits=None):
        self.path = path
        self.said, self.crashes = [], []
        listening = Future()

        async def main():
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            self._loop.set_exception_handler(lambda _, context: self.crashes.append(context))
            try:
                self.gateway = Gateway(read_service(str(path)), self.said.append, limits)
                await self.gateway.serve(self._stop, listening.set_result)
            except Exception as error:
                self.crashes.append(error) if listening.done() else listening.set_exception(error)

        self._thread = threading.Thread(target=lambda: run(main()), daemon=True)
        self._thread.start()
        super().__init__(listening.result(100))

    def has_said(self, words):
        return any(words in line for line in self.said)

    def holds_nothing(self):
        dispatcher = self.gateway.dispatcher
        busy = [
            e for e in list(dispatcher.endpoints.values()) if e.exchanges or e.replica.in_flight
        ]
        return not (busy or dispatcher.waiting or self.gateway.server.held_bytes)

    def signal(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)

    def join(self):
        self._thread.join(100)
        assert not self._thread.is_alive()
        assert not self.crashes


def answer(connection):
    try:
        response = connection.getresponse()
        response.body = response.read()
    finally:
        connection.close()
    return response


def read_all(connection):
    with connection:
        return b"".join(iter(lambda: connection.recv(1 << 16), b""))
