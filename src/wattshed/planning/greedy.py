"""A plan with no search: the earliest deadline first, each job where it ends soonest."""

from collections.abc import Iterable

from wattshed.model.plan import Demand, Plan, Snapshot
from wattshed.planning.runs import expected_end_s
from wattshed.planning.timetable import Timetable

# A job without a deadline yields to those with one for this long, and then to none.
PATIENCE_S = 86400.0


def greedy_plan(snapshot: Snapshot) -> Plan:
    timetable = Timetable(snapshot)
    for demand in sorted(snapshot.waiting, key=lambda demand: urgency(demand, snapshot.now_s)):
        if not snapshot.forecast and not timetable.idle_until:
            break
        if slot := timetable.soonest(demand):
            timetable.book(demand, slot)
    book_blocked(timetable, snapshot, snapshot.blocked)
    return Plan(snapshot.now_s, tuple(timetable.slots))


def urgency(demand: Demand, now_s: float) -> tuple[int, float, float, int]:
    deadline_s = demand.deadline_s
    if deadline_s is None:
        deadline_s = float("-inf" if now_s - demand.submitted_at_s > PATIENCE_S else "inf")
    return -demand.priority, deadline_s, demand.submitted_at_s, demand.job


def book_blocked(timetable: Timetable, snapshot: Snapshot, blocked: Iterable[Demand]) -> None:
    """Forecast the jobs that wait for others. They come in an order that has those others first."""
    ends_s = {each.demand.job: expected_end_s(each, snapshot.now_s) for each in snapshot.running}
    ends_s |= {slot.job: slot.end_s for slot in timetable.slots}
    for demand in blocked:
        if all(job in ends_s for job in demand.after):
            slot = timetable.soonest(demand, max(ends_s[job] for job in demand.after))
            if slot:
                timetable.book(demand, slot)
                ends_s[demand.job] = slot.end_s
