"""The head's side of a cluster: which machines belong to it, and the stream to each."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from wattshed.cluster import wire
from wattshed.config.home import Home
from wattshed.config.settings import Settings
from wattshed.control import events
from wattshed.control.instructions import NodeInstruction, Start
from wattshed.daemon.api.context import Caller
from wattshed.daemon.api.listener import Serve
from wattshed.daemon.engine import Engine
from wattshed.host.log_file import Piece
from wattshed.metering.spool import Batch
from wattshed.model.errors import WattshedError
from wattshed.model.machines.device import Node
from wattshed.model.measurements.readings import Reading
from wattshed.node.agent.logs import LogQuery
from wattshed.node.agent.orders import code_name
from wattshed.store.database import StoreError

logger = logging.getLogger(__name__)


class Enrolled(Struct, frozen=True):
    """A member as it was when it last joined."""

    identity: str
    home: str
    node: Node


class RemoteNode:
    """The `NodeLink` to a member. It lasts as long as its stream."""

    reading: Reading

    def __init__(self, hello: wire.Hello, stream: wire.Wire[wire.FromMember], head: Home) -> None:
        self.name = hello.name
        self.hello = hello
        self.home = Home(hello.home, hello.system)
        self.stream = stream
        self.power_faults: Mapping[str, str | None] = {}
        # How far its clock is behind ours. A slow message adds to it, so the least is kept.
        self.lag_s = float("inf")
        self._head = head
        self._code_sent: str | None = None

    def configure(self, settings: Settings) -> None:
        self.stream.send(wire.Configure(settings))

    def carry_out(self, instruction: NodeInstruction, environment: Mapping[str, str]) -> None:
        if isinstance(instruction, Start) and instruction.job.spec.code:
            self._send_code(code_name(instruction.job))
        self.stream.send(wire.Instruct(instruction, dict(environment)))

    async def read_log(self, query: LogQuery) -> Piece | None:
        piece: Piece | None = await self._ask(query, Piece | None)
        return piece

    def prune_logs(self, jobs: Sequence[int]) -> None:
        self.stream.send(wire.PruneLogs(tuple(jobs)))

    async def take_spans(self, open_too: bool) -> Batch:
        batch: Batch = await self._ask(wire.SpansQuery(open_too), Batch)
        return batch

    def drop_spans(self, batch: Batch) -> None:
        self.stream.send(wire.DropSpans(batch.paths))

    async def has_heard(self) -> bool:
        """Waits until all that was sent has arrived, or the node is out of reach."""
        try:
            await self._ask(None, None)
        except WattshedError:
            return False
        return True

    def note_pulse(self, pulse: wire.Pulse, now_s: float) -> None:
        self.reading, self.power_faults = pulse.reading, pulse.power_faults
        self.lag_s = min(now_s - pulse.at_s, self.lag_s + 0.1)

    def _send_code(self, name: str) -> None:
        if name != self._code_sent:
            with suppress(OSError):  # The job then fails to start, and says why.
                self.stream.send(wire.Code(name, Path(self._head.code, name).read_bytes()))
                self._code_sent = name

    async def _ask(self, question: LogQuery | wire.SpansQuery | None, kind: Any) -> Any:
        answer = None
        with suppress(TimeoutError):
            async with asyncio.timeout(wire.SILENCE_S):
                answer = await self.stream.ask(lambda id: wire.Query(id, question))
        if answer is None:
            raise WattshedError(f"{self.name} is out of reach.")
        if answer.error:
            raise WattshedError(answer.error)
        return msgspec.msgpack.decode(answer.body, type=kind)


class Head:
    def __init__(self, engine: Engine) -> None:
        self.name = engine.agent.name
        self.members = engine.store.fact("members", dict[str, Enrolled]) or {}
        # Whether Ray answers. While it does not, a silent member is not taken to be at fault.
        self.transport_works = False
        # The members that are within reach.
        self.remotes: dict[str, RemoteNode] = {}
        self._engine = engine
        self._lost_at_s: dict[str, float] = {}
        self._refused: dict[str, tuple[str, float]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        for name, member in self.members.items():
            engine.homes[name] = Home(member.home, engine.home.system)
            self._lose(member.node)

    @property
    def refusals(self) -> dict[str, str]:
        """By name: why a machine is being turned away. One that has stopped trying is forgotten."""
        since_s = time.monotonic() - wire.SILENCE_S
        return {name: why for name, (why, at_s) in self._refused.items() if at_s > since_s}

    def note_transport(self, works: bool) -> None:
        self.transport_works = works

    def ping(self) -> None:
        for remote in self.remotes.values():
            remote.stream.send(wire.Ping())

    def expire_lost_nodes(self) -> None:
        now_s = time.monotonic()
        for name, lost_at_s in list(self._lost_at_s.items()):
            if not self.transport_works:
                self._lost_at_s[name] = now_s
            elif now_s > lost_at_s + self._engine.settings.give_up_after_s:
                self._engine.dispatch(events.NodeOverdue(time.time(), name))

    def dismiss(self, name: str) -> RemoteNode | None:
        """The link on which it was told, if any."""
        remaining = {each: member for each, member in self.members.items() if each != name}
        fleet = self._engine.state.fleet
        drained = fleet.drained - {name, *(device.id for device in fleet.nodes[name].devices)}
        self._engine.save_facts(members=remaining, drained=sorted(drained))
        self.members = remaining
        self._lost_at_s.pop(name, None)
        self._engine.nodes.pop(name, None)
        if remote := self.remotes.pop(name, None):
            remote.stream.send(wire.Dismissed())
        self._engine.dispatch(events.NodeLeft(time.time(), name))
        self._engine.dispatch(events.Drained(time.time(), drained))
        return remote

    async def serve_stream(
        self, serve: Serve, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Serve one member's stream to its end."""
        stream = wire.Wire(reader, writer, wire.FROM_MEMBER)
        with suppress(asyncio.CancelledError):
            try:
                if isinstance(hello := await stream.receive(), wire.Hello):
                    await self._converse(serve, hello, stream)
            except msgspec.DecodeError as error:
                logger.warning("a member sent what this version cannot read: %s", error)
        stream.close()

    async def _converse(
        self, serve: Serve, hello: wire.Hello, stream: wire.Wire[wire.FromMember]
    ) -> None:
        remote, gone = RemoteNode(hello, stream, self._engine.home), dict[int, asyncio.Event]()
        if not self._admit(remote, self._objection(hello)):
            return
        remote.configure(self._engine.settings)
        try:
            while (message := await stream.receive()) is not None:
                match message:
                    case wire.Pulse():
                        remote.note_pulse(message, time.time())
                    case wire.Answer():
                        stream.note_answer(message)
                    case wire.Ask():
                        gone[message.id] = asyncio.Event()
                        task = asyncio.create_task(_answer(serve, remote, message, gone))
                        self._tasks.add(task)
                        task.add_done_callback(self._tasks.discard)
                    case wire.Gone() if message.id in gone:
                        gone[message.id].set()
                    case events.Event():
                        self._hear(remote, message)
        finally:
            stream.close()
            for event in gone.values():
                event.set()
            if self.remotes.get(remote.name) is remote:
                del self.remotes[remote.name], self._engine.nodes[remote.name]
                self._lose(self._engine.state.fleet.nodes[remote.name])

    def _hear(self, remote: RemoteNode, event: events.Event) -> None:
        if isinstance(event, events.NodeJoined):
            # Its name may have been taken since it said hello.
            objection = self._objection(remote.hello) or self._clash(event.node)
            if self._admit(remote, objection or self._record(remote, event.node)):
                self._enroll(remote)
        if self.remotes.get(remote.name) is remote:
            self._engine.dispatch(replace(event, at_s=time.time()))

    def _record(self, remote: RemoteNode, node: Node) -> str | None:
        """Why it cannot be a member. One that the next daemon would not know must get no job."""
        members = self.members | {
            remote.name: Enrolled(remote.hello.identity, remote.home.path, node)
        }
        try:
            if members != self.members:
                self._engine.store.save((), {"members": members})
        except StoreError as error:
            return None if remote.name in self.members else f"{error}."
        self.members = members
        return None

    def _enroll(self, remote: RemoteNode) -> None:
        engine, name = self._engine, remote.name
        if (earlier := self.remotes.get(name)) and earlier is not remote:
            earlier.stream.close()
        self.remotes[name] = engine.nodes[name] = remote
        engine.homes[name] = remote.home
        remote.configure(engine.settings)  # They may have changed while it was joining.
        self._lost_at_s.pop(name, None)
        self._refused.pop(name, None)
        logger.info("%s has joined", name)

    def _lose(self, node: Node) -> None:
        self._lost_at_s[node.name] = time.monotonic()
        self._engine.dispatch(events.NodeLost(time.time(), node))

    def _admit(self, remote: RemoteNode, objection: str | None) -> bool:
        if objection:
            self._refused[remote.name] = objection, time.monotonic()
            remote.stream.send(wire.Refused(objection))
            remote.stream.close()
        return objection is None

    def _objection(self, hello: wire.Hello) -> str | None:
        known = self.members.get(hello.name)
        if hello.protocol != wire.PROTOCOL:
            return "it and the head have versions of wattshed that differ too much. Upgrade both."
        if hello.system != self._engine.home.system:
            return "a system queue and a user's own cannot be in one cluster."
        if hello.name == self.name:
            return f"the head is called {hello.name} too. Join with another --name."
        if known and known.identity != hello.identity:
            return (
                f"another machine joined as {hello.name}. Join with another --name, or if that one "
                f"has gone for good, run: wattshed cluster leave {hello.name}"
            )
        return None

    def _clash(self, node: Node) -> str | None:
        ids = {device.id for device in node.devices}
        for other in self._engine.state.fleet.nodes.values():
            if other.name != node.name and not ids.isdisjoint(each.id for each in other.devices):
                return f"{other.name} has a GPU with the same UUID as one of {node.name}'s."
        return None


async def _answer(
    serve: Serve, remote: RemoteNode, ask: wire.Ask, gone: dict[int, asyncio.Event]
) -> None:
    try:
        body = await serve(Caller(ask.uid, ask.user, remote.name), ask.request, gone[ask.id].wait)
        remote.stream.send(wire.Answer(ask.id, body))
    finally:
        del gone[ask.id]
