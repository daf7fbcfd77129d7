"""Requests that change nothing."""

import os

from wattshed import __version__
from wattshed.daemon import requests
from wattshed.daemon.call import Call
from wattshed.daemon.selection import select_ids, select_one
from wattshed.daemon.views import JobViews, device_views
from wattshed.model.job import Job
from wattshed.model.text import counted

_RECENTLY_ENDED = 10


def list_jobs(call: Call, request: requests.List) -> object:
    engine = call.engine
    if request.jobs or request.mine:
        ids = select_ids(call, request)
    elif request.all or request.states:
        ids = engine.store.ids_between(0, engine.store.next_id())
    else:
        ids = [*engine.state.jobs, *engine.unsaved, *engine.store.ids_ended_last(_RECENTLY_ENDED)]
    jobs = [job for job in engine.jobs(ids) if not request.states or job.state in request.states]
    if request.most_waiting is not None:
        jobs = _without_the_back_of_the_queue(call, jobs, request.most_waiting)
    return JobViews(engine).summaries(jobs)


def show(call: Call, request: requests.Show) -> object:
    return JobViews(call.engine).detail(select_one(call, request))


async def devices(call: Call, request: requests.Devices) -> object:
    await call.engine.agent.refresh(fresh=True)
    return device_views(call.engine, request.all)


def groups(call: Call, request: requests.Groups) -> object:
    return call.engine.store.groups()


def status(call: Call, request: requests.Status) -> object:
    state = call.engine.state
    return {
        "running": True,
        "pid": os.getpid(),
        "version": __version__,
        "home": call.engine.home.path,
        "node": call.engine.agent.name,
        "jobs_running": len(state.paces),
        "jobs_waiting": sum(job.state in ("queued", "held") for job in state.jobs.values()),
    }


def _without_the_back_of_the_queue(call: Call, jobs: list[Job], most: int) -> list[Job]:
    hidden = set([job.id for job in jobs if job.state in ("queued", "held")][most:])
    if hidden:
        call.notes.append(
            f"... and {counted(len(hidden), 'more waiting job')}. See: wattshed --all"
        )
    return [job for job in jobs if job.id not in hidden]
