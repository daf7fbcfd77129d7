"""The lasting record of an attempt, which stays when its job is pruned."""

from msgspec import Struct

from wattshed.model.energy import Energy
from wattshed.model.job import Attempt, Job, State


class Entry(Struct, frozen=True, omit_defaults=True):
    """`state` is the job's, on its last attempt. `ended_at_s` is None while the attempt runs."""

    job: int
    attempt: int
    name: str
    user: str
    node: str
    devices: tuple[str, ...]
    device_types: tuple[str, ...]
    submitted_at_s: float
    started_at_s: float
    ended_at_s: float | None
    group: str | None = None
    state: State | None = None
    deadline_s: float | None = None
    energy: Energy = Energy()
    shared_with: tuple[int, ...] = ()
    gained_s: float | None = None
    # For an attempt that spanned nodes, what each one's part used.
    energy_by_node: dict[str, Energy] = {}


def entry_of(job: Job, attempt: Attempt) -> Entry:
    return Entry(
        job.id,
        attempt.number,
        job.spec.name,
        job.user,
        attempt.node,
        attempt.devices,
        attempt.device_types,
        job.submitted_at_s,
        attempt.started_at_s,
        attempt.outcome.ended_at_s if attempt.outcome else None,
        job.spec.group,
        job.state if attempt is job.attempts[-1] else None,
        job.spec.deadline_s,
        attempt.usage.energy,
        attempt.shared_with,
        attempt.gained_s,
        {node: part.usage.energy for node, part in attempt.parts.items()},
    )
