"""What is sent, whatever the protocol."""

from collections.abc import Callable, Sequence

from msgspec import Struct


class Workload(Struct, frozen=True):
    path: str
    body: Callable[[int], bytes]  # of a point's request by its number, or of a probe by -1
    description: str
    headers: dict[str, str] = {}
    streams: bool = False
    # What to send instead if the server refuses this, which uses an extension.
    plainer: "Workload | None" = None


def in_turn(bodies: Sequence[bytes]) -> Callable[[int], bytes]:
    return lambda number: bodies[max(number, 0) % len(bodies)]
