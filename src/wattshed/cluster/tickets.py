"""The one word that lets a machine join: where the head is, and the cluster's secret."""

import re
from ipaddress import IPv4Address

from msgspec import Struct

from wattshed.model.errors import BadInputError

_TICKET = re.compile(r"wattshed1/(system|user)/([0-9.]{7,15}):([0-9]{1,5})/([0-9a-f]{64})")


class Ticket(Struct, frozen=True):
    head: str
    secret: str
    system: bool

    def __str__(self) -> str:
        return f"wattshed1/{'system' if self.system else 'user'}/{self.head}/{self.secret}"


def read_ticket(text: str) -> Ticket:
    """It may stand anywhere in `text`, so the whole output of `cluster init` will do."""
    try:
        if match := _TICKET.search(text):
            return Ticket(f"{IPv4Address(match[2])}:{match[3]}", match[4], match[1] == "system")
    except ValueError:
        pass
    raise BadInputError(
        "there is no ticket on standard input. On the head, wattshed cluster init prints "
        "the command to run here."
    )
