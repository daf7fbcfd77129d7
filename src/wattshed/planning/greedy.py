"""A plan with no search. It needs no numba, so `submit` and `ls` can answer from it at once."""

from wattshed.model.plan import Plan, Snapshot
from wattshed.planning.dispatch import Dispatch
from wattshed.planning.timetable import Timetable


def greedy_plan(snapshot: Snapshot, seed: int = 0) -> Plan:
    """Keep the last search's choices, and give each other job in turn its cheapest slot."""
    previous = snapshot.previous
    return Dispatch(snapshot, Timetable(snapshot), previous.choices).plan(previous.revision, seed)
