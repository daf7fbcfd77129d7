"""HTTP/1.1 for the generator: a connection for each request in flight, kept for the next."""

import asyncio
import contextlib
import errno
from time import monotonic
from typing import cast

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from wattshed import __version__
from wattshed.serve.http.statuses import is_lasting
from wattshed.serve.load.pending import Pending
from wattshed.serve.load.record import Failure, Record, explanation
from wattshed.serve.load.targets import Target, tls_context
from wattshed.serve.load.tokens import TokenStream, tokens_in
from wattshed.serve.load.workload import Workload

_JOIN_UP_TO_BYTES = 1 << 14
_MAX_KEPT_BYTES = 1 << 20
_MAX_HEAD_BYTES = 1 << 20
_PREPARE_S = 2.0
# llama.cpp's server closes a connection after a stream, having promised to keep it.
_HASTY_CLOSE_S = 0.05
_OWN_FAULTS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class HttpClient:
    def __init__(self, target: Target, workload: Workload, headers: dict[str, str]) -> None:
        fields = {
            "host": target.authority,
            "user-agent": f"wattshed/{__version__}",
            "content-type": "application/json",
            **workload.headers,
            **headers,
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.head = f"POST {target.prefix}{workload.path} HTTP/1.1\r\n{lines}".encode()
        self.streams = workload.streams
        self.counts_tokens = workload.path.endswith("completions")
        self.connections: set[_Connection] = set()
        self.idle: dict[_Connection, None] = {}  # The last to come free is the first to be used.
        self.reuses = self.kept_last = True
        self._target = target
        self._connecting = Pending()

    async def prepare(self, connections: int) -> None:
        # A server that closes each connection may have a worker wait on every one that is open.
        wanted = connections - len(self.idle) if self.reuses and self.kept_last else 0
        # One at a time, since a burst would overflow a short queue of connections to accept.
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_PREPARE_S):
                for _ in range(wanted):
                    connection = await self._connect()
                    self.idle = {connection: None, **self.idle}

    def send(self, record: Record, number: int, due_s: float, body: bytes) -> None:
        while self.idle:
            connection = self.idle.popitem()[0]
            if not connection.transport.is_closing():
                connection.begin(record, number, due_s, body)
                return
        self._connecting.start(self._send_anew(record, number, due_s, body), record, due_s)

    def expire(self, due_before_s: float) -> None:
        self._connecting.expire(due_before_s)
        for connection in [each for each in self.connections if each.due_s < due_before_s]:
            connection.abandon(Failure("timeout"))

    async def close(self) -> None:
        await self._connecting.close()
        for connection in list(self.connections):
            connection.transport.abort()
        await asyncio.sleep(0)

    async def _connect(self) -> "_Connection":
        target = self._target
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: _Connection(self),
            target.address,
            target.port,
            ssl=tls_context() if target.tls else None,
            server_hostname=target.host if target.tls else None,
        )
        return connection

    async def _send_anew(self, record: Record, number: int, due_s: float, body: bytes) -> None:
        try:
            connection = await self._connect()
        except OSError as error:
            if error.errno in _OWN_FAULTS:
                record.fell_behind = (
                    f"the generator could open no more connections: {error.strerror}"
                )
            record.fail(Failure("no connection", f": {error.strerror or error}"))
            return
        if connection.transport.is_closing():
            record.fail(Failure("connection lost"))
        else:
            connection.begin(record, number, due_s, body)


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, client: HttpClient) -> None:
        self.due_s = float("inf")
        self._client = client
        self._parser = HttpResponseParser(self)  # type: ignore[arg-type, unused-ignore]
        self._record: Record | None = None
        self._number = 0
        self._status = 0
        self._head_bytes = 0
        self._framed = self._is_stream = False
        self._tokens: TokenStream | None = None
        self._kept: bytearray | None = None  # the body, where it will be read
        self._now_s = 0.0

    def begin(self, record: Record, number: int, due_s: float, body: bytes) -> None:
        self._record, self._number, self.due_s = record, number, due_s
        self._status = self._head_bytes = 0
        self._framed, self._is_stream = False, self._client.streams
        head = self._client.head
        if len(body) <= _JOIN_UP_TO_BYTES:
            self.transport.write(b"%scontent-length: %d\r\n\r\n%s" % (head, len(body), body))
        else:
            self.transport.writelines((b"%scontent-length: %d\r\n\r\n" % (head, len(body)), body))

    def abandon(self, failure: Failure) -> None:
        if self._record is not None:
            self._end(failure)
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self._client.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        client = self._client
        client.connections.discard(self)
        now_s = monotonic()
        if self in client.idle:
            del client.idle[self]
            if self._status == 200 and now_s - self._now_s < _HASTY_CLOSE_S:
                client.reuses = False
        elif self._record is not None:
            self._now_s = now_s
            whole = self._status and not self._framed and error is None  # The close is its end.
            self._end(self._verdict() if whole else Failure("connection lost"))

    def data_received(self, data: bytes) -> None:
        self._now_s = monotonic()
        if self._record is None:  # Such as a 408 for a connection that was never used.
            self.transport.abort()
            return
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self.abandon(Failure("not HTTP", ": for a gRPC port, add --protocol grpc"))
        if not self._status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.abandon(Failure("not HTTP", ": its headers have no end"))

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-length" or name == b"transfer-encoding":
            self._framed = True
        elif name == b"content-type" and b"json" in value.lower():
            self._is_stream = False

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self._status = status if status >= 200 else 0
        if status == 200 and self._is_stream:
            self._tokens = TokenStream(self.due_s)
        elif status >= 300 or self._client.counts_tokens:
            self._kept = bytearray()

    def on_body(self, chunk: bytes) -> None:
        if self._tokens is not None:
            self._tokens.feed(chunk, self._now_s)
        elif self._kept is not None and len(self._kept) < _MAX_KEPT_BYTES:
            self._kept += chunk

    def on_message_complete(self) -> None:
        if not self._status or self._record is None:
            return
        self._end(self._verdict())
        # A server that answers before it has read the body may never read the rest.
        unsent = self.transport.get_write_buffer_size()
        self._client.kept_last = self._parser.should_keep_alive()
        if self._client.kept_last and self._client.reuses and not unsent:
            self._client.idle[self] = None
        else:
            self.transport.abort()

    def _verdict(self) -> Failure | None:
        assert self._record is not None
        status = self._status
        if status >= 300:
            said = explanation(bytes(self._kept or b""))
            return Failure(f"HTTP {status}", said, refused=is_lasting(status))
        if self._tokens is not None:
            return self._tokens.finish(self._record, self._number)
        if self._kept:
            self._record.tokens += tokens_in(bytes(self._kept))
        return None

    def _end(self, failure: Failure | None) -> None:
        record, due_s = self._record, self.due_s
        assert record is not None
        self._record = self._tokens = self._kept = None
        self.due_s = float("inf")
        if failure is None:
            record.succeed(self._number, self._now_s - due_s)
        else:
            record.fail(failure)
