"""Searching the jobs that have ended. It reads one index, and no record."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from wattshed.model.jobs.job import ENDED_STATES, Job, Round
from wattshed.store.database import IN_LIST, Store, listed, nodes_of, words_of


class Filter(NamedTuple):
    """`words` are case-folded. Whatever is empty lets every job through."""

    words: Sequence[str] = ()
    user: str = ""
    node: str = ""

    def admits(self, job: Job, state: str) -> bool:
        """The same test, for a job that is at hand."""
        text = words_of(job, state + " waiting" * job.is_waiting) if self.words else ""
        return (
            all(word in text for word in self.words)
            and self.user in ("", job.user)
            and (not self.node or self.node in nodes_of(job).split(","))
        )


class EndedJobs:
    """Those that a filter admits, but for `skipped`. The last to end comes first."""

    def __init__(self, store: Store, wanted: Filter, skipped: Collection[int]) -> None:
        self._store = store
        terms = [
            *(("instr(words, ?)", word) for word in wanted.words),
            ("user = ?", wanted.user),
            ("instr(',' || nodes || ',', ',' || ? || ',')", wanted.node),
            (f"id NOT {IN_LIST}", listed(skipped) if skipped else ""),
        ]
        self._where = "".join(f" AND {term}" for term, value in terms if value)
        self._values = [value for _, value in terms if value]

    def tally(self) -> dict[str, int]:
        counts = ", ".join(f"count(*) FILTER (WHERE state = '{each}')" for each in ENDED_STATES)
        (found,) = self._select(counts)
        return dict(zip(ENDED_STATES, found, strict=True))

    def ids(self, states: Sequence[str], offset: int, most: int) -> list[int]:
        return [id for (id,) in self._select("id", states, f"LIMIT {most} OFFSET {offset}")]

    def rounds(self, states: Sequence[str], most: int) -> list[Round]:
        columns = "DISTINCT user, job_group, group_round"
        return list(self._select(columns, states, f"LIMIT {most}", " AND job_group NOT NULL"))

    def with_rounds(self) -> Iterator[tuple[int, str, str | None, int]]:
        return self._select("id, user, job_group, group_round")

    def _select(
        self, columns: str, states: Sequence[str] = (), limit: str = "", more: str = ""
    ) -> Iterator[Any]:
        where = f"live = 0{self._where}{more}" + f" AND state {IN_LIST}" * bool(states)
        query = f"SELECT {columns} FROM jobs INDEXED BY jobs_by_end WHERE {where}"
        values = self._values + [listed(states)] * bool(states)
        return self._store.scan(f"{query} ORDER BY ended_at_s DESC {limit}", *values)


def large_rounds(store: Store, groups: Collection[str], least: int) -> list[Round]:
    """Those of these groups that have so many jobs, not counting the pruned."""
    query = (
        f"SELECT user, job_group, group_round FROM jobs WHERE job_group {IN_LIST} "
        "GROUP BY job_group, user, group_round HAVING count(*) >= ?"
    )
    return store.rows(query, listed(groups), least)


def users_of_jobs(store: Store) -> list[str]:
    return store.column("SELECT DISTINCT user FROM jobs INDEXED BY jobs_by_end")
