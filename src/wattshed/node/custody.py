"""Taking charge of an attempt: run it if nobody has, or clear up after whoever was running it.

Any number of supervisors may be started for one attempt. The lock and the claim see to it that
its command runs at most once.
"""

import os
import socket
import time

import msgspec

from wattshed.host import sockets
from wattshed.host.files import try_lock
from wattshed.host.git import git_state
from wattshed.host.processes import boot_id, families, has_variable
from wattshed.model.job import GRACE_S, GitState, Outcome, Usage
from wattshed.model.text import unpack
from wattshed.node.channel import Channel
from wattshed.node.command import environment_of
from wattshed.node.folder import AttemptFolder
from wattshed.node.messages import Claim, Command, ExitRecord, Order
from wattshed.node.ports import reserve_port
from wattshed.node.supervisor import Supervisor
from wattshed.node.termination import Termination

_RETRY_S = 0.5
_STEP_S = 0.1


def take_charge(folder: AttemptFolder, connection: socket.socket) -> None:
    """`connection` brings an order to run the attempt, or to halt it."""
    channel = Channel(connection)
    commands: list[Command] = []
    while channel.open and not commands:
        commands = channel.receive()
    if not commands or try_lock(folder.lock) is None or folder.exit_record():
        return
    first, *early = commands
    if folder.is_claimed():
        record = _clear_up(folder)
    elif isinstance(first, Order):
        record = _run(folder, first, channel, early)
    else:
        record = ExitRecord(Outcome(time.time(), cause="lost", detail="it never started"))
    _record(folder, record)
    connection.close()  # The agent need not wait for the disk.
    folder.sync_exit_record()


def _run(folder: AttemptFolder, order: Order, channel: Channel, early: list[Command]) -> ExitRecord:
    os.umask(order.umask)
    port, token = reserve_port() or (None, None)
    environment = environment_of(order, port)
    git = git_state(unpack(order.directory), environment) if order.records_git else None
    claim = Claim(boot_id(), order.grace_s, msgspec.convert(git, GitState) if git else None)
    listener = sockets.listen(folder.socket)
    folder.write_claim(claim)
    record = Supervisor(folder, order, claim).run(environment, listener, channel, early)
    if token:
        token.close()
    return record


def _clear_up(folder: AttemptFolder) -> ExitRecord:
    """The supervisor died. End what is left of its job, so that the devices are really free."""
    claim, status = folder.claim(), folder.status()
    usage = status.sample.usage if status else Usage()
    if claim is not None and claim.boot_id != boot_id():
        last_seen_s = status.sample.at_s if status else 0.0
        return ExitRecord(Outcome(last_seen_s, cause="lost", detail="the machine restarted"), usage)
    mark = b"WATTSHED_PROGRESS_FILE=" + os.fsencode(folder.progress)
    # A process that has dropped the mark still shares a session with one that had it.
    sessions = {each.session for each in families(lambda process: has_variable(process.pid, mark))}
    ending = Termination(
        lambda: families(lambda each: each.session in sessions or has_variable(each.pid, mark)),
        claim.grace_s if claim else GRACE_S,
        hang_up=True,
    )
    while not ending.step():
        time.sleep(_STEP_S)
    return ExitRecord(Outcome(time.time(), cause="lost", detail="its supervisor died"), usage)


def _record(folder: AttemptFolder, record: ExitRecord) -> None:
    """On a full disk, hold on to the exit status until there is room for it."""
    while os.path.isdir(folder.path):
        try:
            return folder.write_exit_record(record)
        except OSError:
            time.sleep(_RETRY_S)
    return None
