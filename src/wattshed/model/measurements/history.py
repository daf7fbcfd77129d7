"""What the queue's devices did over a period, as the daemon tells it."""

from msgspec import Struct

from wattshed.model.machines.device import Device
from wattshed.model.measurements.ledger import Entry
from wattshed.model.profile import Profile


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
    # By job, where they were asked for: the profile that `predict` made for it.
    predictions: dict[int, Profile] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.entries or self.spans)
