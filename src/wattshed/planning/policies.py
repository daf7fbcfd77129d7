"""`plan(snapshot, budget, seed)`, and the policies that it is compared with."""

from collections.abc import Callable

from msgspec.structs import replace

from wattshed.model.plan import Budget, Demand, Plan, Snapshot
from wattshed.planning.baselines import edf, fifo
from wattshed.planning.dispatch import Dispatch
from wattshed.planning.hydra import hydra
from wattshed.planning.order import is_brief
from wattshed.planning.patience import promises_owed
from wattshed.planning.timetable import Timetable

Policy = Callable[[Snapshot, Budget, int], Plan]

# So many waiting jobs that a search is worth skipping when nothing unforeseen has happened.
_LONG_QUEUE = 30
_ON_TIME_S = 1e-3


def plan(snapshot: Snapshot, budget: Budget, seed: int) -> Plan:
    """Deadlines first, then joules against turnaround. The same arguments give the same plan."""
    timetable, demands = Timetable(snapshot), searchable(snapshot)
    choices = snapshot.previous.choices
    if len(demands) < 2:
        choices = ()
    elif len(demands) < _LONG_QUEUE or not _as_foreseen(snapshot, demands):
        from wattshed.planning.search import search  # numba takes a second to import.

        choices = tuple(search(snapshot, timetable, demands, budget, seed))
        if promises_s := promises_owed(snapshot, choices):
            # It leaves devices free, so it must search again among the plans that may.
            previous = replace(snapshot.previous, choices=choices, promises_s=promises_s)
            again = replace(snapshot, previous=previous)
            choices = tuple(search(again, timetable, demands, budget, seed))
    return Dispatch(snapshot, timetable, choices).plan(snapshot.revision, seed)


def searchable(snapshot: Snapshot) -> list[Demand]:
    """The waiting jobs that have an estimate. The others keep their order of urgency."""
    return [demand for demand in snapshot.waiting if demand.profile and not is_brief(demand)]


def _as_foreseen(snapshot: Snapshot, demands: list[Demand]) -> bool:
    previous = snapshot.previous
    return (
        previous.revision == snapshot.revision
        and len(previous.choices) == len(demands)
        and abs(min(choice.start_s for choice in previous.choices) - snapshot.now_s) < _ON_TIME_S
    )


POLICIES: dict[str, Policy] = {"wattshed": plan, "hydra": hydra, "edf": edf, "fifo": fifo}
