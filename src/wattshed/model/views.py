"""The daemon's answers, which are also what `--json` prints and what `Client` returns.

`docs/reference/options.md` has the keys, which never go away. Times are ISO 8601; unknown is None.
`submit`, `ls` and `wait` import this under TYPE_CHECKING alone, as it is slow to load.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from wattshed.model.jobs.attempt import Cause, StopReason
from wattshed.model.jobs.job import State
from wattshed.model.measurements.energy import Source

DeviceState = Literal[
    "free", "busy", "reserved", "drained", "outsider", "quarantined", "unreachable"
]
Severity = Literal["ok", "note", "problem"]


class PlaceView(TypedDict):
    node: str | None
    devices: Sequence[str]
    device_labels: Sequence[str]
    device_types: Sequence[str]


class RunView(PlaceView):
    """Where and for how long an attempt ran. A job has that of its latest, unless it waits."""

    nodes: Sequence[str]
    started_at: str | None
    seconds: float | None
    limit_w: float | None
    clock_ceiling_mhz: int | None
    shared_with: Sequence[int]
    gained_s: float | None


class SourcesView(TypedDict):
    gpu: Source | None
    cpu: Source | None


class JoulesView(TypedDict):
    energy_j: float | None
    energy_source: SourcesView


class EnergyView(JoulesView):
    gpu_energy_j: float | None
    cpu_energy_j: float | None


class GitView(TypedDict):
    commit: str | None
    branch: str | None
    changes: str | None


class WarningView(TypedDict):
    kind: Literal[
        "frozen_code",
        "hook_failed",
        "notify_failed",
        "energy_doubtful",
        "stray_gpu",
        "idle",
        "hung",
        "time_limit",
        "reservation",
    ]
    text: str


class JobView(RunView, EnergyView):
    id: int  # None in a dry run, and only there
    name: str
    group: str | None
    user: str
    command: Sequence[str] | None
    directory: str | None
    state: State
    reason: str | None
    warnings: Sequence[WarningView]
    exit_code: int | None
    attempt: int
    gpus: int
    priority: int
    log_path: str | None
    address: str | None
    submitted_at: str
    ended_at: str | None
    deadline: str | None
    deadline_met: bool | None
    deadline_chance: float | None
    late_s: float | None
    progress: float | None
    gpu_utilization: float | None
    idle_s: float | None
    saved_j: float | None
    beside: int | None
    peak_memory_bytes: int | None
    expected_start: str | None
    eta: str | None
    eta_range: Sequence[str] | None
    code_changed: bool | None
    code_frozen: bool


class AttemptView(RunView, EnergyView):
    attempt: int
    ended_at: str | None
    exit_code: int | None
    signal: str | None
    stopped: StopReason | None
    cause: Cause | None
    error: str | None
    trial: bool
    limit_fault: str | None
    suspensions: int
    suspend_fault: str | None
    clock_fault: str | None
    saved_j: float | None
    cpu_s: float | None
    occupancy: float | None
    peak_gpu_memory_bytes: int | None
    peak_memory_bytes: int | None
    git: GitView | None


class JobWithOptions(JobView):
    gpu_types: Sequence[str]
    cpus: int | None
    mem_bytes: int | None
    node_count: int
    time_limit_s: float | None
    begin: str | None
    after: Sequence[int]
    after_any: Sequence[int]
    after_failure: Sequence[int]


class JobDetail(JobWithOptions):
    estimate_source: str | None
    progress_source: str | None
    steps_done: float | None
    steps_total: float | None
    gpu_mem_bytes: int | None
    expect_s: float | None
    grace_s: float
    retries: int
    restartable: bool
    suspend: bool | None
    reservation: str | None
    interactive: bool
    service: bool
    git: GitView | None
    attempts: Sequence[AttemptView]
    socket: str | None


class JobRecord(JobWithOptions):
    """For Slurm's commands, which list more of each job than `ls` does. No command prints it."""

    array: int | None
    index: int | None
    labels: Mapping[str, str]
    output: str | None
    error: str | None
    max_running: int | None
    stopping: StopReason | None
    stopped: StopReason | None
    signal: str | None
    cpu_s: float | None


class Result(JoulesView):
    id: int
    name: str
    state: State
    grid: dict[str, str]
    metrics: dict[str, float]
    seconds: float | None


class RiskView(TypedDict):
    """An unfinished job that is past its deadline, or is expected to end after it."""

    id: int
    name: str
    deadline: str
    eta: str | None
    late_s: float
    missed: bool


class GroupView(TypedDict):
    """One use of a group's name. `word` is what the caller types to mean it."""

    name: str
    user: str
    word: str
    first: int
    last: int
    tally: Mapping[str, int]
    at_risk: int
    ended_at: str | None
    eta: str | None


class Overview(TypedDict):
    jobs: list[JobView]
    groups: list[GroupView]


class Found(Overview):
    """A page of a search. `states` counts the matches as if no state had been asked for."""

    offset: int
    total: int
    states: Mapping[str, int]
    users: Sequence[str]
    has_more_groups: bool


class DeviceView(TypedDict):
    id: str
    index: int
    label: str
    node: str
    type: str
    memory_bytes: int | None
    memory_used_bytes: int | None
    utilization: float | None
    power_w: float | None
    limit_w: float | None
    jobs: Sequence[int]
    # The reservation that has it now, or else the next.
    reservation: str | None
    state: DeviceState
    reason: str | None


class ReservationView(TypedDict):
    name: str
    gpus: int
    devices: Sequence[str]
    device_labels: Sequence[str]
    starts_at: str
    ends_at: str
    users: Sequence[str]
    active: bool


class ServiceView(TypedDict):
    """For a gateway, and no part of the public interface."""

    job: JobView
    device_count: int
    usable_devices: Sequence[str]  # those in service on which it could start
    is_moving: bool  # it holds its devices, and is leaving them or coming back
    is_wanted: bool  # a waiting job that is no service could use one of its devices
    is_in_the_way: bool  # it is asleep, and a waiting job needs the memory that it keeps
    sleep_refusal: str | None  # why it could not leave its cards by giving up its own memory
    can_suspend: bool
    suspend_fault: str | None
    clocks_mhz: Sequence[int]  # the ceilings that it may be given, the highest first


class SlotView(PlaceView):
    job: int
    name: str
    state: State
    user: str
    start: str | None
    end: str | None
    seconds: float | None
    limit_w: float | None
    clock_ceiling_mhz: int | None
    energy_j: float | None
    deadline: str | None
    late_s: float | None
    why: str | None
    beside: int | None


class PlanView(TypedDict):
    at: str
    devices: Sequence[DeviceView]
    slots: Sequence[SlotView]
    unplanned: Sequence[int]


class RefusalView(PlaceView):
    why: str


class ObstacleView(TypedDict):
    job: int
    why: str


class Explanation(TypedDict):
    job: JobDetail
    why: str | None
    slot: SlotView | None
    behind: Sequence[int]
    in_the_way: Sequence[ObstacleView]
    alternatives: Sequence[SlotView]
    refused: Sequence[RefusalView]


class NodeView(TypedDict):
    name: str
    role: Literal["head", "member"]
    address: str
    state: Literal["up", "drained", "unreachable"]
    reason: str | None
    gpus: int
    cpus: int | None
    memory_bytes: int | None
    jobs: Sequence[int]


class Departure(TypedDict):
    left: str
    lost: Sequence[int]


class DaemonStatus(TypedDict):
    running: bool
    pid: int
    version: str
    home: str
    node: str
    system: bool


class Status(DaemonStatus):
    role: Literal["head", "member"] | None
    fault: str | None
    jobs_running: int
    jobs_waiting: int | None  # A member does not know.


class MemberStatus(Status):
    refused: bool  # whether its head has turned it away


class Finding(TypedDict):
    topic: str
    status: Severity
    message: str


class Pruned(TypedDict):
    pruned: int
