"""A replica as the gateway reaches it: its address, its health and its models."""

import asyncio
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Literal, Protocol

from wattshed.serve.addresses import Address
from wattshed.serve.gateway.pool import ReplicaPool
from wattshed.serve.http import sleep_unless
from wattshed.serve.http.client import OUT_OF_RESOURCES, Pool, header_lines
from wattshed.serve.http.request import Request
from wattshed.serve.routing.replica import Replica
from wattshed.serve.routing.router import Router

# "waiting" is loading, asleep, or too busy to answer a check.
Health = Literal["ready", "waiting", "down"]

# None of these makes a server work or wake, as /metrics does to llama.cpp.
_HEALTH_PATHS = ("/v2/health/ready", "/health", "/v1/models")
_SGLANG_HEALTH_PATHS = ("/ready", "/v1/models")  # Its /health generates a token.
_NO_SUCH_ROUTE = (401, 403, 404, 405, 501)
_READY_PERIOD_S, _UNREADY_PERIOD_S, _LEAST_PERIOD_S = 2.0, 0.25, 0.1
_CHECK_TIMEOUT_S, _SLEEP_TIMEOUT_S = 5.0, 120.0
_UNAUTHORIZED = (401, 403)
_MOST_KEYS = 1024
_ASLEEP = re.compile(rb'"is_sleeping"\s*:\s*true')
Models = dict[str, dict[str, Any]]  # by name, with each one's entry in an OpenAI list


class Routable(Protocol):
    """A request on its way to an endpoint or in flight there: an `Exchange`."""

    request: Request
    load: bool
    router: Router  # that of its model
    arrived_at_s: float
    not_found_at: tuple[Replica, ...]

    def start(self, endpoint: "Endpoint", now_s: float) -> None: ...
    def fail(self, status: int, message: str) -> None: ...
    def is_silent_since(self, since_s: float) -> bool: ...
    def on_replica_removed(self) -> None: ...


class Endpoint:
    def __init__(
        self,
        replica: Replica,
        address: Address,
        api_key: str | None,
        health_path: str | None,
        on_change: Callable[["Endpoint"], None],
        given_models: Sequence[str] = (),
    ) -> None:
        self.replica = replica
        self.address = address
        self.pool = ReplicaPool(address)
        key = {} if api_key is None else {"authorization": f"Bearer {api_key}"}
        self.own_headers = header_lines({"host": str(address), **key})
        self.has_key = api_key is not None
        self.exchanges: set[Routable] = set()
        self.health: Health | None = None  # None until the first check
        self.cause = ""
        # Empty if it does not list them, and None until it has been ready.
        self.models: Models | None = {name: {} for name in given_models} or None
        self.wants_key = False  # for its list, and the gateway has none that it takes
        self.offers_sleep = self.is_asleep = False
        self.is_overloaded = False  # its last failure was a 429
        self.ceiling_mhz: int | None = None
        self.draining = False
        self.answered_at_s = 0.0
        self.power_w: float | None = None
        self.has_meter = False
        self._paths: tuple[str, ...] = (health_path,) if health_path else _HEALTH_PATHS
        self._path: str | None = None
        self._path_was_given = health_path is not None
        self._may_sleep = self._may_list = True
        self._on_change = on_change
        self._models_were_given = bool(given_models)
        # Clients' keys, as header lines: the one that checks use, and all that can read its list.
        self._borrowed_key = b""
        self._accepted_keys: set[bytes] = set()
        self._is_identified = self._is_triton = False
        self._due = asyncio.Event()
        self._watcher = asyncio.create_task(self._watch())

    @property
    def state(self) -> str:
        return "draining" if self.draining else self.health or "waiting"

    @property
    def hides_models(self) -> bool:
        """Whether it shows its list only to clients with a key of their own."""
        return self.wants_key or bool(self._borrowed_key)

    def shows_models_to(self, key: bytes) -> bool:
        """As far as is known. `list_for` finds out."""
        return not self.hides_models or key in self._accepted_keys

    def set_draining(self, draining: bool) -> None:
        self.draining = draining
        self._on_change(self)

    def check_soon(self) -> None:
        self._due.set()

    def borrow_key(self, key: bytes) -> None:
        """It has just taken this from a client. Its checks use that, since it hides its list."""
        if key and not self.has_key:
            self._borrowed_key, self._may_list = key, True
            self.wants_key, self._is_identified = False, False
            self.check_soon()

    async def list_for(self, key: bytes) -> Models:
        """The models that a client with this key may see."""
        if not self.hides_models:
            return self.models or {}
        with suppress(OSError):
            if (models := (await self._ask_for_models(key))[1]) and self.wants_key:
                self.borrow_key(key)
                self._set_models(models)
            return models
        return {}

    async def set_asleep(self, asleep: bool) -> str | None:
        """vLLM's level 1, which keeps the weights in the host's memory. Returns any fault."""
        path = "/sleep?level=1" if asleep else "/wake_up"
        try:
            async with asyncio.timeout(_SLEEP_TIMEOUT_S):
                if (status := (await self._get(path, b"{}", _SLEEP_TIMEOUT_S))[0]) != 200:
                    return f"{path} answers {status}"
                # Some releases answer before they have done it.
                while bool(_ASLEEP.search((await self._get("/is_sleeping"))[1])) != asleep:
                    await asyncio.sleep(_LEAST_PERIOD_S)
        except OSError as error:
            return _cause(error)
        self.is_asleep = asleep
        self.check_soon()
        return None

    def refused(self, error: OSError) -> None:
        self._set("down", _cause(error))
        self.check_soon()

    def close(self) -> None:
        self._watcher.cancel()
        self.pool.distrust()

    def _set(self, health: Health, cause: str = "") -> None:
        if health == "down":  # Another program may start on its port.
            self._path = None
            self._may_sleep = self._may_list = True
            self.pool.reset_distrust()
        if (health, cause) != (self.health, self.cause):
            self.health, self.cause = health, cause
            self._on_change(self)

    async def _watch(self) -> None:
        while True:
            self._due.clear()
            began_s = monotonic()
            try:
                self._set(*await self._check())
            except OSError as error:
                # A replica that fails a check but goes on answering requests stays ready.
                if error.errno not in OUT_OF_RESOURCES and self.answered_at_s < began_s:
                    self._set(
                        "waiting" if isinstance(error, TimeoutError) else "down", _cause(error)
                    )
            await asyncio.sleep(_LEAST_PERIOD_S)
            period_s = _READY_PERIOD_S if self.health == "ready" else _UNREADY_PERIOD_S
            await sleep_unless(self._due, period_s - _LEAST_PERIOD_S)

    async def _check(self) -> tuple[Health, str]:
        if not ((self._path and self._is_identified) or self._path_was_given):
            self._path, self._is_identified = None, True
            is_sglang = re.search(rb'"owned_by"\s*:\s*"sglang"', (await self._get("/v1/models"))[1])
            self._paths = _SGLANG_HEALTH_PATHS if is_sglang else _HEALTH_PATHS
        for path in (self._path,) if self._path else self._paths:
            status, _ = await self._get(path)
            if status not in _NO_SUCH_ROUTE:
                break
        # While llama.cpp loads it answers 503 on any path, so only success settles which to ask.
        self._path = path if status < 400 or path == self._paths[-1] else None
        # A server with none of the usual routes is taken to be ready when it answers at all.
        if status >= 400 and (self._path_was_given or status not in _NO_SUCH_ROUTE):
            return "waiting", f"{path} answers {status}"
        self._is_triton = path.startswith("/v2/")
        if self._may_sleep and path == "/health":
            # A sleeping vLLM says that it is healthy, and crashes on the next request.
            status, body = await self._get("/is_sleeping")
            self._may_sleep = self.offers_sleep = status == 200 and b"is_sleeping" in body
            self.is_asleep = self._may_sleep and bool(_ASLEEP.search(body))
            if self.is_asleep:
                return "waiting", "it is asleep"
        if self._may_list and not self._models_were_given:
            with suppress(OSError):
                await self._list_models()
        if self.models is None:
            self._set_models({})
        return "ready", ""

    async def _list_models(self) -> None:
        status, models = await self._ask_for_models(self._borrowed_key)
        hid_models, self.wants_key = self.hides_models, status in _UNAUTHORIZED and not self.has_key
        if self.hides_models != hid_models:
            self._on_change(self)
        self._may_list = not 400 <= status < 500
        if status < 500 and status not in (*_UNAUTHORIZED, 429):
            self._set_models(models)

    def _set_models(self, models: Models) -> None:
        before, self.models = self.models, models
        if before is None or list(before) != list(models):
            self._on_change(self)

    async def _ask_for_models(self, key: bytes) -> tuple[int, Models]:
        index = "/v2/repository/index", b'{"ready": true}'
        asked = index if self._is_triton else ("/v1/models", b"")
        status, body = await self._fetch(*asked, _CHECK_TIMEOUT_S, key)
        if status in _UNAUTHORIZED:
            self._accepted_keys.discard(key)
        elif status == 200:
            if len(self._accepted_keys) > _MOST_KEYS:
                self._accepted_keys.clear()
            self._accepted_keys.add(key)
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            if isinstance(listed := json.loads(body), list):
                return status, {name: {} for name in sorted(str(each["name"]) for each in listed)}
            # llama.cpp answers to each alias too.
            named = ((n, e) for e in listed["data"] for n in (e["id"], *(e.get("aliases") or ())))
            return status, {str(name): entry | {"id": name} for name, entry in named}
        return status, {}

    async def _get(
        self, path: str, body: bytes = b"", timeout_s: float = _CHECK_TIMEOUT_S
    ) -> tuple[int, bytes]:
        return await self._fetch(path, body, timeout_s, self._borrowed_key)

    async def _fetch(
        self, path: str, body: bytes, timeout_s: float, key: bytes
    ) -> tuple[int, bytes]:
        """With a `body`, it is a POST."""
        start = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nconnection: close\r\n"
        if body:
            start += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
        head = start.encode() + self.own_headers + key + b"\r\n"
        return await Pool(self.address).fetch(head, body, timeout_s)


def _cause(error: OSError) -> str:
    if error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    if str(error).startswith("Multiple exceptions"):  # one for each address of a name
        return "no address of it takes a connection"
    return error.strerror or str(error) or "it does not answer"
