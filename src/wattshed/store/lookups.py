"""Finding jobs by their rounds, and by what is inside their records."""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection
from contextlib import closing, suppress

from wattshed.host.sockets import host_name
from wattshed.model.jobs.job import Job
from wattshed.store.backup import read_only
from wattshed.store.database import IN_LIST, Store, listed

_RECENT = 20
# A round is whole only with its pruned jobs, which may have failed.
_ALL = "(SELECT * FROM rounds UNION ALL SELECT * FROM pruned)"
_COLUMNS = "id, state, user, job_group, group_round"
_MEMBERS = f"(SELECT {_COLUMNS} FROM jobs UNION ALL SELECT {_COLUMNS} FROM pruned)"
_IN_GROUP = "user = ?1 AND job_group = ?2 AND group_round"
_IN_ROUND = f"{_IN_GROUP} = ?3"


def last_of_group(store: Store, user: str, group: str) -> Job | None:
    last = "id = (SELECT max(id) FROM jobs WHERE job_group = ? AND user = ?)"
    jobs = store.jobs_where(last, group, user)
    return jobs[0] if jobs else None


def rounds_of_group(store: Store, group: str) -> dict[str, list[list[int]]]:
    """By user, since each has groups of their own: the ids of each round, the latest first."""
    query = f"SELECT user, group_round, id FROM {_MEMBERS} WHERE job_group = ? ORDER BY 2 DESC, id"
    owners: dict[str, dict[int, list[int]]] = {}
    for user, number, id in store.rows(query, group):
        owners.setdefault(user, {}).setdefault(number, []).append(id)
    return {user: list(rounds.values()) for user, rounds in owners.items()}


def tally_of(store: Store, user: str, group: str, number: int) -> dict[str, int]:
    """How many jobs of a group's round are in each state."""
    tally = Counter[str]()
    # Counted apart, the jobs come from their index already in order.
    for table in ("jobs", "pruned"):
        query = f"SELECT state, count(*) FROM {table} WHERE {_IN_ROUND} GROUP BY 1"
        tally.update(dict(store.rows(query, user, group, number)))
    return dict(sorted(tally.items()))


def extent_of(store: Store, user: str, group: str, number: int) -> tuple[int, int, float, int]:
    """A round's first and last ids, its latest end, and how many rounds have followed it."""
    later = f"SELECT count(DISTINCT group_round) FROM {_MEMBERS} WHERE {_IN_GROUP} > ?3"
    query = f"SELECT min(id), max(id), max(ended_at_s), ({later}) FROM jobs WHERE {_IN_ROUND}"
    extent: tuple[int, int, float, int] = store.rows(query, user, group, number)[0]
    return extent


def ids_in_latest_round(store: Store, user: str) -> list[int]:
    query = (
        f"WITH own AS (SELECT id, user_round FROM {_ALL} WHERE user = ?) "
        "SELECT id FROM own WHERE user_round = (SELECT max(user_round) FROM own)"
    )
    return store.column(query, user)


def ended_last(store: Store, user: str) -> list[Job]:
    """The last few of the user's jobs to end, the latest first."""
    return store.jobs_where("live = 0 AND user = ? ORDER BY ended_at_s DESC LIMIT ?", user, _RECENT)


def ids_ended_since(store: Store, since_s: float) -> list[int]:
    return store.column("SELECT id FROM jobs WHERE live IN (0, 1) AND ended_at_s >= ?", since_s)


def ids_of_array(store: Store, first: int) -> list[int]:
    """They follow each other."""
    other = f"SELECT id FROM jobs WHERE id >= ? AND {_field('array')} IS NOT ? ORDER BY id LIMIT 1"
    (end,) = store.column(other, first, first) or [store.next_id()]
    return store.ids_between(first, end - 1)


def cancelled_dependents(store: Store) -> list[Job]:
    return store.jobs_where(f"state = 'cancelled' AND {_field('after')} NOT NULL ORDER BY id")


def last_to_write(store: Store, outputs: Collection[str | None]) -> dict[str | None, Job]:
    """By --output: the last of the jobs that have begun a log there, or have displaced one."""
    jobs = _started(store, f"{_field('spec.output')} {IN_LIST}", listed(outputs))
    jobs = [job for job in jobs if job.spec.log_file or job.displaces]
    displaced = {job.displaces for job in jobs}
    return {job.spec.output: job for job in jobs if job.id not in displaced}


def displacer_of(store: Store, job: Job) -> Job | None:
    """The job that has taken over this one's --output."""
    return next(iter(_started(store, f"{_field('displaces')} = ?", job.id)), None)


def stored_node_name(path: str) -> str:
    """Or else the host's. For a program that is not the daemon, and so must not open a `Store`."""
    with suppress(sqlite3.Error), closing(read_only(path)) as database:
        for (value,) in database.execute("SELECT value FROM facts WHERE name = 'node'"):
            return str(json.loads(value))
    return host_name()


def _started(store: Store, condition: str, value: object) -> list[Job]:
    return store.jobs_where(f"{condition} AND {_field('attempts')} NOT NULL ORDER BY id", value)


def _field(path: str) -> str:
    return f"json_extract(CAST(record AS TEXT), '$.{path}')"
