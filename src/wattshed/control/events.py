"""What can happen to the queue. Each event says when it happened, since `control` has no clock.

A node's events may be lost or repeated. A node that reconnects sends `NodeJoined` again.
"""

from collections.abc import Mapping

from msgspec import Struct

from wattshed.model.jobs.attempt import AttemptKey, Outcome, Usage
from wattshed.model.jobs.idle import IdlePolicy
from wattshed.model.jobs.job import Job, State
from wattshed.model.jobs.reservation import Reservation
from wattshed.model.jobs.spec import GitState, Goal, JobSpec, Needs, Signal
from wattshed.model.jobs.users import Quotas
from wattshed.model.machines.device import Node
from wattshed.model.measurements.sample import Progress, Sample
from wattshed.model.pairs import PairKey, PairRule
from wattshed.model.plan import Plan
from wattshed.model.profile import Profile


class Event(Struct, frozen=True, tag=True):
    at_s: float


class Configured(Event, frozen=True):
    """The settings that stand in for a job's own, where it gave none."""

    goal: Goal
    max_slowdown: float
    share: bool = False
    pair_rule: PairRule = "speed"
    idle: IdlePolicy = IdlePolicy()
    quotas: Quotas = Quotas()
    # Without this only the quotas' time limits hold, as in a queue of one user.
    users_take_turns: bool = False


class Submitted(Event, frozen=True):
    """Jobs that `admission` accepted and that are now on disk, new or to be run again.

    `ended` has the last state of each job that they wait for and that has already ended.
    """

    jobs: tuple[Job, ...]
    ended: Mapping[int, State] = {}
    again: bool = False


class Recovered(Event, frozen=True):
    """A new daemon has named all of its nodes. `states` are those of the jobs that others need.

    The last one may have died between storing a change and storing what follows from it.
    """

    states: Mapping[int, State]


class Cancelled(Event, frozen=True):
    jobs: tuple[int, ...]
    force: bool = False


class Requeued(Event, frozen=True):
    """Running jobs are to be stopped, and to run again with no retry used."""

    jobs: tuple[int, ...]


class Signalled(Event, frozen=True):
    jobs: tuple[int, ...]
    signal: Signal


class DeadlinesAtRisk(Event, frozen=True):
    """By job: what to tell its owner. Only the shell makes the forecast that shows this."""

    texts: Mapping[int, str]


class Held(Event, frozen=True):
    """A running job is suspended, if it can be."""

    jobs: tuple[int, ...]


class Slept(Event, frozen=True):
    """These services have given up most of their GPU memory by themselves, as vLLM can."""

    jobs: tuple[int, ...]


class CeilingAsked(Event, frozen=True):
    """For services. It lapses unless it is asked for again."""

    jobs: tuple[int, ...]
    clock_mhz: int | None


class Released(Event, frozen=True):
    jobs: tuple[int, ...]


class Edited(Event, frozen=True):
    specs: Mapping[int, tuple[JobSpec, Needs]]
    group_rounds: Mapping[int, int] = {}


class Profiled(Event, frozen=True):
    """A profile was measured for a command outside the queue."""

    command: tuple[str, ...]
    directory: str
    profile: Profile


class PairsGiven(Event, frozen=True):
    """Speeds of pairs that are known from elsewhere. 0 means that the two do not fit."""

    speeds: Mapping[PairKey, float]


class Drained(Event, frozen=True):
    """The whole set of nodes and devices that take no new jobs."""

    names: frozenset[str]


class Reserved(Event, frozen=True):
    """The whole set of reservations."""

    reservations: tuple[Reservation, ...]


class Resumed(Event, frozen=True):
    """The owner has put these cards back in service, whatever is said against them."""

    cards: tuple[str, ...]


class NodeJoined(Event, frozen=True):
    """A node's whole inventory: its devices, and every attempt that it still has a record of."""

    node: Node
    attempts: tuple[AttemptKey, ...] = ()


class NodeChanged(Event, frozen=True):
    node: Node


class NodeLost(Event, frozen=True):
    """It is out of reach. Its attempts are taken to run on."""

    node: Node


class NodeOverdue(Event, frozen=True):
    """It has been out of reach for so long that its restartable jobs should go on elsewhere."""

    name: str


class NodeLeft(Event, frozen=True):
    """It is no longer part of the cluster, and whatever was on it is lost."""

    name: str


class Started(Event, frozen=True):
    node: str
    key: AttemptKey
    git: GitState | None = None
    port: int | None = None
    is_copied: bool = False


class Sampled(Event, frozen=True):
    node: str
    key: AttemptKey
    sample: Sample


class Exited(Event, frozen=True):
    """The attempt's processes are all gone."""

    node: str
    key: AttemptKey
    outcome: Outcome
    usage: Usage = Usage()
    progress: Progress | None = None


class PlanReady(Event, frozen=True):
    plan: Plan


class Woken(Event, frozen=True):
    """The time that a `Wake` asked for has come."""
