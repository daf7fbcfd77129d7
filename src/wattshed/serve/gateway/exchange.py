"""One request's trip to a replica and back. One that may have run is never sent again."""

import asyncio
import re
from collections.abc import Callable
from time import monotonic

from wattshed.serve.addresses import Address
from wattshed.serve.gateway.dispatch import Dispatcher
from wattshed.serve.gateway.endpoint import Endpoint
from wattshed.serve.gateway.request_fields import key_of
from wattshed.serve.http.client import HOP_BY_HOP, OUT_OF_RESOURCES, ClientConnection
from wattshed.serve.http.request import RETRY, Request, error_body
from wattshed.serve.http.sse import EventParser, EventTooLargeError
from wattshed.serve.routing.replica import Replica
from wattshed.serve.routing.router import Router

CLIENT_LEFT = 499  # nginx's code for it, which only metrics ever show

_NOT_PASSED_ON = HOP_BY_HOP | {b"host", b"expect", b"http2-settings"}
_NOT_PASSED_ON_WITH_KEY = _NOT_PASSED_ON | {b"authorization"}
# A response up to this size is passed on only when whole, so that one cut short can be a 502.
_HELD_BYTES = 1 << 20
_CONNECT_S = 5.0
_UPGRADE = b"connection: upgrade\r\nupgrade: websocket\r\n"


class Exchange:
    """What is not `load`, such as a list of models, takes no capacity and teaches nothing."""

    router: Router
    on_whole: Callable[[int, bytes, bytes], None] | None = None  # the status, headers and body
    endpoint: Endpoint | None = None
    not_found_at: tuple[Replica, ...] = ()  # those that answered it with 404
    active_at_s = 0.0
    _connection: ClientConnection | None = None
    _connecting: asyncio.Task[None] | None = None
    _held = b""
    _events: EventParser | None = None
    _has_length = False
    _tail = b"\n\n"
    _tokens = 0
    _token_at_s = 0.0
    _admitted_among = 0
    _sent_at_s = 0.0
    _behind = False  # the client is, so the replica is not being read
    _timed = True  # false once the client has held the replica back

    def __init__(self, dispatcher: Dispatcher, request: Request, load: bool) -> None:
        self._dispatcher = dispatcher
        self.request = request
        self.load = load
        self.arrived_at_s = monotonic()
        request.on_gone = self._on_gone

    def start(self, endpoint: Endpoint, now_s: float) -> None:
        self.endpoint = endpoint
        self.active_at_s = self._sent_at_s = now_s
        self._admitted_among = endpoint.replica.in_flight
        endpoint.exchanges.add(self)
        if (connection := endpoint.pool.take(now_s)) is not None:
            self._send(endpoint, connection)
        else:
            self._connecting = asyncio.create_task(self._connect(endpoint))

    def fail(self, status: int, message: str) -> None:
        request = self.request
        # With a stated length, an added event could make the response look whole.
        is_open_stream = self._events is not None and not self._has_length
        if is_open_stream and self._tail.endswith((b"\n\n", b"\n\r\n")):
            request.write(b"data: %s\n\n" % error_body(request.path, status, message))
        request.fail(status, message, RETRY if status == 503 else b"")
        if self.load and self.endpoint is not None and status in (502, 504):
            self._dispatcher.saw_failure(self, self.endpoint, status)
        self._finish(status, monotonic())

    def is_silent_since(self, since_s: float) -> bool:
        return self.active_at_s < since_s and not self._behind

    def on_response(self, connection: ClientConnection, data: bytes, done: bool) -> None:
        endpoint, request = self.endpoint, self.request
        assert endpoint is not None
        self.active_at_s = endpoint.answered_at_s = now_s = monotonic()
        if request.begun:
            request.write(data)
        elif connection.status == 404 and self._can_ask_another(endpoint.replica):
            if not done:
                connection.close()
            self._connection, self._held = None, b""
            self._requeue()
            return
        elif not done and self._is_worth_holding(connection):
            self._held += data
            return
        else:
            data = self._begin(endpoint, connection, self._held + data, done)
        if self._events is not None and data:
            self._count_tokens(endpoint, self._events, data, now_s)
        if done:
            self._connection = None
            if self._behind and not connection.transport.is_closing():
                connection.transport.resume_reading()
            request.end()
            self._learn(endpoint, connection.status, now_s)
            self._finish(connection.status, now_s)

    def on_replica_removed(self) -> None:
        if self._connecting is None:
            self.on_broken("has gone")
        else:
            self._connecting.cancel()
            self._requeue()

    def on_broken(self, cause: str) -> None:
        if self.endpoint is not None:
            self.endpoint.check_soon()
        self.fail(502, f"The replica {cause}. The request may have run, so it was not sent again.")

    async def _connect(self, endpoint: Endpoint) -> None:
        try:
            async with asyncio.timeout(_CONNECT_S):
                connection = await endpoint.pool.connect()
            if connection.transport.is_closing():
                raise ConnectionResetError
        except OSError as error:
            if error.errno in OUT_OF_RESOURCES:
                self._connecting = None
                self.fail(503, "The gateway has run out of connections.")
            else:
                endpoint.refused(error)
                self._requeue()
        else:
            self._connecting = None
            self._send(endpoint, connection)

    def _can_ask_another(self, replica: Replica) -> bool:
        """Another may have the model, adapter or stored response that this one lacks."""
        self.not_found_at += (replica,)
        return any(each not in self.not_found_at for each in self.router.order)

    def _requeue(self) -> None:
        """Only for a request that has not run."""
        self._connecting = None
        self._leave_endpoint(monotonic())
        self._dispatcher.try_again(self)

    def _send(self, endpoint: Endpoint, connection: ClientConnection) -> None:
        request = self.request
        keyed = endpoint.has_key or self._dispatcher.service.api_key is not None
        dropped = _NOT_PASSED_ON_WITH_KEY if keyed else _NOT_PASSED_ON
        if (named := request.headers.get(b"connection", b"keep-alive")) != b"keep-alive":
            dropped = dropped | set(named.lower().replace(b",", b" ").split())
        lines = [b"%s: %s\r\n" % pair for pair in request.headers.items() if pair[0] not in dropped]
        lines.append(self._framing())
        start = request.method, request.target, endpoint.own_headers, b"".join(lines)
        self._connection = connection
        connection.send(self, b"%s %s HTTP/1.1\r\n%s%s\r\n" % start, request.body)

    def _framing(self) -> bytes:
        body = self.request.body
        return b"content-length: %d\r\n" % len(body) if self.load or body else b""

    def _is_worth_holding(self, connection: ClientConnection) -> bool:
        if connection.is_event_stream:
            return False
        if connection.length is None:  # It may be a stream of another kind, unless it is metadata.
            return self.on_whole is not None and len(self._held) <= _HELD_BYTES
        return connection.length <= _HELD_BYTES

    def _begin(
        self, endpoint: Endpoint, connection: ClientConnection, data: bytes, done: bool
    ) -> bytes:
        self._held = b""
        length, headers = connection.length, connection.headers
        if connection.status != 200:
            headers = _with_relative_location(headers, endpoint.address)
        if done and self.request.method != b"HEAD":
            length = len(data)
            if self.on_whole is not None:
                self.on_whole(connection.status, headers, data)
        elif not done:
            self.request.on_pressure = self._on_pressure
        if connection.is_event_stream and b"content-encoding" not in headers.lower():
            self._events, self._has_length = EventParser(), length is not None
        self.request.begin(connection.status, headers, length, data)
        return data

    def _count_tokens(
        self, endpoint: Endpoint, events: EventParser, data: bytes, now_s: float
    ) -> None:
        """An event counts as a token. Its JSON is not read, which would double the cost."""
        self._tail = data if len(data) > 2 else self._tail[-2:] + data
        try:
            found = events.feed(data)
        except EventTooLargeError:
            self._events = None
            return
        count = len(found) - found.count(b"[DONE]")
        if not count or not self.load:
            return
        totals, replica = self._dispatcher.totals, endpoint.replica
        if not self._tokens:
            totals.ttft.observe(now_s - self.arrived_at_s)
            replica.saw_first_token(now_s - self._sent_at_s, self._admitted_among)
        elif self._timed:
            totals.itl.observe(now_s - self._token_at_s)
            replica.saw_gap(now_s - self._token_at_s)
        self._tokens += count
        self._token_at_s = now_s
        totals.tokens += count
        replica.did_work(count)

    def _learn(self, endpoint: Endpoint, status: int, now_s: float) -> None:
        if not self.load:
            return
        if status < 300:
            totals = self._dispatcher.totals
            totals.latency.observe(now_s - self.arrived_at_s)
            totals.metered_answers += endpoint.has_meter
            if endpoint.wants_key and self._dispatcher.service.api_key is None:
                endpoint.borrow_key(key_of(self.request))
            if self._timed:
                endpoint.replica.saw_answer(now_s - self._sent_at_s, self._admitted_among)
            if not self._tokens:
                endpoint.replica.did_work(1)
            if endpoint.replica.failures_in_a_row:
                self.router.saw_recovery(endpoint.replica)
        elif status == 429 or status >= 500:
            self._dispatcher.saw_failure(self, endpoint, status)
            if status in (429, 503):
                endpoint.replica.saw_overload(self._admitted_among)
        if status >= 500:  # One client's bad input can cause this, so only a check may condemn it.
            endpoint.check_soon()

    def _on_pressure(self, behind: bool) -> None:
        if (
            self._connection is None
            or self._connection.transport.is_closing()
            or behind == self._behind
        ):
            return
        self._behind, self._timed, self.active_at_s = behind, False, monotonic()
        if behind:
            self._connection.transport.pause_reading()
        else:
            self._connection.transport.resume_reading()

    def _on_gone(self) -> None:
        now_s = monotonic()
        if self.load and self.endpoint is not None and not self.request.begun:
            replica, wait_s = self.endpoint.replica, now_s - self._sent_at_s
            if self.router.saw_client_leave(replica, wait_s, self._admitted_among):
                self._dispatcher.saw_failure(self, self.endpoint, None)
        self._finish(CLIENT_LEFT, now_s)

    def _finish(self, status: int, now_s: float) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
        if self._connecting is not None:
            self._connecting.cancel()
            self._connecting = None
        self._leave_endpoint(now_s)
        self._dispatcher.finished(self, status)

    def _leave_endpoint(self, now_s: float) -> None:
        endpoint, self.endpoint = self.endpoint, None
        if endpoint is not None:
            endpoint.exchanges.discard(self)
            if self.load:
                endpoint.replica.leave(now_s)


class WebSocket(Exchange):
    """After a 101, bytes pass both ways until a side closes. It is load, but is not timed."""

    def is_silent_since(self, since_s: float) -> bool:
        return not self.request.switched and super().is_silent_since(since_s)

    def on_response(self, connection: ClientConnection, data: bytes, done: bool) -> None:
        request = self.request
        if connection.status == 101 and not request.begun:
            request.on_pressure, connection.on_pressure = self._on_pressure, request.peer.set_paused
            request.switch(connection.headers + _UPGRADE, connection.write)
        super().on_response(connection, data, done)

    def _send(self, endpoint: Endpoint, connection: ClientConnection) -> None:
        connection.may_switch = True
        super()._send(endpoint, connection)

    def _framing(self) -> bytes:
        return _UPGRADE

    def _learn(self, endpoint: Endpoint, status: int, now_s: float) -> None:
        if status != 101:
            super()._learn(endpoint, status, now_s)

    def _finish(self, status: int, now_s: float) -> None:
        super()._finish(101 if self.request.switched else status, now_s)


def _with_relative_location(headers: bytes, replica: Address) -> bytes:
    """A server builds a redirect from the Host that it was sent, which is its own address."""
    own = rb"(?im)^(location: )http://%s(?:/(?!/)|(?=\r))" % re.escape(str(replica).encode())
    return re.sub(own, rb"\1/", headers)
