"""What the gateway answers by itself, and what it passes on."""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine
from functools import lru_cache, partial
from urllib.parse import unquote_to_bytes

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from wattshed.serve.gateway.catalogue import OPENAI_LIST, TRITON_LIST, answer_list, described
from wattshed.serve.gateway.dispatch import Dispatcher
from wattshed.serve.gateway.endpoint import Endpoint
from wattshed.serve.gateway.exchange import Exchange, WebSocket
from wattshed.serve.gateway.groups import Group
from wattshed.serve.gateway.request_fields import key_of, model_of
from wattshed.serve.http.client import is_lasting
from wattshed.serve.http.framing import RefusalError
from wattshed.serve.http.request import RETRY, Request, require_key

_READS = (b"GET", b"HEAD", b"OPTIONS")
_LIVE, _READY = (b"/v2/health/live",), (b"/health", b"/v1/health", b"/v2/health/ready")
_CATALOGUE = re.compile(rb"/v1/models(/.*)?|/v2/?|/v2/models/[^/]+(/versions/[^/]+)?(/config)?")
_MODEL_READY = re.compile(rb"/v2/models/.+/ready")
# These change one server, and would reach whichever replica was next, in the middle of its work.
# They are vLLM's, SGLang's, llama.cpp's and Triton's.
_FOR_ONE_REPLICA = re.compile(
    rb"""/+(
        sleep | wake_up | pause | resume | collective_rpc | abort_requests? | scale_elastic_ep
        | (v1/)?(un)?load_lora_adapter\w* | (reset|flush)_\w*cache | (start|stop)_profile
        | \w*update_weight\w* | \w+_weights?_(update|transfer)\w* | set_internal_state
        | (pause|continue)_generation | (release|resume)_memory_occupation
        | lora-adapters | props | slots/.+ | models/(un)?load
        | v2/repository/models/.+/(un)?load | v2/\w+sharedmemory/.*
    )/*""",
    re.VERBOSE,
)
# The same by GET. A server's information holds its settings and its environment.
_READ_FOR_ONE_REPLICA = re.compile(rb"/+((get_)?server_info|flush_cache|(start|stop)_profile)/*")
_MAX_REMEMBERED, _MAX_REMEMBERED_BYTES = 256, 256 << 10


class Routes:
    def __init__(self, dispatcher: Dispatcher, metrics: Callable[[], bytes]) -> None:
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._key = (dispatcher.service.api_key or "").encode()
        self._tasks: set[asyncio.Task[None]] = set()
        # What replicas last said of their models, to answer with while none is running.
        self._remembered: dict[tuple[bytes, ...], tuple[int, bytes, bytes]] = {}

    def screen(self, request: Request) -> None:
        """Check the key before the body is read, so that a client without it cannot fill memory."""
        is_probe = request.method in _READS and request.path in _LIVE + _READY
        is_open = is_probe or _is_preflight(request)
        if not is_open or request.headers.keys() & {b"content-length", b"transfer-encoding"}:
            require_key(self._key, request)

    def handle(self, request: Request) -> None:
        groups = self._dispatcher.groups
        if groups.hiding and (endpoints := groups.to_ask_first(request)):
            self._start(self._try_key(request, endpoints))
        else:
            self._route(request)

    async def _try_key(self, request: Request, endpoints: list[Endpoint]) -> None:
        await asyncio.gather(*(each.list_for(key_of(request)) for each in endpoints))
        if not request.gone:
            self._route(request)

    def _route(self, request: Request) -> None:
        is_read = request.method in _READS
        if _is_for_one_replica(request.path, is_read):
            request.fail(403, "This is for one replica only. Send it to each replica itself.")
        elif is_read:
            self._read(request)
        elif request.method in (b"CONNECT", b"TRACE"):
            request.fail(405, "The gateway does not pass this method on.")
        elif request.path == TRITON_LIST and self._has_own_list():
            self._start(answer_list(self._dispatcher, request))
        else:
            self._dispatcher.submit(Exchange(self._dispatcher, request, load=True))

    def _read(self, request: Request) -> None:
        """Only a WebSocket counts as load, so polling keeps no replica running."""
        dispatcher, path = self._dispatcher, request.path
        available = dispatcher.service.managed or dispatcher.groups.everyone.router.order
        if self._key and _is_preflight(request):
            _allow(request)
        elif path == b"/metrics":
            request.respond(200, self._metrics(), CONTENT_TYPE_PLAIN_0_0_4.encode())
        elif path in _LIVE or (path in _READY and available):
            request.respond(200, b'{"live": true}' if path in _LIVE else b'{"ready": true}')
        elif path in _READY:  # It needs no key, so a model in its query must make no difference.
            request.fail(503, "No replica is ready.", RETRY)
        elif request.headers.get(b"upgrade", b"").lower() == b"websocket" and not request.body:
            dispatcher.submit(WebSocket(dispatcher, request, load=True))
        elif path == OPENAI_LIST and request.method != b"OPTIONS" and self._has_own_list():
            self._start(answer_list(dispatcher, request))
        else:
            try:
                self._read_from(dispatcher.groups.find(request), request)
            except RefusalError as refusal:
                request.fail(refusal.status, str(refusal))

    def _read_from(self, group: Group, request: Request) -> None:
        path, can_start = request.path, group.on_no_replica is not None
        if group.router.order:
            self._pass_on(request)
        elif can_start and _MODEL_READY.fullmatch(path):
            request.respond(200, b'{"ready": true}')
        elif can_start and path.startswith(b"/v1/models/") and not self._dispatcher.groups.sole:
            request.respond(200, json.dumps(described(model_of(request) or "")).encode())
        elif can_start and request.method == b"GET" and _CATALOGUE.fullmatch(path):
            # A client cannot send its first request without a model's name or shapes.
            if (answer := self._remembered.get(_question(request))) is None:
                self._pass_on(request)
            else:
                request.begin(answer[0], answer[1], len(answer[2]), answer[2])
                request.end()
        else:
            request.fail(503, "No replica is ready.", RETRY)

    def _has_own_list(self) -> bool:
        """Replicas that hide their lists may differ too."""
        endpoints = self._dispatcher.endpoints.values()
        is_hidden = self._dispatcher.service.listed[1:] and any(e.wants_key for e in endpoints)
        return self._dispatcher.groups.sole is None or bool(is_hidden)

    def _start(self, answering: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(answering))
        task.add_done_callback(self._tasks.discard)

    def _pass_on(self, request: Request) -> None:
        exchange = Exchange(self._dispatcher, request, load=False)
        if request.method == b"GET" and _CATALOGUE.fullmatch(request.path):
            exchange.on_whole = partial(self._remember, _question(request))
        self._dispatcher.submit(exchange)

    def _remember(
        self, question: tuple[bytes, ...], status: int, headers: bytes, body: bytes
    ) -> None:
        if is_lasting(status) and len(body) <= _MAX_REMEMBERED_BYTES:
            self._remembered.pop(question, None)
            self._remembered[question] = status, headers, body
            if len(self._remembered) > _MAX_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]


@lru_cache
def _is_for_one_replica(path: bytes, is_read: bool) -> bool:
    routes = _READ_FOR_ONE_REPLICA if is_read else _FOR_ONE_REPLICA
    return routes.fullmatch(unquote_to_bytes(path)) is not None


def _is_preflight(request: Request) -> bool:
    return request.method == b"OPTIONS" and b"access-control-request-method" in request.headers


def _allow(preflight: Request) -> None:
    """A browser sends it with no key, so it reaches no replica. The request itself needs the key,
    and its replica's headers decide whether the page may read the answer.
    """
    allowed = b"access-control-allow-origin: *\r\naccess-control-allow-methods: %s\r\n"
    allowed += b"access-control-allow-headers: %s\r\n"
    method = preflight.headers[b"access-control-request-method"]
    headers = preflight.headers.get(b"access-control-request-headers", b"")
    preflight.begin(204, allowed % (method, headers))
    preflight.end()


def _question(request: Request) -> tuple[bytes, ...]:
    """An answer is repeated only to a client with the same credentials."""
    names = (b"cookie", b"accept-encoding")
    return request.target, key_of(request), *(request.headers.get(name, b"") for name in names)
