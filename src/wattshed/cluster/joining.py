"""Making a machine a cluster's head or one of its members."""

import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from ipaddress import IPv4Address

from msgspec import Struct

from wattshed.client.connection import Connection
from wattshed.cluster.leaving import require_owner, restart_daemon, stand_alone
from wattshed.cluster.membership import Membership, read_membership, write_membership
from wattshed.config.home import Home
from wattshed.host.polling import wait_until
from wattshed.host.sockets import host_name
from wattshed.model.errors import BadInputError, MissingExtraError, WattshedError
from wattshed.model.text import quoted

_TICKET = re.compile(r"wattshed1/(system|user)/([0-9.]{7,15}):([0-9]{1,5})/([0-9a-f]{64})")
DEFAULT_PORT = 6380
_TIMEOUT_S = 120.0
_POLL_S = 0.25
_KEPT_PREFIXES = ("RAY_AUTH_", "RAY_TLS_", "RAY_USE_TLS")


class Ticket(Struct, frozen=True):
    """The one word that lets a machine join: where the head is, and the cluster's secret."""

    head: str
    secret: str
    system: bool

    def __str__(self) -> str:
        return f"wattshed1/{'system' if self.system else 'user'}/{self.head}/{self.secret}"


def read_ticket(text: str) -> Ticket:
    """It may stand anywhere in `text`, so the whole output of `cluster init` will do."""
    with suppress(ValueError):
        if match := _TICKET.search(text):
            return Ticket(f"{IPv4Address(match[2])}:{match[3]}", match[4], match[1] == "system")
    raise BadInputError(
        "there is no ticket on standard input. On the head, wattshed cluster init prints it."
    )


def create_cluster(
    home: Home, name: str | None, address: str | None, port: int | None, ray: str | None
) -> Membership:
    """Become a head, with a Ray of our own unless `ray` names one. A head stays as it is."""
    _check_allowed(home)
    if existing := read_membership(home):
        if existing.role == "member" or any((name, address, port, ray)):
            raise BadInputError("this node is already in a cluster. See: wattshed cluster leave")
        return existing
    if ray and home.system:
        raise BadInputError(
            "whoever may use a Ray cluster would be root, so a system queue runs its own."
        )
    head = _resolved(ray) if ray else None
    own = _own_address(address, head)
    if head is None:
        _require_free(own, port or DEFAULT_PORT)
    membership = Membership(
        role="head",
        name=_checked_name(name),
        address=own,
        head=head or f"{own}:{port or DEFAULT_PORT}",
        secret=None if ray else os.urandom(32).hex(),
        variables={k: v for k, v in os.environ.items() if ray and k.startswith(_KEPT_PREFIXES)},
    )
    _enter(home, membership, partial(_is_head, name))
    return membership


def join_cluster(home: Home, ticket: Ticket, name: str | None, address: str | None) -> Membership:
    _check_allowed(home)
    if ticket.system != home.system:
        raise BadInputError(
            "that is a system queue's cluster. First run here: sudo wattshed daemon install"
            if ticket.system
            else "that is one user's cluster, and this host's queue is a system queue."
        )
    if read_membership(home):
        raise BadInputError("this node is already in a cluster. See: wattshed cluster leave")
    _check_ticket(ticket)
    own = _own_address(address, ticket.head)
    membership = new_member(home, name, own, ticket.head, ticket.secret)
    _enter(home, membership, _has_joined)
    return membership


def new_member(
    home: Home, name: str | None, address: str, head: str, secret: str | None = None
) -> Membership:
    if os.path.exists(home.database):
        status = Connection(home).ask("status")
        if status["jobs_running"] or status["jobs_waiting"]:
            raise BadInputError("this node's own queue has unfinished jobs. Wait, or cancel them.")
    return Membership(
        role="member",
        name=_checked_name(name),
        identity=os.urandom(16).hex(),
        address=address,
        head=head,
        secret=secret,
    )


def _check_allowed(home: Home) -> None:
    require_owner(home)
    for package in ("ray", "cryptography"):
        if find_spec(package) is None:
            raise MissingExtraError("cluster", package)


def _enter(home: Home, membership: Membership, is_in: Callable[[Connection], bool]) -> None:
    """Either it works, or the node is as it was."""
    connection = Connection(home)
    write_membership(home, membership)
    try:
        restart_daemon(home)
        if not wait_until(lambda: is_in(connection), _TIMEOUT_S, _POLL_S):
            raise WattshedError(f"Ray did not come up in {_TIMEOUT_S:.0f} s. {_log_tails(home)}")
    except (WattshedError, KeyboardInterrupt):
        stand_alone(home)
        raise


def _check_ticket(ticket: Ticket) -> None:
    from wattshed.cluster.credentials import is_of_another_cluster

    host, _, port = ticket.head.rpartition(":")
    try:
        head = socket.create_connection((host, int(port)), timeout=10)
    except (OSError, OverflowError) as error:
        why = getattr(error, "strerror", None) or error
        raise WattshedError(f"the head, {ticket.head}, cannot be reached: {why}.") from None
    with head:
        if is_of_another_cluster(head, ticket.secret):
            raise BadInputError(
                f"the head at {ticket.head} has another ticket. This one is mistyped, or from an "
                "earlier cluster. On the head, wattshed cluster init prints it again."
            )


def _is_head(name: str | None, connection: Connection) -> bool:
    status = connection.ask("status")
    if name not in (None, status["node"]):
        raise BadInputError(f"--name: this queue has had jobs, so its node stays {status['node']}.")
    return status["fault"] is None


def _has_joined(connection: Connection) -> bool:
    status = connection.ask("status")
    if status.get("refused"):
        raise WattshedError(status["fault"])
    return status["role"] == "member" and status["fault"] is None


def _log_tails(home: Home) -> str:
    lines: list[str] = []
    for name in ("link.log", "ray.log"):
        with suppress(OSError), open(os.path.join(home.cluster, name), errors="replace") as log:
            lines += [line.rstrip() for line in log if line.strip()][-5:]
    return "\n".join(["Its logs end with:", *lines])


def _checked_name(name: str | None) -> str:
    if name is not None and not re.fullmatch(r"[A-Za-z][\w-]{0,62}", name, re.ASCII):
        raise BadInputError(
            f"--name: {quoted(name)} should be a letter, then letters, digits or -."
        )
    return name or host_name()


def _resolved(ray: str) -> str:
    host, _, port = ray.rpartition(":")
    try:
        return f"{socket.gethostbyname(host)}:{int(port)}"
    except (OSError, ValueError):
        raise BadInputError(
            f'--ray: {quoted(ray)} is not an address, as in "10.0.0.1:6379".'
        ) from None


def _own_address(given: str | None, head: str | None) -> str:
    """The address on the way to the head. Connecting a UDP socket sends nothing."""
    given = given or (None if head else _only_address())
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            if given:
                probe.bind((str(IPv4Address(given)), 0))
            elif head:
                probe.connect((head.rpartition(":")[0], 9))
            address: str = probe.getsockname()[0]
    except (OSError, ValueError):
        raise BadInputError(
            f"{quoted(given or head)} is not an IPv4 address that works here."
        ) from None
    if address == "127.0.0.1":  # Ray takes that one to mean "find out for yourself".
        raise BadInputError("other machines cannot reach 127.0.0.1. Give this one's --address.")
    return address


def _only_address() -> str:
    with open("/proc/net/fib_trie") as table:
        found = set(re.findall(r"([0-9.]+)\n\s+/32 host LOCAL", table.read()))
    addresses = sorted(each for each in found if not each.startswith("127."))
    if len(addresses) != 1:
        among = f" This one has {', '.join(addresses)}." if addresses else ""
        raise BadInputError(
            f"give the --address at which the other machines reach this one.{among}"
        )
    return str(addresses[0])


def _require_free(address: str, port: int) -> None:
    try:
        socket.create_server((address, port)).close()
    except (OSError, OverflowError):
        raise BadInputError(f"port {port} cannot be used here. Choose another --port.") from None
