"""From a request to the function that serves it, and from that to the reply."""

import inspect
import logging
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from wattshed.daemon.accounting import Accountant
from wattshed.daemon.api import (
    changes,
    devices,
    history,
    nodes,
    plan,
    requests,
    reservations,
    services,
)
from wattshed.daemon.api.code import CodeChecks
from wattshed.daemon.api.context import Call, Caller
from wattshed.daemon.api.doctor import doctor
from wattshed.daemon.api.jobs import listing, reading
from wattshed.daemon.api.listener import failure, reply, unless_gone
from wattshed.daemon.api.submission import submit
from wattshed.daemon.cluster.head import Head
from wattshed.daemon.engine import Engine
from wattshed.daemon.maintenance import Reloader, Stop
from wattshed.host.identity import user_name
from wattshed.model.errors import BadInputError, WattshedError

logger = logging.getLogger(__name__)


class Server:
    def __init__(
        self, engine: Engine, head: Head, accountant: Accountant, reloader: Reloader, stop: Stop
    ) -> None:
        self._owner = Caller(os.geteuid(), user_name(os.geteuid()), engine.agent.name)
        self._engine = engine
        self._reloader = reloader
        # By user: when they were last told how jobs stand.
        self._looked_at_s: dict[str, float] = {}
        checks = CodeChecks()
        self._handlers: dict[str, Callable[[Call, Any], object]] = {
            "list": partial(reading.list_jobs, checks),
            "overview": partial(listing.overview, checks),
            "search": listing.search,
            "risks": reading.risks,
            "results": reading.results,
            "trace": partial(reading.trace, engine.traces),
            "show": partial(reading.show, checks),
            "wait": partial(reading.wait, engine.on_saved),
            "find": reading.find,
            "log": reading.log,
            "groups": reading.groups,
            "submit": partial(submit, engine),
            "cancel": partial(changes.cancel, engine),
            "requeue": partial(changes.requeue, engine),
            "signal": partial(changes.send_signal, engine),
            "hold": partial(changes.hold, engine),
            "release": partial(changes.release, engine),
            "edit": partial(changes.edit, engine),
            "retry": partial(changes.retry, engine),
            "services": services.list_services,
            "sleep": partial(services.sleep, engine),
            "ceiling": partial(services.set_ceiling, engine),
            "plan": plan.plan,
            "explain": plan.explain,
            "devices": partial(devices.list_devices, engine.agent),
            "drain": partial(devices.drain, engine),
            "reservations": reservations.list_reservations,
            "reserve": partial(reservations.reserve, engine),
            "unreserve": partial(reservations.unreserve, engine),
            "nodes": partial(nodes.list_nodes, head),
            "status": partial(nodes.status, head),
            "leave": partial(nodes.leave, engine, head),
            "shutdown": partial(nodes.shut_down, stop),
            "cost": history.cost,
            "history": partial(history.history, accountant),
            "prune": partial(history.prune_all, engine),
            # Not a field of "prune": an older daemon would ignore that, and prune everyone's.
            "prunemine": partial(history.prune_mine, engine),
            "doctor": partial(doctor, engine, head, reloader),
        }
        self.kinds: dict[str, type[requests.Request]] = {
            op: inspect.signature(handler).parameters["request"].annotation
            for op, handler in self._handlers.items()
        }

    async def answer(
        self, caller: Caller, line: bytes, gone: Callable[[], Awaitable[object]]
    ) -> bytes:
        if not self._engine.home.system:  # Its owner may have another name on another node.
            caller = self._owner._replace(node=caller.node)
        try:
            return await self._serve(caller, self._decode(line), gone)
        except WattshedError as error:
            return failure(error)
        except Exception as error:
            logger.exception("a request failed")
            log = self._engine.home.daemon_log
            return failure(WattshedError(f"the daemon could not do that ({error!r}). See {log}"))

    def _decode(self, line: bytes) -> requests.Request:
        try:
            return requests.decode(line, self.kinds)
        except ValueError as error:
            system = self._engine.home.system
            restart = "sudo systemctl restart wattshed" if system else "wattshed daemon stop"
            raise BadInputError(
                f"the daemon does not understand the request: {error}. "
                f"After an upgrade, run: {restart}"
            ) from None

    async def _serve(
        self, caller: Caller, request: requests.Request, gone: Callable[[], Awaitable[object]]
    ) -> bytes:
        await self._reloader.reload()
        call = Call(self._engine, caller, self._looked_at_s)
        if self._reloader.settings_fault and request.op != "doctor":
            call.warnings.append(f"{self._reloader.settings_fault} The last good settings hold.")
        answer = self._handlers[request.op](call, request)
        if inspect.iscoroutine(answer):
            # A wait may last for weeks, so it is dropped when its client goes.
            answer = await (unless_gone(answer, gone) if request.op == "wait" else answer)
        if request.op in ("list", "overview", "results", "show", "wait"):
            self._looked_at_s[call.user] = time.time()
        return reply(answer, call.warnings, call.notes)
