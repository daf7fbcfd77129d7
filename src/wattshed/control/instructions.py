"""What `control` asks its shell to do.

Those that go to a node may be repeated without harm. `outbox` says which of them must wait for
an earlier `Save` to reach the disk.

Each is a value: its job is a copy, which later events do not change.
"""

from msgspec import Struct

from wattshed.model.jobs.attempt import AttemptKey, StopReason
from wattshed.model.jobs.code import EarlierRun
from wattshed.model.jobs.job import Hook, Job
from wattshed.model.jobs.spec import Signal
from wattshed.model.machines.setting import HasSetting


class Save(Struct, frozen=True):
    job: Job


class Start(Struct, frozen=True, tag=True):
    """Run this attempt of `job`, unless the node already has a record of it."""

    node: str
    key: AttemptKey
    job: Job
    devices: tuple[str, ...]
    # The address of the attempt's first node.
    leader: str = "127.0.0.1"
    # The shell adds these, from the jobs that have ended.
    earlier: tuple[EarlierRun, ...] = ()


class Adjust(HasSetting, frozen=True, tag=True):
    """All that can change about a running attempt. Its setting is the one to hold."""

    node: str
    key: AttemptKey
    time_limit_s: float | None
    # The limit to fall back to while the node hears nothing from us.
    ceiling_w: float | None = None
    # A pause lapses unless it is ordered again.
    paused: bool = False
    # The attempt that shares its GPU, and the part of the GPU's joules that is not that one's.
    partner: AttemptKey | None = None
    energy_part: float = 1.0
    # Whether to be suspended, and the number of the order that last changed that.
    away: bool = False
    move: int = 0
    # It has given up its GPU memory itself, so it is only to be frozen.
    asleep: bool = False
    # A line for its user. It is written once.
    notice: str | None = None


class Stop(Struct, frozen=True, tag=True):
    node: str
    key: AttemptKey
    reason: StopReason
    # KILL at once, even if its grace period has begun.
    force: bool = False


class SendSignal(Struct, frozen=True, tag=True):
    """Unlike the others, this is sent once, and is lost if the node is out of reach."""

    node: str
    key: AttemptKey
    signal: Signal


class Forget(Struct, frozen=True, tag=True):
    """The attempt's end is on disk, so the node may drop its record."""

    node: str
    key: AttemptKey


class RunHook(Struct, frozen=True, tag=True):
    node: str
    key: AttemptKey
    job: Job
    hook: Hook
    # The shell adds this at a group's end: how many of its jobs are in each state.
    tally: dict[str, int] | None = None


class Replan(Struct, frozen=True):
    """Take a snapshot, plan, and answer with `PlanReady`. One plan serves several of these."""


class Wake(Struct, frozen=True):
    """Send `Woken` at this time. It replaces any earlier `Wake`."""

    at_s: float


NodeInstruction = Start | Adjust | Stop | SendSignal | Forget | RunHook
Action = NodeInstruction | Replan | Wake
Instruction = Save | Action
