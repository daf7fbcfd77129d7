"""The Ray actor on each member, which joins the head's stream to the member's own daemon."""

import asyncio
import os
import pwd

from wattshed.client.connection import Connection
from wattshed.cluster.joining import new_member
from wattshed.cluster.leaving import restart_daemon
from wattshed.cluster.membership import head_socket, read_membership, write_membership
from wattshed.config.home import Home, default_home
from wattshed.host import sockets
from wattshed.model.errors import WattshedError

CHUNK_BYTES = 64 << 10  # Small enough for Ray to send inline, and not through its object store.


class Relay:
    """One stream at a time. Its caller waits for each `send` before the next, which keeps order."""

    async def open(self, head: str | None, address: str) -> None:
        """`head` is given in a Ray cluster that is not ours, whose nodes join unasked."""
        home = Home(os.environ.get("WATTSHED_HOME") or default_home())
        await asyncio.to_thread(_start_member, home, head, address)
        connection = sockets.connect(head_socket(home))
        self._reader, self._writer = await asyncio.open_unix_connection(sock=connection)

    async def send(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    async def receive(self) -> bytes:
        """Nothing, once the stream has ended."""
        return await self._reader.read(CHUNK_BYTES)

    async def close(self) -> None:
        self._writer.close()


def _start_member(home: Home, head: str | None, address: str) -> None:
    membership = read_membership(home)
    if membership is None and head is not None and not home.system:
        membership = new_member(home, None, address, head)
        write_membership(home, membership)
        restart_daemon(home)
    if membership is None or membership.role != "member":
        raise WattshedError(f"{address} is not a member of this cluster.")
    if membership.secret:  # A daemon that we start must not take Ray's HOME for the user's.
        os.environ["HOME"] = pwd.getpwuid(os.getuid()).pw_dir
    # One that was told to stop has removed its socket, and is about to stop our own Ray too.
    Connection(home).ask("status", start=not membership.secret or os.path.exists(home.socket))
