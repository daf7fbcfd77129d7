"""The daemon's socket. No request, however wrong, can end the daemon.

A connection carries one request. The reply is a line with a header and then, unless that holds an
`error`, a line with the answer. Both are JSON.
"""

import asyncio
import inspect
import logging
import os
import pwd
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from operator import or_
from typing import Any

import msgspec

from wattshed.client.connection import MAX_REQUEST_BYTES
from wattshed.daemon import changes, outlook, queries, requests
from wattshed.daemon.call import Call
from wattshed.daemon.doctor import doctor
from wattshed.daemon.engine import Engine
from wattshed.daemon.submission import submit
from wattshed.daemon.upkeep import Upkeep
from wattshed.daemon.waiting import Waiters
from wattshed.host.sockets import peer
from wattshed.model.errors import BadInputError, WattshedError

_READ_TIMEOUT_S = 60.0
logger = logging.getLogger(__name__)


class Server:
    def __init__(self, engine: Engine, upkeep: Upkeep, stop: Callable[[], None]) -> None:
        self._engine = engine
        self._upkeep = upkeep
        waiters = Waiters()
        engine.on_saved = waiters.notice
        self._handlers: dict[type[requests.Request], Callable[[Call, Any], object]] = {
            requests.Submit: submit,
            requests.List: queries.list_jobs,
            requests.Show: queries.show,
            requests.Devices: queries.devices,
            requests.Groups: queries.groups,
            requests.Status: queries.status,
            requests.Plan: outlook.plan,
            requests.Explain: outlook.explain,
            requests.Wait: waiters.wait,
            requests.Cancel: changes.cancel,
            requests.Hold: changes.hold,
            requests.Release: changes.release,
            requests.Edit: changes.edit,
            requests.Retry: changes.retry,
            requests.Drain: changes.drain,
            requests.Prune: upkeep.prune,
            requests.History: upkeep.accountant.history,
            requests.Doctor: partial(doctor, upkeep),
            requests.Shutdown: lambda call, request: stop(),
        }
        self._decoder = msgspec.json.Decoder(reduce(or_, self._handlers))

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            writer.write(await self._reply(reader, peer(writer.get_extra_info("socket"))[1]))
            await writer.drain()
        writer.close()

    async def _reply(self, reader: asyncio.StreamReader, uid: int) -> bytes:
        call = Call(self._engine, _user_name(uid))
        try:
            if uid != os.geteuid():
                raise WattshedError("this queue belongs to another user.")
            answer = msgspec.json.encode(await self._answer(call, await self._read(reader), reader))
        except WattshedError as error:
            return _line({"error": str(error), "status": error.exit_status})
        except Exception as error:
            logger.exception("a request failed")
            message = (
                f"the daemon could not do that ({error!r}). See {self._engine.home.daemon_log}"
            )
            return _line({"error": message, "status": 1})
        return _line({"warnings": call.warnings, "notes": call.notes}) + answer + b"\n"

    async def _read(self, reader: asyncio.StreamReader) -> requests.Request:
        try:
            line = await asyncio.wait_for(reader.readline(), _READ_TIMEOUT_S)
        except (TimeoutError, ConnectionError):
            raise BadInputError("the request did not arrive.") from None
        except ValueError:
            limit = MAX_REQUEST_BYTES >> 20
            raise BadInputError(f"the request is larger than the limit of {limit} MiB.") from None
        try:
            request: requests.Request = self._decoder.decode(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadInputError(
                f"the daemon does not understand the request: {error}. "
                "After an upgrade, run: wattshed daemon stop"
            ) from None
        return request

    async def _answer(
        self, call: Call, request: requests.Request, reader: asyncio.StreamReader
    ) -> object:
        await self._upkeep.reload_files()
        if self._upkeep.settings_fault and not isinstance(request, requests.Doctor):
            call.warnings.append(f"{self._upkeep.settings_fault} The last good settings hold.")
        answer = self._handlers[type(request)](call, request)
        if not inspect.iscoroutine(answer):
            return answer
        if not isinstance(request, requests.Wait):
            return await answer
        # A wait may last for weeks, so it is dropped when its client goes.
        waiting = asyncio.create_task(answer)
        gone = asyncio.create_task(_until_closed(reader))
        gone.add_done_callback(lambda _: waiting.cancel())
        try:
            return await waiting
        finally:
            gone.cancel()


async def _until_closed(reader: asyncio.StreamReader) -> None:
    with suppress(OSError):
        await reader.read(1)


def _line(header: dict[str, object]) -> bytes:
    return msgspec.json.encode(header) + b"\n"


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
