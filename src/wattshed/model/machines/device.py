"""The machines and devices that jobs run on."""

from typing import NamedTuple

from msgspec import Struct

from wattshed.model.machines.setting import Setting

CPU_TYPE = "CPU"
OUTSIDER = "in use outside the queue"
STRAY = "in use by "
STRAY_ADVICE = "Leave CUDA_VISIBLE_DEVICES as the queue sets it"


class Claimant(NamedTuple):
    """Who claims a GPU on its host: a job of some queue, or with its pid and job 0, a sweep."""

    queue: int
    job: int
    uid: int


class Device(Struct, frozen=True):
    """A GPU, a MIG slice or a CPU slot. `id` is unique in the cluster: for a GPU, its UUID."""

    id: str
    node: str
    type: str
    index: int
    memory_bytes: int | None = None
    vendor: str = ""
    idle_w: float | None = None
    # The power limit that the queue found.
    limit_w: float | None = None
    # The power limits that the queue may set, from the one that it found downwards.
    # Empty where it may set none.
    limits_w: tuple[float, ...] = ()
    # Why no job may start here just now: a fault, an outsider or a stray.
    obstacle: str | None = None
    # Under NVIDIA's MPS, freezing one client can stall all the others.
    under_mps: bool = False
    # What tells a slice from the others of its board, as in ".1".
    part: str = ""
    # Why no job can be suspended here. On a CPU slot, any can.
    suspend_fault: str | None = "suspension is not allowed"
    # What its driver says is wrong with it. A job that fails here meanwhile is not to blame.
    sickness: str | None = None
    # Its compute mode admits one process at a time.
    exclusive: bool = False
    # The clock ceilings that the queue may set, the highest first, or why it may set none.
    clocks_mhz: tuple[int, ...] = ()
    clock_fault: str | None = None
    # The lowest limit that the card takes, whether or not the queue may set it.
    least_limit_w: float | None = None

    @property
    def is_gpu(self) -> bool:
        return self.type != CPU_TYPE

    @property
    def is_slice(self) -> bool:
        return self.id.startswith("MIG-")

    @property
    def can_be_shared(self) -> bool:
        """Under MPS, the server is an exclusive card's one process."""
        return not self.is_slice and (self.under_mps or not self.exclusive)

    @property
    def has_outsider(self) -> bool:
        return (self.obstacle or "").startswith(OUTSIDER)

    @property
    def has_stray(self) -> bool:
        return (self.obstacle or "").startswith(STRAY)

    @property
    def settings(self) -> list[Setting]:
        """The limits below the one found that the queue may try, the highest first."""
        return [Setting(limit_w) for limit_w in self.limits_w[1:]]

    @property
    def is_adjustable(self) -> bool:
        return bool(self.limits_w)

    @property
    def model(self) -> tuple[str, tuple[float, ...], tuple[int, ...]]:
        """The same for devices of one type that take the same settings."""
        return self.type, self.limits_w, self.clocks_mhz[:1]

    def allows(self, setting: Setting) -> bool:
        if setting.is_clock:
            return setting.limit_w is None and setting.clock_ceiling_mhz in self.clocks_mhz
        return self.is_adjustable and self.limits_w[-1] <= setting.height <= self.limits_w[0]

    @property
    def label(self) -> str:
        return f"{'gpu' if self.is_gpu else 'cpu'}{self.index}{self.part}"

    @property
    def full_label(self) -> str:
        return f"{self.node}/{self.label}"


class CardHealth(Struct, frozen=True):
    """What the queue has decided about cards, by id. It is stored."""

    # Why, for each that was shown up by the jobs that failed on it.
    quarantined: dict[str, str] = {}
    # The `sickness` with which the owner put each back in service.
    accepted: dict[str, str] = {}


class Node(Struct, frozen=True):
    """One machine. `cpus` and `memory_bytes` are what the queue may hand out."""

    name: str
    devices: tuple[Device, ...]
    cpus: int | None = None
    memory_bytes: int | None = None
    budget_w: float | None = None
    # Set on a machine that should have GPUs while its driver shows none.
    driver_fault: str | None = None
    # Where the other nodes reach it.
    address: str = "127.0.0.1"
