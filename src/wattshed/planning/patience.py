"""How long a job may wait beside a free device."""

from collections.abc import Sequence

from wattshed.model.plan import Choice, Demand, Snapshot
from wattshed.planning.runs import run_on
from wattshed.planning.timetable import Timetable


def latest_end_s(demand: Demand, now_s: float, run_s: float) -> float:
    """For a job that could start now and run for `run_s`."""
    if demand.goal == "energy":
        return float("inf")
    return now_s + run_s * (1 + (demand.max_slowdown if demand.goal == "balanced" else 0.0))


def promises_owed(snapshot: Snapshot, choices: Sequence[Choice]) -> dict[int, float]:
    """The latest ends that the devices left free by `choices` imply, if a choice breaks one."""
    timetable, now_s = Timetable(snapshot), snapshot.now_s
    demands = {demand.job: demand for demand in snapshot.waiting}
    for choice in choices:
        if choice.start_s <= now_s:
            demand = demands[choice.job]
            if slot := timetable.offer(demand, snapshot.cluster.pool_of[choice.device]):
                timetable.book(demand, slot)
    promises_s, broken = dict(snapshot.previous.promises_s), False
    sites = {}
    for choice in choices if timetable.idle_until else ():
        demand = demands[choice.job]
        if demand.needs not in sites:
            sites[demand.needs] = {s.kind: s for s in timetable.idle_sites(demand.needs)}.values()
        runs = filter(None, (run_on(demand, site) for site in sites[demand.needs]))
        if (run_s := min((run.seconds for run in runs), default=None)) is not None:
            end_s = latest_end_s(demand, now_s, run_s)
            promises_s[demand.job] = min(end_s, promises_s.get(demand.job, end_s))
            broken = broken or choice.end_s > end_s
    return promises_s if broken else {}
