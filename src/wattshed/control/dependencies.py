"""Which jobs wait for which."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter


class Dependencies:
    """Holds only the edges that are still open: both of their jobs have yet to end."""

    def __init__(self) -> None:
        self.blockers: dict[int, set[int]] = {}
        self._dependents: dict[int, set[int]] = defaultdict(set)

    def add(self, job: int, blockers: Iterable[int]) -> None:
        for blocker in blockers:
            self.blockers.setdefault(job, set()).add(blocker)
            self._dependents[blocker].add(job)

    def remove(self, job: int) -> list[int]:
        """Drop a job that has ended, and return the jobs that were waiting for it."""
        for blocker in self.blockers.pop(job, ()):
            self._dependents[blocker].discard(job)
        dependents = sorted(self._dependents.pop(job, ()))
        for dependent in dependents:
            self.blockers[dependent].discard(job)
            if not self.blockers[dependent]:
                del self.blockers[dependent]
        return dependents

    def in_order(self) -> Iterator[int]:
        """The blocked jobs, each after those that it waits for."""
        ordered = TopologicalSorter({job: sorted(ids) for job, ids in self.blockers.items()})
        return (job for job in ordered.static_order() if job in self.blockers)
