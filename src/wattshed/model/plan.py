"""What the planner is told, and what it answers."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from wattshed.model.jobs.spec import Goal, Needs
from wattshed.model.jobs.users import Account, Standing, account_of
from wattshed.model.machines.cluster import Cluster
from wattshed.model.machines.device import Device
from wattshed.model.machines.setting import FOUND, Setting
from wattshed.model.pairs import PairModel, PairRule, Sharer
from wattshed.model.profile import Curve, Profile


def or_never(time_s: float | None) -> float:
    """For comparing times: one that is unknown, or that there is none of, comes last."""
    return float("inf") if time_s is None else time_s


class Demand(Struct, frozen=True):
    """A job as the planner sees it. With a profile, it runs only on the types that are in it."""

    job: int
    needs: Needs
    submitted_at_s: float
    # Its own, or an earlier one that a job waiting for it implies.
    deadline_s: float | None = None
    priority: int = 0
    goal: Goal = "balanced"
    max_slowdown: float = 0.1
    restartable: bool = False
    profile: Profile | None = None
    # The share of the profile's work that is still to do.
    left: float = 1.0
    grace_s: float = 0.0
    name: str = ""
    # None for a job that runs alone.
    sharer: Sharer | None = None
    # Jobs that must end first.
    after: tuple[int, ...] = ()
    user: str = ""
    # It has no end, and takes its devices from restartable jobs at once.
    service: bool = False
    # For a job that may not start yet: when it may.
    begin_s: float = 0.0
    # Once it runs it could be suspended, on a card that allows that.
    suspendable: bool = False
    preemptions: int = 0
    # Somebody is at a terminal, waiting for it.
    interactive: bool = False
    # A guess is planned as this many times its median, since it errs most on the long side.
    skew: float = 1.0

    @property
    def account(self) -> Account:
        return account_of(self.user, self.needs)

    @property
    def due_s(self) -> float:
        """Its deadline, or infinity."""
        return or_never(self.deadline_s)

    @property
    def work(self) -> float:
        return self.profile.work * self.left * self.skew if self.profile else 0.0

    @property
    def is_guess(self) -> bool:
        """Whether too little is known of its run for any time to be promised from it."""
        return self.profile is None or self.profile.basis == "guess"

    @property
    def shortest_run_s(self) -> float | None:
        """The same as `likely_run_s`, unless that is a guess."""
        return None if self.is_guess else self.likely_run_s

    @property
    def likely_run_s(self) -> float | None:
        """The median, on its fastest type of device."""
        if self.profile is None:
            return None
        return self.work / max(curve.points[0].speed for curve in self.profile.curves.values())

    def curve_on(self, device: Device) -> Curve | None:
        return self.profile.curves.get(device.type) if self.profile else None


class Holding(Struct, frozen=True):
    """A running job. Its demand's `left` is as of `at_s`, and `end_s` is at its present setting."""

    demand: Demand
    node: str
    devices: tuple[str, ...]
    started_at_s: float
    at_s: float
    end_s: float | None = None
    sigma: float = 0.0
    setting: Setting = FOUND
    # The seconds that lower settings may still add to the rest of its run. None: leave its setting.
    allowance_s: float | None = None
    stopping: bool = False
    # The job that it shares its GPU with.
    beside: int | None = None
    # By its own progress: how much sooner and later than `end_s` it may end, 9 times in 10.
    margins_s: tuple[float, float] | None = None
    # In place of `end_s`, where its profile is a guess.
    guessed_end_s: float | None = None


class Movable(Struct, frozen=True):
    """A job that is suspended, or is running and could be."""

    # The time that it takes to leave its GPU and to come back, and the host memory meanwhile.
    out_s: float
    back_s: float
    size_bytes: int = 0
    # When it last came or left, how often it has left, and its time so far on and off its GPU.
    since_s: float = 0.0
    suspensions: int = 0
    ran_s: float = 0.0
    away_s: float = 0.0
    # Once it is suspended: how long it had still to run, and the sigma of that.
    rest_s: float = 0.0
    sigma: float = 0.0


class Choice(Struct, frozen=True):
    """Where and when a search wants a waiting job: on `device`, or another of the same pool."""

    job: int
    device: str
    setting: Setting = FOUND
    start_s: float | None = None
    end_s: float | None = None


class Slot(Struct, frozen=True):
    """One job's stay on some devices, the first of which is on `node`.

    A time is None where it depends on a guess. `why` gives the reason for the place.
    """

    job: int
    node: str
    devices: tuple[str, ...]
    start_s: float | None
    end_s: float | None
    setting: Setting = FOUND
    energy_j: float | None = None
    why: str = ""
    # The running job whose GPU it joins.
    beside: int | None = None
    # Known for a job with an estimate, even where its start is not.
    run_s: float | None = None
    # In a forecast: two times that should hold its end 9 times in 10, whatever else arrives.
    end_range_s: tuple[float, float] | None = None


class Plan(Struct, frozen=True):
    at_s: float = 0.0
    # In the order of booking. Those that start at `at_s` are to start. The rest are a forecast.
    slots: tuple[Slot, ...] = ()
    # New settings for running jobs.
    settings: Mapping[int, Setting] = {}
    preempt: tuple[int, ...] = ()
    # When to plan again if nothing else has happened.
    review_at_s: float | None = None
    # What the next plan starts from: the search's order, and the latest end that each job was
    # promised when it first passed up a free device.
    choices: tuple[Choice, ...] = ()
    promises_s: Mapping[int, float] = {}
    # By device: what each further second of the job on it costs the jobs that wait behind.
    pressure: Mapping[str, float] = {}
    # That of the snapshot which the choices were made for.
    revision: int = -1
    # Jobs for which others were stopped. They go first, and then yield to no other's deadline:
    # otherwise two jobs can stop each other over and over.
    rescued: tuple[int, ...] = ()
    # Running jobs to suspend. Each then waits for its own GPU like any other job.
    suspend: tuple[int, ...] = ()

    @property
    def starts(self) -> list[Slot]:
        return [slot for slot in self.slots if or_never(slot.start_s) <= self.at_s]


class Arrival(Struct, frozen=True):
    """A submission that came lately: a sample of the work to expect."""

    at_s: float
    # By type of device: how long it could have waited for one, and still met its deadline if any.
    slack_s: Mapping[str, float]
    gpu_s: float = 0.0
    user: str = ""


class Snapshot(Struct, frozen=True):
    """`cluster` holds only the devices that may take a job, now or once their job ends."""

    now_s: float
    cluster: Cluster
    running: Sequence[Holding] = ()
    waiting: Sequence[Demand] = ()
    # Jobs that cannot start before others end. Given only when a forecast is wanted.
    blocked: Sequence[Demand] = ()
    # Whether to place every job, or only enough of them to know what starts now.
    forecast: bool = False
    arrivals: Sequence[Arrival] = ()
    previous: Plan = Plan()
    # It changes whenever anything happens other than jobs starting and ending.
    revision: int = 0
    pairs: PairModel = PairModel()
    pair_rule: PairRule = "speed"
    # Of every account with a job here, where users take turns. Otherwise empty.
    standings: Mapping[Account, Standing] = {}
    movable: Mapping[int, Movable] = {}


class Budget(Struct, frozen=True):
    """When a search stops. With neither limit, it takes as many moves as the queue's size asks for.

    Seconds are counted on the caller's `clock`, and make the result depend on the machine.
    """

    iterations: int | None = None
    seconds: float | None = None
    clock: Callable[[], float] | None = None
