"""A supervisor's side of frozen code: the syncer, a process that keeps a job's copy up to date.

It has the owner's rights alone, and is not among the job's processes.
"""

import json
import os
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from wattshed.config.values import packed
from wattshed.freezing.archive import Archive
from wattshed.freezing.authorship import Changes
from wattshed.freezing.redirect import Launch
from wattshed.freezing.sharing import SharedCopy
from wattshed.host.identity import Identity, IdentityError, acting_as, become
from wattshed.host.messages import receive_message, send_message
from wattshed.host.processes import exit_after
from wattshed.host.programs import set_process_name
from wattshed.host.threads import in_thread
from wattshed.model.text import as_path, printable
from wattshed.node.folder import AttemptFolder
from wattshed.node.messages import CodeOrder, Order, StartError

# A first look that takes longer is left to the syncer, where it cannot hold up a cancel.
_LOOK_S = 1.0
_SYNC_S, _MOST_OF_A_CORE = 0.5, 0.1
_RECOVERY_S = 60.0
_MOST_NOTES = 20


class FrozenCode:
    """Make it before the supervisor becomes a subreaper. Its methods may block."""

    def __init__(self, folder: AttemptFolder, order: Order, user: Identity | None) -> None:
        self.is_copied = False
        self._folder, self._user = folder, user
        self._syncer: socket.socket | None = None
        if order.code and not _is_unchanged(order.code, user):
            self._syncer = _fork(partial(_sync_copy, folder, order, order.code, user))

    @property
    def has_syncer(self) -> bool:
        return self._syncer is not None

    def redirect(
        self, order: Order, environment: dict[bytes, bytes]
    ) -> tuple[Order, dict[bytes, bytes]]:
        """What to run: the same as ordered, or the same from a copy."""
        if self._syncer is None:
            return order, environment
        words = as_path(order.directory), list(map(as_path, order.command))
        variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
        match _ask(self._syncer, [*words, variables]):
            case [str(directory), list(command), dict(variables), bool(is_copied)]:
                self.is_copied = is_copied
                return (
                    replace(
                        order, directory=packed(directory), command=tuple(map(packed, command))
                    ),
                    {os.fsencode(name): os.fsencode(value) for name, value in variables.items()},
                )
            case why:
                raise StartError(
                    f"could not copy its stored code on {order.node}: {why or 'no answer came'}. "
                    "A retry takes the present code"
                )

    def finish(self) -> tuple[str, ...]:
        """Once the job's processes are gone. Returns what its owner should know."""
        notes = _ask(self._syncer, "finish") if self._syncer else []
        return _finish_alone(self._folder, self._user) if notes is None else _texts(notes)


def finish_lost_copy(folder: AttemptFolder) -> tuple[str, ...]:
    """For an attempt whose supervisor died. On a hung mount the work goes on without us."""
    with suppress(OSError, IdentityError):
        if os.path.lexists(folder.copy_ticket):
            return _finish_alone(folder, folder.owner(), _RECOVERY_S)
    return ()


def _finish_alone(
    folder: AttemptFolder, user: Identity | None, timeout_s: float | None = None
) -> tuple[str, ...]:
    """Write back what a job wrote in a copy whose syncer has died."""

    def recover(supervisor: socket.socket) -> None:
        if user:
            become(user)
        _receive(supervisor)
        _send(supervisor, SharedCopy(folder.copy_ticket).leave())

    if not os.path.lexists(folder.copy_ticket):
        return ()
    with _fork(recover) as syncer:
        syncer.settimeout(timeout_s)
        return _texts(_ask(syncer, "finish"))


def _is_unchanged(code: CodeOrder, user: Identity | None) -> bool:
    def look() -> bool:
        with open(as_path(code.archive), "rb") as file, acting_as(user):
            return not any(Archive(file).differences())

    try:
        return in_thread(look).result(_LOOK_S)
    except Exception:  # The syncer looks again, and says what is wrong.
        return False


def _sync_copy(
    folder: AttemptFolder,
    order: Order,
    code: CodeOrder,
    user: Identity | None,
    supervisor: socket.socket,
) -> None:
    if not isinstance(ordered := _receive(supervisor), list):  # It has ended before its start.
        return None
    launch, share = Launch(*ordered), None
    try:
        with open(as_path(code.archive), "rb") as file:
            if user:
                become(user)
            changes = Changes(archive := Archive(file), code.earlier)
            # A project that was moved has taken its data along. The start then fails, and says so.
            if changes.edited and any(map(os.path.isdir, (launch.directory, archive.roots[0]))):
                share = SharedCopy(folder.copy_ticket, code.job)
                launch = share.join(archive, changes, launch, as_path(code.copy))
    except (OSError, ValueError) as error:
        return _send(supervisor, getattr(error, "strerror", None) or str(error))
    _send(supervisor, [launch.directory, launch.command, launch.environment, bool(share)])
    pause_s = _SYNC_S
    while share and not select.select([supervisor], [], [], pause_s)[0]:
        began_s = time.process_time()
        share.step()
        pause_s = max(_SYNC_S, (time.process_time() - began_s) / _MOST_OF_A_CORE)
    _receive(supervisor)  # If it has died, this ends us, and whoever recovers its attempt goes on.
    return _send(supervisor, (share.leave() if share else []) + changes.notes)


def _fork(work: Callable[[socket.socket], None]) -> socket.socket:
    """As nobody's child, and with none of the supervisor's locks and sockets."""
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        with exit_after(), suppress(EOFError, ConnectionError):
            if os.fork() == 0:
                os.closerange(3, theirs.fileno())
                os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
                set_process_name("wattshed-copy")
                work(theirs)
    theirs.close()
    with suppress(ChildProcessError):
        os.waitpid(child, 0)
    return ours


def _ask(syncer: socket.socket, question: object) -> object:
    """None if it has died. The job's owner can kill it."""
    try:
        _send(syncer, question)
        return _receive(syncer)
    except (OSError, EOFError, ValueError):
        return None


def _send(other: socket.socket, value: object) -> None:
    """The standard library's JSON carries paths that are not UTF-8."""
    send_message(other, json.dumps(value).encode())


def _receive(other: socket.socket) -> Any:
    return json.loads(receive_message(other, other.gettimeout()))


def _texts(notes: object) -> tuple[str, ...]:
    return tuple(printable(str(n)) for n in notes[:_MOST_NOTES]) if isinstance(notes, list) else ()
