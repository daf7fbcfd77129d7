"""A supervisor's first steps: run the attempt if nobody has, or clear up after whoever was.

Any number of supervisors may be started for one attempt. The lock and the claim see to it that
its command runs at most once.
"""

import os
import socket
import time
from contextlib import ExitStack

import msgspec

from wattshed.hardware import claims
from wattshed.host import sockets
from wattshed.host.files import lock_against_cleaners, try_lock
from wattshed.host.git import git_state
from wattshed.host.identity import Identity, IdentityError, ask_as, identity_of
from wattshed.host.processes import boot_id
from wattshed.host.threads import in_thread
from wattshed.model.jobs.attempt import Outcome
from wattshed.model.jobs.spec import GitState
from wattshed.model.text import unpack
from wattshed.node.enclosure.cgroup import new_cgroup
from wattshed.node.ending import recover
from wattshed.node.folder import AttemptFolder
from wattshed.node.messages import Claim, Command, ExitRecord, Halt, Order
from wattshed.node.supervisor.command import environment_of, reserve_port
from wattshed.node.supervisor.connections import Channel
from wattshed.node.supervisor.supervisor import Supervisor

_RETRY_S = 0.5
_GIT_TIMEOUT_S = 10.0
_GIT_STATE: msgspec.json.Decoder[GitState | None] = msgspec.json.Decoder(GitState | None)


def supervise(folder: AttemptFolder, connection: socket.socket) -> None:
    """`connection` brings an order to run the attempt, or to halt it."""
    channel = Channel(connection)
    commands: list[Command] = []
    while channel.open and not commands:
        commands = channel.receive()
    try:
        if not commands or try_lock(folder.lock) is None or folder.exit_record():
            return
    except FileNotFoundError:  # Another ran it, and the agent has since cleared it away.
        return
    lock_against_cleaners(folder.path)
    first, *early = commands
    with ExitStack() as held:
        # The agent need not wait for the disk, or for a thread or child that is stuck.
        held.callback(sockets.hang_up, connection)
        if folder.is_claimed():
            record = recover(folder)
        elif isinstance(first, Order):
            record = _run(folder, first, channel, early, held)
        else:
            reason = first.reason if isinstance(first, Halt) else None
            never = Outcome(time.time(), stopped=reason, cause="lost", detail="it never started")
            record = ExitRecord(never)
        _record(folder, record)
    folder.sync_exit_record()


def _run(
    folder: AttemptFolder, order: Order, channel: Channel, early: list[Command], held: ExitStack
) -> ExitRecord:
    if order.obstacle:
        return ExitRecord(Outcome(time.time(), cause="lost", detail=order.obstacle))
    try:
        if order.claimant:
            held.enter_context(claims.take(order.claimant, order.gpus))
        user = identity_of(order.owner.name, order.owner.uid) if order.owner else None
    except claims.TakenError as error:
        return ExitRecord(Outcome(time.time(), cause="gpu_taken", detail=str(error), seconds=0.0))
    except IdentityError as error:
        return ExitRecord(Outcome(time.time(), cause="not_started", detail=f"{order.node} {error}"))
    os.umask(order.umask | (0o022 if user else 0))
    environment = environment_of(order, order.rendezvous_port or reserve_port(held))
    git = _git_state(order, environment, user) if order.records_git else None
    port, uid = reserve_port(held) if order.host else None, user and user.uid
    began_s, cgroup = time.monotonic(), new_cgroup(folder, order)
    claim = Claim(boot_id(), order.grace_s, git, port=port, uid=uid, began_s=began_s, cgroup=cgroup)
    listener = sockets.listen(folder.socket)
    held.callback(sockets.hang_up, listener)
    os.makedirs(folder.own, mode=0o700, exist_ok=True)
    if user:
        _give_files_to(user, folder, order)
    folder.write_claim(claim)
    supervisor = Supervisor(folder, order, claim, user)
    held.callback(supervisor.connections.hang_up)
    supervisor.serve(listener, channel, early)
    return supervisor.run(environment)


def _git_state(
    order: Order, environment: dict[bytes, bytes], user: Identity | None
) -> GitState | None:
    """git is found on the user's PATH, and runs whatever their checkout tells it to."""

    def ask() -> bytes:
        return msgspec.json.encode(git_state(unpack(order.directory), environment))

    try:
        if user:
            return _GIT_STATE.decode(ask_as(user, ask, _GIT_TIMEOUT_S))
        return _GIT_STATE.decode(in_thread(ask).result(_GIT_TIMEOUT_S))
    except (msgspec.DecodeError, UnicodeError, TimeoutError):
        return None


def _give_files_to(user: Identity, folder: AttemptFolder, order: Order) -> None:
    """Each of these names lies in a folder of root's, so the user cannot have made it a link."""
    theirs = [os.fsencode(folder.own), *([os.fsencode(folder.socket)] if order.interactive else [])]
    theirs.append(unpack(order.log_folder))
    os.makedirs(theirs[-1], mode=0o700, exist_ok=True)
    for path in theirs:
        os.chown(path, user.uid, user.gid)
    os.chmod(folder.path, 0o711)


def _record(folder: AttemptFolder, record: ExitRecord) -> None:
    """On a full disk, hold on to the exit status until there is room for it."""
    while os.path.isdir(folder.path):
        try:
            return folder.write_exit_record(record)
        except OSError:
            time.sleep(_RETRY_S)
    return None
