"""Two simple policies to compare with. Both keep the default power limits."""

from wattshed.model.job import Needs
from wattshed.model.plan import Budget, Plan, Snapshot
from wattshed.planning.runs import shortest_run_s
from wattshed.planning.timetable import Timetable


def fifo(snapshot: Snapshot, budget: Budget, seed: int) -> Plan:
    """Start the oldest job that fits, on the fastest free devices, until none fits."""
    if not snapshot.waiting:
        return Plan(snapshot.now_s)
    timetable = Timetable(snapshot)
    crowded_out: set[Needs] = set()
    for demand in sorted(snapshot.waiting, key=lambda each: (each.submitted_at_s, each.job)):
        if demand.needs in crowded_out:
            continue
        idle = set(timetable.idle_sites(demand.needs))
        sites = [site for site in snapshot.cluster.sites_for(demand.needs) if site in idle]
        offers = (timetable.offer(demand, site) for site in sites)
        now = [slot for slot in offers if slot and slot.start_s <= snapshot.now_s]
        if now:
            timetable.book(demand, min(now, key=lambda slot: slot.end_s))
        elif not sites:
            crowded_out.add(demand.needs)
    return Plan(snapshot.now_s, tuple(timetable.slots))


def edf(snapshot: Snapshot, budget: Budget, seed: int) -> Plan:
    """The earliest deadline first, then the shortest job, each where it will finish soonest."""
    if not snapshot.waiting:
        return Plan(snapshot.now_s)
    timetable = Timetable(snapshot)
    ordered = sorted(
        snapshot.waiting,
        key=lambda each: (each.due_s, shortest_run_s(each), each.job),
    )
    for demand in ordered:
        if not timetable.idle_until:
            break
        if slot := timetable.soonest(demand):
            timetable.book(demand, slot)
    return Plan(snapshot.now_s, tuple(timetable.slots))
