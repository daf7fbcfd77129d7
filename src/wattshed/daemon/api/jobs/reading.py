"""Requests that read jobs."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from wattshed.daemon.api import requests
from wattshed.daemon.api.code import CodeChecks
from wattshed.daemon.api.context import Call
from wattshed.daemon.api.jobs.forecast import Forecast
from wattshed.daemon.api.jobs.views import JobViews
from wattshed.daemon.api.selection import foreign, latest_round, select_ids, select_one
from wattshed.daemon.traces import Traces
from wattshed.host.log_file import Piece
from wattshed.model.errors import BadInputError, WattshedError
from wattshed.model.jobs.job import Job, State
from wattshed.model.jobs.spec import JobSpec, Needs
from wattshed.model.measurements.trace import Curves
from wattshed.model.text import counted, quoted
from wattshed.model.views import JobDetail, JobRecord, JobView, Result, RiskView
from wattshed.node.agent.logs import LogQuery
from wattshed.node.agent.orders import log_path, own_log_path, owner_of, rank_of
from wattshed.store.lookups import displacer_of, ids_ended_since, ids_of_array

RECENTLY_ENDED = 10


async def list_jobs(checks: CodeChecks, call: Call, request: requests.List) -> list[JobView]:
    if request.jobs or request.mine:
        ids = select_ids(call, request)
    elif request.all or request.states:
        ids = call.store.ids_between(0, call.store.next_id())
    else:
        ids = [job.id for job in call.jobs_in_memory()] + call.store.ids_ended_last(RECENTLY_ENDED)
    jobs = call.jobs(ids)
    if request.states:
        jobs = [job for job in jobs if call.state.state_of(job) in request.states]
    jobs = without_the_back_of_the_queue(call, jobs, request.most_waiting)
    changed = await checks.changed(call, jobs) if request.check_code else {}
    return JobViews(call, changed).summaries(jobs)


async def show(checks: CodeChecks, call: Call, request: requests.Selection) -> JobDetail:
    job = select_one(call, request)
    return JobViews(call, await checks.changed(call, [job])).detail(job)


def find(call: Call, request: requests.Find) -> list[JobRecord]:
    if request.ids is None:
        ids = {job.id for job in call.jobs_in_memory() if not job.ended}
        ids.update(() if request.since_s is None else ids_ended_since(call.store, request.since_s))
    else:
        ids = set(request.ids)
        for first in ids - {job.id for job in call.jobs(list(ids)) if job.array != job.id}:
            ids.update(ids_of_array(call.store, first))
    return list(map(JobViews(call).record, call.jobs(list(ids))))


def results(call: Call, request: requests.Selection) -> list[Result]:
    """With no jobs named, it is for the caller's latest, and the rest of its group."""
    if not (request.jobs or request.mine):
        latest = select_one(call, replace(request, jobs=("@",)))
        request = replace(request, jobs=(latest.spec.group or "@",))
    jobs = call.jobs(ids := select_ids(call, request))
    if pruned := len(ids) - len(jobs):
        call.warnings.append(f"this leaves out {counted(pruned, 'pruned job')}.")
    return list(map(JobViews(call).result, jobs))


def trace(traces: Traces, call: Call, request: requests.Selection) -> Curves:
    """Metrics come from a job's log, and so are only for those who may read that."""
    job = select_one(call, request)
    return traces.of(job.id).curves(with_metrics=call.may_touch(job))


def risks(call: Call, request: requests.Request) -> list[RiskView]:
    """Those that can still be saved come first."""
    due = [job for job in call.state.jobs.values() if job.spec.deadline_s is not None]
    due.sort(key=lambda job: job.spec.deadline_s or 0.0)
    return sorted(filter(None, map(Forecast(call).risk, due)), key=lambda risk: risk["missed"])


async def wait(
    on_saved: set[Callable[[list[Job]], None]], call: Call, request: requests.Wait
) -> list[JobView]:
    is_bare = not (request.jobs or request.mine)
    ids = latest_round(call) if is_bare else select_ids(call, request, pruned_too=True)
    pending, done = call.state.jobs.keys() & ids, asyncio.Event()

    def notice(jobs: list[Job]) -> None:
        for job in jobs:
            if job.ended or (request.until == "started" and job.live_attempt):
                pending.discard(job.id)
        if not pending:
            done.set()

    notice([call.state.jobs[id] for id in pending])
    on_saved.add(notice)
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), request.timeout_s)
    finally:
        on_saved.discard(notice)
    jobs = {job.id: job for job in call.jobs(ids)}
    jobs |= {id: _pruned(id, state) for id, state in call.states(ids - jobs.keys()).items()}
    return JobViews(call).summaries(jobs[id] for id in ids)


async def log(call: Call, request: requests.Log) -> Piece | None:
    job = select_one(call, request)
    if not call.may_touch(job):
        raise foreign(job, "read its log")
    nodes = [share.node for attempt in reversed(job.attempts) for share in attempt.placement]
    if not nodes:
        return None
    if (name := request.node or nodes[0]) not in nodes:
        raise BadInputError(f"job {job.id} has not run on {quoted(name)}.")
    may_be_displaced = job.ended and job.spec.output and not rank_of(job, name)
    if displacer := displacer_of(call.store, job) if may_be_displaced else None:
        name = displacer.attempts[0].node
    if (node := call.nodes.get(name)) is None:
        absence = "is out of reach" if name in call.state.fleet.nodes else "has left the cluster"
        raise WattshedError(f"the log of job {job.id} is on {name}, which {absence}.")
    home = node.home
    path = own_log_path(home, job) if displacer else log_path(home, job, rank_of(job, name))
    return await node.read_log(LogQuery(path, owner_of(home, job), request.offset, request.most))


def groups(call: Call, request: requests.Request) -> list[str]:
    return call.store.groups(call.user)


def without_the_back_of_the_queue(call: Call, jobs: list[Job], most: int | None) -> list[Job]:
    """The front of each user's waiting jobs stays, so that nobody's are hidden behind another's."""
    if most is None:
        return jobs
    waiting: dict[str, list[int]] = {}
    for job in sorted((job for job in jobs if job.is_waiting), key=Forecast(call).turn):
        waiting.setdefault(job.user, []).append(job.id)
    each = max(most // len(waiting), min(most, 1)) if waiting else 0
    hidden = {id for ids in waiting.values() for id in ids[each:]}
    if hidden:
        call.notes.append(
            f"... and {counted(len(hidden), 'more waiting job')}. See: wattshed --all"
        )
    return [job for job in jobs if job.id not in hidden]


def _pruned(id: int, state: State) -> Job:
    """All that is still known of it is how it ended, and that this is past."""
    spec, now_s = JobSpec(("",), "", f"job {id}"), time.time()
    return Job(id, spec, Needs(0), "", now_s, state=state, reason="pruned", ended_at_s=now_s)
