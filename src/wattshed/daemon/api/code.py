"""The code that unfinished jobs were submitted with: one file for each state of a project."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice

from msgspec.structs import replace

from wattshed.client.code import SEARCH_PATHS
from wattshed.config.home import Home
from wattshed.config.settings import Settings
from wattshed.daemon.api.context import Call
from wattshed.daemon.api.requests import Code, Source
from wattshed.freezing.archive import Archive
from wattshed.host.files import write_atomically
from wattshed.host.identity import acting_as, identity_of
from wattshed.host.threads import in_thread
from wattshed.model.errors import BadInputError, WattshedError
from wattshed.model.jobs.job import Job
from wattshed.model.jobs.spec import JobSpec
from wattshed.model.text import as_path
from wattshed.model.units import format_size
from wattshed.node.agent.orders import code_name

# For each user: all of their code on a system queue, and what is kept with no job that needs it.
_MOST_BYTES = 1 << 30
_SPARE_BYTES = 32 << 20
_MOST_CHECKED = 20
_CHECK_S = 2.0


def is_frozen(settings: Settings, spec: JobSpec) -> bool:
    live = settings.live_code if spec.live_code is None else spec.live_code
    return not (live or spec.interactive)


def sources_of(call: Call, jobs: Iterable[Job]) -> list[Source]:
    """What a client needs to find these jobs' present code. Nobody can store another's."""
    environment = cache(call.store.environment)
    sources = []
    for job in (job for job in jobs if call.owns(job) and is_frozen(call.settings, job.spec)):
        variables = environment(job.environment) | job.spec.variables
        paths = {name: variables.get(name, "") for name in SEARCH_PATHS}
        sources.append(Source(job.id, job.spec.directory, job.spec.command, paths))
    return sources


def refreshed(call: Call, job: Job, sources: Mapping[int, Source]) -> Job:
    """With the present code. Where the caller could not store that, it runs what is there."""
    if (source := sources.get(job.id)) and call.owns(job):
        return replace(job, spec=replace(job.spec, code=source.code, git=source.git))
    if job.spec.code and not call.owns(job):
        call.warnings.append(f"only {job.user} can store their code, so it is read at the start.")
    return replace(job, spec=replace(job.spec, code=None))


def take_code(call: Call, jobs: Sequence[Job], code: Code) -> dict[str, list[str]] | None:
    """Store what came with the request. If any is still missing, the answer that asks for it."""
    home = call.home
    files = {job.spec.code: code_name(job) for job in jobs if job.spec.code}
    paths = {name: os.path.join(home.code, file) for name, file in files.items()}
    absent = {name for name, path in paths.items() if not os.path.exists(path)}
    if missing := sorted(absent - code.archives.keys()):
        return {"missing": missing}
    if any(is_frozen(call.settings, job.spec) for job in jobs):
        call.warnings += [
            f"{what} {why}. A job runs the code there as it is when the job starts. "
            "Accept this with --live-code, or submit from a project's own folder and environment."
            for what, why in code.unfrozen.items()
        ]
    if absent:
        own = f"{call.caller.uid if home.system else 0}-"
        size_bytes = remove_unused(home, call.jobs_in_memory(), own, _SPARE_BYTES, files.values())
        size_bytes += sum(len(code.archives[name]) for name in absent)
        if home.system and size_bytes > _MOST_BYTES:
            raise BadInputError(
                f"your unfinished jobs' code would pass the limit of {format_size(_MOST_BYTES)}. "
                "Wait for some to end, or add --live-code."
            )
    for name in absent:
        try:
            write_atomically(paths[name], code.archives[name])
        except OSError as error:
            raise WattshedError(f"nothing was queued: {error.strerror}.") from None
    return None


def remove_unused(
    home: Home, jobs: list[Job], prefix: str = "", spare_bytes: int = 0, keep: Iterable[str] = ()
) -> int:
    """Leave the latest up to `spare_bytes`, for the next submission. Returns the bytes left."""
    used, left_bytes = {code_name(job) for job in jobs if job.spec.code}.union(keep), 0
    entries = [each for each in os.scandir(home.code) if each.name.startswith(prefix)]
    for entry in sorted(entries, key=lambda each: -each.stat().st_mtime):
        size_bytes = entry.stat().st_size
        if entry.name in used or (spare_bytes := spare_bytes - size_bytes) >= 0:
            left_bytes += size_bytes
        else:
            os.unlink(entry.path)
    return left_bytes


class CodeChecks:
    """Whether waiting jobs' code has changed. Each look has a thread, as a mount may hang."""

    def __init__(self) -> None:
        self._looks: dict[str, asyncio.Future[bool | None]] = {}

    async def changed(self, call: Call, jobs: Iterable[Job]) -> dict[str, bool | None]:
        waiting = {
            code_name(job): job
            for job in jobs
            if job.spec.code and job.is_waiting and call.may_touch(job)
        }
        self._looks = {name: look for name, look in self._looks.items() if not look.done()}
        fresh = {
            name: asyncio.wrap_future(in_thread(partial(_has_changed, call.home, job)))
            for name, job in islice(waiting.items(), _MOST_CHECKED)
            if name not in self._looks
        }
        self._looks |= fresh
        if fresh:
            await asyncio.wait(fresh.values(), timeout=_CHECK_S)
        return {name: look.result() for name, look in fresh.items() if look.done()}


def _has_changed(home: Home, job: Job) -> bool | None:
    with suppress(Exception):
        user = identity_of(job.user, job.uid or 0) if home.system else None
        with open(os.path.join(home.code, code_name(job)), "rb") as file, acting_as(user):
            if os.path.isdir(as_path(job.spec.directory)):  # A head may lack its members' folders.
                return bool(Archive(file).differences()[0])
    return None
