"""Servers for the generator to measure, on a thread of the test's own process."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager, suppress

from tests.standin.running import wattshed

METADATA = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]}
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)


class Exchange:
    def __init__(self, head, body, writer):
        self.head, self.body, self.writer = head.decode(), body, writer
        self.path = self.head.split()[1]
        self.at_s = time.monotonic()

    def reply(self, value, status=200):
        body = json.dumps(value).encode()
        head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self.writer.write(head % (status, len(body)) + body)

    def chunk(self, data):
        self.writer.write(b"%x\r\n%s\r\n" % (len(data), data))

    def end_stream(self):
        self.chunk(b"data: [DONE]\n\n")
        self.chunk(b"")


def event(content=None, **fields):
    choices = [{"delta": {"role": "assistant", "content": content}, "finish_reason": None}]
    return b"data: %s\n\n" % json.dumps({"choices": choices, **fields}).encode()


async def at_once(exchange):
    exchange.reply({})


@contextmanager
def serving(answer=at_once, **listening):
    """The URL, and each POST so far. `answer` is awaited for each."""
    posts = []

    async def serve(reader, writer):
        with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, OSError):
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n\r\n")
                length = head.lower().partition(b"content-length:")[2].split()[:1]
                exchange = Exchange(head, await reader.readexactly(int(*length or [0])), writer)
                if head.startswith(b"GET"):
                    known = exchange.path.endswith("/v2/models/m")
                    exchange.reply(
                        METADATA if known else {"error": "no such"}, 200 if known else 404
                    )
                else:
                    posts.append(exchange)
                    await answer(exchange)
        writer.close()

    async def main():
        server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=2048, **listening)
        state.update(port=server.sockets[0].getsockname()[1], loop=asyncio.get_running_loop())
        ready.set()
        await stop.wait()
        server.close()

    state, ready, stop = {}, threading.Event(), asyncio.Event()
    thread = threading.Thread(target=lambda: asyncio.run(main()))
    thread.start()
    assert ready.wait(60)
    try:
        yield f"http://127.0.0.1:{state['port']}", posts
    finally:
        state["loop"].call_soon_threadsafe(stop.set)
        thread.join()


def load(*words, status=0, sound=False, **options):
    """The command's JSON. With `sound`, it is run again while a busy machine voids a point."""
    for _ in range(8):
        done = wattshed("load", *words, "--model", "m", "--json", **options)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        result = json.loads(done.stdout)
        if not (sound and any(point["void"] for point in result["points"])):
            break
    return result
