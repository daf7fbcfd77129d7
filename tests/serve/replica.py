"""A stand-in for an inference server, which shares no code with the gateway.

    python replica.py PORT [FOLDER]

A request's `x-act` header says how it misbehaves. Run as a program, it plays a GPU server: it is
not ready until FOLDER/loaded exists, and FOLDER/release ends the streams that it holds.
REPLICA_MODEL names its model. With REPLICA_KEEPS it has vLLM's sleep mode, and keeps so many MiB
asleep. With REPLICA_CUDA it holds a context, and can be suspended.
"""

import ctypes
import json
import os
import select
import socket
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = ["Packed ", "replicas ", "save ", "énergie."]
AWAKE_BYTES = 2 << 30


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def do_GET(self):
        server = self.server
        server.reads.append(self.path)
        if not server.is_loaded():
            self.answer(503, {})
        elif self.path == "/health":
            self.answer(200, {})
        elif self.path.startswith("/v1") and self.lacks_key():
            self.answer(401, {})
        elif self.path == "/is_sleeping" and server.has_sleep_mode:
            self.answer(200, {"is_sleeping": server.asleep})
        elif self.path == "/v1/models/in-pieces":
            self.begin_stream("application/json")
            for piece in (b'{"id": ', b'"in-pieces"}', b""):
                time.sleep(0.05)
                self.chunk(piece)
        elif self.path == "/v1/models/busy":
            self.answer(429, {})
        elif self.path == "/v1/models" and server.model:
            names = [server.model, *server.adapters]
            models = [{"id": name, "object": "model", "owned_by": server.owner} for name in names]
            self.answer(200, {"object": "list", "data": models})
        else:
            self.answer(404, {})

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.posts.append((self.path, self.headers, body))
        act = self.headers.get("x-act", "stream" if b'"stream"' in body else "echo")
        if self.path in ("/sleep?level=1", "/wake_up"):
            self.server.set_asleep(self.path != "/wake_up")
            self.answer(200, b"")
        elif self.server.asleep:  # A real one crashes.
            self.answer(500, {})
        elif self.lacks_key():
            self.answer(401, {})
        elif self.server.folder and os.path.exists(
            f"{self.server.folder}/broken{self.server.port}"
        ):
            self.answer(500, {})
        elif self.server.fails_with:
            self.answer(self.server.fails_with, {})
        else:
            getattr(self, f"act_{act}")(body)

    def lacks_key(self):
        return self.server.key and self.headers["authorization"] != f"Bearer {self.server.key}"

    def answer(self, status, value):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        self.send_header("content-length", len(body))
        self.send_header("x-port", self.server.port)
        self.send_header("x-model", self.server.model)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def hold(self):
        """Wait to be released. False if the gateway hangs up first."""
        while not self.server.is_released():
            if select.select([self.connection], [], [], 0.05)[0]:
                self.server.hang_ups += 1
                self.close_connection = True
                return False
        return True

    def begin_stream(self, content_type="text/event-stream"):
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def token(self, word):
        choice = {"index": 0, "delta": {"content": word}, "finish_reason": None}
        event = {"id": "a", "object": "chat.completion.chunk", "choices": [choice]}
        self.chunk(b"data: %s\n\n" % json.dumps(event, ensure_ascii=False).encode())

    def act_echo(self, body):
        self.answer(200, body)

    def act_hold(self, body):
        if self.hold():
            self.answer(200, body)

    def act_stream(self, body, pause=lambda: True):
        self.begin_stream()
        self.token(WORDS[0])
        if pause():
            for word in WORDS[1:]:
                self.token(word)
            self.chunk(b"data: [DONE]\n\n")
            self.chunk(b"")

    def act_held_stream(self, body):
        self.act_stream(body, self.hold)

    def act_crowded_stream(self, body):
        self.act_stream(body, self.server.released.wait)

    def act_broken_stream(self, body):
        self.begin_stream()
        self.token(WORDS[0])
        self.close_connection = True

    def act_flood(self, body):
        self.begin_stream()
        try:
            for _ in range(int(body)):
                self.chunk(b"data: %s\n\n" % (b"x" * (1 << 16)))
                self.server.flooded += 1
            self.chunk(b"")
        except OSError:
            self.server.hang_ups += 1

    def act_raw(self, body):
        self.wfile.write(body)
        self.close_connection = True

    def act_echo_and_close(self, body):
        """As llama.cpp does: it closes soon after answering, and does not say that it will."""
        self.answer(200, body)
        time.sleep(0.002)
        self.close_connection = True


class Replica(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, port=0, folder=None, host="127.0.0.1"):
        super().__init__((host, port), Handler)
        self.port = self.server_address[1]
        self.url = f"http://{host}:{self.port}"
        self.folder = folder
        self.reads, self.posts, self.connections = [], [], []
        self.hang_ups = self.flooded = self.fails_with = 0
        self.model, self.owner = "tiny", "vllm"
        self.adapters, self.key, self.has_sleep_mode, self.card = [], None, True, None
        self.loaded, self.asleep, self.released = True, False, threading.Event()

    def is_loaded(self):
        return os.path.exists(f"{self.folder}/loaded") if self.folder else self.loaded

    def set_asleep(self, asleep):
        if self.card:
            kept_bytes = int(os.environ["REPLICA_KEEPS"]) << 20
            self.card.add_process(os.getpid(), kept_bytes if asleep else AWAKE_BYTES)
        self.asleep = asleep

    def is_released(self):
        return os.path.exists(f"{self.folder}/release") if self.folder else self.released.is_set()

    def handle_error(self, *_):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(*_)

    def start(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def die(self):
        self.shutdown()
        self.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.released.set()


if __name__ == "__main__":
    server = Replica(int(sys.argv[1]), *sys.argv[2:])
    server.model = os.environ.get("REPLICA_MODEL", "tiny")
    server.key = os.environ.get("VLLM_API_KEY")
    server.has_sleep_mode = "REPLICA_KEEPS" in os.environ
    if "REPLICA_CUDA" in os.environ:
        cuda = ctypes.CDLL("libcuda.so.1")
        cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
    elif "WATTSHED_STANDIN_NVML" in os.environ:
        sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "standin"))
        from nvml import my_card

        server.card = my_card()
        server.card.add_process(os.getpid(), AWAKE_BYTES)
    server.serve_forever()
