"""What the queue's devices did over a period, as the daemon tells it."""

from msgspec import Struct

from wattshed.model.device import Device
from wattshed.model.ledger import Entry


class CardSpan(Struct, frozen=True, array_like=True):
    """All that one GPU used for a while. What is neither idle nor an outsider's is our jobs'."""

    device: str
    node: str
    start_s: float
    end_s: float
    energy_j: float
    idle_s: float
    idle_j: float
    outsider_s: float
    outsider_j: float


class History(Struct, frozen=True):
    """`entries` overlap the period, and are whole. `spans` are cut to it."""

    now_s: float
    start_s: float
    end_s: float
    devices: tuple[Device, ...]
    entries: tuple[Entry, ...]
    spans: tuple[CardSpan, ...]
