"""What a job asks for."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from wattshed.model.profile import MAX_TYPES, Bytes, Name, NonNegative, Positive, Profile

Goal = Literal["balanced", "time", "energy"]
GRACE_S = 30.0
RESTARTABLE_GRACE_S = 300.0

Count = Annotated[int, Meta(ge=0, le=1_000_000)]
PositiveCount = Annotated[int, Meta(ge=1, le=1_000_000)]
CodeName = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Instant = Annotated[float, Meta(ge=0, le=2e11)]


class GitState(Struct, frozen=True):
    """`changes` is a digest of the tracked files that differ from the commit, if any do."""

    commit: str | None
    branch: str | None
    changes: str | None


class Signal(Struct, frozen=True, forbid_unknown_fields=True):
    """`name` has no "SIG". Tasks are the processes below one that is named `TASK_STARTER`."""

    name: str
    to: Literal["command", "tasks", "all"] = "command"
    # As a job's option: how long before its time limit.
    before_s: NonNegative = 0.0


class JobSpec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What the user asked for. Arguments, paths and variables are packed (`model.text.pack`)."""

    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    directory: str
    name: Name
    group: Name | None = None
    max_running: PositiveCount | None = None
    output: str | None = None
    # With this, it and `output` get their streams unchanged, and the log is the queue's own.
    error: str | None = None
    append: bool = False
    # Its number in an array, and notes that only whoever submitted it reads.
    index: Annotated[int, Meta(ge=0, le=10_000_000)] | None = None
    labels: Annotated[dict[Name, str], Meta(max_length=20)] = {}
    # The values of its grid's keys.
    point: dict[str, str] = {}
    progress_pattern: str | None = None
    variables: dict[str, str] = {}
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    git: GitState | None = None
    # The name of its stored code. With none, it runs whatever is there when it starts.
    code: CodeName | None = None
    live_code: bool | None = None
    interactive: bool = False

    gpus: Count | None = None
    gpu_types: Annotated[tuple[Name, ...], Meta(max_length=MAX_TYPES)] = ()
    gpu_mem_bytes: Bytes | None = None
    devices: Annotated[tuple[Name, ...], Meta(max_length=1000)] = ()
    # The GPUs that its submitter's CUDA_VISIBLE_DEVICES left out. The daemon fills this in.
    hidden_gpus: tuple[str, ...] = ()
    same_type: bool = False
    cpus: PositiveCount | None = None
    mem_bytes: Bytes | None = None
    node: str | None = None
    nodes: PositiveCount = 1
    share: bool | None = None
    suspend: bool | None = None
    reservation: Name | None = None

    begin_s: Instant | None = None
    deadline_s: Instant | None = None
    expect_s: Positive | None = None
    steps: Annotated[int, Meta(ge=1, le=10**18)] | None = None
    priority: Annotated[int, Meta(ge=-1_000_000, le=1_000_000)] = 0
    after: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    after_failure: tuple[str, ...] = ()

    time_limit_s: Positive | None = None
    signal: Signal | None = None
    grace_s: NonNegative | None = None
    retries: Annotated[int, Meta(ge=0, le=1000)] = 0
    restartable: bool = False
    service: bool = False
    on_end: str | None = None
    # The events that its owner is told of. In a request, None asks for the queue's default.
    notify: Annotated[tuple[Name, ...], Meta(max_length=20)] | None = None

    goal: Goal | None = None
    max_slowdown: NonNegative | None = None
    trial: bool = False
    profile: Profile | None = None

    @property
    def log_file(self) -> str | None:
        """The user's file that holds its log, if one does."""
        return None if self.error else self.output

    @property
    def is_repeatable(self) -> bool:
        """Whether its owner has accepted a second run, which could overwrite the first's work."""
        return (self.restartable or self.service or self.retries > 0) and not self.interactive

    @property
    def effective_grace_s(self) -> float:
        if self.grace_s is not None:
            return self.grace_s
        return RESTARTABLE_GRACE_S if self.restartable else GRACE_S


class Needs(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A job's request, resolved against the cluster. With no GPUs, it takes `cpus` CPU slots.

    The amounts are for each of its `nodes`.
    """

    gpus: int
    cpus: int = 0
    mem_bytes: int = 0
    gpu_types: tuple[str, ...] = ()
    gpu_mem_bytes: int = 0
    devices: tuple[str, ...] = ()
    same_type: bool = False
    node: str | None = None
    nodes: int = 1
    # While it waits: cards on which it has just failed.
    avoided: tuple[str, ...] = ()
    hidden_gpus: tuple[str, ...] = ()
    # Only as the planner is told it: the cards that reservations keep it off.
    barred: tuple[str, ...] = ()

    @property
    def device_count(self) -> int:
        """On each node."""
        return self.gpus or self.cpus
