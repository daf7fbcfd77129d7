"""The daemon of a machine that has joined a cluster: an agent, and a way through to the head."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from wattshed import __version__
from wattshed.cluster import wire
from wattshed.cluster.membership import Membership, end_membership
from wattshed.config.home import Home
from wattshed.config.settings import Settings
from wattshed.control import events
from wattshed.daemon import requests
from wattshed.daemon.call import Caller
from wattshed.daemon.listener import reply
from wattshed.metering.spool import Batch
from wattshed.model.errors import WattshedError
from wattshed.node.agent import Agent
from wattshed.node.archive import LogQuery

_PATIENCE_S = 45.0
_LOCAL = msgspec.json.Decoder(requests.Status | requests.Shutdown)
logger = logging.getLogger(__name__)


class Member:
    def __init__(self, home: Home, membership: Membership, stop: Callable[[bool], None]) -> None:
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
        self._ids = count()
        self._asked: dict[int, asyncio.Future[bytes]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one stream from the head to its end. A new one ends the last."""
        if self._stream:
            self._stream.close()
        stream = wire.Wire(reader, writer, wire.FROM_HEAD)
        with suppress(asyncio.CancelledError):
            async with self._turn:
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
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return reply(self._answer_here(caller, _LOCAL.decode(line)))
        with suppress(TimeoutError):
            await asyncio.wait_for(self._joined.wait(), 0.01 if self._refusal else _PATIENCE_S)
        if (stream := self._stream) is None or not self._joined.is_set():
            raise WattshedError(self._fault)
        id = next(self._ids)
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._asked[id] = answer
        stream.send(wire.Ask(id, caller.uid, caller.user, line))
        leaving = asyncio.ensure_future(gone())
        leaving.add_done_callback(lambda _: None if answer.done() else stream.send(wire.Gone(id)))
        try:
            return await answer
        finally:
            leaving.cancel()
            del self._asked[id]

    def close(self) -> None:
        self._agent.close()

    @property
    def _fault(self) -> str:
        if self._refusal:
            return f"this node cannot join its cluster: {self._refusal}"
        return f"the cluster's head, {self._membership.head}, is out of reach. Running jobs go on."

    def _answer_here(self, caller: Caller, request: requests.Status | requests.Shutdown) -> object:
        if isinstance(request, requests.Shutdown):
            if caller.uid != os.geteuid():
                raise WattshedError("only root may stop this node's daemon.")
            return self._stop(request.restart)
        return {
            "running": True,
            "pid": os.getpid(),
            "version": __version__,
            "home": self._home.path,
            "node": self._membership.name,
            "system": self._home.system,
            "role": "member",
            "fault": None if self._joined.is_set() else self._fault,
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
                    self._spawn(self._watch(stream))
                case wire.Configure():  # The head says it again once it has let us in.
                    agent.configure(message.settings)
                    self._refusal = None
                    self._joined.set()
                case wire.Refused():
                    raise WattshedError(message.why)
                case wire.Dismissed():
                    end_membership(self._home)
                    # The client that asked for this is answered first.
                    asyncio.get_running_loop().call_later(1.0, self._stop, False)
                case _:
                    self._obey(stream, message)

    def _obey(self, stream: wire.Wire[wire.FromHead], message: wire.FromHead) -> None:
        match message:
            case wire.Instruct():
                self._agent.carry_out(message.instruction, message.environment)
            case wire.Answer() if message.id in self._asked:
                self._asked[message.id].set_result(message.body)
            case wire.Query():
                self._spawn(self._look_up(stream, message))
            case wire.DropSpans():
                self._agent.drop_spans(Batch((), message.paths))
            case wire.PruneLogs():
                self._agent.prune_logs(message.jobs)

    async def _look_up(self, stream: wire.Wire[wire.FromHead], query: wire.Query) -> None:
        try:
            if isinstance(question := query.question, LogQuery):
                found: object = await self._agent.read_log(question)
            else:
                found = await self._agent.take_spans(question.open_too)
            stream.send(wire.Answer(query.id, msgspec.msgpack.encode(found)))
        except WattshedError as error:
            stream.send(wire.Answer(query.id, b"", str(error)))

    async def _watch(self, stream: wire.Wire[wire.FromHead]) -> None:
        while True:
            await asyncio.sleep(wire.PULSE_S)
            await self._agent.check_power()
            await self._agent.refresh()
            self._pulse(stream)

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
        self._agent.let_go()
        for task in self._tasks:
            task.cancel()
        for answer in self._asked.values():
            if not answer.done():
                answer.set_result(b"")
