"""A job: its spec, its attempts, and where it stands."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from wattshed.model.jobs.attempt import Attempt, AttemptKey, Outcome
from wattshed.model.jobs.spec import JobSpec, Needs
from wattshed.model.measurements.energy import Energy

LiveState = Literal["queued", "held", "running", "paused", "suspended", "unreachable"]
State = Literal[LiveState, "done", "failed", "cancelled", "lost"]
# A user, the name of their group, and which use of that name it is.
Round = tuple[str, str, int]

ENDED_STATES: frozenset[State] = frozenset({"done", "failed", "cancelled", "lost"})


class Notice(Struct, frozen=True):
    """One of `model.jobs.notices.EVENTS`. The text follows the job's name, as in "is idle"."""

    event: str
    text: str


class Hook(Struct, frozen=True, omit_defaults=True):
    """A notice, or a run of the job's --on-end command, that is still owed."""

    number: int
    state: State
    exit_code: int | None
    node: str
    notice: Notice | None = None


class Job(Struct, omit_defaults=True):
    id: int
    spec: JobSpec
    needs: Needs
    user: str
    submitted_at_s: float
    # The digest under which the store keeps the submitter's environment.
    environment: str = ""
    # In a system queue, the id that the submitter's name had on the node that vouched for it.
    uid: int | None = None
    # The node that it was submitted from.
    origin: str = ""
    state: State = "queued"
    reason: str | None = None
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    after_failure: tuple[int, ...] = ()
    # The first id of its grid or array.
    array: int | None = None
    attempts: list[Attempt] = field(default_factory=list)
    retries_used: int = 0
    # The share of its work that a restartable job had left when it was last stopped.
    left: float = 1.0
    # Set once it has run out of memory beside another job.
    runs_alone: bool = False
    ended_at_s: float | None = None
    hooks: list[Hook] = field(default_factory=list)
    hooks_issued: int = 0
    # The ended job whose log was in its --output file. That log moves to the queue's folder.
    displaces: int | None = None
    # How its latest --on-end command ended, if that failed.
    hook_failure: Outcome | None = None
    # The same for its latest notice, and the deadline that it was last said to be at risk of.
    notice_failure: Outcome | None = None
    warned_of_deadline_s: float | None = None
    # Which use of its group's name it belongs to, and which of its user's busy periods.
    # `daemon/api/selection.py` numbers them.
    group_round: int = 0
    user_round: int = 0

    @property
    def ended(self) -> bool:
        return self.state in ENDED_STATES

    @property
    def is_waiting(self) -> bool:
        return self.state in ("queued", "held")

    @property
    def wants_devices(self) -> bool:
        if self.state == "suspended":
            return self.attempts[-1].absence == "turn" and not self.attempts[-1].stopping
        return self.state == "queued"

    @property
    def present_needs(self) -> Needs:
        """A suspended job goes on only on its own GPU, and still has its host memory."""
        if self.state != "suspended":
            return self.needs
        attempt, needs = self.attempts[-1], self.needs
        own = attempt.devices if needs.gpus else ()
        return Needs(needs.gpus, needs.cpus, devices=own, node=attempt.node)

    @property
    def round(self) -> Round:
        """Jobs in no group come under an empty name."""
        return self.user, self.spec.group or "", self.group_round

    @property
    def awaited(self) -> tuple[int, ...]:
        return self.after + self.after_any + self.after_failure

    def is_ruled_out_by(self, id: int, ending: State) -> bool:
        """Whether it can no longer run, now that this job has ended so."""
        return id in (self.after_failure if ending == "done" else self.after)

    def copy(self) -> "Job":
        """One that later changes to this one leave alone. Only its latest attempt can change."""
        latest = [
            replace(each, levels=list(map(replace, each.levels)), parts=dict(each.parts))
            for each in self.attempts[-1:]
        ]
        return replace(self, attempts=self.attempts[:-1] + latest, hooks=list(self.hooks))

    @property
    def live_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].outcome is None else None

    @property
    def key(self) -> AttemptKey:
        """The key of the latest attempt."""
        return AttemptKey(self.id, len(self.attempts))

    @property
    def exit_code(self) -> int | None:
        outcome = self.attempts[-1].outcome if self.attempts and self.ended else None
        return outcome.exit_code if outcome else None

    @property
    def energy(self) -> Energy:
        """The total over all attempts."""
        return sum((attempt.usage.energy for attempt in self.attempts), Energy())
