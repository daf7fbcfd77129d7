"""Starting a job's command: its port, its environment, its directory and its rights."""

import fcntl
import os
import shutil
import socket
import subprocess
import termios
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from wattshed.host.identity import Identity, acting_as, become
from wattshed.model.text import unpack
from wattshed.node.messages import Order, StartError

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126
# Below the kernel's range for outgoing connections, and clear of PyTorch's default of 29500.
_FIRST_PORT, _PORTS = 20000, 9000


def reserve_port(held: ExitStack) -> int | None:
    """A free port, which every other supervisor on the host keeps off until `held` closes.

    So two launches of torchrun never want the same one.
    """
    start = int.from_bytes(os.urandom(2))
    for step in range(200):
        port = _FIRST_PORT + (start + step) % _PORTS
        token = socket.socket(socket.AF_UNIX)
        try:
            token.bind(f"\0wattshed-port-{port}")
            with socket.socket() as trial:
                trial.bind(("", port))
        except OSError:
            token.close()
        else:
            held.enter_context(token)
            return port
    return None


def environment_of(order: Order, port: int | None) -> dict[bytes, bytes]:
    environment = {unpack(name): unpack(value) for name, value in order.environment.items()}
    if port is not None:
        # torchrun ignores the first and obeys the second.
        environment |= dict.fromkeys((b"MASTER_PORT", b"PET_MASTER_PORT"), b"%d" % port)
    return environment


def check_directory(order: Order, user: Identity | None) -> None:
    with _failing_to(f"enter its directory on {order.node}"), acting_as(user):
        os.stat(os.path.join(unpack(order.directory), b"."))


def start_command(
    order: Order,
    environment: dict[bytes, bytes],
    streams: Sequence[int],
    user: Identity | None,
    port: int | None,
    enter: Callable[[], None] | None,
) -> subprocess.Popen[bytes]:
    """Start it in a session of its own. Only an interactive job gets a controlling terminal."""
    command = [unpack(word) for word in order.command]
    if _is_conda_run(command, environment, user):
        # Otherwise it prints nothing until the end, and nothing at all if the job is stopped.
        command.insert(2, b"--no-capture-output")
    if order.host:
        host = order.host.encode()
        command = [
            w.replace(b"{host}", host).replace(b"{port}", b"%d" % (port or 0)) for w in command
        ]
    directory = unpack(order.directory)
    takes_terminal = order.interactive and os.isatty(streams[0])

    def prepare() -> None:
        if enter:
            enter()
        if user:  # Popen would enter the directory while it is still root.
            become(user)
            os.chdir(directory)
        if takes_terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    with _failing_to(f"start its command on {order.node}"):
        return subprocess.Popen(
            command,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            cwd=None if user else directory,
            env=environment,
            umask=order.umask,
            start_new_session=True,
            preexec_fn=prepare if enter or user or takes_terminal else None,
        )


def _is_conda_run(
    command: list[bytes], environment: dict[bytes, bytes], user: Identity | None
) -> bool:
    """Some link that name to mamba or micromamba, which fail on conda's options."""
    if os.path.basename(command[0]) != b"conda" or command[1:2] != [b"run"]:
        return False
    path = os.fsdecode(environment.get(b"PATH", b""))
    with acting_as(user):
        found = shutil.which(command[0], path=path) or command[0]
        return b"mamba" not in os.path.basename(os.path.realpath(found))


@contextmanager
def _failing_to(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        raise StartError(f"could not {what}: {why}", code) from None
