"""The jobs that are ready to start, kept so that a plan need not look at all of them."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable, Iterator

from wattshed.model.job import Job

Place = tuple[float, int]
# The user, and then all else that its jobs have in common.
Line = tuple[str, *tuple[Hashable, ...]]


class Lines:
    """Jobs that ask for the same things stand in one line, by deadline and then by age.

    The planner sees the front of every line, so ten thousand jobs that wait for one type of GPU
    neither slow it down nor hide a job that wants another.
    """

    def __init__(self) -> None:
        self._lines: dict[Line, list[Place]] = {}
        self._filed: dict[int, tuple[Line, Place]] = {}

    def __len__(self) -> int:
        return len(self._filed)

    def __contains__(self, job: int) -> bool:
        return job in self._filed

    def add(self, job: Job) -> None:
        spec = job.spec
        capped_group = spec.group if spec.max_running else None
        line = (
            job.user,
            job.needs,
            spec.priority,
            spec.deadline_s is None,
            capped_group,
            spec.service,
        )
        place = job.submitted_at_s if spec.deadline_s is None else spec.deadline_s, job.id
        insort(self._lines.setdefault(line, []), place)
        self._filed[job.id] = line, place

    def discard(self, job: int) -> None:
        if job in self._filed:
            line, place = self._filed.pop(job)
            places = self._lines[line]
            del places[bisect_left(places, place)]
            if not places:
                del self._lines[line]

    def fronts(self, depth: int, each_user: bool = False) -> Iterator[int]:
        """With `each_user`, users divide the depth, and each user's lines divide that again."""
        lines_of = Counter(line[0] for line in self._lines) if each_user else None
        for line, places in self._lines.items():
            most = max(depth // (len(lines_of) * lines_of[line[0]]), 2) if lines_of else depth
            for _, job in places[:most]:
                yield job
