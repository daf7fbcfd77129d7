"""The daemon of a machine that has joined a cluster: an agent, and a way through to the head."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import msgspec

from wattshed.cluster import wire
from wattshed.cluster.membership import Membership, end_membership
from wattshed.cluster.this_node import record_member
from wattshed.config.home import Home
from wattshed.config.settings import Settings
from wattshed.control import events
from wattshed.daemon.api import requests
from wattshed.daemon.api.context import Caller
from wattshed.daemon.api.listener import reply, unless_gone
from wattshed.daemon.api.nodes import daemon_status
from wattshed.daemon.maintenance import TICK_S, Stop, every
from wattshed.metering.spool import Batch
from wattshed.model.errors import WattshedError
from wattshed.model.views import Departure, MemberStatus
from wattshed.node.agent.agent import Agent
from wattshed.node.agent.logs import LogQuery

_WAIT_FOR_HEAD_S = 45.0
# The requests that may not be the head's to answer.
_LOCAL: dict[str, type[requests.Request]] = {
    "status": requests.Status,
    "shutdown": requests.Shutdown,
    "leave": requests.Leave,
}
logger = logging.getLogger(__name__)


class Member:
    def __init__(self, home: Home, membership: Membership, stop: Stop) -> None:
        self._home = home
        self._membership = membership
        self._stop = stop
        own = membership.node_home(home)
        own.create()
        self._agent = Agent(membership.name, own, Settings(), self._report, membership.address)
        self._stream: wire.Wire[wire.FromHead] | None = None
        self._turn = asyncio.Lock()
        self._joined = asyncio.Event()
        self._refusal: str | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve_stream(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Serve one stream from the head to its end. A new one ends the last."""
        stream = wire.Wire(reader, writer, wire.FROM_HEAD)
        with suppress(asyncio.CancelledError):
            async with self._alone():
                self._stream = stream
                try:
                    await self._converse(stream)
                except (msgspec.DecodeError, WattshedError) as error:
                    self._refusal = str(error)
                    logger.warning("%s", error)
                finally:
                    self._hang_up(stream)

    async def answer(
        self, caller: Caller, line: bytes, gone: Callable[[], Awaitable[object]]
    ) -> bytes:
        """Nothing, if the stream breaks first: the client then asks again."""
        try:
            request = requests.decode(line, _LOCAL)
        except ValueError:
            request = None
        match request:
            case requests.Status(of_head=False):
                return reply(self._status())
            case requests.Shutdown(restart=restart):
                caller.require_host_owner("stop this node's daemon")
                self._stop(restart)
                return reply(None)
            case requests.Leave(name=self._membership.name, force=force) if self._fault:
                return reply(await self._leave_unannounced(caller, force))
        return await unless_gone(self._ask_head(caller, line), gone)

    def close(self) -> None:
        self._agent.close()

    @property
    def _fault(self) -> str | None:
        if self._joined.is_set():
            return None
        if self._refusal:
            return f"this node cannot join its cluster: {self._refusal}"
        return f"the cluster's head, {self._membership.head}, is out of reach. Running jobs go on."

    async def _ask_head(self, caller: Caller, line: bytes) -> bytes:
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self._refusal else _WAIT_FOR_HEAD_S):
                await self._joined.wait()
        if (stream := self._stream) is None or self._fault:
            raise WattshedError(self._fault)
        answer = await stream.ask(lambda id: wire.Ask(id, caller.uid, caller.user, line))
        return answer.body if answer else b""

    async def _leave_unannounced(self, caller: Caller, force: bool) -> Departure:
        """Its attempts are killed, since no queue would ever follow or stop them again."""
        if not force:
            raise WattshedError(
                f"{self._fault} With --force, this node kills its jobs and leaves unannounced."
            )
        caller.require_host_owner("make this node leave unannounced")
        async with self._alone():
            killed = await self._agent.kill_attempts()
            end_membership(self._home)
        self._stop(True)
        return {"left": self._membership.name, "lost": killed}

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """End the stream, if there is one, and take no other meanwhile."""
        if self._stream:
            self._stream.close()
        async with self._turn:
            yield

    def _status(self) -> MemberStatus:
        return {
            **daemon_status(self._home, self._membership.name),
            "role": "member",
            "fault": self._fault,
            "refused": self._refusal is not None,
            "jobs_running": self._agent.attempts,
            "jobs_waiting": None,
        }

    async def _converse(self, stream: wire.Wire[wire.FromHead]) -> None:
        agent, own = self._agent, self._membership
        stream.send(
            wire.Hello(wire.PROTOCOL, own.name, own.identity, agent.home.path, agent.home.system)
        )
        joining = True
        while (message := await stream.receive()) is not None:
            match message:
                case wire.Configure() if joining:
                    agent.configure(message.settings)
                    await agent.join()
                    joining = False
                    self._spawn(every(TICK_S, self._look_at_devices))
                    self._spawn(every(wire.PULSE_S, partial(self._pulse, stream)))
                case wire.Configure():  # The head says it again once it has let us in.
                    agent.configure(message.settings)
                    record_member(self._home, own.name, agent.home.path, message.settings)
                    self._refusal = None
                    self._joined.set()
                case wire.Refused():
                    raise WattshedError(message.why)
                case wire.Dismissed():
                    end_membership(self._home)
                    # The client that asked for this is answered first.
                    asyncio.get_running_loop().call_later(1.0, self._stop, True)
                case _:
                    self._obey(stream, message)

    def _obey(self, stream: wire.Wire[wire.FromHead], message: wire.FromHead) -> None:
        match message:
            case wire.Code():
                self._agent.store_code(message.name, message.archive)
            case wire.Instruct():
                self._agent.carry_out(message.instruction, message.environment)
            case wire.Answer():
                stream.note_answer(message)
            case wire.Query():
                self._spawn(self._look_up(stream, message))
            case wire.DropSpans():
                self._agent.drop_spans(Batch((), message.paths))
            case wire.PruneLogs():
                self._agent.prune_logs(message.jobs)

    async def _look_up(self, stream: wire.Wire[wire.FromHead], query: wire.Query) -> None:
        found: object = None
        try:
            if isinstance(question := query.question, LogQuery):
                found = await self._agent.read_log(question)
            elif question is not None:
                found = await self._agent.take_spans(question.open_too)
            stream.send(wire.Answer(query.id, msgspec.msgpack.encode(found)))
        except WattshedError as error:
            stream.send(wire.Answer(query.id, b"", str(error)))

    async def _look_at_devices(self) -> None:
        await self._agent.check_power()
        await self._agent.refresh()

    def _pulse(self, stream: wire.Wire[wire.FromHead]) -> None:
        stream.send(wire.Pulse(time.time(), self._agent.reading, dict(self._agent.power_faults)))

    def _report(self, event: events.Event) -> None:
        if self._stream and isinstance(event, wire.NodeEvent):
            if isinstance(event, events.NodeJoined):
                self._pulse(self._stream)
            self._stream.send(event)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _hang_up(self, stream: wire.Wire[wire.FromHead]) -> None:
        stream.close()
        self._stream = None
        self._joined.clear()
        self._agent.detach()
        for task in self._tasks:
            task.cancel()
