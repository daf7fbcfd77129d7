"""Where the jobs that wait for others would run."""

from wattshed.model.plan import Snapshot
from wattshed.planning.runs import expected_end_s
from wattshed.planning.timetable import Timetable


def book_blocked(timetable: Timetable, snapshot: Snapshot) -> None:
    """Book them after all else. The snapshot lists each after the jobs that it waits for."""
    if not snapshot.blocked:
        return
    ends_s = {each.demand.job: expected_end_s(each, snapshot.now_s) for each in snapshot.running}
    ends_s |= {slot.job: slot.end_s for slot in timetable.slots}
    for demand in snapshot.blocked:
        if all(job in ends_s for job in demand.after):
            slot = timetable.soonest(demand, max(ends_s[job] for job in demand.after))
            if slot:
                timetable.book(demand, slot)
                ends_s[demand.job] = slot.end_s
